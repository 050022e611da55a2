"""Profiles an update of Pong on one core and on two."""

import argparse
import statistics
import tempfile

from benchmarks.measure import TRAINER, hardware, on_cores, profile

RUNS = {
    "default, 1 core": (1, []),
    "default, 2 cores": (2, []),
    "fast, 1 core": (1, ["--preset", "fast"]),
    "fast, 2 cores": (2, ["--preset", "fast"]),
    "fast --overlap, 2 cores": (2, ["--preset", "fast", "--overlap"]),
    "turbo with v-trace, 2 cores": (2, ["--preset", "turbo", "--replay-method", "v-trace"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="that each run trains for")
    options = parser.parse_args()
    print(f"{hardware()}. Medians of {options.rounds} rounds, in ms for one update.")
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in RUNS}
    for _ in range(options.rounds):
        for name, (cores, flags) in RUNS.items():
            with tempfile.TemporaryDirectory() as folder:
                program = on_cores(cores, TRAINER)
                rounds[name].append(profile(program, flags, options.seconds, folder))
    for name, runs in rounds.items():
        cells = [f"{key} {statistics.median(run[key] for run in runs):.1f}" for key in runs[0]]
        print(f"{name:<26}{', '.join(cells)}")


if __name__ == "__main__":
    main()
