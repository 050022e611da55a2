"""SOAP (Vyas et al. 2024, arXiv:2409.11321): Adam, in the eigenbasis of Shampoo's preconditioner.

Let G [outputs, inputs] be a parameter's gradient. The rows of L and R are the eigenvectors of
running sums of G G^T and of G^T G. A step is

    U = Adam's direction for the rotated gradient L G R^T
    W <- W - lr * L^T U R

A parameter of more than two dimensions is taken as a matrix [first dimension, all others].
Vectors and scalars are not rotated, so they get plain Adam. As in the paper, a gradient enters L
and R only after its own step, so the first step is plain Adam too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from a2c.optim.optimizers import (
    MIN_COMPONENT,
    SWEEP_INTERVAL,
    FlatParameters,
    Optimizer,
    adam_step,
    drop_negligible,
)
from a2c.runtime.cpu import for_solver, times_transposed

BETAS = (0.9, 0.99)
COVARIANCE_INTERVAL = 2
COVARIANCE_DECAY = 0.98
BASIS_INTERVAL = 20  # A multiple of the covariances' interval.
# The first bases come from a gradient or two, so the first steps are kept short.
WARM_UP_STEPS = 50
# A longer side is not rotated, because its basis would cost more than the rest of the step.
MAX_ROTATED_SIDE = 1024


class Soap(Optimizer):
    """The SOAP optimizer. `eps` is for its inner Adam."""

    def __init__(self, flat: FlatParameters, eps: float) -> None:
        super().__init__(flat)
        self._eps = eps
        # The inner Adam's gradient, mean, mean square and direction, in the rotated coordinates.
        self._adam = [torch.zeros_like(flat.values) for _ in range(4)]
        matrices = [flat.matrices(vector) for vector in (flat.values, flat.grads, *self._adam)]
        self._layers = {name: _Layer(*(each[name] for each in matrices)) for name in flat.slices}
        self._layer_states = {name: layer.state for name, layer in self._layers.items()}
        self._minus_one = torch.full_like(self.lr, -1)

    def step(self) -> None:
        unused = self.parameters.unused
        for name, layer in self._layers.items():
            if name not in unused:
                layer.rotated_gradient.copy_(layer.rotate(layer.gradient))

        gradient, mean, mean_square, direction = self._adam
        for part, count in self._count_step():
            # From zero weights and at a rate of -1, Adam leaves its direction in their place.
            vectors = direction[part].zero_(), gradient[part], mean[part], mean_square[part]
            adam_step(*vectors, count=count, lr=self._minus_one, betas=BETAS, eps=self._eps)

        rates = (self._counts / WARM_UP_STEPS).clamp_(max=1).mul_(self.lr).unbind()
        for (name, layer), rate in zip(self._layers.items(), rates, strict=True):
            if name not in unused:
                layer.weights.addcmul_(layer.unrotate(layer.direction), rate, value=-1)

    def after_step(self, unused: set[str]) -> None:
        for name, layer in self._layers.items():
            steps = self._steps_of(name)
            if name not in unused and steps % COVARIANCE_INTERVAL == 0:
                layer.update_covariances()
                if steps % BASIS_INTERVAL == 0:
                    layer.refresh_bases(from_scratch=steps == 0)
        super().after_step(unused)
        if self.steps % SWEEP_INTERVAL == 0:  # These means are saved by layer, with their bases.
            _, mean, mean_square, _ = self._adam
            drop_negligible(mean, mean_square)


@dataclass
class _Layer:
    """One parameter as a matrix, with a basis for its outputs (side 0) and its inputs (side 1)."""

    weights: Tensor
    gradient: Tensor
    rotated_gradient: Tensor
    mean: Tensor
    mean_square: Tensor
    direction: Tensor

    def __post_init__(self) -> None:
        self.state = {"mean": self.mean, "mean_square": self.mean_square}
        self._covariances, self._bases = {}, {}
        is_bias = self.weights.shape[1] == 1
        for side, size in enumerate(self.weights.shape):
            if 1 < size <= MAX_ROTATED_SIDE and not is_bias:
                zeros = self.weights.new_zeros(size, size)
                self._covariances[side] = self.state[f"covariance_{side}"] = zeros
                self._bases[side] = self.state[f"basis_{side}"] = zeros.clone().fill_diagonal_(1)

    def rotate(self, matrix: Tensor) -> Tensor:
        if 1 in self._bases:
            matrix = times_transposed(matrix, self._bases[1])
        return times_transposed(self._bases[0], matrix.T) if 0 in self._bases else matrix

    def unrotate(self, matrix: Tensor) -> Tensor:
        if 1 in self._bases:
            matrix = times_transposed(matrix, self._bases[1].T)
        return times_transposed(self._bases[0].T, matrix.T) if 0 in self._bases else matrix

    def update_covariances(self) -> None:
        for side, covariance in self._covariances.items():
            rows = self.gradient.T if side else self.gradient
            product = times_transposed(rows, rows)
            torch.add(product, covariance, alpha=COVARIANCE_DECAY, out=covariance)

    def refresh_bases(self, *, from_scratch: bool) -> None:
        """Brings the eigenvectors up to date, and moves Adam's means into the new bases."""
        mean = self.unrotate(self.mean)
        for side, basis in self._bases.items():
            covariance = self._covariances[side]
            if from_scratch:
                vectors = torch.linalg.eigh(for_solver(covariance).double()).eigenvectors
                basis.copy_(vectors.T.flip(0).to(basis.dtype))
                continue
            # One step of power iteration, with the vectors kept in order of their eigenvalues.
            product = times_transposed(basis, covariance)
            order = (product * basis).sum(1).argsort(descending=True, stable=True)
            basis.copy_(torch.linalg.qr(for_solver(product[order].T)).Q.T)
            self.mean_square.copy_(self.mean_square.index_select(side, order))
        drop_negligible(*self._covariances.values())
        drop_negligible(*self._bases.values(), below=MIN_COMPONENT)
        self.mean.copy_(self.rotate(mean))
        if from_scratch:  # So far the mean square holds one gradient, which was not rotated.
            self.mean_square.copy_((1 - BETAS[1]) * self.rotate(self.gradient).square())
