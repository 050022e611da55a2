"""What real runs record beside config.json, and how `compare` groups them by it."""

import json
import shutil
from contextlib import closing
from functools import partial

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

import a2c
from a2c.envs.wrappers import describe
from a2c.runs.folder import RunFolder
from a2c.runs.history import Change, read_history
from tests.own_parts import Plain
from tests.run_logs import write_run
from tests.running import ROOT, TOY, call, train

SMALL = {"num_processes": 2, "num_frames": 100, "no_cuda": True}
TASK = SMALL | {"env_name": TOY + "Counter-v0"}


@pytest.fixture
def groups(capsys):
    """Returns the settings of each group, by its seeds."""

    def compare(*folders):
        capsys.readouterr()
        assert call("compare", *folders, json=True, metric="entropy") == 0
        return {tuple(g["seeds"]): g["settings"] for g in json.loads(capsys.readouterr().out)}

    return compare


def test_a_setting_that_a_resume_changed_separates_runs(tmp_path, groups):
    for seed, lr in {1: 0.1, 2: 0.1, 3: 0.2}.items():
        run = train(tmp_path / str(seed), seed=seed, lr=lr, **TASK | {"num_frames": 50})
        assert call(resume=run, lr=0.2, num_frames=100, log_interval=seed) == 0
    train(tmp_path / "4", seed=4, lr=0.2, **TASK)
    assert groups(tmp_path) == {
        (1, 2): {"before_resume": "lr=0.1 until 50"},
        (3, 4): {"before_resume": None},
    }
    assert call(config=tmp_path / "1" / "config.json", log_dir=tmp_path / "again", seed=5) == 0
    assert (3, 4, 5) in groups(tmp_path) and not (tmp_path / "again" / "history.json").exists()


def test_a_linear_schedule_that_a_resume_stretched_is_another_schedule(tmp_path, groups):
    linear = TASK | {"lr_schedule": "linear"}
    assert call(resume=train(tmp_path / "1", **linear | {"num_frames": 50}), num_frames=100) == 0
    train(tmp_path / "2", seed=2, **linear)
    assert groups(tmp_path)[1,] == {"before_resume": "num_frames=50 until 50"}


@pytest.mark.parametrize(("schedule", "count"), [("inverse", 1), ("linear", 2), ("imitation", 1)])
def test_longer_runs_share_a_curve_unless_the_schedule_may_stretch(
    tmp_path, capsys, schedule, count
):
    write_run(tmp_path / "short", [0, 1], seed=1, lr_schedule=schedule)
    write_run(tmp_path / "long", [0, 1, 2], seed=2, lr_schedule=schedule)
    assert call("compare", tmp_path, json=True, at=100) == 0
    assert len(json.loads(capsys.readouterr().out)) == count


def test_a_second_resume_at_one_step_replaces_the_first_ones_change(tmp_path):
    run = train(tmp_path / "run", lr=0.1, **TASK)
    assert call(resume=run, lr=0.2, log_dir=tmp_path / "a") == 0
    assert read_history(RunFolder(tmp_path / "a")).earlier == (Change(100, {"lr": 0.1}),)
    assert call(resume=tmp_path / "a", lr=0.3, log_dir=tmp_path / "b") == 0
    assert read_history(RunFolder(tmp_path / "b")).earlier == (Change(100, {"lr": 0.1}),)
    assert call(resume=tmp_path / "b", lr=0.1, log_dir=tmp_path / "c") == 0
    assert read_history(RunFolder(tmp_path / "c")).earlier == ()


def test_a_released_run_and_a_new_seed_with_the_same_past_form_one_group(tmp_path, groups):
    """The released run started from another run's agent, and a resume then changed its rate."""
    released = ROOT / "tests" / "fixtures" / "4a6d090"
    old = released / "branch"
    history = read_history(RunFolder(old))
    assert history.earlier == (Change(310, {"lr": 7e-4}),)
    final = json.loads((old / "config.json").read_text("utf-8"))
    new = {"seed": 9, "init_from": released / "constant", "log_dir": tmp_path, "trust": True}
    assert call(config=old / "config.json", lr=7e-4, num_frames=310, **new) == 0
    assert call(resume=tmp_path, lr=final["lr"], num_frames=final["num_frames"], trust=True) == 0
    assert groups(old, tmp_path) == {(final["seed"], 9): {}}


