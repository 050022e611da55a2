"""The environments that one process steps in turn."""

import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from ..errors import headline, one_line
from ..global_generators import CallersGenerators, GlobalGenerators, may_use_global_generators
from ..runner import EnvRunner
from .interface import VecEnvConfig, VecStep, game_seed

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
        self._calls = out.calls.data  # A memoryview's items are far cheaper than NumPy's.
        self._runners: dict[int, EnvRunner] = {}
        self._headlines: set[str] = set()
        self._new_warnings: list[str] = []
        self._callers_generators = CallersGenerators()
        self._generators = {
            row: GlobalGenerators(game_seed(config.seed, config.first + row, CONSTRUCTOR_GAME))
            for row in (rows if may_use_global_generators(config.env) else ())
        }

    def make_envs(self) -> None:
        """Makes the environments, unless that is done."""
        if not self._runners:
            self._for_each_row(self._make, self._rows)

    def step(self, rows: range) -> None:
        """Plays the actions that `out` holds in `rows`, except where they are idle."""
        began = time.perf_counter()
        actions, idle = self._out.actions.tolist(), self._out.idle.tolist()
        playing = [row for row in rows if not idle[row]]
        self._for_each_row(lambda row: self._runners[row].step(actions[row]), playing)
        self._out.busy_seconds[rows.start : rows.stop : rows.step] = time.perf_counter() - began

    def answer(self, request: Request) -> dict[int, Any]:
        """Returns each runner's answer, by row."""
        if request.method == "start":
            self.make_envs()
        answers = {}

        def ask(row: int) -> None:
            answers[row] = getattr(self._runners[row], request.method)(*request.arguments[row])

        self._for_each_row(ask, list(request.arguments))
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

    def _make(self, row: int) -> None:
        make_runner = self._config.env.runner or EnvRunner
        generators = self._generators.get(row)
        self._runners[row] = make_runner(self._config, self._out, row, self._warn, generators)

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
                raise self._config.failure([row], cause) from error
            finally:
                self._calls[row] += 1
