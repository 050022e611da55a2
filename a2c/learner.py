"""One A2C update."""

from dataclasses import dataclass

import torch
from torch import Tensor

from a2c import losses
from a2c.networks.actor_critic import ActorCritic
from a2c.optim.flat import FlatParameters
from a2c.optim.rules import UpdateRule
from a2c.optim.schedules import SCHEDULES
from a2c.returns import generalised_advantages
from a2c.rollout import Rollout
from a2c.settings.config import Config
from a2c.stopwatch import Stopwatch


@dataclass(frozen=True)
class Lesson:
    """An update's numbers. They stay on the device until someone asks for them."""

    scalars: dict[str, Tensor]
    values: Tensor
    returns: Tensor
    lr: float

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        scalars = self.scalars | {
            "mean_value": self.values.mean(),
            "explained_variance": losses.explained_variance(self.values, self.returns),
        }
        numbers = torch.stack(list(scalars.values())).tolist()
        return dict(zip(scalars, numbers, strict=True)) | {"lr": self.lr}


class Learner:
    def __init__(
        self,
        config: Config,
        model: ActorCritic,
        parameters: FlatParameters,
        rule: UpdateRule,
        stopwatch: Stopwatch,
    ) -> None:
        self._config, self._model, self._stopwatch = config, model, stopwatch
        self._parameters, self.rule = parameters, rule

    def update(self, rollout: Rollout, frames_before: int) -> Lesson:
        config, steps = self._config, slice(0, -1)
        output = self._model(
            rollout.observations[steps],
            rollout.first_state,
            rollout.starts[steps],
            rollout.masks_at(steps),
        )
        log_probs, entropies = output.distribution.log_prob_and_entropy(rollout.actions)

        values = output.values.detach()
        rewards = rollout.rewards.add(rollout.cut_off_values, alpha=config.gamma)
        discounts = config.gamma * ~rollout.starts[1:]
        advantages = generalised_advantages(
            rewards, discounts, values, rollout.last_value, config.gae_lambda
        )
        returns = advantages + values

        entropy = entropies.mean()
        value_loss = losses.value_loss(output.values, returns)
        policy_loss = losses.policy_loss(log_probs, advantages)
        loss = config.value_loss_coef * value_loss + policy_loss - config.entropy_coef * entropy
        self._parameters.differentiate(loss)
        self._stopwatch.lap("learn")

        grad_norm = self._parameters.clip_grad_norm(config.max_grad_norm)
        lr = config.lr * SCHEDULES[config.lr_schedule](frames_before, config.num_frames)
        self.rule.step(lr)
        self._stopwatch.lap("optimise")

        scalars = {"entropy": entropy, "value_loss": value_loss, "policy_loss": policy_loss}
        return Lesson(scalars | {"grad_norm": grad_norm}, values, returns, lr)
