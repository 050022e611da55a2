"""The replay buffer: the recent steps that an algorithm can learn from again."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from a2c.distributed.shard import Shard
from a2c.networks.actor_critic import ActorCritic
from a2c.rollouts.buffer import Rollout
from a2c.runtime.devices import on_device, upload

# The buffer is saved in pieces of this size, so that no step of a save needs a copy of it all.
PIECE_BYTES = 2**22


def shifted(images: Tensor, corners: Tensor, most: int) -> Tensor:
    """Moves images [T, B, H, W, C] by up to `most` pixels, as DrQ does (Kostrikov et al. 2020).

    It pads them with zeros, and crops each of the B columns at its entry of `corners` [2, B].
    """
    height, width = images.shape[2:4]
    padded = pad(images, (0, 0, most, most, most, most))
    crops = padded.unfold(2, height, 1).unfold(3, width, 1).movedim(4, -1)
    columns = torch.arange(images.shape[1], device=images.device)
    return crops[:, columns, corners[0], corners[1]].contiguous()


class ReplayBuffer:
    """A ring of the last `capacity` steps of each of this rank's environments, on the device.

    A row holds one step, and the single observation that it led to. That is stored once, before
    it is normalized or stacked, so pixels stay bytes.
    """

    def __init__(
        self,
        capacity: int,
        rollout: Rollout,
        raw_observations: Tensor,
        model: ActorCritic,
        shard: Shard,
        generator: torch.Generator,
        columns: tuple[str, ...],
    ) -> None:
        """`generator` is on the CPU, and equal on all ranks.

        `columns` names the numbers that the algorithm stores with each step, which start at 0.
        """
        self._capacity, self._raw_observations, self._model = capacity, raw_observations, model
        self._shard, self._generator, self._columns = shard, generator, columns
        self._length = len(rollout.actions)  # Of a sequence.
        self.steps_added = 0  # For each environment.
        self._oldest = 0  # The number of the first step that the ring still holds.
        self._newest_rows = torch.zeros(self._length, dtype=torch.int64, device=model.device)
        self._arrays = {
            name: rows.new_empty(capacity, *rows.shape[1:])
            for name, rows in self._rows_of(rollout).items()
        }

    def add(self, rollout: Rollout) -> None:
        """Stores a rollout, in place of the oldest steps once the ring is full."""
        upload((self.steps_added + np.arange(self._length)) % self._capacity, self._newest_rows)
        self.steps_added += self._length
        self._oldest = max(self._oldest, self.steps_added - self._capacity)
        for name, rows in self._rows_of(rollout).items():
            self._arrays[name][self._newest_rows] = rows

    def set_newest(self, name: str, numbers: Tensor) -> None:
        """Stores `numbers` [T, N] in a column, for the newest rollout."""
        self._arrays[name][self._newest_rows] = numbers

    def set_at(self, name: str, places: Tensor, numbers: Tensor) -> None:
        """Stores `numbers` [B] in a column. A place that comes twice gets the larger one."""
        self._arrays[name].view(-1).scatter_reduce_(0, places, numbers, "amax", include_self=False)

    def at(self, name: str, places: Tensor) -> Tensor:
        """Returns what is stored under `name` at `places`."""
        rows = self._arrays[name].flatten(0, 1)
        return rows.index_select(0, places.flatten()).view(*places.shape, *rows.shape[1:])

    def draw(self, per_env: int) -> Tensor | None:
        """Returns the places [K + T, B] of `per_env` random sequences of each environment.

        Each has T steps, after the K observations of its first frame stack. The result is None
        while the ring holds too few steps.
        """
        span, shard = self._model.num_stack + self._length, self._shard
        if not per_env or (choices := self.steps_added - self._oldest - span + 1) < 1:
            return None
        # Every rank draws for all environments, so the number of ranks changes no sequence.
        firsts = torch.randint(choices, (per_env, shard.total), generator=self._generator).numpy()
        steps = self._oldest + firsts[:, shard.rows] + np.arange(span)[:, None, None]
        places = steps % self._capacity * shard.size + np.arange(shard.size)
        return on_device(places.reshape(span, -1), self._model.device)

    def sequences(self, places: Tensor, *, only_ends: bool = False) -> tuple[Rollout, Tensor]:
        """Returns the sequences at `places`, with their bonuses [T, B].

        With `only_ends`, their observations are only the first and the last. A truncated episode's
        final observation is not stored, so it keeps the value that it had when it was played.
        """
        window = {name: self.at(name, places) for name in self._arrays if name != "observations"}
        history = self._model.num_stack
        before, during = slice(history - 1, None), slice(history, None)
        if only_ends:
            ends = torch.cat([places[:history], places[-history:]], 1)
            observations = self._stacks(ends)[0].unflatten(0, (2, -1))
        else:
            observations = self._stacks(places)
        sequences = Rollout(
            observations=observations,
            starts=window["starts"][before],
            action_masks=window["masks"][before] if "masks" in window else None,
            first_state=self._model.initial_state(places.shape[1]),
            actions=window["actions"][during],
            rewards=window["rewards"][during],
            truncation_values=window["truncation_values"][during],
            last_value=torch.zeros_like(window["rewards"][0]),  # The algorithm computes its own.
            autoreset=window["autoreset"][during] if "autoreset" in window else None,
            log_probs=window["log_probs"][during],
        )
        return sequences, window["bonuses"][during]

    def state_dict(self) -> dict[str, Any]:
        """Returns the steps of all ranks to rank 0, oldest first. Every rank must call it.

        For a single process on a CPU, the pieces are the ring's own memory.
        """
        arrays: dict[str, list[Tensor]] = {name: [] for name in self._arrays}
        for name, array in self._arrays.items():
            size = max(1, PIECE_BYTES // (array[0, 0].nbytes * self._shard.total))
            for rows in self._pieces(self._oldest, self.steps_added, size):
                # By way of NumPy, since torch would save all the memory behind a view.
                piece = self._shard.all_gather(array[rows].numpy(force=True), axis=1)
                if self._shard.comm.is_main:
                    arrays[name].append(torch.from_numpy(piece))
        return {"steps_added": self.steps_added, "arrays": arrays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes as many of the newest steps as fit, since the saved ring may be of any size."""
        self.steps_added = state["steps_added"]
        for name, array in self._arrays.items():
            pieces = state["arrays"][name]
            step = self.steps_added - sum(map(len, pieces))
            self._oldest = max(step, self.steps_added - self._capacity)
            for piece in pieces:
                kept = piece[max(0, self._oldest - step) :, self._shard.rows]
                step += len(piece)
                rows = torch.arange(step - len(kept), step, device=array.device) % self._capacity
                array[rows] = kept.to(array.device)

    def _pieces(self, step: int, end: int, size: int) -> Iterator[slice]:
        """Yields the rows of the steps up to `end`, at most `size` at a time."""
        while step < end:
            row = step % self._capacity
            count = min(size, end - step, self._capacity - row)
            yield slice(row, row + count)
            step += count

    def _rows_of(self, rollout: Rollout) -> dict[str, Tensor]:
        """Returns the arrays [T, N, ...] that the ring keeps of a rollout."""
        rows: dict[str, Tensor | None] = {
            "observations": self._raw_observations,
            "starts": rollout.starts[1:],
            "actions": rollout.actions,
            "log_probs": rollout.log_probs,
            "rewards": rollout.rewards,
            **dict.fromkeys(self._columns, torch.zeros_like(rollout.rewards)),
            "truncation_values": rollout.truncation_values,
            "autoreset": rollout.autoreset,
            "masks": rollout.masks_at(slice(1, None)),
        }
        return {name: array for name, array in rows.items() if array is not None}

    def _stacks(self, places: Tensor) -> Tensor:
        """Returns the stacks [T + 1, B, ...] that acting made of the places [K + T, B]."""
        singles = self._model.normalize(self.at("observations", places))
        episodes = self.at("starts", places).cumsum(0)
        episodes = episodes.view(*places.shape, *[1] * (singles.ndim - 2))
        num_stack = self._model.num_stack
        count = len(places) - num_stack + 1
        # Writing in place is over twice as fast as torch.cat on an axis of so few channels.
        stacks = singles.new_empty(count, *singles.shape[1:-1], num_stack * singles.shape[-1])
        for age, channels in enumerate(stacks.chunk(num_stack, -1)):
            steps = slice(age, age + count)
            is_same_episode = (episodes[steps] == episodes[-count:]).to(singles.dtype)
            torch.mul(singles[steps], is_same_episode, out=channels)
        return stacks
