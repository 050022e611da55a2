"""Notices an environment that hangs, holds up a stop, or tries to end our process."""

import os
import signal
import threading
from types import FrameType
from typing import NoReturn

import numpy as np

from ..errors import EnvFailure, EnvInterrupted

# Job schedulers send the last three shortly before a job's time runs out.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

# The trainer sets this while it wants to stop. A long call to an environment is then given up.
stop_requested = threading.Event()
TICK_SECONDS = 0.25
# How long one call may last once the run has been asked to stop.
GRACE_SECONDS = 3.0


class Watchdog:
    """Raises when a call to an environment has lasted `limit` seconds. None or 0 is no limit.

    `calls` [N] is odd while an environment is in a call, and `first` is the number of its row 0.
    Time is counted in ticks, so that a laptop's sleep or a suspended job is not taken for a hang.
    """

    def __init__(self, name: str, limit: float | None, calls: np.ndarray, first: int = 0) -> None:
        self._name, self._limit, self._calls, self._first = name, limit, calls, first
        self._last_seen = calls.copy()
        self._stuck_ticks = np.zeros_like(calls)

    def tick(self, *, patient: bool = False) -> None:
        """Counts `TICK_SECONDS` of waiting. `patient` lifts the limit, but not a request to stop.

        Raises `EnvFailure` on a hang, and `EnvInterrupted` if a long call holds up a stop.
        """
        calls = self._calls.copy()
        stuck = (calls % 2 == 1) & (calls == self._last_seen)
        self._stuck_ticks = np.where(stuck, self._stuck_ticks + 1, 0)
        self._last_seen = calls
        if stop_requested.is_set() and (hung := self._stuck_for(GRACE_SECONDS)):
            cause = f"had not answered for {GRACE_SECONDS:g} s when the run was asked to stop."
            raise EnvInterrupted.of(self._name, hung, cause)
        if (limit := self._limit) and not patient and (hung := self._stuck_for(limit)):
            cause = f"hung for more than {limit:g} s. If it is only slow, raise --env-timeout."
            raise EnvFailure.of(self._name, hung, cause)

    def _stuck_for(self, seconds: float) -> list[int]:
        rows = np.flatnonzero(self._stuck_ticks * TICK_SECONDS >= seconds)
        return [self._first + row for row in rows.tolist()]


class _Hang(BaseException):
    """Passes through the `except Exception` of the code that hangs."""


class Alarm:
    """Guards environments that run in this process, where only a signal can break into a call.

    A `with` block ticks the watchdog, and makes `os._exit` raise `SystemExit`. Otherwise an
    environment's `os._exit(0)` would pass for a finished run.
    """

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._owner = os.getpid(), threading.get_ident()
        self._is_main_thread = threading.current_thread() is threading.main_thread()
        self._owns_signal = (
            hasattr(signal, "setitimer")
            and self._is_main_thread
            and _is_free(signal.getsignal(signal.SIGALRM))
        )
        if self._owns_signal:
            self._handler_before = signal.signal(signal.SIGALRM, _ring)

    def __enter__(self) -> None:
        self._exit_before = os._exit
        if self._is_main_thread:
            os._exit = self._refuse_exit
        if self._owns_signal:
            _watched.append(self._watchdog)
            signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS, TICK_SECONDS)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._owns_signal:
            signal.setitimer(signal.ITIMER_REAL, 0)
            _watched.pop()
        if self._is_main_thread:
            os._exit = self._exit_before
        if isinstance(error, _Hang):
            raise error.args[0] from None

    def close(self) -> None:
        """Gives SIGALRM back to its earlier handler."""
        if self._owns_signal:
            signal.signal(signal.SIGALRM, self._handler_before)
            self._owns_signal = False

    def _refuse_exit(self, status: int) -> NoReturn:
        if (os.getpid(), threading.get_ident()) != self._owner:  # A forked child ends this way.
            _real_exit(status)
        raise SystemExit(f"it called os._exit({status})")


_real_exit = os._exit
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
