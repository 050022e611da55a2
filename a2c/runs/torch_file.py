"""Writes and reads torch's files. They hold only tensors and plain data, so none can run code."""

import io
import os
import pickle
import stat
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from a2c.envs.errors import one_line
from a2c.errors import OutOfMemory, UsageError, is_out_of_memory

ZIP_MAGIC = b"PK\x03\x04"
# torch says one of these about wrong bytes in a part of a zip file that has no checksum.
BAD_HEADER = ("invalid header", "unsupported multidisk")
# torch flags that each entry's name is UTF-8, and that its sizes follow its data.
TORCH_ZIP_FLAGS = 0x808
# What a file holds may be this many times its size, since it stores a repeated key only once.
MAX_EXPANSION = 20


class DamagedFile(UsageError):
    """The file's bytes differ from what was written, so an earlier save may take its place."""


class _FileReplaced(Exception):
    """A newer file took the path while it was being read."""


def save(content: Any, file: BinaryIO) -> None:
    """Writes `content` to an open file. It copies no tensor that it can write as it is."""
    plain = to_cpu(content, copy=False)
    try:
        torch.save(plain, file)
    except RuntimeError as error:
        # On a full disk, torch tries to finish the file, and its second error hides the first.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def to_bytes(content: Any) -> memoryview:
    """Returns the bytes of a file that holds `content`."""
    buffer = io.BytesIO()
    save(content, buffer)
    return buffer.getbuffer()


def to_cpu(value: Any, name: str = "checkpoint", *, copy: bool = True) -> Any:
    """Copies nested containers as plain data, with each tensor on the CPU in storage of its own.

    Without `copy`, a tensor is copied only if that is needed. Anything that could be saved only as
    a pickled object raises `UsageError`, whose message calls it by its path from `name`.
    """
    if value is None or type(value) in (bool, int, float, str, bytes):
        return value
    if isinstance(value, Tensor):
        if value.is_sparse:
            return value.detach().to("cpu", copy=True)
        is_view = value.nbytes != value.untyped_storage().nbytes() or not value.is_contiguous()
        layout = torch.contiguous_format
        return value.detach().to("cpu", memory_format=layout, copy=copy or is_view)
    if isinstance(value, Mapping):
        return {
            to_cpu(key, name): to_cpu(item, f"{name}.{key}", copy=copy)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [to_cpu(item, name, copy=copy) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic):
        return to_cpu(value.item(), name)
    # What is left may be of a subclass, as a member of an enum is.
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise UsageError(
        f"{name} holds a {type(value).__name__}, which cannot be saved. A checkpoint takes "
        "tensors, numbers, text, and lists, tuples and dicts of them."
    )


def non_finite_tensors(value: Any, name: str = "checkpoint") -> Iterator[str]:
    """Yields the name of each tensor in nested dicts and lists that holds NaN or an infinity."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in items:
            if isinstance(item, dict | list | Tensor):
                yield from non_finite_tensors(item, f"{name}.{key}")
    elif value.is_floating_point() and not (value * 0).sum().isfinite():  # inf * 0 is NaN.
        yield name


def load(path: Path, keep: Callable[[Any], Any] | None = None) -> tuple[Any, int]:
    """Returns what the file holds, and its size in bytes.

    With `keep`, only the tensors in `keep(contents)` are read into memory, and that is returned.
    Wrong bytes raise `DamagedFile`. No other failure does, since it says nothing of the file.
    """
    try:
        while True:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                size = status.st_size
                with _naming_file_if_out_of_memory(path, size):
                    _check_is_intact(file, path, size)
                    if keep is None:
                        return _unpickle(file, path, size), size
                    with suppress(_FileReplaced):
                        return _load_part(path, status, keep), size
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None


def _load_part(path: Path, checked: os.stat_result, keep: Callable[[Any], Any]) -> Any:
    """Maps the file into memory, and copies out what `keep` selects.

    torch maps a file by its name. A run may have given that name to its next save, so this raises
    `_FileReplaced` unless `path` is still the file that was `checked`.
    """
    try:
        return to_cpu(keep(_unpickle(path, path, checked.st_size)))
    finally:
        if not os.path.samestat(checked, path.stat()):
            raise _FileReplaced


def from_bytes(raw: bytes | memoryview, path: Path) -> Any:
    """Returns what the bytes of a file hold. `path` names the file in errors."""
    file = io.BytesIO(raw)
    _check_is_intact(file, path, len(raw))
    return _unpickle(file, path, len(raw))


@contextmanager
def _naming_file_if_out_of_memory(path: Path, size: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            f"out of memory while reading {path}, which holds {size / 2**20:,.0f} MB. Nothing has "
            "changed, so try again with more memory."
        ) from error


def _check_is_intact(file: BinaryIO, path: Path, size: int) -> None:
    """Raises `DamagedFile` if the bytes are wrong. torch itself never looks at the checksums."""
    if not ZIP_MAGIC.startswith(file.read(len(ZIP_MAGIC))):
        raise DamagedFile(f"{path} is not a checkpoint of this trainer.")
    try:
        archive = zipfile.ZipFile(file)
        entries = archive.infolist()
        is_intact = (
            sum(entry.file_size for entry in entries) <= size
            and all(_is_as_torch_writes(entry, size) for entry in entries)
            and archive.testzip() is None
        )
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError) as error:
        if isinstance(
            error.__context__, OSError
        ):  # zipfile also blames the file for a failed read.
            raise error.__context__ from None
        is_intact = False
    if not is_intact:
        raise DamagedFile(f"{path} is truncated or damaged. Copy it again, or use another.")
    file.seek(0)


def _is_as_torch_writes(entry: zipfile.ZipInfo, file_size: int) -> bool:
    return (
        entry.compress_type == zipfile.ZIP_STORED
        and entry.compress_size == entry.file_size
        and 0 <= entry.header_offset < file_size
        and not entry.flag_bits & ~TORCH_ZIP_FLAGS
        # torch would read an entry that is marked as a folder as garbage.
        and not entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY
    )


def _unpickle(source: BinaryIO | Path, path: Path, size: int) -> Any:
    foreign = f"{path} is not a checkpoint of this trainer"
    try:
        with warnings.catch_warnings(action="ignore"):
            is_mapped = isinstance(source, Path)
            content = torch.load(source, map_location="cpu", weights_only=True, mmap=is_mapped)
    except Exception as error:
        if isinstance(error, OSError) or is_out_of_memory(error):
            raise
        if isinstance(error, pickle.UnpicklingError):
            raise UsageError(f"{foreign}: it holds pickled objects, which are never run.") from None
        if any(words in str(error) for words in BAD_HEADER):
            raise DamagedFile(f"{path} is damaged. Copy it again, or use another.") from error
        raise UsageError(f"{foreign}, or it cannot be read ({one_line(error)}).") from error
    if _is_larger(content, MAX_EXPANSION * size):
        raise UsageError(f"{foreign}: it declares far more data than it holds.")
    return content


def _is_larger(content: Any, budget: int) -> bool:
    """Returns whether a copy of `content` would take more than `budget` bytes and items.

    A tensor with a stride of 0, or a list that repeats a list, is tiny until it is copied.
    """
    waiting = [content]
    while waiting and budget >= 0:
        value = waiting.pop()
        if isinstance(value, Tensor):
            budget -= (value._values() if value.is_sparse else value).nbytes
        elif isinstance(value, str | bytes):
            budget -= len(value)
        elif isinstance(value, dict | list | tuple | set):
            budget -= len(value)
            waiting += value
            if isinstance(value, dict):
                waiting += value.values()
    return budget < 0
