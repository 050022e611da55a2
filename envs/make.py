"""Finds the environment and the wrappers that a user names, and makes them."""

import inspect
import os
import re
import sys
from contextlib import suppress
from ctypes.util import find_library
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from typing import Self

import ale_py
import gymnasium as gym

from .atari import AtariFamily
from .classes import ClassName, ClassSpec, import_named_module, name_of
from .config import FROM_PYTHON, EnvConfig
from .errors import EnvSetupError, one_line, suggestion
from .mario.game import MarioFamily
from .mario.ids import KNOWN_IDS
from .retro import RetroFamily

gym.register_envs(ale_py)

# The emulators, whose games have preprocessing and defaults of their own.
FAMILIES = (AtariFamily(), MarioFamily(), RetroFamily())

# The ids of well-known packages, the module that registers them, and the name to install.
_PACKAGES = (
    (r"(MiniGrid|BabyAI)-", "minigrid", "minigrid"),
    (r"MinAtar/", "minatar.gym", "minatar"),
    (r"Vizdoom", "vizdoom.gymnasium_wrapper", "vizdoom"),
    (r"(highway|merge|roundabout|parking|intersection|racetrack)-", "highway_env", "highway-env"),
)
# These wrappers of the libraries take a bare Atari emulator, and ours is not one.
_ATARI_PREPROCESSING = (
    r"(stable_baselines3|gymnasium)\..*:(AtariWrapper|AtariPreprocessing|EpisodicLifeEnv|WarpFrame)"
)


class WrapperSpec(ClassSpec):
    @classmethod
    def parse(cls, wrapper: str | type) -> Self:
        return cls.read(wrapper, gym.Wrapper, "wrapper", first_argument="the environment")

    def wrap(self, env: gym.Env, config: EnvConfig) -> gym.Env:
        is_atari = isinstance(config.family, AtariFamily)
        if is_atari and re.fullmatch(_ATARI_PREPROCESSING, name_of(self.cls)):
            raise EnvSetupError(f"drop the wrapper {self.name}: Atari's preprocessing is built in.")
        try:
            wrapped: gym.Env = self.cls(env, **self.kwargs)
        except Exception as error:
            raise EnvSetupError(
                f"the wrapper {self.name} cannot be built with {self.kwargs}: {one_line(error)}"
            ) from error
        return wrapped


def locate(config: EnvConfig) -> EnvConfig:
    """Returns `config` with its registration, its family and its wrappers' classes attached.

    This imports the modules that it names, and raises `EnvSetupError` for a wrong name.
    """
    if config.kwargs.get("render_mode") == "rgb_array":
        prepare_to_draw()
    names = [name_of(each) if isinstance(each, type) else each for each in config.wrappers]
    wrappers = tuple(ClassName(str(name), WrapperSpec.parse(name).cls) for name in names)
    config = replace(config, wrappers=wrappers)
    if config.given is not None:
        return config
    if config.name == FROM_PYTHON:
        raise EnvSetupError(
            "this run's environment came from Python, so it cannot be rebuilt. Pass it to "
            "a2c.train again as env, or give eval and play an --env-name."
        )
    module, _, env_id = config.name.rpartition(":")
    if module:
        import_named_module(module)
    if config.registration is not None:
        return config
    for family in FAMILIES:
        registration = family.registration(env_id)
        if registration:
            return replace(config, registration=registration, family=family)
    if module and env_id not in gym.registry:
        _run_plugins(module.partition(".")[0])
    if env_id not in gym.registry:
        raise EnvSetupError(f"unknown environment {env_id!r}.{_hint_for(env_id)}")
    return replace(config, registration=gym.registry[env_id])


def _run_plugins(package: str) -> None:
    """Registers the ids of a package, such as MinAtar, that waits for Gymnasium 0.x to ask."""
    for plugin in metadata.entry_points(group="gymnasium.envs"):
        if plugin.module.partition(".")[0] == package and callable(plugin.load()):
            plugin.load()()


def _hint_for(env_id: str) -> str:
    for pattern, module, package in _PACKAGES:
        if re.match(pattern, env_id) and module not in sys.modules:
            return f" Install {package}, and give {module}:{env_id}"
    nearest = suggestion(env_id, [*gym.registry, *KNOWN_IDS])
    return f"{nearest} For an id that a module registers with Gymnasium, give module:Id."


def family_name(env_name: str) -> str:
    """Returns the name of an id's family, without importing any module that the id names."""
    env_id = env_name.rpartition(":")[2]
    return next((family.name for family in FAMILIES if family.registration(env_id)), "gymnasium")


def make_env(config: EnvConfig) -> gym.Env:
    """Returns a new environment inside its wrappers, of which the first is the innermost."""
    config = locate(config)
    if config.given is not None:
        env: gym.Env = config.given(**config.kwargs)
    elif config.family:
        env = config.family.make(**config.emulator_arguments)
    else:
        assert config.registration is not None
        registration = replace(config.registration, order_enforce=False, disable_env_checker=True)
        kwargs = dict(config.kwargs)
        if config.max_episode_length is not None:  # We apply that, and it may be the longer limit.
            registration = replace(registration, max_episode_steps=None)
            kwargs.pop("max_episode_steps", None)
        env = gym.make(registration, **kwargs)
    try:
        if config.runner:
            env = config.runner.wrap(env)
        for wrapper in config.wrappers:
            env = WrapperSpec.parse(wrapper).wrap(env, config)
        return config.restore(env) if config.restore else env
    except EnvSetupError:
        with suppress(Exception):
            env.close()
        raise


def with_render_mode(config: EnvConfig, mode: str | None) -> EnvConfig:
    """Returns a located `config` that asks for `mode`, if it is one that can be asked.

    An emulator always draws arrays. So does an environment that trained with them, since its
    observations may be those pictures.
    """
    if config.family or config.kwargs.get("render_mode") == "rgb_array":
        return config
    kwargs = {name: value for name, value in config.kwargs.items() if name != "render_mode"}
    if mode and config.given is not None:
        try:
            inspect.signature(config.given).bind_partial(render_mode=mode)
        except (TypeError, ValueError):  # The second is for native code without a signature.
            return config
    return replace(config, kwargs=kwargs | {"render_mode": mode} if mode else kwargs)


def prepare_to_draw() -> None:
    """Makes MuJoCo draw off screen where there is no display, unless the user has chosen.

    Call it before the environment's module is imported, since dm_control chooses at its import.
    """
    is_settled = os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"}
    if sys.platform == "linux" and not is_settled and find_spec("mujoco"):
        library = next(filter(find_library, ("OSMesa", "EGL")), None)
        if library:  # MuJoCo could not be imported with one that is missing.
            os.environ["MUJOCO_GL"] = library.lower()
