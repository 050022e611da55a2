"""Distributions over rows of actions [..., width].

Sampling takes its noise as an argument, so one draw serves a rollout and no global generator is
touched. `torch.distributions` offers neither, and checks its arguments at every step.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Distribution(Protocol):
    def sample(self, noise: Tensor) -> Tensor: ...
    def mode(self) -> Tensor: ...
    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Categorical:
    """Independent choices, from logits [..., width, most choices]."""

    logits: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        """`noise` is standard Gumbel."""
        return (self.logits + noise).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.logits.log_softmax(-1)
        chosen = log_probs.gather(-1, actions[..., None])
        return chosen.sum((-2, -1)), -(log_probs.exp() * log_probs).sum((-2, -1))


@dataclass(frozen=True)
class Gaussian:
    """Independent normals. The environment clips a sample; its probability is of the unclipped."""

    mean: Tensor
    log_std: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        """`noise` is standard normal."""
        return self.mean + self.log_std.exp() * noise

    def mode(self) -> Tensor:
        return self.mean

    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_normaliser = (self.log_std + HALF_LOG_TWO_PI).expand_as(self.mean)
        squared_distance = ((actions - self.mean) * torch.exp(-self.log_std)).square()
        return -(0.5 * squared_distance + log_normaliser).sum(-1), (0.5 + log_normaliser).sum(-1)
