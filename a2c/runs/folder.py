"""The run folder: its files, its lock, and the ways of writing there that survive a crash."""

import filecmp
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import psutil
from filelock import FileLock, Timeout

from a2c.errors import RunError, UsageError
from a2c.migrations import FORMAT_VERSION, VERSION_KEY
from a2c.runtime.terminal import log_info
from a2c.settings.config import Config, PathLike, saved_settings

DEFAULT_PARENT = Path("results", "runs")
# progress.jsonl and evaluations.jsonl begin in the first way, and monitor.csv in the second.
LOG_BEGINNINGS = (b'{"update"', b'#{"t_start"')
# Windows refuses to replace a file while another process, such as `eval`, is reading it.
SECONDS_FOR_A_READER = 10 if sys.platform == "win32" else 0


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
        self._lock = path / ".lock"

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
        stem = re.sub(r"[^\w.-]+", "_", name)[-80:] + f"-{datetime.now():%Y%m%d-%H%M%S}"
        path, attempt = parent / stem, 1
        with _usable(path):
            parent.mkdir(parents=True, exist_ok=True)
            while True:
                with suppress(FileExistsError):
                    path.mkdir()
                    return cls(path)
                attempt += 1
                path = parent / f"{stem}-{attempt}"

    def holds_run(self) -> bool:
        with _usable(self.path):
            return any(file.exists() for file in (self.config, *self.logs, *self.checkpoints))

    def has_checkpoint(self) -> bool:
        return any(file.exists() for file in self.checkpoints)

    def is_export(self) -> bool:
        return os.path.isfile(self.manifest) and not self.has_checkpoint()

    def loose_checkpoints(self) -> list[Path]:
        """Returns the folder's .pt files that a run would not have put there, such as downloads."""
        found = {*self.path.glob("*.pt"), *self.latest.parent.glob("*.pt")}
        return sorted(found - set(self.checkpoints))

    def never_trained(self) -> bool:
        """Returns whether the run was killed while it started, before its first checkpoint."""
        logged = self.progress.exists() and self.progress.stat().st_size > 0
        return not (logged or self.has_checkpoint() or any(self.latest.parent.glob("*.damaged")))

    @contextmanager
    def claimed(self, by: str = "run") -> Iterator[None]:
        """Makes the folder and locks it. The system frees the lock if the process is killed."""
        with ExitStack() as self._locks:
            self._take_lock(by)
            yield

    def follow(self) -> bool:
        """Finds a claimed folder that has been renamed, by its open lock, so the run goes on there.

        If the folder was deleted, an empty one takes its place, and the result is true.
        """
        if self._locks is None or _inode(self._lock) == self._lock_inode:
            return False
        open_files = {
            _inode(each.fd): Path(each.path)
            for each in psutil.Process().open_files()
            if _inode(each.fd) == _inode(Path(each.path))  # A deleted file keeps its old path.
        }
        if self._lock_inode in open_files:
            self._locate(open_files[self._lock_inode].parent)
            log_info(f"The run folder has moved to {self.path}.")
            return False
        was_deleted = not (self.progress.exists() and _inode(self.progress) in open_files)
        if was_deleted and self.holds_run():  # Another run has taken its path.
            self._locate(self.make_new(self.path.parent, self.path.name).path)
        self._take_lock("run")
        return was_deleted

    def _take_lock(self, by: str) -> None:
        assert self._locks is not None
        with _usable(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            # Locking empties the file, so it must not be a link to someone's data.
            if self._lock.is_symlink() or (self._lock.exists() and self._lock.stat().st_size):
                self._lock.unlink()
            try:
                self._locks.enter_context(FileLock(self._lock, blocking=False))
            except Timeout:
                raise UsageError(
                    f"another {by} is using {self.path}. Stop it, or choose another --log-dir."
                ) from None
        self._lock_inode = _inode(self._lock)

    def write_config(self, config: Config) -> None:
        write_versioned(self.config, saved_settings(config))

    def keep_copy(self, file: Path, update: int) -> None:
        """Gives a checkpoint a second name, which no save replaces."""
        copy = file.with_name(f"{file.stem}-update-{update}.pt")
        while copy.exists() and not filecmp.cmp(file, copy, shallow=False):
            copy = copy.with_stem(f"{copy.stem}-again")
        duplicate(file, copy)
        log_info(f"{file.name} is kept as {copy.name}, since this launch may replace it.")

    def set_aside(self, file: Path) -> None:
        """Renames a damaged checkpoint, if there is one, so that no save replaces it."""
        if file.exists():
            aside = file.with_name(f"{file.name}.{datetime.now():%Y%m%d-%H%M%S-%f}.damaged")
            with writing(aside):
                file.rename(aside)
            log_info(f"The damaged {file.name} has been set aside as {aside.name}.")


def as_path(given: PathLike) -> Path:
    return Path(os.path.expanduser(given))  # A shell leaves `~` alone in --flag=~ and in files.


def replace_links(folder: RunFolder) -> None:
    """Replaces each log that is a link by a copy, and refuses a subfolder that is a link.

    All other files are replaced whole when they are written, which leaves a link's target alone.
    """
    for path in (folder.latest.parent, folder.path / "wandb"):
        if path.is_symlink():
            raise UsageError(f"{path} is a link. Put a copy in its place, or use a new --log-dir.")
    for log in folder.logs:
        if log.is_symlink() or (log.exists() and (log.stat().st_nlink > 1 or not log.is_file())):
            copy_log(log, log)


def copy_log(source: Path, path: Path) -> None:
    """Leaves `path` empty if `source` is no log, such as a stranger's link to a private file."""
    with open_atomically(path) as copy:
        if source.is_file():
            with source.open("rb") as file:
                if file.peek().startswith(LOG_BEGINNINGS):
                    shutil.copyfileobj(file, copy)


@contextmanager
def _usable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot use {path} as the run folder: {error.strerror}. Choose another --log-dir."
        ) from None


