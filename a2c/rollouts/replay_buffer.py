"""The replay buffer: the recent steps that an algorithm can learn from again."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from a2c.distributed.shard import Shard
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.normalizers import CLIP
from a2c.rollouts.buffer import RawSteps, Rollout
from a2c.runtime.devices import on_device, upload
from a2c.settings.config import Config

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
    it is normalized or stacked, so pixels stay bytes. Observations and rewards are normalized when
    they are replayed, so old steps and new ones have the same statistics.
    """

    def __init__(
        self,
        config: Config,
        rollout: Rollout,
        raw: RawSteps,
        model: ActorCritic,
        shard: Shard,
        generator: torch.Generator,
        columns: tuple[str, ...],
    ) -> None:
        """`generator` is on the CPU, and equal on all ranks.

        `columns` names the numbers that the algorithm stores with each step, which start at 0.
        """
        self._capacity = capacity = config.replay_size // shard.total
        self._raw, self._model, self._normalizes_rewards = raw, model, config.normalize_rewards
        self._shard, self._generator, self._columns = shard, generator, columns
        self._length = config.n_step or config.num_steps  # Of a sequence.
        self._gamma = config.gamma
        self.steps_added = 0  # For each environment.
        self._oldest = 0  # The number of the first step that the ring still holds.
        self._newest_rows = torch.zeros(config.num_steps, dtype=torch.int64, device=model.device)
        self._arrays = {
            name: rows.new_empty(capacity, *rows.shape[1:])
            for name, rows in self._rows_of(rollout).items()
        }
        # The final observations of truncated episodes, by place. The other places are never
        # touched, so on a CPU they take no memory. Their steps all use one spare place at the end.
        self._finals = None
        if raw.final_observations is not None:
            shape = raw.final_observations.shape[2:]
            self._finals = raw.final_observations.new_empty(capacity * shard.size + 1, *shape)

    def add(self, rollout: Rollout) -> None:
        """Stores a rollout, in place of the oldest steps once the ring is full."""
        count = len(rollout.actions)
        upload((self.steps_added + np.arange(count)) % self._capacity, self._newest_rows)
        self.steps_added += count
        self._oldest = max(self._oldest, self.steps_added - self._capacity)
        for name, rows in self._rows_of(rollout).items():
            self._arrays[name][self._newest_rows] = rows
        raw = self._raw
        if self._finals is not None and raw.final_observations is not None:
            places = self._places_of(self._newest_rows)
            self._finals[places.where(self.at("truncated", places), -1)] = raw.final_observations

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

    def sequences(self, places: Tensor) -> tuple[Rollout, Tensor]:
        """Returns the sequences at `places`, with their bonuses [T, B].

        A truncated episode's final observation has the value that it had when it was played.
        """
        stacks = self._stacks(self.at("observations", places), self.at("starts", places))
        return self._steps(places, stacks)

    def transitions(self, places: Tensor) -> tuple[Rollout, Tensor, Tensor]:
        """Returns what `sequences` does, with only two observations, and which were truncated [B].

        They are the first observation and the last, or the final one if the episode is truncated
        on the way.
        """
        assert self._finals is not None
        history = self._model.num_stack
        steps_before_end = (self.at("starts", places[history:-1]).cumsum(0) == 0).sum(0)
        ages = torch.arange(history, device=places.device)[:, None]
        last = places.gather(0, 1 + steps_before_end + ages)
        truncated = self.at("truncated", last[-1])

        both = torch.cat([places[:history], last], 1)
        singles, starts = self.at("observations", both), self.at("starts", both)
        finals = self._finals[last[-1].where(truncated, -1)]
        is_final = truncated.view(-1, *[1] * (finals.ndim - 1))
        newest = finals.where(is_final, singles[-1, len(truncated) :])
        # A write to a slice would be compiled into a loop that looks up each pixel by itself.
        rows = torch.arange(both.numel() - len(newest), both.numel(), device=places.device)
        singles.flatten(0, 1)[rows] = newest
        starts[-1, len(truncated) :] &= ~truncated
        stacks = self._stacks(singles, starts)[0].unflatten(0, (2, -1))
        return *self._steps(places, stacks), truncated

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
        state = {"steps_added": self.steps_added, "arrays": arrays}
        return state if self._finals is None else state | {"finals": self._saved_finals()}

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
        if self._finals is not None and state["finals"]:
            steps, envs, finals = state["finals"]
            envs = envs - self._shard.rows.start
            kept = (steps >= self._oldest) & (envs >= 0) & (envs < self._shard.size)
            places = (steps % self._capacity * self._shard.size + envs)[kept]
            self._finals[places.to(self._finals.device)] = finals[kept].to(self._finals.device)

    def _saved_finals(self) -> list[Tensor]:
        """Returns the step's number, environment and final observation of each truncation."""
        assert self._finals is not None
        steps = torch.arange(self._oldest, self.steps_added, device=self._finals.device)
        places = self._places_of(steps % self._capacity)
        rows, envs = self.at("truncated", places).nonzero().T
        ours = steps[rows], envs + self._shard.rows.start, self._finals[places[rows, envs]]
        of_ranks = self._shard.comm.all_gather_object([each.numpy(force=True) for each in ours])
        return [torch.from_numpy(np.concatenate(each)) for each in zip(*of_ranks, strict=True)]

    def _places_of(self, rows: Tensor) -> Tensor:
        """Returns the places [T, N] of the ring's rows [T]."""
        return rows[:, None] * self._shard.size + torch.arange(self._shard.size, device=rows.device)

    def _steps(self, places: Tensor, stacks: Tensor) -> tuple[Rollout, Tensor]:
        history = self._model.num_stack
        before, during = places[history - 1 :], places[history:]
        rewards = self.at("rewards", during)
        if self._normalizes_rewards:
            rewards = (rewards * self._raw.reward_scale).clamp_(-CLIP, CLIP)
            if "truncated" in self._arrays:
                goes_on = ~self.at("starts", during) | self.at("truncated", during)
                rewards = rewards - self._raw.reward_center * (1 - self._gamma * goes_on)
        steps = Rollout(
            observations=stacks,
            starts=self.at("starts", before),
            action_masks=self.at("masks", before) if "masks" in self._arrays else None,
            first_state=self._model.initial_state(places.shape[1]),
            actions=self.at("actions", during),
            rewards=rewards,
            truncation_values=self.at("truncation_values", during),
            last_value=torch.zeros_like(rewards[0]),  # The algorithm computes its own.
            autoreset=self.at("autoreset", during) if "autoreset" in self._arrays else None,
            log_probs=self.at("log_probs", during),
        )
        return steps, self.at("bonuses", during)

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
            "observations": self._raw.observations,
            "starts": rollout.starts[1:],
            "actions": rollout.actions,
            "log_probs": rollout.log_probs,
            "rewards": self._raw.rewards,
            "truncated": self._raw.truncated,
            **dict.fromkeys(self._columns, torch.zeros_like(rollout.rewards)),
            "truncation_values": rollout.truncation_values,
            "autoreset": rollout.autoreset,
            "masks": rollout.masks_at(slice(1, None)),
        }
        return {name: array for name, array in rows.items() if array is not None}

    def _stacks(self, singles: Tensor, starts: Tensor) -> Tensor:
        """Returns the stacks [T + 1, B, ...] that acting makes of observations [K + T, B, ...]."""
        singles, num_stack = self._model.normalize(singles), self._model.num_stack
        if num_stack == 1:
            return singles
        episodes = starts.cumsum(0).view(*starts.shape, *[1] * (singles.ndim - 2))
        count = len(singles) - num_stack + 1
        # Writing in place is over twice as fast as torch.cat on an axis of so few channels.
        stacks = singles.new_empty(count, *singles.shape[1:-1], num_stack * singles.shape[-1])
        for age, channels in enumerate(stacks.chunk(num_stack, -1)):
            steps = slice(age, age + count)
            is_same_episode = (episodes[steps] == episodes[-count:]).to(singles.dtype)
            torch.mul(singles[steps], is_same_episode, out=channels)
        return stacks
