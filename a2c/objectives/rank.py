"""The rank regulariser of Luo et al. (I4R), and the spectrum that it acts on."""

from typing import Any

import torch
from torch import Tensor

from a2c.networks.actor_critic import PolicyOutput
from a2c.objectives.objective import Contribution, Objective
from a2c.rollout import Rollout

# Beyond this ratio the features count as rank-deficient, and the penalty stops growing.
LARGEST_RATIO = 1000


def singular_values(features: Tensor) -> Tensor:
    """Of the matrix with one row a step, largest first."""
    # The trainer reports non-finite features, better than the solver's error would.
    sigmas: Tensor = torch.linalg.svdvals(features.flatten(0, -2).float().nan_to_num(0, 0, 0))
    return sigmas


def max_minus_min(sigmas: Tensor) -> Tensor:
    return sigmas[0] - sigmas[-1]


def max_divide_min(sigmas: Tensor) -> Tensor:
    # The lift is a constant, so the gradient still raises the smallest value.
    lift = (sigmas[0] / LARGEST_RATIO + 1e-12 - sigmas[-1]).clamp(min=0).detach()
    return sigmas[0] / (sigmas[-1] + lift)


PENALTIES = {"maxminusmin": max_minus_min, "maxdividemin": max_divide_min}


class RankRegulariser(Objective):
    def __init__(self, kind: str, coefficient: float) -> None:
        super().__init__()
        self._penalty, self._coefficient = PENALTIES[kind], coefficient

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        penalty = self._penalty(singular_values(output.features))
        return Contribution(self._coefficient * penalty, scalars={"rank_penalty": penalty})


class SpectrumLog(Objective):
    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        def spectrum() -> dict[str, Any]:
            sigmas = singular_values(output.features.detach()).tolist()
            return {"sigmas": [float(f"{sigma:.4g}") for sigma in sigmas]}

        return Contribution(details=spectrum)
