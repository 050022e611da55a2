"""A finished run chooses its agent by playing, and every command takes that one."""

import json
import shutil

import gymnasium as gym
import pytest
import torch
from stable_baselines3.common.monitor import Monitor

import a2c
from tests.policies import UNSCALED
from tests.running import TOY, call, rows, saved, train
from tests.test_evaluation.staged import Staged, result_of


def is_agent(agent, checkpoint):
    weights = agent.policy.state_dict()
    return all(torch.equal(weights[name], each) for name, each in checkpoint["model"].items())


@pytest.fixture(scope="module")
def collapsed_once(tmp_path_factory):
    """A run that learnt, and then was ruined by a huge learning rate. Also what `train` gave."""
    task = {"env_name": "CartPole-v1", "score_window": 20, **UNSCALED, "normalize_obs": True}
    run = train(tmp_path_factory.mktemp("collapsed"), **task, num_frames=12_000)
    ruin = {"lr": 1.0, "entropy_coef": 0, "num_frames": 16_000, "eval_episodes": 10}
    return run, a2c.train(a2c.Config(resume=run, **ruin))


@pytest.fixture
def collapsed(collapsed_once, tmp_path):
    return shutil.copytree(collapsed_once[0], tmp_path / "run")


def test_every_command_takes_the_better_agent(collapsed_once, collapsed, tmp_path, capsys):
    run, best, result = collapsed, saved(collapsed, "best"), result_of(collapsed)
    assert (result["frames"], result["run_frames"]) == (12_000, 16_000)
    assert rows(run)[-1]["mean_score"] < 15 < 30 < result["mean"]
    assert is_agent(collapsed_once[1], best) and not is_agent(collapsed_once[1], saved(run))
    assert is_agent(a2c.load(run), best) and is_agent(a2c.load(run / result["checkpoint"]), best)
    assert is_agent(a2c.train(a2c.Config(resume=run)), best)
    assert call("export", run, out=tmp_path / "a.pt") == 0
    assert is_agent(a2c.load(tmp_path / "a.pt"), best)
    start = train(tmp_path / "new", env_name="CartPole-v1", init_from=run, lr=0, num_frames=80)
    assert torch.equal(saved(start)["model"]["critic.weight"], best["model"]["critic.weight"])
    capsys.readouterr()
    assert call("eval", run, json=True) == 0
    scored = json.loads(capsys.readouterr().out)
    assert scored["mean"] > 30 and scored.keys() < result.keys()
    assert call("compare", run, json=True) == 0
    assert json.loads(capsys.readouterr().out)[0]["scores"] == [result["mean"]]


def test_a_resume_takes_the_newest_state_and_keeps_the_agent_in_the_running(collapsed):
    run, agent, seen = collapsed, saved(collapsed, "agent"), []

    def stop(row):
        seen.append((row["frames"], (run / "result.json").exists()))
        return False

    a2c.train(a2c.Config(resume=run, num_frames=20_000, log_interval=1), callback=stop)
    assert seen == [(16_080, False)] and is_agent(a2c.load(run), saved(run))
    (run / "checkpoints" / "best.pt").unlink()
    assert is_agent(a2c.train(a2c.Config(resume=run, num_frames=16_800)), agent)


@pytest.mark.parametrize("fault", ["damaged result", "damaged agent", "no result"])
def test_a_result_that_does_not_hold_is_not_used(collapsed, fault):
    run, result = collapsed, result_of(collapsed)
    if fault == "damaged result":
        (run / "result.json").write_text("[]")
    elif fault == "damaged agent":
        (run / result["checkpoint"]).write_bytes(b"")
    else:
        (run / "result.json").unlink()
    assert is_agent(a2c.load(run), saved(run))
    a2c.train(a2c.Config(resume=run))
    assert result_of(run) == result and is_agent(a2c.load(run), saved(run, "best"))


def test_the_score_comes_from_games_that_did_not_choose(tmp_path, capsys):
    stage = Staged(lambda env, action: env.seed % 1000, length=1)
    stage.train(tmp_path, num_frames=200, save_interval=3)
    last, best, reported = (stage.separate_seeds[first : first + 10] for first in (0, 10, 20))
    assert last == best and not set(last) & set(reported)
    result = result_of(tmp_path)
    assert result["scores"] == [seed % 1000 for seed in reported] and result["frames"] == 200
    assert f"mean score {result['mean']:.2f}" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "settings",
    [{"num_frames": 20}, {"num_frames": 80, "save_interval": 1}, {"max_time": 1e-9}],
    ids=["few games", "few for two candidates", "out of time"],
)
def test_a_short_run_stays_short(tmp_path, settings):
    stage = Staged(None)
    stage.train(tmp_path, **settings)
    assert not stage.separate_steps and not (tmp_path / "result.json").exists()


@pytest.mark.parametrize("reward", [lambda: 1 / 0, lambda: float("nan")], ids=["raises", "nan"])
def test_a_fault_in_the_closing_games_does_not_lose_the_run(tmp_path, capsys, reward):
    stage = Staged(lambda env, action: reward() if stage.separate_steps > 45 else 1)
    agent = stage.train(tmp_path, num_frames=400, save_interval=3)
    assert "the closing evaluation failed" in capsys.readouterr().err.splitlines()[-1]
    assert is_agent(agent, saved(tmp_path)) and not (tmp_path / "result.json").exists()


