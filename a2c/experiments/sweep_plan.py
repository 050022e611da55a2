"""Checks every run of a sweep before the first starts, and shares out the cores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from a2c.distributed.communicator import Communicator
from a2c.errors import RunError, UsageError, as_our_errors
from a2c.experiments.groups import as_text, learning_settings, split_by
from a2c.experiments.run_logs import RunLog, last_rows, read_run_settings
from a2c.runs.folder import RunFolder
from a2c.runtime.machine import usable_cores
from a2c.runtime.signals import StopRequest
from a2c.settings.config import SETTINGS, Config, chosen_settings, saved_settings
from a2c.settings.unknown import usage_error
from a2c.settings.values import flag_of
from a2c.startup.memory import check_fits, host_bytes, learner_bytes
from a2c.startup.plan import Plan, make_plan
from envs.families import needs_own_process

MOST_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class SweepRun:
    """One run of a sweep, which has passed its checks."""

    folder: RunFolder
    chosen: dict[str, Any]  # The settings of its command, which starts it or continues it.
    resolved: dict[str, Any]
    memory_bytes: int

    def log(self) -> RunLog:
        """Returns the end of the run's log, which is judged by this sweep's goals."""
        return RunLog(self.folder.path, self.resolved, last_rows(self.folder.progress), [])

    def is_finished(self) -> bool:
        """Returns whether the run has reached its goal, and has saved its agent since."""
        if not (log := self.log()).is_finished():
            return False
        from a2c.runs import checkpoint  # Imports torch.

        try:  # A run can be killed between its last row and its last save.
            training = checkpoint.read(self.folder.latest).training
        except UsageError:
            return False
        return training is not None and training["progress"]["frames"] >= log.steps


def plan_sweep(
    configs: Mapping[Path, Config], jobs: int, stop: StopRequest, *, check_device: bool
) -> list[SweepRun]:
    """Returns a run for each folder, or raises one `UsageError` for all that could not start.

    Each run gets its share of the cores for `jobs` at a time. Nothing is written, and nothing is
    returned after a request to stop.
    """
    runs, problems = {}, dict[str, Path]()
    cores = max(1, usable_cores() // jobs) if jobs > 1 else None
    for seeds in split_by(configs, lambda path: chosen_settings(configs[path]) | {"seed": None}):
        if stop.requested():
            return []
        try:
            plan = _dry_run(configs[seeds[0]], check_device=check_device)
        except (UsageError, RunError) as error:
            problems.setdefault(str(error), seeds[0])
            continue
        for path in seeds:
            runs[path] = _sweep_run(path, configs[path], plan, cores)
            if problem := _conflict(runs[path]):
                problems.setdefault(problem, path)
    if problems:
        lines = [f"{path.name}: {problem}" for problem, path in problems.items()]
        raise usage_error(lines[:MOST_PROBLEMS_SHOWN])
    return [runs[path] for path in configs]


def check_memory(runs: list[SweepRun], jobs: int) -> None:
    """Raises `UsageError` if the `jobs` largest runs would not fit in memory together."""
    largest = sorted(run.memory_bytes for run in runs)[-jobs:]
    check_fits(sum(largest), f"That is for {len(largest)} runs at once. Lower --jobs.")


def _dry_run(config: Config, *, check_device: bool) -> Plan:
    with as_our_errors():
        here = config if check_device else replace(config, device="cpu")
        return make_plan(here, Communicator(), None)


def _sweep_run(path: Path, config: Config, plan: Plan, cores: int | None) -> SweepRun:
    chosen = chosen_settings(config)
    chosen.update(log_dir=str(path), auto_resume=True)
    if cores:
        chosen |= {
            name: share for name, share in _shares(plan, cores).items() if not chosen.get(name)
        }
    resolved = saved_settings(plan.config) | {"seed": config.seed}
    workers = chosen.get("num_workers") or plan.num_workers
    memory = host_bytes(plan.config, plan.vec_spec, workers) + learner_bytes(
        plan.config, plan.vec_spec
    )
    return SweepRun(RunFolder(path), chosen, resolved, memory)


def _shares(plan: Plan, cores: int) -> dict[str, int]:
    """Returns the threads and workers that the run would choose on a machine with `cores`."""
    import torch

    from a2c.runtime.devices import choose_threads

    config = plan.config
    batch_size = config.num_steps * config.num_processes
    cpu = torch.device("cpu")
    shares = {
        "num_threads": choose_threads(cpu, config.network, config.hidden_size, batch_size, cores)
    }
    if config.vec_env == "subproc" and not needs_own_process(plan.vec_spec.spec):
        shares["num_workers"] = min(cores, plan.num_workers)
    return shares


def _conflict(run: SweepRun) -> str | None:
    """Says how a run that is already in the folder differs from the one that is asked for."""
    if not run.folder.holds_run() or (saved := read_run_settings(run.folder)) is None:
        return None
    before, now = (learning_settings(s) | {"seed": s["seed"]} for s in (saved, run.resolved))
    changes = [
        f"{flag_of(name)} {as_text(before[name])}, and not {as_text(now[name])}"
        for name in SETTINGS
        if name in now and before[name] != now[name]
    ]
    if not changes:
        return None
    return f"this folder holds a run with {'; '.join(changes)}. Choose another --log-dir."
