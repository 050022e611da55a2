"""Turns an observation of any supported space into one array, which is an image or a vector."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from math import prod
from typing import Any

import cv2
import numpy as np
from gymnasium import spaces

from .errors import EnvSetupError
from .nesting import Path, choice_sizes, flat_size, is_empty, leaves, path_name

# Larger images of bytes shrink to the usual size, or the first dense layer would dwarf the network.
MAX_UNRESIZED_SIDE = 128
USUAL_SIDE = 84
MAX_OBSERVATION_BYTES = 2**26  # A 4K colour picture takes 25 MB.


@dataclass(frozen=True)
class ObsFormat:
    """A preprocessed observation: an image [H, W, C] or a vector [D]. The last axis stacks."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    # A nested observation's vector begins with its images, flattened. These are their shapes.
    inner_images: tuple[tuple[int, ...], ...] = ()

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def scale(self) -> float:
        """What a network multiplies these observations by."""
        return 1 / 255 if self.dtype == "uint8" else 1.0

    @property
    def num_bytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize

    def stacked_shape(self, num_stack: int) -> tuple[int, ...]:
        return (*self.shape[:-1], self.shape[-1] * num_stack)


class ResampledBox(spaces.Box):
    """The space of an image that is to go through `resample`, to `side` pixels a side."""

    def __init__(self, box: spaces.Box, side: int) -> None:
        vars(self).update(vars(box))
        self.side = side


class VectorConverter:
    """Flattens the members of a leaf to float32, with each choice one-hot."""

    def __init__(self, space: spaces.Space) -> None:
        self._space: Any = space
        self.is_one_hot = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.rescale = 1 / 255 if _holds_bytes(space) else 1.0
        self.format = ObsFormat((flat_size(space),))
        self._values = range(0)  # Those of a Discrete space.
        if isinstance(space, spaces.Discrete):
            self._values = range(space.start, space.start + space.n)

    def __call__(self, observation: Any) -> np.ndarray:
        if self._values and isinstance(observation, int | np.integer):  # The usual case, faster.
            vector = np.zeros(self.format.shape, np.float32)
            vector[self._values.index(int(observation))] = 1
            return vector
        if self.is_one_hot:
            observation = spaces.flatten(self._space, np.asarray(observation))
        vector = np.asarray(observation, np.float32)
        if vector.shape != self.format.shape:
            vector = vector.reshape(self.format.shape)
        return vector if self.rescale == 1 else vector * self.rescale

    def batch(self, observations: Any) -> np.ndarray:
        """Converts members [B, ...] all at once."""
        values = np.asarray(observations).reshape(len(observations), -1)
        if not self.is_one_hot:
            return values.astype(np.float32) * np.float32(self.rescale)
        sizes, starts = np.array(choice_sizes(self._space)), np.ravel(self._space.start)
        choices = values.astype(np.int64) - starts
        if ((choices < 0) | (choices >= sizes)).any():  # One at a time, they give the error.
            return np.stack([self(member) for member in observations])
        vectors = np.zeros((len(values), *self.format.shape), np.float32)
        np.put_along_axis(vectors, choices + sizes.cumsum() - sizes, 1, axis=1)
        return vectors


