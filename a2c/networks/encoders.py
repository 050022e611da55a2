"""Encoders, the first part of the network, which Stable-Baselines3 calls features extractors."""

from math import ceil, prod, sqrt
from typing import NamedTuple

import torch
from torch import Tensor, nn

from a2c.envs.observations import ObsFormat
from a2c.networks.layers import RELU_GAIN, Conv, Dense, tanh


class ConvSpec(NamedTuple):
    """The sizes of one convolution."""

    filters: int
    kernel: int
    stride: int
    padding: int = 0

    def output_side(self, side: int) -> int:
        """Returns the output's height or width, given the input's."""
        return (side + 2 * self.padding - self.kernel) // self.stride + 1


CONV_NETWORKS = {
    "nature": [ConvSpec(32, 8, 4), ConvSpec(64, 4, 2), ConvSpec(64, 3, 1)],
    "small": [ConvSpec(16, 4, 2), ConvSpec(32, 4, 2), ConvSpec(32, 3, 2)],
    "a3c-elu": [ConvSpec(32, 3, 2, padding=1)] * 4,
    "a3c-relu": [ConvSpec(32, 3, 2, padding=1)] * 4,
}
IMPALA_FILTERS = (16, 32, 32)

CODE_SIZE = 128  # The autoencoder's.
DECODER_CHANNELS = 16
# The autoencoder subtracts the background from an image, and multiplies the faint rest by this.
CONTRAST = 10.0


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


