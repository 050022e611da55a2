"""Replay with V-trace."""

import re
import sys
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import torch
from hypothesis import given, strategies

import a2c
from a2c.algorithms.replay import kl_estimate
from a2c.algorithms.returns import generalized_advantages, vtrace_advantages
from a2c.envs.wrapper_state import WrapperState
from a2c.runs.checkpoint import Checkpointer
from a2c.runs.folder import RunFolder
from tests.own_parts import OWN
from tests.parts import parts, step_at
from tests.policies import IMAGES, UNSCALED, VECTORS
from tests.running import TOY, rows, same_weights, saved, train
from tests.toy_envs import Toy


def play(run, update):
    """Stores a rollout, and learns nothing."""
    rollout, _ = run.collector.collect(update)
    run.algorithm.buffer.add(rollout)
    return rollout


def sample(run, per_env):
    return run.algorithm.buffer.sequences(run.algorithm.buffer.draw(per_env))


def random_steps(seed, length):
    random = np.random.default_rng(seed)
    rewards, values = random.normal(size=length), random.normal(size=length + 1)
    return rewards, 0.9 * (random.random(length) > 0.2), values, random.random(length)


def as_batch(rewards, discounts, values):
    arrays = rewards[:, None], discounts[:, None], values[:-1, None], values[-1:]
    return map(torch.tensor, arrays)


@given(strategies.integers(0, 10**6), strategies.integers(1, 8), strategies.floats(0, 1))
def test_the_targets_equal_the_papers_sum(seed, length, gae_lambda):
    rewards, discounts, values, c = random_steps(seed, length)
    deltas = c * (rewards + discounts * values[1:] - values[:-1])
    expected = [
        sum(np.prod(discounts[s:t] * gae_lambda * c[s:t]) * deltas[t] for t in range(s, length))
        for s in range(length)
    ]
    weights = torch.tensor(c)[:, None]
    found = vtrace_advantages(*as_batch(rewards, discounts, values), weights, gae_lambda)
    assert found[:, 0].tolist() == pytest.approx(expected)


def test_on_fresh_steps_the_targets_are_gaes():
    rewards, discounts, values, _ = random_steps(0, 9)
    found = vtrace_advantages(*as_batch(rewards, discounts, values), torch.ones(9, 1), 0.8)
    expected = generalized_advantages(*as_batch(rewards, discounts, values), 0.8)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"env_name": TOY + "Counter-v0", "env_kwargs": {"length": 6}},
        {"env_name": TOY + "Counter-v0", "env_kwargs": {"length": 9}, "max_episode_length": 7},
        {"env_name": TOY + "BrightSide-v0", "network": "small"},
        {"env_name": TOY + "Masked-v0", "overlap": True},
    ],
    ids=["endings", "time limits", "images", "masks"],
)
def test_each_sequence_is_a_stretch_of_recent_play(settings):
    """The ring holds 17 steps of each environment, so rollouts of 5 wrap around its seam."""
    task = {
        "num_processes": 2,
        "num_stack": 3,
        "replay_ratio": 1,
        "replay_size": 35,
        "hidden_size": 8,
    }
    with parts(**task, **settings, **UNSCALED) as run:
        played = []
        for update in range(9):
            rollout = play(run, update)
            played.append({name: x.clone() for name, x in rollout.arrays().items()})
        sequences, _ = sample(run, 100)
        played.append(run.collector.collect(9)[0].arrays())  # For the last observation.
    names = {"observations", "starts", "actions", "rewards", "log_probs", "action_masks"}
    names.add("truncation_values")
    history = {
        name: torch.cat([each[name][:5] for each in played]) for name in names & played[0].keys()
    }
    found = sequences.arrays()
    assert found["truncation_values"].any() == ("max_episode_length" in settings)

    def starts_at(step, column):
        spans = (
            (found[name][:, column], whole[step:, column % 2]) for name, whole in history.items()
        )
        return all(ours.equal(theirs[: len(ours)]) for ours, theirs in spans)

    firsts = [[step for step in range(41) if starts_at(step, column)] for column in range(200)]
    assert all(firsts) and {steps[-1] for steps in firsts} == set(range(45 - 17 + 3, 41))


