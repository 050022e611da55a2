"""Atari with DeepMind's preprocessing, in one class on the bare emulator.

The usual stack of wrappers converts all four frames of a step to colour. This class is faster,
because it reads only the last two, in grey.
"""

import re
import sys
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms
from gymnasium.envs.registration import EnvSpec as Registration

from .emulator import Emulator, Family, bare_name
from .errors import EnvSetupError
from .frames import FRAME_SKIP, Noise, WarpFrame

# The rows that the A3C scripts keep: Pong's court, without its score.
CROPPED_ROWS = slice(34, 194)
CROPPED_PART = (CROPPED_ROWS.start / 210, CROPPED_ROWS.stop / 210)  # Of the usual screen.
# These PAL games drop out of colour on some frames, and ALE's grey screen is then wrong, by 64
# levels on average. So their screens are read in colour, and made grey afterwards.
LOSES_COLOUR = {"air_raid"}


class AtariEnv(Emulator):
    """An Atari game with its unclipped rewards and, by default, the protocol of Mnih et al. 2015.

    A game starts with 1 to `noop_max` no-ops. With `fire_reset`, FIRE is pressed at the start of
    each episode. With `terminal_on_life_loss`, a lost life terminates the episode, and the game
    goes on. `obs_type="ram"` shows the console's 128 bytes in place of the image.

    From `repeat_action_probability` on, the arguments are ale-py's, so that its registered ids
    describe this class too. The attribute `ale` and the keys of `info` are also as in ale-py.
    """

    # In ale-py a seed does. The trainer seeds every game, and keeps counting through them.
    seed_restarts_frame_number = False

    def __init__(
        self,
        game: str,
        *,
        frame_size: int = 84,
        colour: bool = False,
        crop: bool = False,
        obs_type: str = "image",
        terminal_on_life_loss: bool = True,
        noop_max: int = 30,
        fire_reset: bool = True,
        repeat_action_probability: float = 0.0,
        full_action_space: bool = False,
        max_num_frames_per_episode: int = 108_000,
        mode: int | None = None,
        difficulty: int | None = None,
    ) -> None:
        self._noise = Noise(noop_max, repeat_action_probability)
        if obs_type not in ("image", "ram"):
            raise EnvSetupError(f"obs_type must be image or ram, not {obs_type!r}. See --colour.")
        if not {terminal_on_life_loss, fire_reset, full_action_space} <= {True, False}:
            raise EnvSetupError(  # The text "false" would count as true.
                "terminal_on_life_loss, full_action_space and fire_reset must be true or false."
            )
        if obs_type == "ram" and (colour or crop):
            raise EnvSetupError("--colour and --crop are for images, and obs_type is ram.")
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ale = ALEInterface()
        # Sticky actions are drawn here: ALE can reseed its own only by reloading the ROM.
        ale.setFloat("repeat_action_probability", 0.0)
        ale.setInt("max_num_frames_per_episode", max_num_frames_per_episode or 0)
        rom = roms.get_rom_path(game)
        assert rom is not None
        with bare_name(rom) if sys.platform == "win32" else nullcontext(str(rom)) as name:
            ale.loadROM(name)
        if mode is not None:
            ale.setMode(mode)
        if difficulty is not None:
            ale.setDifficulty(difficulty)
        self._power_on = ale.cloneState(include_rng=True)
        self._terminal_on_life_loss, self._shows_ram = terminal_on_life_loss, obs_type == "ram"
        self._actions = ale.getLegalActionSet() if full_action_space else ale.getMinimalActionSet()
        # Some games wait for FIRE, and some for any move after it.
        waits_for_fire = fire_reset and self._actions[1] == Action.FIRE
        self._opening = self._actions[1:3] if waits_for_fire else []
        reads_colour = colour or game in LOSES_COLOUR
        self._read_screen = ale.getScreenRGB if reads_colour else ale.getScreenGrayscale
        self._screens = np.stack([self._read_screen()] * 2)
        self._rows = CROPPED_ROWS if crop else slice(None)
        # The top and the bottom of what the agent sees, as shares of the screen's height.
        self.seen_part = CROPPED_PART if crop else (0, 1)
        self._warp = WarpFrame(frame_size, colour)
        self._held = Action.NOOP
        self.score: float = 0.0
        self._lives = self._frames_of_earlier_games = 0
        self.action_space = gym.spaces.Discrete(len(self._actions))
        ram_space = gym.spaces.Box(0, 255, (ale.getRAMSize(),), np.uint8)
        self.observation_space = ram_space if self._shows_ram else self._warp.space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Starts a game, or the next life of this one. The option `noops` fixes their number."""
        super().reset(seed=seed)
        if not self.take_continue_request():
            self._new_game((options or {}).get("noops") or self._noise.noops(self.np_random))
        if seed is not None and self.seed_restarts_frame_number:
            self._frames_of_earlier_games = 0
        self._lives = self.ale.lives()
        return self._observe(), self._info()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Holds the action for four frames, and returns the sum of their rewards."""
        ale = self.ale
        reward = self._repeat(self._actions[action])
        observation = self._observe()
        truncated = ale.game_truncated()
        lives = ale.lives()
        # Some games show 0 lives a little before they end; that is one ending, not two.
        life_ends_episode = self._terminal_on_life_loss and 0 < lives < self._lives
        terminated = life_ends_episode or ale.game_over(with_truncation=False)
        self._lives = lives
        if life_ends_episode and not ale.game_over():
            # Played now, not at the reset, because these moves can score and can end the game.
            for move in [Action.NOOP, *self._opening]:
                self._repeat(move)
        self.has_next_life = not ale.game_over()
        return observation, reward, terminated, truncated, self._info()

    def render(self) -> Any:
        return self.ale.getScreenRGB()

    def get_action_meanings(self) -> list[str]:
        return [action.name for action in self._actions]

    def _new_game(self, noops: int) -> None:
        self._frames_of_earlier_games += self.ale.getEpisodeFrameNumber()
        # In some games a reset keeps traces of the last one, and no resume could rebuild those.
        self.ale.restoreState(self._power_on)
        self.ale.reset_game()
        self._held = Action.NOOP
        self.score = float(sum(self.ale.act(Action.NOOP) for _ in range(noops)))
        self._read_screen(self._screens[0])
        self._screens[1] = self._screens[0]
        for move in self._opening:
            self._repeat(move)

    def _repeat(self, action: Action) -> float:
        ale, reward = self.ale, 0.0
        for frame in range(FRAME_SKIP):
            if not self._noise.sticks(self.np_random):
                self._held = action
            reward += ale.act(self._held)  # Does nothing once the game is over.
            if frame >= FRAME_SKIP - 2 and not self._shows_ram:
                self._read_screen(self._screens[frame % 2])
        self.score += reward
        return reward

    def _observe(self) -> np.ndarray:
        if self._shows_ram:
            return self.ale.getRAM()
        # Sprites flicker, so take the brighter of the last two screens.
        return self._warp(np.maximum(self._screens[0], self._screens[1])[self._rows])

    def _info(self) -> dict[str, Any]:
        frames = self.ale.getEpisodeFrameNumber()
        return {
            "lives": self._lives,
            "episode_frame_number": frames,
            "frame_number": self._frames_of_earlier_games + frames,
        }


class AtariFamily(Family):
    """Its ids are ale-py's, such as `PongNoFrameskip-v4` and `ALE/Pong-v5`."""

    name = "atari"
    emulator = AtariEnv

    def registration(self, env_id: str) -> Registration | None:
        # ale-py has dropped the -ram ids, and the Deterministic ones, whose skip we always use.
        plain_id, is_ram = re.subn(r"-ram(?=[-ND])", "", env_id)
        plain_id = plain_id.replace("Deterministic-v", "NoFrameskip-v")
        found = gym.registry.get(env_id) or gym.registry.get(plain_id)
        if found is None or found.entry_point != "ale_py.env:AtariEnv":
            return None
        kwargs = dict(found.kwargs)
        kwargs.pop("frameskip", None)  # The id's own skip would come on top of ours.
        if is_ram:
            kwargs["obs_type"] = "ram"
        elif kwargs.get("obs_type") == "rgb":  # Some releases of ale-py register their default.
            del kwargs["obs_type"]
        return replace(found, kwargs=kwargs)

    def recipe_words(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        return ("vector",) if arguments["obs_type"] == "ram" else ("image",)
