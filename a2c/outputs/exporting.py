"""Exports an agent as a .pt file, an .onnx file or a folder to publish."""

import os
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from a2c.errors import UsageError
from a2c.evaluation.policy import InferencePolicy
from a2c.outputs.publishing import GameOptions, check_folder_is_replaceable, publish
from a2c.runs import checkpoint
from a2c.runs.atomic import write_atomically
from a2c.runs.checkpoint import Contents, rebuild_model
from a2c.runs.folder import as_path
from a2c.runs.output_files import output_path, require
from a2c.runtime.terminal import log_info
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

    `get_policy` is called only once the request has passed its checks, since loading takes time.
    """
    allowed = AllowList(publish_args)
    is_folder = _names_a_folder(out)
    path = as_path(out).absolute()
    if is_folder:
        require("a folder to publish", "hub", "huggingface_hub", "imageio_ffmpeg")
        check_folder_is_replaceable(path)
        policy = _copy_on_cpu(get_policy())
        if not publish(policy, path, GameOptions.from_keywords(options), allowed, should_stop):
            log_info("Stopped before the games ended, so nothing was written.")
            return
    elif options:
        raise UsageError(
            f"{flag_of(next(iter(options)))} is for the games of an export to a folder, and a "
            "single file has none. Drop it, or give --out DIR/."
        )
    elif path.suffix.lower() == ".onnx":
        require("ONNX", "onnx", "onnx", "onnxscript", "onnxruntime")
        _write_onnx(_copy_on_cpu(get_policy()), path, allowed)
    elif publish_args:
        raise UsageError("--publish-args is for a folder or ONNX. A .pt keeps all its arguments.")
    else:
        _write_checkpoint(_copy_on_cpu(get_policy()), path)

    if allowed.left_out:
        log_info(
            f"Left out, since they may hold secrets or paths: {', '.join(allowed.left_out)}. To "
            "publish any of them, name it in --publish-args."
        )
    log_info(f"Wrote {path}")


def _names_a_folder(out: PathLike) -> bool:
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise UsageError(f"name a file or a folder to export to, and not {out!r}.")
    path = as_path(out)
    if os.fspath(out).endswith(("/", os.sep)):
        return True
    if path.suffix.lower() in SUFFIXES:
        return False
    if path.suffix and not os.path.isdir(path):
        raise UsageError(f"{path} must end in {' or '.join(SUFFIXES)}, or in / for a folder.")
    return True


def _write_onnx(policy: InferencePolicy, path: Path, allowed: AllowList) -> None:
    from a2c.outputs.onnx_export import to_checked_onnx  # It needs the extra `onnx`.

    path = output_path(path, ".onnx")
    write_atomically(path, to_checked_onnx(policy, allowed))


def _write_checkpoint(policy: InferencePolicy, path: Path) -> None:
    """Writes the agent without its training state. It keeps every argument, so that it can play."""
    path = output_path(path, ".pt")
    config = policy.config
    for name in SOURCES:
        source = getattr(config, name)
        if source:
            last_part: Any = PureWindowsPath(source).name or "."  # This splits at both \ and /.
            config = replace(config, **{name: last_part})
    weights = policy.model.state_dict()
    write_atomically(
        path, checkpoint.encode(Contents(config, policy.spaces, weights, policy.wrapper_state))
    )


def _copy_on_cpu(policy: InferencePolicy) -> InferencePolicy:
    """Returns a copy on the CPU, made from the bytes that a file would hold.

    An agent from `train` may be on a GPU, and may be in the middle of its run.
    """
    config, spaces = policy.config, policy.spaces
    weights = policy.model.state_dict()
    content = checkpoint.encode(Contents(config, spaces, weights, policy.wrapper_state))
    saved = checkpoint.decode(content, Path("the agent"))
    snapshot = copy(policy)
    snapshot.model = rebuild_model(config, spaces, saved)
    snapshot.device = snapshot.model.device
    snapshot.wrapper_state = saved.wrapper_state
    return snapshot.fork()  # This gives it a generator on its new device.
