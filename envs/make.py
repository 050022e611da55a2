"""From a spec to one Gymnasium environment."""

from dataclasses import replace

import gymnasium as gym

from envs.atari import AtariEnv
from envs.errors import EnvSetupError
from envs.registry import locate, wrapper_class
from envs.spec import EnvSpec


def emulator_family(spec: EnvSpec) -> str | None:
    """The family whose own preprocessing applies, if any."""
    assert spec.registration is not None
    return "atari" if spec.registration.entry_point == "ale_py.env:AtariEnv" else None


def make_env(spec: EnvSpec) -> gym.Env:
    spec = locate(spec)
    env = _make_atari(spec) if emulator_family(spec) == "atari" else _make_registered(spec)
    for name in spec.wrappers:
        env = wrapper_class(name)(env)
    return env


def _make_atari(spec: EnvSpec) -> gym.Env:
    assert spec.registration is not None
    if "frameskip" in spec.kwargs:
        raise EnvSetupError("Atari always skips 4 frames; remove frameskip from --env-kwargs.")
    kwargs = {**spec.registration.kwargs, **spec.kwargs}
    kwargs.pop("frameskip", None)  # The id's own skip would come on top of ours.
    return AtariEnv(frame_size=spec.frame_size or 84, **kwargs)


def _make_registered(spec: EnvSpec) -> gym.Env:
    assert spec.registration is not None
    registration = replace(spec.registration, order_enforce=False, disable_env_checker=True)
    if spec.max_episode_length is not None:
        # The player applies the user's limit, which may be longer than the registered one.
        registration = replace(registration, max_episode_steps=None)
    return gym.make(registration, **spec.kwargs)
