"""The published protocols for Atari, and the words for the one that any emulated game had."""

from collections.abc import Mapping
from typing import Any

from a2c.envs.mario.ids import MarioId
from a2c.settings.recipes import Settings

PROTOCOLS: dict[str, Settings] = {
    # Machado et al. 2018, arXiv:1709.06009. They skip 5 frames, where we and ale-py skip 4.
    "machado": {
        "sticky_actions": 0.25,
        "full_action_space": True,
        "noop_max": 0,
        "terminal_on_life_loss": False,
        "fire_reset": False,
        "max_episode_length": 18_000 // 4,
    },
    # Kaiser et al. 2020, arXiv:1903.00374, as SPR and BBF run it.
    "atari-100k": {
        "sticky_actions": 0.0,
        "full_action_space": False,
        "noop_max": 30,
        "terminal_on_life_loss": True,
        "fire_reset": False,
        "max_episode_length": 108_000 // 4,
        "num_frames": 100_000,
    },
}
# The settings that reach an emulator under ale-py's name for them.
ARGUMENT_NAMES = {"sticky_actions": "repeat_action_probability"}


def argument_name(setting: str) -> str:
    """Returns the key of --env-kwargs that means the same as an emulator's setting."""
    return ARGUMENT_NAMES.get(setting, setting)


def protocol_settings(chosen: Settings) -> Settings:
    """Returns the settings of the chosen protocol, less any that --env-kwargs decides."""
    given = set(chosen.get("env_kwargs", ()))
    if "max_num_frames_per_episode" in given:
        given.add("max_episode_length")
    settings = PROTOCOLS.get(chosen.get("protocol") or "", {})
    return {name: value for name, value in settings.items() if argument_name(name) not in given}


def describe_atari(settings: Mapping[str, Any], steps: int) -> str:
    """Names the protocol that the game really had, whatever asked for it, or spells it out."""
    rules = {name: _in_effect(settings, name) for name in PROTOCOLS["machado"]}
    if rules["sticky_actions"] is None:  # These defaults are ale-py's.
        rules["sticky_actions"] = 0.25 if settings["env_name"].endswith(("-v0", "-v5")) else 0.0
    frames = settings["env_kwargs"].get("max_num_frames_per_episode", 108_000)
    limits = [settings["max_episode_length"], frames and frames // 4]
    rules["max_episode_length"] = limit = min(filter(None, limits), default=None)
    for name, protocol in PROTOCOLS.items():
        if protocol.items() <= (rules | {"num_frames": steps}).items():
            return name
    parts = [
        _describe_noise(rules["sticky_actions"], rules["noop_max"]),
        "all 18 actions" if rules["full_action_space"] else "minimal actions",
        "an episode a life" if rules["terminal_on_life_loss"] else "an episode a game",
        "FIRE at resets" if rules["fire_reset"] else "no FIRE at resets",
        f"games of at most {limit:,} steps" if limit else "games of any length",
    ]
    return ", ".join(parts)


def describe_mario(settings: Mapping[str, Any]) -> str | None:
    """Returns the noise that a run at Super Mario Bros. had, or None for any other game."""
    if not MarioId.parse(settings["env_name"]):
        return None
    return _describe_noise(_in_effect(settings, "sticky_actions"), _in_effect(settings, "noop_max"))


def _in_effect(settings: Mapping[str, Any], name: str) -> Any:
    return settings["env_kwargs"].get(argument_name(name), settings[name])


def _describe_noise(sticky: float | None, noop_max: int) -> str:
    stickiness = f"sticky actions {sticky:g}" if sticky else "no sticky actions"
    return f"{stickiness}, up to {noop_max} no-ops" if noop_max else f"{stickiness}, no no-ops"
