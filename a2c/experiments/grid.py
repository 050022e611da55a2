"""Expands --vary and --seeds into combinations of settings, and names a folder for each."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from a2c.errors import UsageError
from a2c.experiments.groups import as_text, split_by
from a2c.settings.unknown import explain
from a2c.settings.values import Setting

MAX_RUNS = 10_000
# The sweep itself decides where each run is, and whether it continues.
NOT_VARIABLE = ("log_dir", "resume", "auto_resume")
# Quoted text, or one character.
TOKEN = re.compile(r'"(?:\\.|[^\\"])*+"?|.', re.DOTALL)
# Any file system takes these characters, and no shell expands them.
UNSAFE = re.compile(r"[^A-Za-z0-9_.+-]+")
# In characters, of one value in a folder's name and of the whole name.
MAX_VALUE_LENGTH = 48
MAX_NAME_LENGTH = 160


@dataclass(frozen=True)
class Combination:
    """The values that one run of a sweep takes, by setting, and the name of its folder."""

    name: str
    values: dict[str, Any]


def read_axes(
    varied: Sequence[str], seeds: str | None, settings: Mapping[str, Setting]
) -> dict[str, list[Any]]:
    """Returns the checked values of each setting that varies.

    Each of `varied` is the text of one --vary flag, which may name any of `settings`.
    """
    by_name = {alias: s for s in settings.values() for alias in (s.name, *s.aliases)}
    axes: dict[str, list[Any]] = {}
    for text in [*varied, *([f"seed={seeds}"] if seeds else [])]:
        typed, has_values, listed = text.partition("=")
        if not has_values:
            raise UsageError(
                f"--vary takes a setting and its values, as in lr=1e-3,3e-4, not {text!r}."
            )
        setting = by_name.get(typed.strip().lstrip("-").replace("-", "_"))
        if setting is None:
            raise UsageError(f"--vary names an {explain(typed.strip(), settings)}")
        if setting.name in NOT_VARIABLE:
            raise UsageError(f"{setting.flag} cannot vary, because the sweep sets it for each run.")
        if setting.name in axes:
            raise UsageError(f"{setting.flag} is varied twice. List all its values in one place.")
        axes[setting.name] = _read_values(setting, _split(listed))
        _check_count(math.prod(map(len, axes.values())))
    return axes


def combinations(axes: Mapping[str, list[Any]]) -> list[Combination]:
    """Returns every combination of values.

    The seed changes slowest, so that a sweep that is half done already covers every setting. A
    folder's name depends only on its own values, so adding seeds or values keeps the runs so far.
    """
    order = sorted(axes, key=lambda name: name != "seed")
    names = sorted(axes, key=lambda name: (name == "seed", name != "env_name", name))
    labels = {name: _labels(values) for name, values in axes.items()}
    result = []
    for indices in product(*(range(len(axes[name])) for name in order)):
        index = dict(zip(order, indices, strict=True))
        folder = ",".join(f"{name}={labels[name][index[name]]}" for name in names)
        if len(folder) > MAX_NAME_LENGTH:
            folder = f"{folder[:MAX_NAME_LENGTH]}-{_digest(folder)}"
        result.append(Combination(folder, {name: axes[name][index[name]] for name in names}))
    return result


def _split(listed: str) -> list[str]:
    """Splits the text at each comma that is outside quotes and brackets."""
    items = [""]
    depth = 0
    for token in TOKEN.findall(listed):
        if token in "[{":
            depth += 1
        elif token in "]}":
            depth -= 1
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items]


def _read_values(setting: Setting, items: list[str]) -> list[Any]:
    values: list[Any] = []
    for item in items:
        seed_range = re.fullmatch(r"(\d+)-(\d+)", item)
        if seed_range and setting.name == "seed":
            first, last = map(setting.read, seed_range.groups())
            if first > last:
                raise UsageError(f"the seeds {item} run backwards. Write {last}-{first}.")
            _check_count(len(values) + last - first + 1)
            values += range(first, last + 1)
        else:
            values.append(_read_value(setting, item))
    for first, *repeats in split_by(values, lambda value: value):
        if repeats:
            raise UsageError(f"{setting.flag} has the value {as_text(first)} twice. Keep one.")
    return values


def _read_value(setting: Setting, item: str) -> Any:
    if item.lower() == "none" and setting.default in (None, (), {}):
        return setting.default
    if not item.startswith(('"', "[")):
        return setting.read(item)
    try:
        value = json.loads(item)
    except (ValueError, RecursionError):
        raise UsageError(f"{item!r} in --vary {setting.name} is not valid JSON.") from None
    return setting.read(value)


def _check_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise UsageError(f"a sweep can have {MAX_RUNS:,} runs at most. Split this one.")


def _labels(values: list[Any]) -> list[str]:
    """Returns each value as part of a folder's name. A changed value also gets a hash."""
    texts = [as_text(value) for value in values]
    # Some file systems ignore case.
    clashing = {text for same in split_by(texts, str.lower) if len(same) > 1 for text in same}
    labels = []
    for value, text in zip(values, texts, strict=True):
        safe = UNSAFE.sub("_", text)[:MAX_VALUE_LENGTH]
        is_exact = safe == text and text not in clashing
        digest = _digest(json.dumps(value, sort_keys=True))
        labels.append(text if is_exact else f"{safe.strip('_')}-{digest}")
    return labels


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
