"""Looks through the wrappers of Gymnasium and Stable-Baselines3, at what they wrap."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorWrapper


def layers_of(env: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each wrapper of either library, outermost first, with what it wraps."""
    while True:
        if isinstance(env, gym.Wrapper | VectorWrapper):
            inner = env.env
        elif is_sb3s(env, "VecEnvWrapper"):
            inner = env.venv
        else:
            return
        yield env, inner
        env = inner


def core_of(env: Any) -> Any:
    """Returns what is inside all wrappers, also for an environment with no base class."""
    return getattr(env, "unwrapped", env)


def inner_attribute(env: Any, name: str) -> Any:
    """Returns an attribute of `env` or else of what it wraps, or None.

    Isaac Lab's and ManiSkill's vector environments are a `gymnasium.Env`, whose wrappers pass no
    attribute on.
    """
    while not hasattr(env, name) and isinstance(env, gym.Wrapper):
        env = env.env
    return getattr(env, name, None)


def is_vector_env(given: Any) -> bool:
    """Returns whether this is a vector environment. Those of the libraries share no base class."""
    return not isinstance(given, type) and inner_attribute(given, "num_envs") is not None


def is_sb3s(value: Any, name: str) -> bool:
    """Tests for a class of Stable-Baselines3 without importing it, which would import torch."""
    return any(
        cls.__name__ == name and cls.__module__.startswith("stable_baselines3")
        for cls in type(value).__mro__
    )
