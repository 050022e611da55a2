"""Walks through nested spaces (Dict and Tuple), and through their members, which may hold tensors.

A *leaf* is a space with no parts. Its *path* holds the keys and positions that lead to it.
torch is never imported here: where there is a tensor, someone else has imported it.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from .errors import EnvSetupError

Path = tuple[str | int, ...]
Step = Callable[[Any], Any]
SUPPORTED_LEAVES = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


def children(space: spaces.Space) -> dict[Any, spaces.Space]:
    """Returns the parts of a Dict by key, or of a Tuple by position. Other spaces have none."""
    if isinstance(space, spaces.Dict):
        return space.spaces
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def leaves(space: spaces.Space, whole: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields each leaf with its path, in order. `whole` is "observation" or "action"."""
    parts = children(space)
    for key, part in parts.items():
        yield from leaves(part, whole, (*path, key))
    if parts:
        return
    if not (isinstance(space, SUPPORTED_LEAVES) or is_empty(space)):
        kind = type(space).__name__
        raise EnvSetupError(
            f"{path_name(whole, path)} is a {kind} space, and {kind} {whole}s are not supported. "
            "Use a Box, Discrete, MultiDiscrete or MultiBinary of Gymnasium (and not of the old "
            "Gym), in the environment or with --env-wrapper."
        )
    yield path, space


def nest(space: spaces.Space, values: Mapping[Path, Any], path: Path = ()) -> Any:
    """Returns the leaves' values in dicts and tuples, nested as `space` is. A gap holds None."""
    if path in values or not children(space):
        return values.get(path)
    members = {key: nest(part, values, (*path, key)) for key, part in children(space).items()}
    return tuple(members.values()) if isinstance(space, spaces.Tuple) else members


def path_name(whole: str, path: Path) -> str:
    """Returns what messages call a part, such as `action['gear']`, or else `the action`."""
    keys = "".join(f"[{key!r}]" for key in path)
    return whole + keys if path else f"the {whole}"


def is_empty(leaf: spaces.Space) -> bool:
    """Returns whether a leaf holds no numbers, as `Dict()` and a Box of shape (0,) do."""
    return isinstance(leaf, spaces.Dict | spaces.Tuple) or 0 in (getattr(leaf, "shape", ()) or ())


def flat_size(leaf: spaces.Space) -> int:
    """Returns the length of a leaf's flattened member, in which each choice is one-hot."""
    if isinstance(leaf, spaces.MultiDiscrete):
        return int(leaf.nvec.sum(dtype=object))  # Gymnasium's sum can overflow.
    return int(spaces.flatdim(leaf))


def choice_sizes(space: spaces.Space) -> list[int]:
    """Returns the number of values of each discrete choice in a space. A Box has no choices."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [int(size) for size in space.nvec.flat]
    if isinstance(space, spaces.MultiBinary):
        return [2] * flat_size(space)
    return [size for part in children(space).values() for size in choice_sizes(part)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to all that is in nested dicts and tuples."""
    if isinstance(value, Mapping):
        return {key: map_leaves(function, part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map_leaves(function, part) for part in value)
    return function(value)


def device_of(value: Any) -> Any:
    """Returns the device of the first tensor in nested dicts and tuples, or None without one."""
    if isinstance(value, Mapping):
        value = tuple(value.values())
    if isinstance(value, tuple):
        return next(filter(None, map(device_of, value)), None)
    torch = sys.modules.get("torch")
    return value.device if torch and isinstance(value, torch.Tensor) else None


def to_arrays(value: Any) -> Any:
    """Returns nested dicts and tuples with a copy on the host in place of each tensor."""
    torch = sys.modules.get("torch")
    if type(value) is np.ndarray or torch is None:
        return value

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        dtype = torch.float32 if leaf.dtype == torch.bfloat16 else leaf.dtype  # NumPy has none.
        host = torch.empty(leaf.shape, dtype=dtype, device="cpu")
        host.copy_(leaf.detach())
        return host.numpy()

    return map_leaves(convert, value)


def to_tensors(value: Any, device: Any) -> Any:
    return map_leaves(lambda leaf: sys.modules["torch"].tensor(leaf, device=device), value)


def in_arrays(step: Step, first: Any) -> tuple[Step, Any]:
    """Converts an environment's `step` and the result of its reset, if that holds tensors."""
    device = device_of(first[0])
    if device is None:
        return step, first
    return lambda action: to_arrays(step(to_tensors(action, device))), to_arrays(first)
