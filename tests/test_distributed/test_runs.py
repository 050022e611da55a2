"""Whole runs on several ranks: their files, their stops and their errors."""

import os
import signal
import time
from contextlib import chdir, nullcontext
from dataclasses import replace
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch.distributed as dist

import a2c
from a2c.distributed.communicator import RankInfo
from a2c.evaluation.policy import InferencePolicy
from a2c.startup import launch
from tests.own_parts import OWN, Curriculum, Levelled
from tests.policies import POLICIES, VECTORS
from tests.running import TOY, assert_same_run, call, games, rows, saved, train
from tests.test_distributed.jobs import in_process_group, keep, rank

BUSY = VECTORS | {"recurrent_policy": True, "normalize_obs": True, "normalize_rewards": True}
BUSY |= {"curiosity": True, "eval_interval": 4, "eval_episodes": 2, "log_interval": 2}
BUSY |= {"max_episode_length": 18}  # Some games end sooner, so the scores tell them apart.
ENDLESS = VECTORS | {"num_frames": 10**9}


def statuses(results):
    return [each.value for each in results]


def test_rank_0_alone_reads_writes_and_reports_what_one_process_would(on_ranks, tmp_path):
    """Rank 1 is pointed at a folder that never exists, as on a machine with a disk of its own."""
    for frames in (200, 400):
        settings = BUSY | {"num_frames": frames, "auto_resume": True, "no_cuda": True}
        first, second = on_ranks(lambda s=settings: call(log_dir=tmp_path / str(rank()), **s))
        assert (first.value, second.value, second.out, second.err) == (0, 0, "", "")
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
    assert first.out.splitlines()[-1].startswith("Updates 20, num frames 400,")
    shared, alone = tmp_path / "0", train(tmp_path / "alone", **BUSY, num_frames=400)
    assert games(shared) == games(alone) and len(set(games(alone))) > 3
    for found, expected in zip(rows(shared), rows(alone), strict=True):
        for timed in ("seconds", "fps"):
            del found[timed], expected[timed]
        for exact in ("action_shares", "mean_score"):
            assert found.pop(exact) == expected.pop(exact)
        assert found == pytest.approx(expected, rel=1e-2, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        BUSY,
        pytest.param(POLICIES["kfac"], marks=pytest.mark.slow),
        VECTORS | {"network": OWN + "Noisy", "objective": OWN + "NoisyPredictor"},
        POLICIES["ppo, lstm, continuous"] | {"lr_schedule": "constant", "num_mini_batch": 5},
        POLICIES["replay, continuous, curiosity"],
    ],
    ids=["add-ons", "kfac", "own parts", "ppo with a rank left out", "replay"],
)
def test_a_resume_on_as_many_ranks_is_exact(settings, on_ranks, tmp_path):
    def job():
        for name, frames in (("unbroken", 480), ("broken", 160), ("broken", 480)):
            often = {"auto_resume": True, "num_frames": frames, "log_interval": 2}
            train(tmp_path / name, **settings | often)

    assert "fresh episodes" not in on_ranks(job)[0].err
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


@pytest.mark.slow
def test_any_number_of_ranks_continues_the_same_games(on_ranks, tmp_path):
    def leg(frames):
        train(tmp_path / "moved", **BUSY, auto_resume=True, num_frames=frames)

    leg(100)
    said = [on_ranks(lambda: leg(200), 3)[0].err, on_ranks(lambda: leg(300), 2)[0].err]
    leg(400)
    assert "which had 1 rank." in said[0] and "which had 3 ranks." in said[1]
    assert "fresh episodes" not in "".join(said)
    alone = train(tmp_path / "alone", **BUSY, num_frames=400)
    assert games(tmp_path / "moved") == games(alone)
    torch.testing.assert_close(
        saved(tmp_path / "moved")["model"], saved(alone)["model"], rtol=1e-2, atol=1e-3
    )


def test_a_resume_can_change_the_number_of_environments(on_ranks, tmp_path):
    train(tmp_path, **BUSY, num_frames=100)
    results = on_ranks(lambda: call(resume=tmp_path, num_processes=2, num_frames=180))
    assert statuses(results) == [0, 0] and "--num-processes changed" in results[0].err
    assert rows(tmp_path)[-1]["frames"] == 180


@pytest.mark.slow
def test_cartpole_is_learnt_and_all_stop_at_the_target(on_ranks, tmp_path):
    task = {"env_name": "CartPole-v1", "num_steps": 16, "num_frames": 400_000, "target_score": 100}
    results = on_ranks(lambda: call(log_dir=tmp_path, no_cuda=True, **task))
    assert statuses(results) == [0, 0] and "Reached --target-score" in results[0].err
    assert rows(tmp_path)[-1]["mean_score"] >= 100


