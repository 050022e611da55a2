"""One rank's part of the environments, and sums over all parts."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from a2c.distributed.communicator import Communicator


class Shard:
    """This rank's environments: `size` of them, which are the `rows` of all ranks' `total`.

    For a single process, every method returns what it is given.
    """

    def __init__(self, comm: Communicator, total: int) -> None:
        rows = comm.rank_info.rows(total)
        self.comm = comm
        self.total = total
        self.size = len(rows)
        self.rows = slice(rows.start, rows.stop)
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
        if self.is_whole:
            return tensors
        flat = self.average(torch.cat([tensor.flatten() for tensor in tensors]))
        pieces = flat.split([tensor.numel() for tensor in tensors])
        return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]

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
            flat = torch.cat([buffer.flatten() for buffer in buffers])
            if not self.comm.is_main:
                flat.zero_()
            self.comm.all_reduce(flat)
            for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(part.view(buffer.shape))

    def all_gather(self, part: Any, axis: int = 0) -> Any:
        """Concatenates all ranks' lists, arrays or tensors on the CPU, or each entry of a dict."""
        if self.is_whole:
            return part
        return _concatenate(self.comm.all_gather_object(_on_host(part)), axis)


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
