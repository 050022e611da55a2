"""What wrappers learn goes with the agent: into its files, its evaluations and a resume."""

import json
import pickle
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor, VecNormalize

import a2c
from a2c.envs.wrapper_state import OWN, Layer, plain_copy
from a2c.runs import torch_file
from a2c.runs.checkpoint import layers_from_entry, layers_to_entry
from tests.running import TOY, assert_same_run, call, games, rows, saved, train
from tests.toy_envs import Drifting, Strict, Thermostat
from tests.vec_envs import SB3

NORMALIZE = "gymnasium.wrappers:NormalizeObservation"
STATEFUL = (NORMALIZE, TOY + "Drifting", "gymnasium.wrappers:NormalizeReward")
TASK = {"env_name": TOY + "Thermostat-v0", "num_processes": 4}
LEARNS = {"num_frames": 2000, "lr": 1e-3, "score_window": 40}
GOOD = 6.5  # Of 8. Random play, and an agent that sees the wrong scale, score about 4.


def normalized():
    return wrappers.NormalizeObservation(Thermostat())


def as_in_cleanrl():
    env = normalized()
    return wrappers.TransformObservation(env, partial(np.clip, a_min=-2, a_max=2), None)


VECTORS = {
    "VecNormalize": lambda: VecNormalize(DummyVecEnv([Thermostat] * 4)),
    "monitored": lambda: VecMonitor(VecNormalize(DummyVecEnv([Thermostat] * 4), norm_reward=False)),
    "around": lambda: wrappers.vector.NormalizeReward(
        wrappers.vector.NormalizeObservation(SyncVectorEnv([Thermostat] * 4))
    ),
    "inside": lambda: SyncVectorEnv([as_in_cleanrl] * 4),
}


def score_of_loop(agent, env):
    """The share of right answers, times a game's 8 steps."""
    is_sb3s, right = hasattr(env, "step_wait"), []
    obs = env.reset() if is_sb3s else env.reset(seed=5)[0]
    for _ in range(80):
        rooms = getattr(env.unwrapped, "envs", [env])
        wanted = [room.unwrapped.is_hot for room in rooms]
        action, _ = agent.predict(obs, deterministic=True)
        right.append(np.ravel(action) == wanted)
        obs, _, ended, *_ = env.step(action)
        if len(rooms) == 1 and ended:
            obs, _ = env.reset()
    return 8 * np.mean(right)


def statistics(checkpoint):
    return layers_from_entry(checkpoint["wrappers"])[0].state["moments"][""]


def wrapper_entries(run):
    content = saved(run)
    return str([content["wrappers"], content["training"]["collector"]["wrappers"]])


def onnx_session(run):
    assert call("export", run, out=run / "agent.onnx") == 0
    return onnxruntime.InferenceSession(run / "agent.onnx")


@pytest.fixture(scope="module", params=[False, True], ids=["alone", "under ours"])
def run(request, tmp_path_factory):
    ours = {"normalize_obs": request.param, "normalize_rewards": request.param}
    settings = TASK | LEARNS | ours | {"eval_interval": 50, "eval_episodes": 20}
    return train(tmp_path_factory.mktemp("run"), env_wrapper=NORMALIZE, **settings)


