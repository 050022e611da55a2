"""Tells the user what is going on, on stderr or in a notebook's cell.

Rich draws all that is not plain text. It is imported only then, so a piped run never waits for it.
"""

import math
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import IO, TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

SECONDS_BETWEEN_DRAWS = 0.5
BAR_WIDTH = 30


@dataclass(frozen=True)
class Style:
    """How messages are shown at present."""

    quiet: bool = False
    is_command: bool = False  # The user typed flags, and not Python.
    spell: Callable[[str], str] = str  # Rewrites the flags that a message names.


_style = Style()


def current_style() -> Style:
    return _style


@contextmanager
def styled(**changes: Any) -> Iterator[None]:
    """Changes fields of the `Style` for the block."""
    global _style
    before, _style = _style, replace(_style, **changes)
    try:
        yield
    finally:
        _style = before


def quietly(quiet: bool) -> AbstractContextManager[None]:
    """Leaves routine messages and progress out of the block, if `quiet`."""
    return styled(quiet=quiet or _style.quiet)


def log_info(message: str) -> None:
    """Prints a message that the user must not miss, so even --quiet shows it."""
    stream = sys.stdout if notebook() else sys.stderr  # A notebook paints stderr as an error.
    if stream is not None:
        with suppress(OSError):
            stream.write(f"{_style.spell(message)}\n")
            stream.flush()


def log_progress(message: str) -> None:
    """Prints a routine message, which --quiet leaves out."""
    if not _style.quiet:
        log_info(message)


def is_terminal(stream: IO[str] | None) -> bool:
    return bool(getattr(stream, "isatty", bool)())  # A user's own stream may lack the method.


def notebook() -> Any:
    """Returns IPython's shell if this process is a notebook's kernel, and otherwise None."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    is_spyder = "spyder_kernels" in sys.modules  # Its console has a kernel, but shows no HTML.
    return shell if hasattr(shell, "kernel") and not is_spyder else None


def rich_console(*, stderr: bool) -> "Console":
    """Returns a console that takes no text for markup."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class CellOutput:
    """An output of a notebook's cell, which can be replaced. It needs no widgets."""

    _handle: Any = None

    def show(self, content: object, **options: Any) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(content, display_id=True, **options)
        else:
            self._handle.update(content, **options)


class LiveDisplay:
    """A few lines that are drawn anew in place. On a terminal, they stay below all that is printed.

    Nothing is shown in a pipe, under --quiet, or while another display is open.
    """

    _is_taken = False

    def __init__(self, *, wanted: bool = True) -> None:
        can_show = notebook() or is_terminal(sys.stderr)
        self.is_shown = bool(wanted and can_show and not (_style.quiet or LiveDisplay._is_taken))
        self._drawn_at = -math.inf
        self._cell, self._live = CellOutput(), None
        LiveDisplay._is_taken |= self.is_shown
        if self.is_shown and not notebook():
            from rich.live import Live

            console = rich_console(stderr=True)
            console.soft_wrap = True  # A command that we print must stay one line, to be copied.
            self._live = Live(
                console=console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=is_terminal(sys.stdout),
            )
            self._live.start()
            console.show_cursor()  # Or a kill would leave the shell without one.

    def is_due(self) -> bool:
        return self.is_shown and time.monotonic() - self._drawn_at >= SECONDS_BETWEEN_DRAWS

    def draw(self, content: "RenderableType") -> None:
        self._drawn_at = time.monotonic()
        if self._live:
            with suppress(OSError):  # The terminal may have been closed.
                self._live.update(content, refresh=True)
        elif self.is_shown:
            self._cell.show(content)

    def close(self, *, keep_in_notebook: bool = False) -> None:
        if not self.is_shown:
            return
        self.is_shown = LiveDisplay._is_taken = False
        if self._live:
            with suppress(OSError):
                self._live.stop()
        elif not keep_in_notebook:
            self._cell.show({"text/plain": ""}, raw=True)


def grid(*rows: "list[RenderableType]") -> "RenderableType":
    """Lays rows of cells out, one line each. What is too wide for the screen is cut short."""
    from rich.table import Column, Table
    from rich.text import Text

    lines = Table.grid()
    for row in rows:
        line = Table.grid(*(Column(no_wrap=True) for _ in row), padding=(0, 1))
        line.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
        lines.add_row(line)
    return lines


def bar(share: float) -> "RenderableType":
    from rich.progress_bar import ProgressBar

    return ProgressBar(1, share, BAR_WIDTH, style="grey50", complete_style="blue")


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(min(seconds, 1e12))))


class CountingBar:
    """Shows how many of `total` units are done, inside a `with` block."""

    def __init__(self, total: int, unit: str) -> None:
        self._total, self._unit, self.done = total, unit, 0

    def __enter__(self) -> Self:
        self._display, self._began = LiveDisplay(), time.monotonic()
        return self

    def __exit__(self, *exception: object) -> None:
        self._display.close()

    def advance(self, count: int) -> None:
        self.done += count
        if self._display.is_due():
            spent = duration(time.monotonic() - self._began)
            words = f"{self.done:,} of {self._total:,} {self._unit} in {spent}"
            self._display.draw(grid([bar(self.done / max(self._total, 1)), words]))


def shell_words(words: Iterable[str]) -> str:
    """Returns the words as text to paste into this system's shell."""
    if sys.platform == "win32":
        return " ".join(map(_for_cmd, words))
    return shlex.join(words)


def _for_cmd(word: str) -> str:
    """`list2cmdline` quotes for the program alone, and cmd.exe would act on the signs first."""
    quoted = subprocess.list2cmdline([word])
    if not re.search(r"[&|<>^%]", word):
        return quoted
    return re.sub(r'[&|<>^%"]', r"^\g<0>", quoted)


def counted(count: int, noun: str) -> str:
    """Returns such words as "1 rank" or "2 ranks"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
