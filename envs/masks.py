"""Turns action masks into the one form that the trainer uses, the *flat mask*.

A flat mask has a bool for each value of each discrete choice, which is true where the value is
allowed. docs/environments.md lists the forms that an environment may give.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .actions import AsArray, part_name
from .description import describe
from .errors import EnvSetupError
from .nesting import Path, children, choice_sizes, nest
from .observations import ImageConverter, ObsPreprocessor, Part
from .tensors import to_arrays
from .wrappers import is_sb3s, layers_of

MASK = "action_mask"  # The key, in `info` or in an observation.
NO_FREE_BITS = (
    "a MultiBinary action's mask of one entry for each bit means what it does in Gymnasium: 0 or 1 "
    "fixes the bit, and 2 leaves it free. Give that, or two entries for each bit, which say "
    "whether it may be 0 and whether it may be 1."
)


class MaskFlattener:
    """Flattens the masks of one action space. A mask is flat already, or is nested as the action.

    In a nested mask, a part that is None or left out allows everything.
    """

    def __init__(self, space: spaces.Space) -> None:
        self._space = space
        self.size = _flat_mask_size(space)

    def given_by(self, env: gym.Env, info: Mapping[str, Any] | None) -> np.ndarray | None:
        """Returns the mask of `info`, or of SB3-Contrib's method, or None if there is neither."""
        if not self.size:
            return None
        if info and MASK in info:
            return self.one(info[MASK])
        if env.has_wrapper_attr("action_masks"):
            return self.one(env.get_wrapper_attr("action_masks")())
        return None

    def one(self, mask: Any) -> np.ndarray:
        """Returns the flat mask [size] for one environment's mask."""
        if _is_numeric_array(mask) and mask.size == self.size:  # The usual case.
            return np.asarray(checked(mask).ravel(), bool)
        return np.concatenate([piece.allowed() for piece in _split(self._space, mask)])

    def batch(self, masks: Any, count: int) -> np.ndarray:
        """Returns the flat masks [count, size] for a batch of environments.

        `masks` has a mask for each environment, or is nested as the action and holds batches.
        """
        masks = to_arrays(masks)
        if isinstance(masks, list) and all(map(np.isscalar, masks)):
            masks = np.array(masks)
        if _is_numeric_array(masks) and masks.size == count * self.size:
            return np.asarray(checked(masks).reshape(count, self.size), bool)
        if isinstance(masks, tuple):
            # It holds the parts of a Tuple action, or else the results of a vector's `call`.
            if isinstance(self._space, spaces.Tuple):
                with suppress(EnvSetupError):
                    return self._row_by_row(masks, count)
            masks = list(masks)
        return self._row_by_row(masks, count)

    def _row_by_row(self, masks: Any, count: int) -> np.ndarray:
        return np.stack([self.one(_row_of(masks, row, count)) for row in range(count)])


def checked(entries: Any, *, has_free_bits: bool = False) -> Any:
    """Returns a mask's array or tensor, and refuses it unless its entries are 0 and 1.

    With `has_free_bits`, they may also be 2.
    """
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


class _Piece(NamedTuple):
    """The entries that a mask has for one part of the action, or for the whole action."""

    size: int  # How many bools of the flat mask it stands for.
    entries: np.ndarray | None  # None allows everything.

    @property
    def fixes_bits(self) -> bool:
        """Whether it has Gymnasium's form for MultiBinary, with one entry for each bit."""
        return self.entries is not None and self.entries.size != self.size

    def allowed(self) -> np.ndarray:
        """Returns its share [size] of the flat mask."""
        if self.entries is None:
            return np.ones(self.size, bool)
        if not self.fixes_bits:
            return np.asarray(checked(self.entries), bool)
        if self.entries.dtype == bool:
            raise EnvSetupError(NO_FREE_BITS)
        bits = checked(self.entries, has_free_bits=True)
        return np.stack([bits != 1, bits != 0], axis=1).ravel()


def _split(space: spaces.Space, mask: Any, path: Path = ()) -> Iterator[_Piece]:
    """Follows a mask's nesting, and yields its pieces in the order of the flat mask."""
    size = _flat_mask_size(space)
    if mask is None or not size:
        yield _Piece(size, None)
        return
    name = f"the mask of {part_name(path)}" if path else "the action mask"
    part_masks = _masks_of_parts(space, mask, name)
    if part_masks is not None:
        for key, part in children(space).items():
            yield from _split(part, part_masks.get(key), (*path, key))
        return
    entries = _raveled(mask, name)
    is_one_for_each_bit = isinstance(space, spaces.MultiBinary) and 2 * entries.size == size
    if entries.size != size and not is_one_for_each_bit:
        raise EnvSetupError(
            f"{name} has {entries.size} entries. It needs {size}: one for each value of "
            "each choice, true where that is allowed."
        )
    yield _Piece(size, entries)


