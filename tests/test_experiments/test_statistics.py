from itertools import product

import numpy as np
import pytest
from ale_py import roms

from a2c.envs.config import EnvConfig
from a2c.envs.make import locate
from a2c.experiments.compare import interquartile_mean, interquartile_mean_interval, mean_interval
from a2c.experiments.run_logs import t_margin
from a2c.experiments.suites import ATARI_5, RANDOM_AND_HUMAN, SUITES, atari_5, random_and_human


def test_the_t_interval_of_students_sleep_data():
    extra_hours = [1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4]
    assert mean_interval(extra_hours) == pytest.approx([0.7001142, 2.4598858])
    assert mean_interval([3, 3]) == [3, 3] and mean_interval([3]) is None


def test_a_missing_score_lowers_the_degrees_of_freedom():
    margins = t_margin([[1, 1, 1], [2, 3, np.nan], [3, np.nan, np.nan]])
    assert margins == pytest.approx([4.30265 / 3**0.5, 12.7062, np.nan], rel=1e-5, nan_ok=True)


def test_the_interquartile_mean_pools_the_games():
    assert interquartile_mean([5, 8, 4, 38], [8, 6, 9, 7, 7], [3, 1, 6]) == 6.5


def test_the_bootstrap_agrees_with_all_stratified_resamples():
    games = [[0.0, 0.3, 0.9], [0.2, 0.5], [0.45, 1.0, 2.0]]
    resamples = product(*(product(scores, repeat=len(scores)) for scores in games))
    exact = [np.mean(sorted(sum(resample, ()))[2:6]) for resample in resamples]
    low, high = interquartile_mean_interval(games)
    assert np.quantile(exact, 0.02) <= low <= np.quantile(exact, 0.03)
    assert np.quantile(exact, 0.97) <= high <= np.quantile(exact, 0.98)


def test_differences_between_games_do_not_widen_the_interval():
    assert interquartile_mean_interval([[0, 0], [1, 1]]) == [0.5, 0.5]
    assert interquartile_mean_interval([[0, 1], [1]]) is None


def test_each_form_of_an_atari_id_has_reference_scores():
    games = {rom.title().replace("_", "") for rom in roms.get_all_rom_ids()}
    assert len(RANDOM_AND_HUMAN) == 57 and RANDOM_AND_HUMAN.keys() <= games
    for name in "ALE/Pong-v5", "PongNoFrameskip-v4", "PongDeterministic-v0":
        assert random_and_human(name) == (-20.7, 14.6)
    assert random_and_human("mine:Pong-v0") is None and random_and_human("Ant-v4") is None


def test_atari_5_gives_its_authors_estimate_for_rainbow():
    """The scores are those of Hessel et al. 2018. Rainbow's true median over 57 games is 227%."""
    rainbow = dict(zip(ATARI_5, [62_010, -0.3, 13_136, 108_528.6, 33_817.5], strict=True))
    assert round(atari_5(rainbow)) == 225
    assert atari_5({game: RANDOM_AND_HUMAN[game][0] - 1 for game in ATARI_5}) == 0
    assert atari_5({game: rainbow[game] for game in list(ATARI_5)[1:]}) is None


def test_each_suite_has_its_number_of_real_games():
    sizes = {"atari-5": 5, "atari-26": 26, "atari-57": 57, "mario": 32}
    assert {name: len(set(ids)) for name, ids in SUITES.items()} == sizes
    assert all(locate(EnvConfig(name)).registration for ids in SUITES.values() for name in ids)
