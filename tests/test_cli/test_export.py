import json
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, MultiDiscrete

import a2c
from tests.running import ROOT, TOY, call, saved, train
from tests.toy_envs import Strict

AGENTS = {
    "pixels": {"env_name": TOY + "BrightSide-v0"},
    "lstm, normalised": {"env_name": TOY + "BrightSide-v0", "preset": "a3c-atari", "num_stack": 2},
    "continuous": {"env_name": "Pendulum-v1", "normalize_obs": True},
    "squashed": {"env_name": "Pendulum-v1", "preset": "turbo"},
    "masks": {"env_name": TOY + "Masked-v0"},
    "bytes": partial(Strict, Box(0, 255, (5,), "uint8"), Box(-9999, 9999, (2,))),
    "nested": partial(
        Strict,
        Dict(image=Box(0, 255, (9, 9, 3), "uint8"), speed=Box(-1, 1, (2,))),
        MultiDiscrete([2, 4], start=[1, -2]),
    ),
}


@pytest.mark.parametrize("name", AGENTS)
def test_onnxruntime_acts_as_the_agent_does(tmp_path, name):
    settings, env = ({}, AGENTS[name]) if callable(AGENTS[name]) else (AGENTS[name], None)
    agent = a2c.train(a2c.Config(log_dir=tmp_path, num_frames=640, **settings), env)
    assert call("export", tmp_path, out=tmp_path / "agent.onnx") == 0
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    *sides, channels = json.loads(metadata["observation_shape"])
    stacked = [*sides, channels * int(metadata["num_stack"])]
    assert session.get_inputs()[0].shape[1:] == stacked
    assert json.loads(metadata["frame_size"]) == (sides[0] if sides else None)
    shapes = {each.name: (7, *each.shape[1:]) for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]
    random, state, inputs = np.random.default_rng(0), None, {}
    if "state" in shapes:
        inputs["state"] = np.zeros(shapes["state"], np.float32)
    for _ in range(4):
        noise = random.random(shapes["observations"], np.float32)
        inputs["observations"] = (noise * 255).astype(np.uint8) if noise.ndim == 4 else noise
        if "action_masks" in shapes:
            inputs["action_masks"] = np.eye(5, dtype=bool)[random.integers(5, size=7)]
        outputs = dict(zip(names, session.run(None, inputs), strict=True))
        actions, state = agent.predict(
            inputs["observations"], state, None, True, action_masks=inputs.get("action_masks")
        )
        np.testing.assert_allclose(outputs["actions"], actions, atol=1e-3)
        if "state" in shapes:
            inputs["state"] = outputs["next_state"]
            np.testing.assert_allclose(inputs["state"], state[0], atol=1e-4)


class Noted(gym.Wrapper):
    def __init__(self, env, notes):
        super().__init__(env)


def test_the_onnx_file_has_strict_json_and_no_absolute_path(tmp_path):
    task = {"env_name": "CartPole-v1", "num_frames": 80}
    notes = json.dumps({"notes": [str(tmp_path / "my notes"), "C:\\Users\\ada\\notes.txt", "a/b"]})
    first = train(tmp_path / "first", **task)
    run = train(tmp_path / "run", **task, init_from=first, env_wrapper=f"{__name__}:Noted {notes}")
    assert call("export", run, out=tmp_path / "agent.onnx") == 0
    content = (tmp_path / "agent.onnx").read_bytes()
    for folder in (tmp_path, ROOT, sys.prefix, "Users"):
        assert str(folder).encode() not in content
    metadata = onnxruntime.InferenceSession(content).get_modelmeta().custom_metadata_map
    texts = {key: metadata[key] for key in metadata.keys() - {"env_name", "observation_dtype"}}
    values = {key: json.loads(text, parse_constant=pytest.fail) for key, text in texts.items()}
    low = np.array(values["observation_space"]["low"], np.float32)
    np.testing.assert_array_equal(low, gym.make("CartPole-v1").observation_space.low)
    assert values["config"]["init_from"] == "(not published)"
    assert b"notes.txt" not in content


def test_the_slim_file_is_the_agent_without_its_training_state(tmp_path, capsys):
    run, slim = train(tmp_path, env_name="CartPole-v1", num_frames=80), tmp_path / "slim.pt"
    assert call("export", run, out=slim) == 0
    content = torch.load(slim, weights_only=True)
    torch.testing.assert_close(content["model"], saved(run)["model"], rtol=0, atol=0)
    assert content["training"] is None
    assert call("eval", slim) == 0 and call(resume=slim) == 2
    assert "Use --init-from" in capsys.readouterr().err


def test_a_runs_own_checkpoint_is_never_written_over(tmp_path):
    run = train(tmp_path, env_name="CartPole-v1", num_frames=80)
    assert call("export", run, out=run / "checkpoints" / "best.pt") == 2
    assert saved(run, "best")["training"]


@pytest.mark.parametrize("name", ["a.pt", pytest.param("a.onnx", marks=pytest.mark.slow)])
def test_an_agent_saves_the_file_that_the_command_writes(tmp_path, name):
    task = {"env_name": "CartPole-v1", "num_frames": 80}
    first = train(tmp_path / "first", **task)
    agent = a2c.train(a2c.Config(log_dir=tmp_path / "run", init_from=first, **task))
    agent.save(tmp_path / "python" / name)
    assert call("export", tmp_path / "run", out=tmp_path / name) == 0
    content = (tmp_path / name).read_bytes()
    assert content == (tmp_path / "python" / name).read_bytes()
    assert str(tmp_path).encode() not in content
