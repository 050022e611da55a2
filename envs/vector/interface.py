"""The one interface through which the trainer steps environments.

`VecEnv` is the contract, `VecEnvConfig` says what to run, and `VecStep` holds what a step gives.
`Pool` runs environments that we make, and `ExternalVecEnv` a vector environment of the caller's.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..config import EnvConfig
from ..env_spaces import EnvSpaces
from ..errors import EnvFailure, headline
from ..wrapper_state import Layers, Snapshot
from .watchdog import Watchdog

CACHE_LINE = 64
# Training numbers its games from 0, so evaluation's get other seeds even from the run's own.
FIRST_EVALUATION_GAME = 2**40


class EvaluationGame(NamedTuple):
    """Makes a game one of an evaluation: its wrappers learn nothing, and no other game follows."""

    number: int  # It goes into the seed in place of the environment's own, so any row can play it.
    max_length: int | None


@dataclass(frozen=True)
class ResumePoint:
    """Where an environment stands: its game's number, and the actions [n, width] played in it.

    The number fixes the game's seed, so playing the actions again rebuilds any deterministic
    environment, with its wrappers and random generators. Only what wrappers carry from game to
    game must be given: `wrappers` is their state before the game's reset.
    """

    game: int = 0
    actions: np.ndarray | None = None
    wrappers: Layers = ()
    evaluation: EvaluationGame | None = None
    start: Any = None  # For the archive's runner, whose games may begin at a saved state.


def game_seed(run_seed: int, env_index: int, game: int) -> int:
    """Returns the seed of one environment's game number `game`."""
    # Hashed, because with seed + index neighbouring runs would share all environments but one.
    return int(np.random.SeedSequence((run_seed, env_index, game)).generate_state(1)[0] >> 1)


@dataclass(frozen=True)
class VecStep:
    """Arrays with a row for each environment. The next step overwrites them, so copy to keep.

    For a simulator, the actions, the observations and the masks are tensors on its device.
    """

    actions: np.ndarray
    idle: np.ndarray  # The caller sets this for the environments that a step is to leave alone.
    observations: np.ndarray  # Where an episode ended, this is already the next episode's first.
    final_observations: np.ndarray  # Valid where an episode ended.
    action_masks: np.ndarray  # For `observations`. It has no columns if there are no masks.
    rewards: np.ndarray  # Never clipped.
    terminated: np.ndarray  # A lost life counts.
    truncated: np.ndarray
    # This step only reset the environment, as Gymnasium's NEXT_STEP mode does. It is no transition.
    autoreset: np.ndarray
    game_over: np.ndarray  # A lost life does not count.
    is_unscored: np.ndarray  # The game that is over did not begin at the true start.
    recorded_scores: np.ndarray  # What an emulator or a monitor has just reported, or else NaN.
    scores: np.ndarray  # The game's score so far, which is its final score where `game_over`.
    lengths: np.ndarray  # The same for its length in steps.
    game_stats: np.ndarray  # Valid where `game_over`.
    busy_seconds: np.ndarray  # How long the step took the environment's whole process.
    calls: np.ndarray  # Odd while the environment is in a call, which shows who hung or died.

    def rows(self, rows: slice) -> "VecStep":
        """Returns views of some rows."""
        return VecStep(**{name: array[rows] for name, array in vars(self).items()})

    def keep_scores(self, rewards: np.ndarray) -> None:
        """Counts the latest step. A score is the sum of the rewards, unless one is recorded."""
        scores, recorded = self.scores, self.recorded_scores
        scores += rewards
        np.copyto(scores, recorded, where=recorded == recorded)  # NaN equals nothing.
        recorded.fill(np.nan)
        np.add(self.lengths, ~self.autoreset, out=self.lengths)

    def forget_games(self, rows: np.ndarray | slice = slice(None)) -> None:
        """Starts the counts of these rows afresh."""
        self.scores[rows] = self.lengths[rows] = 0
        self.game_over[rows] = False
        self.recorded_scores[rows] = np.nan


