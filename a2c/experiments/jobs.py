"""Trains a sweep's runs in processes of their own, a few at a time, and shows their progress."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from a2c.experiments.run_logs import is_number
from a2c.experiments.sweep_plan import SweepRun
from a2c.runs.result import logged_steps, read_result
from a2c.runtime.process import SIGNALLED, StopRequest
from a2c.runtime.terminal import log_info, progress_bar

OUTPUT_FILE = "output.log"
POLL_SECONDS = 0.1
# Without a terminal, a line of progress takes the bar's place this often.
REPORT_SECONDS = 60
MAX_ERROR_LINES = 12
# A failed run's error is looked for in this much of the end of its output.
TAIL_BYTES = 1 << 16


@dataclass
class Outcome:
    """What became of a sweep's runs. A run in neither list can be continued."""

    finished: list[SweepRun] = field(default_factory=list)
    failed: list[SweepRun] = field(default_factory=list)


class Job:
    """One run's process, whose output goes to output.log in the run's folder.

    The process saves and stops when its stdin closes. That works on every system, and it also
    happens if the sweep is killed.
    """

    def __init__(self, run: SweepRun, command: list[str]) -> None:
        self.run = run
        self.output = run.folder.path / OUTPUT_FILE
        run.folder.path.mkdir(parents=True, exist_ok=True)
        # It must find the modules that we find, and must not take itself for one of several ranks.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "WORLD_SIZE": "1"}
        with self.output.open("ab") as output:
            self._output_start = output.tell()
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env
            )

    def ask_to_stop(self) -> None:
        """Makes the run save and end, and returns at once."""
        assert self.process.stdin is not None
        self.process.stdin.close()

    def close(self) -> None:
        """Ends the process at once, if it is still there."""
        self.process.kill()
        self.process.wait()
        self.ask_to_stop()

    def describe_failure(self) -> str:
        """Returns how the process ended, with its error or else its last lines of output."""
        status = self.process.returncode
        how = f"killed, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
        try:
            with self.output.open("rb") as output:
                output.seek(max(self._output_start, self.output.stat().st_size - TAIL_BYTES))
                lines = output.read().decode(errors="replace").splitlines()
        except OSError:
            return how
        errors = [i for i, line in enumerate(lines) if line.startswith("error: ")]
        shown = lines[errors[-1] :][:MAX_ERROR_LINES] if errors else lines[-MAX_ERROR_LINES:]
        return f"{how}. See {self.output}\n" + textwrap.indent("\n".join(shown), "    ")


def run_jobs(
    runs: list[SweepRun], jobs: int, command: Callable[[SweepRun], list[str]], stop: StopRequest
) -> Outcome:
    """Trains the unfinished runs, `jobs` at a time, until all have ended or `stop` is requested."""
    outcome = Outcome()
    waiting: deque[SweepRun] = deque()
    running: list[Job] = []
    for run in runs:
        if run.is_finished():
            outcome.finished.append(run)
        else:
            waiting.append(run)
    skipped = f" Skipping {len(outcome.finished)} that are finished." if outcome.finished else ""
    log_info(f"Sweeping {len(runs)} runs, {jobs} at a time.{skipped}")
    try:
        with closing(_Progress(runs, outcome)) as progress:
            while running or (waiting and not stop.requested()):
                if stop.requested():
                    for job in running:
                        job.ask_to_stop()
                elif waiting and len(running) < jobs:
                    run = waiting.popleft()
                    _start(run, command(run), running, outcome)
                for job in [job for job in running if job.process.poll() is not None]:
                    running.remove(job)
                    job.close()
                    _record(job, outcome, stop)
                progress.update([job.run for job in running])
                time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:  # The second Ctrl-C does not wait for saves.
        for job in running:
            job.close()
        raise
    return outcome


def _start(run: SweepRun, command: list[str], running: list[Job], outcome: Outcome) -> None:
    name = run.folder.path.name
    verb = "Continuing" if logged_steps(run.folder) else "Starting"
    try:
        running.append(Job(run, command))
    except OSError as error:
        outcome.failed.append(run)
        log_info(f"Failed {name}: cannot start it: {error}")
    else:
        log_info(f"{verb} {name}")


def _record(job: Job, outcome: Outcome, stop: StopRequest) -> None:
    """Adds a job that has ended to `outcome`, and tells the user how it went."""
    run = job.run
    status = job.process.returncode
    log = run.log()
    name = run.folder.path.name
    was_signalled = status < 0 or status > SIGNALLED
    if status == 0 and (run.resolved["max_time"] is None or run.is_finished()):
        outcome.finished.append(run)
        score = log.last_row.get("mean_score")
        scored = f", mean score {score:.4g} in training" if is_number(score) else ""
        result = read_result(run.folder)
        if result:
            scored = f", and its agent has a mean score of {result['mean']:.4g}"
        log_info(f"Finished {name} after {log.steps:,} steps{scored}")
    elif status == 0 or (was_signalled and stop.requested()):
        log_info(f"Stopped {name} after {log.steps:,} steps")
    else:
        outcome.failed.append(run)
        log_info(f"Failed {name}: {job.describe_failure()}")


class _Progress:
    """One bar for the steps of all runs. A run that has ended counts in full."""

    def __init__(self, runs: list[SweepRun], outcome: Outcome) -> None:
        self._outcome = outcome
        self._count = len(runs)
        self._steps = {run.folder.path: logged_steps(run.folder) for run in runs}
        self._total = sum(run.resolved["num_frames"] for run in runs)
        self._bar = progress_bar(self._total, "steps", self._steps_done([]))
        self._reported_at = time.monotonic()

    def update(self, running: list[SweepRun]) -> None:
        steps = self._steps_done(running)
        failed = len(self._outcome.failed)
        status = f"{len(self._outcome.finished)} of {self._count} finished, {len(running)} running"
        if failed:
            status += f", {failed} failed"
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.update(steps - self._bar.n)
        if self._bar.disable and time.monotonic() - self._reported_at >= REPORT_SECONDS:
            self._reported_at = time.monotonic()
            log_info(f"{steps / self._total:.0%} of all steps: {status}")

    def close(self) -> None:
        self._bar.close()

    def _steps_done(self, running: list[SweepRun]) -> int:
        self._steps |= {run.folder.path: logged_steps(run.folder) for run in running}
        for run in self._outcome.finished + self._outcome.failed:
            self._steps[run.folder.path] = run.resolved["num_frames"]
        return sum(self._steps.values())
