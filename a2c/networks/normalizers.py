"""Normalizers of observations and rewards, and the running statistics behind them.

With --normalizer classic they follow the rule of Stable-Baselines3's `VecNormalize`. With
--normalizer robust they also work in any units, and cope with flags, constants and outliers.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from a2c.distributed.shard import Shard
from a2c.envs.observations import ObsFormat

CLIP = 10.0
# These are added to a variance before dividing by its root. The robust one is small in any unit.
CLASSIC_EPSILON = 1e-8
ROBUST_EPSILON = 1e-30
# This share of an image's mean variance is added to each pixel's, so still pixels are not blown up.
PIXEL_VARIANCE_FLOOR = 0.1
# A change of less than this share of a number may be only float32's rounding.
RESOLUTION = 1e-6
# An element's extremes mark missing values if they make its variance this many times as large,
# and if at least `MIN_INNER_SHARE` of its values lie between them.
MARKER_VARIANCE_RATIO = 10
MIN_INNER_SHARE = 0.1
MAX_MEASUREMENT = 1e16  # The squares of larger numbers would overflow in a sum.
CENTER_MEMORY = 100  # The mean reward is taken over about this many rollouts.
MAX_STEPS_IN_TURN = 32  # Up to this length, a loop over the steps is the faster way to sum them.


def discounted_sums(terms: Tensor, decays: Tensor) -> Tensor:
    """Returns x [T, N], where x_t = terms_t + decays_t * x_{t+1} and x_T = 0.

    A long rollout takes log2(T) passes, each of which doubles the steps that a sum covers.
    """
    if len(terms) <= MAX_STEPS_IN_TURN:
        *earlier, last = terms.unbind()
        sums = [last]
        for term, decay in reversed(list(zip(earlier, decays.unbind(), strict=False))):
            sums.append(torch.addcmul(term, decay, sums[-1]))
        return torch.stack(sums[::-1])
    span = 1
    while span < len(terms):
        terms = torch.cat([terms[:-span] + decays[:-span] * terms[span:], terms[-span:]])
        decays = torch.cat([decays[:-span] * decays[span:], decays[-span:]])
        span *= 2
    return terms


class RunningMoments(nn.Module):
    """Keeps the mean and the variance of all rows seen, a batch at a time (Chan et al. 1979).

    If it `is_masked`, each update says which values to include, so each element has its own count.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...], *, is_masked: bool = False) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.zeros(shape) if is_masked else torch.ones(shape))
        self.register_buffer("count", torch.zeros(shape) if is_masked else torch.tensor(0))

    def update(self, rows: Tensor, shard: Shard) -> None:
        """Adds `rows` [B, ...] from every rank. Each environment must give equally many."""
        rows = rows.float()
        mean = shard.average(rows.mean(0))
        variance = shard.average((rows - mean).square_().mean(0))
        self._merge(len(rows) // shard.size * shard.total, mean, variance)

    def update_where(self, rows: Tensor, mask: Tensor, shard: Shard) -> None:
        """Adds the values of every rank's `rows` [B, ...] where `mask` is true."""
        weights = mask.float()
        count = shard.sum(weights.sum(0))
        divisor = count.clamp(min=1)
        mean = shard.sum((rows * weights).sum(0)) / divisor
        variance = shard.sum((rows - mean).mul_(weights).square_().sum(0)) / divisor
        self._merge(count, mean, variance)

    def forget(self, kept: Tensor) -> None:
        """Multiplies the weight of all rows so far by `kept`."""
        if self.count.is_floating_point():
            self.count *= kept
        else:
            self.count -= (self.count * (1 - kept)).long()

    def _merge(self, count: Tensor | int, mean: Tensor, variance: Tensor) -> None:
        self.count += count
        share = count / self.count.clamp(min=1)
        shift = mean - self.mean
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)
        self.mean.lerp_(mean, share)


