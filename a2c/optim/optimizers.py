"""What an algorithm asks of an optimizer, and the two that treat each weight on its own.

In the equations, w is a weight and g its gradient.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from a2c.optim.flat import FlatParameters
from a2c.optim.kernels import SWEEP_INTERVAL, adam_step, drop_negligible, rmsprop_step

STEPS_TO_HALVE = 500_000

SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda steps, total: 1.0,
    "linear": lambda steps, total: 1 - steps / total,
    # It ignores the total, so a run follows one curve however long it is meant to be.
    "inverse": lambda steps, total: 1 / (1 + steps / STEPS_TO_HALVE),
}


class Optimizer(ABC):
    """Moves `parameters` against the gradient that they hold.

    As in `torch.optim`, a step skips the parameters that the loss did not use: it changes neither
    their values nor the optimizer's state for them.
    """

    fisher_can_be_captured = True  # By a CUDA graph. `step` is never captured.

    def __init__(self, flat: FlatParameters) -> None:
        self.parameters = flat
        self._steps = 0
        self._skipped_steps: Counter[str] = Counter()

    def accumulate_fisher(self, log_probs: Tensor, values: Tensor) -> None:  # noqa: B027
        """Shows K-FAC the forward pass, before each backward pass. The others ignore it."""

    @abstractmethod
    def step(self, lr: float) -> None:
        """Takes one step at the learning rate `lr`."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resume needs. It loads on any device."""
        return {"steps": self._steps, "skipped_steps": dict(self._skipped_steps)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        self._skipped_steps = Counter(state.get("skipped_steps", {}))

    def _count_step(self) -> list[tuple[slice, int]]:
        """Returns the slices of the flat vector to update, each with its step's number, from 1."""
        self._steps += 1
        self._skipped_steps.update(self.parameters.unused)
        if not self._skipped_steps:
            return [(slice(None), self._steps)]
        return [
            (part, self._steps_of(name))
            for name, part in self.parameters.slices.items()
            if name not in self.parameters.unused
        ]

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
        self._alpha, self._eps, self._like_tf = alpha, eps, like_tf
        self._mean_square = torch.full_like(flat.values, float(like_tf))

    def step(self, lr: float) -> None:
        flat = self.parameters
        for part, _ in self._count_step():
            vectors = flat.values[part], flat.grads[part], self._mean_square[part]
            rmsprop_step(*vectors, lr=lr, alpha=self._alpha, eps=self._eps, like_tf=self._like_tf)
        if self._steps % SWEEP_INTERVAL == 0:
            drop_negligible(self._mean_square)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"mean_square": self.parameters.views(self._mean_square)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.parameters.fill(self._mean_square, state["mean_square"])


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

    def step(self, lr: float) -> None:
        flat = self.parameters
        for part, steps in self._count_step():
            vectors = flat.values[part], flat.grads[part], self._mean[part], self._mean_square[part]
            adam_step(*vectors, steps=steps, lr=lr, betas=self.BETAS, eps=self._eps)
        if self._steps % SWEEP_INTERVAL == 0:
            drop_negligible(self._mean, self._mean_square)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "mean": self.parameters.views(self._mean),
            "mean_square": self.parameters.views(self._mean_square),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.parameters.fill(self._mean, state["mean"])
        self.parameters.fill(self._mean_square, state["mean_square"])
