"""Distributions over actions.

Sampling takes its noise as an argument, so the noise of a whole rollout is drawn at once, and no
global generator is touched. `torch.distributions` cannot do that, and checks every argument.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import torch
from torch import Tensor

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
# Finite, so that a forbidden action adds 0 to the entropy and not NaN.
FORBIDDEN_LOGIT = -1e9


class Distribution(ABC):
    """A distribution over actions [..., A], where A is 1 for a Discrete space."""

    @abstractmethod
    def sample(self, noise: Tensor) -> Tensor:
        """Returns actions, given noise from the head that made the distribution."""

    @abstractmethod
    def mode(self) -> Tensor:
        """Returns the likeliest actions."""

    @abstractmethod
    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log-probabilities [...] of `actions`, and the entropies [...]."""

    @abstractmethod
    def mixed_with_uniform(self, epsilon: float) -> "Distribution":
        """Returns the mixture that takes a uniformly random action with probability `epsilon`."""

    def log_prob(self, actions: Tensor) -> Tensor:
        return self.log_prob_and_entropy(actions)[0]

    def entropy(self) -> Tensor:
        return self.log_prob_and_entropy(self.mode())[1]


@dataclass(frozen=True)
class Categorical(Distribution):
    """Independent discrete choices. `logits` [..., A, max(nvec)] has a row for each of the A."""

    logits: Tensor

    @property
    def probs(self) -> Tensor:
        """The probabilities [..., A, max(nvec)], which are 0 for values that a choice lacks."""
        return self.logits.softmax(-1)

    def sample(self, noise: Tensor) -> Tensor:
        """Returns actions by the Gumbel-max trick, from Gumbel `noise` shaped as the logits."""
        return (self.logits + noise).argmax(-1)

    def mode(self) -> Tensor:
        return self.logits.argmax(-1)

    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.logits.log_softmax(-1)
        chosen = log_probs.gather(-1, actions[..., None])
        return chosen.sum((-2, -1)), -(log_probs.exp() * log_probs).sum((-2, -1))

    def mixed_with_uniform(self, epsilon: float) -> "Categorical":
        if not epsilon:
            return self
        own = self.logits.log_softmax(-1)
        uniform = torch.where(own > FORBIDDEN_LOGIT / 2, 0, own.detach()).log_softmax(-1)
        own_weight = math.log1p(-epsilon) if epsilon < 1 else FORBIDDEN_LOGIT
        return Categorical(torch.logaddexp(own + own_weight, uniform + math.log(epsilon)))


@dataclass(frozen=True)
class GroupedCategorical(Distribution):
    """The same distribution as `Categorical`, for choices of very different sizes.

    Each of `groups` holds the choices of one size, so none is padded. `choices` has each group's
    indices among the A, and `order` [A] puts the groups' results back in the choices' order.
    """

    groups: list[Categorical]
    choices: list[Tensor]
    order: Tensor

    @property
    def logits(self) -> Tensor:
        """The logits [..., A, max(nvec)], padded as those of `Categorical` are."""
        width = max(group.logits.shape[-1] for group in self.groups)
        padded = [pad_logits(group.logits, width) for group in self.groups]
        return torch.cat(padded, -2).index_select(-2, self.order)

    @property
    def probs(self) -> Tensor:
        return self.logits.softmax(-1)

    def sample(self, noise: Tensor) -> Tensor:
        """Returns actions, from Gumbel `noise` [..., sum(nvec)]."""
        noises = noise.split([group.logits.shape[-2:].numel() for group in self.groups], -1)
        pairs = zip(self.groups, noises, strict=True)
        actions = [group.sample(part.reshape(group.logits.shape)) for group, part in pairs]
        return torch.cat(actions, -1)[..., self.order]

    def mode(self) -> Tensor:
        return torch.cat([group.mode() for group in self.groups], -1)[..., self.order]

    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        pairs = zip(self.groups, self.choices, strict=True)
        parts = [group.log_prob_and_entropy(actions[..., choices]) for group, choices in pairs]
        log_probs, entropies = (torch.stack(each).sum(0) for each in zip(*parts, strict=True))
        return log_probs, entropies

    def mixed_with_uniform(self, epsilon: float) -> "GroupedCategorical":
        return replace(self, groups=[group.mixed_with_uniform(epsilon) for group in self.groups])


def pad_logits(logits: Tensor, width: int) -> Tensor:
    """Pads the last axis with logits even lower than masked ones, so they are never chosen."""
    return torch.nn.functional.pad(logits, (0, width - logits.shape[-1]), value=2 * FORBIDDEN_LOGIT)


@dataclass(frozen=True)
class Gaussian(Distribution):
    """Independent normals. The environment gets clipped samples, and the loss unclipped ones."""

    mean: Tensor
    log_std: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        """Returns actions from `noise`, which is standard normal and shaped as the mean."""
        return self.mean + self.log_std.exp() * noise

    def mode(self) -> Tensor:
        return self.mean

    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_normalizer = (self.log_std + HALF_LOG_TWO_PI).expand_as(self.mean)
        squared_distance = ((actions - self.mean) * torch.exp(-self.log_std)).square()
        return -(0.5 * squared_distance + log_normalizer).sum(-1), (0.5 + log_normalizer).sum(-1)

    def mixed_with_uniform(self, epsilon: float) -> "Gaussian":
        assert not epsilon, "the settings refuse it: there is no uniform choice among real numbers"
        return self


@dataclass(frozen=True)
class Mixed(Distribution):
    """Discrete choices, and then real numbers that are independent of them, in one row of floats.

    A row of noise has the choices' noise, flattened from `noise_shape`, and then the numbers'.
    """

    choices: Categorical | GroupedCategorical
    reals: Gaussian
    noise_shape: tuple[int, ...]

    @property
    def logits(self) -> Tensor:
        return self.choices.logits

    @property
    def probs(self) -> Tensor:
        return self.choices.probs

    @property
    def mean(self) -> Tensor:
        return self.reals.mean

    @property
    def log_std(self) -> Tensor:
        return self.reals.log_std

    def sample(self, noise: Tensor) -> Tensor:
        gumbel, normal = self._split(noise)
        chosen = self.choices.sample(gumbel.unflatten(-1, self.noise_shape))
        return torch.cat([chosen.float(), self.reals.sample(normal)], -1)

    def mode(self) -> Tensor:
        return torch.cat([self.choices.mode().float(), self.reals.mode()], -1)

    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        chosen, numbers = self._split(actions)
        choice_log_probs, choice_entropies = self.choices.log_prob_and_entropy(chosen.long())
        real_log_probs, real_entropies = self.reals.log_prob_and_entropy(numbers)
        return choice_log_probs + real_log_probs, choice_entropies + real_entropies

    def mixed_with_uniform(self, epsilon: float) -> "Mixed":
        """Mixes only the discrete choices, since real numbers have no uniform distribution."""
        return replace(self, choices=self.choices.mixed_with_uniform(epsilon))

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        reals = self.reals.mean.shape[-1]
        return rows[..., :-reals], rows[..., -reals:]
