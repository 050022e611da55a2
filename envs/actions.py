"""Maps a policy's output, one row of choices and real numbers, into any action space."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from .errors import EnvSetupError, check_is_gymnasiums
from .observations import Path, children, flat_size

# The policy's outputs: the values of all discrete choices, and the continuous dimensions.
MOST_ACTIONS = 2**20

# Environments write "no limit" as the largest number about as often as they write infinity.
UNBOUNDED = 1e18
# Bounds that reach this far on both sides of 0 are too wide for a policy to learn its scale in.
HUGE_BOUND = 99_999
# --action-scale loose applies to bounds that are at least this far apart.
WIDE_RANGE = 20
LARGEST_EXPONENT = 30
_SUPPORTED = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary


@dataclass(frozen=True)
class ActionFormat:
    """Describes an action as the policy gives it: a row of `width` numbers.

    The discrete choices come first, of which number i lies in `range(nvec[i])`, and then the real
    numbers. A row that has both is of floats, which hold any choice exactly.
    """

    width: int
    nvec: tuple[int, ...] = ()
    # Those of the parts of a Dict or a Tuple, in the order of the row.
    paths: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def reals(self) -> int:
        """The number of real numbers."""
        return self.width - len(self.nvec)

    @property
    def dtype(self) -> str:
        """The NumPy type of a row."""
        return "float32" if self.reals else "int64"

    def first_allowed(self, mask: np.ndarray | None) -> list[int]:
        """Returns a row to try an environment with: zeros, or the first that `mask` allows.

        Given scores in place of bools, it takes the best value of each choice.
        """
        if mask is None:
            return [0] * self.width
        choices = np.split(mask, np.cumsum(self.nvec)[:-1])
        return [int(choice.argmax()) for choice in choices] + [0] * self.reals


class ActionPart:
    """One space inside a Dict or a Tuple, or the whole space if `path` is empty."""

    columns: slice  # Where it lies in a row.

    def __init__(self, path: Path, space: Any, is_loose: np.ndarray) -> None:
        """`is_loose` has an entry for each real number of the part."""
        self.path, self.space = path, space
        self.width, self.nvec = math.prod(space.shape), _nvec(space)
        self.loose: np.ndarray | None = None
        if isinstance(space, spaces.Box):
            self._low, self._high = low, high = _bounds(space)
            loose = is_loose.reshape(space.shape)
            self.loose = loose.astype(np.float64) if loose.any() else None
            self.has_range = _is_finite(low, high) & ~loose
            low, high = np.where(self.has_range, low, -1), np.where(self.has_range, high, 1)
            self._half_range = (high - low) / 2
            self._center = np.clip((high + low) / 2, self._low, self._high)

    def limits(self) -> np.ndarray:
        """Returns the lowest and the highest real numbers [2, width] that are not clipped."""
        offsets = np.stack([self._low, self._high]).clip(-UNBOUNDED, UNBOUNDED) - self._center
        if self.loose is not None:
            offsets = np.where(self.loose, np.arcsinh(offsets), offsets)
        offsets, has_range = offsets.reshape(2, -1), self.has_range.ravel()
        return np.where(has_range, [[-1], [1]], offsets)

    def map_rows(self, rows: Any, as_array: Callable[[Any], Any] = np.asarray) -> Any:
        """Maps whole rows [..., width] to this part's actions [..., *space.shape]."""
        actions = rows[..., self.columns].reshape((*rows.shape[:-1], *self.space.shape))
        if self.nvec:
            choices = actions.astype(np.int64) if hasattr(actions, "astype") else actions.long()
            return choices + as_array(np.asarray(getattr(self.space, "start", 0), np.int64))
        if self.loose is not None:
            grown = math.e ** actions.clip(-LARGEST_EXPONENT, LARGEST_EXPONENT)
            actions = actions + as_array(self.loose) * ((grown - 1 / grown) / 2 - actions)
        actions = as_array(self._center) + as_array(self._half_range) * actions
        if self.space.dtype.kind != "f":
            actions = actions.round()
        return actions.clip(as_array(self._low), as_array(self._high))


