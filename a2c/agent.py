"""A trained policy, with everything that it needs to act."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

import a2c
from a2c.envs.actions import ActionMapper
from a2c.envs.atari import CROPPED_PART
from a2c.envs.frames import part_of
from a2c.envs.masks import MaskFlattener
from a2c.envs.nesting import device_of, to_arrays, to_tensors
from a2c.envs.observations import ObsPreprocessor, resize
from a2c.envs.wrapper_state import WHOLE, Layer, handed_over, normalized, restore_callers
from a2c.errors import UsageError, as_our_errors
from a2c.evaluation.policy import InferencePolicy, StackNormalizer
from a2c.networks.actor_critic import ActorCritic, PolicyOutput
from a2c.networks.heads import Gaussian
from a2c.runs.folder import RunFolder, as_path
from a2c.runtime.terminal import log_info
from a2c.settings.config import Config, PathLike, spelt_for_python

State = tuple[np.ndarray, ...]
Env = TypeVar("Env")
CALLS_TO_JUDGE = 50  # After so many, it decides whether observations are normalized already.


class _Inputs(NamedTuple):
    """What the network takes for one step."""

    stacks: Tensor
    core_state: Tensor
    starts: Tensor
    is_batch: bool  # The caller gave a batch.
    masks: np.ndarray | None  # The action masks that the observations hold.
    has_state: bool  # The next call needs the stacks or the LSTM's state.


class Agent:
    """A policy that takes an environment's own observations.

    `a2c.train` and `a2c.load` return an agent. The constructor is not public.
    """

    def __init__(self, policy: InferencePolicy, source: Path) -> None:
        spaces = policy.spaces
        self._policy, self._source = policy, source.absolute()
        self._observations = ObsPreprocessor(spaces.observation_space, spaces.frame_size)
        self._actions = ActionMapper(spaces.action_space, policy.config.action_scale)
        self._masks = MaskFlattener(spaces.action_space)
        self._warnings: set[str] = set()
        self._last_call_lacked_state = False
        self._calls, self._sizes = 0, np.zeros(2)  # See `_normalized`.

    @property
    def config(self) -> Config:
        """The settings that trained it."""
        return self._policy.config

    @property
    def policy(self) -> ActorCritic:
        """The torch module, in eval mode and with gradients. It takes `obs_to_tensor`'s result."""
        return self._policy.model

    @property
    def run_dir(self) -> Path | None:
        """Its run folder, or None if it was loaded from a file that lies in none."""
        folder = RunFolder.holding(self._source)
        return folder.path if folder and folder.holds_run() else None

    def __fspath__(self) -> str:
        """Lets the agent stand for the run or the file that it came from, as in `resume=agent`."""
        return str(self._source)

    def __repr__(self) -> str:
        return f"<Agent for {self.config.env_name}, from {self._source}>"

    def predict(
        self,
        obs: Any,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Any, State | None]:
        """Returns actions for one observation or a batch, and the state to pass to the next call.

        Args:
            obs: What the environment returns, which the agent stacks in `state`. It may also be
                a whole frame stack, with its channels first or last.
            state: The state that the last call returned, or None at first.
            episode_start: For each environment, whether its episode has just begun.
            deterministic: Whether to take the likeliest actions, in place of samples.
            action_masks: Which actions are allowed. It is not needed if `obs` holds the mask.

        The actions of a Dict or a Tuple space are a dict or a tuple, which for a batch holds
        arrays [B, ...]. If `obs` holds torch tensors, the actions are tensors on the same device.
        An agent that was trained under `NormalizeObservation` or `VecNormalize` applies the saved
        statistics itself, so it takes raw observations. See `restore_wrappers` for other wrappers.
        """
        inputs = self._inputs(obs, state, episode_start)
        masks = self._allowed(inputs, action_masks)
        noise = None if deterministic else self._policy.noise(len(inputs.stacks))
        rows, core_state = self._policy.act(
            inputs.stacks, inputs.core_state, inputs.starts, masks, noise
        )
        next_state = None
        if inputs.has_state:
            # Only an episode's first call has no state, so two such calls in a row are a mistake.
            lacks_state = state is None and not inputs.starts.all()
            if lacks_state and self._last_call_lacked_state:
                self._warn_once(
                    "this agent remembers earlier observations, and without its state it takes "
                    "each for an episode's first. Pass the state on: "
                    "action, state = agent.predict(obs, state)"
                )
            self._last_call_lacked_state = lacks_state
            next_state = (core_state.numpy(force=True), inputs.stacks.numpy(force=True))

        if inputs.is_batch:
            actions = self._actions.to_env_batch(rows)
        elif self._actions.format.paths:
            actions = self._actions.to_env(rows[0].tolist())
        else:
            actions = self._actions.to_env_batch(rows)[0]  # A NumPy value, as SB3 gives.
        device = device_of(obs)
        if device is not None:
            actions = to_tensors(actions, device)
        return actions, next_state

    def value(
        self, obs: Any, state: State | None = None, episode_start: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the critic's estimate of the return: [B] for a batch, or else one number.

        It takes the same arguments as `predict`. The return sums the rewards that the agent learnt
        from, which may have been clipped, or normalized and shifted.
        """
        inputs = self._inputs(obs, state, episode_start)
        values = self._output(inputs, None).values[0].numpy(force=True)
        return values if inputs.is_batch else values.reshape(())

    def action_probabilities(
        self,
        obs: Any,
        state: State | None = None,
        episode_start: np.ndarray | None = None,
        *,
        action_masks: Any = None,
    ) -> np.ndarray:
        """Returns the probability of each discrete action: [B, n] for a batch, or else [n].

        It takes the same arguments as `predict`. If an action is several choices, their
        probabilities lie end to end, as in a flat mask. Any continuous parts are left out.
        """
        inputs = self._inputs(obs, state, episode_start)
        masks = self._allowed(inputs, action_masks)
        distribution: Any = self._output(inputs, masks).distribution
        if isinstance(distribution, Gaussian):
            raise UsageError(
                "continuous actions have no probabilities to list. For their mean and log_std, "
                "use agent.policy(agent.obs_to_tensor(obs)).distribution."
            )
        # The distribution pads every choice to the size of the largest.
        nvec = self._actions.format.nvec
        exists = np.arange(max(nvec)) < np.array(nvec)[:, None]
        probabilities: np.ndarray = distribution.probs[0].numpy(force=True)[:, exists]
        return probabilities if inputs.is_batch else probabilities[0]

    def obs_to_tensor(
        self, obs: Any, state: State | None = None, episode_start: np.ndarray | None = None
    ) -> Tensor:
        """Returns the float32 frame stacks [B, ...] that `predict` would give to `policy`.

        Images are [B, H, W, C], with pixels from 0 to 255 unless they are normalized.
        """
        return self._inputs(obs, state, episode_start).stacks.float()

    def save(self, path: PathLike) -> None:
        """Writes a .pt, an .onnx or a folder to publish, as `a2c.export` does."""
        a2c.export(self, path)

    def restore_wrappers(self, env: Env) -> Env:
        """Loads the saved state into the wrappers of `env`, freezes them, and returns `env`.

        `env` is one environment or a vector of them, wrapped as in training. Its observations
        then suit `predict`. A normalizer that the agent applies by itself is switched off.
        """
        with as_our_errors():
            restore_callers(env, self._policy.wrapper_state)
        return env

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            log_info(f"Warning: {warning}")

    def _allowed(self, inputs: _Inputs, action_masks: Any) -> np.ndarray | None:
        """Returns the flat masks [B, sum(nvec)] of what both the caller and `obs` allow."""
        if action_masks is None or (isinstance(action_masks, np.ndarray) and not action_masks.size):
            if self._policy.spaces.has_action_masks and inputs.masks is None:
                raise UsageError(
                    "this agent was trained with action masks, and would choose forbidden actions "
                    "without them. Pass action_masks=info['action_mask'], or the result of the "
                    "environment's action_masks()."
                )
            return inputs.masks
        if not self._masks.size:
            raise UsageError("continuous actions have no mask. Leave action_masks out.")
        with as_our_errors():
            if inputs.is_batch:
                masks = self._masks.batch(action_masks, len(inputs.stacks))
            else:
                masks = self._masks.one(action_masks)[None]
        return masks if inputs.masks is None else masks & inputs.masks

    @torch.no_grad()
    def _output(self, inputs: _Inputs, action_masks: np.ndarray | None) -> PolicyOutput:
        masks = self._policy.mask_tensor(action_masks)
        step_masks = None if masks is None else masks[None]
        output: PolicyOutput = self.policy(
            inputs.stacks[None], inputs.core_state, inputs.starts[None], step_masks
        )
        return output

    def _inputs(self, obs: Any, state: State | None, episode_start: np.ndarray | None) -> _Inputs:
        obs, episode_start = to_arrays((obs, episode_start))
        policy, spaces = self._policy, self._policy.spaces
        members = self._observations.preprocess_batch(obs)
        batch, is_batch = members or self._read_stacks_or_screens(obs)
        masks = None
        if spaces.observation_mask:
            masks = spaces.observation_mask.read(batch[..., -spaces.observations.shape[-1] :])
        for layer in policy.wrapper_state.needed_in_env():
            if layer.role not in handed_over.values():
                self._warn_once(
                    f"The agent needs the saved state of the wrapper {layer.name}. Wrap the "
                    "environment as in training, and call agent.restore_wrappers(env)."
                )
        normalizer = policy.wrapper_state.normalizer
        if normalizer and members:  # The wrapper came before any resizing.
            obs = self._normalized(obs, normalizer)
            batch, _ = self._observations.preprocess_batch(obs) or members
        elif normalizer:
            batch = StackNormalizer(policy, normalizer)(policy.tensor(batch)).numpy(force=True)

        count = len(batch)
        if state and len(state[0]) != count:
            raise UsageError(f"state is of {len(state[0])} environments, and obs is of {count}.")
        starts = policy.tensor(np.full(count, episode_start, bool))
        core_state = policy.tensor(state[0]) if state else policy.model.initial_state(count)

        needs_stacking = batch.shape[1:] == spaces.observations.shape
        if needs_stacking:
            earlier_stacks = policy.tensor(state[1]) if state else None
            stacks = policy.stack(earlier_stacks, batch, starts)
        else:
            stacks = policy.model.prepare_stacks(policy.tensor(batch))
        has_state = self.config.recurrent_policy or (needs_stacking and self.config.num_stack > 1)
        return _Inputs(stacks, core_state, starts, is_batch, masks, has_state)

    def _normalized(self, obs: Any, normalizer: Layer) -> Any:
        """Applies the saved normalizer, and warns if that makes numbers of size 1 far larger."""
        self._calls += 1
        if self._calls <= CALLS_TO_JUDGE:
            unclipped = normalized(obs, normalizer.state | {"clip": np.inf})
            key = next(iter(normalizer.state["moments"]))
            parts = (obs, unclipped) if key == WHOLE else (obs[key], unclipped[key])
            self._sizes += [np.abs(part).mean() / CALLS_TO_JUDGE for part in parts]
        size_before, size_after = self._sizes
        if self._calls == CALLS_TO_JUDGE and 0.3 < size_before < 1.5 and size_after > 3:
            self._warn_once(
                "These observations look normalized already, and the agent applies its own "
                f"{normalizer.name}. Drop that wrapper, or call agent.restore_wrappers(env)."
            )
        return normalized(obs, normalizer.state)

    def _read_stacks_or_screens(self, obs: Any) -> tuple[np.ndarray, bool]:
        """Reads stacks, or images of another size. It also returns whether `obs` was a batch."""
        single = self._observations.format
        stack_shape = single.stacked_shape(self.config.num_stack)
        if isinstance(obs, np.ndarray):
            is_batch = obs.ndim > len(stack_shape)
            batch = np.asarray(obs if is_batch else obs[None], single.dtype)
            if self._observations.rescale != 1:
                batch = batch * self._observations.rescale
            if single.is_image and batch.ndim == 4:
                batch = self._fit_images(batch, channels=(single.shape[-1], stack_shape[-1]))
            is_screen = single.is_image and batch.shape[1:] == single.shape
            if is_screen or batch.shape[1:] == stack_shape:
                return batch, is_batch
        raise UsageError(
            f"the agent takes members of {self._observations.space}, or stacks of shape "
            f"{stack_shape}, one or a batch. It was given "
            f"{getattr(obs, 'shape', type(obs).__name__)}."
        )

    def _fit_images(self, images: np.ndarray, channels: tuple[int, int]) -> np.ndarray:
        """Gives images the agent's size, with an axis that has either number of `channels` last."""
        if images.shape[3] not in channels:
            images = images.transpose(0, 2, 3, 1)
        size = self._policy.spaces.observations.shape[:2]
        if images.shape[3] not in channels or images.shape[1:3] == size:
            return images
        # An image of another size is taken to show the whole screen.
        seen_part = CROPPED_PART if self.config.crop else (0, 1)
        return np.stack([resize(part_of(image, seen_part), size) for image in images])


def load(
    run: PathLike,
    *,
    network: type | str | None = None,
    network_kwargs: Mapping[str, Any] | None = None,
    trust: bool = False,
) -> Agent:
    """Returns the agent of a run folder or of one checkpoint file, on the CPU.

    An encoder of your own may not be importable by its saved name, as when a notebook defined it.
    Give its class as `network` then. `network_kwargs` are any of its arguments that were not
    published. With `trust`, the agent may import any module that the file names.
    """
    with spelt_for_python(), as_our_errors():
        return Agent(InferencePolicy.load(run, network, network_kwargs, trust), as_path(run))
