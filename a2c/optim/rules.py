"""RMSprop of both kinds, and Adam."""

from typing import Any, Protocol

import torch

from a2c.optim.flat import FlatParameters


class UpdateRule(Protocol):
    """Moves the flat parameters against the gradient that they hold."""

    def step(self, lr: float) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class RmsProp:
    """v <- alpha v + (1 - alpha) g^2, then w <- w - lr g / (sqrt(v) + eps), from v = 0.

    TensorFlow's kind divides by sqrt(v + eps) and starts from v = 1, so its first steps are small.
    """

    def __init__(self, flat: FlatParameters, alpha: float, eps: float, *, like_tf: bool) -> None:
        self._flat, self._alpha, self._eps, self._like_tf = flat, alpha, eps, like_tf
        self._mean_square = torch.full_like(flat.values, float(like_tf))
        self._divisor = torch.empty_like(flat.values)

    def step(self, lr: float) -> None:
        grads = self._flat.grads
        self._mean_square.mul_(self._alpha).addcmul_(grads, grads, value=1 - self._alpha)
        if self._like_tf:
            torch.add(self._mean_square, self._eps, out=self._divisor).sqrt_()
        else:
            torch.sqrt(self._mean_square, out=self._divisor).add_(self._eps)
        self._flat.values.addcdiv_(grads, self._divisor, value=-lr)

    def state_dict(self) -> dict[str, Any]:
        return {"mean_square": self._flat.views(self._mean_square)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._flat.fill(self._mean_square, state["mean_square"])


class Adam:
    """Kingma and Ba (2015), with their betas."""

    BETAS = (0.9, 0.999)

    def __init__(self, flat: FlatParameters, eps: float) -> None:
        self._flat, self._eps = flat, eps
        self._mean = torch.zeros_like(flat.values)
        self._mean_square = torch.zeros_like(flat.values)
        self._divisor = torch.empty_like(flat.values)
        self._steps = 0

    def step(self, lr: float) -> None:
        grads, (beta1, beta2) = self._flat.grads, self.BETAS
        self._steps += 1
        self._mean.lerp_(grads, 1 - beta1)
        self._mean_square.mul_(beta2).addcmul_(grads, grads, value=1 - beta2)
        # Both bias corrections are folded into scalars.
        root_correction = (1 - beta2**self._steps) ** 0.5
        torch.sqrt(self._mean_square, out=self._divisor).add_(self._eps * root_correction)
        size = lr * root_correction / (1 - beta1**self._steps)
        self._flat.values.addcdiv_(self._mean, self._divisor, value=-size)

    def state_dict(self) -> dict[str, Any]:
        return {
            "mean": self._flat.views(self._mean),
            "mean_square": self._flat.views(self._mean_square),
            "steps": self._steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._flat.fill(self._mean, state["mean"])
        self._flat.fill(self._mean_square, state["mean_square"])
        self._steps = state["steps"]
