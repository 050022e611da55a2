"""The CPU's fast paths, with every private function of torch that the trainer calls for them.

A private function's name here is None if the installed torch lacks it, or if the environment
variable A2C_PUBLIC_OPS_ONLY is 1. Callers then use public operations, as they always do on other
devices. The results are the same up to rounding.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor

ARE_ALLOWED = os.environ.get("A2C_PUBLIC_OPS_ONLY", "") in ("", "0")
# torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors, and is slow for the
# few rows of an acting step on Intel's. oneDNN, which torch also ships, is fast in both.
HAS_ONEDNN_AVX512 = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
)
# A product needs a factor this large, or this much work. Otherwise oneDNN's
# set-up costs more than it saves.
MIN_ONEDNN_ELEMENTS, MIN_ONEDNN_MULTIPLICATIONS = 50_000, 1_500_000
SMALL_WEIGHT = 2**14  # Elements.
FEW_ROWS = 32
HUGE_MATRIX = 1_000_000  # Elements.
HUGE_BATCH = 2**20  # Elements.
OMP_PAUSE_SOFT = 1

_is_traced = ContextVar("is_traced", default=False)
fused_adam: Any = None
onednn_linear: Any = None
_is_inside_torch_func: Any = None
_pause_threads: Any = None
if ARE_ALLOWED:
    fused_adam = getattr(torch, "_fused_adam_", None)
    onednn_linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    _is_inside_torch_func = getattr(torch._C, "_are_functorch_transforms_active", None)
    with suppress(OSError, AttributeError):  # It came with OpenMP 5.
        _pause_threads = ctypes.CDLL(torch._C.__file__).omp_pause_resource_all


@contextmanager
def without_shortcuts() -> Iterator[None]:
    """Makes `takes_shortcuts` false inside the block, in which a function is traced."""
    token = _is_traced.set(True)
    try:
        yield
    finally:
        _is_traced.reset(token)


def takes_shortcuts(tensor: Tensor) -> bool:
    """Returns whether code may look at this tensor's contents, or use a kernel that is ours.

    A GPU would have to wait for the look. A trace can hold neither, and a compiler needs neither.
    """
    return tensor.is_cpu and not _is_traced.get()


def linear(rows: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Returns what `nn.functional.linear` does, with derivatives of any order, but faster."""
    if rows.ndim == 2 and _is_large(rows, weight):
        if _suits_onednn(rows, weight):
            product = _OneDnnLinear.apply if torch.is_grad_enabled() else times_transposed
            return product(rows, weight, bias)
        # MKL multiplies a few rows by a huge matrix a third faster with the matrix on the left.
        if weight.numel() >= HUGE_MATRIX and _is_eager_on_cpu(rows) and len(rows) <= FEW_ROWS:
            return (weight @ rows.T).T.contiguous() + bias
    return torch.nn.functional.linear(rows, weight, bias)


def tanh(x: Tensor) -> Tensor:
    """Returns tanh(x), and may overwrite `x`. On AMD's processors, MKL's takes twice as long."""
    is_huge = _is_eager_on_cpu(x) and x.numel() >= HUGE_BATCH
    if is_huge and takes_shortcuts(x) and _allows_own_kernel(x):
        return cast(Tensor, _TanhBySigmoid.apply(x))  # type: ignore[no-untyped-call]
    return torch.tanh(x)


def times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `left @ right.T + bias` [M, N], from `left` [M, K], `right` [N, K] and `bias` [N].

    oneDNN's kernel has no derivative, so a product that autograd must record never uses it.
    """
    if _is_large(left, right) and _suits_onednn(left, right):
        is_recorded = torch.is_grad_enabled() and any(
            factor is not None and factor.requires_grad for factor in (left, right, bias)
        )
        if left.numel() and right.numel() and not is_recorded:
            product: Tensor = onednn_linear(left, right, bias, "none", [], "")
            return product
    return torch.nn.functional.linear(left, right, bias)


def for_solver(matrix: Tensor) -> Tensor:
    """Returns `matrix` ready for an SVD, a QR or an eigendecomposition.

    It moves from MPS, which lacks those solvers, to the CPU. Non-finite entries become 0: the
    trainer reports them more clearly than the solver's error would.
    """
    finite = matrix.nan_to_num(0, 0, 0)
    return finite.cpu() if finite.is_mps else finite


def rest_threads() -> None:
    """Takes torch's idle threads off the cores until its next operation. It changes no result.

    After each operation, OpenMP's threads spin while they wait for the next. That is right within
    an update, but during a step of the environments it costs each worker a part of its core.
    """
    if _pause_threads:
        _pause_threads(OMP_PAUSE_SOFT)


def _is_eager_on_cpu(x: Tensor) -> bool:
    is_traced = torch.jit.is_tracing() or torch.compiler.is_compiling()  # type: ignore[attr-defined, no-untyped-call]
    return not is_traced and x.is_cpu and not torch.is_autocast_enabled("cpu")


def _allows_own_kernel(x: Tensor) -> bool:
    """Our kernels support neither `torch.func` nor forward-mode differentiation."""
    if x.dtype != torch.float32 or _is_inside_torch_func is None or _is_inside_torch_func():
        return False
    return getattr(torch.autograd.forward_ad, "_current_level", 0) < 0


def _is_large(left: Tensor, right: Tensor) -> bool:
    """Returns whether `left @ right.T` is large enough to repay the set-up of another kernel."""
    size = left.numel()
    is_much_work = size * right.shape[0] >= MIN_ONEDNN_MULTIPLICATIONS
    return is_much_work or max(size, right.numel()) >= MIN_ONEDNN_ELEMENTS


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    is_faster = HAS_ONEDNN_AVX512 and onednn_linear and left.dtype == right.dtype
    return bool(is_faster) and _is_eager_on_cpu(left) and _allows_own_kernel(left)


class _OneDnnLinear(torch.autograd.Function):
    """Gives oneDNN's product a derivative, which can itself be differentiated."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        return times_transposed(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        input, weight = ctx.saved_tensors
        input_grad = times_transposed(grad, weight.T) if ctx.needs_input_grad[0] else None
        # For a small weight, transposing the batch would cost oneDNN all that it gains.
        is_small = weight.numel() < SMALL_WEIGHT
        weight_grad = grad.T @ input if is_small else times_transposed(grad.T, input.T)
        return input_grad, weight_grad, grad.sum(0)


class _TanhBySigmoid(torch.autograd.Function):
    """Computes tanh(x) in place, as 2 * sigmoid(2 * x) - 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        torch.add(torch.tensor(-1.0), x.mul_(2).sigmoid_(), alpha=2, out=x)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(grad, *ctx.saved_tensors)