def test_games_that_never_end_are_cut_off_and_named_as_the_cause(tmp_path, monkeypatch, capsys):
    for module in "games", "closing":
        monkeypatch.setattr(f"a2c.evaluation.{module}.DEFAULT_CAP", 30)

    def endless(env, action):
        stage.length = None
        return 0

    (stage := Staged(endless)).train(tmp_path, num_frames=200)
    assert result_of(tmp_path)["cut_off"] == 10
    assert "cut off at 30 steps, and training's were not" in capsys.readouterr().err


def test_an_agent_far_below_its_training_games_gets_a_warning(tmp_path, capsys):
    Staged(lambda env, action: 0.9).train(tmp_path / "near", num_frames=200)
    assert "far below" not in capsys.readouterr().err
    Staged(lambda env, action: 0.1).train(tmp_path / "far", num_frames=200)
    said = capsys.readouterr().err
    assert "scores 0.40, far below the 4.00" in said and "policy got worse" in said


def test_evaluations_can_take_the_likeliest_action(tmp_path):
    task = {"env_name": TOY + "Tightrope-v0", "num_frames": 800, "lr": 0, "eval_interval": 5}
    for is_on in False, True:
        run = train(tmp_path / str(is_on), **task, eval_deterministic=is_on)
        stds = [row["std"] for row in (*rows(run, "evaluations.jsonl"), result_of(run))]
        assert any(stds) != is_on
    with pytest.raises(a2c.UsageError, match="eval_interval needs"):
        train(tmp_path / "none", **task, eval_episodes=0)


def test_compare_never_averages_agents_with_training_games(tmp_path, capsys):
    for seed in 1, 2, 3:
        settings = {"seed": seed, "num_frames": 200, "eval_episodes": 10 if seed < 3 else 0}
        Staged(lambda env, action: 2).train(tmp_path / str(seed), **settings)
    capsys.readouterr()
    assert call("compare", tmp_path, json=True) == 0
    printed = capsys.readouterr()
    assert [(g["settings"], g["scores"]) for g in json.loads(printed.out)] == [
        ({"scored_by": None}, [8, 8]),
        ({"scored_by": "training"}, [4]),
    ]
    assert "scored_by=training had none" in printed.err
    assert call("compare", tmp_path, json=True, at=200) == 0
    assert json.loads(capsys.readouterr().out)[0]["scores"] == [4, 4, 4]


@pytest.mark.slow
def test_a_sweep_skips_a_run_once_its_target_is_met_and_its_agent_is_scored(tmp_path, capsys):
    sweep = {"env_name": TOY + "Counter-v0", "target_score": 12, "log_dir": tmp_path}
    assert call("sweep", **sweep, index=1) == call("sweep", **sweep) == 0
    assert "Skipping 1 that are finished" in capsys.readouterr().err
    (tmp_path / "seed=1" / "result.json").unlink()
    assert call("sweep", **sweep) == 0
    assert "its agent has a mean score of 12" in capsys.readouterr().err


class OwnLog(gym.Wrapper):
    def __init__(self, env, path):
        super().__init__(env)
        self.file = open(path, "w")  # noqa: SIM115

    def reset(self, **arguments):
        print("a game", file=self.file, flush=True)
        return super().reset(**arguments)

    def close(self):
        self.file.close()


@pytest.mark.parametrize("wrapper", [Monitor, OwnLog])
def test_a_file_that_the_environment_writes_is_not_written_over(wrapper, tmp_path):
    path, run = tmp_path / "own.monitor.csv", tmp_path / "run"
    config = a2c.Config(num_processes=1, num_frames=1200, eval_episodes=2, log_dir=run)
    a2c.train(config, lambda: wrapper(gym.make("CartPole-v1"), str(path)))
    assert len(path.read_text("utf-8").splitlines()) > rows(run)[-1]["episodes"] > 10
    assert len(result_of(run)["scores"]) == 2


def test_a_finished_run_is_not_scored_in_other_games_than_its_own(tmp_path, capsys):
    run = train(tmp_path, env_name="CartPole-v1", num_frames=2000)
    assert call(resume=run, eval_episodes=2, max_episode_length=3) == 0
    assert "another --max-episode-length" in capsys.readouterr().err
    assert not (run / "result.json").exists()
    assert call(resume=run, eval_episodes=2) == 0 and min(result_of(run)["lengths"]) > 3


def test_checkpoints_from_before_wrappers_were_saved_get_no_false_score(tmp_path, capsys):
    wrapper = "gymnasium.wrappers:NormalizeObservation"
    run = train(tmp_path, env_name="CartPole-v1", env_wrapper=wrapper, num_frames=8000)
    for name in ("latest", "best"):
        content = saved(run, name) | {"wrappers": []}  # As the migration leaves it.
        del content["training"]["collector"]["wrappers"]
        torch.save(content, run / "checkpoints" / f"{name}.pt")
    assert call(resume=run, eval_episodes=2) == 0 and not (run / "result.json").exists()
    assert "holds no state for this environment's wrappers" in capsys.readouterr().err
    assert call(resume=run, eval_episodes=10, num_frames=12_000, lr=3.0, entropy_coef=0) == 0
    assert result_of(run)["frames"] <= 8000 and saved(run, "agent")["wrappers"]
