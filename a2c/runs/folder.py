"""The run folder: the names of its files, and the lock that keeps other runs out."""

import filecmp
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout

from a2c.errors import UsageError
from a2c.migrations import FORMAT_VERSION, VERSION_KEY
from a2c.runs.atomic import duplicate, write_atomically, write_json, writing
from a2c.runtime.terminal import log_info
from a2c.settings.config import Config, PathLike, saved_settings

DEFAULT_PARENT = Path("results", "runs")
# progress.jsonl and evaluations.jsonl begin in the first way, and monitor.csv in the second.
LOG_BEGINNINGS = (b'{"update"', b'#{"t_start"')


class RunFolder:
    """The paths of one run's files. docs/runs.md says what each holds.

    They are absolute, so an environment that changes the working directory moves nothing.
    """

    def __init__(self, path: Path) -> None:
        self._locate(path.absolute())
        self._locks: ExitStack | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_locks": None}  # The other ranks get the paths alone.

    def _locate(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.history = path / "history.json"
        self.progress = path / "progress.jsonl"
        self.monitor = path / "monitor.csv"
        self.evaluations = path / "evaluations.jsonl"
        self.result = path / "result.json"
        self.target = path / "target.json"
        self.logs = self.progress, self.monitor, self.evaluations
        self.latest = path / "checkpoints" / "latest.pt"
        self.previous = path / "checkpoints" / "previous.pt"
        self.best = path / "checkpoints" / "best.pt"
        self.agent = path / "checkpoints" / "agent.pt"
        self.checkpoints = self.latest, self.previous, self.best, self.agent
        # A folder from `export` has these in place of the checkpoints.
        self.exported = path / "agent.pt"
        self.manifest = path / "a2c-export.json"

    @classmethod
    def holding(cls, run: Path) -> "RunFolder | None":
        """Returns the folder that `run` names or is a checkpoint of, or None for a lone file."""
        if run.is_dir():
            return cls(run)
        parent = run.absolute().parent
        folder = cls(parent.parent)
        return folder if parent.name == "checkpoints" and folder.config.exists() else None

    @classmethod
    def make_new(cls, parent: Path, name: str) -> "RunFolder":
        """Makes an empty folder in `parent`, named for `name` and the time."""
        name = re.sub(r"[^\w.-]+", "_", name)[-80:]
        stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
        path = parent / stem
        attempt = 1
        with _usable(path):
            parent.mkdir(parents=True, exist_ok=True)
            while True:
                with suppress(FileExistsError):
                    path.mkdir()
                    return cls(path)
                attempt += 1
                path = parent / f"{stem}-{attempt}"

    def holds_run(self) -> bool:
        """Returns whether the folder has any of a run's settings, logs or checkpoints."""
        with _usable(self.path):
            return any(file.exists() for file in (self.config, *self.logs, *self.checkpoints))

    def has_checkpoint(self) -> bool:
        """Returns whether any of a run's checkpoints exists, intact or not."""
        return any(file.exists() for file in self.checkpoints)

    def is_export(self) -> bool:
        """Returns whether `export` wrote this folder, which holds an agent but cannot resume."""
        return os.path.isfile(self.manifest) and not self.has_checkpoint()

    def loose_checkpoints(self) -> list[Path]:
        """Returns the folder's .pt files that a run would not have put there, such as downloads."""
        found = {*self.path.glob("*.pt"), *self.latest.parent.glob("*.pt")}
        return sorted(found - set(self.checkpoints))

    def keep_copy(self, file: Path, update: int) -> None:
        """Gives a checkpoint a second name, which no save replaces."""
        copy = file.with_name(f"{file.stem}-update-{update}.pt")
        while copy.exists() and not filecmp.cmp(file, copy, shallow=False):
            copy = copy.with_stem(f"{copy.stem}-again")
        duplicate(file, copy)
        log_info(f"{file.name} is kept as {copy.name}, since this launch may replace it.")

    def never_trained(self) -> bool:
        """Returns whether the run was killed while it started, before its first checkpoint."""
        logged = self.progress.exists() and self.progress.stat().st_size > 0
        return not (logged or self.has_checkpoint() or any(self.latest.parent.glob("*.damaged")))

    @contextmanager
    def claimed(self, by: str = "run") -> Iterator[None]:
        """Makes the folder and locks it. The system frees the lock if the process is killed."""
        with ExitStack() as self._locks:
            self._lock(by)
            yield

    def follow(self) -> bool:
        """Finds a claimed folder that has been renamed or moved, so that its run goes on there.

        Returns whether the folder was deleted, in which case an empty folder takes its place.
        """
        if self._locks is None or self._is_our_lock(self.path / ".lock"):
            return False
        # The lock is an open file, so the system knows where it is now.
        open_files = [Path(file.path) for file in psutil.Process().open_files()]
        for file in open_files:
            if self._is_our_lock(file):
                self._locate(file.parent)
                log_info(f"The run folder has moved to {self.path}.")
                return False
        logs = {_identity(log) for log in self.logs if log.exists()}
        if any(_identity(file) in logs for file in open_files):  # Only the lock was deleted.
            self._lock()
            return False
        if self.holds_run():  # Another run has taken the path.
            self._locate(self.make_new(self.path.parent, self.path.name).path)
        self._lock()
        return True

    def write_config(self, config: Config) -> None:
        """Writes config.json, and makes the folder for the checkpoints."""
        with _usable(self.path):
            self.latest.parent.mkdir(exist_ok=True)
        write_versioned(self.config, saved_settings(config))

    def set_aside(self, file: Path) -> None:
        """Renames a damaged checkpoint, if there is one, so that no save replaces it."""
        if file.exists():
            aside = file.with_name(f"{file.name}.{datetime.now():%Y%m%d-%H%M%S-%f}.damaged")
            with writing(aside):
                file.rename(aside)
            log_info(f"The damaged {file.name} has been set aside as {aside.name}.")

    def _lock(self, by: str = "run") -> None:
        assert self._locks is not None
        file = self.path / ".lock"
        with _usable(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            # Locking empties the file, so it must not be a link to someone's data.
            if file.is_symlink() or (file.exists() and file.stat().st_size):
                file.unlink()
            try:
                self._locks.enter_context(FileLock(file, blocking=False))
            except Timeout:
                raise UsageError(
                    f"another {by} is using {self.path}. Stop it, or choose another --log-dir."
                ) from None
        self._lock_identity = _identity(file)

    def _is_our_lock(self, file: Path) -> bool:
        return _identity(file) == self._lock_identity


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    """Writes config.json or history.json, with the version of its format."""
    write_json(path, {VERSION_KEY: FORMAT_VERSION} | content)


def as_path(given: PathLike) -> Path:
    """Returns a path that the user gave, with `~` expanded."""
    return Path(os.path.expanduser(given))  # A shell leaves `~` alone in --flag=~ and in files.


def replace_links(folder: RunFolder) -> None:
    """Replaces each link that a run would write through: its logs and its subfolders.

    All other files are replaced whole when they are written, which leaves a link's target alone.
    """
    for log in folder.logs:
        if log.is_symlink() or (log.exists() and (log.stat().st_nlink > 1 or not log.is_file())):
            copy_log(log, log)
    tracker_files = folder.path / "wandb"
    if tracker_files.is_symlink():
        with writing(tracker_files):
            tracker_files.unlink()  # wandb makes the folder again.
    link = folder.latest.parent
    if link.is_symlink():
        copies = link.with_name(".checkpoints.partial")
        with writing(link):
            shutil.rmtree(copies, ignore_errors=True)
            copies.mkdir()
            for file in filter(Path.is_file, folder.checkpoints):
                shutil.copyfile(file, copies / file.name)
            link.unlink()
            copies.rename(link)
        log_info(f"{link} was a link. It is now a folder, with copies of the checkpoints.")


def copy_log(source: Path, path: Path) -> None:
    """Copies a run's log to `path`. If `source` is any other file, `path` becomes empty."""
    content = b""
    with writing(path):
        if source.is_file():
            with source.open("rb") as file:
                beginning = file.read(64)
                if beginning.startswith(LOG_BEGINNINGS):
                    content = beginning + file.read()
    write_atomically(path, content)


def _identity(file: Path) -> tuple[int, int] | None:
    """Returns what stays the same when a file is renamed, or None if there is no such file."""
    with suppress(OSError):
        status = file.stat()
        return status.st_dev, status.st_ino
    return None


@contextmanager
def _usable(path: Path) -> Iterator[None]:
    """Turns an `OSError` inside the block into a `UsageError` about the run folder."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot use {path} as the run folder: {error.strerror}. Choose another --log-dir."
        ) from None