@dataclass(frozen=True)
class VecEnvConfig:
    """Describes `size` environments of one kind."""

    env: EnvConfig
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
        return EnvFailure.of(self.env.name, [self.first + row for row in rows], cause)

    def watchdog(self, calls: np.ndarray) -> Watchdog:
        """Returns a watchdog over these environments' counters of calls."""
        return Watchdog(self.env.name, self.timeout, calls, self.first)

    def allocate(self, get_memory: Callable[[int], Any] = bytearray) -> VecStep:
        """Returns the arrays of a step. They lie in one block, from `get_memory(num_bytes)`."""
        observations, actions = self.spaces.observations, self.spaces.actions
        mask_width = sum(actions.nvec) if self.spaces.has_action_masks else 0
        flags = ("idle", "terminated", "truncated", "autoreset", "game_over", "is_unscored")
        row_formats: dict[str, tuple[tuple[int, ...], str]] = {
            "actions": ((actions.width,), actions.dtype),
            "observations": (observations.shape, observations.dtype),
            "final_observations": (observations.shape, observations.dtype),
            "action_masks": ((mask_width,), "bool"),
            "game_stats": ((len(self.spaces.game_stats),), "float64"),
            **dict.fromkeys(flags, ((), "bool")),
            **dict.fromkeys(("rewards", "recorded_scores", "scores", "busy_seconds"), ((), "f8")),
            **dict.fromkeys(("lengths", "calls"), ((), "int64")),
        }
        offsets, end = {}, 0
        for name, (shape, dtype) in row_formats.items():
            offsets[name] = end
            num_bytes = self.size * prod(shape) * np.dtype(dtype).itemsize
            end += (num_bytes // CACHE_LINE + 1) * CACHE_LINE
        memory = get_memory(end)
        arrays = {
            name: np.ndarray((self.size, *shape), dtype, memory, offsets[name])
            for name, (shape, dtype) in row_formats.items()
        }
        return VecStep(**arrays)


def halves(size: int) -> tuple[slice, slice]:
    """Returns the rows of the first half of `size` environments, and those of the second."""
    return slice(0, size // 2), slice(size // 2, size)


class VecEnv(ABC):
    """N environments that step together, and that reset in the step which ends an episode.

    A subclass writes each step into `out`, apart from the scores and the lengths, which are kept
    here. A fault in any environment raises `EnvFailure`.
    """

    can_rebuild_games = True  # `start` plays the actions of its resume points again.
    takes_tensors = False  # Its actions and observations stay on a device.
    num_workers = 0  # How many other processes need a core while it steps.

    def __init__(self, config: VecEnvConfig, out: VecStep) -> None:
        self.config, self.out, self.num_envs = config, out, config.size
        self._all_rows = slice(0, config.size)
        parts = (*halves(config.size), self._all_rows)
        self._views = {(rows.start, rows.stop): out.rows(rows) for rows in parts}

    @abstractmethod
    def start(self, points: Sequence[ResumePoint | None]) -> VecStep:
        """Starts each row's game, and returns `out`. A row with None may be left as it is."""

    def step(self, actions: Any) -> VecStep:
        """Plays the policy's `actions` [N, width], and returns `out`."""
        self.step_async(actions, self._all_rows)
        self.step_wait(self._all_rows)
        return self.out

    def step_async(self, actions: Any, rows: slice) -> None:
        """Starts a step of `rows`, which are all rows or one of the `halves`.

        The halves take turns, and the first half begins.
        """
        step = self._views[rows.start, rows.stop]
        if np.count_nonzero(step.game_over):
            step.forget_games(step.game_over.nonzero()[0])
        step.actions[:] = actions
        self._send(rows)

    def step_wait(self, rows: slice) -> VecStep:
        """Waits for the step that `step_async` started, and returns its rows of `out`."""
        self._receive(rows)
        step = self._views[rows.start, rows.stop]
        self._keep_scores(step, rows)
        return step

    @abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of every environment or of its wrappers, and returns the results."""

    @abstractmethod
    def own_observations(self) -> list[Any]:
        """Returns each environment's latest observation as it gave it. No step may be under way."""

    @abstractmethod
    def snapshots(self) -> list[Snapshot]:
        """Returns the state of each environment's wrappers."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Returns a block for evaluation games, which leaves a caller's wrappers as they were."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None:
        """Closes the environments that we made, and ends any workers."""

    def _step_all(self) -> None:
        """Plays `out.actions` in all rows. Write either this, or `_send` and `_receive`."""
        raise NotImplementedError

    def _send(self, rows: slice) -> None:  # noqa: B027
        """Has workers begin the step. Without workers, all the work is left to `_receive`."""

    def _receive(self, rows: slice) -> None:
        if rows.start == 0:  # By now both halves have given their actions.
            self._step_all()

    def _keep_scores(self, step: VecStep, rows: slice) -> None:
        step.keep_scores(step.rewards)
