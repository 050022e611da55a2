"""Starts episodes from the places that a failed game has reached, as Go-Explore does.

See Ecoffet et al. 2019, arXiv:1901.10995. An archive holds a saved state for each cell, which is a
group of similar places. It lasts for one game, and the episodes that start from it are further
lives of that game. So a game's seed and actions still rebuild everything, for an exact resume.
"""

from collections.abc import Hashable
from copy import deepcopy
from dataclasses import dataclass
from math import inf
from typing import Any, Protocol, SupportsFloat, runtime_checkable

import gymnasium as gym
import numpy as np

from envs.contract import reward_as_float
from envs.errors import EnvSetupError

MOST_STEPS_WITHOUT_A_NEW_CELL = 150  # Long enough to wait for one of Mario's lifts.
# Only the last cells of a route count as leading to its dead end, since earlier turns may be right.
CELLS_BEFORE_A_DEAD_END = 24


@runtime_checkable
class Restorable(Protocol):
    """An environment that can go back to an earlier state of the game that it is playing."""

    def cell(self) -> Hashable | None:
        """Names the place where the agent is, or returns None if no episode should start here."""

    def clone_state(self) -> Any:
        """Returns a copy of the game's state."""

    def restore_state(self, state: Any) -> None:
        """Goes back to a state from `clone_state`, which may be used again."""


@dataclass
class Place:
    """The best arrival so far in one cell, and what has come of that cell in this game."""

    state: Any
    observation: Any
    info: dict[str, Any]
    score: float  # The rewards on the way here from the game's true start.
    starts: int = 0
    led_to_dead_end: bool = False


def start_probabilities(places: list[Place]) -> np.ndarray:
    """Favours the places with high scores, with few starts, and that have led to no dead end."""
    order = sorted(range(len(places)), key=lambda i: (places[i].led_to_dead_end, -places[i].score))
    weights = 1 / ((2 + np.argsort(order)) ** 2 * [1 + place.starts for place in places])
    probabilities: np.ndarray = weights / weights.sum()
    return probabilities


class FrontierStarts(gym.Wrapper):
    """Follows a failed game with up to `steps` steps of episodes that start from its archive.

    An episode fails if it ends without `info["is_success"]`. It is also ended, as a failure, by
    `info["dead_end"]` or by staying too long among cells that it has seen. Steps that are not from
    the true start have `info["from_frontier"]`, and count in no score.

    The rewards since the agent was last in a cell are taken back if it fails, or if it comes to a
    cell that has led to a dead end. Otherwise a leap into a pit, or a run down the wrong corridor,
    would pay for its distance.
    """

    def __init__(self, env: gym.Env, steps: int) -> None:
        super().__init__(env)
        if not isinstance(env.unwrapped, Restorable):
            raise EnvSetupError(
                "--frontier-steps needs an environment with the methods cell, clone_state and "
                "restore_state, such as Super Mario Bros. See docs/add-ons.md."
            )
        self._game, self._steps = env.unwrapped, steps
        self._generator = np.random.default_rng()
        self._has_failed = False  # So the next episode is to start from the archive.

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts a game or, with the option `continue_game`, its next episode."""
        if not (options or {}).get("continue_game"):
            self._begin_game(seed)
        if self._has_failed:
            observation, info = self._start_from_archive()
        else:
            observation, info = self.env.reset(seed=seed, options=options)
        self._route: list[Hashable] = []  # This episode's cells, in the order first seen.
        self._stalled_steps, self._since_last_cell, self._owed = 0, 0.0, 0.0
        self._visit(observation, info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, paid, terminated, truncated, info = self.env.step(action)
        reward = reward_as_float(paid)
        self._score += reward
        self._since_last_cell += reward
        self._stalled_steps += 1
        info = {"game_score": self._score, "from_frontier": self._from_frontier} | info
        if self._from_frontier:
            self._steps_left -= 1
            truncated |= self._steps_left == 0
        if not (terminated or info.get("dead_end")):
            reward -= self._visit(observation, info)
            if self._stalled_steps < MOST_STEPS_WITHOUT_A_NEW_CELL:
                return observation, reward, False, truncated, info
        if not info.get("is_success"):
            reward -= self._since_last_cell
        if info.get("dead_end"):
            for cell in self._route[-CELLS_BEFORE_A_DEAD_END:]:
                self._archive[cell].led_to_dead_end = True
        if not (terminated and info.get("game_continues")):  # The game's own lives come first.
            self._has_failed = bool(self._archive) and not info.get("is_success")
            info["game_continues"] = self._has_failed
        return observation, reward, True, truncated, info

    def _begin_game(self, seed: int | None) -> None:
        if seed is not None:
            # A stream of its own, since the environment's begins with the same seed.
            self._generator = np.random.default_rng(seed).spawn(1)[0]
        self._archive: dict[Hashable, Place] = {}
        self._score, self._steps_left = 0.0, self._steps
        self._has_failed = self._from_frontier = False

    def _visit(self, observation: Any, info: dict[str, Any]) -> float:
        """Archives the cell that the agent is in, if any, and returns the rewards to take back."""
        if (cell := self._game.cell()) is None:
            return 0.0
        if cell not in self._route:
            self._route.append(cell)
            self._stalled_steps = 0
            place = self._archive.setdefault(cell, Place(None, None, {}, -inf))
            if self._score > place.score:
                place.state, place.score = self._game.clone_state(), self._score
                place.observation, place.info = deepcopy(observation), dict(info)
        earned, self._since_last_cell = self._since_last_cell, 0.0
        # A penalty that is taken back stays owed, or pacing in and out of such a cell would pay.
        if self._archive[cell].led_to_dead_end:
            self._owed = max(0.0, self._owed - earned)
            return earned
        repaid = min(self._owed, max(0.0, earned))
        self._owed -= repaid
        return repaid

    def _start_from_archive(self) -> tuple[Any, dict[str, Any]]:
        places = list(self._archive.values())
        place = places[self._generator.choice(len(places), p=start_probabilities(places))]
        place.starts += 1
        self.env.reset()  # Restarts any time limit, and any other wrapper inside this one.
        self._game.restore_state(place.state)
        self._score, self._has_failed, self._from_frontier = place.score, False, True
        return deepcopy(place.observation), dict(place.info)
