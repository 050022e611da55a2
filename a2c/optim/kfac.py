"""K-FAC (Martens and Grosse 2015) as ACKTR uses it (Wu et al. 2017, arXiv:1708.05144).

Let g be the gradient, and F the Fisher matrix of the policy and the value function. A step is

    v = (F + DAMPING * I)^-1 g                        the natural gradient
    v <- v * min(1, sqrt(KL_CLIP / (lr^2 * v.g)))     the trust region
    u <- MOMENTUM * u + (1 - MOMENTUM) * v
    w <- w - lr * u

F has one block for each layer, which is the Kronecker product of two factors. A is the mean outer
product of the layer's inputs, and G is that of the gradients at its outputs. In a convolution every
patch is an input, and G is summed over the patches of an image (Grosse and Martens 2016).
"""

from collections import Counter
from dataclasses import dataclass
from math import ceil, gcd
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from a2c.distributed.shard import Shard
from a2c.errors import UsageError
from a2c.networks.encoders import Conv, Dense
from a2c.networks.heads import SCALE_SPEED
from a2c.optim.optimizers import MIN_COMPONENT, FlatParameters, Optimizer, drop_negligible
from a2c.runtime.cpu import for_solver, times_transposed
from a2c.runtime.devices import on_device, upload
from a2c.runtime.seeding import Stream, seed_of

DAMPING = 0.01
MOMENTUM = 0.9
STATISTICS_DECAY = 0.99
KL_CLIP = 0.001
EIGEN_INTERVAL = 10  # The steps between two eigendecompositions of a layer's factors.
# A convolution's A comes from about this many patches. All of them would cost more than the update.
MAX_PATCHES = 8192
LOG_STD, LOG_SCALE = "actor.log_std", "actor.log_scale"
LOG_STD_FISHER = 2.0  # The exact Fisher information of a Gaussian's log standard deviation.


