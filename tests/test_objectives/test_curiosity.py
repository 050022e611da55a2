from math import sqrt

import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

from tests.parts import parts
from tests.running import TOY, games, rows, train

ICM = {"curiosity": True, "num_processes": 3, "num_steps": 12, "max_episode_length": 5}
GAMES = {
    "vectors": {"env_name": "CartPole-v1"},
    "continuous": {"env_name": "Pendulum-v1"},
    "grey": {"env_name": TOY + "BrightSide-v0"},
    "colour": {"env_name": "BreakoutNoFrameskip-v4", "colour": True, "frame_size": 36},
}


def one_transition(icm, before, action, after, nvec):
    """The forward and the inverse loss, as the paper writes them."""
    phi, next_phi = icm.encoder(before[None])[0], icm.encoder(after[None])[0]
    given = one_hot(action[0], nvec[0]).float() if nvec else action.clamp(-1, 1)
    forward = 0.5 * (icm.forward_model(torch.cat([phi, given])) - next_phi).square().mean()
    hidden = icm.inverse_hidden(torch.cat([phi, next_phi])).relu()
    if nvec:
        return forward, cross_entropy(icm.inverse_head.linear(hidden), action[0])
    return forward, 0.5 * (icm.inverse_head(hidden) - given).square().mean()


@pytest.mark.parametrize("game", GAMES)
def test_losses_and_bonus_equal_a_step_by_step_oracle(game):
    with parts(**ICM | GAMES[game], curiosity_eta=0.3, curiosity_beta=0.4, gamma=0.9) as run:
        rollout, _ = run.collector.collect(0)
        icm = run.algorithm.objectives["curiosity"]
    forward, inverse = torch.zeros(12, 3), torch.zeros(12, 3)
    for t in range(12):
        for n in range(3):
            ended = (t + 1) % 5 == 0
            after = rollout.final_observations[t, n] if ended else rollout.observations[t + 1, n]
            transition = rollout.observations[t, n], rollout.actions[t, n], after
            losses = one_transition(icm, *transition, run.spaces.actions.nvec)
            forward[t, n], inverse[t, n] = losses
    found = icm(rollout, None)
    torch.testing.assert_close(found.scalars["forward_loss"], forward.mean())
    torch.testing.assert_close(found.scalars["inverse_loss"], inverse.mean())
    torch.testing.assert_close(found.loss, 0.6 * inverse.mean() + 0.4 * forward.mean())
    torch.testing.assert_close(found.bonus, 0.3 * sqrt(1 - 0.9**2) * forward / forward.mean())
    assert found.loss.requires_grad and not found.bonus.requires_grad
    assert found.a2c_weight == 0.1


def test_the_next_state_at_an_ending_is_the_episodes_last():
    with parts(**ICM, env_name=TOY + "Counter-v0", normalize_obs=False) as run:
        rollout, _ = run.collector.collect(0)
    assert rollout.final_observations[3, :, 0].tolist() == [5] * 3
    assert rollout.observations[4, :, 0].tolist() == [1] * 3


def test_the_bonus_is_logged_and_stays_out_of_the_scores(tmp_path):
    train(tmp_path, env_name=TOY + "Counter-v0", curiosity=True, extrinsic_coef=0, num_frames=400)
    last = rows(tmp_path)[-1]
    assert min(last["curiosity_bonus"], last["forward_loss"], last["inverse_loss"]) > 0
    assert set(games(tmp_path)) == {(12, 4)}
    assert last["mean_score"] == last["mean_clipped_reward"] == 12


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.slow
def test_curiosity_finds_a_reward_that_plain_a2c_misses(tmp_path, seed):
    task = {"env_name": TOY + "Corridor-v0", "num_frames": 60_000, "optimizer": "adam"}
    task |= {"seed": seed, "target_score": 0.5}
    assert rows(train(tmp_path / "curious", **task, curiosity=True))[-1]["mean_score"] >= 0.5
    assert rows(train(tmp_path / "plain", **task))[-1]["mean_score"] < 0.05
