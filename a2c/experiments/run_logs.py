"""Finds run folders, and reads their settings, their history and their learning curves."""

import json
import os
from array import array
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from a2c.envs.errors import suggestion
from a2c.errors import UsageError
from a2c.migrations import NewerFormat, migrate_config
from a2c.runs.folder import RunFolder, as_path
from a2c.runs.history import History, Source, read_history
from a2c.runs.result import MetTarget, TargetRecord, read_result, read_target_record
from a2c.runtime.terminal import log_info
from a2c.settings.config import with_defaults

Row = dict[str, Any]

# The keys of evaluations.jsonl are read with this prefix, as TensorBoard shows them.
EVAL = "eval/"
# The metrics at which a run can stop, and the setting that holds the target of each.
TARGET_SETTINGS = {"mean_score": "target_score", "flag_rate": "target_flag_rate"}
# The squares of larger numbers could overflow in a variance.
LARGEST_NUMBER = 1e100


@dataclass(frozen=True)
class Curve:
    """One metric of one run. Each array has an entry for each row in which it has a value."""

    frames: np.ndarray
    seconds: np.ndarray
    episodes: np.ndarray  # Infinite where a row does not count training's games.
    values: np.ndarray

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True)
class RunLog:
    """One run's settings, and as much of its logs as a command needs."""

    folder: Path
    settings: dict[str, Any]
    last_row: Row  # Of progress.jsonl. It is empty until there is one.
    history: History = field(default_factory=History)
    curves: dict[str, Curve] = field(default_factory=dict)  # Those that were asked for.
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

    def first_to_reach(self, metric: str, target: float) -> tuple[int, float] | None:
        """Returns the steps and the seconds to `target`. As in training, the window is full.

        The run's own target counts as reached only where a check, if it had any, confirmed it.
        """
        setting = TARGET_SETTINGS.get(metric)
        if self.target_record and setting and self.settings[setting] == target:
            met = self._met_target()
            return (met.frames, met.seconds) if met and met.setting == setting else None
        curve = self.curves[metric]
        reached = (curve.episodes >= self.settings["score_window"]) & (curve.values >= target)
        if not reached.any():
            return None
        return int(curve.frames[reached.argmax()]), float(curve.seconds[reached.argmax()])

    def has_trained_for(self, steps: int) -> bool:
        """Returns whether the run has made every whole update that fits into `steps`."""
        steps_per_update = self.settings["num_steps"] * self.settings["num_processes"]
        return bool(self.steps + steps_per_update > steps)

    def stopped_at_target(self) -> bool:
        """Returns whether the run has met its --target-score or --target-flag-rate."""
        if self.target_record:
            return self._met_target() is not None
        row, window = self.last_row, self.settings["score_window"]
        targets = {metric: self.settings[name] for metric, name in TARGET_SETTINGS.items()}
        return row.get("episodes", window) >= window and any(
            target is not None and is_number(row.get(metric)) and row[metric] >= target
            for metric, target in targets.items()
        )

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

    Raises `UsageError` for a path that has none.
    """
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        top = RunFolder.holding(as_path(path))
        found = list(run_folders(top.path)) if top else []
        if not (
            found := [each for each in found if each.progress.exists() or not each.is_export()]
        ):
            raise UsageError(
                f"there is no progress.jsonl in or below {path}. Name a run folder, or a folder "
                "that holds some."
            )
        for folder in found:
            folders.setdefault(folder.path.resolve(), folder)
    return [_read_run(folder, metrics) for folder in _without_copies(list(folders.values()))]


def _without_copies(folders: list[RunFolder]) -> list[RunFolder]:
    """An export is no further seed of its run, which it shares the log's first, timed row with."""
    if not any(folder.is_export() for folder in folders):
        return folders
    seen, copies = [], []
    for folder in sorted(folders, key=RunFolder.is_export):
        if (
            row := next(read_rows(folder.progress, is_quiet=True), None)
        ) in seen and folder.is_export():
            log_info(
                f"{folder.path} is left out, because it is an export of another of these runs."
            )
            copies.append(folder)
        seen.append(row)
    return [folder for folder in folders if folder not in copies]


def run_folders(top: Path) -> Iterator[RunFolder]:
    """Yields each run in or below `top`, once."""
    seen = set()
    for path, subfolders, _ in os.walk(top, followlinks=True):
        folder = RunFolder(Path(path))
        if (real := folder.path.resolve()) in seen:  # A link may lead back up.
            subfolders.clear()
            continue
        seen.add(real)
        subfolders.sort()
        # A run that failed as it started has no log, and must not go missing without a word.
        has_started = os.path.isfile(folder.config) and os.path.isdir(folder.latest.parent)
        if has_started or os.path.isfile(folder.progress) or folder.is_export():
            yield folder


def runs_in(run: str) -> list[str]:
    """Returns the runs below a folder that is no run itself, ordered by their games' names."""
    top = RunFolder(as_path(run))
    if not top.path.is_dir() or top.holds_run():
        return [run]
    games, without_agent = {}, []
    for folder in run_folders(top.path):
        if not (folder.has_checkpoint() or folder.is_export()):
            without_agent.append(folder.path)
            continue
        games[str(folder.path)] = ""  # A checkpoint is enough to play.
        with suppress(UsageError):
            games[str(folder.path)] = read_run_settings(folder)["env_name"]
    if not games:
        return [run]
    for path in without_agent:
        log_info(f"{path} is left out, because it has no checkpoint.")
    return sorted(games, key=games.__getitem__)


