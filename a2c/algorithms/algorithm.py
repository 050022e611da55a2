"""What the trainer asks of an algorithm, and the steps that actor-critic algorithms share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from a2c.algorithms.backward import Backward, Batch
from a2c.algorithms.returns import generalized_advantages, standardize
from a2c.algorithms.update_metrics import UpdateMetrics
from a2c.distributed.communicator import Communicator
from a2c.networks.actor_critic import ActorCritic, PolicyOutput
from a2c.objectives.objective import Objectives
from a2c.optim.optimizers import Optimizer
from a2c.rollouts.buffer import Rollout


@dataclass(frozen=True)
class Hyperparameters:
    """The settings that an update depends on. Each is the flag of the same name."""

    gamma: float
    gae_lambda: float
    value_loss_coef: float
    entropy_coef: float
    max_grad_norm: float
    epsilon: float
    extrinsic_coef: float
    normalize_advantages: bool


@dataclass
class Algorithm(ABC):
    """Takes a rollout, changes the model's weights, and returns metrics."""

    model: ActorCritic
    objectives: Objectives
    optimizer: Optimizer
    backward: Backward
    after_step: Callable[[], None]  # Must follow each step of the optimizer.
    settings: Hyperparameters
    comm: Communicator

    @abstractmethod
    def update(self, rollout: Rollout, lr: float) -> UpdateMetrics:
        """Learns from `rollout` at the learning rate `lr`."""

    def gradient_step(
        self,
        loss: Callable[[Batch], tuple[Tensor, UpdateMetrics]],
        batch: Batch,
        lr: float,
        weight: float = 1,
    ) -> UpdateMetrics:
        """Computes `loss(batch)` and its gradient, clips the gradient, and steps the optimizer."""
        metrics = self.backward(loss, batch, weight)
        grad_norm = self.optimizer.parameters.clip_grad_norm(self.settings.max_grad_norm)
        self.optimizer.step(lr)
        self.after_step()
        return metrics.with_step(grad_norm, lr)

    def evaluate_actions(self, rollout: Rollout) -> tuple[PolicyOutput, Tensor, Tensor]:
        """Runs the model on a rollout's T steps.

        Returns its output, the log-probabilities [T, N] of the actions that were taken, and the
        policy's entropies [T, N].
        """
        steps = slice(len(rollout.actions))  # One more observation only serves to bootstrap.
        output = self.model(
            rollout.observations[steps],
            rollout.first_state,
            rollout.starts[steps],
            rollout.masks_at(steps),
        )
        distribution = output.distribution.mixed_with_uniform(self.settings.epsilon)
        log_probs, entropies = distribution.log_prob_and_entropy(rollout.actions)
        return output, log_probs, rollout.mask_autoresets(entropies)

    def rewards(self, rollout: Rollout, bonus: Tensor | float) -> Tensor:
        """Returns the rewards [T, N] to learn from, with the objectives' `bonus`."""
        rewards = self.settings.extrinsic_coef * rollout.rewards + bonus
        # A time limit is no terminal state, so the return goes on with the critic's estimate.
        return torch.add(rewards, rollout.truncation_values, alpha=self.settings.gamma)

    def advantages(self, rollout: Rollout, values: Tensor, bonus: Tensor | float) -> Tensor:
        """Returns the advantages [T, N], given the values [T, N] and a bonus to the rewards."""
        rewards, gae_lambda = self.rewards(rollout, bonus), self.settings.gae_lambda
        discounts = self.settings.gamma * ~rollout.starts[1:]
        advantages = generalized_advantages(
            rewards, discounts, values, rollout.last_value, gae_lambda
        )
        return rollout.mask_autoresets(advantages)

    def normalize_if_asked(self, advantages: Tensor, rollout: Rollout) -> Tensor:
        """Returns the advantages as they are, or standardized under --normalize-advantages."""
        if not self.settings.normalize_advantages:
            return advantages
        counts = rollout.mask_autoresets(torch.ones_like(advantages))
        return standardize(advantages, counts, self.comm.all_reduce)

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resume needs, apart from the model's weights and any replay buffer."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "objectives": self.objectives.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.objectives.load_state_dict(state["objectives"])
