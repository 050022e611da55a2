"""Sends a run's settings and metrics to Weights & Biases or MLflow.

Each library is called from a thread of ours, which training never waits for. The libraries' own
background modes would not do: both block while they open a run, and wait without limit at exit.

A run folder has a link to its run in each tracker. That is the file wandb.json or mlflow.json,
which holds the run's id, so that a resume continues the same run.
"""

import json
import logging
import os
import re
import secrets
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil
from filelock import FileLock

from a2c.envs.errors import missing_extra, one_line
from a2c.errors import UsageError
from a2c.metrics.writers import Row, Writer, evaluation_row, scalars
from a2c.runs.atomic import write_atomically
from a2c.runs.folder import RunFolder
from a2c.runtime.terminal import log_info

DEFAULT_PROJECT = "a2c"
SECONDS_TO_ANSWER = 600  # This is longer than the libraries' own retries.
SECONDS_TO_CLOSE = 28  # With a second to abort each of two trackers, that makes 30 s.
SECONDS_TO_ABORT = 1
SECONDS_BETWEEN_BATCHES = 1  # A batch costs far less than its rows would singly.
ROWS_PER_BATCH = 1000
MAX_WAITING_ROWS = 100_000


class Point(NamedTuple):
    """The numbers of one log row."""

    step: int
    unix_time: float
    numbers: dict[str, float]


def check_installed(name: str) -> None:
    """Raises a `UsageError` that names the extra to install, if the tracker `name` is missing."""
    found = find_spec(name)
    if found is None or found.origin is None:  # A folder of logs called wandb/ has no origin.
        raise UsageError(missing_extra(f"--logger {name}", name, name))


