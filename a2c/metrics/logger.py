"""Writes a run's log files, and passes each row on to the other writers and to the callbacks.

A checkpoint holds the length of each log. A resume cuts the logs back to those lengths, so they
end up the same as in a run that never stopped.
"""

import csv
import io
import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from a2c.envs.game_stats import MISSING
from a2c.metrics.episodes import stat_labels
from a2c.metrics.trackers import Trackers
from a2c.metrics.writers import Listener, Row, Writer, evaluation_row, scalars
from a2c.rollouts.stats import GameResults
from a2c.runs.atomic import LineLog, writing
from a2c.runs.folder import RunFolder
from a2c.runs.result import last_row_of
from a2c.runtime.terminal import log_info


class Logger:
    """This base class logs nothing. The ranks other than 0 use it."""

    def open(self, state: dict[str, Any] | None, step: int = 0) -> None:
        """Starts the logs, or cuts them back to the `state` of a checkpoint at `step`."""

    def add_writer(self, writer: Writer) -> None:
        """Sends each later row to `writer` too."""

    def add_listener(self, listener: Listener) -> None:
        """Sends each later row, game and evaluation to `listener`, once it has been logged."""

    def log_games(self, games: GameResults, seconds: float) -> None:
        """Logs games that finished after `seconds` of training."""

    def log_row(self, step: int, row: Row) -> None:
        """Logs the metrics of an update."""

    def drop_closing_row(self) -> None:
        """Drops the extra row that was logged when the run stopped, once training has gone on."""

    def log_evaluation(self, step: int, row: Row, summary: str) -> None:
        """Logs an evaluation, and shows its `summary` to the user."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        """Closes the logs and the writers."""


class FolderLogger(Logger):
    """Writes progress.jsonl, monitor.csv, evaluations.jsonl, TensorBoard's file and any trackers.

    `game_stats` names the numbers that come with each game. No file is touched before `open`.
    """

    def __init__(
        self, folder: RunFolder, settings: dict[str, Any], game_stats: tuple[str, ...]
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._stat_labels = stat_labels(game_stats)
        self._files: dict[str, LineLog] = {}
        self._dashboards: list[Writer] = []  # They also get the evaluations.
        self._writers: list[Writer] = []
        self._listeners: list[Listener] = []

    def open(self, state: dict[str, Any] | None, step: int = 0) -> None:
        folder, settings = self._folder, self._settings
        state = state or {}
        has_closing_row = last_row_of(folder.progress).get("frames") == step
        self._files["progress"] = LineLog(
            folder.progress, state.get("progress"), spare=has_closing_row
        )
        self._monitor = MonitorFile(
            folder.monitor, state.get("monitor"), settings["env_name"], self._stat_labels
        )
        self._files["monitor"] = self._monitor.log
        if settings["eval_interval"] or state.get("evaluations"):
            self._files["evaluations"] = LineLog(folder.evaluations, state.get("evaluations"))

        self._last_step = state.get("last_step", 0)
        first_step = self._last_step + 1
        self._dashboards.append(TensorBoard(folder.path, settings, first_step))
        if settings["logger"]:
            self._dashboards.append(Trackers(folder, settings, first_step))

    def add_writer(self, writer: Writer) -> None:
        self._writers.append(writer)

    def add_listener(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def log_games(self, games: GameResults, seconds: float) -> None:
        if not games:
            return
        stats = np.array(games.stats)  # [games, stats]
        stats[stats == MISSING] = np.nan
        self._monitor.append(games.scores, games.lengths, seconds, stats)
        for listener in self._listeners:
            if listener.wants_games:
                for game, values in zip(games, stats.tolist(), strict=True):
                    named = dict(zip(self._stat_labels, values, strict=True))
                    listener.write_game({"score": game.score, **named, "length": game.length})

    def log_row(self, step: int, row: Row) -> None:
        self._monitor.log.flush()
        _append_json(self._files["progress"], row)
        for writer in (*self._dashboards, *self._writers):
            writer.write(step, row)
        for listener in self._listeners:
            listener.write(step, row)
        self._last_step = step

    def drop_closing_row(self) -> None:
        self._files["progress"].drop_spare()

    def log_evaluation(self, step: int, row: Row, summary: str) -> None:
        _append_json(self._files["evaluations"], row)
        for dashboard in self._dashboards:
            dashboard.write(step, evaluation_row(row))
        self._last_step = step
        log_info(f"Evaluation at update {row['update']}: {summary}")
        for listener in self._listeners:
            listener.write_evaluation(row)

    def state_dict(self) -> dict[str, Any]:
        files = {name: file.state_dict() for name, file in self._files.items()}
        return {"evaluations": None, **files, "last_step": self._last_step}

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        for writer in (*self._dashboards, *self._writers):
            writer.close()


def _append_json(log: LineLog, row: Row) -> None:
    """Appends a row as one line of strict JSON, with null for a number that is not finite."""
    strict = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }
    log.append(json.dumps(strict, allow_nan=False))
    log.flush()


class MonitorFile:
    """Writes a row for each game, in the format of Stable-Baselines3's `Monitor`.

    A file that already has a header keeps its columns, even if the games now report other stats.
    """

    def __init__(
        self, path: Path, state: dict[str, Any] | None, env_name: str, labels: tuple[str, ...]
    ) -> None:
        self._stat_names = [_spreadsheet_safe(label) for label in labels]
        self.log = LineLog(path, state)
        if self.log.lines < 2:  # The comment and the header take two lines.
            self.log.close()
            self.log = LineLog(path)
            self.log.append("#" + json.dumps({"t_start": time.time(), "env_id": env_name}))
            self.log.append(_csv_line(["r", "l", "t", *self._stat_names]))
        self.log.flush()
        with writing(path), path.open(encoding="utf-8", errors="replace") as file:
            file.readline()
            header = next(csv.reader([file.readline()]))
        self._stat_columns = header[3:]

    def append(
        self, scores: list[float], lengths: list[int], seconds: float, stats: np.ndarray
    ) -> None:
        """Appends games that ended together. It works by columns, since there may be thousands."""
        rounded = np.array(scores)
        is_small = np.abs(rounded) < 1e9  # NumPy would round larger scores wrongly.
        rounded[is_small] = rounded[is_small].round(6)
        columns = [rounded.tolist(), lengths]
        reported = dict(zip(self._stat_names, stats.T.tolist(), strict=True))
        unreported = [math.nan] * len(scores)
        columns += [reported.get(name, unreported) for name in self._stat_columns]
        template = f"%r,%r,{round(seconds, 6)}" + ",%r" * len(self._stat_columns)
        self.log.append(*map(template.__mod__, zip(*columns, strict=True)))


def _spreadsheet_safe(name: str) -> str:
    """Puts a `'` before a name that a spreadsheet would run as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def _csv_line(cells: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(cells)
    return line.getvalue()


class TensorBoard(Writer):
    """Writes each row's numbers as scalars, to a new event file in `folder`.

    It uses TensorBoard's `RecordWriter` directly. `SummaryWriter` calls that from a thread, where
    a full disk would give a traceback in place of our message.
    """

    def __init__(self, folder: Path, settings: dict[str, Any], first_step: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        with writing(self._path):
            self._records = RecordWriter(self._path.open("wb"))
        self._add_event(file_version="brain.Event:2")
        # This makes TensorBoard hide what the run logged from `first_step` on before a resume.
        self._add_event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        # The lines are indented, so that Markdown shows a user's text as it is.
        text = "\n".join(f"    {name} = {json.dumps(value)}" for name, value in settings.items())
        self._add_event(step=first_step, summary=text_pb("settings", text))

    def write(self, step: int, metrics: Row) -> None:
        values = [
            Summary.Value(tag=name, simple_value=value) for name, value in scalars(metrics).items()
        ]
        self._add_event(step=step, summary=Summary(value=values))

    def close(self) -> None:
        with suppress(OSError):
            self._records.close()

    def _add_event(self, **fields: Any) -> None:
        with writing(self._path):
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._records.flush()
