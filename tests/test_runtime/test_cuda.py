"""The checks of benchmarks/gpu.py, wherever there is a GPU."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock, patch

import psutil
import pytest
import torch

from benchmarks import gpu_checks, measure
from tests.policies import POLICIES, VECTORS
from tests.running import rows, train


def needs_cuda(test):
    absent = not torch.cuda.is_available()
    return pytest.mark.cuda(pytest.mark.skipif(absent, reason="torch finds no CUDA device")(test))


@needs_cuda
@pytest.mark.parametrize("check", gpu_checks.FOR_EACH_CASE, ids=lambda check: check.__name__)
def test_every_policy(check):
    for settings in gpu_checks.CASES.values():
        check("cuda", settings)


@needs_cuda
@pytest.mark.parametrize("check", gpu_checks.ONCE, ids=lambda check: check.__name__)
def test_checkpoints_and_ranks(check):
    check("cuda")


@needs_cuda
def test_cartpole_is_learnt_through_graphs(tmp_path):
    settings = {"no_cuda": False, "device": "cuda", "cuda_graphs": True, "target_score": 150}
    run = train(tmp_path, env_name="CartPole-v1", num_frames=300_000, **settings)
    assert rows(run)[-1]["mean_score"] >= 150


@pytest.fixture
def off_the_cpu(monkeypatch):
    """Makes the checks' device a CPU that takes a GPU's branches. `fault` may spoil its run."""
    real_parts = gpu_checks.parts

    def choose(fault=lambda run: None):
        @contextmanager
        def parts(*device, **settings):
            if not device:
                with real_parts(**settings) as run:
                    yield run
                return
            as_a_gpu = patch.object(torch.Tensor, "is_cpu", False)
            with ExitStack() as exit_stack:
                with as_a_gpu:
                    run = exit_stack.enter_context(real_parts(**settings))
                fault(run)
                run.learn = as_a_gpu(run.learn)
                yield run

        monkeypatch.setattr(gpu_checks, "parts", parts)

    return choose


@pytest.mark.parametrize("name", POLICIES)
def test_a_gpus_branches_take_the_cpus_steps(name, off_the_cpu):
    off_the_cpu()
    assert gpu_checks.equals_the_cpu("cpu", POLICIES[name]) < 1e-3


def with_wrong_gradient(run):
    run.algorithm.config = replace(run.config, value_loss_coef=0.4)


def with_wrong_bases(run):
    for layer in run.algorithm.optimizer._layers.values():
        layer.unrotate = lambda matrix: matrix


@pytest.mark.parametrize(
    ("fault", "message"),
    [(with_wrong_gradient, "the gradient is off"), (with_wrong_bases, "the step is off")],
)
def test_the_comparison_with_the_cpu_finds_a_fault(fault, message, off_the_cpu):
    off_the_cpu(fault)
    with pytest.raises(AssertionError, match=message):
        gpu_checks.equals_the_cpu("cpu", POLICIES["soap"])


def test_the_comparison_of_graphs_finds_one_that_is_absent_or_does_nothing(monkeypatch):
    with pytest.raises(AssertionError, match="it needs CUDA"):
        gpu_checks.graphs_equal_eager("cpu", VECTORS)
    recorder = SimpleNamespace(warm_up=lambda work: (work(), False))
    recorder.record = lambda work: (lambda: None, work())
    monkeypatch.setattr("a2c.startup.build.Recorder", lambda device: recorder)
    monkeypatch.setattr("a2c.startup.build.can_capture", lambda device: True)
    with pytest.raises(AssertionError, match="the weights are off"):
        gpu_checks.graphs_equal_eager("cpu", VECTORS)


def test_the_benchmark_measures_without_proc_or_pss(monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "CPU_INFO", tmp_path / "missing")
    monkeypatch.setattr(psutil.Process, "memory_full_info", Mock(side_effect=psutil.AccessDenied))
    assert " cores of " in measure.hardware()
    assert measure.memory_of(os.getpid(), "rss") > 50
