from unittest.mock import patch

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

from a2c import Config
from a2c.envs.env_spaces import EnvSpaces
from a2c.networks.actor_critic import Lstm, build_model
from a2c.networks.encoders import Dense, ImageEncoder
from a2c.runtime.cpu import ARE_ALLOWED, HAS_ONEDNN_AVX512, HUGE_BATCH, tanh

ATARI = EnvSpaces(Box(0, 255, (84, 84, 1), "uint8"), Discrete(6))


def test_the_default_network_is_initialised_as_published():
    model = build_model(Config(), ATARI)
    assert sum(parameter.numel() for parameter in model.parameters()) == 1_687_719
    gains = {"actor.linear": 0.01, "critic": 1.0}
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            rows = layer.weight.detach().flatten(1) / gains.get(name, 2**0.5)
            torch.testing.assert_close(rows @ rows.T, torch.eye(len(rows)), atol=1e-4, rtol=0)
            assert not layer.bias.any()


@pytest.mark.skipif(not HAS_ONEDNN_AVX512, reason="this CPU uses torch's plain product")
def test_the_onednn_product_equals_the_plain_one():
    dense, x = Dense(400, 300), torch.randn(7, 400, requires_grad=True)
    nn.init.normal_(dense.bias)
    inputs, grad = (x, dense.weight, dense.bias), torch.randn(7, 300)
    fast, plain = dense(x), nn.functional.linear(*inputs)
    assert "OneDnn" in type(fast.grad_fn).__name__
    torch.testing.assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(output, inputs, grad) for output in (fast, plain)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_huge_layer_on_a_few_rows_equals_the_plain_product(monkeypatch):
    dense, x = Dense(2000, 500), torch.randn(7, 2000)
    nn.init.normal_(dense.bias)
    expected = nn.functional.linear(x, dense.weight, dense.bias)
    # With the other two products out of reach, only the swapped one can give the result.
    monkeypatch.setattr("a2c.runtime.cpu.HAS_ONEDNN_AVX512", False)
    monkeypatch.delattr(nn.functional, "linear")
    torch.testing.assert_close(dense(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (3, 7), (10, 10), (2, 30), (21, 33), (42, 42), (42, 40)])
def test_the_small_network_sees_every_pixel(size):
    encoder = ImageEncoder("small", (*size, 1), 8, 1.0)
    for parameter in encoder.parameters():
        nn.init.constant_(parameter, 0.1)
    image = torch.ones(1, *size, 1, requires_grad=True)
    encoder(image).sum().backward()
    assert (image.grad > 0).all()


@pytest.mark.parametrize(("steps", "resets"), [(9, 0.3), (60, 0.003)], ids=["loop", "fused"])
def test_the_lstm_equals_torchs_cell_restarted_for_each_episode(steps, resets):
    torch.manual_seed(0)
    core, cell = Lstm(3, 4), nn.LSTMCell(3, 4)
    core.from_input.weight, core.from_input.bias = cell.weight_ih, cell.bias_ih
    core.from_hidden.weight, core.from_hidden.bias = cell.weight_hh, cell.bias_hh
    features, state = torch.randn(steps, 5, 3), torch.randn(5, 8)
    starts = torch.rand(steps, 5) < resets
    starts[0, 0] = starts[4, 1] = True
    with patch.object(core, "_fused", wraps=core._fused) as fused:
        outputs, last_state = core(features, state, starts)
    assert fused.called == (steps == 60)
    for env in range(5):
        carried = state[env].chunk(2)
        for t in range(steps):
            carried = cell(features[t, env], None if starts[t, env] else carried)
            torch.testing.assert_close(outputs[t, env], carried[0])
        torch.testing.assert_close(last_state[env], torch.cat(carried))


@pytest.mark.parametrize("network", ["nature", "small", "a3c-elu", "mlp"])
def test_stepping_equals_unrolling_across_resets(network):
    torch.manual_seed(0)
    model = build_model(Config(network=network, recurrent_policy=True, hidden_size=16), ATARI)
    observations = torch.randint(256, (6, 3, 84, 84, 4), dtype=torch.uint8)
    state, starts = torch.randn(3, 32), torch.rand(6, 3) < 0.3
    unrolled = model(observations, state, starts)
    for t in range(6):
        step = model(observations[t : t + 1], state, starts[t : t + 1])
        state = step.state
        torch.testing.assert_close(step.values[0], unrolled.values[t])
        torch.testing.assert_close(step.distribution.logits[0], unrolled.distribution.logits[t])
    torch.testing.assert_close(state, unrolled.state)


def test_the_tanh_of_a_huge_batch_is_torchs_with_two_derivatives():
    x = torch.linspace(-30, 30, HUGE_BATCH, requires_grad=True)

    def derivatives(function):
        (first,) = torch.autograd.grad((y := function(x.clone())).sum(), x, create_graph=True)
        return y, first, *torch.autograd.grad(first.sum(), x)

    assert "Sigmoid" in tanh(x.clone()).grad_fn.name() or not ARE_ALLOWED
    torch.testing.assert_close(derivatives(tanh), derivatives(torch.tanh), atol=2e-6, rtol=0)
