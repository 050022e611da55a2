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

from a2c.envs.env_spaces import EnvSpaces, check_reset
from a2c.envs.errors import EnvSetupError
from a2c.envs.masks import checked
from a2c.envs.nesting import choice_sizes, device_of, map_leaves, to_arrays
from a2c.envs.observations import ImageConverter, ObsPreprocessor, Part, VectorConverter
from a2c.envs.vector.adapters import Adapter, Conversions, autoreset_mode, without_conversions
from a2c.envs.wrappers import core_of, inner_attribute, layers_of

FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


class TensorConversions(Conversions):
    """Converts whole batches at once, on the simulator's device."""

    def __init__(self, spaces: EnvSpaces, action_scale: str) -> None:
        super().__init__(spaces, action_scale)
        self._device = torch.device(str(spaces.simulator_device))
        self._constants = Constants(self._device)
        self._action_types = [_torch_type(part.space.dtype) for part in self.mapper.parts]
        self._observations = TensorObservations(self.preprocessor, self._constants)

    def as_array(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def constant(self, array: Any) -> Tensor:
        return self._constants(array)

    def actions(self, rows: Tensor) -> Any:
        dtypes = iter(self._action_types)
        actions = self.mapper.map_rows(rows, self._constants)
        return map_leaves(lambda leaf: leaf.to(next(dtypes)), actions)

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


class Constants:
    """Turns NumPy constants into tensors on a device, and uploads each only once."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._known: dict[tuple[Any, ...], Tensor] = {}

    def __call__(self, constant: Any) -> Tensor:
        array = np.asarray(constant)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._known:
            dtype = torch.float32 if array.dtype.kind == "f" else torch.int64
            if dtype == torch.float32 and array.ndim == 1 and (array == array[0]).all():
                array = array[0]  # A CPU broadcasts one number far faster than a short row.
            self._known[key] = torch.tensor(array).to(self.device, dtype)
        return self._known[key]


class TensorObservations:
    """Turns a batch of observations into one tensor [B, ...] of the preprocessor's format."""

    def __init__(self, preprocessor: ObsPreprocessor, constants: Constants) -> None:
        self._parts = preprocessor.parts
        self._constants = constants
        self._resize_weights = {
            part.path: [constants(_area_weights(part.convert, axis)) for axis in (0, 1)]
            for part in self._parts
            if isinstance(part.convert, ImageConverter) and part.convert.resize_to
        }

    def __call__(self, batch: Any, rows: Tensor | None = None) -> Tensor:
        """Converts these `rows`, or all. The result may be a view of the simulator's own tensor."""
        pieces = []
        for part in self._parts:
            values = torch.as_tensor(part.pick(batch), device=self._constants.device)
            if rows is not None:
                values = values[rows]
            if isinstance(part.convert, ImageConverter):
                piece = self._images(part, part.convert, values)
            else:
                piece = self._vectors(part, part.convert, values)
            pieces.append(piece if part.convert.rescale == 1 else piece * part.convert.rescale)
        if len(pieces) == 1:
            return pieces[0]
        scaled = [piece / 255 if piece.dtype == torch.uint8 else piece for piece in pieces]
        return torch.cat([piece.flatten(1) for piece in scaled], 1)

    def _vectors(self, part: Part, converter: VectorConverter, values: Tensor) -> Tensor:
        count = len(values)
        if not converter.is_one_hot:
            return values.reshape(count, part.size).float()
        space: Any = part.space
        sizes = np.array(choice_sizes(space))
        offsets = sizes.cumsum() - sizes - np.ravel(space.start)
        columns = values.reshape(count, len(sizes)).long() + self._constants(offsets)
        return torch.zeros(count, part.size, device=values.device).scatter_(1, columns, 1.0)

    def _images(self, part: Part, converter: ImageConverter, values: Tensor) -> Tensor:
        dtype = getattr(torch, converter.format.dtype)
        images = values.reshape(len(values), *(part.space.shape or ())).to(dtype)
        if converter.channels_first:
            images = images.movedim(1, 3)
        images = images.reshape(*images.shape[:3], -1)
        if not converter.resize_to:
            return images
        down, across = self._resize_weights[part.path]
        resized = torch.einsum("yh,bhwc,xw->byxc", down, images.float(), across)
        return (resized.round() if dtype == torch.uint8 else resized).to(dtype)


def _area_weights(converter: ImageConverter, axis: int) -> np.ndarray:
    """Returns OpenCV's weights [new, old] along one axis, found by resizing one line at a time.

    torch's own area mode has other weights, unless the old size is a multiple of the new.
    """
    assert converter.resize_to
    columns = []
    for line in range(converter.size[axis]):
        picture = np.zeros(converter.size, np.float32)
        picture.swapaxes(0, axis)[line] = 1
        resized = converter.resize(picture, converter.resize_to)
        columns.append(resized.swapaxes(0, axis)[:, 0, 0])
    return np.stack(columns, 1)


def _torch_type(dtype: Any) -> torch.dtype:
    """torch can do little with unsigned types that are wider than a byte."""
    is_rare = dtype.kind == "u" and dtype.itemsize > 1
    return torch.int64 if is_rare else getattr(torch, dtype.name)
