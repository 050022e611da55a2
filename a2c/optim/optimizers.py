"""The flat vector of parameters, RMSprop, Adam, and the learning-rate schedules.

With all trainable parameters in one vector, clipping and stepping are a few operations. In the
equations, w is a weight and g its gradient.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from math import ceil, log
from typing import Any

import torch
from torch import Tensor, nn

from a2c.distributed.shard import Shard
from a2c.errors import UsageError
from a2c.runtime import cpu
from a2c.runtime.terminal import log_info

# Off the CPU, each parameter starts at a multiple of this, as a tensor from cudaMalloc would.
# cuBLASLt can fault on a bias that is not aligned to 16 bytes.
ALIGNMENT_BYTES = 256
# A parameter keeps its memory layout if it is one of these. In each, the first dimension is the
# outermost in memory, which `FlatParameters.matrices` relies on.
KEPT_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
# The number of steps between two calls of `drop_negligible` on an optimizer's running means.
SWEEP_INTERVAL = 100
# Far above the denormals: a mean that decays by 0.9 a step stays normal until the next sweep.
NEGLIGIBLE = 1e-30
# Smaller entries of an eigenvector are set to zero, since they would make denormal products.
MIN_COMPONENT = 1e-10
# At this step, Adam's bias corrections are exactly 1.
LONG_AFTER_BIAS_CORRECTION = 1e30
STEPS_TO_HALVE = 500_000

# Each gives a factor for --lr, from the environment steps so far and their total.
SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda steps, total: 1.0,
    "linear": lambda steps, total: 1 - steps / total,
    # It ignores the total, so a run follows one curve however long it is meant to be.
    "inverse": lambda steps, total: 1 / (1 + steps / STEPS_TO_HALVE),
}


class FlatParameters:
    """Moves the trainable parameters into one vector. Each parameter becomes a view of it.

    `values` [P] holds the weights, and `grads` [P] their gradient. Off the CPU, there are zeros
    between the parameters to align them, so P depends on the device: to save or compare such a
    vector, use `views`. On the CPU, padding would change how the gradient's norm is rounded.

    `unused` names the parameters that the last loss did not depend on, which optimizers skip.
    Set `may_be_unused` if there can be any: ranks then tell each other which they have used.
    """

    def __init__(
        self, named_parameters: Iterable[tuple[str, nn.Parameter]], *, may_be_unused: bool = False
    ) -> None:
        names: dict[nn.Parameter, str] = {}
        for name, parameter in named_parameters:
            names.setdefault(parameter, name)  # A shared parameter keeps its first name.
        self.by_name = {name: each for each, name in names.items() if each.requires_grad}
        self._frozen = {name: each for each, name in names.items() if not each.requires_grad}
        self.unused: set[str] = set()
        self._may_be_unused = may_be_unused

        first = next(iter(self.by_name.values()))
        alignment = 1 if first.is_cpu else ALIGNMENT_BYTES // first.element_size()
        self._layouts = {}  # Each parameter's shape, strides and offset.
        self.slices = {}  # Where each parameter lies, unless it is empty.
        # A model that is all float64 is allowed, for numerical checks.
        is_double = all(each.dtype == torch.float64 for each in self.by_name.values())
        dtype = torch.float64 if is_double else torch.float32
        addresses: set[int] = set()
        size = 0
        for name, parameter in self.by_name.items():
            is_alias = parameter.data_ptr() in addresses and not parameter.is_meta
            if parameter.dtype != dtype or (is_alias and parameter.numel()):
                raise UsageError(
                    f"the parameter {name} must be {dtype}, and share no memory with another. For "
                    "lower precision, use --amp. To tie weights, write `b.weight = a.weight`."
                )
            addresses.add(parameter.data_ptr())
            is_kept = any(parameter.is_contiguous(memory_format=each) for each in KEPT_LAYOUTS)
            strides = (parameter if is_kept else parameter.detach().contiguous()).stride()
            self._layouts[name] = parameter.shape, strides, size
            if parameter.numel():
                self.slices[name] = slice(size, size + parameter.numel())
            size += ceil(parameter.numel() / alignment) * alignment
        self.values, self.grads = first.new_zeros(size), first.new_zeros(size)
        self._value_views, self._grad_views = self.views(self.values), self.views(self.grads)
        for name, parameter in self.by_name.items():
            parameter.data = self._value_views[name].copy_(parameter.data)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Cuts a vector [P] into a view for each parameter, with its shape and memory layout."""
        return {name: flat.as_strided(*layout) for name, layout in self._layouts.items()}

    def matrices(self, flat: Tensor) -> dict[str, Tensor]:
        """Cuts a vector [P] into a view [outputs, inputs] for each parameter that is not empty.

        The rows are the parameter's first dimension, and the columns all its others, in the order
        of its memory. A bias is one column, and a scalar is [1, 1].
        """
        return {
            name: flat[self.slices[name]].view(shape[0] if shape else 1, -1)
            for name, (shape, _, _) in self._layouts.items()
            if name in self.slices
        }

    def backward(self, loss: Tensor) -> None:
        """Sets `grads` to the gradient of the scalar `loss`.

        A parameter that the loss does not use, or that has since been frozen, gets a gradient of
        zero and is named in `unused`.
        """
        active = [parameter for parameter in self.by_name.values() if parameter.requires_grad]
        grads = iter(torch.autograd.grad(loss, active, allow_unused=True))
        self.unused = set()
        for name, parameter in self.by_name.items():
            grad = next(grads) if parameter.requires_grad else None
            if grad is None:
                self._grad_views[name].zero_()
                self.unused.add(name)
            else:
                self._grad_views[name].copy_(grad.to_dense() if grad.is_sparse else grad)
            # `weight.data = ...` moves a parameter away, and so does an RNN's `flatten_parameters`.
            if parameter.data_ptr() != self._value_views[name].data_ptr():
                parameter.data = self._value_views[name].copy_(parameter.data)
        thawed = ", ".join(name for name, each in self._frozen.items() if each.requires_grad)
        if thawed:
            log_info(f"Warning: {thawed} will not be trained, since training began with it frozen.")
            self._frozen = {}

    def average_over_ranks(self, shard: Shard) -> None:
        """Makes `grads` the mean over all ranks. A parameter that any rank used counts as used."""
        if shard.is_whole:
            return
        # The ranks must take the same step, whatever each has used.
        unused = shard.comm.all_gather_object(self.unused) if self._may_be_unused else [set()]
        self.unused = set.intersection(*unused)
        shard.average(self.grads)

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Scales `grads` down to `max_norm`, unless that is 0, and returns the norm before."""
        norm = self.grads.dot(self.grads).sqrt()
        if max_norm:
            self.grads.mul_((max_norm / (norm + 1e-6)).clamp_(max=1.0))
        return norm

    def shrink(self, factor: Tensor) -> None:
        """Multiplies the weights that the last loss used by `factor`."""
        for part in self.slices_without(self.unused):
            self.values[part].mul_(factor)

    def slices_without(self, names: set[str]) -> list[slice]:
        """Returns slices of the flat vector that cover all parameters but the named ones."""
        if not names:
            return [slice(None)]
        return [part for name, part in self.slices.items() if name not in names]


def adam_step(
    values: Tensor,
    grads: Tensor,
    mean: Tensor,
    mean_square: Tensor,
    *,
    count: Tensor,
    lr: Tensor,
    betas: tuple[float, float],
    eps: float,
) -> None:
    """Takes Adam's step number `count`, from 1, in place. It changes all vectors but `grads`."""
    if cpu.fused_adam and cpu.takes_shortcuts(values):  # This makes one pass over the memory.
        cpu.fused_adam(
            [values], [grads], [mean], [mean_square], [], [count],
            lr=lr, beta1=betas[0], beta2=betas[1], eps=eps,
            weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip
        return
    mean.lerp_(grads, 1 - betas[0])
    mean_square.mul_(betas[1]).addcmul_(grads, grads, value=1 - betas[1])
    # This is 1 - beta^t, which float32 would otherwise round badly while t is small.
    # Without the stack, compiled code would compute it again for each weight.
    first, second = torch.stack([-torch.expm1(count * log(beta)) for beta in betas])
    denominator = mean_square.div(second).sqrt_().add_(eps)
    values.addcdiv_(mean * (lr / first), denominator, value=-1)


def drop_negligible(*tensors: Tensor, below: float = NEGLIGIBLE) -> None:
    """Sets entries of a magnitude under `below` to zero.

    A dead unit's running means would decay into denormals, which slow Intel processors tenfold.
    """
    for tensor in tensors:
        tensor.masked_fill_(tensor.abs() < below, 0)


class Optimizer(ABC):
    """Moves `parameters` against the gradient that they hold, at the learning rate `lr`.

    Call `step` and then `after_step`. The recorder may replay `step`, so the rate and the counts
    that it reads are tensors, and `after_step` does all that varies from step to step.

    As in `torch.optim`, a step skips the parameters that the loss did not use: it changes neither
    their values nor the optimizer's state for them.
    """

    def __init__(self, flat: FlatParameters) -> None:
        self.parameters = flat
        # A CPU's kernels take the rate in double precision, which MPS lacks.
        self.lr = flat.values.new_zeros((), dtype=torch.float64 if flat.values.is_cpu else None)
        self._counts = flat.values.new_zeros(len(flat.slices))  # The steps of each parameter.
        self._count_of = dict(zip(flat.slices, self._counts.unbind(), strict=True))
        # The host knows a parameter's count as all steps less its skipped steps.
        self.steps = 0
        self._skipped_steps: Counter[str] = Counter()
        # A subclass lists its flat vectors here, by name, to have them saved and swept.
        self._running_means: dict[str, Tensor] = {}
        self._layer_states: dict[str, dict[str, Tensor]] = {}  # These are only saved.

    def accumulate_fisher(self, log_probs: Tensor, values: Tensor) -> None:  # noqa: B027
        """Shows K-FAC the forward pass, before each backward pass. Other optimizers ignore it."""

    @abstractmethod
    def step(self) -> None:
        """Takes one step."""

    def after_step(self, unused: set[str]) -> None:
        """Completes a step, given the `parameters.unused` that it had."""
        self.steps += 1
        self._skipped_steps.update(unused)
        if self.steps % SWEEP_INTERVAL == 0:
            drop_negligible(*self._running_means.values())

    def variant(self) -> Hashable:
        """Returns all that decides the operations of `step`, apart from the loss."""
        trained = tuple(each.requires_grad for each in self.parameters.by_name.values())
        return bool(self._skipped_steps), trained

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resume needs. It loads on any device."""
        state: dict[str, Any] = {"steps": self.steps, "skipped_steps": dict(self._skipped_steps)}
        state |= {name: self.parameters.views(mean) for name, mean in self._running_means.items()}
        return state | {"layers": self._layer_states} if self._layer_states else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self._skipped_steps = Counter(state["skipped_steps"])
        for name, count in self._count_of.items():
            count.fill_(self._steps_of(name))
        for name, mean in self._running_means.items():
            for key, view in self.parameters.views(mean).items():
                view.copy_(state[name][key])
        for name, tensors in self._layer_states.items():
            for key, tensor in tensors.items():
                tensor.copy_(state["layers"][name][key])

    def _count_step(self) -> list[tuple[slice, Tensor]]:
        """Returns the slices of the flat vector to update, each with its step's number, from 1."""
        flat = self.parameters
        used = [name for name in flat.slices if name not in flat.unused]
        if not (flat.unused or self._skipped_steps):
            self._counts += 1
            return [(slice(None), self._count_of[used[0]])]
        return [(flat.slices[name], self._count_of[name].add_(1)) for name in used]

    def _steps_of(self, name: str) -> int:
        return self.steps - self._skipped_steps[name]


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
        self._running_means = {"mean_square": self._mean_square}
        self._long_after = flat.values.new_full((), LONG_AFTER_BIAS_CORRECTION)

    def step(self) -> None:
        flat, alpha, eps = self.parameters, self._alpha, self._eps
        for part, _ in self._count_step():
            w, g, v = flat.values[part], flat.grads[part], self._mean_square[part]
            if cpu.fused_adam and cpu.takes_shortcuts(w) and not self._like_tf:
                # Only Adam has a fused kernel. Without momentum it is RMSprop, and its mean is g.
                adam_step(w, g, g, v, count=self._long_after, lr=self.lr, betas=(0, alpha), eps=eps)
            else:
                v.mul_(alpha).addcmul_(g, g, value=1 - alpha)
                denominator = (v + eps).sqrt_() if self._like_tf else v.sqrt().add_(eps)
                w.addcdiv_(g * self.lr, denominator, value=-1)


class Adam(Optimizer):
    """Adam (Kingma and Ba 2015, arXiv:1412.6980), with the paper's betas b1 and b2. At step t:

    m <- b1 * m + (1 - b1) * g
    v <- b2 * v + (1 - b2) * g^2
    w <- w - lr * (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + eps)
    """

    def __init__(self, flat: FlatParameters, eps: float) -> None:
        super().__init__(flat)
        self._eps = eps
        self._mean, self._mean_square = torch.zeros_like(flat.values), torch.zeros_like(flat.values)
        self._running_means = {"mean": self._mean, "mean_square": self._mean_square}

    def step(self) -> None:
        flat = self.parameters
        for part, count in self._count_step():
            vectors = flat.values[part], flat.grads[part], self._mean[part], self._mean_square[part]
            adam_step(*vectors, count=count, lr=self.lr, betas=(0.9, 0.999), eps=self._eps)
