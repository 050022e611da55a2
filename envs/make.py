"""Makes one Gymnasium environment from its `EnvSpec`."""

import inspect
import os
import sys
from contextlib import suppress
from ctypes.util import find_library
from dataclasses import replace

import gymnasium as gym

from .errors import EnvSetupError
from .families import emulator_family, make_emulated
from .registry import WrapperSpec, locate
from .spec import EnvSpec


def make_env(spec: EnvSpec) -> gym.Env:
    """Returns a new environment inside its wrappers, of which the first is the innermost."""
    spec = locate(spec)
    wrappers = [WrapperSpec.parse(wrapper) for wrapper in spec.wrappers]
    if spec.kwargs.get("render_mode") == "rgb_array":
        _prepare_headless_mujoco(spec)
    if spec.given is not None:
        env: gym.Env = spec.given(**spec.kwargs)
    elif family := emulator_family(spec):
        _check_not_preprocessed_twice(family, wrappers)
        env = make_emulated(spec, family)
    else:
        env = _make_registered(spec)
    try:
        if spec.runner:
            env = spec.runner.wrap(env)
        for wrapper in wrappers:
            env = wrapper.wrap(env)
        if spec.restore:
            env = spec.restore(env)
    except EnvSetupError:
        with suppress(Exception):
            env.close()
        raise
    return env


def with_render_mode(spec: EnvSpec, mode: str | None) -> EnvSpec:
    """Returns a located `spec` that asks for `mode`, if it is one that can be asked.

    An emulator always draws arrays. So does an environment that trained with them, since its
    observations may be those pictures.
    """
    if emulator_family(spec) or spec.kwargs.get("render_mode") == "rgb_array":
        return spec
    kwargs = {name: value for name, value in spec.kwargs.items() if name != "render_mode"}
    if mode and spec.given is not None:
        try:
            inspect.signature(spec.given).bind_partial(render_mode=mode)
        except (TypeError, ValueError):  # The second is for native code without a signature.
            return spec
    return replace(spec, kwargs=kwargs | {"render_mode": mode} if mode else kwargs)


def _prepare_headless_mujoco(spec: EnvSpec) -> None:
    """Makes MuJoCo draw off screen where there is no display, unless the user has chosen."""
    if sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        return
    uses_mujoco = "mujoco" in sys.modules or "mujoco" in str(spec.registration)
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


def _make_registered(spec: EnvSpec) -> gym.Env:
    assert spec.registration is not None
    registration = replace(spec.registration, order_enforce=False, disable_env_checker=True)
    kwargs = dict(spec.kwargs)
    if spec.max_episode_length is not None:
        # `EnvRunner` applies the user's limit, which may be longer than the registered one.
        registration = replace(registration, max_episode_steps=None)
        kwargs.pop("max_episode_steps", None)
    return gym.make(registration, **kwargs)
