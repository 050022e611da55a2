"""All environments in the caller's process: best where a step costs less than a round trip."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

import numpy as np

from envs.errors import EnvFailure
from envs.player import Position
from envs.vector.group import Group
from envs.vector.protocol import Fleet
from envs.vector.step import Step
from envs.vector.watchdog import TICK_SECONDS, Watchdog


class _Hang(BaseException):
    """Passes through the `except Exception` of the code that hangs."""


class SerialVecEnv:
    def __init__(self, fleet: Fleet) -> None:
        self._step = Step.over(fleet.layout())
        self._group = Group(fleet, range(fleet.size), self._step)
        self._watchdog = Watchdog(fleet, self._step.calls)
        # Only a signal can break into a call that hangs, and only where nobody else uses it.
        self._owns_alarm = (
            fleet.timeout is not None
            and hasattr(signal, "setitimer")
            and threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
        )
        if self._owns_alarm:
            signal.signal(signal.SIGALRM, self._on_alarm)

    def start(self, positions: Sequence[Position]) -> Step:
        with self._watched():
            self._group.start(positions)
        return self._step

    def step(self, actions: np.ndarray) -> Step:
        self._step.actions[:] = actions
        with self._watched():
            self._group.step()
        return self._step

    def close(self) -> None:
        if self._owns_alarm:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            self._owns_alarm = False
        self._group.close()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        if self._owns_alarm:
            signal.setitimer(signal.ITIMER_REAL, TICK_SECONDS, TICK_SECONDS)
        try:
            yield
        except _Hang as hang:
            raise hang.args[0] from None
        finally:
            if self._owns_alarm:
                signal.setitimer(signal.ITIMER_REAL, 0)

    def _on_alarm(self, number: int, frame: FrameType | None) -> None:
        try:
            self._watchdog.tick()
        except EnvFailure as failure:
            raise _Hang(failure) from None
