"""Reads settings from a TOML or JSON file."""

import io
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from a2c.errors import UsageError
from a2c.migrations import is_run_config, migrate_config
from a2c.settings.config import DEFAULTS, SETTINGS
from a2c.settings.values import unknown_settings

MAX_FILE_BYTES = 1 << 20
ALIASES = {alias: name for name, setting in SETTINGS.items() for alias in setting.aliases}


class SettingsFile(NamedTuple):
    settings: dict[str, Any]
    is_of_a_run: bool  # It is a run's config.json, which holds every setting.


def read_settings_file(path: Path) -> SettingsFile:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise UsageError("this is too large to be a settings file.")
        content = _parse(io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read())
        is_of_a_run = is_run_config(content)
        if is_of_a_run:  # A setting that came after the run has its default, whatever the recipe.
            saved = {name: DEFAULTS[name] for name in SETTINGS if SETTINGS[name].saved}
            content = saved | migrate_config(content)
        settings = read_settings(content.items())
        if not settings:
            raise UsageError("this file sets nothing. Save some settings in it, or leave it out.")
        return SettingsFile(settings, is_of_a_run)
    except UnicodeDecodeError:
        raise UsageError(f"{path}: this is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def read_settings(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns checked settings by name. Keys may have dashes or capitals, or be in sections."""
    settings = _without_repeats(list(_flatten(pairs)))
    unknown = [name for name in settings if name not in SETTINGS]
    if unknown:
        raise unknown_settings(unknown, SETTINGS)
    return {name: SETTINGS[name].read(value) for name, value in settings.items()}


def _flatten(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for key, value in pairs:
        name = str(key).strip().lstrip("-").lower().replace("-", "_")
        name = ALIASES.get(name, name)
        if isinstance(value, dict) and name not in SETTINGS:  # A [section] only groups settings.
            yield from _flatten(value.items())
        else:
            yield name, value


def _parse(text: str) -> dict[str, Any]:
    try:
        if text.lstrip().startswith("{"):
            return dict(json.loads(text, object_pairs_hook=_without_repeats))
        return tomllib.loads(text)
    except (json.JSONDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        number = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1 if number else -1]
        raise UsageError(
            f"cannot read {line[:80]!r}: {error}. Write JSON without comments, or TOML: key = "
            "value, with text in quotes, and true or false in lower case. YAML is not read."
        ) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise UsageError(f"{key} is set twice. Keep one.")
    return dict(pairs)
