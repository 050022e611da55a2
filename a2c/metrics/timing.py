"""Counts a run's updates, steps and seconds, and measures where the time goes for --profile."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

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


class Progress:
    """Counts over the whole run, and over this launch, which began at its start or last resume."""

    def __init__(self, num_frames: int, max_time: float | None, steps_per_update: int) -> None:
        self._num_frames = num_frames
        self._max_time = max_time
        self._steps_per_update = steps_per_update
        self.update = self.steps = self.launch_updates = 0
        self._earlier_seconds = self._launch_seconds = 0.0
        self.start_clock()

    @property
    def seconds(self) -> float:
        """The time spent training, over all launches."""
        return self._earlier_seconds + self._launch_seconds

    def start_clock(self) -> None:
        self._began = time.perf_counter()
        self._paused_seconds = 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves a block out of `seconds`. It still counts for --max-time, a job's time limit."""
        began = time.perf_counter()
        yield
        self._paused_seconds += time.perf_counter() - began

    def count_update(self) -> None:
        self.update += 1
        self.launch_updates += 1
        self.steps += self._steps_per_update
        self._launch_seconds = time.perf_counter() - self._began - self._paused_seconds

    def out_of_steps(self) -> bool:
        """Returns whether another update would go past --num-frames."""
        return self.steps + self._steps_per_update > self._num_frames

    def out_of_time(self) -> bool:
        """Returns whether this launch has used up --max-time."""
        # A launch makes at least one update, so that a job that is requeued always advances.
        if self._max_time is None or self.launch_updates == 0:
            return False
        return time.perf_counter() - self._began >= self._max_time

    def share_done(self) -> float:
        """Returns the share of --num-frames or of --max-time that is used, whichever is larger."""
        if self.out_of_steps():
            return 1.0
        time_share = self._launch_seconds / self._max_time if self._max_time else 0
        return min(max(self.steps / self._num_frames, time_share), 1)

    def seconds_left(self) -> float:
        """Estimates the time until --num-frames or --max-time, at this launch's speed."""
        updates_left = (self._num_frames - self.steps) // self._steps_per_update
        seconds = updates_left * self._launch_seconds / self.launch_updates
        if self._max_time:
            seconds = min(seconds, self._max_time - (time.perf_counter() - self._began))
        return max(seconds, 0)

    def metrics(self) -> dict[str, Any]:
        """Returns the counts for a log row, with this launch's steps a second as `fps`."""
        fps = self.launch_updates * self._steps_per_update / self._launch_seconds
        return self.state_dict() | {"fps": fps}

    def state_dict(self) -> dict[str, Any]:
        return {"update": self.update, "frames": self.steps, "seconds": self.seconds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.update = state["update"]
        self.steps = state["frames"]
        self._earlier_seconds = state["seconds"]


class Timer:
    """The timer of a run without --profile, which measures nothing."""

    def lap(self, phase: str) -> None:
        """Charges the time since the last lap to `phase`."""

    def lap_environments(self, busy_seconds: np.ndarray) -> None:
        """Splits the time since the last lap into emulating and waiting."""

    def restart(self) -> None:
        """Forgets the time since the last lap."""

    def table(self, updates: int) -> str | None:
        """Returns a table of each phase's mean time over `updates` updates."""
        return None


class Profiler(Timer):
    """The timer of --profile. Each lap waits for the device, to include a GPU's work."""

    def __init__(self, wait_for_device: Callable[[], None], *, has_ranks: bool) -> None:
        self._wait_for_device = wait_for_device
        self._has_ranks = has_ranks
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self.restart()

    def lap(self, phase: str) -> None:
        self._seconds[phase] += self._end_lap()

    def lap_environments(self, busy_seconds: np.ndarray) -> None:
        elapsed = self._end_lap()
        emulating = min(float(busy_seconds.mean()), elapsed)  # Any more overlapped with acting.
        self._seconds["emulate"] += emulating
        self._seconds["wait"] += elapsed - emulating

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
        return "\n".join([f"{'phase':<9} ms/update  share", *rows])

    def _end_lap(self) -> float:
        self._wait_for_device()
        began = self._last
        self.restart()
        return self._last - began
