"""A run's identity, by which `compare`, `plot` and `sweep` tell the seeds of one experiment.

A run records its identity whenever it starts or resumes. Its settings are in config.json. The rest
is in history.json: an environment from Python, the agent of --init-from, and the settings that a
resume changed. A run that has none of these has no history.json.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from a2c.envs.errors import one_line
from a2c.errors import UsageError
from a2c.migrations import NewerFormat, migrate_config, migrate_history
from a2c.runs.folder import RunFolder, as_path, write_versioned, writing
from a2c.runtime.terminal import log_info
from a2c.settings.checks import minibatch_unit
from a2c.settings.config import (
    HARDWARE,
    RUN,
    SETTINGS,
    USUAL_RANK_COEFS,
    Config,
    saved_settings,
    with_defaults,
)

if TYPE_CHECKING:
    from a2c.runs.checkpoint import Checkpoint

# These settings decide where a run ends and how its agent is scored, but not its learning curve.
GOALS = ("num_frames", "target_score", "target_flag_rate", "eval_deterministic", "eval_env_kwargs")
# Runs that differ only in these settings are samples of the same learning curve.
IGNORED = {
    *(name for name, setting in SETTINGS.items() if setting.group in (RUN, HARDWARE)),
    *(name for name, setting in SETTINGS.items() if not setting.saved),
    *("seed", "save_sigmas", "info_keys", *GOALS),
} - {"init_encoder_only", "score_window"}


@dataclass(frozen=True)
class Change:
    """The settings that a resume changed at step `frames`, with the values that they had before."""

    frames: int
    settings: dict[str, Any]  # May also hold `python_env`.


@dataclass(frozen=True)
class Parent:
    """The agent of --init-from, as it was when the run began."""

    path: str
    sha256: str  # Of the checkpoint file.
    settings: dict[str, Any]
    history: "History"


@dataclass(frozen=True)
class History:
    """The contents of history.json."""

    python_env: str | None = None  # The description of an environment that came from Python.
    init_from: Parent | None = None
    earlier: tuple[Change, ...] = ()


def learning_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that decide a run's learning curve, apart from its seed and parent."""
    deciding = {name: value for name, value in settings.items() if name not in IGNORED}
    if settings["rank_reg_coef"] is None:
        deciding["rank_reg_coef"] = USUAL_RANK_COEFS.get(settings["rank_reg_type"])
    if settings["algo"] != "a2c":  # A small rollout has fewer minibatches than the recipe gives.
        rollout: Any = SimpleNamespace(**settings)
        deciding["num_mini_batch"] = min(settings["num_mini_batch"], minibatch_unit(rollout)[1])
    if settings["lr_schedule"] == "linear":  # It stretches with --num-frames.
        deciding["num_frames"] = settings["num_frames"]
    return deciding


def identity(settings: Mapping[str, Any], history: History, with_goals: bool) -> dict[str, Any]:
    """Returns a dict that is equal for all seeds of one experiment.

    Runs with other goals, such as another --num-frames, may share a learning curve but not a final
    score. `with_goals` tells them apart.
    """
    goals = {name: settings[name] for name in GOALS if with_goals}
    resumes = []
    for change in history.earlier:
        values = [f"{name}={as_text(value)}" for name, value in change.settings.items()]
        resumes.append(f"{' and '.join(values)} until {change.frames}")
    marks = {"python_env": history.python_env, "before_resume": "; ".join(resumes) or None}
    parent = history.init_from
    if parent:  # It is known by its own identity, and by the name of any file that was chosen.
        file = Path(parent.path).name if parent.path.endswith(".pt") else None
        known_by = identity(parent.settings, parent.history, with_goals=True), file
        marks["parent"] = short_digest(json.dumps(known_by, sort_keys=True))
    else:  # An agent that is not recorded is known only by its path.
        marks["init_from"] = settings["init_from"]
    return learning_settings(settings) | goals | marks


