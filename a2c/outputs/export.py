"""Exports an agent as a .pt file, an .onnx file or a folder to publish."""

import os
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from a2c.errors import UsageError
from a2c.evaluation.policy import InferencePolicy
from a2c.outputs.publish import check_is_replaceable, publish
from a2c.runs import checkpoint
from a2c.runs.checkpoint import Contents, rebuild_model
from a2c.runs.folder import as_path, write_atomically
from a2c.runs.output_files import output_path, require
from a2c.runtime.terminal import log_info
from a2c.settings.allow_list import SOURCES, AllowList
from a2c.settings.config import PathLike
from a2c.settings.values import flag_of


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
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise UsageError(f"name a file or a folder to export to, and not {out!r}.")
    path, allowed = as_path(out).absolute(), AllowList(publish_args)
    suffix = path.suffix.lower()
    if not suffix or os.fspath(out).endswith(("/", os.sep)) or os.path.isdir(path):
        require("a folder to publish", "hub", "huggingface_hub", "imageio_ffmpeg")
        check_is_replaceable(path)
        if not publish(_copy_on_cpu(get_policy()), path, allowed, should_stop, options):
            log_info("Stopped before the games ended, so nothing was written.")
            return
    elif suffix not in (".onnx", ".pt"):
        raise UsageError(f"{path} must end in .onnx or .pt, or in / for a folder.")
    elif options:
        flag = flag_of(next(iter(options)))
        raise UsageError(f"{flag} is for the games of a folder. Drop it, or give --out DIR/.")
    elif suffix == ".onnx":
        require("ONNX", "onnx", "onnx", "onnxscript", "onnxruntime")
        from a2c.outputs.onnx import to_checked_onnx

        policy = _copy_on_cpu(get_policy())
        write_atomically(output_path(path, suffix), to_checked_onnx(policy, allowed))
    elif publish_args:
        raise UsageError("--publish-args is for a folder or ONNX. A .pt keeps all its arguments.")
    else:
        policy = _copy_on_cpu(get_policy())
        for name in SOURCES:
            source = getattr(policy.config, name)
            if source:
                last_part: Any = PureWindowsPath(source).name or "."  # It splits at \ and at /.
                policy.config = replace(policy.config, **{name: last_part})
        write_atomically(output_path(path, suffix), _encode(policy))

    if allowed.left_out:
        log_info(
            f"Left out, since they may hold secrets or paths: {', '.join(allowed.left_out)}. To "
            "publish any of them, name it in --publish-args."
        )
    log_info(f"Wrote {path}")


def _encode(policy: InferencePolicy) -> memoryview:
    weights = policy.model.state_dict()
    return checkpoint.encode(Contents(policy.config, policy.spaces, weights, policy.wrapper_state))


def _copy_on_cpu(policy: InferencePolicy) -> InferencePolicy:
    """An agent from `train` may be on a GPU, and may be in the middle of its run."""
    saved = checkpoint.decode(_encode(policy), Path("the agent"))
    snapshot = copy(policy)
    snapshot.model = rebuild_model(policy.config, policy.spaces, saved)
    snapshot.device = snapshot.model.device
    snapshot.wrapper_state = saved.wrapper_state
    return snapshot.fork()  # So that the agent's own generator is undisturbed.
