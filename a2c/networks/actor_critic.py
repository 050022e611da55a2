"""The network that gives both the policy and the value function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from a2c.envs.observations import ObsFormat
from a2c.networks.distributions import Distribution
from a2c.networks.encoders import Encoder, FrozenEncoder
from a2c.networks.heads import PolicyHead, QCritic
from a2c.networks.layers import Dense
from a2c.networks.normalizers import ObsNormalizer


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

    `nn.LSTM` cannot reset within a sequence, and `nn.LSTMCell` would multiply the inputs one
    step at a time. Here only the recurrent product is in the loop.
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


class ActorCritic(nn.Module):
    """An encoder, then a core (an LSTM, or nothing), then a policy head and a value head.

    Its input is frame stacks of `stack_shape`. Each observation passes through `prepare` before
    it joins a stack, and then has `input_format`.
    """

    def __init__(
        self,
        encoder: Encoder,
        core: FeedForward | Lstm,
        actor: PolicyHead,
        critic: Dense,
        q_critic: QCritic | None,
        frozen_encoder: FrozenEncoder | None,
        normalizer: ObsNormalizer | None,
        input_format: ObsFormat,
        num_stack: int,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.core = core
        self.actor = actor
        self.critic = critic
        self.q_critic = q_critic  # Only the mean actor-critic's loss uses it.
        # These two are registered under the names that checkpoints have for them.
        self.add_module("coder", frozen_encoder)
        self.add_module("normaliser", normalizer)
        self.input_format = input_format
        self.num_stack = num_stack
        self.stack_shape = input_format.stacked_shape(num_stack)
        self._has_towers = encoder.has_towers
        self._in_bfloat16 = False

    @property
    def frozen_encoder(self) -> FrozenEncoder | None:
        """The pretrained encoder that single observations pass through, if there is one."""
        return cast("FrozenEncoder | None", self._modules["coder"])

    @property
    def normalizer(self) -> ObsNormalizer | None:
        """The running statistics that standardize observations, if there are any."""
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

    def initial_state(self, num_envs: int) -> Tensor:
        """Returns the LSTM's state [N, S] at the start of an episode."""
        return torch.zeros(num_envs, self.core.state_size, device=self.device)

    def prepare(self, observations: Tensor) -> Tensor:
        """Makes single observations [N, ...] ready for a stack. By default it changes nothing."""
        return self.normalize(self.encode_frozen(observations))

    def encode_frozen(self, observations: Tensor) -> Tensor:
        """Does the first half of `prepare`, which applies the frozen encoder if there is one."""
        return observations if self.frozen_encoder is None else self.frozen_encoder(observations)

    def normalize(self, observations: Tensor) -> Tensor:
        """Does the second half of `prepare`, which applies the normalizer if there is one."""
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
        # A cached cast of the weights would be baked into a CUDA graph.
        with torch.autocast(observations.device.type, torch.bfloat16, cache_enabled=False):
            return encoder(observations).float()
