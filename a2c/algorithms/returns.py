"""Advantages and returns."""

from collections.abc import Callable

import torch
from torch import Tensor

from a2c.networks.normalizers import discounted_sums


def generalized_advantages(
    rewards: Tensor, discounts: Tensor, values: Tensor, last_value: Tensor, gae_lambda: float
) -> Tensor:
    """Returns the advantages [T, N] by GAE (Schulman et al. 2016, arXiv:1506.02438).

        delta_t = r_t + discount_t * V_{t+1} - V_t,   with V_T = last_value
        A_t = delta_t + discount_t * lambda * A_{t+1},   with A_T = 0

    `rewards`, `discounts` and `values` are [T, N], and `last_value` is [N]. A discount is gamma,
    or 0 if its step ended the episode. The critic's target is A + V, which at lambda = 1 is the
    n-step return.
    """
    next_values = torch.cat([values[1:], last_value[None]])
    deltas = torch.addcmul(rewards, discounts, next_values) - values
    return discounted_sums(deltas, discounts * gae_lambda)


def vtrace_advantages(
    rewards: Tensor,
    discounts: Tensor,
    values: Tensor,
    last_value: Tensor,
    weights: Tensor,
    gae_lambda: float,
) -> Tensor:
    """Returns c_t * A_t [T, N] by V-trace (Espeholt et al. 2018, arXiv:1802.01561).

        A_t = delta_t + discount_t * lambda * c_{t+1} * A_{t+1},   with A_T = 0

    `weights` [T, N] are the truncated importance weights c. The rest is as for GAE, which this
    equals where they are all 1. The critic's target is the result plus V.
    """
    deltas = rewards + discounts * torch.cat([values[1:], last_value[None]]) - values
    advantages = [weights[-1] * deltas[-1]]
    for t in reversed(range(len(deltas) - 1)):
        advantages.append(weights[t] * (deltas[t] + discounts[t] * gae_lambda * advantages[-1]))
    return torch.stack(advantages[::-1])


def center(
    advantages: Tensor, counts: Tensor, sum_over_ranks: Callable[[Tensor], None]
) -> tuple[Tensor, Tensor]:
    """Returns A - mean(A), and the number of steps in that mean.

    Both tensors are [T, N]. `counts` is each step's weight, in the mean and in the result, and is
    1 or 0 unless the step is replayed. `sum_over_ranks` adds a tensor's copies up in place.
    """
    sums = torch.stack([counts.sum(), (counts * advantages).sum()])
    sum_over_ranks(sums)
    count, total = sums.unbind()
    return counts * (advantages - total / count.clamp(min=1)), count


def standardize(
    advantages: Tensor, counts: Tensor, sum_over_ranks: Callable[[Tensor], None]
) -> Tensor:
    """Returns (A - mean(A)) / (std(A) + 1e-8), with Bessel's correction as in Stable-Baselines3.

    The arguments are those of `center`.
    """
    centered, count = center(advantages, counts, sum_over_ranks)
    squares = centered.square().sum()
    sum_over_ranks(squares)
    std = (squares / (count - 1).clamp(min=1)).sqrt()
    return torch.where(count > 1, centered / (std + 1e-8), counts * advantages)
