"""Turns action masks into the one form that the trainer uses, the *flat mask*.

A flat mask has a bool for each value of each discrete choice, which is true where the value is
allowed. An environment's mask is flat already, or is nested as the action is. In a nested mask, a
part that is None or left out allows everything.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .actions import AsArray
from .errors import EnvSetupError
from .nesting import Path, children, choice_sizes, nest, path_name, to_arrays
from .observations import ImageConverter, ObsPreprocessor, Part

MASK = "action_mask"  # The key, in `info` or in an observation.
NO_FREE_BITS = (
    "a MultiBinary action's mask of one entry for each bit means what it does in Gymnasium: 0 or 1 "
    "fixes the bit, and 2 leaves it free. Give that, or two entries for each bit, which say "
    "whether it may be 0 and whether it may be 1."
)


class MaskFlattener:
    """Flattens the masks of one action space, to `size` bools."""

    def __init__(self, space: spaces.Space) -> None:
        self._space = space
        self.size = sum(choice_sizes(space))

    def given_by(self, env: gym.Env, info: Mapping[str, Any] | None) -> np.ndarray | None:
        """Returns the mask of `info`, or of SB3-Contrib's method, or None if there is neither."""
        if self.size and info and MASK in info:
            return self.one(info[MASK])
        if self.size and env.has_wrapper_attr("action_masks"):
            return self.one(env.get_wrapper_attr("action_masks")())
        return None

    def one(self, mask: Any) -> np.ndarray:
        """Returns the flat mask [size] for one environment's mask."""
        if _is_numeric_array(mask) and mask.size == self.size:  # The usual case.
            return np.asarray(checked(mask).ravel(), bool)
        allowed = []
        for entries, forbidding in _split(self._space, mask):
            fixes_bits = 1 in forbidding
            if fixes_bits and entries.dtype == bool:
                raise EnvSetupError(NO_FREE_BITS)
            allowed.append(checked(entries, has_free_bits=fixes_bits) != forbidding)
        return np.concatenate(allowed)

    def batch(self, masks: Any, count: int) -> np.ndarray:
        """Returns [count, size]. `masks` has one for each environment, or is nested batches."""
        masks = to_arrays(masks)
        if _is_numeric_array(masks) and masks.size == count * self.size:
            return np.asarray(checked(masks).reshape(count, self.size), bool)
        if isinstance(masks, tuple) and not isinstance(self._space, spaces.Tuple):
            masks = list(masks)  # A vector environment's `call` gives this.
        return np.stack([self.one(_row_of(masks, row, count)) for row in range(count)])


def checked(entries: Any, *, has_free_bits: bool = False) -> Any:
    """Returns a mask's array or tensor, unless it holds other than 0, 1 and a free bit's 2."""
    if str(entries.dtype).endswith("bool"):
        return entries
    is_wrong = (entries != 0) & (entries != 1)
    if has_free_bits:
        is_wrong &= entries != 2
    if is_wrong.any():
        raise EnvSetupError(
            f"the action mask holds {entries[is_wrong][0].item():g}. It must be 1 where an action "
            "is allowed and otherwise 0, with no entries below 0. For a mask that is made to be "
            "added to logits, give `mask == 0`."
        )
    return entries


def _split(space: spaces.Space, mask: Any, path: Path = ()) -> Iterator[tuple[Any, np.ndarray]]:
    """Follows a mask's nesting, and yields two vectors for each piece of the flat mask.

    For each bool, the first has the entry that decides it, and the second has the value of that
    entry which makes it false. That is usually 0, and is -1 if nothing is forbidden.
    """
    size, parts = sum(choice_sizes(space)), children(space)
    name = f"the mask of {path_name('action', path)}" if path else "the action mask"
    if mask is None or not size:
        yield np.zeros(size, int), np.full(size, -1)
        return
    is_nested = isinstance(mask, list | tuple) and not any(map(np.isscalar, mask))
    if is_nested and isinstance(space, spaces.Tuple) and len(mask) == len(parts):
        mask = dict(enumerate(mask))
    if isinstance(mask, Mapping) and parts:
        for key in mask:
            if key not in parts and mask[key] is not None:
                raise EnvSetupError(f"{name} has a part {key!r}, which the action lacks.")
        for key, part in parts.items():
            yield from _split(part, mask.get(key), (*path, key))
        return
    entries = _raveled(mask, name)
    if entries.size == size:
        yield entries, np.zeros(size, int)
    elif isinstance(space, spaces.MultiBinary) and 2 * entries.size == size:
        yield entries.repeat(2), np.tile([1, 0], entries.size)  # Each forbids the other value.
    else:
        raise EnvSetupError(
            f"{name} has {entries.size} entries. It needs {size}: one for each value of "
            "each choice, true where that is allowed."
        )


def _raveled(mask: Any, name: str) -> np.ndarray:
    """Returns all numbers in an array, a tensor or nested sequences, as one vector."""
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return np.concatenate([_raveled(part, name) for part in mask])
    entries = np.ravel(to_arrays(mask))
    if not _is_numeric_array(entries):
        raise EnvSetupError(f"{name} must hold 0s and 1s, and it holds {mask!r:.40}.")
    return entries


