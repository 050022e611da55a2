"""A trained policy, with everything that it needs to act."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c.errors import UsageError
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.factory import build_model
from a2c.runs import checkpoint
from a2c.runs.folder import as_path
from a2c.settings.config import Config, PathLike
from a2c.stacking import push_frames
from envs.actions import Actions
from envs.interface import Interface
from envs.observations import Observations, resize

State = tuple[np.ndarray, ...]


class Agent:
    """Get one from `a2c.train` or `a2c.load`. `config` holds the settings that trained it."""

    def __init__(self, config: Config, interface: Interface, model: ActorCritic) -> None:
        self.config = config
        self._interface, self._model = interface, model
        self._observations = Observations(interface.observation_space, interface.frame_size)
        self._actions = Actions(interface.action_space)
        self._device = model.critic.weight.device
        self._generator = torch.Generator(self._device).manual_seed(config.seed)

    @torch.no_grad()
    def predict(
        self,
        obs: Any,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, State | None]:
        """Actions for one observation or for a batch, and the state to pass to the next call.

        `obs` is what the environment returns, which the agent stacks in `state`, or frames that
        are stacked already, with their channels first or last.
        """
        frames, is_batch = self._read(obs)
        n, model = len(frames), self._model
        starts = torch.zeros(n, dtype=torch.bool, device=self._device)
        if episode_start is not None:
            starts |= self._tensor(np.asarray(episode_start, bool))
        core_state = self._tensor(state[0]) if state else model.initial_state(n)

        needs_stacking = frames.shape[1:] == self._interface.frames.shape
        if needs_stacking:
            prepared = model.prepare(self._tensor(frames))
            empty = prepared.new_zeros(n, *self._stacked_shape)
            before = self._tensor(state[1]) if state else torch.zeros_like(empty)
            stacks = push_frames(before, prepared, starts, out=empty)
        else:
            stacks = self._prepare_stacks(self._tensor(frames))

        masks = None
        if action_masks is not None:
            masks = self._tensor(np.asarray(action_masks, bool)).reshape(1, n, -1)
        output = model(stacks[None], core_state, starts[None], masks)
        if deterministic:
            rows = output.distribution.mode()
        else:
            rows = output.distribution.sample(model.actor.noise((1, n), self._generator))
        actions = np.array([self._actions.to_env(row) for row in rows[0].tolist()])

        remembers = self.config.recurrent_policy or (needs_stacking and self.config.num_stack > 1)
        state = (output.state.numpy(force=True), stacks.numpy(force=True)) if remembers else None
        return actions if is_batch else actions[0], state

    @property
    def _stacked_shape(self) -> tuple[int, ...]:
        return self._interface.frames.stacked_shape(self.config.num_stack)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self._device)

    def _read(self, obs: Any) -> tuple[np.ndarray, bool]:
        """A batch of single frames or of stacks, and whether `obs` was a batch."""
        if own_kind := self._observations.to_frames(obs):
            return own_kind
        frame, stacked = self._interface.frames, self._stacked_shape
        array = np.asarray(obs, frame.dtype) if isinstance(obs, np.ndarray) else np.empty(())
        is_batch = array.ndim > len(stacked)
        batch = array if is_batch else array[None]
        if frame.is_image and batch.ndim == 4:
            channels = (frame.shape[-1], stacked[-1])
            if batch.shape[3] not in channels:
                batch = batch.transpose(0, 2, 3, 1)
            if batch.shape[3] in channels:
                if batch.shape[1:3] != stacked[:2]:
                    batch = np.stack([resize(image, stacked[:2]) for image in batch])
                return batch, is_batch
        if batch.shape[1:] == stacked:
            return batch, is_batch
        raise UsageError(
            f"the agent takes members of {self._interface.observation_space}, or stacks of shape "
            f"{stacked}, one or a batch. It was given {getattr(obs, 'shape', type(obs).__name__)}."
        )

    def _prepare_stacks(self, stacks: Tensor) -> Tensor:
        if self._model.normaliser is None:
            return stacks
        # The zeros before an episode's first frame are padding, and stay zero as in training.
        prepared = []
        for frames in stacks.chunk(self.config.num_stack, dim=-1):
            is_real = frames.flatten(1).any(1).view(-1, *[1] * (frames.ndim - 1))
            prepared.append(self._model.prepare(frames) * is_real)
        return torch.cat(prepared, -1)


def load(run: PathLike) -> Agent:
    """The agent of a run folder or of one checkpoint file, on the CPU."""
    saved = checkpoint.read(as_path(run))
    config = Config(**saved.settings)
    model = build_model(config, saved.interface)
    checkpoint.load_weights(model, saved)
    return Agent(config, saved.interface, model)
