"""Which device a run gets, and what it says when that fails."""

import re
from unittest.mock import Mock

import pytest
import torch

import a2c
from a2c.errors import as_our_errors
from a2c.runtime.devices import choose_device
from tests.policies import VECTORS
from tests.running import call, rows, saved, train


@pytest.fixture
def first_kernel(monkeypatch):
    """Pretends that there are two GPUs, and returns the mock of the first call that uses one."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "ones", ones := Mock())
    return ones


@pytest.mark.parametrize(
    ("settings", "local_rank", "expected"),
    [
        ({}, None, "cuda"),
        ({"no_cuda": True}, 1, "cpu"),
        ({}, 1, "cuda:1"),
        ({"device": "cuda"}, 2, "cuda:0"),
        ({"device": "cuda:1"}, 0, "cuda:1"),
    ],
)
def test_ranks_take_two_gpus_in_turn(settings, local_rank, expected, first_kernel):
    config = a2c.Config(**settings)
    assert str(choose_device(config.device, config.no_cuda, local_rank)) == expected
    tried = [str(each.kwargs["device"]) for each in first_kernel.call_args_list]
    assert tried == [expected] * (expected != "cpu")


def test_a_gpu_that_cannot_compute_is_left_or_refused(first_kernel, capsys):
    first_kernel.side_effect = RuntimeError("CUDA error: no kernel image is available")
    fix = "no kernel image is available). Check that the GPU is free"
    assert choose_device("auto", False).type == "cpu" and fix in capsys.readouterr().err
    with pytest.raises(a2c.UsageError, match=re.escape(fix)):
        choose_device("cuda", False)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory", a2c.RunError),
        ("CUDA out of memory. Tried to allocate 2.00 GiB", a2c.RunError),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", a2c.RunError),
        ("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.", a2c.RunError),
        ("CUDA error: an illegal memory access was encountered", RuntimeError),
    ],
)
def test_a_lack_of_memory_is_recognised(message, expected):
    with pytest.raises(RuntimeError) as raised, as_our_errors():
        raise RuntimeError(message)
    assert isinstance(raised.value, a2c.RunError) == (expected is a2c.RunError)


def test_a_run_moves_to_a_machine_without_its_gpu(tmp_path, capsys):
    checkpoint = saved(train(tmp_path, **VECTORS, num_frames=100))
    checkpoint["config"] |= {"device": "cuda:99", "no_cuda": False, "cuda_graphs": True}
    torch.save(checkpoint, tmp_path / "checkpoints" / "latest.pt")
    assert call("eval", tmp_path, episodes=1) == 0
    assert call(resume=tmp_path, num_frames=200, device="cuda:99") == 2
    assert call(resume=tmp_path, num_frames=200) == 0
    assert "has no cuda:99" in capsys.readouterr().err and rows(tmp_path)[-1]["frames"] == 200