def saved_link(name: str, folder: RunFolder) -> dict[str, Any]:
    """Returns the folder's link to a tracker. It is empty if there is none or the folder is a copy.

    A renamed folder keeps its inode, and a restored folder keeps its path. A copy keeps neither.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        link: dict[str, Any] = json.loads((folder.path / f"{name}.json").read_bytes())
        is_original = any(link[key] == value for key, value in _identity(folder).items())
        if is_original and re.fullmatch(r"[^/\\']+", link["run_id"]):
            return link
    return {}


def _identity(folder: RunFolder) -> dict[str, Any]:
    return {"folder": str(folder.path.resolve()), "inode": folder.path.stat().st_ino}


class Trackers(Writer):
    """Writes to the trackers in `settings["logger"]`, and never raises their errors."""

    def __init__(self, folder: RunFolder, settings: dict[str, Any], first_step: int) -> None:
        json_settings = json.loads(json.dumps(settings, default=str))
        self._threads = [
            _TrackerThread(tracker_class(folder, json_settings, first_step))
            for tracker_class in (_Wandb, _Mlflow)
            if tracker_class.name in settings["logger"]
        ]
        for thread in self._threads:
            thread.start()

    def write(self, step: int, metrics: Row) -> None:
        point = Point(step, time.time(), scalars(metrics))
        for thread in self._threads:
            thread.put(point)

    def close(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        try:
            for thread in self._threads:
                thread.closing.set()
            for thread in self._threads:
                if not thread.is_dropped:
                    thread.join(max(deadline - time.monotonic(), 0))
        finally:  # A second Ctrl-C cuts the wait short.
            for thread in self._threads:
                thread.abort_if_unfinished()


class _TrackerThread(threading.Thread):
    """Calls one tracker with the rows from a queue. It drops a tracker that fails or hangs."""

    def __init__(self, tracker: "_Tracker") -> None:
        super().__init__(name=tracker.name, daemon=True)
        self.closing = threading.Event()
        self.is_dropped = False
        self._tracker = tracker
        self._queue: SimpleQueue[Point] = SimpleQueue()
        self._busy_since: float | None = time.monotonic()  # None while the thread is idle.
        self._drop_lock = threading.Lock()

    def put(self, point: Point) -> None:
        busy_since = self._busy_since
        if busy_since is not None and time.monotonic() - busy_since > SECONDS_TO_ANSWER:
            self._drop(f"it has not answered for {SECONDS_TO_ANSWER} s")
        if self._queue.qsize() > MAX_WAITING_ROWS:
            self._drop("it cannot keep up, so raise --log-interval")
        if not self.is_dropped:
            self._queue.put(point)

    def abort_if_unfinished(self) -> None:
        if self.is_alive():
            self._drop("it did not finish in time at the run's end")
            self._tracker.abort()
            self.join(SECONDS_TO_ABORT)

    def run(self) -> None:
        try:
            self._tracker.load_link()
            location = self._tracker.open()
            if not self.is_dropped:
                log_info(f"Logging to {self.name}: {location}")
            self._send(self._tracker.missing_points())
            self._send_until_closed()
            self._tracker.finish()
        except (Exception, SystemExit) as error:
            self._drop(one_line(error))
        with suppress(Exception, SystemExit):
            self._tracker.clean_up()

    def _send_until_closed(self) -> None:
        is_closed = False
        while not (is_closed or self.is_dropped):
            self._busy_since = None
            is_closed = self.closing.wait(SECONDS_BETWEEN_BATCHES)
            self._send(self._queue.get() for _ in range(self._queue.qsize()))

    def _send(self, points: Iterator[Point]) -> None:
        while not self.is_dropped:
            self._busy_since = time.monotonic()
            batch = list(islice(points, ROWS_PER_BATCH))
            if not batch:
                return
            self._tracker.log(batch)

    def _drop(self, reason: str) -> None:
        with self._drop_lock:
            if not self.is_dropped:
                self.is_dropped = True
                log_info(
                    f"Warning: nothing more is logged to {self.name} ({reason[:300]}). "
                    "The run and its own logs are not affected."
                )


class _Tracker:
    """The calls to one library. They may block or raise, since a `_TrackerThread` makes them."""

    name: str

    def __init__(self, folder: RunFolder, settings: dict[str, Any], first_step: int) -> None:
        self._folder = folder
        self._settings = settings
        self._first_step = first_step  # It is over 1 in a resumed run.

    def load_link(self) -> None:
        """Reads the folder's link, or makes a link with a new id."""
        self._link = saved_link(self.name, self._folder) or {"run_id": secrets.token_hex(16)}
        self._save_link()

    def open(self) -> str:
        """Starts or continues the tracker's run, and returns where the user can find it."""
        raise NotImplementedError

    def missing_points(self) -> Iterator[Point]:
        """Yields the rows from before a resume that the tracker never received."""
        return iter(())

    def log(self, points: list[Point]) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Marks the tracker's run as finished."""
        raise NotImplementedError

    def clean_up(self) -> None:
        """Ends any process that the library started. It is called even after a failure."""

    def abort(self) -> None:
        """Kills whatever would hold up Python's exit. The trainer's thread calls this."""

    def _save_link(self, **changes: Any) -> None:
        self._link |= changes | _identity(self._folder)
        write_atomically(self._folder.path / f"{self.name}.json", json.dumps(self._link).encode())


