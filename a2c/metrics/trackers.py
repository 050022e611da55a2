"""Sends a run's settings and numbers to TensorBoard, and to Weights & Biases or MLflow.

The last two are called from threads of ours, which training never waits for. The libraries' own
background modes would not do: both block while they open a run, and wait without limit at exit.
No such thread may draw from `random`, since the user's environment may depend on it.

A run folder's link to a tracker is wandb.json or mlflow.json. It holds the id of the tracker's
run, so that a resume continues that run.
"""

import json
import logging
import os
import re
import secrets
import threading
import time
import zlib
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import psutil
from filelock import FileLock
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from a2c.envs.errors import missing_extra, one_line
from a2c.errors import UsageError
from a2c.runs.folder import RunFolder, write_atomically, write_json, writing
from a2c.runtime.terminal import log_info

DEFAULT_PROJECT = "a2c"
SECONDS_TO_CLOSE = 28  # With a second to abort each of two trackers, that makes 30 s.
SECONDS_TO_ABORT = 1
MAX_WAITING_ROWS = 100_000

Point = tuple[int, float, dict[str, float]]  # A row's step, its Unix time and its numbers.


class TensorBoard:
    """Writes a new event file. `SummaryWriter` would not do: a full disk kills its thread."""

    def __init__(self, folder: Path, settings: dict[str, Any], first_step: int) -> None:
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        with writing(self._path):
            self._records = RecordWriter(self._path.open("wb"))
        self._add_event(file_version="brain.Event:2")
        # This makes TensorBoard hide what the run logged from `first_step` on before a resume.
        self._add_event(step=first_step, session_log=SessionLog(status=SessionLog.START))
        # The lines are indented, so that Markdown shows a user's text as it is.
        text = "\n".join(f"    {name} = {json.dumps(value)}" for name, value in settings.items())
        self._add_event(step=first_step, summary=text_pb("settings", text))

    def write(self, step: int, numbers: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in numbers.items()]
        self._add_event(step=step, summary=Summary(value=values))

    def close(self) -> None:
        with suppress(OSError):
            self._records.close()

    def _add_event(self, **fields: Any) -> None:
        with writing(self._path):
            self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._records.flush()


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


class Trackers:
    """Writes to the trackers in `settings["logger"]`, and never raises their errors."""

    def __init__(self, folder: RunFolder, settings: dict[str, Any]) -> None:
        classes = {"wandb": _Wandb, "mlflow": _Mlflow}
        self._trackers = [classes[name](name, folder, settings) for name in set(settings["logger"])]
        for tracker in self._trackers:
            tracker.start()

    def write(self, step: int, numbers: dict[str, float]) -> None:
        for tracker in self._trackers:
            if tracker.queue.qsize() > MAX_WAITING_ROWS:
                tracker.drop("it cannot keep up, so raise --log-interval")
            if not tracker.is_dropped:
                tracker.queue.put((step, time.time(), numbers))

    def close(self) -> None:
        deadline = time.monotonic() + SECONDS_TO_CLOSE
        try:
            for tracker in self._trackers:
                tracker.closing.set()
            for tracker in self._trackers:
                tracker.join(max(deadline - time.monotonic(), 0))
        finally:  # A second Ctrl-C cuts the wait short.
            for tracker in self._trackers:
                if tracker.is_alive():
                    tracker.drop("it did not finish in time at the run's end")
                    tracker.abort()
                    tracker.join(SECONDS_TO_ABORT)


class _Tracker(threading.Thread):
    """A thread that calls one library with the rows from its queue, until a call fails."""

    def __init__(self, name: str, folder: RunFolder, settings: dict[str, Any]) -> None:
        super().__init__(name=name, daemon=True)
        self.folder = folder
        self.settings = json.loads(json.dumps(settings, default=str))
        self.queue: SimpleQueue[Point] = SimpleQueue()
        self.closing = threading.Event()
        self.is_dropped = False

    def run(self) -> None:
        try:
            self.link = saved_link(self.name, self.folder) or {"run_id": secrets.token_hex(16)}
            self.save_link()
            location = self.open()
            if not self.is_dropped:
                log_info(f"Logging to {self.name}: {location}")
            is_closed = False
            while not (is_closed or self.is_dropped):
                is_closed = self.closing.wait(1)  # A batch costs far less than its rows would.
                self.log([self.queue.get() for _ in range(self.queue.qsize())])
            self.finish()
        except (Exception, SystemExit) as error:
            self.drop(one_line(error))
        with suppress(Exception, SystemExit):
            self.clean_up()

    def drop(self, reason: str) -> None:
        if not self.is_dropped:
            self.is_dropped = True
            log_info(
                f"Warning: nothing more is logged to {self.name} ({reason[:600]}). "
                "The run and its own logs are not affected."
            )

    def save_link(self, **changes: Any) -> None:
        self.link |= changes | _identity(self.folder)
        write_json(self.folder.path / f"{self.name}.json", self.link)

    def open(self) -> str:
        """Starts or continues the tracker's run, and returns where the user can find it."""
        raise NotImplementedError

    def log(self, points: list[Point]) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        raise NotImplementedError

    def clean_up(self) -> None:
        """Ends any process that the library started. It is called even after a failure."""

    def abort(self) -> None:
        """Kills whatever would hold up Python's exit. The trainer's thread calls this."""


