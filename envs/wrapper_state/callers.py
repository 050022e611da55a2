"""Wrappers that the caller holds: those of a vector environment, and those beside `predict`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv

from ..errors import EnvSetupError
from ..wrappers import core_of, is_sb3s, is_vector_env, layers_of
from .saved import (
    Layer,
    Layers,
    WrapperState,
    normalized,
    part_of,
)
from .wrappers import StatefulWrappers, check_has_wrappers

# The caller's wrappers that have an agent's state, from training or from loading, and their roles.
_with_state: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
# For noticing observations that an unknown wrapper has normalized. One outlier must not decide.
CALLS_TO_JUDGE, MOST_LOG_ODDS, ENOUGH_LOG_ODDS = 200, 5.0, 40.0


class CallersWrappers:
    """The wrappers with state in a caller's environment, which may be a vector of them."""

    def __init__(self, env: Any) -> None:
        core = core_of(env)
        rows = vars(core).get("envs") if is_vector_env(env) else None
        _check_none_is_out_of_reach(core)
        chains = [(env, row) for row in rows] if isinstance(rows, list) and rows else [(env,)]
        self._rows = [StatefulWrappers(*chain) for chain in chains]
        self.roles = self._rows[0].roles
        if all(row.roles == StatefulWrappers(env).roles for row in self._rows):
            del self._rows[1:]  # They are all around the whole vector, so one copy will do.

    def read(self, count: int) -> list[Layers]:
        """Returns the layers of `count` rows. A row with nothing of its own has none."""
        return [row.read() for row in self._rows] + [()] * (count - len(self._rows))

    def load(self, of_each_row: list[Layers], *, freeze: bool = False) -> None:
        """Loads each row's layers. From then on, `ObservationIntake` knows these wrappers."""
        for row, layers in zip(self._rows, of_each_row, strict=False):
            row.load(layers, freeze=freeze)
            for member in row.members:
                _with_state.setdefault(member.wrapper, set()).add(member.role)

    def hand_over(self, state: WrapperState, *, freeze: bool) -> None:
        """Gives the wrappers an agent's state, so that their observations suit `predict`."""
        self.load([state.layers] * len(self._rows), freeze=freeze)
        for row in self._rows if state.normalizer else ():
            row.switch_off_normalizer()

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Puts the wrappers' state back after the block, and lets any that it froze learn again."""
        states = [row.read() for row in self._rows]
        members = [member for row in self._rows for member in row.members]
        learning = [(each.wrapper, switch) for each in members for switch in each.switches_on()]
        unknown = [each.wrapper for each in members if each.wrapper not in _with_state]
        were_off = [row for row in self._rows if row.is_switched_off]
        try:
            yield
        finally:
            self.load(states)
            for row in were_off:
                row.switch_off_normalizer()
            for wrapper, switch in learning:
                setattr(wrapper, switch, True)
            for wrapper in unknown:
                _with_state.pop(wrapper, None)


def restore_callers(env: Any, state: WrapperState) -> None:
    """Gives an agent's state to the caller's environment, and freezes it."""
    found = CallersWrappers(env)
    check_has_wrappers(tuple(state.needed_in_env()), found.roles, is_changed=False)
    found.hand_over(state, freeze=True)


def _check_none_is_out_of_reach(core: Any) -> None:
    def any_has(attribute: str) -> bool:
        if isinstance(core, AsyncVectorEnv):
            return any(core.call("has_wrapper_attr", attribute))
        return is_sb3s(core, "SubprocVecEnv") and core.has_attr(attribute)

    for attribute, what in (("obs_rms", "NormalizeObservation"), ("load_state_dict", "state_dict")):
        if any_has(attribute):
            raise EnvSetupError(
                f"the environments in this {type(core).__name__} have {what}, whose state the "
                "agent needs and which cannot be reached in their processes. Give the function "
                "that makes one environment instead, with vec_env='subproc'."
            )


class ObservationIntake:
    """Applies an agent's normalizer to the caller's observations."""

    def __init__(self, state: WrapperState, warn: Callable[[str], None]) -> None:
        self._state, self._warn = state, warn
        self._calls, self._evidence = 0, 0.0

    def __call__(self, observations: Any) -> Any:
        """Takes one member of the observation space, or a batch."""
        self._calls += 1
        if self._calls == 1:
            self._check_wrappers_have_their_state()
        if (layer := self._state.normalizer) is None:
            return observations
        key, moments = next(iter(layer.state["moments"].items()))
        first = np.ravel(part_of(observations, key))[: moments["mean"].size]
        if self._calls <= CALLS_TO_JUDGE:
            self._judge(first, moments, layer)
        return normalized(observations, layer.state)

    def _check_wrappers_have_their_state(self) -> None:
        restored = set().union(*_with_state.values())
        for layer in self._state.needed_in_env():
            if layer.role not in restored:
                self._warn(
                    f"The agent needs the saved state of the wrapper {layer.name}. Wrap the "
                    "environment as in training, and call agent.restore_wrappers(env)."
                )

    def _judge(self, seen: np.ndarray, moments: dict[str, Any], layer: Layer) -> None:
        """Adds up how much likelier the observations are under N(0, 1) than as training's raw."""
        variance = moments["var"].ravel() + layer.state["epsilon"]
        seen = seen.astype(np.float64)
        as_raw = np.square(seen - moments["mean"].ravel()) / variance + np.log(variance)
        log_odds = (as_raw - np.square(seen)) / 2
        self._evidence += np.clip(log_odds, -MOST_LOG_ODDS, MOST_LOG_ODDS).mean()
        if self._evidence > ENOUGH_LOG_ODDS:
            self._evidence = -np.inf
            self._warn(
                f"These observations look normalized already, and the agent applies its own "
                f"{layer.name} to them. Drop that wrapper, or call agent.restore_wrappers(env)."
            )


def unscaled_rewards(env: Any, rewards: np.ndarray) -> np.ndarray:
    """Returns a vector environment's latest rewards as they were before its normalizers."""
    for wrapper, _ in layers_of(env):
        if "old_reward" in vars(wrapper):  # `VecNormalize`.
            rewards = np.array(wrapper.get_original_reward())
        elif isinstance(wrapper, wrappers.vector.NormalizeReward):
            rewards = rewards * np.sqrt(wrapper.return_rms.var + wrapper.epsilon)
    return rewards


def hand_back(env: Any, state: WrapperState, tell: Callable[[str], None]) -> None:
    """Leaves a vector environment, after training, giving the observations that `predict` takes."""
    CallersWrappers(env).hand_over(state, freeze=False)
    if state.normalizer:
        tell(
            f"The agent applies the statistics of {state.normalizer.name} by itself, so your "
            "environment now gives raw observations. Wrap it anew before another trainer uses it."
        )
