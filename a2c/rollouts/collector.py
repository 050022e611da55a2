"""The host's half of collecting a rollout: stepping the environments, and checking their steps."""

import time
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c.archive.archive import Archive
from a2c.archive.runner import make_offers, take_reports
from a2c.distributed.shard import Shard
from a2c.envs.errors import EnvFailure, EnvInterrupted
from a2c.envs.nesting import to_arrays
from a2c.envs.vector.interface import ResumePoint, VecEnv, VecStep
from a2c.envs.vector.watchdog import GRACE_SECONDS, stop_requested
from a2c.envs.wrapper_state import Layers, Snapshot, WrapperState, merged
from a2c.errors import RunError
from a2c.metrics.timing import Timer
from a2c.rollouts.action_log import ActionLog
from a2c.rollouts.actor import Actor, Part
from a2c.rollouts.buffer import Rollout
from a2c.rollouts.demonstrations import Demonstrations
from a2c.rollouts.stats import RolloutStats
from a2c.runs.checkpoint import layers_from_entry, layers_to_entry
from a2c.runtime.cpu import rest_threads
from a2c.runtime.devices import pinned, using_threads


class Collector:
    """Collects rollouts from this rank's environments.

    Its state changes only once every rank's rollout is whole, so a run can be saved after a fault.
    The wrappers of new games start from the agent's `wrapper_state`, which it keeps up to date.
    """

    def __init__(
        self,
        envs: VecEnv,
        actor: Actor,
        shard: Shard,
        timer: Timer,
        wrapper_state: WrapperState,
        archive: Archive | None,
        demonstrations: Demonstrations | None,
        *,
        clip_rewards: bool,
    ) -> None:
        self.envs, self.archive, self._demonstrations = envs, archive, demonstrations
        self._actor, self._shard, self._comm, self._timer = actor, shard, shard.comm, timer
        self._wrapper_state, self._clip_rewards = wrapper_state, clip_rewards
        self._num_steps, device = len(actor.rollout.actions), actor.model.device
        self._action_log = ActionLog(shard, envs.config.spaces.actions, envs.can_rebuild_games)
        self._game_over = np.zeros((self._num_steps, shard.size), bool)  # Unscored games too.
        self._snapshots: list[Snapshot] = []  # Of all ranks, as the last whole rollout left them.
        free_cores = shard.comm.cores() - torch.get_num_threads()
        self._workers_need_our_cores = device.type == "cpu" and envs.num_workers > max(
            free_cores, 0
        )
        # All arrays of a step lie in one block, which a GPU reads in place. That is safe, since
        # no environment writes to it until the GPU has given the next actions.
        self._pinning = ExitStack()
        self._pinning.enter_context(pinned(envs.out.calls.base, device))

    @torch.inference_mode()
    def start(self, first_game: int = 0) -> None:
        """Starts a new game in every environment. A game's number goes into its seed."""
        points = self._action_log.start_afresh(first_game)
        step = self._start_envs(points, [each.now for each in self._snapshots])
        self._check_finite("observation", step.observations, None, first_row=0)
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
                stats = None if stop else self._play_rollout(update)
            self._timer.lap("act")
            gathered = self._comm.all_gather_object(stats)
            self._timer.lap("ranks")
        except EnvFailure:
            self._actor.discard_rollout()
            raise
        rank_stats = [each for each in gathered if each is not None]
        if stats is None or len(rank_stats) < len(gathered):
            self._actor.discard_rollout()
            return None

        self._actor.end_rollout(stats.rewards)
        self._action_log.add(stats.actions, self._game_over)
        self._action_log.note_latest(self.envs.out)
        all_stats = RolloutStats.concatenate(rank_stats)
        self._keep(all_stats.snapshots)
        if self.archive:
            self.archive.add(all_stats.reports)
        if self._demonstrations is not None:
            self._demonstrations.end_rollout(self._actor.rollout, self._shard)
        self._timer.lap("act")
        return self._actor.rollout, all_stats

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of all ranks' environments, so that any number of ranks can resume."""
        state = self._actor.state_dict() | {"journal": self._action_log.state_dict()}
        if self._snapshots:
            state["wrappers"] = [list(map(layers_to_entry, each)) for each in self._snapshots]
        if self.archive:
            state["archive"] = self.archive.state_dict()
        if self._demonstrations is not None:
            state["demonstrations"] = self._demonstrations.state_dict()
        return state

    def resume(self, state: dict[str, Any]) -> str | None:
        """Continues the saved games. If it has to start fresh ones instead, it returns why."""
        saved = [Snapshot(*map(layers_from_entry, each)) for each in state.get("wrappers", ())]
        self._snapshots = saved if len(saved) == self._shard.total else []
        if self._demonstrations is not None and "demonstrations" in state:
            self._demonstrations.load_state_dict(state["demonstrations"])
        obstacle = None
        if self.archive:
            obstacle = self.archive.load_state_dict(state.pop("archive", None))
        obstacle = obstacle or self._rebuild_games(state["journal"])
        if obstacle:
            self.start(first_game=max(state["journal"]["games"]) + 1)
        self._actor.load_state_dict(state, same_games=obstacle is None)
        return obstacle

    def close(self) -> None:
        """Lets go of the environments' memory. Call it before they are closed."""
        self._pinning.close()

    def _play_rollout(self, update: int) -> RolloutStats:
        """With two parts, each one acts while the other's environments step."""
        envs, parts = self.envs, self._actor.parts
        stats = RolloutStats.allocate(self._num_steps, envs.num_envs, envs.config.spaces.actions)
        self._deadline: float | None = None
        if self.archive:
            make_offers(envs, self.archive.offers(update)[self._shard.rows])
        with using_threads(1) if len(parts) > 1 else nullcontext():  # The workers need the cores.
            for part in parts:
                self._start_step(0, part)
            for t in range(self._num_steps):
                self._give_up_if_stopping()
                for part in parts:
                    self._finish_step(t, part, stats)
                    if t + 1 < self._num_steps:
                        self._start_step(t + 1, part)
        if self.archive:
            stats.reports.extend(take_reports(envs))
        stats.snapshots.extend(self._read_snapshots())
        return stats

    def _start_step(self, t: int, part: Part) -> None:
        if self._demonstrations is not None:
            self._demonstrations.ask_expert(t, self.envs)
        actions: Any = self._actor.sample_actions(part, t)
        if not self.envs.takes_tensors:  # A simulator's are checked later, so as not to wait here.
            actions = actions.numpy(force=True)
            _check_actions(actions)
        if self._workers_need_our_cores:
            rest_threads()
        self.envs.step_async(actions, part.rows)

    def _finish_step(self, t: int, part: Part, stats: RolloutStats) -> None:
        self._timer.lap("act")
        rows = part.rows
        step = self.envs.step_wait(rows)
        self._timer.lap_environments(step.busy_seconds)
        stats.actions[t, rows] = to_arrays(step.actions)
        if self.envs.takes_tensors:
            _check_actions(stats.actions[t, rows])
        self._check_finite("reward", step.rewards, step, rows.start)
        self._check_finite("observation", step.observations, step, rows.start)

        stats.rewards[t, rows] = np.sign(step.rewards) if self._clip_rewards else step.rewards
        stats.ended[t, rows] = ended = step.terminated | step.truncated
        self._game_over[t, rows] = step.game_over
        has_ending = np.count_nonzero(ended)
        if has_ending:
            self._check_finite("final observation", step.final_observations, step, rows.start)
            stats.game_over[t, rows] = is_scored = step.game_over & ~step.is_unscored
            stats.games.add(step, is_scored.nonzero()[0])
        self._actor.observe(part, t, step, ended if has_ending else None)

    def _give_up_if_stopping(self) -> None:
        """A scheduler's SIGKILL may follow its first signal sooner than a slow rollout ends."""
        if stop_requested.is_set():
            self._deadline = self._deadline or time.monotonic() + GRACE_SECONDS
            if time.monotonic() > self._deadline:
                raise EnvInterrupted("The rollout under way is slow, so it was dropped.")

    def _check_finite(self, what: str, array: Any, step: VecStep | None, first_row: int) -> None:
        if _is_finite(array):
            return
        array = to_arrays(array)
        place = tuple(np.argwhere(~np.isfinite(array))[0])
        when = f"at step {step.lengths[place[0]]} of its game" if step else "from its reset"
        cause = f"gave a non-finite {what} ({array[place]}) {when}."
        raise self.envs.config.failure([first_row + int(place[0])], cause)

    def _start_envs(self, points: list[ResumePoint], wrappers: list[Layers]) -> VecStep:
        """`wrappers` holds the state of all ranks' environments. Any other takes the agent's."""
        ours = wrappers[self._shard.rows] or [()] * len(points)
        points = [
            replace(point, wrappers=layers or self._wrapper_state.layers)
            for point, layers in zip(points, ours, strict=True)
        ]
        step = self.envs.start(points)
        self._action_log.note_latest(step)
        return step

    def _rebuild_games(self, saved: dict[str, Any]) -> str | None:
        """Plays the saved actions again, and returns any reason why that cannot work."""
        if not (self.envs.can_rebuild_games and "played" in saved):
            return "a vector environment from Python cannot rebuild its games"
        if len(saved["games"]) != self._shard.total:
            return "--num-processes changed"
        self._action_log.load_state_dict(saved)
        points = self._action_log.resume_points()
        if self._comm.any(points is None) or points is None:
            return f"a game is over {self._action_log.max_steps:,} steps long, too long to rebuild"
        if self.archive:
            pairs = zip(points, self.archive.starts()[self._shard.rows], strict=True)
            points = [replace(point, start=start) for point, start in pairs]
        self._start_envs(points, [each.at_start for each in self._snapshots])
        if self._action_log.fingerprint() != saved["fingerprint"]:
            env = self.envs.config.env
            name = f"{env.name}, with its wrappers," if env.wrappers else env.name
            return f"{name} does not repeat itself from the same seed and actions"
        self._keep(self._shard.all_gather(self._read_snapshots()))
        return None

    def _read_snapshots(self) -> list[Snapshot]:
        return self.envs.snapshots() if self.envs.config.spaces.wrapper_roles else []

    def _keep(self, snapshots: list[Snapshot]) -> None:
        """A save takes these, so it need not ask environments that may have died since."""
        self._snapshots = snapshots
        self._wrapper_state.layers = merged([each.now for each in snapshots]) if snapshots else ()


def _check_actions(actions: np.ndarray) -> None:
    if not _is_finite(actions):
        raise RunError("the policy chose a non-finite action. Try a lower --lr.")


def _is_finite(array: np.ndarray | Tensor) -> bool:
    if isinstance(array, np.ndarray):
        return array.dtype.kind != "f" or np.count_nonzero(np.isfinite(array)) == array.size
    # A sum is far faster than a test of each number, and is finite only if they all are.
    return not array.is_floating_point() or bool(array.sum().isfinite() or array.isfinite().all())
