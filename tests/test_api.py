import gc
import json
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack, VecTransposeImage

import a2c
from a2c.envs.atari import AtariEnv
from a2c.rollouts.replay_buffer import ReplayBuffer
from tests.policies import MAC, VECTORS
from tests.running import ROOT, TOY, call, rows, saved, train
from tests.toy_envs import Counter, Nested, Strict

CARTPOLE = {"env_name": "CartPole-v1", "num_frames": 4000}


def callers_state():
    return (
        torch.get_num_threads(),
        threading.active_count(),
        [signal.getsignal(number) for number in sorted(signal.valid_signals())],
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.is_grad_enabled(),
        dict(os.environ),
    )


@pytest.mark.parametrize("back_end", ["serial", "subproc"])
def test_the_callers_state_is_left_as_it_was(tmp_path, back_end):
    before = callers_state()
    train(tmp_path, **CARTPOLE, vec_env=back_end, num_threads=3, eval_interval=25, curiosity=True)
    a2c.load(tmp_path).predict(np.zeros(4, np.float32))
    assert callers_state() == before


def test_a_callback_sees_each_row_and_can_stop_the_run(tmp_path):
    seen = []

    def callback(row):
        seen.append(row)
        return row["update"] < 20

    a2c.train(a2c.Config(log_dir=tmp_path, **CARTPOLE), callback=callback)
    assert [row["update"] for row in seen] == [1, 10, 20]
    assert [row["entropy"] for row in seen] == [row["entropy"] for row in rows(tmp_path)]


def test_a_callback_that_raises_costs_no_training(tmp_path):
    with pytest.raises(ZeroDivisionError):
        config = a2c.Config(log_dir=tmp_path, **CARTPOLE)
        a2c.train(config, callback=lambda row: 1 / (row["update"] - 20))
    assert saved(tmp_path)["training"]["progress"]["update"] == 20


def test_ctrl_c_saves_and_then_reaches_the_caller(tmp_path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        config = a2c.Config(log_dir=tmp_path, **CARTPOLE)
        a2c.train(config, callback=lambda row: signal.raise_signal(signal.SIGINT))
    assert saved(tmp_path)["training"]["progress"]["update"] == 1


def test_it_trains_in_another_thread(tmp_path):
    with ThreadPoolExecutor() as pool:
        assert rows(pool.submit(train, tmp_path, **CARTPOLE).result())[-1]["frames"] == 4000


@pytest.mark.parametrize("source", ["script.py", "-"], ids=["unguarded script", "no file"])
def test_workers_start_from_a_script_or_a_notebook(tmp_path, source):
    code = (
        "import a2c, gymnasium as gym\n"
        "class Mine(gym.Wrapper): pass\n"
        "config = a2c.Config(num_frames=80, num_workers=2, log_dir='run')\n"
        "print(a2c.train(config, lambda: Mine(gym.make('CartPole-v1'))).config.vec_env)\n"
    )
    (tmp_path / "script.py").write_text(code)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "timeout": 100}
    output = subprocess.check_output([sys.executable, source], input=code, text=True, **options)
    assert output.count("subproc") == 1


def test_sb3_evaluates_an_lstm_on_any_number_of_environments(tmp_path):
    settings = {"recurrent_policy": True, "num_frames": 30_000, "target_score": 0.99}
    agent = a2c.load(train(tmp_path, env_name=TOY + "Recall-v0", **settings))
    env = make_vec_env(TOY + "Recall-v0", n_envs=3, seed=0)
    assert evaluate_policy(agent, env, n_eval_episodes=30) == (1, 0)


@pytest.mark.parametrize("form", ["single frames", "channels last", "channels first"])
def test_sb3_evaluates_the_pong_agent_on_its_own_wrappers(form):
    limit = {"max_num_frames_per_episode": 3000}
    env = make_atari_env("PongNoFrameskip-v4", n_envs=1, seed=0, env_kwargs=limit)
    if form != "single frames":
        env = VecFrameStack(env, 4)
    if form == "channels first":
        env = VecTransposeImage(env)
    agent = a2c.load(ROOT / "results" / "pong-fast" / "agent.pt")
    assert evaluate_policy(agent, env, n_eval_episodes=1)[0] >= 3  # Chance is about -18.


def test_an_observation_of_another_shape_is_explained(tmp_path):
    agent = a2c.load(train(tmp_path, env_name="CartPole-v1", num_frames=80))
    with pytest.raises(a2c.UsageError, match=r"was given \(5,\)"):
        agent.predict(np.zeros(5))


@pytest.mark.parametrize("space", [Box(0, 255, (5,), "uint8"), Box(0, 255, (6, 7, 1), "float32")])
def test_a_ready_stack_gets_the_action_of_its_frames(tmp_path, space):
    config = a2c.Config(log_dir=tmp_path, num_frames=80, num_stack=2, vec_env="serial")
    agent = a2c.train(config, lambda: Strict(space, Box(-1, 1)))
    space.seed(0)
    frames = [space.sample(), space.sample()]
    stepwise, _ = agent.predict(frames[1], agent.predict(frames[0])[1], deterministic=True)
    assert agent.predict(np.concatenate(frames, -1), deterministic=True)[0] == stepwise


