"""The `sweep` command, which trains one run for each combination of seeds and settings.

It checks every run first, and then trains each in a process of its own. That process runs this file
as a module, with the run's folder and its flags as arguments.
"""

import json
import math
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from a2c.cli.commands import TRAINING_FLAGS, config_from_flags, flags_for, program
from a2c.cli.main import main
from a2c.distributed.communicator import Communicator
from a2c.errors import RunError, UnusedSetting, UsageError, as_our_errors
from a2c.experiments.run_logs import RunLog, split_by
from a2c.experiments.suites import SUITES
from a2c.runs.folder import RunFolder, as_path
from a2c.runs.history import (
    as_text,
    changed_settings,
    file_digest,
    read_history,
    read_run_settings,
    short_digest,
)
from a2c.runs.output_files import make_folder, stdout_to_stderr
from a2c.runs.result import last_row_of, read_result, read_target_record
from a2c.runtime.process import SIGNALLED, StopRequest, usable_cores
from a2c.runtime.terminal import CountingBar, log_info, log_progress, shell_words
from a2c.settings.config import Config, chosen_settings, saved_settings
from a2c.settings.values import Setting, explain, flag_of
from a2c.startup.launch import checked_plan, launch
from a2c.startup.plan import Plan

MAX_RUNS = 10_000
# In characters, of one value in a folder's name and of the whole name.
MAX_VALUE_LENGTH, MAX_NAME_LENGTH = 48, 160
MAX_ERROR_LINES = 12
# A closing evaluation plays up to three candidates, and then the winner again.
MAX_CLOSING_ROUNDS = 4
# The time that a run has for its last save, once its sweep has stopped or died.
SECONDS_TO_SAVE = 60


@dataclass
class Run:
    """One run of a sweep, which has passed its checks."""

    folder: RunFolder
    chosen: dict[str, Any]  # The settings of the command that starts or continues the run.
    resolved: dict[str, Any]
    parent_sha256: str | None  # The hash of the checkpoint that --init-from names today.
    state: str = "waiting"  # Later it is "finished", "stopped" or "failed".

    def log(self) -> RunLog:
        """Returns the end of the run's log, to be judged by this sweep's goals."""
        last_row, target = last_row_of(self.folder.progress), read_target_record(self.folder)
        return RunLog(self.folder.path, self.resolved, last_row, target)

    def is_finished(self) -> bool:
        """Returns whether the run has reached its goal, saved, and chosen its agent."""
        log = self.log()
        if not log.is_finished():
            return False
        if read_result(self.folder):
            return True
        # A run that trained on fewer games than a closing evaluation plays may rightly skip it.
        closing_games = MAX_CLOSING_ROUNDS * self.resolved["eval_episodes"]
        if 0 < closing_games <= log.last_row.get("episodes", 0):
            return False
        from a2c.runs import checkpoint  # Imports torch.

        with suppress(UsageError):  # It may have been killed between its last row and its save.
            return checkpoint.read(self.folder.latest).frames >= log.steps
        return False