class _Wandb(_Tracker):
    """Logs to the W&B run that the user has open, or else to a run of our own."""

    name = "wandb"
    _owns_service = False  # wandb works through a child process, which it calls its service.

    def open(self) -> str:
        import wandb

        has_service = "WANDB_SERVICE" in os.environ
        run: Any = wandb.run
        # After `wandb.teardown`, `wandb.run` is a dead run. Only a disabled run needs no service.
        self._is_users_run = run is not None and (has_service or run.disabled)
        if not self._is_users_run:
            self._owns_service = not has_service
            run = self._start_run()
        self._run = run

        if self._is_users_run or run.sweep_id:
            run.config.setdefaults(self._settings)
        else:
            run.config.update(self._settings, allow_val_change=True)
        if self._first_step > 1:
            run.summary["resumed_at_step"] = self._first_step
        if run.disabled:
            return "nowhere, since it is disabled"
        return str(Path(run.dir).parent if run.offline else run.url)

    def _start_run(self) -> Any:
        import wandb

        given = wandb.setup().settings  # These come from the user's variables and wandb's files.
        needs_key = given.mode not in ("offline", "dryrun", "disabled")
        if needs_key and not wandb.login(prompt=False, verify=False):
            raise PermissionError("run `wandb login`, or set WANDB_MODE=offline")
        defaults = {}
        if not (given.fork_from or given.resume_from):
            defaults["resume"] = "allow"
        if not (given.sweep_id or given.launch):  # Otherwise W&B's agent has chosen the run.
            defaults["run_id"] = self._link["run_id"]
            defaults["project"] = self._link.get("project") or DEFAULT_PROJECT
            defaults["entity"] = self._link.get("entity", "")
            defaults["run_name"] = self._folder.path.resolve().name
        settings = wandb.Settings(
            **{key: value for key, value in defaults.items() if value and not getattr(given, key)},
            console="off",
            silent=True,
            stop_fn=lambda: None,  # Otherwise the server could send the trainer a SIGINT.
            finish_timeout=SECONDS_TO_CLOSE,
            finish_timeout_raises=True,
        )
        run = wandb.init(dir=os.environ.get("WANDB_DIR", self._folder.path), settings=settings)
        self._save_link(run_id=run.id, project=run.project, entity=run.entity)
        # wandb drops rows whose step goes back, as it can in a resume. So our step is a metric.
        run.define_metric("*", step_metric="global_step")
        return run

    def log(self, points: list[Point]) -> None:
        for point in points:
            self._run.log(point.numbers | {"global_step": point.step})

    def finish(self) -> None:
        if not self._is_users_run:
            self._run.finish()

    def clean_up(self) -> None:
        if self._owns_service:
            import wandb

            wandb.teardown()

    def abort(self) -> None:
        if self._owns_service:
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if child.name().startswith("wandb-core"):
                        child.kill()


