"""Callbacks: the user's code that watches a run, and may stop it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from a2c.distributed.communicator import Communicator
from a2c.errors import UsageError, as_our_errors
from a2c.metrics.logger import Row

if TYPE_CHECKING:
    from a2c.agent import Agent
    from a2c.envs.vector.interface import VecEnv


class TrainingEnvs:
    """The environments that a run trains in, as its callbacks see them."""

    def __init__(self, envs: "VecEnv") -> None:
        self._envs, self.num_envs = envs, envs.num_envs
        self._calls: list[tuple[str, tuple[Any, ...], dict[str, Any]]] = []

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every environment or of its wrappers, and returns their results.

        With several ranks, the results are those of rank 0, and the others make the same call
        before their next step. `RunError` is raised if an environment raises.
        """
        with as_our_errors():
            results = self._envs.call(name, *args, **kwargs)
        self._calls.append((name, args, kwargs))
        return results


class Callback:
    """A base class for watching a run. Override any of its hooks, and pass it to `a2c.train`.

    A hook stops the run by returning False or by calling `stop`. If it raises, the run is saved
    first. With several ranks, only rank 0 calls the hooks.
    """

    agent: "Agent"  # The agent in training, with its current weights. It is set for `on_start`.
    envs: TrainingEnvs  # So is this, for a curriculum: `self.envs.call("set_level", 2)`.
    _wants_stop = False

    def stop(self) -> None:
        """Asks the run to save and stop once the current update is done."""
        self._wants_stop = True

    def on_start(self) -> object:
        """Is called before the first update of a new or a resumed run."""
        return None

    def on_log(self, row: Row) -> object:
        """Is called with each row of progress.jsonl."""
        return None

    def on_episode(self, episode: Row) -> object:
        """Is called for each whole game, with its `score` and `length`, and any `--info-keys`."""
        return None

    def on_evaluation(self, result: Row) -> object:
        """Is called with each row of evaluations.jsonl, under --eval-interval."""
        return None

    def on_end(self) -> object:
        """Is called last, when the run has finished, been stopped or failed."""
        return None


class _FunctionCallback(Callback):
    def __init__(self, function: Callable[[Row], object]) -> None:
        self._function = function

    def on_log(self, row: Row) -> object:
        return None if self._wants_stop else self._function(row)


class CallbackList:
    """Passes the logger's events on to the callbacks. What one raises waits in `error`."""

    def __init__(self, given: Any = None) -> None:
        """`given` is a `Callback`, a function of a log row, a list of those, or None."""
        items = given if isinstance(given, list | tuple) else [given]
        self.callbacks = [_as_callback(item) for item in items if item is not None]
        self.error: BaseException | None = None
        hooks = (getattr(each.on_episode, "__func__", None) for each in self.callbacks)
        self.wants_games = any(hook is not Callback.on_episode for hook in hooks)

    @property
    def wants_stop(self) -> bool:
        return self.error is not None or any(each._wants_stop for each in self.callbacks)

    @contextmanager
    def running(self, agent: "Agent", envs: "VecEnv", comm: Communicator) -> Iterator[None]:
        """Calls `on_start` before the block and `on_end` after it, on rank 0."""
        self._envs, self._comm = TrainingEnvs(envs), comm
        self._any_rank_has_callbacks = comm.any(bool(self.callbacks))
        for callback in self.callbacks:
            callback.agent, callback.envs, callback._wants_stop = agent, self._envs, False
        if comm.is_main:
            self._call("on_start")
        try:
            yield
        finally:
            if comm.is_main:
                self._call("on_end")

    def repeat_calls_on_other_ranks(self) -> None:
        """Has the other ranks make rank 0's calls to `envs`. Every rank must call this."""
        if self._any_rank_has_callbacks:
            calls = self._comm.broadcast(lambda: self._envs._calls)
            for name, args, kwargs in () if self._comm.is_main else calls:
                self._envs.call(name, *args, **kwargs)
            self._envs._calls = []

    def write(self, step: int, metrics: Row) -> None:
        self._call("on_log", metrics)

    def write_game(self, game: Row) -> None:
        self._call("on_episode", game)

    def write_evaluation(self, row: Row) -> None:
        self._call("on_evaluation", row)

    def _call(self, hook: str, *rows: Row) -> None:
        for callback in self.callbacks:
            if self.error is None or hook == "on_end":
                try:
                    verdict = getattr(callback, hook)(*map(dict, rows))
                    callback._wants_stop |= verdict is False or verdict is np.False_
                except BaseException as error:
                    self.error = self.error or error


def _as_callback(given: Any) -> Callback:
    if callable(given) and not isinstance(given, type | Callback):
        return _FunctionCallback(given)
    if hasattr(given, "_on_step") or hasattr(given, "on_step"):
        raise UsageError(
            f"{type(given).__name__} has Stable-Baselines3's on_step, which is never called here. "
            "Subclass a2c.Callback, and use on_log, on_episode or on_evaluation."
        )
    if isinstance(given, Callback):
        return given
    if isinstance(given, type) and issubclass(given, Callback):
        raise UsageError(f"callback must be an instance. Write {given.__name__}().")
    raise UsageError(
        f"callback must be a function or an a2c.Callback, not a {type(given).__name__}."
    )
