"""The intrinsic curiosity module (ICM) of Pathak et al. (2017, arXiv:1705.05363)."""

from math import prod, sqrt

import torch
from torch import Tensor, nn

from a2c.distributed.shard import Shard
from a2c.envs.actions import ActionMapper
from a2c.envs.observations import ObsFormat
from a2c.networks.actor_critic import PolicyOutput
from a2c.networks.encoders import ConvEncoder, Encoder, MlpEncoder
from a2c.networks.heads import CategoricalHead, categorical_head
from a2c.networks.layers import Dense
from a2c.objectives.objective import AddOn, Contribution
from a2c.rollouts.buffer import Rollout

HIDDEN_SIZE = 256
VECTOR_FEATURES = 64
# The typical error is a mean over about this many updates.
ERROR_MEMORY = 100


class Curiosity(AddOn):
    """Pays a bonus for transitions whose next features a forward model predicts badly.

    An inverse model, which predicts the action, keeps those features relevant. `eta` scales the
    bonus, and `beta` is the forward model's share of the loss. docs/add-ons.md has the
    equations.
    """

    needs_final_observations = True
    limits: Tensor
    typical_error: Tensor
    updates: Tensor

    def __init__(
        self,
        obs_format: ObsFormat,
        num_stack: int,
        mapper: ActionMapper,
        shard: Shard,
        *,
        eta: float,
        beta: float,
        a2c_weight: float,
        gamma: float,
    ) -> None:
        super().__init__()
        actions = mapper.format
        self._nvec = actions.nvec
        self._shard = shard
        self._beta = beta
        self._a2c_weight = a2c_weight
        # The root makes the bonus's share of a return's noise about eta, whatever the discount.
        self._bonus_scale = eta * sqrt(1 - min(gamma, 0.999) ** 2)
        self.register_buffer("limits", torch.tensor(mapper.limits).float(), persistent=False)
        shape = obs_format.stacked_shape(num_stack)
        self.encoder: Encoder
        if obs_format.is_image:
            self.encoder = ConvEncoder("a3c-elu", shape, None, obs_format.scale)
        else:
            self.encoder = MlpEncoder(prod(shape), VECTOR_FEATURES, obs_format.scale, towers=1)
        size = self.encoder.features
        self.inverse_hidden = Dense(2 * size, HIDDEN_SIZE)
        self.inverse_head: CategoricalHead | Dense
        if actions.nvec:
            self.inverse_head = categorical_head(HIDDEN_SIZE, actions.nvec)
        else:
            self.inverse_head = Dense(HIDDEN_SIZE, actions.width, gain=0.01)
        is_mixed = actions.nvec and actions.reals
        self.inverse_reals = Dense(HIDDEN_SIZE, actions.reals, gain=0.01) if is_mixed else None
        self.forward_model = nn.Sequential(
            Dense(size + sum(actions.nvec) + actions.reals, HIDDEN_SIZE),
            nn.ReLU(),
            Dense(HIDDEN_SIZE, size, gain=1.0),
        )
        self.register_buffer("typical_error", torch.zeros(()))
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        before, after = self._features(rollout)
        choices = rollout.actions[..., : len(self._nvec)].long()
        reals = rollout.actions[..., len(self._nvec) :].float()
        reals = reals.clamp(self.limits[0], self.limits[1])  # As the environment got them.
        predicted = self.forward_model(torch.cat([before, *self._one_hots(choices), reals], -1))
        errors = rollout.mask_autoresets(0.5 * (predicted - after).square().mean(-1))
        forward_loss = errors.mean()
        hidden = self.inverse_hidden(torch.cat([before, after], -1)).relu()
        inverse_loss = rollout.mask_autoresets(self._inverse_losses(hidden, choices, reals)).mean()
        loss = (1 - self._beta) * inverse_loss + self._beta * forward_loss
        scalars = {"forward_loss": forward_loss, "inverse_loss": inverse_loss}
        if rollout.is_minibatch:  # The bonus has been paid already.
            return Contribution(loss, a2c_weight=self._a2c_weight, scalars=scalars)
        bonus = self._bonus(errors.detach())
        scalars = {"curiosity_bonus": bonus.mean(), **scalars}
        return Contribution(loss, bonus, self._a2c_weight, scalars)

    def _features(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Returns the features [T, N, F] of s and s'. At an ending, s' is the final observation."""
        finals, ended = rollout.final_observations, rollout.starts[1:]
        assert finals is not None
        features = self.encoder(rollout.observations.flatten(0, 1)).view(*rollout.starts.shape, -1)
        before, after = features[:-1], features[1:]
        if not ended.is_cpu:  # Asking a GPU which episodes ended would make it wait.
            encoded = self.encoder(finals.flatten(0, 1)).view_as(after)
            after = torch.where(ended[..., None], encoded, after)
        elif ended.any():
            after = after.index_put((ended,), self.encoder(finals[ended]))
        return before, after

    def _one_hots(self, choices: Tensor) -> list[Tensor]:
        values = (torch.arange(size, device=choices.device) for size in self._nvec)
        return [(choices[..., i, None] == each).float() for i, each in enumerate(values)]

    def _inverse_losses(self, hidden: Tensor, choices: Tensor, reals: Tensor) -> Tensor:
        def squared_errors(head: Dense) -> Tensor:
            return 0.5 * (head.forward(hidden) - reals).square().mean(-1)

        if not isinstance(self.inverse_head, CategoricalHead):
            return squared_errors(self.inverse_head)
        losses = -self.inverse_head.forward(hidden, None).log_prob(choices)
        return losses if self.inverse_reals is None else losses + squared_errors(self.inverse_reals)

    def _bonus(self, errors: Tensor) -> Tensor:
        """Divides errors by the typical error, which differs widely between games."""
        self.updates += 1
        mean = self._shard.average(errors.mean())
        self.typical_error.lerp_(mean, 1 / self.updates.clamp(max=ERROR_MEMORY))
        return self._bonus_scale * errors / (self.typical_error + 1e-12)
