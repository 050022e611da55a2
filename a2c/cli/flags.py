"""The training flags, made from the settings."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from a2c.cli.parser import Parser
from a2c.errors import UsageError
from a2c.settings.config import SETTINGS, Config, unknown_setting
from a2c.settings.files import read_settings_file
from a2c.settings.values import Setting, flag_of

DESCRIPTION = "Trains a synchronous, vectorised A2C agent."
EPILOG = (
    "Counts accept 10e6 and 1_000_000. Every flag also takes underscores. A switch such as "
    "--clip-rewards is turned off by --no-clip-rewards."
)


def parse_training_flags(arguments: Sequence[str], program: str) -> Config:
    flags, unknown = _parser(program).parse_leniently(arguments)
    if unknown and not unknown[0].startswith("-"):
        raise UsageError(f"unexpected {unknown[0]!r}. To name a game, write --env-name before it.")
    if unknown:
        name = unknown[0].lstrip("-").partition("=")[0].replace("-", "_")
        raise unknown_setting(name, as_flag=True)
    file = flags.pop("config", None)
    from_file = read_settings_file(Path(os.path.expanduser(file))) if file is not None else {}
    return Config(**from_file | flags)


def _parser(program: str) -> Parser:
    parser = Parser(
        usage=f"{Path(program.split()[-1]).name.replace('%', '%%')} [flags]",
        description=DESCRIPTION,
        epilog=EPILOG,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "--config", metavar="FILE", help="settings from a TOML file or a run's config.json"
    )
    titles = dict.fromkeys(setting.group for setting in SETTINGS.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for setting in SETTINGS.values():
        _add_flag(groups[setting.group], setting)
    return parser


def _add_flag(group: Any, setting: Setting) -> None:
    names = [setting.flag, *map(flag_of, setting.aliases)]
    if setting.kind is bool:
        negative = setting.name.startswith("no_")
        opposite = flag_of(setting.name[3:] if negative else f"no_{setting.name}")
        group.add_argument(*names, action="store_true", help=setting.help)
        opposites = [opposite, *(flag_of(f"no_{alias}") for alias in setting.aliases)]
        group.add_argument(
            *opposites, dest=setting.name, action="store_false", help=argparse.SUPPRESS
        )
        return
    default = f" (default: {setting.default})" if setting.default not in (None, (), {}) else ""
    metavar = setting.metavar or "|".join(setting.choices) or ("N" if setting.kind is int else "X")
    action = "append" if setting.kind is tuple else "store"
    group.add_argument(*names, action=action, metavar=metavar, help=setting.help + default)
