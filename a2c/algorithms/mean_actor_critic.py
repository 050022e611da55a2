"""Mean actor-critic (Allen et al. 2017, arXiv:1709.00503), with replay and a target network.

The critic Q gives a value to every action, so the policy's gradient is a sum over all of them, and
it does not matter which policy played a step. With V(s) = sum_a pi(a|s) * Q(s, a):

    R_t         = r_t + ... + gamma^(n-1) * r_{t+n-1} + gamma^n * V'(s_{t+n})
    value loss  = the cross-entropy of Q(s_t, a_t)'s histogram with that of R_t
    policy loss = -mean(V(s_t)),   with Q held constant

n is --num-steps. V' is of the target network, which moves --target-tau of the way to the weights
after each gradient step. The fresh rollout's steps learn from lambda-returns of V' instead. Where
an action is several choices, each has a Q of its own.

Old steps are drawn one by one, and more often where |R_t - Q(s_t, a_t)| was large (Schaul et al.
2016, arXiv:1511.05952). Importance weights on the value loss undo a part of that bias.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from a2c.algorithms.algorithm import BatchMetrics
from a2c.algorithms.replay import ReplayA2C, ReplayBatch, kl_estimate
from a2c.algorithms.returns import generalized_advantages
from a2c.networks.actor_critic import ActorCritic, PolicyOutput
from a2c.networks.heads import QCritic
from a2c.objectives import Contribution
from a2c.rollouts.buffer import Rollout
from a2c.runtime.devices import on_device

CANDIDATES = 4  # A batch is chosen by priority from this many times as many uniform draws.
MIN_ERROR, PRIORITY_EXPONENT, WEIGHT_EXPONENT = 0.01, 0.7, 0.5


def priority_sample(priorities: Tensor, uniform: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Chooses `count` rows of each column by priority sampling (Duffield et al. 2007).

    `priorities` are [M, N], and so is `uniform`, which is noise in (0, 1]. Returns the rows and
    their importance weights, both [count, N]. A weighted mean of the rows is an unbiased estimate.
    """
    keys, rows = (priorities / uniform).topk(count + 1, 0)
    chances = (priorities.gather(0, rows[:-1]) / keys[-1]).clamp(max=1)
    return rows[:-1], count / len(priorities) / chances


