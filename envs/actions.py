"""Maps a policy's output, one row of choices and real numbers, into any action space."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from .errors import EnvSetupError
from .nesting import Leaf, Path, choice_sizes, flat_size, is_empty, leaves, nest, path_name

# The policy's outputs: the values of all discrete choices, and the continuous dimensions.
MAX_ACTIONS = 2**20
# Environments write "no limit" as the largest number about as often as they write infinity.
UNBOUNDED = 1e18
# Bounds that reach this far on both sides of 0 are too wide for a policy to learn its scale in.
HUGE_BOUND = 99_999
# --action-scale loose applies to bounds that are at least this far apart.
WIDE_RANGE = 20
MAX_EXPONENT = 30  # This keeps sinh(u) finite in float32.

# Turns a NumPy constant into the kind of array that it is to be combined with, such as a tensor.
AsArray = Callable[[Any], Any]


@dataclass(frozen=True)
class ActionFormat:
    """Describes an action as the policy gives it: a row of `width` numbers.

    The discrete choices come first, and choice i lies in `range(nvec[i])`. The real numbers follow.
    A row that has both kinds holds floats, which represent any choice exactly.
    """

    width: int
    nvec: tuple[int, ...] = ()
    # The paths of the parts of a Dict or a Tuple, in the order of the row.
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
        """Returns a row to try an environment with, of the first values that `mask` allows.

        Given scores in place of bools, it takes the best value of each choice.
        """
        if mask is None:
            return [0] * self.width
        choices = np.split(mask, np.cumsum(self.nvec)[:-1])
        return [int(choice.argmax()) for choice in choices] + [0] * self.reals


class ActionPart:
    """One leaf of the action space, which takes its numbers from the row from `column` on."""

    def __init__(self, leaf: Leaf, column: int) -> None:
        self.path = leaf.path
        self.space: Any = leaf.space
        self.nvec = choice_sizes(leaf.space)
        self._columns = slice(column, column + math.prod(leaf.space.shape or ()))

    def map_rows(self, rows: Any, as_array: AsArray = np.asarray) -> Any:
        """Maps whole rows [..., width] to this part's actions [..., *space.shape]."""
        numbers = rows[..., self._columns].reshape((*rows.shape[:-1], *self.space.shape))
        return self._map(numbers, as_array)

    def _map(self, numbers: Any, as_array: AsArray) -> Any:
        raise NotImplementedError


class _DiscretePart(ActionPart):
    def _map(self, numbers: Any, as_array: AsArray) -> Any:
        choices = numbers.astype(np.int64) if hasattr(numbers, "astype") else numbers.long()
        start = np.asarray(getattr(self.space, "start", 0), np.int64)
        return choices + as_array(start)


class _BoxPart(ActionPart):
    def __init__(self, leaf: Leaf, column: int, is_loose: np.ndarray) -> None:
        super().__init__(leaf, column)
        is_loose = is_loose.reshape(self.space.shape)
        self._loose = is_loose.astype(np.float64) if is_loose.any() else None
        self._low = self.space.low.astype(np.float64)
        self._high = self.space.high.astype(np.float64)
        self.has_range = _is_bounded(self._low, self._high) & ~is_loose
        # A number without a range keeps its size, and starts from the allowed value nearest to 0.
        low = np.where(self.has_range, self._low, -1)
        high = np.where(self.has_range, self._high, 1)
        self._half_range = (high - low) / 2
        self._center = np.clip((high + low) / 2, self._low, self._high)

    def limits(self) -> np.ndarray:
        """Returns the policy's lowest and highest numbers [2, size] that are not clipped."""
        offsets = np.stack([self._low, self._high]).clip(-UNBOUNDED, UNBOUNDED) - self._center
        if self._loose is not None:
            offsets = np.where(self._loose, np.arcsinh(offsets), offsets)
        return np.where(self.has_range.ravel(), [[-1], [1]], offsets.reshape(2, -1))

    def _map(self, numbers: Any, as_array: AsArray) -> Any:
        if self._loose is not None:
            # Operators alone work on both arrays and tensors.
            exponential = math.e ** numbers.clip(-MAX_EXPONENT, MAX_EXPONENT)
            sinh = (exponential - 1 / exponential) / 2
            numbers = numbers + as_array(self._loose) * (sinh - numbers)
        actions = as_array(self._center) + as_array(self._half_range) * numbers
        if self.space.dtype.kind != "f":
            actions = actions.round()
        return actions.clip(as_array(self._low), as_array(self._high))


