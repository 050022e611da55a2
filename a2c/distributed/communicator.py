"""The collective operations of ranks. Every rank must make the same calls in the same order."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from a2c.errors import UsageError
from a2c.runtime.process import usable_cores
from a2c.runtime.terminal import log_info, log_progress

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass(frozen=True)
class RankInfo:
    """This process's rank among `size`, and among the `local_size` ranks of its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> "RankInfo":
        """Reads torchrun's environment variables. Without them, the process is alone."""
        size = _number("WORLD_SIZE", 1) if "RANK" in os.environ else 1
        if size <= 1:
            return cls()
        rank = _number("RANK", 0)
        if rank >= size:
            raise UsageError(f"RANK is {rank}, and must be below WORLD_SIZE, which is {size}.")
        return cls(rank, size, _number("LOCAL_RANK", 0), max(1, _number("LOCAL_WORLD_SIZE", 1)))

    def rows(self, total: int) -> range:
        """Returns which of `total` environments this rank steps."""
        return range(total * self.rank // self.size, total * (self.rank + 1) // self.size)


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal():
        raise UsageError(f"{variable} must be a whole number, not {text!r}. torchrun sets it.")
    return int(text)


class Communicator:
    """The collective operations of a run. This base class is for a single process.

    It needs no torch, which a run imports late. `ProcessGroup` is the class for several ranks.
    """

    rank_info = RankInfo()
    transport: str | None = None  # The back end of `all_reduce`, if there are several ranks.

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which alone reads and writes files and talks to the user."""
        return self.rank_info.rank == 0

    def log_info(self, message: str) -> None:
        if self.is_main:
            log_info(message)

    def log_progress(self, message: str) -> None:
        if self.is_main:
            log_progress(message)

    def cores(self) -> int:
        """Returns this rank's share of its machine's cores."""
        return max(1, usable_cores() // self.rank_info.local_size)

    def any(self, flag: bool) -> bool:
        return any(self.all_gather_object(flag))

    def barrier(self) -> None:
        self.all_gather_object(None)

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's value, in order, or raises the error that another rank shares."""
        return [value]

    def broadcast(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives all ranks its result or its error."""
        return work()

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Raises an error from this block on the other ranks too, at their next gather."""
        yield

    def set_timeout(self, seconds: float | None) -> None:
        """Counts a rank as lost, from now on, if it is silent for longer than `seconds`."""

    def connect(self, device: "torch.device", seconds: float | None) -> None:
        """Prepares `all_reduce` for tensors on `device`, with a timeout of `seconds`."""

    def all_reduce(self, tensor: "torch.Tensor") -> None:
        """Sums `tensor` over the ranks, in place.

        It does not receive other ranks' errors, so `all_gather_object` must come before it.
        """
