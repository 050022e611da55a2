"""Prints the scores of the recorded Atari-5 runs, beside those of published agents."""

import argparse
from statistics import fmean

from a2c.experiments.suites import ATARI_5, atari_5, atari_game
from benchmarks.record import records

PRESETS = ("turbo", "fast")
# In the order of ATARI_5. results/README.md gives their sources.
PUBLISHED = {
    "Rainbow, Nature network": (2680.7, -21.98, 4739.0, 1327.0, 1152.0),
    "Rainbow, Impala network": (3313.9, -21.89, 7716.9, 4509.9, 3419.5),
    "MR.Q": (16520.0, -9.56, 7511.4, 4843.5, 3600.0),
}


def runs_of(preset: str, game: str) -> list[dict]:
    """Returns the records of a game, one for each seed."""
    runs = records(f"atari-5/{preset}/").values()
    return [run for run in runs if atari_game(run["env_name"]) == game]


def final_scores() -> dict[str, dict[str, float]]:
    """Returns the scores by game of each preset, as means over seeds, and of published agents."""
    ours = {
        f"`{preset}`": [
            fmean(run["evaluation"]["mean"] for run in runs_of(preset, game)) for game in ATARI_5
        ]
        for preset in PRESETS
    }
    return {name: dict(zip(ATARI_5, row, strict=True)) for name, row in (ours | PUBLISHED).items()}


def table(rows: dict[str, dict[str, float]]) -> str:
    """Returns Markdown, with each row's Atari-5 estimate."""
    lines = [f"| | {' | '.join(ATARI_5)} | Atari-5 |", "|---" * (len(ATARI_5) + 2) + "|"]
    for name, scores in rows.items():
        cells = [f"{x:,.0f}" if abs(x) >= 100 else f"{x:.1f}" for x in scores.values()]
        cells.append(f"{atari_5(scores):.1f}%")
        lines.append(f"| {name} | {' | '.join(cells)} |".replace("| -", "| \N{MINUS SIGN}"))
    return "\n".join(lines)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(table(final_scores()))
