"""How Stable-Baselines3's and Gymnasium's vector environments each report a step."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate


class Reply(NamedTuple):
    observations: Sequence[Any]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    finals: dict[int, Any]  # The final observation of each row whose episode ended.
    scores: dict[int, float] | None = None  # Of finished games, if a monitor inside keeps them.


class GymnasiumDialect:
    def __init__(self, env: VectorEnv) -> None:
        self._env = env
        self._info: dict[str, Any] = {}
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.resets_a_step_late = self._mode == AutoresetMode.NEXT_STEP

    def reset(self, seed: int) -> Sequence[Any]:
        batch, self._info = self._env.reset(seed=seed)
        return self._members(batch)

    def step(self, actions: np.ndarray) -> Reply:
        batch, rewards, terminated, truncated, self._info = self._env.step(actions)
        observations, ended = self._members(batch), np.logical_or(terminated, truncated)
        last = self._info.get("final_obs", observations)  # The key is there in SAME_STEP mode.
        finals = {row: last[row] for row in np.flatnonzero(ended).tolist()}
        if finals and self._mode == AutoresetMode.DISABLED:
            finals, masks = deepcopy(finals), self.action_masks()
            batch, self._info = self._env.reset(options={"reset_mask": ended})
            observations = self._members(batch)
            if masks is not None:  # A partial reset reports on its own rows only.
                fresh = np.reshape(self._info["action_mask"], masks.shape)
                self._info = {"action_mask": np.where(ended[:, None], fresh, masks)}
        return Reply(observations, rewards, terminated, truncated, finals)

    def action_masks(self) -> np.ndarray | None:
        masks = self._info.get("action_mask")
        return None if masks is None else np.reshape(masks, (self._env.num_envs, -1))

    def _members(self, batch: Any) -> list[Any]:
        return list(iterate(self._env.observation_space, batch))


class Sb3Dialect:
    resets_a_step_late = False

    def __init__(self, env: Any) -> None:
        from stable_baselines3.common.monitor import Monitor  # The caller has imported it already.
        from stable_baselines3.common.vec_env import VecMonitor, is_vecenv_wrapped

        self._env = env
        self.observation_space: spaces.Space = env.observation_space
        self.action_space: spaces.Space = env.action_space
        self._batch_space = batch_space(env.observation_space, env.num_envs)
        self._is_monitored = is_vecenv_wrapped(env, VecMonitor) or all(env.env_is_wrapped(Monitor))
        self._has_masks = env.has_attr("action_masks")

    def reset(self, seed: int) -> Sequence[Any]:
        self._env.seed(seed)
        return list(iterate(self._batch_space, self._env.reset()))

    def step(self, actions: np.ndarray) -> Reply:
        batch, rewards, ended, infos = self._env.step(actions)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos])
        last = {row: infos[row] for row in np.flatnonzero(ended).tolist()}
        scores = {row: info["episode"]["r"] for row, info in last.items() if "episode" in info}
        return Reply(
            list(iterate(self._batch_space, batch)),
            rewards,
            ended & ~truncated,
            truncated,
            {row: info["terminal_observation"] for row, info in last.items()},
            scores if self._is_monitored else None,
        )

    def action_masks(self) -> np.ndarray | None:
        if not self._has_masks:
            return None
        return np.reshape(self._env.env_method("action_masks"), (self._env.num_envs, -1))


Dialect = GymnasiumDialect | Sb3Dialect


def dialect_of(env: Any) -> Dialect:
    return GymnasiumDialect(env) if isinstance(env, VectorEnv) else Sb3Dialect(env)
