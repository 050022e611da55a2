"""K-FAC on plain torch layers: what it trains, what it refuses, and which patches it samples."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from a2c import UsageError
from a2c.optim.kfac import MAX_PATCHES, Kfac, sample_turns
from a2c.optim.optimizers import FlatParameters
from tests.parts import alone, step_at

BATCH = 6


def kfac_for(model):
    return Kfac(FlatParameters(model.named_parameters()), model, seed=0, shard=alone(BATCH))


def take_step(kfac, outputs):
    log_probs, values = outputs.flatten(1).log_softmax(1)[:, 0], outputs.flatten(1).mean(1)
    kfac.accumulate_fisher(log_probs[None], values[None])
    kfac.parameters.backward((values.square() - log_probs).mean())
    step_at(kfac, 0.1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (2, 3), "stride": (2, 1), "padding": (0, 1)},
        {"kernel_size": 2, "dilation": 2, "padding": 1, "padding_mode": "circular"},
        {"kernel_size": (2, 3), "padding": "same"},
    ],
    ids=str,
)
def test_the_input_factor_holds_the_patches_that_the_convolution_sees(options, layout):
    """The outputs are y = W x, so their mean outer product must be W A W^T."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 16, bias=False, **options)).to(memory_format=layout)
    kfac = kfac_for(model)
    weight = kfac.parameters.matrices(kfac.parameters.values)["0.weight"].clone()
    take_step(kfac, outputs := model(torch.randn(BATCH, 2, 5, 6)))
    rows = outputs.detach().movedim(1, -1).flatten(0, 2)
    found = weight @ kfac.state_dict()["layers"]["0"]["a"] @ weight.T
    torch.testing.assert_close(found, rows.T @ rows / len(rows))


def test_an_unused_layer_keeps_its_weights_and_its_factors():
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
    kfac, inputs = kfac_for(model), torch.randn(BATCH, 3)
    take_step(kfac, model[0](inputs))
    take_step(kfac, model[1](input=inputs))
    with_ones = nn.functional.pad(inputs, (0, 1), value=1)
    for layer in kfac.state_dict()["layers"].values():
        torch.testing.assert_close(layer["a"], with_ones.T @ with_ones / BATCH)
    before = deepcopy(model)
    take_step(kfac, model[0](inputs))
    assert [old.weight.equal(new.weight) for old, new in zip(before, model, strict=True)] == [0, 1]


def with_a_scale():
    module = nn.Module()
    module.log_std = nn.Parameter(torch.ones(2))
    return module


def with_tied_weights():
    layers = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    layers[1].weight = layers[0].weight
    return layers


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: nn.LayerNorm(2), "encoder.bias"),
        (lambda: nn.Conv2d(2, 2, 1, groups=2), "encoder.bias"),
        (with_a_scale, "encoder.log_std"),
        (with_tied_weights, "encoder.0."),
    ],
)
def test_other_parameters_are_refused_by_name_unless_they_are_frozen(make, named):
    model = nn.ModuleDict({"encoder": make(), "critic": nn.Linear(2, 1)})
    with pytest.raises(UsageError, match=named):
        kfac_for(deepcopy(model))
    model.encoder.requires_grad_(False)
    assert list(kfac_for(model).state_dict()["layers"]) == ["critic"]


def test_a_weight_that_is_used_without_its_layer_is_refused_by_name():
    model = nn.ModuleDict({"hidden": nn.Linear(3, 3), "head": nn.Linear(3, 3)})
    kfac = kfac_for(model)
    with pytest.raises(UsageError, match="cannot train hidden"):
        take_step(kfac, model.head(torch.ones(BATCH, 3) @ model.hidden.weight))


@pytest.mark.parametrize(("steps", "envs"), [(20, 32), (20, 16), (5, 16), (64, 12), (20, 7)])
def test_patches_come_evenly_from_all_environments_and_from_all_samples_in_turn(steps, envs):
    stride = -(-steps * envs * 400 // MAX_PATCHES)
    chosen = np.array([sample_turns(steps, envs, 400) == update for update in range(stride)])
    assert (chosen.sum(0) == 1).all()
    assert np.ptp(chosen.sum(1), axis=1).max() <= 1


def test_turns_of_different_sizes_each_give_the_mean_over_their_own_patches(monkeypatch):
    monkeypatch.setattr("a2c.optim.kfac.MAX_PATCHES", 7)  # Of 24, so there are 4 turns.
    monkeypatch.setattr("a2c.optim.kfac.STATISTICS_DECAY", 0)
    model = nn.Sequential(nn.Conv2d(2, 3, 1))
    kfac, images = kfac_for(model), torch.randn(BATCH, 2, 2, 2)
    for chosen in ([0, 4], [1, 5], [2], [3], [0, 4]):
        take_step(kfac, model(images))
        rows = nn.functional.pad(images[chosen].movedim(1, -1).flatten(0, 2), (0, 1), value=1)
        found = kfac.state_dict()["layers"]["0"]["a"]
        torch.testing.assert_close(found, rows.T @ rows / len(rows))
