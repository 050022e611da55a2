"""Starts, waits for and ends worker processes, for both back ends that have them."""

import atexit
import ctypes
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import cv2
import numpy as np
import psutil

from ..errors import EnvFailure
from . import worker_main
from .interface import VecEnvConfig
from .watchdog import STOP_SIGNALS, TICK_SECONDS

SPAWN = multiprocessing.get_context("spawn")
SECONDS_TO_CLOSE = 2.0
PR_SET_PDEATHSIG = 1
SELECT_LIMIT = 1024


@contextmanager
def environ_default(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable for the block, unless the user has set it."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]


@contextmanager
def starting_workers() -> Iterator[None]:
    """Workers spawned in here neither run the caller's script again nor die of an early Ctrl-C.

    Their numerical libraries get one thread, unless the user has set OMP_NUM_THREADS.
    """
    main = sys.modules["__main__"]
    sys.modules["__main__"] = worker_main
    try:
        # The workers fill the cores. They must inherit this, as OpenBLAS starts threads on import.
        with environ_default("OMP_NUM_THREADS", "1"), _children_deaf_to_stops():
            yield
    finally:
        sys.modules["__main__"] = main


@contextmanager
def _children_deaf_to_stops() -> Iterator[None]:
    if sys.platform == "win32":
        import _winapi

        # Ctrl-C would break a worker's wait for its pipe, whatever its handler. It never reaches
        # a new process group, for which multiprocessing has no option.
        create: Any = _winapi.CreateProcess

        def create_in_new_group(*args: Any) -> Any:
            return create(*args[:5], args[5] | subprocess.CREATE_NEW_PROCESS_GROUP, *args[6:])

        _winapi.CreateProcess = create_in_new_group
        try:
            yield
        finally:
            _winapi.CreateProcess = create
    else:
        resource_tracker.ensure_running()  # First, because its start unblocks the signals.
        blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)


def become_worker() -> None:
    """Makes this process outlast a stop signal, to finish the update, but die with the trainer."""
    _outlast_stop_signals()
    if sys.platform == "linux":
        # Unlike the thread below, this works if an emulator hangs while holding the GIL.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        # Or the first worker to be woken takes the trainer's core before it has woken the rest.
        with suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    cv2.setNumThreads(0)  # The workers already fill the cores.


def _outlast_stop_signals() -> None:
    # A handler that does nothing, and not SIG_IGN, which an environment's simulator would inherit.
    before = {number: signal.signal(number, lambda *_: None) for number in STOP_SIGNALS}
    if sys.platform == "win32":
        return

    def restore_handlers() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    os.register_at_fork(after_in_child=restore_handlers)
    if before[signal.SIGHUP] == signal.SIG_IGN:  # Under nohup, simulators should ignore it too.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for number in STOP_SIGNALS:
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@dataclass
class Worker:
    """A worker process, our end of its pipe, and the rows of the environments that it steps."""

    process: BaseProcess
    pipe: Connection
    rows: range


def _waiter(pipes: list[Any]) -> Callable[[list[Any]], list[Any]]:
    """Returns a function that waits a tick at most, and returns the pipes that can be read."""
    if sys.platform == "win32" or max(pipe.fileno() for pipe in pipes) >= SELECT_LIMIT:
        return lambda some: wait(some, TICK_SECONDS)
    # `wait` builds a selector at every call, and the last worker needs our core meanwhile.
    return lambda some: select.select(some, [], [], TICK_SECONDS)[0]


def _kill_with_descendants(process: BaseProcess) -> None:
    """Kills a worker, and the simulators that its environments can then no longer close."""
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()


class Workers:
    """Waits for workers, and turns a death or a hang into an `EnvFailure`."""

    def __init__(self, config: VecEnvConfig, workers: Sequence[Worker], calls: np.ndarray) -> None:
        self._config, self._calls = config, calls
        self._workers = {worker.pipe: worker for worker in workers}
        self._watchdog = config.watchdog(calls)
        self._awaited: list[Connection] = []
        self._wait = _waiter(list(self._workers))
        # Or Python would wait at exit for workers that ignore its SIGTERM.
        atexit.register(self._kill)

    @property
    def are_awaited(self) -> bool:
        """Whether some workers have not replied, as after a failure in the middle of a step."""
        return bool(self._awaited)

    def replying(
        self, workers: Sequence[Worker] | None = None, *, patient: bool = False
    ) -> Iterator[Worker]:
        """Yields each of `workers`, or of all, once it has replied. `patient` allows any delay."""
        self._awaited = list(self._workers) if workers is None else [each.pipe for each in workers]
        while self._awaited:
            ready = self._wait(self._awaited)
            if not ready:
                self._check_alive()  # A process that an environment forked can hold a pipe open.
                self._watchdog.tick(patient=patient)
            for pipe in ready:
                self._awaited.remove(pipe)
                yield self._workers[pipe]

    @contextmanager
    def talking(self) -> Iterator[None]:
        """Turns a broken pipe into an `EnvFailure` that says which worker died, and how."""
        try:
            yield
        except (EOFError, OSError):
            deadline = time.monotonic() + SECONDS_TO_CLOSE
            while time.monotonic() < deadline:  # Its pipe closes just before it is seen to end.
                self._check_alive()
                time.sleep(0.01)
            raise

    def _check_alive(self) -> None:
        for worker in self._workers.values():
            if not worker.process.is_alive():
                raise self._death(worker) from None

    def close(self, close_command: Any) -> None:
        """Sends the command to the idle workers, and kills any worker that does not end soon."""
        idle = [worker for pipe, worker in self._workers.items() if pipe not in self._awaited]
        for worker in idle:
            with suppress(OSError):
                worker.pipe.send(close_command)
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        try:
            for worker in idle:
                worker.process.join(max(0.0, deadline - time.monotonic()))
        finally:
            self._kill()
            atexit.unregister(self._kill)

    def _kill(self) -> None:
        for worker in self._workers.values():
            if worker.process.is_alive():
                _kill_with_descendants(worker.process)
            worker.process.join()
            worker.pipe.close()

    def _death(self, worker: Worker) -> EnvFailure:
        code = worker.process.exitcode or 0
        how = f"killed by {signal.Signals(-code).name}" if code < 0 else f"exit status {code}"
        if code == -9:
            how += ", as happens when memory runs out"
        culprits = [row for row in worker.rows if self._calls[row] % 2] or worker.rows
        return self._config.failure(culprits, f"stopped: the worker process died ({how}).")
