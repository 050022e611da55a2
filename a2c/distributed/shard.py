"""One rank's part of the environments, and its link to the others through torch.distributed."""

import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from a2c.distributed.communicator import Communicator, RankInfo, T
from a2c.envs.errors import EnvFailure, EnvSetupError, one_line
from a2c.envs.vector.workers import environ_default
from a2c.errors import RunError, UsageError, is_out_of_memory

MAX_TIMEOUT_SECONDS = 7 * 24 * 3600  # torch.distributed needs some limit.
MAX_WAIT_SECONDS = 1800  # For all ranks to start.
POLL_SECONDS = 0.02


class Shard:
    """This rank's environments: `size` of them, which are the `rows` of all ranks' `total`.

    For a single process, every method returns what it is given.
    """

    def __init__(self, comm: Communicator, total: int) -> None:
        self.comm, self.total = comm, total
        rows = comm.rank_info.rows(total)
        self.rows, self.size = slice(rows.start, rows.stop), len(rows)
        self.share = self.size / total
        self.is_whole = self.size == total

    def sum(self, tensor: Tensor) -> Tensor:
        """Turns a sum over this rank's environments into the sum over all, in place."""
        self.comm.all_reduce(tensor)
        return tensor

    def average(self, tensor: Tensor) -> Tensor:
        """Turns a mean over this rank's environments into the mean over all, in place."""
        if not self.is_whole:
            self.comm.all_reduce(tensor.mul_(self.share))
        return tensor

    def average_each(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns what `average` would for each tensor, with one all-reduce for them all."""
        return tensors if self.is_whole else _as_one(tensors, self.average)

    def widen(self, steps: Tensor) -> Tensor:
        """Gathers this rank's [T, n, ...] into all ranks' [T, N, ...], and keeps its gradient.

        This is for a loss that is not a mean over steps, such as the rank penalty. Each rank
        differentiates through its own part. The ranks' gradients are later averaged where they
        should be summed, so this part's gradient is divided by `share`.
        """
        if self.is_whole:
            return steps
        wide = steps.new_zeros(len(steps), self.total, *steps.shape[2:])
        wide[:, self.rows] = steps.detach()
        self.comm.all_reduce(wide)
        wide[:, self.rows] += (steps - steps.detach()) / self.share
        return wide

    def broadcast_buffers(self, modules: Sequence[nn.Module]) -> None:
        """Gives all ranks rank 0's saved buffers of these modules, as torch's DDP does."""
        if self.is_whole:
            return
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for module in modules:
            saved = module.state_dict().keys()
            for name, buffer in module.named_buffers():
                if name in saved and not buffer.is_sparse:
                    by_dtype.setdefault(buffer.dtype, []).append(buffer)
        for buffers in by_dtype.values():
            sums = _as_one(buffers, lambda x: self.sum(x if self.comm.is_main else x.zero_()))
            for buffer, value in zip(buffers, sums, strict=True):
                buffer.copy_(value)

    def all_gather(self, part: Any, axis: int = 0) -> Any:
        """Concatenates all ranks' lists, arrays or tensors on the CPU, or each entry of a dict."""
        if self.is_whole:
            return part
        return _concatenate(self.comm.all_gather_object(_on_host(part)), axis)


def _as_one(tensors: list[Tensor], reduce: Callable[[Tensor], Tensor]) -> list[Tensor]:
    flat = reduce(torch.cat([tensor.flatten() for tensor in tensors]))
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def _on_host(part: Any) -> Any:
    if isinstance(part, dict):
        return {key: _on_host(value) for key, value in part.items()}
    return part.detach().to("cpu", copy=True) if isinstance(part, Tensor) else part


def _concatenate(parts: list[Any], axis: int) -> Any:
    match parts[0]:
        case dict(keys):
            return {key: _concatenate([part[key] for part in parts], axis) for key in keys}
        case list():
            return list(chain(*parts))
        case Tensor():
            return torch.cat(parts, axis)
    return np.concatenate(parts, axis)


@contextmanager
def join_process_group(info: RankInfo, should_stop: Callable[[], bool]) -> Iterator[Communicator]:
    """Connects to the other ranks, and disconnects at the end of the block.

    If the caller has already initialised torch.distributed, its group is used and left as it was.
    `should_stop` is polled while the other ranks are awaited.
    """
    is_ours = not dist.is_initialized()
    try:
        if is_ours:
            store = _fresh_store(info, should_stop)
            dist.init_process_group("gloo", store=store, rank=info.rank, world_size=info.size)
        comm = ProcessGroup(info)
    except RuntimeError as error:
        advice = (
            "torch for Windows lacks libuv, which torchrun needs, so start the ranks in WSL."
            if sys.platform == "win32"
            else "Between machines, set GLOO_SOCKET_IFNAME to the network interface that joins "
            "them."
        )
        raise RunError(f"the ranks could not connect ({one_line(error)}). {advice}") from error
    try:
        with comm.sharing_errors():
            yield comm
    except BaseException:
        if comm._nccl is not None:  # An orderly end would wait for a dead rank.
            comm._nccl.abort()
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

    def __init__(self, rank_info: RankInfo) -> None:
        self.rank_info, self.transport = rank_info, "gloo"
        self._gloo = dist.new_group(backend="gloo", timeout=_as_timeout(None))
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
        except (UsageError, RunError, EnvSetupError, EnvFailure) as error:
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
            with self._reporting_lost_ranks(), environ_default("TORCH_NCCL_BLOCKING_WAIT", "1"):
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
    return timedelta(seconds=min(seconds or MAX_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS))


def _fresh_store(rank_info: RankInfo, should_stop: Callable[[], bool]) -> Store:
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
