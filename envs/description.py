"""Describes an environment that came from Python, and so has no id in the run's settings.

Runs are grouped by this text. It must differ between tasks, and be equal for seeds of one task.
"""

import hashlib
import inspect
import json
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from .wrappers import inner_attribute

# These arguments of Gymnasium's are no part of the task.
LEFT_OUT = ("seed", "render_mode", "num_envs", "copy")
# These layers only check the environment inside them, or step its copies.
UNNAMED_LAYERS = ("OrderEnforcing", "PassiveEnvChecker", "DummyVecEnv", "SyncVectorEnv")
# The wrappers of Gymnasium, SB3, SuperSuit and PettingZoo keep what they wrap under these names.
INNER_NAMES = ("env", "venv", "par_env", "aec_env")
MAX_VALUE_LENGTH = 24  # A longer argument is shown by its hash.
MAX_LAYERS = 100  # An environment may hold its own wrapper.


def describe(env: Any) -> str:
    """Returns text such as `Maze(size=5) in TimeLimit(max_episode_steps=100) #1f0c3a9e`.

    The hash is of the spaces' sizes. In a vector of environments, the first stands for all.
    """
    observations = inner_attribute(env, "single_observation_space") or env.observation_space
    actions = inner_attribute(env, "single_action_space") or env.action_space
    sizes = _digest(str([_size(observations), _size(actions)]).encode())
    layers: list[str] = []
    while env is not None and len(layers) < MAX_LAYERS:
        if type(env).__name__ not in UNNAMED_LAYERS:
            layers.append(_describe_layer(env))
        env = _inner_layer(env)
    return f"{' in '.join(reversed(layers))} {sizes}"


def _size(space: Any) -> Any:
    return getattr(space, "shape", None), _plain(getattr(space, "n", None))


def _inner_layer(layer: Any) -> Any:
    """Returns what a wrapper wraps, or a vector's first environment, or else None."""
    attributes = getattr(layer, "__dict__", {})
    names = ("_env",) if type(layer).__name__ == "ManiSkillVectorEnv" else INNER_NAMES
    candidates = [attributes.get(name) for name in names]
    members = attributes.get("envs", attributes.get("vec_envs"))
    if isinstance(members, list):
        candidates += members[:1]
    return next((candidate for candidate in candidates if hasattr(candidate, "step")), None)


def _describe_layer(layer: Any) -> str:
    name = type(layer).__name__
    # Environments in other processes are asked only what cannot crash their workers.
    if name == "SubprocVecEnv":
        return str(layer.env_method("__str__", indices=0)[0])
    if name == "AsyncVectorEnv":
        return str(layer.call("__str__")[0])
    if name == "ProcConcatVec":  # The games in this vector of SuperSuit's cannot be asked at all.
        return str(layer.metadata.get("name", name))

    arguments = _arguments_of(layer)
    registration = getattr(layer, "__dict__", {}).get("spec")
    if isinstance(registration, Registration):
        name = registration.id
        arguments |= registration.kwargs
    texts = [f"{key}={_short(value)}" for key, value in _plain(arguments).items()]
    return f"{name}({', '.join(texts)})" if texts else name


def _arguments_of(layer: Any) -> dict[str, Any]:
    """Returns the arguments that a layer keeps under their own names, or that Gymnasium noted."""
    attributes = getattr(layer, "__dict__", {})
    arguments = {}
    for cls in type(layer).__mro__:
        constructor = vars(cls).get("__init__")
        if not inspect.isfunction(constructor):
            continue
        for name in inspect.signature(constructor).parameters:
            if name in attributes:
                arguments[name] = attributes[name]
            elif f"_{name}" in attributes:
                arguments[name] = attributes[f"_{name}"]
    arguments.update(attributes.get("_saved_kwargs", {}))
    return arguments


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


def _short(value: Any) -> str:
    """Returns a value as JSON, or its hash if it is long or holds text, which may be a secret."""
    text = json.dumps(value, default=str)
    return text if len(text) <= MAX_VALUE_LENGTH and '"' not in text else _digest(text.encode())


def _digest(content: bytes) -> str:
    return "#" + hashlib.sha256(content).hexdigest()[:8]
