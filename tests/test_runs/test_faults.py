"""Signals and faults, on real processes."""

import os
import re
import shlex
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import a2c
from tests.platforms import NEEDS_ALARM, NEEDS_PRLIMIT, NEEDS_SIGNALS, WINDOWS, not_on_windows
from tests.running import (
    COMMAND,
    TOY,
    assert_same_run,
    background,
    command,
    eventually,
    is_gone,
    rows,
    saved,
    signal_group,
    train,
)
from tests.toy_envs import Counter

CARTPOLE = {"env_name": "CartPole-v1", "num_processes": 2, "no_cuda": True}
FAULTY = {"env_name": TOY + "Faulty-v0", "num_processes": 2, "num_frames": 500, "no_cuda": True}


def saved_frames(folder):
    return saved(folder)["training"]["progress"]["frames"]


def assert_continues_exactly(folder, **settings):
    frames = saved_frames(folder) + 200
    a2c.train(a2c.Config(resume=folder, num_frames=frames, vec_env="serial"))
    assert_same_run(folder, train(folder / "unbroken", **settings, num_frames=frames))


@pytest.mark.parametrize(
    ("name", "send", "back_end"),
    [
        ("SIGINT", signal_group, "serial"),
        ("SIGINT", signal_group, "subproc"),
        pytest.param("SIGTERM", os.kill, "subproc", marks=NEEDS_SIGNALS),
        pytest.param("SIGTERM", signal_group, "subproc", marks=NEEDS_SIGNALS),
        pytest.param("SIGTERM", signal_group, "sb3", marks=[NEEDS_SIGNALS, pytest.mark.slow]),
        pytest.param("SIGUSR1", signal_group, "subproc", marks=NEEDS_SIGNALS),
        pytest.param("SIGUSR2", os.kill, "serial", marks=[NEEDS_SIGNALS, pytest.mark.slow]),
        pytest.param("SIGXCPU", signal_group, "subproc", marks=[NEEDS_SIGNALS, pytest.mark.slow]),
    ],
)
def test_a_signal_saves_and_says_how_to_resume(tmp_path, name, send, back_end):
    folder, number = tmp_path / "it's $HOME", signal.Signals[name]
    with background(**CARTPOLE, vec_env=back_end, log_dir=folder) as run:
        run.stdout.readline()
        send(run.pid, number)
        _, notes = run.communicate(timeout=60)
    assert run.returncode == 128 + number and "Traceback" not in notes
    words = shlex.split(notes.split("Continue with: ")[1], posix=not WINDOWS)
    assert [word.strip('"') for word in words] == [*COMMAND, "--resume", str(folder)]
    assert saved_frames(folder) == rows(folder)[-1]["frames"]
    assert_continues_exactly(folder, **CARTPOLE)


@pytest.mark.parametrize("back_end", ["subproc", pytest.param("sb3", marks=pytest.mark.slow)])
def test_ctrl_c_saves_while_the_trainer_waits_for_slow_workers(tmp_path, back_end):
    slow = FAULTY | {"env_kwargs": {"fault": "slow"}, "num_frames": 10**6, "vec_env": back_end}
    with background(**slow, log_dir=tmp_path) as run:
        run.stdout.readline()
        signal_group(run.pid, signal.SIGINT)
        _, notes = run.communicate(timeout=60)
    assert run.returncode == 130 and "Traceback" not in notes
    assert saved_frames(tmp_path) == rows(tmp_path)[-1]["frames"] > 0


def test_ctrl_c_while_the_workers_start(tmp_path):
    with background(**CARTPOLE, vec_env="subproc", log_dir=tmp_path) as run:
        eventually(lambda: len(psutil.Process(run.pid).children()) > 1)
        signal_group(run.pid, signal.SIGINT)
        _, notes = run.communicate(timeout=60)
    assert run.returncode == 130 and "Traceback" not in notes
    assert saved_frames(tmp_path) == 0


