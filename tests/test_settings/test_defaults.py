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
from a2c.cli.flags import parse_training_flags
from a2c.settings.algorithms import ALGORITHMS
from a2c.settings.config import saved_settings
from a2c.settings.files import NEWER_DEFAULTS, SETTINGS_OF_A_RUN
from a2c.settings.presets import COMPANION_DEFAULTS, FAMILY_DEFAULTS, PRESETS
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
        (
            {"env_name": TOY + "BrightSide-v0", "network": "tests.own_parts:Plain"},
            (False, *NEW[1:]),
        ),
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


def test_a_run_says_when_it_takes_bounds_for_loose(tmp_path, capsys):
    for name in ("Pendulum-v1", ECHO):
        train(tmp_path / name[-7:], env_name=name, num_frames=80)
        assert ("bounds look loose" in capsys.readouterr().err) == (name == ECHO)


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
    content = saved(run)
    for name in NEWER_DEFAULTS:
        del content["config"][name]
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
    content["model"]["actor.linear.bias"].fill_(0.750_000)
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


def test_no_default_changes_a_released_config_json():
    """A setting that is new, and that a family or a preset changes, must be in `NEWER_DEFAULTS`."""
    tables = [FAMILY_DEFAULTS, COMPANION_DEFAULTS, *PRESETS.values()]
    tables += [rules.defaults for rules in ALGORITHMS.values()]
    changed = {name for table in tables for layer in table.values() for name in layer}
    released = json.loads((FIXTURES / "0572a1d" / "ppo" / "config.json").read_text())
    assert changed - released.keys() <= set(NEWER_DEFAULTS)
    oldest = json.loads((FIXTURES / "format-1" / "config.json").read_text())
    assert len(oldest) == SETTINGS_OF_A_RUN


class Slider(Toy):
    """Pushes a point towards 0. Useful actions have the size `unit`."""

    def __init__(self, low, high, unit, pay):
        self.action_space, self.unit, self.pay = Box(low, high, (1,)), unit, pay

    def play(self, action):
        if self.t == 1:
            self.place = self.np_random.uniform(-2, 2)
        self.place += 0.2 * float(action[0]) / self.unit
        return self.pay(self.place, float(action[0]) / self.unit), self.t == 30


PAYS = {
    "cost": lambda place, push: -(place**2),
    "bounded": lambda place, push: float(np.exp(-abs(place))),
    "effort": lambda place, push: -abs(place) - push**2,
}


@pytest.mark.parametrize("pay", PAYS)
@pytest.mark.parametrize("bound", [50, 100, 500, 3000])
def test_playing_tells_loose_bounds_from_real_ones_of_the_same_size(bound, pay):
    for unit, expected in [(1, "loose"), (bound, "auto")]:
        env = partial(Slider, -bound, bound, unit, PAYS[pay])
        assert a2c.resolve(a2c.Config(), env).action_scale == expected
