"""Tasks with known answers are learnt."""

import pytest

from tests.running import TOY, rows, train


@pytest.mark.slow
def test_a_reward_for_ever_under_a_time_limit_is_worth_the_geometric_sum(tmp_path):
    settings = {"gamma": 0.9, "num_frames": 60_000, "lr": 3e-3, "lr_schedule": "linear"}
    train(tmp_path, env_name=TOY + "PaysForEver-v0", **settings, normalize_rewards=False)
    assert rows(tmp_path)[-1]["mean_value"] == pytest.approx(1 / (1 - 0.9), abs=0.02)


def test_cartpole_with_the_defaults(tmp_path):
    train(tmp_path, env_name="CartPole-v1", num_frames=300_000, target_score=300)
    assert rows(tmp_path)[-1]["mean_score"] >= 300


@pytest.mark.parametrize(("side", "network"), [(36, "nature"), (12, "small")])
def test_a_pixel_task_through_the_cnn(tmp_path, side, network):
    settings = {"env_kwargs": {"side": side}, "target_score": 9, "vec_env": "serial"}
    train(tmp_path, env_name=TOY + "BrightSide-v0", num_frames=100_000, **settings)
    assert f'"network": "{network}"' in (tmp_path / "config.json").read_text("utf-8")
    assert rows(tmp_path)[-1]["mean_score"] >= 9  # Chance is 5.


@pytest.mark.parametrize(("recurrent", "least", "most"), [(True, 0.95, 1), (False, 0.4, 0.6)])
def test_only_the_lstm_remembers_a_cue(tmp_path, recurrent, least, most):
    settings = {"recurrent_policy": recurrent, "score_window": 500, "num_frames": 30_000}
    train(tmp_path, env_name=TOY + "Recall-v0", **settings)
    assert least <= rows(tmp_path)[-1]["mean_score"] <= most


@pytest.mark.slow
def test_a_cost_at_every_step_does_not_wreck_a_shared_encoder(tmp_path):
    """Random play scores -585, and the best -50."""
    run = train(tmp_path, env_name="benchmarks.awkward_envs:HotSpot-v0", num_frames=24_000)
    assert rows(run)[-1]["mean_score"] > -200
