"""A target stops a run only when the weights that it hands over meet it in separate games."""

import json
import signal

import gymnasium as gym
import pytest
import torch

import a2c
from tests.ordinary_envs import Rig
from tests.policies import UNSCALED
from tests.running import assert_same_run, call, rows, saved, train
from tests.test_evaluation.staged import Staged, result_of

TARGET = {"target_score": 4, "score_window": 12}
# The window reaches 40 by luck, well before the weights do.
POLE = {"env_name": "CartPole-v1", "target_score": 40, "score_window": 2, "eval_episodes": 10}
POLE |= {"num_frames": 100_000, "num_processes": 4, "lr": 0.002, "log_interval": 7}
POLE |= UNSCALED


def checks(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("Check at")]


def test_the_weights_that_met_the_target_are_handed_over(tmp_path, capsys):
    run = train(tmp_path / "run", **POLE)
    *failed, passed = checks(capsys)
    assert failed and "meet target_score" in passed
    frames = rows(run)[-1]["frames"]
    assert result_of(run)["frames"] == frames and a2c.evaluate(run, 100)["mean"] > 36
    torch.testing.assert_close(saved(run, "agent")["model"], saved(run)["model"], rtol=0, atol=0)
    unchecked = POLE | {"target_score": None, "eval_episodes": 0, "num_frames": frames}
    assert_same_run(run, train(tmp_path / "unchecked", **unchecked))

    resumed = tmp_path / "resumed"
    for part in 0.3, 0.6, 2:
        train(resumed, **POLE | {"num_frames": int(part * frames)}, auto_resume=True)
    assert_same_run(run, resumed)
    assert result_of(resumed) == result_of(run)


def test_failed_checks_use_fresh_seeds_and_a_tenth_of_the_steps(tmp_path, capsys):
    stage = Staged(lambda env, action: 0, length=25)
    stage.train(tmp_path, target_score=25, score_window=8, num_frames=25_000, num_steps=25)
    made = checks(capsys)
    updates = [int(line.split(":")[0].split()[-1]) for line in made]
    assert updates == [2, 12, 24, 48, 96, 192]  # At first, as the run doubles.
    assert rows(tmp_path)[-1]["frames"] == 25_000
    seeds = stage.separate_seeds[: 10 * len(made)]
    assert len(set(seeds)) == len(seeds) and 25 * (len(seeds) - 10) <= 25_000 / 10


def test_luck_does_not_pass_a_noisy_game(tmp_path, capsys):
    """The true mean is 0, and four in ten samples of ten games average over the target."""

    def noise(env, action):
        return env.np_random.normal(0, 50)

    Staged(noise, noise, length=1).train(tmp_path, **TARGET, num_frames=8000, num_steps=25)
    made = checks(capsys)
    assert rows(tmp_path)[-1]["frames"] == 8000 and len(made) > 5
    assert any("vary too much" in line for line in made)


def test_a_signal_in_a_check_leaves_it_to_the_resume(tmp_path, capsys, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    Staged(lambda env, action: 1).train(tmp_path / "whole", **TARGET)
    interrupt = Staged(lambda env, action: stop_once() or 1)
    sent = []

    def stop_once():
        if not sent:
            sent.append(signal.raise_signal(signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        interrupt.train(run := tmp_path / "run", **TARGET)
    assert "Stopped by SIGINT" in capsys.readouterr().err and not (run / "result.json").exists()
    assert call("compare", run) == 0 and "is unfinished" in capsys.readouterr().out
    interrupt.train(run, **TARGET)
    assert_same_run(run, tmp_path / "whole")
    assert result_of(run) == result_of(tmp_path / "whole")


def test_a_met_target_stays_met_until_it_is_raised(tmp_path, capsys):
    stage = Staged(lambda env, action: 0.75)
    stage.train(tmp_path, target_score=3, score_window=8, num_frames=400)
    steps, frames = stage.separate_steps, rows(tmp_path)[-1]["frames"]
    stage.train(tmp_path)
    assert "has reached its target_score" in capsys.readouterr().err
    assert stage.separate_steps == steps and frames < 400
    assert call("compare", tmp_path, json=True) == 0
    assert json.loads(capsys.readouterr().out)[0]["steps_to_target"] == [frames]

    stage.train(tmp_path, target_score=4)  # Training's games meet this too.
    assert rows(tmp_path)[-1]["frames"] == 400
    assert call("compare", tmp_path, json=True) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])[0]["steps_to_target"] == [None]


def test_without_evaluation_training_alone_judges(tmp_path):
    stage = Staged(lambda env, action: 0)
    stage.train(tmp_path, **TARGET, eval_episodes=0)
    assert rows(tmp_path)[-1]["frames"] == 60 and not stage.separate_steps
    assert not (tmp_path / "result.json").exists()


@pytest.mark.parametrize("kind", ["vector", "same", "only one"])
def test_an_environment_that_cannot_be_made_again_is_judged_by_training(tmp_path, capsys, kind):
    one = gym.make("CartPole-v1")
    env, why = {
        "vector": (gym.make_vec("CartPole-v1", 1, "sync"), "vector environment"),
        "same": (lambda: one, "the same one"),
        "only one": (Rig, "the rig is busy"),
    }[kind]
    settings = {"num_processes": 1, "target_score": 3, "score_window": 12, "vec_env": "serial"}
    a2c.train(a2c.Config(log_dir=tmp_path, **settings), env)
    said = capsys.readouterr().err
    assert "alone judge the target" in said and why in said and "Reached target_score" in said
    assert rows(tmp_path)[-1]["episodes"] == 12 and len(result_of(tmp_path)["scores"]) == 10
