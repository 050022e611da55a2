import re

import cv2
import numpy as np
import pytest
import torch

import a2c
from tests.running import TOY, call, rows, saved, train

GAME = {"env_name": TOY + "BrightSide-v0"}


def test_a_policy_learns_on_an_encoder_that_never_changes(tmp_path, capsys):
    file = tmp_path / "encoder.pt"
    assert call("pretrain-encoder", **GAME, out=file, num_frames=2000, epochs=5) == 0
    error, baseline = map(float, re.findall(r"(?:error|gives) (\S+)", capsys.readouterr().out))
    assert error < baseline / 2
    assert cv2.imdecode(
        np.fromfile(tmp_path / "encoder.reconstructions.png", np.uint8), cv2.IMREAD_COLOR
    ).shape == (144, 576, 3)

    frozen = torch.load(file, weights_only=True)["model"]
    run = train(tmp_path / "run", **GAME, encoder_from=file, num_frames=50_000, target_score=9)
    assert rows(run)[-1]["mean_score"] >= 9
    file.unlink()  # The checkpoint carries it.
    a2c.train(a2c.Config(resume=run, target_score=11, num_frames=rows(run)[-1]["frames"] + 800))
    assert frozen and all(torch.equal(saved(run)["model"][k], v) for k, v in frozen.items())
    assert call("eval", run, episodes=2) == call("export", run, out=tmp_path / "a.onnx") == 0


@pytest.mark.slow
def test_an_agent_plays_for_the_frames_and_sets_their_size(tmp_path):
    agent = train(tmp_path / "agent", env_name="ALE/Pong-v5", preset="fast", num_frames=80)
    assert call("pretrain-encoder", agent=agent, out=tmp_path / "e.pt", num_frames=40) == 0
    run = train(tmp_path / "run", encoder_from=tmp_path / "e.pt", num_frames=80, vec_env="serial")
    assert saved(run)["model"]["coder.background"].shape == (42, 42, 1)


def test_screenshots_of_any_size_and_format_are_read_and_strays_counted(tmp_path, capsys):
    (shots := tmp_path / "écran 1" / "deeper").mkdir(parents=True)
    shapes = {"a.png": (210, 160, 4), "b.JPG": (50, 90, 3), "c.bmp": (9, 9), "d.webp": (400, 64, 3)}
    for name, shape in shapes.items():
        (shots / name).write_bytes(cv2.imencode(name, np.full(shape, 51, np.uint8))[1])
    for name, content in {"notes.txt": b"hello", "empty.png": b"", "torn.png": b"\x89PNG"}.items():
        (shots.parent / name).write_bytes(content)
    assert call("pretrain-encoder", screenshots=shots.parent, out=tmp_path / "e.pt") == 0
    assert "Read 4 screenshots, and skipped 3 other files" in capsys.readouterr().err
    background = torch.load(tmp_path / "e.pt", weights_only=True)["model"]["coder.background"]
    torch.testing.assert_close(background, torch.full((84, 84, 1), 0.2), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"env_name": "CartPole-v1"}, "needs images"), ({"screenshots": "."}, "two frames")],
)
def test_bad_input_writes_nothing(tmp_path, monkeypatch, capsys, settings, message):
    monkeypatch.chdir(tmp_path)
    assert call("pretrain-encoder", out="e.pt", **settings) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())
