"""Acts for a group of environments: stacks their observations, and samples their actions."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from a2c.networks.actor_critic import ActorCritic
from a2c.rollouts.buffer import Rollout
from a2c.rollouts.frame_stack import push_onto_stacks
from a2c.runtime.devices import on_device, upload
from a2c.runtime.graphs import Graphs
from envs.vector.step import VecStep


class Actor:
    """Fills in the part of a rollout that belongs to the environments in `rows`.

    Each step is `sample_actions` and then `observe`. Only the first waits for the device. The
    tensors are those of all N environments, and the `Sampler` describes them. None is ever
    reallocated, so that CUDA graphs can hold on to them.
    """

    def __init__(
        self,
        model: ActorCritic,
        rows: slice,
        graphs: Graphs,
        epsilon: float,
        *,
        rollout: Rollout,
        newest: Tensor,
        core_state: Tensor,
        noise: Tensor,
    ) -> None:
        self.rows, self._model, self._epsilon = rows, model, epsilon
        self._rollout = rollout = rollout.of_envs(rows)
        self._newest, self._core_state = newest[rows], core_state[rows]
        self._unnormalized = rollout.unnormalized
        self._num_steps = steps = len(rollout.actions)
        # Sliced once, because with a small network indexing a tensor costs as much as a layer.
        self._stacks, self._starts = rollout.observations.unbind(), rollout.starts.unbind()
        self._actions, self._noises = rollout.actions.unbind(), noise[:, rows].unbind()
        masks = rollout.action_masks
        self._masks = [None] * (steps + 1) if masks is None else masks.unbind()

        def graphed(t: int, work: Callable[[], None], result: Tensor) -> Callable[[], None]:
            unnormalized = [] if self._unnormalized is None else [self._unnormalized[t - 1]]
            outputs = [each for each in (rollout.values, rollout.log_probs) if each is not None]
            written = [self._stacks[t], self._core_state, result, *unnormalized, *outputs]
            return partial(graphs.run, ("acting", rows.start * (steps + 1) + t), work, written)

        self._sample_at = [
            graphed(t, partial(self._sample, t), self._actions[t]) for t in range(steps)
        ]
        self._estimate_last_value = graphed(steps, self._last_value, rollout.last_value)

    def sample_actions(self, t: int) -> np.ndarray:
        """Returns the actions [n, A] of step t, on the host."""
        self._sample_at[t]()
        return self._actions[t].numpy(force=True)

    def observe(self, t: int, step: VecStep, ended: np.ndarray) -> None:
        """Takes in these environments' result of step t. `ended` [n] says whose episode ended."""
        if np.count_nonzero(ended):
            self._note_endings(t, step, ended)
        if self._rollout.autoreset is not None:
            upload(step.autoreset, self._rollout.autoreset[t])
        self.receive(t + 1, step, ended | step.autoreset)
        if t + 1 == self._num_steps:
            self._estimate_last_value()

    def receive(self, t: int, step: VecStep, starts: np.ndarray) -> None:
        """Copies to the device what the policy needs to see at step t."""
        upload(step.observations, self._newest)
        upload(starts, self._starts[t])
        if (masks := self._masks[t]) is not None:
            upload(step.action_masks, masks)

    def _sample(self, t: int) -> None:
        if t > 0:  # The stack of step 0 was made at the end of the last rollout.
            self.stack(t)
        rollout, state, noise = self._rollout, self._core_state, self._noises[t]
        if rollout.values is None or rollout.log_probs is None:
            actions, next_state = self._model.act(
                self._stacks[t], state, self._starts[t], self._masks[t], noise, self._epsilon
            )
        else:
            step = slice(t, t + 1)
            output = self._model(
                rollout.observations[step], state, rollout.starts[step], rollout.masks_at(step)
            )
            distribution = output.distribution.mixed_with_uniform(self._epsilon)
            next_state = output.state
            actions = distribution.sample(noise[None])[0]
            rollout.values[step] = output.values
            rollout.log_probs[step] = distribution.log_prob(actions[None])
        self._actions[t].copy_(actions)
        if next_state is not state:
            state.copy_(next_state)

    def _last_value(self) -> None:
        rollout = self._rollout
        self.stack(self._num_steps)
        output = self._model(rollout.observations[-1:], self._core_state, rollout.starts[-1:])
        rollout.last_value.copy_(output.values[0])

    def stack(self, t: int) -> None:
        """Makes the frame stacks of step t, from those before and the newest observations."""
        newest = self._model.encode_frozen(self._newest)
        if self._unnormalized is not None:
            self._unnormalized[t - 1] = newest
        newest = self._model.normalize(newest)
        push_onto_stacks(self._stacks[t - 1], newest, self._starts[t], out=self._stacks[t])

    def _note_endings(self, t: int, step: VecStep, ended: np.ndarray) -> None:
        rollout = self._rollout
        if rollout.final_observations is not None:
            rows, finals = self._final_stacks(t, step, ended)
            rollout.final_observations[t, rows] = finals
        if np.count_nonzero(truncated := step.truncated & ~step.terminated):
            rows, finals = self._final_stacks(t, step, truncated)
            same_episode = torch.zeros_like(rows, dtype=torch.bool)[None]
            output = self._model(finals[None], self._core_state[rows], same_episode)
            rollout.truncation_values[t, rows] = output.values[0]

    def _final_stacks(self, t: int, step: VecStep, wanted: np.ndarray) -> tuple[Tensor, Tensor]:
        """Returns the rows where `wanted` is true, and the stacks on which their episodes ended."""
        device = self._newest.device
        rows = on_device(np.flatnonzero(wanted), device)
        before, same_episode = self._stacks[t][rows], torch.zeros_like(rows, dtype=torch.bool)
        finals = self._model.prepare(on_device(step.final_observations[wanted], device))
        return rows, push_onto_stacks(before, finals, same_episode, out=torch.empty_like(before))
