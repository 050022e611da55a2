"""Checks every run of a sweep before the first starts, and shares out the cores."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from a2c.distributed.communicator import Communicator
from a2c.errors import RunError, UnusedSetting, UsageError, as_our_errors
from a2c.experiments.groups import as_text, split_by
from a2c.experiments.run_logs import RunLog
from a2c.runs.folder import RunFolder
from a2c.runs.history import changed_settings, file_digest, read_history, read_run_settings
from a2c.runs.result import last_row_of, read_result, read_target_record
from a2c.runtime.process import StopRequest, usable_cores
from a2c.runtime.terminal import log_info
from a2c.settings.config import SETTINGS, Config, chosen_settings, saved_settings
from a2c.startup.memory import check_fits, host_bytes, learner_bytes
from a2c.startup.plan import Plan, make_plan

MAX_PROBLEMS_SHOWN = 10
# A closing evaluation plays up to three candidates, and then the winner again.
MAX_CLOSING_ROUNDS = 4
SEED_IN_NAME = re.compile(r"(^|,)seed=\d+$")


@dataclass(frozen=True)
class SweepRun:
    """One run of a sweep, which has passed its checks."""

    folder: RunFolder
    chosen: dict[str, Any]  # The settings of the command that starts or continues the run.
    resolved: dict[str, Any]
    memory_bytes: int
    parent_sha256: str | None  # The hash of the checkpoint that --init-from names today.

    def log(self) -> RunLog:
        """Returns the end of the run's log, to be judged by this sweep's goals."""
        return RunLog(
            folder=self.folder.path,
            settings=self.resolved,
            last_row=last_row_of(self.folder.progress),
            target_record=read_target_record(self.folder),
        )

    def is_finished(self) -> bool:
        """Returns whether the run has reached its goal, and has since chosen its agent."""
        log = self.log()
        if not log.is_finished():
            return False
        from a2c.runs import checkpoint  # Imports torch.

        try:
            saved_steps = checkpoint.read(self.folder.latest).frames
        except UsageError:
            return False
        if saved_steps < log.steps:  # The run was killed between its last row and its last save.
            return False
        # A run that trained on fewer games than a closing evaluation plays may rightly skip it.
        closing_games = MAX_CLOSING_ROUNDS * self.resolved["eval_episodes"]
        needs_result = 0 < closing_games <= log.last_row.get("episodes", 0)
        return not needs_result or read_result(self.folder) is not None


class _SharedMachine(Communicator):
    """Plans a run as one process that shares the machine's cores with the sweep's other jobs."""

    def __init__(self, jobs: int) -> None:
        self.jobs = jobs

    def cores(self) -> int:
        return max(1, usable_cores() // self.jobs)


def plan_sweep(
    configs: Mapping[Path, Config],
    shared: Collection[str],
    jobs: int,
    stop: StopRequest,
    *,
    check_device: bool,
) -> list[SweepRun]:
    """Returns a run for each folder, or raises one `UsageError` for all that could not start.

    Each of the `shared` settings goes only to the runs that use it, and is refused if none does.
    Each run gets its share of the cores for `jobs` at a time. Nothing is written, and the result is
    empty after a request to stop.
    """
    runs = {}
    problems: dict[str, Path] = {}
    unused: dict[str, UnusedSetting] = {}
    machine = _SharedMachine(jobs)
    for paths in split_by(configs, lambda path: chosen_settings(configs[path]) | {"seed": None}):
        if stop.requested():
            return []
        try:
            plan, dropped = _dry_run(configs[paths[0]], shared, machine, check_device=check_device)
        except (UsageError, RunError) as error:
            problems.setdefault(str(error), paths[0])
            continue
        unused |= dropped
        parent = plan.sources.init_checkpoint
        parent_sha256 = file_digest(parent.path) if parent else None
        memory_bytes = host_bytes(plan.config, plan.vec_config, plan.num_workers)
        memory_bytes += learner_bytes(plan.config, plan.vec_config)
        for path in paths:
            chosen = _without(chosen_settings(configs[path]), dropped)
            chosen.update(log_dir=str(path), auto_resume=True)
            if jobs > 1:
                chosen = _with_share_of_cores(chosen, plan, machine.cores())
            resolved = saved_settings(plan.config) | {"seed": configs[path].seed}
            runs[path] = SweepRun(RunFolder(path), chosen, resolved, memory_bytes, parent_sha256)
    _refuse(problems)

    for name, reason in unused.items():
        users = sum(name in run.chosen for run in runs.values())
        if not users:
            raise reason
        log_info(f"{reason} It goes to {users} of the {len(runs)} runs.")
    return [runs[path] for path in configs]


def check_same_as_earlier(root: Path, runs: list[SweepRun]) -> None:
    """Raises `UsageError` if `root` holds any seed of these runs with other settings."""
    earlier: dict[str, list[RunFolder]] = {}
    for config_file in sorted(root.glob("*/config.json")):
        folder = RunFolder(config_file.parent)
        earlier.setdefault(_name_without_seed(folder), []).append(folder)
    problems: dict[str, Path] = {}
    for seeds in split_by(runs, lambda run: _name_without_seed(run.folder)):
        by_path = {run.folder.path: run for run in seeds}
        adds_seeds = not all(run.folder.has_checkpoint() for run in seeds)
        for folder in earlier.get(_name_without_seed(seeds[0].folder), []):
            run = by_path.get(folder.path, seeds[0])
            problem = _conflict(folder, run, adds_seeds=adds_seeds)
            if problem:
                problems.setdefault(f"{problem} Choose another --log-dir.", folder.path)
    _refuse(problems)


def check_memory(runs: list[SweepRun], jobs: int) -> None:
    """Raises `UsageError` if the `jobs` largest runs would not fit in memory together."""
    largest = sorted(run.memory_bytes for run in runs)[-jobs:]
    check_fits(sum(largest), f"That is for {len(largest)} runs at once. Lower --jobs.")


def _dry_run(
    config: Config, shared: Collection[str], machine: _SharedMachine, *, check_device: bool
) -> tuple[Plan, dict[str, UnusedSetting]]:
    """Returns the run's plan, and each shared setting that it does not use, with the reason."""
    chosen = chosen_settings(config)
    if not check_device:
        chosen["device"] = "cpu"
    dropped: dict[str, UnusedSetting] = {}
    while True:
        try:
            with as_our_errors():
                return make_plan(Config(**_without(chosen, dropped)), machine, None), dropped
        except UnusedSetting as error:
            if error.name not in shared or error.name in dropped:
                raise
            dropped[error.name] = error


