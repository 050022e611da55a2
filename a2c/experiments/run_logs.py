"""Finds runs, reads their logs, and groups the runs that have the same identity."""

import json
import os
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from a2c.envs.errors import suggestion
from a2c.errors import UsageError
from a2c.runs.folder import RunFolder, as_path
from a2c.runs.history import (
    History,
    as_text,
    identity,
    read_history,
    read_run_settings,
    short_digest,
)
from a2c.runs.result import TargetRecord, read_result, read_target_record
from a2c.runtime.terminal import log_info
from a2c.settings.config import with_defaults

T = TypeVar("T")
Row = dict[str, Any]

# The keys of evaluations.jsonl are read with this prefix, as TensorBoard shows them.
EVAL = "eval/"
# The metrics at which a run can stop, and the setting that holds the target of each.
TARGET_SETTINGS = {"mean_score": "target_score", "flag_rate": "target_flag_rate"}
# A curve is an array of these points, one for each row in which its metric has a value.
POINT = np.dtype([(name, float) for name in ("frames", "seconds", "episodes", "value")])
# The squares of larger numbers could overflow in a variance.
MAX_NUMBER = 1e100
# Each of these brings many other settings with it, so it is the best name for a group.
MAIN_SETTINGS = ("preset", "algo", "replay_method")
# If the groups differ in more settings, a label names only enough to tell them apart.
MAX_SETTINGS_IN_LABEL = 3
# These marks keep final scores of different kinds apart.
ENDINGS = ("unfinished_at", "scored_by")


@dataclass(frozen=True)
class RunLog:
    """One run's settings, and as much of its logs as a command needs."""

    folder: Path
    settings: Row
    last_row: Row  # Of progress.jsonl. It is empty if there is none.
    target_record: TargetRecord | None
    result: Row | None = None  # The closing evaluation.
    history: History = field(default_factory=History)
    curves: dict[str, np.ndarray] = field(default_factory=dict)
    logged: Row = field(default_factory=dict)  # The last value of each key of both logs.

    @property
    def steps(self) -> int:
        return int(self.last_row.get("frames", 0))

    def has_trained_for(self, steps: int) -> bool:
        """Returns whether the run has made every whole update that fits into `steps`."""
        steps_per_update = self.settings["num_steps"] * self.settings["num_processes"]
        return bool(self.steps + steps_per_update > steps)

    def stopped_at_target(self) -> bool:
        """A run that checks its target in separate games must have passed that check."""
        if self.target_record:
            met = self.target_record.met
            return met is not None and met.covers(self.settings.get(met.setting))
        if self.last_row.get("episodes", np.inf) < self.settings["score_window"]:
            return False
        pairs = [(self.last_row.get(m), self.settings[name]) for m, name in TARGET_SETTINGS.items()]
        return any(is_number(last) and goal is not None and last >= goal for last, goal in pairs)

    def is_finished(self) -> bool:
        return self.stopped_at_target() or self.has_trained_for(self.settings["num_frames"])

    def agent_score(self, metric: str) -> float | None:
        """Returns what a finished run's closing evaluation found for a key of progress.jsonl."""
        if not (self.result and self.is_finished() and metric.startswith(("mean_", "flag_rate"))):
            return None
        value = self.result.get(evaluation_of(metric).removeprefix(EVAL))
        return float(value) if is_number(value) else None


def find_runs(paths: Iterable[str], metrics: Collection[str]) -> list[RunLog]:
    """Reads each run in or below `paths` once, with the curves of `metrics`."""
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        top = RunFolder.holding(as_path(path))
        found = _run_folders(top.path) if top else []
        # An export of a lone checkpoint has no log.
        found = [folder for folder in found if folder.progress.exists() or not folder.is_export()]
        if not found:
            raise UsageError(
                f"there is no progress.jsonl in or below {path}. Name a run folder, or a folder "
                "that holds some."
            )
        for folder in found:
            folders.setdefault(folder.path.resolve(), folder)

    runs, first_rows = [], []
    for folder in sorted(folders.values(), key=RunFolder.is_export):
        first_row = next(read_rows(folder.progress), None)  # Its time tells one run from another.
        if folder.is_export() and first_row in first_rows:
            log_info(f"{folder.path} is left out, because it is an export of another run here.")
        else:
            first_rows.append(first_row)
            runs.append(_read_run(folder, metrics))
    return runs


def runs_in(run: str) -> list[str]:
    """Returns the runs with an agent below the folder `run`, ordered by their games' names.

    If `run` is a run itself, or holds none, the result is `[run]`.
    """
    top = RunFolder(as_path(run))
    if not top.path.is_dir() or top.holds_run():
        return [run]
    games = {}
    for folder in _run_folders(top.path):
        if not (folder.has_checkpoint() or folder.is_export()):
            log_info(f"{folder.path} is left out, because it has no checkpoint.")
            continue
        try:
            games[str(folder.path)] = read_run_settings(folder)["env_name"]
        except UsageError:  # A checkpoint is enough to play.
            games[str(folder.path)] = ""
    return sorted(games, key=lambda path: games[path]) or [run]


