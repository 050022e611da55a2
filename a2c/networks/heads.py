"""The policy heads on top of the features, one for each kind of action.

A policy head turns features into a distribution, and draws the noise that it samples with. So the
noise of a whole rollout is drawn at once, and no global generator is touched.
`torch.distributions` cannot do that, and checks every argument.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import groupby
from math import log, log1p, pi, prod, sqrt

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from a2c.envs.actions import ActionMapper
from a2c.networks.encoders import Dense

FORBIDDEN_LOGIT = -1e9  # Finite, so that a forbidden action adds 0 to the entropy and not NaN.
POLICY_GAIN = 0.01  # Small, so that the first policy is close to uniform.
# Choices are padded to the size of the largest, unless that would add more logits than this.
MAX_PADDING = 10_000
# Real numbers start with less noise beside discrete choices, whose advantages that noise blurs.
MIXED_LOG_STD = -1.0
# An action with a range starts with a deviation of 0.5, so that hardly any sample is clipped.
RANGE_LOG_STD = -0.7
# The scale of actions may be wrong a thousandfold, so it is learnt this many times as fast.
SCALE_SPEED = 10
# How far a mean can lie past a bound. This lets most of the samples be the bound itself.
MEAN_OVERSHOOT = 0.2
# A squashed Gaussian's deviation lies between these, before it is squashed.
MIN_LOG_STD, MAX_LOG_STD = -7.0, 1.0
MAX_SQUASHED = 1 - 1e-6  # This keeps atanh finite at a bound.
# The points and weights of Gauss-Hermite quadrature, for a mean over a standard normal.
QUADRATURE = ((-sqrt(3), 1 / 6), (0.0, 2 / 3), (sqrt(3), 1 / 6))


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

    def mixed_with_uniform(self, epsilon: float) -> "Distribution":
        """Returns the mixture that makes uniformly random choices with probability `epsilon`."""
        return self  # Real numbers have no uniform distribution.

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
        own_weight = log1p(-epsilon) if epsilon < 1 else FORBIDDEN_LOGIT
        return Categorical(torch.logaddexp(own + own_weight, uniform + log(epsilon)))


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
        log_normalizer = (self.log_std + 0.5 * log(2 * pi)).expand_as(self.mean)
        squared_distance = ((actions - self.mean) * torch.exp(-self.log_std)).square()
        return -(0.5 * squared_distance + log_normalizer).sum(-1), (0.5 + log_normalizer).sum(-1)


@dataclass(frozen=True)
class SquashedGaussian(Gaussian):
    """Independent normals, whose samples pass through tanh where `has_range` is true.

    This is the policy of soft actor-critic (Haarnoja et al. 2018, arXiv:1801.01290). No sample is
    clipped, so each has a gradient. `mean` and `log_std` are those from before the tanh.
    """

    has_range: Tensor
    scale: Tensor  # The head's learnt scale, in which the Q critic measures actions.

    def sample(self, noise: Tensor) -> Tensor:
        return self._squash(super().sample(noise))

    def mode(self) -> Tensor:
        return self._squash(self.mean)

    def log_prob_and_entropy(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        inside = actions.clamp(-MAX_SQUASHED, MAX_SQUASHED)
        # This is atanh, which ONNX and MPS lack.
        unsquashed = torch.where(self.has_range, (inside.log1p() - (-inside).log1p()) / 2, actions)
        log_probs, entropies = super().log_prob_and_entropy(unsquashed)
        deviation = self.log_std.exp()
        # The entropy has no closed form. Its estimate from a sample would add noise.
        for point, weight in QUADRATURE:
            entropies = entropies + weight * self._log_slope(self.mean + point * deviation)
        return log_probs - self._log_slope(unsquashed), entropies

    def _squash(self, numbers: Tensor) -> Tensor:
        return torch.where(self.has_range, numbers.tanh(), numbers)

    def _log_slope(self, numbers: Tensor) -> Tensor:
        """Returns the sum of log(1 - tanh(x)^2), in a form that stays finite."""
        log_slopes = 2 * (log(2) - numbers - softplus(-2 * numbers))
        return (log_slopes * self.has_range).sum(-1)


@dataclass(frozen=True)
class Mixed(Distribution):
    """Discrete choices, and then real numbers that are independent of them, in one row of floats.

    A row of noise has the choices' noise, flattened from `noise_shape`, and then the numbers'.
    """

    choices: Categorical | GroupedCategorical
    reals: Gaussian
    noise_shape: tuple[int, ...]

    logits = property(lambda self: self.choices.logits)
    probs = property(lambda self: self.choices.probs)
    mean = property(lambda self: self.reals.mean)
    log_std = property(lambda self: self.reals.log_std)
    scale = property(lambda self: self.reals.scale)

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
        return replace(self, choices=self.choices.mixed_with_uniform(epsilon))

    def _split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        reals = self.reals.mean.shape[-1]
        return rows[..., :-reals], rows[..., -reals:]


class CategoricalHead(nn.Module):
    """The policy for discrete actions. `nvec` gives the number of values of each choice."""

    # Where the choices are grouped by size, these put the logits and the choices in that order.
    columns: Tensor
    choices: Tensor
    order: Tensor

    def __init__(self, features: int, nvec: tuple[int, ...]) -> None:
        super().__init__()
        self._nvec = nvec
        self.noise_shape: tuple[int, ...] = (len(nvec), max(nvec))
        self._is_ragged = len(set(nvec)) > 1
        self.linear = Dense(features, sum(nvec), POLICY_GAIN)
        self._groups: list[tuple[int, int]] = []  # The number of choices in each, and their size.
        if prod(self.noise_shape) - sum(nvec) > MAX_PADDING:
            self.noise_shape = (sum(nvec),)
            self._groups = [(len(list(group)), size) for size, group in groupby(sorted(nvec))]
            sizes = torch.tensor(nvec)
            columns = sizes.repeat_interleave(sizes).argsort(stable=True)
            self.register_buffer("columns", columns, persistent=False)
            self.register_buffer("choices", sizes.argsort(stable=True), persistent=False)
            self.register_buffer("order", self.choices.argsort(), persistent=False)

    def forward(self, features: Tensor, masks: Tensor | None) -> Categorical | GroupedCategorical:
        """Returns the distribution for features [..., F] and masks [..., sum(nvec)]."""
        logits = self.linear(features)
        if masks is not None:
            logits = logits.masked_fill(~masks, FORBIDDEN_LOGIT)
        if self._groups:
            parts = logits[..., self.columns].split([prod(shape) for shape in self._groups], -1)
            pairs = zip(parts, self._groups, strict=True)
            groups = [Categorical(part.unflatten(-1, shape)) for part, shape in pairs]
            choices = self.choices.split([count for count, _ in self._groups])
            return GroupedCategorical(groups, list(choices), self.order)
        if self._is_ragged:
            rows = logits.split(self._nvec, -1)
            logits = torch.cat([pad_logits(row, self.noise_shape[1]) for row in rows], -1)
        return Categorical(logits.view(*logits.shape[:-1], *self.noise_shape))

    def noise(self, batch: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draws Gumbel noise for sampling a batch of actions of the shape `batch`.

        Every head draws on the CPU, so that a seed gives the same noise on every device.
        """
        uniform = torch.rand((*batch, *self.noise_shape), generator=generator)
        return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()


