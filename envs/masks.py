"""Reads action masks, from any of their forms, into bools: one for each value of each choice."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .actions import num_values, part_name
from .description import describe
from .errors import EnvSetupError
from .observations import ObsPreprocessor, Part, Path, children
from .tensors import to_arrays
from .wrapper_state.wrappers import is_sb3s, layers_of

MASK, WHOLE = "action_mask", "the action mask"  # As a key, and in messages.
NOT_GIVEN = -1  # Stands for each entry of a part that has no mask, and forbids nothing.
NO_FREE_BITS = (
    "a MultiBinary action's mask of one entry for each bit means what it does in Gymnasium: 0 or 1 "
    "fixes the bit, and 2 leaves it free. Give that, or two entries for each bit, which say "
    "whether it may be 0 and whether it may be 1."
)


class MaskFlattener:
    """Flattens the masks of one action space. A mask is flat already, or is nested as the action.

    In a nested one, a part that is None or left out allows everything.
    """

    def __init__(self, space: spaces.Space) -> None:
        self._space, self.size = space, num_values(space)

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
        """Returns the bools [size] of one environment's mask."""
        if _is_numbers(mask) and mask.size == self.size:
            return np.asarray(checked(mask).ravel(), bool)
        entries, forbidding = _entries(self._space, mask, check=checked)
        return np.asarray(entries != forbidding)

    def batch(self, masks: Any, count: int) -> np.ndarray:
        """Returns [count, size], given a mask for each environment or one of batched parts."""
        masks = to_arrays(masks)
        if _is_numbers(masks) and masks.size == count * self.size:
            return np.asarray(checked(masks).reshape(count, self.size), bool)
        if isinstance(masks, list) and len(masks) != count:
            with suppress(EnvSetupError):  # They may all lie end to end.
                return self.batch(_flat(masks, WHOLE), count)
        if isinstance(masks, tuple) and isinstance(self._space, spaces.Tuple):
            with suppress(EnvSetupError):  # Or else it is a tuple of environments.
                return np.stack([self.one(_row(masks, row, count)) for row in range(count)])
        masks = list(masks) if isinstance(masks, tuple) else masks
        return np.stack([self.one(_row(masks, row, count)) for row in range(count)])


def checked(entries: Any, *, has_free_bits: bool = False) -> Any:
    """Returns a mask's array or tensor, and refuses it unless its entries are 0 and 1.

    A mask of one entry for each bit may also hold 2.
    """
    if str(entries.dtype).endswith("bool"):
        return entries
    is_odd = (entries != 0) & (entries != 1)
    if has_free_bits:
        is_odd &= entries != 2
    if is_odd.any():
        raise EnvSetupError(
            f"the action mask holds {entries[is_odd][0].item():g}. It must be 1 where an action is "
            "allowed and otherwise 0, with no entries below 0. For a mask that is made to be added "
            "to logits, give `mask == 0`."
        )
    return entries