def _run_folders(top: Path) -> list[RunFolder]:
    folders, seen = [], set()
    for path, subfolders, _ in os.walk(top, followlinks=True):
        if os.path.realpath(path) in seen:  # A link may lead back up.
            subfolders.clear()
            continue
        seen.add(os.path.realpath(path))
        subfolders.sort()
        folder = RunFolder(Path(path))
        # A run that failed as it started has no log, and must not go missing without a word.
        has_started = os.path.isfile(folder.config) and os.path.isdir(folder.latest.parent)
        if has_started or os.path.isfile(folder.progress) or folder.is_export():
            folders.append(folder)
    return folders


def _read_run(folder: RunFolder, metrics: Collection[str]) -> RunLog:
    try:
        settings = read_run_settings(folder)
        history = read_history(folder, settings)
    except UsageError as error:
        log_info(f"{error} That run is grouped with no other.")
        settings, history = with_defaults({"env_name": str(folder.path)}), History()
    points = {metric: array("d") for metric in metrics}  # These keep a long log small.
    logged: Row = {}
    for prefix, log in (EVAL, folder.evaluations), ("", folder.progress):
        keys = {metric.removeprefix(prefix) for metric in metrics if metric.startswith(prefix)}
        row: Row = {}
        latest: Row = {}
        for row in read_rows(log, keys):
            latest |= row
            when = row["frames"], row["seconds"], row.get("episodes", np.inf)
            for key in keys:
                if is_number(row.get(key)):
                    points[prefix + key].extend((*when, row[key]))
        logged |= {prefix + key: value for key, value in latest.items()}
    curves = {metric: np.frombuffer(points[metric], POINT) for metric in metrics}
    target_record, result = read_target_record(folder), read_result(folder)
    return RunLog(folder.path, settings, row, target_record, result, history, curves, logged)


def read_rows(log: Path, metrics: Collection[str] = ()) -> Iterator[Row]:
    """Yields the rows of a log, and then gives one note on any damaged lines.

    A line also counts as damaged if its value for one of `metrics` cannot be used.
    """
    if not log.is_file():
        return
    damaged = []
    try:
        with log.open("rb") as file:
            for number, line in enumerate(file, 1):
                row = _parse_row(line, metrics)
                if row:
                    yield row
                elif line.strip() and line.endswith(b"\n"):  # The last may still be being written.
                    damaged.append(number)
    except OSError as error:
        raise UsageError(f"cannot read {log}: {error.strerror}.") from None
    if damaged:
        log_info(f"{log} is damaged from line {damaged[0]:,}. Lines left out: {len(damaged):,}.")


def _parse_row(line: bytes, metrics: Collection[str]) -> Row | None:
    try:
        row: Row = json.loads(line)
        numbers = [row["frames"], row["seconds"], row.get("episodes", 0)]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    # A metric is null until it is known, and some are lists.
    numbers += [row[name] for name in metrics if not isinstance(row.get(name), list | None)]
    return row if all(map(is_number, numbers)) else None


def check_logged(runs: list[RunLog], metric: str, *, as_number: bool = True) -> None:
    """Raises `UsageError` if no run has logged `metric`, or if it is a list and not a number."""
    logged = {key: value for run in runs for key, value in run.logged.items()}
    if logged and metric not in logged:
        hint = suggestion(metric, logged) or f" They have {', '.join(sorted(logged))}."
        if metric == "sigmas":
            hint = " Train with --save-sigmas."
        elif metric.startswith(EVAL) and "eval/mean" not in logged:
            hint = " Train with --eval-interval."
        raise UsageError(f"these runs logged no {metric}.{hint}")
    if as_number and isinstance(logged.get(metric), list):
        raise UsageError(f"{metric} is not one number a row. TensorBoard shows it.")


def evaluation_of(metric: str) -> str:
    """Returns the key under which evaluations log what training logs as `metric`."""
    return EVAL + ("mean" if metric == "mean_score" else metric)


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and abs(value) < MAX_NUMBER


@dataclass(frozen=True)
class Group:
    """The seeds of one experiment."""

    env_name: str
    runs: list[RunLog]  # In the order of their seeds.
    settings: Row  # Those in which any two groups of one environment differ.
    label: str  # Tells this group from the other groups of its environment.
    method: str  # Is equal for the groups that train alike on different environments.


