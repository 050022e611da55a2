"""The network that gives both the policy and the value function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from math import prod
from typing import Any, cast

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from a2c.envs.actions import ActionMapper
from a2c.envs.classes import ClassSpec
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvSetupError
from a2c.envs.observations import ObsFormat, ObsPreprocessor
from a2c.errors import UsageError
from a2c.networks import encoders
from a2c.networks.encoders import CODE_SIZE, CustomEncoder, Dense, Encoder, FrozenEncoder
from a2c.networks.heads import Distribution, policy_head
from a2c.networks.normalizers import ObsNormalizer
from a2c.networks.q_critics import QCritic, TwinQCritic
from a2c.runtime.cpu import takes_shortcuts
from a2c.runtime.seeding import seeded_init
from a2c.settings.config import Config, is_own_class

# The Q critic's range of values is the horizon 1 / (1 - gamma), held within these bounds. A wider
# range would make its bins coarse.
MIN_HORIZON, MAX_HORIZON = 100, 1000
# torch's LSTM kernel is slow to start, so it is faster than a loop only on longer stretches.
MIN_FUSED_STEPS = 10


@dataclass(frozen=True)
class PolicyOutput:
    """The network's output for T steps of N environments."""

    distribution: Distribution  # Over actions [T, N, A].
    values: Tensor  # [T, N]
    features: Tensor  # [T, N, F] The last hidden layer.
    state: Tensor  # [N, S] The LSTM's state after the last step. S is 0 without one.