def test_pixels_are_stored_once_as_bytes_and_normalized_when_drawn(tmp_path):
    task = IMAGES | {"replay_ratio": 1, "replay_size": 100, "normalize_obs": True}
    stored = saved(train(tmp_path, **task, num_frames=140))["training"]["collector"]["replay"]
    assert sum(part.nbytes for part in stored["arrays"]["observations"]) == 100 * 36 * 36
    with parts(**task) as run:
        for update in range(3):
            play(run, update)
        sequences, _ = sample(run, 1)
    assert sequences.observations.min() < 0 and sequences.observations.max() <= 10


class Chain(Toy):
    """Four cells in a row. Action 1 moves on, and pays 1 from the last. Action 0 ends the game."""

    observation_space = gym.spaces.Discrete(4)

    def observe(self):
        return self.t % 4

    def play(self, action):
        return float(action == 1 and self.t == 4), action == 0 or self.t == 4


@pytest.mark.parametrize("limit", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_the_critic_learns_the_known_value_from_another_policys_steps(limit):
    """A uniform policy plays, and one that moves on with probability 0.8 is evaluated.

    Truncating the weights at 1 gives the value of the policy that is proportional to min(mu, pi),
    which moves on with probability 5/7. A limit of 3 steps ends each game on reaching the last
    cell, to which the critic gave a value of 2 at the time.
    """
    task = {"replay_ratio": 1, "replay_size": 32_000, "num_steps": 10, "num_processes": 32}
    task |= UNSCALED
    with parts(env=Chain, **task, gamma=0.9, optimizer="adam", max_episode_length=limit) as run:
        algorithm, head = run.algorithm, run.model.actor.linear
        head.weight.data.zero_()
        run.model.critic.weight.data.zero_()
        run.model.critic.bias.data.fill_(2)
        for update in range(60):
            play(run, update)
        head.bias.data.copy_(torch.tensor([0.2, 0.8]).log())
        head.requires_grad_(False)
        for step in range(300):
            run.parameters.backward(algorithm.replay_loss(*sample(run, 8))[0])
            step_at(algorithm.optimizer, 3e-3 * (1 - step / 300))
        values = run.model(torch.eye(4)).values.detach()
    expected = [(2 if limit else 5 / 7) * (0.9 * 5 / 7) ** (3 - cell) for cell in range(limit or 4)]
    assert values[:limit].tolist() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(("ratio", "expected"), [(2, [2] * 4), (0.5, [0, 1, 0, 1])])
def test_the_ratio_is_of_replayed_steps_to_new_ones(ratio, expected):
    with parts(**VECTORS, replay_ratio=ratio) as run:
        draw, counts = run.algorithm.buffer.draw, []
        run.algorithm.buffer.draw = lambda count: counts.append(count) or draw(count)
        for update in range(4):
            run.update(update)
    assert counts == expected


@pytest.mark.parametrize(
    ("ratio", "steps", "expected"), [(3, 2, [1, 2]), (6, 3, [2, 2, 2]), (1, 4, [0, 1, 0, 0])]
)
def test_gradient_steps_share_out_the_same_number_of_sequences(ratio, steps, expected):
    with parts(**VECTORS, replay_ratio=ratio, gradient_steps=steps) as run:
        run.update(0)
        optimizer, draw, counts = run.algorithm.optimizer, run.algorithm.buffer.draw, []
        before = optimizer.state_dict()["steps"]
        run.algorithm.buffer.draw = lambda count: counts.append(count) or draw(count)
        run.update(1)
        assert optimizer.state_dict()["steps"] - before == min(steps, 1 + ratio)
    assert counts == expected


def test_a_step_that_the_policy_has_ruled_out_gets_no_advantage_from_normalizing():
    advantages = torch.tensor([[5.0], [7], [9], [100]])
    weights = torch.tensor([[1.0], [1], [1], [0]])
    with parts(**VECTORS | {"normalize_advantages": True}, replay_ratio=1) as run:
        found = run.algorithm.normalize_if_asked(
            weights * advantages, run.algorithm.rollout, weights
        )
    assert found.flatten().tolist() == pytest.approx([-1, 0, 1, 0])


def test_the_kl_estimate_has_the_true_divergence_as_its_mean():
    mu, pi = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.3, 0.6])
    drawn = np.repeat([0, 1, 2], [5, 3, 2])
    found = kl_estimate(torch.tensor(np.log(pi / mu)[drawn]))
    assert found.item() == pytest.approx(scipy.stats.entropy(mu, pi))
    assert kl_estimate(torch.tensor([1000.0])).isfinite()


