"""Lets any `nn.Module` be the encoder, as Stable-Baselines3 does with a features extractor."""

from collections.abc import Callable, Iterator
from math import ceil, prod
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
from a2c.networks.encoders import Encoder

TRIAL_BATCH = 3  # The module is tried on this many observations, to count its features.
# A new BatchNorm's running statistics are measured on this many batches, and then stay fixed.
STATISTICS_BATCHES = 5
MAX_STATISTICS_BATCH = 256  # Observations.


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
        self._source = source
        self._num_stack = num_stack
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
        examples = torch.from_numpy(ObsPreprocessor(source, frame_size).examples(TRIAL_BATCH))
        with _CastWatcher() as watcher:
            self.features = self._count_features(spec.name, space, examples)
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
        new = [
            layer
            for layer in self._batch_norms
            if cast(Tensor, layer.num_batches_tracked) < STATISTICS_BATCHES
        ]
        if not new or len(observations) < 2:
            return
        for layer in new:
            layer.train()
        try:
            self.forward(observations[:: ceil(len(observations) / MAX_STATISTICS_BATCH)])
        finally:
            for layer in new:
                layer.eval()

    def forward(self, observations: Tensor) -> Tensor:
        # The module may keep a tensor that it makes while acting, and later differentiate it.
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False), torch.no_grad():
                return self.forward(observations)
        features: Tensor = self.module(self.module_input(observations))
        return features.float()

    def module_input(self, stacks: Tensor) -> Any:
        """Returns stacks [B, ...] as the module takes them: a tensor, or a dict or a tuple."""
        if self._is_one_image:
            views = [stacks.permute(0, 3, 1, 2)]
        else:
            by_age = stacks.unflatten(1, (self._num_stack, -1))
            views = [part.view_in(by_age) for part in self._parts]
        return _nest(self._source, map(self._as_floats, views), dict, tuple)

    def _as_floats(self, view: Tensor) -> Tensor:
        # A contiguous copy, because the module may call `view` or work in place.
        floats = view.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        return floats.div_(255) if self.scales_bytes else floats

    @torch.no_grad()
    def _count_features(self, name: str, space: spaces.Space, examples: Tensor) -> int:
        """Tries the module, and returns its output's width. This also sizes any lazy layers."""
        stacks = torch.cat([examples] * self._num_stack, -1)
        with blaming(f"the network {name} fails on a batch of {TRIAL_BATCH} from {space}"):
            output = self.module.eval()(self.module_input(stacks))
        shape = list(output.shape) if isinstance(output, Tensor) else None
        if shape is None or len(shape) != 2 or shape[0] != TRIAL_BATCH or not shape[1]:
            fix = " Flatten it with `.flatten(1)`." if shape and len(shape) > 2 else ""
            raise UsageError(
                f"the network {name} must return a tensor [B, features]. For a batch of "
                f"{TRIAL_BATCH} it returned {shape or f'a {type(output).__name__}'}.{fix}"
            )
        return shape[1]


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
        self.space = self._stacked_space(leaf, num_stack, is_scaled=is_scaled)

    def view_in(self, by_age: Tensor) -> Tensor:
        """Cuts this part [B, *space.shape] out of flat stacks [B, num_stack, D]."""
        x = by_age[:, :, self.columns]
        if self.is_image:
            x = x.unflatten(2, self._format.shape).permute(0, 1, 4, 2, 3)
        return x.reshape(x.shape[0], *self._shape)

    def _stacked_space(
        self, leaf: spaces.Space, num_stack: int, *, is_scaled: bool
    ) -> spaces.Space:
        if self.is_image and is_scaled:  # Stable-Baselines3 knows an image by this space.
            return spaces.Box(0, 255, self._shape, np.uint8)
        if not isinstance(leaf, spaces.Box) or is_scaled:
            is_kept = num_stack == 1 and not is_scaled  # As in SB3, Discrete arrives one-hot.
            return leaf if is_kept else spaces.Box(0, 1, self._shape, np.float32)
        low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
        if self.is_image:
            return spaces.Box(float(low.min()), float(high.max()), self._shape, np.float32)
        low = np.tile(low.ravel(), num_stack).reshape(self._shape)
        high = np.tile(high.ravel(), num_stack).reshape(self._shape)
        return spaces.Box(low, high, dtype=np.float32)


def _leaves(space: spaces.Space) -> Iterator[spaces.Space]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space.spaces:
            yield from _leaves(part)
    else:
        yield space


def _nest(
    space: spaces.Space,
    leaves: Iterator[Any],
    as_dict: Callable[[Any], Any],
    as_tuple: Callable[[Any], Any],
) -> Any:
    """Arranges `leaves`, which are in the order of `_leaves`, in the structure of `space`."""
    if isinstance(space, spaces.Dict):
        return as_dict(
            [(key, _nest(part, leaves, as_dict, as_tuple)) for key, part in space.items()]
        )
    if isinstance(space, spaces.Tuple):
        return as_tuple([_nest(part, leaves, as_dict, as_tuple) for part in space.spaces])
    return next(leaves)
