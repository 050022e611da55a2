"""A ring of recent steps, from which short sequences are drawn to learn from again."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c.distributed.shard import Shard
from a2c.networks.actor_critic import ActorCritic
from a2c.rollouts.buffer import Rollout
from a2c.runtime.devices import on_device


class ReplayBuffer:
    """Holds the last `capacity` steps of each of this rank's environments, on the device.

    A row holds one step, and the single observation that it led to. That is stored once, before
    it is normalized or stacked, so pixels stay bytes.
    """

    def __init__(
        self,
        capacity: int,
        rollout: Rollout,
        model: ActorCritic,
        shard: Shard,
        generator: torch.Generator,
    ) -> None:
        """`generator` is on the CPU, and equal on all ranks."""
        self._capacity, self._model = capacity, model
        self._shard, self._generator = shard, generator
        self._length = len(rollout.actions)  # Of a sequence.
        self.steps_added = 0  # For each environment.
        self._oldest = 0  # The number of the first step that the ring still holds.
        self._arrays = {
            name: rows.new_empty(capacity, *rows.shape[1:])
            for name, rows in self._rows_of(rollout).items()
        }

    def add(self, rollout: Rollout) -> None:
        """Stores a rollout, in place of the oldest steps once the ring is full."""
        self.steps_added += self._length
        self._oldest = max(self._oldest, self.steps_added - self._capacity)
        newest = self._newest_rows(self._length)
        for name, rows in self._rows_of(rollout).items():
            self._arrays[name].index_copy_(0, newest, rows)

    def add_bonus(self, bonus: Tensor) -> None:
        """Stores the objectives' bonus [T, N] for the newest rollout."""
        bonuses, newest = self._arrays["bonuses"], self._newest_rows(self._length)
        bonuses.index_copy_(0, newest, bonus.expand_as(bonuses[: self._length]))

    def sample(self, per_env: int) -> tuple[Rollout, Tensor] | None:
        """Returns `per_env` sequences of T steps from each environment, with their bonuses.

        The result is None while the ring holds too few steps. A truncated episode's final
        observation is not stored, so it keeps the value that it had when it was played.
        """
        length, history, shard = self._length, self._model.num_stack, self._shard
        oldest = self._oldest
        if not per_env or (choices := self.steps_added - oldest - history - length + 1) < 1:
            return None
        # Every rank draws for all environments, so the number of ranks changes no sequence.
        firsts = torch.randint(choices, (per_env, shard.total), generator=self._generator).numpy()
        steps = oldest + firsts[:, shard.rows] + np.arange(history + length)[:, None, None]
        places = steps % self._capacity * shard.size + np.arange(shard.size)
        index = on_device(places.ravel(), self._model.device)
        window = {
            name: array.flatten(0, 1).index_select(0, index).unflatten(0, (history + length, -1))
            for name, array in self._arrays.items()
        }
        before, during = slice(history - 1, None), slice(history, None)
        sequences = Rollout(
            observations=self._stacks(window["observations"], window["starts"]),
            starts=window["starts"][before],
            action_masks=window["masks"][before] if "masks" in window else None,
            first_state=self._model.initial_state(per_env * shard.size),
            actions=window["actions"][during],
            rewards=window["rewards"][during],
            truncation_values=window["truncation_values"][during],
            last_value=torch.zeros_like(window["rewards"][0]),  # The algorithm computes its own.
            autoreset=window["autoreset"][during] if "autoreset" in window else None,
            log_probs=window["log_probs"][during],
        )
        return sequences, window["bonuses"][during]

    def state_dict(self) -> dict[str, Any]:
        """Returns the steps of all ranks, oldest first. Every rank must call it."""
        start = self._oldest % self._capacity
        end = start + self.steps_added - self._oldest
        parts = slice(start, end), slice(max(0, end - self._capacity))  # Either side of the seam.
        arrays = {
            name: [self._shard.all_gather(array[part], axis=1) for part in parts]
            for name, array in self._arrays.items()
        }
        return {"steps_added": self.steps_added, "arrays": arrays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes as many of the newest steps as fit, since the saved ring may be of any size."""
        self.steps_added = state["steps_added"]
        for name, array in self._arrays.items():
            saved = torch.cat([part[:, self._shard.rows] for part in state["arrays"][name]])
            kept = saved[-self._capacity :].to(array.device)
            array.index_copy_(0, self._newest_rows(len(kept)), kept)
            self._oldest = self.steps_added - len(kept)

    def _newest_rows(self, count: int) -> Tensor:
        steps = np.arange(self.steps_added - count, self.steps_added)
        return on_device(steps % self._capacity, self._model.device)

    def _rows_of(self, rollout: Rollout) -> dict[str, Tensor]:
        """Returns the arrays [T, N, ...] that the ring keeps of a rollout."""
        assert rollout.log_probs is not None
        newest = rollout.observations[1:, ..., -self._model.input_format.shape[-1] :]
        rows: dict[str, Tensor | None] = {
            "observations": newest if rollout.unnormalized is None else rollout.unnormalized,
            "starts": rollout.starts[1:],
            "actions": rollout.actions,
            "log_probs": rollout.log_probs,
            "rewards": rollout.rewards,
            "bonuses": torch.zeros_like(rollout.rewards),
            "truncation_values": rollout.truncation_values,
            "autoreset": rollout.autoreset,
            "masks": rollout.masks_at(slice(1, None)),
        }
        return {name: array for name, array in rows.items() if array is not None}

    def _stacks(self, singles: Tensor, starts: Tensor) -> Tensor:
        """Turns observations [K + T, B, ...] into stacks [T + 1, B, ...] of K, as acting does."""
        singles, count = self._model.normalize(singles), self._length + 1
        episodes = starts.cumsum(0).view(*starts.shape, *[1] * (singles.ndim - 2))
        num_stack = self._model.num_stack
        # Writing in place is over twice as fast as torch.cat on an axis of so few channels.
        stacks = singles.new_empty(count, *singles.shape[1:-1], num_stack * singles.shape[-1])
        for age, channels in enumerate(stacks.chunk(num_stack, -1)):
            steps = slice(age, age + count)
            torch.mul(singles[steps], episodes[steps] == episodes[-count:], out=channels)
        return stacks
