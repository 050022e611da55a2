"""Collecting a rollout and learning from it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.parts import parts
from tests.policies import MAC, PPO, REALS, UNSCALED, VECTORS
from tests.running import TOY


def named_as_in_sb3(weights):
    layers = {f"encoder.convs.{i}": f"features_extractor.cnn.{2 * i}" for i in range(3)}
    layers |= {"encoder.dense": "features_extractor.linear.0"}
    layers |= {"actor.linear": "action_net", "critic": "value_net"}
    renamed = {}
    for name, tensor in weights.items():
        layer, _, kind = name.rpartition(".")
        if name == "encoder.dense.weight":  # We flatten channels last, and SB3 first.
            tensor = tensor.view(512, 7, 7, 64).permute(0, 3, 1, 2).reshape(512, -1)
        renamed[f"{layers[layer]}.{kind}"] = tensor.clone()
    return renamed


def update_in_sb3(weights, rollout, config):
    class Blank(gym.Env):
        observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
        action_space = gym.spaces.Discrete(4)

    sb3 = A2C(
        "CnnPolicy",
        DummyVecEnv([Blank] * config.num_processes),
        n_steps=config.num_steps,
        gae_lambda=config.gae_lambda,
        ent_coef=0.01,
        vf_coef=0.5,
        device="cpu",
    )
    sb3.set_logger(Logger(None, []))
    with torch.no_grad():
        for name, parameter in sb3.policy.named_parameters():
            parameter.copy_(weights[name])
        observations = rollout.observations.permute(0, 1, 4, 2, 3)
        for t in range(config.num_steps):
            actions = rollout.actions[t, :, 0]
            values, log_probs, _ = sb3.policy.evaluate_actions(observations[t], actions)
            arrays = (observations[t], actions, rollout.rewards[t], rollout.starts[t])
            sb3.rollout_buffer.add(*(array.numpy() for array in arrays), values, log_probs)
        last_values = sb3.policy.predict_values(observations[-1])
    sb3.rollout_buffer.compute_returns_and_advantage(last_values, rollout.starts[-1].numpy())
    sb3.train()
    return dict(sb3.policy.named_parameters()), sb3.logger.name_to_value


@pytest.mark.parametrize("gae_lambda", [1.0, 0.9])
def test_one_update_equals_sb3s(gae_lambda):
    settings = {"num_processes": 4, "num_steps": 40, "gae_lambda": gae_lambda}
    with parts(env_name="BreakoutNoFrameskip-v4", **settings) as run:
        rollouts = (run.collector.collect(update)[0] for update in range(10))
        rollout = next(r for r in rollouts if r.starts[1:].any() and r.rewards.any())
        before = named_as_in_sb3(run.model.state_dict())
        theirs, logged = update_in_sb3(before, rollout, run.config)
        metrics = run.learn(rollout).to_row(run.shard)

    assert metrics["value_loss"] == pytest.approx(logged["train/value_loss"], rel=1e-4)
    assert metrics["policy_loss"] == pytest.approx(logged["train/policy_loss"], rel=1e-4)
    assert metrics["entropy"] == pytest.approx(-logged["train/entropy_loss"], rel=1e-5)
    for name, after in named_as_in_sb3(run.model.state_dict()).items():
        our_step, their_step = after - before[name], theirs[name] - before[name]
        assert their_step.norm() > 0
        assert (our_step - their_step).norm() < 1e-3 * their_step.norm(), name


def test_the_update_is_one_pass_over_all_steps_of_uint8_frames():
    task = UNSCALED | {"env_name": TOY + "BrightSide-v0", "num_processes": 3}
    with parts(**task, recurrent_policy=True) as run:
        rollout, _ = run.collector.collect(0)
        seen = []
        run.model.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        run.learn(rollout)
    assert [(len(batch), batch.dtype) for batch in seen] == [(15, torch.uint8)]


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(("length", "is_truncated"), [(9, True), (3, False)])
def test_a_time_limit_bootstraps_from_the_true_final_observation(recurrent, length, is_truncated):
    """At length 3 the step both terminates and meets the limit, and termination wins."""
    settings = {"env_name": TOY + "Counter-v0", "env_kwargs": {"length": length}, "num_stack": 2}
    settings |= {"num_processes": 2, "recurrent_policy": recurrent}
    settings |= {"normalize_advantages": False}  # So that the critic starts at random.
    with parts(max_episode_length=3, **settings) as run:
        rollout, _ = run.collector.collect(0)
    with parts(**settings | {"env_kwargs": {"length": 9}}) as unlimited:
        unbroken, _ = unlimited.collector.collect(0)

    values = run.model(unbroken.observations[:4], unbroken.first_state, unbroken.starts[:4]).values
    expected = torch.zeros(5, 2)
    expected[2] = values[3].detach() * is_truncated
    assert values[3].all()
    torch.testing.assert_close(rollout.truncation_values, expected)
    assert rollout.observations[3, :, :3].tolist() == [[0, 0, 1]] * 2


@pytest.mark.parametrize(("clip", "expected"), [(True, 1), (False, 3)])
def test_clipping_changes_the_rewards_and_not_the_scores(clip, expected):
    with parts(env_name=TOY + "Counter-v0", num_processes=2, clip_rewards=clip, **UNSCALED) as run:
        rollout, stats = run.collector.collect(0)
    assert (rollout.rewards == expected).all()
    assert [game.score for game in stats.games] == [12, 12]


def test_the_default_policy_stays_uniform_until_there_is_a_reward():
    with parts(env_name=TOY + "Corridor-v0", max_episode_length=7) as run:
        entropies = [run.update(number).means()["entropy"] for number in range(20)]
    assert min(entropies) == pytest.approx(np.log(4), abs=2e-3)


@pytest.mark.parametrize("task", [VECTORS, VECTORS | PPO, VECTORS | MAC, REALS | MAC])
def test_an_annealed_entropy_bonus_falls_with_the_rate(task):
    def gradient(**settings):
        with parts(**task | settings) as run:
            for update in range(2):
                run.update(update, lr=run.config.lr / 4)
        return run.parameters.grads

    annealed = gradient(entropy_coef=2, anneal_entropy=True, lr_schedule="linear")
    torch.testing.assert_close(annealed, gradient(entropy_coef=0.5))
    assert not torch.allclose(annealed, gradient(entropy_coef=2))