def test_all_ranks_stop_at_a_checked_target_and_return_the_chosen_agent(on_ranks, tmp_path):
    task = {"env_name": "CartPole-v1", "num_processes": 4, "score_window": 10, "seed": 2}

    def weights(**settings):
        agent = a2c.train(
            a2c.Config(log_dir=tmp_path, auto_resume=True, no_cuda=True, **task | settings)
        )
        return agent.policy.critic.weight.tolist()

    first, second = on_ranks(lambda: weights(target_score=12))
    assert "meet target_score" in first.err and "The agent is" in first.err and not second.err
    chosen = saved(tmp_path, "agent")["model"]["critic.weight"].tolist()
    assert first.value == second.value == chosen
    ruin = {"target_score": None, "lr": 1.0, "num_frames": 1000}
    for _ in range(2):  # The second launch finds the run finished.
        first, second = on_ranks(lambda: weights(**ruin))
        assert first.value == second.value == chosen
    assert saved(tmp_path)["model"]["critic.weight"].tolist() != chosen


def test_an_update_gathers_from_the_hosts_once(on_ranks, tmp_path):
    def gathers(updates):
        spy = patch("torch.distributed.all_gather_object", wraps=dist.all_gather_object)
        with spy as gather:
            train(tmp_path / str(updates), **VECTORS, num_frames=20 * updates, log_interval=100)
        return gather.call_count

    assert statuses(on_ranks(lambda: gathers(12) - gathers(2))) == [10, 10]


def test_all_stop_when_one_is_out_of_time(on_ranks, tmp_path):
    def job():
        with patch(
            "a2c.metrics.timing.Progress.out_of_time", lambda self: rank() and self.update == 3
        ):
            return call(log_dir=tmp_path, **ENDLESS)

    assert statuses(on_ranks(job)) == [0, 0] and rows(tmp_path)[-1]["update"] == 3


@pytest.mark.parametrize("target", [0, 1])
def test_all_save_and_stop_when_one_is_signalled(target, on_ranks, tmp_path):
    def signal_at_update_3(progress):
        if rank() == target and progress.update == 3:
            os.kill(os.getpid(), signal.SIGTERM)

    def job():
        with patch("a2c.metrics.timing.Progress.out_of_time", signal_at_update_3):
            return call(log_dir=tmp_path, **ENDLESS)

    results = on_ranks(job)
    assert statuses(results) == [143, 143] and "Stopped by SIGTERM" in results[0].err
    assert saved(tmp_path)["training"]["progress"]["update"] == 3


def test_an_error_on_rank_1_saves_the_last_whole_update_of_all(on_ranks, tmp_path):
    task = {"env_name": TOY + "Faulty-v0", "num_processes": 4, "num_frames": 200}
    task |= {"recurrent_policy": True, "env_kwargs": {"fault": "raise", "at": 25, "cure": "cure"}}
    for name in "01":
        (tmp_path / name).mkdir()
    (tmp_path / "0" / "cure").touch()

    def job(name):
        with chdir(tmp_path / str(rank())):
            return call(log_dir=tmp_path / name, auto_resume=True, no_cuda=True, **task)

    results = on_ranks(lambda: job("broken"))
    assert statuses(results) == [1, 1]
    assert "environment 2 " in results[0].err and "the toy broke" in results[0].err
    assert saved(tmp_path / "broken")["training"]["progress"]["update"] == 4
    (tmp_path / "1" / "cure").touch()
    assert statuses(on_ranks(lambda: (job("broken"), job("unbroken")))) == [(0, 0)] * 2
    assert_same_run(tmp_path / "unbroken", tmp_path / "broken")


def test_a_full_disk_on_rank_0_ends_all(on_ranks, tmp_path):
    def job():
        with patch("os.fsync", side_effect=[None] * 7 + [OSError(28, "No space left on device")]):
            return call(log_dir=tmp_path, save_interval=2, **ENDLESS)

    results = on_ranks(job)
    assert statuses(results) == [1, 1] and all("No space left" in each.err for each in results)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: {"num_processes": 1}, "each needs an environment"),
        (lambda: {"seed": rank()}, "rank 0 has --seed 0 and rank 1 has 1"),
        (lambda: {"env_name": ["CartPole-v1", "Nowhere-v0"][rank()]}, "Nowhere"),
        (lambda: {"resume": "nowhere"}, "no checkpoint"),
        (lambda: {"device": ["cpu", "cuda:99"][rank()]}, "no cuda:99"),
    ],
)
def test_a_mistake_on_any_rank_is_refused_on_all(mistake, message, on_ranks, tmp_path):
    results = on_ranks(lambda: call(log_dir=tmp_path / "run", **VECTORS | mistake()))
    assert statuses(results) == [2, 2] and all(message in each.err for each in results)
    assert not (tmp_path / "run").exists()


