"""Finds the wrappers that have state in an environment, and reads, loads and freezes it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import VectorObservationWrapper, VectorWrapper

from ..errors import EnvSetupError, one_line
from ..wrappers import is_sb3s, layers_of
from .saved import (
    OBSERVATIONS,
    OWN,
    RETURNS,
    WHOLE,
    Layer,
    Layers,
    WrapperState,
    by_role,
    filled_in,
    normalized,
    numbered,
    part_of,
    plain_copy,
    without_wrapper,
)

# Gymnasium's and Stable-Baselines3's switches for updating statistics.
LEARNING_SWITCHES = ("update_running_mean", "training")
# Of Gymnasium's `NormalizeReward`, beside its moments. A vector's games are never rebuilt.
RUNNING_RETURN = "discounted_reward"
SWITCHED_OFF = "_is_applied_by_the_agent"  # An attribute that we give such a wrapper.
TRANSFORMS = wrappers.TransformObservation, wrappers.vector.TransformObservation


class StatefulWrapper:
    """A wrapper with `state_dict` and `load_state_dict`."""

    kind = OWN

    def __init__(self, wrapper: Any) -> None:
        self.wrapper, self.name = wrapper, type(wrapper).__name__

    @property
    def role(self) -> str:
        return Layer(self.kind, self.name, None).role

    def read(self) -> Any:
        return plain_copy(self.wrapper.state_dict())

    def load(self, state: Any) -> None:
        self.wrapper.load_state_dict(filled_in(plain_copy(state), self.wrapper.state_dict))

    def freeze(self) -> None:
        for switch in self.switches_on():
            setattr(self.wrapper, switch, False)

    def switches_on(self) -> Iterator[str]:
        for switch in LEARNING_SWITCHES:
            # Looked up with care, since Stable-Baselines3's wrappers pass unknown names inwards.
            is_own = switch in vars(self.wrapper) or hasattr(type(self.wrapper), switch)
            if is_own and getattr(self.wrapper, switch) is True:
                yield switch


class Normalizer(StatefulWrapper):
    """A library's wrapper with running moments in `attribute`: one set, or one for each key."""

    def __init__(self, wrapper: Any, kind: str, attribute: str, **constants: Any) -> None:
        super().__init__(wrapper)
        self.kind, self._attribute, self._constants = kind, attribute, constants

    def read(self) -> dict[str, Any]:
        moments = {
            key: {
                "mean": np.array(each.mean),
                "var": np.array(each.var),
                "count": float(each.count),
            }
            for key, each in self._moments().items()
        }
        state = {"moments": moments, **self._constants}
        if RUNNING_RETURN in vars(self.wrapper):
            state[RUNNING_RETURN] = np.array(getattr(self.wrapper, RUNNING_RETURN))
        return state

    def load(self, state: dict[str, Any]) -> None:
        ours, saved = self._moments(), state["moments"]
        shapes = {key: np.shape(each.mean) for key, each in ours.items()}
        if shapes != (theirs := {key: each["mean"].shape for key, each in saved.items()}):
            raise ValueError(f"its statistics have the shapes {shapes}, and the saved {theirs}")
        for key, each in ours.items():
            vars(each).update(plain_copy(saved[key]))
        if RUNNING_RETURN in state and RUNNING_RETURN in vars(self.wrapper):
            setattr(self.wrapper, RUNNING_RETURN, state[RUNNING_RETURN].copy())

    def _moments(self) -> Mapping[str, Any]:
        found = getattr(self.wrapper, self._attribute)
        return found if isinstance(found, Mapping) else {WHOLE: found}


