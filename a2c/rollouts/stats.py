"""The host's copy of what happened in a rollout, for scores, the action log and the archive."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from a2c.archive.runner import Report
from a2c.envs.actions import ActionFormat
from a2c.envs.vector.interface import VecStep
from a2c.envs.wrapper_state import Snapshot


class GameResult(NamedTuple):
    """One whole game: its unclipped score, its steps, and any other numbers that it reports."""

    score: float
    length: int
    stats: tuple[float, ...]  # In the order of `EnvSpaces.game_stats`. NaN if one was not given.
    truncated: bool = False  # A step limit ended it.


@dataclass(frozen=True)
class GameResults:
    """The fields of `GameResult` as columns, since a simulator finishes thousands at once."""

    scores: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    stats: list[tuple[float, ...]] = field(default_factory=list)
    truncated: list[bool] = field(default_factory=list)

    @classmethod
    def of(cls, step: VecStep, rows: np.ndarray) -> "GameResults":
        """Returns the games that `step` has finished in `rows`."""
        games = cls()
        games.add(step, rows)
        return games

    def __len__(self) -> int:
        return len(self.scores)

    def __iter__(self) -> Iterator[GameResult]:
        return map(GameResult, *self.columns())

    def columns(self) -> Iterable[list[Any]]:
        return vars(self).values()

    def add(self, step: VecStep, rows: np.ndarray) -> None:
        """Appends the games that `step` has finished in `rows`."""
        self.scores.extend(step.scores[rows].tolist())
        self.lengths.extend(step.lengths[rows].tolist())
        self.stats.extend(map(tuple, step.game_stats[rows].tolist()))
        self.truncated.extend((step.truncated & ~step.terminated)[rows].tolist())


@dataclass(frozen=True)
class RolloutStats:
    """The actions, rewards and endings of T steps of N environments, as NumPy arrays."""

    actions: np.ndarray  # [T, N, A]
    rewards: np.ndarray  # [T, N] Clipped if the settings ask, but never normalized.
    ended: np.ndarray  # [T, N] An episode ended, which may be only the loss of a life.
    game_over: np.ndarray  # [T, N] A whole game ended, which began at the true start.
    games: GameResults  # One for each true `game_over`, in its order.
    reports: list[Report] = field(default_factory=list)  # Each environment's, for the archive.
    # Each environment's, after the last step, if its wrappers have state.
    snapshots: list[Snapshot] = field(default_factory=list)

    @classmethod
    def allocate(cls, steps: int, num_envs: int, actions: ActionFormat) -> "RolloutStats":
        shape = steps, num_envs
        chosen = np.empty((*shape, actions.width), actions.dtype)
        return cls(
            chosen, np.empty(shape), np.empty(shape, bool), np.zeros(shape, bool), GameResults()
        )

    @classmethod
    def concatenate(cls, rank_stats: list["RolloutStats"]) -> "RolloutStats":
        """Joins the ranks' statistics into what one process with all environments would have."""
        if len(rank_stats) == 1:
            return rank_stats[0]
        actions, rewards, ended, game_over = (
            np.concatenate([getattr(stats, name) for stats in rank_stats], axis=1)
            for name in ("actions", "rewards", "ended", "game_over")
        )
        times = np.concatenate([stats.game_over.nonzero()[0] for stats in rank_stats])
        order = times.argsort(kind="stable").tolist()
        columns = zip(*(stats.games.columns() for stats in rank_stats), strict=True)
        in_order = GameResults(
            *(list(map([*chain(*parts)].__getitem__, order)) for parts in columns)
        )
        reports = [report for stats in rank_stats for report in stats.reports]
        snapshots = [snapshot for stats in rank_stats for snapshot in stats.snapshots]
        return cls(actions, rewards, ended, game_over, in_order, reports, snapshots)
