"""Groups runs by their recorded identity, and labels each group by what sets it apart."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from a2c.experiments.run_logs import RunLog
from a2c.runs.history import History, identity
from a2c.settings.config import SETTINGS

T = TypeVar("T")

# Each of these brings many other settings with it, so it is the best name for a group.
MAIN_SETTINGS = ("preset", "algo", "replay_method")
# If the groups differ in more settings, a label names only enough to tell them apart.
MAX_SETTINGS_IN_LABEL = 3


@dataclass(frozen=True)
class Group:
    """The seeds of one experiment."""

    env_name: str
    runs: list[RunLog]  # In the order of their seeds.
    settings: dict[str, Any]  # The settings in which any two groups of one environment differ.
    label: str  # Tells this group from the other groups of its environment.
    method: str  # Is equal for the groups that train alike on different environments.


class _Seeds(NamedTuple):
    """The runs of a group that has no label yet, and the settings that they have in common."""

    runs: list[RunLog]
    shared: dict[str, Any]


def group_runs(runs: list[RunLog], *, by_goal: bool) -> list[Group]:
    """Returns the groups, ordered by environment.

    `by_goal` also separates runs that end at different points. Their curves may be averaged, but
    not their final scores.
    """

    def identity_of(run: RunLog) -> dict[str, Any]:
        return identity(run.settings, run.history, with_goals=by_goal)

    runs = sorted(runs, key=lambda run: run.settings["seed"])
    experiments = [part for same in split_by(runs, identity_of) for part in _split_by_parent(same)]
    unlabelled = []
    for same, parent_name in zip(experiments, _parent_names(experiments), strict=True):
        shared = identity_of(same[0])
        shared["before_resume"] = _describe_resumes(same[0].history)
        shared["init_from"] = parent_name
        unlabelled += _split_repeated_seeds(same, shared)
    groups = _with_labels(unlabelled)
    return sorted(groups, key=lambda g: (g.env_name, [*map(_sort_key, g.settings.values())]))


def split_by_ending(groups: list[Group], metric: str) -> list[Group]:
    """Splits the groups so that each averages only one kind of final score.

    Unfinished runs get a group for each number of steps, marked `unfinished_at`. If any run has its
    agent's score, finished runs that have only training's score are marked `scored_by`.
    """
    runs = [run for group in groups for run in group.runs]
    has_agent_scores = any(run.agent_score(metric) is not None for run in runs)

    def unfinished_at(run: RunLog) -> int | None:
        # A run without a row has no score, so it can stay in its group.
        return None if run.is_finished() or not run.steps else run.steps

    def scored_by(run: RunLog) -> str | None:
        lacks_agent_score = run.is_finished() and run.agent_score(metric) is None
        return "training" if has_agent_scores and lacks_agent_score else None

    for name, mark in {"unfinished_at": unfinished_at, "scored_by": scored_by}.items():
        if any(map(mark, runs)):
            groups = [part for group in groups for part in _split_and_mark(group, name, mark)]
    return groups


def split_by(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Returns lists of the items that have equal keys. A key is anything that JSON can hold."""
    parts: dict[str, list[T]] = {}
    for item in items:
        parts.setdefault(_as_json(key(item)), []).append(item)
    return list(parts.values())


def differing_names(rows: list[dict[str, Any]], *, within: Iterable[str] = ()) -> list[str]:
    """Returns the keys that differ between any two rows which agree in the keys `within`."""
    parts = _split_rows(rows, list(within))
    names = dict.fromkeys(name for row in rows for name in row)
    differing = [name for name in names if any(len(_split_rows(p, [name])) > 1 for p in parts)]
    return sorted(differing, key=lambda name: name not in MAIN_SETTINGS)


def as_text(value: Any) -> str:
    """Returns a setting's value as --vary takes it."""
    if value is None or value == ():
        return "none"
    if isinstance(value, tuple) and len(value) == 1:
        (value,) = value
    return value if isinstance(value, str) else _as_json(value)


def _split_by_parent(runs: list[RunLog]) -> list[list[RunLog]]:
    """Splits runs of one identity by their parent, unless each parent has another seed.

    Runs that share a parent share its luck too, so they do not sample the parent's experiment.
    """
    parents = {run.folder: run.history.init_from for run in runs if run.history.init_from}
    parent_seeds = {parent.settings["seed"] for parent in parents.values()}
    if not parents or len(parent_seeds) == len(runs):
        return [runs]
    if all(parent.sha256 for parent in parents.values()):
        return split_by(runs, lambda run: parents[run.folder].sha256)
    return split_by(runs, lambda run: parents[run.folder].path)


