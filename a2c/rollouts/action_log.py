"""Remembers the actions of each game in progress, so that a resumed run can rebuild it."""

import zlib
from typing import Any

import numpy as np
import torch

from a2c.distributed.shard import Shard
from a2c.envs.actions import ActionFormat
from a2c.envs.vector.interface import ResumePoint, VecStep

# Keeps memory and checkpoints flat where games never end. An Atari game has 27,000 at most.
MAX_STEPS = 100_000
MAX_BYTES_PER_ENV = 2**21  # The same, where an action is many numbers.


class ActionLog:
    """Holds the number of each environment's game, and the actions that were played in it.

    Without `keeps_actions`, no game can be rebuilt. Each rollout then counts as a game, so that a
    resume gets seeds that are new.
    """

    def __init__(self, shard: Shard, actions: ActionFormat, keeps_actions: bool) -> None:
        self._shard, self._keeps_actions = shard, keeps_actions
        self._dtype = np.float32 if actions.reals else np.min_scalar_type(-max(actions.nvec))
        self._width = actions.width
        self._games = [0] * shard.size
        # The bytes of each game's actions so far, or None once it is too long to keep.
        self._played: list[bytearray | None] = [bytearray() for _ in self._games]
        step_bytes = actions.width * np.dtype(self._dtype).itemsize
        self.max_steps = min(MAX_STEPS, MAX_BYTES_PER_ENV // step_bytes)
        self._longest_bytes = self.max_steps * step_bytes
        self._latest: dict[str, np.ndarray] = {}

    def add(self, actions: np.ndarray, game_over: np.ndarray) -> None:
        """Appends a rollout's actions [T, N, A], and drops those of the games that it finished."""
        if not self._keeps_actions:
            self._games[0] += 1
            return
        by_env = actions.transpose(1, 0, 2).astype(self._dtype, order="C")
        first_kept = [0] * len(self._games)
        for t, env in np.argwhere(game_over).tolist():
            self._games[env] += 1
            self._played[env] = bytearray()
            first_kept[env] = t + 1
        for env, played in enumerate(self._played):
            if played is not None:
                played += by_env[env, first_kept[env] :].tobytes()
                if len(played) > self._longest_bytes:
                    self._played[env] = None

    def note_latest(self, step: VecStep) -> None:
        """Notes what the environments show now. A rebuilt game must end on the same."""
        if not self._keeps_actions:
            return
        playing = ~step.game_over
        lengths = step.lengths * playing
        # A wrapper can change the rewards and leave the game's own score as it is.
        rewards = np.where(lengths, step.rewards, 0)
        self._latest = {"observations": step.observations.copy(), "scores": step.scores * playing}
        self._latest |= {"lengths": lengths, "rewards": rewards}

    def fingerprint(self) -> int:
        """Returns a checksum of what `note_latest` noted, on all ranks together."""
        arrays = self._shard.all_gather(self._latest).values()
        return zlib.crc32(b"".join((array + 0).tobytes() for array in arrays))  # -0.0 + 0 is 0.0.

    def start_afresh(self, first_game: int) -> list[ResumePoint]:
        """Forgets all actions, and returns resume points at the start of game `first_game`."""
        self._games = [first_game] * len(self._games)
        self._played = [bytearray() for _ in self._games]
        return [ResumePoint(first_game)] * len(self._games)

    def resume_points(self) -> list[ResumePoint] | None:
        """Returns where each environment stands, or None if a game is too long to rebuild."""
        resume_points = []
        for game, played in zip(self._games, self._played, strict=True):
            if played is None:
                return None
            actions = np.frombuffer(bytes(played), self._dtype).reshape(-1, self._width)
            resume_points.append(ResumePoint(game, actions))
        return resume_points

    def state_dict(self) -> dict[str, Any]:
        """Returns the log of all ranks' environments. Every rank must call it."""
        if not self._keeps_actions:
            return {"games": self._games[:1]}
        played = [None if p is None else torch.tensor(np.array(p, np.uint8)) for p in self._played]
        state: dict[str, Any] = self._shard.all_gather(
            {"games": list(self._games), "played": played}
        )
        return state | {"fingerprint": self.fingerprint()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rows = self._shard.rows
        self._games = list(state["games"][rows])
        self._played = [None if p is None else bytearray(p.numpy()) for p in state["played"][rows]]
