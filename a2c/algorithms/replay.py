"""A2C with experience replay, corrected by V-trace (Espeholt et al. 2018, arXiv:1802.01561).

An update learns from the fresh rollout, and from short sequences in the replay buffer, which an
older policy mu played. With rho_t = pi(a_t|s_t) / mu(a_t|s_t), their loss has these terms:

    c_t         = min(1, rho_t)
    A_t         = delta_t + discount_t * lambda * c_{t+1} * A_{t+1}
    R_t         = V(s_t) + c_t * A_t
    policy loss = -mean(c_t * A_t * log pi(a_t|s_t))
    KL penalty  = c_kl * mean(rho_t - 1 - log rho_t),   an estimate of KL(mu || pi)

On fresh steps rho is 1, and this is A2C's loss. c_kl is --kl-coef. The steps are shared out
between --gradient-steps batches, of which the first holds the fresh rollout.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import floor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c.algorithms.a2c import A2C, a2c_loss
from a2c.algorithms.metrics import BatchMetrics
from a2c.algorithms.returns import vtrace_advantages
from a2c.distributed.shard import Shard
from a2c.networks.actor_critic import ActorCritic
from a2c.rollouts.buffer import Rollout, allocate_raw_observations
from a2c.runtime.devices import on_device, upload
from a2c.runtime.seeding import Stream

# Where mu all but ruled an action out, rho is huge, and one such step would swamp the batch.
LARGEST_LOG_RATIO = 3.0
# The buffer is saved in pieces of this size, so that no step of a save needs a copy of it all.
PIECE_BYTES = 2**22


def kl_estimate(log_ratios: Tensor) -> Tensor:
    """Returns an estimate of KL(mu || pi) from log(pi / mu) of the actions that mu drew."""
    log_ratios = log_ratios.clamp(max=LARGEST_LOG_RATIO)
    return (log_ratios.expm1() - log_ratios).mean()


class ReplayA2C(A2C):
    """Learns from --replay-ratio old steps for each new one, in --gradient-steps batches."""

    needs_policy_outputs = True
    log_keys = (*A2C.log_keys, "replay_value_loss", "replay_weight", "replay_kl")

    def setup(self) -> None:
        self.raw_observations = allocate_raw_observations(self.rollout, self.spaces, self.model)
        self.buffer = ReplayBuffer(
            self.config.replay_size // self.shard.total,
            self.rollout,
            self.raw_observations,
            self.model,
            self.shard,
            self.streams.generator(Stream.REPLAY, torch.device("cpu")),
        )
        self._a2c_weight = 1.0  # What the objectives multiply our loss by.

    def batches(self, rollout: Rollout) -> Iterator[tuple[Tensor | None, bool]]:
        """Stores the rollout. Yields each batch's places in the buffer, and if it is the first."""
        self.buffer.add(rollout)
        ratio, steps = self.config.replay_ratio, self.config.gradient_steps
        updates = self.buffer.steps_added // len(rollout.actions)
        # These are sequences of each environment, of which the fresh rollout is one.
        each, spare = divmod(1 + floor(updates * ratio) - floor((updates - 1) * ratio), steps)
        first, *others = (each + (step < spare) for step in range(steps))
        yield self.buffer.draw(first - 1), True
        for count in others:
            if (places := self.buffer.draw(count)) is not None:
                yield places, False

    def loss(
        self, rollout: Rollout, places: Tensor | None = None, with_rollout: bool = True
    ) -> tuple[Tensor, BatchMetrics]:
        """Returns the mean loss of the sequences at `places`, and perhaps of the fresh rollout.

        Objectives see only the rollout.
        """
        if places is not None and not with_rollout:
            loss, scalars = self.replay_loss(*self.buffer.sequences(places))
            return self._a2c_weight * loss, BatchMetrics(scalars)
        fresh_loss, metrics, contribution = self.rollout_loss(rollout)
        self._a2c_weight = contribution.a2c_weight
        if isinstance(contribution.bonus, Tensor):
            self.buffer.add_bonus(contribution.bonus)
        if places is None:
            return fresh_loss, metrics
        loss, scalars = self.replay_loss(*self.buffer.sequences(places))
        count = places.shape[1] // self.shard.size
        total = (fresh_loss + count * contribution.added_to(loss)) / (1 + count)
        return total, replace(metrics, scalars=metrics.scalars | scalars)

    def replay_loss(self, sequences: Rollout, bonuses: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns V-trace's loss on replayed sequences, and the numbers to log of it."""
        assert sequences.log_probs is not None
        with torch.no_grad(), self.train_mode(False):
            last_value = self.model(sequences.observations[-1]).values
            # Dropout in a user's encoder would otherwise pass for a change of policy.
            noise_free = self.evaluate_actions(sequences) if self.has_own_encoder else None
        output, log_probs, entropies = self.evaluate_actions(sequences)
        values, log_ratios = output.values.detach(), log_probs - sequences.log_probs
        if noise_free is not None:
            values = noise_free[0].values
            log_ratios = log_ratios + (noise_free[1] - log_probs).detach()  # Keeps the gradient.
        log_ratios, config = sequences.mask_autoresets(log_ratios), self.config
        with torch.no_grad():
            weights = sequences.mask_autoresets(log_ratios.clamp(max=0).exp())
            advantages = vtrace_advantages(
                self.rewards(sequences, bonuses),
                config.gamma * ~sequences.starts[1:],
                values,
                last_value,
                weights,
                config.gae_lambda,
            )
        loss, terms = a2c_loss(
            log_probs,
            entropies,
            output.values,
            self.normalize_if_asked(advantages, sequences),
            advantages + values,
            value_loss_coef=config.value_loss_coef,
            entropy_coef=config.entropy_coef,
        )
        kl = kl_estimate(log_ratios)
        scalars = {
            "replay_value_loss": terms["value_loss"],
            "replay_weight": weights.mean(),
            "replay_kl": kl,
        }
        return loss + config.kl_coef * kl, scalars

    def replay_state(self) -> dict[str, Any] | None:
        return self.buffer.state_dict()

    def load_replay_state(self, state: dict[str, Any] | None) -> None:
        if state is None:
            self.shard.comm.log_info("The checkpoint has no replay buffer, so that starts empty.")
        else:
            self.buffer.load_state_dict(state)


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
    ) -> None:
        """`generator` is on the CPU, and equal on all ranks."""
        self._capacity, self._raw_observations, self._model = capacity, raw_observations, model
        self._shard, self._generator = shard, generator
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
            self._arrays[name].index_copy_(0, self._newest_rows, rows)

    def add_bonus(self, bonus: Tensor) -> None:
        """Stores the objectives' bonus [T, N] for the newest rollout."""
        bonuses = self._arrays["bonuses"]
        bonuses.index_copy_(0, self._newest_rows, bonus.expand_as(bonuses[: self._length]))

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

        A truncated episode's final observation is not stored, so it keeps the value that it had
        when it was played.
        """
        window = {
            name: array.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)
            for name, array in self._arrays.items()
        }
        history = self._model.num_stack
        before, during = slice(history - 1, None), slice(history, None)
        sequences = Rollout(
            observations=self._stacks(window["observations"], window["starts"]),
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
                array.index_copy_(0, rows, kept.to(array.device))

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
            is_same_episode = (episodes[steps] == episodes[-count:]).to(singles.dtype)
            torch.mul(singles[steps], is_same_episode, out=channels)
        return stacks
