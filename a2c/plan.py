"""Decides what a launch is to do, and finds its mistakes, before anything is made."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from a2c.compatibility import ENCODER_SETTINGS, check_donor, check_encoder, check_same_spaces
from a2c.errors import UsageError
from a2c.footprint import check_fits, estimate_bytes
from a2c.machine import usable_cores
from a2c.runs.folder import RunFolder, as_path
from a2c.runs.stages import previous_stage_run
from a2c.settings.config import Config, chosen_settings
from a2c.settings.files import read_settings_file
from a2c.settings.presets import Layer
from a2c.settings.resolve import resolve
from envs.families import emulator_family, needs_own_process
from envs.vector.choose import best_back_end
from envs.vector.protocol import Fleet

if TYPE_CHECKING:
    from a2c.runs.checkpoint import Checkpoint


@dataclass(frozen=True)
class Plan:
    config: Config
    fleet: Fleet
    num_workers: int
    own_folder: RunFolder | None  # Already claimed, if the run continues where it is.
    resumed: "Checkpoint | None"
    donor: "Checkpoint | None"  # Of the first weights.
    encoder: "Checkpoint | None"


def make_plan(requested: Config, held: ExitStack, env: Any = None) -> Plan:
    """`held` keeps the lock of a folder that is continued. `env` is one given from Python."""
    source = _run_to_resume(requested)
    folder = _folder_continued_in_place(source, requested)
    if folder:
        held.enter_context(folder.claimed())
    elif requested.log_dir:
        refuse_if_taken(RunFolder(as_path(requested.log_dir)))

    resumed, earlier_settings = _read_earlier(source)
    chosen = chosen_settings(requested)
    encoder = None if resumed else _read_encoder((earlier_settings or {}) | chosen)
    if encoder:
        chosen = {k: v for k, v in encoder.settings.items() if k in ENCODER_SETTINGS} | chosen
    config, spec, interface = resolve(chosen, earlier_settings, env)
    fleet = Fleet(spec, interface, config.num_processes, config.seed, config.env_timeout)
    config = _with_back_end(config, fleet, chosen)
    workers = _count_workers(config, fleet)
    processes = config.num_processes if config.vec_env == "sb3" else workers
    emulated = emulator_family(spec) is not None
    needed = estimate_bytes(config, interface.frames, workers=processes, emulated=emulated)
    check_fits(needed, "Lower --num-processes, --num-steps, --num-workers or --hidden-size.")

    donor = None
    if resumed is not None:
        check_same_spaces(resumed.path, resumed.interface, interface, config.env_name)
    elif config.load_from_previous_stage:
        config = replace(config, init_from=previous_stage_run(config))
    if resumed is None and config.init_from:
        donor = _read_checkpoint(as_path(config.init_from))
        check_donor(donor, config, interface, encoder)
    if encoder:
        check_encoder(encoder, config, interface)
    if config.device not in ("auto", "cpu"):
        from a2c.hardware import choose_device

        choose_device(config)
    return Plan(config, fleet, workers, folder, resumed, donor, encoder)


def refuse_if_taken(folder: RunFolder) -> None:
    if folder.holds_run():
        raise UsageError(
            f"{folder.path} already holds a run. Continue it with --resume, or choose another "
            "--log-dir."
        )


def _run_to_resume(config: Config) -> Path | None:
    if config.auto_resume:
        if not config.log_dir:
            raise UsageError("--auto-resume needs --log-dir, the folder to start or continue in.")
        if RunFolder(as_path(config.log_dir)).holds_run():
            return as_path(config.log_dir)
    return as_path(config.resume) if config.resume else None


def _folder_continued_in_place(source: Path | None, config: Config) -> RunFolder | None:
    """Any other resume goes on in a new folder, and leaves the old run as it is."""
    folder = RunFolder.holding(source) if source else None
    if source is None or folder is None or not folder.holds_run():
        return None
    is_latest = source.is_dir() or source.name == folder.latest.name
    stays = not config.log_dir or as_path(config.log_dir).resolve() == folder.path.resolve()
    return folder if is_latest and stays else None


def _read_earlier(source: Path | None) -> tuple["Checkpoint | None", Layer | None]:
    if source is None:
        return None, None
    if source.is_dir() and (folder := RunFolder(source)).config.exists() and folder.never_trained():
        return None, read_settings_file(folder.config)
    resumed = _read_checkpoint(source)
    if resumed.training is None:
        raise UsageError(f"{resumed.path} holds weights but no training state. Use --init-from.")
    return resumed, resumed.settings


def _read_checkpoint(run: Path) -> "Checkpoint":
    from a2c.runs import checkpoint  # Imports torch, which a new run leaves until its workers run.

    return checkpoint.read(run)


def _read_encoder(settings: Layer) -> "Checkpoint | None":
    if not settings.get("encoder_from"):
        return None
    from a2c.runs import checkpoint

    return checkpoint.read_encoder(as_path(settings["encoder_from"]))


def _with_back_end(config: Config, fleet: Fleet, chosen: Layer) -> Config:
    if chosen.get("num_workers") and not chosen.get("vec_env"):  # Asking for workers gets them.
        return replace(config, vec_env="subproc")
    if chosen.get("env_timeout") and not config.vec_env:  # Only a worker can always be stopped.
        return replace(config, vec_env="subproc")
    return replace(config, vec_env=config.vec_env or best_back_end(fleet))


def _count_workers(config: Config, fleet: Fleet) -> int:
    if not needs_own_process(fleet.spec):
        return min(config.num_workers or usable_cores(), fleet.size)
    processes = {"serial": 1, "subproc": config.num_workers}.get(config.vec_env or "")
    if (processes or fleet.size) < fleet.size:
        raise UsageError(
            f"{config.env_name} is scored by a Lua script, so each environment needs a process of "
            "its own. Drop --num-workers and --vec-env."
        )
    return fleet.size
