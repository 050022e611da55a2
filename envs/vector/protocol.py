"""Defines what every back end is given (`VecEnvSpec`) and what it offers (`VectorEnv`)."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

import numpy as np

from ..env_spaces import EnvSpaces
from ..errors import EnvFailure, headline
from ..runner import ResumePoint
from ..spec import EnvSpec
from .step import Layout, VecStep
from .watchdog import Watchdog

# One for each row. A row with None is left alone, unless the vector environment is the caller's.
ResumePoints = Sequence[ResumePoint | None]


class VectorEnv(Protocol):
    """N environments that step together. A fault in any of them raises `EnvFailure`."""

    def start(self, resume_points: ResumePoints) -> VecStep:
        """Rebuilds each environment's game up to its resume point.

        The result's observations, action masks, scores and lengths are valid.
        """

    def step(self, actions: np.ndarray) -> VecStep:
        """Plays `actions` [N, width], and resets in the same step where an episode ends."""

    def call(self, method: str, *arguments: Sequence[Any]) -> list[Any]:
        """Calls a method of each `EnvRunner`, with its own entry of each of `arguments`.

        No step may be under way. A caller's own vector environment has only `snapshot`.
        """

    def close(self) -> None:
        """Closes the environments, and ends any workers."""


@dataclass(frozen=True)
class VecEnvSpec:
    """The environments that a back end runs."""

    spec: EnvSpec
    spaces: EnvSpaces
    size: int
    seed: int
    timeout: float | None = None  # Seconds that one call to one environment may take, unless 0.
    first: int = 0  # The number of row 0 among all ranks' environments. It goes into the seeds.
    # The headlines of the warnings so far. Copies share it, so evaluation does not repeat them.
    warned: set[str] = field(default_factory=set, compare=False, repr=False)

    def warn(self, *warnings: str) -> None:
        """Prints each warning, unless one has been given with the same text before its colon."""
        self.warned.update(map(headline, self.spaces.warnings))
        for warning in warnings:
            if headline(warning) not in self.warned:
                self.warned.add(headline(warning))
                print(f"Warning: {warning}", file=sys.stderr, flush=True)

    def failure(self, rows: Iterable[int], cause: str) -> EnvFailure:
        """Returns the error that names the environments in `rows`, and ends with `cause`."""
        return EnvFailure.of(self.spec.name, [self.first + row for row in rows], cause)

    def watchdog(self, calls: np.ndarray) -> Watchdog:
        """Returns a watchdog over these environments' counters of calls."""
        return Watchdog(self.spec.name, self.timeout, calls, self.first)

    def layout(self) -> Layout:
        """Returns the shape and the type of each array of a `VecStep`."""
        n = self.size
        observations, actions = self.spaces.observations, self.spaces.actions
        mask_width = sum(actions.nvec) if self.spaces.has_action_masks else 0
        return {
            "actions": ((n, actions.width), actions.dtype),
            "observations": ((n, *observations.shape), observations.dtype),
            "final_observations": ((n, *observations.shape), observations.dtype),
            "action_masks": ((n, mask_width), "bool"),
            "rewards": ((n,), "float64"),
            "terminated": ((n,), "bool"),
            "truncated": ((n,), "bool"),
            "idle": ((n,), "bool"),
            "autoreset": ((n,), "bool"),
            "game_over": ((n,), "bool"),
            "scores": ((n,), "float64"),
            "lengths": ((n,), "int64"),
            "game_stats": ((n, len(self.spaces.game_stats)), "float64"),
            "busy_seconds": ((n,), "float64"),
            "calls": ((n,), "int64"),
        }


class AsyncVectorEnv(Protocol):
    """Environments whose step is asked for first, and waited for later.

    `rows` is all of them, or one of their `halves`. The halves take turns, the first one first.
    """

    def step_async(self, actions: np.ndarray, rows: slice) -> None:
        """Starts a step of the environments in `rows`, with their `actions` [n, width]."""

    def step_wait(self, rows: slice) -> VecStep:
        """Waits for that step, and returns the arrays of all environments."""


def halves(size: int) -> tuple[slice, slice]:
    """Returns the rows of the first half of `size` environments, and those of the second."""
    return slice(0, size // 2), slice(size // 2, size)


def rows_of(step: VecStep, rows: slice) -> VecStep:
    """Returns views of these rows of a step."""
    if rows.stop - rows.start == len(step.rewards):
        return step
    return VecStep(*(getattr(step, field.name)[rows] for field in fields(step)))


def as_async(envs: VectorEnv) -> AsyncVectorEnv:
    """Returns `envs` if it can step in parts, and otherwise a stand-in with the same results."""
    return envs if hasattr(envs, "step_async") else _AllAtOnce(envs)  # type: ignore[return-value]


class _AllAtOnce:
    """Steps all environments when the first half is waited for, since both have asked by then."""

    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs
        self._actions: dict[int, np.ndarray] = {}

    def step_async(self, actions: np.ndarray, rows: slice) -> None:
        self._actions[rows.start] = actions

    def step_wait(self, rows: slice) -> VecStep:
        if rows.start == 0:
            first, *second = self._actions.values()
            self._step = self._envs.step(np.concatenate([first, *second]) if second else first)
        return self._step
