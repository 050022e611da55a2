"""Steps the caller's simulator, and reports each step as a `VecStep` of tensors on its device."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from a2c.envs.actions import ActionMapper
from a2c.envs.contract import check_observation, check_reset
from a2c.envs.description import describe
from a2c.envs.env_spaces import EnvSpaces, with_masks
from a2c.envs.errors import EnvSetupError
from a2c.envs.game_stats import MISSING
from a2c.envs.global_generators import CallersGenerators, GlobalGenerators
from a2c.envs.masks import MASK, MaskFlattener, checked
from a2c.envs.observations import ObsPreprocessor
from a2c.envs.spec import EnvSpec, core_of, inner_attribute
from a2c.envs.tensors import device_of, map_leaves, to_arrays
from a2c.envs.vector.adapters import each_has, each_is_monitored, is_monitored, without_conversions
from a2c.envs.vector.ale_scores import check_shows_scores
from a2c.envs.vector.external import CallersVecEnv
from a2c.envs.vector.protocol import ResumePoints, VecEnvSpec
from a2c.envs.vector.step import VecStep
from a2c.envs.wrapper_state.callers import CallersWrappers, unscaled_rewards
from a2c.envs.wrapper_state.wrappers import is_sb3s
from a2c.simulators.conventions import (
    Resets,
    TorchState,
    bootstraps,
    final_info,
    final_observations,
    is_isaac_labs,
    policys_space,
)
from a2c.simulators.conversions import Constants, TensorActions, TensorObservations


def probe_simulator(spec: EnvSpec) -> EnvSpaces | None:
    """Resets the caller's vector environment, and returns its spaces if it gave tensors."""
    env = without_conversions(spec.given)
    action_space = inner_attribute(env, "single_action_space")
    space, warnings = policys_space(env)
    if is_sb3s(env, "VecEnv") or action_space is None or space is None:
        return None
    torch_state = TorchState(env, 0, torch.device("cpu"))
    with CallersGenerators(), GlobalGenerators(seed=0), torch_state.installed():
        check_reset(type(env).__name__, first := env.reset(seed=0))
        if (device := device_of(first[0])) is None:
            return None
        ActionMapper(action_space)  # Refuses a space before any mask is read for it.
        flattener, count = MaskFlattener(action_space), inner_attribute(env, "num_envs")
        masks = _mask_source(env, flattener)(first[1] or {})
    check_shows_scores(env)
    preprocessor = ObsPreprocessor(space, spec.frame_size)
    roles = tuple(layer.role for layer in CallersWrappers(env).read(1)[0])
    observation = _first_row(first[0])
    warnings += tuple(check_observation(preprocessor, observation, roles))
    for part in preprocessor.parts:
        if (shape := tuple(np.shape(part.pick(first[0]))))[:1] != (count,):
            raise EnvSetupError(
                f"{part.name} has the shape {shape}, and needs a row for each of the {count:,} "
                "environments that num_envs declares."
            )
    spaces = EnvSpaces(
        space,
        action_space,
        spec.frame_size,
        game_stats=tuple(dict.fromkeys(spec.info_keys)),
        has_autoreset_steps=Resets(env).mode == AutoresetMode.NEXT_STEP,
        warnings=warnings,
        description=describe(env),
        wrapper_roles=roles,
        simulator_device=str(device),
        bootstraps=bootstraps(env, first[1] or {}),
        has_loose_bounds=is_isaac_labs(env),  # Its tasks scale actions of about 1 themselves.
    )
    mask = None if masks is None else flattener.batch(masks, count)[0]
    return with_masks(spaces, spec, env, observation, mask)


