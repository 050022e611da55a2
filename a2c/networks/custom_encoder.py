"""Lets any `nn.Module` be the encoder, as Stable-Baselines3 does with a features extractor."""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any, Self, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from a2c.envs.class_spec import ClassSpec
from a2c.envs.observations import ObsFormat, ObsPreprocessor
from a2c.errors import UsageError, blaming
from a2c.networks.encoders import Encoder

TRIAL_BATCH = 3
# BatchNorm's statistics see this many batches, of at most this many observations.
STATISTICS_BATCHES, MAX_STATISTICS_BATCH = 5, 256


class CustomEncoder(Encoder):
    """Wraps a user's `module`, which is built as `Class(observation_space, **kwargs)`.

    `source` is the space of the single observations, which reach `forward` in `input_format` and
    in stacks of `num_stack`. The module gets them as float32, with images' channels first.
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
        self._holds_bytes, self._is_one_image = input_format.dtype == "uint8", input_format.is_image
        self._parts = [_Part(leaf, frame_size, num_stack) for leaf in _leaves(source)]
        start = 0
        for part in sorted(self._parts, key=lambda part: not part.is_image):  # Images come first.
            part.columns = slice(start, start := start + part.size)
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
        with _LookupWatch() as watch:
            self.features = self._count_features(spec.name, space, examples)
        self.looks_up = watch.has_seen_lookup

    def train(self, mode: bool = True) -> Self:
        """Sets the mode, except of BatchNorm and of the parts that the module froze in eval mode.

        With a batch's own statistics, the network that learns would not be the one that acts.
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
            x for x in self._batch_norms if cast(Tensor, x.num_batches_tracked) < STATISTICS_BATCHES
        ]
        if not new or len(observations) < 2:
            return
        for layer in new:
            layer.train()
        try:
            self.forward(observations[:: -(-len(observations) // MAX_STATISTICS_BATCH)])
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
        # A contiguous copy, because the module may call `view` or work in place.
        inputs = (
            v.to(torch.float32, memory_format=torch.contiguous_format, copy=True) for v in views
        )
        return _nest(
            self._source, (x.div_(255) if self._holds_bytes else x for x in inputs), dict, tuple
        )

    @torch.no_grad()
    def _count_features(self, name: str, space: spaces.Space, examples: Tensor) -> int:
        """This first call also gives lazy layers their shapes."""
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


class _LookupWatch(TorchFunctionMode):
    """Notices floats being cast to integers, which a module must do to look its input up."""

    has_seen_lookup = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (Tensor.long, Tensor.int, Tensor.to, Tensor.type) and torch.is_tensor(result):
            is_integer = not result.is_floating_point() and result.dtype != torch.bool
            self.has_seen_lookup |= is_integer and args[0].is_floating_point()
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
    """One array of an observation, and the `space` that a stack of it has for the module."""

    columns: slice  # Where it lies in the flat vector that holds all parts.

    def __init__(self, leaf: spaces.Space, frame_size: int | None, num_stack: int) -> None:
        is_empty = spaces.flatdim(leaf) == 0
        preprocessor = None if is_empty else ObsPreprocessor(leaf, frame_size)
        self._format = preprocessor.format if preprocessor else ObsFormat((0,))
        self.is_image, self.size = self._format.is_image, prod(self._format.shape)
        is_scaled = self._format.dtype == "uint8" or bool(
            preprocessor and preprocessor.rescale != 1
        )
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
            is_kept = num_stack == 1 and not is_scaled  # A Discrete one then arrives one-hot.
            return leaf if is_kept else spaces.Box(0, 1, self._shape, np.float32)
        low, high = leaf.low.astype(np.float32), leaf.high.astype(np.float32)
        if self.is_image:
            return spaces.Box(float(low.min()), float(high.max()), self._shape, np.float32)
        low, high = (
            np.tile(bound.ravel(), num_stack).reshape(self._shape) for bound in (low, high)
        )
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