class StatefulWrappers:
    """Those of one environment, or those around a vector environment and in one of its rows."""

    def __init__(self, *chain: Any) -> None:
        """`chain` is the environment, or the vector environment and then that row's."""
        self.members: list[StatefulWrapper] = []
        pairs = [pair for env in chain for pair in layers_of(env)]
        self._wrappers = [wrapper for wrapper, _ in pairs]
        for depth, (wrapper, _) in enumerate(pairs):
            self.members[:0] = _parts_of(wrapper, pairs[:depth])
        self.roles = tuple(member.role for member in self.members)

    def read(self) -> Layers:
        """Returns a copy of their state."""
        layers = []
        for member in self.members:
            try:
                layers.append(Layer(member.kind, member.name, member.read()))
            except Exception as error:
                raise EnvSetupError(
                    f"the state of the wrapper {member.name} cannot be saved ({one_line(error)})."
                ) from error
        return tuple(layers)

    def load(self, layers: Layers, *, freeze: bool = False) -> None:
        """Gives each wrapper its layer, if there is one. `freeze` also stops its learning."""
        saved = by_role(layers)
        for wrapper in self._wrappers:
            _switch(wrapper, is_on=True)
        for key, member in zip(numbered(self.roles), self.members, strict=True):
            if key not in saved:
                continue
            try:
                member.load(saved[key].state)
            except Exception as error:
                raise EnvSetupError(
                    f"the wrapper {member.name} cannot take the saved state ({one_line(error)})."
                ) from error
            if freeze:
                member.freeze()

    @property
    def is_switched_off(self) -> bool:
        """Whether `switch_off_normalizer` has been called since the last `load`."""
        return any(SWITCHED_OFF in vars(wrapper) for wrapper in self._wrappers)

    def switch_off_normalizer(self) -> None:
        """Has the normalizer that an agent applies by itself, and any clipping, change nothing."""
        layers = self.read()
        if normalizer := WrapperState(layers).normalizer:
            member = next(m for m, x in zip(self.members, layers, strict=True) if x is normalizer)
            for wrapper in self._wrappers[: self._wrappers.index(member.wrapper) + 1]:
                if wrapper is member.wrapper or isinstance(wrapper, TRANSFORMS):
                    _switch(wrapper, is_on=False)


def _switch(wrapper: Any, *, is_on: bool) -> None:
    attributes = vars(wrapper)
    if is_on == (SWITCHED_OFF not in attributes):
        return
    method = "observations" if isinstance(wrapper, VectorWrapper) else "observation"
    if is_sb3s(wrapper, "VecNormalize"):
        wrapper.norm_obs = is_on
    elif is_on:
        del attributes[method]
    else:
        attributes[method] = _unchanged
    if is_on:
        del attributes[SWITCHED_OFF]
    else:
        attributes[SWITCHED_OFF] = True


def _unchanged(observation: Any) -> Any:
    return observation


def _parts_of(wrapper: Any, further_out: list[tuple[Any, Any]]) -> list[StatefulWrapper]:
    cls = type(wrapper)
    if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
        return [StatefulWrapper(wrapper)]
    parts: list[StatefulWrapper] = []
    if method := _normalizing_method(wrapper):
        limits = [_limit_set_by(*pair) for pair in further_out]
        clip = min([vars(wrapper).get("clip_obs", math.inf), *filter(None, limits)])
        # A subclass with a formula of its own is restored, but we cannot stand in for it.
        home = getattr(cls, method).__module__
        is_last = all(limits) and home.startswith(("gymnasium.", "stable_baselines3.", __package__))
        constants = {"epsilon": float(wrapper.epsilon), "clip": float(clip), "is_last": is_last}
        parts.append(Normalizer(wrapper, OBSERVATIONS, "obs_rms", **constants))
    if is_sb3s(wrapper, "VecNormalize"):
        parts.append(Normalizer(wrapper, RETURNS, "ret_rms"))
    elif isinstance(wrapper, wrappers.NormalizeReward | wrappers.vector.NormalizeReward):
        parts.append(Normalizer(wrapper, RETURNS, "return_rms"))
    return parts


def _normalizing_method(wrapper: Any) -> str | None:
    if isinstance(wrapper, wrappers.NormalizeObservation | SavedNormalizer):
        return "observation"
    if isinstance(wrapper, wrappers.vector.NormalizeObservation):
        return "observations"
    is_on = is_sb3s(wrapper, "VecNormalize") and (wrapper.norm_obs or SWITCHED_OFF in vars(wrapper))
    return "_normalize_obs" if is_on else None


