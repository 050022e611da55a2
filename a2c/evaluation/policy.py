"""A policy that only acts, for `Agent.predict`, evaluation and export."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace
from math import isqrt
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.observations import ObsPreprocessor
from a2c.envs.wrapper_state import Layer, WrapperState, after_preprocessing, unpublished_in
from a2c.errors import UsageError
from a2c.networks.actor_critic import ActorCritic
from a2c.rollouts.actor import push_onto_stacks
from a2c.runs import checkpoint
from a2c.runs.checkpoint import rebuild_model
from a2c.runs.folder import as_path
from a2c.runs.trust import check_names, marked
from a2c.runtime.devices import choose_threads
from a2c.runtime.terminal import log_info
from a2c.settings.allow_list import check_arguments_given
from a2c.settings.config import SETTINGS, Config, PathLike, is_own_class


class StackNormalizer(nn.Module):
    """Applies the normalizer that a policy was trained under to stacks of raw observations."""

    mean: Tensor
    deviation: Tensor
    clip: Tensor

    def __init__(self, policy: "InferencePolicy", layer: Layer) -> None:
        super().__init__()
        spaces = policy.spaces
        preprocessor = ObsPreprocessor(spaces.observation_space, spaces.frame_size)
        arrays = after_preprocessing(layer.state, preprocessor)
        if arrays is None:
            raise UsageError(
                f"the agent's {layer.name} comes before its images are resized, so it cannot take "
                "stacks that are ready, as ONNX needs. Use predict with the environment's own "
                "observations, or train with --normalize-obs in place of that wrapper."
            )
        for name, array in zip(("mean", "deviation", "clip"), arrays, strict=True):
            self.register_buffer(name, policy.tensor(array))

    def forward(self, stacks: Tensor) -> Tensor:
        *older, newest = stacks.split(self.mean.shape[-1], dim=-1)
        normalized = []
        for observations in older:
            # The zeros before an episode's start are padding, and stay zero as in training.
            is_real = (observations.flatten(1) != 0).any(1).view(-1, *[1] * self.mean.ndim)
            normalized.append(self._normalize(observations) * is_real)
        return torch.cat([*normalized, self._normalize(newest)], -1)

    def _normalize(self, observations: Tensor) -> Tensor:
        return ((observations - self.mean) / self.deviation).minimum(self.clip).maximum(-self.clip)


class InferencePolicy:
    """A model, with the settings, the spaces and the wrappers' state that it was trained under.

    It has a random generator of its own and updates no statistic, so using it in the middle of
    training changes nothing.
    """

    def __init__(
        self,
        config: Config,
        spaces: EnvSpaces,
        model: ActorCritic,
        wrapper_state: WrapperState,
        env: Any = None,
        source: Path | None = None,
        is_trusted: bool = True,
    ) -> None:
        self.config, self.spaces, self.model = config, spaces, model
        self.wrapper_state = wrapper_state  # Like the model, it changes while training goes on.
        self.env = env  # What it is evaluated in, if that came from Python.
        self.eval_env: Any = None  # The same, if it is not the one that it was trained in.
        self.had_eval_env = False  # Its run had one, which a checkpoint cannot hold.
        self.source = source  # The checkpoint or the run folder that it came from.
        self.is_trusted = is_trusted  # Any module that its settings name may be imported.
        self.device = model.device
        self.generator = torch.Generator().manual_seed(config.seed)

    @classmethod
    def load(
        cls,
        run: PathLike,
        network: str | type | None = None,
        network_kwargs: Mapping[str, Any] | None = None,
        trust: bool = False,
    ) -> Self:
        """Returns the policy of a run folder or a checkpoint file, on the CPU.

        `network` takes the place of the user's encoder class that the checkpoint names, and
        `network_kwargs` are merged over its arguments.
        """
        saved = checkpoint.read(as_path(run))
        config = Config(**(saved.settings if trust else marked(saved.settings)))
        if network is not None:
            named, config = config.network, replace(config, network=network)  # type: ignore[arg-type]
            if config.network != named and not (
                is_own_class(named) and is_own_class(config.network)
            ):
                raise UsageError(
                    f"{saved.path} has the network {named}, so it cannot be loaded as "
                    f"{config.network}. Leave that out."
                )
        given = {} if network is None else {"network": config.network}
        check_names(given, {"network": config.network}, saved.path, trust=trust)
        if network_kwargs is not None:
            given = SETTINGS["network_kwargs"].read(network_kwargs)
            config = replace(config, network_kwargs=dict(config.network_kwargs) | given)
        check_arguments_given(config, "network_kwargs")
        states = {layer.name: layer.state for layer in saved.wrapper_state.layers}
        lacking = unpublished_in(states | saved.model)
        if lacking:
            log_info(
                f"Warning: the agent was published without the state {', '.join(lacking)}, which "
                "starts afresh."
            )
        model = rebuild_model(config, saved.spaces, saved)
        policy = cls(config, saved.spaces, model, saved.wrapper_state, None, saved.path, trust)
        policy.had_eval_env = bool((saved.training or {}).get("has_eval_env"))
        return policy

    def fork(self) -> Self:
        """Returns the same policy with a generator of its own, so that this one is undisturbed."""
        fork = copy(self)
        fork.generator = torch.Generator().manual_seed(self.config.seed)
        return fork

    def take_weights(self, saved: checkpoint.Checkpoint) -> None:
        """Becomes the agent of another checkpoint of the same run."""
        self.model.load_state_dict(saved.model)
        self.wrapper_state.layers = saved.wrapper_state.layers

    def threads(self, cores: int | None = None, minibatches: int = 1) -> int:
        """Returns the number of torch threads to use: --num-threads, or what suits the model."""
        config, obs_format = self.config, self.model.input_format
        network, width = config.network, config.hidden_size
        if is_own_class(network) and not (obs_format.is_image or obs_format.inner_images):
            network, width = "mlp", isqrt(sum(p.numel() for p in self.model.parameters()))
        batch_size = config.num_steps * config.num_processes // minibatches
        return config.num_threads or choose_threads(self.device, network, width, batch_size, cores)

    def tensor(self, array: np.ndarray) -> Tensor:
        """Returns a copy of `array` on the model's device."""
        return torch.from_numpy(np.array(array, order="C")).to(self.device)

    def stack(self, before: Tensor | None, observations: np.ndarray, starts: Tensor) -> Tensor:
        """Returns the frame stacks `before`, or empty ones, with `observations` [N, ...] added."""
        newest = self.model.prepare(self.tensor(observations))
        if self.model.num_stack == 1:
            return newest
        out = newest.new_zeros(len(newest), *self.model.stack_shape)
        return push_onto_stacks(out.clone() if before is None else before, newest, starts, out)

    def mask_tensor(self, action_masks: np.ndarray | None) -> Tensor | None:
        """Returns flat masks [N, sum(nvec)] as a tensor, or None if there are none."""
        return None if action_masks is None or not action_masks.size else self.tensor(action_masks)

    def noise(self, count: int) -> Tensor:
        """Draws the noise for sampling `count` actions."""
        return self.model.actor.noise((count,), self.generator).to(self.device)

    @torch.inference_mode()
    def act(
        self,
        stacks: Tensor,
        core_state: Tensor,
        starts: Tensor,
        action_masks: np.ndarray | None,
        noise: Tensor | None,
    ) -> tuple[np.ndarray, Tensor]:
        """Returns the actions [N, A] for stacks [N, ...], and the LSTM's next state.

        Without `noise`, they are the likeliest.
        """
        masks = self.mask_tensor(action_masks)
        actions, core_state = self.model.act(stacks, core_state, starts, masks, noise)
        return actions.numpy(force=True), core_state
