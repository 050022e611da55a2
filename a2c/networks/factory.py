"""Builds the network that a run's settings describe, for training and for loading alike."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from torch import nn

from a2c.envs.actions import ActionMapper
from a2c.envs.classes import ClassSpec
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvSetupError
from a2c.envs.observations import ObsFormat, ObsPreprocessor
from a2c.errors import UsageError
from a2c.networks.actor_critic import ActorCritic, FeedForward, Lstm
from a2c.networks.custom_encoder import CustomEncoder
from a2c.networks.encoders import (
    CODE_SIZE,
    Encoder,
    FrozenEncoder,
    MlpEncoder,
    NestedEncoder,
    image_encoder,
)
from a2c.networks.heads import QCritic, policy_head
from a2c.networks.layers import Dense
from a2c.networks.normalizers import ObsNormalizer
from a2c.runtime.seeding import seeded_init
from a2c.settings.config import Config, is_own_class

# The Q critic's range of values is the horizon 1 / (1 - gamma), held within these bounds. A wider
# range would make its bins coarse.
MIN_HORIZON = 100
MAX_HORIZON = 1000


def build_model(config: Config, spaces: EnvSpaces) -> ActorCritic:
    """Returns a model on the CPU and in eval mode, with weights that depend only on the seed."""
    own_class = _own_class(config)  # Before the seeding, since importing it may draw numbers.
    is_robust = config.normalizer == "robust"
    input_format = ObsFormat((CODE_SIZE,)) if config.encoder_from else spaces.observations
    # A user's encoder may have been pretrained on plain pixels, so the robust normalizer leaves
    # its images alone. Where one image is the whole input, there is nothing left to normalize.
    leaves_input_alone = own_class is not None and is_robust and input_format.is_image
    has_normalizer = config.normalize_obs and not leaves_input_alone
    if has_normalizer:
        input_format = replace(input_format, dtype="float32")

    with seeded_init(config.seed):
        frozen_encoder = None
        if config.encoder_from:
            network = config.frozen_network or config.network
            frozen_encoder = FrozenEncoder(network, spaces.observations).requires_grad_(False)
        encoder: Encoder
        if own_class:
            codes = Box(-np.inf, np.inf, (CODE_SIZE,))
            space = codes if frozen_encoder else spaces.observation_space
            encoder = CustomEncoder(
                own_class, space, spaces.frame_size, input_format, config.num_stack
            )
        else:
            encoder = _built_in_encoder(config, input_format)
        core: FeedForward | Lstm = FeedForward(encoder.features)
        if config.recurrent_policy:
            core = Lstm(encoder.features, config.hidden_size)
        features = core.features // 2 if encoder.has_towers else core.features
        actor = policy_head(features, ActionMapper(spaces.action_space, config.action_scale))
        # Normalized advantages magnify a random critic's noise, which can fix the policy before a
        # sparse reward is found. With a critic of 0, the advantages are 0 until the first reward.
        starts_at_zero = is_robust and config.normalize_advantages
        critic = Dense(features, 1, gain=0.0 if starts_at_zero else 1.0)
        q_critic = None
        if config.replay_method == "mac":
            horizon = 1 / max(1 - config.gamma, 1 / MAX_HORIZON)
            q_critic = QCritic(features, spaces.actions.nvec, max(horizon, MIN_HORIZON))

    model = ActorCritic(
        encoder=encoder,
        core=core,
        actor=actor,
        critic=critic,
        q_critic=q_critic,
        frozen_encoder=frozen_encoder,
        normalizer=_normalizer(config, spaces, input_format, encoder) if has_normalizer else None,
        input_format=input_format,
        num_stack=config.num_stack,
    )
    if config.normalize_obs and leaves_input_alone:
        model.register_load_state_dict_pre_hook(_add_saved_normalizer)  # type: ignore[no-untyped-call]
    return model.eval()


def _normalizer(
    config: Config, spaces: EnvSpaces, input_format: ObsFormat, encoder: Encoder
) -> ObsNormalizer:
    is_robust = config.normalizer == "robust"
    if not (is_robust and isinstance(encoder, CustomEncoder)) or config.encoder_from:
        return ObsNormalizer(input_format, is_robust=is_robust)
    exempt = ObsPreprocessor(spaces.observation_space, spaces.frame_size).integers_and_images()
    return ObsNormalizer(
        input_format,
        is_robust=True,
        exempt=exempt.tolist(),
        exempts_whole_numbers=encoder.casts_to_integers,
    )


def _add_saved_normalizer(model: ActorCritic, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Gives a user's image encoder a normalizer, if the weights being loaded learnt behind one."""
    if model.normalizer is None and f"{prefix}normaliser.mean" in state:
        assert isinstance(model.encoder, CustomEncoder)
        model.encoder.scales_bytes = False
        model.input_format = replace(model.input_format, dtype="float32")
        normalizer = ObsNormalizer(model.input_format, is_robust=True)
        model.add_module("normaliser", normalizer.to(model.device).eval())


def _own_class(config: Config) -> ClassSpec | None:
    if not is_own_class(config.network):
        return None
    try:
        return ClassSpec.read(
            config.network,
            nn.Module,
            "network",
            first_argument="the observation space",
            kwargs=config.network_kwargs,
        )
    except EnvSetupError as error:
        raise UsageError(str(error)) from error


def _built_in_encoder(config: Config, obs_format: ObsFormat) -> Encoder:
    shape = obs_format.stacked_shape(config.num_stack)
    scale = obs_format.scale
    size = config.hidden_size
    norm = config.layer_norm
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
