"""Orthogonally initialised layers, in the forms that run fastest on a CPU."""

from math import sqrt
from typing import Any

import torch
from torch import Tensor, nn

RELU_GAIN = sqrt(2)
# torch multiplies matrices with MKL, which leaves AVX-512 unused on AMD. oneDNN uses it.
HAS_ONEDNN_AVX512 = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# Below this many weights, oneDNN's set-up costs more than it saves.
FEWEST_WEIGHTS_FOR_ONEDNN = 100_000


class Dense(nn.Linear):
    def __init__(self, inputs: int, outputs: int, gain: float = RELU_GAIN) -> None:
        self._gain = gain
        super().__init__(inputs, outputs)
        self._suits_onednn = HAS_ONEDNN_AVX512 and inputs * outputs >= FEWEST_WEIGHTS_FOR_ONEDNN

    def reset_parameters(self) -> None:
        nn.init.orthogonal_(self.weight, self._gain)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        if self._suits_onednn and _is_plain_cpu_matrix(input):
            output: Tensor = _OneDnnLinear.apply(input, self.weight, self.bias)  # type: ignore[no-untyped-call]
            return output
        return nn.functional.linear(input, self.weight, self.bias)


def _is_plain_cpu_matrix(input: Tensor) -> bool:
    return type(input) is Tensor and input.is_cpu and input.dtype == torch.float32


def _times_transposed(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return product


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(input, weight)
        return _times_transposed(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        input, weight = ctx.saved_tensors
        input_grad = _times_transposed(grad, weight.T) if ctx.needs_input_grad[0] else None
        return input_grad, _times_transposed(grad.T, input.T), grad.sum(0)


class Conv(nn.Conv2d):
    """Channels-last, with `input_scale` applied to the few weights and not the many pixels."""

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
