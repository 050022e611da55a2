"""CUDA graphs, which launch a recorded series of kernels in one call.

`Graphed` wraps a function whose tensor operations are the same at every call. A failed capture can
leave CUDA unusable, so the function is first watched in a few ordinary calls. It is captured only
if a graph can hold all of its operations, and if they were the same each time.
"""

import gc
import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from a2c.envs.errors import one_line
from a2c.errors import RunError, is_out_of_memory
from a2c.runtime.terminal import log_info

# The first call lets cuBLAS and cuDNN set themselves up. The next two are watched and compared. The
# last runs unwatched, as the capture will, since torch takes other code paths while it is watched.
WARM_UP_CALLS = 4
WATCHED_CALLS = (1, 2)
# These operations read a status from the GPU.
SOLVERS = ("svd", "eig", "qr", "cholesky", "solve", "lstsq", "inv", "inverse", "pinv", "lu", "det")
# These need the host too, though torch does not tag them so in inference mode.
UNTAGGED = ("nonzero", "is_nonzero", "argwhere", "masked_select", "unique", "bincount")


class Recorder:
    """Runs one function on a stream of its own, since the default one cannot be captured.

    Freeing a graph frees the cuBLAS workspace of its stream, which that stream's other graphs use.
    So no two functions share a recorder, and a function's graphs are all freed together.
    """

    def __init__(self, device: torch.device) -> None:
        gc.collect()  # torch reuses its streams, so an earlier run's graphs must go first.
        self._stream = torch.cuda.Stream(device)

    def warm_up(self, work: Callable[[], Any]) -> tuple[Any, bool]:
        """Returns `work()`, and whether it made the host wait for the GPU."""
        mode, current = torch.cuda.get_sync_debug_mode(), torch.cuda.current_stream()
        self._stream.wait_stream(current)
        watching = warnings.catch_warnings(record=True, action="always")
        with torch.cuda.stream(self._stream), watching as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                current.wait_stream(self._stream)
        return result, any("called a synchronizing" in str(each.message) for each in seen or ())

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Does `work` once. Returns a function that replays it, and the result that it refills."""
        graph = torch.cuda.CUDAGraph()
        inferring = torch.is_inference_mode_enabled()
        # Only this thread is checked, since NCCL's thread goes on making CUDA calls.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        with ExitStack() as exit_stack:
            if gc.isenabled():  # Freeing an earlier run's graph would spoil the capture.
                gc.disable()
                exit_stack.callback(gc.enable)
            # A capture makes tensors for the random generator. Later captures change them in
            # place, perhaps outside inference mode, so they must not be inference tensors.
            with torch.inference_mode(False), capture, torch.inference_mode(inferring):
                result = work()
        graph.replay()  # A capture runs nothing.
        return graph.replay, result


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


@dataclass
class Graphed:
    """Calls `function(*args)` or `function(*args, out=out)` through a graph.

    Each shape of the arguments gets a graph. Tensors among them are copied into it, and the named
    tuple `out` is filled from it. Any other argument must be the same to use the same graph. The
    result is valid until the next call. All graphs are made anew when `variant()` changes.
    """

    name: str
    function: Callable[..., Any]
    recorder: Recorder
    variant: Callable[[], Hashable] = tuple

    def __post_init__(self) -> None:
        self._last_variant = self.variant()
        self._graphs: dict[Hashable, _Graph] = {}
        self._is_eager = False

    def __call__(self, *args: Any, out: Any = None) -> Any:
        if self._is_eager:
            return self.function(*args) if out is None else self.function(*args, out=out)
        variant = self.variant()
        if variant != self._last_variant:
            self._graphs = {}
            self._last_variant = variant
        key = tuple(x.shape if isinstance(x, Tensor) else x for x in (*args, *(out or ())))
        graph = self._graphs.get(key)
        if graph is None:
            graph = self._graphs[key] = _Graph(self.function, self.recorder, args, out)
        _copy_tensors(args, graph.args)
        result = graph.run()
        _copy_tensors(graph.out or (), out or ())
        if graph.obstacle:
            self._is_eager = True
            log_info(left_eager(self.name, f"it {graph.obstacle}"))
        return result


def left_eager(name: str, why: str) -> str:
    return f"--cuda-graphs leaves {name} eager, because {why}."


class _Graph:
    """A function with its own copies of the arguments. It is warmed up, captured, then replayed."""

    def __init__(
        self, function: Callable[..., Any], recorder: Recorder, args: tuple[Any, ...], out: Any
    ) -> None:
        self._function, self._recorder = function, recorder
        self.args = tuple(map(_own_copy, args))
        self.out = out and type(out)(*map(_own_copy, out))
        self.obstacle: str | None = None  # Why it cannot be captured.
        self._warm_ups: list[_Watcher] = []
        self._replay: Callable[[], None] | None = None

    def run(self) -> Any:
        if self._replay is not None:
            self._replay()
        elif len(self._warm_ups) < WARM_UP_CALLS:
            return self._warm_up()
        else:
            try:
                self._replay, self._result = self._recorder.record(self._work)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise RunError(
                    f"a CUDA graph could not be captured ({one_line(error)[:200]}). The last "
                    "checkpoint is intact. Resume with --no-cuda-graphs."
                ) from error
        return self._result

    def _work(self) -> Any:
        if self.out is None:
            return self._function(*self.args)
        return self._function(*self.args, out=self.out)

    def _warm_up(self) -> Any:
        watcher = _Watcher()
        with watcher if len(self._warm_ups) in WATCHED_CALLS else nullcontext():
            result, has_waited = self._recorder.warm_up(self._work)
        self._warm_ups.append(watcher)
        if len(self._warm_ups) == WARM_UP_CALLS:
            first, second = (self._warm_ups[number] for number in WATCHED_CALLS)
            if second.obstacle or has_waited:
                self.obstacle = second.obstacle or "waits for the GPU"
            elif first.operations != second.operations:
                self.obstacle = "does other operations from one call to the next"
        return result


class _Watcher(TorchDispatchMode):
    """Lists torch's operations with all that a graph would fix, and finds any that it cannot hold.

    A graph fixes Python's numbers, and the addresses of the tensors that outlive the call.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Any] = []
        self.obstacle: str | None = None
        self._made: set[int] = set()  # The addresses of the memory that the call allocated.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = _leaves([args, list((kwargs or {}).values())])
        self.operations.append((func, *map(self._describe, inputs)))
        result = func(*args, **kwargs or {})
        outputs = _leaves(result)
        self._made |= _addresses(outputs) - _addresses(inputs)
        if not self.obstacle and _needs_the_host(func, args, [*inputs, *outputs]):
            self.obstacle = f"calls {func.overloadpacket.__name__}, which a graph cannot hold"
        return result

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value)
        return value.shape, None if _addresses([value]) <= self._made else value.data_ptr()


