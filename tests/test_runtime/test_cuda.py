"""The checks of benchmarks/gpu.py and a run's whole life, on a stand-in for a GPU."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import Mock, patch

import numpy as np
import onnxruntime
import psutil
import pytest
import torch

import a2c
from a2c.networks.encoders import Conv
from a2c.runtime.devices import check_bfloat16
from benchmarks import gpu_checks, measure
from tests.policies import LATE_SUCCESS, POLICIES
from tests.running import assert_same_run, saved, train
from tests.stand_in_gpu import GPU, stand_in_gpu

# torch takes the stand-in for a device without numbers.
pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")
CASES = POLICIES | {"late success": LATE_SUCCESS}
QUICK = ("classic", "self-imitation", "the defaults of ppo", "mac, masks, weight decay")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]


@pytest.fixture
def gpu():
    with stand_in_gpu():
        yield "meta"


@pytest.mark.parametrize("name", NAMES)
def test_a_healthy_gpu_passes_the_checks(name, gpu):
    assert gpu_checks.equals_the_cpu(gpu, CASES[name]) < 1e-3
    assert gpu_checks.waits_once_a_step(gpu, CASES[name]) >= 1


def test_a_seed_gives_the_cpus_noise(gpu):
    gpu_checks.a_seed_plays_alike(gpu)
    draws = [
        torch.rand(3, device=x, generator=torch.Generator(x).manual_seed(0)) for x in (gpu, "cpu")
    ]
    assert not draws[0].cpu().equal(draws[1])


def test_a_checkpoint_travels_between_devices(gpu):
    gpu_checks.checkpoints_travel("cuda")


@pytest.mark.parametrize("name", ["ppo, lstm, continuous", "replay, soap, imitation"])
def test_a_run_saves_resumes_evaluates_and_exports(name, tmp_path):
    task = POLICIES[name] | {"no_cuda": False, "eval_interval": 3, "eval_episodes": 2}
    with stand_in_gpu():
        whole = train(tmp_path / "whole", **task, num_frames=120)
        broken = train(tmp_path / "broken", **task, num_frames=60)
        agent = a2c.train(a2c.Config(resume=broken, num_frames=120))
        observation = np.ones(agent.policy.input_format.shape, np.float32)
        action, _ = agent.predict(observation, deterministic=True)
        score = a2c.evaluate(agent, 2)["mean"]
        agent.save(tmp_path / "agent.pt")
    assert_same_run(whole, broken)
    assert all(tensor.is_cpu for tensor in saved(broken)["model"].values())
    on_cpu = a2c.load(broken)
    assert np.allclose(action, on_cpu.predict(observation, deterministic=True)[0], atol=1e-5)
    assert score == pytest.approx(a2c.evaluate(on_cpu, 2)["mean"], rel=1e-3)
    a2c.export(tmp_path / "agent.pt", tmp_path / "agent.onnx")
    assert onnxruntime.InferenceSession(tmp_path / "agent.onnx").get_outputs()


def test_the_stand_in_refuses_what_cuda_does(gpu):
    with pytest.raises(AssertionError, match="a CPU tensor"):
        torch.ones(2, device=GPU) + torch.ones(2)
    with pytest.raises(AssertionError, match="another's generator"):
        torch.rand(2, device=GPU, generator=torch.Generator())


def with_wrong_gradient(run):
    run.algorithm.config = replace(run.config, value_loss_coef=0.4)


def with_wrong_bases(run):
    for layer in run.algorithm.optimizer._layers.values():
        layer.unrotate = lambda matrix: matrix


@pytest.mark.parametrize(
    ("fault", "message"),
    [(with_wrong_gradient, "the gradient is off"), (with_wrong_bases, "the step is off")],
)
def test_the_comparison_with_the_cpu_finds_a_fault(fault, message, gpu, monkeypatch):
    real_parts = gpu_checks.parts

    @contextmanager
    def parts(*device, **settings):
        with real_parts(*device, **settings) as run:
            if device:
                fault(run)
            yield run

    monkeypatch.setattr(gpu_checks, "parts", parts)
    with pytest.raises(AssertionError, match=message):
        gpu_checks.equals_the_cpu(gpu, POLICIES["soap"])


def test_amp_is_refused_where_bfloat16_is_only_emulated(monkeypatch):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation
    )
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.raises(a2c.UsageError, match=r"Tesla T4 only emulates.*--no-amp"):
        check_bfloat16(torch.device("cuda"))


def test_a_convolution_on_mps_has_its_channels_first():
    conv = Conv(3, 4, 3, 1, 0, input_scale=1.0)
    images = torch.rand(2, 5, 5, 3).permute(0, 3, 1, 2)
    with patch.object(torch.Tensor, "is_mps", True):
        output = conv(images)
    assert output.is_contiguous() and not conv(images).is_contiguous()
    assert output.allclose(conv(images), atol=1e-6)


def test_the_benchmark_measures_without_proc_or_pss(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "CPU_INFO", tmp_path / "missing")
    monkeypatch.setattr(psutil.Process, "memory_full_info", Mock(side_effect=psutil.AccessDenied))
    assert " cores of " in measure.hardware()
    assert measure.memory_of(os.getpid(), "rss") > 50
