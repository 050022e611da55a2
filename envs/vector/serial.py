"""Runs all environments in the caller's process, which is fastest where steps are cheap."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np

from ..errors import EnvFailure
from .group import Call, EnvGroup
from .protocol import ResumePoints, VecEnvSpec
from .step import VecStep
from .watchdog import Alarm


class SerialVecEnv:
    """A `VectorEnv` that steps its environments one after another."""

    def __init__(self, vec_spec: VecEnvSpec) -> None:
        self._warn = vec_spec.warn
        self._step = VecStep.over(vec_spec.layout())
        self._group = EnvGroup(vec_spec, range(vec_spec.size), self._step)
        self._alarm = Alarm(vec_spec.watchdog(self._step.calls))

    def start(self, resume_points: ResumePoints) -> VecStep:
        with self._alarm.watching():
            self._group.start(resume_points)
        return self._step

    def step(self, actions: np.ndarray) -> VecStep:
        self._step.actions[:] = actions
        with self._alarm.watching():
            self._group.step()
        if warnings := self._group.take_warnings():
            self._warn(*warnings)
        return self._step

    def call(self, method: str, *arguments: Sequence[Any]) -> list[Any]:
        with self._alarm.watching():
            return list(self._group.call(Call(method, arguments)).values())

    def close(self) -> None:
        # An environment that hung in a step may hang here too.
        with closing(self._alarm), suppress(EnvFailure), self._alarm.watching():
            self._group.close()
