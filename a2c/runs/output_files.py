"""Guards a command's output: checks its files before the work starts, and keeps stdout clean."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from importlib.util import find_spec
from pathlib import Path

from a2c.envs.errors import missing_extra
from a2c.errors import UsageError
from a2c.runs.folder import RunFolder, as_path
from a2c.settings.config import PathLike


def require(purpose: str, extra: str, *modules: str) -> None:
    """Raises a `UsageError` that names the `extra` to install, if any module is missing."""
    for module in modules:
        if not find_spec(module):
            raise UsageError(missing_extra(purpose, module, extra))


def output_path(given: PathLike, *suffixes: str) -> Path:
    """Returns a writable path with one of the `suffixes`, and makes its folder."""
    path = as_path(given).absolute()  # An environment may change the working directory.
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"{path} must end in {' or '.join(suffixes)}.")
    folder = RunFolder.holding(path.resolve())
    if path.is_dir() or (folder and path.resolve() in folder.checkpoints):
        raise UsageError(f"{path} is a folder or a run's own checkpoint. Choose another name.")
    if (
        beside := RunFolder(path.resolve().parent)
    ).monitor == path.resolve() and beside.config.exists():
        raise UsageError(f"{path} is a run's own log. Choose another name.")
    if beside.is_export() and beside.exported == path.resolve():
        raise UsageError(f"{path} is the agent of a model card. Export to the whole folder.")
    _check_holds_no_training_state(path)
    make_folder(path.parent)
    return path


def _check_holds_no_training_state(path: Path) -> None:
    """A checkpoint may be replaced only if it can be read, and is seen to hold none."""
    if not os.path.isfile(path):
        return
    try:
        with path.open("rb") as file:
            if file.read(2) != b"PK":  # torch's files are zip files.
                return
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Choose another name.") from None
    from a2c.runs import checkpoint  # Imports torch.

    with suppress(UsageError):
        if (saved := checkpoint.read_if_intact(path)) and saved.training is None:
            return
    raise UsageError(
        f"writing over {path} could lose its training state. Delete it, or choose another name."
    )


def figure_path(given: str) -> Path:
    """Returns a writable path for a figure, if matplotlib is there to draw one."""
    require("plot", "plot", "matplotlib")
    return output_path(given, ".png", ".svg", ".pdf")


def make_folder(path: Path) -> None:
    """Makes the folder if it is missing, and raises `UsageError` if it cannot be written in."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {path}: {error.strerror}.") from None
    if not os.access(path, os.W_OK):
        raise UsageError(f"cannot write in {path}. Choose another folder.")


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps whatever an environment prints, here or in a worker, out of the command's result."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
