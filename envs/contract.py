"""Checks what an environment returns against Gymnasium's interface and its own declared spaces.

What cannot be right raises `EnvSetupError`, and what is only suspicious becomes a warning.
Gymnasium's own checker does not serve here. It only warns about the old Gym's interface and about
a reward that is no number, and it also warns about harmless things, such as float64 for float32.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from .errors import EnvSetupError, one_line
from .game_stats import as_number
from .nesting import choice_sizes
from .observations import ObsPreprocessor, Part
from .wrapper_state.saved import OBSERVATIONS
from .wrappers import inner_attribute

_NEW_INTERFACE = (
    "That is the old Gym's interface. In Gymnasium's, reset(self, *, seed=None, options=None) "
    "returns (observation, info), and step returns (observation, reward, terminated, truncated, "
    "info)."
)
# What Python says when Gymnasium's wrappers, or we, call a method that was written for Gym.
_SIGNS_OF_OLD_GYM = {
    "unexpected keyword argument 'seed'": "reset takes no seed",
    "unexpected keyword argument 'options'": "reset takes no options",
    "(expected 5, got 4)": "step returns 4 values",
    "too many values to unpack (expected 4": "a wrapper expects 4 values from step",
}
# A value may pass its bound by this share of the range, as rounding and overshoot make it do.
SLACK = 0.01


def check_not_old_gym(name: str, error: BaseException) -> None:
    """Raises `EnvSetupError` if `error` shows that the code was written for Gym before 0.26."""
    for sign, cause in _SIGNS_OF_OLD_GYM.items():
        if sign in str(error):
            raise EnvSetupError(f"in {name}, {cause} ({error}). {_NEW_INTERFACE}") from error


def check_is_single(name: str, env: Any) -> None:
    """Refuses many environments, or many agents, where an id or a function should make one."""
    check_not_pettingzoos(env)
    is_gymnasium_vector = inner_attribute(env, "single_action_space") is not None
    is_sb3_vector = hasattr(env, "step_wait")
    if not (is_gymnasium_vector or is_sb3_vector):
        return
    count = inner_attribute(env, "num_envs") or 1
    if count > 1:
        raise EnvSetupError(
            f"{name} makes a vector of {count:,} environments. Make it yourself, and give the "
            "vector itself: a2c.train(config, env)."
        )


def check_not_pettingzoos(env: Any) -> None:
    """Refuses a game of several agents that has not been made into a vector environment."""
    if any(cls.__module__.startswith("pettingzoo.") for cls in type(env).__mro__):
        raise EnvSetupError(
            "a PettingZoo environment trains as a vector of its agents. Give its parallel form "
            "to a2c.train as supersuit.pettingzoo_env_to_vec_env_v1(env)."
        )


def check_reset(name: str, result: Any) -> None:
    """Refuses a result of `reset` that is not `(observation, info)`."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and isinstance(result[1], Mapping | None)):
        raise EnvSetupError(f"in {name}, reset returns no info dict. {_NEW_INTERFACE}")


def check_step(name: str, result: Any) -> None:
    """Refuses a result of `step` with the wrong number or the wrong kinds of values."""
    count = len(result) if isinstance(result, tuple | list) else 1
    if count != 5:
        raise EnvSetupError(f"in {name}, step returns {count} values. {_NEW_INTERFACE}")
    _, reward, terminated, truncated, info = result
    reward_as_float(reward)
    if np.size(terminated) != 1 or np.size(truncated) != 1 or not isinstance(info, Mapping):
        raise EnvSetupError(
            f"in {name}, step must end with two bools and a dict (terminated, truncated, info), "
            f"and it gave {terminated!r:.40}, {truncated!r:.40} and {info!r:.40}."
        )


def reward_as_float(reward: Any) -> float:
    """Returns a reward that is a number, or an array that holds one number, as a float."""
    number = as_number(reward)
    if number is None:
        raise EnvSetupError(
            f"a reward must be one number, and step gave {reward!r:.60}. Make it one in the "
            "environment, or with --env-wrapper."
        )
    return number


