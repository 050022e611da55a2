"""Finds run folders, and reads their settings, their history and their learning curves."""

import json
import os
from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from a2c.envs.errors import suggestion
from a2c.errors import UsageError
from a2c.runs.folder import RunFolder, as_path
from a2c.runs.history import History, read_history, read_run_settings
from a2c.runs.result import MetTarget, TargetRecord, read_result, read_target_record
from a2c.runtime.terminal import log_info
from a2c.settings.config import with_defaults

Row = dict[str, Any]

# The keys of evaluations.jsonl are read with this prefix, as TensorBoard shows them.
EVAL = "eval/"
# The metrics at which a run can stop, and the setting that holds the target of each.
TARGET_SETTINGS = {"mean_score": "target_score", "flag_rate": "target_flag_rate"}
# The squares of larger numbers could overflow in a variance.
MAX_NUMBER = 1e100


class Cost(NamedTuple):
    """What a run took to reach a target."""

    steps: int
    seconds: float


@dataclass(frozen=True)
class Curve:
    """One metric of one run. Each array has an entry for each row in which it has a value."""

    frames: np.ndarray
    seconds: np.ndarray
    episodes: np.ndarray  # The games played so far, or infinity if the row does not say.
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True)
class RunLog:
    """One run's settings, and as much of its logs as a command needs."""

    folder: Path
    settings: dict[str, Any]
    last_row: Row  # The last row of progress.jsonl, or an empty dict.
    history: History = field(default_factory=History)
    curves: dict[str, Curve] = field(default_factory=dict)  # Only the metrics that were asked for.
    logged: Row = field(default_factory=dict)  # The last value of each key of both logs.
    result: Row | None = None  # The closing evaluation.
    target_record: TargetRecord | None = None

    @property
    def steps(self) -> int:
        """The agent steps at the last row."""
        return int(self.last_row.get("frames", 0))

    def agent_score(self, metric: str) -> float | None:
        """Returns what the closing evaluation found for a key of progress.jsonl, if anything."""
        if self.result is None or not metric.startswith(("mean_", "flag_rate")):
            return None
        value: Any = self.result.get(evaluation_of(metric).removeprefix(EVAL))
        return float(value) if is_number(value) else None

    def first_to_reach(self, metric: str, target: float) -> Cost | None:
        """Returns the steps and the seconds that the run took to reach `target`, if it did.

        As in training, the score window must be full. If the run checked its own target in separate
        games, only a passed check counts.
        """
        setting = TARGET_SETTINGS.get(metric)
        if self.target_record and setting and self.settings[setting] == target:
            met = self._met_target()
            return Cost(met.frames, met.seconds) if met and met.setting == setting else None
        curve = self.curves[metric]
        reached = curve.values >= target
        if not metric.startswith(EVAL):
            reached &= curve.episodes >= self.settings["score_window"]
        if not reached.any():
            return None
        first = reached.argmax()
        return Cost(int(curve.frames[first]), float(curve.seconds[first]))

    def has_trained_for(self, steps: int) -> bool:
        """Returns whether the run has made every whole update that fits into `steps`."""
        steps_per_update = self.settings["num_steps"] * self.settings["num_processes"]
        return bool(self.steps + steps_per_update > steps)

    def stopped_at_target(self) -> bool:
        """Returns whether the run has met its --target-score or --target-flag-rate."""
        if self.target_record:
            return self._met_target() is not None
        window = self.settings["score_window"]
        if self.last_row.get("episodes", window) < window:
            return False
        for metric, setting in TARGET_SETTINGS.items():
            value: Any = self.last_row.get(metric)
            target = self.settings[setting]
            if target is not None and is_number(value) and value >= target:
                return True
        return False

    def is_finished(self) -> bool:
        """Returns whether the run has reached its target or its --num-frames."""
        return self.stopped_at_target() or self.has_trained_for(self.settings["num_frames"])

    def _met_target(self) -> MetTarget | None:
        met = self.target_record.met if self.target_record else None
        if met and met.setting in TARGET_SETTINGS.values():
            return met if met.covers(self.settings[met.setting]) else None
        return None


def find_runs(paths: Iterable[str], metrics: Collection[str]) -> list[RunLog]:
    """Reads each run in or below `paths` once, with the curves of `metrics`.

    Raises `UsageError` for a path that holds no run.
    """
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
    return [_read_run(folder, metrics) for folder in _without_copies(list(folders.values()))]


def runs_in(run: str) -> list[str]:
    """Returns the runs with an agent below the folder `run`, ordered by their games' names.

    If `run` is a run itself, or holds none, the result is `[run]`.
    """
    top = RunFolder(as_path(run))
    if not top.path.is_dir() or top.holds_run():
        return [run]
    folders = _run_folders(top.path)
    with_agent = [folder for folder in folders if folder.has_checkpoint() or folder.is_export()]
    if not with_agent:
        return [run]
    for folder in folders:
        if folder not in with_agent:
            log_info(f"{folder.path} is left out, because it has no checkpoint.")
    return [str(folder.path) for folder in sorted(with_agent, key=_env_name)]


def read_rows(log: Path, metrics: Collection[str] = (), *, is_quiet: bool = False) -> Iterator[Row]:
    """Yields the rows of a log one at a time, and then gives one note on any damaged lines.

    A line also counts as damaged if its value for one of `metrics` cannot be used.
    """
    if not log.is_file():
        return
    first_damage = ""
    damaged = 0
    try:
        with log.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = _parse_row(line, metrics)
                except ValueError as error:
                    # A run that is still training may be in the middle of its last line.
                    if line.strip() and line.endswith(b"\n"):
                        first_damage = first_damage or f"line {number:,} {error}"
                        damaged += 1
                else:
                    yield row
    except OSError as error:
        raise UsageError(f"cannot read {log}: {error.strerror}.") from None
    if damaged and not is_quiet:
        lines = "It is" if damaged == 1 else f"It and {damaged - 1:,} more are"
        log_info(f"{log} is damaged: {first_damage}. {lines} left out.")


