"""Objectives, which add a loss, a reward bonus or metrics to each update.

Users subclass `Objective`, and `CustomObjective` checks what their class returns. The built-in
objectives subclass `AddOn`. `Objectives` combines all those of a run.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, cast

import torch
from gymnasium import Space
from torch import Tensor, nn

from a2c.envs.classes import ClassSpec
from a2c.errors import UsageError, blaming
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
        """Is called after each optimizer step, without gradients. Update a target network here."""


class AddOn(Objective):
    """A built-in objective. It has hooks between the steps, for work that no graph can hold."""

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
        """Returns the built-in objectives."""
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


class CustomObjective(Objective):
    """Wraps a user's objective. `text` names it, as `module:Class` with any JSON arguments."""

    def __init__(self, text: str, context: ObjectiveContext) -> None:
        super().__init__()
        spec = ClassSpec.read(text, Objective, "objective")
        self.title = f"the objective {spec.name}"
        if spec.cls.forward is Objective.forward:  # type: ignore[attr-defined]
            raise UsageError(f"{self.title} must define forward(self, rollout, output).")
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
        steps = rollout.rewards
        bonus = _as_tensor(part.bonus, steps).detach()
        if bonus.ndim and bonus.shape != steps.shape:  # It would broadcast silently.
            raise UsageError(
                f"{self.title} gave a bonus of shape {list(bonus.shape)}. It must be [T, N], "
                f"which is {list(steps.shape)} here."
            )
        scalars = {name: self._scalar(name, value, steps) for name, value in part.scalars.items()}
        return replace(
            part,
            loss=self._scalar("loss", part.loss, steps),
            bonus=bonus,
            scalars=scalars,
            details=lambda: {name: _plain(value) for name, value in part.details().items()},
        )

    def after_step(self) -> None:
        self.module.after_step()

    def _scalar(self, name: str, value: Tensor | float, like: Tensor) -> Tensor:
        tensor = _as_tensor(value, like)
        if tensor.numel() != 1:
            raise UsageError(
                f"{self.title} gave a {name} of shape {list(tensor.shape)}. It must be one "
                "number: take its mean."
            )
        return tensor.reshape(())


def _as_tensor(value: Any, like: Tensor) -> Tensor:
    if isinstance(value, int | float):  # Uploading it would make a GPU wait.
        return like.new_full((), value)
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