class ActionMapper:
    """Turns the policy's rows, which `format` describes, into members of one action space.

    A real number u goes from [-1, 1] onto its bounds, whatever their units. If the bounds are
    loose, which `scale` (--action-scale) decides, it becomes sinh(u) instead. The policy then
    explores by about 1, and can still reach large actions, since sinh grows exponentially.

    `is_loose` and `has_range` have an entry for each real number of a row, and `limits` [2, reals]
    holds the values of u at which each is clipped.
    """

    def __init__(self, space: spaces.Space, scale: str = "bounds") -> None:
        all_leaves = list(leaves(space))
        _check_supported(all_leaves)
        self._space = space
        self._discrete_start = int(space.start) if isinstance(space, spaces.Discrete) else None
        self.is_loose = _is_loose([leaf.space for leaf in all_leaves], scale)
        nvec = tuple(size for leaf in all_leaves for size in choice_sizes(leaf.space))

        self.parts: list[ActionPart] = []  # In the order of the space.
        choices = reals = 0
        for leaf in all_leaves:
            size = math.prod(leaf.space.shape or ())
            if isinstance(leaf.space, spaces.Box):
                is_loose = self.is_loose[reals : reals + size]
                self.parts.append(_BoxPart(leaf, len(nvec) + reals, is_loose))
                reals += size
            else:
                self.parts.append(_DiscretePart(leaf, choices))
                choices += size

        discrete = [part for part in self.parts if isinstance(part, _DiscretePart)]
        boxes = [part for part in self.parts if isinstance(part, _BoxPart)]
        paths = tuple(part.path for part in (*discrete, *boxes) if part.path)
        self.format = ActionFormat(choices + reals, nvec, paths)
        self.has_range = _joined([box.has_range for box in boxes]).astype(bool)
        self.limits = np.hstack([np.empty((2, 0)), *(box.limits() for box in boxes)])

    def describe(self) -> str:
        """Says in a few words how the actions are read."""
        nvec = self.format.nvec
        with_range = int(self.has_range.sum())
        without_range = self.format.reals - with_range
        phrases = []
        if nvec:
            choices = "a choice" if len(nvec) == 1 else f"{len(nvec):,} choices"
            up_to = "up to " if len(set(nvec)) > 1 else ""
            phrases.append(f"{choices} of {up_to}{max(nvec):,}")
        if with_range:
            phrases.append(f"{with_range:,} continuous, over the range of the bounds")
        if without_range:
            why = "loose bounds" if self.is_loose.any() else "no bounds"
            phrases.append(
                f"{without_range:,} continuous, with {why} and so of size about 1 at first"
            )
        return " and ".join(phrases)

    def to_env(self, row: list[Any]) -> Any:
        """Returns the action to give the environment for one row. A Discrete part is an int."""
        if self._discrete_start is not None:  # The usual case, without the cost of an array.
            return row[0] + self._discrete_start
        numbers = np.array(row)
        actions: dict[Path, Any] = {}
        for part in self.parts:
            action = np.asarray(part.map_rows(numbers), part.space.dtype)
            actions[part.path] = int(action) if isinstance(part.space, spaces.Discrete) else action
        return nest(self._space, actions)

    def to_env_batch(self, rows: np.ndarray) -> Any:
        """Maps rows [N, width] to arrays [N, ...], nested as Gymnasium's vectors take them."""
        if self.format.reals:
            rows = rows.astype(np.float64)
        actions = {
            part.path: np.asarray(part.map_rows(rows), part.space.dtype) for part in self.parts
        }
        return nest(self._space, actions)

    def map_rows(self, rows: Any, as_array: AsArray = np.asarray) -> Any:
        """Maps rows [..., width] to actions [..., *shape] that are nested as the space is.

        The rows may be NumPy arrays or tensors. `as_array` is given int64 constants for choices,
        and float64 constants for real numbers.
        """
        return nest(self._space, {part.path: part.map_rows(rows, as_array) for part in self.parts})


def part_name(path: Path) -> str:
    """Returns what messages call a part of the action, such as `action['gear']`."""
    return path_name("action", path)


def _check_supported(all_leaves: list[Leaf]) -> None:
    """Refuses an action space that no policy can give."""
    count = 0
    for path, space in all_leaves:
        if is_empty(space):
            advice = " Leave it out with --env-wrapper." if path else ""
            raise EnvSetupError(f"the space of {part_name(path)} is empty.{advice}")
        if isinstance(space, spaces.MultiBinary):
            count += 2 * flat_size(space)
        elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete):
            count += flat_size(space)
        else:
            kind = type(space).__name__
            raise EnvSetupError(
                f"{part_name(path)} is a {kind} space, and {kind} actions are not supported. Use "
                "--env-wrapper to present them as Discrete, MultiDiscrete, MultiBinary or Box."
            )
    if count > MAX_ACTIONS:
        raise EnvSetupError(
            f"there are {count:,} actions, and the limit is {MAX_ACTIONS:,}. Split the choice "
            "into several smaller ones, as a MultiDiscrete space."
        )


def _is_loose(leaf_spaces: list[spaces.Space], scale: str) -> np.ndarray:
    """Returns which real numbers have bounds that only mean "any size".

    With `bounds`, no bounds are loose. With `auto`, they are loose if one is infinite, or if they
    are huge on both sides of 0. With `loose`, so are wide bounds that hold 0 or begin near it. A
    list such as `bounds,loose` gives the answer for each number.
    """
    boxes = [space for space in leaf_spaces if isinstance(space, spaces.Box)]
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
    is_huge = (low <= -HUGE_BOUND) & (high >= HUGE_BOUND)
    is_loose: np.ndarray = is_huge | ~_is_bounded(low, high)
    if scale == "loose":
        begins_near_zero = np.abs(np.clip(0, low, high)) <= (high - low) / 1000
        is_loose |= (high - low >= WIDE_RANGE) & begins_near_zero
    return is_loose


def _is_bounded(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.asarray((low > -UNBOUNDED) & (high < UNBOUNDED))


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    """Flattens any number of arrays, even none, into one vector of float64."""
    return np.concatenate([np.empty(0), *arrays], axis=None)
