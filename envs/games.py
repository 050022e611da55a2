"""Plays the games of one environment. Training, evaluation and `make_env` all go through here.

A game is what a player would call one, and has a score. It is one episode, unless an emulator
ends an episode at each lost life.
"""

from collections.abc import Callable
from math import inf, nan
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium import wrappers
from gymnasium.utils import seeding

from .emulator import Emulator
from .env_spaces import reward_as_float
from .nesting import in_arrays
from .wrappers import core_of, is_sb3s, layers_of

ResetResult = tuple[Any, dict[str, Any]]


class Outcome(NamedTuple):
    """What a step returns, and what it means for the game."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    own_reward: float  # What the step adds to the score, whatever the wrappers make of rewards.
    has_next_life: bool  # If `terminated`, then only a life is over.


class Games:
    """Starts an environment's games and lives, and finds its own rewards under its wrappers.

    A game is truncated after `max_length` steps. With `speaks_numpy`, any tensors are converted.
    """

    def __init__(self, env: gym.Env, max_length: int | None, *, speaks_numpy: bool = True) -> None:
        self.env, self._core = env, core_of(env)
        self.emulator = self._core if isinstance(self._core, Emulator) else None
        self.max_length = max_length or inf
        self.length = 0
        self._converts_tensors = speaks_numpy
        self._step: Callable[[Any], Any] = env.step
        self._tally = _insert_tally(env)
        self.records_score = bool(self.emulator or self._tally)  # Or `recorded_score` is NaN.
        self._own_score = 0.0  # The sum of the game's own rewards.
        modules = (type(wrapper).__module__ for wrapper, _ in layers_of(env))
        self._may_drop_seed = not all(module.startswith("gymnasium.") for module in modules)

    def new_game(self, seed: int | None, turn: int | None, **options: Any) -> ResetResult:
        """Starts a game. `turn` chooses the level, where an emulator plays several in turn."""
        self.length, self._own_score = 0, 0.0
        if self.emulator and turn is not None:
            self.emulator.turn = turn
        if self._may_drop_seed and seed is not None:  # A user's wrapper may not pass the seed on.
            self._core.np_random = seeding.np_random(seed)[0]
        return self._begin(self.env.reset(seed=seed, **options))

    def next_life(self) -> ResetResult:
        """Starts the next episode of a game that goes on after a lost life."""
        assert self.emulator is not None
        self.emulator.continues_game = True
        return self._begin(self.env.reset())

    def step(self, action: Any) -> Outcome:
        """Plays one action of the environment's own space."""
        observation, reward, terminated, truncated, info = self._step(action)
        reward = float(reward) if isinstance(reward, float) else reward_as_float(reward)
        own_reward = self._tally.take() if self._tally else reward
        emulator = self.emulator
        if emulator and emulator.score is not None:  # It also counts the moves that it makes.
            own_reward = emulator.score - self._own_score
        self._own_score += own_reward
        self.length += 1
        truncated = bool(truncated) or self.length >= self.max_length
        has_next_life = emulator.has_next_life if emulator else False
        return Outcome(
            observation, reward, bool(terminated), truncated, info, own_reward, has_next_life
        )

    def recorded_score(self, *, is_over: bool) -> float:
        """Returns the score of an emulator that shows one, or a monitor's once the game is over.

        Otherwise it is NaN.
        """
        if self.emulator and self.emulator.score is not None:
            return self.emulator.score
        return self._own_score if is_over and self._tally else nan

    def _begin(self, first: ResetResult) -> ResetResult:
        if self._converts_tensors:
            self._step, converted = in_arrays(self.env.step, first)
            # An environment that gives no tensors need not be searched for them again.
            self._converts_tensors = converted is not first
            first = converted
        return first


class _Tally(gym.Wrapper):
    """Adds up the rewards that pass through it, until they are taken."""

    _total = 0.0

    def reset(self, **arguments: Any) -> Any:
        self._total = 0.0
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self._total += reward_as_float(outcome[1])
        return outcome

    def take(self) -> float:
        total, self._total = self._total, 0.0
        return total


def _insert_tally(env: gym.Env) -> _Tally | None:
    """Reads the rewards where the outermost monitor does, or else before they are normalized."""
    layers = [layer for layer, _ in layers_of(env)]
    monitors = [
        layer
        for layer in layers
        if isinstance(layer, wrappers.RecordEpisodeStatistics) or is_sb3s(layer, "Monitor")
    ]
    normalizers = [layer for layer in layers if isinstance(layer, wrappers.NormalizeReward)]
    if not (monitors or normalizers):
        return None
    layer = monitors[0] if monitors else normalizers[-1]
    layer.env = _Tally(layer.env)
    return layer.env
