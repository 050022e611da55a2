"""The critics of the mean actor-critic, which give a value Q(s, a) to each action."""

from math import asinh, exp, prod, sinh, sqrt

import torch
from torch import Tensor, nn

from a2c.envs.actions import ActionMapper
from a2c.networks.encoders import Dense, MlpEncoder
from a2c.networks.normalizers import CLIP

BINS = 51
SMOOTHING = 0.75  # The deviation of the target's Gaussian, in bins.
SPARE_BINS = 2  # At each end, so that the Gaussian around the largest value is nearly whole.
# An action's advantage is this many numbers. With a number for each bin, SOAP would be slow.
ADVANTAGE_RANK = 8
Q_GAIN = 0.01  # Small, so that all values start near 0.
TAIL_SLOPE = 2  # A bin's first probability falls with this power of its value.
# Without biases, LayerNorm would hide the size of an input, and a critic would see only its angle.
BIAS_DEVIATION = 0.3


class QCritic(nn.Module):
    """Gives Q(s, a) for each value of each choice in `nvec`, from -`max_value` to `max_value`.

    It is a dueling head (Wang et al. 2016, arXiv:1511.06581) whose outputs are histograms over
    values, so it learns by classification. The target is a Gaussian around the return, cut into
    the same bins: HL-Gauss (Farebrother et al. 2024, arXiv:2403.03950). The bins are evenly spaced
    in asinh(value), so they are finest near 0.
    """

    edges: Tensor
    bin_values: Tensor

    def __init__(self, features: int, nvec: tuple[int, ...], max_value: float) -> None:
        super().__init__()
        self._shape = len(nvec), max(nvec, default=0), ADVANTAGE_RANK
        self.value = Dense(features, BINS, Q_GAIN)
        if nvec:
            self.advantage = Dense(features, prod(self._shape), Q_GAIN)
            self.to_bins = Dense(ADVANTAGE_RANK, BINS, gain=sqrt(BINS / ADVANTAGE_RANK))
        width = 2 * asinh(max_value) / (BINS - 2 * SPARE_BINS)
        edges = width * (torch.arange(BINS + 1) - BINS / 2)
        # Smoothing and binning inflate a value by this factor, which bootstrapping would compound.
        bias = exp((SMOOTHING * width) ** 2 / 2) * sinh(width / 2) / (width / 2)
        self.register_buffer("edges", edges)
        self.register_buffer("bin_values", (edges[1:] - width / 2).sinh() / bias)
        # The first histograms peak at 0. The mean of a flat one depends mostly on its outer bins,
        # whose noise would rank the actions before the critic has learnt anything.
        with torch.no_grad():
            self.value.bias.copy_(-TAIL_SLOPE * self.bin_values.asinh().abs())

    def forward(self, features: Tensor) -> Tensor:
        """Turns features [B, F] into the histograms' logits [B, 1, A, max(nvec), BINS].

        Axis 1 is for the critics, of which `TwinQCritic` has two. Without choices, the next two
        axes have size 1.
        """
        logits: Tensor = self.value(features)[:, None, None]
        if self._shape[0]:
            advantages = self.advantage(features).unflatten(-1, self._shape)
            logits = logits + self.to_bins(advantages - advantages.mean(-2, keepdim=True))
        return logits[:, None]

    def means(self, logits: Tensor) -> Tensor:
        """Returns the values [...] of histograms with these logits [..., BINS]."""
        return (logits.softmax(-1) * self.bin_values).sum(-1)

    def histograms(self, returns: Tensor) -> Tensor:
        """Returns the probabilities [..., BINS] to learn for `returns` [...]."""
        edges = self.edges
        centers = returns.asinh().clamp(edges[SPARE_BINS], edges[-1 - SPARE_BINS])
        deviation = SMOOTHING * (edges[1] - edges[0])
        masses = torch.erf((edges - centers[..., None]) / (sqrt(2) * deviation)).diff()
        return masses / masses.sum(-1, keepdim=True)


class TwinQCritic(nn.Module):
    """Gives Q(s, a) for actions with real numbers, which an MLP reads beside the state.

    A policy that climbs one critic finds its errors. So there are two, and the lower gives the
    target (Fujimoto et al. 2018, arXiv:1802.09477). Each ends in a `QCritic` for any choices.
    """

    limits: Tensor
    warm_up: Tensor

    def __init__(
        self, inputs: int, actions: ActionMapper, hidden_size: int, depth: int, max_value: float
    ) -> None:
        super().__init__()
        inputs += actions.format.reals
        self.critics = nn.ModuleList()
        for _ in range(2):
            mlp = MlpEncoder(inputs, hidden_size, 1.0, layer_norm=True, depth=depth)
            nn.init.normal_(mlp.get_parameter("first.0.bias"), std=BIAS_DEVIATION)
            head = QCritic(hidden_size, actions.format.nvec, max_value)
            self.critics.append(nn.Sequential(mlp, head))
        self.means, self.histograms = head.means, head.histograms
        self.log_temperature = nn.Parameter(torch.zeros(()))  # For the entropy bonus.
        # This falls from 1 as they learn. It is saved, so a trained agent never warms up again.
        self.register_buffer("warm_up", torch.ones(()))
        self.register_buffer("limits", torch.tensor(actions.limits).float(), persistent=False)

    def forward(self, states: Tensor, reals: Tensor, scale: Tensor) -> Tensor:
        """Turns states [B, F] and real numbers [B, R] into logits [B, 2, A, max(nvec), BINS].

        The numbers are measured in the policy's learnt `scale`, so that small ones stay distinct.
        """
        reals = (reals.clamp(*self.limits.unbind()) / scale).clamp(-CLIP, CLIP)
        inputs = torch.cat([states, reals], 1)
        return torch.cat([critic(inputs) for critic in self.critics], 1)
