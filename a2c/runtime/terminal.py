"""Messages and progress bars for the user. Both go to stderr."""

import shlex
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

from tqdm import tqdm


def log_info(message: str) -> None:
    """Prints a message on stderr, above the progress bar."""
    with suppress(OSError):
        tqdm.write(message, file=sys.stderr)


def shell_words(words: Iterable[str]) -> str:
    """Returns the words as text to paste into this system's shell."""
    if sys.platform == "win32":
        return subprocess.list2cmdline(words)
    return shlex.join(words)


class _Bar(tqdm):
    monitor_interval = 0  # tqdm's monitoring thread would outlive the run.


def progress_bar(total: int, unit: str, initial: int = 0, *, wanted: bool = True) -> tqdm:
    """Returns a progress bar, which shows only when stderr is a terminal."""
    return _Bar(
        initial=initial,
        total=total,
        unit=f" {unit}",
        unit_scale=total >= 10_000,
        smoothing=0.05,
        dynamic_ncols=True,
        leave=False,
        disable=not wanted or sys.stderr is None or not sys.stderr.isatty(),
    )


def counted(count: int, noun: str) -> str:
    """Returns such words as "1 rank" or "2 ranks"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
