"""Orthogonally initialised layers (Saxe et al. 2014), in the forms that run fastest on a CPU."""

from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

from a2c.runtime.cpu import suits_onednn, suits_sigmoid, suits_swapping, times_transposed

RELU_GAIN = sqrt(2)


class Dense(nn.Linear):
    """An `nn.Linear` from [..., inputs] to [..., outputs] that picks the fastest matrix product.

    Its weight starts as an orthogonal matrix times `gain`, and its bias as zero. Derivatives of
    any order and `torch.func` work as they do for `nn.Linear`.
    """

    def __init__(self, inputs: int, outputs: int, gain: float = RELU_GAIN) -> None:
        self._gain = gain
        super().__init__(inputs, outputs)

    def reset_parameters(self) -> None:
        nn.init.orthogonal_(self.weight, self._gain)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        parameters: dict[str, Any] = self._parameters  # This is faster to read than an attribute.
        weight: Tensor
        bias: Tensor
        try:
            weight, bias = parameters["weight"], parameters["bias"]
        except KeyError:  # A parametrization, such as weight_norm, has replaced a parameter.
            weight, bias = self.weight, self.bias
        if input.ndim == 2 and suits_onednn(weight):
            if not torch.is_grad_enabled():
                return times_transposed(input, weight, bias)
            output: Tensor = _OneDnnLinear.apply(input, weight, bias)  # type: ignore[no-untyped-call]
            return output
        if input.ndim == 2 and suits_swapping(input, weight):
            return (weight @ input.T).T.contiguous() + bias
        return nn.functional.linear(input, weight, bias)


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
        return input_grad, times_transposed(grad.T, input.T), grad.sum(0)


def tanh(x: Tensor) -> Tensor:
    """Returns tanh(x), computed in the fastest way. It may overwrite `x`."""
    if not suits_sigmoid(x):
        return torch.tanh(x)
    result: Tensor = _TanhBySigmoid.apply(x)  # type: ignore[no-untyped-call]
    return result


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


class Conv(nn.Conv2d):
    """An `nn.Conv2d` over images [B, C, H, W] that are first multiplied by `input_scale`.

    The scale is applied to the few weights and not to the many pixels. The weights are stored
    channels-last, which is the faster layout on a CPU.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int, padding: int, input_scale: float
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding)
        self.input_scale = input_scale
        self.weight.data = self.weight.data.contiguous(memory_format=torch.channels_last)

    def reset_parameters(self) -> None:
        assert self.bias is not None
        nn.init.orthogonal_(self.weight, RELU_GAIN)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight if self.input_scale == 1 else self.weight * self.input_scale
        return nn.functional.conv2d(input, weight, self.bias, self.stride, self.padding)
