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
from .mario.family import MarioFamily
from .mario.ids import KNOWN_IDS
from .retro.family import RetroFamily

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
# These take a bare Atari emulator, and ours is not one.
_ATARI_PREPROCESSING = {
    ("stable_baselines3", "AtariWrapper"),
    ("stable_baselines3", "EpisodicLifeEnv"),
    ("stable_baselines3", "WarpFrame"),
    ("gymnasium", "AtariPreprocessing"),
}
_FRAME_SKIPS = {("stable_baselines3", "MaxAndSkipEnv"), ("gymnasium", "MaxAndSkipObservation")}


class WrapperSpec(ClassSpec):
    """A subclass of `gymnasium.Wrapper`, with the keyword arguments to build it with."""

    @classmethod
    def parse(cls, wrapper: str | type) -> Self:
        """Reads a class, or `module:Class` with an optional JSON object after it."""
        return cls.read(wrapper, gym.Wrapper, "wrapper", first_argument="the environment")

    def wrap(self, env: gym.Env) -> gym.Env:
        """Returns `env` inside this wrapper."""
        try:
            wrapped: gym.Env = self.cls(env, **self.kwargs)
        except Exception as error:
            given = f" with {self.kwargs}" if self.kwargs else ""
            raise EnvSetupError(
                f"the wrapper {self.name} cannot be built{given}: {one_line(error)}"
            ) from error
        return wrapped

    @property
    def preprocesses_atari(self) -> bool:
        """Whether this is a library's version of the preprocessing that our Atari games have."""
        return self._is_one_of(_ATARI_PREPROCESSING)

    @property
    def skips_frames(self) -> bool:
        """Whether this is a library's frame skip."""
        return self._is_one_of(_FRAME_SKIPS)

    def _is_one_of(self, classes: set[tuple[str, str]]) -> bool:
        names = {(base.__module__.partition(".")[0], base.__name__) for base in self.cls.__mro__}
        return bool(names & classes)


def locate(config: EnvConfig) -> EnvConfig:
    """Returns `config` with its registration, its family and its wrappers' classes attached.

    This imports the modules that it names, and raises `EnvSetupError` for a wrong name.
    """
    config = replace(config, wrappers=tuple(map(_with_class_attached, config.wrappers)))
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
        raise EnvSetupError(f"unknown environment {env_id!r}.{_hint_for(env_id, module)}")
    return replace(config, registration=gym.registry[env_id])


def family_name(env_name: str) -> str:
    """Returns the name of an id's family, without importing any module that the id names."""
    env_id = env_name.rpartition(":")[2]
    return next((family.name for family in FAMILIES if family.registration(env_id)), "gymnasium")


def make_env(config: EnvConfig) -> gym.Env:
    """Returns a new environment inside its wrappers, of which the first is the innermost."""
    config = locate(config)
    wrappers = [WrapperSpec.parse(wrapper) for wrapper in config.wrappers]
    if config.kwargs.get("render_mode") == "rgb_array":
        _prepare_headless_mujoco(config)
    if config.given is not None:
        env: gym.Env = config.given(**config.kwargs)
    elif config.family:
        _check_not_preprocessed_twice(config.family.name, wrappers)
        env = config.family.make(**config.emulator_arguments)
    else:
        env = _make_registered(config)
    try:
        if config.runner:
            env = config.runner.wrap(env)
        for wrapper in wrappers:
            env = wrapper.wrap(env)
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


def _prepare_headless_mujoco(config: EnvConfig) -> None:
    """Makes MuJoCo draw off screen where there is no display, unless the user has chosen."""
    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        return
    uses_mujoco = "mujoco" in sys.modules or "mujoco" in str(config.registration)
    if uses_mujoco and "MUJOCO_GL" not in os.environ:
        os.environ["MUJOCO_GL"] = "osmesa" if find_library("OSMesa") else "egl"


def _check_not_preprocessed_twice(family: str, wrappers: list[WrapperSpec]) -> None:
    for wrapper in wrappers:
        if family == "atari" and wrapper.preprocesses_atari:
            raise EnvSetupError(
                f"drop the wrapper {wrapper.name}: Atari's preprocessing (no-ops, frame skip, "
                "episodic lives, FIRE and grey 84x84 images) is built in. See "
                "docs/environments.md for its switches."
            )


def _make_registered(config: EnvConfig) -> gym.Env:
    assert config.registration is not None
    registration = replace(config.registration, order_enforce=False, disable_env_checker=True)
    kwargs = dict(config.kwargs)
    if config.max_episode_length is not None:
        # `EnvRunner` applies the user's limit, which may be longer than the registered one.
        registration = replace(registration, max_episode_steps=None)
        kwargs.pop("max_episode_steps", None)
    return gym.make(registration, **kwargs)


def _run_plugins(package: str) -> None:
    """Registers the ids of a package, such as MinAtar, that waits for Gymnasium 0.x to ask."""
    for plugin in metadata.entry_points(group="gymnasium.envs"):
        if plugin.module.partition(".")[0] == package:
            register = plugin.load()
            if callable(register):
                register()


def _with_class_attached(wrapper: str | type) -> ClassName:
    """Checks a wrapper, and returns its text with its class, which can then travel to workers."""
    cls = WrapperSpec.parse(wrapper).cls
    return name_of(cls) if isinstance(wrapper, type) else ClassName(str(wrapper), cls)


def _hint_for(env_id: str, module: str) -> str:
    """Returns a sentence of advice, after a space. `module` is the one that the user named."""
    nearest = suggestion(env_id, [*gym.registry, *KNOWN_IDS])
    general = " For an id that a module registers, give module:Id."
    if module:
        likeliest = nearest or _known_package(env_id) or general
    else:  # A near id may be chance, where the user has only left out the module.
        likeliest = _known_package(env_id) or nearest + general
    return _registered_with_old_gym(env_id) or _newest_version(env_id) or likeliest


def _registered_with_old_gym(env_id: str) -> str:
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    found = getattr(registry, "env_specs", registry).get(env_id)  # A dict only since Gym 0.24.
    if found is None or str(found.entry_point).startswith("gym.envs."):
        return ""
    return (
        " It is registered with the old Gym, and not with Gymnasium. In its module, write "
        "`import gymnasium as gym`, and return Gymnasium's values from reset and step."
    )


def _newest_version(env_id: str) -> str:
    stem = env_id.rpartition("-v")[0] or env_id
    versions = [known for known in gym.registry if known.lower().startswith(f"{stem.lower()}-v")]
    return f" Did you mean {max(versions)}?" if versions else ""


def _known_package(env_id: str) -> str:
    for pattern, module, package in _PACKAGES:
        if re.match(pattern, env_id) and module not in sys.modules:
            if find_spec(module.partition(".")[0]):
                return f" Name the module that registers it: {module}:{env_id}"
            return f" Run `pip install {package}`, and then give {module}:{env_id}"
    return ""
