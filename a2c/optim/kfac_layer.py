"""K-FAC's statistics for one linear or convolutional layer, and its part of the natural gradient.

A layer's Fisher matrix is taken as the Kronecker product of A, the mean outer product of its
inputs, and G, that of the gradients at its outputs (Martens and Grosse 2015). In a convolution
every patch is an input, and G is summed over the patches of an image (Grosse and Martens 2016).
"""

from math import ceil, gcd
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from a2c.distributed.shard import Shard
from a2c.networks.layers import Conv
from a2c.optim.optimizers import SMALLEST_COMPONENT, drop_negligible
from a2c.runtime.cpu import for_solver, times_transposed
from a2c.runtime.devices import on_device

DAMPING = 0.01
# A convolution's A comes from about this many patches. All of them would cost more than the update.
MOST_PATCHES = 8192


class KfacLayer:
    """A weight and its bias, treated as one matrix whose last column sees an input of 1.

    `grads` and `naturals` are views of the gradient and the natural gradient: [outputs, inputs]
    for the weight, and then [outputs, 1] for the bias if that is trained. `state` holds A and G as
    "a" and "g", with their eigenvectors and eigenvalues. `new_factors` are the latest rollout's.
    """

    def __init__(
        self,
        module: nn.Linear | nn.Conv2d,
        shard: Shard,
        grads: list[Tensor],
        naturals: list[Tensor],
    ) -> None:
        self._module, self._shard, self._grads, self._naturals = module, shard, grads, naturals
        # The input and output of each call since the last update. An LSTM makes one at every step.
        self.calls: list[tuple[Tensor, Tensor]] = []
        module.register_forward_hook(_CallRecorder(self.calls), with_kwargs=True)
        self._widths = [part.shape[1] for part in grads]
        self.state: dict[str, Tensor] = {}
        for side, size in (("a", sum(self._widths)), ("g", len(grads[0]))):
            self.state[side] = grads[0].new_zeros(size, size)
            self.state[f"{side}_vectors"] = grads[0].new_zeros(size, size)
            self.state[f"{side}_values"] = grads[0].new_zeros(size)
        self.new_factors = [torch.zeros_like(self.state[side]) for side in "ag"]
        self._turns: dict[tuple[int, int], tuple[Tensor, ...]] = {}

    def factors(
        self, output_grads: list[Tensor | None], steps: int, update: Tensor
    ) -> list[Tensor]:
        """Returns this rank's A and G for a rollout of `steps` steps, and forgets the calls.

        `output_grads` has the log-likelihood's gradient at the output of each call. It is None
        for a call that the policy had no part in, such as an objective's, which does not count.
        """
        dtype = self.state["a"].dtype
        input_rows, grad_rows = [], []
        count: Tensor | int = 0
        for (given, _), grad in zip(self.calls, output_grads, strict=True):
            if grad is None or not grad.numel():
                continue
            given, grad = given.to(dtype), grad.to(dtype)
            rows: Tensor | int
            if isinstance(self._module, nn.Conv2d):
                grad = grad.movedim(-3, -1)
                given, rows = self._some_patches(self._module, given, grad, steps, update)
            else:
                given, rows = self._with_ones(given), given[..., 0].numel()
            input_rows.append(given.reshape(-1, given.shape[-1]))
            grad_rows.append(grad.reshape(-1, grad.shape[-1]))
            count = count + rows
        self.calls.clear()
        if not input_rows:
            return [torch.zeros_like(self.state[side]) for side in "ag"]
        inputs, grads = torch.cat(input_rows), torch.cat(grad_rows)
        return [
            times_transposed(inputs.T, inputs.T) / count,
            times_transposed(grads.T, grads.T) / (steps * self._shard.size),
        ]

    def _with_ones(self, inputs: Tensor) -> Tensor:
        return nn.functional.pad(inputs, (0, 1), value=1) if len(self._grads) == 2 else inputs

    def _some_patches(
        self, conv: nn.Conv2d, images: Tensor, output_grad: Tensor, steps: int, update: Tensor
    ) -> tuple[Tensor, Tensor | int]:
        """Returns a sample of the patches, and the count that turns a sum over it into a mean."""
        images = images.reshape(-1, *images.shape[-3:])
        samples, patches = steps * self._shard.size, output_grad[..., 0].numel()
        if len(images) % samples:  # The images cannot be traced to steps and environments.
            return self._with_ones(_patches(conv, images)), patches
        if (key := (steps, patches // samples)) not in self._turns:
            self._turns[key] = self._plan_turns(*key)
        ours, is_real, count = (
            table.index_select(0, update % len(table))[0] for table in self._turns[key]
        )
        chosen = images.unflatten(0, (samples, -1)).index_select(0, ours).flatten(0, 1)
        rows = self._with_ones(_patches(conv, chosen)).unflatten(0, (len(ours), -1))
        return rows * is_real.view(-1, 1, 1, 1, 1), count

    def _plan_turns(self, steps: int, patches_each: int) -> tuple[Tensor, ...]:
        """Returns, for each turn, this rank's samples, which of them are no padding, and the count.

        They are padded so that every update has the same shapes.
        """
        shard, turns = self._shard, sample_turns(steps, self._shard.total, patches_each)
        ours = [np.flatnonzero(turns[:, shard.rows] == turn) for turn in range(turns.max() + 1)]
        width = max(map(len, ours))
        samples = np.stack([np.pad(each, (0, width - len(each))) for each in ours])
        is_real = np.arange(width) < np.array([[len(each)] for each in ours])
        counts = (np.bincount(turns.ravel()) * patches_each * shard.share).astype(np.float32)
        return tuple(on_device(each, self.state["a"].device) for each in (samples, is_real, counts))

    def decompose(self) -> None:
        """Recomputes the eigenvectors and eigenvalues of A and G."""
        for side in "ag":
            drop_negligible(self.state[side])
            factor = for_solver(self.state[side])
            try:
                values, vectors = torch.linalg.eigh(factor)
            except RuntimeError:  # Dead units repeat the eigenvalue 0 many times.
                values, vectors = torch.linalg.eigh(factor.double())
            drop_negligible(vectors, below=SMALLEST_COMPONENT)
            self.state[f"{side}_values"].copy_(values.clamp(min=0).to(factor.dtype))
            self.state[f"{side}_vectors"].copy_(vectors.to(factor.dtype))

    def precondition(self) -> None:
        """Solves (G (x) A + damping I) natural = gradient, in the eigenbases of the factors."""
        a, g = self.state["a_vectors"], self.state["g_vectors"]
        rotated = times_transposed(g.T @ torch.cat(self._grads, 1), a.T)
        rotated /= self.state["g_values"].outer(self.state["a_values"]) + DAMPING
        natural = times_transposed(g @ rotated, a)
        for view, part in zip(self._naturals, natural.split(self._widths, 1), strict=True):
            view.copy_(part)


class _CallRecorder:
    """A forward hook that appends the input and output of each differentiable call to `calls`."""

    def __init__(self, calls: list[tuple[Tensor, Tensor]] | None = None) -> None:
        self._calls = calls

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor
    ) -> Tensor:
        if self._calls is None or not output.requires_grad:
            return output
        self._calls.append(((args[0] if args else kwargs["input"]).detach(), output))
        return output.clone()  # Or an in-place activation would change what was recorded.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, such as a target network, gets a hook that records nothing."""
        return _CallRecorder, ()


def sample_turns(steps: int, num_envs: int, patches_each: int) -> np.ndarray:
    """Returns the turn in which each sample [T, N] of a rollout gives its patches to a layer's A.

    Successive updates take the turns in order. The samples of one turn have about `MOST_PATCHES`
    patches in all, and are spread evenly over the environments.
    """
    size = steps * num_envs
    stride = min(ceil(size * patches_each / MOST_PATCHES), size)
    step, env = np.indices((steps, num_envs))
    if (common := gcd(stride, num_envs)) > 1:
        # Such a stride comes back to its first environment before it has met all the others.
        env = (env + step // (stride // common)) % num_envs
    turns: np.ndarray = (step * num_envs + env) % stride
    return turns


def _patches(conv: nn.Conv2d, images: Tensor) -> Tensor:
    """Cuts images [B, C, H, W] into patches [B, H', W', inputs], ordered as the weights are."""
    if isinstance(conv, Conv):
        images = images * conv.input_scale
    spans = [
        gap * (size - 1) + 1 for size, gap in zip(conv.kernel_size, conv.dilation, strict=True)
    ]
    if isinstance(conv.padding, str):
        margins = [((n - 1) // 2, n // 2) if conv.padding == "same" else (0, 0) for n in spans]
    else:
        margins = [(n, n) for n in conv.padding]
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    windows = nn.functional.pad(images, [*margins[1], *margins[0]], mode)
    windows = windows.unfold(2, spans[0], conv.stride[0]).unfold(3, spans[1], conv.stride[1])
    windows = windows[..., :: conv.dilation[0], :: conv.dilation[1]]  # [B, C, H', W', h, w]
    return windows.movedim(1, 3 if conv.weight.is_contiguous() else 5).flatten(3)
