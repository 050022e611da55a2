import json
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import a2c
from a2c import UsageError
from a2c.rollouts import action_log
from tests.action_envs import ACTING
from tests.own_parts import OWN
from tests.platforms import NEEDS_RETRO
from tests.policies import MAC
from tests.running import TOY, assert_same_run, call, games, rows, same_weights, saved, train

CARTPOLE = {"env_name": "CartPole-v1", "num_processes": 4, "num_frames": 1000}
SMALL_ATARI = {"num_processes": 2, "num_steps": 25, "num_frames": 900, "hidden_size": 32}
SMALL_CONSOLE = {"num_processes": 2, "num_steps": 4, "num_frames": 96, "hidden_size": 16}
SMALL_CONSOLE |= {"frame_size": 36, "vec_env": "serial"}

# Every feature with a state of its own belongs in this table.
RUNS = {
    "defaults": CARTPOLE,
    "adam, linear": CARTPOLE | {"optimizer": "adam", "lr_schedule": "linear", "score_window": 5},
    "rmsprop-tf, gae, stack": CARTPOLE
    | {"optimizer": "rmsprop-tf", "gae_lambda": 0.9, "num_stack": 3},
    "lstm, time limit": CARTPOLE | {"recurrent_policy": True, "max_episode_length": 12},
    "normalisers": CARTPOLE | {"normalize_obs": True, "normalize_rewards": True},
    "wrapper": CARTPOLE | {"env_wrapper": "gymnasium.wrappers:TimeAwareObservation"},
    "continuous": CARTPOLE | {"env_name": "Pendulum-v1", "max_episode_length": 60},
    "masks": CARTPOLE | {"env_name": "Taxi-v4", "max_episode_length": 60},
    "mixed actions, mask in the observation, turbo": CARTPOLE
    | {"env_name": ACTING + "Crane-v0", "preset": "turbo", "replay_ratio": 1, "num_frames": 400},
    "sticky atari": SMALL_ATARI | {"env_name": "ALE/Breakout-v5"},
    "fast preset": SMALL_ATARI | {"env_name": "BreakoutNoFrameskip-v4", "preset": "fast"},
    "turbo on atari": SMALL_ATARI | {"env_name": "ALE/Breakout-v5", "preset": "turbo"},
    "mario": SMALL_CONSOLE | {"world": 1, "max_episode_length": 25},
    "mario on retro, lstm": SMALL_CONSOLE
    | {"preset": "a3c-mario", "mario_emulator": "retro", "max_episode_length": 25},
    "noisy mario": SMALL_CONSOLE
    | {"world": 1, "max_episode_length": 25, "sticky_actions": 0.25, "noop_max": 30},
    "turbo on noisy mario": SMALL_CONSOLE
    | {"world": 1, "preset": "turbo", "sticky_actions": 0.25, "noop_max": 30}
    | {"num_steps": 30, "num_frames": 600, "replay_ratio": 1, "replay_size": 300},
    "retro": SMALL_CONSOLE
    | {"env_name": "Airstriker-Genesis", "max_episode_length": 25, "sticky_actions": 0.25},
    "frontier": CARTPOLE | {"env_name": TOY + "Tightrope-v0", "frontier_steps": 30},
    "self-imitation, maze": CARTPOLE
    | {"env_name": TOY + "Tightrope-v0", "env_kwargs": {"slip": "dead_end"}}
    | {"frontier_steps": 30, "self_imitation_coef": 1.0, "num_stack": 2},
    "curiosity, lstm": CARTPOLE | {"curiosity": True, "recurrent_policy": True},
    "rank": CARTPOLE | {"rank_reg_type": "maxdividemin", "save_sigmas": True},
    "kfac": CARTPOLE | {"preset": "acktr", "num_steps": 5},
    "epsilon": CARTPOLE | {"epsilon": 0.2},
    "evaluation": CARTPOLE | {"eval_interval": 8, "eval_episodes": 2},
    "frozen encoder": CARTPOLE | {"env_name": TOY + "BrightSide-v0", "encoder_from": "encoder.pt"},
    "replay": CARTPOLE | {"replay_ratio": 1.5, "replay_size": 130, "num_stack": 2},
    "replay, masks, own parts": CARTPOLE
    | {"env_name": "Taxi-v4", "max_episode_length": 60, "replay_ratio": 1, "normalize_obs": True}
    | {"network": OWN + "Noisy", "objective": OWN + "NoisyPredictor", "replay_size": 400},
    "turbo": CARTPOLE | {"preset": "turbo", "replay_ratio": 3, "replay_size": 130},
    "mac": CARTPOLE | MAC | {"optimizer": "adam", "weight_decay": 0.1, "num_stack": 2},
    "turbo, continuous, time limit": CARTPOLE
    | {"env_name": "Pendulum-v1", "preset": "turbo", "max_episode_length": 9, "replay_size": 300},
    "expert": CARTPOLE
    | {"env_name": ACTING + "Crane-v0", "expert": ACTING + "lift", "imitation_steps": 800}
    | {"num_stack": 2},
    "overlap": CARTPOLE | {"overlap": True, "recurrent_policy": True, "normalize_obs": True},
    "ppo": CARTPOLE | {"algo": "ppo", "num_steps": 10, "num_mini_batch": 2, "ppo_epoch": 2},
    "ppo, lstm, objective": CARTPOLE
    | {"algo": "ppo", "num_steps": 10, "num_mini_batch": 2, "ppo_epoch": 1}
    | {"recurrent_policy": True, "objective": OWN + "NoisyPredictor"},
    "dropout, batch norm, target network": CARTPOLE
    | {"network": OWN + "Noisy", "objective": OWN + "NoisyPredictor", "optimizer": "soap"}
    | {"eval_interval": 8, "eval_episodes": 2},
    "own network, frozen encoder": CARTPOLE
    | {"env_name": TOY + "BrightSide-v0", "encoder_from": "encoder.pt", "network": OWN + "Plain"},
}