def _masks_of_parts(space: spaces.Space, mask: Any, name: str) -> Mapping[Any, Any] | None:
    """Returns the masks of the space's parts by key, or None unless `mask` is nested that way."""
    parts = children(space)
    if isinstance(mask, Mapping):
        for key in mask:
            if key not in parts and mask[key] is not None:
                raise EnvSetupError(f"{name} has a part {key!r}, which the action lacks.")
        return mask if parts else None
    if isinstance(space, spaces.Tuple) and _is_sequence(mask) and not any(map(np.isscalar, mask)):
        # The mask may skip the continuous parts.
        discrete = [key for key, part in parts.items() if _flat_mask_size(part)]
        for keys in (list(parts), discrete):
            if len(keys) == len(mask):
                return dict(zip(keys, mask, strict=True))
    return None


def _raveled(mask: Any, name: str) -> np.ndarray:
    """Returns all numbers in an array, a tensor or nested sequences, as one vector."""
    mask = to_arrays(mask)
    with suppress(ValueError):  # Choices of different sizes make no array.
        array = np.asarray(mask)
        if _is_numeric_array(array):
            return array.ravel()
    if _is_sequence(mask):
        return np.concatenate([_raveled(part, name) for part in mask])
    raise EnvSetupError(f"{name} must hold 0s and 1s, and it holds {mask!r:.40}.")


def _row_of(masks: Any, row: int, count: int) -> Any:
    """Returns one environment's mask from a batch, whose dicts and tuples hold batches too."""
    if masks is None:
        return None
    if isinstance(masks, tuple):
        return tuple(_row_of(part, row, count) for part in masks)
    if isinstance(masks, Mapping):
        # In the `info` of Gymnasium's vectors, the entry `_key` says which rows have `key`.
        flags = {f"_{key}" for key in masks}
        keys = [key for key in masks if key not in flags]
        given = [key for key in keys if f"_{key}" not in masks or masks[f"_{key}"][row]]
        return {key: _row_of(masks[key], row, count) for key in given}
    masks = to_arrays(masks)
    has_rows = _is_sequence(masks) or np.ndim(masks) > 1
    if not has_rows or len(masks) != count:
        raise EnvSetupError(f"there must be an action mask for each of the {count} observations.")
    return masks[row]


def _flat_mask_size(space: spaces.Space) -> int:
    parts = children(space)
    return sum(map(_flat_mask_size, parts.values()) if parts else choice_sizes(space))


def _is_numeric_array(mask: Any) -> bool:
    return isinstance(mask, np.ndarray) and mask.dtype.kind in "biuf"


def _is_sequence(mask: Any) -> bool:
    """A vector environment gathers what is not numeric in an array of objects."""
    if isinstance(mask, np.ndarray):
        return mask.dtype.hasobject and mask.ndim > 0
    return isinstance(mask, list | tuple)


@dataclass(frozen=True)
class MaskPart:
    """Says how the part of the observation called `action_mask` is to be read."""

    frames: int = 1  # A wrapper has stacked this many masks along `axis`, oldest first.
    axis: int = 0
    is_alone: bool = True  # The environment gives no mask in any other way.


def stackings(env: Any, part: Part) -> list[MaskPart]:
    """Returns the ways in which the wrappers of `env` may have stacked a part, likeliest first."""
    found = []
    for wrapper, _ in layers_of(env):
        if is_sb3s(wrapper, "VecFrameStack"):
            stack = wrapper.stacked_obs.sub_stacked_observations[part.path[0]]
            found.append(MaskPart(stack.n_stack, 0 if stack.channels_first else -1))
    # This wrapper may be in another process, so only its name can be seen.
    if part.space.shape and "FrameStackObservation" in describe(env):
        found.append(MaskPart(part.space.shape[0]))
    return [*found, MaskPart()]


