"""The recorder's back end on a CPU: torch's Inductor, which compiles each trace to a library.

This file also runs as the process that compiles. So training goes on meanwhile, and never imports
the compiler, which would take seconds and hundreds of megabytes.
"""

import hashlib
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from a2c.envs.errors import one_line
from a2c.runtime import cpu
from a2c.runtime.recorder import BackEnd, Call, Recording, tensors_of
from a2c.runtime.tracing import CannotReplay, Program, Trace

# The time to compile grows faster than the trace, and beyond this length it is many minutes.
MAX_OPERATIONS = 4000
PARALLEL_JOBS = 2  # Each takes about a gigabyte.
NICENESS = 10
POLL_SECONDS = 0.05
UNUSED_SECONDS = 30 * 24 * 3600  # After this long, a library is deleted.
LIBRARY = "program.so"
OPTIONS = {
    "compile_threads": 1,
    "pattern_matcher": False,  # Its patterns are for weights that never change.
    "cpp.vec_isa_ok": True,  # Its trials of each instruction set take seconds.
    "cpp.use_decompose_tanh": True,
    "cpp.enable_floating_point_contract_flag": "fast",
    "aot_inductor.enable_line_tables": False,
}


class Job(NamedTuple):
    """A program, and the folder of the cache that is to hold its library."""

    folder: Path
    program: Program
    threads: int


def cache_folder() -> Path:
    """Returns where the libraries are kept."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(user_cache, "a2c", "compiled").absolute()


class Inductor(BackEnd):
    """Compiles each trace with `threads`, unless an earlier run has. `say` prints a note."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._queue: list[Job] = []
        self._tried: set[Path] = set()
        self._process: subprocess.Popen[bytes] | None = None
        self._files = ExitStack()
        self._last_words = ""  # Of the process that compiled last.
        self._has_waited = False

    def prepare(self, trace: Trace) -> Path:
        """Returns the folder in which the trace's library is or will be."""
        if not self._compiler_version:
            raise CannotReplay(f"there is no C++ compiler that runs as {_compiler()}")
        if trace.draws_random_numbers:
            raise CannotReplay("it draws random numbers")
        if len(trace.program.operations) > MAX_OPERATIONS:
            raise CannotReplay(f"it has over {MAX_OPERATIONS:,} operations")
        threads = torch.get_num_threads()
        facts = trace.program, threads, torch.__version__, self._compiler_version
        digest = hashlib.sha256(repr(facts).encode() + Path(__file__).read_bytes()).hexdigest()
        folder = cache_folder() / digest[:32]
        if not os.path.isdir(folder) and folder not in self._tried:
            self._tried.add(folder)
            self._queue.append(Job(folder, trace.program, threads))
        return folder

    def work(self, until: Callable[[], bool]) -> bool:
        while self._is_busy():
            if until():
                return False
            if not self._has_waited:
                self._has_waited = True
                self._say("Waiting for the compiler. Later runs like this one reuse its work.")
            time.sleep(POLL_SECONDS)
        return True

    def record(self, call: Call, trace: Trace) -> Recording:
        folder, state = self.prepare(trace), trace.state
        self.work(until=lambda: False)
        if not os.path.isdir(folder):
            raise CannotReplay(f"the compiler failed ({self._last_words[:200]})")
        try:
            run = torch._C._aoti.AOTIModelContainerRunnerCpu(str(folder / LIBRARY), 1).run
            with trace.undone():
                run([*chain(*tensors_of(call)), *state])
        except RuntimeError as error:
            shutil.rmtree(folder, ignore_errors=True)  # The next run makes it again.
            raise CannotReplay(f"its library does not run ({one_line(error)[:200]})") from error
        with suppress(OSError):
            os.utime(folder)
        return Recording(lambda args, out: partial(run, args + out + state), trace.result)

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._files.close()

    @cached_property
    def _compiler_version(self) -> bytes:
        """Its macros tell its version, and the instructions that it uses on this processor."""
        if os.name != "posix":
            return b""
        command = [_compiler(), "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
        try:
            return subprocess.run(command, capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            return b""

    def _is_busy(self) -> bool:
        """Starts a process for any jobs that wait, once the last one has ended."""
        if self._process and self._process.poll() is not None:
            lines = self._log.read_text(errors="replace").strip().splitlines()
            self._last_words = lines[-1] if lines else f"exit status {self._process.returncode}"
            self._process = None
            self._files.close()
        if self._queue and not self._process:
            jobs, self._queue = self._queue, []
            try:
                self._start(jobs)
            except OSError as error:
                self._last_words = one_line(error)
        return self._process is not None

    def _start(self, jobs: list[Job]) -> None:
        scratch = self._files.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        with Path(scratch, "jobs").open("wb") as file:
            _JobPickler(file).dump(jobs)
        self._log = Path(scratch, "log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", "-m", __name__, scratch],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # Ctrl-C is for the trainer, which then ends this.
            )


class _JobPickler(pickle.Pickler):
    """Names torch's constants. Pickle would ask every module for them, and some raise at that."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return resolve_name, (str(value),)
        return NotImplemented


def _compiler() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def _onednn_linear(left: Any, right: Any, bias: Any, *options: Any) -> Any:
    """Makes compiled code call oneDNN's product, which reads a transposed `right` in place."""
    from torch._inductor import ir, mkldnn_ir

    class Linear(mkldnn_ir.LinearUnary):
        @classmethod
        def require_contiguous(cls, factor: Any) -> Any:
            ir.as_storage_and_layout(factor, freeze=True)
            return factor

    left = ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(left))
    return ir.TensorBox.create(Linear.create(left, right, bias, *options))  # type: ignore[no-untyped-call]