def record_start(
    folder: RunFolder, config: Config, init: "Checkpoint | None", python_env: str | None
) -> None:
    """Writes the history of a run that starts from update 0."""
    parent = None
    if init and config.init_from:
        path = str(as_path(config.init_from).resolve())
        history = _history_of(init, RunFolder.holding(init.path)) or History()
        parent = Parent(path, file_digest(init.path), init.settings, history)
    _write(folder, History(python_env, parent))


def record_resume(
    folder: RunFolder, config: Config, resumed: "Checkpoint", python_env: str | None
) -> None:
    """Continues the history of `resumed` in `folder`, with whatever this launch changes."""
    is_own = resumed.path.is_relative_to(folder.path)
    history = _history_of(resumed, folder if is_own else RunFolder.holding(resumed.path))
    if history is None:
        return
    # Like the logs, the history is wound back to the checkpoint.
    earlier = list(history.earlier)
    before = resumed.settings | {"python_env": history.python_env}
    while earlier and earlier[-1].frames >= resumed.frames:
        before |= earlier.pop().settings
    changed = changed_settings(before, saved_settings(config) | {"python_env": python_env})
    if changed and resumed.frames > 0:
        earlier.append(Change(resumed.frames, changed))
    _write(folder, History(python_env, history.init_from, tuple(earlier)))


def changed_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the learning settings of `before` that have another value in `after`."""
    old = learning_settings(with_defaults(before))
    new = learning_settings(with_defaults(after))
    if old.get("python_env") is None:  # An unknown environment counts as unchanged.
        old.pop("python_env", None)
    return {name: value for name, value in old.items() if value != new.get(name)}


def read_run_settings(folder: RunFolder) -> dict[str, Any]:
    """Returns the settings in the run's config.json, or raises a `UsageError` with the cause."""
    try:
        saved = json.loads(folder.config.read_bytes())
        if not isinstance(saved, dict) or "env_name" not in saved:
            raise ValueError("it sets no env_name")
        return with_defaults(migrate_config(saved))
    except OSError as error:
        raise UsageError(f"cannot read {folder.config}: {error.strerror}.") from None
    except NewerFormat as error:
        raise UsageError(f"{folder.config}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{folder.config} is damaged: {str(error).rstrip('.')}.") from None


def read_history(folder: RunFolder, settings: Mapping[str, Any] | None = None) -> History:
    """Returns the history of a run with `settings`, which are otherwise read from config.json."""
    if not os.path.exists(folder.history):
        return History()
    settings = settings or read_run_settings(folder)
    try:
        saved = dict(json.loads(folder.history.read_bytes()))
        return _from_json(migrate_history(saved, settings, changed_settings))
    except NewerFormat as error:
        raise UsageError(f"{folder.history}: {error}") from None
    except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise UsageError(f"{folder.history} is damaged ({one_line(error)}).") from None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def as_text(value: Any) -> str:
    """Returns a setting's value as --vary takes it."""
    if value is None or value == ():
        return "none"
    if isinstance(value, tuple) and len(value) == 1:
        (value,) = value
    if isinstance(value, str):
        return value
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def _history_of(checkpoint: "Checkpoint", folder: RunFolder | None) -> History | None:
    """Returns None for a damaged history, which must not stop any training."""
    if folder is None:
        return History()
    try:
        return read_history(folder, checkpoint.settings)
    except UsageError as error:
        log_info(f"Warning: {error}")
        return None


def _write(folder: RunFolder, history: History) -> None:
    if history == History():
        with writing(folder.history):
            folder.history.unlink(missing_ok=True)
    else:
        write_versioned(folder.history, asdict(history))


def _from_json(saved: dict[str, Any]) -> History:
    parent = saved["init_from"]
    if parent is not None:
        settings, history = with_defaults(dict(parent["settings"])), _from_json(parent["history"])
        parent = Parent(str(parent["path"]), str(parent["sha256"]), settings, history)
    earlier = []
    for change in saved["earlier"]:
        checked = with_defaults(dict(change["settings"]))
        settings = {name: checked[name] for name in change["settings"]}
        earlier.append(Change(int(change["frames"]), settings))
    return History(saved["python_env"], parent, tuple(earlier))
