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
    """The last step of a trajectory. Trajectories that branch share the steps before that."""

    previous: "_Step | None"
    length: int
    observation: np.ndarray
    action: list[Any]


class SuccessRecorder:
    """Follows one environment, and keeps each trajectory that ends with `info["is_success"]`.

    An episode that `FrontierStarts` restores continues the trajectory on which it was archived.
    """

    def __init__(self, env: int) -> None:
        self._env = env
        self._last: _Step | None = None
        self._archived: dict[Hashable, _Step | None] = {}
        self._successes: list[Success] = []

    def start_episode(self, info: dict[str, Any]) -> None:
        """Takes the info of a reset."""
        self._last = self._archived.get(info["restored_from"]) if "restored_from" in info else None
        self._note_archiving(info)

    def add(self, observation: np.ndarray, action: list[Any], info: dict[str, Any]) -> None:
        """Takes an observation, the action that was chosen in it, and that step's info."""
        length = self._last.length + 1 if self._last else 1
        action = [info["held_action"]] if "held_action" in info else action
        previous = self._last if length <= LONGEST_SUCCESS else None
        self._last = _Step(previous, length, observation.copy(), action)
        self._note_archiving(info)

    def end_episode(self, info: dict[str, Any], *, game_over: bool) -> None:
        """Takes the info of an episode's last step."""
        if game_over:
            self._archived.clear()
        step, steps = self._last, []
        if not (info.get("is_success") and step and step.length <= LONGEST_SUCCESS):
            return
        while step:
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