def resume(run, **settings):
    a2c.train(a2c.Config(resume=run, **settings))


ON_RETRO = {"mario on retro, lstm", "turbo on noisy mario", "retro"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[NEEDS_RETRO] * (name in ON_RETRO)) for name in RUNS]
)
def test_a_resumed_run_equals_an_unbroken_one(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if encoder := RUNS[name].get("encoder_from"):
        call("pretrain-encoder", env_name=RUNS[name]["env_name"], out=encoder, num_frames=50)
    unbroken = train(tmp_path / "unbroken", **RUNS[name], log_interval=4)
    total = rows(unbroken)[-1]["update"]
    stops = {1, total // 3, total - 3}
    monkeypatch.setattr(
        "a2c.metrics.timing.Progress.out_of_time",
        lambda self: self.launch_updates and self.update in stops,
    )
    broken = train(tmp_path / "broken", **RUNS[name], log_interval=4)
    for stop in sorted(stops):
        assert rows(broken)[-1]["update"] == stop
        resume(broken)
    assert games(unbroken) and "fresh episodes" not in capsys.readouterr().err
    assert_same_run(unbroken, broken)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), **CARTPOLE)


@pytest.fixture
def half(tmp_path):
    return train(tmp_path / "demi été", **CARTPOLE | {"num_frames": 500})


def test_more_frames_extend_a_finished_run_on_any_back_end(unbroken, half):
    resume(half, num_frames=1000, num_workers=3)
    assert_same_run(unbroken, half)
    seconds = [row["seconds"] for row in rows(half)]
    assert seconds == sorted(seconds)
    steps = [event.step for event in EventAccumulator(str(half)).Reload().Scalars("entropy")]
    assert steps == [row["frames"] for row in rows(unbroken)]


def test_a_finished_run_is_left_as_it_is(half, capsys):
    before = rows(half), (half / "checkpoints/latest.pt").read_bytes()
    resume(half)
    assert "has reached its num_frames" in capsys.readouterr().err
    assert before == (rows(half), (half / "checkpoints/latest.pt").read_bytes())


@pytest.mark.parametrize("tear", ["append", "cut"])
def test_a_torn_last_line_is_mended(unbroken, tmp_path, tear):
    run = train(tmp_path, **CARTPOLE | {"num_frames": 400})
    for log in (run / "progress.jsonl", run / "monitor.csv"):
        text = log.read_text("utf-8")
        log.write_text(text + text[-9:-4] if tear == "append" else text[:-6])
    resume(run, num_frames=1000)
    assert_same_run(unbroken, run)


def test_another_log_dir_takes_the_history_and_leaves_the_old_run(unbroken, half, tmp_path):
    before = rows(half)
    resume(half / "checkpoints" / "latest.pt", num_frames=1000, log_dir=tmp_path / "fork")
    assert_same_run(unbroken, tmp_path / "fork")
    assert rows(half) == before


