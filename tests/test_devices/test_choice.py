"""Which device a run gets."""

import pytest
import torch

import a2c
from a2c.devices.hardware import choose_device
from a2c.distributed.place import Place
from tests.policies import VECTORS
from tests.running import call, rows, saved, train


@pytest.mark.parametrize(
    ("settings", "place", "expected"),
    [
        ({}, Place(), "cuda"),
        ({"no_cuda": True}, Place(1, 2, 1, 2), "cpu"),
        ({}, Place(5, 8, 1, 4), "cuda:1"),
        ({"device": "cuda"}, Place(6, 8, 2, 4), "cuda:0"),
        ({"device": "cuda:1"}, Place(0, 2, 0, 2), "cuda:1"),
    ],
)
def test_ranks_take_two_gpus_in_turn(settings, place, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert str(choose_device(a2c.Config(**settings), place)) == expected


def test_a_run_moves_to_a_machine_without_its_gpu(tmp_path, capsys):
    checkpoint = saved(train(tmp_path, **VECTORS, num_frames=100))
    checkpoint["config"] |= {"device": "cuda:99", "no_cuda": False, "cuda_graphs": True}
    torch.save(checkpoint, tmp_path / "checkpoints" / "latest.pt")
    assert call("eval", tmp_path, episodes=1) == 0
    assert call(resume=tmp_path, num_frames=200, device="cuda:99") == 2
    assert call(resume=tmp_path, num_frames=200) == 0
    assert "has no cuda:99" in capsys.readouterr().err and rows(tmp_path)[-1]["frames"] == 200
