"""Measures where the time goes, for --profile."""

import time
from collections.abc import Callable

import numpy as np

PHASES = {
    "emulate": "stepping the environments, as the mean over the workers",
    "act": "choosing actions and stacking frames",
    "learn": "the forward and the backward pass",
    "optimise": "clipping and the optimiser's step",
    "wait": "for the slowest worker, and for messages",
    "ranks": "exchanging gradients and scores, and waiting for the slowest rank",
    "other": "scores, logs and checkpoints",
}


class Timer:
    """This base class measures nothing. Runs without --profile use it."""

    def lap(self, phase: str) -> None:
        """Charges the time since the last lap to `phase`."""

    def lap_environments(self, busy_seconds: np.ndarray) -> None:
        """Splits the time since the last lap into emulating and waiting."""

    def restart(self) -> None:
        """Forgets the time since the last lap."""

    def table(self, updates: int) -> str | None:
        """Returns a table of each phase's mean time over `updates` updates, as text to print."""
        return None


class Profiler(Timer):
    """Adds up the time of each phase. Each lap waits for the device, to include a GPU's work."""

    def __init__(self, wait_for_device: Callable[[], None], *, has_ranks: bool) -> None:
        self._wait_for_device = wait_for_device
        self._has_ranks = has_ranks
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._overlapped = 0.0  # The seconds of emulating during which the trainer was acting.
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        self._seconds[phase] += self._end_lap()

    def lap_environments(self, busy_seconds: np.ndarray) -> None:
        elapsed = self._end_lap()
        busy = float(busy_seconds.mean())
        emulating = min(busy, elapsed)
        self._seconds["emulate"] += emulating
        self._seconds["wait"] += elapsed - emulating
        self._overlapped += busy - emulating

    def restart(self) -> None:
        self._last = time.perf_counter()

    def table(self, updates: int) -> str | None:
        if not updates:
            return None
        total = sum(self._seconds.values())
        rows = [
            f"{phase:<9}{1000 * seconds / updates:10.2f}{seconds / total:7.1%}  {PHASES[phase]}"
            for phase, seconds in self._seconds.items()
            if phase != "ranks" or self._has_ranks
        ]
        if self._overlapped > 0.01 * total:
            hidden = 1000 * self._overlapped / updates
            rows.append(f"A further {hidden:.2f} ms of emulating overlapped with acting.")
        return "\n".join([f"{'phase':<9} ms/update  share", *rows])

    def _end_lap(self) -> float:
        """Returns the seconds since the last lap, and starts the next lap."""
        self._wait_for_device()
        began = self._last
        self._last = time.perf_counter()
        return self._last - began
