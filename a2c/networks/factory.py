"""The network that a run's settings describe, for training and for loading alike."""

from math import prod

import numpy as np
import torch

from a2c.networks.actor_critic import ActorCritic
from a2c.networks.cores import FeedForward, Lstm
from a2c.networks.encoders import ConvEncoder, Encoder, MlpEncoder, NestedEncoder
from a2c.networks.heads import CategoricalHead, GaussianHead
from a2c.networks.layers import Dense
from a2c.networks.normalisers import FrameNormaliser
from a2c.settings.config import Config
from envs.interface import Interface
from envs.observations import FrameFormat


def build_model(config: Config, interface: Interface) -> ActorCritic:
    frames, actions = interface.frames, interface.actions
    with torch.random.fork_rng(devices=[]):  # The caller's generator is left as it was.
        # Hashed, because the generator reads only a seed's lowest 32 bits.
        seed = np.random.SeedSequence(config.seed).generate_state(1)[0]
        torch.default_generator.manual_seed(int(seed))
        encoder = _encoder(config, frames)
        core: FeedForward | Lstm = FeedForward(encoder.features)
        if config.recurrent_policy:
            core = Lstm(encoder.features, config.hidden_size)
        features = core.features // 2 if encoder.has_towers else core.features
        actor: CategoricalHead | GaussianHead
        if actions.choices:
            actor = CategoricalHead(features, actions.choices)
        else:
            actor = GaussianHead(features, actions.width)
        normaliser = FrameNormaliser(frames.shape) if config.normalize_obs else None
        return ActorCritic(encoder, core, actor, Dense(features, 1, gain=1.0), normaliser)


def _encoder(config: Config, frames: FrameFormat) -> Encoder:
    shape = frames.stacked_shape(config.num_stack)
    scale = 1 / 255 if frames.dtype == "uint8" and not config.normalize_obs else 1.0
    if config.network == "mlp":
        towers = 1 if config.recurrent_policy else 2
        return MlpEncoder(prod(shape), config.hidden_size, scale, towers=towers)
    if frames.inner_images:
        return NestedEncoder(config.network, frames, config.num_stack, config.hidden_size)
    # The A3C networks feed their convolutions straight to the LSTM.
    skips_dense = config.network.startswith("a3c") and config.recurrent_policy
    return ConvEncoder(config.network, shape, None if skips_dense else config.hidden_size, scale)