def test_a_silent_rank_counts_as_lost(on_ranks):
    def job():
        with in_process_group() as comm:
            comm.set_timeout(0.2)
            time.sleep(1.5 * rank())
            with pytest.raises(a2c.RunError, match="lost contact") as lost:
                comm.barrier()
        return str(lost.value)

    assert "Timed out" in on_ranks(job)[0].value


def test_a_rank_whose_process_survives_its_crash_counts_as_lost_at_once(on_ranks, tmp_path):
    def job():
        crash = patch("a2c.algorithms.a2c.A2C.update", side_effect=MemoryError)
        with crash if rank() else nullcontext(), pytest.raises(a2c.RunError) as raised:
            train(tmp_path, **ENDLESS)
        keep(raised.value)  # As a notebook keeps its last traceback.
        return str(raised.value)

    first, second = statuses(on_ranks(job))
    assert "lost contact" in first and "out of memory" in second


def test_an_error_outside_the_rollout_is_reported_once(on_ranks, tmp_path):
    def job():
        fault = patch("a2c.trainer.Trainer._check_finite", side_effect=a2c.RunError("it broke"))
        with fault if rank() else nullcontext():
            return call(log_dir=tmp_path, **ENDLESS)

    said = on_ranks(job)[0].err
    assert said.count("it broke") == said.count("--resume") == 1


@pytest.mark.slow
def test_an_evaluation_may_outlast_the_ranks_timeout(on_ranks, tmp_path):
    def slow_choice(*arguments, choose=InferencePolicy.act, **options):
        time.sleep(0.1)
        return choose(*arguments, **options)

    def job():
        task = {"env_name": TOY + "Counter-v0", "env_kwargs": {"length": 40}, "num_frames": 80}
        task |= {"eval_interval": 1, "env_timeout": 1.5, "vec_env": "serial"}
        with (
            patch.object(launch, "SECONDS_OF_GRACE", 0),
            patch.object(InferencePolicy, "act", slow_choice),
        ):
            train(tmp_path, **task)

    on_ranks(job)
    assert [row["mean"] for row in rows(tmp_path, "evaluations.jsonl")] == [120]


def test_each_rank_can_bring_its_own_vector_env_and_gets_the_same_agent(on_ranks, tmp_path):
    def job():
        config = a2c.Config(log_dir=tmp_path, num_frames=300, no_cuda=True)
        agent = a2c.train(config, gym.make_vec("Pendulum-v1", 3, "sync"))
        return agent.predict(np.ones(3, np.float32), deterministic=True)[0].item()

    first, second = statuses(on_ranks(job))
    assert first == second != 0
    assert saved(tmp_path)["config"]["num_processes"] == 6 and rows(tmp_path)[-1]["update"] == 10


@pytest.mark.parametrize(("total", "size"), [(16, 2), (5, 3), (7, 7)])
def test_each_environment_belongs_to_exactly_one_rank(total, size):
    parts = [RankInfo(rank, size).rows(total) for rank in range(size)]
    assert [row for part in parts for row in part] == list(range(total))
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "0", "WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "must be below WORLD_SIZE"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": ""}, "MASTER_ADDR"),
    ],
)
def test_bad_variables_are_refused(variables, message, capsys):
    with patch.dict(os.environ, variables):
        assert call(**VECTORS) == 2
    assert message in capsys.readouterr().err


def test_wrappers_state_is_pooled_over_ranks_and_resumes_on_another_number(on_ranks, tmp_path):
    settings = {"env_name": TOY + "Thermostat-v0", "num_processes": 4, "overlap": True}
    settings |= {"env_wrapper": "gymnasium.wrappers:NormalizeObservation", "auto_resume": True}
    for frames, size in ((60, 2), (140, 3)):
        given = settings | {"num_frames": frames, "log_dir": tmp_path / "shared", "no_cuda": True}
        results = on_ranks(lambda given=given: call(**given), size)
        assert statuses(results) == [0] * size and "fresh episodes" not in results[0].err
    alone = train(tmp_path / "alone", **settings, num_frames=140)
    assert saved(alone)["wrappers"] and games(alone) == games(tmp_path / "shared")
    assert str(saved(alone)["wrappers"]) == str(saved(tmp_path / "shared")["wrappers"])


def test_a_callbacks_call_reaches_the_environments_of_every_rank(on_ranks, tmp_path):
    def job():
        config = a2c.Config(
            log_dir=tmp_path, num_processes=2, num_steps=1, num_frames=6, log_interval=1
        )
        a2c.train(replace(config, eval_episodes=0, no_cuda=True), Levelled, callback=Curriculum())

    on_ranks(job)
    assert [game[0] for game in games(tmp_path)] == [1, 1, 2, 2, 3, 3]