def _entries(
    space: spaces.Space,
    mask: Any,
    path: Path = (),
    check: Callable[..., np.ndarray] = lambda entries, **_: entries,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mask's entry for each value of each choice, and the entry that forbids it."""
    size, name = num_values(space), f"the mask of {part_name(path)}" if path else WHOLE
    if mask is None or not size:
        return np.full(size, NOT_GIVEN), np.zeros(size, int)
    if (by_key := _by_key(space, mask, name)) is not None:
        parts = [
            _entries(part, by_key.get(key), (*path, key), check) for key, part in children(space)
        ]
        entries, forbidding = map(np.concatenate, zip(*parts, strict=True))
        return entries, forbidding
    entries = _flat(mask, name)
    if entries.size == size:
        return check(entries), np.zeros(size, int)
    if isinstance(space, spaces.MultiBinary) and 2 * entries.size == size:
        if entries.dtype == bool:
            raise EnvSetupError(NO_FREE_BITS)
        return check(entries, has_free_bits=True).repeat(2), np.tile([1, 0], entries.size)
    raise EnvSetupError(
        f"{name} has {entries.size} entries. It needs {size}: one for each value of "
        "each choice, true where that is allowed."
    )


def _by_key(space: spaces.Space, mask: Any, name: str) -> Mapping[Any, Any] | None:
    """Returns the masks of the space's parts, if this mask is nested as the space is."""
    parts = dict(children(space))
    if isinstance(mask, Mapping):
        if unknown := [key for key in mask if key not in parts]:
            raise EnvSetupError(f"{name} has a part {unknown[0]!r}, which the action lacks.")
        return mask
    is_sequence = isinstance(mask, list | tuple) or _is_objects(mask)
    if isinstance(space, spaces.Tuple) and is_sequence and not any(map(np.isscalar, mask)):
        for keys in (list(parts), [key for key, part in parts.items() if num_values(part)]):
            if len(keys) == len(mask):
                return dict(zip(keys, mask, strict=True))
    return None


def _flat(mask: Any, name: str) -> np.ndarray:
    mask = to_arrays(mask)
    with suppress(ValueError):  # Choices of different sizes make no array.
        if _is_numbers(array := np.asarray(mask)):
            return array.ravel()
    if isinstance(mask, list | tuple) or _is_objects(mask):
        return np.concatenate([_flat(part, name) for part in mask])
    raise EnvSetupError(f"{name} must hold 0s and 1s, and it holds {mask!r:.40}.")


def _row(masks: Any, row: int, count: int) -> Any:
    """Returns one environment's mask. In a vector's `info`, `_key` says which rows have `key`."""
    if isinstance(masks, Mapping):
        flags = {f"_{key}" for key in masks}
        keys = [key for key in masks if key not in flags]
        given = [key for key in keys if f"_{key}" not in masks or masks[f"_{key}"][row]]
        return {key: _row(masks[key], row, count) for key in given}
    if isinstance(masks, tuple):
        return tuple(_row(part, row, count) for part in masks)
    if masks is None:
        return None
    masks = to_arrays(masks)
    has_rows = isinstance(masks, list) or np.ndim(masks) > (0 if _is_objects(masks) else 1)
    if not has_rows or len(masks) != count:
        raise EnvSetupError(f"there must be an action mask for each of the {count} observations.")
    return masks[row]


def _is_numbers(mask: Any) -> bool:
    return isinstance(mask, np.ndarray) and mask.dtype.kind in "biuf"


def _is_objects(mask: Any) -> bool:
    return isinstance(mask, np.ndarray) and mask.dtype.hasobject and mask.ndim > 0


@dataclass(frozen=True)
class MaskPart:
    """Says how the part of the observation called `action_mask` is to be read."""

    frames: int = 1  # A wrapper has stacked this many masks along `axis`, oldest first.
    axis: int = 0
    is_alone: bool = True  # The environment gives no mask in any other way.


class ObservationMask:
    """Reads the mask out of preprocessed observations, which may be arrays or tensors.

    An entry allows if it is above 0. That still holds once `VecNormalize` has subtracted its mean.
    """

    def __init__(
        self,
        observations: ObsPreprocessor,
        action_space: spaces.Space,
        how: MaskPart,
        *,
        is_normalized: bool = False,
    ) -> None:
        self._axes, numbers, tests = len(observations.format.shape), {}, []
        count = column = 0
        for part in observations.parts:
            if MASK in part.path:
                numbered = count + np.arange(prod(shape := part.space.shape or ())).reshape(shape)
                newest = np.split(numbered, how.frames, how.axis)[-1] if shape else numbered
                numbers[part.path], count = newest, count + numbered.size
                tests.append(_tests(part, column))
            column += prod(part.convert.format.shape)
        entries, forbidding = _entries(action_space, _mask_in(observations.space, numbers))
        # One more test, which always passes, is at the index NOT_GIVEN.
        table = np.concatenate([*tests, np.broadcast_to([0, -np.inf, np.inf], (1, 2, 3))])
        columns, self._above, self._below = table[entries, forbidding].T
        self._columns = columns.astype(np.int64)
        self._is_plain = not self._above.any()
        self._raw_parts = [x for x in observations.parts if x.path in numbers and not is_normalized]
        if np.isnan(self._above).any() or (forbidding.any() and is_normalized):
            raise EnvSetupError(NO_FREE_BITS)

    def check(self, observation: Any) -> None:
        """Refuses an observation, or a batch, whose mask is of no form that we know."""
        for part in self._raw_parts:
            entries = part.pick(observation)
            entries = entries if hasattr(entries, "dtype") else np.asarray(entries)
            checked(entries, has_free_bits=not self._is_plain)

    def read(self, observations: Any, as_array: Callable[[Any], Any] = np.asarray) -> Any:
        """Returns the bools [..., sum(nvec)] of single observations [..., *format.shape].

        `as_array` turns NumPy constants into the same kind of array as `observations`.
        """
        if self._axes > 1:
            observations = observations.reshape((*observations.shape[: -self._axes], -1))
        entries = observations[..., as_array(self._columns)]
        if self._is_plain:
            return entries > 0
        return (entries > as_array(self._above)) | (entries < as_array(self._below))


def _tests(part: Part, start: int) -> np.ndarray:
    """Returns [entries, 2, 3]: for each entry, a test that it is not 0, and one that it is not 1.

    A test is a column of the observation, and passes above its second number or below its third.
    The second is NaN if the entry cannot be 2, and so cannot be a mask that fixes a bit.
    """
    space = part.space
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):  # These are one-hot.
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        if np.any(space.start) or sizes.min() < 2:
            raise EnvSetupError(f"{part.name} is {space}, which cannot hold both 0 and 1.")
        zeros = start + sizes.cumsum(dtype=np.int64) - sizes
        tests = [[zeros, np.inf, 0.5], [zeros + 1, np.where(sizes > 2, np.inf, np.nan), 0.5]]
    else:
        if (positions := part.convert.positions()) is None:
            raise EnvSetupError(f"{part.name} has the shape of an image, and is resized as one.")
        holds_two = isinstance(space, spaces.Box) and space.high.max() >= 2
        is_as_given = part.convert.rescale == part.convert.format.scale == 1
        above = 1.5 if holds_two and is_as_given else np.nan
        tests = [[start + positions, 0, -np.inf], [start + positions, above, 0.5]]
    return np.stack([np.stack(np.broadcast_arrays(*test), -1) for test in tests], 1)


