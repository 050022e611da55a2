"""Rebuilds the environment that a saved agent was trained in."""

from dataclasses import replace
from typing import Any

from a2c.actor import Actor
from a2c.settings.combinations import check_family_settings
from a2c.settings.resolve import env_spec
from a2c.startup.compatibility import check_same_spaces
from envs.families import emulator_family
from envs.interface import probe
from envs.vector.protocol import Fleet


def fleet_for(actor: Actor, seed: int, changes: dict[str, Any]) -> Fleet:
    """One environment, under the run's own preprocessing. `changes` are settings to replace."""
    config = replace(actor.config, **changes)
    spec = env_spec(config)
    check_family_settings(config, emulator_family(spec))
    interface = probe(spec, config.env_timeout)
    source = f"the agent ({actor.config.env_name})"
    check_same_spaces(source, actor.interface, interface, config.env_name)
    return Fleet(spec, interface, 1, seed, config.env_timeout)
