"""Maps a policy's output, one row of choices and real numbers, into any action space."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from .errors import EnvSetupError
from .nesting import Path, choice_sizes, flat_size, is_empty, leaves, nest, path_name, to_arrays

MAX_ACTIONS = 2**20  # This counts the values of all choices, and the continuous dimensions.
UNBOUNDED = 1e18  # Environments often write "no limit" as the largest number.
HUGE_BOUND = 99_999  # A policy cannot learn its scale in bounds that reach this far both ways.
WIDE_RANGE = 20
MAX_EXPONENT = 30  # This keeps sinh(u) finite in float32.

# Turns a NumPy constant into the kind of array that it is to be combined with, such as a tensor.
AsArray = Callable[[Any], Any]


@dataclass(frozen=True)
class ActionFormat:
    """Describes an action as the policy gives it: a row of `width` numbers.

    The discrete choices come first, and choice i lies in `range(nvec[i])`. The `reals` follow.
    A row that has both kinds holds floats, which represent any choice exactly.
    """

    width: int
    nvec: tuple[int, ...] = ()
    # The paths of the parts of a Dict or a Tuple, in the order of the row.
    paths: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def reals(self) -> int:
        return self.width - len(self.nvec)

    @property
    def dtype(self) -> str:
        return "float32" if self.reals else "int64"

    def first_allowed(self, mask: np.ndarray | None) -> list[int]:
        """Returns a row of the first values that a flat mask allows, or the best by its scores."""
        if mask is None:
            return [0] * self.width
        choices = np.split(mask, np.cumsum(self.nvec)[:-1])
        return [int(choice.argmax()) for choice in choices] + [0] * self.reals


class ActionPart:
    """A discrete leaf of the action space, whose numbers begin at `column` of a row."""

    def __init__(self, path: Path, space: Any, column: int) -> None:
        self.path, self.space, self.nvec = path, space, choice_sizes(space)
        self._columns = slice(column, column + math.prod(space.shape))

    def map_rows(self, rows: Any, as_array: AsArray = np.asarray) -> Any:
        """Maps whole rows [..., width] to this part's actions [..., *space.shape]."""
        numbers = rows[..., self._columns].reshape((*rows.shape[:-1], *self.space.shape))
        return self._map(numbers, as_array)

    def _map(self, numbers: Any, as_array: AsArray) -> Any:
        choices = numbers.astype(np.int64) if hasattr(numbers, "astype") else numbers.long()
        return choices + as_array(np.asarray(getattr(self.space, "start", 0), np.int64))

    def write(self, actions: Any, rows: np.ndarray) -> None:
        """Undoes `map_rows`: writes this part of whole `actions` into `rows` [..., width]."""
        name, columns = path_name("action", self.path), rows[..., self._columns]
        try:
            numbers = np.asarray(to_arrays(reduce(getitem, self.path, actions)), np.float64)
        except (LookupError, TypeError, ValueError):
            numbers = np.empty(0)
        if numbers.size != columns.size or not np.isfinite(numbers).all():
            raise ValueError(f"{name} must be finite numbers that fit {self.space}.")
        numbers = numbers.reshape((*rows.shape[:-1], *self.space.shape))
        columns[:] = self._unmap(numbers).reshape(columns.shape)

    def _unmap(self, actions: np.ndarray) -> np.ndarray:
        choices: np.ndarray = actions - getattr(self.space, "start", 0)
        sizes = np.reshape(self.nvec, self.space.shape)
        if (choices != choices.round().clip(0, sizes - 1)).any():
            raise ValueError(f"{path_name('action', self.path)} must lie in {self.space}.")
        return choices


