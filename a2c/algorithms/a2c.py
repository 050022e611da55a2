"""Advantage actor-critic (A2C), the synchronous form of A3C (Mnih et al. 2016, arXiv:1602.01783).

N environments play T steps with the policy pi, and one gradient step is taken on all of them:

    A_t  = the advantage of step t, by GAE (see returns.py)
    R_t  = A_t + V(s_t), which is the n-step return when lambda is 1
    loss = c_v * mean((R_t - V(s_t))^2) - mean(A_t * log pi(a_t|s_t)) - c_e * mean(H(pi(.|s_t)))

H is the entropy, c_v is --value-loss-coef and c_e is --entropy-coef. The three terms are the
methods `value_loss`, `policy_loss` and `entropy`, and a subclass can replace any of them.
"""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import mse_loss

from a2c.algorithms.algorithm import Algorithm, BatchMetrics
from a2c.objectives import Contribution
from a2c.rollouts.buffer import Rollout


class Steps(NamedTuple):
    """The inputs of the loss: tensors of one shape, with an entry for each step of a batch.

    The first three come from the present weights, and have gradients. The others have none.
    """

    log_probs: Tensor  # Of the actions that were taken.
    entropies: Tensor
    values: Tensor
    advantages: Tensor  # Standardized under --normalize-advantages.
    returns: Tensor  # The critic's targets.
    old_log_probs: Tensor  # As they were when the steps were played.
    old_values: Tensor  # The values from which the advantages were computed.


class A2C(Algorithm):
    """Takes one gradient step on each rollout, by `Algorithm.learn`."""

    def policy_loss(self, steps: Steps) -> Tensor:
        """Returns the policy's term of the loss."""
        return -(steps.advantages * steps.log_probs).mean()

    def value_loss(self, steps: Steps) -> Tensor:
        """Returns the critic's term of the loss, before --value-loss-coef weighs it."""
        return mse_loss(steps.values, steps.returns)

    def entropy(self, steps: Steps) -> Tensor:
        """Returns the entropy bonus, before --entropy-coef weighs it."""
        return steps.entropies.mean()

    def total_loss(self, steps: Steps) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns the weighted sum of the three terms, and the numbers to log by their names."""
        entropy = self.entropy(steps)
        value_loss = self.value_loss(steps)
        policy_loss = self.policy_loss(steps)
        bonus = self.entropy_coef() * entropy
        loss = self.config.value_loss_coef * value_loss + policy_loss - bonus
        return loss, {"entropy": entropy, "value_loss": value_loss, "policy_loss": policy_loss}

    def loss(self, rollout: Rollout) -> tuple[Tensor, BatchMetrics]:
        return self.rollout_loss(rollout)[:2]

    def rollout_loss(self, rollout: Rollout) -> tuple[Tensor, BatchMetrics, Contribution]:
        """Returns the loss of a whole rollout, from one pass of the network over its steps."""
        output, log_probs, entropies = self.evaluate_actions(rollout)
        contribution = self.objectives(rollout, output)  # Of add-ons, such as curiosity.

        # With Dropout or BatchNorm in a user's encoder, only the values from acting are noise-free.
        values = output.values.detach() if rollout.values is None else rollout.values
        advantages = self.advantages(rollout, values, contribution.bonus)
        returns = advantages + values

        steps = Steps(
            log_probs=log_probs,
            entropies=entropies,
            values=output.values,
            advantages=self.normalize_if_asked(advantages, rollout).detach(),
            returns=rollout.critic_targets(returns, output.values).detach(),
            old_log_probs=log_probs.detach(),
            old_values=values,
        )
        loss, terms = self.total_loss(steps)
        self.optimizer.accumulate_fisher(log_probs, output.values)  # Only K-FAC does anything.
        metrics = BatchMetrics(terms | contribution.scalars, values, returns, contribution.details)
        return contribution.added_to(loss), metrics, contribution
