"""Reads settings from a TOML or JSON file."""

import io
import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from a2c.errors import UsageError
from a2c.migrations import is_run_config, migrate_config
from a2c.settings.config import SETTINGS
from a2c.settings.unknown import unknown_settings

LARGEST_FILE_BYTES = 1 << 20
ALIASES = {alias: name for name, setting in SETTINGS.items() for alias in setting.aliases}
JSON_START = re.compile(r"(?:\s|(?:#|//).*+|/\*(?s:.*?)\*/)*+\{")
# After any comments, a document marker or `key:`.
YAML_START = re.compile(r"(?:\s|#.*+)*+(?:---|%YAML|[\w./-]+ *:(?:\s|$))")
# Strings and comments are matched too, so that what is inside them is passed over.
STRING_COMMENT_OR_BOOLEAN = re.compile(
    r"""
      "{3} (?: \\. | [^\\] )*? (?: "{3,5} | \Z )  |  '{3} .*? (?: '{3,5} | \Z )
    | " (?: \\. | [^\\"\n] )*+ "?  |  ' [^'\n]*+ '?  |  \# [^\n]*
    | (?P<boolean> = [ \t]* (?: true | false ) \b )
    """,
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)


class SettingsFile(NamedTuple):
    """The checked settings of a file, by name."""

    settings: dict[str, Any]
    is_of_a_run: bool  # It is a run's config.json, which holds every setting.


def read_settings_file(path: Path) -> SettingsFile:
    """Reads a TOML or JSON file, or raises a `UsageError` that names it."""
    try:
        with path.open("rb") as file:
            raw = file.read(LARGEST_FILE_BYTES + 1)
        if len(raw) > LARGEST_FILE_BYTES:
            raise UsageError("this is too large to be a settings file.")
        text = io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()
        content = _parse(text)
        if is_of_a_run := is_run_config(content):
            content = migrate_config(content)
        if not (settings := read_settings(content.items())):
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
    settings: dict[str, Any] = {}
    flat = list(_flatten(pairs))
    if unknown := [name for name, _ in flat if name not in SETTINGS]:
        raise unknown_settings(unknown, SETTINGS)
    for name, value in flat:
        if name in settings:
            raise UsageError(f"{name} is set twice. Keep one.")
        settings[name] = SETTINGS[name].read(value)
    return settings


def _flatten(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for key, value in pairs:
        name = str(key).strip().lstrip("-").lower().replace("-", "_")
        name = ALIASES.get(name, name)
        if isinstance(value, dict) and name not in SETTINGS:  # A [section] only groups settings.
            yield from _flatten(value.items())
        else:
            yield name, value


def _parse(text: str) -> dict[str, Any]:
    text = text.rstrip("\x1a\0")  # Some Windows tools end a file with these.
    is_json = bool(JSON_START.match(text))
    try:
        if is_json:
            return dict(json.loads(text, object_pairs_hook=_without_repeats))
        return tomllib.loads(_lower_case_booleans(text))
    except (json.JSONDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        if not is_json and YAML_START.match(text):
            raise UsageError(
                "this looks like YAML, and settings are TOML or JSON. Change each `key: value` to "
                '`key = value`, with text in quotes: env_name = "CartPole-v1".'
            ) from None
        hint = "" if is_json else ' Write key = value, with text in quotes: key = "text".'
        if is_json and re.search(r"(?m)^[ \t]*(#|//|/\*)", text):
            hint = " Delete the comments, which JSON does not allow."
        elif "\xa0" in text:  # This and the next come along when settings are copied from a page.
            hint = " The file has non-breaking spaces. Type ordinary ones in their place."
        elif "```" in text:
            hint = " Delete the lines of backticks."
        raise UsageError(f"not valid {'JSON' if is_json else 'TOML'}: {error}.{hint}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise UsageError(f"{key} is set twice. Keep one.")
        table[key] = value
    return table


def _lower_case_booleans(text: str) -> str:
    """Python's `True` is the commonest slip in a TOML file, and can only mean one thing."""
    return STRING_COMMENT_OR_BOOLEAN.sub(lambda m: m[0].lower() if m["boolean"] else m[0], text)
