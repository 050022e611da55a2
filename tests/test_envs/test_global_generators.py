"""Environments that draw from `random` and `numpy.random`."""

import random

import gymnasium as gym
import numpy as np
import pytest

from a2c.envs.config import FROM_PYTHON, EnvConfig
from a2c.envs.global_generators import (
    CallersGenerators,
    GlobalGenerators,
    may_use_global_generators,
)
from a2c.envs.make import locate
from a2c.envs.vector.interface import ResumePoint, game_seed
from tests.toy_envs import Gambler
from tests.vec_envs import SB3, opened

GAMBLER = "tests.toy_envs:Gambler-v0"
ACTIONS = np.zeros((3, 1), int)


def observations(name=GAMBLER, back_end="serial", start=None, steps=10, **options):
    """Returns [steps + 1, 3 environments, 3 numbers]."""
    with opened(name, back_end, 3, **options) as envs:
        first = envs.start([start or ResumePoint()] * 3).observations.copy()
        return np.array([first, *(envs.step(ACTIONS).observations.copy() for _ in range(steps))])


@pytest.mark.parametrize("back_end", ["serial", "subproc", SB3])
def test_a_seed_gives_the_same_draws_on_every_back_end(back_end):
    np.testing.assert_array_equal(observations(back_end=back_end), observations())


def test_each_environment_game_and_seed_has_its_own_draws():
    draws = np.array([observations(seed=seed) for seed in (0, 1)])
    assert len(np.unique(draws[..., 1:])) == draws[..., 1:].size
    assert len(np.unique(draws[..., 0])) == 6


def test_a_rebuilt_game_continues_the_same_draws():
    in_second_game = ResumePoint(game=1, actions=ACTIONS[:1])
    np.testing.assert_array_equal(observations(start=in_second_game, steps=5), observations()[5:])


def test_an_environment_draws_what_it_would_in_a_process_of_its_own():
    numpys, pythons = np.random.RandomState(game_seed(0, 2, 0)), random.Random(game_seed(0, 2, 0))
    expected = [(pythons.gauss(), numpys.randn(), numpys.rand())[:2] for _ in range(4)]
    np.testing.assert_array_equal(observations(steps=3)[:, 2, 1:], np.float32(expected))


def test_rare_and_long_draws_are_those_of_an_undisturbed_generator():
    counts = [0, 0, 1, 0, 622, 1, 0, 1, 624, 0, 2]  # The Mersenne Twister refills every 624 words.
    ours, other, expected = GlobalGenerators(3), GlobalGenerators(4), random.Random(3)
    for count in counts:
        with CallersGenerators():
            with ours:
                drawn = [random.getrandbits(32) for _ in range(count)]
            with other:
                random.random()
        assert drawn == [expected.getrandbits(32) for _ in range(count)]


def test_a_callers_vector_environment_is_seeded_too():
    def draws():
        given = gym.vector.SyncVectorEnv([Gambler] * 3)
        return observations(FROM_PYTHON, given=given)[..., 1:]

    np.testing.assert_array_equal(draws(), draws())


def test_the_callers_generators_are_left_alone():
    def draws(between):
        random.seed(1), np.random.seed(1)
        before = random.gauss(), np.random.randn()  # Each leaves a spare normal number.
        between()
        return before, random.gauss(), np.random.randn(), random.random(), np.random.rand()

    assert draws(observations) == draws(lambda: None)


@pytest.mark.parametrize(
    ("name", "wrappers", "expected"),
    [
        ("PongNoFrameskip-v4", (), False),
        ("CartPole-v1", ("gymnasium.wrappers:NormalizeReward",), False),
        ("PongNoFrameskip-v4", ("tests.toy_envs:Fading",), True),
    ],
)
def test_only_users_code_pays_for_the_swapping(name, wrappers, expected):
    assert may_use_global_generators(locate(EnvConfig(name, wrappers=wrappers))) == expected
