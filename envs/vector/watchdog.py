"""Notices an environment that stays too long in one call."""

import numpy as np

from envs.errors import EnvFailure
from envs.vector.protocol import Fleet

TICK_SECONDS = 0.25


class Watchdog:
    """Counts ticks and not the clock, so a laptop's sleep or a suspended job is no hang."""

    def __init__(self, fleet: Fleet, calls: np.ndarray) -> None:
        self._fleet, self._calls = fleet, calls
        self._last_seen = calls.copy()
        self._stuck_ticks = np.zeros_like(calls)

    def tick(self) -> None:
        """Call after each `TICK_SECONDS` of waiting. Raises `EnvFailure` on a hang."""
        calls = self._calls.copy()
        stuck = (calls % 2 == 1) & (calls == self._last_seen)
        self._stuck_ticks = np.where(stuck, self._stuck_ticks + 1, 0)
        self._last_seen = calls
        limit = self._fleet.timeout
        if limit and (hung := np.flatnonzero(self._stuck_ticks * TICK_SECONDS >= limit)).size:
            cause = f"hung for more than {limit:g} s. If it is only slow, raise --env-timeout."
            raise EnvFailure.of(self._fleet.spec.name, hung, cause)
