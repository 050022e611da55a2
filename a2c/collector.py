"""Plays a rollout in the environments, and keeps the host's record of it."""

from typing import Any

import numpy as np
import torch

from a2c.acting import Acting
from a2c.distributed.shard import Shard
from a2c.errors import RunError
from a2c.journal import LONGEST_REPLAY, Journal
from a2c.record import Record, finished_game
from a2c.rollout import Rollout
from a2c.settings.config import Config
from a2c.stopwatch import Stopwatch
from envs.errors import EnvFailure
from envs.vector.protocol import Fleet, VectorEnv
from envs.vector.step import Step


class Collector:
    """Its state changes only when every rank's rollout is whole, so a fault leaves it savable."""

    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        envs: VectorEnv,
        acting: Acting,
        shard: Shard,
        stopwatch: Stopwatch,
    ) -> None:
        self._config, self._fleet, self._envs, self._acting = config, fleet, envs, acting
        self._shard, self._team, self._stopwatch = shard, shard.team, stopwatch
        self._journal = Journal(shard, fleet.interface.actions)

    @torch.inference_mode()
    def start(self, first_game: int = 0) -> None:
        """Opens a new game in every environment."""
        step = self._envs.start(self._journal.start_afresh(first_game))
        self._check_finite(step.frames, "observation")
        self._team.meet()
        self._acting.open_games(step)
        self._journal.mark(step)

    @torch.inference_mode()
    def collect(self, update: int) -> tuple[Rollout, Record]:
        """This rank's rollout, and the record of all ranks'."""
        acting, actions = self._acting, self._fleet.interface.actions
        record = Record.allocate(self._config.num_steps, self._fleet.size, actions)
        acting.begin(update)
        try:
            with self._team.sharing_faults():
                for t in range(self._config.num_steps):
                    record.actions[t] = acting.choose(t)
                    step = self._play(t, record)
                    acting.observe(t, step, record.ended[t])
            self._stopwatch.lap("act")
            records = self._team.gather(record)
            self._stopwatch.lap("ranks")
        except EnvFailure:
            acting.abandon()
            raise
        acting.finish(record.rewards)
        self._journal.add(record)
        self._journal.mark(step)
        self._stopwatch.lap("act")
        return acting.rollout, Record.side_by_side(records)

    def state_dict(self) -> dict[str, Any]:
        """Of all ranks' environments, so that any number of ranks can resume them."""
        return self._acting.state_dict() | {"journal": self._journal.state_dict()}

    def resume(self, state: dict[str, Any]) -> str | None:
        """Continues the saved games. If it has to start fresh ones instead, returns why."""
        if obstacle := self._replay(state["journal"]):
            self.start(first_game=max(state["journal"]["games"]) + 1)
        self._acting.load_state_dict(state, same_games=obstacle is None)
        return obstacle

    def _replay(self, saved: dict[str, Any]) -> str | None:
        if len(saved["games"]) != self._config.num_processes:
            return "--num-processes changed"
        self._journal.load_state_dict(saved)
        positions = self._journal.positions()
        if self._team.any(positions is None) or positions is None:
            return f"a game is over {LONGEST_REPLAY:,} steps long, too long to replay"
        self._journal.mark(self._envs.start(positions))
        if self._journal.fingerprint() != saved["fingerprint"]:
            name = self._config.env_name + ", with its wrappers," * bool(self._config.env_wrapper)
            return f"{name} does not repeat itself from the same seed and actions"
        return None

    def _play(self, t: int, record: Record) -> Step:
        actions = record.actions[t]
        if actions.dtype.kind == "f" and not np.isfinite(actions).all():
            raise RunError("the policy chose a non-finite action. Try a lower --lr.")
        self._stopwatch.lap("act")
        step = self._envs.step(actions)
        self._stopwatch.lap_environments(step.busy_seconds)
        self._check_finite(step.rewards, "reward", step)
        self._check_finite(step.frames, "observation", step)
        record.rewards[t] = np.sign(step.rewards) if self._config.clip_rewards else step.rewards
        record.ended[t] = step.terminated | step.truncated
        record.game_over[t] = step.game_over
        if np.count_nonzero(record.ended[t]):
            self._check_finite(step.final_frames, "final observation", step)
        for row in step.game_over.nonzero()[0].tolist():
            record.games.append(finished_game(step, row, self._fleet.interface.game_stats))
        return step

    def _check_finite(self, array: np.ndarray, what: str, step: Step | None = None) -> None:
        if array.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(array)) < array.size:
            row = int(np.argwhere(~finite)[0, 0])
            when = f"at step {step.lengths[row]} of its game" if step else "from its reset"
            raise self._fleet.failure(
                [row], f"gave a non-finite {what} ({array[~finite][0]}) {when}."
            )