def _with_share_of_cores(chosen: dict[str, Any], plan: Plan, cores: int) -> dict[str, Any]:
    """Adds the threads and workers that the run would choose on a machine with `cores`."""
    import torch

    from a2c.runtime.devices import choose_threads

    config = plan.config
    batch_size = config.num_steps * config.num_processes
    cpu = torch.device("cpu")
    threads = choose_threads(cpu, config.network, config.hidden_size, batch_size, cores)
    share = {"num_threads": chosen.get("num_threads") or threads}
    if config.vec_env == "subproc":
        share["num_workers"] = plan.num_workers
    return chosen | share


def _conflict(folder: RunFolder, run: SweepRun, *, adds_seeds: bool) -> str | None:
    """Says how the run in `folder` differs from `run`, which is to continue it or to join it."""
    try:
        saved = read_run_settings(folder)
        parent = read_history(folder, saved).init_from
    except UsageError:
        # A resume takes its settings from the checkpoint, and `compare` keeps this run apart.
        return None
    names = [name for name in changed_settings(saved, run.resolved) if name in run.resolved]
    if folder.path == run.folder.path:
        names.append("seed")
    # A parent that was found, and not named, matters only to the seeds that have yet to start.
    if adds_seeds or run.resolved["init_from"] == run.chosen.get("init_from"):
        names.append("init_from")
    differences = [
        f"{SETTINGS[name].flag} {as_text(saved[name])}, and not {as_text(run.resolved[name])}"
        for name in names
        if saved[name] != run.resolved[name]
    ]
    if differences:
        problem = f"this folder holds a run with {'; '.join(differences)}."
        if "num_frames" in names and saved["num_frames"] != run.resolved["num_frames"]:
            problem += " Its --lr-schedule may depend on --num-frames."
        return problem
    if adds_seeds and parent and parent.sha256 not in (None, run.parent_sha256):
        return f"the agent in {saved['init_from']} has changed since this run started from it."
    return None


def _refuse(problems: dict[str, Path]) -> None:
    """Raises `UsageError` if there are problems. Each is shown with the first run that has it."""
    lines = [f"{path.name}: {problem}" for problem, path in problems.items()]
    if len(lines) > 1:
        raise UsageError("\n  ".join([f"{len(lines)} problems:", *lines[:MAX_PROBLEMS_SHOWN]]))
    if lines:
        raise UsageError(lines[0])


def _without(settings: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _name_without_seed(folder: RunFolder) -> str:
    return SEED_IN_NAME.sub("", folder.path.name)
