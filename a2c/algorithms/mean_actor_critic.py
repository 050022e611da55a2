"""Mean actor-critic (Allen et al. 2017, arXiv:1709.00503), with replay and a target network.

The critic Q gives a value to any action, so the policy can improve in any state, whichever policy
played there. V(s) is the mean of Q(s, a) under the policy: an exact sum over discrete choices, and
Q at one reparameterized sample of real numbers, as in soft actor-critic.

    R_t         = r_t + ... + gamma^(n-1) * r_{t+n-1} + gamma^n * V'(s_{t+n})
    value loss  = the cross-entropy of Q(s_t, a_t)'s histogram with that of R_t
    policy loss = -mean(V(s_t)),   with the critic's weights held constant

n is --n-step. V' is of the target network, which moves --target-tau of the way to the weights after
each gradient step. The fresh rollout's steps learn from lambda-returns of V' instead. Where an
action is several choices, each has a Q of its own.

Old steps are drawn one by one, and more often where |R_t - Q(s_t, a_t)| was large (Schaul et al.
2016, arXiv:1511.05952). Importance weights on the value loss undo a part of that bias.

Each gradient step leaves noise in the weights. With --weight-averaging, their running average
plays and is saved, in which much of that noise cancels (Shamir and Zhang 2013, arXiv:1212.1824).
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from a2c.algorithms.algorithm import BatchMetrics, UpdateMetrics
from a2c.algorithms.replay import ReplayA2C, ReplayBatch, kl_estimate
from a2c.algorithms.returns import center
from a2c.networks.actor_critic import PolicyOutput
from a2c.networks.normalizers import discounted_sums
from a2c.networks.q_critics import TwinQCritic
from a2c.objectives import Contribution
from a2c.rollouts.buffer import Rollout
from a2c.runtime.devices import on_device, upload

CANDIDATES = 4  # A batch is chosen by priority from this many times as many uniform draws.
MIN_ERROR, PRIORITY_EXPONENT, WEIGHT_EXPONENT = 0.01, 0.7, 0.5
TEMPERATURE_LOSS_COEF = 0.01  # Small, so that it has no say in the clipping of the gradient.
# Real numbers start with this much more entropy bonus, which decays at each gradient step. A policy
# that trusts Q at once often settles on a poor gait, such as HalfCheetah's crawl on its back.
WARM_UP_ENTROPY_COEF, WARM_UP_DECAY = 0.3, 0.9936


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

    needs_final_observations = True
    columns = (*ReplayA2C.columns, "errors")

    def setup(self) -> None:
        super().setup()
        assert self.model.q_critic is not None
        self.critic, flat = self.model.q_critic, self.optimizer.parameters
        self._target = flat.values.clone()
        views = flat.views(self._target).items()
        self.target = {name: x for name, x in views if not name.startswith("objectives.")}
        targets = {flat.by_name[name]: weights for name, weights in self.target.items()}
        self._target_policy = _by_path(self.model, targets)
        self._target_critic = _by_path(self.critic, targets)
        constants = {flat.by_name[name]: x for name, x in flat.views(flat.values).items()}
        self._constant_critic = _by_path(self.critic, constants)
        # The newest weights less their average. So a callback that changes the model changes both.
        self._offsets = torch.zeros_like(flat.values)
        self._choices, self._reals = len(self.spaces.actions.nvec), self.spaces.actions.reals
        self._rollout_noise = on_device(self._draw_noise(self.config.num_steps), self.model.device)

    def update(self, rollout: Rollout, lr: float) -> UpdateMetrics:
        """Trains the newest weights, and then leaves the model with their average."""
        if not self.config.weight_averaging:
            return super().update(rollout, lr)
        weights = self.optimizer.parameters.values
        average = weights.clone()
        weights += self._offsets
        metrics = super().update(rollout, lr)
        updates = self.config.weight_averaging * self.optimizer.steps / self.config.gradient_steps
        torch.mul(weights - average, updates / (updates + 1), out=self._offsets)
        weights -= self._offsets
        return metrics

    def batches(self, rollout: Rollout) -> Iterator[ReplayBatch]:
        if self._reals:
            upload(self._draw_noise(self.config.num_steps), self._rollout_noise)
        return super().batches(rollout)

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
            noise=on_device(self._draw_noise(per_env), self.model.device) if self._reals else None,
        )

    def learn(self, rollout: Rollout, *batch: Any) -> tuple[BatchMetrics, set[str]]:
        result = super().learn(rollout, *batch)
        self._target.lerp_(self.optimizer.parameters.values, self.config.target_tau)
        if isinstance(self.critic, TwinQCritic):
            self.critic.warm_up.mul_(WARM_UP_DECAY)
        return result

    def rollout_loss(self, rollout: Rollout) -> tuple[Tensor, BatchMetrics, Contribution]:
        output, log_probs, entropies = self.evaluate_actions(rollout)
        contribution = self.objectives(rollout, output)
        with torch.no_grad():
            returns = self.lambda_returns(rollout, contribution.bonus)
        loss, terms, values, errors = self.mac_loss(
            rollout, output, log_probs, entropies, returns, self._rollout_noise[0]
        )
        self.buffer.set_newest("errors", errors)
        scalars = terms | contribution.scalars
        metrics = BatchMetrics(scalars, values, returns, contribution.details)
        return contribution.added_to(loss), metrics, contribution

    def lambda_returns(self, rollout: Rollout, bonus: Tensor | float) -> Tensor:
        """Returns R [T, N] for the fresh rollout, from V' of the observation after each step."""
        assert (
            self.raw and self.raw.truncated is not None and rollout.final_observations is not None
        )
        truncated, goes_on = self.raw.truncated.flatten(), ~rollout.starts[1:]
        after = rollout.observations[1:].flatten(0, 1)
        is_final = truncated.view(-1, *[1] * (after.ndim - 1))
        after = torch.where(is_final, rollout.final_observations.flatten(0, 1), after)
        masks = None if rollout.action_masks is None else rollout.action_masks[1:].flatten(0, 1)
        values = self.target_values(after, masks, truncated, self._rollout_noise[1])
        values = values.view_as(goes_on) * (goes_on | self.raw.truncated)
        lambdas = self.config.gae_lambda * goes_on
        lambdas[-1].zero_()
        terms = self.rewards(rollout, bonus) + self.config.gamma * (1 - lambdas) * values
        return discounted_sums(terms, self.config.gamma * lambdas)

    def loss_of_old_steps(self, batch: ReplayBatch) -> tuple[Tensor, dict[str, Tensor]]:
        places, noise = batch.places, (None, None) if batch.noise is None else batch.noise
        assert places is not None
        steps, bonuses, truncated = self.buffer.transitions(places)
        with torch.no_grad():
            last = self.target_values(
                steps.observations[1], steps.masks_at(-1), truncated, noise[1]
            )
            returns, rewards = last, self.rewards(steps, bonuses)
            for t in reversed(range(len(rewards))):
                later = torch.where(steps.starts[t + 1], last * truncated, returns)
                returns = rewards[t] + self.config.gamma * later
        first = self.with_shifts(steps.first_step(), batch.shifts)
        output, log_probs, entropies = self.evaluate_actions(first)
        loss, terms, _, errors = self.mac_loss(
            first, output, log_probs, entropies, returns[None], noise[0], batch.weights
        )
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
        log_probs: Tensor,
        entropies: Tensor,
        returns: Tensor,
        noise: Tensor | None,
        weights: Tensor | float = 1.0,
    ) -> tuple[Tensor, dict[str, Tensor], Tensor, Tensor]:
        """Returns the loss of T steps, its terms, their values V, and the errors |R_t - Q|."""
        shape, config = returns.shape, self.config
        stacks, actions = steps.observations[: shape[0]].flatten(0, 1), steps.actions.flatten(0, 1)
        states = self.model.q_inputs(stacks, output.features.flatten(0, 1))
        if self._reals:
            policy: Any = output.distribution
            logits = self.critic(states, actions[:, self._choices :], policy.scale)
            by_choice = self._values(
                output.distribution, states.detach(), noise, self._constant_critic
            )
        else:
            logits = self.critic(states)
            by_choice = self._expected(output.distribution, logits.detach())
        if self._choices:
            chosen = actions[:, None, : self._choices, None, None].long()
            logits = logits.take_along_dim(chosen, -2)
        taken = logits.flatten(1, -2)
        targets = self.critic.histograms(returns.flatten())[:, None]
        cross_entropies = -(targets * taken.log_softmax(-1)).sum(-1).mean(-1).view(shape)
        value_loss = steps.mask_autoresets(weights * cross_entropies).mean()
        errors = steps.mask_autoresets(
            returns - self.critic.means(taken.detach()).mean(-1).view(shape)
        )
        policy_loss = -steps.mask_autoresets(by_choice.sum(-1).mean(1).view(shape)).mean()
        if config.loo_coef:
            correction = self.leave_one_out_loss(steps, log_probs, errors, weights)
            policy_loss = policy_loss + config.loo_coef * correction
        entropy = entropies.mean()
        loss = (
            config.value_loss_coef * value_loss
            + policy_loss
            + self.entropy_loss(entropy, output.distribution)
        )

        # The plain critic follows V, for users. It leaves the features alone.
        values = by_choice.detach().mean((1, 2)).view(shape)
        lag = (
            self.model.critic(self.model.critic_features(output.features).detach())[..., 0] - values
        )
        terms = {"entropy": entropy, "value_loss": value_loss, "policy_loss": policy_loss}
        return loss + lag.square().mean() / 2, terms, values, errors.abs()

    def leave_one_out_loss(
        self, steps: Rollout, log_probs: Tensor, errors: Tensor, weights: Tensor | float
    ) -> Tensor:
        """Returns the policy gradient's loss for what Q has not yet learnt of the played actions.

        This is Reactor's beta-LOO (Gruslys et al. 2018, arXiv:1704.04651). `errors` are R_t - Q.
        """
        assert steps.log_probs is not None
        ratios = (log_probs.detach() - steps.log_probs).clamp(max=0).exp()
        # An error that all steps share says nothing about their actions.
        errors, _ = center(
            errors, steps.mask_autoresets(weights * ratios), self.shard.comm.all_reduce
        )
        return -(errors * log_probs).mean()

    def entropy_loss(self, entropy: Tensor, policy: Any) -> Tensor:
        """Returns minus the entropy bonus. For real numbers, it also tunes that bonus's weight.

        As in soft actor-critic, the weight falls while the entropy is above its target. After the
        warm-up it never passes --entropy-coef, since a task may need finer actions than the target.
        """
        if not isinstance(self.critic, TwinQCritic):
            return -self.entropy_coef() * entropy
        raw = self.critic.log_temperature
        log_share = torch.where(raw > 0, -raw, raw)  # Unlike abs, this has a gradient at 0.
        most = self.entropy_coef() + WARM_UP_ENTROPY_COEF * self.critic.warm_up
        of_reals = policy.reals.entropy().mean() if self._choices else entropy
        excess = of_reals.detach() / self._reals - self.config.target_entropy
        return (
            TEMPERATURE_LOSS_COEF * log_share * excess - most * log_share.detach().exp() * entropy
        )

    def target_values(
        self, stacks: Tensor, masks: Tensor | None, is_final: Tensor, noise: Tensor | None
    ) -> Tensor:
        """Returns V' [B] of frame stacks [B, ...]."""
        with self.train_mode(False):
            output: PolicyOutput = _call(self.model, self._target_policy, stacks, None, None, masks)
        states = self.model.q_inputs(stacks, output.features)
        values = self._values(output.distribution, states, noise, self._target_critic)
        values = values.mean(-1).amin(1)
        # A final observation has no mask of its own, which the plain critic does not need.
        return values if masks is None else torch.where(is_final, output.values, values)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict() | {"target": self.target}
        if self.config.weight_averaging:
            state["offsets"] = self.optimizer.parameters.views(self._offsets)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        # A run that has not replayed so far has no target network.
        saved = state.get("target") or dict(self.model.named_parameters())
        for name, weights in self.target.items():
            weights.copy_(saved[name].detach())
        if "offsets" in state:
            for name, offsets in self.optimizer.parameters.views(self._offsets).items():
                offsets.copy_(state["offsets"][name])

    def _values(
        self, policy: Any, states: Tensor, noise: Tensor | None, weights: dict[str, Tensor]
    ) -> Tensor:
        """Returns V [B, critics, A] by the critic with `weights`. Real numbers are sampled."""
        if not self._reals:
            return self._expected(policy, _call(self.critic, weights, states))
        reals = policy.reals if self._choices else policy
        assert noise is not None
        sample = reals.sample(noise.view_as(reals.mean)).flatten(0, -2)
        return self._expected(policy, _call(self.critic, weights, states, sample, reals.scale))

    def _expected(self, policy: Any, logits: Tensor) -> Tensor:
        """Returns the mean [B, critics, A] of Q over the values of each choice."""
        q_values = self.critic.means(logits)
        if not self._choices:
            return q_values[..., 0]
        probs: Tensor = policy.probs.flatten(0, -3)
        return (probs[:, None] * q_values).sum(-1)

    def _draw_noise(self, per_env: int) -> np.ndarray:
        """Returns noise [2, B, reals], for the policy and for the target network."""
        # Every rank draws for all environments, so the number of ranks changes no sample.
        shard, reals = self.shard, self._reals
        noise = torch.randn(2, per_env, shard.total, reals, generator=self.generator).numpy()
        return noise[:, :, shard.rows].reshape(2, per_env * shard.size, reals)


def _call(module: nn.Module, weights: dict[str, Tensor], *arguments: Any) -> Any:
    return functional_call(module, weights, arguments, tie_weights=False)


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