class ObservationChecker:
    """Checks observations 1, 2, 4, 8 and so on, since the first are often blank."""

    def __init__(
        self,
        preprocessor: ObsPreprocessor,
        warn: Callable[[str], None],
        wrapper_roles: tuple[str, ...],
    ) -> None:
        self._preprocessor = preprocessor
        self._warn = warn
        self._wrapper_roles = wrapper_roles
        self._count = 0

    def see(self, observation: Any) -> None:
        """Counts an observation, and checks it if its turn has come."""
        self._count += 1
        if self._count.bit_count() == 1:
            for warning in check_observation(self._preprocessor, observation, self._wrapper_roles):
                self._warn(warning)


def check_observation(
    preprocessor: ObsPreprocessor, observation: Any, wrapper_roles: tuple[str, ...] = ()
) -> list[str]:
    """Returns warnings about an observation, or refuses it if it cannot be preprocessed.

    Under a normalizer the range is not checked, since `VecNormalize` still declares the raw one.
    """
    warnings = []
    for part in preprocessor.parts:
        value = _checked_value(part, observation)
        if value.shape != part.space.shape and value.size > 1:
            warnings.append(
                f"The shape of {part.name} is not the declared one: {part.space.shape} is "
                f"declared, and {value.shape} was seen. Correct observation_space."
            )
        if OBSERVATIONS not in wrapper_roles:
            warnings += _range_warnings(part, value)
    return warnings


def _checked_value(part: Part, observation: Any) -> np.ndarray:
    """Returns one part of an observation, or refuses it if it is missing or does not convert."""
    try:
        value = np.asarray(part.pick(observation))
    except (LookupError, TypeError, ValueError) as error:
        shown = " ".join(repr(observation).split())
        raise EnvSetupError(
            f"{part.name} is declared as {part.space}, and cannot be read from "
            f"{shown:.80} ({one_line(error)})."
        ) from None
    try:
        with np.errstate(all="ignore"):
            part.convert(value)
    except EnvSetupError:
        raise
    except Exception as error:
        raise EnvSetupError(
            f"{part.name} is declared as {part.space}, of shape {part.space.shape}, and the "
            f"environment gave {value.dtype} of shape {value.shape} ({one_line(error)})."
        ) from None
    return value


def _range_warnings(part: Part, value: np.ndarray) -> list[str]:
    numbers = value.astype(np.float64)
    if not np.isfinite(numbers).all():  # The trainer stops at these, and says where they are.
        return []
    low, high = _declared_range(part.space)
    facts = (
        f"{low.min():g} to {high.max():g} ({part.space.dtype}) is declared, and "
        f"{numbers.min():g} to {numbers.max():g} ({value.dtype}) was seen."
    )
    is_image = part.convert.format.is_image
    is_scaled_already = 0 < np.abs(numbers).max() <= 1 and (is_image or value.dtype.kind == "f")
    if part.is_divided and is_scaled_already:
        effect = "black" if is_image else "zero"
        return [
            f"The agent sees {part.name} as nearly or wholly {effect}: {facts} Values declared "
            "up to 255 are divided by 255, so declare Box(0, 1, dtype=np.float32), or scale them."
        ]

    if numbers.shape != low.shape:
        low = np.full(numbers.shape, low.min())
        high = np.full(numbers.shape, high.max())
    slack: Any = 0
    if isinstance(part.space, spaces.Box):
        with np.errstate(all="ignore"):
            slack = SLACK * np.where(np.isfinite(high - low), high - low, 1)
    is_outside = (numbers < low - slack) | (numbers > high + slack)
    if not is_outside.any():
        return []
    index = int(np.argmax(is_outside))
    return [
        f"Values of {part.name} lie outside the declared range: {facts} Element {index} is "
        f"{numbers.flat[index]:g}, and should be from {low.flat[index]:g} to "
        f"{high.flat[index]:g}. Correct observation_space."
    ]


def _declared_range(space: spaces.Space) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lowest and the highest value of each element of a leaf."""
    if isinstance(space, spaces.Box):
        return space.low.astype(np.float64), space.high.astype(np.float64)
    sizes = np.reshape(choice_sizes(space), space.shape or ())
    low = np.full(sizes.shape, getattr(space, "start", 0), np.float64)
    return low, np.asarray(low + sizes - 1)
