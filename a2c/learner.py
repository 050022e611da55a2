"""One A2C update."""

import zlib
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from a2c import losses
from a2c.devices.graphs import Graphs
from a2c.distributed.shard import Shard
from a2c.lesson import Lesson
from a2c.networks.actor_critic import ActorCritic
from a2c.objectives.objective import Contribution
from a2c.optim.flat import FlatParameters
from a2c.optim.rules import UpdateRule
from a2c.optim.schedules import SCHEDULES
from a2c.returns import generalised_advantages
from a2c.rollout import Rollout
from a2c.runs.checkpoint import portable
from a2c.settings.config import Config
from a2c.stopwatch import Stopwatch


class Learner:
    def __init__(
        self,
        config: Config,
        model: ActorCritic,
        objectives: nn.ModuleDict,
        parameters: FlatParameters,
        rule: UpdateRule,
        shard: Shard,
        graphs: Graphs,
        stopwatch: Stopwatch,
    ) -> None:
        self._config, self._model, self._stopwatch = config, model, stopwatch
        self.objectives, self.parameters, self.rule = objectives, parameters, rule
        self._shard, self._graphs = shard, graphs
        self._written = [parameters.grads, *objectives.buffers()]

    def update(self, rollout: Rollout, frames_before: int) -> Lesson:
        """Under CUDA graphs, `rollout` must be the same object at every call."""
        config, differentiate = self._config, partial(self._differentiate, rollout)
        lesson = self._graphs.run(("update", 0), differentiate, self._written, Lesson.tensors)
        self._stopwatch.lap("learn")
        self._shard.average(self.parameters.grads)
        self._stopwatch.lap("ranks")
        norm = self.parameters.clip_grad_norm(config.max_grad_norm)
        lr = config.lr * SCHEDULES[config.lr_schedule](frames_before, config.num_frames)
        self.rule.step(lr)
        self._stopwatch.lap("optimise")
        return replace(lesson, scalars=lesson.scalars | {"grad_norm": norm}, lr=lr)

    def _differentiate(self, rollout: Rollout) -> Lesson:
        """One pass over all steps, and the gradient of its loss."""
        config, steps = self._config, slice(0, -1)
        output = self._model(
            rollout.observations[steps],
            rollout.first_state,
            rollout.starts[steps],
            rollout.masks_at(steps),
        )
        distribution = output.distribution.exploring(config.epsilon)
        log_probs, entropies = distribution.log_prob_and_entropy(rollout.actions)
        extras: list[Contribution] = [each(rollout, output) for each in self.objectives.values()]

        values = output.values.detach()
        advantages = self._advantages(rollout, values, extras)
        returns = advantages + values

        entropy = rollout.only_real(entropies).mean()
        value_loss = losses.value_loss(output.values, returns)
        policy_loss = losses.policy_loss(log_probs, advantages)
        loss = config.value_loss_coef * value_loss + policy_loss - config.entropy_coef * entropy
        scalars = {"entropy": entropy, "value_loss": value_loss, "policy_loss": policy_loss}
        if extras:
            loss = loss * prod(each.a2c_weight for each in extras)
            loss = loss + sum(each.loss for each in extras)
            scalars |= {name: value for each in extras for name, value in each.scalars.items()}
        self.rule.study(log_probs, output.values)
        self.parameters.differentiate(loss)
        scalars = {name: value.detach() for name, value in scalars.items()}
        return Lesson(scalars, values, returns, [each.details for each in extras])

    def _advantages(self, rollout: Rollout, values: Tensor, extras: list[Contribution]) -> Tensor:
        config = self._config
        rewards = sum((each.bonus for each in extras), config.extrinsic_coef * rollout.rewards)
        rewards = torch.add(rewards, rollout.cut_off_values, alpha=config.gamma)
        discounts = config.gamma * ~rollout.starts[1:]
        advantages = generalised_advantages(
            rewards, discounts, values, rollout.last_value, config.gae_lambda
        )
        return rollout.only_real(advantages)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.rule.state_dict(), "objectives": self.objectives.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rule.load_state_dict(state["optimizer"])
        self.objectives.load_state_dict(state["objectives"])

    def agree_with_leader(self) -> None:
        """Like machines compute equal weights. Unlike ones round differently, and would drift."""
        if self._shard.is_whole:
            return
        team = self._shard.team
        if len(set(team.gather(zlib.crc32(self.parameters.values.numpy(force=True).data)))) > 1:
            state = team.from_leader(
                lambda: portable({"model": self._model.state_dict(), **self.state_dict()})
            )
            self._model.load_state_dict(state["model"])
            self.load_state_dict(state)
