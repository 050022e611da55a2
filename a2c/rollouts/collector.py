"""The host's half of collecting a rollout: stepping the environments, and checking their steps."""

import time
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from a2c.archive.archive import Archive
from a2c.distributed.shard import Shard
from a2c.envs.errors import EnvFailure, EnvInterrupted
from a2c.envs.runner import ResumePoint
from a2c.envs.vector.protocol import VecEnvSpec, VectorEnv, as_async, rows_of
from a2c.envs.vector.step import VecStep
from a2c.envs.vector.watchdog import GRACE_SECONDS, stop_requested
from a2c.envs.wrapper_state.saved import Layers, Snapshot, WrapperState, merged
from a2c.errors import RunError
from a2c.metrics.timer import Timer
from a2c.rollouts.action_log import ActionLog
from a2c.rollouts.actor import Actor, Part
from a2c.rollouts.buffer import Rollout
from a2c.rollouts.stats import RolloutStats, finished_game
from a2c.runs.wrapper_entries import layers_from_entry, layers_to_entry
from a2c.runtime.cpu import rest_threads
from a2c.runtime.devices import pinned, using_threads

NON_FINITE_ACTION = "the policy chose a non-finite action. Try a lower --lr."


class Collector:
    """Collects rollouts from this rank's environments.

    Its state changes only once every rank's rollout is whole, so a run can be saved after a fault.
    Set `shares_cores` if workers need the cores that torch's threads compute on. New games'
    wrappers start from the agent's `wrapper_state`, which is then kept up to date.
    """

    def __init__(
        self,
        vec_spec: VecEnvSpec,
        envs: VectorEnv,
        actor: Actor,
        shard: Shard,
        timer: Timer,
        wrapper_state: WrapperState,
        archive: Archive | None,
        *,
        clip_rewards: bool,
        shares_cores: bool,
    ) -> None:
        self._vec_spec, self._envs, self._async_envs = vec_spec, envs, as_async(envs)
        self._actor, self._shard, self._comm, self._timer = actor, shard, shard.comm, timer
        self._clip_rewards, self._shares_cores = clip_rewards, shares_cores
        self._num_steps = len(actor.rollout.actions)
        self._action_log = ActionLog(shard, vec_spec.spaces.actions)
        self._pinning = ExitStack()
        self._wrapper_state, self.archive = wrapper_state, archive
        self._game_over = np.zeros((self._num_steps, shard.size), bool)  # Unscored games too.
        self._snapshots: list[Snapshot] = []  # Of all ranks, as the last whole rollout left them.

    @torch.inference_mode()
    def start(self, first_game: int = 0) -> None:
        """Starts a new game in every environment. A game's number goes into its seed."""
        step = self._start_games(first_game, [each.now for each in self._snapshots])
        self._comm.barrier()
        self._keep(self._shard.all_gather(self._read_snapshots()))
        self._actor.reset(step)
        if self.archive:
            self.archive.forget_games()

    @torch.inference_mode()
    def collect(self, update: int, *, stop: bool = False) -> tuple[Rollout, RolloutStats] | None:
        """Plays T steps, and returns this rank's rollout with the statistics of all ranks'.

        If any rank passes `stop`, all return None and stay as they were. That rank sends None in
        place of its statistics, so the ranks need no further exchange to agree on stopping.
        """
        self._actor.begin_rollout(update)
        try:
            with self._comm.sharing_errors():
                stats, last_step = (None, None) if stop else self._play_rollout(update)
            self._timer.lap("act")
            gathered = self._comm.all_gather_object(stats)
            self._timer.lap("ranks")
        except EnvFailure:
            self._actor.discard_rollout()
            raise
        rank_stats = [each for each in gathered if each is not None]
        if stats is None or last_step is None or len(rank_stats) < len(gathered):
            self._actor.discard_rollout()
            return None
        self._end_rollout(stats, last_step)
        self._keep((whole := RolloutStats.concatenate(rank_stats)).snapshots)
        if self.archive:
            self.archive.add(whole.reports)
        self._timer.lap("act")
        return self._actor.rollout, whole

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of all ranks' environments, so that any number of ranks can resume."""
        state = self._actor.state_dict() | {"journal": self._journal()}
        if self._snapshots:
            state["wrappers"] = [list(map(layers_to_entry, each)) for each in self._snapshots]
        return state | ({"archive": self.archive.state_dict()} if self.archive else {})

    def resume(self, state: dict[str, Any]) -> str | None:
        """Continues the saved games. If it has to start fresh ones instead, it returns why."""
        saved = [Snapshot(*map(layers_from_entry, each)) for each in state.get("wrappers", ())]
        self._snapshots = saved if len(saved) == self._shard.total else []
        obstacle = (
            self.archive.load_state_dict(state.pop("archive", None)) if self.archive else None
        )
        if obstacle := obstacle or self._rebuild_games(state["journal"]):
            self.start(first_game=max(state["journal"]["games"]) + 1)
        self._actor.load_state_dict(state, same_games=obstacle is None)
        return obstacle

    def close(self) -> None:
        """Lets go of the environments' memory. Call it before they are closed."""
        self._pinning.close()

    def _read_snapshots(self) -> list[Snapshot]:
        return self._envs.call("snapshot") if self._vec_spec.spaces.wrapper_roles else []

    def _keep(self, snapshots: list[Snapshot]) -> None:
        """A save takes these, so it need not ask environments that may have died since."""
        self._snapshots = snapshots
        self._wrapper_state.layers = merged([each.now for each in snapshots]) if snapshots else ()

    def _start_games(self, first_game: int, wrappers: list[Layers]) -> VecStep:
        step = self._start_envs(self._action_log.start_afresh(first_game), wrappers)
        self._check_finite(step.observations, "observation")
        self._action_log.note_latest(step)
        return step

    def _start_envs(self, resume_points: list[ResumePoint], wrappers: list[Layers]) -> VecStep:
        """All arrays of all steps lie in one block, which a GPU then reads in place.

        That is safe, since no environment writes to it until the GPU has given the next actions.
        """
        self._pinning.close()
        step = self._envs.start(self._with_wrappers(resume_points, wrappers))
        self._pinning.enter_context(pinned(step.actions.base, self._actor.model.device))
        return step

    def _with_wrappers(
        self, points: list[ResumePoint], wrappers: list[Layers]
    ) -> list[ResumePoint]:
        """`wrappers` has all ranks' environments' state. One without any takes the agent's."""
        ours = wrappers[self._shard.rows] or [()] * len(points)
        return [
            replace(point, wrappers=layers or self._wrapper_state.layers)
            for point, layers in zip(points, ours, strict=True)
        ]

    def _play_rollout(self, update: int) -> tuple[RolloutStats, VecStep]:
        """With two parts, each one acts while the other's environments step."""
        vec_spec, parts = self._vec_spec, self._actor.parts
        stats = RolloutStats.allocate(self._num_steps, vec_spec.size, vec_spec.spaces.actions)
        self._deadline: float | None = None
        if self.archive:
            self._envs.call("offer", self.archive.offers(update)[self._shard.rows])
        with using_threads(1) if len(parts) > 1 else nullcontext():  # The workers need the cores.
            for part in parts:
                self._start_step(0, part, stats)
            for t in range(self._num_steps):
                self._give_up_if_stopping()
                for part in parts:
                    step = self._finish_step(t, part, stats)
                    if t + 1 < self._num_steps:
                        self._start_step(t + 1, part, stats)
        if self.archive:
            stats.reports.extend(self._envs.call("take_report"))
        stats.snapshots.extend(self._read_snapshots())
        return stats, step

    def _end_rollout(self, stats: RolloutStats, last_step: VecStep) -> None:
        self._actor.end_rollout(stats.rewards)
        self._action_log.add(stats.actions, self._game_over)
        self._action_log.note_latest(last_step)

    def _journal(self) -> dict[str, Any]:
        return self._action_log.state_dict()

    def _start_step(self, t: int, part: Part, stats: RolloutStats) -> None:
        actions = stats.actions[t, part.rows]
        actions[:] = self._actor.sample_actions(part, t).numpy(force=True)
        if actions.dtype.kind == "f" and not np.isfinite(actions).all():
            raise RunError(NON_FINITE_ACTION)
        if self._shares_cores:
            rest_threads()
        self._async_envs.step_async(actions, part.rows)

    def _finish_step(self, t: int, part: Part, stats: RolloutStats) -> VecStep:
        """Waits for the part's environments, and returns the arrays of all environments."""
        self._timer.lap("act")
        rows = part.rows
        step = rows_of(whole := self._async_envs.step_wait(rows), rows)
        self._timer.lap_environments(step.busy_seconds)
        self._check_finite(step.rewards, "reward", step, rows.start)
        self._check_finite(step.observations, "observation", step, rows.start)
        stats.rewards[t, rows] = np.sign(step.rewards) if self._clip_rewards else step.rewards
        stats.ended[t, rows] = ended = step.terminated | step.truncated
        self._game_over[t, rows] = is_scored = step.game_over
        if self.archive:
            is_scored = is_scored & (step.lengths > 0)
        stats.game_over[t, rows] = is_scored
        if np.count_nonzero(ended):
            self._check_finite(step.final_observations, "final observation", step, rows.start)
        for row in is_scored.nonzero()[0].tolist():
            stats.games.append(finished_game(step, row))
        self._actor.observe(part, t, step, ended)
        return whole

    def _give_up_if_stopping(self) -> None:
        """A scheduler's SIGKILL may follow its first signal sooner than a slow rollout ends."""
        if stop_requested.is_set():
            self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS
            if time.monotonic() > self._deadline:
                raise EnvInterrupted("The rollout under way is slow, so it was dropped.")

    def _rebuild_games(self, saved: dict[str, Any]) -> str | None:
        if "played" not in saved:
            return "the run was in a simulator"
        if len(saved["games"]) != self._shard.total:
            return "--num-processes changed"
        self._action_log.load_state_dict(saved)
        resume_points = self._action_log.resume_points()
        if self._comm.any(resume_points is None) or resume_points is None:
            return f"a game is over {self._action_log.most_steps:,} steps long, too long to rebuild"
        if self.archive:
            pairs = zip(resume_points, self.archive.starts()[self._shard.rows], strict=True)
            resume_points = [replace(point, start=start) for point, start in pairs]
        at_start = [each.at_start for each in self._snapshots]
        self._action_log.note_latest(self._start_envs(resume_points, at_start))
        if self._action_log.fingerprint() != saved["fingerprint"]:
            spec = self._vec_spec.spec
            name = f"{spec.name}, with its wrappers," if spec.wrappers else spec.name
            return f"{name} does not repeat itself from the same seed and actions"
        self._keep(self._shard.all_gather(self._read_snapshots()))
        return None

    def _check_finite(
        self, array: np.ndarray, what: str, step: VecStep | None = None, first_row: int = 0
    ) -> None:
        if array.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(array)) < array.size:
            row = int(np.argwhere(~finite)[0, 0])
            when = f"at step {step.lengths[row].item()} of its game" if step else "from its reset"
            raise self._vec_spec.failure(
                [first_row + row], f"gave a non-finite {what} ({array[~finite][0]}) {when}."
            )
