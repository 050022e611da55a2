"""Shows a run as it trains: its log lines, a live display, and in a notebook its learning curve."""

import io
import math
import sys
import time
from array import array
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from a2c.metrics.episodes import format_score
from a2c.metrics.logger import Row, Writer
from a2c.metrics.timing import Progress
from a2c.runtime.terminal import (
    CellOutput,
    LiveDisplay,
    bar,
    current_style,
    duration,
    grid,
    is_terminal,
    log_info,
    notebook,
)

MAX_STATS_IN_A_LINE = 10  # The log files hold all of a game's stats.
SECONDS_BETWEEN_LINES = 5  # On a terminal. A pipe gets every line.
TREND_MARKS, TREND_WIDTH = "▁▂▃▄▅▆▇█", 20
CURVE_TIME_SHARE = 0.02  # Drawing a notebook's curve may take this much of a run's time.
MAX_CURVE_POINTS = 1000


class TargetProgress(NamedTuple):
    """How near training's games are to a target."""

    words: str  # Such as "a score of 18".
    share: float  # Of the way there, from 0 to 1.


class Console(Writer):
    """Prints the log line on stdout, with the keys `stats` and `extras` at its end.

    `news` returns what has happened since its last call, which is told only beside the display.
    """

    def __init__(
        self,
        progress: Progress,
        stats: tuple[str, ...],
        extras: tuple[str, ...],
        target: Callable[[], TargetProgress | None],
        news: Callable[[], list[str]],
        *,
        is_main: bool,
    ) -> None:
        self.reader_left = False  # This becomes true if stdout is closed, as `| head` does.
        self._progress, self._target, self._news = progress, target, news
        self._stats = stats[:MAX_STATS_IN_A_LINE]
        self._extras = self._stats + extras
        self._prints_lines = not (current_style().quiet or notebook())
        self._line_interval = SECONDS_BETWEEN_LINES if is_terminal(sys.stdout) else 0
        self._printed_at = -math.inf
        self._row: Row = {}
        self._steps, self._scores = array("d"), array("d")
        self._display = LiveDisplay(wanted=is_main)
        has_curve = self._display.is_shown and notebook() and find_spec("matplotlib")
        self._curve = _Curve() if has_curve else None
        if self._display.is_shown:
            news()  # What a resumed run had found before is no news.
            self._display.draw(grid([bar(progress.share_done()), "Starting"]))

    def write(self, step: int, row: Row) -> None:
        if self._prints_lines and time.monotonic() - self._printed_at >= self._line_interval:
            self._printed_at = time.monotonic()
            try:
                print(log_line(row, self._extras), flush=True)
            except OSError:
                self.reader_left = True
        if self._display.is_shown:
            self._row = row
            if row["mean_score"] is not None:
                self._steps.append(step)
                self._scores.append(row["mean_score"])
            if self._display.is_due():
                self._draw()

    def close(self) -> None:
        if self._display.is_shown and self._row:
            self._draw(is_last=True)
        self._display.close(keep_in_notebook=bool(self._row))

    def _draw(self, *, is_last: bool = False) -> None:
        row = self._row
        for news in self._news():
            log_info(f"By step {row['frames']:,}, {news}")
        score = f"Score {format_score(row['mean_score'], 1)} {trend(self._scores)}"
        if not self._scores:
            score = "No game has ended yet"
        stats = _named(row, self._stats).replace("mean ", "")
        speed = f"{row['frames']:,} steps in {duration(row['seconds'])}, {row['fps']:,.0f} a second"
        share, goal = self._goal()
        if self._line_interval or notebook():
            self._display.draw(grid([f"{score} {stats}"], [bar(share), goal], [speed]))
        else:  # `| tee` moves the cursor, and a taller display would then erase its lines.
            self._display.draw(grid([f"{score} {goal}, {row['fps']:,.0f} fps"]))
        if self._curve and self._scores and (is_last or self._curve.is_due()):
            self._curve.draw(self._steps, self._scores)

    def _goal(self) -> tuple[float, str]:
        """Returns the share of the run's goal that is reached, and words for it."""
        target = self._target()
        if target:  # Nobody can tell how long the rest of the way takes.
            return target.share, f"{target.share:.0%} of the way to {target.words}"
        share = self._progress.share_done()
        left = f", with {duration(self._progress.seconds_left())} left" if share < 1 else ""
        return share, f"{share:.0%}{left}"


def log_line(row: Row, extras: tuple[str, ...]) -> str:
    line = (
        f"Updates {row['update']}, num frames {row['frames']}, "
        f"mean clipped reward {row['mean_clipped_reward']:.5f}, "
        f"max clipped reward {row['max_clipped_reward']:.1f}, entropy {row['entropy']:.5f}, "
        f"value loss {row['value_loss']:.5f}, policy loss {row['policy_loss']:.5f}, "
        f"episodes {row['episodes']}, mean score {format_score(row['mean_score'], 1)}, "
        f"fps {row['fps']:.0f}"
    )
    return f"{line}, {_named(row, extras)}" if extras else line


def _named(row: Row, keys: tuple[str, ...]) -> str:
    return ", ".join(f"{key.replace('_', ' ')} {format_score(row[key], 2)}" for key in keys)


def trend(scores: "array[float]") -> str:
    """Returns a sparkline of the scores, from the first to the latest."""
    places = np.linspace(0, len(scores) - 1, min(len(scores), TREND_WIDTH))
    shown = np.array([scores[round(place)] for place in places])
    if not len(shown):
        return ""
    heights = (shown - shown.min()) / (np.ptp(shown) or 1) * (len(TREND_MARKS) - 1)
    return "".join(TREND_MARKS[round(height)] for height in np.nan_to_num(heights))


class _Curve:
    """The learning curve in a notebook's cell."""

    def __init__(self) -> None:
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter

        self._figure = Figure(figsize=(6, 2.6), dpi=100, layout="constrained")
        self._axes = self._figure.add_subplot(xlabel="agent steps", ylabel="mean score in training")
        self._axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        self._axes.grid(alpha=0.3)
        (self._line,) = self._axes.plot([], [], ".-", markevery=[-1])
        self._cell, self._due_at = CellOutput(), -math.inf

    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def draw(self, steps: "array[float]", scores: "array[float]") -> None:
        from IPython.display import Image

        began, stride = time.monotonic(), 1 + len(steps) // MAX_CURVE_POINTS
        self._line.set_data(steps[::-stride][::-1], scores[::-stride][::-1])
        self._axes.relim()
        self._axes.autoscale_view()
        picture = io.BytesIO()
        self._figure.savefig(picture, format="png")
        self._cell.show(Image(picture.getvalue()))
        self._due_at = began + (time.monotonic() - began) / CURVE_TIME_SHARE
