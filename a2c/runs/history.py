"""A run's history.json, which holds what shaped the run and is not in its config.json.

A run that has nothing of the kind has no such file.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from a2c.envs.errors import one_line
from a2c.errors import UsageError
from a2c.migrations import NewerFormat, migrate_history
from a2c.runs.atomic import writing
from a2c.runs.folder import RunFolder, as_path, write_versioned
from a2c.runtime.terminal import log_info
from a2c.settings.config import Config, saved_settings, with_defaults

if TYPE_CHECKING:
    from a2c.runs.checkpoint import Checkpoint


@dataclass(frozen=True)
class Leg:
    """How a run trained until `frames`, where a resume changed that."""

    frames: int
    settings: dict[str, Any]
    python_env: str | None


@dataclass(frozen=True)
class Source:
    """The agent of --init-from, as it was when the run began."""

    path: str
    sha256: str | None  # Of its file. This and `settings` are None where they are not known.
    settings: dict[str, Any] | None
    history: "History"


@dataclass(frozen=True)
class History:
    """The contents of history.json. The defaults stand for a missing file."""

    python_env: str | None = None  # The description of an environment that came from Python.
    init_from: Source | None = None
    earlier: tuple[Leg, ...] = ()


def file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_history(folder: RunFolder) -> History:
    """Raises `UsageError` if the file is damaged."""
    try:
        return _from_plain(migrate_history(dict(json.loads(folder.history.read_bytes()))))
    except FileNotFoundError:
        return History()
    except NewerFormat as error:
        raise UsageError(f"{folder.history}: {error}") from None
    except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise UsageError(f"{folder.history} is damaged ({one_line(error)}).") from None


def record_start(
    folder: RunFolder, config: Config, init: "Checkpoint | None", python_env: str | None
) -> None:
    """Writes the history of a run that starts from update 0."""
    source = None
    if init and config.init_from:
        path = str(as_path(config.init_from).resolve())
        history = _history_of(RunFolder.holding(init.path)) or History()
        source = Source(path, file_digest(init.path), init.settings, history)
    _write(folder, History(python_env, source))


def record_resume(
    folder: RunFolder, config: Config, resumed: "Checkpoint", python_env: str | None
) -> None:
    """Continues the history of `resumed` in `folder`, with whatever this launch changes."""
    from a2c.runs.checkpoint import reading  # Imports torch.

    is_own = resumed.path.is_relative_to(folder.path)
    if (history := _history_of(folder if is_own else RunFolder.holding(resumed.path))) is None:
        return
    with reading(resumed.path):
        frames = int((resumed.training or {})["progress"]["frames"])
    # Like the logs, the history is wound back to the checkpoint.
    earlier = [leg for leg in history.earlier if leg.frames <= frames]
    undone = history.earlier[len(earlier) :]
    leg = Leg(frames, resumed.settings, (undone[0] if undone else history).python_env)
    is_changed = leg.python_env != python_env or any(
        resumed.setting(name) != value for name, value in saved_settings(config).items()
    )
    if is_changed and frames > (earlier[-1].frames if earlier else 0):
        earlier.append(leg)
    _write(folder, replace(history, python_env=python_env, earlier=tuple(earlier)))


def _history_of(folder: RunFolder | None) -> History | None:
    """Returns None for a damaged history, which must not stop any training."""
    try:
        return read_history(folder) if folder else History()
    except UsageError as error:
        log_info(f"Warning: {error}")
        return None


def _write(folder: RunFolder, history: History) -> None:
    if history == History():
        with writing(folder.history):
            folder.history.unlink(missing_ok=True)
    else:
        write_versioned(folder.history, asdict(history))


def _from_plain(plain: Any) -> History:
    source = plain["init_from"]
    if source is not None:
        settings, history = with_defaults(dict(source["settings"])), _from_plain(source["history"])
        source = Source(str(source["path"]), str(source["sha256"]), settings, history)
    earlier = [
        Leg(int(leg["frames"]), with_defaults(dict(leg["settings"])), leg["python_env"])
        for leg in plain["earlier"]
    ]
    return History(plain["python_env"], source, tuple(earlier))
