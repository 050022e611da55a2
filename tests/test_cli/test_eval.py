import json
import shutil

import numpy as np
import pytest

from a2c.evaluation.games import Evaluation
from a2c.rollouts.stats import GameResult
from tests.platforms import NEEDS_RETRO
from tests.run_logs import write_run
from tests.running import ROOT, TOY, assert_same_run, call, command, rows, saved, train


@pytest.fixture
def scored(capsys):
    def score(run, **settings):
        capsys.readouterr()
        assert call("eval", run, json=True, **settings) == 0
        return json.loads(capsys.readouterr().out)

    return score


def test_a_checkpoint_alone_scores_under_its_own_preprocessing(tmp_path, scored):
    settings = {"normalize_obs": True, "num_stack": 2, "target_score": 100, "num_frames": 200_000}
    settings |= {"env_wrapper": "gymnasium.wrappers:TimeAwareObservation"}
    run = train(tmp_path / "run", env_name="CartPole-v1", **settings)
    alone = shutil.copy(run / "checkpoints" / "latest.pt", tmp_path / "agent é.pt")
    shutil.rmtree(run)
    result = json.loads(command("eval", alone, episodes=10, json=True).stdout)
    scores = np.array(result["scores"])
    assert len(scores) == 10 and result["mean"] == scores.mean() > 70  # Chance is 22.
    assert result["std"] == scores.std()
    margin = 2.262 * scores.std(ddof=1) / 10**0.5
    assert result["interval"] == pytest.approx(scores.mean() + np.array([-margin, margin]), 1e-3)
    assert scored(alone) == result
    assert result != scored(alone, seed=1) and result != scored(alone, deterministic=True)


def test_equal_scores_have_no_spread():
    assert np.std([0.1] * 30) > 0
    assert "std 0.00," in str(Evaluation([GameResult(0.1, 5, ())] * 30, ()))


def test_short_games_are_not_favoured(tmp_path, scored):
    run = train(tmp_path, env_name=TOY + "Lottery-v0", num_frames=80)
    # The first 32 games to finish would nearly all be short ones.
    means = [scored(run, episodes=32, seed=seed)["mean"] for seed in range(12)]
    assert np.mean(means) == pytest.approx(25, abs=4)
    assert len(scored(run, episodes=45)["scores"]) == 45


def test_a_stuck_policy_ends_at_a_cap_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("a2c.evaluation.games.DEFAULT_CAP", 300)
    run = train(tmp_path, env_name=TOY + "Endless-v0", num_frames=80)
    assert call("eval", run, episodes=2) == 0
    assert "2 of them cut off at the cap of 300 steps" in capsys.readouterr().out


def test_atari_scores_are_raw_and_of_whole_games(tmp_path, scored):
    small = {"num_frames": 5, "num_processes": 1, "hidden_size": 8, "frame_size": 36}
    run = train(tmp_path, env_name="SpaceInvadersNoFrameskip-v4", **small)
    result = scored(run, episodes=2)
    assert all(score >= 20 and score % 5 == 0 for score in result["scores"])
    assert min(result["lengths"]) > 250 and result["cut_off"] == 0  # A life is about 150 steps.


def test_another_games_actions_are_refused(tmp_path, capsys):
    run = train(tmp_path, env_name="CartPole-v1", num_frames=80)
    assert call("eval", run, env_name="Acrobot-v1") == 2
    assert "different game" in capsys.readouterr().err


def test_evaluating_in_training_changes_nothing_and_chooses_best(tmp_path):
    task = {"env_name": "CartPole-v1", "num_frames": 8000, "normalize_obs": True, "lr": 0.02}
    plain = train(tmp_path / "plain", **task)
    examined = train(tmp_path / "examined", **task, eval_interval=10, eval_episodes=3)
    assert_same_run(plain, examined)
    evaluations = rows(examined, "evaluations.jsonl")
    assert [row["update"] for row in evaluations] == list(range(10, 101, 10))
    best = max(evaluations, key=lambda row: row["mean"])
    assert saved(examined, "best")["training"]["progress"]["update"] == best["update"]


def test_evaluation_leaves_the_global_generator_to_trainings_games(tmp_path):
    task = {"env_name": TOY + "GloballyRandom-v0", "num_frames": 400, "vec_env": "serial"}
    before = np.random.get_state()[1]
    assert_same_run(train(tmp_path / "a", **task), train(tmp_path / "b", **task, eval_interval=1))
    assert (np.random.get_state()[1] == before).all()


def test_max_time_cuts_an_evaluation_short(tmp_path):
    endless = {"env_name": TOY + "Endless-v0", "max_episode_length": 10**9}
    train(tmp_path, **endless, eval_interval=1, max_time=0.5)
    assert rows(tmp_path)[-1]["update"] == 1 and not rows(tmp_path, "evaluations.jsonl")


def test_env_kwargs_are_merged_over_the_runs_and_named(tmp_path, scored, capsys):
    run = train(
        tmp_path, env_name="FrozenLake-v1", env_kwargs={"is_slippery": False}, num_frames=80
    )
    assert call("eval", run, env_kwargs={"map_name": "4x4"}) == 0
    assert 'FrozenLake-v1 {"is_slippery": false, "map_name": "4x4"}:' in capsys.readouterr().out
    played = {"desc": ["SGHH", "GHHH", "HHHH", "HHHH"], "is_slippery": False}
    result = scored(run, env_kwargs={"desc": played["desc"]})
    assert (result["env_kwargs"], result["mean"]) == (played, 1)
    assert scored(run, env_kwargs={})["env_kwargs"] == {}


@NEEDS_RETRO
def test_world_and_stage_choose_a_mario_stage(scored):
    agent = ROOT / "results" / "mario-fast" / "agent.pt"
    result = scored(agent, world=4, episodes=1, max_episode_length=3)
    assert result["env_name"] == "SuperMarioBros-4-1-v0"


def test_each_run_of_a_folder_is_scored_whatever_becomes_of_the_others(tmp_path, scored, capsys):
    task = {"env_name": "CartPole-v1", "num_frames": 80}
    runs = [train(tmp_path / "sweep" / f"seed={seed}", seed=seed, **task) for seed in (1, 2)]
    expected = [{"run": str(run)} | scored(run, episodes=3) for run in runs]
    assert scored(tmp_path, episodes=3) == expected
    assert call("eval", tmp_path) == 0
    assert [line.split(": ")[0] for line in capsys.readouterr().out.splitlines()] == [
        *map(str, runs)
    ]

    for file in (runs[0] / "checkpoints").iterdir():
        file.write_bytes(b"damaged")
    unsaved = write_run(tmp_path / "unsaved", [1])
    assert call("eval", tmp_path, episodes=3, json=True) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out) == expected[1:]
    assert f"{runs[0]}: " in printed.err and f"{unsaved} is left out" in printed.err
