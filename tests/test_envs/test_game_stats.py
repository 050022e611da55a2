"""Scores and `info` keys at a game's end, on our back ends and in callers' vector environments."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from a2c.envs.config import FROM_PYTHON
from a2c.envs.game_stats import MISSING
from a2c.envs.vector.interface import ResumePoint
from tests.toy_envs import Counter, Reporter
from tests.vec_envs import every_back_end, opened

KEYS = ("won", "coins", "first_only", "mood", "typo")
VECTOR_ENVS = {mode.value: partial(SyncVectorEnv, autoreset_mode=mode) for mode in AutoresetMode}
VECTOR_ENVS["sb3"] = DummyVecEnv


def finished_games(envs, size, count):
    """Returns the score, the length and the stats of the first `count` games of environment 0."""
    step, games = envs.start([ResumePoint()] * size), []
    while len(games) < count:
        if envs.step(np.zeros((size, 1), int)).game_over[0]:
            games.append([step.scores[0], step.lengths[0], *step.game_stats[0]])
    return games


def assert_reported(envs, capfd):
    expected = [[6, 2, 1, 20, 5, np.nan, MISSING], [6, 2, 1, 20, MISSING, np.nan, MISSING]]
    np.testing.assert_array_equal(finished_games(envs, 2, 2), expected)
    mood, typo = [line for line in capfd.readouterr().err.splitlines() if "info key" in line]
    assert "'mood' is not a number" in mood and "'glad'" in mood
    assert "'typo' is missing" in typo and "'coins'" in typo


@every_back_end
def test_info_keys_are_read_at_a_games_end_and_a_bad_one_is_named_once(back_end, capfd):
    with opened(FROM_PYTHON, back_end, 2, given=Reporter, info_keys=KEYS) as envs:
        assert_reported(envs, capfd)


@pytest.mark.parametrize("kind", VECTOR_ENVS)
def test_info_keys_are_read_from_a_callers_vector_environment(kind, capfd):
    given = VECTOR_ENVS[kind]([Reporter] * 2)
    with opened(FROM_PYTHON, size=2, given=given, info_keys=KEYS) as envs:
        assert_reported(envs, capfd)


def normalized_counter(length=4):
    return gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(Counter(length)))


@pytest.mark.parametrize("kind", VECTOR_ENVS)
def test_a_monitor_inside_each_environment_gives_the_true_score(kind):
    given = VECTOR_ENVS[kind]([normalized_counter, partial(normalized_counter, 3)])
    with opened(FROM_PYTHON, size=2, given=given) as envs:
        assert finished_games(envs, 2, 3) == [[12, 4]] * 3


def test_a_monitor_inside_a_factorys_environment_gives_the_true_score():
    with opened(FROM_PYTHON, given=normalized_counter) as envs:
        assert finished_games(envs, 1, 3) == [[12, 4]] * 3


CUT_OFF = {
    "factory": lambda: normalized_counter,
    "no monitor": lambda: lambda: gym.wrappers.NormalizeReward(Counter(4)),
    "rows": lambda: SyncVectorEnv([normalized_counter]),
    "sb3 rows": lambda: DummyVecEnv([normalized_counter]),
    "rows in Monitor": lambda: SyncVectorEnv([clipped_counter]),
    "sb3 rows in Monitor": lambda: DummyVecEnv([clipped_counter]),
    "around": lambda: vector.ClipReward(
        vector.RecordEpisodeStatistics(SyncVectorEnv([Counter])), 0, 1
    ),
}


def clipped_counter():
    return gym.wrappers.ClipReward(Monitor(Counter(4)), 0, 1)


@pytest.mark.parametrize("kind", CUT_OFF)
def test_a_game_that_is_cut_off_outside_its_monitor_has_its_true_score(kind):
    with opened(FROM_PYTHON, given=CUT_OFF[kind](), max_episode_length=3) as envs:
        assert finished_games(envs, 1, 1) == [[9, 3]]


def test_a_monitor_inside_episodic_lives_gives_the_whole_games_score():
    def breakout():
        env = gym.make("BreakoutNoFrameskip-v4", frameskip=8, obs_type="ram")
        always_fire = gym.wrappers.TransformAction(env, lambda _: 1, env.action_space)
        one_a_step = gym.wrappers.TransformReward(always_fire, lambda _: 1.0)
        return EpisodicLifeEnv(gym.wrappers.RecordEpisodeStatistics(one_a_step))

    given = SyncVectorEnv([breakout])
    with opened(FROM_PYTHON, given=given) as envs:
        scores = [score for score, _ in finished_games(envs, 1, 2)]
    assert scores == list(given.get_attr("return_queue")[0])


def test_a_monitor_around_the_vector_gives_the_true_score():
    given = SyncVectorEnv([Counter, partial(Counter, 3)])
    given = vector.NormalizeReward(vector.RecordEpisodeStatistics(given))
    with opened(FROM_PYTHON, size=2, given=given) as envs:
        assert finished_games(envs, 2, 3) == [[12, 4]] * 3


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_monitor_around_the_vector_spoils_no_score_in_any_mode(mode):
    given = SyncVectorEnv([Counter, partial(Counter, 3)], autoreset_mode=mode)
    with opened(FROM_PYTHON, size=2, given=vector.RecordEpisodeStatistics(given)) as envs:
        assert finished_games(envs, 2, 3) == [[12, 4]] * 3


def test_vector_environments_that_share_their_metadata_keep_their_own_modes():
    same_step = SyncVectorEnv([Counter], autoreset_mode=AutoresetMode.SAME_STEP)
    same_step.metadata = SyncVectorEnv([Counter]).metadata  # As in Gymnasium 1.1.
    with opened(FROM_PYTHON, given=same_step) as envs:
        assert finished_games(envs, 1, 2) == [[12, 4]] * 2


@pytest.mark.parametrize("mode", AutoresetMode)
def test_infos_as_a_list_are_read_too(mode):
    given = vector.DictInfoToList(SyncVectorEnv([Reporter] * 2, autoreset_mode=mode))
    with opened(FROM_PYTHON, size=2, given=given, info_keys=("coins",)) as envs:
        assert finished_games(envs, 2, 2) == [[6, 2, 20]] * 2


def test_a_game_that_a_wrapper_ends_outside_gymnasiums_monitor_is_over_in_sb3s_vector():
    class EndsEarly(gym.Wrapper):
        def step(self, action):
            observation, reward, _, truncated, info = self.env.step(action)
            return observation, reward, self.unwrapped.t == 2, truncated, info

    given = DummyVecEnv([lambda: EndsEarly(gym.wrappers.RecordEpisodeStatistics(Counter(4)))])
    with opened(FROM_PYTHON, given=given) as envs:
        assert finished_games(envs, 1, 2) == [[6, 2]] * 2
