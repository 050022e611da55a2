"""Writes a run's log files, and passes each row on to dashboards, the terminal and callbacks.

A checkpoint holds the length of each log. A resume cuts the logs back to those lengths, so they
end up the same as in a run that never stopped.
"""

import csv
import io
import json
import math
import re
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from a2c.envs.actions import ActionFormat
from a2c.envs.game_stats import MISSING
from a2c.metrics.episodes import stat_labels
from a2c.rollouts.stats import GameResults
from a2c.runs.folder import LineLog, RunFolder, writing
from a2c.runs.result import last_row_of
from a2c.runtime.terminal import log_info, log_progress

Row = dict[str, Any]

MAX_ACTION_CURVES = 128  # More curves than this would drown the rest of a dashboard.
MAX_KL = 1.0  # PPO's KL divergence is usually about 0.01.


class Writer:
    """A destination for log rows."""

    def write(self, step: int, row: Row) -> None:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Listener(Protocol):
    """Receives log rows, finished games and evaluations, on behalf of the user's callbacks."""

    wants_games: bool

    def write(self, step: int, metrics: Row) -> None: ...
    def write_game(self, game: Row) -> None: ...
    def write_evaluation(self, row: Row) -> None: ...


class Logger:
    """The logger of the ranks other than 0, which logs nothing."""

    def open(self, state: dict[str, Any] | None, step: int = 0) -> None: ...
    def add_writer(self, writer: Writer) -> None: ...
    def add_listener(self, listener: Listener) -> None: ...
    def log_games(self, games: GameResults, seconds: float) -> None: ...
    def log_row(self, step: int, row: Row) -> None: ...
    def drop_closing_row(self) -> None: ...
    def log_evaluation(self, step: int, row: Row, summary: str) -> None: ...
    def close(self) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        return {}


