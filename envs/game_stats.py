"""Reads the numbers that an environment reports in the `info` of a game's last step."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .nesting import to_arrays

# Stands for a key that a game's info lacks. NaN stands for one that holds no finite number.
MISSING = -math.inf


def as_number(value: Any) -> float | None:
    """Returns a number, a bool, or an array that holds one of them, as a float. Otherwise None."""
    if value is None or isinstance(value, str | bytes):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        if isinstance(value, np.ndarray | list | tuple) and len(value) == 1:
            return as_number(value[0])
        return None


class GameStatsReader:
    """Reads the keys `names`. One that holds no finite number reads as NaN."""

    def __init__(self, names: Sequence[str], warn: Callable[[str], None]) -> None:
        self._names, self._warn = names, warn
        self._ever_seen: set[str] = set()

    def read(self, info: Mapping[str, Any]) -> list[float]:
        """Returns one number for each name."""
        return [self._read_one(name, info) for name in self._names]

    def read_columns(self, columns: Mapping[str, Any], rows: np.ndarray, size: int) -> np.ndarray:
        """Returns [rows, names] from the `info` of a vector of `size` environments."""
        stats = np.empty((len(rows), len(self._names)))
        for name, out in zip(self._names, stats.T, strict=True):
            column = to_arrays(columns.get(name))
            is_given = to_arrays(columns.get(f"_{name}", name in columns))
            is_given = np.broadcast_to(is_given, size)[rows]
            has_rows = isinstance(column, list) or np.shape(column)[:1] == (size,)
            if (
                isinstance(column, np.ndarray)
                and column.dtype.kind in "biuf"
                and column.size == size
            ):
                numbers = column.ravel()[rows]
                out[:] = np.where(np.isfinite(numbers), numbers, math.nan)
                self._ever_seen.add(name)
            else:
                for index in np.flatnonzero(is_given):
                    cell = column[rows[index]] if has_rows else column
                    out[index] = self._read_one(name, {name: cell})
            if not is_given.all():
                others = {
                    key: None for key in columns if not str(key).startswith("_") and key != name
                }
                out[~is_given] = self._read_one(name, others)
        return stats

    def _read_one(self, name: str, info: Mapping[str, Any]) -> float:
        if name not in info:
            if name not in self._ever_seen:
                keys = ", ".join(map(repr, info)) or "no keys"
                self._warn(
                    f"The info key {name!r} is missing at the end of a game: that step's info "
                    f"has {keys}. Check --info-keys, unless only some games have that key."
                )
            return MISSING
        self._ever_seen.add(name)
        number = as_number(info[name])
        if number is None:
            self._warn(
                f"The info key {name!r} is not a number: a game ended with {info[name]!r:.60}. "
                "Nothing is logged for such games. Only numbers and bools can be averaged."
            )
        return number if number is not None and math.isfinite(number) else math.nan
