"""The rank regularizer of Luo et al. (2020, I4R), and a log of the singular values it acts on."""

from typing import Any

import torch
from torch import Tensor

from a2c.distributed.shard import Shard
from a2c.networks.actor_critic import PolicyOutput
from a2c.objectives.objective import AddOn, Contribution
from a2c.rollouts.buffer import Rollout
from a2c.runtime.cpu import for_solver

# Beyond this ratio the features count as rank-deficient, and the penalty stops growing.
MAX_RATIO = 1000


def singular_values(features: Tensor) -> Tensor:
    """Returns the singular values of features [T, N, F] as a matrix [T * N, F], largest first."""
    sigmas: Tensor = torch.linalg.svdvals(for_solver(features.flatten(0, -2).float()))
    return sigmas.to(features.device)


def max_minus_min(sigmas: Tensor) -> Tensor:
    """Returns the largest singular value minus the smallest."""
    return sigmas[0] - sigmas[-1]


def max_divide_min(sigmas: Tensor) -> Tensor:
    """Returns the largest singular value over the smallest, up to `MAX_RATIO`."""
    # The lift is a constant, so the gradient still raises the smallest value.
    lift = (sigmas[0] / MAX_RATIO + 1e-12 - sigmas[-1]).clamp(min=0).detach()
    return sigmas[0] / (sigmas[-1] + lift)


PENALTIES = {"maxminusmin": max_minus_min, "maxdividemin": max_divide_min}

# A ratio of singular values is far steeper than their difference.
USUAL_COEFFICIENTS = {"maxminusmin": 1e-4, "maxdividemin": 1e-6}


class RankRegularizer(AddOn):
    """Penalizes the spread of the singular values of the policy's last hidden layer."""

    def __init__(self, kind: str, coefficient: float | None, shard: Shard) -> None:
        super().__init__()
        self._penalty, self._shard = PENALTIES[kind], shard
        self._coefficient = USUAL_COEFFICIENTS[kind] if coefficient is None else coefficient

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        penalty = self._penalty(singular_values(self._shard.widen(output.features)))
        return Contribution(self._coefficient * penalty, scalars={"rank_penalty": penalty})


class SpectrumLog(AddOn):
    """Logs the singular values of the last hidden layer as `sigmas`. It adds no loss."""

    def __init__(self, shard: Shard) -> None:
        super().__init__()
        self._shard = shard

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        features = output.features.detach()

        def spectrum() -> dict[str, Any]:
            sigmas = singular_values(self._shard.all_gather(features, axis=1)).tolist()
            return {"sigmas": [float(f"{sigma:.4g}") for sigma in sigmas]}

        return Contribution(details=spectrum)
