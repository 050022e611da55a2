"""The communicator for several ranks, built on torch.distributed."""

import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from a2c.distributed.communicator import Communicator, RankInfo, T
from a2c.envs.errors import EnvFailure, EnvSetupError, one_line
from a2c.envs.vector.workers import environ_default
from a2c.errors import RunError, UsageError, is_out_of_memory

NO_TIMEOUT = timedelta(days=7)  # torch.distributed needs some limit.
BLOCKING_WAIT = "TORCH_NCCL_BLOCKING_WAIT"
SHARED_ERRORS = (UsageError, RunError, EnvSetupError, EnvFailure)
POLL_SECONDS = 0.02
MAX_WAIT_SECONDS = 1800


@contextmanager
def join_process_group(
    rank_info: RankInfo, should_stop: Callable[[], bool]
) -> Iterator[Communicator]:
    """Connects to the other ranks, and disconnects at the end of the block.

    If the caller has already initialised torch.distributed, its group is used and left as it was.
    `should_stop` is polled while the other ranks are awaited.
    """
    is_ours = not dist.is_initialized()
    try:
        if is_ours:
            store = fresh_store(rank_info, should_stop)
            dist.init_process_group(
                "gloo", store=store, rank=rank_info.rank, world_size=rank_info.size
            )
        comm = ProcessGroup(rank_info, dist.new_group(backend="gloo", timeout=NO_TIMEOUT))
    except RuntimeError as error:
        raise RunError(
            f"the ranks could not connect ({one_line(error)}). Between machines, set "
            "GLOO_SOCKET_IFNAME to the network interface that joins them."
        ) from error
    try:
        with comm.sharing_errors():
            yield comm
    except BaseException:
        comm.abort()
        raise
    finally:
        comm.close()
        if is_ours:
            dist.destroy_process_group()


@dataclass(frozen=True)
class _SharedError:
    """What a rank that has failed sends to a gather, in place of its value."""

    error: Exception


class ProcessGroup(Communicator):
    """Sends Python objects over gloo, so that no GPU waits, and tensors over NCCL where it can."""

    def __init__(self, rank_info: RankInfo, gloo_group: Any) -> None:
        self.rank_info = rank_info
        self.transport = "gloo"
        self._gloo = gloo_group
        self._nccl: Any = None
        self._has_failed = False

    def all_gather_object(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.rank_info.size
        with self._reporting_lost_ranks():
            dist.all_gather_object(values, value, group=self._gloo)
        for each in values:
            if isinstance(each, _SharedError):
                self._has_failed = True
                raise each.error
        return values

    def broadcast(self, work: Callable[[], T]) -> T:
        with self.sharing_errors():
            objects: list[Any] = [work() if self.is_main else None]
        self.barrier()
        with self._reporting_lost_ranks():
            dist.broadcast_object_list(objects, src=0, group=self._gloo)
        result: T = objects[0]
        return result

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except SHARED_ERRORS as error:
            if not self._has_failed:
                self.all_gather_object(_SharedError(error))
            raise

    def set_timeout(self, seconds: float | None) -> None:
        self._gloo.set_timeout(_as_timeout(seconds))

    def connect(self, device: torch.device, seconds: float | None) -> None:
        gpu = None
        if device.type == "cuda" and dist.is_nccl_available():
            gpu = socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)
        gpus = self.all_gather_object(gpu)
        if None not in gpus and len(set(gpus)) == len(gpus):  # NCCL refuses a shared GPU.
            # By default, NCCL's watchdog thread aborts the process before it can say what happened.
            with self._reporting_lost_ranks(), environ_default(BLOCKING_WAIT, "1"):
                self._nccl = dist.new_group(backend="nccl", timeout=_as_timeout(seconds))
            self.transport = "NCCL"

    def all_reduce(self, tensor: torch.Tensor) -> None:
        with self._reporting_lost_ranks():
            if self._nccl is not None:
                # NCCL reports a timeout or an error only from an explicit `wait`.
                dist.all_reduce(tensor, group=self._nccl, async_op=True).wait()
            else:
                on_host = tensor.cpu()
                dist.all_reduce(on_host, group=self._gloo)
                tensor.copy_(on_host)

    def abort(self) -> None:
        """Stops NCCL at once. Its orderly end would wait for a sum that a dead rank never joins."""
        if self._nccl is not None:
            self._nccl.abort()

    def close(self) -> None:
        """Leaves the group. Any rank that still waits for this one gets an error."""
        for group in (self._gloo, self._nccl):
            if group is not None:
                dist.destroy_process_group(group)
        self._gloo = self._nccl = None  # Only this closes the sockets, which tells the others.

    @contextmanager
    def _reporting_lost_ranks(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self._has_failed = True
            if is_out_of_memory(error):
                raise
            raise RunError(
                "lost contact with another rank, which died, or was silent for twice "
                "--env-timeout. If it was only slow, raise that. The last checkpoint is intact. "
                f"({one_line(error)[:200]})"
            ) from error


def _as_timeout(seconds: float | None) -> timedelta:
    if not seconds:
        return NO_TIMEOUT
    return timedelta(seconds=min(seconds, NO_TIMEOUT.total_seconds()))


def fresh_store(rank_info: RankInfo, should_stop: Callable[[], bool]) -> Store:
    """Returns a part of torchrun's store that no earlier attempt has used.

    The store outlives a restart, and then still holds the addresses of dead ranks. The number of
    restarts cannot serve as a prefix, since machines can disagree on it. So each rank posts a
    random name, and rank 0 answers each with its own random name, which becomes the prefix.
    """
    try:
        store, _, _ = next(rendezvous("env://", rank_info.rank, rank_info.size))
    except ValueError as error:
        raise UsageError(
            "RANK and WORLD_SIZE are set, and MASTER_ADDR or MASTER_PORT is missing or wrong. "
            "Start the ranks with torchrun, or set WORLD_SIZE=1 to train alone."
        ) from error
    store = PrefixStore("a2c", store)
    name = secrets.token_hex(8)
    deadline = time.monotonic() + MAX_WAIT_SECONDS

    def pause() -> None:
        if should_stop():
            raise KeyboardInterrupt
        if time.monotonic() > deadline:
            raise RuntimeError(f"not all ranks arrived within {MAX_WAIT_SECONDS} s")
        time.sleep(POLL_SECONDS)

    if rank_info.rank == 0:
        while store.add(f"present/{name}", 0) < rank_info.size - 1:
            for key in (f"name/{rank}" for rank in range(1, rank_info.size)):
                if store.check([key]):
                    store.set(f"answer/{store.get(key).decode()}", name)
            pause()
    else:
        store.set(f"name/{rank_info.rank}", name)
        while not store.check([f"answer/{name}"]):
            pause()
        name = store.get(f"answer/{name}").decode()
        store.add(f"present/{name}", 1)
    return PrefixStore(name, store)