@pytest.mark.parametrize("back_end", ["serial", "subproc"])
def test_a_second_ctrl_c_leaves_without_the_update(tmp_path, back_end):
    with background(
        **FAULTY, env_kwargs={"fault": "hang"}, vec_env=back_end, log_dir=tmp_path
    ) as run:
        eventually(lambda: "hanging" in run.stdout.readline())
        signal_group(run.pid, signal.SIGINT)
        time.sleep(0.5)
        assert run.poll() is None
        signal_group(run.pid, signal.SIGINT)
        _, notes = run.communicate(timeout=30)
    assert run.returncode == 130 and "Traceback" not in notes
    assert saved_frames(tmp_path) == 0


@NEEDS_SIGNALS
@pytest.mark.parametrize("back_end", [pytest.param("serial", marks=pytest.mark.slow), "subproc"])
def test_sigterm_saves_the_last_whole_update_while_an_environment_hangs(tmp_path, back_end):
    hanging = FAULTY | {"env_kwargs": {"fault": "hang"}, "vec_env": back_end}
    with background(**hanging, log_dir=tmp_path) as run:
        eventually(lambda: "hanging" in run.stdout.readline())
        run.terminate()
        _, notes = run.communicate(timeout=30)  # --env-timeout is ten times as long.
    assert run.returncode == 143 and "Stopped by SIGTERM" in notes and "Traceback" not in notes
    assert saved_frames(tmp_path) == 40


def test_a_signal_does_not_wait_for_a_slow_rollout(tmp_path, monkeypatch, request):
    monkeypatch.setattr("a2c.rollouts.collector.GRACE_SECONDS", 0)
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))

    class Signalling(Counter):
        def play(self, action):
            if self.t == 7:
                signal.raise_signal(signal.SIGTERM)
            return 1.0, False

    a2c.train(
        a2c.Config(log_dir=tmp_path, num_processes=2, num_frames=100, vec_env="serial"), Signalling
    )
    assert saved_frames(tmp_path) == 10


def test_sigkill_in_mid_save_loses_nothing_and_leaves_nothing(tmp_path):
    settings = CARTPOLE | {"save_interval": 1, "hidden_size": 256}
    draft = tmp_path / "checkpoints" / ".latest.pt.partial"
    with background(**settings, vec_env="subproc", log_dir=tmp_path) as run:
        eventually(lambda: "Updates 10," in run.stdout.readline())
        trainer = psutil.Process(run.pid)
        children = trainer.children(recursive=True)
        shared = [m.path for m in trainer.memory_maps() if m.path.startswith("/dev/shm")]

        def frozen_in_mid_save():
            trainer.resume()
            eventually(draft.exists)
            trainer.suspend()
            eventually(lambda: WINDOWS or trainer.status() == psutil.STATUS_STOPPED)
            return draft.exists()

        eventually(frozen_in_mid_save)
        run.kill()
        eventually(lambda: all(map(is_gone, children)))
    assert len(children) >= 2 and not any(Path(path).exists() for path in shared)
    assert_continues_exactly(tmp_path, **settings)
    assert not draft.exists()


def test_a_hung_worker_dies_with_the_trainer(tmp_path):
    with background(
        **FAULTY, env_kwargs={"fault": "hang"}, vec_env="subproc", log_dir=tmp_path
    ) as run:
        eventually(lambda: "hanging" in run.stdout.readline())
        children = psutil.Process(run.pid).children(recursive=True)
        run.kill()
        eventually(lambda: all(map(is_gone, children)), seconds=20)
    assert children


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "raised ZeroDivisionError: the toy broke (toy_envs.py, line"),
        ("die", "the worker process died"),
        ("hang", "hung for more than 2 s"),
        ("nan-reward", "non-finite reward (nan) at step 23"),
        ("inf-observation", "non-finite observation (inf) at step 23"),
    ],
)
def test_a_broken_environment_costs_no_update(tmp_path, fault, cause):
    settings = FAULTY | {"env_kwargs": {"fault": fault, "cure": str(tmp_path / "cure")}}
    done = command(**settings, num_workers=1, env_timeout=2, log_dir=tmp_path)
    assert done.returncode == 1
    assert f"error: environment 0 ({TOY}Faulty-v0)" in done.stderr and cause in done.stderr
    assert saved_frames(tmp_path) == 40
    (tmp_path / "cure").touch()
    del settings["num_frames"]
    assert_continues_exactly(tmp_path, **settings)


