from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common import atari_wrappers as sb3
from stable_baselines3.common.monitor import Monitor

from a2c.envs.atari import AtariEnv
from a2c.envs.config import FROM_PYTHON, EnvConfig
from a2c.envs.errors import EnvSetupError
from a2c.envs.make import locate, make_env
from a2c.envs.vector.interface import ResumePoint
from benchmarks.atari_frames import differences
from tests.vec_envs import opened

NOOPS = 7


def sb3_pipeline(name):
    """SB3's wrappers in their usual order, less the reward clipping."""
    monitor = Monitor(gym.make(name))
    env = sb3.NoopResetEnv(monitor)
    env.override_num_noops = NOOPS
    env = sb3.EpisodicLifeEnv(sb3.MaxAndSkipEnv(env))
    if "FIRE" in env.unwrapped.get_action_meanings():
        env = sb3.FireResetEnv(env)
    return sb3.WarpFrame(env), monitor


# SB3 takes the maximum of each colour over two screens and then makes it grey. We take the
# maximum of two grey screens. Where a pixel is the same in both, or dark in one, only rounding
# differs. Where it changes hue, as under Pong's green paddle, the mixed colour is brighter than
# either. So the bound is on how many pixels differ by more than rounding, and on the mean.
ROUNDING, MOST_DIFFERENT_SHARE, LARGEST_MEAN_DIFFERENCE = 1, 0.01, 0.25


def assert_alike(ours, theirs):
    difference = np.abs(ours.astype(int) - theirs)
    assert (difference > ROUNDING).mean() <= MOST_DIFFERENT_SHARE
    assert difference.mean() <= LARGEST_MEAN_DIFFERENCE


@pytest.mark.parametrize(("game", "lives"), [("Pong", 1), ("Breakout", 5), ("SpaceInvaders", 3)])
def test_a_game_matches_sb3s_wrappers(game, lives):
    name = f"{game}NoFrameskip-v4"
    ours, (theirs, monitor) = make_env(EnvConfig(name)), sb3_pipeline(name)
    assert_alike(ours.reset(seed=0, options={"noops": NOOPS})[0], theirs.reset(seed=0)[0])
    random, episodes, ours.has_next_life = np.random.default_rng(0), 0, True
    while ours.has_next_life:
        action = random.integers(ours.action_space.n)
        image, *outcome, _ = ours.step(action)
        their_image, *their_outcome, _ = theirs.step(action)
        assert outcome == their_outcome
        if ours.has_next_life:  # After a game's last frame, SB3 shows stale screens.
            assert_alike(image, their_image)
        episodes += outcome[1]
        if outcome[1] and ours.has_next_life:
            ours.continues_game = True
            assert_alike(ours.reset()[0], theirs.reset()[0])
        assert ours.ale.lives() == theirs.unwrapped.ale.lives()
    assert episodes == lives
    assert [ours.score] == monitor.get_episode_rewards()


def test_air_raid_loses_its_colour_as_it_does_under_sb3s_wrappers():
    assert max(difference.max() for difference in differences("AirRaid", 60)) <= ROUNDING


@pytest.mark.parametrize("name", ["PongNoFrameskip-v4", "Pong-v4", "ALE/Pong-v5"])
def test_every_kind_of_id_skips_four_frames(name):
    env = make_env(EnvConfig(name))
    env.reset(seed=0)
    before = env.ale.getEpisodeFrameNumber()
    for _ in range(10):
        env.step(0)
    assert env.ale.getEpisodeFrameNumber() - before == 40


@pytest.mark.parametrize(("name", "expected"), [("Pong-v4", 0), ("ALE/Pong-v5", 0.25)])
def test_only_v5_repeats_the_previous_action(name, expected):
    env = make_env(EnvConfig(name))
    env.reset(seed=0)
    played = []

    class Recorder:
        def __getattr__(self, attribute, ale=env.ale):
            return getattr(ale, attribute)

        def act(self, action):
            played.append(action)
            return 0

    env.ale = Recorder()
    for step in range(2000):
        env.step(step % 2)
    stuck = [played[4 * step] != env._actions[step % 2] for step in range(2000)]
    assert np.mean(stuck) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("game", ["Backgammon", "Freeway", "Skiing", "Pacman", "Carnival"])
def test_games_with_odd_actions_or_screens_play(game):
    env = make_env(EnvConfig(f"ALE/{game}-v5"))
    assert env.reset(seed=0)[0] in env.observation_space
    images = [env.step(step % env.action_space.n)[0] for step in range(30)]
    assert all(image in env.observation_space and image.any() for image in images)


@pytest.mark.parametrize("game", ["Seaquest", "YarsRevenge", "Qbert"])
def test_a_game_does_not_depend_on_the_one_before(game):
    env = make_env(EnvConfig(f"ALE/{game}-v5"))

    def play():
        env.reset(seed=3)
        return np.array([env.step(step % env.action_space.n)[0] for step in range(150)])

    assert np.array_equal(play(), play())


