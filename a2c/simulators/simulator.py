"""The adapter for simulators, which are vector environments that take and give torch tensors.

    Simulator            Is a        Resets            Final observations
    Isaac Lab            gym.Env     in the same step  none, or `final_obs` on request
    ManiSkill            gym.Env     when it is told   those that the step returns
    ManiSkillVectorEnv   VectorEnv   in the same step  `final_observation`
    Gymnasium's          VectorEnv   as it declares    `final_obs`, in SAME_STEP mode

Observations, actions and masks stay on the simulator's device. Rewards and endings go to the host.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from a2c.envs.contract import check_reset
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvSetupError
from a2c.envs.masks import checked
from a2c.envs.tensors import device_of, map_leaves, to_arrays
from a2c.envs.vector.adapters import Adapter, Conversions, autoreset_mode, without_conversions
from a2c.envs.wrappers import core_of, inner_attribute, layers_of
from a2c.simulators.conversions import Constants, TensorActions, TensorObservations

FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


class TensorConversions(Conversions):
    """Converts whole batches at once, on the simulator's device."""

    def __init__(self, spaces: EnvSpaces, action_scale: str) -> None:
        super().__init__(spaces, action_scale)
        self._device = torch.device(str(spaces.simulator_device))
        self._constants = Constants(self._device)
        self._actions = TensorActions(self.mapper, self._constants)
        self._observations = TensorObservations(self.preprocessor, self._constants)

    def as_array(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def constant(self, array: Any) -> Tensor:
        return self._constants(array)

    def actions(self, rows: Tensor) -> Any:
        return self._actions(rows)

    def write_observations(self, batch: Any, out: Tensor, rows: np.ndarray | None = None) -> None:
        if rows is None:
            out.copy_(self._observations(batch))
        elif isinstance(batch, list) or getattr(batch, "dtype", None) == np.dtype(object):
            for row in rows.tolist():
                out[row] = self._observations(map_leaves(lambda leaf: leaf[None], batch[row]))[0]
        else:  # Final observations may be given for all rows, or only for those that have ended.
            has_all_rows = len(self.preprocessor.parts[0].pick(batch)) == len(out)
            indices = self.as_array(rows)
            out[indices] = self._observations(batch, indices if has_all_rows else None)

    def masks(self, masks: Any, count: int) -> Tensor:
        if not (isinstance(masks, Tensor) and masks.numel() == count * self.flattener.size):
            masks = torch.from_numpy(super().masks(masks, count))
        allowed: Tensor = checked(masks).reshape(count, -1).to(self._device, torch.bool)
        return allowed


class SimulatorAdapter(Adapter):
    """Follows the conventions of Isaac Lab and ManiSkill, and otherwise those of Gymnasium."""

    conversions = TensorConversions

    def __init__(self, env: Any, device: str = "cpu") -> None:
        super().__init__(without_conversions(env))
        core, self._device = core_of(self.env), torch.device(device)
        self._is_isaac_labs = hasattr(core, "episode_length_buf")
        self._is_maniskills = (
            isinstance(core, gym.Env) and hasattr(core, "elapsed_steps") and not self._is_isaac_labs
        )
        layers = [self.env, *(inner for _, inner in layers_of(self.env))]
        is_vector = any(isinstance(layer, VectorEnv) for layer in layers)
        # ManiSkillVectorEnv always declares SAME_STEP, and in a dict that all tasks share.
        is_off = any(getattr(layer, "auto_reset", True) is False for layer in layers)
        self._takes_indices = self._is_maniskills or is_off
        self._mode_is_assumed = autoreset_mode(self.env) is None
        if is_off or (self._is_maniskills and not is_vector):
            self.mode, self._mode_is_assumed = AutoresetMode.DISABLED, False
        elif self._mode_is_assumed and not is_vector:
            self.mode = AutoresetMode.SAME_STEP

        # Isaac Lab's `critic` holds what a real robot cannot sense, so a policy must not see it.
        space = self.observation_space
        self._has_critic = isinstance(space, gym.spaces.Dict) and {"policy", "critic"} <= set(space)
        if self._has_critic:
            kept = [(key, part) for key, part in space.spaces.items() if key != "critic"]
            self.observation_space = gym.spaces.Dict(kept)

        # Tensors that it made under `inference_mode` could not be changed in place after the run.
        # So it runs under `no_grad`, unless it has such tensors already.
        held = getattr(core, "__dict__", {}).values()
        self._is_inference = any(isinstance(x, Tensor) and x.is_inference() for x in held)
        self.seed(0)

    def traits(self, first: tuple[Any, Any]) -> dict[str, Any]:
        """ManiSkill pays at every step and terminates at a success, which it reports in `info`.

        So its own trainers bootstrap at every ending, or succeeding would forfeit later rewards.
        In Isaac Lab, a task with a finite horizon is terminal at its time limit.
        """
        observations, info = first
        task = getattr(core_of(self.env), "cfg", None)
        bootstraps = "truncated"
        if self._is_maniskills and "success" in info:
            bootstraps = "all"
        elif self._is_isaac_labs and getattr(task, "is_finite_horizon", False):
            bootstraps = "none"
        left_out = (
            "observation['critic'] is left out: it is privileged, and here the actor would see it "
            "too."
        )
        return {
            "simulator_device": str(device_of(observations)),
            "bootstraps": bootstraps,
            "has_loose_bounds": self._is_isaac_labs,  # Its tasks scale actions of about 1.
            "warnings": (left_out,) if self._has_critic else (),
        }

    def seed(self, seed: int) -> None:
        devices = [torch.device("cpu")]
        if self._device.type in ("cuda", "mps"):
            devices.append(self._device)
        self._states = [torch.Generator(each).manual_seed(seed).get_state() for each in devices]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Gives the simulator its own state of torch's global generators."""
        self._swap_generators()
        try:
            with torch.inference_mode(self._is_inference), torch.no_grad():
                yield
        finally:
            self._swap_generators()

    def reset(self, seed: int) -> tuple[Any, Any]:
        first = self.env.reset(seed=seed)
        check_reset(type(self.env).__name__, first)
        self._has_just_begun, self._was_cut_off = np.ones(1, bool), np.zeros(1, bool)
        return first[0], first[1] or {}

    def reset_rows(self, ended: np.ndarray) -> tuple[Any, Any]:
        mask = torch.tensor(ended, device=self._device)
        options = {"env_idx": mask.nonzero()[:, 0]} if self._takes_indices else {"reset_mask": mask}
        observations, info = self.env.reset(options=options)
        return observations, info

    def step(self, rows: Any, convert: Conversions) -> tuple[Any, Any, Any, Any, Any]:
        observations, rewards, terminated, truncated, info = super().step(rows, convert)
        terminated, truncated = np.ravel(to_arrays(terminated)), np.ravel(to_arrays(truncated))
        if self._mode_is_assumed and self.final_observations(info) is None:
            self._check_resets_itself(terminated.astype(bool), truncated.astype(bool))
        return observations, rewards, terminated, truncated, info

    def final_observations(self, info: Any) -> Any:
        return next((info[key] for key in FINAL_KEYS if info.get(key) is not None), None)

    def final_info(self, info: Any, rows: np.ndarray) -> Mapping[str, Any]:
        log, final = info.get("log"), info.get("final_info")  # Isaac Lab's `log` has means.
        return {
            **(log if isinstance(log, Mapping) else {}),
            **info,
            **(final if isinstance(final, Mapping) else {}),
        }

    def waiting_rows(self, waited: np.ndarray, ended: np.ndarray, info: Any) -> np.ndarray:
        has_reset = (
            self.mode != AutoresetMode.NEXT_STEP or self.final_observations(info) is not None
        )
        return np.zeros_like(ended) if has_reset else ended

    def masks(self, info: Any) -> Any:
        masks = super().masks(info)
        method = inner_attribute(self.env, "action_masks")
        method = method or getattr(core_of(self.env), "action_masks", None)
        return method() if masks is None and method else masks

    def _check_resets_itself(self, terminated: np.ndarray, truncated: np.ndarray) -> None:
        """A time limit that is reached again at once shows that no reset came between."""
        if (self._was_cut_off & truncated).any():
            raise EnvSetupError(
                "it was truncated in two steps running, so it does not reset itself. Set "
                "metadata['autoreset_mode'] to AutoresetMode.DISABLED, and have reset take "
                "options={'reset_mask': mask}."
            )
        self._was_cut_off = truncated & ~self._has_just_begun
        self._has_just_begun = terminated | truncated

    def _swap_generators(self) -> None:
        states, self._states = self._states, [torch.get_rng_state()]
        torch.set_rng_state(states[0])
        if states[1:]:
            module = getattr(torch, self._device.type)
            self._states.append(module.get_rng_state(self._device))
            module.set_rng_state(states[1], self._device)
