"""Collects rollouts from a simulator, whose tensors go into the rollout on the device."""

from typing import Any

import torch
from torch import Tensor

from a2c.envs.runner import ResumePoint
from a2c.envs.tensors import to_arrays
from a2c.envs.vector.protocol import rows_of
from a2c.envs.vector.step import VecStep
from a2c.envs.wrapper_state.saved import Layers
from a2c.errors import RunError
from a2c.rollouts.collector import NON_FINITE_ACTION, Collector
from a2c.rollouts.stats import Games, RolloutStats
from a2c.simulators.simulator import Simulator


class TensorCollector(Collector):
    """The host gets a rollout's statistics once, at its end, and nothing loops over environments.

    A simulator cannot rebuild single games, so in place of an action log there is only a count.
    """

    _envs: Simulator
    _game = 0  # It rises with each rollout, so that a resume gets a seed that is new.

    def _start_games(self, first_game: int, wrappers: list[Layers]) -> VecStep:
        self._game = first_game
        resume_points = [ResumePoint(first_game)] * self._shard.size
        if self._vec_spec.spaces.wrapper_roles:
            resume_points = self._with_wrappers(resume_points, wrappers)
        step = self._envs.start_tensors(resume_points)
        self._check_finite(to_arrays(step.observations), "observation")
        return step

    def _play_rollout(self, update: int) -> tuple[RolloutStats, VecStep]:
        actor, endings = self._actor, []
        self._rewards = rewards = torch.empty_like(actor.rollout.rewards, device=self._envs.device)
        ended, game_over = torch.zeros(2, *rewards.shape, dtype=torch.bool, device=rewards.device)
        self._deadline = None
        for t, actions in enumerate(actor.rollout.actions):
            self._give_up_if_stopping()
            for part in actor.parts:
                actor.sample_actions(part, t)
            self._timer.lap("act")
            step: Any = self._envs.step_tensors(actions)
            self._timer.lap("emulate")
            self._check_step(step, actions)
            rewards[t] = step.rewards.sign() if self._clip_rewards else step.rewards
            if self._envs.has_endings:
                torch.logical_or(step.terminated, step.truncated, out=ended[t])
                game_over[t] = step.game_over
                rows = step.game_over.nonzero()[:, 0]
                cut_off = step.truncated & ~step.terminated
                endings.append(
                    [x[rows] for x in (step.scores, step.lengths, step.game_stats, cut_off)]
                )
            for part in actor.parts:
                actor.observe(part, t, rows_of(step, part.rows), ended[t, part.rows])
        stats = RolloutStats(
            actions=actor.rollout.actions.numpy(force=True),
            rewards=rewards.numpy(force=True),
            ended=ended.numpy(force=True),
            game_over=game_over.numpy(force=True),
            games=_on_host(endings),
            snapshots=self._read_snapshots(),
        )
        return stats, step

    def _end_rollout(self, stats: RolloutStats, last_step: VecStep) -> None:
        self._actor.end_rollout(self._rewards)
        self._game += 1

    def _journal(self) -> dict[str, Any]:
        return {"games": [self._game]}

    def _rebuild_games(self, saved: dict[str, Any]) -> str | None:
        return "a simulator cannot rebuild its games"

    def _check_step(self, step: Any, actions: Tensor) -> None:
        """One sum shows whether anything is not finite. Only then does the host look for where."""
        arrays = {"reward": step.rewards, "observation": step.observations}
        if self._envs.has_endings:
            arrays["final observation"] = step.final_observations
        total = actions.sum().to(step.rewards.device)
        for array in arrays.values():
            total = total + array.sum() if array.is_floating_point() else total
        if not total.isfinite():
            if not actions.isfinite().all():
                raise RunError(NON_FINITE_ACTION)
            for what, array in arrays.items():
                self._check_finite(to_arrays(array), what, step)


def _on_host(endings: list[list[Tensor]]) -> Games:
    """Joins the steps' columns of finished games."""
    if not endings:
        return Games()
    scores, lengths, stats, cut_off = map(torch.cat, zip(*endings, strict=True))
    numbers = list(zip(*stats.T.tolist(), strict=True)) or [()] * len(stats)
    return Games(scores.tolist(), lengths.tolist(), numbers, cut_off.tolist())
