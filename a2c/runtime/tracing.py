"""Traces a function: lists its tensor operations, so that they can be replayed without its Python.

Tracing runs the function and then undoes what it wrote, so it changes nothing in a run. torch's
own tracers take seconds to import, and do not follow tensors that the function finds by itself.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from a2c.runtime import cpu

# These operations read a status from the GPU.
SOLVERS = ("svd", "eig", "qr", "cholesky", "solve", "lstsq", "inv", "inverse", "pinv", "lu", "det")
# These need the host too, though torch does not tag them so in inference mode.
UNTAGGED = ("nonzero", "is_nonzero", "argwhere", "masked_select", "unique", "bincount")


class CannotReplay(Exception):
    """A function must stay eager. The message can follow the word "because"."""


@dataclass(frozen=True)
class Value:
    """Stands for a tensor in a `Program`. Tensors are numbered in the order of their first use."""

    number: int


class Operation(NamedTuple):
    """One call of an operator, such as "aten.add.Tensor"."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    results: list[Value]


class Layout(NamedTuple):
    """Where a tensor's elements lie in memory, as `as_strided` takes it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, origin: int = 0) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()) - origin)

    @property
    def end(self) -> int:
        """The offset just past the last element."""
        if 0 in self.shape:
            return self.offset
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((size - 1) * stride for size, stride in steps) + 1


class Input(NamedTuple):
    """A block of memory that a `Program` takes, with the tensors that lie in it."""

    dtype: torch.dtype
    layout: Layout
    views: dict[Value, Layout]


class Program(NamedTuple):
    """A function's operations as plain data. It returns nothing, and writes into its inputs."""

    inputs: list[Input]
    operations: list[Operation]

    def run(self, *inputs: Tensor) -> None:
        values = {
            value: tensor if layout == each.layout else _view(tensor, layout)
            for each, tensor in zip(self.inputs, inputs, strict=True)
            for value, layout in each.views.items()
        }
        for name, args, kwargs, results in self.operations:
            args, kwargs = _replaced([args, kwargs], Value, values.__getitem__)
            result = attrgetter(name)(torch.ops)(*args, **kwargs)
            values.update(zip(results, _found(result, Tensor), strict=True))


