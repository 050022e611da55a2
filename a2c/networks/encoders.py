"""Encoders, the first part of the network, which Stable-Baselines3 calls features extractors.

Their layers are initialised orthogonally (Saxe et al. 2014), with biases of zero.
"""

from collections.abc import Iterator
from math import ceil, prod, sqrt
from typing import Any, Self, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from a2c.envs.classes import ClassSpec
from a2c.envs.observations import ObsFormat, ObsPreprocessor
from a2c.errors import UsageError, blaming
from a2c.runtime.cpu import linear, tanh

RELU_GAIN = sqrt(2)
# The filters, kernel, stride and padding of each convolution.
CONV_NETWORKS = {
    "nature": [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)],  # Mnih et al. (2015)
    "small": [(16, 4, 2, 0), (32, 4, 2, 0), (32, 3, 2, 0)],
    "a3c-elu": [(32, 3, 2, 1)] * 4,
    "a3c-relu": [(32, 3, 2, 1)] * 4,
}
IMPALA_FILTERS = (16, 32, 32)

CODE_SIZE = 128  # The autoencoder's.
DECODER_CHANNELS = 16
# The autoencoder subtracts the background from an image, and multiplies the faint rest by this.
CONTRAST = 10.0

TRIAL_BATCH = 3  # A user's module is tried on this many observations, to count its features.
# A new BatchNorm's running statistics are measured on this many batches, and then stay fixed.
STATISTICS_BATCHES = 5
MAX_STATISTICS_BATCH = 256  # Observations.


class Dense(nn.Linear):
    """An `nn.Linear` that picks the fastest matrix product."""

    def __init__(self, inputs: int, outputs: int, gain: float = RELU_GAIN) -> None:
        self._gain = gain
        super().__init__(inputs, outputs)

    def reset_parameters(self) -> None:
        nn.init.orthogonal_(self.weight, self._gain)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        parameters: dict[str, Any] = self._parameters  # This is faster to read than an attribute.
        if "weight" in parameters and "bias" in parameters:  # A parametrization takes one away.
            return linear(input, parameters["weight"], parameters["bias"])
        return linear(input, self.weight, self.bias)