def _limit_set_by(wrapper: Any, inner: Any) -> float | None:
    """Returns the size at which a wrapper clips observations, or None if it does more to them."""
    if _normalizing_method(wrapper):
        return None
    if isinstance(wrapper, TRANSFORMS):
        return _clip_of(wrapper.func, inner.observation_space)
    is_for_observations = isinstance(wrapper, gym.ObservationWrapper | VectorObservationWrapper)
    keeps_them = not is_for_observations and wrapper.observation_space == inner.observation_space
    return math.inf if keeps_them else None


def _clip_of(function: Any, space: spaces.Space) -> float | None:
    """Tries whether a function only clips, as CleanRL's after `NormalizeObservation` does."""
    if not (isinstance(space, spaces.Box) and space.dtype == np.float32):
        return None
    with suppress(Exception), np.errstate(all="ignore"):
        limit = float(np.max(function(np.full(space.shape, np.inf, np.float32))))
        ramp = np.linspace(0.5, 1, math.prod(space.shape), dtype=np.float32).reshape(space.shape)
        trials = [size * ramp for size in (-1e6, -3, -0.1, 0.1, 3, 1e6)]
        if all(np.array_equal(function(x.copy()), x.clip(-limit, limit)) for x in trials):
            return limit
    return None


class SavedNormalizer(gym.ObservationWrapper):
    """Stands in for a normalizer that an agent was trained under, such as `VecNormalize`."""

    def __init__(self, env: gym.Env, layer: Layer, trained_on: spaces.Space) -> None:
        super().__init__(env)
        moments, space = layer.state["moments"], env.observation_space
        self.obs_rms = {key: SimpleNamespace(**each) for key, each in moments.items()}
        self.epsilon, self.clip_obs = layer.state["epsilon"], layer.state["clip"]
        for key, each in moments.items():
            is_there = key == WHOLE or (isinstance(space, spaces.Dict) and key in space.spaces)
            if not is_there or part_of(space, key).shape != each["mean"].shape:
                raise EnvSetupError(
                    f"the agent's {layer.name} is for observations of {trained_on}, and this "
                    f"environment gives {space}."
                )
        if WHOLE in moments:
            self.observation_space = trained_on
        elif isinstance(space, spaces.Dict):
            changed = {key: part_of(trained_on, key) for key in moments}
            self.observation_space = spaces.Dict(list((space.spaces | changed).items()))

    def observation(self, observation: Any) -> Any:
        moments = {key: vars(each) for key, each in self.obs_rms.items()}
        constants = {"epsilon": self.epsilon, "clip": self.clip_obs}
        return normalized(observation, {"moments": moments, **constants})


def restored(
    env: gym.Env, state: WrapperState, trained_on: spaces.Space, *, is_changed: bool
) -> gym.Env:
    """Returns `env` with an agent's state, frozen, and with its normalizer if `env` lacks that.

    `trained_on` is the agent's observation space. `is_changed` is as in `check_has_wrappers`.
    """
    for layer in without_wrapper(state.layers, StatefulWrappers(env).roles):
        if layer is state.normalizer:
            env = SavedNormalizer(env, layer, trained_on)
    found = StatefulWrappers(env)
    check_has_wrappers(state.layers, found.roles, is_changed=is_changed)
    if (
        0
        < sum(each.kind == OBSERVATIONS for each in state.layers)
        < found.roles.count(OBSERVATIONS)
    ):
        raise EnvSetupError(
            "this environment has more normalizers of observations than the agent was trained "
            "under. The run's own --env-wrapper is added to it, so leave yours out."
        )
    found.load(state.layers, freeze=True)
    return env


def check_has_wrappers(layers: Layers, roles: tuple[str, ...], *, is_changed: bool) -> None:
    """Refuses an environment, whose wrappers have `roles`, that cannot take an agent's layers.

    If the user has chosen other wrappers, as `is_changed` says, only normalizers are required.
    """
    for layer in without_wrapper(layers, roles):
        if layer.kind == OBSERVATIONS or (layer.kind == OWN and not is_changed):
            raise EnvSetupError(
                f"the agent was trained under the wrapper {layer.name} and needs its saved state, "
                "but this environment has no such wrapper. Wrap it as in training."
            )