def test_a_setting_that_a_record_lacks_splits_no_group(tmp_path, groups):
    """This is how a release that adds a setting finds the records of the releases before it."""
    parent = train(tmp_path / "parent", **TASK)
    for seed in 1, 2:
        run = train(tmp_path / "tuned" / str(seed), seed=seed, init_from=parent, **TASK)
    config, history = (
        json.loads((run / f).read_text("utf-8")) for f in ("config.json", "history.json")
    )
    del config["weight_decay"], history["init_from"]["settings"]["weight_decay"]
    (run / "config.json").write_text(json.dumps(config))
    (run / "history.json").write_text(json.dumps(history))
    assert groups(tmp_path / "tuned") == {(1, 2): {}}


def test_the_history_follows_the_checkpoint(tmp_path, groups):
    plain = train(tmp_path / "plain", seed=2, lr=0.1, **TASK | {"num_frames": 150})
    run = train(tmp_path / "run", lr=0.1, **TASK | {"num_frames": 50})
    early = shutil.copy(run / "checkpoints" / "latest.pt", run / "checkpoints" / "early.pt")
    assert call(resume=run, num_frames=100) == call(resume=run, lr=0.2, num_frames=120) == 0
    assert call(resume=run, lr=0.1, num_frames=150, log_dir=tmp_path / "late") == 0
    changes = groups(plain, tmp_path / "late")[1,]
    assert changes == {"before_resume": "lr=0.1 until 100; lr=0.2 until 120"}
    assert call(resume=early, num_frames=150, log_dir=tmp_path / "early") == 0
    assert groups(plain, tmp_path / "early") == {(1, 2): {}}


def test_a_damaged_history_stops_no_resume(tmp_path, capsys):
    (train(tmp_path, **TASK) / "history.json").write_text("{")
    assert call(resume=tmp_path, num_frames=200) == 0
    assert "history.json is damaged" in capsys.readouterr().err


def test_runs_are_grouped_by_their_sources_even_after_those_are_gone(tmp_path, groups):
    for seed, lr in {1: 0.1, 2: 0.1, 3: 0.2}.items():
        source = train(tmp_path / "first" / str(seed), seed=seed, lr=lr, **TASK)
        train(tmp_path / "tuned" / str(seed), seed=seed, init_from=source, **TASK)
    shutil.rmtree(tmp_path / "first")
    paths = {seeds: each["init_from"].split(" #")[0] for seeds, each in groups(tmp_path).items()}
    assert paths == {(1, 2): str(tmp_path / "first" / "1"), (3,): str(source)}
    train(source, seed=3, lr=0.3, **TASK)  # Another agent under the same name.
    train(tmp_path / "tuned" / "4", seed=4, init_from=source, **TASK)
    found = groups(tmp_path / "tuned")
    assert found[3,] != found[4,]


def test_a_repeated_seed_splits_runs_by_the_agent_that_they_started_from(tmp_path, capsys):
    for parent in 1, 2:
        source = train(tmp_path / str(parent), seed=parent, **TASK)
        for seed in 1, 2:
            train(tmp_path / "tuned" / f"{parent}-{seed}", seed=seed, init_from=source, **TASK)
    capsys.readouterr()
    assert call("compare", tmp_path / "tuned", json=True, metric="entropy") == 0
    found = json.loads(capsys.readouterr().out)
    assert [(g["settings"]["init_from"].split(" #")[0], g["seeds"]) for g in found] == [
        (str(tmp_path / parent), [1, 2]) for parent in "12"
    ]


class Pole(CartPoleEnv):
    def __init__(self, gravity=9.8, seed=0, api_key="hidden"):
        super().__init__()
        self.gravity, self.seed, self.api_key = gravity, seed, api_key


KEY = "api_key=#86d3147e"


class Ranked(CartPoleEnv):
    def __init__(self, rank=0):
        super().__init__()
        self.rank = rank