class Conv(nn.Conv2d):
    """An `nn.Conv2d` over images [B, C, H, W] that are first multiplied by `input_scale`.

    The scale is applied to the few weights and not to the many pixels. The weights are stored
    channels-last, which is the faster layout on a CPU.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int, padding: int, input_scale: float
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding)
        self.input_scale = input_scale
        self.weight.data = self.weight.data.contiguous(memory_format=torch.channels_last)

    def reset_parameters(self) -> None:
        assert self.bias is not None
        nn.init.orthogonal_(self.weight, RELU_GAIN)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight if self.input_scale == 1 else self.weight * self.input_scale
        if input.is_mps:  # There, channels-last is a slow path.
            input, weight = input.contiguous(), weight.contiguous()
        return nn.functional.conv2d(input, weight, self.bias, self.stride, self.padding)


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

    `network` is a value of --network. Pixels are multiplied by `input_scale`, and the number of
    each convolution's filters by `width_scale`.
    """

    def __init__(
        self,
        network: str,
        shape: tuple[int, ...],
        hidden_size: int | None,
        input_scale: float,
        layer_norm: bool = False,
        width_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self._is_plain = network in CONV_NETWORKS
        self._activate = nn.functional.elu_ if network == "a3c-elu" else torch.relu_
        self._after_dense = normalized_relu if layer_norm else torch.relu
        if self._is_plain:
            self.convs, size = _plain_convolutions(network, shape, input_scale, width_scale)
        else:
            build = _impala if network == "impala" else _small_impala
            self.stages, size = build(shape, input_scale, width_scale)
        self.features = hidden_size or size
        self.dense = Dense(size, hidden_size) if hidden_size else None

    def forward(self, observations: Tensor) -> Tensor:
        # Neither permute copies, because the convolutions keep their channels last in memory.
        x = observations.float().permute(0, 3, 1, 2)
        if self._is_plain:
            for conv in self.convs:
                x = self._activate(conv(x))
        else:
            x = self.stages(x).relu()
        x = x.permute(0, 2, 3, 1).flatten(1)
        return x if self.dense is None else self._after_dense(self.dense(x))


def _plain_convolutions(
    network: str, shape: tuple[int, ...], scale: float, width_scale: float
) -> tuple[nn.ModuleList, int]:
    """Returns the layers, and the size of their output for one image, as the next two do."""
    *sides, channels = shape
    convs = nn.ModuleList()
    for filters, kernel, stride, padding in CONV_NETWORKS[network]:
        filters = ceil(filters * width_scale)
        if network == "small":  # It is padded wherever its strides would miss the image's edge.
            if max(sides) <= 8:
                kernel, stride = 3, 1
            if stride == 1 or any(side < kernel or (side - kernel) % 2 for side in sides):
                padding = max(1, (kernel - min(sides) + 1) // 2)
        convs.append(Conv(channels, filters, kernel, stride, padding, scale))
        sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
        channels, scale = filters, 1.0
    return convs, prod(sides) * channels


def _impala(shape: tuple[int, ...], scale: float, width_scale: float) -> tuple[nn.Module, int]:
    """The residual network of IMPALA (Espeholt et al. 2018, arXiv:1802.01561).

    Each of three stages has a convolution, a max-pool that halves the image, and two blocks.
    """
    *sides, channels = shape
    stages = nn.Sequential()
    for filters in IMPALA_FILTERS:
        filters = ceil(filters * width_scale)
        conv = Conv(channels, filters, 3, 1, 1, scale)
        conv.weight.data.mul_(1 / RELU_GAIN)  # No ReLU follows it.
        pool = nn.MaxPool2d(3, stride=2, padding=1)
        stages.append(nn.Sequential(conv, pool, _Residual(filters), _Residual(filters)))
        sides = [(side + 1) // 2 for side in sides]
        channels, scale = filters, 1.0
    return stages, prod(sides) * channels


def _small_impala(
    shape: tuple[int, ...], scale: float, width_scale: float
) -> tuple[nn.Module, int]:
    """It starts with a stride, since a full-size convolution would cost more than all the rest."""
    filters = ceil(IMPALA_FILTERS[-1] * width_scale)
    stages = nn.Sequential(Conv(shape[2], filters, 4, 2, 0, scale))
    sides = [(side - 2) // 2 for side in shape[:2]]
    for kernel in (2, 4):
        stages.extend([nn.MaxPool2d(kernel, stride=2, ceil_mode=True), _Residual(filters)])
        sides = [(side - kernel + 3) // 2 for side in sides]
    return stages, prod(sides) * filters


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = Conv(channels, channels, 3, 1, 1, 1.0)
        self.second = Conv(channels, channels, 3, 1, 1, 1.0)
        # Small, so that the features' variance does not double with each block.
        self.second.weight.data.mul_(1 / sqrt(2 * len(IMPALA_FILTERS)) / RELU_GAIN)

    def forward(self, x: Tensor) -> Tensor:
        change: Tensor = self.second(self.first(x.relu()).relu_())
        return x + change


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
        layer_norm: bool = False,
        towers: int = 1,
        depth: int = 2,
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
        size: int,
        layer_norm: bool,
        width_scale: float = 1.0,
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
            self.images.append(ImageEncoder(network, stacked, size, 1.0, layer_norm, width_scale))
        others = self._sizes[-1] * num_stack
        self.rest = MlpEncoder(others, size, 1.0, layer_norm) if others else None
        self.features = size
        self.dense = Dense(size * (len(self._shapes) + bool(others)), size)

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
        self.convs = ImageEncoder(network, obs_format.shape, None, CONTRAST)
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


class CustomEncoder(Encoder):
    """Wraps a user's `module`, which is built as `Class(observation_space, **kwargs)`.

    `source` is the space of single observations. `forward` gets stacks of `num_stack` of them in
    `input_format`, and passes them to the module as float32, with the channels of images first.
    """

    def __init__(
        self,
        spec: ClassSpec,
        source: spaces.Space,
        frame_size: int | None,
        input_format: ObsFormat,
        num_stack: int,
    ) -> None:
        super().__init__()
        self._source, self._num_stack = source, num_stack
        self._is_one_image = input_format.is_image
        self.scales_bytes = input_format.dtype == "uint8"
        self._parts = [_Part(leaf, frame_size, num_stack) for leaf in _leaves(source)]
        start = 0
        for part in sorted(self._parts, key=lambda part: not part.is_image):  # Images come first.
            part.columns = slice(start, start + part.size)
            start += part.size
        space = _nest(source, (part.space for part in self._parts), spaces.Dict, spaces.Tuple)
        with blaming(f"the network {spec.name} cannot be built for {space}"):
            self.module: nn.Module = spec.cls(space, **spec.kwargs)
        self.can_be_captured = bool(getattr(self.module, "can_be_captured", False))
        self._frozen_parts = tuple(_frozen_parts(self.module))
        frozen = {layer for part in self._frozen_parts for layer in part.modules()}
        self._batch_norms = tuple(
            layer
            for layer in self.module.modules()
            if isinstance(layer, _BatchNorm) and layer.track_running_stats and layer not in frozen
        )

        # The trial also sizes any lazy layers.
        examples = torch.from_numpy(ObsPreprocessor(source, frame_size).examples(TRIAL_BATCH))
        problem = f"the network {spec.name} fails on a batch of {TRIAL_BATCH} from {space}"
        with torch.no_grad(), _CastWatcher() as watcher, blaming(problem):
            output = self.module.eval()(self._module_input(torch.cat([examples] * num_stack, -1)))
        shape = list(output.shape) if isinstance(output, Tensor) else []
        if len(shape) != 2 or shape[0] != TRIAL_BATCH or not shape[1]:
            raise UsageError(
                f"the network {spec.name} must return a flat tensor [B, features]. For a batch of "
                f"{TRIAL_BATCH} it returned {shape or f'a {type(output).__name__}'}."
            )
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            raise UsageError(f"the network {spec.name} never calls a lazy layer. Remove that.")
        self.features = shape[1]
        self.casts_to_integers = watcher.has_seen_cast

    def train(self, mode: bool = True) -> Self:
        """Sets the mode. BatchNorm, and the parts that the module froze, stay in eval mode.

        If BatchNorm used a batch's own statistics, the network would learn and act differently.
        """
        super().train(mode)
        for part in (*self._frozen_parts, *self._batch_norms):
            part.eval()
        return self

    @torch.no_grad()
    def update_batch_norms(self, observations: Tensor) -> None:
        """Moves the running statistics of each new BatchNorm towards those of stacks [B, ...].

        The first batches give a deep network its scale. Later ones would keep shifting the features
        under the policy, and undo whatever it learns about their mean.
        """
        counts = {each: cast(Tensor, each.num_batches_tracked) for each in self._batch_norms}
        new = nn.ModuleList(each for each in counts if counts[each] < STATISTICS_BATCHES)
        if new and len(observations) > 1:
            new.train()
            self.forward(observations[:: ceil(len(observations) / MAX_STATISTICS_BATCH)])
            new.eval()

    def forward(self, observations: Tensor) -> Tensor:
        # The module may keep a tensor that it makes while acting, and later differentiate it.
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self.forward(observations)
        features: Tensor = self.module(self._module_input(observations))
        return features.float()

    def _module_input(self, stacks: Tensor) -> Any:
        """Returns stacks [B, ...] as the module takes them: a tensor, or a dict or a tuple."""
        if self._is_one_image:
            views = [stacks.permute(0, 3, 1, 2)]
        else:
            by_age = stacks.unflatten(1, (self._num_stack, -1))
            views = [part.view_in(by_age) for part in self._parts]
        # Contiguous copies, because the module may call `view` or work in place.
        parts = [x.to(torch.float, memory_format=torch.contiguous_format, copy=True) for x in views]
        if self.scales_bytes:
            parts = [part.div_(255) for part in parts]
        return _nest(self._source, iter(parts), dict, tuple)


class _CastWatcher(TorchFunctionMode):
    """Notices a cast of floats to integers, as when a module feeds ids to an `nn.Embedding`."""

    has_seen_cast = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (Tensor.long, Tensor.int, Tensor.to, Tensor.type) and torch.is_tensor(result):
            is_integer = not result.is_floating_point() and result.dtype != torch.bool
            self.has_seen_cast |= is_integer and args[0].is_floating_point()
        return result


def _frozen_parts(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the largest parts that are in eval mode and have nothing to train."""
    if not module.training and not any(p.requires_grad for p in module.parameters()):
        yield module
        return
    for child in module.children():
        # A backbone that is to be fine-tuned often arrives in eval mode, with its Dropout.
        if module.training or list(child.parameters()):
            yield from _frozen_parts(child)


class _Part:
    """One array of an observation. `space` describes a stack of it, as the module gets that."""

    columns: slice  # Where it lies in the flat vector that holds all parts.

    def __init__(self, leaf: spaces.Space, frame_size: int | None, num_stack: int) -> None:
        self._format = ObsFormat((0,))
        is_scaled = False  # Whether its values reach the module scaled to 0..1.
        if spaces.flatdim(leaf):
            preprocessor = ObsPreprocessor(leaf, frame_size)
            self._format = preprocessor.format
            is_scaled = self._format.dtype == "uint8" or preprocessor.rescale != 1
        self.is_image = self._format.is_image
        self.size = prod(self._format.shape)
        if self.is_image:
            height, width, channels = self._format.shape
            self._shape: tuple[int, ...] = (num_stack * channels, height, width)
        elif len(leaf.shape or ()) > 1 and isinstance(leaf, spaces.Box | spaces.MultiBinary):
            self._shape = leaf.shape if num_stack == 1 else (num_stack, *leaf.shape)
        else:
            self._shape = (num_stack * self.size,)

        self.space = leaf  # As in SB3, a lone Discrete keeps its space, though it arrives one-hot.
        if self.is_image and is_scaled:  # SB3 knows an image by this space.
            self.space = spaces.Box(0, 255, self._shape, np.uint8)
        elif isinstance(leaf, spaces.Box) and self.is_image:
            self.space = spaces.Box(float(leaf.low.min()), float(leaf.high.max()), self._shape)
        elif isinstance(leaf, spaces.Box) and not is_scaled:
            low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
            self.space = spaces.Box(np.resize(low, self._shape), np.resize(high, self._shape))
        elif is_scaled or num_stack > 1:
            self.space = spaces.Box(0, 1, self._shape)

    def view_in(self, by_age: Tensor) -> Tensor:
        """Cuts this part [B, *space.shape] out of flat stacks [B, num_stack, D]."""
        x = by_age[:, :, self.columns]
        if self.is_image:
            x = x.unflatten(2, self._format.shape).permute(0, 1, 4, 2, 3)
        return x.reshape(x.shape[0], *self._shape)


def _leaves(space: spaces.Space) -> Iterator[spaces.Space]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space.spaces:
            yield from _leaves(part)
    else:
        yield space


def _nest(space: spaces.Space, leaves: Iterator[Any], as_dict: Any, as_tuple: Any) -> Any:
    """Arranges `leaves`, which are in the order of `_leaves`, in the structure of `space`."""
    if isinstance(space, spaces.Dict):
        return as_dict([(key, _nest(space[key], leaves, as_dict, as_tuple)) for key in space])
    if isinstance(space, spaces.Tuple):
        return as_tuple([_nest(part, leaves, as_dict, as_tuple) for part in space.spaces])
    return next(leaves)
