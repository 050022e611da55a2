"""Running statistics of observations and of returns."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor, nn

from a2c.distributed.shard import Shard
from a2c.envs.observations import ObsFormat

CLIP = 10.0
TINY_VARIANCE = 1e-8
# A pixel that hardly ever changes is scaled as if it had this share of the mean variance.
PIXEL_VARIANCE_FLOOR = 0.1
# The robust normalizers' floors: a variance that is small in any unit, and the share of a number
# below which its changes may be only float32's rounding.
LEAST_VARIANCE, RESOLUTION = 1e-30, 1e-6
# An element's extremes are markers if they make its variance this many times as large, and if at
# least this share of its values lie between them.
MARKER_VARIANCE_RATIO, MIN_INNER_SHARE = 10, 0.1
MAX_MEASUREMENT = 1e16  # The squares of larger numbers would overflow in a sum.
CENTER_MEMORY = 100  # Rollouts.


class RunningMoments(nn.Module):
    """Keeps the mean and the variance of all rows seen, a batch at a time (Chan et al. 1979)."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def update(self, rows: Tensor, shard: Shard) -> None:
        """Adds `rows` [B, ...] from every rank. Each environment must give equally many."""
        rows, added = rows.float(), len(rows) // shard.size * shard.total
        mean = shard.average(rows.mean(0))
        variance = shard.average((rows - mean).square_().mean(0))
        self.count += added
        share = added / self.count
        shift = mean - self.mean
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)
        self.mean.lerp_(mean, share)

    def forget(self, kept: Tensor) -> None:
        """Leaves the rows so far only the share `kept` of their weight."""
        self.count -= (self.count * (1 - kept)).long()


class MaskedMoments(nn.Module):
    """Does what `RunningMoments` does, for only some of each element's values."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name in ("mean", "variance", "count"):
            self.register_buffer(name, torch.zeros(shape))

    def update(self, rows: Tensor, mask: Tensor, shard: Shard) -> None:
        """Adds those of every rank's `rows` [B, ...] where `mask` is true."""

        def total(values: Tensor) -> Tensor:
            sums = values.sum(0)
            shard.comm.all_reduce(sums)
            return sums

        weights = mask.float()
        added = total(weights)
        divisor = added.clamp(min=1)
        mean = total(rows * weights) / divisor
        variance = total((rows - mean).mul_(weights).square_()) / divisor
        self.count += added
        share, shift = added / self.count.clamp(min=1), mean - self.mean
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)
        self.mean.lerp_(mean, share)


class ObsNormalizer(RunningMoments):
    """Standardizes each element of an observation, once, before it joins a frame stack."""

    scale: Tensor  # It is kept, because the statistics change only once in each rollout.

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self.register_buffer("scale", torch.empty(shape), persistent=False)
        ObsNormalizer._refresh_scale(self)
        self.register_load_state_dict_post_hook(type(self)._refresh_scale)  # type: ignore[no-untyped-call]

    def update(self, rows: Tensor, shard: Shard) -> None:
        super().update(rows, shard)
        self._refresh_scale()

    def forward(self, observations: Tensor) -> Tensor:
        return (observations - self.mean).mul_(self.scale).clamp_(-CLIP, CLIP)

    def _refresh_scale(self, *_: object) -> None:
        floor: Tensor | float = TINY_VARIANCE
        if self.mean.ndim == 3:
            floor = PIXEL_VARIANCE_FLOOR * self.variance.mean() + TINY_VARIANCE
        torch.rsqrt(self.variance + floor, out=self.scale)


