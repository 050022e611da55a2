"""Run folders that released commits wrote in mid-game, beside what they made of them next."""

import json
import shutil
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch

import a2c
import tests.action_envs
import tests.ordinary_envs
import tests.toy_envs
from a2c.envs.wrappers import describe
from a2c.migrations import migrate_checkpoint
from a2c.networks.normalizers import RewardNormalizer
from a2c.runs.folder import RunFolder
from a2c.runs.history import read_history
from tests.parts import alone
from tests.policies import UNSCALED
from tests.running import ROOT, call, flags, rows, saved

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = ("b67b843", "0572a1d", "4a6d090")
FOLDERS = [folder for release in RELEASES for folder in sorted(FIXTURES.glob(f"{release}/*"))]
WITH_FRONTIER = FIXTURES / "0572a1d" / "successes"
each_folder = pytest.mark.parametrize("folder", FOLDERS, ids=lambda f: f"{f.parent.name}/{f.name}")


def expected(folder, key):
    return json.loads((folder / "expected.json").read_text("utf-8"))[key]


@each_folder
def test_it_scores_as_it_did(folder, capsys):
    assert call("eval", folder, json=True, episodes=2, max_episode_length=200) == 0
    scores = json.loads(capsys.readouterr().out)["scores"]
    assert scores == pytest.approx(expected(folder, "scores"), rel=1e-2)


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("4a6d090/*")), ids=lambda f: f.name)
def test_it_values_its_first_observation_as_it_did(folder):
    agent = a2c.load(folder)
    observation, _ = gym.make(agent.config.env_name, **agent.config.env_kwargs).reset(seed=0)
    assert agent.value(observation) == pytest.approx(expected(folder, "first_value"), abs=1e-5)


def test_a_resume_writes_todays_format_and_leaves_the_history_whole(tmp_path):
    run = shutil.copytree(FIXTURES / "4a6d090" / "branch", tmp_path / "run")
    (first_leg,) = read_history(RunFolder(run)).earlier
    assert saved(run)["format_version"] == 1 and call(resume=run, lr=0.01, num_frames=500) == 0
    files = (
        json.loads((run / name).read_text("utf-8")) for name in ("config.json", "history.json")
    )
    assert [each["format_version"] for each in (saved(run), *files)] == [2, 2, 2]
    assert read_history(RunFolder(run)).earlier[0] == first_leg


def test_a_published_folder_scores_as_its_card_says(capsys):
    folder = FIXTURES / "published-4a6d090"
    scores = json.loads((folder / "result.json").read_text("utf-8"))["scores"]
    assert a2c.evaluate(folder)["scores"] == scores
    assert call("compare", folder) == 0 and f"{np.mean(scores):g}" in capsys.readouterr().out


def test_a_later_releases_config_json_is_refused_as_such(tmp_path, capsys):
    (file := tmp_path / "config.json").write_text('{"format_version": 99, "env_name": "A"}')
    assert call(config=file) == 2 and "Upgrade the trainer" in capsys.readouterr().err


def test_an_environment_from_python_keeps_its_description(tmp_path):
    class Table(tests.ordinary_envs.Quiz):
        def __init__(self, columns, name, options, rows, size):
            vars(self).update(columns=columns, name=name, options=options, rows=rows, size=size)

    now = describe(Table(("a", "b"), "x, y=(z)", {"k": "v"}, [1, 2], 3))
    then = 'Table(columns=["a", "b"], name="x, y=(z)", options={"k": "v"}, rows=[1, 2], size=3) '
    history = {"python_env": then + now.split()[-1], "init_from": None, "earlier": []}
    run = shutil.copytree(FIXTURES / "4a6d090" / "constant", tmp_path / "run")
    (run / "history.json").write_text(json.dumps(history))
    assert read_history(RunFolder(run)).python_env == now


def test_a_success_from_before_the_archive_is_still_imitated(tmp_path, capsys):
    run = shutil.copytree(WITH_FRONTIER, tmp_path / "run")
    before = saved(run)["training"]
    ((observations, actions, _),) = before["objectives"]["self_imitation._extra_state"].values()
    assert call(resume=run, num_frames=before["progress"]["frames"] + 10) == 0
    assert "from before the archive was saved" in capsys.readouterr().err
    after = saved(run)["training"]["collector"]
    steps = after["archive"]["steps"]
    assert torch.equal(steps["observation"][: len(actions)], observations)
    assert torch.equal(steps["action"][: len(actions)], actions)
    assert rows(run)[-1]["imitation_loss"] > 0


