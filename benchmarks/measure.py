"""Times a trainer from outside, by when its log lines arrive, so that all are measured alike."""

import compileall
import os
import platform
import re
import select
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from a2c.runtime.process import usable_cores

ROOT = Path(__file__).parent.parent
TRAINER = [sys.executable, str(ROOT / "run_a2c.py")]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
NO_GRAPHS, LEFT_EAGER = "--cuda-graphs is off", "--cuda-graphs leaves"
NOT_COMPILED = "Compiling leaves"
PONG = "PongNoFrameskip-v4"
WARM_UP_UPDATES = 2  # By then, each shape of batch has been recorded.
WARM_UP_STEPS = 800
TURN_SECONDS = 0.25
CPU_INFO = Path("/proc/cpuinfo")
# Only Linux has PSS, which counts a shared page once. RSS counts it in every process.
MEMORY_KIND = "pss" if psutil.LINUX else "rss"


class NotMeasured(Exception):
    """A trainer failed, ran out of time, or fell back from CUDA graphs."""


class Measurement(NamedTuple):
    """The speed, start-up time and memory of one run."""

    rate: float  # Agent steps a second, after the warm-up.
    first_line: float  # Seconds from the start of the process.
    memory: float  # MB of `MEMORY_KIND` over all processes, at the end.

    def __str__(self) -> str:
        return f"{self.rate:7,.0f} steps/s {self.first_line:6.1f} s {self.memory:6,.0f} MB"


def hardware() -> str:
    """Returns the number of usable cores and the processor's name, on Linux or macOS."""
    name = platform.machine()
    with suppress(OSError, IndexError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            name = subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        else:
            name = re.findall(r"model name\s*: (.*)", CPU_INFO.read_text())[0]
    return f"{usable_cores()} cores of {name.strip()}"


@contextmanager
def running(command: list[str], limit: float = 3600) -> Iterator[subprocess.Popen[str]]:
    """Starts `command`, and kills its process group after the block or after `limit` seconds."""
    with tempfile.TemporaryFile("w+") as notes:
        options = {"stdout": subprocess.PIPE, "stderr": notes, "text": True, "cwd": ROOT}
        with subprocess.Popen(command, start_new_session=True, **options) as process:

            def kill() -> None:
                with suppress(ProcessLookupError, PermissionError):  # macOS, if all have ended.
                    os.killpg(process.pid, signal.SIGKILL)

            timer = threading.Timer(limit, kill)
            timer.start()
            try:
                yield process
            finally:
                timer.cancel()
                has_failed = process.poll() not in (None, 0, -signal.SIGKILL)
                kill()
                notes.seek(0)
                said = notes.read()
                if has_failed:
                    print(said, file=sys.stderr)
                elif NO_GRAPHS in said or LEFT_EAGER in said:
                    raise NotMeasured(said.strip())
                elif NOT_COMPILED in said:
                    print(said[said.index(NOT_COMPILED) :].splitlines()[0], file=sys.stderr)


def memory_of(pid: int, kind: str = MEMORY_KIND) -> float:
    """Returns the "pss" or the "rss" of a process and all its descendants, in MB."""
    root = psutil.Process(pid)
    # On macOS, only root may read the full figures of another process.
    read = psutil.Process.memory_info if kind == "rss" else psutil.Process.memory_full_info
    return sum(getattr(read(each), kind) for each in [root, *root.children(recursive=True)]) / 2**20


def counts_in(line: str) -> tuple[int, int]:
    """Returns the updates and the steps that a log line gives, or zeros for any other line."""
    found = re.match(r"Updates (\d+), num frames (\d+)", line)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def measure(command: list[str], seconds: float, limit: float = 600) -> Measurement:
    """Times `command` for `seconds` after its warm-up. It gives up after `limit` seconds."""
    began = time.perf_counter()
    first_line = steady = None
    with running(command, limit) as process:
        for line in process.stdout:
            now, (updates, frames) = time.perf_counter(), counts_in(line)
            if not updates:
                continue
            first_line = first_line or now - began
            if steady is None and frames >= WARM_UP_STEPS and updates >= WARM_UP_UPDATES:
                steady = now, frames
            if steady and now - steady[0] > seconds:
                rate = (frames - steady[1]) / (now - steady[0])
                return Measurement(rate, first_line, memory_of(process.pid))
        status = process.wait()
        raise NotMeasured("out of time" if status == -signal.SIGKILL else f"exit status {status}")


def ours(seconds: float, *flags: str, device: str = "cpu", limit: float = 600) -> Measurement:
    """Measures this trainer with the given flags."""
    with tempfile.TemporaryDirectory() as folder:
        return measure([*TRAINER, "--device", device, "--log-dir", folder, *flags], seconds, limit)


def whole_run(command: list[str]) -> tuple[float, float]:
    """Returns the seconds of a run that finds every cache empty, and its peak memory in MB."""
    with tempfile.TemporaryDirectory() as empty:
        caches = [
            f"{name}={empty}" for name in ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
        ]
        began, peak = time.perf_counter(), 0.0
        with running(["env", *caches, *command]) as process:
            threading.Thread(target=process.stdout.read).start()
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, memory_of(process.pid))
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
            if process.returncode:
                raise NotMeasured(f"exit status {process.returncode}")
        return time.perf_counter() - began, peak


