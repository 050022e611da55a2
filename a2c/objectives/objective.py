"""Objectives: add-ons that bring a loss, a reward bonus or metrics to each update."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import prod
from typing import Any, cast

import torch
from gymnasium import Space
from torch import Tensor, nn

from a2c.networks.actor_critic import ActorCritic, PolicyOutput
from a2c.rollouts.buffer import Rollout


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
    # Set this to let --cuda-graphs replay `forward` without running its Python.
    can_be_captured = False

    def setup(self, context: ObjectiveContext) -> None:
        """Is called after the constructor. Make the layers that depend on the policy here."""

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        """Returns the contribution for a rollout, given the policy's output on its T steps.

        PPO calls this on the whole rollout for the bonus, and then on each minibatch for the loss.
        Replay calls it on the fresh rollout only.
        """
        raise NotImplementedError

    def after_step(self) -> None:
        """Is called after each step of the optimizer, without gradients. Move a target here."""


class AddOn(Objective):
    """A built-in objective. It may do the work that a graph cannot hold between the steps."""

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

        def weight_of(part: Contribution | None) -> float:
            return prod(other.a2c_weight for other in parts if other is not part)

        return Contribution(
            loss=sum(weight_of(part) * part.loss for part in parts),
            bonus=sum(part.bonus for part in parts),
            a2c_weight=weight_of(None),
            scalars={name: value for part in parts for name, value in part.scalars.items()},
            details=lambda: {k: v for part in parts for k, v in part.details().items()},
        )

    def add_ons(self) -> list[AddOn]:
        """Returns the built-in ones."""
        return [each for each in self.values() if isinstance(each, AddOn)]

    def before_step(self) -> None:
        for each in self.add_ons():
            each.before_step()

    def after_step(self) -> None:
        for each in self.children():
            cast(Objective, each).after_step()

    def after_update(self) -> None:
        for each in self.add_ons():
            each.after_update()

    def variant(self) -> Hashable:
        return tuple(each.variant() for each in self.add_ons())