def _compile(job: Job, scratch: Path) -> None:
    from torch._inductor import lowering
    from torch.fx.experimental.proxy_tensor import make_fx

    torch.set_num_threads(job.threads)
    # torch's own kernel is faster. Where the variable CI is set, the warning would be an error.
    lowering.make_fallback(torch.ops.aten.max_pool2d_with_indices_backward, warn=False)
    if cpu.onednn_linear:  # Inductor's own call of it takes only weights that never change.
        lowering.lowerings[cpu.onednn_linear.default] = _onednn_linear
    inputs = [
        torch.empty_strided(each.layout.shape, each.layout.strides, dtype=each.dtype)
        for each in job.program.inputs
    ]
    built = scratch / job.folder.name
    options = OPTIONS | {"aot_inductor.output_path": str(built / LIBRARY)}
    with torch.no_grad():
        graph = make_fx(lambda *inputs: job.program.run(*inputs) or [], tracing_mode="fake")(
            *inputs
        )
        torch._inductor.aot_compile(graph, tuple(inputs), options=options)

    # The folder appears whole or not at all. JSON lists any operations that call back into torch.
    unfinished = job.folder.with_suffix(".partial")
    unfinished.mkdir(exist_ok=True)
    for file in (built / LIBRARY, *built.glob("*.wrapper.json")):
        with (unfinished / LIBRARY).with_suffix(file.suffix).open("wb") as copy:
            copy.write(file.read_bytes())
            copy.flush()
            os.fsync(copy.fileno())
    unfinished.rename(job.folder)


def _compile_once(job: Job, scratch: Path) -> str:
    """Returns any error. The runs of a sweep share the work, since each takes a lock."""
    try:
        with FileLock(job.folder.with_suffix(".lock")):
            if not job.folder.exists():
                _compile(job, scratch)
    except Exception as error:
        return one_line(error)
    return ""


def _main(scratch: Path) -> None:
    os.nice(NICENESS)
    import torch._inductor.compile_fx  # noqa: F401  (Once, and not in each forked process.)

    jobs: list[Job] = pickle.loads((scratch / "jobs").read_bytes())
    cache = jobs[0].folder.parent
    cache.mkdir(parents=True, exist_ok=True)
    for entry in cache.iterdir():
        with suppress(OSError):
            if entry.stat().st_mtime < time.time() - UNUSED_SECONDS:
                (shutil.rmtree if entry.is_dir() else os.unlink)(entry)
    with ProcessPoolExecutor(PARALLEL_JOBS, multiprocessing.get_context("fork")) as pool:
        errors = list(pool.map(partial(_compile_once, scratch=scratch), jobs))
    print(*errors, sep="\n")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
