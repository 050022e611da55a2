"""What ranks do together. Every rank must make the same calls in the same order."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from a2c.devices.machine import usable_cores
from a2c.distributed.place import Place
from a2c.terminal import tell

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class Team:
    """This one is a single process. It needs no torch, which a run imports late."""

    place = Place()
    transport: str | None = None  # Of `add_up`.

    @property
    def leads(self) -> bool:
        """Rank 0 leads. It alone reads and writes files, and talks to the user."""
        return self.place.rank == 0

    def tell(self, message: str) -> None:
        if self.leads:
            tell(message)

    def cores(self) -> int:
        """This rank's share of its machine's."""
        return max(1, usable_cores() // self.place.local_size)

    def any(self, wish: bool) -> bool:
        return any(self.gather(wish))

    def meet(self) -> None:
        self.gather(None)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order. Raises what another rank shares in place of its own."""
        return [value]

    def from_leader(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0, and gives all ranks its result or its fault."""
        return work()

    @contextmanager
    def sharing_faults(self) -> Iterator[None]:
        """A fault that leaves this block is raised on all ranks, from their next `gather`."""
        yield

    def wait_at_most(self, seconds: float | None) -> None:
        """From now on, a rank that is silent for longer counts as lost."""

    def connect(self, device: "torch.device", seconds: float | None) -> None:
        """Prepares `add_up` for tensors on `device`."""

    def add_up(self, tensor: "torch.Tensor") -> None:
        """Sums over the ranks, in place. It hears of no fault, so a `gather` must precede it."""
