"""Objectives, which add a loss, a reward bonus or metrics to each update.

Users subclass `Objective`. A run holds only `AddOn`s, which `Objectives` combines: curiosity, the
rank penalty, the archive's self-imitation, and a `CustomObjective` around each class of a user's.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from math import prod, sqrt
from typing import Any, cast

import torch
from gymnasium import Space
from torch import Tensor, nn

from a2c.distributed.shard import Shard
from a2c.envs.actions import ActionMapper
from a2c.envs.classes import ClassSpec
from a2c.envs.observations import ObsFormat
from a2c.errors import UsageError, blaming
from a2c.networks.actor_critic import ActorCritic, PolicyOutput
from a2c.networks.encoders import Dense, Encoder, ImageEncoder, MlpEncoder
from a2c.networks.heads import CategoricalHead
from a2c.rollouts.buffer import Rollout
from a2c.runtime.cpu import for_solver, takes_shortcuts
from a2c.settings.config import USUAL_RANK_COEFS

# The sizes of curiosity's networks.
HIDDEN_SIZE, VECTOR_FEATURES = 256, 64
ERROR_MEMORY = 100  # Curiosity's typical error is a mean over about this many updates.
MAX_RATIO = 1000  # Beyond it the features count as rank-deficient, and the penalty stops growing.


@dataclass(frozen=True)
class Contribution:
    """What an objective adds to one update. Every field may be left out."""

    loss: Tensor | float = 0.0  # A scalar, added to the algorithm's loss.
    bonus: Tensor | float = 0.0  # [T, N] Added to the rewards. No gradient flows through it.
    a2c_weight: float = 1.0  # Multiplies all other losses: the algorithm's and other objectives'.
    scalars: dict[str, Tensor] = field(default_factory=dict)  # Logged under these names.
    details: Callable[[], dict[str, Any]] = dict  # Costlier metrics, asked for at log steps only.

    def added_to(self, loss: Tensor) -> Tensor:
        """Returns the total loss, given the algorithm's own."""
        return loss if self is NO_CONTRIBUTION else loss * self.a2c_weight + self.loss


NO_CONTRIBUTION = Contribution()


@dataclass(frozen=True)
class ObjectiveContext:
    """What `Objective.setup` is given. The policy is already on its device."""

    policy: ActorCritic
    # Turns stacks [B, ...], as in `rollout.observations.flatten(0, 1)`, into [B, encoder_size].
    encoder: nn.Module
    encoder_size: int
    feature_size: int  # Of `output.features`. It differs from `encoder_size` behind an LSTM.
    action_space: Space
    # On the policy's device. It is reseeded at each update, so that a resume draws the same.
    generator: torch.Generator


class Objective(nn.Module):
    """An add-on to the update. Its parameters are trained, and saved along with its buffers."""

    # Set this to have `Rollout.final_observations` filled in.
    needs_final_observations = False
    # Set this to let --compile and --cuda-graphs replay `forward` without running its Python.
    can_be_captured = False

    def setup(self, context: ObjectiveContext) -> None:
        """Is called after the constructor. Make the layers that depend on the policy here."""

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        """Returns the contribution for a rollout, given the policy's output on its T steps.

        PPO calls this on the whole rollout for the bonus, and then on each minibatch for the loss.
        Replay calls it on the fresh rollout only.
        """
        raise NotImplementedError("an objective must define forward(self, rollout, output)")

    def after_step(self) -> None:
        """Is called after each optimizer step, without gradients. Update a target network here."""


class AddOn(Objective):
    """A built-in objective. It has hooks between the steps, for work that cannot be recorded."""

    can_be_captured = True
    log_keys: tuple[str, ...] = ()  # Scalars that it logs only later in a run.

    def before_step(self) -> None:
        """Is called before each gradient step, to fill the tensors that `forward` reads."""

    def after_update(self) -> None:
        """Is called after an update's last step, where waiting for the device costs nothing."""

    def variant(self) -> Hashable:
        """Returns all that decides the operations of `forward`, apart from its arguments."""
        return None


