"""What a run leaves in its folder."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from a2c import UsageError
from a2c.cli.main import main
from a2c.metrics.timing import Progress
from tests.running import TOY, assert_same_run, call, games, rows, saved, train

CARTPOLE = {"env_name": "CartPole-v1", "num_frames": 2000}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "un été [1]", lr_schedule="linear", **CARTPOLE)


def test_progress_has_a_row_for_each_log_line(run):
    promised = "update frames seconds fps episodes mean_score entropy value_loss policy_loss "
    promised += "mean_value explained_variance grad_norm lr"
    assert all(row.keys() >= set(promised.split()) for row in rows(run))
    assert [row["update"] for row in rows(run)] == [1, 10, 20, 25]
    assert rows(run)[0]["mean_score"] is None
    expected_rates = [7e-4 * (1 - done / 25) for done in (0, 9, 19, 24)]
    assert [row["lr"] for row in rows(run)] == pytest.approx(expected_rates)


def test_sb3_reads_the_monitor_file(tmp_path):
    results, last = load_results(train(tmp_path, **CARTPOLE)), rows(tmp_path)[-1]
    assert len(results) == last["episodes"] > 0
    assert (results.r == results.l).all()
    assert results.r[-100:].mean() == pytest.approx(last["mean_score"])


def test_tensorboard_reads_scalars_settings_and_actions(run):
    events = EventAccumulator(str(run)).Reload()
    entropies = [event.value for event in events.Scalars("entropy")]
    assert entropies == pytest.approx([row["entropy"] for row in rows(run)])
    shares = [events.Scalars(f"actions/{action}")[-1].value for action in (0, 1)]
    assert sum(shares) == pytest.approx(1) and min(shares) > 0
    assert b"CartPole-v1" in events.Tensors("settings")[0].tensor_proto.string_val[0]


def test_config_json_repeats_the_run(run, tmp_path):
    assert json.loads((run / "config.json").read_text("utf-8"))["num_stack"] == 1
    assert main(["--config", str(run / "config.json"), "--log-dir", str(tmp_path)]) == 0
    assert_same_run(run, tmp_path)


def test_a_folder_that_holds_a_run_is_refused(run):
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match="resume"):
        train(run, **CARTPOLE)
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_scores_are_raw_and_of_whole_games(tmp_path):
    """Space Invaders has three lives, and pays 5 to 30 a hit."""
    settings = {"num_processes": 2, "num_steps": 50, "network": "small", "frame_size": 20}
    train(tmp_path, env_name="SpaceInvadersNoFrameskip-v4", num_frames=2400, lr=0, **settings)
    scores, lengths = np.array(games(tmp_path)).T
    last = rows(tmp_path)[-1]
    assert (scores % 5 == 0).all() and lengths.min() > 250
    assert last["mean_score"] == scores.mean() > 5 * last["mean_clipped_reward"] > 0


def test_the_clipped_reward_is_of_each_environments_latest_episode(tmp_path):
    settings = {"num_frames": 160, "clip_rewards": True, "env_kwargs": {"length": 7}}
    first, last = rows(train(tmp_path, env_name=TOY + "Counter-v0", **settings))
    assert (first["mean_clipped_reward"], first["max_clipped_reward"]) == (0, 0)
    assert (last["mean_clipped_reward"], last["max_clipped_reward"], last["mean_score"]) == (
        7,
        7,
        21,
    )


def test_the_target_needs_a_full_window(tmp_path):
    train(tmp_path, env_name=TOY + "Counter-v0", target_score=12, score_window=40)
    assert (rows(tmp_path)[-1]["update"], rows(tmp_path)[-1]["episodes"]) == (3, 48)


def test_max_time_stops_and_saves(tmp_path, monkeypatch):
    """A real clock can pass the limit just after an update ends, so this one moves only then."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    count_update = Progress.count_update

    def take_an_eighth_of_a_second(progress):
        clock.now += 0.125
        count_update(progress)

    monkeypatch.setattr("a2c.metrics.timing.time", clock)
    monkeypatch.setattr(Progress, "count_update", take_an_eighth_of_a_second)
    last = rows(train(tmp_path, env_name="CartPole-v1", max_time=0.3))[-1]
    assert last["seconds"] >= 0.3 and last["frames"] < 10**6
    assert last["update"] == 3
    assert saved(tmp_path)["training"]["progress"]["frames"] == last["frames"]


def test_best_is_the_checkpoint_with_the_highest_mean(tmp_path):
    train(tmp_path, **CARTPOLE, lr=0, score_window=3, log_interval=1, save_interval=1)
    best = max(rows(tmp_path), key=lambda row: row["mean_score"] or 0)
    assert saved(tmp_path, "best")["training"]["progress"]["update"] == best["update"] < 25


def test_a_preset_that_config_json_would_undo_is_refused(run, capsys):
    assert call(config=run / "config.json", preset="fast") == 2
    assert "sets all that --preset fast would" in capsys.readouterr().err
