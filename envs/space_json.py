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

MOST_PARTS = 4096  # Of a Dict or a Tuple, at all depths.
MOST_AXES = 64  # NumPy's own limit.


def to_plain(space: spaces.Space) -> dict[str, Any]:
    """Describes a space with nothing but Python's own containers, numbers and text."""
    if isinstance(space, spaces.Dict):
        return {"dict": [[_plain_key(key), to_plain(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [to_plain(part) for part in space.spaces]}
    common = {"dtype": str(space.dtype), "shape": [int(n) for n in space.shape or ()]}
    if isinstance(space, spaces.Box):
        resampling = {"resampled_to": space.side} if isinstance(space, ResampledBox) else {}
        return common | {"low": _compact(space.low), "high": _compact(space.high)} | resampling
    if isinstance(space, spaces.Discrete):
        return common | {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return common | {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    assert isinstance(space, spaces.MultiBinary)
    return common


def from_plain(plain: dict[str, Any]) -> spaces.Space:
    """Rebuilds a space. The data may be a stranger's, so its size is checked before allocating."""
    check_size(plain)
    return _build(plain)


def check_size(plain: dict[str, Any]) -> None:
    """Raises `EnvSetupError` if the space that `plain` describes is past the limits."""
    total = 0
    for count, part in enumerate(_walk(plain)):
        _check_num_parts(count)
        if "dict" not in part and "tuple" not in part:
            total += _num_bytes(part)
            check_observation_size(total)


def _walk(plain: dict[str, Any]) -> Iterator[dict[str, Any]]:
    # Lazily, since a small file can repeat one part without end by referring to it.
    yield plain
    for _, part in plain.get("dict", ()):
        yield from _walk(part)
    for part in plain.get("tuple", ()):
        yield from _walk(part)


def _num_bytes(plain: dict[str, Any]) -> int:
    shape, dtype = plain["shape"], np.dtype(plain["dtype"])
    is_shape = len(shape) <= MOST_AXES and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or dtype.kind not in "biuf":
        raise EnvSetupError("a space must hold numbers, and its shape whole numbers.")
    for key in plain.keys() & {"low", "high", "n", "nvec", "start"}:
        value, axis = plain[key], 0
        while isinstance(value, list) and axis < len(shape) and len(value) == shape[axis]:
            value, axis = (value[0] if value else 0), axis + 1
        if not isinstance(value, int | float):
            raise EnvSetupError(f"a space's {key} does not match its shape, {shape}.")
    return int(prod(max(n, 1) for n in shape) * dtype.itemsize)


def _build(plain: dict[str, Any]) -> spaces.Space:
    if "dict" in plain:
        return spaces.Dict([(key, _build(part)) for key, part in plain["dict"]])
    if "tuple" in plain:
        return spaces.Tuple([_build(part) for part in plain["tuple"]])
    shape, dtype = plain["shape"], plain["dtype"]
    if "low" in plain:
        low, high = (np.full(shape, plain[bound], dtype) for bound in ("low", "high"))
        box = spaces.Box(low, high, dtype=dtype)
        return ResampledBox(box, int(plain["resampled_to"])) if "resampled_to" in plain else box
    if "n" in plain:
        takes_type = "dtype" in signature(spaces.Discrete).parameters  # Older ones are all int64.
        options = {"dtype": dtype} if takes_type else {}
        return spaces.Discrete(plain["n"], start=plain["start"], **options)
    if "nvec" in plain:
        return spaces.MultiDiscrete(plain["nvec"], dtype, start=plain["start"])
    return spaces.MultiBinary(shape)


def _plain_key(key: Any) -> Any:
    """Returns a key of a built-in type. It equals `key` wherever such a key can."""
    if isinstance(key, np.generic):
        key = key.item()
    elif isinstance(key, Enum) and isinstance(key, str | int):
        key = key.value
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    return key if key is None or type(key) in (str, int, float, bool) else str(key)


def _compact(bound: np.ndarray) -> Any:
    first = bound.item(0) if bound.size else 0
    return first if (bound == first).all() else bound.tolist()


def _check_num_parts(count: int) -> None:
    """Refuses a nested space of more than `MOST_PARTS` parts."""
    if count > MOST_PARTS:
        raise EnvSetupError(
            f"the space has more than {MOST_PARTS:,} parts. Join them into one Box."
        )