class Kfac(Optimizer):
    """The K-FAC optimizer for the layers of `model`. Call `accumulate_fisher` before each step.

    A step may need new inverses, which cannot be recorded, so `after_step` takes it.
    """

    def __init__(self, flat: FlatParameters, model: nn.Module, seed: int, shard: Shard) -> None:
        super().__init__(flat)
        self._seed, self._shard = seed, shard
        self._natural, self._velocity = torch.zeros_like(flat.values), torch.zeros_like(flat.values)
        self._running_means = {"velocity": self._velocity}
        self._generator = torch.Generator()
        self._noise: Tensor | None = None  # [T, N] For the values of all ranks in the next step.
        self._step_number = flat.values.new_zeros(1, dtype=torch.int64)
        grads, naturals = flat.matrices(flat.grads), flat.matrices(self._natural)
        name_of: dict[Any, str] = {each: name for name, each in flat.by_name.items()}
        refused = grads.keys() - {LOG_STD, LOG_SCALE}
        self._layers: dict[str, _Layer] = {}
        for name, module in _supported_layers(model).items():
            parts = [name_of[each] for each in (module.weight, module.bias) if each in name_of]
            refused -= set(parts)
            views = [grads[part] for part in parts], [naturals[part] for part in parts]
            self._layers[name] = _Layer(module, shard, parts[0], *views)
        if refused:
            raise UsageError(
                f"K-FAC cannot train {min(refused)}. It trains only the policy's plain nn.Linear "
                "and nn.Conv2d layers, without groups or tied weights. Freeze all others, or use "
                "another --optimizer than kfac, which --preset acktr sets."
            )
        self._layer_states = {name: layer.state for name, layer in self._layers.items()}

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
            output_grads = [next(grads) for _ in layer.calls]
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
        for layer in self._layers.values():
            if layer.weight_name in unused:
                continue
            steps = self._steps_of(layer.weight_name)
            for side, factor in zip("ag", layer.new_factors, strict=True):
                layer.state[side].lerp_(factor, 1 - STATISTICS_DECAY if steps else 1.0)
            if steps % EIGEN_INTERVAL == 0:
                layer.decompose()
            layer.precondition()
        divergence = self.lr**2 * self._natural.dot(flat.grads).abs()
        self._natural *= (KL_CLIP / divergence).sqrt().clamp(max=1)
        for part in flat.slices_without(unused):
            self._velocity[part].lerp_(self._natural[part], 1 - MOMENTUM)
            flat.values[part].addcmul_(self._velocity[part], self.lr, value=-1)
        super().after_step(unused)
        self._prepare_step()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._prepare_step()

    def _prepare_step(self) -> None:
        self._step_number.fill_(self.steps)
        if self._noise is not None:
            self._generator.manual_seed(seed_of(self._seed, Stream.FISHER, self.steps))
            upload(torch.randn(self._noise.shape, generator=self._generator).numpy(), self._noise)

    def _check_no_layer_was_bypassed(self, likelihood: Tensor) -> None:
        """Refuses a weight that is used without calling its layer, since no hook sees the input."""
        for name, layer in self._layers.items():
            weight = self.parameters.by_name[layer.weight_name]
            if layer.calls or not weight.requires_grad:
                continue
            (grad,) = torch.autograd.grad(likelihood, weight, retain_graph=True, allow_unused=True)
            if grad is not None:
                raise UsageError(
                    f"K-FAC cannot train {name}, because the network uses its weight without "
                    "calling the layer. Write `layer(x)`, or use another --optimizer than kfac."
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


@dataclass
class _Layer:
    """A weight and its bias, treated as one matrix whose last column sees an input of 1.

    `grads` and `naturals` are views of the gradient and the natural gradient: [outputs, inputs]
    for the weight, and then [outputs, 1] for the bias if that is trained. `state` holds A and G as
    "a" and "g", with their eigenvectors and eigenvalues. `new_factors` holds the A and G of
    the latest rollout alone.
    """

    module: nn.Linear | nn.Conv2d
    shard: Shard
    weight_name: str
    grads: list[Tensor]
    naturals: list[Tensor]

    def __post_init__(self) -> None:
        # The input and output of each call since the last update. An LSTM calls at every step.
        self.calls: list[tuple[Tensor, Tensor]] = []
        self.module.register_forward_hook(_CallRecorder(self.calls), with_kwargs=True)
        self._widths = [part.shape[1] for part in self.grads]
        self.state: dict[str, Tensor] = {}
        for side, size in (("a", sum(self._widths)), ("g", len(self.grads[0]))):
            self.state[side] = self.grads[0].new_zeros(size, size)
            self.state[f"{side}_vectors"] = self.grads[0].new_zeros(size, size)
            self.state[f"{side}_values"] = self.grads[0].new_zeros(size)
        self.new_factors = [torch.zeros_like(self.state[side]) for side in "ag"]
        self._turns: dict[tuple[int, int], list[Tensor]] = {}

    def factors(self, output_grads: list[Any], steps: int, update: Tensor) -> list[Tensor]:
        """Returns this rank's A and G for a rollout of `steps` steps, and forgets the calls.

        `output_grads` has the log-likelihood's gradient at the output of each call. It is None
        for a call that the policy had no part in, such as an objective's, which does not count.
        """
        dtype = self.state["a"].dtype
        input_rows, grad_rows = [], []
        count: Tensor | int = 0
        for (given, _), grad in zip(self.calls, output_grads, strict=True):
            if grad is None or not grad.numel():
                continue
            given, grad = given.to(dtype), grad.to(dtype)
            rows: Tensor | int
            if isinstance(self.module, nn.Conv2d):
                grad = grad.movedim(-3, -1)
                given, rows = self._some_patches(self.module, given, grad, steps, update)
            else:
                given, rows = self._with_ones(given), given[..., 0].numel()
            input_rows.append(given.reshape(-1, given.shape[-1]))
            grad_rows.append(grad.reshape(-1, grad.shape[-1]))
            count = count + rows
        self.calls.clear()
        if not input_rows:
            return [torch.zeros_like(self.state[side]) for side in "ag"]
        inputs, grads = torch.cat(input_rows), torch.cat(grad_rows)
        return [
            times_transposed(inputs.T, inputs.T) / count,
            times_transposed(grads.T, grads.T) / (steps * self.shard.size),
        ]

    def _with_ones(self, inputs: Tensor) -> Tensor:
        return nn.functional.pad(inputs, (0, 1), value=1) if len(self.grads) == 2 else inputs

    def _some_patches(
        self, conv: nn.Conv2d, images: Tensor, output_grad: Tensor, steps: int, update: Tensor
    ) -> tuple[Tensor, Tensor | int]:
        """Returns a sample of the patches, and the count that turns a sum over it into a mean."""
        images = images.reshape(-1, *images.shape[-3:])
        samples = steps * self.shard.size
        patches = output_grad[..., 0].numel()
        if len(images) % samples:  # The images cannot be traced to steps and environments.
            return self._with_ones(_patches(conv, images)), patches
        key = steps, patches // samples
        if key not in self._turns:
            self._turns[key] = self._plan_turns(*key)
        tables = self._turns[key]
        ours, is_real, count = (each.index_select(0, update % len(each))[0] for each in tables)
        chosen = images.unflatten(0, (samples, -1)).index_select(0, ours).flatten(0, 1)
        rows = self._with_ones(_patches(conv, chosen)).unflatten(0, (len(ours), -1))
        return rows * is_real.view(-1, 1, 1, 1, 1), count

    def _plan_turns(self, steps: int, patches_each: int) -> list[Tensor]:
        """Returns three tables, with a row for each turn of `sample_turns`.

        They hold this rank's samples, which are padded so that every update has the same shapes,
        which of those are real, and the count that turns a sum over their patches into a mean.
        """
        shard = self.shard
        turns = sample_turns(steps, shard.total, patches_each)
        ours = [np.flatnonzero(turns[:, shard.rows] == turn) for turn in range(turns.max() + 1)]
        width = max(map(len, ours))
        samples = np.stack([np.pad(each, (0, width - len(each))) for each in ours])
        is_real = np.arange(width) < np.array([[len(each)] for each in ours])
        counts = (np.bincount(turns.ravel()) * patches_each * shard.share).astype(np.float32)
        return [on_device(array, self.state["a"].device) for array in (samples, is_real, counts)]

    def decompose(self) -> None:
        """Recomputes the eigenvectors and eigenvalues of A and G."""
        for side in "ag":
            drop_negligible(self.state[side])
            factor = for_solver(self.state[side])
            try:
                values, vectors = torch.linalg.eigh(factor)
            except RuntimeError:  # Dead units repeat the eigenvalue 0 many times.
                values, vectors = torch.linalg.eigh(factor.double())
            drop_negligible(vectors, below=MIN_COMPONENT)
            self.state[f"{side}_values"].copy_(values.clamp(min=0).to(factor.dtype))
            self.state[f"{side}_vectors"].copy_(vectors.to(factor.dtype))

    def precondition(self) -> None:
        """Solves (G (x) A + damping I) natural = gradient, in the eigenbases of the factors."""
        a, g = self.state["a_vectors"], self.state["g_vectors"]
        rotated = times_transposed(g.T @ torch.cat(self.grads, 1), a.T)
        rotated /= self.state["g_values"].outer(self.state["a_values"]) + DAMPING
        natural = times_transposed(g @ rotated, a)
        for view, part in zip(self.naturals, natural.split(self._widths, 1), strict=True):
            view.copy_(part)


@dataclass
class _CallRecorder:
    """A forward hook that appends the input and output of each differentiable call to `calls`."""

    calls: list[tuple[Tensor, Tensor]] | None = None

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        if self.calls is None or not output.requires_grad:
            return output
        self.calls.append(((args[0] if args else kwargs["input"]).detach(), output))
        return output.clone()  # Or an in-place activation would change what was recorded.

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module, such as a target network, gets a hook that records nothing."""
        return _CallRecorder, ()


def sample_turns(steps: int, num_envs: int, patches_each: int) -> np.ndarray:
    """Returns the turn in which each sample [T, N] of a rollout gives its patches to a layer's A.

    Successive updates take the turns in order. The samples of one turn have about `MAX_PATCHES`
    patches in all, and are spread evenly over the environments.
    """
    size = steps * num_envs
    stride = min(ceil(size * patches_each / MAX_PATCHES), size)
    step, env = np.indices((steps, num_envs))
    common = gcd(stride, num_envs)
    if common > 1:
        # Such a stride comes back to its first environment before it has met all the others.
        env = (env + step // (stride // common)) % num_envs
    turns: np.ndarray = (step * num_envs + env) % stride
    return turns


def _patches(conv: nn.Conv2d, images: Tensor) -> Tensor:
    """Cuts images [B, C, H, W] into patches [B, H', W', inputs], ordered as the weights are."""
    if isinstance(conv, Conv):
        images = images * conv.input_scale
    spans = [gap * (n - 1) + 1 for n, gap in zip(conv.kernel_size, conv.dilation, strict=True)]
    if isinstance(conv.padding, str):
        margins = [((n - 1) // 2, n // 2) if conv.padding == "same" else (0, 0) for n in spans]
    else:
        margins = [(n, n) for n in conv.padding]
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    windows = nn.functional.pad(images, [*margins[1], *margins[0]], mode)
    windows = windows.unfold(2, spans[0], conv.stride[0]).unfold(3, spans[1], conv.stride[1])
    windows = windows[..., :: conv.dilation[0], :: conv.dilation[1]]  # [B, C, H', W', h, w]
    return windows.movedim(1, 3 if conv.weight.is_contiguous() else 5).flatten(3)