def _mask_in(space: spaces.Space, leaves: dict[Path, Any], path: Path = ()) -> Any:
    """Returns the mask, made of `leaves`. Masks in several parts are nested as those parts are."""
    parts, is_inside = dict(children(space)), MASK in path
    if not parts:
        return leaves.get(path)
    if MASK in parts and not is_inside:
        return _mask_in(parts[MASK], leaves, (*path, MASK))
    masks = {key: _mask_in(part, leaves, (*path, key)) for key, part in parts.items()}
    found = [mask for mask in masks.values() if mask is not None]
    if len(found) < 2 and not is_inside:
        return found[0] if found else None
    if isinstance(space, spaces.Tuple):
        return tuple(masks.values() if is_inside else found)
    return {key: mask for key, mask in masks.items() if mask is not None}


def stackings(env: Any, part: Part) -> list[MaskPart]:
    """Returns the ways in which the wrappers of `env` may have stacked a part, likeliest first."""
    found = []
    for wrapper, _ in layers_of(env):
        if is_sb3s(wrapper, "VecFrameStack"):
            stack = wrapper.stacked_obs.sub_stacked_observations[part.path[0]]
            found.append(MaskPart(stack.n_stack, 0 if stack.channels_first else -1))
    # By its name, since it may be in another process.
    if part.space.shape and "FrameStackObservation" in describe(env):
        found.append(MaskPart(part.space.shape[0]))
    return [*found, MaskPart()]
