"""Turns an observation of any supported space into one array, which is an image or a vector."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import getitem
from typing import Any

import cv2
import numpy as np
from gymnasium import spaces

from .errors import EnvSetupError, check_is_gymnasiums

# Larger images of bytes shrink to the usual size, or the first dense layer would dwarf the network.
LARGEST_UNRESIZED_SIDE = 128
USUAL_SIDE = 84
# One observation before any resizing: a 4K colour picture takes 25 MB.
MOST_OBSERVATION_BYTES = 2**26

Path = tuple[str | int, ...]


@dataclass(frozen=True)
class ObsFormat:
    """Describes a preprocessed observation: an image [H, W, C] or a vector [D].

    Successive observations stack along the last axis.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    # The shapes of the images that open a nested observation's vector, flattened, in order.
    inner_images: tuple[tuple[int, ...], ...] = ()

    @property
    def is_image(self) -> bool:
        """Whether the shape is [H, W, C]."""
        return len(self.shape) == 3

    @property
    def scale(self) -> float:
        """What a network multiplies these observations by."""
        return 1 / 255 if self.dtype == "uint8" else 1.0

    def stacked_shape(self, num_stack: int) -> tuple[int, ...]:
        """Returns the shape of a stack of `num_stack` observations."""
        return (*self.shape[:-1], self.shape[-1] * num_stack)


class ResampledBox(spaces.Box):
    """An image that an agent learnt from as `resample` makes it, at `side` pixels a side."""

    def __init__(self, box: spaces.Box, side: int) -> None:
        vars(self).update(vars(box))
        self.side = side


@dataclass(frozen=True)
class Part:
    """One space inside a Dict or a Tuple, or the whole space if `path` is empty."""

    path: Path
    space: spaces.Space
    convert: "_Image | _Vector"

    @property
    def name(self) -> str:
        """What messages call this part, such as `observation['image']`."""
        keys = "".join(f"[{key!r}]" for key in self.path)
        return f"observation{keys}" if keys else "the observation"

    def pick(self, observation: Any) -> Any:
        """Returns this part of a whole observation."""
        return reduce(getitem, self.path, observation)


class ObsPreprocessor:
    """Turns the members of one observation space into the arrays that `format` describes."""

    def __init__(self, space: spaces.Space, frame_size: int | None = None) -> None:
        parts = [Part(path, leaf, _converter(leaf, frame_size)) for path, leaf in _leaves(space)]
        if not parts:
            raise EnvSetupError(f"the observation space {space} is empty.")
        self.parts = sorted(parts, key=lambda part: not part.convert.format.is_image)
        self.space, self._is_plain = space, not parts[0].path
        formats = [part.convert.format for part in self.parts]
        self.rescale = 1.0  # What the numbers have been multiplied by, if there is only one part.
        if len(formats) == 1:
            self.format, self.rescale = formats[0], parts[0].convert.rescale
        else:
            images = tuple(part.shape for part in formats if part.is_image)
            self.format = ObsFormat((sum(prod(p.shape) for p in formats),), "float32", images)
        check_observation_size(prod(self.format.shape) * np.dtype(self.format.dtype).itemsize)

    def preprocess(self, observation: Any) -> np.ndarray:
        """Returns the array for one member of the space."""
        if self._is_plain:
            return self.parts[0].convert(observation)
        return self._join([part.pick(observation) for part in self.parts])

    def preprocess_batch(self, observations: Any) -> tuple[np.ndarray, bool] | None:
        """Returns [B, ...] for a batch or for one member, and whether it was a batch.

        Returns None if `observations` is neither.
        """
        try:
            values = [part.pick(observations) for part in self.parts]
        except (LookupError, TypeError):
            return None
        shapes = [np.shape(value) for value in values]
        expected = [part.space.shape for part in self.parts]
        if shapes == expected:
            return self._join(values)[None], False
        if all(shapes) and [shape[1:] for shape in shapes] == expected:
            return np.stack([self._join(member) for member in zip(*values, strict=True)]), True
        return None

    def examples(self, count: int) -> np.ndarray:
        """Returns [count, ...] for members of the space that are small, varied and repeatable."""
        random = np.random.default_rng(0)
        members = ([_example(part.space, random) for part in self.parts] for _ in range(count))
        return np.stack([self._join(member) for member in members])

    def describe(self) -> str:
        """Says in a few words how the observations are read."""
        images = [part.convert for part in self.parts if isinstance(part.convert, _Image)]
        words = [image.describe() for image in images[:3]]
        if images[3:]:
            words.append(f"{len(images) - 3:,} more images")
        if count := sum(part.convert.format.shape[0] for part in self.parts[len(images) :]):
            words.append(f"a vector of {count:,}")
        return " and ".join(words)

    def integers_and_images(self) -> np.ndarray:
        """Returns which elements of a vector [D] come from an image or from a space of integers."""
        formats = [(part.convert.format, np.dtype(part.space.dtype)) for part in self.parts]
        chosen = [each.is_image or dtype.kind != "f" for each, dtype in formats]
        return np.repeat(chosen, [prod(each.shape) for each, _ in formats])

    def _join(self, values: Sequence[Any]) -> np.ndarray:
        arrays = [part.convert(value) for part, value in zip(self.parts, values, strict=True)]
        if len(arrays) == 1:
            return arrays[0]
        scaled = [array / 255 if array.dtype == np.uint8 else array for array in arrays]
        return np.concatenate(scaled, axis=None, dtype=np.float32)


