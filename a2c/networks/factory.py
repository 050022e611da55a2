"""Builds the network that a run's settings describe, for training and for loading alike."""

from dataclasses import replace
from math import prod

import numpy as np
from gymnasium.spaces import Box
from torch import nn

from a2c.envs.actions import ActionMapper
from a2c.envs.class_spec import ClassSpec
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvSetupError
from a2c.envs.observations import ObsFormat, ObsPreprocessor
from a2c.errors import UsageError
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.autoencoder import CODE_SIZE, FrozenEncoder
from a2c.networks.cores import FeedForward, Lstm
from a2c.networks.custom_encoder import CustomEncoder
from a2c.networks.encoders import Encoder, MlpEncoder, NestedEncoder, image_encoder
from a2c.networks.heads import policy_head
from a2c.networks.layers import Dense
from a2c.networks.normalizers import ObsNormalizer, RobustObsNormalizer
from a2c.networks.q_critic import QCritic
from a2c.runtime.seeding import seeded_init
from a2c.settings.config import Config, is_own_class

# These bound the Q critic's values. A wider range would make its bins coarse.
SHORTEST_HORIZON, LONGEST_HORIZON = 100, 1000


def build_model(config: Config, spaces: EnvSpaces) -> ActorCritic:
    """Returns a model on the CPU and in eval mode, with weights that depend only on the seed."""
    obs_format = spaces.observations
    own_class = _own_class(config)  # Before the seeding, since importing it may draw numbers.
    with seeded_init(config.seed):
        frozen_encoder = None
        if config.encoder_from:
            frozen_network = config.frozen_network or config.network
            frozen_encoder = FrozenEncoder(frozen_network, obs_format).requires_grad_(False)
            obs_format = ObsFormat((CODE_SIZE,))
        if config.normalize_obs:
            obs_format = replace(obs_format, dtype="float32")
        encoder: Encoder
        if own_class:
            codes = Box(-np.inf, np.inf, (CODE_SIZE,))
            source = codes if frozen_encoder else spaces.observation_space
            encoder = CustomEncoder(
                own_class, source, spaces.frame_size, obs_format, config.num_stack
            )
        else:
            encoder = _built_in_encoder(config, obs_format)
        core: FeedForward | Lstm = FeedForward(encoder.features)
        if config.recurrent_policy:
            core = Lstm(encoder.features, config.hidden_size)
        features = core.features // 2 if encoder.has_towers else core.features
        actor = policy_head(features, ActionMapper(spaces.action_space, config.action_scale))
        # Normalized advantages magnify a random critic's noise, which can then fix the policy
        # before a sparse reward is found. Those of a critic of 0 are 0 until the first reward.
        starts_at_zero = config.normalizer == "robust" and config.normalize_advantages
        critic = Dense(features, 1, gain=0.0 if starts_at_zero else 1.0)
        q_critic = None
        if config.replay_method == "mac":
            q_critic = QCritic(features, spaces.actions.nvec, _largest_value(config))
    normalizer = _normalizer(config, spaces, obs_format, encoder) if config.normalize_obs else None
    parts = encoder, core, actor, critic, frozen_encoder, normalizer
    return ActorCritic(*parts, obs_format, config.num_stack, q_critic).eval()


def _largest_value(config: Config) -> float:
    """Returns the value of a reward of 1 at every step."""
    return max(1 / max(1 - config.gamma, 1 / LONGEST_HORIZON), SHORTEST_HORIZON)


def _normalizer(
    config: Config, spaces: EnvSpaces, obs_format: ObsFormat, encoder: Encoder
) -> ObsNormalizer:
    if config.normalizer == "classic":
        return ObsNormalizer(obs_format.shape)
    if not isinstance(encoder, CustomEncoder) or spaces.observations.is_image:
        return RobustObsNormalizer(obs_format)
    spared = ObsPreprocessor(spaces.observation_space, spaces.frame_size).integers_and_images()
    return RobustObsNormalizer(obs_format, spared.tolist(), spares_whole_numbers=encoder.looks_up)


def _own_class(config: Config) -> ClassSpec | None:
    if not is_own_class(config.network):
        return None
    try:
        named, kwargs = config.network, config.network_kwargs
        return ClassSpec.read(
            named, nn.Module, "network", first_argument="the observation space", kwargs=kwargs
        )
    except EnvSetupError as error:
        raise UsageError(str(error)) from error


def _built_in_encoder(config: Config, obs_format: ObsFormat) -> Encoder:
    shape, scale = obs_format.stacked_shape(config.num_stack), obs_format.scale
    size, norm = config.hidden_size, config.layer_norm
    if config.network == "mlp" or config.encoder_from:
        towers = 1 if config.recurrent_policy or config.encoder_from else 2
        depth = config.hidden_layers
        return MlpEncoder(prod(shape), size, scale, towers=towers, depth=depth, layer_norm=norm)
    if obs_format.inner_images:
        return NestedEncoder(config.network, obs_format, config.num_stack, size, layer_norm=norm)
    # The A3C networks feed their convolutions straight to the LSTM.
    skips_dense = config.network.startswith("a3c") and config.recurrent_policy
    return image_encoder(
        config.network, shape, None if skips_dense else size, scale, layer_norm=norm
    )