def test_a_checkpoint_resumes_alone(unbroken, half, tmp_path):
    alone = shutil.move(half / "checkpoints" / "latest.pt", tmp_path / "alone.pt")
    resume(alone, num_frames=1000, log_dir=tmp_path / "new")
    assert same_weights(unbroken, tmp_path / "new")
    assert rows(tmp_path / "new")[0]["update"] == 30
    assert games(tmp_path / "new") == games(unbroken)[len(games(half)) :]


def test_a_run_without_its_checkpoints_is_not_overwritten(half):
    shutil.rmtree(half / "checkpoints")
    with pytest.raises(UsageError, match="no checkpoint"):
        train(half, auto_resume=True, **CARTPOLE)


def test_auto_resume_starts_then_continues(unbroken, tmp_path):
    for frames in (300, 1000, 1000):
        train(tmp_path, auto_resume=True, **CARTPOLE | {"num_frames": frames})
    assert_same_run(unbroken, tmp_path)


def test_a_run_killed_before_its_first_checkpoint_starts_again(unbroken, tmp_path):
    shutil.copy(unbroken / "config.json", tmp_path)
    resume(tmp_path)
    assert_same_run(unbroken, tmp_path)


@pytest.mark.parametrize(
    ("env", "change", "reason"),
    [
        ("Counter-v0", {"num_processes": 3}, "num_processes changed"),
        ("Unseeded-v0", {}, "does not repeat itself"),
        ("UnseededMasked-v0", {}, "does not repeat itself"),
        ("Endless-v0", {}, "too long to rebuild"),
    ],
)
def test_fresh_episodes_are_announced(env, change, reason, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(action_log, "MAX_STEPS", 20 if env == "Endless-v0" else 1000)
    train(tmp_path, env_name=TOY + env, num_processes=2, num_frames=300, normalize_rewards=True)
    resume(tmp_path, num_frames=600, **change)
    notes = capsys.readouterr().err
    assert "Starting fresh episodes" in notes and reason in notes
    assert rows(tmp_path)[-1]["frames"] == 600


@pytest.mark.parametrize(
    "change",
    [
        {"lr": 0.01},
        {"lr_schedule": "linear"},
        {"alpha": 0.5},
        {"eps": 0.1},
        {"gamma": 0.5},
        {"gae_lambda": 0.5},
        {"entropy_coef": 0.5},
        {"value_loss_coef": 0.1},
        {"max_grad_norm": 0.01},
        {"num_steps": 7},
        {"max_episode_length": 5},
    ],
    ids=str,
)
def test_a_changed_setting_takes_effect(unbroken, half, change):
    resume(half, num_frames=1000, **change)
    assert not same_weights(unbroken, half)
    assert json.loads((half / "config.json").read_text("utf-8")).items() >= change.items()


@pytest.mark.parametrize(
    "change",
    [{"env_name": "Acrobot-v1"}, {"seed": 2}, {"hidden_size": 8}, {"optimizer": "adam"}],
    ids=str,
)
def test_a_setting_that_cannot_change_is_refused(half, change):
    (name,) = change
    with pytest.raises(UsageError, match=f"{name}.* cannot continue"):
        resume(half, num_frames=1000, **change)


def test_init_from_takes_the_weights_alone(half, tmp_path):
    run = train(tmp_path / "new", init_from=half, **CARTPOLE, lr=0, optimizer="adam", seed=9)
    assert rows(run)[0]["update"] == 1
    now, then = saved(run)["model"], saved(half)["model"]
    assert now["normaliser.count"] > then["normaliser.count"]  # Its statistics go on from there.
    assert all(now[name].equal(then[name]) for name in then if not name.startswith("normaliser."))


def test_a_wrapper_whose_rewards_do_not_repeat_is_noticed(tmp_path, capsys):
    settings = SMALL_ATARI | {"num_frames": 100, "max_episode_length": 30, "vec_env": "serial"}
    resume(train(tmp_path, **settings, env_wrapper=TOY + "Fading"), num_frames=150)
    assert "with its wrappers, does not repeat itself" in capsys.readouterr().err


def test_evaluation_that_begins_at_a_resume_chooses_best(half):
    resume(half, num_frames=1000, eval_interval=30, eval_episodes=2, max_episode_length=3)
    assert saved(half, "best")["training"]["best_score"] == 3
    resume(half, num_frames=1100, eval_interval=None)


def test_a_checkpoint_named_from_its_own_folder_continues_there(unbroken, half, monkeypatch):
    monkeypatch.chdir(half / "checkpoints")
    resume("latest.pt", num_frames=1000)
    assert_same_run(unbroken, half)
