"""Converts spaces to and from plain data, because a checkpoint holds no pickled object."""

from collections.abc import Iterator
from enum import Enum
from inspect import signature
from math import prod
from typing import Any

import numpy as np
from gymnasium import spaces

from .errors import EnvSetupError
from .observations import ResampledBox, check_observation_size

MAX_PARTS = 4096  # This counts the parts of a Dict or a Tuple at all depths.
MAX_AXES = 64  # This is NumPy's own limit.


def to_plain(space: spaces.Space) -> dict[str, Any]:
    """Describes a space with nothing but Python's own containers, numbers and text."""
    if isinstance(space, spaces.Dict):
        return {"dict": [[_plain_key(key), to_plain(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [to_plain(part) for part in space.spaces]}
    shape = [int(length) for length in space.shape or ()]
    plain: dict[str, Any] = {"dtype": str(space.dtype), "shape": shape}
    if isinstance(space, spaces.Box):
        plain |= {"low": _compact(space.low), "high": _compact(space.high)}
    elif isinstance(space, spaces.Discrete):
        plain |= {"n": int(space.n), "start": int(space.start)}
    elif isinstance(space, spaces.MultiDiscrete):
        plain |= {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, ResampledBox):
        plain["resampled_to"] = space.side
    return plain


def from_plain(plain: dict[str, Any]) -> spaces.Space:
    """Rebuilds a space. The data may be a stranger's, so its size is checked before allocating."""
    check_size(plain)
    return _build(plain)


def check_size(plain: dict[str, Any]) -> None:
    """Raises `EnvSetupError` if the space that `plain` describes is past the limits."""
    total = 0
    for count, part in enumerate(_walk(plain)):
        if count > MAX_PARTS:
            raise EnvSetupError(
                f"the space has more than {MAX_PARTS:,} parts. Join them into one Box."
            )
        if "dict" not in part and "tuple" not in part:
            total += _num_bytes(part)
            check_observation_size(total)


def _walk(plain: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the parts lazily, since a small file can refer to one part countless times."""
    yield plain
    for _, part in plain.get("dict", ()):
        yield from _walk(part)
    for part in plain.get("tuple", ()):
        yield from _walk(part)


def _num_bytes(leaf: dict[str, Any]) -> int:
    """Returns the size of one member of a leaf, and refuses a leaf that is malformed."""
    shape = leaf["shape"]
    dtype = np.dtype(leaf["dtype"])
    is_shape = len(shape) <= MAX_AXES and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or dtype.kind not in "biuf":
        raise EnvSetupError("a space must hold numbers, and its shape whole numbers.")
    for key in leaf.keys() & {"low", "high", "n", "nvec", "start"}:
        if not _fits_shape(leaf[key], shape):
            raise EnvSetupError(f"a space's {key} does not match its shape, {shape}.")
    return int(prod(max(length, 1) for length in shape) * dtype.itemsize)


def _fits_shape(value: Any, shape: list[int]) -> bool:
    """Returns whether `value` is one number, or nested lists whose first items have `shape`."""
    for length in shape:
        if not (isinstance(value, list) and len(value) == length):
            break
        value = value[0] if value else 0
    return isinstance(value, int | float)


def _build(plain: dict[str, Any]) -> spaces.Space:
    if "dict" in plain:
        return spaces.Dict([(key, _build(part)) for key, part in plain["dict"]])
    if "tuple" in plain:
        return spaces.Tuple([_build(part) for part in plain["tuple"]])
    shape = plain["shape"]
    dtype = plain["dtype"]
    if "low" in plain:
        low = np.full(shape, plain["low"], dtype)
        high = np.full(shape, plain["high"], dtype)
        box = spaces.Box(low, high, dtype=dtype)
        return ResampledBox(box, int(plain["resampled_to"])) if "resampled_to" in plain else box
    if "n" in plain:
        # In earlier versions of Gymnasium, a Discrete is always of int64.
        takes_type = "dtype" in signature(spaces.Discrete).parameters
        options = {"dtype": dtype} if takes_type else {}
        return spaces.Discrete(plain["n"], start=plain["start"], **options)
    if "nvec" in plain:
        return spaces.MultiDiscrete(plain["nvec"], dtype, start=plain["start"])
    return spaces.MultiBinary(shape)


def _plain_key(key: Any) -> Any:
    """Returns a key of a built-in type. It equals `key` if possible, or else is its text."""
    if isinstance(key, np.generic):
        key = key.item()
    elif isinstance(key, Enum) and isinstance(key, str | int):
        key = key.value
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    return key if key is None or type(key) in (str, int, float, bool) else str(key)


def _compact(bound: np.ndarray) -> Any:
    """Returns one number if all elements are equal, and otherwise nested lists."""
    first = bound.item(0) if bound.size else 0
    return first if (bound == first).all() else bound.tolist()
