"""Decides what a launch is to do, and finds its mistakes, before anything is made."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from a2c.distributed.team import Team
from a2c.errors import UsageError
from a2c.runs.folder import RunFolder, as_path
from a2c.runs.stages import previous_stage_run
from a2c.settings.config import HARDWARE, SETTINGS, Config, chosen_settings, saved_settings
from a2c.settings.presets import Layer
from a2c.settings.resolve import resolve
from a2c.startup.compatibility import (
    ENCODER_SETTINGS,
    check_donor,
    check_encoder,
    check_same_spaces,
)
from a2c.startup.footprint import check_fits, estimate_bytes
from a2c.startup.sources import read_checkpoint, read_sources
from envs.families import needs_own_process
from envs.vector.choose import best_back_end
from envs.vector.protocol import Fleet

if TYPE_CHECKING:
    from a2c.runs.checkpoint import Checkpoint


@dataclass(frozen=True)
class Plan:
    config: Config
    team: Team
    fleet: Fleet  # This rank's.
    num_workers: int
    own_folder: RunFolder | None  # Already claimed, if the run continues where it is.
    resumed: "Checkpoint | None"
    donor: "Checkpoint | None"  # Of the first weights.
    encoder: "Checkpoint | None"


def make_plan(requested: Config, team: Team, held: ExitStack, env: Any = None) -> Plan:
    """`held` keeps the lock of a folder that is continued. `env` is one given from Python."""
    sources = team.from_leader(lambda: read_sources(requested, held))
    resumed, encoder, chosen = sources.resumed, sources.encoder, chosen_settings(requested)
    if encoder:
        chosen = {k: v for k, v in encoder.settings.items() if k in ENCODER_SETTINGS} | chosen
    config, spec, interface = resolve(chosen, sources.earlier_settings, env, team.place.size)
    _check_can_be_shared(config, team)
    rows = team.place.rows(config.num_processes)
    fleet = Fleet(spec, interface, len(rows), config.seed, config.env_timeout, rows.start)
    config = _with_back_end(config, fleet, chosen)
    workers = _count_workers(config, fleet, team.cores())
    needed = estimate_bytes(config, fleet, fleet.size if config.vec_env == "sb3" else workers)
    fix = "Lower --num-processes, --num-steps, --num-workers or --hidden-size."
    check_fits(needed * team.place.local_size, fix)

    donor = None
    if resumed is not None:
        check_same_spaces(resumed.path, resumed.interface, interface, config.env_name)
    elif config.load_from_previous_stage:
        config = replace(config, init_from=team.from_leader(lambda: previous_stage_run(config)))
    if resumed is None and (run := config.init_from):
        donor = team.from_leader(lambda: read_checkpoint(as_path(run)))
        check_donor(donor, config, interface, encoder)
    if encoder:
        check_encoder(encoder, config, interface)
    config = _with_device_present(config, team, is_inherited="device" not in chosen)
    team.meet()
    return Plan(config, team, fleet, workers, sources.own_folder, resumed, donor, encoder)


def _check_can_be_shared(config: Config, team: Team) -> None:
    first, *others = team.gather(saved_settings(config))
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs[name] != value and SETTINGS[name].group != HARDWARE:
                raise UsageError(
                    f"rank 0 has {SETTINGS[name].flag} {value} and rank {rank} has {theirs[name]}. "
                    "Give all ranks the same, or set WORLD_SIZE=1 to make each a run of its own."
                )
    if config.num_processes < team.place.size:
        raise UsageError(
            f"--num-processes {config.num_processes} is the total over {team.place.size} ranks, "
            "and each needs an environment. Raise it, or start fewer ranks."
        )


def _with_device_present(config: Config, team: Team, *, is_inherited: bool) -> Config:
    """A run can move to a machine without the device that it named."""
    if config.device in ("auto", "cpu"):
        return config
    from a2c.devices.hardware import choose_device, is_present  # Imports torch.

    if is_inherited and not is_present(config.device):
        hint = " On a CPU, --no-amp may be faster." * config.amp
        team.tell(f"This machine has no {config.device}, so --device auto takes its place.{hint}")
        return replace(config, device="auto")
    choose_device(config)
    return config


def _with_back_end(config: Config, fleet: Fleet, chosen: Layer) -> Config:
    if chosen.get("num_workers") and not chosen.get("vec_env"):  # Asking for workers gets them.
        return replace(config, vec_env="subproc")
    if chosen.get("env_timeout") and not config.vec_env:  # Only a worker can always be stopped.
        return replace(config, vec_env="subproc")
    return replace(config, vec_env=config.vec_env or best_back_end(fleet))


def _count_workers(config: Config, fleet: Fleet, cores: int) -> int:
    if not needs_own_process(fleet.spec):
        return min(config.num_workers or cores, fleet.size)
    processes = {"serial": 1, "subproc": config.num_workers}.get(config.vec_env or "")
    if (processes or fleet.size) < fleet.size:
        raise UsageError(
            f"{config.env_name} is scored by a Lua script, so each environment needs a process of "
            "its own. Drop --num-workers and --vec-env."
        )
    return fleet.size
