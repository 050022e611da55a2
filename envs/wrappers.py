"""Looks through the wrappers of Gymnasium and Stable-Baselines3, and describes what they wrap."""

import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration
from gymnasium.vector import VectorWrapper

# A description leaves out these arguments and layers, which are no part of the task.
LEFT_OUT = ("seed", "render_mode", "num_envs", "copy")
UNNAMED_LAYERS = ("OrderEnforcing", "PassiveEnvChecker", "DummyVecEnv", "SyncVectorEnv")
# The wrappers of Gymnasium, SB3, SuperSuit and PettingZoo keep what they wrap under these names.
INNER_NAMES = ("env", "venv", "par_env", "aec_env")
MAX_VALUE_LENGTH = 24  # A longer argument is shown by its hash.
MAX_LAYERS = 100  # An environment may hold its own wrapper.


def layers_of(env: Any) -> Iterator[tuple[Any, Any]]:
    """Yields each wrapper of either library, outermost first, with what it wraps."""
    while isinstance(env, gym.Wrapper | VectorWrapper) or is_sb3s(env, "VecEnvWrapper"):
        inner = env.env if isinstance(env, gym.Wrapper | VectorWrapper) else env.venv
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


def describe(env: Any) -> str:
    """Returns text such as `Maze(size=5) in TimeLimit(max_episode_steps=100) #1f0c3a9e`.

    Runs are grouped by this if their environment has no id, so it must differ between tasks, and
    be equal for seeds of one task. The hash is of the spaces' sizes. In a vector of environments,
    the first stands for all.
    """
    observations = inner_attribute(env, "single_observation_space") or env.observation_space
    actions = inner_attribute(env, "single_action_space") or env.action_space
    sizes = [(x.shape, _plain(getattr(x, "n", None))) for x in (observations, actions)]
    layers: list[str] = []
    while env is not None and len(layers) < MAX_LAYERS:
        name, attributes = type(env).__name__, getattr(env, "__dict__", {})
        if name not in UNNAMED_LAYERS:
            layers.append(_describe_layer(env, name, attributes))
        keys = ("_env",) if name == "ManiSkillVectorEnv" else INNER_NAMES
        inner = [attributes.get(key) for key in keys]
        rows = attributes.get("envs", attributes.get("vec_envs"))
        inner += rows[:1] if isinstance(rows, list) else []
        env = next((each for each in inner if hasattr(each, "step")), None)
    return f"{' in '.join(reversed(layers))} {_digest(str(sizes).encode())}"


def _describe_layer(layer: Any, name: str, attributes: dict[str, Any]) -> str:
    """Shows the arguments that a layer keeps under their own names, or that Gymnasium noted."""
    # Environments in other processes are asked only what cannot crash their workers.
    if name == "SubprocVecEnv":
        return str(layer.env_method("__str__", indices=0)[0])
    if name == "AsyncVectorEnv":
        return str(layer.call("__str__")[0])
    if name == "ProcConcatVec":  # The games in this vector of SuperSuit's cannot be asked at all.
        return str(layer.metadata.get("name", name))
    constructors = filter(inspect.isfunction, (vars(x).get("__init__") for x in type(layer).mro()))
    keys = [key for each in constructors for key in inspect.signature(each).parameters]
    arguments = {key: attributes.get(key, attributes.get(f"_{key}")) for key in keys}
    arguments |= attributes.get("_saved_kwargs", {})
    if isinstance(attributes.get("spec"), Registration):
        name, arguments = layer.spec.id, arguments | layer.spec.kwargs
    texts = []
    for key, value in _plain(arguments).items():
        text = json.dumps(value, default=str)
        is_shown = len(text) <= MAX_VALUE_LENGTH and '"' not in text  # Text may be a secret.
        texts.append(f"{key}={text if is_shown else _digest(text.encode())}")
    return f"{name}({', '.join(texts)})" if texts else name


def _plain(value: Any) -> Any:
    """Returns what JSON can hold of `value`. Other objects become None."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.tolist() if value.size <= MAX_VALUE_LENGTH else _digest(value.tobytes())
    if isinstance(value, Enum):
        return value.name
    if is_dataclass(value) and not isinstance(value, type):
        value = getattr(value, "__dict__", None)
    if isinstance(value, Mapping):
        kept = {str(key): _plain(item) for key, item in value.items() if key not in LEFT_OUT}
        return {key: kept[key] for key in sorted(kept) if kept[key] is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | int | float) else None


def _digest(content: bytes) -> str:
    return "#" + hashlib.sha256(content).hexdigest()[:8]
