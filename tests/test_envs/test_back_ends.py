"""The contract of a vector environment, held on every back end."""

import os
import signal
import sys
import threading
import time
from dataclasses import replace

import gymnasium as gym
import numpy as np
import psutil
import pytest

from a2c.environments import best_back_end
from a2c.envs.config import FROM_PYTHON
from a2c.envs.errors import EnvFailure, EnvInterrupted
from a2c.envs.vector import watchdog
from a2c.envs.vector.interface import ResumePoint
from a2c.envs.vector.watchdog import STOP_SIGNALS, stop_requested
from tests.platforms import NEEDS_ALARM, NEEDS_SIGNALS, WINDOWS
from tests.toy_envs import Counter, Faulty
from tests.vec_envs import SB3, every_back_end, opened, vec_config_of

TOY = "tests.toy_envs:"
our_workers = pytest.mark.parametrize("back_end", ["subproc"])


def zeros(size):
    return np.zeros((size, 1), np.int64)


@every_back_end
def test_episodes_end_reset_and_are_rebuilt(back_end):
    with opened(TOY + "Counter-v0", back_end, 3, kwargs={"length": 2}) as envs:
        step = envs.start([ResumePoint()] * 3)
        assert step.observations[:, 0].tolist() == [1] * 3
        assert len(set(step.observations[:, 1])) == 3

        step = envs.step(zeros(3))
        assert step.rewards.tolist() == [3] * 3
        assert not (step.terminated | step.truncated | step.game_over).any()

        step = envs.step(zeros(3))
        assert (step.terminated & step.game_over & ~step.truncated).all()
        assert (step.final_observations[:, 0].tolist(), step.observations[:, 0].tolist()) == (
            [3] * 3,
            [1] * 3,
        )
        assert (step.scores.tolist(), step.lengths.tolist()) == ([6] * 3, [2] * 3)

        reached = envs.step(zeros(3)).observations.copy()
        envs.step(zeros(3))
        step = envs.start([ResumePoint(game=1, actions=zeros(1))] * 3)
        assert np.array_equal(step.observations, reached)
        assert step.scores.tolist() == [3] * 3


@every_back_end
def test_a_lost_life_is_not_a_finished_game(back_end):
    with opened("BreakoutNoFrameskip-v4", back_end) as envs:
        step, lives = envs.start([ResumePoint()]), 0
        while not step.game_over[0]:
            lives += envs.step(zeros(1)).terminated[0]
    assert lives == 5


@every_back_end
@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "(?s)ZeroDivisionError: the toy broke.*toy_envs.py"), ("hang", "hung")],
)
def test_a_fault_names_the_environment_and_the_cause(back_end, fault, message):
    if WINDOWS and (back_end, fault) == ("serial", "hang"):
        pytest.skip(NEEDS_ALARM.kwargs["reason"])
    kwargs = {"fault": fault, "at": 3}
    with opened(TOY + "Faulty-v0", back_end, 2, workers=1, timeout=1.5, kwargs=kwargs) as envs:
        envs.start([ResumePoint(), ResumePoint(actions=zeros(2))])
        with pytest.raises(EnvFailure, match=message) as failure:
            envs.step(zeros(2))
    assert str(failure.value).startswith(f"environment 1 ({TOY}Faulty-v0)")


@pytest.mark.parametrize("back_end", ["subproc", SB3])
def test_a_death_names_the_environment(back_end):
    with opened(
        TOY + "Faulty-v0", back_end, 2, workers=1, kwargs={"fault": "die", "at": 3}
    ) as envs:
        envs.start([ResumePoint(), ResumePoint(actions=zeros(2))])
        how = "exit status 9" if WINDOWS else "killed by SIGKILL"
        with pytest.raises(EnvFailure, match=f"environment 1 .*{how}"):
            envs.step(zeros(2))


@pytest.fixture
def asked_to_stop(monkeypatch):
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 0.5)
    yield stop_requested.set
    stop_requested.clear()