class FeedForward(nn.Module):
    """The core of a policy without memory. It passes the features on unchanged."""

    state_size = 0

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features = features

    def forward(self, features: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        return features, state

    step = forward


class Lstm(nn.Module):
    """An LSTM core. Each environment's state is zeroed before the first step of an episode.

    `nn.LSTM` cannot reset within a sequence, so its kernel serves only where resets are rare.
    Otherwise there is a loop over the steps, which holds only the recurrent product.
    """

    def __init__(self, inputs: int, hidden_size: int) -> None:
        super().__init__()
        self.features = hidden_size
        self.state_size = 2 * hidden_size
        self.from_input = Dense(inputs, 4 * hidden_size, gain=1.0)
        self.from_hidden = Dense(hidden_size, 4 * hidden_size, gain=1.0)

    def forward(self, features: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the outputs [T, N, H] for features [T, N, F], and the last state [N, 2H].

        `state` joins the hidden state and the cell state. It is zeroed where `starts` is true.
        """
        if len(starts) > MIN_FUSED_STEPS and self._may_be_fused(features):
            resets = starts[1:].any(1).nonzero()[:, 0].add_(1).tolist()
            if len(starts) > MIN_FUSED_STEPS * (len(resets) + 1):
                return self._fused(features, state, starts, resets)
        from_inputs = self.from_input(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        hidden, cell = state.chunk(2, dim=1)
        keeps = (~starts)[..., None]
        outputs = []
        for from_input, keep in zip(from_inputs.unbind(), keeps.unbind(), strict=True):
            gates = from_input + self.from_hidden(hidden * keep)
            in_gate, forget_gate, content, out_gate = gates.chunk(4, dim=1)
            cell = forget_gate.sigmoid() * cell * keep + in_gate.sigmoid() * content.tanh()
            hidden = out_gate.sigmoid() * cell.tanh()
            outputs.append(hidden)
        return torch.stack(outputs), torch.cat([hidden, cell], 1)

    def step(self, features: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Does the same as `forward` for one step, without the axis T."""
        outputs, state = self.forward(features[None], state, starts[None])
        return outputs[0], state

    def _may_be_fused(self, features: Tensor) -> bool:
        """K-FAC watches the two layers through hooks, so for it they must be called."""
        return takes_shortcuts(features) and not self.from_hidden._forward_hooks

    def _fused(
        self, features: Tensor, state: Tensor, starts: Tensor, resets: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Runs the kernel of `nn.LSTM` on each stretch of steps between two `resets`."""
        layers = self.from_input, self.from_hidden
        weights = [layer.weight for layer in layers] + [layer.bias for layer in layers]
        hidden, cell = state[None].chunk(2, dim=2)
        outputs = []
        for first, stretch in zip([0, *resets], features.tensor_split(resets), strict=True):
            keep = ~starts[first, :, None]
            output, hidden, cell = torch.lstm(
                stretch, (hidden * keep, cell * keep), weights, has_biases=True, num_layers=1,
                dropout=0.0, train=True, bidirectional=False, batch_first=False,
            )  # fmt: skip
            outputs.append(output)
        return torch.cat(outputs), torch.cat([hidden, cell], 2)[0]


class ActorCritic(nn.Module):
    """An encoder, then a core (an LSTM, or nothing), then a policy head and a value head.

    Its input is frame stacks of `stack_shape`. Each observation passes through `prepare` before
    it joins a stack, and then has `input_format`. `own_class` is a user's class for the encoder.
    """

    def __init__(self, config: Config, spaces: EnvSpaces, own_class: ClassSpec | None) -> None:
        super().__init__()
        num_stack, is_robust = config.num_stack, config.normalizer == "robust"
        inputs, space, frozen = spaces.observations, spaces.observation_space, None
        if config.encoder_from:
            frozen = FrozenEncoder(config.frozen_network or config.network, inputs)
            frozen.requires_grad_(False)
            inputs, space = ObsFormat((CODE_SIZE,)), Box(-np.inf, np.inf, (CODE_SIZE,))
        # A user's encoder may have been pretrained on plain pixels, so the robust normalizer leaves
        # its images alone. Where one image is the whole input, there is nothing left to normalize.
        normalizes = config.normalize_obs and not (own_class and is_robust and inputs.is_image)
        if normalizes:
            inputs = replace(inputs, dtype="float32")
        elif config.normalize_obs:
            self.register_load_state_dict_pre_hook(_add_saved_normalizer)  # type: ignore[no-untyped-call]
        self.input_format, self.num_stack = inputs, num_stack
        self.stack_shape = inputs.stacked_shape(num_stack)
        self._in_bfloat16 = False

        is_mac = config.replay_method == "mac"
        has_twin_critics = is_mac and spaces.actions.reals > 0
        self.encoder: Encoder
        if own_class:
            self.encoder = CustomEncoder(own_class, space, spaces.frame_size, inputs, num_stack)
        else:
            self.encoder = _built_in_encoder(config, inputs, has_twin_critics)
        self._has_towers = self.encoder.has_towers
        self.core: FeedForward | Lstm = FeedForward(self.encoder.features)
        if config.recurrent_policy:
            self.core = Lstm(self.encoder.features, config.hidden_size)
        features = self.core.features // 2 if self._has_towers else self.core.features
        mapper = ActionMapper(spaces.action_space, config.action_scale)
        self.actor = policy_head(features, mapper, squashes=is_mac)
        # Normalized advantages magnify a random critic's noise, which can fix the policy before a
        # sparse reward is found. With a critic of 0, the advantages are 0 until the first reward.
        starts_at_zero = is_robust and config.normalize_advantages
        self.critic = Dense(features, 1, gain=0.0 if starts_at_zero else 1.0)
        self.q_critic: QCritic | TwinQCritic | None = None
        # Twin critics are MLPs themselves, so they read the input of the actor's MLP.
        self._q_reads_stacks = has_twin_critics and isinstance(self.encoder, encoders.MlpEncoder)
        max_value = max(1 / max(1 - config.gamma, 1 / MAX_HORIZON), MIN_HORIZON)
        if has_twin_critics:
            size = prod(self.stack_shape) if self._q_reads_stacks else features
            shape = config.hidden_size, config.hidden_layers
            self.q_critic = TwinQCritic(size, mapper, *shape, max_value)
        elif is_mac:
            self.q_critic = QCritic(features, spaces.actions.nvec, max_value)

        normalizer = None
        if normalizes and is_robust and isinstance(self.encoder, CustomEncoder) and not frozen:
            exempt = ObsPreprocessor(space, spaces.frame_size).integers_and_images().tolist()
            normalizer = ObsNormalizer(inputs, is_robust, exempt, self.encoder.casts_to_integers)
        elif normalizes:
            normalizer = ObsNormalizer(inputs, is_robust)
        # These two are registered under the names that checkpoints have for them.
        self.add_module("coder", frozen)
        self.add_module("normaliser", normalizer)

    @property
    def frozen_encoder(self) -> FrozenEncoder | None:
        return cast("FrozenEncoder | None", self._modules["coder"])

    @property
    def normalizer(self) -> ObsNormalizer | None:
        return cast("ObsNormalizer | None", self._modules["normaliser"])

    @property
    def device(self) -> torch.device:
        return self.critic.weight.device

    def forward(
        self,
        observations: Tensor,
        state: Tensor | None = None,
        starts: Tensor | None = None,
        action_masks: Tensor | None = None,
    ) -> PolicyOutput:
        """Runs T steps of N environments in one pass.

        `observations` are stacks [T, N, ...]. `state` [N, S] is the LSTM's state before the first
        step. `starts` [T, N] is true where an observation is the first of an episode, which resets
        the state. `action_masks` [T, N, sum(nvec)] is true where an action is allowed.

        Without `starts`, this runs one step: neither the arguments nor the output have the axis T,
        and `state` may be left out for the start of an episode.
        """
        if state is None:
            state = self.initial_state(observations.shape[0 if starts is None else 1])
        if starts is None:
            no_starts = torch.zeros(len(observations), dtype=torch.bool, device=self.device)
            return self.step(observations, state, no_starts, action_masks)
        encoded = self._encode(self.encoder, observations.flatten(0, 1))
        features, last_state = self.core(encoded.view(*starts.shape, -1), state, starts)
        return self._heads(features, last_state, action_masks)

    def step(
        self, observations: Tensor, state: Tensor, starts: Tensor, action_masks: Tensor | None
    ) -> PolicyOutput:
        """Does the same as `forward` for one step, without the axis T."""
        features, state = self.core.step(self._encode(self.encoder, observations), state, starts)
        return self._heads(features, state, action_masks)

    def act(
        self,
        observations: Tensor,
        state: Tensor,
        starts: Tensor,
        action_masks: Tensor | None,
        noise: Tensor | None,
        epsilon: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """Returns the actions [N, A] for one step, and the next state. The critic is skipped.

        The first four arguments are those of `step`. The actions are sampled with `noise`
        from `actor.noise`, or are the likeliest if that is None.
        """
        encoded = self._encode(self.encoder.for_actor, observations)
        features, state = self.core.step(encoded, state, starts)
        distribution = self.actor.forward(features, action_masks).mixed_with_uniform(epsilon)
        return distribution.mode() if noise is None else distribution.sample(noise), state

    def critic_features(self, features: Tensor) -> Tensor:
        """Returns the part of `PolicyOutput.features` that a critic reads."""
        return features.chunk(2, -1)[1] if self._has_towers else features

    def q_inputs(self, stacks: Tensor, features: Tensor) -> Tensor:
        """Returns what the Q critic reads [B, F] of B stacks, which gave these `features`."""
        if self._q_reads_stacks:
            return stacks.flatten(1) * self.input_format.scale
        return self.critic_features(features)

    def copy_weights(self) -> dict[str, Tensor]:
        """Returns a `state_dict` that later training leaves as it is."""
        state = self.state_dict()  # A module's extra state need not be a tensor.
        return {name: x.clone() if torch.is_tensor(x) else deepcopy(x) for name, x in state.items()}

    @contextmanager
    def with_weights(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Gives the model this `state_dict` inside the block."""
        own = self.copy_weights()
        self.load_state_dict(weights)
        try:
            yield
        finally:
            self.load_state_dict(own)

    def initial_state(self, num_envs: int) -> Tensor:
        """Returns the LSTM's state [N, S] at the start of an episode."""
        return torch.zeros(num_envs, self.core.state_size, device=self.device)

    def prepare(self, observations: Tensor) -> Tensor:
        """Makes single observations [N, ...] ready for a stack. By default it changes nothing."""
        return self.normalize(self.encode_frozen(observations))

    def encode_frozen(self, observations: Tensor) -> Tensor:
        return observations if self.frozen_encoder is None else self.frozen_encoder(observations)

    def normalize(self, observations: Tensor) -> Tensor:
        return observations if self.normalizer is None else self.normalizer(observations)

    def prepare_stacks(self, stacks: Tensor) -> Tensor:
        """Applies `prepare` to each observation in stacks [N, ...] of raw observations."""
        if self.frozen_encoder is None and self.normalizer is None:
            return stacks
        *older, newest = stacks.chunk(self.num_stack, dim=-1)
        prepared = []
        for observations in older:
            # The zeros before an episode's start are padding, and stay zero as in training.
            is_real = (observations.flatten(1) != 0).any(1).view(-1, *[1] * len(self.stack_shape))
            prepared.append(self.prepare(observations) * is_real)
        return torch.cat([*prepared, self.prepare(newest)], -1)

    @contextmanager
    def mixed_precision(self) -> Iterator[None]:
        """Makes the encoder, which is most of the work, compute in bfloat16 inside the block.

        The core and the heads stay float32, since advantages are small differences of large values.
        """
        self._in_bfloat16 = True
        try:
            yield
        finally:
            self._in_bfloat16 = False

    def _heads(self, features: Tensor, state: Tensor, action_masks: Tensor | None) -> PolicyOutput:
        for_actor, for_critic = features.chunk(2, -1) if self._has_towers else (features, features)
        values = self.critic(for_critic).squeeze(-1)
        return PolicyOutput(self.actor(for_actor, action_masks), values, features, state)

    def _encode(self, encoder: Callable[[Tensor], Tensor], observations: Tensor) -> Tensor:
        if not self._in_bfloat16:
            return encoder(observations)
        # A cached cast of the weights would be baked into a recording.
        with torch.autocast(observations.device.type, torch.bfloat16, cache_enabled=False):
            return encoder(observations).float()


def build_model(config: Config, spaces: EnvSpaces) -> ActorCritic:
    """Returns a model on the CPU and in eval mode, with weights that depend only on the seed."""
    own_class = None
    if is_own_class(config.network):  # It is imported before the seeding, as it may draw numbers.
        try:
            own_class = ClassSpec.read(
                config.network,
                nn.Module,
                "network",
                first_argument="the observation space",
                kwargs=config.network_kwargs,
            )
        except EnvSetupError as error:
            raise UsageError(str(error)) from error
    with seeded_init(config.seed):
        return ActorCritic(config, spaces, own_class).eval()


def _built_in_encoder(config: Config, inputs: ObsFormat, has_twin_critics: bool) -> Encoder:
    shape = inputs.stacked_shape(config.num_stack)
    size, layer_norm = config.hidden_size, config.layer_norm
    if config.network == "mlp" or config.encoder_from:
        towers = 1 if config.recurrent_policy or config.encoder_from or has_twin_critics else 2
        depth = config.hidden_layers
        return encoders.MlpEncoder(prod(shape), size, inputs.scale, layer_norm, towers, depth)
    network, width = config.network, config.width_scale
    if inputs.inner_images:
        return encoders.NestedEncoder(network, inputs, config.num_stack, size, layer_norm, width)
    # A3C's LSTM reads the convolutions, with no dense layer between them.
    dense_size = None if network.startswith("a3c") and config.recurrent_policy else size
    return encoders.ImageEncoder(network, shape, dense_size, inputs.scale, layer_norm, width)


def _add_saved_normalizer(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Gives a user's image encoder a normalizer, if the weights being loaded learnt behind one."""
    if model.normalizer is None and f"{prefix}normaliser.mean" in state:
        model.encoder.scales_bytes = False
        model.input_format = replace(model.input_format, dtype="float32")
        model.normaliser = ObsNormalizer(model.input_format, is_robust=True).to(model.device).eval()