def _example(space: spaces.Space, random: np.random.Generator) -> Any:
    if not isinstance(space, spaces.Box):
        space = deepcopy(space)  # Its generator is the environment's.
        space.seed(int(random.integers(2**31)))
        return space.sample()
    # A sample would be enormous where the bounds are.
    step = random.random(space.shape) * (256 if _holds_bytes(space) else 2)
    return np.clip(np.clip(0, space.low, space.high) + step, space.low, space.high).astype(
        space.dtype
    )


def flat_size(space: spaces.Space) -> int:
    """Returns the numbers in a member of a space that is not nested, with choices as one-hots."""
    if isinstance(space, spaces.Discrete):
        return int(space.n)
    if isinstance(space, spaces.MultiDiscrete):
        return int(space.nvec.sum(dtype=object))  # Python's integers cannot overflow.
    return prod(map(int, space.shape or ()))


def check_observation_size(num_bytes: int) -> None:
    """Refuses an observation of more than `MOST_OBSERVATION_BYTES`."""
    if num_bytes > MOST_OBSERVATION_BYTES:
        raise EnvSetupError(
            f"one observation would take {num_bytes:,} bytes, and the limit is "
            f"{MOST_OBSERVATION_BYTES:,}. Shrink or encode it with --env-wrapper."
        )


