"""What the system allows this process, in cores and memory, and the signals that stop it.

This module does not import torch, so commands can use it at once.
"""

import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, Self

import psutil

from a2c.envs.vector.watchdog import STOP_SIGNALS, stop_requested

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# By the shell's convention, a process that signal n stopped exits with this plus n.
SIGNALLED = 128
# `timeout` and some shells deliver one signal twice: to the process, and to its group.
ECHO_SECONDS = 0.05
CTRL_C_EVENT = 0


class StopRequest:
    """Catches the stop signals inside a `with` block, and remembers the first in `signal`.

    The trainer answers the request between updates. A second Ctrl-C raises `KeyboardInterrupt` at
    once. The caller's handlers are put back when the block ends.
    """

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self._received_at = 0.0
        self._handlers_before: dict[int, Any] = {}
        if sys.platform == "win32":
            kind = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_ulong)
            self._console_handler = kind(self._receive_from_console)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                before = signal.getsignal(number)
                under_nohup = number.name == "SIGHUP" and before == signal.SIG_IGN
                if before is not None and not under_nohup:
                    self._handlers_before[number] = signal.signal(number, self._receive)
            if sys.platform == "win32":
                ctypes.windll.kernel32.SetConsoleCtrlHandler(self._console_handler, True)
        return self

    def __exit__(self, *exception: object) -> None:
        if sys.platform == "win32":
            ctypes.windll.kernel32.SetConsoleCtrlHandler(self._console_handler, False)
        for number, handler in self._handlers_before.items():
            signal.signal(number, handler)
        if self.signal is not None:
            stop_requested.clear()

    def take_handlers_back(self) -> None:
        """Replaces any handlers that an environment has set, which would exit without a save."""
        for number in self._handlers_before:
            if signal.getsignal(number) != self._receive:
                signal.signal(number, self._receive)

    def requested(self) -> bool:
        return self.signal is not None

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.signal is None:
            self.signal = signal.Signals(number)
            self._received_at = time.monotonic()
            stop_requested.set()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > ECHO_SECONDS:
            raise KeyboardInterrupt

    def _receive_from_console(self, event: int) -> bool:
        """Keeps Windows' first Ctrl-C from Python, which would break any wait for a pipe."""
        is_first = event == CTRL_C_EVENT and self.signal is None
        if is_first:
            self._receive(signal.SIGINT, None)
        return is_first


def usable_cores() -> int:
    """Returns the number of cores that this process's affinity and CPU quotas allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = []
    for folder in _cgroup_folders("cpu"):
        numbers = _numbers(folder / "cpu.max") or (
            _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        )
        if len(numbers) == 2 and numbers[0] > 0:
            quotas.append(math.ceil(numbers[0] / numbers[1]))
    return min([cores or 1, *quotas])


def usable_memory() -> int:
    """Returns the machine's memory in bytes, or the limit of a control group if that is lower."""
    limits = [int(psutil.virtual_memory().total)]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields the folders of our cgroup (version 1 or 2) and its parents, whose limits all apply."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                root = CGROUPS / controller if controllers else CGROUPS
                yield from (root / folder for folder in (group, *group.parents))


def _numbers(path: Path) -> list[int]:
    """Returns the file's integers, or none if it is missing or says `max`."""
    try:
        return [int(word) for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
