"""What an update costs on one rank and on two, and how much of that is the ranks' exchange."""

import argparse
import statistics
import tempfile
from pathlib import Path

import torch

from a2c.runtime.terminal import counted
from benchmarks.measure import TORCHRUN, TRAINER, hardware, profile

RECIPES = {"default": [], "fast": ["--preset", "fast"]}


def cost(ranks: int, flags: list[str], seconds: float) -> dict[str, float]:
    """Returns rank 0's ms for each phase of an update, and the size of the gradient."""
    program = TRAINER if ranks == 1 else [*TORCHRUN, str(ranks), TRAINER[1]]
    with tempfile.TemporaryDirectory() as folder:
        phases = profile(program, flags, seconds, folder)
        weights = torch.load(Path(folder, "checkpoints", "latest.pt"), weights_only=True)["model"]
    trained = [tensor for name, tensor in weights.items() if not name.startswith("normaliser")]
    return {
        "update ms": sum(phases.values()),
        "of which ranks ms": phases.get("ranks", 0.0),
        "gradient MB": sum(tensor.nbytes for tensor in trained) / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=8, help="that each run trains for")
    options = parser.parse_args()
    print(f"{hardware()}. Pong, 16 environments in all. Medians of {options.rounds} rounds.")
    for name, flags in RECIPES.items():
        rounds = [
            [cost(ranks, flags, options.seconds) for ranks in (1, 2)] for _ in range(options.rounds)
        ]
        for ranks, runs in enumerate(zip(*rounds, strict=True), 1):
            cells = [f"{key} {statistics.median(run[key] for run in runs):.2f}" for key in runs[0]]
            print(f"{name}, {counted(ranks, 'rank')}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
