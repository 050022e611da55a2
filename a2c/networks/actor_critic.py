"""The policy and the value function, in one pass over any number of steps."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from a2c.networks.cores import FeedForward, Lstm
from a2c.networks.distributions import Distribution
from a2c.networks.encoders import Encoder
from a2c.networks.heads import CategoricalHead, GaussianHead
from a2c.networks.layers import Dense
from a2c.networks.normalisers import FrameNormaliser


@dataclass(frozen=True)
class PolicyOutput:
    distribution: Distribution
    values: Tensor  # [T, N]
    features: Tensor  # [T, N, F]: the last hidden layer.
    state: Tensor  # [N, S]: after the last step.


class ActorCritic(nn.Module):
    def __init__(
        self,
        encoder: Encoder,
        core: FeedForward | Lstm,
        actor: CategoricalHead | GaussianHead,
        critic: Dense,
        normaliser: FrameNormaliser | None,
    ) -> None:
        super().__init__()
        self.encoder, self.core, self.actor, self.critic = encoder, core, actor, critic
        # Held here so that the statistics go wherever the weights go.
        self.normaliser = normaliser
        self._has_towers = encoder.has_towers

    def forward(
        self,
        observations: Tensor,
        state: Tensor,
        starts: Tensor,
        action_masks: Tensor | None = None,
    ) -> PolicyOutput:
        """`observations` are [T, N, ...] stacks of prepared frames. Acting is T = 1.

        `starts[t, n]` says that observation t opens an episode of environment n.
        """
        encoded = self.encoder(observations.flatten(0, 1))
        features, state = self.core(encoded.view(*starts.shape, -1), state, starts)
        for_actor, for_critic = features.chunk(2, -1) if self._has_towers else (features, features)
        values = self.critic(for_critic).squeeze(-1)
        return PolicyOutput(self.actor(for_actor, action_masks), values, features, state)

    def prepare(self, frames: Tensor) -> Tensor:
        """Single frames, as they enter a stack."""
        return frames if self.normaliser is None else self.normaliser(frames)

    def initial_state(self, num_envs: int) -> Tensor:
        return torch.zeros(num_envs, self.core.state_size, device=self.critic.weight.device)
