import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from a2c import Config, UsageError
from a2c.cli.commands import parse_training_flags
from a2c.cli.manual import manual_page
from a2c.settings.config import SETTINGS, chosen_settings
from a2c.settings.files import read_settings_file
from a2c.settings.resolve import resolve
from tests.running import ROOT


def resolved(line, resumed=None):
    return resolve(chosen_settings(parse_training_flags(line.split(), "a2c")), resumed)[0]


def test_the_defaults_are_the_classic_scripts():
    config = resolved("")
    expected = {"env_name": "PongNoFrameskip-v4", "num_processes": 16, "num_steps": 5, "seed": 1}
    expected |= {"num_stack": 4, "num_frames": 10**7, "log_interval": 10, "lr": 7e-4, "eps": 1e-5}
    expected |= {"alpha": 0.99, "gamma": 0.99, "entropy_coef": 0.01, "value_loss_coef": 0.5}
    expected |= {"max_grad_norm": 0.5, "gae_lambda": 1.0, "clip_rewards": True}
    assert {name: getattr(config, name) for name in expected} == expected


def test_each_layer_overrides_the_one_below(tmp_path):
    assert resolved("--env-name CartPole-v1").num_stack == 1
    assert resolved("--env-name CartPole-v1 --num-stack 4").num_stack == 4
    assert resolved("--preset fast").lr != Config().lr
    earlier = {"preset": "fast", "lr": 0.1}
    assert resolved("", earlier).lr == 0.1
    (file := tmp_path / "a.toml").write_text("lr = 0.2")
    assert resolved(f"--config {file}", earlier).lr == 0.2
    assert resolved(f"--lr 7e-4 --config {file}", earlier).lr == 7e-4


def test_flags_take_every_spelling():
    config = resolved("--num_processes=2 --num-frames 1_000e3 --tau .5 --no-clip_rewards")
    assert (config.num_processes, config.num_frames, config.gae_lambda) == (2, 10**6, 0.5)
    assert not config.clip_rewards
    assert resolved("--target-score -1e2").target_score == -100


def test_a_config_knows_what_was_chosen_even_after_a_copy():
    config = Config(num_stack=4, num_frames=1e5, seed=np.int64(3), log_dir=Path("x"))
    chosen = {"num_stack": 4, "num_frames": 100_000, "seed": 3, "log_dir": "x"}
    assert chosen_settings(config) == chosen
    assert chosen_settings(pickle.loads(pickle.dumps(config))) == chosen
    assert chosen_settings(dataclasses.replace(config, lr=0.1)) == chosen | {"lr": 0.1}


@pytest.mark.parametrize("name", [n for n, s in SETTINGS.items() if s.kind in (int, float)])
def test_every_number_is_checked(name):
    too_low = {"target_score": [], "target_entropy": [-1000]}.get(name, [-1])
    for value in ["nan", "inf", "many", True, [1], *too_low]:
        with pytest.raises(UsageError, match=name):
            Config(**{name: value})


CLEAN = 'env_name = "Acrobot-v1"\nnum_frames = 2000000\nnormalize_obs = true\n'
AS_JSON = json.dumps({"env_name": "Acrobot-v1", "num_frames": 2e6, "normalize_obs": True}, indent=1)
AS_PEOPLE_SAVE_THEM = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-be"),
    "capitals": CLEAN.replace("env_name", "ENV_NAME").encode(),
    "dashes": CLEAN.replace("_", "-").encode(),
    "quoted count": CLEAN.replace("2000000", '"2e6"').encode(),
    "section": f"[training]\n{CLEAN}".encode(),
    "json": AS_JSON.encode(),
    "json from powershell": AS_JSON.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_THEM)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    (file := tmp_path / "mes réglages.txt").write_bytes(AS_PEOPLE_SAVE_THEM[form])
    expected = {"env_name": "Acrobot-v1", "num_frames": 2_000_000, "normalize_obs": True}
    assert read_settings_file(file).settings == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "sets nothing"),
        (b"# lr = 0.1\n[training]\n", "sets nothing"),
        (b"{}", "sets nothing"),
        (b'// Mine\n{"lr": 1}', "// Mine.*JSON without comments"),
        (b"gama = 0.9", "Did you mean gamma"),
        (b"beta = 0.01", "entropy_coef"),
        (b"lr = 1\nLR = 2", "lr is set twice"),
        (b'{"lr": 1, "lr": 2}', "lr is set twice"),
        (b"env_name = Pong", "line 1"),
        (b"num_steps = 2.5", "whole number"),
        (b'lr = "0,1"', "must be a number"),
        (b"\x80\x81\x82", "UTF-8"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    (file := tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(UsageError, match=f"bad.toml: .*{message}"):
        read_settings_file(file)


def test_the_manuals_table_is_current():
    assert (ROOT / "docs" / "settings.md").read_text(encoding="utf-8") == manual_page()


@pytest.mark.parametrize(
    ("base", "default"),
    [
        ({"preset": "fast"}, {"lr": 7e-4}),
        ({"algo": "ppo"}, {"num_steps": 5}),
        ({"env_name": "CartPole-v1"}, {"num_stack": 4}),
        ({"preset": "a3c-mario"}, {"env_name": "PongNoFrameskip-v4"}),
        ({"resume": "run"}, {"gamma": 0.99}),
    ],
)
def test_a_default_that_changes_the_run_makes_configs_unequal(base, default):
    assert Config(**base) != Config(**base, **default)
    assert Config(**base, **default) == pickle.loads(pickle.dumps(Config(**default, **base)))
    assert all(getattr(Config(**base), name) == value for name, value in default.items())


def test_a_default_that_changes_nothing_leaves_configs_equal():
    assert len({Config(), Config(lr=7e-4), Config(seed=1, num_steps=5)}) == 1


def test_lists_take_commas_and_repeats():
    assert resolved("--info-keys lives,frame_number --info-keys lives").info_keys == (
        "lives",
        "frame_number",
    )
    assert Config(logger="WandB").logger == ("wandb",) and Config(logger="none").logger == ()


def test_the_atari_protocol_reaches_the_emulator():
    flags = "--obs-type ram --no-terminal-on-life-loss --noop-max 0 --no-fire-reset --preset fast"
    config, spec, spaces, _ = resolve(chosen_settings(parse_training_flags(flags.split(), "a2c")))
    assert (config.network, config.clip_rewards, spaces.observations.shape) == ("mlp", True, (128,))
    switches = {"terminal_on_life_loss": False, "noop_max": 0, "fire_reset": False}
    assert spec.kwargs == {"obs_type": "ram", **switches}
    with pytest.raises(UsageError, match="--noop-max is for atari and mario games only"):
        resolved("--env-name CartPole-v1 --noop-max 0")
