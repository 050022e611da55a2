"""The `sweep` command, which trains one run for each combination of seeds and settings.

Run as a module, this file trains one such run. Its arguments are the run's folder and its flags.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from a2c.cli.commands import TRAINING_FLAGS
from a2c.cli.flags import config_from_flags, flags_for, program
from a2c.cli.main import main
from a2c.errors import RunError, UsageError
from a2c.experiments.grid import combinations, read_axes
from a2c.experiments.jobs import run_jobs
from a2c.experiments.suites import GAME_SETTINGS, SUITES
from a2c.experiments.sweep_plan import SweepRun, check_memory, check_same_as_earlier, plan_sweep
from a2c.runs.folder import RunFolder, as_path
from a2c.runs.output_files import make_folder, stdout_to_stderr
from a2c.runtime.process import StopRequest
from a2c.runtime.terminal import log_info, shell_words
from a2c.settings.config import Config, chosen_settings
from a2c.startup.launch import launch

# The time that a run has for its last save, once its sweep has stopped or died.
SECONDS_TO_SAVE = 60


def sweep_command(
    stop: StopRequest,
    *,
    seeds: str | None,
    vary: tuple[str, ...],
    suite: str | None,
    jobs: int,
    print_commands: bool,
    index: int | None,
    **flags: Any,
) -> None:
    """Trains the runs, or prints their commands. `flags` are the training flags that all share."""
    axes = _axes(vary, seeds, suite, flags)
    shared = config_from_flags(flags)
    root = _sweep_folder(shared)
    if not axes.keys() & {"seed", "config"}:
        axes["seed"] = [shared.seed]  # The seed is in each name, so that more seeds can be added.
    configs = {
        root / combination.name: config_from_flags(flags | combination.values)
        for combination in combinations(axes)
    }
    if any(config.resume for config in configs.values()):
        raise UsageError(
            "sweep does not take --resume. Repeat its command to continue it, or give --init-from "
            "to start each run from an agent's weights."
        )
    if index is not None and index > len(configs):
        raise UsageError(f"--index must be from 1 to {len(configs)} for this sweep, not {index}.")

    jobs = min(jobs, len(configs))
    shared_names = chosen_settings(shared).keys() - axes.keys()
    all_run_here = not (print_commands or index)  # If not, this machine may lack their GPU.
    with stdout_to_stderr():
        runs = plan_sweep(configs, shared_names, jobs, stop, check_device=all_run_here)
    if stop.requested():
        return
    if all_run_here:
        _train_all(root, runs, jobs, stop)
        return
    check_same_as_earlier(root, runs)  # Without the sweep's lock, since an array's tasks share it.
    selected = [runs[index - 1]] if index else runs
    for run in selected:
        if print_commands:
            print(program(), shell_words(flags_for(run.chosen)), flush=True)
        else:
            launch(Config(**run.chosen), stop, program())


def _axes(
    vary: tuple[str, ...], seeds: str | None, suite: str | None, flags: dict[str, Any]
) -> dict[str, list[Any]]:
    """Returns the values of each setting that varies."""
    axes = read_axes(vary, seeds, TRAINING_FLAGS)
    if suite:
        games = sorted(GAME_SETTINGS & {*axes, *flags})
        if games:
            raise UsageError(f"--suite names the games, so drop {TRAINING_FLAGS[games[0]].flag}.")
        axes = read_axes([f"env_name={','.join(SUITES[suite])}", *vary], seeds, TRAINING_FLAGS)
    both = sorted(axes.keys() & flags.keys())
    if both:
        flag = TRAINING_FLAGS[both[0]].flag
        raise UsageError(f"{flag} is both given and varied. Drop one of the two.")
    return axes


def _sweep_folder(shared: Config) -> Path:
    if not shared.log_dir:
        raise UsageError("sweep needs --log-dir DIR, the folder that will hold its runs.")
    root = as_path(shared.log_dir)
    if RunFolder(root).holds_run():
        raise UsageError(f"{root} is the folder of one run. Choose another --log-dir for a sweep.")
    return root


def _train_all(root: Path, runs: list[SweepRun], jobs: int, stop: StopRequest) -> None:
    check_memory(runs, jobs)
    make_folder(root)
    with RunFolder(root).claimed(by="sweep"):
        check_same_as_earlier(root, runs)
        outcome = run_jobs(runs, jobs, _job_command, stop)
    left = len(runs) - len(outcome.finished) - len(outcome.failed)
    log_info(f"{len(outcome.finished)} of {len(runs)} runs are finished.")
    if left:
        log_info(f"Repeat the command to continue the {left} that stopped or did not start.")
    if outcome.finished:
        log_info(f"Compare them with: {program()} compare {shell_words([str(root)])}")
    if outcome.failed:
        names = "".join(f"\n  {run.folder.path}" for run in outcome.failed)
        message = f"{len(outcome.failed)} failed. Repeating the command tries them again:{names}"
        if not stop.requested():
            raise RunError(message)
        log_info(message)  # The exit status is the signal's.


def _job_command(run: SweepRun) -> list[str]:
    # With -P, a file such as a2c.py in the current folder does not hide our package.
    job = [sys.executable, "-P", "-m", "a2c.cli.sweep", str(run.folder.path)]
    return [*job, *flags_for(run.chosen)]


def _stop_when_closed(pipe: int) -> None:
    os.read(pipe, 1)  # The sweep writes nothing, so this returns only when its end is closed.
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:  # This also interrupts a system call in which an environment hangs.
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(SECONDS_TO_SAVE)
    os._exit(1)


def _wait_for_lock(folder: RunFolder) -> None:
    """The run of a sweep that was killed a moment ago may still be saving."""
    for _ in range(SECONDS_TO_SAVE):
        with suppress(UsageError), folder.claimed():
            return
        time.sleep(1)


if __name__ == "__main__":
    threading.Thread(target=_stop_when_closed, args=[os.dup(0)], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # An environment must not wait on the pipe.
    _wait_for_lock(RunFolder(Path(sys.argv[1])))
    sys.argv[0] = "a2c"  # For the command that the run prints on how to resume it.
    sys.exit(main(sys.argv[2:]))
