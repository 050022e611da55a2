"""Proximal policy optimization (PPO) of Schulman et al. (2017, arXiv:1707.06347).

Each rollout is used for several epochs of minibatch steps. The loss is A2C's, but for the policy's
term, which stops rewarding a step once the policy has moved far from the one that acted:

    ratio_t     = pi(a_t|s_t) / pi_old(a_t|s_t)
    policy loss = -mean(min(ratio_t * A_t, clip(ratio_t, 1 - eps, 1 + eps) * A_t))

eps is --clip-param. The advantages A and the returns are computed once for each rollout.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c.algorithms.a2c import A2C, Steps
from a2c.algorithms.algorithm import BatchMetrics, UpdateMetrics
from a2c.objectives import NO_CONTRIBUTION
from a2c.rollouts.buffer import PER_ENV, Rollout
from a2c.runtime.devices import on_device
from a2c.runtime.seeding import Stream
from a2c.settings.checks import minibatch_unit

# Thousands of continuous actions can take a ratio past float32's range within one update.
MAX_LOG_RATIO = 20.0


def probability_ratios(steps: Steps) -> tuple[Tensor, Tensor]:
    """Returns pi / pi_old of the actions that were taken, and its logarithm."""
    log_ratios = (steps.log_probs - steps.old_log_probs).clamp(max=MAX_LOG_RATIO)
    return log_ratios.exp(), log_ratios


class PPO(A2C):
    """Takes a gradient step on each minibatch, for --ppo-epoch passes over each rollout.

    A minibatch is made of single `steps`; or of `sequences`, a span of time in all environments,
    for objectives that look ahead; or of whole `environments`, for an LSTM.
    """

    needs_policy_outputs = True
    log_keys = (*A2C.log_keys, "approx_kl", "clip_fraction")

    def setup(self) -> None:
        self._unit, num_units = minibatch_unit(self.config)
        self._num_minibatches = min(self.config.num_mini_batch, num_units)
        # It is equal on all ranks, so their number changes no minibatch.
        self._generator = self.streams.generator(Stream.MINIBATCHES)
        self._advantages = torch.zeros_like(self.rollout.rewards)
        self._returns = torch.zeros_like(self.rollout.rewards)

    def policy_loss(self, steps: Steps) -> Tensor:
        """Returns the clipped surrogate loss."""
        ratios, _ = probability_ratios(steps)
        clipped = ratios.clamp(1 - self.config.clip_param, 1 + self.config.clip_param)
        return -torch.minimum(ratios * steps.advantages, clipped * steps.advantages).mean()

    def total_loss(self, steps: Steps) -> tuple[Tensor, dict[str, Tensor]]:
        """Also logs how far the policy has moved."""
        loss, terms = super().total_loss(steps)
        with torch.no_grad():
            ratios, log_ratios = probability_ratios(steps)
            clipped = ratios.clamp(1 - self.config.clip_param, 1 + self.config.clip_param)
            terms["approx_kl"] = (ratios - 1 - log_ratios).mean()
            terms["clip_fraction"] = (ratios != clipped).float().mean()
        return loss, terms

    def update(self, rollout: Rollout, lr: float) -> UpdateMetrics:
        """Computes the advantages, with the objectives' bonus, and then takes the steps."""
        assert rollout.values is not None
        whole = NO_CONTRIBUTION
        if self.objectives:
            # CUDA cannot capture learning while an earlier pass awaits its backward pass. Only
            # an objective that is never captured may differentiate in here.
            with torch.set_grad_enabled(
                not all(x.can_be_captured for x in self.objectives.values())
            ):
                whole = self.objectives(rollout, self.evaluate_actions(rollout)[0])
        self._advantages.copy_(self.advantages(rollout, rollout.values, whole.bonus))
        torch.add(self._advantages, rollout.values, out=self._returns)

        metrics = super().update(rollout, lr)
        scalars = {name: value for name, value in whole.scalars.items() if name not in metrics}
        metrics.add(BatchMetrics(scalars, rollout.values, self._returns, whole.details))
        return metrics

    def batches(self, rollout: Rollout) -> Iterator[tuple[Tensor, float]]:
        """Yields the indices of this rank's part of each minibatch, and that part's weight."""
        draw = self._draw_spans if self._unit == "sequences" else self._draw_samples
        for _ in range(self.config.ppo_epoch):
            indices, weights = zip(*draw(len(rollout.actions)), strict=True)
            epoch = on_device(np.concatenate(indices), self.model.device)
            yield from zip(epoch.split_with_sizes(list(map(len, indices))), weights, strict=True)

    def loss(self, rollout: Rollout, index: Tensor, weight: float) -> tuple[Tensor, BatchMetrics]:  # type: ignore[override]
        """Returns the loss of one minibatch."""
        minibatch, advantages, returns = self.minibatch(rollout, index)
        if not weight:  # The steps only fill this rank's empty part, so none may be counted.
            minibatch = replace(minibatch, autoreset=torch.ones_like(returns, dtype=torch.bool))
        assert minibatch.log_probs is not None and minibatch.values is not None
        output, log_probs, entropies = self.evaluate_actions(minibatch)
        contribution = self.objectives(minibatch, output)
        steps = Steps(
            log_probs=log_probs,
            entropies=entropies,
            values=output.values,
            advantages=self.normalize_if_asked(advantages, minibatch).detach(),
            returns=minibatch.critic_targets(returns, output.values).detach(),
            old_log_probs=minibatch.log_probs,
            old_values=minibatch.values,
        )
        loss, terms = self.total_loss(steps)
        loss, scalars = contribution.added_to(loss), terms | contribution.scalars
        if weight != 1:  # Ranks get parts of different sizes.
            loss, scalars = weight * loss, {name: weight * x for name, x in scalars.items()}
        return loss, BatchMetrics(scalars)

    def minibatch(self, rollout: Rollout, index: Tensor) -> tuple[Rollout, Tensor, Tensor]:
        """Returns the part of the rollout at `index`, with its advantages and its returns."""

        def take(array: Tensor) -> Tensor:
            if self._unit == "steps":
                return array.flatten(0, 1).index_select(0, index)[None]
            if self._unit == "environments":
                return array.index_select(1, index)
            return array.index_select(0, index if len(array) > len(rollout.actions) else index[:-1])

        arrays = rollout.arrays()
        taken: Any = {name: take(array) for name, array in arrays.items() if name not in PER_ENV}
        if self._unit == "sequences":
            values = torch.cat([arrays["values"], rollout.last_value[None]])
            taken["last_value"] = values.index_select(0, index[-1:])[0]
        else:
            envs = index % self.shard.size
            taken |= {name: arrays[name].index_select(0, envs) for name in PER_ENV}
        part = replace(rollout, **taken, is_minibatch=True)
        return part, take(self._advantages), take(self._returns)

    def _draw_spans(self, steps: int) -> Iterator[tuple[np.ndarray, float]]:
        """A span's last index is of the observation that its last step led to."""
        count = self._num_minibatches
        spans = list(pairwise(steps * i // count for i in range(count + 1)))
        for i in self._permutation(count).tolist():
            yield np.arange(spans[i][0], spans[i][1] + 1), 1.0

    def _draw_samples(self, steps: int) -> Iterator[tuple[np.ndarray, float]]:
        shard = self.shard
        size = shard.total * (steps if self._unit == "steps" else 1)
        for chosen in np.array_split(self._permutation(size), self._num_minibatches):
            if shard.is_whole:
                yield chosen, 1.0
                continue
            times, envs = chosen // shard.total, chosen % shard.total - shard.rows.start
            ours = (times * shard.size + envs)[(envs >= 0) & (envs < shard.size)]
            # Every rank must make a backward pass, even if it has no part in this minibatch.
            index = ours if len(ours) else np.zeros(2, np.int64)
            yield index, len(ours) / len(chosen) / shard.share

    def _permutation(self, size: int) -> np.ndarray:
        return torch.randperm(size, generator=self._generator).numpy()