def test_every_use_of_the_agent_scores_as_training_did(run, tmp_path, capsys):
    assert rows(run)[-1]["mean_score"] > GOOD
    assert rows(run, "evaluations.jsonl")[-1]["mean"] > GOOD
    assert json.loads((run / "result.json").read_text("utf-8"))["mean"] > GOOD
    assert call("export", run, out=tmp_path / "slim.pt") == 0
    for source in (run, tmp_path / "slim.pt"):
        assert a2c.evaluate(source, 20)["mean"] > GOOD
    agent = a2c.load(tmp_path / "slim.pt")
    assert a2c.evaluate(agent, 20, env_wrapper=())["scores"] == a2c.evaluate(agent, 20)["scores"]
    capsys.readouterr()
    assert score_of_loop(agent, Thermostat()) > GOOD
    assert score_of_loop(agent, agent.restore_wrappers(normalized())) > GOOD
    assert capsys.readouterr().err == ""
    assert call("play", run, video=tmp_path / "game.gif", episodes=10) == 0
    scores = [float(line.split()[1][:-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(scores) == 10 and np.mean(scores) > GOOD


def test_observations_that_an_unknown_wrapper_has_normalized_are_noticed(run, capsys):
    score_of_loop(a2c.load(run), normalized())
    assert capsys.readouterr().err.count("look normalized already") == 1


def test_the_statistics_are_pooled_and_stay_frozen(run):
    last = saved(run)
    each = [statistics({"wrappers": now}) for _, now in last["training"]["collector"]["wrappers"]]
    means, pooled = np.array([one["mean"] for one in each]), statistics(last)
    assert len(np.unique(means[:, 0])) == 4
    np.testing.assert_allclose(pooled["mean"], means.mean(0), rtol=1e-6)
    variance = np.mean([one["var"] for one in each], 0) + means.var(0)
    np.testing.assert_allclose(pooled["var"], variance, rtol=1e-4)

    made = []

    def make():
        made.append(normalized())
        return made[-1]

    a2c.evaluate(run / "checkpoints/latest.pt", 2, env=make, env_wrapper=())
    assert {env.obs_rms.count for env in made} == {pooled["count"]}
    with pytest.raises(a2c.UsageError, match="more normalizers"):
        a2c.evaluate(run, env=normalized)


def test_init_from_takes_the_statistics_or_is_refused(run, tmp_path):
    start = TASK | {"init_from": run, "num_frames": 40, "lr": 0}
    with pytest.raises(a2c.UsageError, match="under the wrapper NormalizeObservation"):
        train(tmp_path, **start)
    assert statistics(saved(train(tmp_path, **start, env_wrapper=NORMALIZE)))["count"] > 500
    assert np.mean([score for score, _ in games(tmp_path)]) > GOOD


def test_a_file_from_before_the_entry_opens_with_a_warning(run, tmp_path, capsys):
    old = saved(run) | {"wrappers": []}  # As the migration leaves it.
    del old["training"]["collector"]["wrappers"]
    torch.save(old, tmp_path / "old.pt")
    assert len(a2c.evaluate(tmp_path / "old.pt", 2)["scores"]) == 2
    assert "no saved statistics" in capsys.readouterr().err
    train(tmp_path / "more", resume=tmp_path / "old.pt", num_frames=2040)
    assert statistics(saved(tmp_path / "more"))["count"] < 100


def test_malformed_statistics_are_refused(run, tmp_path):
    content = saved(run)
    content["wrappers"][0]["state"]["moments"][""]["var"] = ("array", torch.ones(7))
    torch.save(content, tmp_path / "bad.pt")
    with pytest.raises(a2c.UsageError, match=r"bad\.pt is incomplete or damaged"):
        a2c.load(tmp_path / "bad.pt")


@pytest.mark.parametrize("kind", VECTORS)
def test_a_vector_environments_normalizer_is_applied_exactly_once(tmp_path, capsys, kind):
    env = VECTORS[kind]()
    trained = a2c.train(a2c.Config(log_dir=tmp_path, **LEARNS), env)
    if kind != "monitored":
        assert {score for score, _ in np.round(games(tmp_path), 4)} <= set(range(9))
    assert GOOD < rows(tmp_path)[-1]["mean_score"] <= 8.001
    capsys.readouterr()
    for agent in (trained, a2c.load(tmp_path)):
        assert a2c.evaluate(agent, 20, env=Thermostat)["mean"] > GOOD
        for each in (Thermostat(), env, agent.restore_wrappers(VECTORS[kind]())):
            assert score_of_loop(agent, each) > GOOD
    assert capsys.readouterr().err == ""

    before = statistics(saved(tmp_path))["count"]
    with pytest.raises(a2c.UsageError, match="has no such wrapper"):
        a2c.train(a2c.Config(resume=tmp_path, num_frames=2040), DummyVecEnv([Thermostat] * 4))
    a2c.train(a2c.Config(resume=tmp_path, num_frames=2040), VECTORS[kind]())
    assert before < statistics(saved(tmp_path))["count"] < before + 60


def test_stable_baselines3_can_score_the_agent_and_save_its_wrapper(tmp_path):
    env = VECTORS["monitored"]()
    agent = a2c.train(a2c.Config(log_dir=tmp_path, **LEARNS), env)
    assert evaluate_policy(agent, env)[0] > GOOD
    env.venv.save(tmp_path / "statistics.pkl")
    single = pickle.loads(pickle.dumps(agent.restore_wrappers(normalized())))
    np.testing.assert_array_equal(single.obs_rms.mean, statistics(saved(tmp_path))["mean"])


def test_a_normalizer_that_the_agent_cannot_apply_must_be_in_the_environment(tmp_path, capsys):
    def make():
        return VecFrameStack(VECTORS["VecNormalize"](), 2)

    a2c.train(a2c.Config(log_dir=tmp_path, num_frames=40), make())
    with pytest.raises(a2c.UsageError, match="under the wrapper VecNormalize"):
        a2c.evaluate(tmp_path, env=Thermostat)
    env = a2c.load(tmp_path).restore_wrappers(make())
    np.testing.assert_array_equal(env.obs_rms.mean, statistics(saved(tmp_path))["mean"])
    assert not env.venv.training


@pytest.mark.slow
def test_statistics_in_the_callers_own_processes_are_refused(tmp_path):
    env = AsyncVectorEnv([normalized])
    with pytest.raises(a2c.UsageError, match="have NormalizeObservation, whose state"):
        a2c.train(a2c.Config(log_dir=tmp_path), env)
    env.close()


IMAGE = Box(0, 255, (3, 9, 9), np.uint8)
SPACES = {
    "stacked": (Box(40, 50, (3,)), None, 3),
    "bytes": (Box(0, 255, (5,), np.uint8), None, 1),
    "nested": (Dict(a=Box(40, 50, (2,)), b=Discrete(3), image=IMAGE), ["a", "image"], 1),
}


@pytest.mark.parametrize("name", SPACES)
def test_onnx_and_predict_normalize_as_the_wrapper_does(tmp_path, capsys, name):
    space, keys, num_stack = SPACES[name]
    make = partial(Strict, space, Discrete(3))
    env = VecNormalize(DummyVecEnv([make] * 2), clip_obs=1.2, norm_obs_keys=keys)
    agent = a2c.train(a2c.Config(log_dir=tmp_path, num_frames=200, num_stack=num_stack), env)
    env.training = False
    theirs = agent.restore_wrappers(env).reset()
    raw, expected = env.get_original_obs(), agent.value(theirs)
    np.testing.assert_array_equal(agent.value(raw), expected)
    assert a2c.evaluate(agent, 1, env=make)["lengths"] == [6]
    assert "declared" not in capsys.readouterr().err

    if keys:
        image = raw["image"].transpose(0, 2, 3, 1).reshape(2, -1)
        raw = np.concatenate([image, raw["a"], np.eye(3)[raw["b"]]], 1)
    stacks = np.pad(raw, [(0, 0), (raw.shape[1] * (num_stack - 1), 0)]).astype(np.float32)
    values = onnx_session(tmp_path).run(["value"], {"observations": stacks})[0]
    np.testing.assert_allclose([values, agent.value(stacks)], [expected] * 2, atol=1e-4)
    if num_stack > 1:
        stacks[:, -3:] = theirs
        np.testing.assert_allclose(agent.value(stacks), expected, atol=1e-4)


@pytest.mark.parametrize("back_end", ["serial", "subproc", SB3])
def test_a_resume_in_mid_game_is_exact(tmp_path, capsys, back_end):
    settings = TASK | {"env_wrapper": STATEFUL, "num_processes": 2, "log_interval": 1}
    whole = train(tmp_path / "whole", **settings, num_frames=100, vec_env="serial")
    broken = train(tmp_path / "broken", **settings, num_frames=50, vec_env="serial")
    train(broken, resume=broken, num_frames=100, vec_env=back_end)
    assert "fresh episodes" not in capsys.readouterr().err
    assert_same_run(whole, broken)
    assert wrapper_entries(whole) == wrapper_entries(broken)


def test_more_environments_start_from_the_agents_state(tmp_path):
    run = train(tmp_path, **TASK, env_wrapper=STATEFUL, num_frames=400)
    train(run, resume=run, num_processes=5, num_frames=425)
    assert statistics(saved(run))["count"] == pytest.approx(100 + 13 + 1 + 5, abs=0.01)


@pytest.mark.parametrize("fault", ["raise", "die", "hang"])
def test_a_run_whose_environment_failed_is_saved_and_resumes_exactly(tmp_path, fault):
    cure = tmp_path / "cure"
    settings = {"env_name": TOY + "Faulty-v0", "env_kwargs": {"fault": fault, "cure": str(cure)}}
    settings |= {"env_wrapper": STATEFUL, "num_processes": 2, "num_frames": 100, "num_workers": 1}
    with pytest.raises(a2c.RunError):
        train(tmp_path / "broken", **settings, env_timeout=3 if fault == "hang" else 60)
    assert statistics(saved(tmp_path / "broken"))["count"] == pytest.approx(21, abs=0.01)
    cure.touch()
    train(tmp_path / "broken", resume=tmp_path / "broken", env_timeout=60)
    assert_same_run(train(tmp_path / "whole", **settings), tmp_path / "broken")


def test_a_wrappers_own_state_is_restored_or_asked_for(tmp_path, capsys):
    def make():
        return Drifting(Thermostat())

    a2c.train(a2c.Config(log_dir=tmp_path, num_frames=80, num_processes=2), make)
    made = []
    a2c.evaluate(tmp_path, 1, env=lambda: made.append(make()) or made[-1])
    assert {(env.steps, env.training) for env in made} == {(40, False)}
    with pytest.raises(a2c.UsageError, match="under the wrapper Drifting"):
        a2c.evaluate(tmp_path, env=Thermostat)

    agent = a2c.load(tmp_path)
    with pytest.raises(a2c.UsageError, match="under the wrapper Drifting"):
        agent.restore_wrappers(Thermostat())
    agent.predict(make().reset()[0])
    assert "call agent.restore_wrappers(env)" in capsys.readouterr().err
    assert agent.restore_wrappers(make()).steps == 40
    metadata = onnx_session(tmp_path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["wrapper_state"])[0]["state"]["steps"] == 40


class Unsaveable(Drifting):
    def state_dict(self):
        return {"generator": np.random.default_rng()}


def test_state_that_needs_a_pickle_is_refused_before_the_run(tmp_path):
    with pytest.raises(a2c.UsageError, match=r"wrapper Unsaveable cannot be saved .*Generator"):
        train(tmp_path / "run", **TASK, env_wrapper=[Unsaveable])
    assert not (tmp_path / "run").exists()


def test_plain_data_comes_back_from_a_file_with_its_types(tmp_path):
    state = {
        (1, "array"): [np.float32(2), np.array(3), np.zeros((0, 2), np.uint32), {4}, b"", None],
        "more": ("array", torch.tensor([np.inf]), np.arange(6).reshape(2, 3).T, 2**100),
    }
    entry = layers_to_entry((Layer(OWN, "Mine", plain_copy(state)),))
    (layer,) = layers_from_entry(torch_file.from_bytes(torch_file.to_bytes(entry), tmp_path))
    assert repr(layer.state) == repr(state)


def test_a_run_without_such_wrappers_never_asks_for_their_state(tmp_path, monkeypatch):
    monkeypatch.setattr("a2c.envs.vector.pool.Pool.snapshots", pytest.fail)
    config = a2c.Config(log_dir=tmp_path, num_frames=80, vec_env="serial")
    a2c.train(config, lambda: gym.wrappers.TimeLimit(Thermostat(), 3))
    assert saved(tmp_path)["wrappers"] == []


def test_a_normalizer_that_training_switched_off_works_again_under_further_wrappers(tmp_path):
    inner = VecNormalize(make_vec_env("CartPole-v1", 2))
    config = a2c.Config(num_frames=200, eval_episodes=0)
    a2c.train(replace(config, log_dir=tmp_path / "1"), inner)
    assert np.array_equal(inner.reset(), inner.get_original_obs())
    a2c.train(replace(config, log_dir=tmp_path / "2"), VecFrameStack(inner, 2))
    assert not np.allclose(inner.reset(), inner.get_original_obs())