class MeanActorCritic(ReplayA2C):
    """Has the buffer and the batches of `ReplayA2C`, and its own loss."""

    columns = (*ReplayA2C.columns, "errors")

    def setup(self) -> None:
        super().setup()
        assert self.model.q_critic is not None
        self.critic, flat = self.model.q_critic, self.optimizer.parameters
        self._target = flat.values.clone()
        views = flat.views(self._target).items()
        self.target = {name: x for name, x in views if not name.startswith("objectives.")}
        own = {flat.by_name[name]: weights for name, weights in self.target.items()}
        self._weights_for = {part: _by_path(part, own) for part in (self.model, self.critic)}

    def draw(self, count: int) -> ReplayBatch:
        """Draws single steps by their priorities."""
        per_env, shard = count * self.config.num_steps, self.shard
        places = self.buffer.draw(CANDIDATES * per_env)
        if places is None:
            return ReplayBatch()
        places = places.view(len(places), -1, shard.size)
        # Each environment's steps compete among themselves, so the number of ranks changes nothing.
        uniform = 1 - torch.rand(places.shape[1], shard.total, generator=self.generator).numpy()
        errors = self.buffer.at("errors", places[self.model.num_stack])
        rows, weights = priority_sample(
            (errors + MIN_ERROR) ** PRIORITY_EXPONENT,
            on_device(uniform[:, shard.rows].copy(), self.model.device),
            per_env,
        )
        return ReplayBatch(
            size=count,
            places=places.take_along_dim(rows[None], 1).flatten(1),
            shifts=self.draw_shifts(per_env),
            weights=weights.flatten() ** WEIGHT_EXPONENT,
        )

    def learn(self, rollout: Rollout, *batch: Any) -> tuple[BatchMetrics, set[str]]:
        result = super().learn(rollout, *batch)
        self._target.lerp_(self.optimizer.parameters.values, self.config.target_tau)
        return result

    def rollout_loss(self, rollout: Rollout) -> tuple[Tensor, BatchMetrics, Contribution]:
        output, _, entropies = self.evaluate_actions(rollout)
        contribution = self.objectives(rollout, output)
        with torch.no_grad():
            values = self.target_values(rollout.observations, rollout.action_masks)
            rewards = self.rewards(rollout, contribution.bonus)
            discounts = self.config.gamma * ~rollout.starts[1:]
            returns = values[:-1] + generalized_advantages(
                rewards, discounts, values[:-1], values[-1], self.config.gae_lambda
            )
        loss, terms, errors = self.mac_loss(rollout, output, entropies, returns)
        self.buffer.set_newest("errors", errors)
        scalars = terms | contribution.scalars
        metrics = BatchMetrics(scalars, values[:-1], returns, contribution.details)
        return contribution.added_to(loss), metrics, contribution

    def loss_of_old_steps(self, batch: ReplayBatch) -> tuple[Tensor, dict[str, Tensor]]:
        places = batch.places
        assert places is not None
        steps, bonuses = self.buffer.sequences(places, only_ends=True)
        with torch.no_grad():
            returns = self.target_values(steps.observations[-1], steps.masks_at(-1))
            rewards, discounts = self.rewards(steps, bonuses), self.config.gamma * ~steps.starts[1:]
            for t in reversed(range(len(rewards))):
                returns = torch.addcmul(rewards[t], discounts[t], returns)
        first = self.with_shifts(steps.first_step(), batch.shifts)
        output, log_probs, entropies = self.evaluate_actions(first)
        loss, terms, errors = self.mac_loss(first, output, entropies, returns[None], batch.weights)
        self.buffer.set_at("errors", places[self.model.num_stack], errors[0])
        assert first.log_probs is not None
        log_ratios = first.mask_autoresets(log_probs - first.log_probs)
        kl = kl_estimate(log_ratios)
        scalars = {
            "replay_value_loss": terms["value_loss"],
            "replay_weight": log_ratios.clamp(max=0).exp().mean(),
            "replay_kl": kl,
        }
        return loss + self.config.kl_coef * kl, scalars

    def mac_loss(
        self,
        steps: Rollout,
        output: PolicyOutput,
        entropies: Tensor,
        returns: Tensor,
        weights: Tensor | float = 1.0,
    ) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """Returns the loss of T steps, its terms, and the errors |R_t - Q| [T, N]."""
        features = self.model.critic_features(output.features)
        logits = self.critic(features)
        taken = logits.take_along_dim(steps.actions[..., None, None], -2).squeeze(-2)
        targets = self.critic.histograms(returns)[..., None, :]
        cross_entropies = -(targets * taken.log_softmax(-1)).sum(-1).mean(-1)
        values = self._values_by_choice(output, logits.detach())
        # The plain critic follows V, for time limits and for users. It leaves the features alone.
        lag = self.model.critic(features.detach()).squeeze(-1) - values.detach().mean(-1)
        value_loss = steps.mask_autoresets(weights * cross_entropies).mean()
        policy_loss = -steps.mask_autoresets(values.sum(-1)).mean()
        entropy, config = entropies.mean(), self.config
        loss = config.value_loss_coef * value_loss + policy_loss - config.entropy_coef * entropy
        terms = {"entropy": entropy, "value_loss": value_loss, "policy_loss": policy_loss}
        errors = (self.critic.means(taken.detach()).mean(-1) - returns).abs()
        return loss + lag.square().mean() / 2, terms, steps.mask_autoresets(errors)

    def target_values(self, stacks: Tensor, action_masks: Tensor | None) -> Tensor:
        """Returns V' [...] of frame stacks [..., *stack_shape]."""
        batch = stacks.shape[: -len(self.model.stack_shape)]
        masks = None if action_masks is None else action_masks.flatten(0, -2)
        arguments = stacks.flatten(0, len(batch) - 1), None, None, masks
        with self.train_mode(False):
            output = self._call_target(self.model, *arguments)
        features = self.model.critic_features(output.features)
        logits = self._call_target(self.critic, features)
        return self._values_by_choice(output, logits).mean(-1).view(batch)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"target": self.target}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        # A run that has not replayed so far has no target network.
        saved = state.get("target") or dict(self.model.named_parameters())
        for name, weights in self.target.items():
            weights.copy_(saved[name].detach())

    def _call_target(self, module: ActorCritic | QCritic, *arguments: Any) -> Any:
        return functional_call(module, self._weights_for[module], arguments, tie_weights=False)

    def _values_by_choice(self, output: PolicyOutput, logits: Tensor) -> Tensor:
        probs: Tensor = output.distribution.probs  # type: ignore[attr-defined]
        return (probs * self.critic.means(logits)).sum(-1)


def _by_path(module: nn.Module, stand_ins: dict[nn.Parameter, Tensor]) -> dict[str, Tensor]:
    """Names the stand-ins for `functional_call`, once for each layer that holds a parameter.

    Its own `tie_weights` swaps a layer that has two names twice, and leaves the stand-in there.
    """
    return {
        path: stand_ins[parameter]
        for prefix, layer in module.named_modules()
        for path, parameter in layer.named_parameters(prefix, False, remove_duplicate=False)
        if parameter in stand_ins
    }
