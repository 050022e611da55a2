"""Counts a run's updates, steps and seconds, and says when it has run out of steps or time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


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

    @property
    def last_step(self) -> int:
        """The count of steps at which --num-frames will end the run."""
        updates_left = (self._num_frames - self.steps) // self._steps_per_update
        return self.steps + updates_left * self._steps_per_update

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