class Objectives(nn.ModuleDict):
    """All of a run's objectives, by the names that they are saved under."""

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        """Returns their contributions, combined into one."""
        parts: list[Contribution] = [objective(rollout, output) for objective in self.values()]
        if not parts:
            return NO_CONTRIBUTION

        def weight_of(part: Contribution) -> float:
            return prod(other.a2c_weight for other in parts if other is not part)

        return Contribution(
            loss=sum(weight_of(part) * part.loss for part in parts),
            bonus=sum(part.bonus for part in parts),
            a2c_weight=prod(part.a2c_weight for part in parts),
            scalars={name: value for part in parts for name, value in part.scalars.items()},
            details=lambda: {k: v for part in parts for k, v in part.details().items()},
        )

    def add_ons(self) -> list[AddOn]:
        return cast("list[AddOn]", list(self.values()))

    def before_step(self) -> None:
        for each in self.add_ons():
            each.before_step()

    def after_step(self) -> None:
        for each in self.add_ons():
            each.after_step()

    def after_update(self) -> None:
        for each in self.add_ons():
            each.after_update()

    def variant(self) -> Hashable:
        return tuple(each.variant() for each in self.add_ons())


class CustomObjective(AddOn):
    """Wraps a user's objective. `text` names it, as `module:Class` with any JSON arguments."""

    def __init__(self, text: str, context: ObjectiveContext) -> None:
        super().__init__()
        spec = ClassSpec.read(text, Objective, "objective")
        self.title = f"the objective {spec.name}"
        with blaming(f"{self.title} cannot be built"):
            self.module: Objective = spec.cls(**spec.kwargs)
            self.module.setup(context)
        self.needs_final_observations = self.module.needs_final_observations
        self.can_be_captured = self.module.can_be_captured

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        part = self.module(rollout, output)
        if not isinstance(part, Contribution):
            raise UsageError(
                f"{self.title} must return an a2c.Contribution, such as Contribution(loss=...), "
                f"and not a {type(part).__name__}."
            )
        return replace(
            part,
            loss=self._checked("loss", part.loss, rollout),
            bonus=self._checked("bonus", part.bonus, rollout, rollout.rewards.shape).detach(),
            scalars={name: self._checked(name, x, rollout) for name, x in part.scalars.items()},
            details=lambda: {name: _plain(value) for name, value in part.details().items()},
        )

    def after_step(self) -> None:
        self.module.after_step()

    def _checked(self, name: str, value: Any, rollout: Rollout, shape: Any = None) -> Tensor:
        """Returns a tensor of one number or of `shape`. Any other would broadcast silently."""
        like = rollout.rewards
        if isinstance(value, int | float):  # Uploading it would make a GPU wait.
            return like.new_full((), value)
        tensor = torch.as_tensor(value, dtype=like.dtype, device=like.device)
        if tensor.shape != shape and tensor.numel() != 1:
            raise UsageError(
                f"{self.title} gave a {name} of shape {list(tensor.shape)}. A bonus must be "
                f"[T, N], which is {list(like.shape)} here, and any other value one number."
            )
        return tensor if tensor.shape == shape else tensor.reshape(())


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class Curiosity(AddOn):
    """The intrinsic curiosity module (ICM) of Pathak et al. (2017, arXiv:1705.05363).

    It pays a bonus for transitions whose next features a forward model predicts badly. An inverse
    model, which predicts the action, keeps those features relevant. `eta` scales the bonus, and
    `beta` is the forward model's share of the loss. docs/add-ons.md has the equations.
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
        self._nvec, self._shard = actions.nvec, shard
        self._beta, self._a2c_weight = beta, a2c_weight
        # The root makes the bonus's share of a return's noise about eta, whatever the discount.
        self._bonus_scale = eta * sqrt(1 - min(gamma, 0.999) ** 2)
        self.register_buffer("limits", torch.tensor(mapper.limits).float(), persistent=False)
        shape = obs_format.stacked_shape(num_stack)
        self.encoder: Encoder
        if obs_format.is_image:
            self.encoder = ImageEncoder("a3c-elu", shape, None, obs_format.scale)
        else:
            self.encoder = MlpEncoder(prod(shape), VECTOR_FEATURES, obs_format.scale)
        size = self.encoder.features
        self.inverse_hidden = Dense(2 * size, HIDDEN_SIZE)
        self.inverse_head: CategoricalHead | Dense
        if actions.nvec:
            self.inverse_head = CategoricalHead(HIDDEN_SIZE, actions.nvec)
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
        values = [torch.arange(size, device=choices.device) for size in self._nvec]
        one_hots = [(choices[..., i, None] == each).float() for i, each in enumerate(values)]
        predicted = self.forward_model(torch.cat([before, *one_hots, reals], -1))
        errors = rollout.mask_autoresets(0.5 * (predicted - after).square().mean(-1))
        forward_loss = errors.mean()
        hidden = self.inverse_hidden(torch.cat([before, after], -1)).relu()
        inverse_loss = rollout.mask_autoresets(self._inverse_losses(hidden, choices, reals)).mean()
        loss = (1 - self._beta) * inverse_loss + self._beta * forward_loss
        scalars = {"forward_loss": forward_loss, "inverse_loss": inverse_loss}
        if rollout.is_minibatch:  # The bonus has been paid already.
            return Contribution(loss, a2c_weight=self._a2c_weight, scalars=scalars)

        # The errors are divided by the typical error, which differs widely between games.
        self.updates += 1
        mean = self._shard.average(errors.detach().mean())
        self.typical_error.lerp_(mean, 1 / self.updates.clamp(max=ERROR_MEMORY))
        bonus = self._bonus_scale * errors.detach() / (self.typical_error + 1e-12)
        scalars = {"curiosity_bonus": bonus.mean(), **scalars}
        return Contribution(loss, bonus, self._a2c_weight, scalars)

    def _features(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """Returns the features [T, N, F] of s and s'. At an ending, s' is the final observation."""
        finals, ended = rollout.final_observations, rollout.starts[1:]
        assert finals is not None
        features = self.encoder(rollout.observations.flatten(0, 1)).view(*rollout.starts.shape, -1)
        before, after = features[:-1], features[1:]
        if not takes_shortcuts(ended):
            encoded = self.encoder(finals.flatten(0, 1)).view_as(after)
            after = torch.where(ended[..., None], encoded, after)
        elif ended.any():
            after = after.index_put((ended,), self.encoder(finals[ended]))
        return before, after

    def _inverse_losses(self, hidden: Tensor, choices: Tensor, reals: Tensor) -> Tensor:
        def squared_errors(head: Dense) -> Tensor:
            return 0.5 * (head.forward(hidden) - reals).square().mean(-1)

        if not isinstance(self.inverse_head, CategoricalHead):
            return squared_errors(self.inverse_head)
        losses = -self.inverse_head.forward(hidden, None).log_prob(choices)
        return losses if self.inverse_reals is None else losses + squared_errors(self.inverse_reals)


def singular_values(features: Tensor) -> Tensor:
    """Returns the singular values of features [T, N, F] as a matrix [T * N, F], largest first."""
    sigmas: Tensor = torch.linalg.svdvals(for_solver(features.flatten(0, -2).float()))
    return sigmas.to(features.device)


def rank_penalty(kind: str, sigmas: Tensor) -> Tensor:
    """Returns the largest singular value minus the smallest, or over it up to `MAX_RATIO`."""
    if kind == "maxminusmin":
        return sigmas[0] - sigmas[-1]
    # The lift is a constant, so the gradient still raises the smallest value.
    lift = (sigmas[0] / MAX_RATIO + 1e-12 - sigmas[-1]).clamp(min=0).detach()
    return sigmas[0] / (sigmas[-1] + lift)


class RankRegularizer(AddOn):
    """Penalizes the spread of the last hidden layer's singular values (Luo et al. 2020, I4R)."""

    def __init__(self, kind: str, coefficient: float | None, shard: Shard) -> None:
        super().__init__()
        self._kind, self._shard = kind, shard
        self._coefficient = USUAL_RANK_COEFS[kind] if coefficient is None else coefficient

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        penalty = rank_penalty(self._kind, singular_values(self._shard.widen(output.features)))
        return Contribution(self._coefficient * penalty, scalars={"rank_penalty": penalty})


class SpectrumLog(AddOn):
    """Logs the singular values of the last hidden layer as `sigmas`. It adds no loss."""

    def __init__(self, shard: Shard) -> None:
        super().__init__()
        self._shard = shard

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        features = output.features.detach()

        def spectrum() -> dict[str, Any]:
            sigmas = singular_values(self._shard.all_gather(features, axis=1)).tolist()
            return {"sigmas": [float(f"{sigma:.4g}") for sigma in sigmas]}

        return Contribution(details=spectrum)