@pytest.mark.parametrize(
    "back_end",
    [
        "subproc",
        SB3,
        *(pytest.param(each, marks=NEEDS_ALARM) for each in ("serial", "the caller's")),
    ],
)
def test_a_request_to_stop_gives_up_on_a_hung_environment(back_end, asked_to_stop):
    def make():
        return Faulty("hang", at=3)

    given = gym.vector.SyncVectorEnv([make]) if back_end == "the caller's" else make
    with opened(FROM_PYTHON, back_end, given=given) as envs:
        envs.start([ResumePoint()])
        asked_to_stop()
        envs.step(zeros(1)), envs.step(zeros(1))  # Healthy steps still finish.
        with pytest.raises(EnvInterrupted, match=r"environment 0 .* asked to stop"):
            envs.step(zeros(1))


@NEEDS_SIGNALS
@our_workers
def test_workers_outlast_every_stop_signal(back_end):
    assert {signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU} < set(STOP_SIGNALS)
    with opened(TOY + "Inspector-v0", back_end) as envs:
        pid = int(envs.start([ResumePoint()]).observations[0, 0])
        for number in STOP_SIGNALS:
            os.kill(pid, number)
        assert envs.step(zeros(1)).observations[0, 0] == pid


@NEEDS_SIGNALS
@our_workers
def test_an_environment_in_a_worker_can_terminate_its_simulators(back_end):
    with opened(TOY + "Simulated-v0", back_end) as envs:
        envs.start([ResumePoint()])
        assert envs.step(zeros(1) + 1).rewards[0] == 1


@pytest.mark.slow
@our_workers
def test_a_hung_workers_simulators_end_with_it(back_end):
    with opened(TOY + "Simulated-v0", back_end, timeout=1.5, kwargs={"fault": "hang"}) as envs:
        pids = envs.start([ResumePoint(actions=zeros(1))]).observations[0]
        simulators = [psutil.Process(int(pid)) for pid in pids]
        with pytest.raises(EnvFailure, match="hung"):
            envs.step(zeros(1))
    _, alive = psutil.wait_procs(simulators, timeout=2)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_an_environment_cannot_end_the_trainer_as_if_it_had_finished():
    real_exit = os._exit
    with opened(TOY + "Faulty-v0", kwargs={"fault": "os-exit", "at": 2}) as envs:
        envs.start([ResumePoint(actions=zeros(1))])
        with pytest.raises(EnvFailure, match=r"environment 0 .*called os._exit\(0\)"):
            envs.step(zeros(1))
    assert os._exit is real_exit


@pytest.mark.parametrize(("limit", "expected"), [(None, 7), (3, 3), (12, 12)])
def test_the_users_time_limit_replaces_the_registered_one(limit, expected):
    with opened(TOY + "PaysForEver-v0", max_episode_length=limit) as envs:
        step = envs.start([ResumePoint()])
        while not step.game_over[0]:
            envs.step(zeros(1))
    assert (step.lengths[0], step.truncated[0], step.terminated[0]) == (expected, True, False)


