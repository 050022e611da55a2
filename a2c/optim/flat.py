"""All trainable parameters in one vector, so that clipping and stepping are a few operations."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from a2c.distributed.shard import Shard
from a2c.errors import UsageError
from a2c.runtime.terminal import log_info

# Off the CPU, each parameter starts at a multiple of this, as a tensor from cudaMalloc would.
# cuBLASLt can fault on a bias that is not aligned to 16 bytes.
ALIGNMENT_BYTES = 256
# A parameter keeps its memory layout if it is one of these. In each, the first dimension is the
# outermost in memory, which `FlatParameters.matrices` relies on.
KEPT_LAYOUTS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


class _Layout(NamedTuple):
    """Where one parameter lies in the flat vector, as the arguments of `Tensor.as_strided`."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def trainable_parameters(
    named_parameters: Iterable[tuple[str, nn.Parameter]],
) -> dict[str, nn.Parameter]:
    """Returns the parameters that require a gradient, each once and under its first name.

    Raises a `UsageError` that names any parameter that cannot be part of one flat vector.
    """
    unique: dict[int, tuple[str, nn.Parameter]] = {}
    for name, parameter in named_parameters:
        if parameter.requires_grad:
            unique.setdefault(id(parameter), (name, parameter))
    trainable = dict(unique.values())
    # A model that is all float64 is allowed, for numerical checks. A policy's heads are float32.
    is_all_double = all(parameter.dtype == torch.float64 for parameter in trainable.values())
    name_at_address: dict[int, str] = {}
    for name, parameter in trainable.items():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(
                f"the parameter {name} has no shape, because its lazy layer has never been "
                "called. Give the layer its input size, or remove it."
            )
        if parameter.dtype != torch.float32 and not is_all_double:
            raise UsageError(
                f"the parameter {name} is {parameter.dtype}, and trainable parameters must be "
                "torch.float32. Create it as float32. To compute in lower precision, use --amp."
            )
        if parameter.numel() and not parameter.is_meta:
            other = name_at_address.setdefault(parameter.data_ptr(), name)
            if other != name:
                raise UsageError(
                    f"the parameters {other} and {name} are two objects with the same memory. To "
                    "tie weights, give both layers one nn.Parameter: `b.weight = a.weight`."
                )
    return trainable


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
        named_parameters = list(named_parameters)
        self.by_name = trainable_parameters(named_parameters)
        self.unused: set[str] = set()
        self._may_be_unused = may_be_unused
        self._frozen = {name: p for name, p in named_parameters if not p.requires_grad}
        first = next(iter(self.by_name.values()))
        alignment = 1 if first.is_cpu else ALIGNMENT_BYTES // first.element_size()
        self._layouts: dict[str, _Layout] = {}
        size = 0
        for name, parameter in self.by_name.items():
            is_kept = any(parameter.is_contiguous(memory_format=each) for each in KEPT_LAYOUTS)
            strides = (parameter if is_kept else parameter.detach().contiguous()).stride()
            self._layouts[name] = _Layout(parameter.shape, strides, size)
            padding = -parameter.numel() % alignment
            size += parameter.numel() + padding
        self.values = first.new_zeros(size)
        self.grads = first.new_zeros(size)
        self.slices = {
            name: slice(offset, offset + shape.numel())
            for name, (shape, _, offset) in self._layouts.items()
            if shape.numel()
        }
        self._parameters = list(self.by_name.values())
        self._value_views = list(self.views(self.values).values())
        self._grad_views = list(self.views(self.grads).values())
        for parameter, view in zip(self._parameters, self._value_views, strict=True):
            parameter.data = view.copy_(parameter.data)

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

    def fill(self, flat: Tensor, by_name: dict[str, Tensor]) -> None:
        """Copies a tensor for each parameter into a vector [P]. This undoes `views`."""
        for name, view in self.views(flat).items():
            view.copy_(by_name[name])

    def backward(self, loss: Tensor) -> None:
        """Sets `grads` to the gradient of the scalar `loss`.

        A parameter that the loss does not use, or that has since been frozen, gets a gradient of
        zero and is named in `unused`.
        """
        active = [parameter for parameter in self._parameters if parameter.requires_grad]
        grads = iter(torch.autograd.grad(loss, active, allow_unused=True))
        self.unused = set()
        for (name, parameter), view in zip(self.by_name.items(), self._grad_views, strict=True):
            grad = next(grads) if parameter.requires_grad else None
            if grad is None:
                view.zero_()
                self.unused.add(name)
            else:
                view.copy_(grad.to_dense() if grad.is_sparse else grad)
        self._take_back_moved_parameters()
        self._warn_of_unfrozen_parameters()

    def average_over_ranks(self, shard: Shard) -> None:
        """Makes `grads` the mean over all ranks. A parameter that any rank used counts as used."""
        if shard.is_whole:
            return
        if self._may_be_unused:
            self.unused = set.intersection(*shard.comm.all_gather_object(self.unused))
        else:
            self.unused = set()  # The ranks must take the same step, whatever each has used.
        shard.average(self.grads)

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Scales `grads` down to a norm of at most `max_norm`, and returns the norm before.

        A `max_norm` of 0 clips nothing.
        """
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

    def _take_back_moved_parameters(self) -> None:
        """Makes each parameter a view of `values` again, or it would no longer be trained.

        `weight.data = ...` moves a parameter elsewhere, and so does an RNN's `flatten_parameters`.
        """
        for parameter, view in zip(self._parameters, self._value_views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.data)

    def _warn_of_unfrozen_parameters(self) -> None:
        unfrozen = [name for name, each in self._frozen.items() if each.requires_grad]
        if unfrozen:
            log_info(
                f"Warning: {', '.join(unfrozen)} will not be trained, because requires_grad was "
                "False when training began. To train a parameter late, freeze it after the start."
            )
            self._frozen = {name: p for name, p in self._frozen.items() if name not in unfrozen}
