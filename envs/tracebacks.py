"""Describes an error that the user's code raised, so that their own line comes first."""

import sysconfig
import traceback
from pathlib import Path
from types import FrameType

from .errors import one_line

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def with_line(error: BaseException) -> str:
    """Returns the error on one line, and where the user's own code was when it was raised.

    If all the code is of installed packages, that is the innermost line which is not ours.
    """
    others = [each for each in traceback.walk_tb(error.__traceback__) if not _is_ours(each[0])]
    users = [each for each in others if not each[0].f_code.co_filename.startswith(LIBRARIES)]
    if not others:
        return one_line(error)
    frame, line = (users or others)[-1]
    return f"{one_line(error)} ({Path(frame.f_code.co_filename).name}, line {line})"


def with_traceback(error: BaseException) -> str:
    """Returns `with_line`, and then the traceback without the frames of ours that lead it."""
    first = error.__traceback__
    while first and first.tb_next and _is_ours(first.tb_frame):
        first = first.tb_next
    lines = traceback.format_exception(type(error), error, first)
    return f"{with_line(error)}\n{''.join(lines).rstrip()}"


def _is_ours(frame: FrameType) -> bool:
    """torch and contextlib count as ours, since they only stand between us and the user."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in ("a2c", "torch", "contextlib")
