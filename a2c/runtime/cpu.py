"""The CPU's fast paths, with every private function of torch that the trainer calls for them.

A private function's name here is None if the installed torch lacks it, or if the environment
variable A2C_PUBLIC_OPS_ONLY is 1. Callers then use public operations, as they always do on other
devices. The results are the same up to rounding.
"""

import ctypes
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

ARE_ALLOWED = os.environ.get("A2C_PUBLIC_OPS_ONLY", "") in ("", "0")
# torch multiplies with MKL, which leaves AVX-512 unused on AMD's processors, and is slow for the
# few rows of an acting step on Intel's. oneDNN, which torch also ships, is fast in both.
HAS_ONEDNN_AVX512 = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
)
# For smaller matrices, oneDNN's set-up costs more than it saves.
MIN_ONEDNN_ELEMENTS = 50_000
FEW_ROWS = 32
HUGE_MATRIX = 1_000_000  # Elements.
HUGE_BATCH = 2**20  # Elements.
OMP_PAUSE_SOFT = 1


def _find(owner: object, name: str) -> Callable[..., Any] | None:
    return getattr(owner, name, None) if ARE_ALLOWED else None


fused_adam = _find(torch, "_fused_adam_")
onednn_linear = _find(torch.ops.mkldnn, "_linear_pointwise")
_is_inside_torch_func = _find(torch._C, "_are_functorch_transforms_active")


def may_be_transformed() -> bool:
    """Returns whether a `torch.func` transform or forward-mode differentiation may be under way.

    oneDNN's kernel supports neither. If torch does not say, the answer is yes.
    """
    return (
        _is_inside_torch_func is None
        or _is_inside_torch_func()
        or getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0
    )


def suits_onednn(matrix: Tensor) -> bool:
    """Returns whether a product with `matrix` can use oneDNN here, and is faster if it does."""
    return (
        HAS_ONEDNN_AVX512
        and matrix.numel() >= MIN_ONEDNN_ELEMENTS
        and matrix.is_cpu
        and matrix.dtype == torch.float32
        and _is_eager_without_autocast()
        and onednn_linear is not None
        and not may_be_transformed()
    )


def suits_swapping(rows: Tensor, matrix: Tensor) -> bool:
    """Returns whether `rows @ matrix.T` is better computed as `(matrix @ rows.T).T`.

    MKL multiplies a few rows by a huge matrix a third faster with the matrix on the left.
    """
    return (
        matrix.numel() >= HUGE_MATRIX
        and matrix.is_cpu
        and _is_eager_without_autocast()
        and len(rows) <= FEW_ROWS
    )


def suits_sigmoid(batch: Tensor) -> bool:
    """Returns whether tanh(batch) is better computed as 2 * sigmoid(2 * batch) - 1.

    On AMD's processors that takes under half of the time of MKL's tanh.
    """
    return (
        _is_eager_without_autocast()
        and batch.numel() >= HUGE_BATCH
        and batch.is_cpu
        and batch.dtype == torch.float32
        and not may_be_transformed()
    )


def _is_eager_without_autocast() -> bool:
    is_tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return not (is_tracing or torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"))


def times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `left @ right.T + bias` [M, N], from `left` [M, K], `right` [N, K] and `bias` [N].

    oneDNN's kernel has no derivative, so a product that autograd must record never uses it.
    """
    if onednn_linear and (suits_onednn(left) or suits_onednn(right)):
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


def _find_pause() -> Callable[[int], object] | None:
    """Returns OpenMP 5's call that pauses threads, if torch's OpenMP runtime has it."""
    if ARE_ALLOWED:
        with suppress(OSError, AttributeError):
            return ctypes.CDLL(torch._C.__file__).omp_pause_resource_all
    return None


_pause = _find_pause()


def rest_threads() -> None:
    """Takes torch's idle threads off the cores until its next operation. It changes no result.

    After each operation, OpenMP's threads spin while they wait for the next. That is right within
    an update, but during a step of the environments it costs each worker a part of its core.
    """
    if _pause is not None:
        _pause(OMP_PAUSE_SOFT)
