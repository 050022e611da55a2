"""Writers receive one row of metrics at each log step, and send it somewhere."""

import json
import math
from contextlib import suppress
from typing import Any, Protocol

from a2c.metrics.game_stats import format_score
from a2c.runs.atomic import LineLog
from a2c.runtime.terminal import progress_bar

Row = dict[str, Any]
MOST_STATS_IN_A_LINE = 10  # The logs hold all. Mario's 32 stages have 66.


class Writer(Protocol):
    """A destination for log rows. `step` counts agent steps."""

    def write(self, step: int, metrics: Row) -> None: ...
    def close(self) -> None: ...


class Listener(Protocol):
    """Hears of log rows, of finished games and of evaluations, as callbacks do."""

    def write(self, step: int, metrics: Row) -> None: ...
    def write_game(self, game: Row) -> None: ...
    def write_evaluation(self, row: Row) -> None: ...


def log_line(row: Row, extras: tuple[str, ...] = ()) -> str:
    """Returns the line that stdout gets for a row. `extras` are further keys to show."""

    def number(name: str, decimals: int) -> str:
        return format_score(row[name], decimals)

    return (
        f"Updates {row['update']}, num frames {row['frames']}, "
        f"mean clipped reward {row['mean_clipped_reward']:.5f}, "
        f"max clipped reward {row['max_clipped_reward']:.1f}, entropy {row['entropy']:.5f}, "
        f"value loss {row['value_loss']:.5f}, policy loss {row['policy_loss']:.5f}, "
        f"episodes {row['episodes']}, mean score {number('mean_score', 1)}, fps {row['fps']:.0f}"
    ) + "".join(f", {name.replace('_', ' ')} {number(name, 2)}" for name in extras)


class Console:
    """Prints the log line on stdout, and draws a progress bar on stderr."""

    def __init__(
        self, first_step: int, last_step: int, extras: tuple[str, ...], *, with_bar: bool
    ) -> None:
        self.reader_left = False
        self._extras = extras
        self._bar = progress_bar(last_step, "steps", first_step, wanted=with_bar)

    def write(self, step: int, metrics: Row) -> None:
        try:
            self._bar.clear()
            print(log_line(metrics, self._extras), flush=True)
            self._bar.update(step - self._bar.n)
            self._bar.refresh()
        except OSError:
            self.reader_left = True

    def close(self) -> None:
        with suppress(OSError):
            self._bar.close()


class JsonLines:
    """Appends each row as one line of strict JSON, with null for a non-finite number."""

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