def test_the_kl_penalty_keeps_the_policy_near_those_that_played(tmp_path):
    task = VECTORS | {"replay_ratio": 2, "optimizer": "adam", "lr": 0.01, "num_frames": 600}
    free, held = (
        rows(train(tmp_path / str(coef), **task, max_grad_norm=0, kl_coef=coef))[-1]["replay_kl"]
        for coef in (0, 100)
    )
    assert 0 < held < free / 3


def test_dropout_and_batch_norm_do_not_pass_for_a_change_of_policy():
    task = VECTORS | {"num_processes": 1, "network": OWN + "Noisy", "replay_ratio": 1}
    with parts(**task) as run:
        run.model.actor.linear.weight.data.normal_()
        for update in range(3):
            play(run, update)
        with run.algorithm.train_mode():
            _, scalars = run.algorithm.replay_loss(*sample(run, 1))
            assert run.model.encoder.training
    assert scalars["replay_weight"].item() == pytest.approx(1, abs=1e-5)
    assert scalars["replay_kl"].item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(("size", "kept"), [(35, 7), (200, 11 + 4)])
def test_a_resume_with_another_size_keeps_the_newest_steps(size, kept, tmp_path):
    def stored(run):
        arrays = saved(run)["training"]["collector"]["replay"]["arrays"]
        return torch.cat(arrays["observations"])

    task = VECTORS | {"replay_ratio": 1, "lr": 0.0}
    whole = train(tmp_path / "whole", **task, num_frames=120)
    resized = train(tmp_path / "resized", **task, num_frames=100, replay_size=55)
    a2c.train(a2c.Config(resume=resized, num_frames=120, replay_size=size))
    assert stored(resized).equal(stored(whole)[-kept:])


def test_a_resume_can_turn_replay_on_and_off(tmp_path):
    run = train(tmp_path, **VECTORS, num_frames=60)
    for steps, ratio in [(120, 2), (180, 0)]:
        a2c.train(a2c.Config(resume=run, num_frames=steps, replay_ratio=ratio))
        assert ("replay_weight" in rows(run)[-1]) == bool(ratio)


class Echo(a2c.Objective):
    def forward(self, rollout, output):
        return a2c.Contribution(bonus=rollout.log_probs)


def test_a_bonus_is_replayed_with_its_step():
    with parts(**VECTORS, replay_ratio=1, objective=Echo) as run:
        for update in range(4):
            run.update(update)
        sequences, bonuses = sample(run, 5)
    assert bonuses.equal(sequences.log_probs)


def test_an_objective_sees_the_log_probabilities_in_its_trial_at_the_start_too(tmp_path):
    run = train(tmp_path, **VECTORS, replay_ratio=1, objective=Echo, num_frames=200)
    assert rows(run)[-1]["replay_weight"] > 0


def test_only_masks_that_exist_are_in_the_memory_estimate(monkeypatch):
    class Many(Toy):
        action_space = gym.spaces.Discrete(10_000)

    class ManyWithMasks(Many):
        def action_masks(self):
            return np.ones(10_000, bool)

    monkeypatch.setattr("a2c.startup.memory.usable_memory", lambda: 2**31)
    config = a2c.Config(no_cuda=True, replay_ratio=1, replay_size=100_000, num_processes=2)
    assert a2c.resolve(config, Many).replay_size == 100_000
    with pytest.raises(a2c.UsageError, match="Lower replay_size"):
        a2c.resolve(config, ManyWithMasks)


def test_it_is_plain_a2c_until_a_step_is_replayed(tmp_path):
    """At a ratio of 0.1, the first old sequence is due in the tenth update."""
    for updates, is_same in [(9, True), (10, False)]:
        task = VECTORS | {"num_frames": 20 * updates}
        plain = train(tmp_path / f"plain {updates}", **task)
        replaying = train(tmp_path / f"replaying {updates}", **task, replay_ratio=0.1)
        pairs = zip(*(saved(run)["model"].values() for run in (plain, replaying)), strict=True)
        assert all(torch.allclose(*pair, atol=1e-5) for pair in pairs) == is_same
    assert 0.5 < rows(replaying)[-1]["replay_weight"] < 1


