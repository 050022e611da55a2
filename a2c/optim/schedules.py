"""The share of --lr to use, from the frames played so far and --num-frames."""

from collections.abc import Callable

FRAMES_TO_HALVE = 500_000

SCHEDULES: dict[str, Callable[[int, int], float]] = {
    "constant": lambda played, total: 1.0,
    "linear": lambda played, total: 1 - played / total,
    # It ignores the total, so a run follows one curve however long it is meant to be.
    "inverse": lambda played, total: 1 / (1 + played / FRAMES_TO_HALVE),
}
