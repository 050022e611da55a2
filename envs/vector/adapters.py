"""Gives Stable-Baselines3's and Gymnasium's vector environments one interface."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space, iterate
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from ..actions import ActionMapper
from ..errors import EnvSetupError
from ..masks import MaskFlattener
from ..spec import core_of
from ..wrapper_state.wrappers import is_sb3s, layers_of


class StepResult(NamedTuple):
    """One step of a caller's vector environment. The dicts hold the rows whose episode ended."""

    observations: Sequence[Any]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    final_observations: dict[int, Any]
    final_infos: dict[int, dict[str, Any]]
    game_over: np.ndarray  # False where an episode ended but, by its monitor, the game goes on.
    autoreset: np.ndarray  # As in `VecStep`.


class GymnasiumAdapter:
    """Steps a Gymnasium `VectorEnv`, in any of its three autoreset modes."""

    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        self._info: dict[str, Any] = {}
        self._mode = autoreset_mode(env) or AutoresetMode.NEXT_STEP
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self._masks = MaskFlattener(self.action_space)
        self.has_autoreset_steps = self._mode == AutoresetMode.NEXT_STEP
        self._ended = np.zeros(env.num_envs, bool)
        self._inner: Any = env.unwrapped
        self._has_mask_method = each_has(env, "action_masks")
        self._is_monitored = each_is_monitored(env)

    def reset(self, seed: int) -> Sequence[Any]:
        """Resets every environment, and returns their observations."""
        batch, self._info = self._env.reset(seed=seed)
        self._ended[:] = False
        return self._members(batch)

    def step(self, rows: np.ndarray, mapper: ActionMapper) -> StepResult:
        """Plays one row of the policy's output in each environment."""
        actions = mapper.to_env_batch(rows)
        batch, rewards, terminated, truncated, self._info = self._env.step(actions)
        observations, ended = self._members(batch), np.logical_or(terminated, truncated)
        is_reset = self._mode == AutoresetMode.SAME_STEP
        last = self._info.get("final_obs", observations) if is_reset else observations
        finals = {row: last[row] for row in np.flatnonzero(ended).tolist()}
        infos = {row: self._final_info(row) for row in finals}
        game_over = ended.copy()
        for row, info in infos.items():
            if self._is_monitored and "episode" not in info and not truncated[row]:
                game_over[row] = not info.get("lives")  # As under `EpisodicLifeEnv`.
        if finals and self._mode == AutoresetMode.DISABLED:
            finals, masks = deepcopy(finals), self.action_masks()
            batch, self._info = self._env.reset(options={"reset_mask": ended})
            observations = self._members(batch)
            if masks is not None:  # A partial reset reports on its own rows only.
                fresh = self.action_masks()
                merged = np.where(ended[:, None], True if fresh is None else fresh, masks)
                self._info = {"action_mask": merged}
        autoreset, self._ended = self._ended & self.has_autoreset_steps, ended
        return StepResult(
            observations, rewards, terminated, truncated, finals, infos, game_over, autoreset
        )

    def action_masks(self) -> np.ndarray | None:
        """Returns the allowed actions [N, sum(nvec)], or None if the environments do not say."""
        masks = self._info.get("action_mask")
        if masks is None and self._has_mask_method:
            masks = list(self._inner.call("action_masks"))
        has_masks = masks is not None and self._masks.size
        return self._masks.batch(masks, self._env.num_envs) if has_masks else None

    def _members(self, batch: Any) -> list[Any]:
        return list(iterate(self._env.observation_space, batch))

    def _final_info(self, row: int) -> dict[str, Any]:
        info = _row_of(self._info, row)
        if self._mode != AutoresetMode.SAME_STEP or "final_info" not in info:
            return info
        # The other keys come from the reset, except the record of a vector-wide monitor.
        record = {"episode": info["episode"]} if "episode" in info else {}
        return record | dict(info["final_info"])


def autoreset_mode(env: Any) -> AutoresetMode | None:
    """Returns the mode that a vector environment declares, if it declares one."""
    metadata, core = getattr(env, "metadata", {}), core_of(env)
    mode = metadata.get("autoreset_mode")
    if metadata is getattr(core, "metadata", None):  # No wrapper has declared another mode.
        # Gymnasium 1.1 and ale-py write the mode into a dict that all their instances share.
        mode = getattr(core, "autoreset_mode", mode)
    return None if mode is None else AutoresetMode(mode)


