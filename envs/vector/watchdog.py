"""Notices an environment that stays too long in one call."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import numpy as np

from envs.errors import EnvFailure

TICK_SECONDS = 0.25


class Watchdog:
    """Counts ticks and not the clock, so a laptop's sleep or a suspended job is no hang."""

    def __init__(self, name: str, limit: float | None, calls: np.ndarray, first: int = 0) -> None:
        """`calls` has a row for each environment, and `first` is the number of row 0."""
        self._name, self.limit, self._calls, self._first = name, limit, calls, first
        self._last_seen = calls.copy()
        self._stuck_ticks = np.zeros_like(calls)

    def tick(self) -> None:
        """Call after each `TICK_SECONDS` of waiting. Raises `EnvFailure` on a hang."""
        calls = self._calls.copy()
        stuck = (calls % 2 == 1) & (calls == self._last_seen)
        self._stuck_ticks = np.where(stuck, self._stuck_ticks + 1, 0)
        self._last_seen = calls
        limit = self.limit
        if limit and (hung := np.flatnonzero(self._stuck_ticks * TICK_SECONDS >= limit)).size:
            cause = f"hung for more than {limit:g} s. If it is only slow, raise --env-timeout."
            raise EnvFailure.of(self._name, self._first + hung, cause)


class _Hang(BaseException):
    """Passes through the `except Exception` of the code that hangs."""


class Alarm:
    """Ticks a watchdog over environments in this process, where only a signal can break in."""

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._owns_signal = (
            bool(watchdog.limit)
            and hasattr(signal, "setitimer")
            and threading.current_thread() is threading.main_thread()
            and _is_free(signal.getsignal(signal.SIGALRM))
        )
        if self._owns_signal:
            self._handler_before = signal.signal(signal.SIGALRM, _ring)

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._owns_signal:
            _watched.append(self._watchdog)
            signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS, TICK_SECONDS)
        try:
            yield
        except _Hang as hang:
            raise hang.args[0] from None
        finally:
            if self._owns_signal:
                signal.setitimer(signal.ITIMER_REAL, 0)
                _watched.pop()

    def close(self) -> None:
        if self._owns_signal:
            signal.signal(signal.SIGALRM, self._handler_before)
            self._owns_signal = False


# Training's environments and evaluation's take turns on the process's one alarm.
_watched: list[Watchdog] = []


def _is_free(handler: object) -> bool:
    return handler in (signal.SIG_DFL, _ring)


def _ring(number: int, frame: FrameType | None) -> None:
    try:
        for watchdog in _watched:
            watchdog.tick()
    except EnvFailure as failure:
        raise _Hang(failure) from None
