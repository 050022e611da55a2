"""--lr-schedule imitation: its rate, its cycles, and the snapshot that a stopped run hands over."""

import gymnasium as gym
import numpy as np
import pytest
import torch

import a2c
from a2c.archive import schedule
from a2c.archive.level import Level
from a2c.archive.schedule import ImitationSchedule
from a2c.errors import UsageError
from tests.parts import parts
from tests.running import assert_same_run, rows, saved, train
from tests.test_archive.playing import steps_of
from tests.test_archive.test_imitation import ENDLESS, ROPE, hand_over, success

LOCK_LENGTH, STAGE_LENGTH = 120, 6


class CombinationLock(gym.Wrapper):
    """Makes the safe action of each place arbitrary, and counts stages."""

    def __init__(self, env):
        super().__init__(env)
        generator = np.random.default_rng(0)
        self.code = generator.integers(2, size=LOCK_LENGTH)
        self.looks = generator.normal(size=(LOCK_LENGTH + 1, 16)).astype(np.float32)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (16,))

    def reset(self, **arguments):
        _, info = self.env.reset(**arguments)
        return self.looks[self.unwrapped.position], info

    def step(self, action):
        _, *ending, info = self.env.step(action ^ self.code[self.unwrapped.position])
        return self.looks[info["x"]], *ending, info | {"stages_cleared": info["x"] // STAGE_LENGTH}


LOCK = ROPE | {
    "env_kwargs": {"length": LOCK_LENGTH},
    "env_wrapper": [CombinationLock],
    "frontier_steps": 200,
    "self_imitation_coef": 1e5,
    "optimizer": "adam",
    "lr": 0.003,
    "lr_schedule": "imitation",
    "log_interval": 10,
}


def schedule_of(run):
    imitation = run.algorithm.objectives["self_imitation"]
    return ImitationSchedule(1.0, run.model, run.collector.archive, imitation)


def with_stages(run, actions):
    """Hands the archive a success that has not won, and has a stage for every two steps."""
    last = success(actions)
    for step in last.back():
        step.stages_cleared = step.length // 2
    level = run.collector.archive.levels[""] = Level(successes=[last], steps_due=100)
    return level


@torch.no_grad()
def choose_action_0(model, probability):
    model.actor.linear.weight.zero_()
    model.actor.linear.bias.copy_(torch.tensor([probability, 1 - probability]).log())


@pytest.mark.parametrize(
    ("length", "error", "factor"), [(60, 0.9, 1), (60, 0.125, 0.5), (4, 0.25, 0.5), (60, 0, 0.05)]
)
def test_the_rate_falls_with_the_wrong_actions_once_every_level_has_a_success(
    length, error, factor
):
    with parts(**ENDLESS) as run:
        rate = schedule_of(run)
        assert rate(0) == 1
        hand_over(run, last := success([0] * length))
        for step in last.back():
            step.error = error
        assert rate(0) == pytest.approx(factor)
        last.conflicts = length // 2
        assert rate(0) == 0.05
        run.collector.archive.levels["another"] = Level()
        assert rate(0) == 1
    assert rate.snapshot is None


@pytest.mark.parametrize("algo", ["a2c", "ppo"])
def test_a_run_lowers_its_rate_as_it_learns_a_success_and_resumes_exactly(algo, tmp_path):
    settings = ROPE | {"env_kwargs": {"length": 4}, "lr_schedule": "imitation", "log_interval": 1}
    settings |= {"algo": algo, "num_steps": 5, "compile": False}
    whole = train(tmp_path / "whole", num_frames=600, **settings, lr=0.003)
    train(tmp_path / "parts", num_frames=300, **settings, lr=0.003)
    assert_same_run(whole, train(tmp_path / "parts", num_frames=600, resume=tmp_path / "parts"))
    rates = [row["lr"] for row in rows(whole)]
    assert rates[0] == 0.003 and min(rates) < 0.001  # Each slip raises it again.
    with pytest.raises(UsageError, match="needs self_imitation_coef"):
        a2c.resolve(a2c.Config(**settings | {"self_imitation_coef": 0.0}))


def test_a_cycle_imitates_the_stages_from_before_it_at_a_rate_that_falls_linearly():
    with parts(**ENDLESS) as run:
        choose_action_0(run.model, 0.001)
        rate, imitation = schedule_of(run), run.algorithm.objectives["self_imitation"]
        with_stages(run, [0] * 4)
        rates = [rate(0)]
        steps = steps_of(with_stages(run, [0] * 10).successes[0])
        rates += [rate(0) for _ in range(199)]
        assert imitation.successes == [steps[3]]
        assert rate(0) > 0.99 and imitation.successes == [steps[9]]
    assert rates == pytest.approx([max(n / 200, 0.05) for n in range(200, 0, -1)], abs=1e-3)


def test_the_snapshot_is_sharper_and_no_worse_weights_replace_it():
    with parts(**ENDLESS) as run:
        rate = schedule_of(run)
        with_stages(run, [0, 0, 0, 1])
        for probability in (0.8, 0.6):
            choose_action_0(run.model, probability)
            for _ in range(50):
                rate(0)
    assert rate.state_dict()["snapshot_stages"] == 1
    odds = rate.snapshot["actor.linear.bias"].softmax(0)
    assert odds[0] / odds[1] == pytest.approx(4.0**8, rel=1e-3)


@pytest.mark.parametrize(
    ("actions", "updates_of_waiting"),
    [([0] * 10, 20), ([0] * 8 + [1, 1], 20), ([0] * 6 + [1] * 4, 200)],
)
def test_the_search_waits_for_the_snapshot_but_for_only_one_cycle(actions, updates_of_waiting):
    with parts(**ENDLESS) as run:
        choose_action_0(run.model, 0.9)
        rate, level, waits = schedule_of(run), with_stages(run, actions), []
        for _ in range(300):
            level.steps_due = 100
            rate(0)
            waits.append(level.steps_due == 0)
    assert waits == [True] * updates_of_waiting + [False] * (300 - updates_of_waiting)


class StopsAt(a2c.Callback):
    def __init__(self, frames):
        self.frames = frames

    def on_log(self, row):
        if row["frames"] >= self.frames:
            self.stop()


def stages_found(run):
    archive = saved(run)["training"]["collector"]["archive"]
    return archive["steps"]["stages_cleared"][archive["levels"][""]["successes"][0]]


def test_a_stopped_runs_agent_clears_half_of_the_stages_and_it_resumes_exactly(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(schedule, "MIN_CYCLE_UPDATES", 100)
    settings = LOCK | {"num_frames": 9000, "no_cuda": True, "eval_episodes": 0}
    run, found = tmp_path / "parts", []
    config = a2c.Config(**settings, log_dir=run)
    for frames in range(1500, 9001, 1500):
        agent = a2c.train(config, callback=StopsAt(frames))
        config = a2c.Config(resume=run)
        found.append(stages_found(run))
        for each in (agent, run):
            assert a2c.evaluate(each, 3)["mean"] // STAGE_LENGTH >= found[-1] / 2
    assert found[0] < found[2] and found[-1] == LOCK_LENGTH // STAGE_LENGTH

    whole = train(tmp_path / "whole", **settings)
    assert_same_run(whole, run)
    newest, again = (saved(each)["training"]["newest_weights"] for each in (whole, run))
    assert all(torch.equal(newest[name], again[name]) for name in newest)


def test_evaluations_play_the_snapshot_and_leave_training_as_it_was(tmp_path):
    settings = LOCK | {"num_frames": 3000}
    run = train(tmp_path / "with", **settings, eval_interval=100, eval_episodes=5)
    assert_same_run(train(tmp_path / "without", **settings), run)
    learnt = saved(run)["training"]["schedule"]["snapshot_stages"]
    assert learnt > 1 and min(rows(run, "evaluations.jsonl")[-1]["scores"]) >= learnt * STAGE_LENGTH


def test_the_snapshot_counts_a_levels_stages_once_however_many_successes_are_imitated():
    with parts(**ENDLESS, imitated_successes=4) as run:
        choose_action_0(run.model, 0.9)
        rate, level = schedule_of(run), with_stages(run, [0] * 4)
        other = with_stages(run, [0] * 4).successes
        run.collector.archive.levels[""].successes = level.successes + other
        for _ in range(50):
            rate(0)
    assert rate.state_dict()["snapshot_stages"] == 2


class WithExtraState(torch.nn.Module):
    def __init__(self, space):
        super().__init__()
        self.linear = torch.nn.Linear(space.shape[0], 64)

    def forward(self, observations):
        return self.linear(observations).relu()

    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        pass


class SavesWhatWasScored(a2c.Callback):
    def __init__(self, file):
        self.file = file

    def on_evaluation(self, result):
        self.agent.save(self.file)


def test_a_callback_saves_the_snapshot_that_was_scored(tmp_path):
    settings = LOCK | {"num_frames": 1500, "eval_interval": 150, "eval_episodes": 2}
    config = a2c.Config(**settings, no_cuda=True, log_dir=tmp_path / "run")
    a2c.train(config, network=WithExtraState, callback=SavesWhatWasScored(tmp_path / "agent.pt"))
    last, bias = saved(tmp_path / "run"), "actor.linear.bias"
    assert not torch.equal(last["model"][bias], last["training"]["newest_weights"][bias])
    assert torch.equal(torch.load(tmp_path / "agent.pt")["model"][bias], last["model"][bias])


def test_a_resume_with_another_schedule_keeps_the_snapshot(tmp_path):
    run = train(tmp_path, **LOCK, num_frames=1500)
    snapshot = (run / "checkpoints" / "latest.pt").read_bytes()
    train(run, resume=run, lr_schedule="inverse", num_frames=1510)
    assert (run / "checkpoints" / "latest-update-150.pt").read_bytes() == snapshot


def test_a_branch_with_another_schedule_leaves_the_snapshot_in_its_source(tmp_path):
    source = train(tmp_path / "source", **LOCK, num_frames=1500)
    snapshot = (source / "checkpoints" / "latest.pt").read_bytes()
    branch = train(tmp_path / "branch", resume=source, lr_schedule="inverse", num_frames=1510)
    assert rows(branch)[-1]["frames"] == 1510
    assert (source / "checkpoints" / "latest.pt").read_bytes() == snapshot
