"""The host's copy of what happened in a rollout, for scores and for replays."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Game:
    score: float
    length: int
    stats: dict[str, float]


@dataclass(frozen=True)
class Record:
    actions: np.ndarray  # [T, N, width]
    rewards: np.ndarray  # [T, N] Clipped if the settings ask, never normalised.
    ended: np.ndarray  # [T, N] A learning episode ended.
    game_over: np.ndarray  # [T, N]
    games: list[Game]
