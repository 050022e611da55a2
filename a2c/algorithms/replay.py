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

from dataclasses import dataclass, replace
from functools import partial
from math import floor

import torch
from torch import Tensor

from a2c.algorithms.a2c import A2C, a2c_loss
from a2c.algorithms.returns import vtrace_advantages
from a2c.algorithms.update_metrics import UpdateMetrics
from a2c.algorithms.user_modules import UserModules
from a2c.rollouts.buffer import Rollout
from a2c.rollouts.replay_buffer import ReplayBuffer

# Where mu all but ruled an action out, rho is huge, and one such step would swamp the batch.
LARGEST_LOG_RATIO = 3.0


def kl_estimate(log_ratios: Tensor) -> Tensor:
    """Returns an estimate of KL(mu || pi) from log(pi / mu) of the actions that mu drew."""
    log_ratios = log_ratios.clamp(max=LARGEST_LOG_RATIO)
    return (log_ratios.expm1() - log_ratios).mean()


@dataclass
class ReplayA2C(A2C):
    """Learns from `ratio` replayed steps for each new one, in `gradient_steps` batches."""

    buffer: ReplayBuffer
    ratio: float
    gradient_steps: int
    kl_coef: float
    user_modules: UserModules

    def update(self, rollout: Rollout, lr: float) -> UpdateMetrics:
        """Returns the metrics as means over the gradient steps that have them."""
        count, *other_counts = self._sequences_in_each_batch(rollout)
        first = self.gradient_step(partial(self.mixed_loss, per_env=count - 1), rollout, lr)
        steps = [first]
        for count in other_counts:
            if (replayed := self.buffer.sample(count)) is not None:
                steps.append(self.gradient_step(partial(self._later_loss, first), replayed, lr))
        return UpdateMetrics.mean_of(steps, first.contribution, first.values, first.returns)

    def mixed_loss(self, rollout: Rollout, per_env: int) -> tuple[Tensor, UpdateMetrics]:
        """Returns the mean loss of the rollout and of `per_env` old sequences of each environment.

        Objectives see only the rollout.
        """
        loss, metrics = self.loss(rollout)
        if isinstance(metrics.contribution.bonus, Tensor):
            self.buffer.add_bonus(metrics.contribution.bonus)
        if (replayed := self.buffer.sample(per_env)) is None:
            return loss, metrics
        replay_loss, scalars = self.replay_loss(*replayed)
        total = (loss + per_env * metrics.contribution.added_to(replay_loss)) / (1 + per_env)
        return total, replace(metrics, scalars=metrics.scalars | scalars)

    def replay_loss(self, sequences: Rollout, bonuses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns V-trace's loss on replayed sequences, and the numbers to log of it."""
        assert sequences.log_probs is not None
        with torch.no_grad(), self.user_modules.training(False):
            last_value = self.model(sequences.observations[-1]).values
            # Dropout in a user's encoder would otherwise pass for a change of policy.
            may_be_noisy = self.user_modules.encoder is not None
            noise_free = self.evaluate_actions(sequences) if may_be_noisy else None
        output, log_probs, entropies = self.evaluate_actions(sequences)
        values, log_ratios = output.values.detach(), log_probs - sequences.log_probs
        if noise_free is not None:
            values = noise_free[0].values
            log_ratios = log_ratios + (noise_free[1] - log_probs).detach()  # Keeps the gradient.
        log_ratios, settings = sequences.mask_autoresets(log_ratios), self.settings
        with torch.no_grad():
            weights = sequences.mask_autoresets(log_ratios.clamp(max=0).exp())
            advantages = vtrace_advantages(
                self.rewards(sequences, bonuses),
                settings.gamma * ~sequences.starts[1:],
                values,
                last_value,
                weights,
                settings.gae_lambda,
            )
        loss, terms = a2c_loss(
            log_probs,
            entropies,
            output.values,
            self.normalize_if_asked(advantages, sequences),
            advantages + values,
            value_loss_coef=settings.value_loss_coef,
            entropy_coef=settings.entropy_coef,
        )
        kl = kl_estimate(log_ratios)
        scalars = {
            "replay_value_loss": terms["value_loss"].detach(),
            "replay_weight": weights.mean(),
            "replay_kl": kl.detach(),
        }
        return loss + self.kl_coef * kl, scalars

    def _later_loss(
        self, first: UpdateMetrics, replayed: tuple[Rollout, Tensor]
    ) -> tuple[Tensor, UpdateMetrics]:
        loss, scalars = self.replay_loss(*replayed)
        return first.contribution.a2c_weight * loss, replace(first, scalars=scalars)

    def _sequences_in_each_batch(self, rollout: Rollout) -> list[int]:
        """Counts them for one environment. The fresh rollout is one of the first batch's."""
        updates = self.buffer.steps_added // len(rollout.actions)
        total = 1 + floor(updates * self.ratio) - floor((updates - 1) * self.ratio)
        each, spare = divmod(total, self.gradient_steps)
        return [each + (step < spare) for step in range(self.gradient_steps)]
