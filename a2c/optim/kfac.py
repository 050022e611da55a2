"""K-FAC (Martens and Grosse 2015) as ACKTR uses it (Wu et al. 2017, arXiv:1708.05144).

Let g be the gradient, and F the Fisher matrix of the policy and the value function. F has one block
for each layer, which is the Kronecker product of two running means (see kfac_layer.py). A step is

    v = (F + DAMPING * I)^-1 g                        the natural gradient
    v <- v * min(1, sqrt(KL_CLIP / (lr^2 * v.g)))     the trust region
    u <- MOMENTUM * u + (1 - MOMENTUM) * v
    w <- w - lr * u
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from a2c.distributed.shard import Shard
from a2c.errors import UsageError
from a2c.networks.heads import SCALE_SPEED
from a2c.networks.layers import Conv, Dense
from a2c.optim.flat import FlatParameters, trainable_parameters
from a2c.optim.kfac_layer import DAMPING, KfacLayer
from a2c.optim.optimizers import Optimizer
from a2c.runtime.seeding import Stream, seed_of

MOMENTUM = 0.9
STATISTICS_DECAY = 0.99
KL_CLIP = 0.001
EIGEN_INTERVAL = 10
LOG_STD, LOG_SCALE = "actor.log_std", "actor.log_scale"
LOG_STD_FISHER = 2.0  # The exact Fisher information of a Gaussian's log standard deviation.


class Kfac(Optimizer):
    """The K-FAC optimizer for the layers of `model`. Call `accumulate_fisher` before each step.

    A step may need new inverses, which a CUDA graph cannot hold, so `after_step` takes it.
    """

    def __init__(self, flat: FlatParameters, model: nn.Module, seed: int, shard: Shard) -> None:
        check_kfac_can_train(model, flat.by_name.items())
        super().__init__(flat)
        self._seed, self._shard = seed, shard
        self._natural, self._velocity = torch.zeros_like(flat.values), torch.zeros_like(flat.values)
        self._running_means = [self._velocity]
        self._generator = torch.Generator(flat.values.device)
        self._noise: Tensor | None = None  # [T, N] The next step's, for all ranks' values.
        self._step_number = flat.values.new_zeros(1, dtype=torch.int64)
        grads, naturals = flat.matrices(flat.grads), flat.matrices(self._natural)
        name_of = {id(parameter): name for name, parameter in flat.by_name.items()}
        self._layers: dict[str, KfacLayer] = {}
        self._weight_names: dict[str, str] = {}
        for name, module in _supported_layers(model).items():
            parts = [name_of[id(p)] for p in (module.weight, module.bias) if id(p) in name_of]
            views = [grads[part] for part in parts], [naturals[part] for part in parts]
            self._layers[name] = KfacLayer(module, shard, *views)
            self._weight_names[name] = parts[0]

    def accumulate_fisher(self, log_probs: Tensor, values: Tensor) -> None:
        """Estimates each layer's factors from the actions' `log_probs` and `values` [T, N].

        The Fisher matrix is that of the policy together with a unit Gaussian around each value.
        N is the number of this rank's environments.
        """
        layers = self._layers.values()
        if self._noise is None:
            self._noise = values.new_empty(len(values), self._shard.total)
            self._prepare_step()
        likelihood = (log_probs + self._noise[:, self._shard.rows] * values).sum()
        self._check_no_layer_was_bypassed(likelihood)
        outputs = [output for layer in layers for _, output in layer.calls]
        grads = iter(torch.autograd.grad(likelihood, outputs, retain_graph=True, allow_unused=True))
        factors = []
        for layer in layers:
            output_grads: list[Tensor | None] = [next(grads) for _ in layer.calls]
            factors += layer.factors(output_grads, len(values), self._step_number)
        targets = [factor for layer in layers for factor in layer.new_factors]
        for target, factor in zip(targets, self._shard.average_each(factors), strict=True):
            target.copy_(factor)

    def step(self) -> None:
        """Leaves the work to `after_step`."""

    def after_step(self, unused: set[str]) -> None:
        flat = self.parameters
        # This is right for the log standard deviation. The layers overwrite all other parts.
        torch.div(flat.grads, LOG_STD_FISHER + DAMPING, out=self._natural)
        if LOG_SCALE in flat.slices:  # It acts on the log standard deviation, but faster.
            self._natural[flat.slices[LOG_SCALE]] /= SCALE_SPEED**2
        for name, layer in self._layers.items():
            if (weight := self._weight_names[name]) in unused:
                continue
            steps = self._steps_of(weight)
            for side, factor in zip("ag", layer.new_factors, strict=True):
                layer.state[side].lerp_(factor, 1 - STATISTICS_DECAY if steps else 1.0)
            if steps % EIGEN_INTERVAL == 0:
                layer.decompose()
            layer.precondition()
        divergence = self.lr**2 * self._natural.dot(flat.grads).abs()
        self._natural *= (KL_CLIP / divergence).sqrt().clamp(max=1)
        used = [part for name, part in flat.slices.items() if name not in unused]
        for part in used if unused else [slice(None)]:
            self._velocity[part].lerp_(self._natural[part], 1 - MOMENTUM)
            flat.values[part].addcmul_(self._velocity[part], self.lr, value=-1)
        super().after_step(unused)
        self._prepare_step()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "velocity": self.parameters.views(self._velocity),
            "layers": {name: layer.state for name, layer in self._layers.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.parameters.fill(self._velocity, state["velocity"])
        for name, layer in self._layers.items():
            for key, tensor in layer.state.items():
                tensor.copy_(state["layers"][name][key])
        self._prepare_step()

    def _prepare_step(self) -> None:
        self._step_number.fill_(self._steps)
        if self._noise is not None:
            self._generator.manual_seed(seed_of(self._seed, Stream.FISHER, self._steps))
            self._noise.normal_(generator=self._generator)

    def _check_no_layer_was_bypassed(self, likelihood: Tensor) -> None:
        """A hook sees each layer's input, but not if its weight is used without calling it."""
        for name, layer in self._layers.items():
            weight = self.parameters.by_name[self._weight_names[name]]
            if layer.calls or not weight.requires_grad:
                continue
            (grad,) = torch.autograd.grad(likelihood, weight, retain_graph=True, allow_unused=True)
            if grad is not None:
                raise UsageError(
                    f"K-FAC cannot train {name}, because the network uses its weight without "
                    "calling the layer. Write `layer(x)`, or use another --optimizer than kfac."
                )


