"""The training command's flags: parsing them, and writing them out."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from a2c.cli.commands import COMMANDS, TRAINING_FLAGS
from a2c.cli.parser import Parser, opposite_flag
from a2c.errors import UsageError
from a2c.runs.trust import check_imports, marked
from a2c.runtime.terminal import log_info, shell_words
from a2c.settings.allow_list import without_arguments_of
from a2c.settings.config import SETTINGS, Config, chosen_settings
from a2c.settings.files import read_settings_file
from a2c.settings.protocols import PROTOCOLS
from a2c.settings.recipes import Settings, recipe_for
from a2c.settings.unknown import explain, nearest_name

DESCRIPTION = "Trains a synchronous, vectorised A2C agent.\n\nother commands:\n" + "\n".join(
    f"  {name:<22}{command.summary}" for name, command in COMMANDS.items()
)
EPILOG = (
    "Counts accept 10e6 and 1_000_000. Every flag also takes underscores.\n"
    "A switch such as --clip-rewards is turned off by --no-clip-rewards.\n"
    "After each default come those of other kinds of run, of which the last that fits counts:\n"
    "gymnasium is any environment but an emulator, and vector, image and dict are observations.\n"
    "docs/settings.md has the values of every kind and preset."
)


def parse_training_flags(arguments: Sequence[str], program: str) -> Config:
    """Returns the settings that the flags choose, on top of those of any --config file."""
    parser = Parser(
        prog=program,
        usage="%(prog)s [flags]\n       %(prog)s COMMAND --help",
        description=DESCRIPTION,
        epilog=EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for setting in TRAINING_FLAGS.values():
        parser.add_setting(setting)
    flags = parser.parse(
        arguments, lambda flag: explain(flag, TRAINING_FLAGS, as_flag=True), _explain_word
    )
    config = config_from_flags(flags)
    _name_differences(chosen_settings(config))
    return config


def _name_differences(chosen: Settings) -> None:
    """Says where a command of another trainer works here, but means something else."""
    if chosen.get("algo") == "ppo":
        coef = chosen.get("value_loss_coef", SETTINGS["value_loss_coef"].default)
        log_info(
            "PPO's value loss is the plain mean squared error, as in Stable-Baselines3. CleanRL "
            f"and pytorch-a2c-ppo-acktr-gail clip and halve it, so their weight of {coef:g} is "
            f"--value-loss-coef {coef / 2:g} here."
        )
        if "epsilon" in chosen:  # The Mario PPO script's clip range.
            log_info("--epsilon is the share of random actions. PPO's clip range is --clip-param.")
    if chosen.get("algo") == "acktr" and "lr" in chosen:
        log_info(
            f"K-FAC's rate is --lr {chosen['lr']:g}. pytorch-a2c-ppo-acktr-gail ignores that flag "
            "and uses 0.25, which is the default here."
        )


def config_from_flags(flags: dict[str, Any]) -> Config:
    """Returns the `Config` for parsed flags, reading the file that `flags["config"]` names."""
    flags = dict(flags)
    if flags.get("vec_env") == "dummy":
        raise UsageError("Stable-Baselines3's DummyVecEnv is --vec-env serial here.")
    file = flags.pop("config", None)
    if file is None:
        return Config(**flags)
    path, preset = Path(os.path.expanduser(file)), SETTINGS["preset"].read(flags.get("preset"))
    from_file, is_of_a_run = read_settings_file(path)
    if _file_overrides_preset(preset, from_file):
        raise UsageError(f"{file} sets all that --preset {preset} would. Drop one of the two.")
    if "trust" in from_file:
        raise UsageError(f"{file} sets trust, which a file cannot. Delete that, and give --trust.")
    if is_of_a_run:
        # It would cancel a whole protocol.
        of_protocol = PROTOCOLS.get(SETTINGS["protocol"].read(flags.get("protocol")), {})
        from_file = {name: value for name, value in from_file.items() if name not in of_protocol}
        if not flags.get("trust"):
            check_imports({name: from_file[name] for name in from_file.keys() - flags}, path)
        if flags.keys() >= {"env_name", "env_kwargs"}:
            from_file["unpublished_args"] = without_arguments_of(Config(**from_file), "env_kwargs")
        from_file = marked(from_file)
    return Config(**from_file | flags)


def flags_for(settings: Settings) -> list[str]:
    """Returns the command-line words that choose these settings."""
    words = []
    for name, value in settings.items():
        setting = SETTINGS[name]
        if setting.kind is bool and value is not None:
            words.append(setting.flag if value else opposite_flag(setting.flag))
        elif value is not None or setting.choices or setting.kind in (int, float):
            for item in value if setting.kind is tuple else [value]:
                text = json.dumps(item) if isinstance(item, dict) else str(item)
                words += [f"{setting.flag}={text}"] if text[0] == "-" else [setting.flag, text]
    return words


def program() -> str:
    """Returns the shell words that start this program, for the commands that it prints."""
    script = sys.argv[0]
    if not script.endswith(".py"):
        return shell_words([script])
    return shell_words([sys.executable, script])


def _explain_word(word: str) -> str:
    if word in COMMANDS:
        return " A command comes first, before any flag."
    if word == "train":
        return " Training needs no command, so drop it."
    command = "eval" if word == "evaluate" else nearest_name(word, COMMANDS)
    if command:
        return f" Did you mean {command}?"
    return " To name a game, write --env-name before it."


def _file_overrides_preset(preset: str | None, from_file: Settings) -> bool:
    """A file wins over a preset, so a complete one (a run's config.json) would cancel it."""
    if preset is None or preset == from_file.get("preset"):
        return False
    return recipe_for([preset]).keys() <= from_file.keys()