def test_best_pt_holds_no_buffer_and_resumes_with_an_empty_one(tmp_path, capsys):
    run = train(tmp_path / "run", **VECTORS, replay_ratio=1, num_frames=200)
    assert "replay" in saved(run)["training"]["collector"]
    best = saved(run, "best")["training"]
    assert "replay" not in best["collector"]
    steps, branch = best["progress"]["frames"] + 60, tmp_path / "branch"
    a2c.train(a2c.Config(resume=run / "checkpoints/best.pt", log_dir=branch, num_frames=steps))
    assert "no replay buffer, so that starts empty" in capsys.readouterr().err
    assert saved(branch)["training"]["collector"]["replay"]["steps_added"] == 12


def test_a_buffer_that_was_saved_in_many_pieces_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.setattr("a2c.rollouts.replay_buffer.PIECE_BYTES", 250)
    task = VECTORS | {"replay_ratio": 2, "replay_size": 85}
    stopped = train(tmp_path / "stopped", **task, num_frames=100)
    pieces = saved(stopped)["training"]["collector"]["replay"]["arrays"]["observations"]
    assert list(map(len, pieces)) == [3, 3, 3, 3, 2, 3]  # The seam follows the fifth.
    a2c.train(a2c.Config(resume=stopped, num_frames=200))
    assert same_weights(stopped, train(tmp_path / "whole", **task, num_frames=200))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak memory")
def test_a_save_makes_no_copy_of_the_buffer(tmp_path):
    def kilobytes(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text("utf-8"))[1])

    with parts(**IMAGES, replay_ratio=1, replay_size=100_000) as run:
        rollout = play(run, 0)
        for _ in range(5000):
            run.algorithm.buffer.add(rollout)
        (folder := RunFolder(tmp_path)).latest.parent.mkdir()
        checkpointer = Checkpointer(folder, run.config, run.spaces, run.model, WrapperState(), {})
        Path("/proc/self/clear_refs").write_text("5")
        before = kilobytes("VmHWM")
        training = {"collector": {"replay": run.algorithm.replay_state()}}
        checkpointer.save(training | {"progress": {"update": 0, "frames": 0}}, score=0)
        extra = 1024 * (kilobytes("VmHWM") - before)
    assert folder.best.stat().st_size < 10**6 < 100_000 * 36 * 36 < folder.latest.stat().st_size
    assert extra < folder.latest.stat().st_size / 4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recurrent_policy": True}, "cannot go with recurrent_policy=True"),
        ({"algo": "ppo"}, "cannot go with algo='ppo'"),
        ({"optimizer": "kfac"}, "cannot go with K-FAC"),
        ({"replay_size": 95}, "too small.* 96"),
        ({"replay_size": 10**10}, "GB of memory.*Lower replay_size"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(a2c.UsageError, match=message):
        a2c.resolve(a2c.Config(env_name="CartPole-v1", replay_ratio=1, no_cuda=True, **settings))


def test_a_shift_moves_all_images_of_a_sequence_alike_and_pads_them_with_zeros():
    with parts(**IMAGES, replay_ratio=1, random_shift=2) as run:
        for update in range(4):
            play(run, update)
        _, _, places, corners, *_ = run.algorithm.draw(100)
        steps = run.algorithm.buffer.sequences(places)[0]
        plain = steps.observations.numpy()
        moved = run.algorithm.with_shifts(steps, corners).observations.numpy()
    offsets = (2 - corners.T).tolist()
    assert set(map(tuple, offsets)) == set(product(range(-2, 3), repeat=2))
    for column, (down, right) in enumerate(offsets[:20]):
        expected = scipy.ndimage.shift(plain[:, column], (0, down, right, 0), order=0)
        assert plain[:, column].any() and (moved[:, column] == expected).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (VECTORS | {"replay_ratio": 1, "random_shift": 1}, "needs observations that are one image"),
        (IMAGES | {"replay_ratio": 1, "random_shift": 64}, "less than half"),
        (IMAGES | {"random_shift": 1}, "does nothing without replay_ratio"),
    ],
)
def test_a_shift_that_cannot_work_is_refused(settings, message):
    with pytest.raises(a2c.UsageError, match=message):
        a2c.resolve(a2c.Config(**settings))
