"""--layer-norm, in each of the built-in encoders."""

import numpy as np
import pytest
import torch

import a2c
from a2c.networks.encoders import MlpEncoder
from tests.own_parts import OWN
from tests.parts import parts
from tests.policies import IMAGES, SMALL
from tests.running import TOY


def test_each_tower_of_the_mlp_is_normalized_by_itself():
    encoder = MlpEncoder(3, 8, 1.0, towers=2, layer_norm=True)
    observations = torch.linspace(-2, 3, 12).view(4, 3)
    towers = []
    for tower in (0, 1):
        x = observations.numpy()
        for layer in (encoder.first[tower], encoder.second[tower]):
            x = x @ layer.weight.detach().numpy().T
            x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
            x = x.clip(min=0)
        towers.append(x)
    with torch.no_grad():
        np.testing.assert_allclose(encoder(observations), np.hstack(towers), atol=1e-5)
        np.testing.assert_allclose(encoder.for_actor(observations), towers[0], atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [IMAGES, IMAGES | {"network": "impala"}, SMALL | {"env_name": TOY + "Nested-v0"}],
    ids=["convolutions", "impala", "nested"],
)
def test_the_features_do_not_grow_with_the_weights(settings):
    with parts(**settings, layer_norm=True) as run, torch.no_grad():
        encoder, observations = run.model.encoder, run.collector.collect(0)[0].observations[-1]
        before = encoder(observations)
        for parameter in encoder.parameters():
            parameter.mul_(10 if parameter.ndim == 2 else 1)
        assert before.max() > 0.5
        torch.testing.assert_close(encoder(observations), before, atol=0.05, rtol=0.05)


def test_a_users_encoder_refuses_the_flag_but_takes_the_preset():
    task = {"env_name": "CartPole-v1", "network": OWN + "Plain"}
    with pytest.raises(a2c.UsageError, match="layer_norm=True does nothing without a built-in"):
        a2c.resolve(a2c.Config(**task, layer_norm=True))
    assert a2c.resolve(a2c.Config(**task, preset="turbo")).replay_ratio > 0
