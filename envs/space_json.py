"""Spaces as plain data, because a checkpoint holds no pickled object."""

from typing import Any

import numpy as np
from gymnasium import spaces


def to_plain(space: spaces.Space) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"dict": [[key, to_plain(part)] for key, part in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [to_plain(part) for part in space.spaces]}
    common = {"dtype": str(space.dtype), "shape": [int(n) for n in space.shape or ()]}
    if isinstance(space, spaces.Box):
        return common | {"low": _compact(space.low), "high": _compact(space.high)}
    if isinstance(space, spaces.Discrete):
        return common | {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return common | {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    assert isinstance(space, spaces.MultiBinary)
    return common


def from_plain(plain: dict[str, Any]) -> spaces.Space:
    if "dict" in plain:
        return spaces.Dict([(key, from_plain(part)) for key, part in plain["dict"]])
    if "tuple" in plain:
        return spaces.Tuple([from_plain(part) for part in plain["tuple"]])
    shape, dtype = plain["shape"], plain["dtype"]
    if "low" in plain:
        low, high = (np.full(shape, plain[bound], dtype) for bound in ("low", "high"))
        return spaces.Box(low, high, dtype=dtype)
    if "n" in plain:
        return spaces.Discrete(plain["n"], start=plain["start"])
    if "nvec" in plain:
        return spaces.MultiDiscrete(plain["nvec"], dtype, start=plain["start"])
    return spaces.MultiBinary(shape)


def _compact(bound: np.ndarray) -> Any:
    return bound.item(0) if (bound == bound.item(0)).all() else bound.tolist()
