"""Prints the scores of the runs in results/atari-5, beside those of published agents."""

import argparse
import json
from statistics import fmean
from typing import NamedTuple

import numpy as np

from a2c.experiments.suites import ATARI_5, atari_5, atari_game
from benchmarks.measure import ROOT
from benchmarks.record import rows_of

STEPS = 1_000_000
# The folder of each recipe's runs.
RECIPES = {"`turbo`": "mac", "`turbo --replay-method v-trace`": "v-trace", "`fast`": "fast"}
# turbo's steps a second over those of the others, as they were when these runs were made.
RELATIVE_SPEEDS = {"v-trace": 0.56, "fast": 0.32}
# In the order of ATARI_5. results/README.md gives their sources.
PUBLISHED = {
    "Rainbow, Nature network": (2680.7, -21.98, 4739.0, 1327.0, 1152.0),
    "Rainbow, Impala network": (3313.9, -21.89, 7716.9, 4509.9, 3419.5),
    "MR.Q": (16520.0, -9.56, 7511.4, 4843.5, 3600.0),
}


class Run(NamedTuple):
    evaluation: float
    steps: list[int]
    training_scores: list[float]  # Each is the mean of the last 100 games.


def runs_in(folder: str) -> dict[str, list[Run]]:
    """Returns each game's runs, one for each seed."""
    runs: dict[str, list[Run]] = {}
    for record in sorted((ROOT / "results" / "atari-5" / folder).glob("*/record.json")):
        evaluation = json.loads(record.read_text())["evaluation"]
        log = rows_of(record.with_name("progress.jsonl"))
        curve = [(row["frames"], row["mean_score"]) for row in log if row["mean_score"] is not None]
        run = Run(evaluation["mean"], *map(list, zip(*curve, strict=True)))
        runs.setdefault(atari_game(evaluation["env_name"]), []).append(run)
    return runs


def evaluations(folder: str) -> dict[str, float]:
    """Returns each game's evaluation, as the mean over seeds."""
    return {game: fmean(run.evaluation for run in runs) for game, runs in runs_in(folder).items()}


def training_scores(folder: str, steps: float) -> dict[str, float]:
    """Returns each game's mean of the last 100 training games at `steps`, over seeds."""
    return {
        game: fmean(np.interp(steps, run.steps, run.training_scores) for run in runs)
        for game, runs in runs_in(folder).items()
    }


def final_scores() -> dict[str, dict[str, float]]:
    """Returns the scores by game of each recipe, and then of each published agent."""
    published = {name: dict(zip(ATARI_5, row, strict=True)) for name, row in PUBLISHED.items()}
    return {name: evaluations(folder) for name, folder in RECIPES.items()} | published


def equal_time_scores() -> dict[str, dict[str, float]]:
    """Returns training's scores at the end of each quicker recipe, and turbo's by the same time."""
    rows = {}
    for name, folder in RECIPES.items():
        if folder in RELATIVE_SPEEDS:
            steps = RELATIVE_SPEEDS[folder] * STEPS
            rows[f"{name} at 1M"] = training_scores(folder, STEPS)
            rows[f"`turbo` at {steps / 1000:.0f}k"] = training_scores("mac", steps)
    return rows


def table(rows: dict[str, dict[str, float]]) -> str:
    """Returns Markdown, with each row's Atari-5 estimate."""
    lines = [f"| | {' | '.join(ATARI_5)} | Atari-5 |", "|---" * (len(ATARI_5) + 2) + "|"]
    for name, scores in rows.items():
        shown = {game: f"{x:,.0f}" if abs(x) >= 100 else f"{x:.1f}" for game, x in scores.items()}
        cells = [shown.get(game, "not run") for game in ATARI_5]
        cells.append("" if (estimate := atari_5(scores)) is None else f"{estimate:.1f}%")
        lines.append(f"| {name} | {' | '.join(cells)} |".replace("| -", "| \N{MINUS SIGN}"))
    return "\n".join(lines)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(table(final_scores()), table(equal_time_scores()), sep="\n\n")
