"""The base class of all optimizers, RMSprop, Adam, and the learning-rate schedules.

In the equations, w is a weight and g its gradient.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable
from math import log
from typing import Any

import torch
from torch import Tensor

from a2c.optim.flat import FlatParameters
from a2c.runtime import cpu

# The number of steps between two calls of `drop_negligible` on an optimizer's running means.
SWEEP_INTERVAL = 100
# Far above the denormals: a mean that decays by 0.9 a step stays normal until the next sweep.
NEGLIGIBLE = 1e-30
# Smaller entries of an eigenvector are set to zero, since they would make denormal products.
MIN_COMPONENT = 1e-10
# At this step, Adam's bias corrections are exactly 1.
LONG_AFTER_BIAS_CORRECTION = 1e30
STEPS_TO_HALVE = 500_000

# Each gives a factor for --lr, from the environment steps so far and their total.
SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda steps, total: 1.0,
    "linear": lambda steps, total: 1 - steps / total,
    # It ignores the total, so a run follows one curve however long it is meant to be.
    "inverse": lambda steps, total: 1 / (1 + steps / STEPS_TO_HALVE),
}


def adam_step(
    values: Tensor,
    grads: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    *,
    count: Tensor,
    lr: Tensor,
    betas: tuple[float, float],
    eps: float,
) -> None:
    """Takes Adam's step number `count`, from 1, in place. It changes all vectors but `grads`."""
    if cpu.fused_adam and values.is_cpu:  # This makes one pass over the memory.
        cpu.fused_adam(
            [values], [grads], [mean], [mean_square], [], [count],
            lr=lr, beta1=betas[0], beta2=betas[1], eps=eps,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip
        return
    mean.lerp_(grads, 1 - betas[0])
    mean_square.mul_(betas[1]).addcmul_(grads, grads, value=1 - betas[1])
    # This is 1 - beta^t, which float32 would otherwise round badly while t is small.
    first, second = (-torch.expm1(count * log(beta)) for beta in betas)
    denominator = mean_square.div(second).sqrt_().add_(eps)
    values.addcdiv_(mean * (lr / first), denominator, value=-1)


def drop_negligible(*tensors: Tensor, below: float = NEGLIGIBLE) -> None:
    """Sets entries of a magnitude under `below` to zero.

    A dead unit's running means would decay into denormals, which slow Intel processors tenfold.
    """
    for tensor in tensors:
        tensor.masked_fill_(tensor.abs() < below, 0)


class Optimizer(ABC):
    """Moves `parameters` against the gradient that they hold, at the learning rate `lr`.

    Call `step` and then `after_step`. A CUDA graph may replay `step`, so the rate and the counts
    that it reads are tensors, and `after_step` does all that varies from step to step.

    As in `torch.optim`, a step skips the parameters that the loss did not use: it changes neither
    their values nor the optimizer's state for them.
    """

    def __init__(self, flat: FlatParameters) -> None:
        self.parameters = flat
        # A CPU's kernels take the rate in double precision, which MPS lacks.
        self.lr = flat.values.new_zeros((), dtype=torch.float64 if flat.values.is_cpu else None)
        self._counts = flat.values.new_zeros(len(flat.slices))  # The steps of each parameter.
        self._count_of = dict(zip(flat.slices, self._counts.unbind(), strict=True))
        # The host knows a parameter's count as all steps less its skipped steps.
        self._steps = 0
        self._skipped_steps: Counter[str] = Counter()
        # A subclass lists its flat vectors here, by name, to have them saved and swept.
        self._running_means: dict[str, Tensor] = {}

    def accumulate_fisher(self, log_probs: Tensor, values: Tensor) -> None:  # noqa: B027
        """Shows K-FAC the forward pass, before each backward pass. Other optimizers ignore it."""

    @abstractmethod
    def step(self) -> None:
        """Takes one step."""

    def after_step(self, unused: set[str]) -> None:
        """Completes a step, given the `parameters.unused` that it had."""
        self._steps += 1
        self._skipped_steps.update(unused)
        if self._steps % SWEEP_INTERVAL == 0:
            drop_negligible(*self._running_means.values())

    def variant(self) -> Hashable:
        """Returns all that decides the operations of `step`, apart from the loss."""
        trained = tuple(each.requires_grad for each in self.parameters.by_name.values())
        return bool(self._skipped_steps), trained

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resume needs. It loads on any device."""
        means = {name: self.parameters.views(mean) for name, mean in self._running_means.items()}
        return {"steps": self._steps, "skipped_steps": dict(self._skipped_steps), **means}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        self._skipped_steps = Counter(state["skipped_steps"])
        for name, count in self._count_of.items():
            count.fill_(self._steps_of(name))
        for name, mean in self._running_means.items():
            self.parameters.fill(mean, state[name])

    def _count_step(self) -> list[tuple[slice, Tensor]]:
        """Returns the slices of the flat vector to update, each with its step's number, from 1."""
        flat = self.parameters
        used = [name for name in flat.slices if name not in flat.unused]
        if not (flat.unused or self._skipped_steps):
            self._counts += 1
            return [(slice(None), self._count_of[used[0]])]
        return [(flat.slices[name], self._count_of[name].add_(1)) for name in used]

    def _steps_of(self, name: str) -> int:
        return self._steps - self._skipped_steps[name]


class RmsProp(Optimizer):
    """RMSprop (Tieleman and Hinton 2012), which divides by the gradient's root mean square:

        v <- alpha * v + (1 - alpha) * g^2
        w <- w - lr * g / (sqrt(v) + eps)

    v starts at 0, as in torch. With `like_tf`, the divisor is sqrt(v + eps) and v starts at 1, as
    in TensorFlow 1, so the first steps are small.
    """

    def __init__(self, flat: FlatParameters, alpha: float, eps: float, *, like_tf: bool) -> None:
        super().__init__(flat)
        self._alpha = alpha
        self._eps = eps
        self._like_tf = like_tf
        self._mean_square = torch.full_like(flat.values, float(like_tf))
        self._running_means = {"mean_square": self._mean_square}
        self._long_after = flat.values.new_full((), LONG_AFTER_BIAS_CORRECTION)

    def step(self) -> None:
        flat, alpha, eps = self.parameters, self._alpha, self._eps
        for part, _ in self._count_step():
            w, g, v = flat.values[part], flat.grads[part], self._mean_square[part]
            if cpu.fused_adam and w.is_cpu and not self._like_tf:
                # Only Adam has a fused kernel. Without momentum it is RMSprop, and its mean is g.
                adam_step(w, g, g, v, count=self._long_after, lr=self.lr, betas=(0, alpha), eps=eps)
            else:
                v.mul_(alpha).addcmul_(g, g, value=1 - alpha)
                denominator = (v + eps).sqrt_() if self._like_tf else v.sqrt().add_(eps)
                w.addcdiv_(g * self.lr, denominator, value=-1)


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015, arXiv:1412.6980), with the paper's betas b1 and b2. At step t:

    m <- b1 * m + (1 - b1) * g
    v <- b2 * v + (1 - b2) * g^2
    w <- w - lr * (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)
    """

    BETAS = (0.9, 0.999)

    def __init__(self, flat: FlatParameters, eps: float) -> None:
        super().__init__(flat)
        self._eps = eps
        self._mean = torch.zeros_like(flat.values)
        self._mean_square = torch.zeros_like(flat.values)
        self._running_means = {"mean": self._mean, "mean_square": self._mean_square}

    def step(self) -> None:
        flat = self.parameters
        for part, count in self._count_step():
            vectors = flat.values[part], flat.grads[part], self._mean[part], self._mean_square[part]
            adam_step(*vectors, count=count, lr=self.lr, betas=self.BETAS, eps=self._eps)
