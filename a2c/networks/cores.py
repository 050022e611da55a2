"""Cores carry a state [N, state_size] along the steps of features [T, N, F]."""

import torch
from torch import Tensor, nn

from a2c.networks.layers import Dense


class FeedForward(nn.Module):
    state_size = 0

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features

    def forward(self, features: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        return features, state

    step = forward


class Lstm(nn.Module):
    """An LSTM whose state is zeroed, for each environment, before an episode's first step.

    `nn.LSTM` cannot reset within a sequence, and `nn.LSTMCell` would multiply the inputs one
    step at a time. Here only the recurrent product is in the loop.
    """

    def __init__(self, inputs: int, hidden_size: int) -> None:
        super().__init__()
        self.features = hidden_size
        self.state_size = 2 * hidden_size
        self.from_input = Dense(inputs, 4 * hidden_size, gain=1.0)
        self.from_hidden = Dense(hidden_size, 4 * hidden_size, gain=1.0)

    def forward(self, features: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        driven = self.from_input(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        hidden, cell = state.chunk(2, dim=1)
        outputs = []
        for drive, keep in zip(driven.unbind(), (~starts)[..., None].unbind(), strict=True):
            gates = drive + self.from_hidden(hidden * keep)
            write, forget, content, read = gates.chunk(4, dim=1)
            cell = forget.sigmoid() * cell * keep + write.sigmoid() * content.tanh()
            hidden = read.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs), torch.cat([hidden, cell], 1)

    def step(self, features: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """One step, without the axis T."""
        outputs, state = self.forward(features[None], state, starts[None])
        return outputs[0], state