def _row_of(masks: Any, row: int, count: int) -> Any:
    if masks is None:
        return None
    if isinstance(masks, tuple):
        return tuple(_row_of(part, row, count) for part in masks)
    if isinstance(masks, Mapping):
        # In the `info` of Gymnasium's vectors, the entry `_key` says which rows have `key`.
        keys = masks.keys() - {f"_{key}" for key in masks}
        given = [key for key in keys if f"_{key}" not in masks or masks[f"_{key}"][row]]
        return {key: _row_of(masks[key], row, count) for key in given}
    has_rows = isinstance(masks, list) or np.ndim(masks) > 0
    if not has_rows or len(masks) != count or np.isscalar(masks[row]):
        raise EnvSetupError(
            f"give a list with an action mask for each of the {count} observations."
        )
    return masks[row]


def _is_numeric_array(mask: Any) -> bool:
    return isinstance(mask, np.ndarray) and mask.dtype.kind in "biuf"


@dataclass(frozen=True)
class MaskPart:
    """Says how the part of the observation called `action_mask` is to be read."""

    frames: int = 1  # A wrapper has stacked this many masks along `axis`, oldest first.
    axis: int = 0
    is_alone: bool = True  # The environment gives no mask in any other way.


class ObservationMask:
    """Reads the flat mask out of preprocessed observations, which may be arrays or tensors.

    It splits a mask whose entries are column numbers, which gives each bool its column.
    """

    def __init__(
        self,
        observations: ObsPreprocessor,
        action_space: spaces.Space,
        how: MaskPart,
        *,
        is_normalized: bool = False,
    ) -> None:
        self._num_axes = len(observations.format.shape)
        self._parts_to_check = []
        is_one_hot, can_be_two = np.zeros((2, prod(observations.format.shape)), bool)
        columns_by_path = {}
        start = 0
        for part in observations.parts:
            if MASK in part.path:
                columns = start + _columns_of(part)
                if how.frames != 1:
                    columns = np.split(columns, how.frames, how.axis)[-1]
                columns_by_path[part.path] = columns
                is_one_hot[columns] = getattr(part.convert, "is_one_hot", False)
                if not is_normalized:
                    can_be_two[columns] = _can_hold_two(part)
                    self._parts_to_check.append(part)
            start += part.size

        pieces = _split(action_space, _find_mask(observations.space, columns_by_path))
        columns, forbidding = map(np.concatenate, zip(*pieces, strict=True))
        self._has_free_bits = 1 in forbidding
        if not can_be_two[columns[forbidding == 1]].all():
            raise EnvSetupError(NO_FREE_BITS)
        # A one-hot entry has the value v if its column number v holds 1.
        is_one_hot = is_one_hot[columns] & (forbidding >= 0)
        self._columns = np.where(is_one_hot, columns + forbidding, columns)
        self._forbidding = np.where(is_one_hot, 1, forbidding).astype(np.float32)

    def check(self, observation: Any) -> None:
        """Refuses an observation, or a batch, whose mask has entries that mean nothing."""
        for part in self._parts_to_check:
            entries = part.pick(observation)
            if not hasattr(entries, "dtype"):
                entries = np.asarray(entries)
            checked(entries, has_free_bits=self._has_free_bits)

    def read(self, observations: Any, as_array: AsArray = np.asarray) -> Any:
        """Returns the flat masks [..., sum(nvec)] of unstacked observations [..., *shape]."""
        if self._num_axes > 1:
            observations = observations.reshape((*observations.shape[: -self._num_axes], -1))
        entries = observations[..., as_array(self._columns)]
        # A 0 becomes negative when `VecNormalize` subtracts a mean.
        return entries.clip(min=0) != as_array(self._forbidding)


def _columns_of(part: Part) -> np.ndarray:
    """Returns where each entry of a part begins once it is preprocessed, in the part's shape."""
    space = part.space
    columns = np.arange(prod(space.shape)).reshape(space.shape)
    if isinstance(part.convert, ImageConverter):
        if part.convert.resize_to:
            raise EnvSetupError(f"{part.name} has the shape of an image, and is resized as one.")
        # Sorting inverts the permutation that moves the channels.
        columns = part.convert.with_channels_last(columns).argsort(axis=None)
    elif part.convert.is_one_hot:
        sizes = np.array(choice_sizes(space))
        if np.any(space.start) or sizes.min() < 2:
            raise EnvSetupError(f"{part.name} is {space}, which cannot hold both 0 and 1.")
        columns = sizes.cumsum() - sizes
    return columns.reshape(space.shape)


def _can_hold_two(part: Part) -> bool:
    if isinstance(part.space, spaces.Box):
        return part.space.high.max() >= 2 and not part.is_divided
    return max(choice_sizes(part.space)) > 2


def _find_mask(space: spaces.Space, values: dict[Path, Any], path: Path = ()) -> Any:
    """Returns the mask among an observation's leaf `values`. Several are nested as they lie."""
    parts = children(space)
    if MASK in parts:
        return nest(parts[MASK], values, (*path, MASK))
    masks = {key: _find_mask(part, values, (*path, key)) for key, part in parts.items()}
    found = {key: mask for key, mask in masks.items() if mask is not None}
    if len(found) < 2:
        return next(iter(found.values()), None)
    return tuple(found.values()) if isinstance(space, spaces.Tuple) else found
