"""Takes apart Gymnasium's nested spaces, Dict and Tuple, and puts their members together again.

A *leaf* is a space with no parts. Its *path* holds the keys and positions that lead to it.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gymnasium import spaces

from .errors import check_is_gymnasiums

Path = tuple[str | int, ...]


class Leaf(NamedTuple):
    """One space inside a Dict or a Tuple, or the whole space if `path` is empty."""

    path: Path
    space: spaces.Space


def children(space: spaces.Space) -> dict[Any, spaces.Space]:
    """Returns the parts of a Dict by key, or of a Tuple by position. Other spaces have none."""
    if isinstance(space, spaces.Dict):
        return space.spaces
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return {}


def leaves(space: spaces.Space, path: Path = ()) -> Iterator[Leaf]:
    """Yields the leaves of a space, in the space's own order."""
    check_is_gymnasiums(space)
    parts = children(space)
    if not parts:
        yield Leaf(path, space)
    for key, part in parts.items():
        yield from leaves(part, (*path, key))


def nest(space: spaces.Space, values: Mapping[Path, Any], path: Path = ()) -> Any:
    """Returns the leaves' values in dicts and tuples, nested as `space` is. A gap holds None."""
    if path in values:
        return values[path]
    members = {key: nest(part, values, (*path, key)) for key, part in children(space).items()}
    if not members:
        return None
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


def choice_sizes(leaf: spaces.Space) -> list[int]:
    """Returns the number of values of each discrete choice in a leaf. A Box has no choices."""
    if isinstance(leaf, spaces.Discrete):
        return [int(leaf.n)]
    if isinstance(leaf, spaces.MultiDiscrete):
        return [int(size) for size in leaf.nvec.flat]
    if isinstance(leaf, spaces.MultiBinary):
        return [2] * flat_size(leaf)
    return []