def sweep_command(
    stop: StopRequest,
    seeds: str | None,
    vary: tuple[str, ...],
    suite: str | None,
    jobs: int,
    print_commands: bool,
    index: int | None,
    **flags: Any,
) -> None:
    """Trains the runs, or prints their commands. `flags` are the training flags that all share."""
    axes = read_axes(vary, seeds)
    if suite:
        games = sorted({"env_name", "world", "stage", "stages"} & {*axes, *flags})
        if games:
            raise UsageError(f"--suite names the games, so drop {flag_of(games[0])}.")
        axes = read_axes([f"env_name={','.join(SUITES[suite])}", *vary], seeds)
    both = sorted(axes.keys() & flags.keys())
    if both:
        raise UsageError(f"{flag_of(both[0])} is both given and varied. Drop one of the two.")
    shared = config_from_flags(flags)
    if not shared.log_dir:
        raise UsageError("sweep needs --log-dir DIR, the folder that will hold its runs.")
    root = as_path(shared.log_dir)
    if RunFolder(root).holds_run():
        raise UsageError(f"{root} is the folder of one run. Choose another --log-dir for a sweep.")
    if not axes.keys() & {"seed", "config"}:
        axes["seed"] = [shared.seed]  # The seed is in each name, so that more seeds can be added.
    grid = combinations(axes)
    configs = {root / name: config_from_flags(flags | values) for name, values in grid.items()}
    if any(config.resume for config in configs.values()):
        raise UsageError(
            "sweep does not take --resume. Repeat its command to continue it, or give --init-from "
            "to start each run from an agent's weights."
        )
    if index and index > len(configs):
        raise UsageError(f"--index must be from 1 to {len(configs)} for this sweep, not {index}.")

    jobs = min(jobs, len(configs))
    all_run_here = not (print_commands or index)
    with stdout_to_stderr():
        runs = _plan_runs(configs, chosen_settings(shared).keys() - axes, jobs, all_run_here, stop)
    if stop.requested():
        return
    if all_run_here:
        make_folder(root)
        with RunFolder(root).claimed(by="sweep"):
            _check_earlier_runs(root, runs)
            _train(runs, jobs, stop)
        _sum_up(root, runs, stop)
        return
    _check_earlier_runs(root, runs)  # Without the lock, since an array's tasks share the folder.
    for run in [runs[index - 1]] if index else runs:
        if print_commands:
            print(program(), shell_words(flags_for(run.chosen)), flush=True)
        else:
            launch(Config(**run.chosen), stop, program())


def read_axes(varied: Sequence[str], seeds: str | None) -> dict[str, list[Any]]:
    """Returns the checked values of each setting that varies, from the text of each --vary."""
    by_name = {alias: s for s in TRAINING_FLAGS.values() for alias in (s.name, *s.aliases)}
    axes: dict[str, list[Any]] = {}
    for text in [*varied, f"seed={seeds}"] if seeds else varied:
        typed, has_values, listed = text.partition("=")
        if not has_values:
            raise UsageError(f"--vary takes a setting and its values, as in lr=1,2, not {text!r}.")
        setting = by_name.get(typed.strip().lstrip("-").replace("-", "_"))
        if setting is None:
            raise UsageError(f"--vary names an {explain(typed.strip(), TRAINING_FLAGS)}")
        if setting.name in ("log_dir", "resume", "auto_resume"):
            raise UsageError(f"{setting.flag} cannot vary, because the sweep sets it for each run.")
        if setting.name in axes:
            raise UsageError(f"{setting.flag} is varied twice. List all its values in one place.")
        values = axes[setting.name] = []
        for item in _split_at_commas(listed):
            values += _read_values(setting, item)
            if math.prod(map(len, axes.values())) > MAX_RUNS:
                raise UsageError(f"a sweep can have {MAX_RUNS:,} runs at most. Split this one.")
        for value, *repeats in split_by(values, lambda value: value):
            if repeats:
                raise UsageError(f"{setting.flag} has the value {as_text(value)} twice. Keep one.")
    return axes


def _split_at_commas(listed: str) -> list[str]:
    """A comma inside quotes or brackets does not count."""
    items, depth = [""], 0
    for token in re.findall(r'"(?:\\.|[^\\"])*+"?|.', listed, re.DOTALL):
        if token in "[{":
            depth += 1
        elif token in "]}":
            depth -= 1
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items]


def _read_values(setting: Setting, item: str) -> Sequence[Any]:
    """Returns one value, or all the seeds of a range."""
    if setting.name == "seed" and re.fullmatch(r"\d+-\d+", item):
        first, last = map(setting.read, item.split("-"))
        if first > last:
            raise UsageError(f"the seeds {item} run backwards. Write {last}-{first}.")
        return range(first, last + 1)[: MAX_RUNS + 1]  # One too many is enough to be refused.
    if item.lower() == "none" and setting.default in (None, (), {}):
        return [setting.default]
    try:
        value = json.loads(item) if item.startswith(('"', "[")) else item
    except (ValueError, RecursionError):
        raise UsageError(f"{item!r} in --vary {setting.name} is not valid JSON.") from None
    return [setting.read(value)]


