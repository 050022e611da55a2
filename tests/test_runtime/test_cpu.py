"""The CPU's fast paths. oneDNN's product is turned on whatever the processor."""

import os
import subprocess
import sys
from unittest.mock import Mock

import psutil
import pytest
import torch
from torch import nn

from a2c.networks.encoders import Dense
from a2c.runtime import cpu
from a2c.runtime.devices import using_threads
from tests.running import ROOT, eventually


def first(layer, inputs):
    return torch.autograd.grad(layer(inputs).tanh().sum(), [inputs, *layer.parameters()])


def second(layer, inputs):
    (slope,) = torch.autograd.grad(layer(inputs).tanh().sum(), inputs, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [inputs, *layer.parameters()])


def jacobian(layer, inputs):
    return torch.func.jacrev(lambda rows: layer(rows).tanh().sum(1))(inputs)


@pytest.mark.skipif(cpu.onednn_linear is None, reason="this torch has no oneDNN")
@pytest.mark.parametrize("derivative", [first, second, jacobian])
def test_derivatives_through_dense_equal_those_through_linear(derivative, monkeypatch):
    monkeypatch.setattr(cpu, "HAS_ONEDNN_AVX512", True)
    monkeypatch.setattr(cpu, "onednn_linear", spy := Mock(wraps=cpu.onednn_linear))
    torch.manual_seed(0)
    dense, linear = Dense(256, 200), nn.Linear(256, 200)
    linear.load_state_dict(dense.state_dict())
    inputs = torch.randn(3, 256, requires_grad=True)
    found, expected = derivative(dense, inputs), derivative(linear, inputs)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert spy.called == (derivative is not jacobian)


@pytest.mark.slow
def test_one_variable_turns_every_private_function_off():
    script = "from a2c.runtime.cpu import *; print(fused_adam, onednn_linear)"
    environment = os.environ | {"A2C_PUBLIC_OPS_ONLY": "1"}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment)
    assert said.split() == [b"None"] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU's runtime ends its idle threads")
def test_resting_ends_the_idle_threads_and_changes_no_result():
    values = torch.rand(10**6)
    with using_threads(3):
        before, threads = values.sum(), psutil.Process().num_threads()
        cpu.rest_threads()
        eventually(lambda: psutil.Process().num_threads() <= threads - 2)
        assert values.sum() == before and torch.get_num_threads() == 3
