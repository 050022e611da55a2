import gymnasium as gym
import pytest

from tests.policies import UNSCALED
from tests.running import TOY, rows, train


class Inflated(gym.RewardWrapper):
    def reward(self, reward):
        return 1000 * reward


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        (UNSCALED | {"env_wrapper": Inflated}, "normalize_rewards=True"),
        ({"env_name": "CartPole-v1", "lr": 1.0}, "a lower lr"),
    ],
)
def test_a_collapse_is_named_once_with_its_cure(tmp_path, capsys, settings, cure):
    task = {"env_name": TOY + "BrightSide-v0", "num_frames": 1600, "log_interval": 1}
    train(tmp_path, **task | {"lr": 0.03, "hidden_size": 32} | settings)
    said = capsys.readouterr().err
    assert rows(tmp_path)[-1]["entropy"] < 1e-2
    assert said.count("has collapsed") == 1 and f"start again with {cure}" in said


@pytest.mark.slow
def test_a_policy_that_has_solved_its_task_is_no_collapse(tmp_path, capsys):
    task = {"env_name": TOY + "BrightSide-v0", "num_frames": 20_000, "target_score": 9.8}
    assert rows(train(tmp_path, **task, hidden_size=32, layer_norm=False))[-1]["mean_score"] >= 9.8
    assert "collapsed" not in capsys.readouterr().err
