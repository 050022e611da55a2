"""A picklable description of one environment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from gymnasium import Env, Wrapper
from gymnasium.envs.registration import EnvSpec as Registration

# The name of an environment that the caller hands over, and that no id could rebuild.
FROM_PYTHON = "from-python"


def is_vector_env(given: Any) -> bool:
    """Returns whether this is a vector environment. The libraries' share no base class."""
    return not isinstance(given, type) and inner_attribute(given, "num_envs") is not None


def inner_attribute(env: Any, name: str) -> Any:
    """Returns an attribute of `env` or else of what it wraps, or None.

    Isaac Lab's and ManiSkill's vector environments are a `gymnasium.Env`, whose wrappers pass no
    attribute on.
    """
    while not hasattr(env, name) and isinstance(env, Wrapper):
        env = env.env
    return getattr(env, name, None)


def core_of(env: Any) -> Any:
    """Returns what is inside all wrappers, also for an environment with no base class."""
    return getattr(env, "unwrapped", env)


class Emulator(Env):
    """One of our games. Its `info` has keys that mean nothing in any other environment's.

    `game_continues` is true in a step that ends only a life. The game is then reset with the
    option `continue_game`. `game_score` is the score so far, if that is not the sum of the rewards.
    """


class RunnerMaker(Protocol):
    """Has a subclass of `EnvRunner` play the environments."""

    def wrap(self, env: Env) -> Env:
        """Adds any wrapper that the subclass needs inside the user's."""

    def __call__(self, *arguments: Any) -> Any:
        """Makes the subclass from the arguments of `EnvRunner`."""


@dataclass(frozen=True)
class EnvSpec:
    """Says how to make an environment: by the id `name`, or from what a caller has `given`."""

    name: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # Classes, or `module:Class` with an optional JSON object of arguments. Innermost first.
    wrappers: tuple[str | type, ...] = ()
    max_episode_length: int | None = None
    frame_size: int | None = None
    # Filled in by `registry.locate`. It travels to the workers, whose own registries know
    # nothing of what the caller registered.
    registration: Registration | None = None
    given: Any = None  # In place of an id: a factory, or a vector environment.
    info_keys: tuple[str, ...] = ()  # Numbers to log from the `info` of each game's last step.
    runner: RunnerMaker | None = None  # For the archive, which is only for training.
    # Is applied last to each environment, to give it a trained agent's wrapper state.
    restore: Callable[[Any], Any] | None = None
    action_scale: str = "bounds"  # For `ActionMapper`.
    observation_mask: bool = False  # A part of the observation called `action_mask` is the mask.

    @property
    def is_vector(self) -> bool:
        """Whether the caller has given a whole vector environment."""
        return is_vector_env(self.given)