def combinations(axes: dict[str, list[Any]]) -> dict[str, dict[str, Any]]:
    """Returns every combination of values, by the name of its folder.

    The seed changes slowest, so that a sweep that is half done already covers every setting. A
    folder's name depends only on its own values, so adding seeds or values keeps the runs so far.
    """
    order = sorted(axes, key=lambda name: name != "seed")
    names = sorted(axes, key=lambda name: (name == "seed", name != "env_name", name))
    grid = {}
    for choices in product(*(_by_label(axes[name]).items() for name in order)):
        chosen = dict(zip(order, choices, strict=True))
        folder = ",".join(f"{name}={chosen[name][0]}" for name in names)
        if len(folder) > MAX_NAME_LENGTH:
            folder = f"{folder[:MAX_NAME_LENGTH]}-{short_digest(folder)}"
        grid[folder] = {name: value for name, (_, value) in chosen.items()}
    return grid


def _by_label(values: list[Any]) -> dict[str, Any]:
    """Labels each value for any file system and shell. A label that is not exact gets a hash."""
    labelled = {}
    lower_case = Counter(as_text(value).lower() for value in values)
    for value in values:
        text = as_text(value)
        label = re.sub(r"[^A-Za-z0-9_.+-]+", "_", text)[:MAX_VALUE_LENGTH]
        if label != text or lower_case[text.lower()] > 1:
            label = f"{label.strip('_')}-{short_digest(json.dumps(value, sort_keys=True))}"
        labelled[label] = value
    return labelled