class GaussianHead(nn.Module):
    """The policy for continuous actions, with a learnt deviation that no observation changes.

    An action's range is mapped to [-1, 1], and the useful actions may fill only a small part of
    it. So a learnt scale s of at most 1 multiplies both the mean and the deviation:

        mean = limit(s * linear(features)),    deviation = s * exp(log_std)

    `limit` changes nothing inside the `bounds` [2, reals], and flattens out just past them. A mean
    that lay far outside would have all its samples clipped, and no gradient to bring it back.
    """

    has_range: Tensor
    bounds: Tensor

    def __init__(self, features: int, actions: ActionMapper, log_std: float = 0.0) -> None:
        super().__init__()
        self.linear = Dense(features, actions.format.reals, POLICY_GAIN)
        self.register_buffer("has_range", torch.tensor(actions.has_range))
        self.register_buffer("bounds", torch.tensor(actions.limits, dtype=torch.float32))
        self.log_std = nn.Parameter(
            torch.where(self.has_range, min(log_std, RANGE_LOG_STD), log_std)
        )
        self.log_scale = nn.Parameter(torch.zeros(actions.format.reals))

    def forward(self, features: Tensor, masks: Tensor | None) -> Distribution:
        return self.gaussian(features)

    def gaussian(self, features: Tensor) -> Gaussian:
        """Returns the distribution of the real numbers, for features [..., F]."""
        log_scale = self.learnt_log_scale()
        mean = self.linear(features) * log_scale.exp()
        return Gaussian(self._limit(mean), self.log_std + log_scale)

    def _limit(self, mean: Tensor) -> Tensor:
        inside = mean.clamp(*self.bounds.unbind())
        return inside + MEAN_OVERSHOOT * torch.tanh((mean - inside) / MEAN_OVERSHOOT)

    def learnt_log_scale(self) -> Tensor:
        """Returns log s. The parameter is mirrored at 0, since a clamp would have no gradient."""
        scaled = SCALE_SPEED * self.log_scale * self.has_range
        return torch.where(scaled > 0, -scaled, scaled)

    def noise(self, batch: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randn((*batch, len(self.log_std)), generator=generator)


class MixedHead(GaussianHead):
    """The policy for actions that have both discrete choices and real numbers."""

    def __init__(self, features: int, actions: ActionMapper) -> None:
        choices = CategoricalHead(features, actions.format.nvec)
        super().__init__(features, actions, MIXED_LOG_STD)
        self.choices = choices

    def forward(self, features: Tensor, masks: Tensor | None) -> Mixed:
        choices = self.choices(features, masks)
        return Mixed(choices, self.gaussian(features), self.choices.noise_shape)

    def noise(self, batch: tuple[int, ...], generator: torch.Generator) -> Tensor:
        gumbel = self.choices.noise(batch, generator).flatten(len(batch))
        return torch.cat([gumbel, super().noise(batch, generator)], -1)


class SquashedHead(GaussianHead):
    """The mean actor-critic's policy for continuous actions. Each state has its own deviation."""

    def __init__(self, features: int, actions: ActionMapper, log_std: float = 0.0) -> None:
        super().__init__(features, actions, log_std)
        self.spread = Dense(features, actions.format.reals, POLICY_GAIN)

    def gaussian(self, features: Tensor) -> Gaussian:
        log_std = self.log_std + self.spread(features)
        # Without a range the action is sinh(u), which a deviation over 1 would make huge.
        highest = MAX_LOG_STD * self.has_range
        # Unlike a clamp, these limits leave a gradient.
        log_std = highest - softplus(highest - log_std)
        log_std = MIN_LOG_STD + softplus(log_std - MIN_LOG_STD)
        log_scale = self.learnt_log_scale()
        scale = log_scale.exp()
        mean = self.linear(features) * scale
        mean = torch.where(self.has_range, mean, self._limit(mean))
        return SquashedGaussian(mean, log_std + log_scale, self.has_range, scale.detach())


class MixedSquashedHead(MixedHead, SquashedHead):
    """The mean actor-critic's policy for both discrete choices and real numbers."""


def policy_head(
    features: int, actions: ActionMapper, *, squashes: bool
) -> CategoricalHead | GaussianHead:
    if not actions.format.reals:
        return CategoricalHead(features, actions.format.nvec)
    if actions.format.nvec:
        return (MixedSquashedHead if squashes else MixedHead)(features, actions)
    return (SquashedHead if squashes else GaussianHead)(features, actions)
