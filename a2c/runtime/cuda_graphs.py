"""The recorder's back end on CUDA: graphs, which launch a recorded series of kernels in one call.

A failed capture can leave CUDA unusable. So a function is captured only if its trace shows no
obstacle, and if it has run without making the host wait.
"""

import gc
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from a2c.envs.errors import one_line
from a2c.errors import RunError, is_out_of_memory
from a2c.runtime.recorder import BackEnd, Call, Recording, tensors_of
from a2c.runtime.tracing import CannotReplay, Trace, gc_paused


class CudaGraphs(BackEnd):
    """A graph fixes its tensors' addresses, so each has copies of the arguments of its own.

    Graphs are made on one stream, since the default one cannot be captured. Freeing a graph frees
    the cuBLAS workspace of its stream, which the others use, so they all last as long as the run.
    """

    def __init__(self, device: torch.device) -> None:
        gc.collect()  # torch reuses its streams, so an earlier run's graphs must go first.
        self._stream = torch.cuda.Stream(device)

    def record(self, call: Call, trace: Trace) -> Recording:
        keywords = {name: type(out)(*map(_copy, out)) for name, out in call.keywords.items()}
        own = partial(call.func, *map(_copy, call.args), **keywords)
        own_arguments, own_outputs = tensors_of(own)
        with trace.undone():
            self._waits(own)  # The first call lets cuBLAS and cuDNN set themselves up.
            has_waited = self._waits(own)
        if has_waited:  # Some of torch's derivatives wait only while no trace is made.
            raise CannotReplay("it waits for the GPU")
        try:
            launch, result = self._capture(own)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise RunError(
                f"a CUDA graph could not be captured ({one_line(error)[:200]}). The last "
                "checkpoint is intact. Resume with --no-cuda-graphs."
            ) from error

        def replay(arguments: list[Tensor], outputs: list[Tensor]) -> None:
            for target, source in zip(own_arguments, arguments, strict=True):
                target.copy_(source)
            launch()
            for target, source in zip(outputs, own_outputs, strict=True):
                target.copy_(source)

        return Recording(partial(partial, replay), result)

    def _waits(self, call: Call) -> bool:
        """Makes the call, and returns whether it made the host wait for the GPU."""
        mode, current = torch.cuda.get_sync_debug_mode(), torch.cuda.current_stream()
        self._stream.wait_stream(current)
        watching = warnings.catch_warnings(record=True, action="always")
        with torch.cuda.stream(self._stream), watching as seen:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                call()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                current.wait_stream(self._stream)
        return any("called a synchronizing" in str(each.message) for each in seen or ())

    def _capture(self, call: Call) -> tuple[Callable[[], None], Any]:
        """Returns what launches the call's kernels, and the result that they fill. None has run."""
        graph = torch.cuda.CUDAGraph()
        inferring = torch.is_inference_mode_enabled()
        # Only this thread is checked, since NCCL's thread goes on making CUDA calls.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        # Freeing an earlier run's graph would spoil the capture. A capture also makes tensors for
        # the random generator, which later ones change in place, perhaps outside inference mode.
        with gc_paused(), torch.inference_mode(False), capture, torch.inference_mode(inferring):
            result = call()
        return graph.replay, result


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
