"""Finds a game's own rewards, where wrappers further out have normalized or clipped them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from .contract import reward_as_float
from .spec import core_of
from .wrapper_state.wrappers import is_sb3s, layers_of


class Tally(gym.Wrapper):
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


def monitors_of(env: gym.Env) -> list[gym.Wrapper]:
    """Returns the wrappers that put a game's score in `info["episode"]`, outermost first."""
    return [
        layer
        for layer, _ in layers_of(env)
        if isinstance(layer, wrappers.RecordEpisodeStatistics) or is_sb3s(layer, "Monitor")
    ]


def insert_tally(env: gym.Env) -> Tally | None:
    """Reads the rewards where a monitor does, or else before they are normalized."""
    layers = [layer for layer, _ in layers_of(env)]
    normalizers = [each for each in layers if isinstance(each, wrappers.NormalizeReward)]
    for layer in monitors_of(env)[:1] or normalizers[-1:]:
        layer.env = tally = Tally(layer.env)
        return tally
    return None


def scores_so_far(env: Any) -> np.ndarray | None:
    """Returns what a vector environment's monitors have counted in the games that are under way."""
    core = core_of(env)
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        if all(core.call("has_wrapper_attr", "return_queue")):
            return np.array(core.call("episode_returns"), float).ravel()
        if all(core.call("has_wrapper_attr", "get_episode_rewards")):
            return np.array([*map(sum, core.call("rewards"))], float)
    elif is_sb3s(core, "VecEnv"):
        if core.has_attr("return_queue"):
            return np.array(core.get_attr("episode_returns"), float).ravel()
        if core.has_attr("get_episode_rewards"):
            return np.array([*map(sum, core.get_attr("rewards"))], float)
    for layer, _ in layers_of(env):
        is_gymnasiums = isinstance(layer, wrappers.vector.RecordEpisodeStatistics)
        if is_gymnasiums or is_sb3s(layer, "VecMonitor"):
            return np.array(layer.episode_returns, float)
    return None
