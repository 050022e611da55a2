"""Prints the table of the runs in results/mario-turbo."""

import argparse
import json

from a2c.envs.mario.ids import STAGES
from benchmarks.measure import ROOT


def steps_and_wins(folder: str) -> tuple[int, int, int]:
    """Returns a run's steps, and the games that its agent won without noise and with it."""
    record = json.loads((ROOT / "results" / folder / "record.json").read_text())
    evaluations = record["evaluation"], record["also"]["evaluation"]
    plain, noisy = (round(each["flag_rate"] * len(each["scores"])) for each in evaluations)
    return record["last_row"]["frames"], plain, noisy


def table() -> str:
    """Returns Markdown with a cell for each stage, and then the totals."""
    folders = [f"mario-turbo/{world}-{stage}" for world, stage in STAGES]
    runs = {f: steps_and_wins(f) for f in folders if (ROOT / "results" / f).exists()}
    shown = {f: f"[{n / 1000:.0f}k]({f}), {a}, {b}" for f, (n, a, b) in runs.items()}
    cells = [shown.get(folder, "not run") for folder in folders]
    rows = [f"| {n // 4 + 1} | {' | '.join(cells[n : n + 4])} |" for n in range(0, len(cells), 4)]
    steps, plain, noisy = map(sum, zip(*runs.values(), strict=True))
    totals = f"In all: {steps / 1e6:.2f}M steps, {plain} wins without noise, and {noisy} with it."
    head = ["| World | Stage 1 | Stage 2 | Stage 3 | Stage 4 |", "|---" * 5 + "|"]
    return "\n".join([*head, *rows, "", totals])


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(table())
