"""Checks every run of a sweep before the first starts, and shares out the cores."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from a2c.distributed.communicator import Communicator
from a2c.envs.families import needs_own_process
from a2c.errors import RunError, UsageError, as_our_errors
from a2c.experiments.groups import as_text, curve_settings, split_by
from a2c.experiments.run_logs import RunLog, read_run_settings
from a2c.runs.folder import RunFolder
from a2c.runs.history import file_digest, read_history
from a2c.runs.result import last_row_of, read_result, read_target_record
from a2c.runtime.machine import usable_cores
from a2c.runtime.signals import StopRequest
from a2c.settings.config import SETTINGS, Config, chosen_settings, saved_settings
from a2c.settings.presets import SCALING_SETTINGS
from a2c.settings.unknown import usage_error
from a2c.settings.values import flag_of
from a2c.startup.memory import check_fits, host_bytes, learner_bytes
from a2c.startup.plan import Plan, make_plan

MOST_PROBLEMS_SHOWN = 10
# A closing evaluation plays up to three candidates, and then the winner again.
MOST_CLOSING_ROUNDS = 4
SEED_IN_NAME = re.compile(r"(^|,)seed=\d+$")


@dataclass(frozen=True)
class SweepRun:
    """One run of a sweep, which has passed its checks."""

    folder: RunFolder
    chosen: dict[str, Any]  # The settings of its command, which starts it or continues it.
    resolved: dict[str, Any]
    memory_bytes: int
    source_sha256: str | None  # Of the agent that it would start from today.

    def log(self) -> RunLog:
        """Returns the end of the run's log, which is judged by this sweep's goals."""
        folder = self.folder
        row, record = last_row_of(folder.progress), read_target_record(folder)
        return RunLog(folder.path, self.resolved, row, target_record=record)

    def steps(self) -> int:
        """Returns the steps that the run has logged."""
        return int(last_row_of(self.folder.progress).get("frames", 0))

    def is_finished(self) -> bool:
        """Returns whether the run has reached its goal, and has since chosen its agent."""
        if not (log := self.log()).is_finished():
            return False
        from a2c.runs import checkpoint  # Imports torch.

        try:  # A run can be killed between its last row and its last save.
            training = checkpoint.read(self.folder.latest).training
        except UsageError:
            return False
        if training is None or training["progress"]["frames"] < log.steps:
            return False
        # Shorter runs may rightly have no result.
        enough_games = MOST_CLOSING_ROUNDS * self.resolved["eval_episodes"]
        is_owed = 0 < enough_games <= log.last_row.get("episodes", 0)
        return not is_owed or read_result(self.folder) is not None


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
        source = plan.sources.init_checkpoint
        sha256 = file_digest(source.path) if source else None
        for path in seeds:
            runs[path] = _sweep_run(path, configs[path], plan, cores, sha256)
    _refuse(problems)
    return [runs[path] for path in configs]


def check_same_as_earlier(root: Path, runs: list[SweepRun]) -> None:
    """Raises `UsageError` if `root` holds any seed of these runs with other settings."""
    earlier: dict[str, list[RunFolder]] = {}
    for path in sorted(root.glob("*/config.json")):
        earlier.setdefault(SEED_IN_NAME.sub("", path.parent.name), []).append(
            RunFolder(path.parent)
        )
    problems: dict[str, Path] = {}
    for seeds in split_by(runs, lambda run: SEED_IN_NAME.sub("", run.folder.path.name)):
        by_path = {run.folder.path: run for run in seeds}
        any_is_new = not all(run.folder.has_checkpoint() for run in seeds)
        for folder in earlier.get(SEED_IN_NAME.sub("", seeds[0].folder.path.name), []):
            if problem := _conflict(folder, by_path.get(folder.path, seeds[0]), any_is_new):
                problems.setdefault(problem, folder.path)
    _refuse(problems)


def check_memory(runs: list[SweepRun], jobs: int) -> None:
    """Raises `UsageError` if the `jobs` largest runs would not fit in memory together."""
    largest = sorted(run.memory_bytes for run in runs)[-jobs:]
    check_fits(sum(largest), f"That is for {len(largest)} runs at once. Lower --jobs.")


def _refuse(problems: dict[str, Path]) -> None:
    """Raises `UsageError` if there are problems. Each is shown with the first run that has it."""
    if lines := [f"{path.name}: {problem}" for problem, path in problems.items()]:
        raise usage_error(lines[:MOST_PROBLEMS_SHOWN])


def _dry_run(config: Config, *, check_device: bool) -> Plan:
    with as_our_errors():
        here = config if check_device else replace(config, device="cpu")
        return make_plan(here, Communicator(), None)


def _sweep_run(
    path: Path, config: Config, plan: Plan, cores: int | None, source_sha256: str | None
) -> SweepRun:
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
    return SweepRun(RunFolder(path), chosen, resolved, memory, source_sha256)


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


def _conflict(folder: RunFolder, run: SweepRun, any_is_new: bool) -> str | None:
    """Says how the run in `folder` differs from `run`, which is to continue it or to join it."""
    try:
        saved, source = read_run_settings(folder), read_history(folder).init_from
    except UsageError:
        return (
            None  # A resume takes its settings from the checkpoint, and `compare` keeps it apart.
        )
    before, now = curve_settings(saved), curve_settings(run.resolved)
    names = [name for name in SETTINGS if name in before and name in now]
    if not any_is_new and saved["normalizer"] != run.resolved["normalizer"]:
        # The runs are older than today's scaling defaults, and a resume keeps the ones they had.
        names = [name for name in names if name in run.chosen or name not in SCALING_SETTINGS]
    if folder.path == run.folder.path:
        names.append("seed")
    # What --load-from-previous-stage finds today matters only to a run that has yet to start.
    if any_is_new or not run.resolved["load_from_previous_stage"]:
        names.append("init_from")
    if changed := [name for name in names if saved[name] != run.resolved[name]]:
        changes = [
            f"{flag_of(name)} {as_text(saved[name])}, and not {as_text(run.resolved[name])}"
            for name in changed
        ]
        problem = f"this folder holds a run with {'; '.join(changes)}."
        if "num_frames" in changed:
            problem += " Its --lr-schedule may depend on --num-frames."
    elif any_is_new and source and source.sha256 != run.source_sha256:
        problem = f"the agent in {saved['init_from']} has changed since this run started from it."
    else:
        return None
    return f"{problem} Choose another --log-dir."