@pytest.mark.parametrize("flags", [[], ["--no-normalize-rewards"]], ids=str)
def test_a_non_finite_loss_is_never_saved(tmp_path, flags):
    task = FAULTY | {"env_kwargs": {"fault": "huge-reward"}, "save_interval": 1}
    done = command(*flags, **task, log_dir=tmp_path)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"loss is non-finite \((inf|nan)\) at update 5", done.stderr)
    assert ("--normalize-rewards" in done.stderr) == bool(flags)
    assert saved_frames(tmp_path) == 40
    assert all(weight.isfinite().all() for weight in saved(tmp_path)["model"].values())


@NEEDS_PRLIMIT
def test_a_write_that_runs_out_of_room_keeps_the_checkpoint(tmp_path):
    with background(**CARTPOLE, save_interval=5, log_dir=tmp_path) as run:
        eventually(lambda: "Updates 10," in run.stdout.readline())
        psutil.Process(run.pid).rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))
        _, notes = run.communicate(timeout=60)
    assert run.returncode == 1 and "cannot write" in notes and "Traceback" not in notes
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == [
        "best.pt",
        "latest.pt",
        "previous.pt",
    ]
    assert_continues_exactly(tmp_path, **CARTPOLE)


@not_on_windows("Windows ignores the permission bits of a folder")
def test_a_read_only_folder_is_explained(tmp_path):
    train(tmp_path, **CARTPOLE, num_frames=100)
    before = (tmp_path / "checkpoints" / "latest.pt").read_bytes()
    # Root may write anywhere, until it gives that power up.
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", tmp_path], check=True)
    arguments = [*as_a_user, *COMMAND, "--resume", tmp_path, "--num-frames", "200"]
    done = subprocess.run(arguments, capture_output=True, text=True)
    subprocess.run(["chmod", "-R", "u+w", tmp_path], check=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1
    assert "Permission denied" in done.stderr
    assert (tmp_path / "checkpoints" / "latest.pt").read_bytes() == before


def test_a_closed_stdout_saves_and_stops(tmp_path):
    with background(**CARTPOLE, log_dir=tmp_path) as run:
        run.stdout.readline()
        run.stdout.close()
        notes = run.stderr.read()
        assert run.wait() == 1
    assert "stdout was closed" in notes and "Traceback" not in notes and "Exception" not in notes
    assert saved_frames(tmp_path) == rows(tmp_path)[-1]["frames"]


def test_a_second_run_in_the_same_folder_is_refused(tmp_path):
    with background(**CARTPOLE, log_dir=tmp_path) as run:
        run.stdout.readline()
        for way in ({"resume": tmp_path}, {"auto_resume": True}, {}):
            with pytest.raises(a2c.UsageError, match=r"another run is using|already holds"):
                train(tmp_path, **CARTPOLE, **way)
        assert run.poll() is None


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("exit at once", 2, "SystemExit: 0 (toy_envs.py, line"),
        pytest.param("hang at once", 1, "hung for more", marks=NEEDS_ALARM),
    ],
)
def test_a_fault_while_the_first_environment_is_made(tmp_path, fault, status, message):
    done = command(**FAULTY, env_kwargs={"fault": fault}, env_timeout=1, cwd=tmp_path)
    assert done.returncode == status and message in done.stderr
    assert not list(tmp_path.iterdir())


def test_diverged_weights_are_not_saved_while_they_are_still_finite(tmp_path):
    with pytest.raises(a2c.RunError, match="diverged"):
        train(tmp_path, **CARTPOLE, lr=1e30, save_interval=1)
    assert saved_frames(tmp_path) == 0
