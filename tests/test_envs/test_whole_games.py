"""`a2c.make_env`, as the tutorial, Gymnasium and Stable-Baselines3 use it."""

import re
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils import seeding
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import A2C
from stable_baselines3.common import env_checker as sb3_checker
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

import a2c
from a2c.envs.vector.interface import FIRST_EVALUATION_GAME, game_seed
from tests.platforms import NEEDS_RETRO
from tests.running import ROOT, TOY, train

pytestmark = pytest.mark.filterwarnings("ignore:.*(unwrapped version|infinity)")

slow = pytest.mark.slow
TINY = {"num_frames": 10, "num_processes": 2, "hidden_size": 8, "vec_env": "serial"}
BREAKOUT = {"env_name": "BreakoutNoFrameskip-v4", "frame_size": 36}
MARIO = {"env_name": "SuperMarioBros-v0", "frame_size": 36, "mario_emulator": "retro"}
WRAPPERS = "gymnasium.wrappers:"


class Clipped(gym.wrappers.TransformObservation):
    def __init__(self, env):
        super().__init__(env, lambda observation: observation.clip(-1, 1), env.observation_space)


def play_as_evaluated(agent, env):
    """Plays the first game of `evaluate`. Returns its score, its length and the lives it lost."""
    obs, info = env.reset(seed=game_seed(0, 0, FIRST_EVALUATION_GAME))
    score, length, lives, done, state = 0, 0, 0, False, None
    while not done:
        assert obs in env.observation_space
        action, state = agent.predict(
            obs, state, info.get("life_lost"), True, action_masks=info.get("action_mask")
        )
        obs, reward, terminated, truncated, info = env.step(action)
        score, length, done = score + reward, length + 1, terminated or truncated
        lives += info.get("life_lost", 0)
    return score, length, lives


def spy_on(agent):
    """Returns a list that gets each input of the network, with its LSTM's state."""
    seen, act = [], agent.policy.act

    def spy(stacks, state, starts, *rest):
        seen.append(np.append(stacks, state * ~starts[:, None]))
        return act(stacks, state, starts, *rest)

    agent.policy.act = spy
    return seen


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"env_name": "CartPole-v1", "num_stack": 3}, id="cartpole"),
        pytest.param(BREAKOUT | {"normalize_obs": True}, id="breakout"),
        pytest.param(BREAKOUT | {"recurrent_policy": True, "crop": True}, id="lstm", marks=slow),
        pytest.param(
            {"env_name": "ALE/Breakout-v5", "obs_type": "ram", "num_stack": 2}, id="ram", marks=slow
        ),
        pytest.param({"env_name": TOY + "Masked-v0"}, id="masks"),
        pytest.param({"env_name": "Taxi-v4"}, id="masks in info"),
        pytest.param({"env_name": "FrozenLake-v1"}, id="discrete"),
        pytest.param(
            {
                "env_name": TOY + "Thermostat-v0",
                "env_wrapper": [WRAPPERS + "NormalizeObservation", Clipped],
            },
            id="normalised last",
        ),
        pytest.param(
            {
                "env_name": TOY + "Thermostat-v0",
                "env_wrapper": [
                    *(TOY + "Drifting", WRAPPERS + "NormalizeObservation"),
                    WRAPPERS + 'FrameStackObservation {"stack_size": 2}',
                ],
            },
            id="normalised inside",
        ),
        pytest.param(
            {
                "env_name": "Pendulum-v1",
                "max_episode_length": None,
                "env_wrapper": [WRAPPERS + "RecordEpisodeStatistics", WRAPPERS + "NormalizeReward"],
            },
            id="monitored",
        ),
    ],
)
def test_the_network_sees_and_scores_what_it_does_in_evaluate(tmp_path, capsys, settings):
    agent = a2c.load(train(tmp_path, **TINY | {"max_episode_length": 90} | settings))
    seen = spy_on(agent)
    result = a2c.evaluate(agent, 1, deterministic=True)
    evaluated, seen[:] = seen.copy(), []
    with closing(a2c.make_env(tmp_path)) as env:
        score, length, lives = play_as_evaluated(agent, env)
    assert (score, length) == (pytest.approx(result["mean"]), result["lengths"][0])
    np.testing.assert_allclose(seen, evaluated, atol=1e-5)
    assert bool(lives) == ("Breakout" in settings["env_name"])
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("CartPole-v1", 8),
        pytest.param("pong-fast", 10, marks=slow),
        pytest.param("mario-fast", 100, marks=[slow, NEEDS_RETRO]),
    ],
)
def test_the_tutorials_loop_plays_any_agent(tmp_path, monkeypatch, capsys, name, least):
    monkeypatch.setattr(
        seeding, "np_random", lambda seed=None, make=seeding.np_random: make(seed or 0)
    )
    run = ROOT / "results" / name / "agent.pt"
    run = run if run.exists() else train(tmp_path, env_name=name, **TINY)
    (code,) = re.findall(
        r"(?s)```python\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    )
    capsys.readouterr()
    exec(code.replace('"results/runs/pole"', repr(str(run))), names := {})
    names["env"].close()
    assert float(capsys.readouterr().out) >= least


@NEEDS_RETRO
def test_a_game_of_mario_is_one_episode_of_three_lives_without_the_frontier():
    config = a2c.Config(**MARIO, frontier_steps=100, self_imitation_coef=0.1)
    with closing(a2c.make_env(config)) as env:
        for _ in range(2):
            assert env.reset()[1]["x_pos"] < 50
            steps = [env.step(3)]
            while not steps[-1][2]:
                steps.append(env.step(3))
            deaths = [obs for obs, *_, info in steps if info["life_lost"]]
            assert len(deaths) == 2 and steps[-1][0][..., 0].any()
            assert all(obs[..., 3].any() and not obs[..., :3].any() for obs in deaths)


def test_rewards_are_not_clipped_or_normalised():
    with closing(a2c.make_env(a2c.Config(env_name="ALE/Asterix-v5"))) as env:
        env.reset(seed=0)
        assert {env.step(step // 9 % 5)[1] for step in range(150)} == {0, 50, 100}
    env = a2c.make_env(a2c.Config(env_name="CartPole-v1", env_wrapper=WRAPPERS + "NormalizeReward"))
    env.reset(seed=0)
    assert [env.step(0)[1] for _ in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(
    ("name", "limit", "steps"),
    [("PaysForEver", None, 7), ("PaysForEver", 9, 9), ("Endless", None, 27_000)],
)
def test_the_episode_limit_is_evaluations(name, limit, steps):
    env = a2c.make_env(a2c.Config(env_name=f"{TOY}{name}-v0"), max_episode_length=limit)
    env.reset()
    assert [env.step(0)[2:4] for _ in range(steps)] == [(False, False)] * (steps - 1) + [
        (False, True)
    ]
    assert (env.spec.id, env.spec.max_episode_steps) == (f"{name}-v0", steps)


def test_an_agent_from_vec_normalize_gets_raw_observations(tmp_path):
    normalized = VecNormalize(make_vec_env("CartPole-v1", 2))
    agent = a2c.train(a2c.Config(log_dir=tmp_path, num_frames=50), normalized)
    with pytest.raises(a2c.UsageError, match="came from Python"):
        a2c.make_env(agent)
    env, raw = a2c.make_env(tmp_path, env_name="CartPole-v1"), gym.make("CartPole-v1")
    assert env.observation_space == raw.observation_space
    np.testing.assert_array_equal(env.reset(seed=1)[0], raw.reset(seed=1)[0])


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"env_name": "CartPole-v1"}, id="cartpole"),
        pytest.param({"env_name": "ALE/Pong-v5"}, id="atari"),
        pytest.param(
            {"stages": "1-1,1-2", "mario_emulator": "retro"}, id="retro", marks=NEEDS_RETRO
        ),
        pytest.param({"world": 1, "mario_emulator": "nes-py"}, id="nes-py", marks=slow),
        pytest.param({"env_name": "Airstriker-Genesis"}, id="genesis", marks=[slow, NEEDS_RETRO]),
    ],
)
def test_both_checkers_pass_it_and_stable_baselines3_trains_on_it(monkeypatch, settings):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with closing(a2c.make_env(a2c.Config(**settings))) as env:
        check_env(env)
        sb3_checker.check_env(env)
        policy = "CnnPolicy" if len(env.observation_space.shape) == 3 else "MlpPolicy"
        assert A2C(policy, env, device="cpu", seed=0).learn(5).num_timesteps == 5


