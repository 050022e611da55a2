"""Environments that break Gymnasium's interface, or what they declare."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

from a2c.envs.config import FROM_PYTHON, EnvConfig
from a2c.envs.env_spaces import probe
from a2c.envs.errors import EnvSetupError
from a2c.envs.vector.interface import ResumePoint
from tests.toy_envs import Toy
from tests.vec_envs import every_back_end, opened, vec_config_of

BYTES = Box(0, 255, (8, 6, 3), np.uint8)
LARGE = Box(0, 255, (200, 160, 3), np.uint8)
UNIT = Box(0, 1, (2,))


def showing(space, observation, reward=1.0, blank_steps=0):
    """Returns a class that declares `space`, and after some zeros always gives `observation`."""

    class Showing(Toy):
        observation_space = space

        def observe(self):
            return observation * 0 if self.t < blank_steps else observation

        def play(self, action):
            return reward, np.array([False])

    return Showing


def tried(factory):
    return probe(EnvConfig(FROM_PYTHON, given=factory))


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (BYTES, np.zeros((3, 8, 6), np.uint8), r"\(8, 6, 3\), .* \(3, 8, 6\)"),
        (BYTES, np.zeros((6, 8, 3), np.uint8), r"\(8, 6, 3\), .* \(6, 8, 3\)"),
        (LARGE, np.zeros((3, 200, 160), np.uint8), r"\(200, 160, 3\), .* \(3, 200, 160\)"),
        (LARGE, np.zeros((250, 160, 3), np.uint8), r"\(200, 160, 3\), .* \(250, 160, 3\)"),
        (Dict(eye=BYTES), {"eye": np.zeros((8, 6))}, r"\(8, 6, 3\), .* \(8, 6\)"),
        (UNIT, np.zeros(3), r"\(2,\), .* size 3"),
        (UNIT, "text", "does not fit.*'text'"),
        (Dict(a=UNIT), {"b": 1}, r"observation\['a'\] .* does not fit"),
        (Discrete(3), 3, r"declared as Discrete\(3\)"),
    ],
)
def test_an_observation_that_cannot_be_right_is_refused(space, observation, message):
    with pytest.raises(EnvSetupError, match=message):
        tried(showing(space, observation))


def test_axes_of_length_one_do_not_matter():
    assert tried(showing(UNIT, np.zeros((1, 2)))).warnings == ()
    assert tried(showing(Box(0, 255, (8, 6, 1), np.uint8), np.zeros((8, 6)))).warnings == ()


DIM = np.full(BYTES.shape, 0.5, np.float32)


@pytest.mark.parametrize(
    ("space", "observation", "words"),
    [
        (BYTES, DIM, "0 to 255 is declared, and 0.5 to 0.5 was seen"),
        (Box(0, 255, BYTES.shape), DIM, "0 to 255 is declared, and 0.5 to 0.5 was seen"),
        (Dict(a=BYTES, b=UNIT), {"a": DIM, "b": [0, 1]}, "observation['a'] do not fit"),
        (Box(0, 1, BYTES.shape), DIM * 400, "0 to 1 is declared, and 200 to 200"),
        (BYTES, DIM * 600, "0 to 255 is declared, and 300 to 300"),
        (Discrete(3), -1, "0 to 2 is declared, and -1 to -1"),
    ],
)
def test_a_suspicious_observation_gets_one_warning(space, observation, words):
    (warning,) = tried(showing(space, observation)).warnings
    assert words in warning


@pytest.mark.parametrize("name", ["CartPole-v1", "Blackjack-v1", "Taxi-v4", "Pendulum-v1"])
def test_a_sound_environment_gets_no_warning(name):
    assert probe(EnvConfig(name)).warnings == ()


@every_back_end
def test_what_only_shows_after_some_steps_is_said_once(back_end, capfd):
    with opened(FROM_PYTHON, back_end, 2, given=showing(BYTES, DIM, blank_steps=3)) as envs:
        envs.start([ResumePoint()] * 2)
        for _ in range(6):
            envs.step(np.zeros((2, 1), int))
    assert capfd.readouterr().err.count("do not fit its space") == 1


def test_a_callers_vector_environment_is_checked_too():
    given = gym.vector.SyncVectorEnv([showing(Box(0, 255, BYTES.shape), DIM)])
    assert "do not fit its space" in vec_config_of(FROM_PYTHON, given=given).spaces.warnings[0]


@pytest.mark.parametrize("reward", [np.array([2.0]), np.array([[2]]), [2], np.float16(2)], ids=repr)
def test_a_reward_may_be_an_array_of_one_number(reward):
    with opened(FROM_PYTHON, given=showing(UNIT, np.zeros(2), reward)) as envs:
        envs.start([ResumePoint()])
        assert envs.step(np.array([[0]])).rewards.tolist() == [2]


@pytest.mark.parametrize("reward", [None, np.ones(2), {"a": 1}], ids=repr)
def test_any_other_reward_is_refused(reward):
    with pytest.raises(EnvSetupError, match="a reward must be one number, and step gave"):
        tried(showing(UNIT, np.zeros(2), reward))


class Seedless(Toy):
    def reset(self):
        return self.observe()


class Infoless(Toy):
    def reset(self, **arguments):
        return super().reset(**arguments)[0]


class FourValues(Toy):
    def step(self, action):
        return self.observe(), 0.0, False, {}


@pytest.mark.parametrize(
    "wrappers", [(), ('gymnasium.wrappers:TimeLimit {"max_episode_steps": 9}',)]
)
@pytest.mark.parametrize(
    ("game", "cause"),
    [(Seedless, "seed|options"), (Infoless, "no info dict"), (FourValues, "5 values|got 4")],
)
def test_the_old_gyms_interface_is_named_with_the_fix(game, cause, wrappers):
    with pytest.raises(EnvSetupError, match=f"({cause}).* In Gymnasium, unlike in the old Gym"):
        probe(EnvConfig(FROM_PYTHON, given=game, wrappers=wrappers))


def test_the_old_gyms_spaces_are_named():
    old_gym = pytest.importorskip("gym")
    with pytest.raises(EnvSetupError, match=r"a Discrete space.*not of the old Gym"):
        tried(showing(old_gym.spaces.Discrete(2), 0))
