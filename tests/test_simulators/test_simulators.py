"""Vector environments that speak tensors, from their conventions to the trained agent."""

import json
import sys
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import OrderEnforcing, TimeLimit

import a2c
from a2c.envs.nesting import to_arrays
from a2c.runtime import cpu
from tests.parts import parts
from tests.policies import UNSCALED
from tests.running import call, games, rows, same_weights, saved
from tests.simulators import (
    LENGTHS,
    Homing,
    IsaacLike,
    ManiSkillLike,
    ManiSkillVectorLike,
    TensorVector,
)

KINDS = {
    "isaac": lambda: OrderEnforcing(IsaacLike()),
    "isaac-with-finals": lambda: OrderEnforcing(IsaacLike(final_obs=True)),
    "maniskill": lambda: OrderEnforcing(ManiSkillLike()),
    "maniskill-vector": ManiSkillVectorLike,
    "maniskill-vector-without-reset": partial(ManiSkillVectorLike, auto_reset=False),
    **{mode.value: partial(TensorVector, mode=mode) for mode in AutoresetMode},
    **{f"finals-{form}": partial(TensorVector, finals=form) for form in ("list", "ended")},
}
GAMES = {(3.0 * length, length) for length in LENGTHS}


def train(folder, env, **settings):
    return a2c.train(a2c.Config(log_dir=folder, **{"num_frames": 200} | settings), env)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("overlap", [False, True])
def test_the_rollout_holds_the_true_transitions(kind, overlap):
    with parts(env=KINDS[kind](), num_steps=13, overlap=overlap, **UNSCALED) as run:
        rollout, stats = run.collector.collect(0)
    assert rollout.actions.isfinite().all() and next(iter(stats.games)) == (6, 2, (), False)
    assert {(g.score, g.length, g.truncated) for g in stats.games} == {
        (3 * length, length, length % 2 == 1) for length in LENGTHS
    }
    for row, length in enumerate(LENGTHS):
        ages = torch.arange(14) % (length + (kind == "NextStep"))
        assert rollout.observations[:, row].tolist() == [[age, row] for age in ages.tolist()]
        assert rollout.rewards[:, row].tolist() == (3 * (ages[:-1] < length)).tolist()
        assert rollout.starts[:, row].tolist() == (ages % length == 0).tolist()
        if kind == "NextStep":
            assert rollout.autoreset[:, row].tolist() == (ages[:-1] == length).tolist()
        last = torch.tensor([[length - (kind == "isaac"), row]]).float()
        # Odd rows are truncated. ManiSkill bootstraps at every ending.
        bootstraps = row % 2 or kind.startswith("maniskill")
        expected = run.model(last).values * (ages[:-1] == length - 1) * bootstraps
        torch.testing.assert_close(rollout.truncation_values[:, row], expected)


@pytest.mark.parametrize("is_finite", [False, True])
def test_isaac_labs_finite_horizon_is_not_bootstrapped(is_finite):
    (env := IsaacLike()).cfg = SimpleNamespace(is_finite_horizon=is_finite)
    with parts(env=env, num_steps=13, **UNSCALED) as run:
        assert run.collector.collect(0)[0].truncation_values.any() != is_finite


def test_isaac_labs_wide_bounds_are_loose():
    for env, scale in ((IsaacLike(), "loose"), (TensorVector(), "auto")):
        env.single_action_space = Box(-100, 100, (3,))
        assert a2c.resolve(a2c.Config(), env).action_scale == scale


@pytest.mark.parametrize("kind", ["isaac", "maniskill", "NextStep"])
@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "ppo", "num_steps": 8, "ppo_epoch": 1, "num_mini_batch": 2},
        {"preset": "turbo"},
        {"recurrent_policy": True, "curiosity": True, "num_stack": 2, "num_steps": 8},
    ],
    ids=["ppo", "turbo", "lstm-and-curiosity"],
)
def test_it_trains_resumes_and_is_scored(tmp_path, capsys, kind, settings):
    train(tmp_path, env := KINDS[kind](), num_frames=64, **settings)
    assert "The agent is" in capsys.readouterr().err
    agent = a2c.train(a2c.Config(resume=tmp_path, num_frames=128), env)
    assert "from Python cannot rebuild its games" in capsys.readouterr().err
    assert rows(tmp_path)[-1]["frames"] == 128 and set(games(tmp_path)) == GAMES
    assert a2c.evaluate(agent, 6, env=env)["scores"] == [6, 9, 12, 15, 6, 9]
    capped = a2c.evaluate(tmp_path, 4, env=env, max_episode_length=3)
    assert (capped["lengths"], capped["cut_off"]) == ([2, 3, 3, 3], 3)


