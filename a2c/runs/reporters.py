"""Reporters receive one row of metrics at each log step."""

import json
import math
import sys
from contextlib import suppress
from typing import Any, Protocol

from tqdm import tqdm

from a2c.runs.lines import LineLog

Row = dict[str, Any]


class Reporter(Protocol):
    def write(self, step: int, metrics: Row) -> None: ...
    def close(self) -> None: ...


def tell(message: str) -> None:
    """A note for the user, on stderr, above the progress bar."""
    with suppress(OSError):
        tqdm.write(message, file=sys.stderr)


def log_line(row: Row, extras: tuple[str, ...] = ()) -> str:
    def number(name: str, decimals: int) -> str:
        return "n/a" if row[name] is None else f"{row[name]:.{decimals}f}"

    return (
        f"Updates {row['update']}, num frames {row['frames']}, "
        f"mean clipped reward {row['mean_clipped_reward']:.5f}, "
        f"max clipped reward {row['max_clipped_reward']:.1f}, entropy {row['entropy']:.5f}, "
        f"value loss {row['value_loss']:.5f}, policy loss {row['policy_loss']:.5f}, "
        f"episodes {row['episodes']}, mean score {number('mean_score', 1)}, fps {row['fps']:.0f}"
    ) + "".join(f", {name.replace('_', ' ')} {number(name, 2)}" for name in extras)


class _Bar(tqdm):
    monitor_interval = 0  # No thread of its own, which would outlive the run.


class Console:
    """The log line on stdout, and a progress bar when stderr is a terminal."""

    def __init__(self, first_frame: int, last_frame: int, extras: tuple[str, ...]) -> None:
        self.reader_left = False
        self._extras = extras
        self._bar = None
        if sys.stderr is not None and sys.stderr.isatty():
            self._bar = _Bar(
                initial=first_frame,
                total=last_frame,
                unit=" steps",
                unit_scale=True,
                smoothing=0.05,
                dynamic_ncols=True,
                leave=False,
            )

    def write(self, step: int, metrics: Row) -> None:
        try:
            if self._bar is not None:
                self._bar.clear()
            print(log_line(metrics, self._extras), flush=True)
            if self._bar is not None:
                self._bar.update(step - self._bar.n)
                self._bar.refresh()
        except OSError:
            self.reader_left = True

    def close(self) -> None:
        if self._bar is not None:
            with suppress(OSError):
                self._bar.close()


class JsonLines:
    def __init__(self, log: LineLog) -> None:
        self._log = log

    def write(self, step: int, metrics: Row) -> None:
        strict = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in metrics.items()
        }
        self._log.append(json.dumps(strict, allow_nan=False))
        self._log.flush()

    def close(self) -> None:
        self._log.close()
