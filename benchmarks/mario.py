"""Prints the tables of the runs in results/mario-turbo and results/mario-noise."""

import argparse
import json

from a2c.envs.mario.ids import STAGES
from benchmarks.measure import ROOT


def steps_and_wins(folder: str) -> tuple[int, int, int]:
    """Returns a run's steps, and the games that its agent won as it trained, and the other way."""
    record = json.loads((ROOT / "results" / folder / "record.json").read_text())
    evaluations = record["evaluation"], record["also"]["evaluation"]
    own, other = (round(each["flag_rate"] * len(each["scores"])) for each in evaluations)
    return record["last_row"]["frames"], own, other


def table() -> str:
    """Returns Markdown with a cell for each stage that was trained without noise, and totals."""
    runs = {f: steps_and_wins(f) for f in (f"mario-turbo/{w}-{s}" for w, s in STAGES)}
    cells = [f"[{n / 1000:.0f}k]({f}), {a}, {b}" for f, (n, a, b) in runs.items()]
    rows = [f"| {n // 4 + 1} | {' | '.join(cells[n : n + 4])} |" for n in range(0, len(cells), 4)]
    steps, plain, noisy = map(sum, zip(*runs.values(), strict=True))
    totals = f"In all: {steps / 1e6:.2f}M steps, {plain} wins without noise, and {noisy} with it."
    head = ["| World | Stage 1 | Stage 2 | Stage 3 | Stage 4 |", "|---" * 5 + "|"]
    return "\n".join([*head, *rows, "", totals])


def noise_table() -> str:
    """Returns Markdown with a row for each stage that was trained with noise."""
    rows = ["| Stage | Steps | Wins in 30 games with noise | Without |", "|---" * 4 + "|"]
    for run in sorted((ROOT / "results" / "mario-noise").iterdir()):
        steps, noisy, plain = steps_and_wins(folder := f"mario-noise/{run.name}")
        rows.append(f"| [{run.name}]({folder}) | {steps / 1000:.0f}k | {noisy} | {plain} |")
    return "\n".join(rows)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(table(), noise_table(), sep="\n\n")
