"""The host's copy of what happened in a rollout, for scores and for replays."""

from dataclasses import dataclass

import numpy as np

from envs.actions import ActionFormat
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
    games: list[Game]  # One for each true `game_over`, in its order.

    @classmethod
    def allocate(cls, steps: int, num_envs: int, actions: ActionFormat) -> "Record":
        shape = steps, num_envs
        chosen = np.empty((*shape, actions.width), actions.dtype)
        return cls(chosen, np.empty(shape), np.empty(shape, bool), np.empty(shape, bool), [])

    @classmethod
    def side_by_side(cls, records: list["Record"]) -> "Record":
        """What one process would have recorded, had it played the environments of all."""
        if len(records) == 1:
            return records[0]
        actions, rewards, ended, game_over = (
            np.concatenate([getattr(record, name) for record in records], axis=1)
            for name in ("actions", "rewards", "ended", "game_over")
        )
        queues = [iter(record.games) for record in records]
        owners = np.repeat(range(len(records)), [record.ended.shape[1] for record in records])
        in_order = [next(queues[owners[env]]) for env in game_over.nonzero()[1]]
        return cls(actions, rewards, ended, game_over, in_order)