def test_a_whole_screen_is_cropped_as_in_training(tmp_path):
    agent = a2c.load(train(tmp_path, preset="a3c-atari", num_processes=1, num_frames=20))
    own, whole = AtariEnv("pong", frame_size=42, crop=True), AtariEnv("pong")
    seen = agent._read_stacks_or_screens(whole.reset(seed=0)[0])[0][0]
    assert np.abs(seen.astype(int) - own.reset(seed=0)[0]).mean() < 2  # Uncropped, it is 20.


def test_values_and_probabilities_are_the_policys(tmp_path):
    agent = a2c.load(train(tmp_path, env_name=TOY + "Nested-v0", num_frames=800, lr=0.01))
    observations = [Nested().reset(seed=seed)[0] for seed in range(3)]
    batch = {key: np.stack([each[key] for each in observations]) for key in observations[0]}
    output = agent.policy(stacks := agent.obs_to_tensor(batch).requires_grad_())
    logits = output.distribution.logits.detach()
    expected = torch.cat([logits[:, 0, :2].softmax(1), logits[:, 1].softmax(1)], 1)
    np.testing.assert_allclose(agent.action_probabilities(batch), expected, rtol=1e-5)
    np.testing.assert_allclose(agent.value(batch), output.values.detach(), rtol=1e-5)
    assert agent.value(observations[0]).shape == ()
    masked = agent.action_probabilities(observations[0], action_masks=np.array([1, 0, 0, 0, 1]))
    assert masked.tolist() == [1, 0, 0, 0, 1]
    assert torch.autograd.grad(output.values.sum(), stacks)[0].any()


def test_probabilities_follow_the_state_and_are_those_that_predict_samples_by(tmp_path):
    agent = a2c.load(train(tmp_path, **CARTPOLE, recurrent_policy=True, num_stack=2, lr=0.01))
    first, second = np.full((4000, 4), 0.1), np.full((4000, 4), -0.1)
    _, state = agent.predict(first)
    probabilities = agent.action_probabilities(second, state)[0]
    assert agent.predict(second, state)[0].mean() == pytest.approx(probabilities[1], abs=0.03)
    assert agent.value(second, state)[0] != agent.value(second)[0]
    assert agent.value(second, state, np.ones(4000))[0] == agent.value(second)[0]


def test_continuous_actions_have_no_probabilities(tmp_path):
    agent = a2c.load(train(tmp_path, env_name="Pendulum-v1", num_frames=80))
    with pytest.raises(a2c.UsageError, match="mean and log_std"):
        agent.action_probabilities(np.zeros(3))


def test_evaluate_gives_what_eval_prints(tmp_path, capsys):
    agent = a2c.train(a2c.Config(log_dir=tmp_path, **CARTPOLE))
    capsys.readouterr()
    assert call("eval", tmp_path, json=True, episodes=3, seed=2, max_episode_length=15) == 0
    printed = json.loads(capsys.readouterr().out)
    for given in (agent, tmp_path, str(tmp_path)):
        assert a2c.evaluate(given, 3, seed=2, max_episode_length=15) == printed
    with pytest.raises(a2c.UsageError, match="num_stack cannot be changed"):
        a2c.evaluate(agent, num_stack=2)


@pytest.mark.filterwarnings("error")
def test_a_plain_factory_gets_no_warning(tmp_path):
    a2c.train(a2c.Config(log_dir=tmp_path, num_frames=80), lambda: gym.make("CartPole-v1"))
    assert rows(tmp_path)


def test_evaluate_plays_an_environment_from_python(tmp_path):
    agent = a2c.train(a2c.Config(log_dir=tmp_path, num_frames=80), Counter)
    assert a2c.evaluate(agent, 2)["scores"] == [12, 12]
    assert a2c.evaluate(tmp_path, 1, env=lambda: Counter(length=2))["scores"] == [6]


def test_resolve_gives_the_settings_that_train_uses_and_writes_nothing(tmp_path):
    config = a2c.Config(log_dir=tmp_path / "run", preset="fast", **CARTPOLE)
    resolved = a2c.resolve(config)
    assert (resolved.network, resolved.optimizer, resolved.vec_env) == ("mlp", "soap", "serial")
    assert not list(tmp_path.iterdir())
    assert a2c.train(config).config == resolved == a2c.resolve(config)
    assert a2c.resolve(a2c.Config(resume=tmp_path / "run", lr=0.5)).optimizer == "soap"


@pytest.mark.parametrize("compiling", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_replay_buffer_is_freed_as_soon_as_train_returns(tmp_path, compiling):
    """Or the next run of a notebook would need the memory of both."""
    gc.collect()
    gc.disable()
    try:
        a2c.train(a2c.Config(**VECTORS | MAC, num_frames=200, compile=compiling, log_dir=tmp_path))
        assert not [each for each in gc.get_objects() if type(each) is ReplayBuffer]
    finally:
        gc.enable()