class ObsNormalizer(RunningMoments):
    """Standardizes and clips each element of an observation, before it joins a frame stack.

    If it `is_robust`, three more rules apply:

    - Only measurements are standardized. An element counts as a measurement once it has been
      something other than 0 or 1, or with `exempts_whole_numbers` other than a whole number. The
      elements that `exempt` marks never count.
    - An element that never varied in training gives the same output whatever it is now.
    - A marker for missing values, such as -9999, is left out of the statistics. A marker is an
      element's lowest or highest value, so `inner` has the moments of the values between those
      two. The inner moments are used wherever they are far narrower than those of all values.
    """

    # The output is (observation - shift) * scale, clipped to lie between `floor` and `ceiling`.
    # These four are derived from the statistics after each update, and are not saved.
    shift: Tensor
    scale: Tensor
    floor: Any  # A tensor if robust. Otherwise it is a float, with which clipping is faster.
    ceiling: Any
    # Only a robust normalizer has these.
    is_measurement: Tensor
    lowest: Tensor
    highest: Tensor
    exempt: Tensor

    def __init__(
        self,
        obs_format: ObsFormat,
        is_robust: bool,
        exempt: Sequence[bool] = (False,),
        exempts_whole_numbers: bool = False,
    ) -> None:
        shape = obs_format.shape
        super().__init__(shape)
        self._format, self._is_robust = obs_format, is_robust
        self._exempts_whole_numbers = exempts_whole_numbers
        for name in ("shift", "scale", "floor", "ceiling") if is_robust else ("shift", "scale"):
            self.register_buffer(name, torch.empty(shape), persistent=False)
        if is_robust:
            self.register_buffer("exempt", torch.tensor(exempt), persistent=False)
            self.register_buffer("is_measurement", torch.zeros(shape, dtype=torch.bool))
            self.register_buffer("lowest", torch.full(shape, MAX_MEASUREMENT))
            self.register_buffer("highest", torch.full(shape, -MAX_MEASUREMENT))
            self.inner = RunningMoments(shape, is_masked=True)
        else:
            self.floor, self.ceiling = -CLIP, CLIP
        self._refresh()
        self.register_load_state_dict_post_hook(ObsNormalizer._refresh)  # type: ignore[no-untyped-call]

    def forward(self, observations: Tensor) -> Tensor:
        return (observations - self.shift).mul_(self.scale).clamp_(self.floor, self.ceiling)

    def update(self, rows: Tensor, shard: Shard) -> None:
        if self._is_robust:
            is_bytes = rows.dtype == torch.uint8  # No byte is large enough to be a marker.
            rows = rows.float()
            if not is_bytes:
                rows = rows.clamp(-MAX_MEASUREMENT, MAX_MEASUREMENT)
                self._update_extremes(rows, shard)
            # This is 0 for a whole number, or else for 0 and 1.
            residue = rows.frac() if self._exempts_whole_numbers else rows * (rows - 1)
            has_other_values = shard.average(residue.abs_().amax(0).sign_()) > 0
            self.is_measurement |= has_other_values & ~self.exempt
        super().update(rows, shard)
        self._refresh()

    def forget(self, kept: Tensor) -> None:
        super().forget(kept)
        if self._is_robust:
            self.inner.forget(kept)

    def _update_extremes(self, rows: Tensor, shard: Shard) -> None:
        lowest, highest = rows.aminmax(dim=0)
        if not shard.is_whole:
            of_all_ranks = shard.all_gather(torch.stack([lowest, highest])).to(rows.device)
            lowest, highest = of_all_ranks.aminmax(dim=0)
        torch.minimum(self.lowest, lowest, out=self.lowest)
        torch.maximum(self.highest, highest, out=self.highest)
        self.inner.update_where(rows, (rows > self.lowest) & (rows < self.highest), shard)

    def _refresh(self, *_: object) -> None:
        """Derives `shift`, `scale`, `floor` and `ceiling` from the statistics, in place."""
        if not self._is_robust:
            floor = PIXEL_VARIANCE_FLOOR * self.variance.mean() if self._format.is_image else 0
            torch.rsqrt(self.variance + (floor + CLASSIC_EPSILON), out=self.scale)
            self.shift.copy_(self.mean)
            return
        mean, variance = self._moments_without_markers()
        resolution = RESOLUTION * mean.abs()
        variance = variance + resolution.square() + ROBUST_EPSILON
        has_varied = self.highest - self.lowest > resolution
        start = 0
        for shape in [self._format.shape] if self._format.is_image else self._format.inner_images:
            image = slice(start, start + prod(shape))
            variance.view(-1)[image] += PIXEL_VARIANCE_FLOOR * variance.view(-1)[image].mean()
            # A convolution learns what a pixel means from the other pixels.
            has_varied.view(-1)[image].fill_(True)
            start = image.stop
        self.scale.copy_(torch.where(self.is_measurement, variance.rsqrt() * has_varied, 1.0))
        torch.mul(mean, self.is_measurement, out=self.shift)

        # An id must not be clipped, and a flag that has never changed is held at its value.
        may_be_id = ~self.is_measurement & (self.exempt | self._exempts_whole_numbers)
        limit = torch.where(may_be_id, torch.finfo(torch.float32).max, CLIP)
        is_fixed_flag = ~(self.is_measurement | may_be_id | has_varied) & (self.count > 0)
        torch.where(is_fixed_flag, self.lowest, -limit, out=self.floor)
        torch.where(is_fixed_flag, self.highest, limit, out=self.ceiling)

    def _moments_without_markers(self) -> tuple[Tensor, Tensor]:
        mean, variance = self.inner.mean, self.inner.variance
        # Where only one value lies between the extremes, the nearer extreme gives the scale.
        gap = torch.minimum(mean - self.lowest, self.highest - mean)
        variance = torch.where(variance > (RESOLUTION * mean).square(), variance, gap.square())
        has_marker = self.variance > MARKER_VARIANCE_RATIO * variance
        has_marker &= self.inner.count > MIN_INNER_SHARE * self.count
        return mean.where(has_marker, self.mean), variance.where(has_marker, self.variance)