class _BoxPart(ActionPart):
    def __init__(self, path: Path, space: Any, column: int, is_loose: np.ndarray) -> None:
        super().__init__(path, space, column)
        is_loose = is_loose.reshape(space.shape)
        self._loose = is_loose.astype(np.float64) if is_loose.any() else None
        self._low, self._high = space.low.astype(np.float64), space.high.astype(np.float64)
        self.has_range = (self._low > -UNBOUNDED) & (self._high < UNBOUNDED) & ~is_loose
        # A number without a range keeps its size, and starts from the allowed value nearest to 0.
        low = np.where(self.has_range, self._low, -1)
        high = np.where(self.has_range, self._high, 1)
        self._half_range = (high - low) / 2
        self._center = np.clip((high + low) / 2, self._low, self._high)
        offsets = np.stack([self._low, self._high]).clip(-UNBOUNDED, UNBOUNDED) - self._center
        offsets = np.where(is_loose, np.arcsinh(offsets), offsets)
        self.limits = np.where(self.has_range.ravel(), [[-1], [1]], offsets.reshape(2, -1))

    def _map(self, numbers: Any, as_array: AsArray) -> Any:
        if self._loose is not None:  # Operators alone work on both arrays and tensors.
            exponential = math.e ** numbers.clip(-MAX_EXPONENT, MAX_EXPONENT)
            sinh = (exponential - 1 / exponential) / 2
            numbers = numbers + as_array(self._loose) * (sinh - numbers)
        actions = as_array(self._center) + as_array(self._half_range) * numbers
        if self.space.dtype.kind != "f":
            actions = actions.round()
        return actions.clip(as_array(self._low), as_array(self._high))

    def _unmap(self, actions: np.ndarray) -> np.ndarray:
        offsets = actions.clip(self._low, self._high) - self._center
        numbers: np.ndarray = offsets / np.where(self._half_range, self._half_range, 1)
        return (
            numbers if self._loose is None else np.where(self._loose, np.arcsinh(numbers), numbers)
        )


class ActionMapper:
    """Turns the policy's rows, which `format` describes, into members of one action space.

    A real number u goes from [-1, 1] onto its bounds, whatever their units. If the bounds are
    loose, which `scale` (--action-scale) decides, it becomes sinh(u) instead. The policy then
    explores by about 1, and can still reach large actions.

    `is_loose` and `has_range` have an entry for each real number of a row, and `limits` [2, reals]
    holds the values of u at which each is clipped. `parts` is in the order of the space.
    """

    def __init__(self, space: spaces.Space, scale: str = "bounds") -> None:
        found = dict(leaves(space, "action"))
        _check_size(found)
        self._space = space
        self._discrete_start = int(space.start) if isinstance(space, spaces.Discrete) else None
        self.is_loose = _is_loose([x for x in found.values() if isinstance(x, spaces.Box)], scale)
        nvec = tuple(choice_sizes(space))
        self.parts: list[ActionPart] = []
        choices = reals = 0
        for path, leaf in found.items():
            size = math.prod(leaf.shape)
            if isinstance(leaf, spaces.Box):
                is_loose = self.is_loose[reals : reals + size]
                self.parts.append(_BoxPart(path, leaf, len(nvec) + reals, is_loose))
                reals += size
            else:
                self.parts.append(ActionPart(path, leaf, choices))
                choices += size
        boxes = [part for part in self.parts if isinstance(part, _BoxPart)]
        in_row = [part for part in self.parts if part.nvec] + boxes
        self.format = ActionFormat(choices + reals, nvec, tuple(x.path for x in in_row if x.path))
        self.has_range = _joined([box.has_range for box in boxes]).astype(bool)
        self.limits = np.hstack([np.empty((2, 0)), *(box.limits for box in boxes)])

    def describe(self) -> str:
        """Says in a few words how the actions are read."""
        nvec, with_range = self.format.nvec, self.has_range.sum()
        others = self.format.reals - with_range
        phrases = []
        if nvec:
            choices = "a choice" if len(nvec) == 1 else f"{len(nvec):,} choices"
            up_to = "up to " if len(set(nvec)) > 1 else ""
            phrases.append(f"{choices} of {up_to}{max(nvec):,}")
        if with_range:
            phrases.append(f"{with_range:,} continuous, over the range of the bounds")
        if others:
            why = "loose bounds" if self.is_loose.any() else "no bounds"
            phrases.append(f"{others:,} continuous, with {why} and so of size about 1 at first")
        return " and ".join(phrases)

    def to_env(self, row: list[Any]) -> Any:
        """Returns the action to give the environment for one row. A Discrete part is an int."""
        numbers = np.array(row)
        actions: dict[Path, Any] = {}
        for part in self.parts:
            action = np.asarray(part.map_rows(numbers), part.space.dtype)
            actions[part.path] = int(action) if isinstance(part.space, spaces.Discrete) else action
        return nest(self._space, actions)

    def to_envs(self, rows: np.ndarray) -> list[Any]:
        """Returns `to_env` of each of the rows [N, width]. Arrays are mapped all at once."""
        if self._discrete_start is not None:
            return [choice + self._discrete_start for choice in rows[:, 0].tolist()]
        if self._space.shape:
            return list(self.to_env_batch(rows))
        return [self.to_env(row) for row in rows.tolist()]

    def to_env_batch(self, rows: np.ndarray) -> Any:
        """Maps rows [N, width] to arrays [N, ...], nested as Gymnasium's vectors take them."""
        if self.format.reals:
            rows = rows.astype(np.float64)
        actions = {x.path: np.asarray(x.map_rows(rows), x.space.dtype) for x in self.parts}
        return nest(self._space, actions)

    def from_env(self, actions: Any, batch: tuple[int, ...] = ()) -> np.ndarray:
        """Returns the rows [*batch, width] that give these actions, or raises `ValueError`.

        Real numbers are clipped to their bounds.
        """
        rows = np.empty((*batch, self.format.width), self.format.dtype)
        for part in self.parts:
            part.write(actions, rows)
        return rows

    def map_rows(self, rows: Any, as_array: AsArray = np.asarray) -> Any:
        """Maps arrays or tensors [..., width] to actions, which it does not cast to their types."""
        return nest(self._space, {part.path: part.map_rows(rows, as_array) for part in self.parts})


