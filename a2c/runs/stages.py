"""Finds the run that --load-from-previous-stage starts from."""

import json
from contextlib import suppress
from pathlib import Path

from a2c.errors import UsageError
from a2c.runs.folder import DEFAULT_PARENT, RunFolder, as_path
from a2c.settings.config import Config
from envs.mario.ids import MarioId


def previous_stage_run(config: Config) -> Path:
    """The one saved last, among the default run folders and those beside --log-dir."""
    current = MarioId.parse(config.env_name)
    if current is None or (previous := current.previous()) is None:
        raise UsageError(
            f"no stage comes before {config.env_name}. Drop --load-from-previous-stage."
        )
    parents = {DEFAULT_PARENT.absolute()}
    if config.log_dir:
        parents.add(as_path(config.log_dir).absolute().parent)
    saved_at = {}
    for path in (child for parent in parents for child in parent.glob("*")):
        folder = RunFolder(path)
        with suppress(OSError, ValueError, LookupError, TypeError):  # Not a run.
            if MarioId.parse(json.loads(folder.config.read_bytes())["env_name"]) == previous:
                saved_at[path] = folder.latest.stat().st_mtime
    if not saved_at:
        raise UsageError(
            f"there is no run of the previous stage, {previous}, in "
            f"{' or '.join(map(str, sorted(parents)))}. Train one, or name it with --init-from."
        )
    return max(saved_at, key=saved_at.__getitem__)