def test_the_frame_limit_truncates_and_the_next_game_starts_from_nothing():
    with opened("PongNoFrameskip-v4", kwargs={"max_num_frames_per_episode": 600}) as envs:
        step = envs.start([ResumePoint()])
        while not step.game_over[0]:
            envs.step(np.array([[0]]))
        assert step.truncated[0] and not step.terminated[0] and step.scores[0] < 0
        envs.step(np.array([[0]]))
        assert (step.scores[0], step.lengths[0]) == (0, 1)


def test_a_game_that_ends_in_the_moves_after_a_lost_life_is_over():
    def first_ending(**options):
        env = AtariEnv("breakout", **options)
        env.reset(options={"noops": NOOPS})
        while not env.step(0)[2]:
            last_frame = env.ale.getEpisodeFrameNumber()
        return last_frame + 4, env.has_next_life

    frame_of_lost_life, continues = first_ending()
    assert continues
    assert not first_ending(max_num_frames_per_episode=frame_of_lost_life + 2)[1]


def test_the_a3c_scripts_ids_name_the_same_game():
    old, new = (locate(EnvConfig(f"Pong{kind}-v4")) for kind in ("Deterministic", "NoFrameskip"))
    assert old.registration == new.registration


def test_ram_observations_are_the_consoles_bytes_scaled_to_one():
    theirs = gym.make("BreakoutNoFrameskip-v4", obs_type="ram", frameskip=4)
    machado = {"noop_max": 0, "fire_reset": False, "terminal_on_life_loss": False}
    with opened("BreakoutNoFrameskip-v4", kwargs={"obs_type": "ram", **machado}) as envs:
        step, (ram, _) = envs.start([ResumePoint()]), theirs.reset(seed=0)
        while not step.game_over[0]:
            np.testing.assert_allclose(step.observations[0], ram / 255, atol=1e-6)
            ram, reward, terminated, _, _ = theirs.step(1)
            envs.step(np.array([[1]]))
            assert (step.rewards[0], step.terminated[0]) == (reward, terminated)


def test_info_has_ale_pys_keys_and_values():
    theirs = gym.make("BreakoutNoFrameskip-v4", frameskip=4)
    ours = AtariEnv("breakout", noop_max=0, fire_reset=False, terminal_on_life_loss=False)
    for _ in range(2):
        assert theirs.reset()[1].items() <= ours.reset()[1].items()
        for _ in range(40):
            assert theirs.step(1)[4].items() <= (info := ours.step(1)[4]).items()
    assert info["lives"] < 5


@pytest.mark.parametrize("name", ["Pong-ram-v4", "Pong-ramNoFrameskip-v4", "ALE/Pong-ram-v5"])
def test_the_old_ram_ids_still_show_the_ram(name):
    assert make_env(EnvConfig(name)).observation_space.shape == (128,)


def test_noop_max_bounds_the_random_start():
    env = AtariEnv("pong", noop_max=3, fire_reset=False)
    assert {env.reset(seed=seed)[1]["episode_frame_number"] for seed in range(12)} == {1, 2, 3}


@pytest.mark.parametrize(
    "kwargs", [{"obs_type": "rgb"}, {"noop_max": -1}, {"noop_max": 1.5}, {"fire_reset": "false"}]
)
def test_a_bad_switch_is_named(kwargs):
    with pytest.raises(EnvSetupError, match=f"{next(iter(kwargs))} must be"):
        AtariEnv("pong", **kwargs)


@pytest.mark.parametrize("kwargs", [{"continuous": True}, {"render_mode": "human"}, {"mod": 1}])
def test_an_argument_that_the_emulator_lacks_is_refused_by_name(kwargs):
    with pytest.raises(EnvSetupError, match=f"remove {next(iter(kwargs))} from --env-kwargs"):
        make_env(EnvConfig("ALE/Pong-v5", kwargs))


def test_arguments_that_ask_for_what_it_does_anyway_are_accepted():
    env = make_env(EnvConfig("ALE/Pong-v5", {"render_mode": "rgb_array", "continuous": False}))
    assert env.render().shape == (210, 160, 3) and env.action_space.n == 6


ale_vector = partial(gym.make_vec, "ALE/SpaceInvaders-v5", 1)


@pytest.mark.parametrize("argument", ["reward_clipping", "episodic_life"])
def test_ale_pys_vector_environment_is_refused_if_it_hides_the_score(argument):
    given = ale_vector(**{"reward_clipping": False, argument: True})
    with pytest.raises(EnvSetupError, match=f"has {argument}"):
        opened(FROM_PYTHON, given=DictInfoToList(given))


def test_ale_pys_vector_environment_is_refused_if_its_arguments_cannot_be_read():
    with pytest.raises(EnvSetupError, match=r"may have reward_clipping.*make_vec"):
        opened(FROM_PYTHON, given=AtariVectorEnv("space_invaders", 1, reward_clipping=False))


def test_ale_pys_vector_environment_otherwise_gives_the_games_score():
    with opened(FROM_PYTHON, given=ale_vector(reward_clipping=False)) as envs:
        step = envs.start([ResumePoint()])
        while not step.game_over[0]:
            envs.step(np.ones((1, 1), int))
    assert step.scores[0] > 100 and step.scores[0] % 5 == 0
