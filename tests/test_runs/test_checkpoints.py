"""Checkpoints that are old, damaged, foreign or hostile."""

import json
import os
import shutil
import zipfile

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import a2c
from a2c import UsageError
from a2c.runs import torch_file
from tests.own_parts import OWN
from tests.platforms import peak_memory
from tests.running import ROOT, rows, saved, train
from tests.toy_envs import Strict

FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"
LATEST = FORMAT_1 / "checkpoints" / "latest.pt"


def test_format_1_loads_and_acts_as_it_did():
    agent = a2c.load(FORMAT_1)
    assert saved(FORMAT_1)["format_version"] == 1
    leaning = np.float32([[0, 0, -0.1, -1], [0, 0, 0.1, 1]])
    assert agent.predict(leaning, deterministic=True)[0].tolist() == [0, 1]


def test_format_1_resumes_in_mid_game(tmp_path, capsys):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    before = rows(run)
    a2c.train(a2c.Config(resume=run, num_frames=before[-1]["frames"] + 200, lr=0))
    assert "fresh episodes" not in capsys.readouterr().err
    assert rows(run)[:-1] == before
    assert rows(run)[-1]["update"] == before[-1]["update"] + 10
    weights = {name: w for name, w in saved(FORMAT_1)["model"].items() if "normaliser" not in name}
    assert all(torch.equal(weight, saved(run)["model"][name]) for name, weight in weights.items())


def flip_a_bit(path):
    raw = bytearray(LATEST.read_bytes())
    raw[raw.index(saved(FORMAT_1)["model"]["critic.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(raw)


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", "{}")


def edited(**changes):
    return lambda path: torch.save(saved(FORMAT_1) | changes, path)


def with_settings(**changes):
    return edited(config=saved(FORMAT_1)["config"] | changes)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.touch(), "truncated"),
        (lambda path: path.write_bytes(LATEST.read_bytes()[:5000]), "truncated"),
        (flip_a_bit, "damaged"),
        (lambda path: path.write_text("hello"), "not a checkpoint"),
        (write_zip, "not a checkpoint"),
        (lambda path: torch.save({"weight": torch.ones(1)}, path), "not a checkpoint"),
        (edited(format_version=99), "newer checkpoint format 99"),
        (edited(model={}), "incomplete"),
        (edited(training={"progress": {}}), "incomplete"),
        (edited(training=None), "init_from"),
        (with_settings(env_name="Acrobot-v1"), "different game"),
        (with_settings(env_wrapper=["os:system"]), "cannot hold"),
        (with_settings(env_wrapper=["numpy:load"]), "not a subclass"),
        (with_settings(env_name="numpy:load"), "unknown environment"),
        (with_settings(log_dir="elsewhere"), "log_dir"),
    ],
)
def test_a_bad_checkpoint_says_what_is_wrong(tmp_path, write, message):
    write(file := tmp_path / "bad.pt")
    with pytest.raises(UsageError, match=message):
        a2c.train(a2c.Config(resume=file, log_dir=tmp_path / "run", num_frames=10**6))


def test_loading_runs_no_pickled_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    edited(extra=MakesAFolder())(tmp_path / "bad.pt")
    with pytest.raises(UsageError, match="pickled objects"):
        a2c.load(tmp_path / "bad.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("env", "message"), [("Acrobot-v1", "different game"), ("CartPole-v1", "hidden_size=8")]
)
def test_weights_that_do_not_fit_are_refused(tmp_path, env, message):
    with pytest.raises(UsageError, match=message):
        train(tmp_path / "run", env_name=env, init_from=FORMAT_1, hidden_size=9, num_frames=80)
    assert not (tmp_path / "run").exists()


def test_no_flipped_bit_in_the_zip_directory_loads_other_weights():
    raw = bytearray(torch_file.to_bytes(content := {"weights": torch.arange(50.0)}))
    first = raw.rindex(b"PK\x01\x02", 0, raw.rindex(b"data/0"))
    refused = 0
    for bit in range(8 * first, 8 * raw.index(b"PK", first + 4)):
        raw[bit // 8] ^= 1 << bit % 8
        try:
            torch.testing.assert_close(torch_file.from_bytes(bytes(raw), LATEST), content)
        except torch_file.DamagedFile:
            refused += 1
        raw[bit // 8] ^= 1 << bit % 8
    assert refused > 100


def nested_copies(depth):
    return [nested_copies(depth - 1)] * 10 if depth else 0


def with_observations(*shape):
    space = {"dtype": "float32", "shape": list(shape), "low": 0, "high": 1}
    return edited(interface=saved(FORMAT_1)["interface"] | {"observation_space": space})


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (with_settings(hidden_size=20_000), "far larger than the file"),
        (with_settings(network=OWN + "Plain", network_kwargs={"width": 1}), "do not fit"),
        (with_settings(network="numpy:load"), "not a subclass"),
        (with_settings(network="torch.nn:Linear"), "Linear takes"),
        (with_observations(40_000, 40_000), "observation"),
        (edited(extra=torch.zeros(1).expand(10**10)), "far more data"),
        (edited(extra=nested_copies(12)), "far more data"),
    ],
)
def test_what_a_file_declares_is_checked_before_it_is_built(tmp_path, write, message):
    write(file := tmp_path / "bad.pt")
    peak = peak_memory()
    with pytest.raises(UsageError, match=message):
        a2c.load(file)
    assert peak_memory() - peak < 300e6


def test_a_file_cannot_make_a_librarys_wrapper_write_elsewhere(tmp_path):
    wrapper = "stable_baselines3.common.monitor:Monitor " + json.dumps(
        {"filename": f"{tmp_path}/x"}
    )
    with_settings(env_wrapper=[wrapper])(file := tmp_path / "bad.pt")
    for use in (a2c.evaluate, lambda file: a2c.resolve(a2c.Config(resume=file))):
        with pytest.raises(UsageError, match=r"write files outside.*env_wrapper"):
            use(file)
    assert list(tmp_path.iterdir()) == [file]
    assert a2c.evaluate(file, 1, env_wrapper=wrapper) and len(list(tmp_path.iterdir())) == 2


def test_numpy_keys_and_numbers_are_saved_as_plain_ones(tmp_path):
    space = Dict(dict.fromkeys(np.array(["left", "right"]), Box(0, 1, (2,))))
    a2c.train(a2c.Config(log_dir=tmp_path, num_frames=80), lambda: Strict(space, Discrete(2)))
    assert a2c.load(tmp_path).predict(space.sample())[0] in (0, 1)


def test_the_first_save_proves_that_it_loads(tmp_path, monkeypatch):
    monkeypatch.setattr("a2c.envs.env_spaces.EnvSpaces.to_plain", lambda self: {})
    with pytest.raises(a2c.RunError, match="would not load"):
        train(tmp_path, env_name="CartPole-v1", num_frames=80)
    assert not rows(tmp_path)
