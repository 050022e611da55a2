"""Prints the scores of the recorded runs at MuJoCo's tasks, beside those of published agents.

With --race, it instead trains turbo, PPO and two libraries' SAC on HalfCheetah for the same time,
one after another, and keeps their curves for the figure.
"""

import argparse
import json
import re
import tempfile
import time
from statistics import fmean, geometric_mean

from benchmarks.measure import TRAINER, counts_in, hardware, peer, running
from benchmarks.record import RESULTS, records

RACE = RESULTS / "control" / "race.json"
TASKS = ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid")
# After 1M steps, in the order of TASKS. results/README.md gives their source.
PUBLISHED = {
    "SAC": (11_300, 2_800, 4_500, 5_700, 4_800),
    "SimbaV2": (12_000, 4_100, 6_900, 7_400, 10_500),
}
RACE_ENV, RACE_POINTS = "HalfCheetah-v4", 60


def our_scores(*, deterministic: bool) -> dict[str, list[float]]:
    """Returns the evaluations of each task, one for each seed."""
    scores: dict[str, list[float]] = {}
    for record in records("control/").values():
        mean = record["also" if deterministic else "evaluation"]["mean"]
        scores.setdefault(record["env_name"].removesuffix("-v4"), []).append(mean)
    return scores


def table() -> str:
    """Returns the mean over seeds at each task, and the geometric mean of the ratios to SAC."""
    rows = {}
    for name, deterministic in (("`turbo`", False), ("`turbo`, likeliest action", True)):
        scores = our_scores(deterministic=deterministic)
        rows[name] = [fmean(scores[task]) for task in TASKS]
    lines = [f"| | {' | '.join(TASKS)} | Ratio to SAC |", "|---" * (2 + len(TASKS)) + "|"]
    for name, row in (rows | PUBLISHED).items():
        ratio = geometric_mean(row) / geometric_mean(PUBLISHED["SAC"])
        lines.append(f"| {name} | {' | '.join(f'{score:,.0f}' for score in row)} | {ratio:.2f} |")
    return "\n".join(lines)


def curve_of(command: list[str], minutes: float) -> list[tuple[float, int, float]]:
    """Returns the minutes since the command's start, the steps and the score, at even intervals."""
    began, points = time.perf_counter(), {}
    with running(command, 60 * minutes) as process:
        for line in process.stdout:
            if found := re.search(r"mean score (-?[\d.]+)", line):
                now = (time.perf_counter() - began) / 60
                point = round(now, 2), counts_in(line)[1], float(found[1])
                points[int(now / minutes * RACE_POINTS)] = point
    return list(points.values())


def race(minutes: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        # The empty cache makes ours compile within their time.
        ours = ["env", f"XDG_CACHE_HOME={folder}", *TRAINER, "--env-name", RACE_ENV, "--no-cuda"]
        ours += ["--score-window", "10", "--log-dir"]
        commands = {
            "turbo": [*ours, f"{folder}/turbo", "--preset", "turbo", "--log-interval", "10"],
            "our PPO": [*ours, f"{folder}/ppo", "--algo", "ppo"],
            "SAC, sbx": peer(RACE_ENV, "sbx-sac", "dummy", 1),
            "SAC, Stable-Baselines3": peer(RACE_ENV, "sac", "dummy", 1),
        }
        curves = {name: curve_of(command, minutes) for name, command in commands.items()}
    RACE.write_text(json.dumps({"hardware": hardware(), "curves": curves}) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--race", type=float, metavar="MINUTES", help="for each of the four")
    if minutes := parser.parse_args().race:
        race(minutes)
    else:
        print(table())