def _check_size(found: dict[Path, spaces.Space]) -> None:
    count = 0
    for path, leaf in found.items():
        if is_empty(leaf):
            raise EnvSetupError(f"the space of {path_name('action', path)} is empty. Leave it out.")
        count += flat_size(leaf) * (2 if isinstance(leaf, spaces.MultiBinary) else 1)
    if count > MAX_ACTIONS:
        raise EnvSetupError(
            f"there are {count:,} actions, and the limit is {MAX_ACTIONS:,}. Split the choice "
            "into several smaller ones, as a MultiDiscrete space."
        )


def _is_loose(boxes: list[spaces.Box], scale: str) -> np.ndarray:
    """Returns which real numbers have bounds that only mean "any size".

    With `bounds`, no bounds are loose. With `auto`, they are loose if one is infinite, or if they
    are huge on both sides of 0. With `loose`, so are wide bounds that hold 0 or begin near it. A
    list such as `bounds,loose` gives the answer for each number.
    """
    low = _joined([box.low for box in boxes]).clip(-UNBOUNDED, UNBOUNDED)
    high = _joined([box.high for box in boxes]).clip(-UNBOUNDED, UNBOUNDED)
    if scale == "bounds":
        return np.zeros(len(low), bool)
    if "," in scale:
        words = scale.split(",")
        if len(words) != len(low):
            raise EnvSetupError(
                f"--action-scale lists {len(words)} values, and an action has {len(low)} real "
                "numbers. Give one value for each, or one for all."
            )
        return np.array([word == "loose" for word in words])
    is_loose: np.ndarray = (low == -UNBOUNDED) | (high == UNBOUNDED)
    is_loose |= (low <= -HUGE_BOUND) & (high >= HUGE_BOUND)
    if scale == "loose":
        begins_near_zero = np.abs(np.clip(0, low, high)) <= (high - low) / 1000
        is_loose |= (high - low >= WIDE_RANGE) & begins_near_zero
    return is_loose


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Flattens any number of arrays, even none, into one vector of float64."""
    return np.concatenate([np.empty(0), *arrays], axis=None)