def check_logged(runs: list[RunLog], metric: str, *, as_number: bool = True) -> None:
    """Raises `UsageError` if no run has logged `metric`, or if it is a list and not a number."""
    logged = {key: value for run in runs for key, value in run.logged.items()}
    if logged and metric not in logged:
        if metric == "sigmas":
            hint = " Train with --save-sigmas."
        elif metric.startswith(EVAL) and not any(key.startswith(EVAL) for key in logged):
            hint = " Train with --eval-interval."
        else:
            hint = suggestion(metric, logged) or f" They have {', '.join(sorted(logged))}."
        raise UsageError(f"these runs logged no {metric}.{hint}")
    if as_number and isinstance(logged.get(metric), list):
        raise UsageError(f"{metric} is not one number a row. TensorBoard shows it.")


def evaluation_of(metric: str) -> str:
    """Returns the key under which evaluations log what training logs as `metric`."""
    return EVAL + ("mean" if metric == "mean_score" else metric)


def is_number(value: object) -> bool:
    """Returns whether a logged value is a number that can be averaged."""
    return isinstance(value, int | float) and abs(value) < MAX_NUMBER


def _run_folders(top: Path) -> list[RunFolder]:
    """Returns each run in or below `top`, once."""
    folders = []
    seen = set()
    for path, subfolders, _ in os.walk(top, followlinks=True):
        real_path = os.path.realpath(path)
        if real_path in seen:  # A link may lead back up.
            subfolders.clear()
            continue
        seen.add(real_path)
        subfolders.sort()
        folder = RunFolder(Path(path))
        # A run that failed as it started has no log, and must not go missing without a word.
        has_started = os.path.isfile(folder.config) and os.path.isdir(folder.latest.parent)
        if has_started or os.path.isfile(folder.progress) or folder.is_export():
            folders.append(folder)
    return folders


def _without_copies(folders: list[RunFolder]) -> list[RunFolder]:
    """Leaves out each export whose run is there too. Their logs begin with the same timed row."""
    if not any(folder.is_export() for folder in folders):
        return folders
    kept = list(folders)
    first_rows = []
    for folder in sorted(folders, key=RunFolder.is_export):
        row = next(read_rows(folder.progress, is_quiet=True), None)
        if folder.is_export() and row in first_rows:
            log_info(
                f"{folder.path} is left out, because it is an export of another of these runs."
            )
            kept.remove(folder)
        first_rows.append(row)
    return kept


def _env_name(folder: RunFolder) -> str:
    try:
        return str(read_run_settings(folder)["env_name"])
    except UsageError:  # A checkpoint is enough to play.
        return ""


def _read_run(folder: RunFolder, metrics: Collection[str]) -> RunLog:
    try:
        settings = read_run_settings(folder)
        history = read_history(folder, settings)
    except UsageError as error:
        log_info(f"{error} That run is grouped with no other.")
        settings = with_defaults({"env_name": str(folder.path)})
        history = History()
    training = _read_log(folder.progress, [name for name in metrics if not name.startswith(EVAL)])
    eval_metrics = [name.removeprefix(EVAL) for name in metrics if name.startswith(EVAL)]
    evaluations = _read_log(folder.evaluations, eval_metrics)
    return RunLog(
        folder=folder.path,
        settings=settings,
        last_row=training.last_row,
        history=history,
        curves=training.curves | {EVAL + name: c for name, c in evaluations.curves.items()},
        logged=training.logged | {EVAL + name: v for name, v in evaluations.logged.items()},
        result=read_result(folder),
        target_record=read_target_record(folder),
    )


class _Log(NamedTuple):
    curves: dict[str, Curve]
    logged: Row  # The last value of every key.
    last_row: Row


def _read_log(log: Path, metrics: Collection[str]) -> _Log:
    # Arrays of doubles keep a long log small. Each row adds the four numbers of a `Curve`.
    tables = {name: array("d") for name in metrics}
    logged: Row = {}
    row: Row = {}
    for row in read_rows(log, metrics):
        logged |= row
        episodes = row.get("episodes", np.inf)
        for name, table in tables.items():
            if is_number(row.get(name)):
                table.extend((row["frames"], row["seconds"], episodes, row[name]))
    curves = {name: Curve(*np.frombuffer(table).reshape(-1, 4).T) for name, table in tables.items()}
    return _Log(curves, logged, row)


def _parse_row(line: bytes, metrics: Collection[str]) -> Row:
    """Returns the line's row, or raises a `ValueError` that says what is wrong with the line."""
    try:
        row = json.loads(line)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise ValueError("is not JSON") from None
    except ValueError:  # Python reads no integer of thousands of digits.
        raise ValueError("has a number that is too large") from None
    if not (isinstance(row, dict) and "frames" in row and "seconds" in row):
        raise ValueError("has no frames or no seconds")
    counts = ("frames", "seconds", "episodes") if "episodes" in row else ("frames", "seconds")
    # A metric is null until it is known, and some are lists.
    given = [name for name in metrics if not isinstance(row.get(name), list | None)]
    for name in (*counts, *given):
        value = row[name]
        if not is_number(value):
            is_huge = isinstance(value, int | float) and abs(value) >= MAX_NUMBER
            raise ValueError(f"has a {name} that is {'too large' if is_huge else 'not a number'}")
    return row
