"""Our own vector environment, in the trainer's process or in workers with shared memory."""

import pickle
import time
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle

from ..actions import ActionMapper
from ..errors import EnvFailure, EnvSetupError, headline, one_line
from ..global_generators import CallersGenerators, GlobalGenerators, may_use_global_generators
from ..runner import EnvRunner
from ..tracebacks import with_traceback
from ..wrapper_state import Snapshot
from .interface import ResumePoint, VecEnv, VecEnvConfig, VecStep, game_seed, halves
from .watchdog import Alarm
from .workers import SPAWN, Worker, Workers, become_worker, starting_workers

# A step and its reply are sent as no bytes at all, or as one byte for a half. All else is pickled.
STEP = DONE = b""
STEP_HALF = b"0", b"1"
CLOSE = "close"


# An environment's constructor is seeded as if it were a game that no run reaches.
CONSTRUCTOR_GAME = 2**63


class Request(NamedTuple):
    """A method of `EnvRunner`, and its arguments for each row that is to call it."""

    method: str
    arguments: dict[int, tuple[Any, ...]]

    def only(self, rows: range) -> "Request":
        """Leaves out the other rows, which a worker has no use for."""
        return Request(self.method, {r: self.arguments[r] for r in rows if r in self.arguments})


class EnvGroup:
    """Runs the environments in `rows`, each of which writes into its row of `out`."""

    def __init__(self, config: VecEnvConfig, rows: range, out: VecStep) -> None:
        self._config, self._rows, self._out = config, rows, out
        # A memoryview's items are far cheaper than NumPy's.
        self._calls, self._idle = out.calls.data, out.idle.data
        self._to_envs = ActionMapper(config.spaces.action_space, config.env.action_scale).to_envs
        self._runners: dict[int, EnvRunner] = {}
        self._headlines: set[str] = set()
        self._new_warnings: list[str] = []
        self._generators = {
            row: GlobalGenerators(game_seed(config.seed, config.first + row, CONSTRUCTOR_GAME))
            for row in (rows if may_use_global_generators(config.env) else ())
        }
        self._callers_generators = CallersGenerators() if self._generators else nullcontext()

    def make_envs(self) -> None:
        """Makes the environments, unless that is done."""
        if not self._runners:
            self._call_in_turn(self._make, dict.fromkeys(self._rows).items())

    def step(self, rows: range) -> None:
        """Plays the actions that `out` holds in `rows`, except where they are idle."""
        began = time.perf_counter()
        ours = slice(rows.start, rows.stop, rows.step)
        actions = self._to_envs(self._out.actions[ours])
        self._call_in_turn(self._step, zip(rows, actions, strict=True))
        self._out.busy_seconds[ours] = time.perf_counter() - began

    def answer(self, request: Request) -> dict[int, Any]:
        """Returns each runner's answer, by row."""
        if request.method == "start":
            self.make_envs()
        answers = {}

        def ask(row: int, arguments: tuple[Any, ...]) -> None:
            answers[row] = getattr(self._runners[row], request.method)(*arguments)

        self._call_in_turn(ask, request.arguments.items())
        return answers

    def take_warnings(self) -> list[str]:
        """Returns the warnings that are new since the last call."""
        warnings, self._new_warnings = self._new_warnings, []
        return warnings

    def close(self) -> None:
        """Closes every environment."""
        with self._callers_generators:
            for row, runner in self._runners.items():
                self._calls[row] += 1
                # An error here must not hide why an environment broke.
                with suppress(Exception, SystemExit), self._generators.get(row, nullcontext()):
                    runner.env.close()
                self._calls[row] += 1

    def _warn(self, warning: str) -> None:
        if headline(warning) not in self._headlines:
            self._headlines.add(headline(warning))
            self._new_warnings.append(warning)

    def _make(self, row: int, _: None) -> None:
        make_runner = self._config.env.runner or EnvRunner
        generators = self._generators.get(row)
        self._runners[row] = make_runner(self._config, self._out, row, self._warn, generators)

    def _step(self, row: int, action: Any) -> None:
        if not self._idle[row]:
            self._runners[row].step(action)

    def _call_in_turn(
        self, call: Callable[[int, Any], None], arguments: Iterable[tuple[int, Any]]
    ) -> None:
        """Calls `call(row, argument)` for each pair, under that row's generators."""
        calls, generators = self._calls, self._generators
        with self._callers_generators:
            for row, argument in arguments:
                calls[row] += 1
                try:
                    if generators:
                        with generators[row]:
                            call(row, argument)
                    else:
                        call(row, argument)
                except (Exception, SystemExit) as error:
                    cause = f"raised {with_traceback(error)}"
                    raise self._config.failure([row], cause) from error
                finally:
                    calls[row] += 1