class FolderLogger(Logger):
    """Writes progress.jsonl, monitor.csv and evaluations.jsonl. It touches no file until `open`."""

    def __init__(
        self, folder: RunFolder, settings: dict[str, Any], game_stats: tuple[str, ...]
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._stat_labels = stat_labels(game_stats)
        self._files: dict[str, LineLog] = {}
        self._dashboards: list[Any] = []  # They get the numbers of rows and of evaluations.
        self._writers: list[Writer] = []
        self._listeners: list[Listener] = []

    def open(self, state: dict[str, Any] | None, step: int = 0) -> None:
        """Starts the logs, or cuts them back to the `state` of a checkpoint at `step`."""
        from a2c.metrics.trackers import TensorBoard, Trackers  # TensorBoard is slow to import.

        folder, settings, files = self._folder, self._settings, self._files
        state = state or {}
        has_closing_row = last_row_of(folder.progress).get("frames") == step

        def is_later(line: bytes) -> bool:
            frames = re.search(rb'"frames": (\d+)', line)
            return frames is not None and int(frames[1]) > step

        files["progress"] = LineLog(
            folder.progress, state.get("progress"), spare=has_closing_row, is_later=is_later
        )
        files["monitor"] = self._open_monitor(state.get("monitor"))
        if settings["eval_interval"] or state.get("evaluations"):
            files["evaluations"] = LineLog(
                folder.evaluations, state.get("evaluations"), is_later=is_later
            )
        self._last_step = state.get("last_step", 0)
        self._dashboards.append(TensorBoard(folder.path, settings, self._last_step + 1))
        self._dashboards.append(Trackers(folder, settings))

    def _open_monitor(self, state: dict[str, Any] | None) -> LineLog:
        """Opens monitor.csv, in SB3's format. A resumed file keeps the columns that it has."""
        path = self._folder.monitor
        log = LineLog(path, state)
        if log.lines < 2:  # The comment and the header take two lines.
            log.close()
            log = LineLog(path)
            comment = json.dumps({"t_start": time.time(), "env_id": self._settings["env_name"]})
            header = io.StringIO()
            names = ["r", "l", "t", *map(_column_name, self._stat_labels)]
            csv.writer(header, lineterminator="").writerow(names)
            log.append(f"#{comment}", header.getvalue())
        log.flush()
        with writing(path), path.open(encoding="utf-8", errors="replace") as file:
            file.readline()
            self._stat_columns = next(csv.reader([file.readline()]))[3:]
        return log

    def add_writer(self, writer: Writer) -> None:
        self._writers.append(writer)

    def add_listener(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def log_games(self, games: GameResults, seconds: float) -> None:
        """Logs games that ended together. It works by columns, since there may be thousands."""
        if not games:
            return
        scores = np.array(games.scores)
        is_small = np.abs(scores) < 1e9  # NumPy would round larger scores wrongly.
        scores[is_small] = scores[is_small].round(6)
        stats = np.array(games.stats)  # [games, stats]
        stats[stats == MISSING] = np.nan
        reported = dict(zip(map(_column_name, self._stat_labels), stats.T.tolist(), strict=True))
        columns = [reported.get(name, [math.nan] * len(games)) for name in self._stat_columns]
        template = f"%r,%r,{round(seconds, 6)}" + ",%r" * len(columns)
        rows = zip(scores.tolist(), games.lengths, *columns, strict=True)
        self._files["monitor"].append(*map(template.__mod__, rows))

        for listener in self._listeners:
            if listener.wants_games:
                for game, values in zip(games, stats.tolist(), strict=True):
                    named = dict(zip(self._stat_labels, values, strict=True))
                    listener.write_game({"score": game.score, **named, "length": game.length})

    def log_row(self, step: int, row: Row) -> None:
        self._files["monitor"].flush()
        self._record("progress", step, row)
        for writer in self._writers:
            writer.write(step, row)
        for listener in self._listeners:
            listener.write(step, row)

    def drop_closing_row(self) -> None:
        """Drops the extra row that was logged when the run stopped, once training has gone on."""
        self._files["progress"].drop_spare()

    def log_evaluation(self, step: int, row: Row, summary: str) -> None:
        self._record("evaluations", step, row, prefix="eval/")
        log_progress(f"Evaluation at update {row['update']}: {summary}")
        for listener in self._listeners:
            listener.write_evaluation(row)

    def _record(self, file: str, step: int, row: Row, prefix: str = "") -> None:
        """Appends the row to a file as strict JSON, and sends its numbers to the dashboards."""
        strict = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in row.items()
        }
        self._files[file].append(json.dumps(strict, allow_nan=False))
        self._files[file].flush()
        self._last_step = step

        shares = row.get("action_shares", [])[:MAX_ACTION_CURVES]
        named = row | {f"actions/{action}": share for action, share in enumerate(shares)}
        numbers = {
            prefix + name: float(value)
            for name, value in named.items()
            if isinstance(value, int | float)
        }
        for dashboard in self._dashboards:
            dashboard.write(step, numbers)

    def state_dict(self) -> dict[str, Any]:
        files = {name: file.state_dict() for name, file in self._files.items()}
        return {"evaluations": None, **files, "last_step": self._last_step}

    def close(self) -> None:
        for each in (*self._files.values(), *self._dashboards, *self._writers):
            each.close()


def _column_name(label: str) -> str:
    """Puts a `'` before a label that a spreadsheet would run as a formula."""
    return f"'{label}" if label.lstrip().startswith(("=", "+", "-", "@")) else label


class RunawayWarning(Writer):
    """Warns once if an update of PPO moves the policy far more than clipping should allow."""

    _has_warned = False

    def write(self, step: int, row: Row) -> None:
        if not self._has_warned and row.get("approx_kl", 0) > MAX_KL:
            self._has_warned = True
            log_info(
                f"Warning: PPO's KL divergence has run away, to {row['approx_kl']:.2g} at "
                f"update {row['update']}. Unless the score rises, lower --lr or --ppo-epoch."
            )


class CollapseWarning(Writer):
    """Warns once if the policy has stopped exploring, since it can then no longer learn."""

    _has_warned = False

    def __init__(self, actions: ActionFormat, largest_reward: Callable[[], float]) -> None:
        self._actions = actions
        self._largest_reward = largest_reward

    def write(self, step: int, row: Row) -> None:
        if self._has_warned or row["entropy"] >= self._min_entropy(row["action_shares"]):
            return
        self._has_warned = True
        cure = "a lower --lr or a higher --entropy-coef"
        if self._largest_reward() >= 5:
            cure = f"--normalize-rewards, or else with {cure}"
        log_info(
            f"Warning: the policy has collapsed. Its entropy is {row['entropy']:.2g} at update "
            f"{row['update']}, so it has stopped exploring. Unless its score is already good, "
            f"start again with {cure}."
        )

    def _min_entropy(self, action_shares: list[float]) -> float:
        actions = self._actions
        if actions.reals:  # This is a Gaussian's entropy at a standard deviation of 0.001.
            return actions.reals * math.log(1e-3 * math.sqrt(2 * math.pi * math.e))
        if max(actions.nvec) == 1:  # There is nothing to choose.
            return -math.inf
        # A policy that has solved its task can have a low entropy too, but its actions vary.
        always_acts_alike = sum(share >= 0.99 for share in action_shares) == actions.width
        return 1e-2 if always_acts_alike else 1e-6