@dataclass(frozen=True)
class Trace:
    """What one call of a function did.

    `program` takes the call's own tensors, and then `state`, which holds all other tensors that it
    read or wrote. Running it refills any tensors that the call left behind, such as its `result`.
    """

    program: Program
    state: list[Tensor]
    written: list[Tensor]
    result: Any
    draws_random_numbers: bool

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Undoes what any calls of the function write inside the block."""
        before = [(tensor, tensor.clone()) for tensor in self.written]
        yield
        for tensor, contents in before:
            tensor.copy_(contents)


def trace(work: Callable[[], Any], arguments: Sequence[Tensor]) -> Trace:
    """Traces `work()`, or raises `CannotReplay`. A replay may put other tensors for `arguments`."""
    _Tracer(arguments).call(work)  # A first call may make what later ones reuse.
    first, second = _Tracer(arguments), _Tracer(arguments)
    first.call(work)
    result = second.call(work)
    if second.obstacle:
        raise CannotReplay(f"it calls {second.obstacle}, which cannot be replayed")
    if first.summary() != second.summary():
        raise CannotReplay("it does other operations from one call to the next")
    return second.finish(result)


class _Tracer(TorchDispatchMode):
    """Sees each of torch's operations, with those of the backward pass."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.obstacle: str | None = None  # The first operation that cannot be replayed.
        self._operations: list[Operation] = []
        self._draws_random_numbers = False
        self._values = WeakIdKeyDictionary()
        self._count = 0
        self._older: dict[Value, Tensor] = {}  # The tensors that were there before the call.
        self._older_storages: set[torch.UntypedStorage] = set()
        self._arguments = [self._value_of(tensor) for tensor in arguments]
        self._written: list[Tensor] = []
        self._undoing = ExitStack()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler.

    def call(self, work: Callable[[], Any]) -> Any:
        """Returns `work()`, and undoes its writes."""
        with gc_paused(), self._undoing, cpu.without_shortcuts(), self:
            result = work()
        self._left_behind = [
            (tensor, value)
            for tensor, value in self._values.items()
            if not tensor.is_sparse and tensor.untyped_storage() not in self._older_storages
        ]
        return result

    def summary(self) -> Any:
        """Returns all that a replay would fix: Python's numbers, and the addresses of tensors."""
        dense = (each for each in self._older.values() if not each.is_sparse)
        return repr(self._operations), [(each.data_ptr(), Layout.of(each)) for each in dense]

    def finish(self, result: Any) -> Trace:
        """Returns the trace of the call that gave `result`."""
        for tensor, value in self._left_behind:
            tensor.data = tensor.detach().clone()  # So that it shares its memory with no other.
            target = self._new_value(tensor)
            self._older[target] = tensor
            self._operations.append(Operation("aten.copy_.default", [target, value], {}, [target]))

        arguments = {value: self._older.pop(value) for value in self._arguments}
        by_storage: dict[torch.UntypedStorage, dict[Value, Tensor]] = {}
        for value, tensor in self._older.items():
            by_storage.setdefault(tensor.untyped_storage(), {})[value] = tensor
        is_argument_shared = any(x.untyped_storage() in by_storage for x in arguments.values())
        has_two_types = any(
            len({x.dtype for x in each.values()}) > 1 for each in by_storage.values()
        )
        if is_argument_shared or has_two_types:
            raise CannotReplay("it reads the same memory in two ways")
        blocks = [{value: tensor} for value, tensor in arguments.items()]
        inputs = [_as_input(block) for block in (*blocks, *by_storage.values())]
        return Trace(
            program=Program([each for each, _ in inputs], self._operations),
            state=[tensor for _, tensor in inputs[len(blocks) :]],
            written=self._written,
            result=result,
            draws_random_numbers=self._draws_random_numbers,
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        described = _replaced([args, kwargs], Tensor, self._value_of)
        self._prepare_to_undo(func, args, kwargs)
        result = func(*args, **kwargs)
        results = [self._new_value(tensor) for tensor in _found(result, Tensor)]
        self._operations.append(Operation(str(func), *described, results))  # type: ignore[call-arg]
        self._draws_random_numbers |= torch.Tag.nondeterministic_seeded in func.tags
        if not self.obstacle and _needs_the_host(func, args, [args, kwargs, result]):
            self.obstacle = func.overloadpacket.__name__
        return result

    def _value_of(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            self._older[self._new_value(tensor)] = tensor
            if not tensor.is_sparse:
                self._older_storages.add(tensor.untyped_storage())
        value: Value = self._values[tensor]
        return value

    def _new_value(self, tensor: Tensor) -> Value:
        self._count += 1
        value = self._values[tensor] = Value(self._count)
        return value

    def _prepare_to_undo(self, func: Any, args: Any, kwargs: Any) -> None:
        for generator in _found([args, kwargs], torch.Generator):
            self._undoing.callback(generator.set_state, generator.get_state())
        parameters = func._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        writable = [given.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
        for tensor in _found(writable, Tensor):
            if not tensor.is_sparse and tensor.untyped_storage() in self._older_storages:
                self._written.append(tensor.detach())
                self._undoing.callback(self._written[-1].copy_, self._written[-1].clone())


@contextmanager
def gc_paused() -> Iterator[None]:
    """Stops Python's collector of cycles from freeing anything inside the block."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _as_input(views: dict[Value, Tensor]) -> tuple[Input, Tensor]:
    """Makes one input of tensors that share a storage, so that a compiler knows where they meet."""
    layouts = {Layout.of(tensor) for tensor in views.values()}
    origin = min(layout.offset for layout in layouts)
    block = next(iter(views.values())).detach()
    if len(layouts) > 1:
        block = block.as_strided([max(layout.end for layout in layouts) - origin], [1], origin)
    within = {value: Layout.of(tensor, origin) for value, tensor in views.items()}
    return Input(block.dtype, Layout.of(block, origin), within), block


def _view(block: Tensor, layout: Layout) -> Tensor:
    """Avoids `as_strided` where it can, since Inductor cannot write into a view of its result."""
    if layout.end - layout.offset != prod(layout.shape):
        return block.as_strided(
            layout.shape, layout.strides, block.storage_offset() + layout.offset
        )
    outermost_first = np.argsort(np.negative(layout.strides), stable=True)
    dense = block[layout.offset : layout.end].view([layout.shape[axis] for axis in outermost_first])
    return dense.permute(np.argsort(outermost_first).tolist())


def _needs_the_host(func: Any, args: Any, values: list[Any]) -> bool:
    """Returns whether an operation reads from the GPU, copies to it, or has its own generator."""
    name, tensors = func.overloadpacket.__name__, _found(values, Tensor)
    if name.startswith("index"):  # Only a mask makes its shape depend on the data.
        is_shaped_by_data = any(each.dtype == torch.bool for each in _found(args[1], Tensor))
    else:
        is_shaped_by_data = torch.Tag.dynamic_output_shape in func.tags
    return (
        is_shaped_by_data
        or name in UNTAGGED
        or name == "lift_fresh"  # A tensor is made from Python's numbers.
        or torch.Tag.data_dependent_output in func.tags
        or ("linalg" in name and any(word.startswith(SOLVERS) for word in name.split("_")))
        or any(tensor.is_sparse or tensor.device != tensors[0].device for tensor in tensors)
        or bool(_found(values, torch.Generator))
    )


def _found(tree: Any, kind: type) -> list[Any]:
    """Returns the leaves of one type among nested lists, tuples and dicts."""
    leaves: list[Any] = []
    _replaced(tree, kind, leaves.append)
    return leaves


def _replaced(tree: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    if isinstance(tree, list | tuple):
        return [_replaced(item, kind, replace) for item in tree]
    if isinstance(tree, dict):
        return {key: _replaced(item, kind, replace) for key, item in tree.items()}
    return replace(tree) if isinstance(tree, kind) else tree
