import pytest
import torch
from torch import nn

from a2c.networks.encoders import Conv, Dense
from a2c.optim.kfac import Kfac
from a2c.optim.optimizers import FlatParameters
from a2c.runtime.seeding import Stream, seed_of
from tests.parts import alone, step_at
from tests.running import TOY, rows, saved, train

BATCH, SCALE, DAMPING = 12, 0.5, 0.01


def as_matrix(weight, bias):
    return torch.cat([weight.flatten(1), bias[:, None]], 1).double()


def damped_inverse_times(gradient, inputs, output_grads):
    """`inputs` and `output_grads` are [samples, places, size], and a dense layer has one place."""
    a = nn.functional.pad(inputs, (0, 1), value=1).flatten(0, 1).double()
    g = output_grads.flatten(0, 1).double()
    fisher = torch.kron(g.T @ g / BATCH, a.T @ a / len(a))
    damped = fisher + DAMPING * torch.eye(len(fisher))
    return torch.linalg.solve(damped, gradient.flatten()).view_as(gradient)


@pytest.mark.parametrize(("lr", "is_clipped"), [(0.25, True), (0.002, False)])
def test_a_step_equals_the_explicit_damped_kronecker_inverse(lr, is_clipped):
    torch.manual_seed(0)
    model = nn.ModuleDict({"conv": Conv(2, 3, 3, 2, 1, SCALE), "dense": Dense(27, 4)})
    flat = FlatParameters(model.named_parameters())
    kfac = Kfac(flat, model, seed=7, shard=alone(BATCH))
    images = torch.randn(BATCH, 2, 5, 5)
    maps = model.conv(images)
    hidden = maps.tanh().flatten(1)
    outputs = model.dense(hidden)
    log_probs, values = outputs[:, :3].log_softmax(1)[:, 1], outputs[:, 3]

    noise = torch.randn(
        BATCH, generator=torch.Generator().manual_seed(seed_of(7, Stream.FISHER, 0))
    )
    likelihood = log_probs - 0.5 * (values - (values + noise).detach()).square()
    at_maps, at_outputs = torch.autograd.grad(likelihood.sum(), [maps, outputs], retain_graph=True)
    kfac.accumulate_fisher(log_probs[None], values[None])
    flat.backward((values.square() - log_probs).mean())
    grads = flat.views(flat.grads)
    gradients = [as_matrix(grads[f"{name}.weight"], grads[f"{name}.bias"]) for name in model]
    patches = nn.functional.unfold(images * SCALE, 3, padding=1, stride=2).mT
    naturals = [
        damped_inverse_times(gradients[0], patches, at_maps.flatten(2).mT),
        damped_inverse_times(gradients[1], hidden.detach()[:, None], at_outputs[:, None]),
    ]
    product = sum((v * g).sum() for v, g in zip(naturals, gradients, strict=True))
    trust = min(1, (0.001 / (lr**2 * product)).sqrt())
    assert (trust < 1) == is_clipped

    before = [as_matrix(layer.weight, layer.bias).detach() for layer in model.values()]
    step_at(kfac, lr)
    for layer, start, natural in zip(model.values(), before, naturals, strict=True):
        moved = start - as_matrix(layer.weight, layer.bias)
        torch.testing.assert_close(moved, lr * (1 - 0.9) * trust * natural, atol=1e-7, rtol=2e-3)


@pytest.mark.slow
def test_acktr_learns_from_pixels_and_keeps_the_parameters_names(tmp_path):
    task = {"env_name": TOY + "BrightSide-v0", "vec_env": "serial", "num_processes": 16}
    acktr = train(tmp_path / "acktr", **task, preset="acktr", num_frames=60_000, target_score=9)
    assert rows(acktr)[-1]["mean_score"] >= 9
    plain = train(tmp_path / "plain", **task, num_frames=80)
    assert saved(acktr)["model"].keys() == saved(plain)["model"].keys()


@pytest.mark.parametrize(
    "settings",
    [{"recurrent_policy": True}, {"rank_reg_type": "maxminusmin"}, {"env_name": "Pendulum-v1"}],
    ids=str,
)
def test_it_moves_every_parameter_of_other_policies(tmp_path, settings):
    task = {"env_name": "CartPole-v1", "preset": "acktr", "num_frames": 1280} | settings
    task["normalize_obs"] = False  # Its statistics are no parameters.
    trained, still = (saved(train(tmp_path / str(lr), **task, lr=lr))["model"] for lr in (0.25, 0))
    assert not any(
        torch.equal(trained[name], still[name])
        for name in trained.keys() - {"actor.has_range", "actor.bounds"}
    )
