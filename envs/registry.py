"""From the names that users type to registered environments and wrapper classes."""

import importlib
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import ale_py
import gymnasium as gym

from envs.errors import EnvSetupError, one_line, suggestion
from envs.families import own_registration
from envs.mario.ids import KNOWN_IDS
from envs.spec import FROM_PYTHON, EnvSpec

gym.register_envs(ale_py)


def locate(spec: EnvSpec) -> EnvSpec:
    """The same spec with its module imported and its registration attached."""
    if spec.given is not None:
        return spec
    if spec.name == FROM_PYTHON:
        raise EnvSetupError(
            "this run's environment came from Python, so it cannot be rebuilt. Pass it to "
            "a2c.train again as env, or give eval and play an --env-name."
        )
    module, _, env_id = spec.name.rpartition(":")
    if module:
        import_named_module(module)
    if spec.registration is not None:
        return spec
    if registration := own_registration(env_id):
        return replace(spec, registration=registration)
    if env_id not in gym.registry:
        hint = _newest_version(env_id) or suggestion(env_id, [*gym.registry, *KNOWN_IDS])
        hint = hint or " Give a Gymnasium id, or module:Id for one that your module registers."
        raise EnvSetupError(f"unknown environment {env_id!r}.{hint}")
    return replace(spec, registration=gym.registry[env_id])


def _newest_version(env_id: str) -> str:
    stem = env_id.rpartition("-v")[0] or env_id
    versions = [known for known in gym.registry if known.lower().startswith(f"{stem.lower()}-v")]
    return f" Did you mean {max(versions)}?" if versions else ""


def wrapper_class(name: str) -> type[gym.Wrapper]:
    """The class named `module:Class`. Names come from checkpoints too, so nothing else passes."""
    module_name, _, class_name = name.rpartition(":")
    if not module_name:
        raise EnvSetupError(f"write the wrapper {name!r} as module:Class.")
    module = import_named_module(module_name)
    found = getattr(module, class_name, None)
    if found is None:
        hint = suggestion(class_name, dir(module))
        raise EnvSetupError(f"{module_name} has no wrapper {class_name!r}.{hint}")
    if not (isinstance(found, type) and issubclass(found, gym.Wrapper)):
        raise EnvSetupError(f"{name} is not a subclass of gymnasium.Wrapper.")
    return found


def import_named_module(name: str) -> ModuleType:
    """Imports an installed module, or one in the current folder."""
    parts = name.split(".")
    # Importing these can run a program, and none of them registers an environment.
    if parts[0] in sys.stdlib_module_names or "__main__" in parts:
        raise EnvSetupError(f"the module {name!r} cannot hold an environment or a wrapper.")
    if parts[0] == __package__ and Path("envs.py").exists():
        raise EnvSetupError(
            f"{Path('envs.py').resolve()} has the name of this trainer's own package. "
            "Rename it, say to my_envs.py."
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # Last, so that a stray file hides no library.
    try:
        return importlib.import_module(name)
    except Exception as error:
        raise EnvSetupError(f"cannot import {name!r}: {one_line(error)}") from error
