import json
import os
import shlex
import signal

import psutil
import pytest

from a2c.runs.folder import RunFolder
from tests.platforms import KILL, KILLED, NEEDS_SIGNALS
from tests.running import (
    COMMAND,
    TOY,
    background,
    call,
    eventually,
    is_gone,
    rows,
    same_weights,
    saved,
    signal_group,
    train,
)

SMALL = {"env_name": TOY + "Counter-v0", "num_processes": 2, "num_frames": 100, "no_cuda": True}


def commands(capsys, *words, **flags):
    assert call("sweep", *words, print_commands=True, **flags) == 0
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]


def value_of(flag, words):
    return words[words.index(flag) + 1] if flag in words else None


def test_a_printed_command_and_an_index_train_the_same_run(tmp_path, capsys):
    grid = ["--vary", "lr=1e-3,2e-3", "--seeds", "4,5"]
    printed = commands(capsys, *grid, log_dir=tmp_path / "it's $HOME; a", **SMALL)
    assert len(printed) == 4 and not any(tmp_path.iterdir())
    assert call(*printed[2][printed[2].index("--env-name") :]) == 0
    assert call("sweep", *grid, index=3, log_dir=tmp_path / "b", **SMALL) == 0
    first, second = tmp_path.glob("*/*")
    assert first.name == second.name == "lr=0.001,seed=5" and same_weights(first, second)
    assert same_weights(first, train(tmp_path / "alone", lr=1e-3, seed=5, **SMALL))
    assert (tmp_path / "it's $HOME; a" / first.name).is_dir()


