"""Ranks as users start them, and as they die."""

import os
import re
import signal
import socket
import sys
from contextlib import ExitStack

import psutil
import pytest

from tests.platforms import NEEDS_RANKS
from tests.running import (
    COMMAND,
    ROOT,
    assert_same_run,
    background,
    eventually,
    is_gone,
    rows,
    train,
)

pytestmark = NEEDS_RANKS
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
TORCHRUN += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--nproc-per-node", "2"]
TASK = {"env_name": "CartPole-v1", "num_processes": 4, "save_interval": 20, "no_cuda": True}


@pytest.mark.slow
def test_torchrun_restarts_a_killed_rank_and_the_run_ends_as_if_unbroken(on_ranks, tmp_path):
    task, launcher = TASK | {"num_frames": 3000}, [*TORCHRUN, "--max-restarts", "1", COMMAND[1]]
    with background(launcher, log_dir=tmp_path / "killed", auto_resume=True, **task) as job:
        next(line for line in job.stdout if line.startswith("Updates 30,"))
        ranks = {int(p.environ()["RANK"]): p for p in psutil.Process(job.pid).children()}
        ranks[1].kill()
        _, said = job.communicate(timeout=150)
    assert job.returncode == 0, said
    assert said.count("Resuming at update") == 1 and said.count("Reached --num-frames") == 1
    on_ranks(lambda: train(tmp_path / "unbroken", **task))
    assert_same_run(tmp_path / "unbroken", tmp_path / "killed")


@pytest.mark.slow
def test_with_the_manuals_flag_torchrun_passes_a_schedulers_signal_on(tmp_path):
    manual = (ROOT / "docs" / "scaling.md").read_text("utf-8")
    (names,) = set(re.findall(r"--signals-to-handle (SIG[\w,]+)", manual))
    launcher = [*TORCHRUN, "--signals-to-handle", names, COMMAND[1]]
    with background(launcher, log_dir=tmp_path, **TASK) as job:
        job.stdout.readline()
        ranks = psutil.Process(job.pid).children()
        job.send_signal(signal.SIGUSR1)
        _, said = job.communicate(timeout=100)
        eventually(lambda: all(map(is_gone, ranks)))
    assert len(ranks) == 2 and "Stopped by SIGUSR1" in said


@pytest.mark.slow
def test_with_no_launcher_to_end_it_a_rank_leaves_when_another_is_killed(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    task = TASK | {"log_dir": tmp_path, "num_workers": 1}
    with ExitStack() as exit_stack:
        first, second = (
            exit_stack.enter_context(
                background(env=os.environ | place | {"RANK": rank, "WORLD_SIZE": "2"}, **task)
            )
            for rank in "01"
        )
        first.stdout.readline()
        workers = [p for run in (first, second) for p in psutil.Process(run.pid).children()]
        second.kill()
        _, said = first.communicate(timeout=60)
        eventually(lambda: all(map(is_gone, workers)))
    assert first.returncode == 1 and "lost contact" in said and "Traceback" not in said
    assert workers and rows(tmp_path)
