"""The device and the threads that torch computes with, and copies to that device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c.envs.errors import one_line
from a2c.errors import UsageError
from a2c.runtime.process import usable_cores
from a2c.runtime.terminal import log_info

# Batches are small, so further threads spend longer waiting for each other than computing.
MAX_THREADS = 8
# Below this many multiplications in a forward pass over the batch, one thread is fastest.
MIN_WORK_FOR_THREADS = 20e6


def choose_device(name: str, no_cuda: bool, local_rank: int | None = None) -> torch.device:
    """Returns the device that --device (`name`) and --no-cuda ask for, once a kernel has run on it.

    If that fails, "auto" warns and gives the CPU, and a named device raises a `UsageError`. The
    ranks of a machine take its GPUs in turn, by `local_rank`, unless `name` has an index.
    """
    if no_cuda or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if name != "auto" and not is_present(device):
        raise UsageError(
            f"torch finds no {device} on this machine. Use --device auto or cpu, or install a "
            "build of torch for your GPU from pytorch.org."
        )
    if device.type == "cuda" and device.index is None and local_rank is not None:
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
    try:  # torch also lists GPUs that its build or the driver cannot serve.
        if device.type != "cpu":
            torch.ones(1, device=device).add(1).item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        problem = (
            f"torch cannot compute on {device} ({one_line(error)[:150]}). Check that the GPU is "
            "free, and that the driver and this build of torch support it."
        )
        if name != "auto":
            raise UsageError(f"{problem} To train without it, use --device cpu.") from error
        log_info(f"Warning: {problem} This run uses the CPU.")
        return torch.device("cpu")
    return device


def check_bfloat16(device: torch.device) -> None:
    """Refuses --amp where it would only be slower. `device` must be the current one."""
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise UsageError(
            f"--amp computes in bfloat16, which the {torch.cuda.get_device_name(device)} only "
            "emulates, so it would be slower. Use --no-amp."
        )


def is_present(device: torch.device | str) -> bool:
    """Returns whether this machine has the device. It may still be unable to run torch."""
    device = torch.device(device)
    count: int = getattr(torch, device.type).device_count()
    return (device.index or 0) < count


def using_device(device: torch.device) -> AbstractContextManager[None]:
    """Makes `device` the current GPU inside the block. Streams, pinned memory and NCCL use that."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def choose_threads(
    device: torch.device,
    network: str | None,
    hidden_size: int,
    batch_size: int,
    cores: int | None = None,
) -> int:
    """Returns the number of torch threads to use where --num-threads is not given.

    The count decides the order of sums, and so the exact weights. That is why it does not depend
    on --num-workers.
    """
    is_light = network == "mlp" and batch_size * hidden_size**2 < MIN_WORK_FOR_THREADS
    return 1 if is_light or device.type != "cpu" else min(cores or usable_cores(), MAX_THREADS)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Makes torch compute with `count` threads inside the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def wait_for(device: torch.device) -> None:
    """Returns when the device has finished all the work that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def pinned(memory: Any, device: torch.device) -> Iterator[None]:
    """Pins the bytes of `memory` inside the block, if `device` is a CUDA device that allows it."""
    if device.type != "cuda":
        yield
        return
    block = np.frombuffer(memory, np.uint8)
    runtime = torch.cuda.cudart()
    is_pinned = int(runtime.cudaHostRegister(block.ctypes.data, block.nbytes, 0)) == 0
    if not is_pinned:
        with suppress(RuntimeError):  # CUDA keeps the error for the next kernel to report.
            torch.ones(1, device=device)
    try:
        yield
    finally:
        if is_pinned:
            with suppress(RuntimeError):  # A broken GPU has raised its error already.
                wait_for(device)
            runtime.cudaHostUnregister(block.ctypes.data)


def upload(array: np.ndarray | Tensor, out: Tensor) -> Tensor:
    """Copies `array` into `out` without waiting for the device, and returns `out`.

    The caller may overwrite the array at once, unless it is `pinned`: CUDA reads that later.
    """
    if not isinstance(array, np.ndarray):
        return out.copy_(array)
    is_shared = out.device.type in ("cpu", "mps")
    return out.copy_(torch.from_numpy(array).to(out.dtype), non_blocking=not is_shared)


def uploader(out: Tensor) -> Callable[[np.ndarray | Tensor], Any]:
    """Returns a function that does as `upload`. On a CPU, it is ten times as fast for few rows."""
    if not out.is_cpu:
        return partial(upload, out=out)
    view = out.numpy()

    def write(array: np.ndarray | Tensor) -> None:
        if isinstance(array, np.ndarray):
            view[...] = array
        else:
            out.copy_(array)

    return write


def on_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Returns a copy of `array` as a new tensor on `device`."""
    if not isinstance(array, np.ndarray):
        return array.to(device, copy=True)
    dtype = getattr(torch, array.dtype.name)
    return upload(array, torch.empty(array.shape, dtype=dtype, device=device))
