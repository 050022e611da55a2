"""The environments that one process steps in turn."""

import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from ..errors import headline, one_line
from ..global_generators import (
    CallersGenerators,
    GlobalGenerators,
    may_use_global_generators,
)
from ..runner import EnvRunner, ResumePoint, game_seed
from .protocol import ResumePoints, VecEnvSpec
from .step import VecStep

# An environment's constructor is seeded as if it were a game that no run reaches.
CONSTRUCTOR_GAME = 2**63


class Call(NamedTuple):
    """A method of the runners, and its arguments, each of which is indexed by row."""

    method: str
    arguments: Sequence[Any] = ()

    def only(self, rows: range) -> "Call":
        """Leaves out the arguments of other rows, which a worker has no use for."""
        return Call(self.method, [{row: each[row] for row in rows} for each in self.arguments])


class EnvGroup:
    """Steps the environments in `rows`, each of which writes into its row of `out`."""

    def __init__(self, vec_spec: VecEnvSpec, rows: range, out: VecStep) -> None:
        self._vec_spec, self._rows, self._out = vec_spec, rows, out
        self._calls = out.calls.data  # A memoryview's items are far cheaper than NumPy's.
        self._runners: dict[int, EnvRunner] = {}
        self._warnings: dict[str, str] = {}  # By headline.
        self._num_taken = 0
        self._callers_generators = CallersGenerators()
        self._generators = {
            row: GlobalGenerators(game_seed(vec_spec.seed, vec_spec.first + row, CONSTRUCTOR_GAME))
            for row in (rows if may_use_global_generators(vec_spec.spec) else ())
        }

    def prepare(self) -> None:
        """Makes the environments, unless that is done."""
        if not self._runners:
            self._for_each_row(self._make, self._rows)

    def start(self, resume_points: ResumePoints | Mapping[int, ResumePoint | None]) -> None:
        """Rebuilds this group's games. `resume_points` is indexed by row."""
        self.prepare()
        points = {row: point for row in self._rows if (point := resume_points[row])}
        self._for_each_row(lambda row: self._rebuild(row, points[row]), list(points))

    def step(self, rows: range | None = None) -> None:
        """Plays the actions that `out` holds in `rows`, or in all, except where they are idle."""
        rows = self._rows if rows is None else rows
        began, actions = time.perf_counter(), self._out.actions.tolist()
        idle = self._out.idle.tolist()
        playing = [row for row in rows if not idle[row]]
        self._for_each_row(lambda row: self._runners[row].step(actions[row]), playing)
        where = slice(rows.start, rows.stop, rows.step)
        self._out.busy_seconds[where] = time.perf_counter() - began

    def take_warnings(self) -> list[str]:
        """Returns the warnings that are new since the last call."""
        if len(self._warnings) == self._num_taken:
            return []
        new, self._num_taken = list(self._warnings.values())[self._num_taken :], len(self._warnings)
        return new

    def call(self, call: Call) -> dict[int, Any]:
        """Returns each runner's answer, by row."""
        answers: dict[int, Any] = {}

        def ask(row: int) -> None:
            method = getattr(self._runners[row], call.method)
            answers[row] = method(*(each[row] for each in call.arguments))

        self._for_each_row(ask, self._rows)
        return answers

    def close(self) -> None:
        """Closes every environment."""
        with self._callers_generators:
            for row, runner in self._runners.items():
                self._calls[row] += 1 + self._calls[row] % 2  # It is still odd after a fault.
                # An error here must not hide why an environment broke.
                with suppress(Exception, SystemExit), self._generators.get(row, nullcontext()):
                    runner.env.close()
                self._calls[row] += 1

    def _warn(self, warning: str) -> None:
        self._warnings.setdefault(headline(warning), warning)

    def _make(self, row: int) -> None:
        vec_spec = self._vec_spec
        self._runners[row] = (vec_spec.spec.runner or EnvRunner)(
            vec_spec.spec,
            vec_spec.seed,
            vec_spec.first + row,
            self._out,
            row,
            self._warn,
            self._generators.get(row),
            vec_spec.spaces,
        )

    def _rebuild(self, row: int, resume_point: ResumePoint) -> None:
        self._runners[row].start(resume_point)
        for action in () if resume_point.actions is None else resume_point.actions.tolist():
            self._calls[row] += 2  # Still busy, but not hung.
            try:
                self._runners[row].step(action, rebuilding=True)
            except MemoryError:
                raise
            except Exception:
                # The game went another way, where the move is illegal. No saved game matches -1.
                self._out.game_over[row], self._out.lengths[row] = False, -1
                return

    def _for_each_row(self, call: Callable[[int], None], rows: Sequence[int]) -> None:
        if not self._generators:
            self._call_in_turn(call, rows)
            return

        def with_own_generators(row: int) -> None:
            with self._generators[row]:
                call(row)

        with self._callers_generators:
            self._call_in_turn(with_own_generators, rows)

    def _call_in_turn(self, call: Callable[[int], None], rows: Sequence[int]) -> None:
        for row in rows:
            self._calls[row] += 1
            try:
                call(row)
            except (Exception, SystemExit) as error:
                cause = f"raised {one_line(error)}\n{traceback.format_exc().rstrip()}"
                raise self._vec_spec.failure([row], cause) from error
            self._calls[row] += 1