class _Wandb(_Tracker):
    """Logs to the W&B run that the user has open, or else to a run of our own."""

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
            run.config.setdefaults(self.settings)
        else:
            run.config.update(self.settings, allow_val_change=True)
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
            defaults["run_id"] = self.link["run_id"]
            defaults["project"] = self.link.get("project") or DEFAULT_PROJECT
            defaults["entity"] = self.link.get("entity", "")
            defaults["run_name"] = self.folder.path.resolve().name
        settings = wandb.Settings(
            **{key: value for key, value in defaults.items() if value and not getattr(given, key)},
            console="off",
            silent=True,
            stop_fn=lambda: None,  # Otherwise the server could send the trainer a SIGINT.
            finish_timeout=SECONDS_TO_CLOSE,
            finish_timeout_raises=True,
        )
        run = wandb.init(dir=os.environ.get("WANDB_DIR", self.folder.path), settings=settings)
        self.save_link(run_id=run.id, project=run.project, entity=run.entity)
        # wandb drops rows whose step goes back, as it can in a resume. So our step is a metric.
        run.define_metric("*", step_metric="global_step")
        return run

    def log(self, points: list[Point]) -> None:
        for step, _, numbers in points:
            self._run.log(numbers | {"global_step": step})

    def finish(self) -> None:
        if not self._is_users_run:
            self._run.finish()

    def clean_up(self) -> None:
        if self._owns_service:
            import wandb

            wandb.teardown()

    def abort(self) -> None:
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if self._owns_service and child.name().startswith("wandb-core"):
                    child.kill()


class _Mlflow(_Tracker):
    """Logs to the store that MLflow chooses, which is ./mlflow.db unless the user names another."""

    def open(self) -> str:
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        # Both of these would draw from `random`.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow
        from mlflow.entities import Param

        for chatty_logger in ("mlflow.store.db.utils", "alembic.runtime"):
            logging.getLogger(chatty_logger).setLevel(logging.WARNING)
        uri = mlflow.get_tracking_uri()
        if not mlflow.is_tracking_uri_set():  # The default moves with the working directory.
            earlier_file = _sqlite_file(self.link.get("store", ""))
            if earlier_file and earlier_file.exists():
                uri = self.link["store"]
            self.link["store"] = uri
        self._is_folder = uri.startswith("file:") or not re.match(r"\w+://|databricks|arn:", uri)
        _create_if_sqlite(uri)
        self._client = mlflow.MlflowClient(uri)
        run = self._existing_run() or self._new_run()
        self._run_id = run.info.run_id
        self.save_link(run_id=self._run_id)
        self._client.update_run(self._run_id, status="RUNNING")
        params = [
            Param(name, value if isinstance(value, str) else json.dumps(value))
            for name, value in self.settings.items()
            if name not in run.data.params  # MLflow refuses to change a parameter.
        ]
        self._client.log_batch(self._run_id, params=params, synchronous=True)
        uri_without_password = re.sub("//[^/]*@", "//", uri)
        return f"run {self._run_id} in {uri_without_password}"

    def _existing_run(self) -> Any:
        """Returns the run that the user or the link names, or None if the store lacks the run."""
        from mlflow.exceptions import MlflowException

        if os.environ.get("MLFLOW_RUN_ID"):
            return self._client.get_run(os.environ["MLFLOW_RUN_ID"])
        try:
            run = self._client.get_run(self.link["run_id"])
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _new_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment_id:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_PROJECT)
            if not self._is_folder:  # A folder store would draw the new id from `random`.
                with suppress(MlflowException):  # It may exist already.
                    self._client.create_experiment(name)
            experiment = self._client.get_experiment_by_name(name)
            if experiment is None:
                raise LookupError(f"first run `mlflow experiments create -n {name}`")
            experiment_id = experiment.experiment_id
        return self._client.create_run(experiment_id, run_name=self.folder.path.resolve().name)

    def log(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(self._key(name), value, int(unix_time * 1000), step)
            for step, unix_time, numbers in points
            for name, value in numbers.items()
        ]
        self._client.log_batch(self._run_id, metrics, synchronous=True)

    def _key(self, name: str) -> str:
        """Returns a key that MLflow accepts, and that no other name gets."""
        if re.fullmatch(r"[\w -]+(/[\w -]+)*", name) and len(name.encode()) <= 250:
            # In a folder each key is a file, so `a` and `a/b` would clash.
            return name.replace("/", ".") if self._is_folder else name
        readable_part = re.sub(r"[^\w -]", "_", name)[:50]
        return f"{readable_part}.{zlib.crc32(name.encode()):08x}"

    def finish(self) -> None:
        self._client.set_terminated(self._run_id)


def _sqlite_file(uri: str) -> Path | None:
    if not uri.startswith("sqlite:"):
        return None
    from sqlalchemy import make_url

    file = make_url(uri).database or ":memory:"
    return None if file.startswith((":memory:", "file:")) else Path(file).absolute()


def _create_if_sqlite(uri: str) -> None:
    """Makes a missing SQLite store atomically, since MLflow cannot open one that is half made."""
    import mlflow

    file = _sqlite_file(uri)
    if file is None:
        return
    with FileLock(file.with_name(f".{file.name}.lock")):  # The runs of a sweep start together.
        if not file.exists():
            with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                mlflow.MlflowClient(f"sqlite:///{scratch}/new.db")
                write_atomically(file, Path(scratch, "new.db").read_bytes())
