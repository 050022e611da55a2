"""A policy that the user has written as a function, from an observation to an action."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import numpy as np

from .actions import ActionMapper
from .errors import EnvFailure
from .tracebacks import with_traceback
from .vector.interface import VecEnv


def awaits_reset(envs: VecEnv) -> np.ndarray:
    """Returns which rows show the last state of an episode, in which there is nothing to choose."""
    has_ended: np.ndarray = envs.out.terminated | envs.out.truncated
    return has_ended if envs.config.spaces.has_autoreset_steps else np.zeros_like(has_ended)


class Expert:
    """Asks `function` for actions. It sees and gives them as the environment itself does."""

    def __init__(self, function: Callable[[Any], Any], actions: ActionMapper) -> None:
        self._function, self._actions = function, actions

    def act(self, envs: VecEnv, rows: Iterable[int]) -> np.ndarray:
        """Returns its actions for these `rows` of `envs`, in the form of a policy's [n, width]."""
        observations, has_ended = envs.own_observations(), awaits_reset(envs)
        unused = np.zeros(self._actions.format.width, self._actions.format.dtype)
        return np.stack([unused if has_ended[x] else self._act_on(observations[x]) for x in rows])

    def _act_on(self, observation: Any) -> np.ndarray:
        try:
            action = self._function(deepcopy(observation))  # It may be the game's own state.
        except Exception as error:
            raise EnvFailure(f"the expert raised {with_traceback(error)}") from error
        try:
            return self._actions.from_env(action)
        except ValueError as error:
            raise EnvFailure(f"the expert gave {action!r:.200}, and {error}") from None