def children(space: spaces.Space) -> list[tuple[Any, spaces.Space]]:
    """Returns the parts of a Dict or a Tuple with their keys or positions. Others have none."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else []


def _leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    check_is_gymnasiums(space)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in children(space):
            yield from _leaves(part, (*path, key))
    elif 0 not in (getattr(space, "shape", None) or ()):  # An empty part shows nothing.
        yield path, space


def _converter(space: spaces.Space, frame_size: int | None) -> "_Image | _Vector":
    if isinstance(space, spaces.Box):
        axes = len(space.shape)
        is_stack = axes == 4 and space.shape[-1] in (1, 3)  # As FrameStackObservation makes.
        if axes == 3 or ((axes == 2 or is_stack) and _holds_bytes(space)):
            return _Image(space, frame_size)
    elif not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise EnvSetupError(
            f"{type(space).__name__} observations are not supported. "
            "Remove or encode them with --env-wrapper."
        )
    return _Vector(space)


def _holds_bytes(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255


class _Image:
    def __init__(self, space: spaces.Box, frame_size: int | None) -> None:
        self._declared = space.shape
        shape = (*space.shape, 1) if len(space.shape) == 2 else space.shape
        self.channels_first = len(shape) == 4 or _has_channels_first(*shape)
        height, width, channels = (*shape[1:3], shape[0]) if self.channels_first else shape
        channels *= prod(shape[3:])
        self.size, self.resize, side = (height, width), resize, frame_size
        if isinstance(space, ResampledBox):
            self.resize, side = resample, space.side
        elif not side and _holds_bytes(space) and max(height, width) > LARGEST_UNRESIZED_SIDE:
            side = USUAL_SIDE
        self.resize_to = (side, side) if side and (height, width) != (side, side) else None
        self.rescale = 1 / 255 if space.high.max() == 255 and not _holds_bytes(space) else 1.0
        dtype = "uint8" if _holds_bytes(space) else "float32"
        self.format = ObsFormat((*(self.resize_to or (height, width)), channels), dtype)

    def __call__(self, observation: Any) -> np.ndarray:
        image = np.asarray(observation, self.format.dtype)
        if image.shape != self._declared:
            image = self._fit(image)
        if self.channels_first:
            image = _channels_last(image)
        if self.resize_to:
            image = self.resize(image, self.resize_to)
        if self.rescale != 1:
            image = image * self.rescale
        return image.reshape(self.format.shape)

    def positions(self) -> np.ndarray | None:
        """Returns where each element lies in the flattened result, or None if that is resized."""
        if self.resize_to:
            return None
        sources = np.arange(prod(self._declared)).reshape(self._declared)
        return (_channels_last(sources) if self.channels_first else sources).argsort(axis=None)

    def describe(self) -> str:
        height, width, channels = self.format.shape
        order = " first" if self.channels_first else ""
        size = f"{self.size[0]}x{self.size[1]}"
        text = f"an image of {size} with {channels} channel{'s' * (channels > 1)}"
        return text + order + (f", resized to {height}x{width}" if self.resize_to else "")

    def _fit(self, image: np.ndarray) -> np.ndarray:
        """Accepts an image of an undeclared shape only if its pixels stay in their places."""
        declared, seen = ([n for n in shape if n != 1] for shape in (self._declared, image.shape))
        if seen in (declared, [prod(declared)]):
            return image.reshape(self._declared)
        if self.resize_to and len(seen) == len(declared):
            channel_axis = 0 if self.channels_first else -1
            if len(seen) == 2 or seen[channel_axis] == declared[channel_axis]:
                return image
        raise EnvSetupError(
            f"the observation space declares images of shape {self._declared}, and the "
            f"environment gave one of shape {image.shape}. Make the two agree."
        )


def _channels_last(image: np.ndarray) -> np.ndarray:
    return np.moveaxis(image, 0, 2).reshape(*image.shape[1:3], -1)


def _has_channels_first(first: int, second: int, third: int) -> bool:
    """Guesses that channels are the short axis or, beside two equal sides, the unequal one."""
    return (first < min(second, third) and third > 4) or first != second == third > 3


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resizes an image [H, W] or [H, W, C] to [*size, C], so that every row and column counts."""
    shrunk = tuple(map(min, image.shape[:2], size))
    if shrunk not in (image.shape[:2], tuple(size)):
        image = resample(image, shrunk)
    return resample(image, size)


def resample(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Applies OpenCV's area filter, which skips pixels if one side grows as the other shrinks."""
    image = np.atleast_3d(image)
    if image.shape[2] == 1 or (image.shape[2] in (3, 4) and image.dtype == np.uint8):
        return np.atleast_3d(cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA))
    # OpenCV takes four channels at most, and its rounding of others depends on their number.
    return np.dstack([resample(plane, size) for plane in np.moveaxis(image, 2, 0)])


class _Vector:
    def __init__(self, space: spaces.Space) -> None:
        self._one_hot = space if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else None
        self.rescale = 1 / 255 if _holds_bytes(space) else 1.0
        self.format = ObsFormat((flat_size(space),))

    def __call__(self, observation: Any) -> np.ndarray:
        if self._one_hot is not None:
            observation = spaces.flatten(self._one_hot, np.asarray(observation))
        vector = np.asarray(observation, np.float32)
        if vector.shape != self.format.shape:
            vector = vector.reshape(self.format.shape)
        return vector if self.rescale == 1 else vector * self.rescale

    def positions(self) -> np.ndarray:
        return np.arange(self.format.shape[0])
