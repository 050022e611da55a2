"""Writes and reads torch's files. They hold only tensors and plain data, so none can run code."""

import io
import os
import pickle
import stat
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from a2c.envs.errors import one_line
from a2c.errors import OutOfMemory, UsageError, is_out_of_memory

# torch says one of these about wrong bytes in a part of a zip file that has no checksum.
BAD_HEADER = ("invalid header", "unsupported multidisk")
# torch flags that each entry's name is UTF-8, and that its sizes follow its data.
TORCH_ZIP_FLAGS = 0x808
# What a file holds may be this many times its size, since it stores a repeated key only once.
MAX_EXPANSION = 20


class DamagedFile(UsageError):
    """The file's bytes differ from what was written, so an earlier save may take its place."""


def save(content: Any, file: BinaryIO) -> None:
    try:
        torch.save(to_cpu(content, copy=False), file)
    except RuntimeError as error:
        # On a full disk, torch tries to finish the file, and its second error hides the first.
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def to_bytes(content: Any) -> memoryview:
    buffer = io.BytesIO()
    save(content, buffer)
    return buffer.getbuffer()


def from_bytes(raw: bytes | memoryview, name_in_errors: Path) -> Any:
    return _read(io.BytesIO(raw), name_in_errors, len(raw))


def load(path: Path, keep: Callable[[Any], Any] | None = None) -> tuple[Any, int]:
    """Returns what the file holds, and its size in bytes.

    With `keep`, only the tensors in `keep(contents)` are read into memory, and that is returned.
    Wrong bytes raise `DamagedFile`. No other failure does, since it says nothing of the file.
    """
    try:
        while True:
            with path.open("rb") as file:
                status = os.fstat(file.fileno())
                # With `keep`, torch maps the file by its name. If a run has since given that name
                # to its next save, neither the contents nor an error hold, so we read again.
                try:
                    content = _read(file, path, status.st_size, keep)
                    if keep is None or os.path.samestat(status, path.stat()):
                        return content, status.st_size
                except UsageError:
                    if os.path.samestat(status, path.stat()):
                        raise
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None


def _read(file: BinaryIO, path: Path, size: int, keep: Callable[[Any], Any] | None = None) -> Any:
    foreign = f"{path} is not a checkpoint of this trainer"
    damaged = f"{path} is truncated or damaged, or is not a checkpoint. Copy it again."
    try:
        if not _is_intact(file, size):
            raise DamagedFile(damaged)
        file.seek(0)
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path if keep else file, "cpu", weights_only=True, mmap=bool(keep))
        if _is_larger(content, MAX_EXPANSION * size):
            raise UsageError(f"{foreign}: it declares far more data than it holds.")
        return to_cpu(keep(content)) if keep else content
    except Exception as error:
        if is_out_of_memory(error):
            raise OutOfMemory(
                f"out of memory while reading {path}, which holds {size / 2**20:,.0f} MB. Nothing "
                "has changed, so try again with more memory."
            ) from error
        if isinstance(error, UsageError | OSError):
            raise
        if isinstance(error, pickle.UnpicklingError):
            raise UsageError(f"{foreign}: it holds pickled objects, which are never run.") from None
        if any(words in str(error) for words in BAD_HEADER):
            raise DamagedFile(damaged) from error
        raise UsageError(f"{foreign}, or it cannot be read ({one_line(error)}).") from error


def _is_intact(file: BinaryIO, size: int) -> bool:
    """Checks the zip file's layout and its checksums, which torch itself never looks at."""
    if file.read(4) != b"PK\x03\x04":
        return False
    try:
        archive = zipfile.ZipFile(file)
        entries = archive.infolist()
        is_as_torch_writes = all(
            entry.compress_type == zipfile.ZIP_STORED
            and entry.compress_size == entry.file_size
            and 0 <= entry.header_offset < size
            and not entry.flag_bits & ~TORCH_ZIP_FLAGS
            # torch would read an entry that is marked as a folder as garbage.
            and not entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY
            for entry in entries
        )
        fits = sum(entry.file_size for entry in entries) <= size
        return is_as_torch_writes and fits and archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError) as error:
        if isinstance(error.__context__, OSError):  # zipfile blames the file for a failed read.
            raise error.__context__ from None
        return False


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


# Plain data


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
        return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=copy or is_view)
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


def tagged(value: Any) -> Any:
    """Turns each tuple, set, array and NumPy number into a pair, of its type and its contents."""
    if isinstance(value, np.ndarray | np.generic):
        tag = "array" if isinstance(value, np.ndarray) else "number"
        return tag, torch.from_numpy(np.array(value, order="C"))
    if isinstance(value, tuple | set | bytes):
        return type(value).__name__, tuple(map(tagged, value))
    if isinstance(value, Tensor):
        return "tensor", value  # `non_finite_tensors` skips pairs, so this may hold infinities.
    if isinstance(value, dict):
        return {tagged(_as_key(key)): tagged(item) for key, item in value.items()}
    return list(map(tagged, value)) if isinstance(value, list) else value


def _as_key(key: Any) -> Any:
    """Turns the NumPy numbers in a key into Python's, which find the same entry of a dict."""
    if isinstance(key, tuple):
        return tuple(map(_as_key, key))
    return key.item() if isinstance(key, np.generic) else key


def untagged(value: Any) -> Any:
    match value:
        case list():
            return list(map(untagged, value))
        case dict():
            return {untagged(key): untagged(item) for key, item in value.items()}
        case ("array", tensor):
            return tensor.numpy()
        case ("number", tensor):
            return tensor.numpy()[()]
        case ("tensor", tensor):
            return tensor
        case (container, items):
            return {"tuple": tuple, "set": set, "bytes": bytes}[container](map(untagged, items))
    return value