class Reply(NamedTuple):
    """What a worker sends back, if it has more to say than that it is done."""

    warnings: list[str]
    answers: dict[int, Any]
    failure: EnvFailure | None = None


class Pool(VecEnv):
    """Environments that we make, each played by an `EnvRunner`. A subclass says where they run."""

    def start(self, points: Sequence[ResumePoint | None]) -> VecStep:
        self._ask(Request("start", {row: (point,) for row, point in enumerate(points) if point}))
        return self.out

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self.ask_runners("call", [(name, args, kwargs)] * self.num_envs)

    def own_observations(self) -> list[Any]:
        return self.ask_runners("own_observation")

    def snapshots(self) -> list[Snapshot]:
        return self.ask_runners("snapshot")

    def ask_runners(self, method: str, arguments: Sequence[tuple[Any, ...]] = ()) -> list[Any]:
        """Calls a method of each row's `EnvRunner`, with any `arguments` of that row."""
        answers = self._ask(Request(method, dict(enumerate(arguments or [()] * self.num_envs))))
        return [answers[row] for row in range(self.num_envs)]

    @abstractmethod
    def _ask(self, request: Request) -> dict[int, Any]:
        """Returns the runners' answers, by row. No step may be under way."""

    def _read(self, messages: Iterable[bytes]) -> dict[int, Any]:
        """Prints the workers' warnings, raises any failure, and returns their answers."""
        answers: dict[int, Any] = {}
        for message in filter(None, messages):
            try:
                reply: Reply = pickle.loads(message)
            except Exception as error:
                raise _cannot_be_sent(error) from error
            self.config.warn(*reply.warnings)
            if reply.failure:
                raise reply.failure
            answers |= reply.answers
        return answers


class SerialPool(Pool):
    """Steps the environments one after another in this process, which suits cheap steps."""

    def __init__(self, config: VecEnvConfig) -> None:
        super().__init__(config, config.allocate())
        self._rows = range(config.size)
        self._group = EnvGroup(config, self._rows, self.out)
        self._alarm = Alarm(config.watchdog(self.out.calls))

    def close(self) -> None:
        # An environment that hung in a step may hang here too.
        with closing(self._alarm), suppress(EnvFailure), self._alarm:
            self._group.close()

    def _step_all(self) -> None:
        with self._alarm:
            self._group.step(self._rows)
        warnings = self._group.take_warnings()
        if warnings:
            self.config.warn(*warnings)

    def _ask(self, request: Request) -> dict[int, Any]:
        with self._alarm:
            return self._group.answer(request)


