"""The rollout buffer: the experience that one update learns from."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from a2c.envs.env_spaces import EnvSpaces
from a2c.networks.actor_critic import ActorCritic

# The fields of a rollout that have a row for each environment, and none for each step.
PER_ENV = ("first_state", "last_value")


@dataclass(frozen=True, eq=False)
class Rollout:
    """T steps of N environments, on the device. It is allocated once, and refilled for each update.

    Step t takes `actions[t]` in `observations[t]`, earns `rewards[t]`, and leads to
    `observations[t + 1]`. If the step ended an episode, that is already the next one's first.
    """

    observations: Tensor  # [T + 1, N, ...] Frame stacks. Pixels stay uint8 unless normalized.
    starts: Tensor  # [T + 1, N] True where observation t is the first of an episode.
    action_masks: Tensor | None  # [T + 1, N, sum(nvec)] True where an action is allowed.
    first_state: Tensor  # [N, S] The LSTM's state before observation 0. S is 0 without one.
    actions: Tensor  # [T, N, A], where A is 1 for a Discrete space.
    rewards: Tensor  # [T, N] Clipped or normalized, as the settings ask.
    truncation_values: Tensor  # [T, N] V of the final observation of a truncated episode, or 0.
    last_value: Tensor  # [N] V of observation T.
    final_observations: Tensor | None = None  # [T, N, ...] Valid where step t ended an episode.
    # [T, N] True where step t only reset its environment, as in Gymnasium's next-step autoreset.
    autoreset: Tensor | None = None
    # [T, N] What the policy gave while it acted. They are kept for PPO, replay and users' encoders.
    values: Tensor | None = None
    log_probs: Tensor | None = None
    is_minibatch: bool = False  # This is one of the parts that PPO splits a rollout into.

    @classmethod
    def allocate(
        cls,
        steps: int,
        num_envs: int,
        spaces: EnvSpaces,
        model: ActorCritic,
        *,
        with_finals: bool,
        with_outputs: bool = False,
    ) -> "Rollout":
        """Returns a rollout of zeros on the model's device."""

        def zeros(rows: int, *shape: int, dtype: str = "float32") -> Tensor:
            return torch.zeros(
                rows, num_envs, *shape, dtype=getattr(torch, dtype), device=model.device
            )

        def stacks(rows: int) -> Tensor:
            return zeros(rows, *model.stack_shape, dtype=model.input_format.dtype)

        actions, has_masks = spaces.actions, spaces.has_action_masks
        return cls(
            observations=stacks(steps + 1),
            starts=zeros(steps + 1, dtype="bool"),
            action_masks=zeros(steps + 1, sum(actions.nvec), dtype="bool") if has_masks else None,
            first_state=model.initial_state(num_envs),
            actions=zeros(steps, actions.width, dtype=actions.dtype),
            rewards=zeros(steps),
            truncation_values=zeros(steps),
            last_value=zeros(1)[0],
            final_observations=stacks(steps) if with_finals else None,
            autoreset=zeros(steps, dtype="bool") if spaces.has_autoreset_steps else None,
            values=zeros(steps) if with_outputs else None,
            log_probs=zeros(steps) if with_outputs else None,
        )

    def arrays(self) -> dict[str, Tensor]:
        """Returns the fields that hold a tensor, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def of_envs(self, rows: slice) -> "Rollout":
        """Returns a view of some of the environments."""
        arrays = self.arrays().items()
        views: Any = {name: x[rows] if name in PER_ENV else x[:, rows] for name, x in arrays}
        return replace(self, **views)

    def first_step(self) -> "Rollout":
        """Returns a view of step 0, without the observation that it led to."""
        arrays = self.arrays().items()
        views: Any = {name: x[:1] for name, x in arrays if name not in PER_ENV}
        return replace(self, **views)

    def mask_autoresets(self, per_step: Tensor) -> Tensor:
        """Returns `per_step` [T, N] with zeros at the autoreset steps, which are no transitions."""
        return per_step if self.autoreset is None else per_step.masked_fill(self.autoreset, 0)

    def critic_targets(self, returns: Tensor, values: Tensor) -> Tensor:
        """Returns `returns` [T, N], but `values` at the autoreset steps, so they have no error."""
        return returns if self.autoreset is None else torch.where(self.autoreset, values, returns)

    def masks_at(self, steps: slice | int) -> Tensor | None:
        """Returns the action masks of these steps, if the environment has any."""
        return None if self.action_masks is None else self.action_masks[steps]


@dataclass(frozen=True, eq=False)
class RawSteps:
    """A rollout's steps before they are normalized or stacked, which is how replay keeps them."""

    observations: Tensor  # [T, N, ...] The single observation that each step led to.
    rewards: Tensor  # [T, N] Clipped, if the settings ask for that.
    reward_scale: Tensor  # What --normalize-rewards multiplies rewards by at present.
    reward_center: Tensor  # What it then takes off every value, as `RewardCenterer` explains.
    # An algorithm that has these two finds the values of truncated episodes itself.
    truncated: Tensor | None  # [T, N]
    final_observations: Tensor | None  # [T, N, ...] Valid where `truncated`.

    @classmethod
    def allocate(
        cls, rollout: Rollout, spaces: EnvSpaces, model: ActorCritic, *, with_finals: bool = False
    ) -> "RawSteps":
        """Returns zeros for the steps of `rollout`."""
        rewards = torch.zeros_like(rollout.rewards)
        dtype = torch.float32 if model.frozen_encoder else getattr(torch, spaces.observations.dtype)
        observations = rewards.new_zeros(*rewards.shape, *model.input_format.shape, dtype=dtype)
        return cls(
            observations=observations,
            rewards=rewards,
            reward_scale=rewards.new_ones(()),
            reward_center=rewards.new_zeros(()),
            truncated=torch.zeros_like(rewards, dtype=torch.bool) if with_finals else None,
            final_observations=torch.zeros_like(observations) if with_finals else None,
        )
