"""Replays `act` and `learn` without their Python, from a given update on.

`Recorder` traces a function once for each shape of its arguments, and gives the trace to a back
end: Inductor on a CPU, or graphs on CUDA. What cannot be replayed stays eager.

Compiled code rounds differently. So which calls are replayed depends only on the update's number,
and never on what was ready in time. A seed then repeats its run, and a resume is exact.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from a2c.runtime.seeding import all_generators_kept
from a2c.runtime.tracing import CannotReplay, Trace, trace

# A function with its arguments. It may also have `out`, a named tuple of tensors for it to fill.
Call = partial[Any]
T = TypeVar("T")
# An early start comes after this share of the eager updates, so the shortest runs compile nothing.
EARLY_SHARE = 0.05


class Recording(NamedTuple):
    """A function that is ready to be replayed."""

    # It takes a call's tensors and those of its `out`, and returns what replays that call.
    bind: Callable[[list[Tensor], list[Tensor]], Callable[[], Any]]
    result: Any  # Each replay refills its tensors.


class BackEnd(ABC):
    """Turns traces into recordings. Its methods may raise `CannotReplay`."""

    def prepare(self, trace: Trace) -> object:  # noqa: B027
        """Takes a trace like one that `record` will be given later."""

    def work(self, until: Callable[[], bool]) -> bool:
        """Works on the prepared traces, and returns whether they are done before `until()`."""
        return True

    @abstractmethod
    def record(self, call: Call, trace: Trace) -> Recording:
        """Returns the recording of a call, without changing any tensor."""

    def close(self) -> None:  # noqa: B027
        """Stops any work."""


@dataclass
class Recorder:
    """Switches functions to their recordings at `first_update`, if that is not None.

    `flag` is what its notes begin with, and `say` prints them. With `starts_early`, the back end
    works beside the eager updates. That needs a free core, or it would slow them by more.
    """

    back_end: BackEnd
    device: torch.device
    first_update: int | None
    flag: str
    say: Callable[[str], None]
    starts_early: bool = False

    def __post_init__(self) -> None:
        self._is_tracing = self._is_replaying = False
        self._lists: list[tuple[str, list[Any], slice]] = []
        self._prepared: set[Hashable] = set()
        self._recordings: dict[Hashable, Recording | None] = {}
        self._reasons: set[str] = set()
        self._eager: list[tuple[str, str]] = []

    def add_calls(self, name: str, calls: list[Any], which: slice = slice(None)) -> None:
        """At the switch, replays take the place of `calls[which]`, which run in inference mode."""
        self._lists.append((name, calls, which))

    def wrap(
        self, name: str, function: Callable[..., Any], variant: Callable[[], Hashable]
    ) -> Callable[..., Any]:
        """Returns `function` as it is replayed after the switch.

        Its result is then valid until the next call. `variant` must return all that decides its
        operations, apart from its arguments.
        """

        def wrapped(*args: Any) -> Any:
            if not self._is_tracing:
                return function(*args)
            call = partial(function, *args)
            key = _key(call), variant()
            if not self._is_replaying:
                self._prepare(name, key, call)
                return call()
            recording = self._record(name, key, call)
            if recording is None:
                return call()
            recording.bind(*tensors_of(call))()
            return recording.result

        return wrapped

    def leave_eager(self, name: str, why: str) -> None:
        """Notes a function that is not to be recorded, to say so at the switch."""
        self._eager.append((name, why))

    def before_update(self, update: int, should_stop: Callable[[], bool]) -> None:
        """Makes the switch when it is due. If `should_stop` ends the wait, no update may follow."""
        if self._is_replaying or self.first_update is None:
            return
        start = EARLY_SHARE * self.first_update if self.starts_early else self.first_update - 1
        if not self._is_tracing and update >= start:
            self._is_tracing = True
            with torch.inference_mode():
                for name, calls, which in self._lists:
                    for call in calls[which]:
                        self._prepare(name, _key(call), call)
        if update < self.first_update:
            self.back_end.work(until=lambda: True)
        elif self.back_end.work(until=should_stop):
            self._switch()

    @torch.inference_mode()
    def _switch(self) -> None:
        self._is_replaying = True
        for name, calls, which in self._lists:
            for index in range(len(calls))[which]:
                recording = self._record(name, _key(calls[index]), calls[index])
                if recording:
                    calls[index] = recording.bind(*tensors_of(calls[index]))
        for name, why in self._eager:
            self._say_once(name, why)

    def _prepare(self, name: str, key: Hashable, call: Call) -> None:
        if key not in self._prepared:
            self._prepared.add(key)
            self._with_trace(name, call, self.back_end.prepare)

    def _record(self, name: str, key: Hashable, call: Call) -> Recording | None:
        """Traces anew, since eager calls have replaced what the earlier trace left behind."""
        if key not in self._recordings:
            record = partial(self.back_end.record, call)
            self._recordings[key] = self._with_trace(name, call, record)
        return self._recordings[key]

    def _with_trace(self, name: str, call: Call, use: Callable[[Trace], T]) -> T | None:
        arguments, outputs = tensors_of(call)
        try:
            with all_generators_kept(self.device):
                return use(trace(call, arguments + outputs))
        except CannotReplay as error:
            self._say_once(name, str(error))
            return None

    def _say_once(self, name: str, why: str) -> None:
        if why not in self._reasons:
            self._reasons.add(why)
            self.say(f"{self.flag} leaves {name} eager, because {why}.")


def tensors_of(call: Call) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the tensors among a call's arguments, and those in its `out`."""
    outputs = call.keywords.get("out", ())
    return [x for x in call.args if isinstance(x, Tensor)], [x for x in outputs if x is not None]


def _key(call: Call) -> Hashable:
    """Calls with the same key differ only in the contents of their tensors."""
    values = call.func, *call.args, *call.keywords.get("out", ())
    return tuple([(x.shape, x.stride()) if isinstance(x, Tensor) else x for x in values])
