"""Synchronous, vectorised A2C. The names in `__all__` are the whole public API.

    agent = a2c.train(a2c.Config(env_name="CartPole-v1", num_frames=200_000))
    a2c.evaluate(agent)["mean"]

`help(a2c.Config)` gives every setting, with its meaning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from a2c.errors import RunError, UsageError

if TYPE_CHECKING:
    from a2c.agent import Agent, load
    from a2c.algorithms.a2c import A2C
    from a2c.algorithms.ppo import PPO
    from a2c.api import evaluate, export, make_env, play, plot, resolve, train
    from a2c.callbacks import Callback
    from a2c.objectives import Contribution, Objective
    from a2c.settings.config import Config

__version__ = "0.1.0"
__all__ = [
    "A2C",
    "PPO",
    "Agent",
    "Callback",
    "Config",
    "Contribution",
    "Objective",
    "RunError",
    "UsageError",
    "evaluate",
    "export",
    "load",
    "make_env",
    "play",
    "plot",
    "resolve",
    "train",
]

# Imported on first use, so that `--help` and a usage error need not wait for torch.
_HOMES = {
    **dict.fromkeys(("Agent", "load"), "agent"),
    **dict.fromkeys(("evaluate", "export", "make_env", "play", "plot", "resolve", "train"), "api"),
    **dict.fromkeys(("Contribution", "Objective"), "objectives"),
    "A2C": "algorithms.a2c",
    "PPO": "algorithms.ppo",
    "Callback": "callbacks",
    "Config": "settings.config",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'a2c' has no attribute {name!r}")
    return getattr(import_module(f"a2c.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    """Offers the public names to completion and to `help`, before they are imported."""
    return [*__all__, "__version__"]
