"""A critic of every discrete action, which learns by classification.

It is a dueling head (Wang et al. 2016, arXiv:1511.06581) whose outputs are histograms over values.
Their target is a Gaussian around the return, cut into the same bins: HL-Gauss (Farebrother et al.
2024, arXiv:2403.03950). The bins are evenly spaced in asinh(value), so they are finest near 0.
"""

from math import asinh, exp, prod, sinh, sqrt

import torch
from torch import Tensor, nn

from a2c.networks.layers import Dense

BINS = 51
SMOOTHING = 0.75  # The Gaussian's deviation, in bins.
SPARE_BINS = 2  # At each end, so that the Gaussian around the largest value is nearly whole.
# An action's advantage is this many numbers. With one for each bin, SOAP's bases would be costly.
ADVANTAGE_RANK = 8
GAIN = 0.01  # Small, so that all values start near 0.


class QCritic(nn.Module):
    """Gives Q(s, a) for each value of each choice in `nvec`, between -`largest` and `largest`."""

    edges: Tensor
    bin_values: Tensor

    def __init__(self, features: int, nvec: tuple[int, ...], largest: float) -> None:
        super().__init__()
        self._shape = len(nvec), max(nvec), ADVANTAGE_RANK
        self.value = Dense(features, BINS, GAIN)
        self.advantage = Dense(features, prod(self._shape), GAIN)
        self.to_bins = Dense(ADVANTAGE_RANK, BINS, gain=sqrt(BINS / ADVANTAGE_RANK))
        width = 2 * asinh(largest) / (BINS - 2 * SPARE_BINS)
        edges = width * (torch.arange(BINS + 1) - BINS / 2)
        # Smoothing and binning multiply the mean of sinh by this. Bootstrapping would compound it.
        bias = exp((SMOOTHING * width) ** 2 / 2) * sinh(width / 2) / (width / 2)
        self.register_buffer("edges", edges)
        self.register_buffer("bin_values", (edges[1:] - width / 2).sinh() / bias)

    def forward(self, features: Tensor) -> Tensor:
        """Turns features [..., F] into the histograms' logits [..., A, max(nvec), BINS]."""
        rows = features.flatten(0, -2)
        advantages = self.advantage(rows).unflatten(-1, self._shape)
        advantages = self.to_bins(advantages - advantages.mean(-2, keepdim=True))
        logits: Tensor = self.value(rows)[:, None, None] + advantages
        return logits.view(*features.shape[:-1], *logits.shape[1:])

    def means(self, logits: Tensor) -> Tensor:
        """Returns the values [...] of histograms with these logits [..., BINS]."""
        return logits.softmax(-1) @ self.bin_values

    def histograms(self, returns: Tensor) -> Tensor:
        """Returns the probabilities [..., BINS] to learn for `returns` [...]."""
        edges = self.edges
        centers = returns.asinh().clamp(edges[SPARE_BINS], edges[-1 - SPARE_BINS])
        deviation = SMOOTHING * (edges[1] - edges[0])
        masses = torch.erf((edges - centers[..., None]) / (sqrt(2) * deviation)).diff()
        return masses / masses.sum(-1, keepdim=True)