# Writing files


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an `OSError` inside the block, such as a full disk, into a `RunError`."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}. Any earlier checkpoint is intact."
        ) from error


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    with open_atomically(path) as file:
        file.write(content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(content, indent=2).encode() + b"\n")


def write_versioned(path: Path, content: dict[str, Any]) -> None:
    write_json(path, {VERSION_KEY: FORMAT_VERSION} | content)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Gives a file to write. After a crash, `path` is either the old file or the whole new one."""
    with _replacing(path) as draft, draft.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())  # Otherwise a power cut could leave the new name with no data.


def duplicate(source: Path, path: Path) -> None:
    """Gives the contents of `source` a second name, which keeps them once it is replaced."""
    with _replacing(path) as draft:
        try:
            draft.hardlink_to(source)
        except OSError:  # FAT and many network drives have no links.
            shutil.copyfile(source, draft)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    # The name is always the same, so drafts that kills leave behind never pile up.
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            path.parent.mkdir(exist_ok=True)
            draft.unlink(missing_ok=True)
            yield draft
            deadline = time.monotonic() + SECONDS_FOR_A_READER
            while time.monotonic() < deadline:
                with suppress(PermissionError):
                    os.replace(draft, path)
                    return
                time.sleep(0.05)
            os.replace(draft, path)
        finally:
            with suppress(OSError):
                draft.unlink()


class LineLog:
    """A file that lines are appended to. Its state is the count of its lines."""

    def __init__(
        self,
        path: Path,
        state: dict[str, Any] | None = None,
        *,
        spare: bool = False,
        is_later: Callable[[bytes], bool] = lambda line: False,
    ) -> None:
        """Keeps the lines that `state` counted, and drops later ones, which will be made again.

        With `spare`, one more line stays, uncounted, until `drop_spare` is called. `is_later` finds
        the later lines of a file that has lost its beginning, where the count cannot.
        """
        self._path = path
        self._last = state["last"] if state else ""
        counted = state["lines"] if state else 0
        self.lines = 0
        self._size_without_spare: int | None = None
        with writing(path):
            self._file = path.open("a+b")
            self._file.seek(0)
            size = 0
            for line in islice(self._file, counted):
                if line.endswith(b"\n") and not is_later(line):
                    self.lines += 1
                    size += len(line)
            self._file.seek(size)
            spare_line = self._file.readline() if spare else b""
            if spare_line.endswith(b"\n"):
                self._size_without_spare = size
                size += len(spare_line)
            self._file.truncate(size)
        if self.lines == counted - 1:  # A crash has cut off the last line that was counted.
            self.append(self._last)

    def drop_spare(self) -> None:
        if self._size_without_spare is not None:
            with writing(self._path):
                self._file.truncate(self._size_without_spare)
            self._size_without_spare = None

    def append(self, *lines: str) -> None:
        with writing(self._path):
            self._file.write("\n".join(lines).encode() + b"\n")
        self.lines += len(lines)
        self._last = lines[-1]

    def flush(self) -> None:
        with writing(self._path):
            self._file.flush()

    def state_dict(self) -> dict[str, Any]:
        """Puts the lines on disk first, so that no checkpoint counts lines that a crash lost."""
        self.flush()
        with writing(self._path):
            os.fsync(self._file.fileno())
        return {"lines": self.lines, "last": self._last}

    def close(self) -> None:
        with suppress(OSError):  # Whatever a checkpoint counts is on disk already.
            self._file.close()


def _inode(file: Path | int) -> tuple[int, int] | None:
    """Returns what stays the same when a file is renamed, or None if there is no such file."""
    with suppress(OSError):
        status = os.stat(file)
        return status.st_dev, status.st_ino
    return None
