"""Sends a run's settings and metrics to Weights & Biases or MLflow.

The tracker's library runs in a process of its own (tracker_process.py). There it cannot stall or
end the run, take over its signals and output, or draw from its random generators.
"""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from a2c.errors import UsageError
from a2c.metrics.writers import Row, Writer, scalars
from a2c.runs.atomic import write_atomically
from a2c.runtime.terminal import log_info
from envs.errors import missing_extra, one_line

# Longer than the libraries' own retries. Training goes on meanwhile.
SECONDS_TO_ANSWER = 600
SECONDS_TO_CLOSE = 30
ROWS_PER_REQUEST = 200
MOST_WAITING_ROWS = 100_000


def check_installed(name: str) -> None:
    """Raises a `UsageError` that names the extra to install, if the tracker `name` is missing."""
    found = find_spec(name)
    if found is None or found.origin is None:  # A folder of logs called wandb/ has no origin.
        raise UsageError(missing_extra(f"--logger {name}", name, name))


def open_tracker(name: str, folder: Path, settings: dict[str, Any], first_step: int) -> Writer:
    """Returns at once a writer to the tracker `name`, which is "wandb" or "mlflow".

    The run in `folder` continues the tracker's run that it had before, from `first_step`. The
    writer never raises an error. If the tracker fails, it warns once and drops all later rows.
    """
    return _Tracker(name, folder.resolve(), settings, first_step)


class _Tracker:
    """Queues rows for a thread, which passes them on to the tracker's process."""

    def __init__(self, name: str, folder: Path, settings: dict[str, Any], first_step: int) -> None:
        self._name, self._folder = name, folder
        self._rows: SimpleQueue[tuple[int, float, Row] | None] = SimpleQueue()  # None ends it.
        self._process: subprocess.Popen[bytes] | None = None
        self._asked_at: float | None = None
        self._has_failed, self._failing = False, threading.Lock()
        self._thread = threading.Thread(target=self._run, args=(settings, first_step), daemon=True)
        self._thread.start()

    def write(self, step: int, metrics: Row) -> None:
        if (asked_at := self._asked_at) and time.monotonic() - asked_at > SECONDS_TO_ANSWER:
            self._give_up(f"it has not answered for {SECONDS_TO_ANSWER} s")
        if self._rows.qsize() > MOST_WAITING_ROWS:
            self._give_up("it cannot keep up, so raise --log-interval")
        if not self._has_failed:
            self._rows.put((step, time.time(), scalars(metrics)))

    def close(self) -> None:
        self._rows.put(None)
        try:
            self._thread.join(SECONDS_TO_CLOSE)
        finally:
            if self._thread.is_alive():
                self._give_up(f"it did not finish within {SECONDS_TO_CLOSE} s of the run's end")

    def _run(self, settings: dict[str, Any], first_step: int) -> None:
        # -P keeps the script's folder off the path, where our tensorboard.py would hide theirs.
        command = [sys.executable, "-P", str(Path(__file__).with_name("tracker_process.py"))]
        try:
            with subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # So that Ctrl-C leaves it to send the last rows.
            ) as self._process:
                self._start(settings, first_step)
                self._send_rows()
        except Exception as error:
            self._give_up(one_line(error))

    def _start(self, settings: dict[str, Any], first_step: int) -> None:
        id_file = self._folder / f"{self._name}.json"
        home = {"folder": str(self._folder), "inode": self._folder.stat().st_ino}
        run = self._ask(
            tracker=self._name,
            run_id=_earlier_run_id(id_file, home),
            folder=str(self._folder),
            settings=settings,
            first_step=first_step,
        )
        write_atomically(id_file, json.dumps({"run_id": run["run_id"], **home}).encode())
        log_info(f"Logging to {self._name}: {run['location']}")

    def _send_rows(self) -> None:
        is_last = False
        while not is_last:
            rows = [self._rows.get()]
            while len(rows) < ROWS_PER_REQUEST and not self._rows.empty():
                rows.append(self._rows.get())
            is_last = None in rows
            self._ask(rows=[row for row in rows if row], is_last=is_last)

    def _ask(self, **request: Any) -> dict[str, Any]:
        assert self._process and self._process.stdin and self._process.stdout
        self._asked_at = time.monotonic()
        self._process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        self._asked_at = None
        answer: dict[str, Any] = json.loads(line) if line else {"error": "its process died"}
        if "error" in answer:
            self._give_up(answer["error"])
            raise ChildProcessError
        return answer

    def _give_up(self, why: str) -> None:
        with self._failing:
            if not self._has_failed:
                self._has_failed = True
                log_info(
                    f"Warning: nothing more is logged to {self._name} ({why[:300]}). "
                    "The run and its own logs are not affected."
                )
        if self._process:
            self._process.kill()


def _earlier_run_id(id_file: Path, home: dict[str, Any]) -> str | None:
    """A renamed folder keeps its inode and a restored one its path. A copy has neither."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        saved = json.loads(id_file.read_bytes())
        if any(saved[key] == home[key] for key in home) and str(saved["run_id"]).isalnum():
            return str(saved["run_id"])
    return None
