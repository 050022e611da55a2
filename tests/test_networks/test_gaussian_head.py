"""Finite bounds are an action's range, and the policy learns how much of it to use."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv

import a2c
from a2c.envs.actions import ActionMapper
from a2c.networks.heads import GaussianHead
from tests.ordinary_envs import ORDINARY, Dial
from tests.parts import parts
from tests.running import rows, train

# A range, a range that does not hold 0, one bound, none, and two that only mean "any size".
LOW, HIGH = [-500, 20, 0, -np.inf, -1e6], [500, 30, np.inf, np.inf, 1e6]
SPACE = Box(np.float32(LOW), np.float32(HIGH))


@pytest.mark.parametrize("parameter", [-0.3, 0.0, 0.2])
def test_the_distribution_follows_its_formula(parameter):
    head = GaussianHead(5, ActionMapper(SPACE, "auto"))
    head.linear.weight.data, head.log_scale.data = torch.eye(5), torch.full((5,), parameter)
    lows, highs = [-1, -1, 0, -1e9, -math.asinh(1e6)], [1, 1, 1e9, 1e9, math.asinh(1e6)]
    scales = [math.exp(-10 * abs(parameter))] * 2 + [1] * 3
    for output in (-30.0, -1.1, -0.4, 0.7, 1.3, 30.0):
        gaussian = head(torch.full((5,), output), None)
        for i, (low, high, scale) in enumerate(zip(lows, highs, scales, strict=True)):
            inside = min(max(scale * output, low), high)
            mean = inside + 0.2 * math.tanh((scale * output - inside) / 0.2)
            assert gaussian.mean[i].item() == pytest.approx(mean, abs=1e-5)
            deviation = scale * (math.exp(-0.7) if i < 2 else 1)
            assert gaussian.log_std[i].exp().item() == pytest.approx(deviation, rel=1e-5)


def test_a_new_policys_scale_has_a_gradient():
    head = GaussianHead(3, ActionMapper(SPACE, "auto"))
    head(torch.ones(3), None).entropy().backward()
    assert head.log_scale.grad.tolist() == [10, 10, 0, 0, 0]


@pytest.mark.parametrize(
    ("scale", "loose"),
    [
        ("auto", [0, 0, 1, 1, 1]),
        ("loose", [1, 0, 1, 1, 1]),
        ("bounds", [0, 0, 0, 0, 0]),
        ("bounds,loose,loose,bounds,bounds", [0, 1, 1, 0, 0]),
    ],
)
def test_only_the_space_and_the_flag_make_bounds_loose(scale, loose):
    assert ActionMapper(SPACE, scale).is_loose.tolist() == loose


def test_the_log_gives_the_share_of_clipped_actions(tmp_path, capsys):
    played = []

    class Noting(Dial):
        def step(self, action):
            played.append(action.copy())
            return super().step(action)

    config = a2c.Config(log_dir=tmp_path, num_frames=800, eval_episodes=0, vec_env="serial")
    a2c.train(config, lambda: Noting([-500, 0], [500, np.inf]))
    actions = np.array(played[-720:])  # Since the first update's row.
    share = ((np.abs(actions) == 500) | (actions == 0)).mean()
    assert rows(tmp_path)[-1]["clipped_action_share"] == share > 0.2
    assert "clipped action share" in capsys.readouterr().out


def test_curiosity_sees_the_action_that_was_played():
    def losses(bound):
        kwargs = {"low": [-bound], "high": [bound]}
        with parts(env_name=ORDINARY + "Dial-v0", env_kwargs=kwargs, curiosity=True) as run:
            rollout, _ = run.collector.collect(0)
            for action in (1.2, 10):
                rollout.actions.fill_(action)
                yield run.algorithm.objectives["curiosity"](rollout, None).loss.item()

    assert len(set(losses(1e6))) == 2 and len(set(losses(1))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("low", "high", "middle", "swing"),
    [(-500, 500, 0, 400), (-300, 300, 0, 1), (0, 1e6, 7e5, 2e5), (-1e6, 1e6, 0, 1)],
)
def test_actions_are_learnt_at_any_scale_within_their_bounds(low, high, middle, swing, tmp_path):
    kwargs = {"low": [low], "high": [high], "middle": middle, "swing": swing}
    run = train(tmp_path, env_name=ORDINARY + "Dial-v0", env_kwargs=kwargs, num_frames=100_000)
    assert a2c.evaluate(run, deterministic=True)["mean"] > 8  # The middle alone scores 5.


def test_a_vector_environment_trains_with_the_same_bounds_as_a_function(tmp_path, capsys):
    def make():
        return Dial([-100], [100])

    for name, env in (("function", make), ("vector", SyncVectorEnv([make] * 16))):
        a2c.train(a2c.Config(log_dir=tmp_path / name, num_frames=80), env)
        line = "Observations: a vector of 1, normalised. Actions: 1 continuous, over the range"
        assert line in capsys.readouterr().err
