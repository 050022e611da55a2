"""CUDA graphs, which launch a recorded series of kernels in one call.

`Graphed` wraps a function whose tensor operations are the same at every call. A failed capture can
leave CUDA unusable, so the function is first watched in a few ordinary calls. It is captured only
if a graph can hold all of its operations, and if they were the same each time.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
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
# The shapes of these outputs depend on the data. In inference mode, torch does not tag them so.
SHAPED_BY_DATA = ("nonzero", "argwhere", "masked_select", "unique", "bincount")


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
        mode = torch.cuda.get_sync_debug_mode()
        with self._on_own_stream(), warnings.catch_warnings(record=True, action="always") as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return result, any("called a synchronizing" in str(each.message) for each in seen or ())

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Does `work` once. Returns a function that replays it, and the result that it refills."""
        graph = torch.cuda.CUDAGraph()
        inferring = torch.is_inference_mode_enabled()
        # Only this thread is checked, since NCCL's thread goes on making CUDA calls.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        # A capture makes tensors for the random generator. Later captures change them in place,
        # perhaps outside inference mode, so they must not be inference tensors.
        with _gc_paused(), torch.inference_mode(False), capture, torch.inference_mode(inferring):
            result = work()
        graph.replay()  # A capture runs nothing.
        return graph.replay, result

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)


def can_capture(device: torch.device) -> bool:
    """Returns whether `device` has graphs."""
    return device.type == "cuda"


class Graphed:
    """Calls `function(*args)` or `function(*args, out=out)` through a graph.

    Each shape of the arguments gets a graph. Tensors among them are copied into it, and the named
    tuple `out` is filled from it. Any other argument must be the same to use the same graph. The
    result is valid until the next call. All graphs are made anew when `variant()` changes.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        recorder: Recorder,
        variant: Callable[[], Hashable] = tuple,
    ) -> None:
        self._name = name
        self._function = function
        self._recorder = recorder
        self._variant = variant
        self._last_variant = variant()
        self._graphs: dict[Hashable, _Graph] = {}
        self._is_eager = False

    def __call__(self, *args: Any, out: Any = None) -> Any:
        if self._is_eager:
            return self._function(*args) if out is None else self._function(*args, out=out)
        variant = self._variant()
        if variant != self._last_variant:
            self._graphs = {}
            self._last_variant = variant
        key = tuple(x.shape if isinstance(x, Tensor) else x for x in (*args, *(out or ())))
        graph = self._graphs.get(key)
        if graph is None:
            graph = self._graphs[key] = _Graph(self._function, self._recorder, args, out)
        _copy_tensors(args, graph.args)
        result = graph.run()
        _copy_tensors(graph.out or (), out or ())
        if graph.obstacle:
            self._is_eager = True
            log_info(left_eager(self._name, f"it {graph.obstacle}"))
        return result


def left_eager(name: str, why: str) -> str:
    """Returns the note that tells the user which work is not captured."""
    return f"--cuda-graphs leaves {name} eager, because {why}."


class _Graph:
    """A function with its own copies of the arguments. It is warmed up, captured, then replayed."""

    def __init__(
        self, function: Callable[..., Any], recorder: Recorder, args: tuple[Any, ...], out: Any
    ) -> None:
        self._function = function
        self._recorder = recorder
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
            self._capture()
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

    def _capture(self) -> None:
        try:
            self._replay, self._result = self._recorder.record(self._work)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise RunError(
                f"a CUDA graph could not be captured ({one_line(error)[:200]}). The last "
                "checkpoint is intact. Resume with --no-cuda-graphs."
            ) from error


class _Watcher(TorchDispatchMode):
    """Lists torch's operations with all that a graph would fix, and finds any that it cannot hold.

    A graph fixes Python's numbers, and the addresses of the tensors that outlive the call.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Any] = []
        self.obstacle: str | None = None
        self._made: set[int] = set()  # The addresses of the memory that the call allocated.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        inputs = _leaves([args, list((kwargs or {}).values())])
        self.operations.append((func, *map(self._describe, inputs)))
        result = func(*args, **kwargs or {})
        outputs = _leaves(result)
        self._made |= _addresses(outputs) - _addresses(inputs)
        self.obstacle = self.obstacle or _obstacle(func, args, inputs, outputs)
        return result

    def _describe(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return repr(value)
        return value.shape, None if _addresses([value]) <= self._made else value.data_ptr()


def _obstacle(func: Any, args: Any, inputs: list[Any], outputs: list[Any]) -> str | None:
    """Returns why a graph cannot hold this operation, or None if it can."""
    name = func.overloadpacket.__name__
    tensors = [each for each in (*inputs, *outputs) if isinstance(each, Tensor)]
    if name.startswith("index"):  # Only a mask makes its shape depend on the data.
        is_shaped_by_data = any(getattr(x, "dtype", None) == torch.bool for x in _leaves(args[1]))
    else:
        is_shaped_by_data = torch.Tag.dynamic_output_shape in func.tags or name in SHAPED_BY_DATA
    if is_shaped_by_data or any(tensor.is_sparse for tensor in tensors):
        return f"calls {name}, whose shapes depend on the data"
    if torch.Tag.data_dependent_output in func.tags or name == "is_nonzero":
        return "reads a number from the GPU"
    if "linalg" in name and any(word.startswith(SOLVERS) for word in name.split("_")):
        return f"calls {name.strip('_')}, which waits for the GPU"
    if name == "lift_fresh" or len({tensor.device for tensor in tensors}) > 1:
        return "copies between the host and the GPU"
    if any(isinstance(each, torch.Generator) for each in inputs):
        return "draws from a generator of its own"
    return None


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


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses the garbage collector. Freeing an earlier run's graph would spoil a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
