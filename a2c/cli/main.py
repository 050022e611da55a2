"""The entry point: runs a command, and turns its outcome into an exit status."""

import ctypes
import io
import os
import platform
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from a2c.distributed.communicator import RankInfo
from a2c.errors import OutOfMemory, RunError, UsageError, as_our_errors
from a2c.runtime.process import SIGNALLED, StopRequest
from a2c.runtime.terminal import log_info, quietly, styled

FAILED, BAD_USAGE = 1, 2
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MB = 2**20
# cmd.exe passes single quotes on, and Windows PowerShell drops the double ones inside them.
MISQUOTED = re.compile(r"""(--[\w-]+=)?'|[^"]*\{[^"]*:[^"]*$""")
HOW_TO_QUOTE = (
    r"""In cmd.exe, only double quotes count, so write JSON as "{\"key\": 1}". """
    r"""In Windows PowerShell, write '{\"key\": 1}'. A --config file needs no such quotes."""
)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command line, or `arguments` in its place, and returns the exit status.

    The status is 0 for success, 1 for a run that failed, 2 for bad usage, and 128 plus the
    signal's number when a signal stopped the command.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot hold every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Errors are printed inside this block, so that torchrun's SIGTERM cannot cut them off.
        with StopRequest() as stop, styled(is_command=True):
            status = _run(sys.argv[1:] if arguments is None else arguments, stop)
            return status or (SIGNALLED + stop.signal if stop.signal else 0)
    except KeyboardInterrupt:
        log_info("Left at once. The last checkpoint is intact.")
        return SIGNALLED + signal.SIGINT
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # A closed pipe, for which Python would print an error as it exits.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run(arguments: Sequence[str], stop: StopRequest) -> int:
    from a2c.cli.commands import COMMANDS, parse_command, parse_training_flags, program

    script, rank_info = Path(sys.argv[0]).name, RankInfo()
    short_name = f"python {script}" if script.endswith(".py") else script
    short_name = short_name.replace("__main__.py", "-m a2c")
    try:
        rank_info = RankInfo.from_environment()
        if arguments and arguments[0] in COMMANDS:
            values = parse_command(arguments[0], arguments[1:], short_name)
            tune_process()
            quiet = values.pop("quiet", False)
            with as_our_errors(), suppress(BrokenPipeError), quietly(quiet):
                resolve_name(COMMANDS[arguments[0]].function)(stop, **values)
        else:
            config = parse_training_flags(arguments, short_name)
            tune_process()
            from a2c.startup.launch import launch

            with quietly(config.quiet):
                launch(config, stop, program())
    except (UsageError, RunError) as error:
        if rank_info.local_rank == 0 or isinstance(error, OutOfMemory):  # Once on each machine.
            log_info(f"error: {error}")
            if sys.platform == "win32" and any(map(MISQUOTED.match, arguments)):
                log_info(HOW_TO_QUOTE)
        return BAD_USAGE if isinstance(error, UsageError) else FAILED
    return 0


def tune_process() -> None:
    """Call it before torch is imported. It affects the whole process, so `a2c.train` does not."""
    # By default, idle OpenMP threads spin for milliseconds while the workers need the cores.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
        os.environ.setdefault("KMP_BLOCKTIME", "1")
    # By default, glibc frees each update's activations and pays page faults to get them back.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        if not libc.mallopt(M_MMAP_THRESHOLD, 1024 * MB):
            libc.mallopt(M_MMAP_THRESHOLD, 32 * MB)
        libc.mallopt(M_TRIM_THRESHOLD, 1024 * MB)
