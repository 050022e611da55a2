"""Reads the numbers that an environment reports in the `info` of a game's last step."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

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


def monitored_score(info: Mapping[str, Any], length: int) -> float | None:
    """Returns the score from Gymnasium's `RecordEpisodeStatistics` or SB3's `Monitor`, if any.

    It is the true one even where a wrapper further out has normalised or clipped the rewards.
    `length` is the game's steps, by our count.
    """
    record = info.get("episode")
    # In some autoreset modes, Gymnasium's vector monitor loses the first steps of a game.
    if not isinstance(record, Mapping) or (as_number(record.get("l")) or 0) < length:
        return None
    return as_number(record.get("r"))


class GameStatsReader:
    """Reads the keys `names`. One that holds no finite number reads as NaN."""

    def __init__(self, names: Sequence[str], warn: Callable[[str], None]) -> None:
        self._names, self._warn = names, warn
        self._ever_seen: set[str] = set()

    def read(self, info: Mapping[str, Any]) -> list[float]:
        """Returns one number for each name."""
        return [self.read_one(name, info) for name in self._names]

    def note_seen(self, name: str) -> None:
        """Notes that the caller has read `name` itself, so it is no mistake if a game lacks it."""
        self._ever_seen.add(name)

    def read_one(self, name: str, info: Mapping[str, Any]) -> float:
        if name not in info:
            if name not in self._ever_seen:
                keys = ", ".join(map(repr, info)) or "no keys"
                self._warn(
                    f"The info key {name!r} is missing at the end of a game: that step's info "
                    f"has {keys}. Check --info-keys, unless only some games have that key."
                )
            return MISSING
        self._ever_seen.add(name)
        if (number := as_number(info[name])) is None:
            self._warn(
                f"The info key {name!r} is not a number: a game ended with {info[name]!r:.60}. "
                "Nothing is logged for such games. Only numbers and bools can be averaged."
            )
        return number if number is not None and math.isfinite(number) else math.nan
