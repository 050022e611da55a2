"""Writes and reads torch's files, holding only tensors and plain data, so that none runs code."""

import io
import pickle
import stat
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from a2c.errors import UsageError

ZIP_MAGIC = b"PK\x03\x04"
# What a file holds may be this many times its size, since it stores a repeated key only once.
MOST_EXPANSION = 20


class DamagedFile(UsageError):
    """The file's bytes are not those that were written, so an earlier one may take its place."""


def save(content: Any, file: BinaryIO) -> None:
    """Writes `content` to an open file. It copies no tensor that it can write as it is."""
    plain = to_cpu(content, copy=False)
    try:
        torch.save(plain, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch tries to finish a file that is full.
            raise error.__context__ from None
        raise


def to_bytes(content: Any) -> memoryview:
    """Returns the bytes of a file that holds `content`."""
    save(content, buffer := io.BytesIO())
    return buffer.getbuffer()


def to_cpu(value: Any, name: str = "checkpoint", *, copy: bool = True) -> Any:
    """Copies nested containers as plain data, with each tensor on the CPU in storage of its own.

    Without `copy`, a tensor that is so already is kept. It raises `UsageError` for anything that
    could be saved only as a pickled object.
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
        return {to_cpu(k, name): to_cpu(v, f"{name}.{k}", copy=copy) for k, v in value.items()}
    if isinstance(value, list | tuple):
        items = [to_cpu(item, name, copy=copy) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic):
        return to_cpu(value.item(), name)
    if isinstance(value, str):  # Such as a member of an enum.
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
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, dict | list | Tensor):
                yield from non_finite_tensors(item, f"{name}.{key}")
    elif value.is_floating_point() and not (value * 0).sum().isfinite():
        yield name


def load(path: Path) -> tuple[Any, int]:
    """Returns what the file holds, and its size in bytes. Raises `UsageError` if it is bad."""
    try:
        with path.open("rb") as file:
            if not ZIP_MAGIC.startswith(file.read(len(ZIP_MAGIC))):
                raise DamagedFile(f"{path} is not a checkpoint of this trainer.")
            file.seek(0)
            raw = file.read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    return from_bytes(raw, path), len(raw)


def from_bytes(raw: bytes | memoryview, path: Path) -> Any:
    """Returns what the bytes of a file hold. `path` names the file in errors."""
    if not _is_intact(raw):
        raise DamagedFile(f"{path} is truncated or damaged. Copy it again, or use another.")
    foreign = f"{path} is not a checkpoint of this trainer"
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(io.BytesIO(raw), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UsageError(f"{foreign}: it holds pickled objects, which are never run.") from None
    except Exception as error:
        raise DamagedFile(f"{foreign}, or it is damaged.") from error
    if _is_larger(content, MOST_EXPANSION * len(raw)):
        raise UsageError(f"{foreign}: it declares far more data than it holds.")
    return content


def _is_intact(raw: bytes | memoryview) -> bool:
    """torch never looks at the checksums, and reads an entry marked as a folder as garbage."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(raw))
        entries = archive.infolist()
        return (
            sum(entry.file_size for entry in entries) <= len(raw)
            and not any(entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY for entry in entries)
            and archive.testzip() is None
        )
    except Exception:
        return False


def _is_larger(content: Any, budget: int) -> bool:
    """A tensor with a stride of 0, or a list that repeats a list, is tiny until it is copied."""
    waiting = [content]
    while waiting and budget >= 0:
        value = waiting.pop()
        if isinstance(value, Tensor):
            budget -= (value._values() if value.is_sparse else value).nbytes
        elif isinstance(value, str | bytes | dict | list | tuple | set):
            budget -= len(value)
            if not isinstance(value, str | bytes):
                waiting += [*value, *value.values()] if isinstance(value, dict) else value
    return budget < 0
