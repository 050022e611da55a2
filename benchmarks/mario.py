"""Prints the tables of the runs in results/mario-turbo and results/mario-noise."""

import argparse
import json
from typing import NamedTuple

from a2c.envs.mario.ids import STAGES
from benchmarks.measure import ROOT

RESULTS = ROOT / "results"


class Run(NamedTuple):
    steps: int
    wins: int  # In the 30 games of its evaluation.
    other_wins: int  # With noise if it trained without, and the other way round.
    link: str


def run_in(folder: str) -> Run:
    record = json.loads((RESULTS / folder / "record.json").read_text())
    evaluations = record["evaluation"], record["also"]["evaluation"]
    wins = (round(each["flag_rate"] * len(each["scores"])) for each in evaluations)
    steps = record["last_row"]["frames"]
    return Run(steps, *wins, f"[{steps / 1000:,.0f}k]({folder})")


def every_stage() -> str:
    """Returns Markdown with a cell for each stage, and then the totals."""
    runs = [run_in(f"mario-turbo/{world}-{stage}") for world, stage in STAGES]
    cells = [f"{run.link}, {run.wins}, {run.other_wins}" for run in runs]
    rows = [f"| {n // 4 + 1} | {' | '.join(cells[n : n + 4])} |" for n in range(0, len(cells), 4)]
    steps, wins, other_wins = (sum(run[column] for run in runs) for column in range(3))
    totals = f"All 32 took {steps / 1e6:.2f}M steps. They won {wins} games without noise, and"
    totals += f" {other_wins} with it."
    head = ["| World | Stage 1 | Stage 2 | Stage 3 | Stage 4 |", "|---" * 5 + "|"]
    return "\n".join([*head, *rows, "", totals])


def with_noise() -> str:
    """Returns Markdown with a column for each stage that was trained with noise."""
    stages = sorted(folder.name for folder in (RESULTS / "mario-noise").iterdir())
    runs = [run_in(f"mario-noise/{stage}") for stage in stages]
    rows = {
        "": stages,
        "Steps": [run.link for run in runs],
        "Wins with noise": [run.wins for run in runs],
        "Wins without noise": [run.other_wins for run in runs],
    }
    head, *body = (f"| {name} | {' | '.join(map(str, row))} |" for name, row in rows.items())
    return "\n".join([head, "|---" * (len(stages) + 1) + "|", *body])


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(every_stage(), with_noise(), sep="\n\n")
