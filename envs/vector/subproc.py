"""Our SubprocVecEnv: several environments a worker, and observations in shared memory."""

import pickle
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from ..errors import EnvFailure, EnvSetupError, one_line
from .group import Call, EnvGroup
from .processes import SPAWN, Worker, WorkerPool, become_worker, starting_workers
from .protocol import ResumePoints, VecEnvSpec, halves
from .spinning import CAN_SPIN, SHORT_MESSAGES, Spinner, SpinningPipe, board_size
from .step import VecStep, size_in_bytes

CLOSE, SPIN = "close", "spin"
# A step and its reply are sent as no bytes at all, or one for a half. All else is pickled.
STEP = DONE = SHORT_MESSAGES[0]
STEP_HALF = SHORT_MESSAGES[1:]


class SubprocVecEnv:
    """A `VectorEnv` that shares its environments among `num_workers` processes.

    The constructor returns at once, so the workers load their games while the caller imports torch.
    """

    def __init__(self, vec_spec: VecEnvSpec, num_workers: int) -> None:
        # This memory has no name, so even SIGKILL leaves none of it behind.
        memory = SPAWN.RawArray("B", size_in_bytes(vec_spec.layout()))
        self._step = VecStep.over(vec_spec.layout(), memory)
        count = min(num_workers, vec_spec.size)
        self._board = SPAWN.RawArray("B", board_size(count))
        self._should_spin = self._spins = False
        pickled_spec, self._warn = _pickled(vec_spec), vec_spec.warn
        self._workers: list[Worker] = []
        self._answers: dict[int, Any] = {}
        try:
            with starting_workers():
                for first in range(count):  # Dealt in turn, so each worker has some of each half.
                    rows = range(first, vec_spec.size, count)
                    self._workers.append(_spawn(pickled_spec, rows, memory, self._board))
        except OSError as error:
            for worker in self._workers:
                worker.process.kill()
                worker.pipe.close()
            why = f"cannot start {count} workers: {error.strerror}. Lower --num-workers."
            raise EnvFailure(why) from error
        self._pool = WorkerPool(vec_spec, self._workers, self._step.calls)
        # For each part that can be stepped, its message and the workers that have rows in it.
        self._parts = {(0, vec_spec.size): (STEP, self._workers)}
        for message, half in zip(STEP_HALF, halves(vec_spec.size), strict=True):
            concerned = [worker for worker in self._workers if _within(worker.rows, half)]
            self._parts.setdefault((half.start, half.stop), (message, concerned))

    def offer_cores(self, free_cores: int) -> bool:
        """Lets the trainer and the workers spin while they wait, if every worker has a core.

        Call it before `start`, with the cores that the trainer's own threads leave free. Returns
        whether they will spin. They still sleep while other programs need the cores.
        """
        self._should_spin = CAN_SPIN and free_cores >= len(self._workers)
        return self._should_spin

    def start(self, resume_points: ResumePoints) -> VecStep:
        # The first message waits until they listen, or a long one could block on a hung worker.
        self._ask_all(None)
        if self._should_spin and not self._spins:
            self._spins = True
            with self._pool.talking():
                self._pool.spin(Spinner(self._board), SPIN)
        self._ask_all(resume_points)
        return self._step

    def step(self, actions: np.ndarray) -> VecStep:
        self.step_async(actions, rows := slice(0, len(actions)))
        return self.step_wait(rows)

    def step_async(self, actions: np.ndarray, rows: slice) -> None:
        self._step.actions[rows] = actions
        self._send(*self._parts[rows.start, rows.stop])

    def step_wait(self, rows: slice) -> VecStep:
        self._receive(self._parts[rows.start, rows.stop][1])
        return self._step

    def call(self, method: str, *arguments: Sequence[Any]) -> list[Any]:
        for worker in self._workers:
            self._send(pickle.dumps(Call(method, arguments).only(worker.rows)), [worker])
        self._receive(self._workers)
        return [self._answers.pop(row) for row in range(len(self._answers))]

    def close(self) -> None:
        self._pool.close(CLOSE)

    def _ask_all(self, message: object) -> None:
        self._send(pickle.dumps(message), self._workers)
        self._receive(self._workers)

    def _send(self, message: bytes, workers: list[Worker]) -> None:
        with self._pool.talking():
            for worker in workers:
                worker.pipe.send_bytes(message)

    def _receive(self, workers: list[Worker]) -> None:
        with self._pool.talking():
            for worker in self._pool.replying(workers):
                if (reply := worker.pipe.recv_bytes()) != DONE:
                    if isinstance(news := pickle.loads(reply), EnvFailure):
                        raise news
                    warnings, answers = news
                    self._warn(*warnings)
                    self._answers |= answers


def _within(rows: range, part: slice) -> range:
    return rows[bisect_left(rows, part.start) : bisect_left(rows, part.stop)]


def _pickled(vec_spec: VecEnvSpec) -> bytes:
    try:
        pickled: bytes = cloudpickle.dumps(vec_spec)
    except (pickle.PickleError, TypeError) as error:
        raise EnvSetupError(
            f"{vec_spec.spec.name} or one of its wrappers cannot be sent to a worker "
            f"({one_line(error)}). Define it in a module, or use --vec-env serial."
        ) from error
    return pickled


def _spawn(pickled_spec: bytes, rows: range, memory: Any, board: Any) -> Worker:
    ours, theirs = SPAWN.Pipe()
    # Not a daemon, so that an environment may start processes of its own.
    process = SPAWN.Process(target=_serve, args=(theirs, pickled_spec, rows, memory, board))
    process.start()
    theirs.close()
    return Worker(process, ours, rows)


def _serve(plain: Connection, pickled_spec: bytes, rows: range, memory: Any, board: Any) -> None:
    become_worker()
    pipe: Connection | SpinningPipe = plain
    vec_spec = cloudpickle.loads(pickled_spec)
    group = EnvGroup(vec_spec, rows, VecStep.over(vec_spec.layout(), memory))
    parts = dict(zip(STEP_HALF, halves(vec_spec.size), strict=True))
    rows_to_step = {STEP: rows} | {message: _within(rows, half) for message, half in parts.items()}
    with closing(group), suppress(EOFError, OSError):  # Either means that the trainer is gone.
        try:
            group.prepare()
            while (command := _receive(pipe)) != CLOSE:
                answers = {}
                if isinstance(command, bytes):
                    group.step(rows_to_step[command])
                elif command == SPIN:
                    pipe = Spinner(board).workers_end(plain, rows.start)
                    continue
                elif isinstance(command, Call):
                    answers = group.call(command)
                elif command is not None:
                    group.start(command)
                news = group.take_warnings(), answers
                pipe.send_bytes(pickle.dumps(news) if any(news) else DONE)
        except EnvFailure as failure:
            pipe.send(failure)
            while _receive(pipe) != CLOSE:  # Leaving now could reset the pipe and lose the message.
                pass


def _receive(pipe: Connection | SpinningPipe) -> Any:
    return message if len(message := pipe.recv_bytes()) <= 1 else pickle.loads(message)
