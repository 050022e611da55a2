"""A user's subclass of A2C or PPO is the algorithm, with its parent's settings and defaults."""

import os
import subprocess

import pytest

import a2c
from a2c.settings.config import saved_settings
from tests.running import COMMAND, assert_same_run, call, rows, same_weights, train

HERE = f"{__name__}:"
RUN = {"env_name": "CartPole-v1", "num_processes": 4, "num_steps": 8, "num_frames": 192}


class SameA2C(a2c.A2C):
    pass


class SamePPO(a2c.PPO):
    pass


class DoubleValueLoss(a2c.A2C):
    def value_loss(self, steps):
        return 2 * super().value_loss(steps)


class LogsAdvantages(a2c.PPO):
    def total_loss(self, steps):
        loss, terms = super().total_loss(steps)
        return loss, terms | {"largest_advantage": steps.advantages.max()}


class Misspelt(a2c.PPO):
    def policy_loss(self, steps):
        return steps.advantage.mean()


@pytest.mark.parametrize(("own", "parent"), [(SameA2C, "a2c"), (SamePPO, "ppo")])
def test_a_subclass_that_changes_nothing_trains_as_its_parent(tmp_path, own, parent):
    ours, theirs = (train(tmp_path / str(n), algo=x, **RUN) for n, x in enumerate([own, parent]))
    assert_same_run(ours, theirs)
    settings = saved_settings(a2c.load(theirs).config) | {"algo": HERE + own.__name__}
    assert saved_settings(a2c.load(ours).config) == settings


@pytest.mark.parametrize("more", [{}, {"replay_ratio": 2}], ids=str)
def test_a_changed_term_is_the_one_that_is_learnt_from(tmp_path, more):
    changed = train(tmp_path / "own", algo=DoubleValueLoss, value_loss_coef=0.5, **RUN | more)
    assert same_weights(changed, train(tmp_path / "double", value_loss_coef=1.0, **RUN | more))
    assert not same_weights(changed, train(tmp_path / "plain", value_loss_coef=0.5, **RUN | more))


def test_both_ppo_and_its_subclass_take_its_flags_and_a_subclass_of_a2c_does_not():
    for algo in ("ppo", HERE + "SamePPO"):
        assert a2c.resolve(a2c.Config(algo=algo, ppo_epoch=8, **RUN)).ppo_epoch == 8
    with pytest.raises(a2c.UsageError, match="ppo_epoch does nothing without algo='ppo'"):
        a2c.resolve(a2c.Config(algo=SameA2C, ppo_epoch=8, **RUN))


def test_it_logs_its_own_numbers_and_resumes_exactly(tmp_path):
    settings = RUN | {"algo": HERE + "LogsAdvantages"}
    whole = train(tmp_path / "whole", **settings)
    part = train(tmp_path / "part", **settings | {"num_frames": 96})
    assert call(resume=part, num_frames=192) == 0
    assert_same_run(whole, part)
    assert all("largest_advantage" in row for row in rows(whole))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"algo": Misspelt}, "Misspelt fails.*advantage.*test_own_algorithm.py, line"),
        ({"algo": "tests.own_parts:Plain"}, "not a subclass of a2c.A2C"),
        ({"algo": SameA2C, "replay_ratio": 1, "replay_method": "mac"}, "would ignore algo"),
        ({"algo": SamePPO, "replay_ratio": 1}, "cannot go with algo"),
    ],
    ids=["fault", "no algorithm", "mac", "replay"],
)
def test_a_class_that_cannot_work_is_refused_before_anything_starts(tmp_path, settings, words):
    with pytest.raises(a2c.UsageError, match=words):
        train(tmp_path / "run", **RUN | settings)
    assert not (tmp_path / "run").exists()


def test_its_agent_plays_without_the_class_and_a_strangers_resume_imports_nothing(tmp_path):
    (tmp_path / "mine.py").write_text("import a2c\nclass Mine(a2c.PPO): pass\n")

    def run(line, user):
        environment = os.environ | {"XDG_STATE_HOME": str(tmp_path / user)}
        words = [*COMMAND, *line.split()]
        return subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)

    flags = "--env-name CartPole-v1 --num-steps 64 --num-frames 64 --eval-episodes 0"
    assert run(f"--algo mine:Mine --log-dir run {flags}", "author").returncode == 0
    assert "--trust" in run("--resume run --num-frames 128", "stranger").stderr
    (tmp_path / "mine.py").unlink()
    assert a2c.evaluate(tmp_path / "run", 1)["mean"] > 0
