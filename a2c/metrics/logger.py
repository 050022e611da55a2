"""All of a run's logs, behind one object that can be written to, saved and wound back."""

import csv
import io
import json
import time
from contextlib import suppress
from operator import add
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
from a2c.metrics.writers import JsonLines, Listener, Row, Writer, evaluation_row, scalars
from a2c.rollouts.stats import Games
from a2c.runs.atomic import LineLog, open_atomically, writing
from a2c.runs.folder import RunFolder
from a2c.runs.result import last_row_of
from a2c.runtime.terminal import log_info


class Logger:
    """This base class logs nothing. The ranks other than 0 use it."""

    def open(self, state: dict[str, Any] | None, step: int = 0) -> None:
        """Starts the logs, or winds them back to the `state` of a checkpoint at `step`."""

    def add_writer(self, writer: Writer) -> None:
        """Sends each later row to `writer` too."""

    def add_listener(self, listener: Listener) -> None:
        """Sends each later row, game and evaluation to `listener`, once it has been logged."""

    def log_games(self, games: Games, seconds: float) -> None:
        """Logs games that finished after `seconds` of training."""

    def log_row(self, step: int, row: Row) -> None:
        """Logs the metrics of an update."""

    def drop_closing_row(self) -> None:
        """Drops the row that the last launch logged as it stopped, since training has gone on."""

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
        self._folder, self._settings, self._game_stats = folder, settings, stat_labels(game_stats)
        self._writers: list[Writer] = []
        self._dashboards: list[Writer] = []  # The writers that also get the evaluations.
        self._listeners: list[Listener] = []
        self._files: dict[str, LineLog] = {}

    def open(self, state: dict[str, Any] | None, step: int = 0) -> None:
        folder, files, state = self._folder, self._files, state or {}
        self._last_step = state.get("last_step", 0)
        is_closing_row = last_row_of(folder.progress).get("frames") == step
        files["progress"] = LineLog(folder.progress, state.get("progress"), spare=is_closing_row)
        columns = _csv_header(["r", "l", "t", *self._game_stats])
        _add_new_columns(folder.monitor, columns)
        files["monitor"] = LineLog(folder.monitor, state.get("monitor"))
        if files["monitor"].lines < 2:  # The header is that of Stable-Baselines3's Monitor.
            files["monitor"].close()
            monitor = files["monitor"] = LineLog(folder.monitor)
            header = {"t_start": time.time(), "env_id": self._settings["env_name"]}
            monitor.append("#" + json.dumps(header))
            monitor.append(columns)
        if self._settings["eval_interval"] or state.get("evaluations"):
            files["evaluations"] = LineLog(folder.evaluations, state.get("evaluations"))
        settings, first_step = self._settings, self._last_step + 1
        self._dashboards = [TensorBoard(folder.path, settings, first_step)]
        if settings["logger"]:
            self._dashboards.append(Trackers(folder, settings, first_step))
        self._writers += [JsonLines(files["progress"]), *self._dashboards]

    def add_writer(self, writer: Writer) -> None:
        self._writers.append(writer)

    def add_listener(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def log_games(self, games: Games, seconds: float) -> None:
        if not games:
            return
        scores = np.array(games.scores)
        is_small = np.abs(scores) < 1e9  # NumPy would round larger ones wrongly.
        scores[is_small] = scores[is_small].round(6)
        line = f"%r,%r,{round(seconds, 6)}" + ",%r" * len(self._game_stats)
        cells = zip(scores.tolist(), games.lengths, strict=True)
        numbers = np.array(games.stats)
        numbers[numbers == MISSING] = np.nan
        all_stats = list(map(tuple, numbers.tolist()))
        self._files["monitor"].append(*map(line.__mod__, map(add, cells, all_stats)))
        for listener in self._listeners:
            for game, values in zip(games, all_stats, strict=True) if listener.wants_games else ():
                stats = dict(zip(self._game_stats, values, strict=True))
                listener.write_game({"score": game.score} | stats | {"length": game.length})

    def log_row(self, step: int, row: Row) -> None:
        self._files["monitor"].flush()
        for writer in self._writers:
            writer.write(step, row)
        for listener in self._listeners:
            listener.write(step, row)
        self._last_step = step

    def drop_closing_row(self) -> None:
        self._files["progress"].drop_spare()

    def log_evaluation(self, step: int, row: Row, summary: str) -> None:
        JsonLines(self._files["evaluations"]).write(step, row)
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
        for writer in self._writers:
            writer.close()


class TensorBoard:
    """Writes each row's numbers as scalars, to a new event file in `folder`.

    `SummaryWriter` writes from a thread, where a full disk is a traceback and then a hang.
    """

    def __init__(self, folder: Path, settings: dict[str, Any], first_step: int) -> None:
        """TensorBoard will hide what earlier launches wrote from `first_step` on."""
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        with writing(self._path):
            self._records = RecordWriter(self._path.open("wb"))
        self._add(file_version="brain.Event:2")
        self._add(step=first_step, session_log=SessionLog(status=SessionLog.START))
        # Indented, so that Markdown shows a user's text as it is.
        text = "\n".join(f"    {name} = {json.dumps(value)}" for name, value in settings.items())
        self._add(step=first_step, summary=text_pb("settings", text))

    def write(self, step: int, metrics: Row) -> None:
        values = [Summary.Value(tag=k, simple_value=v) for k, v in scalars(metrics).items()]
        self._add(step=step, summary=Summary(value=values))

    def close(self) -> None:
        with suppress(OSError):
            self._records.close()

    def _add(self, **event: Any) -> None:
        with writing(self._path):
            self._records.write(Event(wall_time=time.time(), **event).SerializeToString())
            self._records.flush()


def _add_new_columns(monitor: Path, columns: str) -> None:
    """A game may report more than it did when its run began. Its earlier rows then get NaN."""
    with suppress(FileNotFoundError), monitor.open("rb") as old:
        comment, header = old.readline(), old.readline().rstrip()
        if header and (new := columns.encode()).startswith(header + b","):
            padding = b",nan" * new[len(header) :].count(b",") + b"\n"
            rows = [row[:-1] + padding for row in old if row.endswith(b"\n")]
            old.close()  # Windows cannot replace an open file.
            with open_atomically(monitor) as file:
                file.writelines([comment, new + b"\n", *rows])


def _csv_header(names: list[str]) -> str:
    """A spreadsheet would run a cell that begins like a formula, so such a cell gets a `'`."""
    line = io.StringIO()
    cells = [f"'{name}" if name.lstrip().startswith(tuple("=+-@")) else name for name in names]
    csv.writer(line, lineterminator="").writerow(cells)
    return line.getvalue()
