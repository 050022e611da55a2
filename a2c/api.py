"""Training from Python."""

import signal
from typing import TYPE_CHECKING

from a2c.interrupts import StopRequest
from a2c.launch import launch
from a2c.settings.config import Config

if TYPE_CHECKING:
    from a2c.agent import Agent


def train(config: Config) -> "Agent":
    """Trains as the command does, and returns the agent.

    Ctrl-C or SIGTERM saves the run, and is then passed on to your own handler. Raises
    `UsageError` for bad settings and `RunError` if the run fails.
    """
    with StopRequest() as stop:
        agent = launch(config, stop, program="a2c")
    if stop.signal is not None:
        signal.raise_signal(stop.signal)
    return agent