@pytest.mark.parametrize("folder", sorted(set(FOLDERS) - {WITH_FRONTIER}), ids=lambda f: f.name)
def test_it_resumes_its_games_as_it_did(folder, tmp_path, capsys):
    if sys.platform != "linux" and saved(folder)["config"]["env_name"] == "Pendulum-v1":
        pytest.skip("the run was saved on Linux, whose sines differ in their last bits")
    run, before = shutil.copytree(folder, tmp_path / "run"), rows(folder)
    assert call(resume=run, num_frames=before[-1]["frames"] + 40) == 0
    assert "fresh episodes" not in capsys.readouterr().err
    if before[-1]["update"] % saved(folder)["config"]["log_interval"]:
        before.pop()  # An unbroken run has no such closing row, so a resume may drop it.
    assert rows(run)[: len(before)] == before
    row = expected(folder, "row_after_40_more_steps")
    found = rows(run)[-1]
    if saved(run)["config"]["replay_ratio"]:
        # Those releases normalized replay's rewards and advantages in other ways.
        for name in row.keys() & {"policy_loss", "grad_norm", "replay_value_loss"}:
            assert found[name] == pytest.approx(row.pop(name), rel=0.15)
    assert {name: found[name] for name in row} == pytest.approx(row, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", ["0572a1d/turbo", "4a6d090/wide-bounds"])
def test_its_buffers_rewards_are_normalized_to_what_it_held(name):
    content = torch.load(FIXTURES / name / "checkpoints" / "latest.pt", weights_only=True)
    held = torch.cat(content["training"]["collector"]["replay"]["arrays"]["rewards"])
    content = migrate_checkpoint(content)
    collector, is_robust = (
        content["training"]["collector"],
        content["config"]["normalizer"] == "robust",
    )
    normalizer = RewardNormalizer(alone(1), 0.99, is_robust=is_robust)
    normalizer.moments.load_state_dict(collector["return_moments"])
    raw = torch.cat(collector["replay"]["arrays"]["rewards"])
    assert not raw.allclose(held)
    torch.testing.assert_close(raw * normalizer.scale(), held)


@pytest.mark.slow
@each_folder
def test_its_exported_agents_act_as_it_does(folder, tmp_path):
    for name in ("agent.pt", "agent.onnx"):
        assert call("export", folder, out=tmp_path / name) == 0
    weights = torch.load(tmp_path / "agent.pt", weights_only=True)["model"]
    before = saved(folder, "agent" if (folder / "result.json").exists() else "latest")["model"]
    torch.testing.assert_close({name: weights[name] for name in before}, before, rtol=0, atol=0)
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    stacks, *state = session.get_inputs()
    noise = np.random.default_rng(0).random((3, *stacks.shape[1:]), np.float32)
    observations = (noise * 255).astype(np.uint8) if "uint8" in stacks.type else noise
    inputs = {each.name: np.zeros((3, *each.shape[1:]), np.float32) for each in state}
    (values,) = session.run(["value"], inputs | {stacks.name: observations})
    np.testing.assert_allclose(values, a2c.load(folder).value(observations), atol=1e-4)


def test_a_best_pt_that_holds_a_replay_buffer_resumes_with_it(tmp_path, capsys):
    best = saved(folder := FIXTURES / "0572a1d" / "turbo", "best")["training"]
    file, steps = folder / "checkpoints" / "best.pt", best["progress"]["frames"] + 10
    assert call(resume=shutil.copy(file, tmp_path), log_dir=tmp_path / "run", num_frames=steps) == 0
    assert "starts empty" not in capsys.readouterr().err
    kept = saved(tmp_path / "run")["training"]["collector"]["replay"]
    assert kept["steps_added"] == best["collector"]["replay"]["steps_added"] + 5


def test_a_sweep_from_before_the_scaling_defaults_goes_on_with_those_flags(tmp_path, capsys):
    sweep = ["sweep", "--env-name", "CartPole-v1", "--log-dir", tmp_path, "--num-frames", 160]
    as_before = flags(**UNSCALED, normalizer="classic", action_scale="bounds")
    assert call(*sweep, "--seeds", 1, *as_before) == 0
    for seed in 1, 2:
        assert call(*sweep, "--seeds", seed) == 2
        assert "--normalizer classic" in capsys.readouterr().err
    assert call(*sweep, "--seeds", 1, *as_before) == 0
