"""Converts spaces to and from plain data, because a checkpoint holds no pickled object."""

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
    if isinstance(space, spaces.Dict):
        return {"dict": [[plain_key(key), to_plain(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [to_plain(part) for part in space.spaces]}
    plain: dict[str, Any] = {"dtype": str(space.dtype), "shape": list(map(int, space.shape or ()))}
    if isinstance(space, spaces.Box):
        for name, bound in (("low", space.low), ("high", space.high)):
            first = bound.item(0) if bound.size else 0
            plain[name] = first if (bound == first).all() else bound.tolist()
    elif isinstance(space, spaces.Discrete):
        plain |= {"n": int(space.n), "start": int(space.start)}
    elif isinstance(space, spaces.MultiDiscrete):
        plain |= {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, ResampledBox):
        plain["resampled_to"] = space.side
    return plain


def plain_key(key: Any) -> Any:
    """Returns a key of a built-in type. It equals `key` if possible, or else is its text."""
    if isinstance(key, np.generic):
        key = key.item()
    elif isinstance(key, Enum) and isinstance(key, str | int):
        key = key.value
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    return key if key is None or type(key) in (str, int, float, bool) else str(key)


def from_plain(plain: dict[str, Any]) -> spaces.Space:
    """Rebuilds a space. The data may be a stranger's, so its size is checked before allocating."""
    check_size(plain)
    if "dict" in plain:
        return spaces.Dict([(key, from_plain(part)) for key, part in plain["dict"]])
    if "tuple" in plain:
        return spaces.Tuple([from_plain(part) for part in plain["tuple"]])
    shape, dtype = plain["shape"], plain["dtype"]
    if "low" in plain:
        low, high = np.full(shape, plain["low"], dtype), np.full(shape, plain["high"], dtype)
        box = spaces.Box(low, high, dtype=dtype)
        return ResampledBox(box, int(plain["resampled_to"])) if "resampled_to" in plain else box
    if "n" in plain:  # In earlier versions of Gymnasium, a Discrete is always of int64.
        options = {"dtype": dtype} if "dtype" in signature(spaces.Discrete).parameters else {}
        return spaces.Discrete(plain["n"], start=plain["start"], **options)
    if "nvec" in plain:
        return spaces.MultiDiscrete(plain["nvec"], dtype, start=plain["start"])
    return spaces.MultiBinary(shape)


def check_size(plain: dict[str, Any]) -> None:
    """Refuses a space that is past the limits. A small file can name one part countless times."""
    parts, num_bytes = [plain], 0
    for part in parts:  # The list grows as it is read.
        parts += [child for _, child in part.get("dict", ())] + list(part.get("tuple", ()))
        if len(parts) > 1 + MAX_PARTS:
            raise EnvSetupError(f"the space has more than {MAX_PARTS:,} parts. Join some of them.")
        if "dict" not in part and "tuple" not in part:
            num_bytes += _num_bytes(part)
            check_observation_size(num_bytes)


def _num_bytes(leaf: dict[str, Any]) -> int:
    """Returns the size of one member of a leaf, and refuses a leaf that is malformed."""
    shape, dtype = leaf["shape"], np.dtype(leaf["dtype"])
    is_shape = len(shape) <= MAX_AXES and all(type(n) is int and n >= 0 for n in shape)
    if not is_shape or dtype.kind not in "biuf":
        raise EnvSetupError("a space must hold numbers, and its shape whole numbers.")
    for key in leaf.keys() & {"low", "high", "n", "nvec", "start"}:
        value = leaf[key]  # It is one number, or nested lists of this shape.
        for length in shape:
            if isinstance(value, list) and len(value) == length:
                value = value[0] if value else 0
        if not isinstance(value, int | float):
            raise EnvSetupError(f"a space's {key} does not match its shape, {shape}.")
    return int(prod(max(length, 1) for length in shape) * dtype.itemsize)