class ActionMapper:
    """Turns the policy's rows, which `format` describes, into members of one action space.

    A real number u goes from [-1, 1] onto its bounds, whatever their units. If they are loose, it
    becomes sinh(u) instead. That explores by about 1, and since it grows exponentially, large
    actions are still within reach. `scale` is the value of --action-scale, which `_is_loose` reads.

    `is_loose` and `has_range` have an entry for each real number of a row, and `limits` [2, reals]
    holds the values of u at which it is clipped.
    """

    def __init__(self, space: spaces.Space, scale: str = "bounds") -> None:
        leaves = list(_leaves(space))
        _check_num_actions(sum(num_values(leaf) or flat_size(leaf) for _, leaf in leaves))
        boxes = [leaf for _, leaf in leaves if isinstance(leaf, spaces.Box)]
        self._space, self.is_loose = space, _is_loose(boxes, scale)
        reals = [flat_size(leaf) if isinstance(leaf, spaces.Box) else 0 for _, leaf in leaves]
        shares = np.split(self.is_loose, np.cumsum(reals)[:-1])
        self.parts = [ActionPart(*leaf, share) for leaf, share in zip(leaves, shares, strict=True)]
        of_reals = [part for part in self.parts if not part.nvec]
        self.has_range = np.concatenate([[], *(x.has_range.ravel() for x in of_reals)]).astype(bool)
        self.limits = np.concatenate([np.empty((2, 0)), *(x.limits() for x in of_reals)], axis=1)
        self._discrete_start = int(space.start) if isinstance(space, spaces.Discrete) else None
        width, in_row = 0, sorted(self.parts, key=lambda part: not part.nvec)
        for part in in_row:
            part.columns = slice(width, width := width + part.width)
        nvec = tuple(size for part in in_row for size in part.nvec)
        self.format = ActionFormat(width, nvec, tuple(part.path for part in in_row if part.path))

    def describe(self) -> str:
        """Says in a few words how the actions are read."""
        nvec, words = self.format.nvec, []
        if nvec:
            choices = "a choice" if len(nvec) == 1 else f"{len(nvec):,} choices"
            words.append(f"{choices} of {'up to ' * (len(set(nvec)) > 1)}{max(nvec):,}")
        if ranged := int(self.has_range.sum()):
            words.append(f"{ranged:,} continuous, over the range of the bounds")
        if free := self.format.reals - ranged:
            why = "loose bounds" if self.is_loose.any() else "no bounds"
            words.append(f"{free:,} continuous, with {why} and so of size about 1 at first")
        return " and ".join(words)

    def to_env(self, row: list[Any]) -> Any:
        """Returns the action to give the environment for one row. A Discrete part is an int."""
        if self._discrete_start is not None:  # The usual case, without the cost of an array.
            return row[0] + self._discrete_start
        pairs = zip(self.parts, self._arrays(np.array(row)), strict=True)
        return self._nested(
            [int(x) if isinstance(p.space, spaces.Discrete) else x for p, x in pairs]
        )

    def to_env_batch(self, rows: np.ndarray) -> Any:
        """Maps rows [N, width] to arrays [N, ...], nested as Gymnasium's vectors take them."""
        return self._nested(self._arrays(rows.astype(np.float64) if self.format.reals else rows))

    def map_rows(self, rows: Any, as_array: Callable[[Any], Any] = np.asarray) -> Any:
        """Maps rows [..., width] to actions [..., *shape] that are nested as the space is.

        They are NumPy arrays or tensors. `as_array` turns NumPy constants into the same kind as
        `rows`: those for choices are int64, and the others float64.
        """
        return self._nested([part.map_rows(rows, as_array) for part in self.parts])

    def _arrays(self, rows: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(part.map_rows(rows), part.space.dtype) for part in self.parts]

    def _nested(self, leaves: list[Any]) -> Any:
        return _nest(self._space, iter(leaves)) if self.format.paths else leaves[0]


def part_name(path: Path) -> str:
    """Returns what messages call a part of the action, such as `action['gear']`."""
    return "action" + "".join(f"[{key!r}]" for key in path) if path else "the action"


def num_values(space: spaces.Space) -> int:
    """Returns the number of values of all discrete choices together, which is a mask's size."""
    if isinstance(space, spaces.MultiBinary):
        return 2 * flat_size(space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return flat_size(space)
    return sum(num_values(part) for _, part in children(space))


def _leaves(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, spaces.Space]]:
    """Yields the parts that are not nested, and refuses any that no policy can give."""
    check_is_gymnasiums(space)
    if parts := children(space):
        for key, part in parts:
            yield from _leaves(part, (*path, key))
    elif not isinstance(space, _SUPPORTED | spaces.Dict | spaces.Tuple):
        kind = type(space).__name__
        raise EnvSetupError(
            f"{part_name(path)} is a {kind} space, and {kind} actions are not supported. Use "
            "--env-wrapper to present them as Discrete, MultiDiscrete, MultiBinary or Box."
        )
    elif not isinstance(space, _SUPPORTED) or not flat_size(space):
        fix = " Leave it out with --env-wrapper." if path else ""
        raise EnvSetupError(f"the space of {part_name(path)} is empty.{fix}")
    else:
        yield path, space


def _nest(space: spaces.Space, leaves: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest(part, leaves) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest(part, leaves) for part in space.spaces)
    return next(leaves)


def _nvec(space: spaces.Space) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return list(map(int, space.nvec.flat))
    return [2] * (num_values(space) // 2)


def _bounds(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    return box.low.astype(np.float64), box.high.astype(np.float64)


def _is_finite(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.asarray((low > -UNBOUNDED) & (high < UNBOUNDED))


def _is_loose(boxes: list[spaces.Box], scale: str) -> np.ndarray:
    """Returns which real numbers have bounds that only mean "any size".

    With `auto`, those are the infinite ones, and those that are huge on both sides of 0. With
    `loose`, wide ones that hold 0 or begin near it are too. With `bounds`, none are. A list such
    as `bounds,loose` says it of each number.
    """
    low = np.concatenate([[], *(box.low.ravel() for box in boxes)]).clip(-UNBOUNDED, UNBOUNDED)
    high = np.concatenate([[], *(box.high.ravel() for box in boxes)]).clip(-UNBOUNDED, UNBOUNDED)
    if len(words := scale.split(",")) > 1:
        if len(words) != len(low):
            raise EnvSetupError(
                f"--action-scale lists {len(words)} values, and an action has {len(low)} real "
                "numbers. Give one value for each, or one for all."
            )
        return np.array([word == "loose" for word in words])
    is_loose = ~_is_finite(low, high) | ((low <= -HUGE_BOUND) & (high >= HUGE_BOUND))
    if scale == "loose":
        begins_near_zero = np.abs(np.clip(0, low, high)) <= (high - low) / 1000
        is_loose |= (high - low >= WIDE_RANGE) & begins_near_zero
    return np.asarray(is_loose & (scale != "bounds"))


def _check_num_actions(count: int) -> None:
    """Refuses an action space that needs more than `MOST_ACTIONS` outputs."""
    if count > MOST_ACTIONS:
        raise EnvSetupError(
            f"there are {count:,} actions, and the limit is {MOST_ACTIONS:,}. Split the choice "
            "into several smaller ones, as a MultiDiscrete space."
        )
