"""Advantage actor-critic (A2C), the synchronous form of A3C (Mnih et al. 2016, arXiv:1602.01783).

N environments play T steps with the policy pi, and one gradient step is taken on all of them:

    A_t  = the advantage of step t, by GAE (see returns.py)
    R_t  = A_t + V(s_t), which is the n-step return when lambda is 1
    loss = c_v * mean((R_t - V(s_t))^2) - mean(A_t * log pi(a_t|s_t)) - c_e * mean(H(pi(.|s_t)))

H is the entropy, c_v is --value-loss-coef and c_e is --entropy-coef.
"""

from torch import Tensor
from torch.nn.functional import mse_loss

from a2c.algorithms.algorithm import Algorithm
from a2c.algorithms.metrics import BatchMetrics
from a2c.objectives.objective import Contribution
from a2c.rollouts.buffer import Rollout


def a2c_loss(
    log_probs: Tensor,
    entropies: Tensor,
    values: Tensor,
    advantages: Tensor,
    returns: Tensor,
    *,
    value_loss_coef: float,
    entropy_coef: float,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Returns the A2C loss, and its three terms by the names that they are logged under.

    All tensors are [T, N]. `log_probs` are those of the actions that were taken. No gradient
    flows into `advantages` or `returns`.
    """
    entropy = entropies.mean()
    value_loss = mse_loss(values, returns.detach())
    policy_loss = -(advantages.detach() * log_probs).mean()
    loss = value_loss_coef * value_loss + policy_loss - entropy_coef * entropy
    return loss, {"entropy": entropy, "value_loss": value_loss, "policy_loss": policy_loss}


class A2C(Algorithm):
    """Takes one gradient step on each rollout, by `Algorithm.learn`."""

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

        loss, terms = a2c_loss(
            log_probs,
            entropies,
            output.values,
            self.normalize_if_asked(advantages, rollout),
            rollout.critic_targets(returns, output.values),
            value_loss_coef=self.config.value_loss_coef,
            entropy_coef=self.config.entropy_coef,
        )
        self.optimizer.accumulate_fisher(log_probs, output.values)  # Only K-FAC does anything.
        metrics = BatchMetrics(terms | contribution.scalars, values, returns, contribution.details)
        return contribution.added_to(loss), metrics, contribution
