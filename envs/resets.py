"""Resets an environment through wrappers that may not pass the seed or the options on."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import gymnasium as gym

from .spec import core_of

ResetResult = tuple[Any, dict[str, Any]]


class Resetter:
    """Calls the outermost `reset`, and hands the bare environment whatever a wrapper dropped.

    To do so it stands in for the bare environment's `reset` for one call. A wrapper of our own
    could do the same, but it would hide the environment's attributes from the user's wrappers.
    """

    def __init__(self, env: gym.Env) -> None:
        self._env, self._bare = env, core_of(env)
        is_wrapped = self._bare is not env
        self._relays_seed = is_wrapped and _takes(self._bare.reset, "seed")
        self._relays_options = is_wrapped and _takes(self._bare.reset, "options")
        self._takes_options = _takes(env.reset, "options")

    def new_game(self, seed: int | None) -> ResetResult:
        """Starts a game. Once the wrappers have passed any seed on, seeding is left to them."""
        if not self._relays_seed:
            return self._env.reset(seed=seed)

        def add_seed(passed: dict[str, Any]) -> None:
            if passed.get("seed") is None:
                passed["seed"] = seed
            else:
                self._relays_seed = False

        return self._reset_relaying(add_seed, seed=seed)

    def next_life(self) -> ResetResult:
        """Starts the next episode of a game that goes on after a lost life."""
        arguments: dict[str, Any] = {}
        if self._takes_options:
            _add_continue_game(arguments)
        if not self._relays_options:
            return self._env.reset(**arguments)
        return self._reset_relaying(_add_continue_game, **arguments)

    def _reset_relaying(
        self, amend: Callable[[dict[str, Any]], None], **arguments: Any
    ) -> ResetResult:
        bare_reset, attributes = self._bare.reset, vars(self._bare)
        had_own_reset = "reset" in attributes

        def step_aside() -> None:
            attributes["reset"] = bare_reset
            if not had_own_reset:
                del attributes["reset"]

        @wraps(bare_reset)  # Gymnasium checks its signature.
        def relay(*positional: Any, **passed: Any) -> Any:
            step_aside()  # A wrapper that resets a second time wants another game.
            if not positional:
                amend(passed)
            return bare_reset(*positional, **passed)

        attributes["reset"] = relay
        try:
            return self._env.reset(**arguments)
        finally:
            step_aside()


def _add_continue_game(arguments: dict[str, Any]) -> None:
    arguments["options"] = {**(arguments.get("options") or {}), "continue_game": True}


def _takes(function: Callable[..., Any], name: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{name: None})
    except (TypeError, ValueError):  # The second is for native code without a signature.
        return False
    return True
