"""PPO, beside Stable-Baselines3's and beside A2C."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

import a2c
from a2c.algorithms import ppo
from a2c.algorithms.returns import standardize
from tests.own_parts import OWN
from tests.parts import loss_terms, parts
from tests.policies import IMAGES, POLICIES, REALS, VECTORS
from tests.running import TOY, rows, same_weights, train
from tests.toy_envs import Strict


def named_as_in_sb3(weights):
    layers = {"actor.linear": "action_net", "critic": "value_net"}
    for tower, net in enumerate(("policy_net", "value_net")):
        for depth, name in enumerate(("first", "second")):
            layers[f"encoder.{name}.{tower}"] = f"mlp_extractor.{net}.{2 * depth}"
    renamed = {}
    for name, tensor in weights.items():
        layer, _, kind = name.rpartition(".")
        if kind in ("log_scale", "has_range", "bounds"):
            continue
        renamed["log_std" if kind == "log_std" else f"{layers[layer]}.{kind}"] = tensor.clone()
    return renamed


def update_in_sb3(weights, rollout, config, permutations, monkeypatch):
    steps, envs = rollout.rewards.shape
    sb3 = PPO(
        "MlpPolicy",
        DummyVecEnv([lambda: gym.make(config.env_name)] * envs),
        learning_rate=config.lr,
        n_steps=steps,
        batch_size=steps * envs // config.num_mini_batch,
        n_epochs=config.ppo_epoch,
        clip_range=config.clip_param,
        ent_coef=config.entropy_coef,
        normalize_advantage=config.normalize_advantages,
        device="cpu",
    )
    sb3.set_logger(Logger(None, []))
    with torch.no_grad():
        for name, parameter in sb3.policy.named_parameters():
            parameter.copy_(weights[name])
        rewards = rollout.rewards + config.gamma * rollout.truncation_values
        for t in range(steps):
            actions = rollout.actions[t] if "log_std" in weights else rollout.actions[t, :, 0]
            values, log_probs, _ = sb3.policy.evaluate_actions(rollout.observations[t], actions)
            arrays = (rollout.observations[t], actions, rewards[t], rollout.starts[t])
            sb3.rollout_buffer.add(*(array.numpy() for array in arrays), values, log_probs)
        last_values = sb3.policy.predict_values(rollout.observations[-1])
    sb3.rollout_buffer.compute_returns_and_advantage(last_values, rollout.starts[-1].numpy())
    # We number the samples step by step, and SB3 environment by environment.
    orders = iter(order % envs * steps + order // envs for order in permutations)
    monkeypatch.setattr(np.random, "permutation", lambda size: next(orders))
    sb3.train()
    return dict(sb3.policy.named_parameters()), sb3.logger.name_to_value


@pytest.mark.parametrize(
    ("env_name", "normalize"),
    [("CartPole-v1", True), ("CartPole-v1", False), ("Pendulum-v1", True)],
)
def test_an_update_equals_sb3s(env_name, normalize, monkeypatch):
    settings = {"algo": "ppo", "env_name": env_name, "num_processes": 4, "num_steps": 32}
    settings |= {"ppo_epoch": 3, "num_mini_batch": 4, "lr": 3e-3, "clip_param": 0.02}
    settings |= {"entropy_coef": 0.01, "normalize_obs": False, "max_episode_length": 20}
    permutations, draw = [], ppo.PPO._permutation

    def noted(self, size):
        permutations.append(draw(self, size))
        return permutations[-1]

    monkeypatch.setattr(ppo.PPO, "_permutation", noted)
    with parts(**settings, normalize_advantages=normalize) as run:
        if env_name == "Pendulum-v1":  # SB3's Gaussian has no learnt scale.
            run.model.actor.has_range.fill_(False)
            run.model.actor.bounds.mul_(1e9)
        rollout, _ = run.collector.collect(0)
        before = named_as_in_sb3(run.model.state_dict())
        metrics = run.learn(rollout).to_row(run.shard)
    theirs, logged = update_in_sb3(before, rollout, run.config, permutations, monkeypatch)

    assert metrics["clip_fraction"] == pytest.approx(logged["train/clip_fraction"])
    assert metrics["clip_fraction"] > 0.05  # Or the clipping would go untested.
    assert metrics["value_loss"] == pytest.approx(logged["train/value_loss"], rel=1e-4)
    assert metrics["policy_loss"] == pytest.approx(logged["train/policy_gradient_loss"], rel=1e-3)
    assert metrics["entropy"] == pytest.approx(-logged["train/entropy_loss"], rel=1e-5)
    for name, after in named_as_in_sb3(run.model.state_dict()).items():
        our_step, their_step = after - before[name], theirs[name] - before[name]
        assert (our_step - their_step).norm() < 1e-3 * their_step.norm(), name


@pytest.mark.parametrize(
    "settings",
    [
        IMAGES,
        REALS | {"recurrent_policy": True, "normalize_advantages": True},
        POLICIES["masks, epsilon"],
        VECTORS | {"curiosity": True, "rank_reg_type": "maxminusmin"},
        VECTORS | {"network": OWN + "Plain", "objective": OWN + "Predictor"},
        {"env": lambda: gym.make_vec("CartPole-v1", 3, "sync"), "num_steps": 30},
    ],
    ids=["images", "lstm", "masks", "add-ons", "own parts", "autoreset steps"],
)
def test_one_epoch_of_one_minibatch_is_a2c(settings):
    classic = {"optimizer": "rmsprop", "lr": 7e-4, "gae_lambda": 1.0, "entropy_coef": 0.01}
    classic |= dict.fromkeys(("normalize_advantages", "normalize_obs", "normalize_rewards"), False)
    movements = []
    for algorithm in ({}, {"algo": "ppo", "ppo_epoch": 1, "num_mini_batch": 1}):
        env = {"env": settings["env"]()} if "env" in settings else {}
        with parts(**classic | settings | algorithm | env) as run:
            before = run.parameters.values.clone()
            for number in range(3):
                run.update(number)
            movements.append(run.parameters.values - before)
    assert (movements[0] - movements[1]).norm() < 1e-3 * movements[0].norm()


def test_the_clipped_loss_has_its_known_values_and_gradients():
    log_probs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    advantages, zeros = torch.tensor([1.0, -1, 1, -1, 2]), torch.zeros(5)
    coefficients = {"clip_param": 0.2, "value_loss_coef": 0, "entropy_coef": 0}
    loss, terms = loss_terms(
        a2c.PPO,
        {"log_probs": log_probs, "advantages": advantages, "values": zeros, "returns": zeros},
        **coefficients,
    )
    loss.backward()
    assert -5 * loss.item() == pytest.approx(1.2 - 1.5 + 0.5 - 0.8 + 2.2)
    assert (-5 * log_probs.grad).tolist() == pytest.approx([0, -1.5, 0.5, 0, 2.2])
    assert terms["clip_fraction"] == pytest.approx(0.8)


def test_standardizing_counts_only_real_steps():
    advantages, counts = torch.tensor([[1.0, 99], [2, 6]]), torch.tensor([[1.0, 0], [1, 1]])
    found = standardize(advantages, counts, lambda tensor: None)
    assert found.flatten().tolist() == pytest.approx(np.array([-2, 0, -1, 3]) / 7**0.5)
    assert standardize(advantages[:1, :1], counts[:1, :1], lambda tensor: None) == 1


@pytest.mark.parametrize(
    "extra", [{}, {"curiosity": True}, {"recurrent_policy": True}], ids=lambda extra: str(extra)
)
def test_minibatches_hold_each_step_once_with_its_own_data(extra):
    settings = REALS | {"algo": "ppo", "num_steps": 7, "num_mini_batch": 3, "ppo_epoch": 1}
    with parts(**settings, **extra) as run:
        run.collector.collect(0)
        rollout, _ = run.collector.collect(1)
        algorithm, labels = run.algorithm, torch.arange(35.0).view(7, 5)
        algorithm._advantages, algorithm._returns = labels, -labels
        batches = [algorithm.minibatch(rollout, index) for index, _ in algorithm.batches(rollout)]
        assert sorted(torch.cat([batch[1].flatten() for batch in batches])) == list(range(35))
        for part, advantages, returns in batches:
            output, log_probs, _ = algorithm.evaluate_actions(part)
            torch.testing.assert_close(log_probs, rollout.log_probs.take(advantages.long()))
            torch.testing.assert_close(output.values, part.values)
            assert returns.equal(-advantages)
            if extra:  # Objectives may look one step ahead.
                assert len(part.observations) == len(advantages) + 1
                values = torch.cat([rollout.values, rollout.last_value[None]])
                assert part.last_value.equal(values.take(advantages[-1].long() + 5))


@pytest.mark.parametrize(
    ("env_name", "expected"),
    [
        ("BreakoutNoFrameskip-v4", (8, 128, 4, 4, 0.1, 2.5e-4, "linear", 0.01, False)),
        ("Pendulum-v1", (1, 2048, 10, 32, 0.2, 3e-4, "constant", 0, True)),
    ],
)
def test_it_has_its_usual_settings(env_name, expected):
    config = a2c.resolve(a2c.Config(algo="ppo", env_name=env_name))
    names = "num_processes num_steps ppo_epoch num_mini_batch clip_param lr lr_schedule"
    names += " entropy_coef normalize_rewards"
    assert tuple(getattr(config, name) for name in names.split()) == expected
    assert (config.optimizer, config.gae_lambda, config.normalize_advantages) == (
        "adam",
        0.95,
        True,
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ppo_epoch": 2}, "ppo_epoch does nothing without algo='ppo'"),
        ({"clip_param": 0.1}, "clip_param does nothing without algo='ppo'"),
        ({"algo": "ppo", "optimizer": "kfac"}, "cannot use K-FAC"),
        ({"algo": "ppo", "recurrent_policy": True, "num_mini_batch": 9}, "the 8 environments"),
        ({"algo": "acktr", "preset": "fast"}, "stands for preset='acktr'"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(a2c.UsageError, match=message):
        a2c.resolve(a2c.Config(env_name="CartPole-v1", **settings))


def test_logging_the_spectrum_changes_nothing(tmp_path):
    task = POLICIES["ppo"] | {"num_frames": 60}
    assert same_weights(
        train(tmp_path / "a", **task), train(tmp_path / "b", **task, save_sigmas=True)
    )


def test_algo_acktr_is_the_preset():
    by_algo = a2c.resolve(a2c.Config(env_name="CartPole-v1", algo="acktr"))
    assert by_algo == a2c.resolve(a2c.Config(env_name="CartPole-v1", preset="acktr"))


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        ({"env_name": TOY + "Recall-v0", "recurrent_policy": True, "num_steps": 16}, 0.95),
        pytest.param({"env_name": "CartPole-v1", "score_window": 20}, 200, marks=pytest.mark.slow),
    ],
    ids=["memory", "cartpole"],
)
def test_it_learns(tmp_path, settings, target):
    run = train(tmp_path, algo="ppo", num_frames=40_000, target_score=target, **settings)
    assert rows(run)[-1]["mean_score"] >= target


def test_a_kl_that_runs_away_is_named_once_and_stays_finite(tmp_path, capsys):
    env = partial(Strict, gym.spaces.Box(-1, 1, (8,)), gym.spaces.Box(-1, 1, (9000,)))
    task = {"algo": "ppo", "num_steps": 64, "num_mini_batch": 4, "num_frames": 128, "lr": 0.003}
    a2c.train(a2c.Config(**task, log_dir=tmp_path, vec_env="serial"), env)
    assert a2c.resolve(a2c.Config(algo="ppo"), env).lr == pytest.approx(3e-4 * (32 / 9000) ** 0.5)
    assert all(1 < row["approx_kl"] < 1e9 for row in rows(tmp_path))
    assert capsys.readouterr().err.count("KL divergence has run away") == 1
    huge, zero = torch.tensor([200.0], requires_grad=True), torch.zeros(1)
    coefs = {"clip_param": 0.2, "value_loss_coef": 0.5, "entropy_coef": 0}
    loss, _ = loss_terms(a2c.PPO, {"log_probs": huge, "advantages": zero - 1}, **coefs)
    assert loss.isfinite() and torch.autograd.grad(loss, huge)[0].isfinite()