class ImageConverter:
    """Turns the members of a Box into images [H, W, C], and resizes them if need be.

    Bytes stay bytes. Other numbers become float32, and are divided by 255 if that is their bound.
    """

    def __init__(self, space: spaces.Box, frame_size: int | None) -> None:
        self._shape = space.shape
        shape = (*space.shape, 1) if len(space.shape) == 2 else space.shape
        # A stack of frames counts as channels first, and its frames become channels.
        self.channels_first = len(shape) == 4 or _has_channels_first(*shape)
        self.size = shape[1:3] if self.channels_first else shape[:2]
        self.resize, side, is_bytes = resize, frame_size, _holds_bytes(space)
        if isinstance(space, ResampledBox):
            self.resize, side = resample, space.side
        elif not side and is_bytes and max(self.size) > MAX_UNRESIZED_SIDE:
            side = USUAL_SIDE
        self.resize_to = (side, side) if side and self.size != (side, side) else None
        self.rescale = 1 / 255 if space.high.max() == 255 and not is_bytes else 1.0
        new_shape = (*(self.resize_to or self.size), prod(shape) // prod(self.size))
        self.format = ObsFormat(new_shape, "uint8" if is_bytes else "float32")

    def __call__(self, observation: Any) -> np.ndarray:
        image = np.asarray(observation, self.format.dtype)
        if image.shape != self._shape:  # Only axes of length 1 may differ, or pixels would move.
            if image.squeeze().shape != tuple(length for length in self._shape if length != 1):
                raise ValueError(f"an image has the shape {image.shape}, and not {self._shape}")
            image = image.reshape(self._shape)
        image = self.with_channels_last(image)
        if self.resize_to:
            image = self.resize(image, self.resize_to)
        if self.rescale != 1:
            image = image * self.rescale
        return image.reshape(self.format.shape)

    def batch(self, observations: Any) -> np.ndarray:
        """Converts members [B, ...], one at a time."""
        return np.stack([self(member) for member in observations])

    def with_channels_last(self, image: np.ndarray) -> np.ndarray:
        if not self.channels_first:
            return image
        return np.moveaxis(image, 0, 2).reshape(*self.size, -1)

    def describe(self) -> str:
        height, width, channels = self.format.shape
        text = f"an image of {self.size[0]}x{self.size[1]} with {channels} "
        text += "channel" if channels == 1 else "channels"
        text += " first" if self.channels_first else ""
        return f"{text}, resized to {height}x{width}" if self.resize_to else text


class Part:
    """A leaf of the observation space. `convert` turns each of its members into `size` numbers."""

    def __init__(self, path: Path, space: Any, frame_size: int | None) -> None:
        self.path, self.space, self.name = path, space, path_name("observation", path)
        is_image = _is_image(space)
        self.convert = ImageConverter(space, frame_size) if is_image else VectorConverter(space)
        self.size = prod(self.convert.format.shape)
        # Its numbers are divided by 255, either here or by the network.
        self.is_divided = self.convert.rescale != 1 or self.convert.format.scale != 1

    def pick(self, observation: Any) -> Any:
        """Returns this part of a whole observation."""
        for key in self.path:
            observation = observation[key]
        return observation


class ObsPreprocessor:
    """Turns the members of one observation space into the arrays that `format` describes.

    Several parts become one vector, with the images first. `parts` is in that order. If there is
    only one part, `rescale` is what its numbers are multiplied by.
    """

    def __init__(self, space: spaces.Space, frame_size: int | None = None) -> None:
        found = leaves(space, "observation")
        parts = [Part(path, leaf, frame_size) for path, leaf in found if not is_empty(leaf)]
        if not parts:
            raise EnvSetupError(f"the observation space {space} is empty.")
        self.space = space
        self.parts = sorted(parts, key=lambda part: not part.convert.format.is_image)
        self._images = [part.convert for part in parts if isinstance(part.convert, ImageConverter)]
        self.format, self.rescale = parts[0].convert.format, parts[0].convert.rescale
        if len(parts) > 1:
            image_shapes = tuple(image.format.shape for image in self._images)
            self.format = ObsFormat((sum(part.size for part in parts),), "float32", image_shapes)
            self.rescale = 1.0
        check_observation_size(self.format.num_bytes)

    def preprocess(self, observation: Any) -> np.ndarray:
        """Returns the array for one member of the space."""
        if self.parts[0].path:
            return self._join([part.pick(observation) for part in self.parts])
        return self.parts[0].convert(observation)

    def preprocess_batch(self, observations: Any) -> tuple[np.ndarray, bool] | None:
        """Returns [B, ...] and whether it was given a batch, or None if it was given no members."""
        try:
            values = [part.pick(observations) for part in self.parts]
        except (LookupError, TypeError):
            return None
        shapes = [np.shape(value) for value in values]
        expected = [part.space.shape for part in self.parts]
        if shapes == expected:
            return self._join(values)[None], False
        if all(shapes) and [shape[1:] for shape in shapes] == expected:
            arrays = [x.convert.batch(each) for x, each in zip(self.parts, values, strict=True)]
            if len(arrays) == 1:
                return arrays[0], True
            rows = [_scaled(array).reshape(len(array), -1) for array in arrays]
            return np.concatenate(rows, axis=1, dtype=np.float32), True
        return None

    def examples(self, count: int) -> np.ndarray:
        """Returns [count, ...] for members of the space that are small, varied and repeatable."""
        random = np.random.default_rng(0)
        members = ([_example(part.space, random) for part in self.parts] for _ in range(count))
        return np.stack([self._join(member) for member in members])

    def describe(self) -> str:
        """Says in a few words how the observations are read."""
        phrases = [image.describe() for image in self._images[:3]]
        if len(self._images) > 3:
            phrases.append(f"{len(self._images) - 3:,} more images")
        vector_size = sum(part.size for part in self.parts[len(self._images) :])
        if vector_size:
            phrases.append(f"a vector of {vector_size:,}")
        return " and ".join(phrases)

    def integers_and_images(self) -> np.ndarray:
        """Returns which elements of a vector [D] come from an image or from a space of integers."""
        flags = [x.convert.format.is_image or x.space.dtype.kind != "f" for x in self.parts]
        return np.repeat(flags, [part.size for part in self.parts])

    def _join(self, values: Sequence[Any]) -> np.ndarray:
        arrays = [part.convert(value) for part, value in zip(self.parts, values, strict=True)]
        if len(arrays) == 1:
            return arrays[0]
        if not self._images:  # The vectors are float32 already.
            return np.concatenate(arrays)
        return np.concatenate([_scaled(array) for array in arrays], axis=None, dtype=np.float32)


def _scaled(array: np.ndarray) -> np.ndarray:
    return array / 255 if array.dtype == np.uint8 else array


def check_observation_size(num_bytes: int) -> None:
    if num_bytes > MAX_OBSERVATION_BYTES:
        raise EnvSetupError(
            f"one observation would take {num_bytes:,} bytes, and the limit is "
            f"{MAX_OBSERVATION_BYTES:,}. Shrink or encode it with --env-wrapper."
        )


def resize(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resizes an image [H, W] or [H, W, C] to [*size, C], so that every row and column counts."""
    shrunk = tuple(map(min, image.shape[:2], size))
    if shrunk not in (image.shape[:2], tuple(size)):  # One side shrinks, and the other grows.
        image = resample(image, shrunk)
    return resample(image, size)


def resample(image: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Applies OpenCV's area filter, which skips pixels if one side grows as the other shrinks."""
    image = np.atleast_3d(image)
    if image.shape[2] == 1 or (image.shape[2] in (3, 4) and image.dtype == np.uint8):
        return np.atleast_3d(cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA))
    # OpenCV takes at most four channels, and its rounding depends on how many it is given.
    return np.dstack([resample(plane, size) for plane in np.moveaxis(image, 2, 0)])


def _is_image(leaf: Any) -> bool:
    """An image is a Box with three axes, or bytes with two axes, or a stack of images of bytes."""
    axes = len(leaf.shape) if isinstance(leaf, spaces.Box) else 0
    is_stack = axes == 4 and leaf.shape[-1] in (1, 3)  # FrameStackObservation makes these.
    return axes == 3 or ((axes == 2 or is_stack) and _holds_bytes(leaf))


def _has_channels_first(first: int, second: int, third: int) -> bool:
    """Channels are first if that axis is the shortest, or if only the other two are equal.

    A last axis that is short enough to be colours is always the channels.
    """
    is_shortest = first < min(second, third) and third > 4
    is_before_square = first != second and second == third and third > 3
    return is_shortest or is_before_square


def _holds_bytes(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255


def _example(space: spaces.Space, random: np.random.Generator) -> Any:
    if not isinstance(space, spaces.Box):
        space = deepcopy(space)  # The original's generator belongs to the environment.
        space.seed(int(random.integers(2**31)))
        return space.sample()
    # A sample would be enormous where the bounds are, so take a small step from 0.
    origin = np.clip(0, space.low, space.high)
    step = random.random(space.shape) * (256 if _holds_bytes(space) else 2)
    return np.clip(origin + step, space.low, space.high).astype(space.dtype)
