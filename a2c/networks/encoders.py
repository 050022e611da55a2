"""Encoders, the first part of the network, which Stable-Baselines3 calls features extractors."""

from math import prod, sqrt

import torch
from torch import Tensor, nn

from a2c.envs.observations import ObsFormat
from a2c.networks.layers import RELU_GAIN, Conv, Dense, tanh

# Filters, kernel, stride and padding of each convolution.
ConvPlan = list[tuple[int, int, int, int]]
A3C_PLAN: ConvPlan = [(32, 3, 2, 1)] * 4
PLANS: dict[str, ConvPlan] = {
    "nature": [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)],
    "small": [(16, 4, 2, 0), (32, 4, 2, 0), (32, 3, 2, 0)],
    "a3c-elu": A3C_PLAN,
    "a3c-relu": A3C_PLAN,
}
IMPALA_FILTERS = (16, 32, 32)


def normalized_relu(x: Tensor) -> Tensor:
    """Applies LayerNorm (Ba et al. 2016) without a learnt scale or shift, and then ReLU."""
    return nn.functional.layer_norm(x, x.shape[-1:]).relu()


class Encoder(nn.Module):
    """Turns frame stacks [B, ...] into `features` numbers each, [B, features]."""

    features: int
    # If this is true, the first half of the features is the actor's and the second the critic's.
    has_towers = False

    def for_actor(self, observations: Tensor) -> Tensor:
        """Returns only the features that the policy head needs."""
        features: Tensor = self.forward(observations)
        return features