def test_it_learns_from_its_seed_alone_and_leaves_the_caller_as_it_was(tmp_path):
    before, env = torch.get_rng_state(), Homing()
    agent = train(tmp_path / "long", env, algo="ppo", num_frames=16_000, num_mini_batch=4, lr=3e-3)
    assert agent.config.num_steps == 32 and torch.equal(torch.get_rng_state(), before)
    env.step(torch.zeros(64, 1))  # This would raise if its tensors were of inference mode.
    assert np.mean(games(tmp_path / "long")[:256], 0)[0] < -7
    assert a2c.evaluate(agent, 64, env=env, deterministic=True)["mean"] > -2.5
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        torch.rand(1)
        train(tmp_path / name, env, seed=seed, num_frames=640)
    assert same_weights(tmp_path / "a", tmp_path / "b")
    assert games(tmp_path / "a") == games(tmp_path / "b") != games(tmp_path / "c")


def test_one_that_was_made_in_inference_mode_trains(tmp_path):
    class InPlace(Homing):
        def reset(self, *, seed=None, options=None):
            self.calls += 1
            return super().reset()

    env = InPlace()
    with torch.inference_mode():
        env.calls = torch.zeros(())
    train(tmp_path, env, num_frames=640)
    assert len(games(tmp_path)) == 64


def test_the_agent_needs_no_privileged_observation_and_answers_in_tensors(tmp_path, capsys):
    agent = train(tmp_path, env := IsaacLike())
    assert "observation['critic'] is left out" in capsys.readouterr().err
    observations, _ = env.reset()
    starts = env.terminated | env.truncated
    actions, _ = agent.predict(observations, None, starts, deterministic=True)
    assert (actions.shape, actions.dtype) == ((4, 3), torch.float32)
    sensed = to_arrays(observations["policy"])
    for form in ({"policy": sensed}, sensed):
        assert np.array_equal(agent.predict(form, deterministic=True)[0], actions.numpy())
    assert agent.value(observations).shape == (4,)


@pytest.mark.slow
def test_the_onnx_model_takes_the_policys_observations(tmp_path):
    agent, sensed = train(tmp_path, IsaacLike()), np.float32([[1, 2], [0, 3]])
    assert call("export", tmp_path, out=tmp_path / "agent.onnx") == 0
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    exported = session.run(None, {session.get_inputs()[0].name: sensed})[0]
    np.testing.assert_allclose(exported, agent.predict(sensed, deterministic=True)[0], atol=1e-5)


@pytest.mark.parametrize("kind", ["maniskill", "maniskill-vector"])
def test_info_keys_are_those_from_before_the_reset(tmp_path, kind, capsys):
    train(tmp_path, KINDS[kind](), info_keys=("success", "absent"))
    assert {game[1:3] for game in games(tmp_path)} == {(n, n % 2 == 0) for n in LENGTHS}
    assert capsys.readouterr().err.count("'absent' is missing") == 1


def test_isaac_labs_log_can_be_logged(tmp_path, capsys):
    env = changed(IsaacLike(), extras={"joints": torch.zeros(4, 3)})
    train(tmp_path, env, info_keys=("Episode_Reward/alive", "joints"))
    assert "'joints' is not a number" in capsys.readouterr().err
    assert rows(tmp_path)[-1]["mean_Episode_Reward/alive"] == 0.5


@pytest.mark.parametrize("place", ["info", "nested", "observation", "method"])
def test_nested_actions_are_tensors_and_keep_to_their_masks(tmp_path, place):
    space = Dict(gear=Discrete(3, start=5), rest=Tuple((Box(2, 4, (2,)), MultiBinary(1))))

    class Masked(TensorVector):
        def mask(self):
            gears = torch.arange(3) == self.state[:, :1] % 3
            return torch.cat([gears, torch.ones(4, 2, dtype=torch.bool)], 1)

        def shown(self, state, info):
            if place == "observation":
                return {"state": state, "action_mask": self.mask()}, info
            masks = {"info": self.mask(), "nested": {"gear": self.mask()[:, :3]}}
            return state, info | ({"action_mask": masks[place]} if place in masks else {})

        def reset(self, *, seed=None, options=None):
            return self.shown(*super().reset(options=options))

        def step(self, actions):
            assert torch.equal(actions["gear"], 5 + self.state[:, 0].long() % 3)
            assert actions["rest"][1].dtype == torch.int8 and actions["rest"][0].min() >= 2
            state, *numbers, info = super().step(actions)
            state, info = self.shown(state, info)
            return state, *numbers, info

    env = Masked(mode=AutoresetMode.DISABLED, action_space=space)
    if place == "method":
        env.action_masks = env.mask
    if place == "observation":
        groups = {"state": env.single_observation_space, "action_mask": MultiBinary(5)}
        env.single_observation_space = Dict(groups)
    agent = train(tmp_path, env)
    assert a2c.evaluate(agent, 4, env=env)["lengths"] == list(LENGTHS)
    env.step(agent.predict(env.reset()[0], action_masks=env.mask())[0])


