"""Whole-vector operations that the update rules share."""

import torch
from torch import Tensor

SWEEP_INTERVAL = 100
# Far above the denormals: a mean that decays by 0.9 a step stays normal until the next sweep.
NEGLIGIBLE = 1e-30
# Of a unit vector. Smaller ones would make denormal products.
SMALLEST_COMPONENT = 1e-10


def adam_step(
    values: Tensor,
    grads: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    *,
    steps: float,
    lr: float,
    betas: tuple[float, float],
    eps: float,
) -> None:
    """Step number `steps` of Adam, in place, in one pass over the memory."""
    torch._fused_adam_(
        [values], [grads], [mean], [mean_square], [], [values.new_full((), steps)],
        lr=lr, beta1=betas[0], beta2=betas[1], eps=eps,
        weight_decay=0.0, amsgrad=False, maximize=False,
    )  # fmt: skip


def drop_negligible(*tensors: Tensor, below: float = NEGLIGIBLE) -> None:
    """A dead unit's running means decay into denormals, which slow Intel processors tenfold."""
    for tensor in tensors:
        tensor.masked_fill_(tensor.abs() < below, 0)
