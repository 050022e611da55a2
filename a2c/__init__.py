"""Synchronous, vectorised A2C. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from a2c.errors import RunError, UsageError, check_envs_is_ours

if TYPE_CHECKING:
    from a2c.agent import Agent, load
    from a2c.api import train
    from a2c.settings.config import Config

__version__ = "0.1.0"
__all__ = ["Agent", "Config", "RunError", "UsageError", "load", "train"]

# Imported on first use, so that `--help` and a usage error need not wait for torch.
_HOMES = {"Agent": "agent", "load": "agent", "train": "api", "Config": "settings.config"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'a2c' has no attribute {name!r}")
    check_envs_is_ours()
    return getattr(import_module(f"a2c.{_HOMES[name]}"), name)
