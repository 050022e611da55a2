"""The real wandb, offline, and the real MLflow, on local stores. Then trackers that misbehave."""

import json
import os
import random
import shutil
import signal
import struct
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import psutil
import pytest

from a2c import UsageError
from a2c.metrics import trackers
from a2c.metrics.trackers import Trackers, check_installed
from a2c.runs.folder import RunFolder
from tests.running import ROOT, assert_same_run, background, command, eventually, rows, train

TASK = {"env_name": "CartPole-v1", "num_frames": 800, "log_interval": 1}
SETTINGS = {"env_name": "CartPole-v1", "lr": 0.001, "env_kwargs": {"é": 1}, "target_score": None}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_X_DISABLE_META": "true",
        "WANDB_X_DISABLE_STATS": "true",
        "WANDB_X_DISABLE_MACHINE_INFO": "true",
        **{f"WANDB_{kind}_DIR": tmp_path / kind for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/store.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    monkeypatch.chdir(tmp_path)
    before = os.environ.copy()
    for name in before:
        if name.startswith(("WANDB_", "MLFLOW_")):
            del os.environ[name]
    os.environ.update({name: str(value) for name, value in variables.items()})
    yield
    os.environ.clear()  # The libraries set variables too.
    os.environ.update(before)


def open_tracker(name, folder, **changes):
    folder.mkdir(exist_ok=True)
    return closing(Trackers(RunFolder(folder), SETTINGS | changes | {"logger": [name]}))


def link(name, folder):
    return json.loads((folder / f"{name}.json").read_text("utf-8"))


def log(name, folder, steps, **changes):
    """Logs a row at each step and then an evaluation, and returns the id of the tracker's run."""
    with open_tracker(name, folder, **changes) as tracker:
        for step in steps:
            row = {"entropy": step / 10, "actions/0": 0.25, "actions/1": 0.75}
            tracker.write(step, row | {"mean_../a,b": 1, "value_loss": float("nan")})
        tracker.write(steps[-1], {"eval/mean": 7.0})
    return link(name, folder)["run_id"]


def mlflow_client():
    from mlflow import MlflowClient

    return MlflowClient()


def history(run_id, name):
    metrics = mlflow_client().get_metric_history(run_id, name)
    return sorted((each.step, each.value) for each in metrics)


def mlflow_runs():
    client = mlflow_client()
    return client.search_runs([client.get_experiment_by_name("a2c").experiment_id])


def wandb_records(path):
    """Reads wandb's file, which is a LevelDB log of protobufs. These all fit its first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at = path.read_bytes(), 7
    while at < len(content):
        _, size, _ = struct.unpack_from("<IHB", content, at)
        yield Record.FromString(content[at + 7 : (at := at + 7 + size)])


def wandb_run(folder):
    """Returns what wandb would tell its server of the folder's one run."""
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    return next(record.run for record in wandb_records(file) if record.HasField("run"))


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_wandb_gets_settings_rows_and_evaluations_and_a_resume_may_rewind(tmp_path, capsys):
    run_id = log("wandb", tmp_path / "run", [10, 20, 30])
    assert log("wandb", tmp_path / "run", [20, 40], lr=0.5) == run_id
    assert "Warning" not in capsys.readouterr().err
    files = sorted((tmp_path / "run" / "wandb").glob(f"offline-run-*/run-{run_id}.wandb"))
    for file, steps, lr in zip(files, ([10, 20, 30], [20, 40]), (0.001, 0.5), strict=True):
        records = list(wandb_records(file))
        assert next(r.run for r in records if r.HasField("run")).resume  # 0.30 ignored it offline.
        config = as_dict(item for record in records for item in record.config.update)
        assert config.items() >= (SETTINGS | {"lr": lr}).items()
        *logged, evaluation = (as_dict(r.history.item) for r in records if r.HasField("history"))
        assert [(r["global_step"], r["entropy"]) for r in logged] == [(s, s / 10) for s in steps]
        assert logged[0]["actions/1"] == 0.75
        assert (evaluation["global_step"], evaluation["eval/mean"]) == (steps[-1], 7)


@pytest.mark.slow
def test_the_users_own_wandb_project_and_id_win_and_a_resume_keeps_them(tmp_path, monkeypatch):
    (tmp_path / "CONFIG").mkdir()
    (tmp_path / "CONFIG" / "settings").write_text("[default]\nproject = theirs\n")
    monkeypatch.setenv("WANDB_RUN_ID", "my-run")
    log("wandb", tmp_path / "run", [10])
    first = wandb_run(tmp_path / "run")
    for folder in (tmp_path / "CONFIG", tmp_path / "run" / "wandb"):
        shutil.rmtree(folder)
    monkeypatch.delenv("WANDB_RUN_ID")
    log("wandb", tmp_path / "run", [20])
    for run in (first, wandb_run(tmp_path / "run")):
        assert (run.project, run.run_id) == ("theirs", "my-run")


@pytest.mark.slow
def test_a_wandb_sweep_keeps_its_run_and_its_values(tmp_path, monkeypatch, capsys):
    (tmp_path / "sweep.yaml").write_text("lr: {value: 0.25}")
    agents = {"SWEEP_ID": "s", "RUN_ID": "r", "PROJECT": "p", "SWEEP_PARAM_PATH": "sweep.yaml"}
    for name, value in agents.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    log("wandb", tmp_path / "run", [10])
    run = wandb_run(tmp_path / "run")
    assert (run.sweep_id, run.run_id, run.project, run.display_name) == ("s", "r", "p", "")
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    updates = [item for record in wandb_records(file) for item in record.config.update]
    config = as_dict([*run.config.update, *updates])
    assert (config["lr"], config["env_name"]) == (0.25, "CartPole-v1")
    assert "warning" not in capsys.readouterr().err.lower()


@pytest.mark.slow
def test_a_wandb_run_that_the_user_opened_gets_the_rows_and_stays_open(tmp_path):
    import wandb

    try:
        run = wandb.init(config={"lr": 0.25}, settings=wandb.Settings(console="off"))
        log("wandb", tmp_path / "run", [10])
        assert wandb.run is run and run.summary["entropy"] == 1
        assert (run.config["lr"], run.config["env_name"]) == (0.25, "CartPole-v1")
    finally:
        wandb.teardown()
    log("wandb", tmp_path / "next", [10])  # The teardown has left a dead run in `wandb.run`.
    assert wandb_run(tmp_path / "next").run_id != run.id


@pytest.mark.slow
def test_a_frozen_wandb_service_does_not_hold_up_pythons_exit(tmp_path):
    script = (
        "import pathlib, sys; from a2c.metrics import trackers as t\n"
        "writer = t.Trackers(t.RunFolder(pathlib.Path(sys.argv[1])), {'logger': ['wandb']})\n"
        "import psutil, time\n"
        "while 'project' not in t.saved_link('wandb', t.RunFolder(pathlib.Path(sys.argv[1]))):\n"
        "    time.sleep(0.1)\n"
        "for child in psutil.Process().children(): child.suspend()\n"
        "t.SECONDS_TO_CLOSE = 0.5; writer.write(1, {'entropy': 1}); writer.close()"
    )
    arguments = [sys.executable, "-c", script, tmp_path]
    ended = subprocess.run(arguments, capture_output=True, text=True, timeout=60, cwd=ROOT)
    assert ended.returncode == 0 and ended.stdout == ""
    assert ended.stderr.count("Warning") == 1 and "Traceback" not in ended.stderr


@pytest.mark.slow
def test_mlflow_continues_a_resumed_or_renamed_run_and_not_a_copy(tmp_path, capsys):
    run_id = log("mlflow", tmp_path / "run", [10, 20, 30])
    renamed = (tmp_path / "run").rename(tmp_path / "renamed")
    assert log("mlflow", renamed, [20, 40], lr=0.5) == run_id
    copy_id = log("mlflow", shutil.copytree(renamed, tmp_path / "copy"), [50])
    assert copy_id != run_id and "Warning" not in capsys.readouterr().err

    client = mlflow_client()
    assert history(run_id, "entropy") == [(10, 1), (20, 2), (20, 2), (30, 3), (40, 4)]
    assert history(run_id, "eval/mean") == [(30, 7), (40, 7)]
    assert history(copy_id, "entropy") == [(50, 5)]
    run = client.get_run(run_id)
    assert run.info.status == "FINISHED" and run.data.params.keys() >= SETTINGS.keys()
    assert run.data.params["lr"] == "0.001"

    client.delete_run(run_id)
    assert log("mlflow", renamed, [60]) != run_id


@pytest.mark.slow
def test_a_folder_store_needs_its_experiment_and_keeps_every_key_apart(tmp_path, capsys):
    os.environ["MLFLOW_TRACKING_URI"] = (tmp_path / "store").as_uri()
    os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
    log("mlflow", tmp_path / "run", [10])
    assert "mlflow experiments create -n a2c" in capsys.readouterr().err
    mlflow_client().create_experiment("a2c")
    names = ["mean_distance", "mean_distance/1-1", "mean_distance.1-1", "eval/a", "eval/a/1-1"]
    names += ["eval", "a,b", "a;b", "a_b", "../up", "é" * 200, "é" * 201]
    with open_tracker("mlflow", tmp_path / "run") as tracker:
        tracker.write(1, {name: number for number, name in enumerate(names)})
    (run,) = mlflow_runs()
    assert sorted(run.data.metrics.values()) == list(range(len(names)))
    assert (run.data.metrics["mean_distance.1-1"], run.data.metrics["eval.a"]) == (1, 3)


@pytest.mark.slow
def test_mlflows_default_store_is_used_and_a_resume_from_elsewhere_finds_it(tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    state = random.getstate()
    run_id = log("mlflow", tmp_path / "run", [10])
    assert random.getstate() == state
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir(tmp_path / "run")
        assert log("mlflow", tmp_path / "run", [20]) == run_id
    assert history(run_id, "entropy") == [(10, 1), (20, 2)]
    assert list(tmp_path.rglob("mlflow.db")) == [tmp_path / "mlflow.db"]


@pytest.mark.slow
def test_mlflow_continues_its_run_after_a_kill(tmp_path):
    folder, settings = (
        tmp_path / "run",
        {"save_interval": 1, "eval_interval": 3, "eval_episodes": 1},
    )
    with background(
        **TASK | settings | {"num_frames": 10**9}, logger="mlflow", log_dir=folder
    ) as run:
        assert any("Logging to mlflow" in line for line in run.stderr)
        logged = len((folder / "progress.jsonl").read_text("utf-8").splitlines())
        eventually(
            lambda: len((folder / "progress.jsonl").read_text("utf-8").splitlines()) > logged + 3
        )
    frames = rows(folder)[-1]["frames"] + 240
    assert command(resume=folder, num_frames=frames).returncode == 0
    (run,) = mlflow_runs()
    for key, file in ("entropy", "progress.jsonl"), ("eval/mean", "evaluations.jsonl"):
        last = rows(folder, file)[-1]
        assert history(run.info.run_id, key)[-1] == (
            last["frames"],
            last[key.removeprefix("eval/")],
        )
    assert run.info.status == "FINISHED"


@pytest.mark.slow
def test_mlflows_retries_leave_the_global_generator_alone(tmp_path, monkeypatch, capsys):
    requests = []

    class Overloaded(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), Overloaded) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
        state = random.getstate()
        log("mlflow", tmp_path / "run", [10])
        server.shutdown()
    assert len(requests) > 3 and "nothing more is logged to mlflow" in capsys.readouterr().err
    assert random.getstate() == state


@pytest.mark.slow
def test_trackers_change_neither_the_run_nor_stdout_nor_the_signal_handlers(tmp_path, capfd):
    def launch(name, **settings):
        children = set(psutil.Process().children())
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        train(tmp_path / name, **TASK, **settings)
        assert handlers == {number: signal.getsignal(number) for number in handlers}
        assert set(psutil.Process().children()) <= children
        out, err = capfd.readouterr()
        assert err.count("Logging to") == len(settings.get("logger", ())) and "Warning" not in err
        return [line.partition(", fps")[0] for line in out.splitlines()]

    assert launch("tracked", logger=("wandb", "mlflow")) == launch("plain")
    assert_same_run(tmp_path / "tracked", tmp_path / "plain")
    assert mlflow_runs()[0].data.metrics.keys() >= {"entropy", "actions/1"}


@pytest.mark.slow
def test_a_run_without_a_tracker_imports_neither(tmp_path):
    script = (
        "import sys, a2c\n"
        f"a2c.train(a2c.Config(log_dir=sys.argv[1], **{TASK}))\n"
        "sys.exit(bool({'wandb', 'mlflow'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "run"], cwd=ROOT, check=True)


@pytest.fixture
def fake_wandb(monkeypatch):
    """Replaces the calls to wandb. `faults` holds a function to run in place of any of them."""
    fake = SimpleNamespace(faults={}, opened=[], release=threading.Event())
    fake.faults["open"] = lambda: fake.opened.append(1)
    for call in ("open", "log", "finish"):
        method = lambda *_, call=call: fake.faults.get(call, str)()  # noqa: E731
        monkeypatch.setattr(trackers._Wandb, call, method)
    yield fake
    fake.release.set()


@pytest.mark.parametrize("call", ["open", "log", "finish"])
@pytest.mark.parametrize("message", ["ZeroDivisionError", "SystemExit", "did not finish"])
def test_a_failure_is_reported_once(call, message, fake_wandb, tmp_path, monkeypatch, capsys):
    faults = {"ZeroDivisionError": lambda: 1 / 0, "SystemExit": sys.exit}
    fake_wandb.faults[call] = faults.get(message, fake_wandb.release.wait)
    if message not in faults:
        monkeypatch.setattr(trackers, "SECONDS_TO_CLOSE", 0.1)
        monkeypatch.setattr(trackers, "SECONDS_TO_ABORT", 0)
    log("wandb", tmp_path, range(3000))
    said = capsys.readouterr().err
    assert said.count("Warning: nothing more is logged to wandb") == 1 and message in said


def test_a_hang_is_reported_while_the_run_goes_on(fake_wandb, tmp_path, monkeypatch, capsys):
    fake_wandb.faults["open"] = fake_wandb.release.wait
    monkeypatch.setattr(trackers, "MAX_WAITING_ROWS", 0)
    with open_tracker("wandb", tmp_path) as tracker:
        eventually(lambda: tracker.write(1, {"entropy": 1}) or "keep up" in capsys.readouterr().err)
        fake_wandb.release.set()
    assert "Warning" not in capsys.readouterr().err


def test_only_a_flag_or_the_users_own_folder_turns_a_tracker_on(fake_wandb, tmp_path, capsys):
    own = train(tmp_path / "own", **TASK | {"num_frames": 80}, logger="wandb")
    file = shutil.copy(own / "checkpoints" / "latest.pt", tmp_path / "theirs.pt")
    copy = shutil.copytree(own, tmp_path / "copy")

    def is_logged(folder, **settings):
        fake_wandb.opened.clear()
        train(tmp_path / folder, **{"num_frames": 160} | settings)
        assert ("Give that to log" in capsys.readouterr().err) != bool(fake_wandb.opened)
        return bool(fake_wandb.opened)

    assert not is_logged("from file", resume=file) and not is_logged("copy", resume=copy)
    assert is_logged("asked", resume=file, logger="wandb")
    assert is_logged("branch", resume=own) and is_logged("own", resume=own)


def test_a_missing_library_names_its_extra_even_beside_a_folder_of_its_name(tmp_path, monkeypatch):
    check_installed("wandb")
    (tmp_path / "wandb").mkdir()
    with monkeypatch.context() as without, pytest.raises(UsageError, match=r"\[wandb\]"):
        without.setattr("sys.path", [str(tmp_path)])
        without.delitem(sys.modules, "wandb", raising=False)
        check_installed("wandb")
