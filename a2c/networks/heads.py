"""The heads on top of the features: a policy head for each kind of action, and the Q critic.

A policy head turns features into a distribution, and draws the noise that it samples with.
"""

from itertools import accumulate, groupby
from math import asinh, exp, prod, sinh, sqrt

import torch
from torch import Tensor, nn

from a2c.envs.actions import ActionMapper
from a2c.networks.distributions import (
    FORBIDDEN_LOGIT,
    Categorical,
    Distribution,
    Gaussian,
    GroupedCategorical,
    Mixed,
    pad_logits,
)
from a2c.networks.layers import Dense

# Small, so that the first policy is close to uniform.
POLICY_GAIN = 0.01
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

# The Q critic's histograms.
BINS = 51
SMOOTHING = 0.75  # The deviation of the target's Gaussian, in bins.
SPARE_BINS = 2  # At each end, so that the Gaussian around the largest value is nearly whole.
# An action's advantage is this many numbers. With a number for each bin, SOAP would be slow.
ADVANTAGE_RANK = 8
Q_GAIN = 0.01  # Small, so that all values start near 0.


class CategoricalHead(nn.Module):
    """The policy for discrete actions. `nvec` gives the number of values of each choice."""

    def __init__(self, features: int, nvec: tuple[int, ...]) -> None:
        super().__init__()
        self._nvec = nvec
        self.noise_shape: tuple[int, ...] = (len(nvec), max(nvec))
        self._is_ragged = len(set(nvec)) > 1
        self.linear = Dense(features, sum(nvec), POLICY_GAIN)

    def forward(
        self, features: Tensor, action_masks: Tensor | None
    ) -> Categorical | GroupedCategorical:
        """Returns the distribution for features [..., F] and masks [..., sum(nvec)]."""
        logits = self.linear(features)
        if action_masks is not None:
            logits = logits.masked_fill(~action_masks, FORBIDDEN_LOGIT)
        return self._distribution(logits)

    def noise(self, batch: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draws Gumbel noise for sampling a batch of actions of the shape `batch`."""
        device = self.linear.weight.device
        uniform = torch.rand((*batch, *self.noise_shape), generator=generator, device=device)
        return uniform.clamp_(min=1e-20).log_().neg_().log_().neg_()

    def _distribution(self, logits: Tensor) -> Categorical | GroupedCategorical:
        if self._is_ragged:
            rows = logits.split(self._nvec, -1)
            logits = torch.cat([pad_logits(row, self.noise_shape[1]) for row in rows], -1)
        return Categorical(logits.view(*logits.shape[:-1], *self.noise_shape))


class GroupedCategoricalHead(CategoricalHead):
    """A `CategoricalHead` that groups the choices by size, so that it need not pad them."""

    columns: Tensor
    choices: Tensor
    order: Tensor

    def __init__(self, features: int, nvec: tuple[int, ...]) -> None:
        super().__init__(features, nvec)
        self.noise_shape = (sum(nvec),)
        choices = sorted(range(len(nvec)), key=nvec.__getitem__)
        starts = [0, *accumulate(nvec)]
        # The number of choices in each group, and their size.
        self._shapes = [(len(list(group)), size) for size, group in groupby(sorted(nvec))]
        columns = torch.cat([torch.arange(starts[i], starts[i + 1]) for i in choices])
        self.register_buffer("columns", columns, persistent=False)
        self.register_buffer("choices", torch.tensor(choices), persistent=False)
        self.register_buffer("order", self.choices.argsort(), persistent=False)

    def _distribution(self, logits: Tensor) -> GroupedCategorical:
        parts = logits[..., self.columns].split([count * size for count, size in self._shapes], -1)
        pairs = zip(parts, self._shapes, strict=True)
        groups = [Categorical(part.unflatten(-1, shape)) for part, shape in pairs]
        choices = self.choices.split([count for count, _ in self._shapes])
        return GroupedCategorical(groups, list(choices), self.order)


def categorical_head(features: int, nvec: tuple[int, ...]) -> CategoricalHead:
    """Returns a head for discrete actions whose cost is linear in the number of their values."""
    is_wasteful = len(nvec) * max(nvec) - sum(nvec) > MAX_PADDING
    return (GroupedCategoricalHead if is_wasteful else CategoricalHead)(features, nvec)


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

    def forward(self, features: Tensor, action_masks: Tensor | None) -> Distribution:
        return self.gaussian(features)

    def gaussian(self, features: Tensor) -> Gaussian:
        """Returns the distribution of the real numbers, for features [..., F]."""
        log_scale = self.learnt_log_scale()
        mean = self.linear(features) * log_scale.exp()
        inside = mean.clamp(self.bounds[0], self.bounds[1])
        overshoot = MEAN_OVERSHOOT * torch.tanh((mean - inside) / MEAN_OVERSHOOT)
        return Gaussian(inside + overshoot, self.log_std + log_scale)

    def learnt_log_scale(self) -> Tensor:
        """Returns log s. The parameter is mirrored at 0, since a clamp would have no gradient."""
        slopes = torch.where(self.log_scale > 0, -SCALE_SPEED, SCALE_SPEED) * self.has_range
        return slopes * self.log_scale

    def noise(self, batch: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draws normal noise for sampling a batch of actions of the shape `batch`."""
        shape = (*batch, len(self.log_std))
        return torch.randn(shape, generator=generator, device=self.log_std.device)


class MixedHead(GaussianHead):
    """The policy for actions that have both discrete choices and real numbers."""

    def __init__(self, features: int, actions: ActionMapper) -> None:
        choices = categorical_head(features, actions.format.nvec)
        super().__init__(features, actions, MIXED_LOG_STD)
        self.choices = choices

    def forward(self, features: Tensor, action_masks: Tensor | None) -> Mixed:
        choices = self.choices(features, action_masks)
        return Mixed(choices, self.gaussian(features), self.choices.noise_shape)

    def noise(self, batch: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draws the noise of both kinds for sampling a batch of actions of the shape `batch`."""
        gumbel = self.choices.noise(batch, generator).flatten(len(batch))
        return torch.cat([gumbel, super().noise(batch, generator)], -1)


PolicyHead = CategoricalHead | GaussianHead


def policy_head(features: int, actions: ActionMapper) -> PolicyHead:
    """Returns the head that gives these actions."""
    if not actions.format.reals:
        return categorical_head(features, actions.format.nvec)
    if not actions.format.nvec:
        return GaussianHead(features, actions)
    return MixedHead(features, actions)


class QCritic(nn.Module):
    """Gives Q(s, a) for each value of each choice in `nvec`, from -`max_value` to `max_value`.

    It is a dueling head (Wang et al. 2016, arXiv:1511.06581) whose outputs are histograms over
    values, so it learns by classification. The target is a Gaussian around the return, cut into
    the same bins: HL-Gauss (Farebrother et al. 2024, arXiv:2403.03950). The bins are evenly spaced
    in asinh(value), so they are finest near 0.
    """

    edges: Tensor
    bin_values: Tensor

    def __init__(self, features: int, nvec: tuple[int, ...], max_value: float) -> None:
        super().__init__()
        self._shape = len(nvec), max(nvec), ADVANTAGE_RANK
        self.value = Dense(features, BINS, Q_GAIN)
        self.advantage = Dense(features, prod(self._shape), Q_GAIN)
        self.to_bins = Dense(ADVANTAGE_RANK, BINS, gain=sqrt(BINS / ADVANTAGE_RANK))
        width = 2 * asinh(max_value) / (BINS - 2 * SPARE_BINS)
        edges = width * (torch.arange(BINS + 1) - BINS / 2)
        # Smoothing and binning inflate a value by this factor, which bootstrapping would compound.
        bias = exp((SMOOTHING * width) ** 2 / 2) * sinh(width / 2) / (width / 2)
        self.register_buffer("edges", edges)
        self.register_buffer("bin_values", (edges[1:] - width / 2).sinh() / bias)

    def forward(self, features: Tensor) -> Tensor:
        """Turns features [..., F] into the histograms' logits [..., A, max(nvec), BINS]."""
        rows = features.flatten(0, -2)
        advantages = self.advantage(rows).unflatten(-1, self._shape)
        advantages = self.to_bins(advantages - advantages.mean(-2, keepdim=True))
        logits: Tensor = self.value(rows)[:, None, None] + advantages
        return logits.view(*features.shape[:-1], *logits.shape[1:])

    def means(self, logits: Tensor) -> Tensor:
        """Returns the values [...] of histograms with these logits [..., BINS]."""
        return logits.softmax(-1) @ self.bin_values

    def histograms(self, returns: Tensor) -> Tensor:
        """Returns the probabilities [..., BINS] to learn for `returns` [...]."""
        edges = self.edges
        centers = returns.asinh().clamp(edges[SPARE_BINS], edges[-1 - SPARE_BINS])
        deviation = SMOOTHING * (edges[1] - edges[0])
        masses = torch.erf((edges - centers[..., None]) / (sqrt(2) * deviation)).diff()
        return masses / masses.sum(-1, keepdim=True)