def test_an_argument_of_any_name_tells_environments_apart():
    assert describe(Ranked()) != describe(Ranked(rank=5))


def test_a_resume_with_another_class_keeps_the_run_apart(tmp_path, groups):
    class Other(Plain):
        pass

    train(tmp_path / "1", seed=1, **TASK, network=Other)
    train(tmp_path / "2", seed=2, **TASK | {"num_frames": 50}, network=Plain)
    train(tmp_path / "2", resume=tmp_path / "2", num_frames=TASK["num_frames"], network=Other)
    assert sorted(groups(tmp_path)) == [(1,), (2,)]


def test_environments_from_python_are_told_apart(tmp_path, groups):
    def run(seed, env, **settings):
        a2c.train(a2c.Config(log_dir=tmp_path / str(seed), seed=seed, **SMALL | settings), env)

    run(1, lambda: Pole(seed=1))
    run(2, partial(Pole, seed=2))
    run(3, lambda: Pole(gravity=1))
    run(4, lambda: gym.make("CartPole-v1"))
    run(5, lambda: Pole(gravity=1), num_frames=50)
    run(5, Pole, auto_resume=True)
    found = groups(tmp_path)
    assert sorted(found) == [(1, 2), (3,), (4,), (5,)]
    assert found[3,]["python_env"].startswith(
        f"Pole({KEY}, gravity=1, sutton_barto_reward=false) #"
    )
    assert found[5,]["before_resume"].startswith(f"python_env=Pole({KEY}, gravity=1,")
    assert "hidden" not in (tmp_path / "1" / "history.json").read_text("utf-8")


def test_a_description_has_the_arguments_the_wrappers_and_the_vector():
    def pole(**kwargs):
        return partial(gym.make, "CartPole-v1", **kwargs)

    makers = [
        pole(),
        pole(sutton_barto_reward=True),
        pole(max_episode_steps=9),
        lambda: gym.wrappers.ClipReward(pole()(), max_reward=0.5),
        lambda: gym.wrappers.ClipReward(pole()(), max_reward=0.1),
        lambda: gym.vector.SyncVectorEnv([Pole]),
        lambda: DummyVecEnv([partial(Pole, gravity=1)]),
        lambda: VecNormalize(DummyVecEnv([Pole])),
        lambda: gym.make_vec("CartPole-v1", 2),
    ]
    descriptions = [describe(make()) for make in makers]
    assert len(set(descriptions)) == len(makers)
    assert descriptions == [describe(make()) for make in makers]
    assert describe(pole(render_mode="rgb_array")()) == descriptions[0]


@pytest.mark.slow
@pytest.mark.parametrize("vector", [SubprocVecEnv, gym.vector.AsyncVectorEnv])
def test_an_environment_in_another_process_gives_its_name(vector):
    with closing(vector([partial(gym.make, "Acrobot-v1")])) as envs:
        assert "Acrobot-v1" in describe(envs)


def test_runs_from_two_agents_of_one_seed_are_kept_apart(tmp_path, groups):
    parent = train(tmp_path / "parent", **TASK)
    train(tmp_path / "runs" / "early", init_from=parent, seed=1, **TASK)
    assert call(resume=parent, num_frames=200) == call(resume=parent, num_frames=100) == 0
    for seed in (2, 3):
        train(tmp_path / "runs" / str(seed), init_from=parent, seed=seed, **TASK)
    assert groups(tmp_path / "runs").keys() == {(1,), (2, 3)}


@pytest.mark.parametrize(
    ("settings", "written_out"),
    [
        ({"rank_reg_type": "maxdividemin"}, {"rank_reg_coef": 1e-6}),
        ({"algo": "ppo", "recurrent_policy": True, "num_steps": 5}, {"num_mini_batch": 2}),
    ],
    ids=str,
)
def test_a_value_that_is_written_out_splits_no_group(tmp_path, groups, settings, written_out):
    train(tmp_path / "1", seed=1, **TASK | settings)
    train(tmp_path / "2", seed=2, **TASK | settings | written_out)
    assert groups(tmp_path).keys() == {(1, 2)}