def check_kfac_can_train(
    model: nn.Module, named_parameters: Iterable[tuple[str, nn.Parameter]] | None = None
) -> None:
    """Raises a `UsageError` that names the trainable parameters that K-FAC has no Fisher block for.

    `named_parameters` are all those to be trained, such as the model's and its objectives'. By
    default they are the model's.
    """
    trainable = trainable_parameters(named_parameters or model.named_parameters())
    layers = _supported_layers(model).values()
    covered = {id(parameter) for layer in layers for parameter in (layer.weight, layer.bias)}
    kinds = {id(p): type(m).__name__ for m in model.modules() for p in m.parameters(recurse=False)}
    refused = [
        f"{name} ({kinds.get(id(parameter), 'outside the policy')})"
        for name, parameter in trainable.items()
        if name not in (LOG_STD, LOG_SCALE) and parameter.numel() and id(parameter) not in covered
    ]
    if refused:
        listed = ", ".join(refused[:4])
        if len(refused) > 4:
            listed += f" and {len(refused) - 4} more"
        raise UsageError(
            f"K-FAC cannot train {listed}. It trains only the policy's plain nn.Linear and "
            "nn.Conv2d layers, without groups or tied weights. Freeze those parameters, or use "
            "another --optimizer than kfac, which --preset acktr sets."
        )


def _supported_layers(model: nn.Module) -> dict[str, nn.Linear | nn.Conv2d]:
    uses = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
        and type(module) in (nn.Linear, nn.Conv2d, Dense, Conv)  # A subclass may compute anything.
        and getattr(module, "groups", 1) == 1
        and module.weight.requires_grad
        and module.weight.numel()
        and all(p is None or uses[id(p)] == 1 for p in (module.weight, module.bias))
    }