class _Mlflow(_Tracker):
    """Logs to an MLflow store, which is a server, an SQLite file or a folder."""

    name = "mlflow"

    def open(self) -> str:
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        # Both of these would draw from `random`, which the user's environment may depend on.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        for chatty_logger in ("mlflow.store.db.utils", "alembic.runtime"):
            logging.getLogger(chatty_logger).setLevel(logging.WARNING)
        uri = self._choose_store()
        path = _local_path(uri)
        is_sqlite = uri.startswith("sqlite:")
        self._is_folder = path is not None and not is_sqlite
        with ExitStack() as stack:
            if path:  # The runs of a sweep start together, and each would make the store.
                stack.enter_context(FileLock(path.with_name(f".{path.name}.lock")))
                if is_sqlite and not path.exists():
                    _create_sqlite_store(path)
            self._client = mlflow.MlflowClient(uri)
            run = self._existing_run() or self._new_run()
        self._run_id = run.info.run_id
        self._already_logged = run.data
        self._save_link(run_id=self._run_id)
        self._client.update_run(self._run_id, status="RUNNING")
        self._log_settings()
        uri_without_password = re.sub("//[^/]*@", "//", uri)
        return f"run {self._run_id} in {uri_without_password}"

    def _choose_store(self) -> str:
        """Returns the user's store, or else the default store that the run began in."""
        import mlflow

        uri: str = mlflow.get_tracking_uri()
        if not mlflow.is_tracking_uri_set():  # The default moves with the working directory.
            earlier_uri = self._link.get("store", uri)
            earlier_path = _local_path(earlier_uri)
            if earlier_path and earlier_path.exists():
                uri = earlier_uri
            self._link["store"] = uri
        return uri

    def _existing_run(self) -> Any:
        """Returns the run that the user or the link names, or None if the store lacks the run."""
        from mlflow.exceptions import MlflowException

        if os.environ.get("MLFLOW_RUN_ID"):
            return self._client.get_run(os.environ["MLFLOW_RUN_ID"])
        try:
            run = self._client.get_run(self._link["run_id"])
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _new_run(self) -> Any:
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment_by_name()
        # The store picks a run's id. The tag finds a run that was killed before we saved that id.
        our_id = self._link["run_id"]
        tagged_runs = self._client.search_runs([experiment], f"tags.a2c_id = '{our_id}'")
        if tagged_runs:
            return tagged_runs[0]
        run_name = self._folder.path.resolve().name
        return self._client.create_run(experiment, tags={"a2c_id": our_id}, run_name=run_name)

    def _experiment_by_name(self) -> str:
        """Returns the id of the experiment, which it makes if necessary."""
        from mlflow.exceptions import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_PROJECT)
        if self._client.get_experiment_by_name(name) is None:
            with suppress(MlflowException):  # Another run may have just made it.
                self._client.create_experiment(name)
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            raise LookupError(f"cannot make the experiment {name}. Set MLFLOW_EXPERIMENT_NAME")
        return str(experiment.experiment_id)

    def _log_settings(self) -> None:
        """Logs the settings as parameters. Those cannot change, so a resume's changes are tags."""
        from mlflow.entities import Param, RunTag

        logged = self._already_logged
        params, tags = [], []
        if self._first_step > 1:
            tags.append(RunTag("resumed_at_step", str(self._first_step)))
        for name, value in self._settings.items():
            text = value if isinstance(value, str) else json.dumps(value)
            tag = f"resumed_with.{name}"
            if name not in logged.params:
                params.append(Param(name, text))
            elif text != logged.tags.get(tag, logged.params[name]):
                tags.append(RunTag(tag, text))
        self._client.log_batch(self._run_id, params=params, tags=tags, synchronous=True)

    def missing_points(self) -> Iterator[Point]:
        logged_steps = self._steps_with("frames")
        for row in _rows_before(self._first_step, self._folder.progress):
            if row["frames"] not in logged_steps:
                yield Point(row["frames"], time.time(), scalars(row))
        logged_steps = self._steps_with("eval/frames")
        for row in _rows_before(self._first_step, self._folder.evaluations):
            if row["frames"] not in logged_steps:
                yield Point(row["frames"], time.time(), scalars(evaluation_row(row)))

    def _steps_with(self, key: str) -> set[int]:
        if key not in self._already_logged.metrics:
            return set()
        return {metric.step for metric in self._client.get_metric_history(self._run_id, key)}

    def log(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for step, unix_time, numbers in points:
            # The step count goes last, since `missing_points` takes it as a sign of a whole row.
            for name in sorted(numbers, key=lambda name: name in ("frames", "eval/frames")):
                metrics.append(Metric(self._key(name), numbers[name], int(unix_time * 1000), step))
        self._client.log_batch(self._run_id, metrics, synchronous=True)

    def _key(self, name: str) -> str:
        """Returns a key that MLflow accepts, and that no other name gets."""
        is_valid = re.fullmatch(r"[\w -]+(/[\w -]+)*", name) and len(name.encode()) <= 250
        if not is_valid or (self._is_folder and name in ("eval", "actions")):
            readable_part = re.sub(r"[^\w -]", "_", name)[:50]
            return f"{readable_part}.{zlib.crc32(name.encode()):08x}"
        if self._is_folder:
            # Each key is a file, so `a` and `a/b` would clash. Only our own groups are subfolders.
            return re.sub(r"(?<!^eval)(?<!^actions)/", ".", name)
        return name

    def finish(self) -> None:
        self._client.set_terminated(self._run_id)


def _local_path(uri: str) -> Path | None:
    """Returns the SQLite file or the folder of an MLflow store, or None for a server."""
    from mlflow.utils.file_utils import local_file_uri_to_path

    if uri.startswith("sqlite:"):
        from sqlalchemy import make_url

        file = make_url(uri).database or ":memory:"
        return None if file.startswith((":memory:", "file:")) else Path(file).absolute()
    is_bare_path = "://" not in uri and not uri.startswith(("databricks", "arn:"))
    if is_bare_path or uri.startswith("file:"):
        return Path(local_file_uri_to_path(uri)).absolute()
    return None


def _create_sqlite_store(path: Path) -> None:
    """Makes the store atomically, since MLflow cannot open one that a kill left half made."""
    import mlflow

    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        mlflow.MlflowClient(f"sqlite:///{scratch}/new.db")
        write_atomically(path, Path(scratch, "new.db").read_bytes())


def _rows_before(step: int, log: Path) -> Iterator[Row]:
    with suppress(FileNotFoundError), log.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # The trainer may be half way through the last line.
                row = json.loads(line)
                if row["frames"] >= step:
                    return
                yield row