class ConvEncoder(Encoder):
    """Applies convolutions to images [B, H, W, C], then a dense layer unless `hidden_size` is None.

    `nature` is the network of Mnih et al. (2015). Pixels are multiplied by `input_scale`.
    """

    def __init__(
        self,
        network: str,
        shape: tuple[int, ...],
        hidden_size: int | None,
        input_scale: float,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self._after_dense = normalized_relu if layer_norm else torch.relu
        height, width, channels = shape
        plan = _small_plan(height, width) if network == "small" else PLANS[network]
        self.convs = nn.ModuleList()
        for filters, kernel, stride, padding in plan:
            self.convs.append(Conv(channels, filters, kernel, stride, padding, input_scale))
            height, width = ((n + 2 * padding - kernel) // stride + 1 for n in (height, width))
            channels, input_scale = filters, 1.0
        self._activate = nn.functional.elu_ if network == "a3c-elu" else torch.relu_
        self.features = hidden_size or height * width * channels
        self.dense = Dense(height * width * channels, hidden_size) if hidden_size else None

    def forward(self, observations: Tensor) -> Tensor:
        # Both permutes only relabel channels-last memory.
        x = observations.float().permute(0, 3, 1, 2)
        for conv in self.convs:
            x = self._activate(conv(x))
        x = x.permute(0, 2, 3, 1).flatten(1)
        return x if self.dense is None else self._after_dense(self.dense(x))


def _small_plan(height: int, width: int) -> ConvPlan:
    """Returns the small network, padded wherever its strides would miss the image's edge."""
    plan = []
    for filters, kernel, stride, _ in PLANS["small"]:
        if max(height, width) <= 8:
            kernel, stride = 3, 1
        fits = stride > 1 and all(n >= kernel and (n - kernel) % 2 == 0 for n in (height, width))
        padding = 0 if fits else max(1, (kernel - min(height, width) + 1) // 2)
        plan.append((filters, kernel, stride, padding))
        height, width = ((n + 2 * padding - kernel) // stride + 1 for n in (height, width))
    return plan


class ImpalaEncoder(Encoder):
    """The residual network of IMPALA (Espeholt et al. 2018, arXiv:1802.01561), or a small one.

    In the paper's, each of three stages has a convolution, a max-pool that halves the image, and
    two residual blocks. The arguments are those of `ConvEncoder`.
    """

    def __init__(
        self,
        network: str,
        shape: tuple[int, ...],
        hidden_size: int | None,
        input_scale: float,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self._after_dense = normalized_relu if layer_norm else torch.relu
        stages = _impala_stages if network == "impala" else _small_impala_stages
        self.stages, size = stages(shape, input_scale)
        self.features = hidden_size or size
        self.dense = Dense(size, hidden_size) if hidden_size else None

    def forward(self, observations: Tensor) -> Tensor:
        x: Tensor = self.stages(observations.float().permute(0, 3, 1, 2)).relu()
        x = x.permute(0, 2, 3, 1).flatten(1)
        return x if self.dense is None else self._after_dense(self.dense(x))


def _impala_stages(shape: tuple[int, ...], input_scale: float) -> tuple[nn.Sequential, int]:
    """Returns the layers, and how many numbers they make of an image."""
    (height, width, channels), stages = shape, nn.Sequential()
    for filters in IMPALA_FILTERS:
        conv = _same_size_conv(channels, filters, gain=1.0, input_scale=input_scale)
        pool = nn.MaxPool2d(3, stride=2, padding=1)
        stages.append(nn.Sequential(conv, pool, _Residual(filters), _Residual(filters)))
        height, width, channels, input_scale = (height + 1) // 2, (width + 1) // 2, filters, 1.0
    return stages, height * width * channels


def _small_impala_stages(shape: tuple[int, ...], input_scale: float) -> tuple[nn.Sequential, int]:
    """Starts with a stride, since a convolution at full size would cost more than all the rest."""
    (height, width, channels), filters = shape, IMPALA_FILTERS[-1]
    stages = nn.Sequential(Conv(channels, filters, 4, 2, 0, input_scale))
    sides = [(side - 2) // 2 for side in (height, width)]
    for kernel in (2, 4):
        stages.extend([nn.MaxPool2d(kernel, stride=2, ceil_mode=True), _Residual(filters)])
        sides = [(side - kernel + 3) // 2 for side in sides]
    return stages, prod(sides) * filters


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _same_size_conv(channels, channels, gain=RELU_GAIN)
        # Small, so that the features' variance does not double with each block.
        self.second = _same_size_conv(channels, channels, gain=1 / sqrt(2 * len(IMPALA_FILTERS)))

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(x.relu()).relu_())
        return x + change


def _same_size_conv(inputs: int, outputs: int, *, gain: float, input_scale: float = 1.0) -> Conv:
    conv = Conv(inputs, outputs, 3, 1, 1, input_scale)
    conv.weight.data.mul_(gain / RELU_GAIN)
    return conv


def image_encoder(
    network: str,
    shape: tuple[int, ...],
    hidden_size: int | None,
    input_scale: float,
    *,
    layer_norm: bool = False,
) -> Encoder:
    """Returns the built-in encoder that --network names, for images of `shape` [H, W, C]."""
    kind = ImpalaEncoder if network in ("impala", "small-impala") else ConvEncoder
    return kind(network, shape, hidden_size, input_scale, layer_norm=layer_norm)


class MlpEncoder(Encoder):
    """Applies `depth` tanh layers to the flattened input, in one tower or in two side by side.

    With two, the actor and the critic share no weights. Unclipped returns are large, and their
    gradient would swamp a shared tower. With `layer_norm`, `normalized_relu` replaces tanh.
    """

    def __init__(
        self,
        inputs: int,
        hidden_size: int,
        input_scale: float,
        *,
        towers: int,
        depth: int = 2,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self._activate = normalized_relu if layer_norm else tanh
        self.features = towers * hidden_size
        self.has_towers = towers == 2
        self._input_scale = input_scale
        layers = []
        for level in range(depth):
            layers.append(
                [Dense(hidden_size if level else inputs, hidden_size) for _ in range(towers)]
            )
            name = ("first", "second")[level] if level < 2 else f"layer_{level + 1}"  # As saved.
            self.add_module(name, nn.ModuleList(layers[-1]))
        self._towers = list(zip(*layers, strict=True))

    def forward(self, observations: Tensor) -> Tensor:
        rows = self._as_rows(observations)
        # Stacked, so that one call activates both towers, and LayerNorm sees each alone.
        outputs = torch.stack([self._before_activation(tower, rows) for tower in self._towers], 1)
        return self._activate(outputs).flatten(1)

    def for_actor(self, observations: Tensor) -> Tensor:
        return self._activate(self._before_activation(self._towers[0], self._as_rows(observations)))

    def _before_activation(self, tower: tuple[Dense, ...], rows: Tensor) -> Tensor:
        x: Tensor = tower[0](rows)
        for layer in tower[1:]:
            x = layer(self._activate(x))
        return x

    def _as_rows(self, observations: Tensor) -> Tensor:
        rows = observations.flatten(1) if observations.ndim > 2 else observations
        return rows if self._input_scale == 1 else rows * self._input_scale


class NestedEncoder(Encoder):
    """Encodes a Dict or Tuple observation: each image by convolutions, and the rest by an MLP."""

    def __init__(
        self,
        network: str,
        obs_format: ObsFormat,
        num_stack: int,
        hidden_size: int,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self._after_dense = normalized_relu if layer_norm else torch.relu
        self._num_stack, self._shapes = num_stack, obs_format.inner_images
        self._sizes = [prod(shape) for shape in self._shapes]
        self._sizes.append(obs_format.shape[0] - sum(self._sizes))
        self.images = nn.ModuleList(
            image_encoder(
                network,
                ObsFormat(shape).stacked_shape(num_stack),
                hidden_size,
                1.0,
                layer_norm=layer_norm,
            )
            for shape in self._shapes
        )
        others = self._sizes[-1] * num_stack
        self.rest = (
            MlpEncoder(others, hidden_size, 1.0, towers=1, layer_norm=layer_norm)
            if others
            else None
        )
        self.features = hidden_size
        self.dense = Dense(hidden_size * (len(self._shapes) + bool(others)), hidden_size)

    def forward(self, observations: Tensor) -> Tensor:
        *images, rest = observations.unflatten(1, (self._num_stack, -1)).split(self._sizes, 2)
        parts = [
            encoder(image.unflatten(2, shape).permute(0, 2, 3, 1, 4).flatten(3))
            for encoder, image, shape in zip(self.images, images, self._shapes, strict=True)
        ]
        if self.rest is not None:
            parts.append(self.rest(rest))
        return self._after_dense(self.dense(torch.cat(parts, 1)))