class SubprocPool(Pool):
    """Shares the environments among `num_workers` processes.

    The constructor returns at once, so the workers load their games while the caller imports torch.
    """

    def __init__(self, config: VecEnvConfig, num_workers: int) -> None:
        # This memory has no name, so even SIGKILL leaves none of it behind.
        super().__init__(config, config.allocate(partial(SPAWN.RawArray, "B")))
        self.num_workers = min(num_workers, config.size)
        self._all_workers = self._spawn()
        self._workers = Workers(config, self._all_workers, self.out.calls)
        self._are_listening = False
        # For each part that can be stepped, its message and the workers that have rows in it.
        self._parts = {(0, config.size): (STEP, self._all_workers)}
        for message, half in zip(STEP_HALF, halves(config.size), strict=True):
            concerned = [worker for worker in self._all_workers if _within(worker.rows, half)]
            self._parts.setdefault((half.start, half.stop), (message, concerned))

    def close(self) -> None:
        self._workers.close(CLOSE)

    def _send(self, rows: slice) -> None:
        message, workers = self._parts[rows.start, rows.stop]
        with self._workers.talking():
            for worker in workers:
                worker.pipe.send_bytes(message)

    def _receive(self, rows: slice) -> None:
        self._read(self._replies(self._parts[rows.start, rows.stop][1]))

    def _ask(self, request: Request) -> dict[int, Any]:
        if self._workers.are_awaited:
            raise EnvFailure("the environments cannot be called, since one of them has failed.")
        if not self._are_listening:  # Until then, a long message could block on a hung worker.
            self._read(self._replies(self._all_workers))
            self._are_listening = True
        messages = [cloudpickle.dumps(request.only(worker.rows)) for worker in self._all_workers]
        with self._workers.talking():
            for worker, message in zip(self._all_workers, messages, strict=True):
                worker.pipe.send_bytes(message)
        # All replies are received first, since the caller may go on after a failure.
        return self._read(list(self._replies(self._all_workers)))

    def _replies(self, workers: list[Worker]) -> Iterator[bytes]:
        with self._workers.talking():
            for worker in self._workers.replying(workers):
                yield worker.pipe.recv_bytes()

    def _spawn(self) -> list[Worker]:
        try:
            pickled_config = cloudpickle.dumps(self.config)
        except (pickle.PickleError, TypeError) as error:
            raise EnvSetupError(
                f"{self.config.env.name} or one of its wrappers cannot be sent to a worker "
                f"({one_line(error)}). Define it in a module, or use --vec-env serial."
            ) from error
        workers = []
        try:
            with starting_workers():
                for first in range(self.num_workers):
                    # The rows are dealt in turn, so that each worker has some of each half.
                    rows = range(first, self.num_envs, self.num_workers)
                    ours, theirs = SPAWN.Pipe()
                    arguments = theirs, pickled_config, rows, self.out.calls.base
                    # It is no daemon, so that an environment may start processes of its own.
                    process = SPAWN.Process(target=_serve, args=arguments)
                    process.start()
                    theirs.close()
                    workers.append(Worker(process, ours, rows))
        except OSError as error:
            for worker in workers:
                worker.process.kill()
                worker.pipe.close()
            raise EnvFailure(
                f"cannot start {self.num_workers} workers: {error.strerror}. Lower --num-workers."
            ) from error
        return workers


def reply_to(group: EnvGroup, work: Callable[[], dict[int, Any] | None]) -> bytes:
    """Does some `work` on a worker's environments, and returns the message for the trainer."""
    try:
        answers = work() or {}
    except EnvFailure as failure:
        return pickle.dumps(Reply([], {}, failure))
    reply = Reply(group.take_warnings(), answers)
    try:
        return bytes(cloudpickle.dumps(reply)) if any(reply) else DONE
    except Exception as error:
        return pickle.dumps(Reply([], {}, _cannot_be_sent(error)))


def _serve(pipe: Connection, pickled_config: bytes, rows: range, memory: Any) -> None:
    """Is the whole life of a worker."""
    become_worker()
    config = cloudpickle.loads(pickled_config)
    group = EnvGroup(config, rows, config.allocate(lambda num_bytes: memory))
    steps = {STEP: partial(group.step, rows)}
    for message, half in zip(STEP_HALF, halves(config.size), strict=True):
        steps[message] = partial(group.step, _within(rows, half))

    with closing(group), suppress(EOFError, OSError):  # Either means that the trainer is gone.
        pipe.send_bytes(reply_to(group, group.make_envs))
        while True:
            message = pipe.recv_bytes()
            if message in steps:
                reply = reply_to(group, steps[message])
            else:
                request = pickle.loads(message)
                if request == CLOSE:
                    return
                reply = reply_to(group, partial(group.answer, request))
            pipe.send_bytes(reply)


def _cannot_be_sent(error: Exception) -> EnvFailure:
    return EnvFailure(f"an environment's answer cannot leave its worker ({one_line(error)}).")


def _within(rows: range, part: slice) -> range:
    return rows[bisect_left(rows, part.start) : bisect_left(rows, part.stop)]
