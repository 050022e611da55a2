"""Steps that go through shared memory. test_back_ends.py holds them to the whole contract."""

import os
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import psutil
import pytest

from a2c.envs.errors import EnvFailure
from a2c.envs.runner import ResumePoint
from a2c.envs.spec import FROM_PYTHON
from a2c.envs.vector import spinning
from a2c.envs.vector.protocol import halves
from a2c.envs.vector.subproc import SubprocVecEnv
from tests.toy_envs import Counter, Inspector
from tests.vec_envs import opened, vec_spec_of

pytestmark = pytest.mark.skipif(not spinning.CAN_SPIN, reason="needs Linux")
TOY = "tests.toy_envs:"
STEPS = 60


def zeros(size):
    return np.zeros((size, 1), np.int64)


@pytest.fixture
def tuned(monkeypatch):
    """Gives a function that sets constants of `spinning` here, and in the workers of a toy."""

    def tune(toy, **constants):
        for name, value in constants.items():
            monkeypatch.setattr(spinning, name, value)

        def make():
            vars(spinning).update(constants)
            return toy()

        return make

    return tune


def kernel_counts(pid):
    """Returns the reads, the writes and the sleeps of a process's main thread so far."""
    text = "".join(Path(f"/proc/{pid}/task/{pid}/{name}").read_text() for name in ("io", "status"))
    values = dict(line.split(":", 1) for line in text.splitlines())
    return np.array([int(values[key]) for key in ("syscr", "syscw", "voluntary_ctxt_switches")])


def step_by_halves(envs, size, steps):
    """Keeps both halves in flight, as --overlap does, and yields what each one observes."""
    for rows in halves(size):
        envs.step_async(zeros(size)[rows], rows)
    for remaining in reversed(range(steps)):
        for rows in halves(size):
            yield envs.step_wait(rows).observations[rows].copy()
            if remaining:
                envs.step_async(zeros(size)[rows], rows)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="the kernel keeps no counts")
@pytest.mark.parametrize("free_cores", [2, 1, None])
def test_a_step_keeps_out_of_the_kernel_only_if_every_worker_has_a_core(free_cores, tuned):
    toy = tuned(Inspector, SPIN_SECONDS=60, REST_SECONDS=0)  # However busy this machine is.
    with closing(SubprocVecEnv(vec_spec_of(FROM_PYTHON, 4, given=toy), 2)) as envs:
        spins = free_cores is not None and envs.offer_cores(free_cores)
        workers = envs.start([ResumePoint()] * 4).observations[:2, 0].astype(int).tolist()
        before = np.array([kernel_counts(pid) for pid in (os.getpid(), *workers)])
        for _ in range(STEPS):
            envs.step(zeros(4))
        list(step_by_halves(envs, 4, STEPS))
        counts = np.array([kernel_counts(pid) for pid in (os.getpid(), *workers)]) - before
    assert spins == (free_cores == 2)
    if spins:
        assert counts.max() < STEPS / 2  # Looking at the counts takes some reads.
    else:
        assert counts[:, :2].min() >= 3 * STEPS


@pytest.mark.slow
@pytest.mark.parametrize("spin_seconds", [0, 50e-6])
def test_no_step_is_lost_or_misread_when_both_sides_keep_falling_asleep(spin_seconds, tuned):
    toy, seen = tuned(Counter, SPIN_SECONDS=spin_seconds, REST_SECONDS=0), []
    for back_end in ("subproc", "spinning"):
        with opened(FROM_PYTHON, back_end, 5, workers=3, given=toy) as envs:
            envs.start([ResumePoint()] * 5)
            seen.append(np.concatenate(list(step_by_halves(envs, 5, 300))))
    np.testing.assert_array_equal(*seen)


def test_a_run_that_has_to_share_a_core_stops_spinning(tuned):
    toy, cores = tuned(Inspector, SPIN_SECONDS=60, REST_SECONDS=60), os.sched_getaffinity(0)
    with opened(FROM_PYTHON, "spinning", given=toy) as envs:
        worker = psutil.Process(int(envs.start([ResumePoint()]).observations[0, 0]))
        try:
            for pid in (0, worker.pid):
                os.sched_setaffinity(pid, {min(cores)})
            for _ in range(STEPS):
                envs.step(zeros(1))
        finally:
            os.sched_setaffinity(0, cores)
        for _ in range(1000):
            if worker.status() == psutil.STATUS_SLEEPING:
                break
            time.sleep(0.01)
        assert worker.status() == psutil.STATUS_SLEEPING


def test_the_trainer_sleeps_through_a_slow_step(monkeypatch):
    spin = create_autospec(spinning.Spinner.spin, side_effect=spinning.Spinner.spin)
    with opened(
        TOY + "Faulty-v0", "spinning", timeout=1, kwargs={"fault": "hang", "at": 2}
    ) as envs:
        envs.start([ResumePoint(actions=zeros(1))])
        monkeypatch.setattr(spinning.Spinner, "spin", spin)
        before = time.thread_time()
        with pytest.raises(EnvFailure, match="hung"):
            envs.step(zeros(1))
        assert time.thread_time() - before < 0.2
    assert spin.call_count == 1  # And not again after each tick of the watchdog.


def test_a_worker_that_is_killed_between_steps_is_reported():
    with opened(TOY + "Inspector-v0", "spinning", 2) as envs:
        psutil.Process(int(envs.start([ResumePoint()] * 2).observations[1, 0])).kill()
        with pytest.raises(EnvFailure, match=r"environment 1 .*killed by SIGKILL"):
            envs.step(zeros(2))


def test_a_message_longer_than_the_pipe_arrives():
    with opened(TOY + "Endless-v0", "spinning") as envs:
        assert envs.start([ResumePoint(actions=zeros(50_000))]).lengths[0] == 50_000


def test_closing_with_both_halves_in_flight_closes_the_environments(tmp_path):
    class Tidy(Inspector):
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    with opened(FROM_PYTHON, "spinning", 2, workers=1, given=Tidy) as envs:
        pid = int(envs.start([ResumePoint()] * 2).observations[0, 0])
        for rows in halves(2):
            envs.step_async(zeros(1), rows)
    assert (tmp_path / str(pid)).exists()
