"""A picklable description of one environment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from gymnasium import Env
from gymnasium.envs.registration import EnvSpec as Registration

from .emulator import Family
from .wrappers import is_vector_env

# The name of an environment that the caller hands over, and that no id could rebuild.
FROM_PYTHON = "from-python"


class RunnerMaker(Protocol):
    """Makes a subclass of `EnvRunner` play the environments, as the archive does."""

    def wrap(self, env: Env) -> Env:
        """Adds any wrapper that the subclass needs inside the user's wrappers."""

    def __call__(self, *arguments: Any) -> Any:
        """Makes the subclass from the arguments of `EnvRunner`."""


@dataclass(frozen=True)
class EnvConfig:
    """Says how to make an environment: by the id `name`, or from what a caller has `given`."""

    name: str
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    # Classes, or `module:Class` with an optional JSON object of arguments. Innermost first.
    wrappers: tuple[str | type, ...] = ()
    max_episode_length: int | None = None
    frame_size: int | None = None
    given: Any = None  # A function that makes the environment, or a vector environment.
    info_keys: tuple[str, ...] = ()  # Numbers to log from the `info` of each game's last step.
    action_scale: str = "bounds"  # For `ActionMapper`.
    observation_mask: bool = False  # A part of the observation called `action_mask` is the mask.
    runner: RunnerMaker | None = None
    # This is applied last, to give the wrappers a trained agent's state.
    restore: Callable[[Any], Any] | None = None
    # `locate` fills these two in. The registration travels to the workers, because their own
    # registries know nothing of what the caller has registered.
    registration: Registration | None = None
    family: Family | None = None  # Only an emulator has one.

    @property
    def is_vector(self) -> bool:
        """Whether the caller has given a whole vector environment."""
        return is_vector_env(self.given)

    @property
    def emulator_arguments(self) -> dict[str, Any]:
        """All that an emulator is made with: its defaults, its id's arguments, and the user's."""
        assert self.family and self.registration
        return self.family.arguments(self.registration.kwargs, self.kwargs, self.frame_size)

    @property
    def num_levels(self) -> int:
        """How many levels the games go through in turn."""
        return self.family.count_levels(self.emulator_arguments) if self.family else 1

    @property
    def why_own_process(self) -> str | None:
        """The reason why each environment needs a process to itself, or None."""
        return self.family.why_own_process(self.emulator_arguments) if self.family else None
