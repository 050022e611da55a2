"""Records the episodes that end in success, for the agent to imitate."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

LONGEST_SUCCESS = 10_000  # Steps. It keeps memory flat where episodes never end.


class Success(NamedTuple):
    """A way from the true start to the goal, which environment number `env` found in `level`."""

    level: str
    env: int
    observations: np.ndarray  # [L, ...] Single observations, each of which came before its action.
    actions: np.ndarray  # [L, A]


class _Step(NamedTuple):
    """A step with all that came before it, which the trajectories that branch there share."""

    previous: "_Step | None"
    length: int
    observation: np.ndarray
    action: list[Any]


_TRUE_START = _Step(None, 0, np.empty(0), [])


class SuccessRecorder:
    """Follows one environment, and keeps each trajectory that ends with `info["is_success"]`.

    An episode that `FrontierStarts` restores continues the trajectory on which it was archived.
    Only whole trajectories from a game's start count, or a last fragment would be the shortest.
    """

    def __init__(self, env: int) -> None:
        self._env = env
        self._last: _Step | None = None  # None where the way from the true start is not known.
        self._archived: dict[Hashable, _Step | None] = {}
        self._successes: list[Success] = []

    def start_episode(self, info: dict[str, Any], *, is_new_game: bool) -> None:
        """Takes the info of a reset."""
        if is_new_game:
            self._archived.clear()
        self._last = _TRUE_START if is_new_game else self._archived.get(info.get("restored_from"))
        self._note_archiving(info)

    def add(self, observation: np.ndarray, action: list[Any], info: dict[str, Any]) -> None:
        """Takes an observation, the action that was chosen in it, and that step's info."""
        last, self._last = self._last, None
        if last and last.length < LONGEST_SUCCESS:
            action = [info["held_action"]] if "held_action" in info else action
            self._last = _Step(last, last.length + 1, observation.copy(), action)
        self._note_archiving(info)

    def end_episode(self, info: dict[str, Any]) -> None:
        """Takes the info of an episode's last step."""
        if not (info.get("is_success") and self._last):
            return
        step, steps = self._last, []
        while step.previous:
            steps.append(step)
            step = step.previous
        observations = np.stack([step.observation for step in reversed(steps)])
        actions = np.array([step.action for step in reversed(steps)])
        level = str(info.get("level", ""))
        self._successes.append(Success(level, self._env, observations, actions))

    def take(self) -> list[Success]:
        """Returns the successes that are new since the last call."""
        new, self._successes = self._successes, []
        return new

    def _note_archiving(self, info: dict[str, Any]) -> None:
        if "archived_as" in info:
            self._archived[info["archived_as"]] = self._last
