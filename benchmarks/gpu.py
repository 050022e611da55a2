"""Checks the CUDA path, then measures it beside Stable-Baselines3, within 8 minutes.

It exits with 1 if anything failed or did not fit the time. With --device cpu it rehearses what
needs no GPU.
"""

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from a2c.hardware import using_device, using_threads
from benchmarks import gpu_checks
from benchmarks.measure import PONG, EndedEarly, Measurement, hardware, ours, sb3

TARGET_RATIO = 4
OURS = {
    "ours": [],
    "ours, graphs": ["--cuda-graphs"],
    "ours, graphs and amp": ["--cuda-graphs", "--amp"],
}


def passes(label: str, check: Callable[[], float | None], deadline: float) -> bool:
    try:
        assert time.monotonic() < deadline, "no time was left"
        figure = check()
    except Exception as error:  # The other checks still have something to say.
        print(f"FAILED {label}: {type(error).__name__}: {error}", flush=True)
        return False
    print(f"ok     {label}" + ("" if figure is None else f": {figure:.2g}"), flush=True)
    return True


def check_all(device: str, deadline: float) -> bool:
    checks = {"checkpoints_travel": partial(gpu_checks.checkpoints_travel, device)}
    for check in gpu_checks.ON_CUDA if device.startswith("cuda") else gpu_checks.ON_ANY_DEVICE:
        for name, settings in gpu_checks.CASES.items():
            checks[f"{check.__name__} ({name})"] = partial(check, device, settings)
    results = [passes(label, check, deadline) for label, check in checks.items()]
    return all(results)


def race(device: str, count: int, seconds: float, deadline: float) -> bool:
    """Ours goes before and after SB3, so that a drift in the machine's speed shows."""

    def one_of_ours(flags: list[str]) -> Callable[[float], Measurement]:
        flags = ["--num-processes", str(count), "--log-interval", "10", *flags]
        return lambda limit: ours(seconds, *flags, device=device, limit=limit)

    def theirs(limit: float) -> Measurement:
        # Forked, or 256 workers would take minutes to import torch.
        return sb3(seconds, PONG, "fork", count, device, limit=limit)

    turns = [(name, one_of_ours(flags)) for name, flags in OURS.items()]
    turns = [turns[0], ("SB3", theirs), *turns]
    rates: dict[str, list[float]] = {}
    for name, turn in turns:
        try:
            result = turn(deadline - time.monotonic())
        except EndedEarly as error:
            print(f"FAILED {count} environments, {name}: {error}", flush=True)
            continue
        rates.setdefault(name, []).append(result.rate)
        print(f"{count:4} environments, {name:<21}{result}", flush=True)
    for name in OURS:
        if name in rates and "SB3" in rates:
            ratio = statistics.median(rates[name]) / rates["SB3"][0]
            verdict = "meets" if ratio >= TARGET_RATIO else "misses"
            print(f"  {name} / SB3: {ratio:.2f}, which {verdict} the target of {TARGET_RATIO}")
    return sum(map(len, rates.values())) == len(turns)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--envs", type=int, nargs="*", default=[16, 64, 256])
    parser.add_argument("--seconds", type=float, default=6, help="that each run is timed")
    parser.add_argument("--minutes", type=float, default=7.7, help="after which nothing goes on")
    options = parser.parse_args()
    deadline, is_cuda = time.monotonic() + 60 * options.minutes, options.device.startswith("cuda")
    if is_cuda and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. --device cpu rehearses the script.")
    name = torch.cuda.get_device_name(options.device) if is_cuda else options.device
    print(f"{name}, {hardware()}, torch {torch.__version__}, Python {platform.python_version()}")
    with using_device(torch.device(options.device)), using_threads(1):
        results = [check_all(options.device, deadline)]
    print("Columns: steady rate, time to the first log line, PSS.")
    results += [race(options.device, count, options.seconds, deadline) for count in options.envs]
    return int(not all(results))


if __name__ == "__main__":
    raise SystemExit(main())