def each_has(env: Any, attribute: str) -> bool:
    """Returns whether `env` is a vector of single environments that all have `attribute`."""
    core = core_of(env)
    can_ask = isinstance(core, SyncVectorEnv | AsyncVectorEnv)
    return can_ask and all(core.call("has_wrapper_attr", attribute))


def each_is_monitored(env: Any) -> bool:
    """Returns whether each row lies in `RecordEpisodeStatistics` or in SB3's `Monitor`."""
    return each_has(env, "return_queue") or each_has(env, "get_episode_rewards")


def is_monitored(env: Any) -> bool:
    """Returns whether a monitor lies around a vector environment, or in each of its rows."""
    for layer, _ in layers_of(env):
        if isinstance(layer, RecordEpisodeStatistics) or is_sb3s(layer, "VecMonitor"):
            return True
    if is_sb3s(core := core_of(env), "VecEnv"):
        return bool(core.has_attr("return_queue") or core.has_attr("get_episode_rewards"))
    return each_is_monitored(env)


def without_conversions(env: Any) -> Any:
    """Takes off the outermost wrappers that change only the form of a step, and are in our way."""
    while isinstance(env, DictInfoToList) or _cannot_convert(env):
        env = env.env
    if any(isinstance(wrapper, DictInfoToList) for wrapper, _ in layers_of(env)):
        raise EnvSetupError("DictInfoToList must be the outermost wrapper, or be left out.")
    return env


def _cannot_convert(env: Any) -> bool:
    """`NumpyToTorch` raises at the array of objects in which these give final observations."""
    return (
        type(env).__module__ == "gymnasium.wrappers.vector.numpy_to_torch"
        and isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        and autoreset_mode(env) == AutoresetMode.SAME_STEP
    )


def _row_of(infos: dict[Any, Any], row: int) -> dict[str, Any]:
    """Returns one environment's info. Gymnasium's `_key` says which rows have `key`."""
    info = {}
    for key, column in infos.items():
        is_mask = str(key).startswith("_") and key[1:] in infos
        if is_mask or (f"_{key}" in infos and not infos[f"_{key}"][row]):
            continue
        if isinstance(column, dict):
            info[key] = _row_of(column, row)
        elif isinstance(column, np.ndarray) and column.ndim and row < len(column):
            info[key] = column[row]
    return info


class Sb3Adapter:
    """Steps a Stable-Baselines3 `VecEnv`. The methods are those of `GymnasiumAdapter`."""

    has_autoreset_steps = False

    def __init__(self, env: Any) -> None:
        from stable_baselines3.common.monitor import Monitor  # The caller has imported it already.
        from stable_baselines3.common.vec_env import VecMonitor, is_vecenv_wrapped

        self._env = env
        self.observation_space: spaces.Space = env.observation_space
        self.action_space: spaces.Space = env.action_space
        self._masks = MaskFlattener(self.action_space)
        self._batch_space = batch_space(env.observation_space, env.num_envs)
        self._is_monitored = is_vecenv_wrapped(env, VecMonitor) or all(env.env_is_wrapped(Monitor))
        self._has_mask_method = env.has_attr("action_masks")
        self._infos: list[dict[str, Any]] = []  # Those that go with the latest observations.

    def reset(self, seed: int) -> Sequence[Any]:
        self._env.seed(seed)
        batch = self._env.reset()
        self._infos = list(self._env.unwrapped.reset_infos)
        return list(iterate(self._batch_space, batch))

    def step(self, rows: np.ndarray, mapper: ActionMapper) -> StepResult:
        is_nested = bool(mapper.format.paths)  # It indexes its actions by environment.
        actions = [*map(mapper.to_env, rows.tolist())] if is_nested else mapper.to_env_batch(rows)
        batch, rewards, ended, infos = self._env.step(actions)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos])
        last = {row: infos[row] for row in np.flatnonzero(ended).tolist()}
        fresh = self._env.unwrapped.reset_infos
        self._infos = [fresh[row] if row in last else info for row, info in enumerate(infos)]
        recorded = np.array(["episode" in info for info in infos])
        return StepResult(
            list(iterate(self._batch_space, batch)),
            rewards,
            ended & ~truncated,
            truncated,
            {row: info["terminal_observation"] for row, info in last.items()},
            last,
            ended & recorded if self._is_monitored else ended,
            np.zeros_like(ended),
        )

    def action_masks(self) -> np.ndarray | None:
        if not self._masks.size:
            return None
        if all("action_mask" in info for info in self._infos):
            return np.array([self._masks.one(info["action_mask"]) for info in self._infos])
        if self._has_mask_method:
            return np.array([*map(self._masks.one, self._env.env_method("action_masks"))])
        return None
