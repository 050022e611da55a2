"""What an update costs on one rank and on two, and how much of that is the ranks' exchange."""

import argparse
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import torch

from benchmarks.measure import ROOT, TORCHRUN, TRAINER, hardware

RECIPES = {"default": [], "fast": ["--preset", "fast"]}


def profile(ranks: int, flags: list[str], seconds: float) -> dict[str, float]:
    """Rank 0's ms for each phase of an update, and the size of the gradient."""
    program = TRAINER if ranks == 1 else [*TORCHRUN, str(ranks), TRAINER[1]]
    with tempfile.TemporaryDirectory() as folder:
        command = [*program, *flags, "--no-cuda", "--profile", "--max-time", str(seconds)]
        run = subprocess.run(
            [*command, "--log-dir", folder], cwd=ROOT, capture_output=True, text=True, check=True
        )
        weights = torch.load(Path(folder, "checkpoints", "latest.pt"), weights_only=True)["model"]
    phases = {name: float(ms) for name, ms in re.findall(r"(?m)^(\w+) +([\d.]+) .*%", run.stderr)}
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
            [profile(ranks, flags, options.seconds) for ranks in (1, 2)]
            for _ in range(options.rounds)
        ]
        for ranks, runs in enumerate(zip(*rounds, strict=True), 1):
            cells = [f"{key} {statistics.median(run[key] for run in runs):.2f}" for key in runs[0]]
            print(f"{name}, {ranks} rank{'s' * (ranks > 1)}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
