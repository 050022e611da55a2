"""Prints the tables of the recorded runs at single stages of Mario."""

import argparse

from benchmarks.record import records


def steps_and_wins(record: dict) -> tuple[int, int, int]:
    """Returns a run's steps, and the games that its agent won as it trained, and the other way."""
    evaluations = record["evaluation"], record["also"]
    own, other = (round(each["flag_rate"] * len(each["scores"])) for each in evaluations)
    return record["steps"], own, other


def table() -> str:
    """Returns Markdown with a cell for each stage that was trained without noise, and totals."""
    runs = [steps_and_wins(record) for record in records("mario-turbo/").values()]
    cells = [f"{steps / 1000:.0f}k, {plain}, {noisy}" for steps, plain, noisy in runs]
    rows = [f"| {n // 4 + 1} | {' | '.join(cells[n : n + 4])} |" for n in range(0, len(cells), 4)]
    steps, plain, noisy = map(sum, zip(*runs, strict=True))
    totals = f"In all: {steps / 1e6:.2f}M steps, {plain} wins without noise, and {noisy} with it."
    head = ["| World | Stage 1 | Stage 2 | Stage 3 | Stage 4 |", "|---" * 5 + "|"]
    return "\n".join([*head, *rows, "", totals])


def noise_table() -> str:
    """Returns Markdown with a row for each stage that was trained with noise."""
    rows = ["| Stage | Steps | Wins in 30 games with noise | Without |", "|---" * 4 + "|"]
    for name, record in records("mario-noise/").items():
        steps, noisy, plain = steps_and_wins(record)
        rows.append(f"| {name.partition('/')[2]} | {steps / 1000:.0f}k | {noisy} | {plain} |")
    return "\n".join(rows)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(table(), noise_table(), sep="\n\n")
