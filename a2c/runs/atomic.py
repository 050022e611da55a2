"""Writes files so that a crash loses nothing: either atomically, or a line at a time."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from a2c.errors import RunError

# Windows refuses to replace a file while another process, such as `eval`, is reading it.
SECONDS_FOR_A_READER = 10 if sys.platform == "win32" else 0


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
    """Writes `content` to `path`. After a crash, the file is either the old or the new one."""
    with open_atomically(path) as file:
        file.write(content)


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Writes a JSON file for people to read, atomically."""
    write_atomically(path, json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """Gives a file to write, which takes the place of `path` if the block ends without an error."""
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
    """Gives the path of a draft, which becomes `path` if the block ends without an error."""
    # The name is always the same, so drafts that kills leave behind never pile up.
    draft = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            draft.unlink(missing_ok=True)
            yield draft
            _replace_patiently(draft, path)
        finally:
            with suppress(OSError):
                draft.unlink()


def _replace_patiently(draft: Path, path: Path) -> None:
    """Renames `draft` to `path`, and tries again while another process is reading `path`."""
    deadline = time.monotonic() + SECONDS_FOR_A_READER
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return os.replace(draft, path)
        time.sleep(0.05)
    return os.replace(draft, path)


class LineLog:
    """A file that lines are appended to. Its state is the count of its lines."""

    def __init__(
        self, path: Path, state: dict[str, Any] | None = None, *, spare: bool = False
    ) -> None:
        """Keeps the lines that `state` counted, and drops later ones, which will be made again.

        With `spare`, one more line stays, uncounted, until `drop_spare` is called.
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
                if line.endswith(b"\n"):
                    self.lines += 1
                    size += len(line)
            spare_line = self._file.readline() if spare else b""
            if spare_line.endswith(b"\n"):
                self._size_without_spare = size
                size += len(spare_line)
            self._file.truncate(size)
        if self.lines == counted - 1:  # A crash has cut off the last line that was counted.
            self.append(self._last)

    def drop_spare(self) -> None:
        """Removes the uncounted line that `spare` kept, if there is one."""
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
        with writing(self._path):
            self._file.flush()
            os.fsync(self._file.fileno())
        return {"lines": self.lines, "last": self._last}

    def close(self) -> None:
        with suppress(OSError):  # Whatever a checkpoint counts is on disk already.
            self._file.close()