class Simulator(CallersVecEnv):
    """Training calls `start_tensors` and `step_tensors`, and evaluation `start` and `step`.

    A simulator may overwrite any tensor that it is given or returns, so each is copied at once.
    """

    def __init__(self, vec_spec: VecEnvSpec) -> None:
        super().__init__(vec_spec)
        self._env = env = without_conversions(vec_spec.spec.given)
        spaces, self._resets = vec_spec.spaces, Resets(env)
        self.device = torch.device(str(spaces.simulator_device))
        self._constants = constants = Constants(self.device)
        mapper = ActionMapper(spaces.action_space, vec_spec.spec.action_scale)
        self._to_env = TensorActions(mapper, constants)
        self._convert = TensorObservations(self._preprocessor, constants)
        self._flattener = MaskFlattener(spaces.action_space)
        self._masks_in = _mask_source(env, self._flattener)
        self._each_is_monitored, self._is_monitored = each_is_monitored(env), is_monitored(env)

        def zeros(shape: tuple[int, ...], dtype: str) -> Any:
            if dtype == "float64" and self.device.type == "mps":
                dtype = "float32"
            return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

        self._out: Any = VecStep(**{name: zeros(*kind) for name, kind in vec_spec.layout().items()})
        self._idle = np.zeros(vec_spec.size, bool)
        self._resets_next: Tensor = zeros((vec_spec.size,), "bool")
        self._was_cut_off: Tensor = zeros((vec_spec.size,), "bool")
        self._steps = 0
        self.has_endings = False  # Whether the latest step ended any episode.

    def start(self, resume_points: ResumePoints) -> VecStep:
        return self._on_host(self.start_tensors(resume_points))

    def step(self, actions: np.ndarray) -> VecStep:
        step = self._on_host(self.step_tensors(torch.from_numpy(actions)))
        self._cut_off_at_limit(step)
        return step

    def start_tensors(self, resume_points: ResumePoints) -> VecStep:
        """Resets all environments."""
        out, seed = self._out, self._prepare(resume_points)
        self._torch_state = TorchState(self._env, seed, self.device)
        with self._guarded(), self._torch_state.installed():
            observations, info = self._env.reset(seed=seed)
            self._write_observations(observations, self._given_masks(info or {}))
        for tensor in (out.scores, out.lengths, self._resets_next, self._was_cut_off):
            tensor.zero_()
        self.has_endings = False
        return self._out  # type: ignore[no-any-return]

    def step_tensors(self, actions: Tensor) -> VecStep:
        """Plays the policy's rows [N, width]. It waits for the device, to see what has ended."""
        out = self._out
        if self.has_endings:
            out.scores.masked_fill_(out.game_over, 0)
            out.lengths.masked_fill_(out.game_over, 0)
        with self._guarded(), self._torch_state.installed():
            observations, rewards, terminated, truncated, info = self._env.step(
                self._to_env(actions)
            )
            out.rewards.copy_(self._column(rewards))
            out.terminated.copy_(self._column(terminated))
            out.truncated.copy_(self._column(truncated))
            self._count_step()
            masks = self._given_masks(info)
            ended = torch.logical_or(out.terminated, out.truncated, out=out.game_over).clone()
            self.has_endings = len(rows := ended.nonzero()[:, 0]) > 0
            if self.has_endings:
                self._score_games(final_info(info))
                observations, masks = self._end_episodes(observations, masks, info, ended, rows)
            self._write_observations(observations, masks)
        return self._out  # type: ignore[no-any-return]

    def _count_step(self) -> None:
        out = self._out
        if self._vec_spec.spaces.has_autoreset_steps:
            out.autoreset.copy_(self._resets_next)
            self._resets_next.zero_()
            out.rewards.masked_fill_(out.autoreset, 0)
        out.scores.add_(unscaled_rewards(self._env, out.rewards))
        out.lengths.add_(~out.autoreset)

    def _score_games(self, info: dict[str, Any]) -> None:
        """Does for all rows at once what `monitored_score` and `GameStatsReader` do for one."""
        out, record = self._out, info.get("episode") if self._is_monitored else None
        is_recorded = torch.zeros_like(out.game_over)
        if isinstance(record, Mapping) and "r" in record and "l" in record:
            lengths = self._column(record["l"])
            is_recorded = lengths > 0
            is_whole = out.game_over & (lengths >= out.lengths)
            out.scores.copy_(torch.where(is_whole, self._column(record["r"]), out.scores))
        if self._each_is_monitored and "lives" in info:  # As under `EpisodicLifeEnv`.
            out.game_over.logical_and_(
                is_recorded | out.truncated | (self._column(info["lives"]) == 0)
            )
        for name, column in zip(self._vec_spec.spaces.game_stats, out.game_stats.T, strict=True):
            value = info.get(name)
            if isinstance(value, Tensor | np.ndarray) and value.reshape(-1).shape == column.shape:
                column.copy_(self._column(value))
                is_given = self._column(info.get(f"_{name}", True)).bool()
                column.masked_fill_(~column.isfinite(), torch.nan).masked_fill_(~is_given, MISSING)
                self._stats.note_seen(name)
            else:
                known = info if value is None else {name: to_arrays(value)}
                column.fill_(self._stats.read_one(name, known))

    def _end_episodes(
        self, observations: Any, masks: Tensor | None, info: Any, ended: Tensor, rows: Tensor
    ) -> tuple[Any, Tensor | None]:
        """Keeps the final observations of `rows`, and returns what the policy is to see next."""
        out, mode = self._out, self._resets.mode
        if (finals := final_observations(info)) is not None:  # Then it has reset them.
            out.final_observations[rows] = self._convert_finals(finals, rows)
            return observations, masks
        if self._resets.is_guess:
            self._check_resets_itself()
        if mode == AutoresetMode.SAME_STEP:  # They are lost, and those a step before are nearest.
            out.final_observations[rows] = out.observations[rows]
            return observations, masks
        out.final_observations[rows] = self._convert(observations, rows)
        if mode == AutoresetMode.NEXT_STEP:
            self._resets_next.copy_(ended)
            return observations, masks
        masks = None if masks is None else masks.clone()
        observations, info = self._env.reset(options=self._resets.options(ended, rows))
        if masks is not None:  # A partial reset may report on its own rows only.
            fresh = self._given_masks(info)
            masks[rows] = True if fresh is None else fresh[rows]
        return observations, masks

    def _convert_finals(self, finals: Any, rows: Tensor) -> Tensor:
        if isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object):
            each = (map_leaves(lambda leaf: leaf[None], finals[row]) for row in rows.tolist())
            return torch.cat([self._convert(batch) for batch in each])
        has_all_rows = len(self._preprocessor.parts[0].pick(finals)) == self._vec_spec.size
        return self._convert(finals, rows if has_all_rows else None)

    def _check_resets_itself(self) -> None:
        """A time limit that is reached again at once shows that no reset came between."""
        out = self._out
        if (self._was_cut_off & out.truncated & (out.lengths <= 1)).any():
            raise EnvSetupError(
                "it was truncated in two steps running, so it does not reset itself. Set "
                "metadata['autoreset_mode'] to AutoresetMode.DISABLED, and have reset take "
                "options={'reset_mask': mask}."
            )
        is_cut_off = out.truncated & (out.lengths > 1)
        self._was_cut_off.copy_(torch.where(out.game_over, is_cut_off, self._was_cut_off))

    def _write_observations(self, observations: Any, masks: Tensor | None) -> None:
        out, spaces = self._out, self._vec_spec.spaces
        self._steps += 1
        if self._steps.bit_count() == 1:  # As `ObservationChecker` does.
            first = _first_row(observations)
            self._vec_spec.warn(*check_observation(self._preprocessor, first, spaces.wrapper_roles))
        out.observations.copy_(self._convert(observations))
        if spaces.has_action_masks:
            out.action_masks[:] = True if masks is None else masks
            if reader := spaces.observation_mask:
                reader.check(observations)
                out.action_masks.logical_and_(reader.read(out.observations, self._constants))

    def _given_masks(self, info: Mapping[str, Any]) -> Tensor | None:
        """Returns the bools [N, sum(nvec)] of any masks that lie outside the observations."""
        if not self._vec_spec.spaces.has_action_masks or (masks := self._masks_in(info)) is None:
            return None
        shape = self._out.action_masks.shape
        if not (isinstance(masks, Tensor) and masks.numel() == shape.numel()):
            masks = torch.from_numpy(self._flattener.batch(masks, shape[0]))
        allowed: Tensor = checked(masks).reshape(shape).to(self.device, torch.bool)
        return allowed

    def _column(self, values: Any) -> Tensor:
        """Returns [N] for [N] or [N, 1], or [1] for one value that holds for all rows."""
        return torch.as_tensor(values, device=self.device).reshape(-1)

    def _on_host(self, step: VecStep) -> VecStep:
        return replace(VecStep(**to_arrays(vars(step))), idle=self._idle)


def _mask_source(env: Any, flattener: MaskFlattener) -> Any:
    """Returns a function that finds the masks, given the latest `info`, or else returns None."""
    method = inner_attribute(env, "action_masks") or getattr(core_of(env), "action_masks", None)
    asks_each = each_has(env, "action_masks")

    def masks_in(info: Mapping[str, Any]) -> Any:
        if not flattener.size:
            return None
        if MASK in info:
            return info[MASK]
        if asks_each:
            return list(core_of(env).call("action_masks"))
        return method() if method else None

    return masks_in


def _first_row(batch: Any) -> Any:
    def first(leaf: Any) -> Any:
        return leaf[0] if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim else leaf

    return to_arrays(map_leaves(first, batch))