def test_jobs_share_the_cores(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("a2c.cli.sweep.usable_cores", lambda: 6)
    games = ["--vary", "env-name=ALE/Pong-v5,CartPole-v1", "--log-dir", tmp_path]

    def shares(**flags):
        lines = commands(capsys, *games, **flags)
        return [(value_of("--num-threads", w), value_of("--num-workers", w)) for w in lines]

    assert shares(jobs=8) == [("3", "3"), ("1", None)]
    assert shares(jobs=2, num_threads=5)[0] == ("5", "3")


def test_a_shared_flag_goes_to_the_runs_that_use_it(tmp_path, capsys):
    sweep = SMALL | {"vary": "algo=a2c,ppo", "clip_param": 0.3, "ppo_epoch": 2, "num_steps": 32}
    sweep["log_dir"] = tmp_path
    a2c, ppo = commands(capsys, **sweep)
    assert (value_of("--clip-param", a2c), value_of("--ppo-epoch", a2c)) == (None, None)
    assert (value_of("--clip-param", ppo), value_of("--ppo-epoch", ppo)) == ("0.3", "2")
    for index in 1, 2:
        assert call("sweep", index=index, **sweep) == 0
    assert saved(tmp_path / "algo=ppo,seed=1")["config"]["clip_param"] == 0.3
    assert call("sweep", **sweep) == 0
    said = capsys.readouterr().err
    assert "It goes to 1 of the 2 runs" in said and "Skipping 2" in said


@pytest.mark.parametrize(
    "line",
    [
        "--vary lr=0.1,0.2 --clip-param 0.3",  # No run uses it.
        "--vary algo=a2c,ppo --vary clip-param=0.3,0.4",  # The runs of A2C would be the same twice.
    ],
)
def test_a_flag_that_would_change_nothing_is_refused(tmp_path, capsys, line):
    assert call("sweep", *line.split(), log_dir=tmp_path, env_name="CartPole-v1") == 2
    assert "--clip-param does nothing without --algo ppo" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_every_combination_is_checked_before_any_starts(tmp_path, capsys):
    grid = ["--vary", "env-name=CartPole-v1,Pendulum-v1,Nope-v0", "--seeds", "1,2"]
    assert call("sweep", *grid, epsilon=0.1, log_dir=tmp_path / "s") == 2
    error = capsys.readouterr().err
    assert "2 problems" in error and "needs discrete actions" in error and "Nope" in error
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--seeds 1,2", "needs --log-dir"),
        ("--log-dir s --seeds 1,2 --seed 3", "both given and varied"),
        ("--log-dir s --seeds 1 2", "with commas"),
        ("--log-dir s --seeds 1,2 --index 3", "from 1 to 2"),
        ("--log-dir s --resume r", "Repeat its command"),
        ("--log-dir s --num-envs 2", "Use --num-processes"),
    ],
)
def test_a_bad_sweep_is_refused(tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    assert call("sweep", *line.split()) == 2
    assert message in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_a_finished_run_is_skipped_and_another_sweeps_run_is_refused(tmp_path, capsys):
    run = train(tmp_path / "seed=1", **SMALL)
    assert call("sweep", log_dir=tmp_path, **SMALL) == 0
    assert "Skipping 1" in capsys.readouterr().err and not (run / "output.log").exists()
    assert call("sweep", log_dir=tmp_path, gamma=0.5, **SMALL) == 2
    assert "--gamma 0.99, and not 0.5" in capsys.readouterr().err


@pytest.mark.parametrize("seeds", ["1,2", "2"])
@pytest.mark.parametrize("how", [{}, {"index": 1}, {"print_commands": True}])
def test_new_seeds_cannot_join_those_of_a_shorter_linear_schedule(tmp_path, capsys, seeds, how):
    settings = SMALL | {"lr_schedule": "linear"}
    train(tmp_path / "seed=1", **settings)
    longer = settings | how | {"num_frames": 200}
    assert call("sweep", log_dir=tmp_path, seeds=seeds, **longer) == 2
    assert "--num-frames 100, and not 200" in capsys.readouterr().err
    assert not (tmp_path / "seed=2").exists()


def test_new_seeds_cannot_start_from_another_agent(tmp_path, capsys):
    first, second = (train(tmp_path / str(seed), seed=seed, **SMALL) for seed in (1, 2))
    sweep = SMALL | {"log_dir": tmp_path / "sweep"}
    train(tmp_path / "sweep" / "seed=1", init_from=first, **SMALL)
    capsys.readouterr()
    assert len(commands(capsys, seeds="1,2", init_from=first, **sweep)) == 2
    for seeds in "1,2", "2":
        assert call("sweep", seeds=seeds, init_from=second, **sweep) == 2
        assert f"--init-from {first}, and not {second}" in capsys.readouterr().err
    assert call(resume=first, num_frames=200) == 0
    assert call("sweep", seeds="1,2", init_from=first, **sweep) == 2
    assert "has changed since" in capsys.readouterr().err
    assert call("sweep", seeds="1", init_from=first, **sweep) == 0
    assert not (tmp_path / "sweep" / "seed=2").exists()


def test_a_second_sweep_on_a_folder_is_refused_but_an_arrays_task_is_not(tmp_path, capsys):
    with RunFolder(tmp_path).claimed():
        assert call("sweep", log_dir=tmp_path, **SMALL) == 2
        assert "another sweep is using" in capsys.readouterr().err
        assert not list(tmp_path.glob("*/"))
        assert call("sweep", log_dir=tmp_path, index=1, **SMALL) == 0


def test_a_failed_run_is_reported_and_stops_no_other(tmp_path, capsys):
    faults = 'env-kwargs={"fault": "raise", "at": 23},{"fault": "raise", "at": 99}'
    settings = SMALL | {"env_name": TOY + "Faulty-v0", "log_dir": tmp_path}
    assert call("sweep", vary=faults, **settings) == 1
    error = capsys.readouterr().err
    failed, finished = sorted(tmp_path.glob("*/"))
    assert f"Failed {failed.name}: exit status 1" in error and "    error: " in error
    assert rows(finished)[-1]["frames"] == 100 and "1 of 2 runs are finished" in error


@pytest.mark.slow
def test_a_run_that_was_killed_before_its_last_save_is_not_skipped(tmp_path):
    run = train(tmp_path / "seed=1", **SMALL | {"num_frames": 50})
    with (run / "progress.jsonl").open("a") as log:
        print(json.dumps(rows(run)[-1] | {"frames": 100}), file=log)
    assert call("sweep", log_dir=tmp_path, **SMALL) == 0
    assert saved(run)["training"]["progress"]["frames"] == 100


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "send"),
    [
        pytest.param(signal.SIGTERM, os.kill, marks=NEEDS_SIGNALS),
        (KILL, os.kill),
        (signal.SIGINT, signal_group),
    ],
)
def test_a_stopped_or_killed_sweep_saves_leaves_nobody_and_continues(tmp_path, number, send):
    settings = SMALL | {"log_interval": 1, "save_interval": 10**6, "vec_env": "subproc"}
    sweep = {"seeds": "1-3", "jobs": 2, "log_dir": tmp_path}
    started = [tmp_path / "seed=1", tmp_path / "seed=2"]
    with background([*COMMAND, "sweep"], **settings | sweep | {"num_frames": 10**9}) as process:
        logs = [run / "progress.jsonl" for run in started]
        eventually(lambda: all(log.exists() and log.stat().st_size for log in logs))
        assert call("sweep", **settings | sweep | {"seeds": 9}) == 2
        descendants = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, number)
        assert process.wait(60) == (KILLED if number == KILL else 128 + number)
        eventually(lambda: all(map(is_gone, descendants)))
    assert len(descendants) >= 4 and sorted(tmp_path.glob("*/")) == started
    steps = [saved(run)["training"]["progress"]["frames"] for run in started]
    assert steps == [rows(run)[-1]["frames"] for run in started]

    settings["num_frames"] = max(steps) + 50
    assert call("sweep", **settings | sweep) == 0
    assert same_weights(started[1], train(tmp_path / "unbroken", seed=2, **settings))
    assert rows(tmp_path / "seed=3")[-1]["frames"] == settings["num_frames"]


def test_a_suite_names_the_games(tmp_path, capsys):
    flags = {"suite": "atari-5", "protocol": "machado", "log_dir": tmp_path}
    assert call("sweep", print_commands=True, **flags) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 5 and "ALE/Qbert-v5" in lines[-1] and "--protocol machado" in lines[-1]
    assert call("sweep", vary="env-name=A,B", **flags) == 2
    assert "--suite names the games, so drop --env-name" in capsys.readouterr().err