class ImageEncoder(Encoder):
    """Applies convolutions to images [B, H, W, C], then a dense layer unless `hidden_size` is None.

    Pixels are multiplied by `input_scale`. A subclass supplies the convolutions for `network`.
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
        size = self._add_convolutions(network, shape, input_scale)
        self.features = hidden_size or size
        self.dense = Dense(size, hidden_size) if hidden_size else None
        self._after_dense = normalized_relu if layer_norm else torch.relu

    def forward(self, observations: Tensor) -> Tensor:
        # Neither permute copies, because the convolutions keep their channels last in memory.
        x = self._convolve(observations.float().permute(0, 3, 1, 2))
        x = x.permute(0, 2, 3, 1).flatten(1)
        return x if self.dense is None else self._after_dense(self.dense(x))

    def _add_convolutions(self, network: str, shape: tuple[int, ...], input_scale: float) -> int:
        """Makes the layers, and returns how many numbers they output for one image."""
        raise NotImplementedError

    def _convolve(self, x: Tensor) -> Tensor:
        """Applies the layers to images [B, C, H, W]."""
        raise NotImplementedError


class ConvEncoder(ImageEncoder):
    """A plain series of convolutions. `nature` is the network of Mnih et al. (2015)."""

    def _add_convolutions(self, network: str, shape: tuple[int, ...], input_scale: float) -> int:
        height, width, channels = shape
        specs = _small_network(height, width) if network == "small" else CONV_NETWORKS[network]
        self._activate = nn.functional.elu_ if network == "a3c-elu" else torch.relu_
        self.convs = nn.ModuleList()
        for spec in specs:
            conv = Conv(channels, spec.filters, spec.kernel, spec.stride, spec.padding, input_scale)
            self.convs.append(conv)
            height, width = spec.output_side(height), spec.output_side(width)
            channels = spec.filters
            input_scale = 1.0
        return height * width * channels

    def _convolve(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = self._activate(conv(x))
        return x


def _small_network(height: int, width: int) -> list[ConvSpec]:
    """Returns the small network, padded wherever its strides would miss the image's edge."""
    specs = []
    for filters, kernel, stride, _ in CONV_NETWORKS["small"]:
        if max(height, width) <= 8:
            kernel, stride = 3, 1
        fits = stride > 1 and all(n >= kernel and (n - kernel) % 2 == 0 for n in (height, width))
        padding = 0 if fits else max(1, (kernel - min(height, width) + 1) // 2)
        spec = ConvSpec(filters, kernel, stride, padding)
        specs.append(spec)
        height, width = spec.output_side(height), spec.output_side(width)
    return specs


class ImpalaEncoder(ImageEncoder):
    """The residual network of IMPALA (Espeholt et al. 2018, arXiv:1802.01561), or a small version.

    In the paper, each of three stages has a convolution, a max-pool that halves the image, and two
    residual blocks.
    """

    def _add_convolutions(self, network: str, shape: tuple[int, ...], input_scale: float) -> int:
        self.stages = nn.Sequential()
        if network == "impala":
            return self._add_stages(shape, input_scale)
        return self._add_small_stages(shape, input_scale)

    def _convolve(self, x: Tensor) -> Tensor:
        return torch.relu(self.stages(x))

    def _add_stages(self, shape: tuple[int, ...], input_scale: float) -> int:
        height, width, channels = shape
        for filters in IMPALA_FILTERS:
            conv = _same_size_conv(channels, filters, gain=1.0, input_scale=input_scale)
            pool = nn.MaxPool2d(3, stride=2, padding=1)
            self.stages.append(nn.Sequential(conv, pool, _Residual(filters), _Residual(filters)))
            height, width = (height + 1) // 2, (width + 1) // 2
            channels = filters
            input_scale = 1.0
        return height * width * channels

    def _add_small_stages(self, shape: tuple[int, ...], input_scale: float) -> int:
        """Starts with a stride, since a full-size convolution would cost more than all the rest."""
        height, width, channels = shape
        filters = IMPALA_FILTERS[-1]
        self.stages.append(Conv(channels, filters, 4, 2, 0, input_scale))
        sides = [(side - 2) // 2 for side in (height, width)]
        for kernel in (2, 4):
            self.stages.append(nn.MaxPool2d(kernel, stride=2, ceil_mode=True))
            self.stages.append(_Residual(filters))
            sides = [(side - kernel + 3) // 2 for side in sides]
        return prod(sides) * filters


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

    With two towers, the actor and the critic share no weights. Unclipped returns are large, and
    their gradient would swamp a shared tower. With `layer_norm`, `normalized_relu` replaces tanh.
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
            width = hidden_size if level else inputs
            layers.append([Dense(width, hidden_size) for _ in range(towers)])
            name = ("first", "second")[level] if level < 2 else f"layer_{level + 1}"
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
        self._num_stack = num_stack
        self._shapes = obs_format.inner_images
        self._sizes = [prod(shape) for shape in self._shapes]
        self._sizes.append(obs_format.shape[0] - sum(self._sizes))
        self.images = nn.ModuleList()
        for shape in self._shapes:
            stacked = ObsFormat(shape).stacked_shape(num_stack)
            encoder = image_encoder(network, stacked, hidden_size, 1.0, layer_norm=layer_norm)
            self.images.append(encoder)
        others = self._sizes[-1] * num_stack
        self.rest = None
        if others:
            self.rest = MlpEncoder(others, hidden_size, 1.0, towers=1, layer_norm=layer_norm)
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


class FrozenEncoder(nn.Module):
    """The first half of an `Autoencoder`, which --encoder-from puts in front of the policy.

    It turns single images [B, H, W, C] into codes [B, 128], standardized over its training set.
    """

    background: Tensor
    code_mean: Tensor
    code_std: Tensor

    def __init__(self, network: str, obs_format: ObsFormat) -> None:
        super().__init__()
        self.scale = obs_format.scale
        self.convs = image_encoder(network, obs_format.shape, None, CONTRAST)
        self.dense = Dense(self.convs.features, CODE_SIZE, gain=1.0)
        self.register_buffer("background", torch.zeros(obs_format.shape))
        self.register_buffer("code_mean", torch.zeros(CODE_SIZE))
        self.register_buffer("code_std", torch.ones(CODE_SIZE))

    def forward(self, images: Tensor) -> Tensor:
        codes: Tensor = self.dense(self.convs(images * self.scale - self.background))
        return (codes - self.code_mean) / self.code_std


class Autoencoder(nn.Module):
    """A `FrozenEncoder` with the decoder that trains it, for the pretrain-encoder command."""

    def __init__(self, network: str, obs_format: ObsFormat) -> None:
        super().__init__()
        self._height, self._width, channels = obs_format.shape
        coarse = (DECODER_CHANNELS, ceil(self._height / 4), ceil(self._width / 4))
        self.encoder = FrozenEncoder(network, obs_format)
        self.decoder = nn.Sequential(
            nn.Linear(CODE_SIZE, prod(coarse)),
            nn.Unflatten(1, coarse),
            nn.ELU(),
            nn.Conv2d(DECODER_CHANNELS, 16 * channels, 3, padding=1),
            nn.PixelShuffle(4),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Returns reconstructions of images [B, H, W, C], with pixels from 0 to 1."""
        decoded: Tensor = self.decoder(self.encoder(images))[..., : self._height, : self._width]
        return decoded.permute(0, 2, 3, 1) / CONTRAST + self.encoder.background