def group_runs(runs: list[RunLog], final_metric: str | None = None) -> list[Group]:
    """Returns the groups of runs that share a learning curve, ordered by environment.

    With `final_metric`, a group's final scores can be averaged too. Its runs have the same goals,
    came equally far, and have the same kind of score.
    """
    keys = {run.folder: identity(run.settings, run.history, bool(final_metric)) for run in runs}
    if final_metric:
        agents = {run.folder for run in runs if run.agent_score(final_metric) is not None}
        for run in runs:
            keys[run.folder] |= dict.fromkeys(ENDINGS)
            if not run.is_finished():
                keys[run.folder]["unfinished_at"] = run.steps or None
            elif agents and run.folder not in agents:
                keys[run.folder]["scored_by"] = "training"
    for same in split_by(runs, lambda run: keys[run.folder]):
        # One seed of an experiment may have given several agents, as before and after its end.
        parents = {run.folder: run.history.init_from for run in same if run.history.init_from}
        agents_used = {(parent.settings["seed"], parent.sha256) for parent in parents.values()}
        if len(agents_used) > len(dict(agents_used)):
            for folder, parent in parents.items():
                keys[folder]["parent"] = short_digest(parent.sha256)
    runs = sorted(runs, key=lambda run: run.settings["seed"])
    for same in split_by(runs, lambda run: keys[run.folder]):
        # Two runs of one seed are not two samples. They compare two back ends, say, or two commits.
        facts = [r.settings | {"folder": str(r.folder.parent), "run": str(r.folder)} for r in same]
        names = _fewest_names(facts, within="seed")
        for run, fact in zip(same, facts, strict=True):
            keys[run.folder] |= {name: fact.get(name) for name in names}
    return _with_labels(split_by(runs, lambda run: keys[run.folder]), keys)


def _with_labels(parts: list[list[RunLog]], keys: dict[Path, Row]) -> list[Group]:
    # A setting such as --num-frames may be in the identity of only some groups. All show it.
    names = dict.fromkeys(name for key in keys.values() for name in key)
    rows: list[Row] = []
    for first, *_ in parts:
        row = {name: first.settings.get(name) for name in [*names, "init_from"]}
        row |= keys[first.folder]
        parent = row.pop("parent", None)
        if parent:
            row["init_from"] = f"{row['init_from']} #{parent}"
        rows.append(row)
    endings = [name for name in ENDINGS if any(row.get(name) for row in rows)]
    differing = [name for name in differing_names(rows, "env_name") if name not in endings]
    # One method may start from another agent in each game, so the agent counts only if it must.
    methods = [row | {"init_from": bool(row["init_from"])} for row in rows]
    if _count_distinct(methods, rows[0]) < len(rows):
        methods = rows
    method_names = _fewest_names(methods, within="env_name")

    def label(row: Row, names: list[str]) -> str:
        shown = {name: row[name] for name in names if name not in endings}
        shown |= {name: row[name] for name in endings if row[name]}
        return ", ".join(f"{name}={as_text(value)}" for name, value in shown.items())

    groups = []
    for runs, row, method in zip(parts, rows, methods, strict=True):
        env_name, label_names = row["env_name"], differing
        if len(differing) > MAX_SETTINGS_IN_LABEL:
            label_names = _fewest_names([r for r in rows if r["env_name"] == env_name], "env_name")
        settings = {name: row[name] for name in differing + endings}
        labels = label(row, label_names), label(method, method_names)
        groups.append(Group(env_name, runs, settings, *labels))
    return sorted(groups, key=lambda g: (g.env_name, [*map(_sort_key, g.settings.values())]))


def split_by(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Returns lists of the items that have equal keys. A key is anything that JSON can hold."""
    parts: dict[str, list[T]] = {}
    for item in items:
        parts.setdefault(json.dumps(key(item), sort_keys=True), []).append(item)
    return list(parts.values())


def differing_names(rows: list[Row], *within: str) -> list[str]:
    """Returns the keys that differ between any two rows which agree in the keys `within`."""
    names = dict.fromkeys(name for row in rows for name in row)
    count = _count_distinct(rows, within)
    differing = [name for name in names if _count_distinct(rows, [*within, name]) > count]
    return sorted(differing, key=lambda name: name not in MAIN_SETTINGS)


def _fewest_names(rows: list[Row], within: str) -> list[str]:
    """Returns just enough keys to tell apart the rows that agree in the key `within`."""
    names = [within]
    for name in differing_names(rows, within):
        if _count_distinct(rows, [*names, name]) > _count_distinct(rows, names):
            names.append(name)
    return names[1:]


def _count_distinct(rows: list[Row], names: Collection[str]) -> int:
    return len(split_by(rows, lambda row: [row.get(name) for name in names]))


def _sort_key(value: Any) -> tuple[bool, float, str]:
    """Orders None first, numbers by their size, and all other values by their text."""
    return value is not None, value if is_number(value) else 0, as_text(value)


def t_margin(scores: ArrayLike) -> np.ndarray:
    """Returns the half-width of the 95% Student's t interval of the mean over a group's seeds.

    `scores` has shape [seeds, ...], with NaN for a missing score. The result has shape [...], and
    is NaN where there are fewer than two scores.
    """
    from scipy import stats  # This is slow to import, and `eval` only needs to find runs.

    present = np.ma.masked_invalid(np.asarray(scores, float))
    count = present.count(axis=0)
    squares = np.ma.filled((present.anom(axis=0) ** 2).sum(axis=0), np.nan)
    degrees = np.where(count > 1, count - 1, np.nan)
    return np.asarray(stats.t.ppf(0.975, degrees) * np.sqrt(squares / degrees / count))
