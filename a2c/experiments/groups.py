"""Groups the runs that differ only in their seed, and finds what tells the groups apart."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from a2c.experiments.run_logs import RunLog
from a2c.settings.config import HARDWARE, RUN, SETTINGS

T = TypeVar("T")

# These decide where a run ends, and not the path that it takes there.
GOALS = ("num_frames", "target_score", "target_flag_rate")
# These do not change what is learned. `learning_settings` notes only whether init_from is set.
INCIDENTAL = {
    *(name for name, setting in SETTINGS.items() if setting.group in (RUN, HARDWARE)),
    *(name for name, setting in SETTINGS.items() if not setting.saved),
    *("seed", "save_sigmas", "info_keys", *GOALS),
} - {"init_encoder_only"}
# Each of these brings many other settings with it, so it is the best name for a group.
LEADING = ("preset", "algo")
MOST_SETTINGS_IN_LABEL = 3


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    env_name: str
    runs: list[RunLog]  # In the order of their seeds.
    settings: dict[str, Any]  # Those in which any two groups of one environment differ.
    label: str  # Enough of them to tell this group from the others of its environment.
    method: str  # The same for the groups that stand for one method on several environments.


def learning_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings that decide what a run learns, other than its seed and its goals."""
    learning = {name: value for name, value in settings.items() if name not in INCIDENTAL}
    # Each seed may start from an agent of its own, so the path does not count.
    return learning | {"init_from": True if settings["init_from"] else None}


def group_runs(runs: list[RunLog], *, by_goal: bool) -> list[Group]:
    """Returns the groups, with those of each environment together.

    `by_goal` also separates runs that end at different points, whose final scores must not be
    averaged. Their curves may be.
    """

    def key_settings(run: RunLog) -> dict[str, Any]:
        settings = run.settings
        # A linear schedule stretches with the run, so there the length changes the whole curve.
        length = ("num_frames",) if settings["lr_schedule"] == "linear" else ()
        goals = GOALS if by_goal else length
        return learning_settings(settings) | {name: settings[name] for name in goals}

    parts = [part for alike in split_by(runs, key_settings) for part in _with_distinct_seeds(alike)]
    keys = [key_settings(members[0]) for members, _ in parts]
    all_names = dict.fromkeys(name for each in [*keys, *(m for _, m in parts)] for name in each)
    described: list[dict[str, Any]] = [
        {name: members[0].settings.get(name) for name in all_names} | key | mark
        for (members, mark), key in zip(parts, keys, strict=True)
    ]
    differing = [name for name in all_names if _splits(described, ["env_name"], name)]
    differing.sort(key=lambda name: name not in LEADING)
    method_names = _fewest_names(described, differing)
    groups = []
    for (members, _), settings in zip(parts, described, strict=True):
        env_name, names = settings["env_name"], differing
        if len(names) > MOST_SETTINGS_IN_LABEL:
            names = _fewest_names([s for s in described if s["env_name"] == env_name], names)
        groups.append(
            Group(
                env_name,
                sorted(members, key=lambda run: run.settings["seed"]),
                {name: settings[name] for name in differing},
                _label(settings, names),
                _label(settings, method_names),
            )
        )
    return sorted(groups, key=lambda g: (g.env_name, [*map(_sort_key, g.settings.values())]))


def as_text(value: Any) -> str:
    """Returns a setting's value as --vary takes it."""
    if value is None or value == ():
        return "none"
    if isinstance(value, tuple) and len(value) == 1:
        (value,) = value
    return value if isinstance(value, str) else _as_json(value)


def split_by(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Returns lists of the items that have equal keys. A key is anything that JSON can hold."""
    parts: dict[str, list[T]] = {}
    for item in items:
        parts.setdefault(_as_json(key(item)), []).append(item)
    return list(parts.values())


def _with_distinct_seeds(runs: list[RunLog]) -> list[tuple[list[RunLog], dict[str, Any]]]:
    """Splits runs until no seed is in a part twice, and returns each part with what marks it.

    Two runs of one seed are not two samples. They are a comparison, of --num-workers for example,
    or of two versions of the code that were trained into different folders.
    """
    repeats = [same for same in split_by(runs, lambda run: run.settings["seed"]) if same[1:]]
    if not repeats:
        return [(runs, {})]
    repeated = [run.settings for same in repeats for run in same]
    names = [name for name in SETTINGS if _splits(repeated, ["seed"], name)]
    marks: list[Callable[[RunLog], dict[str, Any]]] = [
        lambda run: {name: run.settings[name] for name in names},
        lambda run: marks[0](run) | {"folder": str(run.folder.parent)},
        lambda run: {"folder": str(run.folder)},
    ]
    mark = next(m for m in marks if all(len(split_by(s, m)) == len(s) for s in repeats))
    return [(part, mark(part[0])) for part in split_by(runs, mark)]


def _label(settings: dict[str, Any], names: list[str]) -> str:
    """Returns text such as `preset=fast, lr=0.001`. A long label leaves out the defaults."""
    if len(names) > MOST_SETTINGS_IN_LABEL:
        changed = [n for n in names if n not in SETTINGS or settings[n] != SETTINGS[n].default]
        names = changed or names[:1]
    return ", ".join(f"{name}={as_text(settings[name])}" for name in names)


def _fewest_names(described: list[dict[str, Any]], names: list[str]) -> list[str]:
    """Returns those of `names` that each tell apart groups which the earlier ones do not."""
    kept = ["env_name"]
    for name in names:
        if _splits(described, kept, name):
            kept.append(name)
    return kept[1:]


def _splits(described: list[dict[str, Any]], names: list[str], name: str) -> bool:
    """Returns whether any two groups that agree in `names` differ in `name`."""
    before = split_by(described, lambda settings: [settings[n] for n in names])
    after = split_by(described, lambda settings: [settings[n] for n in [*names, name]])
    return len(after) > len(before)


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _sort_key(value: Any) -> tuple[bool, float, str]:
    is_numeric = isinstance(value, int | float)
    return value is not None, value if is_numeric else 0, as_text(value)
