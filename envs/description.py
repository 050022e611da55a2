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

from .spec import inner_attribute

# These arguments of Gymnasium's are no part of the task.
LEFT_OUT = ("seed", "render_mode", "num_envs", "copy")
# These only check the environment inside them, or step its copies.
UNNAMED_LAYERS = ("OrderEnforcing", "PassiveEnvChecker", "DummyVecEnv", "SyncVectorEnv")
# Where the wrappers of Gymnasium, SB3, SuperSuit and PettingZoo keep what they wrap.
INNER = ("env", "venv", "par_env", "aec_env")
LONGEST_VALUE = 24
MOST_LAYERS = 100  # An environment may hold its own wrapper.


def describe(env: Any) -> str:
    """Returns text such as `Maze(size=5) in TimeLimit(max_episode_steps=100) #1f0c3a9e`.

    The hash is of the spaces' sizes. In a vector of environments, the first stands for all.
    """
    observations = inner_attribute(env, "single_observation_space") or env.observation_space
    actions = inner_attribute(env, "single_action_space") or env.action_space
    sizes = _digest(str([_size(observations), _size(actions)]).encode())
    layers: list[str] = []
    while env is not None and len(layers) < MOST_LAYERS:
        name, attributes = type(env).__name__, getattr(env, "__dict__", {})
        # Environments in other processes are asked only what cannot crash their workers.
        if name == "SubprocVecEnv":
            layers.append(env.env_method("__str__", indices=0)[0])
        elif name == "AsyncVectorEnv":
            layers.append(env.call("__str__")[0])
        elif name == "ProcConcatVec":  # SuperSuit's, whose games cannot be asked.
            layers.append(str(env.metadata.get("name", name)))
        elif name not in UNNAMED_LAYERS:
            layers.append(_as_call(env, attributes))
        if name == "ManiSkillVectorEnv":
            attributes = {"env": attributes.get("_env")}
        members = attributes.get("envs", attributes.get("vec_envs"))
        first = members[0] if isinstance(members, list) and members else None
        inner = [*map(attributes.get, INNER), first]
        env = next((each for each in inner if hasattr(each, "step")), None)
    return f"{' in '.join(reversed(layers))} {sizes}"


def _size(space: Any) -> Any:
    return getattr(space, "shape", None), _plain(getattr(space, "n", None))


def _as_call(layer: Any, attributes: dict[str, Any]) -> str:
    """An argument can be found only if Gymnasium noted it, or if it is kept under its own name."""
    name, arguments = type(layer).__name__, {}
    for cls in type(layer).__mro__:
        if inspect.isfunction(constructor := vars(cls).get("__init__")):
            for key in inspect.signature(constructor).parameters:
                for kept_as in attributes.keys() & {key, f"_{key}"}:
                    arguments[key] = attributes.get(key, attributes[kept_as])
    arguments |= attributes.get("_saved_kwargs", {})
    if isinstance(registration := attributes.get("spec"), Registration):
        name, arguments = registration.id, arguments | registration.kwargs
    texts = [f"{key}={_short(value)}" for key, value in _plain(arguments).items()]
    return f"{name}({', '.join(texts)})" if texts else name


def _plain(value: Any) -> Any:
    """Returns what JSON can hold of `value`. Other objects become None."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.tolist() if value.size <= LONGEST_VALUE else _digest(value.tobytes())
    if isinstance(value, Enum):
        return value.name
    if is_dataclass(value) and not isinstance(value, type):
        value = getattr(value, "__dict__", None)
    if isinstance(value, Mapping):
        kept = {str(k): _plain(v) for k, v in value.items() if k not in LEFT_OUT}
        return {key: kept[key] for key in sorted(kept) if kept[key] is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | int | float) else None


def _short(value: Any) -> str:
    """Tables show the description, so text, which may be a secret, appears only by its hash."""
    text = json.dumps(value, default=str)
    return text if len(text) <= LONGEST_VALUE and '"' not in text else _digest(text.encode())


def _digest(content: bytes) -> str:
    return "#" + hashlib.sha256(content).hexdigest()[:8]
