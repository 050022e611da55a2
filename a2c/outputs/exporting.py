"""Writes an agent as one file, or hands it on to be written as a folder to publish."""

import os
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from a2c.errors import UsageError
from a2c.evaluation.policy import InferencePolicy
from a2c.outputs.publishing import publish, report
from a2c.runs import checkpoint
from a2c.runs.atomic import write_atomically
from a2c.runs.folder import as_path
from a2c.runs.output_files import output_path, require
from a2c.runs.saved_model import rebuild_model
from a2c.settings.allow_list import SOURCES, AllowList
from a2c.settings.config import PathLike
from a2c.settings.values import flag_of

SUFFIXES = (".onnx", ".pt")


def export(
    get_policy: Callable[[], InferencePolicy],
    out: PathLike,
    should_stop: Callable[[], bool],
    options: dict[str, Any],
    publish_args: Iterable[str] = (),
) -> None:
    """Writes the agent to `out`, whose name chooses the format. `options` are for a folder's games.

    `get_policy` is called once `out` has passed its checks.
    """
    allowed = AllowList(publish_args)
    if _names_folder(out):
        folder = as_path(out).absolute()
        publish(lambda: _snapshot(get_policy()), folder, should_stop, allowed, **options)
        return
    if options:
        raise UsageError(
            f"{flag_of(next(iter(options)))} is for the games of an export to a folder, and a "
            "single file has none. Drop it, or give --out DIR/."
        )
    if is_onnx := as_path(out).suffix.lower() == ".onnx":
        require("ONNX", "onnx", "onnx", "onnxscript", "onnxruntime")
    elif publish_args:
        raise UsageError("--publish-args is for a folder or ONNX. A .pt keeps all its arguments.")
    policy = _snapshot(get_policy())
    path = output_path(out, *SUFFIXES)
    content: bytes | memoryview
    if is_onnx:
        from a2c.evaluation.onnx_export import to_checked_onnx

        content = to_checked_onnx(policy, allowed)
    else:
        # The other settings stay whole, since the file must still play on this machine.
        paths = {name: getattr(policy.config, name) for name in SOURCES}
        names: Any = {name: PureWindowsPath(x).name or "." for name, x in paths.items() if x}
        config, weights = replace(policy.config, **names), policy.model.state_dict()
        content = checkpoint.encode(config, policy.spaces, weights, policy.wrapper_state, None)
    write_atomically(path, content)
    report(path, allowed)


def _names_folder(out: PathLike) -> bool:
    if not isinstance(out, str | os.PathLike) or not (text := os.fspath(out)):
        raise UsageError(f"name a file or a folder to export to, and not {out!r}.")
    path = as_path(text)
    if text.endswith(("/", os.sep)):
        return True
    if path.suffix.lower() in SUFFIXES:
        return False
    if path.suffix and not os.path.isdir(path):
        raise UsageError(f"{path} must end in {' or '.join(SUFFIXES)}, or in / for a folder.")
    return True


def _snapshot(policy: InferencePolicy) -> InferencePolicy:
    """Returns a copy on the CPU, made from the bytes that a file would hold.

    An agent from `train` may be on a GPU, and may be in the middle of its run.
    """
    config, spaces, weights = policy.config, policy.spaces, policy.model.state_dict()
    content = checkpoint.encode(config, spaces, weights, policy.wrapper_state, None)
    saved = checkpoint.decode(content, Path("the agent"))
    model = rebuild_model(config, spaces, saved)
    snapshot = copy(policy)
    snapshot.model, snapshot.device = model, model.device
    snapshot.wrapper_state = saved.wrapper_state
    return snapshot.twin()
