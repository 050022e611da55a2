"""A2C with experience replay, corrected by V-trace (Espeholt et al. 2018, arXiv:1802.01561).

An update learns from the fresh rollout, and from short sequences in the replay buffer, which an
older policy mu played. With rho_t = pi(a_t|s_t) / mu(a_t|s_t), their loss has these terms:

    c_t         = min(1, rho_t)
    A_t         = delta_t + discount_t * lambda * c_{t+1} * A_{t+1}
    R_t         = V(s_t) + c_t * A_t
    policy loss = -mean(c_t * A_t * log pi(a_t|s_t))
    KL penalty  = c_kl * mean(rho_t - 1 - log rho_t),   an estimate of KL(mu || pi)

On fresh steps rho is 1, and this is A2C's loss. c_kl is --kl-coef. The steps are shared out
between --gradient-steps batches, of which the first holds the fresh rollout.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import floor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from a2c.algorithms.a2c import A2C, Steps
from a2c.algorithms.algorithm import BatchMetrics
from a2c.algorithms.returns import vtrace_advantages
from a2c.rollouts.buffer import RawSteps, Rollout
from a2c.rollouts.replay_buffer import ReplayBuffer, shifted
from a2c.runtime.devices import on_device
from a2c.runtime.seeding import Stream

# Where mu all but ruled an action out, rho is huge, and one such step would swamp the batch.
MAX_LOG_RATIO = 3.0


def kl_estimate(log_ratios: Tensor) -> Tensor:
    """Returns an estimate of KL(mu || pi) from log(pi / mu) of the actions that mu drew."""
    log_ratios = log_ratios.clamp(max=MAX_LOG_RATIO)
    return (log_ratios.expm1() - log_ratios).mean()


class ReplayBatch(NamedTuple):
    """The steps of one gradient step."""

    has_rollout: bool = False  # The fresh rollout is among them.
    size: int = 0  # How many rollouts' worth of old steps it has.
    places: Tensor | None = None  # Where those lie in the buffer.
    shifts: Tensor | None = None
    weights: Tensor | float = 1.0  # Importance weights, if they were not drawn uniformly.
    noise: Tensor | None = None  # For any actions that the loss samples.


class ReplayA2C(A2C):
    """Learns from --replay-ratio old steps for each new one, in --gradient-steps batches."""

    needs_policy_outputs = True
    log_keys = (*A2C.log_keys, "replay_value_loss", "replay_weight", "replay_kl")
    columns: tuple[str, ...] = ("bonuses",)  # The numbers that the loss stores with each step.

    def setup(self) -> None:
        self.raw = RawSteps.allocate(
            self.rollout, self.spaces, self.model, with_finals=self.needs_final_observations
        )
        self.generator = self.streams.generator(Stream.REPLAY)
        self.buffer = ReplayBuffer(
            self.config,
            self.rollout,
            self.raw,
            self.model,
            self.shard,
            self.generator,
            self.columns,
        )
        self._a2c_weight = 1.0  # What the objectives multiply our loss by.

    def batches(self, rollout: Rollout) -> Iterator[ReplayBatch]:
        """Stores the rollout, and shares the update's steps out between the batches."""
        self.buffer.add(rollout)
        ratio, steps = self.config.replay_ratio, self.config.gradient_steps
        updates = self.buffer.steps_added // len(rollout.actions)
        # These are sequences of each environment, of which the fresh rollout is one.
        each, spare = divmod(1 + floor(updates * ratio) - floor((updates - 1) * ratio), steps)
        first, *others = (each + (step < spare) for step in range(steps))
        yield self.draw(first - 1)._replace(has_rollout=True)
        for count in others:
            batch = self.draw(count)
            if batch.places is not None:
                yield batch

    def calls_objectives(self, *batch: Any) -> bool:
        return ReplayBatch(*batch).has_rollout

    def draw(self, count: int) -> ReplayBatch:
        """Draws `count` rollouts' worth of old steps, or none while the buffer holds too few."""
        places = self.buffer.draw(count)
        if places is None:
            return ReplayBatch()
        return ReplayBatch(size=count, places=places, shifts=self.draw_shifts(count))

    def draw_shifts(self, per_env: int) -> Tensor | None:
        """Returns the corners at which `with_shifts` crops, if --random-shift is on."""
        if not self.config.random_shift:
            return None
        # Every rank draws for all environments, so the number of ranks changes no shift.
        shape, choices = (2, per_env, self.shard.total), 2 * self.config.random_shift + 1
        corners = torch.randint(choices, shape, generator=self.generator).numpy()
        return on_device(corners[..., self.shard.rows].reshape(2, -1), self.model.device)

    def with_shifts(self, steps: Rollout, corners: Tensor | None) -> Rollout:
        """Returns `steps` with all images of each sequence moved by that sequence's shift."""
        if corners is None:
            return steps
        moved = shifted(steps.observations, corners, self.config.random_shift)
        return replace(steps, observations=moved)

    def loss(self, rollout: Rollout, *fields: Any) -> tuple[Tensor, BatchMetrics]:
        """Returns the mean loss of the batch's steps. Objectives see only the fresh rollout."""
        batch = ReplayBatch(*fields)  # The recorder needs each tensor as its own argument.
        if not batch.has_rollout:
            loss, scalars = self.loss_of_old_steps(batch)
            return self._a2c_weight * loss, BatchMetrics(scalars)
        fresh_loss, metrics, contribution = self.rollout_loss(rollout)
        self._a2c_weight = contribution.a2c_weight
        if isinstance(contribution.bonus, Tensor):
            self.buffer.set_newest("bonuses", contribution.bonus)
        if batch.places is None:
            return fresh_loss, metrics
        loss, scalars = self.loss_of_old_steps(batch)
        total = (fresh_loss + batch.size * contribution.added_to(loss)) / (1 + batch.size)
        return total, replace(metrics, scalars=metrics.scalars | scalars)

    def loss_of_old_steps(self, batch: ReplayBatch) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the loss of the steps that `draw` chose, and the numbers to log of it."""
        assert batch.places is not None
        sequences, bonuses = self.buffer.sequences(batch.places)
        return self.replay_loss(self.with_shifts(sequences, batch.shifts), bonuses)

    def replay_loss(self, sequences: Rollout, bonuses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns V-trace's loss on replayed sequences, and the numbers to log of it."""
        assert sequences.log_probs is not None
        with torch.no_grad(), self.train_mode(False):
            last_value = self.model(sequences.observations[-1]).values
            # Dropout in a user's encoder would otherwise pass for a change of policy.
            noise_free = self.evaluate_actions(sequences) if self.has_own_encoder else None
        output, log_probs, entropies = self.evaluate_actions(sequences)
        values, log_ratios = output.values.detach(), log_probs - sequences.log_probs
        if noise_free is not None:
            values = noise_free[0].values
            log_ratios = log_ratios + (noise_free[1] - log_probs).detach()  # Keeps the gradient.
        log_ratios, config = sequences.mask_autoresets(log_ratios), self.config
        with torch.no_grad():
            weights = sequences.mask_autoresets(log_ratios.clamp(max=0).exp())
            advantages = vtrace_advantages(
                self.rewards(sequences, bonuses),
                config.gamma * ~sequences.starts[1:],
                values,
                last_value,
                weights,
                config.gae_lambda,
            )
        steps = Steps(
            log_probs=log_probs,
            entropies=entropies,
            values=output.values,
            advantages=self.normalize_if_asked(advantages, sequences, weights),
            returns=advantages + values,
            old_log_probs=sequences.log_probs,
            old_values=values,
        )
        loss, terms = self.total_loss(steps)
        kl = kl_estimate(log_ratios)
        scalars = {
            "replay_value_loss": terms["value_loss"],
            "replay_weight": weights.mean(),
            "replay_kl": kl,
        }
        return loss + config.kl_coef * kl, scalars

    def replay_state(self) -> dict[str, Any] | None:
        return self.buffer.state_dict()

    def load_replay_state(self, state: dict[str, Any] | None) -> None:
        if state is None:
            self.shard.comm.log_info("The checkpoint has no replay buffer, so that starts empty.")
        else:
            self.buffer.load_state_dict(state)