@slow
@NEEDS_RETRO
def test_it_is_made_in_stable_baselines3s_workers(tmp_path):
    agent = a2c.load(train(tmp_path, **TINY, **MARIO, max_episode_length=10))
    makers = [partial(a2c.make_env, agent), lambda: a2c.make_env(agent.config)]
    with closing(SubprocVecEnv(makers, start_method="fork")) as envs:
        assert A2C("CnnPolicy", envs, device="cpu").learn(10).num_timesteps == 10
    with closing(make_vec_env(makers[0], 1, vec_env_cls=SubprocVecEnv)) as envs:
        assert evaluate_policy(agent, envs, 2, return_episode_rewards=True)[1] == [10, 10]


@pytest.mark.parametrize("name", [TOY + "Thermostat-v0", "ALE/Pong-v5"])
def test_each_render_mode_does_what_gymnasium_says(monkeypatch, name):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    flips = []
    monkeypatch.setattr(pygame.display, "flip", lambda: flips.append(True))
    for mode in (None, "rgb_array", "human"):
        with closing(a2c.make_env(a2c.Config(env_name=name), mode)) as env:
            with pytest.raises(gym.error.ResetNeeded):
                env.step(0)
            env.reset()
            env.step(0)
            assert env.render_mode == mode and len(flips) == (2 if mode == "human" else 0)
            assert np.ndim(env.render()) == 3 if mode == "rgb_array" else env.render() is None


@pytest.mark.filterwarnings("ignore:.*render_mode")
@pytest.mark.parametrize(
    ("given", "mode", "message"),
    [
        (a2c.Config(env_name="CartPole-v1"), "ansi", "rgb_array or human"),
        (a2c.Config(env_name=TOY + "Counter-v0"), "rgb_array", "cannot be made with render_mode"),
        (a2c.Config(env_name="CartPol-v1"), None, "Did you mean CartPole-v1"),
        ("CartPole-v1", None, r"Config\(env_name='CartPole-v1'\)"),
        (3, None, "a Config, an Agent or a path"),
    ],
)
def test_bad_input_is_explained(given, mode, message):
    with pytest.raises(a2c.UsageError, match=message):
        a2c.make_env(given, mode)
