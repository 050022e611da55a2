"""Checks training on a GPU, then measures it beside Stable-Baselines3, within 8 minutes.

Run it as `python -m benchmarks.gpu`. It exits with 1 if a check fails, or a speed is not measured.
With --device mps or cpu, it leaves out what needs CUDA.
"""

import argparse
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from a2c.errors import UsageError
from a2c.runtime.devices import choose_device
from a2c.runtime.process import usable_cores
from benchmarks import gpu_checks
from benchmarks.measure import (
    MEMORY_KIND,
    PONG,
    TRAINER,
    Measurement,
    NotMeasured,
    hardware,
    measure,
    ours,
    peer,
    running,
    time_to_score,
)

TARGET_RATIO = 4
TARGET_SCORE, TARGET_GAMES, TARGET_SECONDS = 18, 20, 60
CHECKS_SHARE_OF_TIME = 0.25
PRESETS = ("fast", "turbo")
GRAPHS = ["--cuda-graphs"]
# One core is left for the trainer.
ALL_OUT = [*GRAPHS, "--overlap", "--num-workers", str(max(1, usable_cores() - 1))]
Turn = Callable[[float], Measurement]  # It is given the seconds that are left.


def check_all(device: str, seconds: float) -> bool:
    """Returns whether all checks pass. Each has a process, so that a hang spoils no other."""

    def passes(name: str) -> bool:
        command = [sys.executable, "-m", "benchmarks.gpu_checks", name, device]
        with running(command, seconds) as process:
            lines, status = process.stdout.read(), process.wait()
        if status < 0:
            lines += f"FAILED {name}: killed, or out of time\n"
        print(lines, end="", flush=True)
        return status == 0

    skipped = gpu_checks.NEED_CUDA
    if device.startswith("cuda"):
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        skipped = () if has_bfloat16 else gpu_checks.NEED_BFLOAT16
    names = [name for name, check in gpu_checks.CHECKS.items() if check not in skipped]
    with ThreadPoolExecutor(len(names)) as pool:
        return all(list(pool.map(passes, names)))


def compare(title: str, turns: dict[str, Turn], deadline: float, target: float = 0) -> bool:
    """Times each trainer, prints its ratio to the first, and returns whether all were measured."""
    print(title)
    rates: dict[str, float] = {}
    for name, turn in turns.items():
        try:
            result = turn(deadline - time.monotonic())
        except Exception as error:  # The other runs are still worth measuring.
            print(f"FAILED {title}, {name}: {error}", flush=True)
            continue
        rates[name], first, line = result.rate, next(iter(turns)), f"  {name:<26}{result}"
        if name != first and first in rates:
            line += f"  {(ratio := result.rate / rates[first]):.2f} times {first}"
            if target:
                line += f", which {'meets' if ratio >= target else 'misses'} the target of {target}"
        print(line, flush=True)
    return len(rates) == len(turns)


def compare_speeds(device: str, counts: list[int], seconds: float, deadline: float) -> bool:
    """Times A2C beside SB3's on each count of environments, then PPO, and then the presets."""

    def with_flags(*flags: str, all_out: bool = False) -> dict[str, Turn]:
        extras = {"ours": [], "ours, graphs": GRAPHS} if "cuda" in device else {"ours": []}
        if all_out and "cuda" in device:
            extras["ours, graphs and overlap"] = ALL_OUT
        return {
            name: lambda limit, extra=extra: ours(
                seconds, *flags, *extra, device=device, limit=limit
            )
            for name, extra in extras.items()
        }

    def theirs(count: int, algo: str) -> dict[str, Turn]:
        # Forked, or 256 workers would take minutes to import torch.
        return {
            "SB3": partial(measure, peer(PONG, algo, "fork", count, "--device", device), seconds)
        }

    results = []
    for count in counts:
        turns = theirs(count, "a2c") | with_flags("--num-processes", str(count), all_out=True)
        results.append(compare(f"A2C, {count} environments", turns, deadline, TARGET_RATIO))
    results.append(compare("PPO", theirs(8, "ppo") | with_flags("--algo", "ppo"), deadline))
    results += [compare(name, with_flags("--preset", name), deadline) for name in PRESETS]
    return all(results)


def race_to_score(preset: str, device: str, limit: float) -> bool:
    """Times a preset to the target score at Pong, and returns whether it ran without a fault."""
    title = f"{preset} to +{TARGET_SCORE}"
    with tempfile.TemporaryDirectory() as folder:
        command = [*TRAINER, "--preset", preset, "--device", device, "--log-dir", folder]
        command += GRAPHS if "cuda" in device else []
        try:
            reached = time_to_score(command, TARGET_SCORE, TARGET_GAMES, limit)
        except NotMeasured as error:
            print(f"FAILED {title}: {error}")
            return False
    if reached is None:
        print(f"{title}: not within {limit:.0f} s")
    else:
        seconds, steps = reached
        verdict = "meets" if seconds < TARGET_SECONDS else "misses"
        print(f"{title}: {seconds:.0f} s, {steps:,} steps, which {verdict} {TARGET_SECONDS} s")
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--envs", type=int, nargs="*", default=[16, 64, 256])
    parser.add_argument("--seconds", type=float, default=3, help="that each run is timed")
    parser.add_argument("--minutes", type=float, default=7.7, help="after which nothing goes on")
    options = parser.parse_args()
    deadline, is_cuda = time.monotonic() + 60 * options.minutes, options.device.startswith("cuda")
    try:
        choose_device(options.device, no_cuda=False)
    except UsageError as error:
        parser.error(str(error))
    name = torch.cuda.get_device_name(options.device) if is_cuda else options.device
    print(f"{name}, {hardware()}, torch {torch.__version__}, Python {platform.python_version()}")
    results = [check_all(options.device, 60 * options.minutes * CHECKS_SHARE_OF_TIME)]
    print(f"Columns: steady rate, time to the first log line, {MEMORY_KIND.upper()}.")
    results.append(compare_speeds(options.device, options.envs, options.seconds, deadline))
    for number, preset in enumerate(PRESETS):  # They share the time that is left.
        limit = (deadline - time.monotonic()) / (len(PRESETS) - number)
        results.append(race_to_score(preset, options.device, limit))
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())