def test_no_python_runs_for_each_environment(monkeypatch, tmp_path):
    def lines_run(num_envs):
        count, env = 0, IsaacLike(num_envs)

        def trace(frame, event, argument):
            nonlocal count
            count += 1
            return trace

        class Tracing(a2c.Callback):
            def on_start(self):
                sys.settrace(trace)

        config = a2c.Config(
            log_dir=tmp_path / str(num_envs), num_frames=10 * num_envs, eval_episodes=0
        )
        earlier = sys.gettrace()
        try:
            a2c.train(config, env, callback=Tracing())
        finally:
            sys.settrace(earlier)
        return count

    lines_run(4)  # This imports what the others need.
    monkeypatch.setattr(cpu, "MIN_ONEDNN_MULTIPLICATIONS", 0)  # Both sizes take the same products.
    assert abs(lines_run(4096) - lines_run(2048)) < 1000
    assert len(games(tmp_path / "4096")) == 1024 * sum(10 // length for length in LENGTHS)


def test_the_defaults_suit_thousands_of_environments():
    assert a2c.resolve(a2c.Config(algo="ppo"), Homing(4096)).num_steps == 32
    assert a2c.resolve(a2c.Config(algo="ppo"), Homing(2)).num_steps == 1024
    assert a2c.resolve(a2c.Config(algo="ppo", num_steps=64), Homing(4096)).num_steps == 64
    turbo = a2c.resolve(a2c.Config(preset="turbo"), Homing(16_384))
    assert (turbo.replay_size, turbo.num_frames) == (4 * 17 * 16_384, 10_000_000)


@pytest.mark.parametrize(("field", "name"), [("rewards", "reward"), ("state", "observation")])
def test_a_number_that_is_not_finite_is_named_and_the_run_is_saved(tmp_path, field, name):
    class Broken(IsaacLike):
        steps = 0

        def step(self, actions):
            outcome, self.steps = super().step(actions), self.steps + 1
            if self.steps == 7:
                getattr(self, field)[2] = torch.inf
            return outcome

    with pytest.raises(
        a2c.RunError, match=rf"environment 2 .* non-finite {name} \(inf\) at step 3"
    ):
        train(tmp_path, Broken())
    assert saved(tmp_path)["training"]["progress"]["update"] == 1


def test_one_that_never_resets_and_does_not_say_so_is_stopped(tmp_path):
    class Endless(IsaacLike):
        def restart(self, rows=None):
            if rows is None:
                super().restart()

    with pytest.raises(a2c.RunError, match="does not reset itself"):
        train(tmp_path, Endless())


def changed(env, **attributes):
    vars(env).update(attributes)
    return env


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (IsaacLike, "makes a vector of 4 environments"),
        (changed(IsaacLike(), num_envs=5), "needs a row for each of the 5"),
        (changed(IsaacLike(), single_action_space=None), "needs single_observation_space"),
        (changed(TensorVector(), single_observation_space=Box(0, 1, (4, 2))), "is declared as"),
    ],
    ids=["function", "count", "no-space", "batched-space"],
)
def test_a_mistake_is_refused_before_anything_starts(tmp_path, env, message):
    with pytest.raises(a2c.UsageError, match=message):
        train(tmp_path / "run", env)
    assert not (tmp_path / "run").exists()


def test_an_agent_is_not_scored_in_a_simulator_of_other_spaces(tmp_path):
    agent = train(tmp_path, TensorVector())
    with pytest.raises(a2c.UsageError, match="the vector environment"):
        a2c.evaluate(agent, env=Homing())
    with pytest.raises(a2c.UsageError, match="env_kwargs cannot apply"):
        a2c.evaluate(agent, env=TensorVector(), env_kwargs={"size": 1})


def test_a_callback_cannot_reset_the_simulator_that_is_in_training(tmp_path):
    class Scoring(a2c.Callback):
        def on_log(self, row):
            assert a2c.evaluate(self.agent, 1, env=IsaacLike())["mean"] == 6
            a2c.evaluate(self.agent, env=OrderEnforcing(env))

    with pytest.raises(a2c.UsageError, match="is in training"):
        a2c.train(a2c.Config(log_dir=tmp_path), env := IsaacLike(), callback=Scoring())
    assert a2c.evaluate(tmp_path, 1, env=env)["mean"] == 6


def test_a_single_environment_gets_tensors_too(tmp_path):
    class One(gym.Env):
        observation_space, action_space = Box(-9, 9, (1,)), Box(-100, 100, (1,))

        def reset(self, *, seed=None, options=None):
            return IsaacLike().state[0, :1], {}

        def step(self, action):
            one = self.reset()[0] + 1
            return one * action.tanh(), one[0], one[0] < 0, False, {"coins": 7 * one}

    settings = {"info_keys": "coins", "num_processes": 2, "vec_env": "serial", "num_frames": 60}
    train(tmp_path, lambda: TimeLimit(One(), 3), eval_episodes=2, **settings)
    assert set(games(tmp_path)) == {(3, 3, 7)}
    assert json.loads((tmp_path / "result.json").read_text("utf-8"))["scores"] == [3, 3]
