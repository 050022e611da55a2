"""What differs between platforms, and marks for the tests that one cannot run."""

import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from a2c.envs.retro import retro_module_name, why_no_retro

WINDOWS = sys.platform == "win32"
# On Windows, `os.kill` ends a process at once, and makes the number its exit status.
KILL = 9
KILLED = KILL if WINDOWS else -KILL


def peak_memory():
    """The most bytes that this process has held."""
    if WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _can_link():
    with TemporaryDirectory() as folder, suppress(OSError):
        (link := Path(folder, "link")).symlink_to("target")
        return link.is_symlink()
    return False


def not_on_windows(reason):
    return pytest.mark.skipif(WINDOWS, reason=reason)


def only_on_linux(reason):
    return pytest.mark.skipif(sys.platform != "linux", reason=reason)


NEEDS_RETRO = pytest.mark.skipif(
    not retro_module_name(), reason=why_no_retro() or "stable-retro is not installed"
)
NEEDS_SYMLINKS = pytest.mark.skipif(
    not _can_link(), reason="Wine makes no symbolic links, nor does Windows for every user"
)
MOVES_OPEN_FILES = not_on_windows("Windows lets nobody move or delete an open file")
NEEDS_RANKS = not_on_windows("torch for Windows lacks libuv, through which ranks find each other")
NEEDS_SIGNALS = not_on_windows("Windows can send a process no signal but Ctrl-C")
NEEDS_ALARM = not_on_windows("Windows has no SIGALRM, to break into a call in our own process")
NEEDS_PRLIMIT = only_on_linux("only Linux can limit the file size of a running process")