class ObservationMask:
    """Reads the flat mask out of preprocessed observations, which may be arrays or tensors.

    Each bool of the flat mask depends on one column of the observation. It is false while the
    number in that column lies in a forbidden interval. Usually the interval holds all numbers up
    to 0, which is still right after `VecNormalize` has subtracted a mean.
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
        num_columns = prod(observations.format.shape)
        is_one_hot = np.zeros(num_columns, bool)
        can_be_two = np.zeros(num_columns, bool)
        columns_by_path = {}
        start = 0
        for part in observations.parts:
            if MASK in part.path:
                columns = start + _newest(_columns_of(part), how)
                columns_by_path[part.path] = columns
                is_one_hot[columns] = _is_one_hot(part)
                if not is_normalized:
                    can_be_two[columns] = _can_hold_two(part)
                    self._parts_to_check.append(part)
            start += part.size

        # This mask holds column numbers. It is split as any other mask is.
        mask = _find_mask(observations.space, columns_by_path)
        rules = []
        self._has_free_bits = False
        for piece in _split(action_space, mask):
            if piece.fixes_bits:
                if not can_be_two[piece.entries].all():
                    raise EnvSetupError(NO_FREE_BITS)
                self._has_free_bits = True
            rules.append(_rules_of(piece, is_one_hot))
        columns, self._low, self._high = np.concatenate(rules).T
        self._columns = columns.astype(np.int64)
        self._is_usual = not self._high.any()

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
        if self._is_usual:
            return entries > 0
        return (entries > as_array(self._high)) | (entries < as_array(self._low))


def _rules_of(piece: _Piece, is_one_hot: np.ndarray) -> np.ndarray:
    """Returns a rule [size, 3] for each bool of a piece whose entries are column numbers.

    A rule is a column of the observation, and the two ends of its forbidden interval.
    """
    if piece.entries is None:
        never = [0, np.inf, np.inf]
        return np.tile(never, (piece.size, 1))
    columns = piece.entries
    one_hot = is_one_hot[columns][:, None]
    if_zero = np.column_stack([columns, np.where(one_hot, [0.5, np.inf], [-np.inf, 0])])
    if not piece.fixes_bits:
        return if_zero
    # A bit may not be 0 if its entry is 1, and may not be 1 if its entry is 0.
    columns = columns + is_one_hot[columns]
    if_one = np.column_stack([columns, np.where(one_hot, [0.5, np.inf], [0.5, 1.5])])
    return np.stack([if_one, if_zero], axis=1).reshape(-1, 3)


def _columns_of(part: Part) -> np.ndarray:
    """Returns where each entry of a part lies once it is preprocessed, in the part's own shape.

    For an entry that becomes one-hot, this is the column that stands for 0.
    """
    space: Any = part.space
    if _is_one_hot(part):
        sizes = np.array(choice_sizes(space))
        if np.any(space.start) or sizes.min() < 2:
            raise EnvSetupError(f"{part.name} is {space}, which cannot hold both 0 and 1.")
        return np.reshape(sizes.cumsum() - sizes, space.shape)
    columns = np.arange(prod(space.shape)).reshape(space.shape)
    if isinstance(part.convert, ImageConverter):
        if part.convert.resize_to:
            raise EnvSetupError(f"{part.name} has the shape of an image, and is resized as one.")
        # Sorting inverts the permutation that moves the channels.
        columns = part.convert.with_channels_last(columns).argsort(axis=None).reshape(space.shape)
    return columns


def _newest(stack: np.ndarray, how: MaskPart) -> np.ndarray:
    return np.split(stack, how.frames, how.axis)[-1] if stack.ndim else stack


def _is_one_hot(part: Part) -> bool:
    return isinstance(part.space, spaces.Discrete | spaces.MultiDiscrete)


def _can_hold_two(part: Part) -> bool:
    """Returns whether a part can say that a bit is free, in a way that survives preprocessing."""
    if isinstance(part.space, spaces.Box):
        return part.space.high.max() >= 2 and not part.is_divided
    return max(choice_sizes(part.space)) > 2


def _find_mask(space: spaces.Space, values: dict[Path, Any], path: Path = ()) -> Any:
    """Returns the mask in an observation whose leaves have `values`, or None if it has none.

    If several parts of the observation each hold a mask, the result is nested as those parts are.
    """
    parts = children(space)
    if MASK in parts:
        return nest(parts[MASK], values, (*path, MASK))
    masks = {key: _find_mask(part, values, (*path, key)) for key, part in parts.items()}
    found = {key: mask for key, mask in masks.items() if mask is not None}
    if len(found) < 2:
        return next(iter(found.values()), None)
    return tuple(found.values()) if isinstance(space, spaces.Tuple) else found
