"""Evaluations play where the user expects, and the run's agent does not depend on its stops."""

import json

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

import a2c
from tests.ordinary_envs import ORDINARY, Calendar, Quiz
from tests.platforms import only_on_linux
from tests.running import call, games, rows, saved, train
from tests.simulators import IsaacLike

SHORT = {"num_frames": 600, "num_processes": 1, "eval_episodes": 5}
CALENDAR = SHORT | {"env_name": ORDINARY + "Calendar-v0"}
# Its policy rises and collapses, so the choice of its agent matters.
UNSTEADY = {"env_name": "CartPole-v1", "num_processes": 4, "lr": 0.02, "num_frames": 6000}
UNSTEADY |= {"save_interval": 50, "log_interval": 5, "score_window": 5, "eval_episodes": 5}


def result(run):
    return json.loads((run / "result.json").read_text("utf-8"))


@pytest.mark.parametrize("back_end", ["serial", "subproc"])
def test_the_closing_evaluation_makes_no_new_environment(back_end, tmp_path):
    kwargs = {"path": str(diary := tmp_path / "diary.txt")}
    task = SHORT | {"env_name": ORDINARY + "Diary-v0", "env_kwargs": kwargs, "vec_env": back_end}
    run = train(tmp_path / "run", **task)
    assert (
        len(diary.read_text("utf-8").splitlines())
        == len(games(run)) + len(result(run)["scores"])
        == 65
    )


def test_an_environment_that_cannot_be_made_twice_is_scored(tmp_path):
    run = train(tmp_path, **SHORT, env_name=ORDINARY + "Rig-v0")
    assert len(result(run)["scores"]) == 5 and len(a2c.evaluate(run, 40)["scores"]) == 40


@pytest.mark.parametrize("make", [lambda: SyncVectorEnv([Quiz] * 4), IsaacLike])
def test_a_vector_environment_gets_a_closing_evaluation(make, tmp_path):
    a2c.train(a2c.Config(log_dir=tmp_path, num_frames=600), make())
    assert len(result(tmp_path)["scores"]) == 10


def test_games_follow_one_another_in_one_environment_unless_more_are_asked_for(tmp_path, capsys):
    run = train(tmp_path, **CALENDAR)
    assert (
        sorted(a2c.evaluate(run, 5)["scores"]) == [0, 1, 2, 3, 4] == sorted(result(run)["scores"])
    )
    assert call("eval", run, episodes=5, num_processes=5, json=True) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["scores"] == [0] * 5


def test_a_seeded_games_score_does_not_depend_on_how_many_play_at_once(tmp_path):
    run = train(tmp_path, env_name="CartPole-v1", num_frames=80)
    one, several = (sorted(a2c.evaluate(run, 40, num_processes=n)["scores"]) for n in (1, 7))
    assert one == several and len(set(one)) > 5


def test_one_object_cannot_be_several_environments(tmp_path):
    env = gym.make("CartPole-v1")
    for make in (lambda: env, lambda: gym.wrappers.TimeLimit(env, 50)):
        with pytest.raises(a2c.UsageError, match="same"):
            a2c.train(a2c.Config(log_dir=tmp_path / "run"), make)
    assert not (tmp_path / "run").exists()
    a2c.train(a2c.Config(log_dir=tmp_path / "run", **SHORT), lambda: env)
    assert result(tmp_path / "run")["mean"] > 0


@pytest.mark.parametrize("way", ["flag", "function"])
def test_all_evaluations_play_on_held_out_data(way, tmp_path):
    settings = CALENDAR | {"eval_interval": 40, "log_dir": tmp_path}
    if way == "flag":
        agent = a2c.train(a2c.Config(**settings, eval_env_kwargs={"first": 100}))
    else:
        agent = a2c.train(a2c.Config(**settings), eval_env=lambda: Calendar(100))
    assert {row["mean"] for row in rows(tmp_path, "evaluations.jsonl")} == {102}
    assert result(tmp_path)["mean"] == a2c.evaluate(agent, 5)["mean"] == 102
    assert rows(tmp_path)[-1]["mean_score"] == 2


def test_a_target_must_be_met_on_the_held_out_data(tmp_path):
    for first, stops_early in ((100, True), (-100, False)):
        task = CALENDAR | {"target_score": 1, "eval_env_kwargs": {"first": first}}
        assert (rows(train(tmp_path / str(first), **task))[-1]["frames"] < 600) == stops_early


def test_an_eval_env_is_never_forgotten_in_silence(tmp_path, capsys):
    config = a2c.Config(**CALENDAR, eval_interval=40, log_dir=tmp_path)
    a2c.train(config, eval_env=lambda: Calendar(100))
    assert a2c.evaluate(tmp_path, 5)["mean"] == 2 and "its eval_env" in capsys.readouterr().err
    assert call(resume=tmp_path, num_frames=1200) == 2 and "eval_env" in capsys.readouterr().err
    assert call(resume=tmp_path, num_frames=1200, eval_env_kwargs={}) == 0
    assert saved(tmp_path, "best")["training"]["best_score"] == result(tmp_path)["mean"] == 2


@pytest.mark.parametrize("branches", [False, True])
@only_on_linux("its seed gets worse towards the end only with Linux's rounding")
def test_the_agent_does_not_depend_on_where_the_run_was_stopped(branches, tmp_path):
    whole = train(tmp_path / "whole", **UNSTEADY)
    assert result(whole)["frames"] < 6000  # Or the last weights would hide a wrong choice.
    best_row = max(rows(whole), key=lambda row: row["mean_score"] or 0)
    for stop in (best_row["update"], 295):
        run = tmp_path / str(stop)
        a2c.train(
            a2c.Config(**UNSTEADY, log_dir=run),
            callback=lambda row, stop=stop: row["update"] < stop,
        )
        ended = train(tmp_path / f"branch-{stop}" if branches else run, resume=run)
        assert result(ended) == result(whole)
        torch.testing.assert_close(saved(ended, "agent")["model"], saved(whole, "agent")["model"])


def test_a_resume_that_is_stopped_before_an_update_leaves_the_agent(tmp_path):
    class Stopping(a2c.Callback):
        def on_start(self):
            self.stop()

    run = train(tmp_path, **UNSTEADY | {"log_interval": 7})
    before = result(run), rows(run), a2c.evaluate(run)
    a2c.train(a2c.Config(resume=run, num_frames=9000), callback=Stopping())
    assert (result(run), rows(run), a2c.evaluate(run)) == before


def test_keys_of_a_users_info_are_not_taken_for_ours(tmp_path):
    info = {"game_score": 5000, "game_continues": True, "lives": 3, "episode": {"r": 900, "l": 1}}
    plain, chatty = (
        train(
            tmp_path / str(len(each)),
            **SHORT,
            env_name=ORDINARY + "Chatty-v0",
            env_kwargs={"info": each},
        )
        for each in ({}, info)
    )
    assert games(chatty) == games(plain) and result(chatty)["scores"] == result(plain)["scores"]


def test_a_game_without_a_flag_counts_as_0_and_one_without_a_number_does_not_count(tmp_path):
    task = {"env_name": ORDINARY + "Chatty-v0", "env_kwargs": {"on_win": {"won": True, "time": 7}}}
    run = train(tmp_path, **task, info_keys="won,time", num_frames=8000, score_window=800)
    for means in (rows(run)[-1], a2c.evaluate(run, 300)):
        assert means["mean_won"] == pytest.approx(0.25, abs=0.07) and means["mean_time"] == 7
