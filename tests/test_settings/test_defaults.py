"""What is scaled by default, and that earlier runs keep what they had."""

import json
import shutil
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box

import a2c
from a2c.cli.commands import parse_training_flags
from a2c.migrations import FORMAT_1_DEFAULTS, FORMAT_1_KEYS
from a2c.settings.config import saved_settings
from tests.running import ROOT, TOY, call, games, saved, train
from tests.toy_envs import Toy

FIXTURES = ROOT / "tests" / "fixtures"
SCALING = ("normalize_obs", "normalize_rewards", "normalizer", "action_scale")
NEW, OLD = (True, True, "robust", "auto"), (False, False, "classic", "bounds")


def scaling(config):
    return tuple(getattr(config, name) for name in SCALING)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"env_name": "CartPole-v1"}, NEW),
        ({"env_name": TOY + "Nested-v0"}, NEW),
        ({"env_name": TOY + "BrightSide-v0"}, NEW),
        ({"env_name": TOY + "BrightSide-v0", "network": "tests.own_parts:Plain"}, NEW),
        ({}, OLD),
        ({"obs_type": "ram"}, OLD),
        ({"preset": "fast"}, (True, *OLD[1:])),
    ],
    ids=str,
)
def test_only_the_emulators_go_unscaled(settings, expected):
    config = a2c.resolve(a2c.Config(**settings))
    assert scaling(config) == expected and config.normalize_advantages == config.normalize_rewards


def test_a_preset_keeps_its_own_advantages():
    assert not a2c.resolve(a2c.Config(env_name="CartPole-v1", algo="acktr")).normalize_advantages


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("Pendulum-v1", "a vector of 3, normalised. Actions: 1 continuous, over the range of"),
        (f"{__name__}:Echo-v0", "1 continuous, with loose bounds"),
        (TOY + "Masked-v0", "Actions: a choice of 5, with a mask."),
        (
            TOY + "Nested-v0",
            "image of 36x36 with 1 channel and a vector of 3, normalised. Actions: 2 c",
        ),
    ],
)
def test_a_run_says_how_it_reads_observations_and_actions(tmp_path, capsys, name, line):
    train(tmp_path, env_name=name, num_frames=80)
    assert line in capsys.readouterr().err.splitlines()[1]


@pytest.mark.parametrize("change", [{"lr": 7e-4}, {"normalize_obs": False}, {"hidden_size": 512}])
def test_replace_chooses_a_value_that_equals_the_default(change):
    base = a2c.Config(preset="fast", env_name="CartPole-v1")
    config = replace(replace(base, **change), seed=2)
    assert config == a2c.Config(preset="fast", env_name="CartPole-v1", seed=2, **change)
    expected = saved_settings(a2c.resolve(base)) | change | {"seed": 2}
    assert saved_settings(a2c.resolve(config)) == expected


class Echo(Toy):
    """Pays its action, in a game of one step."""

    action_space = Box(-1e6, 1e6, (1,))

    def play(self, action):
        return float(action[0]), True


gym.register("Echo-v0", Echo)
ECHO = f"{__name__}:Echo-v0"


def spread(run):
    return np.std([game[0] for game in games(run)[-80:]])


@pytest.fixture
def old_run(tmp_path):
    """A run from before the settings that scale it existed."""
    settings = dict(zip(SCALING, OLD, strict=True)) | {"normalize_obs": True}
    run = train(tmp_path / "old", env_name=ECHO, num_frames=80, **settings)
    content = saved(run) | {"format_version": 1}
    content["config"] = {name: content["config"][name] for name in FORMAT_1_KEYS}
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints").mkdir()
    torch.save(content, run / "checkpoints" / "latest.pt")
    (run / "config.json").write_text(json.dumps(content["config"]))
    return run


@pytest.mark.parametrize("way", ["resume", "init_from", "config"])
def test_an_old_run_hands_on_the_scaling_that_it_had(old_run, tmp_path, way):
    source = old_run / "config.json" if way == "config" else old_run
    run = tmp_path / "new"
    assert call(**{way: source}, env_name=ECHO, num_frames=160, log_dir=run) == 0
    assert scaling(a2c.load(run).config) == (True, *OLD[1:]) and spread(run) > 50


@pytest.mark.parametrize("is_old", [False, True])
def test_actions_are_mapped_alike_wherever_they_are_played(old_run, tmp_path, is_old):
    run = old_run if is_old else train(tmp_path / "new", env_name=ECHO, num_frames=80)
    assert spread(run) > 50 if is_old else spread(run) < 3
    content = saved(run)
    content["model"]["actor.linear.weight"].zero_()
    content["model"]["actor.linear.bias"].fill_(0.75)
    torch.save(content, file := tmp_path / "agent.pt")
    expected, observation = pytest.approx(750_000 if is_old else np.sinh(0.75)), Toy().observe()
    assert a2c.load(file).predict(observation, deterministic=True)[0].item() == expected
    assert a2c.evaluate(file, 1, deterministic=True)["mean"] == expected
    assert call("export", file, out=tmp_path / "agent.onnx") == 0
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    assert session.run(["actions"], {"observations": observation[None]})[0].item() == expected


def test_a_vector_environment_of_the_users_gets_the_same_mapping(tmp_path):
    envs = gym.vector.SyncVectorEnv([partial(Echo)] * 16)
    a2c.train(a2c.Config(num_frames=160, log_dir=tmp_path), envs)
    assert 0.5 < spread(tmp_path) < 3


def test_a_short_settings_file_gets_todays_defaults(tmp_path):
    (file := tmp_path / "mine.json").write_text('{"env_name": "Pendulum-v1", "lr": 0.001}')
    assert scaling(a2c.resolve(parse_training_flags(["--config", str(file)], "a2c"))) == NEW


def test_a_config_json_of_format_1_gets_a_value_for_every_setting():
    oldest = json.loads((FIXTURES / "format-1" / "config.json").read_text("utf-8"))
    assert oldest.keys() == FORMAT_1_KEYS
    assert FORMAT_1_KEYS | FORMAT_1_DEFAULTS.keys() <= saved_settings(a2c.Config()).keys()


def test_a_long_file_is_not_taken_for_a_runs(tmp_path):
    settings = saved_settings(a2c.resolve(a2c.Config(env_name="Pendulum-v1")))
    (file := tmp_path / "mine.json").write_text(
        json.dumps({name: value for name, value in settings.items() if name not in SCALING})
    )
    assert scaling(a2c.resolve(parse_training_flags(["--config", str(file)], "a2c"))) == NEW


def test_a_setting_that_a_runs_file_lacks_has_its_default_and_not_the_recipes(tmp_path):
    run = train(tmp_path, env_name="CartPole-v1", num_frames=80)
    settings = json.loads((run / "config.json").read_text("utf-8"))
    assert settings.pop("normalize_rewards")
    (run / "config.json").write_text(json.dumps(settings))
    config = parse_training_flags(["--config", str(run / "config.json")], "a2c")
    assert not a2c.resolve(config).normalize_rewards
