"""--overlap: the policy acts for half of the environments while the other half steps."""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import a2c
from a2c.rollouts.actor import Actor
from tests.parts import parts
from tests.policies import POLICIES
from tests.running import TOY, assert_same_run, games, saved, train
from tests.toy_envs import Counter

TASK = {"env_name": "CartPole-v1", "num_processes": 5, "num_frames": 500, "overlap": True}
TASK |= {"recurrent_policy": True, "normalize_obs": True, "max_episode_length": 18}


@pytest.mark.parametrize(
    "name", ["soap", "lstm, adam, gae", "masks, epsilon", "curiosity, continuous", "ppo"]
)
def test_it_collects_the_same_rollouts(name):
    with parts(**POLICIES[name]) as whole, parts(**POLICIES[name], overlap=True) as halved:
        for update in range(3):
            expected, stats = whole.collector.collect(update)
            found, found_stats = halved.collector.collect(update)
            torch.testing.assert_close(found.arrays(), expected.arrays(), rtol=1e-4, atol=1e-5)
            assert [game.length for game in found_stats.games] == [g.length for g in stats.games]
            assert np.array_equal(found_stats.ended, stats.ended)


def test_it_works_on_a_vector_environment_with_autoreset_steps():
    rollouts = []
    for overlap in (False, True):
        with parts(
            env=gym.make_vec("CartPole-v1", 3, "sync"), num_steps=40, overlap=overlap
        ) as run:
            rollouts.append(run.collector.collect(0)[0])
    assert rollouts[0].autoreset.any()
    torch.testing.assert_close(*(rollout.arrays() for rollout in rollouts))


@pytest.fixture(scope="module")
def serial_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("serial"), vec_env="serial", **TASK)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_the_run_is_the_same_for_any_number_of_workers(serial_run, tmp_path, workers):
    assert len(set(games(serial_run))) > 3
    assert_same_run(serial_run, train(tmp_path, **TASK, num_workers=workers))


def test_the_first_half_steps_while_the_policy_acts_for_the_second(tmp_path, monkeypatch):
    class Marking(Counter):
        def play(self, action):
            Path(tmp_path, f"step {self.t}").touch()
            return 1.0, False

    sample, waited = Actor.sample_actions, []

    def sample_once_the_first_half_has_stepped(self, part, t):
        deadline = time.monotonic() + 60
        while part.rows.start and not (tmp_path / f"step {t + 1}").exists():
            assert time.monotonic() < deadline
        waited.extend([t] * part.rows.start)
        return sample(self, part, t)

    monkeypatch.setattr(Actor, "sample_actions", sample_once_the_first_half_has_stepped)
    settings = {"num_processes": 2, "num_workers": 1, "num_frames": 10, "overlap": True}
    a2c.train(a2c.Config(log_dir=tmp_path / "run", **settings), Marking)
    assert waited == [0, 1, 2, 3, 4]


def test_a_fault_saves_the_last_whole_update(tmp_path):
    faulty = {"env_name": TOY + "Faulty-v0", "env_kwargs": {"fault": "raise"}, "num_frames": 500}
    with pytest.raises(a2c.RunError, match="the toy broke"):
        train(tmp_path, **faulty, num_processes=4, num_workers=2, overlap=True)
    assert saved(tmp_path)["training"]["progress"]["frames"] == 80
