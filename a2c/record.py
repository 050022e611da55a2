"""The host's copy of what happened in a rollout, for scores and for replays."""

from dataclasses import dataclass

import numpy as np

from envs.vector.step import Step


@dataclass(frozen=True)
class Game:
    score: float
    length: int
    stats: dict[str, float]
    cut_off: bool = False  # By a step limit.


def finished_game(step: Step, row: int, stat_names: tuple[str, ...]) -> Game:
    stats = dict(zip(stat_names, step.game_stats[row].tolist(), strict=True))
    cut_off = step.truncated.item(row) and not step.terminated.item(row)
    return Game(step.scores.item(row), step.lengths.item(row), stats, cut_off)


@dataclass(frozen=True)
class Record:
    actions: np.ndarray  # [T, N, width]
    rewards: np.ndarray  # [T, N] Clipped if the settings ask, never normalised.
    ended: np.ndarray  # [T, N] A learning episode ended.
    game_over: np.ndarray  # [T, N]
    games: list[Game]