def _needs_the_host(func: Any, args: Any, values: list[Any]) -> bool:
    """Returns whether an operation reads from the GPU, copies to it, or has its own generator."""
    name = func.overloadpacket.__name__
    tensors = [each for each in values if isinstance(each, Tensor)]
    if name.startswith("index"):  # Only a mask makes its shape depend on the data.
        is_shaped_by_data = any(getattr(x, "dtype", None) == torch.bool for x in _leaves(args[1]))
    else:
        is_shaped_by_data = torch.Tag.dynamic_output_shape in func.tags
    return (
        is_shaped_by_data
        or name in UNTAGGED
        or name == "lift_fresh"  # A tensor is made from Python's numbers.
        or torch.Tag.data_dependent_output in func.tags
        or ("linalg" in name and any(word.startswith(SOLVERS) for word in name.split("_")))
        or any(tensor.is_sparse or tensor.device != tensors[0].device for tensor in tensors)
        or any(isinstance(each, torch.Generator) for each in values)
    )


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]


def _addresses(values: list[Any]) -> set[int]:
    dense = (each for each in values if isinstance(each, Tensor) and not each.is_sparse)
    return {tensor.untyped_storage().data_ptr() for tensor in dense}


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _copy_tensors(sources: tuple[Any, ...], targets: tuple[Any, ...]) -> None:
    for source, target in zip(sources, targets, strict=True):
        if isinstance(target, Tensor):
            target.copy_(source)
