"""Runs of Super Mario Bros."""

import json

import pytest

from a2c import UsageError
from a2c.envs.retro import retro_module_name
from tests.platforms import NEEDS_RETRO
from tests.running import call, rows, same_weights, saved, train

TINY = {"num_processes": 1, "num_frames": 10, "hidden_size": 8, "vec_env": "serial"}
TINY |= {"mario_emulator": "retro" if retro_module_name() else "nes-py", "max_episode_length": 4}


@NEEDS_RETRO
def test_the_distance_and_the_flag_rate_are_reported(tmp_path, capsys):
    train(tmp_path, **TINY | {"mario_emulator": "nes-py"}, world=3, stage=2)
    printed = capsys.readouterr()
    assert "SuperMarioBros-3-2-v0" in printed.err and "mario_emulator='retro'" in printed.err
    assert printed.out.endswith("flag rate 0.00\n") and rows(tmp_path)[-1]["mean_distance"] >= 40
    assert call("eval", tmp_path, episodes=1, json=True, mario_emulator="retro") == 0
    assert json.loads(capsys.readouterr().out)["flag_rate"] == 0


def test_a_run_stops_on_its_flag_rate(tmp_path, monkeypatch):
    task = TINY | {"world": 1, "num_frames": 50, "target_flag_rate": 0.8, "score_window": 3}
    assert rows(train(tmp_path / "never", **task))[-1]["frames"] == 50
    monkeypatch.setattr("a2c.envs.mario.game.ON_FLAGPOLE", 8)  # The routine of ordinary play.
    last = rows(train(tmp_path / "always", **task))[-1]
    assert (last["frames"], last["flag_rate"]) == (5, 1)


@NEEDS_RETRO
def test_a_flag_rate_is_checked_evenly_over_the_stages(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("a2c.envs.mario.game.ON_FLAGPOLE", 8)
    task = TINY | {"stages": "1-1,2-1,3-1", "target_flag_rate": 0.8, "score_window": 3}
    train(tmp_path, **task | {"num_frames": 50}, eval_episodes=3, frontier_steps=20)
    assert "flag 1.00 in 12 separate games, and meet" in capsys.readouterr().err
    result = json.loads((tmp_path / "result.json").read_text("utf-8"))
    assert result["flag_rate/3-1"] == 1 and result["stages"] == ["1-1", "2-1", "3-1"]


def test_a_stage_starts_from_the_latest_run_of_the_one_before(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onward = TINY | {"world": 2, "stage": 1, "load_from_previous_stage": True, "lr": 0}
    with pytest.raises(UsageError, match="no run of the previous stage, SuperMarioBros-1-4-v0"):
        train(tmp_path / "2-1", **onward)
    train(tmp_path / "z older", **TINY, world=1, stage=4, seed=2)
    latest = train(tmp_path / "newer", **TINY, world=1, stage=4, seed=3)
    train(tmp_path / "another stage", **TINY, world=1, stage=3, seed=4)
    assert same_weights(train(tmp_path / "2-1", **onward), latest)

    further = {"config": tmp_path / "2-1" / "config.json", "stage": 2, "log_dir": tmp_path / "2-2"}
    assert call(**further) == 0
    assert saved(tmp_path / "2-2")["config"]["init_from"] == str(tmp_path / "2-1")
