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
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Choose another name.")
    target = path.resolve()
    run = RunFolder.holding(target)
    if run and target in run.checkpoints:
        raise UsageError(f"{path} is a run's own checkpoint. Choose another name.")
    parent = RunFolder(target.parent)
    if target == parent.monitor and parent.config.exists():
        raise UsageError(f"{path} is a run's own log. Choose another name.")
    if target == parent.exported and parent.is_export():
        raise UsageError(f"{path} is the agent of a model card. Export to the whole folder.")
    if _may_hold_training_state(path):
        raise UsageError(
            f"writing over {path} could lose its training state. Delete it, or choose another name."
        )
    make_folder(path.parent)
    return path


def _may_hold_training_state(path: Path) -> bool:
    """Returns whether this is a checkpoint that has training state, or that cannot be read."""
    if not os.path.isfile(path):
        return False
    with suppress(OSError), path.open("rb") as file:
        if file.read(2) != b"PK":  # torch's files are zip files.
            return False
    from a2c.runs import checkpoint  # This imports torch, which is slow.

    try:
        saved = checkpoint.read_if_intact(path)
    except UsageError:
        return True
    return saved is None or saved.training is not None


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
    """Sends stdout to stderr, so that an environment's prints stay out of a command's result."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
