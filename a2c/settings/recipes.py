"""Reads recipes.toml, with the defaults of each preset, algorithm and kind of environment."""

import tomllib
from collections.abc import Iterable
from importlib.resources import files
from math import prod
from typing import TYPE_CHECKING, Any

from a2c.settings.values import Setting

if TYPE_CHECKING:
    from a2c.envs.env_spaces import EnvSpaces

Settings = dict[str, Any]

TABLES: dict[str, Any] = tomllib.loads(
    files("a2c.settings").joinpath("recipes.toml").read_text("utf-8")
)
PRESETS: tuple[str, ...] = tuple(TABLES.pop("presets"))

MIN_NATURE_SIDE = 36  # The last convolution of `nature` sees this many pixels, at every eighth.
USUAL_ACTION_WIDTH = 32  # PPO's rate suits actions of up to this many numbers.
MIN_SIMULATOR_STEPS, MIN_ROLLOUTS_KEPT, MIN_ROLLOUTS_IMITATED = 32, 4, 50
MIN_SIMULATOR_FRAMES = 10_000_000
# The limits of a replay buffer.
MAX_REPLAYED_NUMBERS, MAX_REPLAYED_ATARI_BYTES = 300_000 * 42 * 42, 750_000 * 42 * 42


def recipe_for(words: Iterable[str]) -> Settings:
    """Merges the tables whose names have only these words."""
    described = set(words)
    recipe: Settings = {}
    for name, table in TABLES.items():
        if described.issuperset(name.split()):
            recipe |= table
    return recipe


def tables_without(words: Iterable[str]) -> dict[str, Settings]:
    """Returns the tables whose names have none of these words."""
    unwanted = set(words)
    return {name: table for name, table in TABLES.items() if unwanted.isdisjoint(name.split())}


def kind_of(spaces: "EnvSpaces") -> list[str]:
    """Returns the words for an environment's observations and actions."""
    observations = spaces.observations
    if observations.is_image:
        *sides, channels = observations.shape
        words = ["image"]
        if min(sides) < MIN_NATURE_SIDE:
            words.append("tiny")
        elif any((side - MIN_NATURE_SIDE) % 8 for side in sides):
            words.append("uneven")
        if channels > 3 and observations.dtype == "uint8":
            words.append("stacked")
    else:
        words = ["dict" if observations.inner_images else "vector"]
    if spaces.mask_part:
        words.append("masked")
    words.append("continuous" if spaces.actions.reals else "discrete")
    if spaces.has_loose_bounds:
        words.append("loose")
    return words


def sized_for(recipe: Settings, words: list[str], spaces: "EnvSpaces", num_envs: int) -> Settings:
    """Returns the values of a whole recipe that follow from the size of the environment.

    `num_envs` is that of a simulator, which may have thousands of rows.
    """
    sized: Settings = {}
    width, is_simulator = spaces.actions.width, spaces.simulator_device is not None
    if "ppo" in words and width > USUAL_ACTION_WIDTH:
        # A step's KL divergence grows with the width, and with the square of the rate.
        sized["lr"] = recipe["lr"] * (USUAL_ACTION_WIDTH / width) ** 0.5
    if "ppo" in words and is_simulator:  # 2,048 steps of each would leave a run only a few updates.
        steps = max(recipe["num_steps"] // num_envs, MIN_SIMULATOR_STEPS)
        sized["num_steps"] = min(steps, recipe["num_steps"])
    if is_simulator:
        sized["num_frames"] = max(recipe["num_frames"], MIN_SIMULATOR_FRAMES)
        steps = MIN_ROLLOUTS_IMITATED * (recipe | sized)["num_steps"] * num_envs
        sized["imitation_steps"] = max(recipe["imitation_steps"], steps)
    if "mac" in words:
        if "atari" in words:
            most = MAX_REPLAYED_ATARI_BYTES // spaces.observations.num_bytes
        else:
            most = MAX_REPLAYED_NUMBERS // prod(spaces.observations.shape)
        sized["replay_size"] = min(recipe["replay_size"], most)
    if "mac" in words or (is_simulator and "ppo" not in words):
        rows = num_envs if is_simulator else recipe["num_processes"]
        rollout = (recipe["num_steps"] + recipe["num_stack"]) * rows
        sized["replay_size"] = max((recipe | sized)["replay_size"], MIN_ROLLOUTS_KEPT * rollout)
    return sized


def with_replay_method(words: list[str], chosen: Settings) -> list[str]:
    """Adds the word `mac` after the algorithm, if the user or the recipe chooses that method."""
    is_mac = (recipe_for(words) | chosen).get("replay_method") == "mac"
    return [*words[:2], "mac", *words[2:]] if is_mac else words


def describe_defaults(setting: Setting) -> str:
    """Returns a setting's default, and then its values in the tables that need no preset."""
    others = [
        f"{name.removesuffix(' no-preset')}: {in_words(table[setting.name])}"
        for name, table in tables_without(PRESETS).items()
        if setting.name in table
    ]
    default = in_words(setting.default)
    return "; ".join([default or "none", *others]) if others else default


def in_words(value: Any) -> str:
    """Returns a setting's value as --help and the manual show it."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if value in (None, (), {}):
        return ""
    return f"{value:,}" if isinstance(value, int) else str(value)
