"""Users' wrappers: their arguments, their classes, and their mistakes."""

import sys

import gymnasium as gym
import numpy as np
import pytest

from a2c.envs.config import FROM_PYTHON, EnvConfig
from a2c.envs.env_spaces import probe
from a2c.envs.errors import EnvSetupError
from a2c.envs.make import make_env
from a2c.envs.vector.interface import ResumePoint
from tests.toy_envs import Counter
from tests.vec_envs import every_back_end, opened

COUNTER = "tests.toy_envs:Counter-v0"
LIMIT = "gymnasium.wrappers:TimeLimit"


@every_back_end
def test_classes_from_a_script_or_a_function_reach_the_workers(back_end, monkeypatch):
    class Negated(gym.RewardWrapper):
        def reward(self, reward):
            return -reward

    class Shifted(gym.RewardWrapper):
        __module__, __qualname__ = "__main__", "Shifted"

        def __init__(self, env, by):
            super().__init__(env)
            self.by = by

        def reward(self, reward):
            return reward + self.by

    monkeypatch.setattr(sys.modules["__main__"], "Shifted", Shifted, raising=False)
    with opened(COUNTER, back_end, wrappers=(Negated, '__main__:Shifted {"by": 10}')) as envs:
        envs.start([ResumePoint()])
        assert envs.step(np.array([[0]])).rewards.tolist() == [7]


def test_a_json_list_becomes_the_tuple_that_a_wrapper_asks_for():
    wrapper = 'gymnasium.wrappers:ResizeObservation{"shape": [12, 20]}'
    env = make_env(EnvConfig("tests.toy_envs:BrightSide-v0", wrappers=(wrapper,)))
    assert env.observation_space.shape == (12, 20, 1)


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (LIMIT + "s {}", "no wrapper 'TimeLimits'. Did you mean TimeLimit"),
        (LIMIT + " {steps: 3}", "TimeLimit, {steps: 3}, are not JSON"),
        (LIMIT + "(3)", "TimeLimit, .3., are not JSON"),
        (LIMIT + " [3]", "TimeLimit, .3., are not JSON of the right form"),
        (LIMIT + ' {"steps": 3}', "TimeLimit takes max_episode_steps: .*'steps'"),
        (LIMIT, "TimeLimit takes max_episode_steps: missing"),
        (LIMIT + ' {"max_episode_steps": -1}', "TimeLimit cannot be built with .*-1"),
        (dict, "builtins:dict is not a subclass of gymnasium.Wrapper"),
    ],
)
def test_a_mistake_names_the_wrapper(wrapper, message):
    with pytest.raises(EnvSetupError, match=message):
        probe(EnvConfig(COUNTER, wrappers=(wrapper,)))


@pytest.mark.parametrize(
    "wrapper",
    ["stable_baselines3.common.atari_wrappers:AtariWrapper", gym.wrappers.AtariPreprocessing],
)
def test_atari_says_that_its_preprocessing_is_built_in(wrapper):
    with pytest.raises(EnvSetupError, match=r"drop the wrapper .*Atari.* is built in"):
        probe(EnvConfig("PongNoFrameskip-v4", wrappers=(wrapper,)))


class DropsOptions(gym.Wrapper):
    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)


class DropsEverything(gym.Wrapper):
    def reset(self, seed=None):
        return self.env.reset()


def test_a_wrapper_that_passes_nothing_on_to_reset_changes_no_game():
    def two_games(*wrappers):
        with opened("BreakoutNoFrameskip-v4", wrappers=wrappers) as envs:
            step, seen = envs.start([ResumePoint()]), []
            for _ in range(150):
                envs.step(np.array([[0]]))
                seen.append((step.observations.tobytes(), step.terminated[0], step.game_over[0]))
        return seen

    plain = two_games()
    assert any(game_over for *_, game_over in plain)
    assert two_games(DropsOptions) == plain == two_games(DropsEverything)


def test_a_wrapper_that_seeds_in_its_own_way_keeps_its_seed():
    class Fixed(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=5)

    with opened(COUNTER, wrappers=(Fixed,)) as envs:
        drawn = envs.start([ResumePoint()]).observations[0, 1]
    assert drawn == np.float32(np.random.default_rng(5).random())


def test_a_wrapper_can_adapt_an_environment_whose_reset_takes_no_seed():
    class Seedless(Counter):
        def reset(self):
            return super().reset()

    with opened(FROM_PYTHON, given=Seedless, wrappers=(DropsEverything,)) as envs:
        assert envs.start([ResumePoint()]).observations[0, 0] == 1
