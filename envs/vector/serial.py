"""All environments in the caller's process: best where a step costs less than a round trip."""

from collections.abc import Sequence

import numpy as np

from envs.player import Position
from envs.vector.group import Group
from envs.vector.protocol import Fleet
from envs.vector.step import Step
from envs.vector.watchdog import Alarm


class SerialVecEnv:
    def __init__(self, fleet: Fleet) -> None:
        self._step = Step.over(fleet.layout())
        self._group = Group(fleet, range(fleet.size), self._step)
        self._alarm = Alarm(fleet.watchdog(self._step.calls))

    def start(self, positions: Sequence[Position]) -> Step:
        with self._alarm.watching():
            self._group.start(positions)
        return self._step

    def step(self, actions: np.ndarray) -> Step:
        self._step.actions[:] = actions
        with self._alarm.watching():
            self._group.step()
        return self._step

    def close(self) -> None:
        self._alarm.close()
        self._group.close()