class RobustObsNormalizer(ObsNormalizer):
    """Standardizes only measurements, and does so in any units.

    An element is a measurement once it has been other than 0 or 1, or with `spares_whole_numbers`
    other than a whole number. Those that `spared` marks never are.

    An element that has never varied gives what it gave in training, whatever it is now.

    A marker for missing values, such as -9999, is an element's lowest or highest value. So `inner`
    has the moments of the values between those two, and they apply where they are far narrower.
    """

    is_measurement: Tensor
    lowest: Tensor
    highest: Tensor
    spared: Tensor
    shift: Tensor
    floor: Tensor
    ceiling: Tensor

    def __init__(
        self,
        obs_format: ObsFormat,
        spared: Sequence[bool] = (False,),
        *,
        spares_whole_numbers: bool = False,
    ) -> None:
        super().__init__(shape := obs_format.shape)
        images = [shape] if obs_format.is_image else obs_format.inner_images
        self._image_sizes = [prod(image) for image in images]
        self._spares_whole_numbers = spares_whole_numbers
        self.register_buffer("is_measurement", torch.zeros(shape, dtype=torch.bool))
        self.register_buffer("lowest", torch.full(shape, MAX_MEASUREMENT))
        self.register_buffer("highest", torch.full(shape, -MAX_MEASUREMENT))
        self.inner = MaskedMoments(shape)
        self.register_buffer("spared", torch.tensor(spared), persistent=False)
        for name in ("shift", "floor", "ceiling"):
            self.register_buffer(name, torch.empty(shape), persistent=False)
        self._refresh_scale()

    def update(self, rows: Tensor, shard: Shard) -> None:
        holds_bytes = rows.dtype == torch.uint8  # No byte is large enough to drown the others.
        rows = (
            rows.float() if holds_bytes else rows.float().clamp(-MAX_MEASUREMENT, MAX_MEASUREMENT)
        )
        off = rows.frac() if self._spares_whole_numbers else rows * (rows - 1)
        self.is_measurement |= (shard.average(off.abs_().amax(0).sign_()) > 0) & ~self.spared
        if not holds_bytes:
            lowest, highest = rows.aminmax(dim=0)
            if not shard.is_whole:
                of_ranks = shard.all_gather(torch.stack([lowest, highest])).to(rows.device)
                lowest, highest = of_ranks.aminmax(dim=0)
            torch.minimum(self.lowest, lowest, out=self.lowest)
            torch.maximum(self.highest, highest, out=self.highest)
            self.inner.update(rows, (rows > self.lowest) & (rows < self.highest), shard)
        super().update(rows, shard)

    def forget(self, kept: Tensor) -> None:
        super().forget(kept)
        self.inner.count *= kept

    def forward(self, observations: Tensor) -> Tensor:
        return (observations - self.shift).mul_(self.scale).clamp_(self.floor, self.ceiling)

    def _refresh_scale(self, *_: object) -> None:
        mean, variance = self._moments_without_markers()
        resolution = RESOLUTION * mean.abs()
        variance = variance + resolution.square() + LEAST_VARIANCE
        has_varied = self.highest - self.lowest > resolution
        start = 0
        for size in self._image_sizes:
            image = slice(start, start := start + size)
            pixels = variance.view(-1)[image]
            pixels += PIXEL_VARIANCE_FLOOR * pixels.mean()
            has_varied.view(-1)[image] = True  # A convolution knows it from other pixels.
        self.scale.copy_(torch.where(self.is_measurement, variance.rsqrt() * has_varied, 1.0))
        torch.mul(mean, self.is_measurement, out=self.shift)
        may_be_id = ~self.is_measurement & (self.spared | self._spares_whole_numbers)
        limit = torch.where(may_be_id, torch.finfo(torch.float32).max, CLIP)
        is_fixed_flag = ~(self.is_measurement | may_be_id | has_varied) & (self.count > 0)
        torch.where(is_fixed_flag, self.lowest, -limit, out=self.floor)
        torch.where(is_fixed_flag, self.highest, limit, out=self.ceiling)

    def _moments_without_markers(self) -> tuple[Tensor, Tensor]:
        mean, variance = self.inner.mean, self.inner.variance
        # Where only one value lies between the extremes, the nearer of them gives the scale.
        gap = torch.minimum(mean - self.lowest, self.highest - mean)
        variance = torch.where(variance > (RESOLUTION * mean).square(), variance, gap.square())
        has_marker = self.variance > MARKER_VARIANCE_RATIO * variance
        has_marker &= self.inner.count > MIN_INNER_SHARE * self.count
        return mean.where(has_marker, self.mean), variance.where(has_marker, self.variance)


class RewardNormalizer(nn.Module):
    """Divides rewards [T, N] by the standard deviation of a running discounted sum of them.

    If it `is_robust`, tiny rewards are scaled too, and so are those that are large and vary little,
    which would otherwise all be clipped to one value.
    """

    sums: Tensor

    def __init__(self, shard: Shard, gamma: float, *, is_robust: bool = False) -> None:
        super().__init__()
        self._shard, self._gamma, self._is_robust = shard, gamma, is_robust
        self.moments = RunningMoments(())
        self.register_buffer("sums", torch.zeros(shard.size))

    def forward(self, rewards: Tensor, ended: Tensor) -> Tensor:
        sums = torch.empty_like(rewards)
        for t in range(len(rewards)):
            torch.add(rewards[t], self.sums, alpha=self._gamma, out=sums[t])
            torch.mul(sums[t], ~ended[t], out=self.sums)
        self.moments.update(sums.flatten(), self._shard)
        variance = self.moments.variance + (LEAST_VARIANCE if self._is_robust else TINY_VARIANCE)
        if self._is_robust:
            variance = variance.maximum((2 * self.moments.mean / CLIP).square())
            # An overflow must stop the run, and not turn every reward into 0.
            variance = variance.nan_to_num(nan=torch.nan, posinf=torch.nan)
        return (rewards * variance.rsqrt()).clamp_(-CLIP, CLIP)


class RewardCenterer(nn.Module):
    """Shifts all values by a constant c, so that rewards [T, N] average 0.

    This is shaping by a constant potential (Ng et al. 1999), which changes no policy's rank:

        r <- r - c * (1 - discount),   where the discount is gamma, or 0 at a terminal step

    A critic that shares its features with the actor would wreck them to learn a large constant.
    """

    means: Tensor  # Of the rewards, and of 1 - discount.
    count: Tensor

    def __init__(self, shard: Shard, gamma: float) -> None:
        super().__init__()
        self._shard, self._gamma = shard, gamma
        self.register_buffer("means", torch.zeros(2))
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))

    def forward(self, rewards: Tensor, terminated: Tensor) -> Tensor:
        lost = 1 - self._gamma * ~terminated
        self.count += 1
        means = self._shard.average(torch.stack([rewards.mean(), lost.mean()]))
        self.means.lerp_(means, 1 / self.count.clamp(max=CENTER_MEMORY))
        # The floor is for a gamma of 1, before any episode has ended.
        return rewards - self.means[0] / self.means[1].clamp(min=1e-3) * lost
