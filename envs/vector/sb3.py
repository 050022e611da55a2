"""Stable-Baselines3's own SubprocVecEnv, with one process an environment."""

from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv

from ..errors import EnvFailure
from ..runner import ResumePoint
from .group import Call, EnvGroup
from .processes import SPAWN, Worker, WorkerPool, become_worker, starting_workers
from .protocol import ResumePoints, VecEnvSpec
from .step import VecStep

STEP_ARRAYS = {field.name for field in fields(VecStep)} - {"actions", "idle", "calls"}


class Sb3VecEnv:
    """A `VectorEnv` on SB3's workers, which send their results through pipes."""

    def __init__(self, vec_spec: VecEnvSpec) -> None:
        self._warn = vec_spec.warn
        self._step = VecStep.over(vec_spec.layout())
        self._answers: dict[int, Any] = {}
        makers: list[Any] = [partial(_OneRow, vec_spec, row) for row in range(vec_spec.size)]
        with starting_workers():
            self._sb3 = SubprocVecEnv(makers, start_method=SPAWN.get_start_method())
        pipes: Any = self._sb3.remotes
        workers = [
            Worker(process, pipes[row], range(row, row + 1))
            for row, process in enumerate(self._sb3.processes)
        ]
        self._pool = WorkerPool(vec_spec, workers, self._step.calls)
        # Importing torch in every worker is slow, and no environment's fault.
        self._ask([None] * vec_spec.size, patient=True)

    def start(self, resume_points: ResumePoints) -> VecStep:
        # The progress of rebuilding a game cannot be seen through SB3's pipes.
        return self._ask(
            resume_points, patient=any(p and p.actions is not None for p in resume_points)
        )

    def step(self, actions: np.ndarray) -> VecStep:
        rows = zip(actions, self._step.idle, strict=True)
        return self._ask([None if is_idle else action for action, is_idle in rows])

    def call(self, method: str, *arguments: Sequence[Any]) -> list[Any]:
        rows = range(len(self._step.calls))
        self._ask([Call(method, arguments).only(rows[row : row + 1]) for row in rows])
        return [self._answers.pop(row) for row in rows]

    def close(self) -> None:
        self._pool.close(("close", None))  # SB3's own close waits for ever on a hung worker.

    def _ask(self, commands: Any, *, patient: bool = False) -> VecStep:
        self._step.calls[:] += 1
        with self._pool.talking():
            self._sb3.step_async(commands)
            for worker in self._pool.replying(patient=patient):
                self._step.calls[worker.rows[0]] += 1
            *_, infos = self._sb3.step_wait()
        for row, info in enumerate(infos):
            if "failure" in info:
                raise info["failure"]
            if "answers" in info:
                self._answers |= info["answers"]
                continue
            if info["warnings"]:
                self._warn(*info["warnings"])
            for name in STEP_ARRAYS:
                getattr(self._step, name)[row] = info[name]
        return self._step


class _OneRow(gym.Env):
    """Runs one of our environments inside an SB3 worker.

    It reports through `info` and never ends, since SB3's autoreset knows nothing of lives or seeds.
    """

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, vec_spec: VecEnvSpec, row: int) -> None:
        become_worker()
        self._row = row
        self._step = VecStep.over(vec_spec.layout())
        self._group = EnvGroup(vec_spec, range(row, row + 1), self._step)

    def step(self, command: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        try:
            if isinstance(command, Call):
                return 0, 0.0, False, False, {"answers": self._group.call(command)}
            if isinstance(command, ResumePoint):
                self._group.start({self._row: command})
            elif command is not None:
                self._step.actions[self._row] = command
                self._group.step()
        except EnvFailure as failure:
            return 0, 0.0, False, False, {"failure": failure}
        info = {name: getattr(self._step, name)[self._row] for name in STEP_ARRAYS}
        return 0, 0.0, False, False, info | {"warnings": self._group.take_warnings()}

    def close(self) -> None:
        self._group.close()
