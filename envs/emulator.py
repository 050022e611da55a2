"""What our emulated games have in common. To add a family, subclass `Emulator` and `Family`."""

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from .errors import EnvSetupError, suggestion
from .frames import RENDER_METADATA

DEFAULT_FRAME_SIZE = 84
_changing_folder = threading.Lock()


@contextmanager
def bare_name(rom: Path) -> Iterator[str]:
    """Works in the ROM's folder for the block, since some emulators open only paths in ASCII."""
    with _changing_folder, chdir(rom.parent):
        yield rom.name


# Arguments of the emulators' own packages: the values that change nothing here, and advice.
UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "render_mode": ((None, "rgb_array"), "To watch an agent, use the play command."),
    "continuous": ((False,), "Its actions are discrete."),
    "sound_obs": ((False,), "It gives no sound."),
    "frameskip": ((), "Emulators always skip 4 frames."),
    "frame_size": ((), "Use --frame-size."),
}


class Emulator(gym.Env):
    """An emulated game. It talks to the trainer through these attributes, and not through `info`.

    - `step` plays `FRAME_SKIP` frames, and shrinks the screen with `WarpFrame`. For sticky actions,
      take the argument `repeat_action_probability`, and ask `Noise`. All three are in frames.py.
    - To end an episode at a lost life, return `terminated` and set `has_next_life`. Then `reset`
      must keep the game going if `take_continue_request()` is true.
    - A game must depend only on the seed of its `reset` and on its actions, because a resume
      rebuilds it from those.
    - `metadata["game_stats"]` names any keys of `info` to log for each game.
    """

    metadata = RENDER_METADATA
    render_mode = "rgb_array"

    # The emulator sets these two.
    score: float | None = None  # The score so far, if that is not the sum of the rewards.
    has_next_life = False  # It is read when a step terminates, and is true if lives remain.

    # The trainer sets these two before it calls `reset`.
    continues_game = False  # The reset is to begin the next life, and not a new game.
    turn = 0  # The number of earlier games, for an emulator that plays several levels in turn.

    def take_continue_request(self) -> bool:
        """Returns `continues_game` and clears it, so that a second reset starts a game."""
        continues_game, self.continues_game = self.continues_game, False
        return continues_game

    def ending_pictures(self) -> Iterator[np.ndarray]:
        """Plays any scene that follows the game's end, and yields its pictures for a video."""
        yield from ()


class Family(ABC):
    """The games of one emulator: which ids name them, and how they are made."""

    name: ClassVar[str]  # The word for it in recipes.toml.
    # Its constructor takes `frame_size`. A flag such as --colour applies if it takes that too.
    emulator: ClassVar[type[Emulator]]

    @abstractmethod
    def registration(self, env_id: str) -> Registration | None:
        """Returns a registration with the emulator's arguments, or None if the id is not ours."""

    def make(self, **arguments: Any) -> gym.Env:
        """Makes one environment."""
        return self.emulator(**arguments)

    def defaults(self) -> dict[str, Any]:
        """Returns each argument that `make` takes, with its default."""
        return {name: x.default for name, x in inspect.signature(self.emulator).parameters.items()}

    def recipe_words(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        """Returns the words, apart from `name`, that choose this game's tables in recipes.toml."""
        return ("image",)

    def count_levels(self, arguments: Mapping[str, Any]) -> int:
        """Returns how many levels the games go through in turn."""
        return 1

    def why_own_process(self, arguments: Mapping[str, Any]) -> str | None:
        """Returns why two such games cannot share a process, as words to follow the game's name."""
        return None

    def advice(self, arguments: Mapping[str, Any]) -> str | None:
        """Returns any sentence that a new run should print at its start."""
        return None

    def arguments(
        self, of_id: Mapping[str, Any], of_user: Mapping[str, Any], frame_size: int | None
    ) -> dict[str, Any]:
        """Returns all arguments for `make`, and refuses any that it does not take."""
        defaults = self.defaults()
        known = defaults.keys() - {"frame_size"}
        asked = {**of_id, **of_user}
        for name in sorted(asked.keys() - known):
            harmless, advice = UNSUPPORTED.get(name, ((), ""))
            if asked[name] not in harmless:
                advice = advice or f"It takes {', '.join(sorted(known))}.{suggestion(name, known)}"
                raise EnvSetupError(f"remove {name} from --env-kwargs for this emulator. {advice}")
        given = {name: value for name, value in asked.items() if name in known}
        return defaults | given | {"frame_size": frame_size or DEFAULT_FRAME_SIZE}