def read_run_settings(folder: RunFolder) -> dict[str, Any]:
    """Returns the settings in the run's config.json, or raises a `UsageError` with the cause."""
    try:
        saved = json.loads(folder.config.read_bytes())
        if isinstance(saved, dict) and "env_name" in saved:
            return with_defaults(migrate_config(saved))
        cause = "it sets no env_name"
    except OSError as error:
        raise UsageError(f"cannot read {folder.config}: {error.strerror}.") from None
    except NewerFormat as error:
        raise UsageError(f"{folder.config}: {error}") from None
    except (ValueError, RecursionError) as error:
        cause = str(error).rstrip(".")
    raise UsageError(f"{folder.config} is damaged: {cause}.")


def read_rows(log: Path, metrics: Collection[str] = (), *, is_quiet: bool = False) -> Iterator[Row]:
    """Yields the rows of a log one at a time, and then gives one note on any damaged lines.

    A line is also damaged if its value for one of `metrics` cannot be used.
    """
    first_damage, damaged = "", 0
    if not log.is_file():
        return
    try:
        with log.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = _parse_row(line, metrics)
                except ValueError as error:
                    # A run that is still training may be in the middle of its last line.
                    is_partial = isinstance(error, _NotJson) and not line.endswith(b"\n")
                    if line.strip() and not is_partial:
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
        hint = suggestion(metric, logged) or f" They have {', '.join(sorted(logged))}."
        if metric.startswith(EVAL) and not any(key.startswith(EVAL) for key in logged):
            hint = " Train with --eval-interval."
        hint = " Train with --save-sigmas." if metric == "sigmas" else hint
        raise UsageError(f"these runs logged no {metric}.{hint}")
    if as_number and isinstance(logged.get(metric), list):
        raise UsageError(f"{metric} is not one number a row. TensorBoard shows it.")


def evaluation_of(metric: str) -> str:
    """Returns the key under which evaluations log what training logs as `metric`."""
    return EVAL + ("mean" if metric == "mean_score" else metric)


def is_number(value: object) -> bool:
    """Returns whether a logged value is a number that can be averaged."""
    return isinstance(value, int | float) and abs(value) < LARGEST_NUMBER


def _read_run(folder: RunFolder, metrics: Collection[str]) -> RunLog:
    try:
        settings = read_run_settings(folder)
        history = _with_source(read_history(folder), settings, folder.path)
    except UsageError as error:
        log_info(f"{error} That run is grouped with no other.")
        settings, history = with_defaults({"env_name": str(folder.path)}), History()
    of_evaluations = [name.removeprefix(EVAL) for name in metrics if name.startswith(EVAL)]
    of_training = [name for name in metrics if not name.startswith(EVAL)]
    curves, logged, last = _read_log(folder.progress, of_training, counts_games=True)
    eval_curves, eval_logged, _ = _read_log(folder.evaluations, of_evaluations, counts_games=False)
    curves |= {EVAL + name: curve for name, curve in eval_curves.items()}
    logged |= {EVAL + name: value for name, value in eval_logged.items()}
    result, target_record = read_result(folder), read_target_record(folder)
    return RunLog(folder.path, settings, last, history, curves, logged, result, target_record)


def _read_log(
    log: Path, metrics: Collection[str], *, counts_games: bool
) -> tuple[dict[str, Curve], Row, Row]:
    """Returns the curves of `metrics`, the last value of every key, and the last row."""
    tables = {name: array("d") for name in metrics}  # Of four numbers a row.
    logged: Row = {}
    row: Row = {}
    for row in read_rows(log, metrics):
        logged |= row
        episodes = row.get("episodes", np.inf) if counts_games else np.inf
        for name, table in tables.items():
            if is_number(row.get(name)):
                table.extend((row["frames"], row["seconds"], episodes, row[name]))
    curves = {name: Curve(*np.frombuffer(table).reshape(-1, 4).T) for name, table in tables.items()}
    return curves, logged, row


class _NotJson(ValueError):
    """A line is damaged, or has not been written whole yet."""


def _parse_row(line: bytes, metrics: Collection[str]) -> Row:
    """Raises a `ValueError` whose message says what is wrong with the line."""
    try:
        row = json.loads(line)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
        raise _NotJson("is not JSON") from None
    except ValueError:  # Python reads no integer of thousands of digits.
        raise ValueError("has a number that is too large") from None
    if not (isinstance(row, dict) and "frames" in row and "seconds" in row):
        raise ValueError("has no frames or no seconds")
    counts = ("frames", "seconds", "episodes") if "episodes" in row else ("frames", "seconds")
    # A metric is null until it is known, and some are lists.
    given = [name for name in metrics if not isinstance(row.get(name), list | None)]
    for name in (*counts, *given):
        if not is_number(value := row[name]):
            is_huge = isinstance(value, int | float) and abs(value) >= LARGEST_NUMBER
            raise ValueError(f"has a {name} that is {'too large' if is_huge else 'not a number'}")
    return row


def _with_source(
    history: History, settings: dict[str, Any], folder: Path, later: Collection[Path] = ()
) -> History:
    """Fills in the sources of --init-from that older runs did not record, if they are still there.

    `later` are the runs that descend from this one.
    """
    source, given = history.init_from, settings["init_from"]
    if source is None and given:
        # A relative path was given in some folder above the run, or most likely in this one.
        places = [base / as_path(given) for base in (*folder.parents, Path.cwd())]
        path = next((each.resolve() for each in places if os.path.exists(each)), as_path(given))
        source = Source(str(path), None, None, History())
        if path not in later and (origin := RunFolder.holding(path)):
            with suppress(UsageError):
                source = Source(str(path), None, read_run_settings(origin), read_history(origin))
    if source and source.settings:
        path = Path(source.path)
        older = _with_source(source.history, source.settings, path, [*later, path])
        source = replace(source, history=older)
    return replace(history, init_from=source)
