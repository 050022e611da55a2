"""Collects rollouts: steps the environments, and checks and records what they give."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from a2c.distributed.shard import Shard
from a2c.errors import RunError
from a2c.metrics.timer import Timer
from a2c.rollouts.action_log import ActionLog
from a2c.rollouts.actor import Actor
from a2c.rollouts.buffer import Rollout
from a2c.rollouts.sampler import Sampler
from a2c.rollouts.stats import RolloutStats, finished_game
from a2c.runtime.devices import using_threads
from a2c.runtime.openmp import rest_threads
from envs.errors import EnvFailure, EnvInterrupted
from envs.successes import Success
from envs.vector.protocol import VecEnvSpec, VectorEnv, as_async, rows_of
from envs.vector.serial import SerialVecEnv
from envs.vector.step import VecStep
from envs.vector.watchdog import GRACE_SECONDS, stop_requested


class Collector:
    """Collects rollouts from this rank's environments.

    Its state changes only once every rank's rollout is whole, so a run can be saved after a fault.
    `keep_successes`, if given, is then called with the successes that all ranks found in it.
    """

    def __init__(
        self,
        vec_spec: VecEnvSpec,
        envs: VectorEnv,
        sampler: Sampler,
        shard: Shard,
        timer: Timer,
        *,
        clip_rewards: bool,
        keep_successes: Callable[[list[Success]], None] | None,
    ) -> None:
        self._vec_spec, self._envs, self._sampler = vec_spec, envs, sampler
        self._shard, self._comm, self._timer = shard, shard.comm, timer
        self._clip_rewards, self._num_steps = clip_rewards, len(sampler.rollout.actions)
        self._async_envs, self._has_workers = as_async(envs), not isinstance(envs, SerialVecEnv)
        self._keep_successes = keep_successes
        self._action_log = ActionLog(shard, vec_spec.spaces.actions)

    @torch.inference_mode()
    def start(self, first_game: int = 0) -> None:
        """Starts a new game in every environment. A game's number goes into its seed."""
        step = self._envs.start(self._action_log.start_afresh(first_game))
        self._check_finite(step.observations, "observation")
        self._comm.barrier()
        self._sampler.reset(step)
        self._action_log.note_latest(step)

    @torch.inference_mode()
    def collect(self, update: int, *, stop: bool = False) -> tuple[Rollout, RolloutStats] | None:
        """Plays T steps, and returns this rank's rollout with the statistics of all ranks'.

        If any rank passes `stop`, all return None and stay as they were. That rank sends None in
        place of its statistics, so the ranks need no further exchange to agree on stopping.
        """
        self._sampler.begin_rollout(update)
        try:
            with self._comm.sharing_errors():
                stats, last_step = (None, None) if stop else self._play_rollout()
            self._timer.lap("act")
            gathered = self._comm.all_gather_object(stats)
            self._timer.lap("ranks")
        except EnvFailure:
            self._sampler.discard_rollout()
            raise
        rank_stats = [each for each in gathered if each is not None]
        if stats is None or last_step is None or len(rank_stats) < len(gathered):
            self._sampler.discard_rollout()
            return None
        self._sampler.end_rollout(stats.rewards)
        self._action_log.add(stats)
        self._action_log.note_latest(last_step)
        self._timer.lap("act")
        all_stats = RolloutStats.concatenate(rank_stats)
        if self._keep_successes:
            self._keep_successes(all_stats.successes)
        return self._sampler.rollout, all_stats

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of all ranks' environments, so that any number of ranks can resume."""
        return self._sampler.state_dict() | {"journal": self._action_log.state_dict()}

    def resume(self, state: dict[str, Any]) -> str | None:
        """Continues the saved games. If it has to start fresh ones instead, it returns why."""
        if obstacle := self._replay(state["journal"]):
            self.start(first_game=max(state["journal"]["games"]) + 1)
        self._sampler.load_state_dict(state, same_games=obstacle is None)
        return obstacle

    def _play_rollout(self) -> tuple[RolloutStats, VecStep]:
        """With two actors, each one acts while the other's environments step."""
        vec_spec, actors = self._vec_spec, self._sampler.actors
        stats = RolloutStats.allocate(self._num_steps, vec_spec.size, vec_spec.spaces.actions)
        self._deadline: float | None = None
        with using_threads(1) if len(actors) > 1 else nullcontext():  # The workers need the cores.
            for actor in actors:
                self._start_step(0, actor, stats)
            for t in range(self._num_steps):
                self._give_up_if_stopping()
                for actor in actors:
                    step = self._finish_step(t, actor, stats)
                    if t + 1 < self._num_steps:
                        self._start_step(t + 1, actor, stats)
        stats.successes.extend(self._envs.take_successes())
        return stats, step

    def _start_step(self, t: int, actor: Actor, stats: RolloutStats) -> None:
        actions = stats.actions[t, actor.rows]
        actions[:] = actor.sample_actions(t)
        if actions.dtype.kind == "f" and not np.isfinite(actions).all():
            raise RunError("the policy chose a non-finite action. Try a lower --lr.")
        if self._has_workers:
            rest_threads()
        self._async_envs.step_async(actions, actor.rows)

    def _finish_step(self, t: int, actor: Actor, stats: RolloutStats) -> VecStep:
        """Waits for the actor's environments, and returns the arrays of all environments."""
        self._timer.lap("act")
        rows = actor.rows
        step = rows_of(whole := self._async_envs.step_wait(rows), rows)
        self._timer.lap_environments(step.busy_seconds)
        self._check_finite(step.rewards, "reward", step, rows.start)
        self._check_finite(step.observations, "observation", step, rows.start)
        stats.rewards[t, rows] = np.sign(step.rewards) if self._clip_rewards else step.rewards
        stats.ended[t, rows] = ended = step.terminated | step.truncated
        stats.game_over[t, rows] = step.game_over
        if np.count_nonzero(ended):
            self._check_finite(step.final_observations, "final observation", step, rows.start)
        for row in step.game_over.nonzero()[0].tolist():
            stats.games.append(finished_game(step, row))
        actor.observe(t, step, ended)
        return whole

    def _give_up_if_stopping(self) -> None:
        """A scheduler's SIGKILL may follow its first signal sooner than a slow rollout ends."""
        if stop_requested.is_set():
            self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS
            if time.monotonic() > self._deadline:
                raise EnvInterrupted("The rollout under way is slow, so it was dropped.")

    def _replay(self, saved: dict[str, Any]) -> str | None:
        if len(saved["games"]) != self._shard.total:
            return "--num-processes changed"
        self._action_log.load_state_dict(saved)
        resume_points = self._action_log.resume_points()
        if self._comm.any(resume_points is None) or resume_points is None:
            return f"a game is over {self._action_log.most_steps:,} steps long, too long to replay"
        self._action_log.note_latest(self._envs.start(resume_points))
        if self._action_log.fingerprint() != saved["fingerprint"]:
            spec = self._vec_spec.spec
            name = spec.name + ", with its wrappers," * bool(spec.wrappers)
            return f"{name} does not repeat itself from the same seed and actions"
        return None

    def _check_finite(
        self, array: np.ndarray, what: str, step: VecStep | None = None, first_row: int = 0
    ) -> None:
        if array.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(array)) < array.size:
            row = int(np.argwhere(~finite)[0, 0])
            when = f"at step {step.lengths[row]} of its game" if step else "from its reset"
            raise self._vec_spec.failure(
                [first_row + row], f"gave a non-finite {what} ({array[~finite][0]}) {when}."
            )
