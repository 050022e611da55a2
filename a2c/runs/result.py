"""The files that say how a run ended: result.json and target.json. Reading them needs no torch."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from a2c.envs.errors import one_line
from a2c.runs.folder import RunFolder, write_json, writing
from a2c.runtime.terminal import log_info

TAIL_BYTES = 1 << 16
_DAMAGE = (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError)


@dataclass(frozen=True)
class MetTarget:
    """The weights at step `frames` met `target`, which was the value of `setting`."""

    setting: str
    target: float
    frames: int
    seconds: float

    def covers(self, target: float | None) -> bool:
        """Returns whether the weights also meet `target`, another value of the setting."""
        return target is not None and target <= self.target


@dataclass(frozen=True)
class TargetRecord:
    """The contents of target.json, which a run has if it checks a target in separate games."""

    met: MetTarget | None


def read_result(folder: RunFolder) -> dict[str, Any] | None:
    """Returns the closing evaluation, or None if the run has none."""
    if not folder.result.exists():
        return None
    try:
        result: dict[str, Any] = json.loads(folder.result.read_bytes())
        return result | {"mean": float(result["mean"]), "frames": int(result["frames"])}
    except _DAMAGE as error:
        log_info(f"{folder.result} is damaged ({one_line(error)}), so it is left out.")
        return None


def write_result(folder: RunFolder, result: dict[str, Any]) -> None:
    """Makes agent.pt, which must be in place already, the run's agent."""
    write_json(folder.result, result)


def remove_result(folder: RunFolder) -> None:
    """Deletes result.json. Call it when the run has trained on, before agent.pt is replaced."""
    with writing(folder.result):
        folder.result.unlink(missing_ok=True)


def read_target_record(folder: RunFolder) -> TargetRecord | None:
    """Returns None for a run whose target, if it has one, is judged by training's games."""
    if not folder.target.exists():
        return None
    try:
        met = json.loads(folder.target.read_bytes())["met"]
        if met is not None:
            when = int(met["frames"]), float(met["seconds"])
            met = MetTarget(str(met["setting"]), float(met["target"]), *when)
        return TargetRecord(met)
    except _DAMAGE as error:
        log_info(f"{folder.target} is damaged ({one_line(error)}), so no target counts as met.")
        return TargetRecord(None)


def write_target_record(folder: RunFolder, record: TargetRecord | None) -> None:
    """Writes target.json, or removes it for None."""
    if record:
        write_json(folder.target, asdict(record))
    else:
        with writing(folder.target):
            folder.target.unlink(missing_ok=True)


def last_row_of(log: Path) -> dict[str, Any]:
    """Returns the last whole row of a log, or an empty dict. It reads only the log's end."""
    if log.is_file():
        with suppress(OSError), log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - TAIL_BYTES))
            for line in reversed(file.read().splitlines()):
                with suppress(*_DAMAGE):
                    row: dict[str, Any] = json.loads(line)
                    return row | {"frames": int(row["frames"]), "seconds": float(row["seconds"])}
    return {}