class RewardNormalizer(nn.Module):
    """Divides rewards [T, N] by the standard deviation of their running discounted sum.

    If it `is_robust`, it also scales tiny rewards, and large rewards that vary little. The classic
    rule would clip all of the latter to one value.
    """

    sums: Tensor

    def __init__(self, shard: Shard, gamma: float, *, is_robust: bool = False) -> None:
        super().__init__()
        self._shard, self._gamma, self._is_robust = shard, gamma, is_robust
        self.moments = RunningMoments(())
        self.register_buffer("sums", torch.zeros(shard.size))

    def forward(self, rewards: Tensor, ended: Tensor) -> Tensor:
        # These sums run forwards in time, from where the last rollout left them.
        terms = torch.cat([self.sums[None], rewards]).flip(0)
        goes_on = torch.cat([torch.ones_like(ended[:2]).expand(2, -1), ~ended[:-1]]).flip(0)
        sums = discounted_sums(terms, self._gamma * goes_on).flip(0)[1:]
        torch.mul(sums[-1], ~ended[-1], out=self.sums)
        self.moments.update(sums.flatten(), self._shard)
        return (rewards * self.scale()).clamp_(-CLIP, CLIP)

    def scale(self) -> Tensor:
        """Returns what rewards are multiplied by, before they are clipped."""
        if self._is_robust:
            variance = self.moments.variance + ROBUST_EPSILON
            variance = variance.maximum((2 * self.moments.mean / CLIP).square())
            # An overflow must stop the run, and not turn every reward into 0.
            variance = variance.nan_to_num(nan=torch.nan, posinf=torch.nan)
        else:
            variance = self.moments.variance + CLASSIC_EPSILON
        return variance.rsqrt()


class RewardCenterer(nn.Module):
    """Shifts all values by a constant c, so that rewards [T, N] average 0.

    This is shaping by a constant potential (Ng et al. 1999), which changes no policy's rank:

        r <- r - c * (1 - discount),   where the discount is gamma, or 0 at a terminal step

    Without it, a critic would have to learn a large constant, and in doing so would wreck the
    features that it shares with the actor. A Q critic's values would also lie far from 0, where
    its bins are too coarse to tell actions apart.

    With `optimism`, a negative c is that much nearer to 0, so a part of each cost remains.
    """

    means: Tensor  # [2] The mean of the rewards, and the mean of 1 - discount.
    count: Tensor

    def __init__(self, shard: Shard, gamma: float, optimism: float = 0.0) -> None:
        super().__init__()
        self._shard, self._gamma, self._optimism = shard, gamma, optimism
        self.register_buffer("means", torch.zeros(2))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, rewards: Tensor, terminated: Tensor) -> Tensor:
        one_minus_discounts = 1 - self._gamma * ~terminated
        self.count += 1
        means = self._shard.average(torch.stack([rewards.mean(), one_minus_discounts.mean()]))
        self.means.lerp_(means, 1 / self.count.clamp(max=CENTER_MEMORY))
        return rewards - self.constant() * one_minus_discounts

    def constant(self) -> Tensor:
        """Returns c."""
        # The floor is for a gamma of 1, before any episode has ended.
        mean_value = self.means[0] / self.means[1].clamp(min=1e-3)
        return mean_value - mean_value.clamp(-self._optimism, 0)