def _plan_runs(
    configs: dict[Path, Config], shared: set[str], jobs: int, all_run_here: bool, stop: StopRequest
) -> list[Run]:
    """Returns a run for each folder, or raises one `UsageError` for all that could not start.

    Each of the `shared` settings goes only to the runs that use it, and is refused if none does.
    """
    runs = {}
    problems: dict[str, Path] = {}
    unused: dict[str, UnusedSetting] = {}
    for seeds in split_by(configs, lambda path: chosen_settings(configs[path]) | {"seed": None}):
        if stop.requested():
            return []
        settings = chosen_settings(configs[seeds[0]])
        if not all_run_here:  # This machine may lack their GPU.
            settings["device"] = "cpu"
        try:
            plan, dropped = _plan(settings, shared)
        except (UsageError, RunError) as error:
            problems.setdefault(str(error), seeds[0])
            continue
        unused |= dropped
        parent = plan.sources.init_checkpoint
        parent_sha256 = file_digest(parent.path) if parent else None
        for path in seeds:
            chosen = {k: v for k, v in chosen_settings(configs[path]).items() if k not in dropped}
            chosen.update(log_dir=str(path), auto_resume=True)
            if jobs > 1:
                _share_cores(chosen, plan, max(1, usable_cores() // jobs))
            resolved = saved_settings(plan.config) | {"seed": configs[path].seed}
            runs[path] = Run(RunFolder(path), chosen, resolved, parent_sha256)
    if problems:
        lines = [f"{path.name}: {problem}" for problem, path in problems.items()]
        heading = [f"{len(lines)} problems:"] if len(lines) > 1 else []
        raise UsageError("\n  ".join(heading + lines[:MAX_ERROR_LINES]))

    for name, reason in unused.items():
        users = sum(name in run.chosen for run in runs.values())
        if not users:
            raise reason
        log_info(f"{reason} It goes to {users} of the {len(runs)} runs.")
    return [runs[path] for path in configs]


def _plan(settings: dict[str, Any], shared: set[str]) -> tuple[Plan, dict[str, UnusedSetting]]:
    """Returns the run's plan, and each shared setting that it does not use, with the reason."""
    dropped: dict[str, UnusedSetting] = {}
    while True:
        try:
            with as_our_errors():
                return checked_plan(Config(**settings), Communicator(), None), dropped
        except UnusedSetting as error:
            if error.name not in shared & settings.keys():
                raise
            del settings[error.name]
            dropped[error.name] = error


def _share_cores(chosen: dict[str, Any], plan: Plan, cores: int) -> None:
    """Adds the threads and workers that the run would choose on a machine with `cores`."""
    import torch

    from a2c.runtime.devices import choose_threads

    config, cpu = plan.config, torch.device("cpu")
    batch_size = config.num_steps * config.num_processes
    threads = choose_threads(cpu, config.network, config.hidden_size, batch_size, cores)
    chosen["num_threads"] = chosen.get("num_threads") or threads
    if config.vec_env == "subproc" and not plan.vec_config.env.why_own_process:
        chosen["num_workers"] = chosen.get("num_workers") or min(cores, config.num_processes)


def _check_earlier_runs(root: Path, runs: list[Run]) -> None:
    """Raises `UsageError` if `root` holds any seed of these runs with another identity."""

    def without_seed(folder: RunFolder) -> str:
        return re.sub(r"(^|,)seed=\d+$", "", folder.path.name)

    experiments = {without_seed(run.folder): run for run in runs}
    growing = {without_seed(run.folder) for run in runs if not run.folder.has_checkpoint()}
    for folder in (RunFolder(file.parent) for file in sorted(root.glob("*/config.json"))):
        name = without_seed(folder)
        if name not in experiments:
            continue
        run = experiments[name]
        try:
            saved = read_run_settings(folder)
            parent = read_history(folder, saved).init_from
        except UsageError:  # A resume has the checkpoint's settings, and `compare` keeps it apart.
            continue
        keys = [key for key in changed_settings(saved, run.resolved) if key in run.resolved]
        if folder.path == run.folder.path:
            keys.append("seed")
        # The agent that --load-from-previous-stage finds matters only to seeds that have to start.
        if name in growing or not saved["load_from_previous_stage"]:
            keys.append("init_from")
        differences = [
            f"{flag_of(key)} {as_text(saved[key])}, and not {as_text(run.resolved[key])}"
            for key in keys
            if saved[key] != run.resolved[key]
        ]
        if differences:
            raise UsageError(
                f"{folder.path} holds a run with {'; '.join(differences)}. Give the same, or "
                "choose another --log-dir."
            )
        if name in growing and parent and parent.sha256 != run.parent_sha256:
            raise UsageError(
                f"{parent.path} has changed since {folder.path} began from it. Choose another "
                "--log-dir."
            )


class _Job:
    """One run's process, whose output goes to output.log in the run's folder.

    The process saves and stops when its stdin closes. That works on every system, and it also
    happens if the sweep is killed.
    """

    def __init__(self, run: Run) -> None:
        self.run, folder = run, run.folder.path
        self.output = folder / "output.log"
        folder.mkdir(parents=True, exist_ok=True)
        # With -P, a file such as a2c.py in the current folder does not hide our package.
        command = [sys.executable, "-P", "-m", "a2c.cli.sweep", str(folder), *flags_for(run.chosen)]
        # It must find the modules that we find, and must not take itself for one of several ranks.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "WORLD_SIZE": "1"}
        with self.output.open("ab") as output:
            self._output_start = output.tell()
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env
            )

    def close_stdin(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()

    def report(self, stop: StopRequest) -> None:
        """Sets the state of a run whose process has ended, and tells the user how it went."""
        self.close_stdin()
        run, status = self.run, self.process.returncode
        news = f" after {run.log().steps:,} steps"
        if status == 0 and (run.resolved["max_time"] is None or run.is_finished()):
            run.state = "finished"
            result = read_result(run.folder)
            news += f", and its agent has a mean score of {result['mean']:.4g}" if result else ""
        elif status == 0 or (stop.requested() and not 0 < status <= SIGNALLED):
            run.state = "stopped"
        else:
            run.state = "failed"
            how = f"killed, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
            news = f": {how}. See {self.output}\n{textwrap.indent(self._error(), '    ')}"
        say = log_info if run.state == "failed" else log_progress
        say(f"{run.state.capitalize()} {run.folder.path.name}{news}")

    def _error(self) -> str:
        """Returns the process's error message, or else its last lines of output."""
        lines = []
        with suppress(OSError), self.output.open("rb") as output:
            output.seek(max(self._output_start, self.output.stat().st_size - 2**16))
            lines = output.read().decode(errors="replace").splitlines()
        errors = [i for i, line in enumerate(lines) if line.startswith("error: ")]
        start = errors[-1] if errors else -MAX_ERROR_LINES
        return "\n".join(lines[start:][:MAX_ERROR_LINES])


def _train(runs: list[Run], at_once: int, stop: StopRequest) -> None:
    """Trains the unfinished runs until all have ended, or until `stop` is requested."""
    for run in filter(Run.is_finished, runs):
        run.state = "finished"
    waiting = [run for run in runs if run.state == "waiting"]
    skipped = len(runs) - len(waiting)
    skipping = f" Skipping {skipped} that are finished." if skipped else ""
    log_progress(f"Sweeping {len(runs)} runs, {at_once} at a time.{skipping}")
    with CountingBar(sum(run.resolved["num_frames"] for run in waiting), "steps") as bar:
        _run_jobs(waiting, at_once, stop, bar)


def _run_jobs(waiting: list[Run], at_once: int, stop: StopRequest, bar: CountingBar) -> None:
    steps_of_ended_runs = 0
    jobs: list[_Job] = []
    try:
        while jobs or (waiting and not stop.requested()):
            if stop.requested():
                for job in jobs:
                    job.close_stdin()
            elif waiting and len(jobs) < at_once:
                run = waiting.pop(0)
                verb = "Continuing" if run.log().steps else "Starting"
                log_progress(f"{verb} {run.folder.path.name}")
                try:
                    jobs.append(_Job(run))
                except OSError as error:
                    run.state = "failed"
                    log_info(f"Failed {run.folder.path.name}: cannot start it: {error}")
            for job in [job for job in jobs if job.process.poll() is not None]:
                jobs.remove(job)
                job.report(stop)
                steps_of_ended_runs += job.run.resolved["num_frames"]
            steps = [last_row_of(job.run.folder.progress).get("frames", 0) for job in jobs]
            bar.advance(steps_of_ended_runs + sum(steps) - bar.done)
            time.sleep(0.1)
    except KeyboardInterrupt:  # The second Ctrl-C does not wait for saves.
        for job in jobs:
            job.process.kill()
            job.process.wait()
        raise


def _sum_up(root: Path, runs: list[Run], stop: StopRequest) -> None:
    finished = sum(run.state == "finished" for run in runs)
    failed = [f"\n  {run.folder.path}" for run in runs if run.state == "failed"]
    log_info(f"{finished} of {len(runs)} runs are finished.")
    if finished + len(failed) < len(runs):
        log_info("Repeat the command to continue those that stopped or did not start.")
    if finished:
        log_info(f"Compare them with: {program()} compare {shell_words([str(root)])}")
    if failed and not stop.requested():  # After a signal, the exit status is the signal's.
        raise RunError(f"{len(failed)} failed. Repeat the command to try again:{''.join(failed)}")


def _stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)  # The sweep writes nothing, so this returns only when its end is closed.
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:  # This also interrupts a system call in which an environment hangs.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_closed, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # An environment must not wait on the pipe.
    for _ in range(SECONDS_TO_SAVE):  # The run of a sweep that was just killed may still be saving.
        with suppress(UsageError), RunFolder(Path(sys.argv[1])).claimed():
            break
        time.sleep(1)
    sys.argv[0] = "a2c"  # For the command that the run prints on how to resume it.
    sys.exit(main(sys.argv[2:]))