def _parent_names(experiments: list[list[RunLog]]) -> list[str | None]:
    """Returns the value to show as `init_from` for each list of runs."""
    agents = []
    for runs in experiments:
        name = runs[0].settings["init_from"]
        parents = [run.history.init_from for run in runs if run.history.init_from]
        if len({parent.settings["seed"] for parent in parents}) > 1:
            name = f"{name} and its other seeds"
        agents.append((name, parents[0].sha256 if parents else None))
    # One path may have held different agents at different times.
    counts = Counter(name for name, sha256 in set(agents) if sha256)
    return [
        f"{name} #{sha256[:8]}" if sha256 and counts[name] > 1 else name for name, sha256 in agents
    ]


def _describe_resumes(history: History) -> str | None:
    """Returns text such as `lr=0.001 until 8000`, or None if no resume changed a setting."""
    phrases = []
    for change in history.earlier:
        values = [f"{name}={as_text(value)}" for name, value in change.settings.items()]
        phrases.append(f"{' and '.join(values)} until {change.frames}")
    return "; ".join(phrases) or None


def _split_repeated_seeds(runs: list[RunLog], shared: dict[str, Any]) -> list[_Seeds]:
    """Splits the runs until no part holds a seed twice.

    Two runs of one seed are not two samples. They are a comparison, of --num-workers for example,
    or of two versions of the code that were trained into different folders.
    """
    rows = {
        run.folder: run.settings | {"folder": str(run.folder.parent), "run": str(run.folder)}
        for run in runs
    }
    names = _fewest_names(list(rows.values()), within=["seed"])

    def marks(run: RunLog) -> dict[str, Any]:
        return {name: rows[run.folder].get(name) for name in names}

    return [_Seeds(part, shared | marks(part[0])) for part in split_by(runs, marks)]


def _with_labels(unlabelled: list[_Seeds]) -> list[Group]:
    names = dict.fromkeys(name for seeds in unlabelled for name in seeds.shared)
    # A setting such as --num-frames may be in the identity of only some groups. All show it.
    rows: list[dict[str, Any]] = [
        {name: seeds.runs[0].settings.get(name) for name in names} | seeds.shared
        for seeds in unlabelled
    ]
    differing = differing_names(rows, within=["env_name"])
    # One method may start from another agent in each game, so the path counts only if it must.
    methods = [row | {"init_from": bool(row["init_from"])} for row in rows]
    if len(_split_rows(methods, list(names))) < len(rows):
        methods = rows
    method_names = _fewest_names(methods, within=["env_name"])

    groups = []
    for seeds, row, method in zip(unlabelled, rows, methods, strict=True):
        label_names = differing
        if len(differing) > MAX_SETTINGS_IN_LABEL:
            label_names = _fewest_names([r for r in rows if r["env_name"] == row["env_name"]])
        group = Group(
            env_name=row["env_name"],
            runs=seeds.runs,
            settings={name: row[name] for name in differing},
            label=_label(row, label_names),
            method=_label(method, method_names),
        )
        groups.append(group)
    return groups


def _label(row: dict[str, Any], names: list[str]) -> str:
    """Returns text such as `preset=fast, lr=0.001`. A long label leaves out the defaults."""
    if len(names) > MAX_SETTINGS_IN_LABEL:
        changed = [n for n in names if n not in SETTINGS or row[n] != SETTINGS[n].default]
        names = changed or names[:1]
    return ", ".join(f"{name}={as_text(row[name])}" for name in names)


def _split_and_mark(group: Group, name: str, mark: Callable[[RunLog], Any]) -> list[Group]:
    """Splits the group by `mark`, and shows each value other than None as the setting `name`."""
    parts = []
    for runs in split_by(group.runs, mark):
        value = mark(runs[0])
        part = replace(group, runs=runs, settings=group.settings | {name: value})
        if value is not None:
            label = f"{group.label}, {name}={value}".removeprefix(", ")
            method = f"{group.method}, {name}={value}".removeprefix(", ")
            part = replace(part, label=label, method=method)
        parts.append(part)
    return sorted(parts, key=lambda part: _sort_key(part.settings[name]))


def _fewest_names(rows: list[dict[str, Any]], *, within: Iterable[str] = ()) -> list[str]:
    """Returns just enough keys to tell apart the rows that agree in the keys `within`."""
    known = list(within)
    chosen = []
    for name in differing_names(rows, within=known):
        if len(_split_rows(rows, [*known, name])) > len(_split_rows(rows, known)):
            known.append(name)
            chosen.append(name)
    return chosen


def _split_rows(rows: list[dict[str, Any]], names: list[str]) -> list[list[dict[str, Any]]]:
    return split_by(rows, lambda row: [row.get(name) for name in names])


def _as_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _sort_key(value: Any) -> tuple[bool, float, str]:
    """Orders None first, numbers by their size, and all other values by their text."""
    is_numeric = isinstance(value, int | float)
    return value is not None, value if is_numeric else 0, as_text(value)
