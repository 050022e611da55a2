"""The ways in which an environment goes wrong, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Self


class EnvSetupError(ValueError):
    """The environment cannot be made as asked. The message is one line and names the fix."""


class EnvFailure(RuntimeError):
    """A running environment raised, died, hung or returned a non-finite number."""

    @classmethod
    def of(cls, name: str, culprits: Iterable[int], cause: str) -> Self:
        """Returns the failure of the environments numbered `culprits`. `cause` ends the text."""
        numbers = [str(index) for index in culprits]
        noun = "environment" if len(numbers) == 1 else "environments"
        return cls(f"{noun} {', '.join(numbers)} ({name}) {cause}")


class EnvInterrupted(EnvFailure):
    """A long call to an environment was given up, because the run has been asked to stop."""


def suggestion(typed: str, known: Iterable[str]) -> str:
    """Returns ` Did you mean X?` for the nearest known name, or nothing if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = get_close_matches(typed.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


def missing_extra(purpose: str, package: str, extra: str) -> str:
    """Returns the message for a package that one of this project's extras installs."""
    return (  # cmd.exe knows only double quotes.
        f"{purpose} needs {package}, which is not installed. Use uv run --extra {extra}, or in "
        f'the trainer\'s source folder, run: pip install ".[{extra}]"'
    )


def headline(warning: str) -> str:
    """Returns the text before a warning's first colon, which says what kind of warning it is."""
    return warning.partition(": ")[0]


def one_line(error: BaseException) -> str:
    """Returns an exception's type and message, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())