@pytest.fixture
def no_thread_counts(monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.skipif(sys.platform != "linux", reason="NumPy has OpenBLAS on Linux")
@pytest.mark.usefixtures("no_thread_counts")
@our_workers
def test_numpy_and_opencv_start_no_threads_in_a_worker(back_end):
    with opened(TOY + "Inspector-v0", back_end) as envs:
        worker = psutil.Process(int(envs.start([ResumePoint()]).observations[0, 0]))
        assert worker.num_threads() == 2  # The second waits for the trainer's end.


@pytest.mark.usefixtures("no_thread_counts")
@pytest.mark.parametrize("back_end", ["subproc", SB3])
@pytest.mark.parametrize(("users", "workers"), [(None, "1"), ("3", "3")])
def test_only_workers_get_our_thread_count_and_the_users_outranks_it(
    back_end, users, workers, monkeypatch
):
    if users:
        monkeypatch.setenv("OMP_NUM_THREADS", users)
    with opened(TOY + "Inspector-v0", back_end) as envs:
        worker = psutil.Process(int(envs.start([ResumePoint()]).observations[0, 0]))
        assert worker.environ()["OMP_NUM_THREADS"] == workers
        assert os.environ.get("OMP_NUM_THREADS") == users


@pytest.mark.usefixtures("no_thread_counts")
@our_workers
def test_workers_share_the_environments_sleep_when_idle_and_have_no_torch(back_end):
    with opened(TOY + "Inspector-v0", back_end, 5, workers=2) as envs:
        seen = envs.start([ResumePoint()] * 5).observations
        assert not seen[:, 1].any()
        pids, counts = np.unique(seen[:, 0], return_counts=True)
        assert sorted(counts) == [2, 3]
        workers = [psutil.Process(int(pid)) for pid in pids]
        before = sum(sum(worker.cpu_times()) for worker in workers)
        time.sleep(0.5)
        assert sum(sum(worker.cpu_times()) for worker in workers) - before < 0.1
    assert not any(worker.is_running() for worker in workers)


def test_an_id_registered_only_in_the_parent_reaches_the_workers():
    gym.register("OnlyHere-v0", lambda: Counter(length=1))
    with opened("OnlyHere-v0", "subproc", 2) as envs:
        envs.start([ResumePoint()] * 2)
        assert envs.step(zeros(2)).game_over.all()


def test_neighbouring_seeds_share_no_environment():
    firsts = []
    for seed in (1, 2):
        with opened(TOY + "Counter-v0", size=8, seed=seed) as envs:
            firsts += envs.start([ResumePoint()] * 8).observations[:, 1].tolist()
    assert len(set(firsts)) == 16


def test_the_default_back_end_follows_the_cost_of_a_step():
    class Slow(Counter):
        def play(self, action):
            time.sleep(0.002)
            return super().play(action)

    gym.register("Slow-v0", Slow)
    assert best_back_end(vec_config_of("PongNoFrameskip-v4"), 2) == "subproc"
    assert best_back_end(vec_config_of("Slow-v0"), 2) == "subproc"
    assert best_back_end(vec_config_of(TOY + "Endless-v0"), 2) == "serial"


@pytest.mark.parametrize(
    ("size", "cores", "back_end"), [(4, 8, "serial"), (16, 8, "subproc"), (16, 1, "serial")]
)
def test_many_quick_steps_are_shared_out_if_there_are_cores(size, cores, back_end, monkeypatch):
    monkeypatch.setattr("a2c.environments._seconds_per_step", lambda config: 100e-6)
    assert best_back_end(replace(vec_config_of(TOY + "Endless-v0"), size=size), cores) == back_end


@pytest.mark.parametrize("back_end", ["serial", "subproc"])
def test_each_row_reports_its_wrappers_state_now_and_at_its_games_start(back_end):
    wrappers = ("tests.toy_envs:Drifting",)
    with opened("tests.toy_envs:Counter-v0", back_end, size=3, wrappers=wrappers) as envs:
        envs.start([ResumePoint(actions=zeros(row)) for row in range(3)])
        envs.step(zeros(3))
        envs.step(zeros(3))
        steps = [[layers[0].state["steps"] for layers in each] for each in envs.snapshots()]
    assert steps == [[0, 2], [0, 3], [4, 4]]


class Refusal(Exception):
    def __init__(self, first, second):  # Pickle cannot make one again.
        super().__init__(first)


class Talker(Counter):
    def echo(self, function):
        return function()

    def lock(self):
        return threading.Lock()

    def refusal(self):
        return Refusal(1, 2)


@pytest.mark.parametrize("back_end", ["subproc", SB3])
def test_an_answer_that_cannot_travel_leaves_the_workers_in_step(back_end):
    with opened(FROM_PYTHON, back_end, 2, given=Talker) as envs:
        envs.start([ResumePoint()] * 2)
        for method in ("lock", "refusal"):
            with pytest.raises(EnvFailure, match="cannot leave its worker"):
                envs.call(method)
            assert envs.call("echo", lambda name=method: name) == [method] * 2
