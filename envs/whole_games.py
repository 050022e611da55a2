"""One Gymnasium environment that plays by evaluation's rules, for use outside the trainer."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from math import nan
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from .atari import AtariEnv
from .config import EnvConfig
from .env_spaces import EnvSpaces
from .errors import EnvSetupError, missing_extra, one_line
from .games import Games
from .make import make_env, with_render_mode
from .masks import MASK
from .nesting import to_arrays
from .observations import ObsPreprocessor, ResampledBox
from .wrapper_state import StatefulWrappers, WrapperState, restore_callers

RENDER_MODES = ("rgb_array", "human")  # The second shows the arrays in a window.


def make_whole_games(
    config: EnvConfig,
    spaces: EnvSpaces,
    num_stack: int,
    state: WrapperState,
    render_mode: str | None = None,
) -> gym.Env:
    """Makes the environment of a located `config`, for an agent whose wrappers have `state`."""
    env = _drawing(config, render_mode) if render_mode else make_env(with_render_mode(config, None))
    if state.layers:
        restore_callers(env, state)
    if state.normalizer:
        switched_off = StatefulWrappers(env).last_normalizer
        if not switched_off:
            env.close()
            raise EnvSetupError(f"only clipping may follow this agent's {state.normalizer.name}.")
        env.observation_space = switched_off[0].env.observation_space
    if isinstance(env.unwrapped, AtariEnv):  # Gymnasium wants equal infos from equal seeds.
        env.unwrapped.seed_restarts_frame_number = True
    registered = config.registration or Registration(config.name)
    limit = config.kwargs.get("max_episode_steps", registered.max_episode_steps)
    registration = replace(
        registered,
        entry_point=partial(make_whole_games, config, spaces, num_stack, state),
        max_episode_steps=config.max_episode_length or limit,
        kwargs={"render_mode": render_mode},
        additional_wrappers=(),
        vector_entry_point=None,
    )
    return WholeGames(env, registration, spaces, num_stack, config.max_episode_length)


def _drawing(config: EnvConfig, mode: str) -> gym.Env:
    cannot = f"{config.name} cannot be made with render_mode={mode!r}"
    if mode not in RENDER_MODES:
        raise EnvSetupError(f"render_mode must be a name, rgb_array or human, and not {mode!r}.")
    if mode == "human" and not find_spec("pygame"):
        raise EnvSetupError(missing_extra("a window", "pygame", "video"))
    try:
        env = make_env(with_render_mode(config, "rgb_array"))
    except (TypeError, ValueError, AssertionError) as error:
        raise EnvSetupError(f"{cannot} ({one_line(error)}).") from error
    modes = list(env.metadata.get("render_modes") or RENDER_MODES)
    if env.render_mode != "rgb_array" or "rgb_array" not in modes:
        env.close()
        raise EnvSetupError(f"{cannot}, since it cannot draw arrays.")
    env.metadata = {"render_fps": 30} | env.metadata | {"render_modes": modes}
    return gym.wrappers.HumanRendering(env) if mode == "human" else env


class WholeGames(gym.Wrapper):
    """Makes each game one episode, whose rewards add up to its score.

    An episode that ends with a life is continued as `EnvRunner` continues it, and that step's info
    has `life_lost`. Observations of a Box come in stacks of `num_stack`, which start afresh there,
    as they do in training.
    """

    # These hide the properties of `Wrapper`, which would ask the environment inside.
    spec: Any = None
    render_mode: Any = None

    def __init__(
        self, env: gym.Env, spec: Registration, spaces: EnvSpaces, num_stack: int, limit: int | None
    ) -> None:
        super().__init__(env)
        self.spec, self.render_mode = spec, spec.kwargs["render_mode"]
        can_draw = "rgb_array" in (env.metadata.get("render_modes") or ())
        self.metadata = env.metadata | {"render_modes": list(RENDER_MODES) if can_draw else []}
        self._games, self._spaces = Games(env, limit, speaks_numpy=False), spaces
        self._stack: np.ndarray | None = None
        self._has_begun = self._is_closed = False
        space = env.observation_space
        if num_stack > 1 and isinstance(space, gym.spaces.Box) and space.shape:
            if isinstance(spaces.observation_space, ResampledBox):
                space = ResampledBox(space, spaces.observation_space.side)
            self._preprocessor = ObsPreprocessor(space, spaces.frame_size)
            frame = self._preprocessor.format
            self._stack = np.zeros(frame.stacked_shape(num_stack), frame.dtype)
            # The bounds hold 0, since zeros come before an episode's first observation.
            bounds = np.array([space.low.clip(max=0), space.high.clip(min=0)], frame.dtype)
            low, high = np.tile(bounds.reshape(2, -1), num_stack)
            if frame.is_image:
                low, high = low.min(), high.max()
            self.observation_space = gym.spaces.Box(low, high, self._stack.shape, bounds.dtype.type)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts a game. Where levels come in turn, a seed also chooses the first."""
        further = {"options": options} if options else {}
        observation, info = self._games.new_game(seed, seed, **further)
        self._has_begun = True
        return self._stacked(observation, is_first=True), self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self._check_has_begun()
        outcome = self._games.step(action)
        observation, _, terminated, truncated, info, reward, has_next_life = outcome
        life_lost = terminated and has_next_life
        terminated = terminated and not life_lost
        info = dict(info)
        if self._games.emulator:
            # The statistics of other levels are NaN, which makes equal infos compare as unequal.
            info = {key: value for key, value in info.items() if value is not nan}
            info["life_lost"] = life_lost
        goes_on = life_lost and not truncated
        if goes_on:
            observation, of_next_life = self._games.next_life()
            info |= of_next_life
        if not (terminated or truncated):
            info = self._with_mask(info)
        return self._stacked(observation, is_first=goes_on), reward, terminated, truncated, info

    def render(self) -> Any:
        self._check_has_begun()
        return self.env.render() if self.render_mode else None

    def close(self) -> None:
        if not self._is_closed:  # Gymnasium allows a second call, and nes-py does not.
            self._is_closed = True
            self.env.close()

    def _check_has_begun(self) -> None:
        if not self._has_begun:
            raise gym.error.ResetNeeded("call reset first.")

    def _stacked(self, observation: Any, *, is_first: bool) -> Any:
        if self._stack is None:
            return observation
        observation = self._preprocessor.preprocess(to_arrays(observation))
        if self._preprocessor.rescale != 1:  # `predict` takes the environment's units.
            observation = (observation / self._preprocessor.rescale).clip(max=255)
        older = self._stack[..., observation.shape[-1] :]
        self._stack = np.concatenate([np.zeros_like(older) if is_first else older, observation], -1)
        return self._stack.copy()  # The caller may write to it.

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        is_missing = self._spaces.has_action_masks and MASK not in info
        if is_missing and self.has_wrapper_attr("action_masks"):
            return info | {MASK: deepcopy(self.get_wrapper_attr("action_masks")())}
        return info