def profile(program: list[str], flags: list[str], seconds: float, folder: str) -> dict[str, float]:
    """Trains in `folder`, and returns the ms that --profile gives to each phase of an update."""
    command = [*program, *flags, "--no-cuda", "--profile", "--max-time", str(seconds)]
    options = {"cwd": ROOT, "capture_output": True, "text": True, "check": True}
    notes = subprocess.run([*command, "--log-dir", folder], **options).stderr
    return {name: float(ms) for name, ms in re.findall(r"(?m)^(\w+) +([\d.]+) .*%", notes)}


@contextmanager
def trainer_of(commit: str) -> Iterator[list[str]]:
    """Gives the command that starts an earlier commit's trainer, compiled as ours is."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for package in (Path(tree, name) for tree in (folder, ROOT) for name in ("a2c", "envs")):
            compileall.compile_dir(package, quiet=1)
        yield [sys.executable, str(Path(folder, "run_a2c.py"))]


def in_short_turns(commands: list[list[str]], seconds: float) -> list[Measurement]:
    """Times trainers that take turns of a quarter second, so that all meet the same noise.

    Each is suspended during the others' turns, and has a clock that runs only during its own.
    """
    clocks = [0.0] * len(commands)
    lines: list[list[tuple[float, int]]] = [[] for _ in commands]  # The time, and the steps.

    def steady(index: int) -> list[tuple[float, int]]:
        return [line for line in lines[index] if line[1] >= WARM_UP_STEPS] or [(0, 0)]

    with ExitStack() as exit_stack:
        processes = []
        for command in commands:
            processes.append(exit_stack.enter_context(running(command)))
            os.killpg(processes[-1].pid, signal.SIGSTOP)
        while any(steady(i)[-1][0] - steady(i)[0][0] < seconds for i in range(len(commands))):
            for index, process in enumerate(processes):
                began = time.perf_counter()
                os.killpg(process.pid, signal.SIGCONT)
                while (left := began + TURN_SECONDS - time.perf_counter()) > 0:
                    if select.select([process.stdout], [], [], left)[0]:
                        if not (text := os.read(process.stdout.fileno(), 2**16).decode()):
                            raise NotMeasured(f"exit status {process.wait()}")
                        if frames := max(counts_in(line)[1] for line in text.split("\n")):
                            now = clocks[index] + time.perf_counter() - began
                            lines[index].append((now, frames))
                os.killpg(process.pid, signal.SIGSTOP)
                clocks[index] += time.perf_counter() - began
        measurements = []
        for index, process in enumerate(processes):
            (start, first), *_, (end, last) = steady(index)
            rate = (last - first) / (end - start)
            measurements.append(Measurement(rate, lines[index][0][0], memory_of(process.pid)))
        return measurements


def time_to_score(
    command: list[str], score: float, games: int, limit: float
) -> tuple[float, int] | None:
    """Returns the seconds from the process's start, and the steps, to a mean score of `games`.

    The result is None if that takes over `limit` seconds.
    """
    began = time.perf_counter()
    with running([*command, "--score-window", str(games)], limit) as process:
        for line in process.stdout:
            found = re.search(r"episodes (\d+), mean score (-?[\d.]+)", line)
            if found and int(found[1]) >= games and float(found[2]) >= score:
                return time.perf_counter() - began, counts_in(line)[1]
        if (status := process.wait()) != -signal.SIGKILL:
            raise NotMeasured(f"exit status {status}")
    return None


def on_cores(count: int, program: list[str]) -> list[str]:
    """Returns a command that runs `program` on only `count` cores, on Linux."""
    cores = sorted(os.sched_getaffinity(0))[:count]
    return ["taskset", "--cpu-list", ",".join(map(str, cores)), *program]


def peer(env: str, algo: str, back_end: str, count: int, *flags: str) -> list[str]:
    """Returns the command that trains with another library. See peers.py."""
    return [sys.executable, "-m", "benchmarks.peers", env, algo, back_end, str(count), *flags]


def median(measurements: list[Measurement]) -> Measurement:
    return Measurement(*map(statistics.median, zip(*measurements, strict=True)))
