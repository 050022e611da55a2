"""From a spec to one Gymnasium environment."""

from dataclasses import replace

import gymnasium as gym

from envs.families import emulator_family, make_emulated
from envs.registry import locate, wrapper_class
from envs.spec import EnvSpec


def make_env(spec: EnvSpec) -> gym.Env:
    spec = locate(spec)
    if spec.given is not None:
        env: gym.Env = spec.given(**spec.kwargs)
    elif family := emulator_family(spec):
        env = make_emulated(spec, family)
    else:
        env = _make_registered(spec)
    for name in spec.wrappers:
        env = wrapper_class(name)(env)
    return env


def _make_registered(spec: EnvSpec) -> gym.Env:
    assert spec.registration is not None
    registration = replace(spec.registration, order_enforce=False, disable_env_checker=True)
    kwargs = dict(spec.kwargs)
    if spec.max_episode_length is not None:
        # The player applies the user's limit, which may be longer than the registered one.
        registration = replace(registration, max_episode_steps=None)
        kwargs.pop("max_episode_steps", None)
    return gym.make(registration, **kwargs)
