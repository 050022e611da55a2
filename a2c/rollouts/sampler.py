"""Holds a rollout's tensors on the device, and the state that carries over to the next."""

from typing import Any

import numpy as np
from torch import Tensor

from a2c.distributed.shard import Shard
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.normalizers import RewardNormalizer
from a2c.rollouts.actor import Actor
from a2c.rollouts.buffer import Rollout
from a2c.rollouts.replay_buffer import ReplayBuffer
from a2c.runtime.devices import on_device, upload
from a2c.runtime.graphs import Graphs
from a2c.runtime.seeding import RandomStreams, Stream
from envs.observations import ObsFormat
from envs.vector.protocol import halves, rows_of
from envs.vector.step import VecStep


class Sampler:
    """Has `rollout` filled in place by its `actors`, between `begin_rollout` and `end_rollout`.

    There is one actor for all environments or, with `overlap`, one for each half of them.
    """

    def __init__(
        self,
        model: ActorCritic,
        rollout: Rollout,
        obs_format: ObsFormat,
        shard: Shard,
        graphs: Graphs,
        streams: RandomStreams,
        *,
        epsilon: float,
        reward_normalizer: RewardNormalizer | None,
        replay_buffer: ReplayBuffer | None,
        overlap: bool,
    ) -> None:
        self.rollout, self._model, self._shard = rollout, model, shard
        self._streams, self._reward_normalizer = streams, reward_normalizer
        self._num_steps, self._replay_buffer = len(rollout.actions), replay_buffer
        self._generator = streams.generator(Stream.ACTIONS, model.device)
        self._core_state = model.initial_state(shard.size)  # [N, S] The LSTM's.
        newest = np.zeros((shard.size, *obs_format.shape), obs_format.dtype)
        self._newest = on_device(newest, model.device)  # [N, ...] The latest observations.
        self._noise = self._draw_noise().clone()  # [T, N, ...] For sampling the actions.
        self.actors = [
            Actor(
                model,
                rows,
                graphs,
                epsilon,
                rollout=rollout,
                newest=self._newest,
                core_state=self._core_state,
                noise=self._noise,
            )
            for rows in (
                halves(shard.size) if overlap and shard.size > 1 else [slice(0, shard.size)]
            )
        ]

    def reset(self, step: VecStep) -> None:
        """Takes the first observations of new games, for the next rollout to begin with."""
        for actor in self.actors:
            actor.receive(-1, rows_of(step, actor.rows), np.ones_like(step.terminated[actor.rows]))
        normalizer = self._model.normalizer
        if normalizer is not None and not normalizer.count:
            normalizer.update(self._model.encode_frozen(self._newest), self._shard)
        for actor in self.actors:
            actor.stack(self._num_steps)

    def begin_rollout(self, update: int) -> None:
        """Starts where the last rollout ended, and draws the noise for all of this one's steps."""
        for array in self.rollout.carried().values():
            array[0] = array[-1]
        self.rollout.first_state.copy_(self._core_state)
        self.rollout.truncation_values.zero_()
        self._streams.reseed(update)
        self._noise.copy_(self._draw_noise())

    def end_rollout(self, rewards: np.ndarray) -> None:
        """Completes the rollout with its rewards [T, N], and updates the normalizers.

        It then adds the rollout to any replay buffer, whose steps `state_dict` also saves.
        """
        rollout, normalizer = self.rollout, self._model.normalizer
        upload(rewards, rollout.rewards)
        if self._reward_normalizer is not None:
            rollout.rewards.copy_(self._reward_normalizer(rollout.rewards, rollout.starts[1:]))
        if normalizer is not None and rollout.unnormalized is not None:
            normalizer.update(rollout.unnormalized.flatten(0, 1), self._shard)
        if self._replay_buffer is not None:
            self._replay_buffer.add(rollout)

    def discard_rollout(self) -> None:
        """Goes back to the state before `begin_rollout`, so that the run can be saved there."""
        for array in self.rollout.carried().values():
            array[-1] = array[0]
        self._core_state.copy_(self.rollout.first_state)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of all ranks' environments. Every rank must call it."""
        state: dict[str, Any] = self._shard.all_gather(self._per_env_state())
        if self._reward_normalizer is not None:
            state["return_moments"] = self._reward_normalizer.moments.state_dict()
        if self._replay_buffer is not None:
            state["replay"] = self._replay_buffer.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any], *, same_games: bool) -> None:
        """Restores the state. The part that belongs to the games is left out unless they go on."""
        if self._reward_normalizer is not None:
            self._reward_normalizer.moments.load_state_dict(state["return_moments"])
        if same_games and self._replay_buffer is not None and "replay" in state:
            self._replay_buffer.load_state_dict(state["replay"])
        if same_games:
            ours, rows = self._per_env_state(), self._shard.rows
            for name, tensor in ours.pop("carried").items():
                tensor.copy_(state["carried"][name][rows])
            for name, tensor in ours.items():
                tensor.copy_(state[name][rows])

    def _per_env_state(self) -> dict[str, Any]:
        carried = {name: array[-1] for name, array in self.rollout.carried().items()}
        state = {"carried": carried, "core_state": self._core_state}
        if self._reward_normalizer is not None:
            state["return_sums"] = self._reward_normalizer.sums
        return state

    def _draw_noise(self) -> Tensor:
        """Every rank draws for all environments, so the number of ranks changes no action."""
        batch = self._num_steps, self._shard.total
        return self._model.actor.noise(batch, self._generator)[:, self._shard.rows]
