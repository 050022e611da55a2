"""One Gymnasium environment that plays by evaluation's rules, for use outside the trainer."""

from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from math import isnan
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec as Registration

from .atari import AtariEnv
from .config import EnvConfig
from .env_spaces import EnvSpaces
from .errors import EnvSetupError, missing_extra, one_line
from .games import Games
from .make import make_env, with_render_mode
from .observations import ObsPreprocessor, ResampledBox
from .tensors import to_arrays
from .wrapper_state.callers import restore_callers
from .wrapper_state.saved import OBSERVATIONS, WrapperState
from .wrapper_state.wrappers import StatefulWrappers
from .wrappers import layers_of


def make_whole_games(
    config: EnvConfig,
    spaces: EnvSpaces,
    num_stack: int,
    state: WrapperState,
    render_mode: str | None = None,
) -> gym.Env:
    """Makes the environment of a located `config`, for an agent whose wrappers have `state`."""
    if not isinstance(render_mode, str | None):
        raise EnvSetupError(f"render_mode must be a name such as rgb_array, not {render_mode!r}.")
    if render_mode == "human" and config.family and not find_spec("pygame"):
        raise EnvSetupError(missing_extra("a window", "pygame", "video"))
    try:
        env = make_env(with_render_mode(config, render_mode))
    except (TypeError, ValueError, AssertionError) as error:
        if render_mode is None:
            raise
        cannot = f"{config.name} cannot be made with render_mode={render_mode!r}"
        raise EnvSetupError(f"{cannot} ({one_line(error)}).") from error
    try:
        if state.normalizer:
            env = _without_last_normalizer(env)
        if state.layers:
            restore_callers(env, state)
        env = _rendering(env, config.name, render_mode)
    except EnvSetupError:
        env.close()
        raise
    if isinstance(env.unwrapped, AtariEnv):  # Gymnasium wants equal infos from equal seeds.
        env.unwrapped.seed_restarts_frame_number = True
    registered = config.registration or Registration(config.name)
    limit = config.kwargs.get("max_episode_steps", registered.max_episode_steps)
    registration = Registration(
        registered.id,
        partial(make_whole_games, config, spaces, num_stack, state),
        reward_threshold=registered.reward_threshold,
        nondeterministic=registered.nondeterministic,
        max_episode_steps=config.max_episode_length or limit,
        kwargs={"render_mode": render_mode},
    )
    return WholeGames(env, registration, spaces, num_stack, config.max_episode_length)


class WholeGames(gym.Wrapper):
    """Makes each game one episode, whose rewards add up to its score.

    An episode that ends with a life is continued as `EnvRunner` continues it, and that step's info
    has `life_lost`. Observations of a Box come in stacks of `num_stack`, which start afresh there,
    as they do in training.
    """

    def __init__(
        self,
        env: gym.Env,
        registration: Registration,
        spaces: EnvSpaces,
        num_stack: int,
        max_length: int | None,
    ) -> None:
        super().__init__(env)
        self._games = Games(env, max_length, speaks_numpy=False)
        self._registration, self._spaces = registration, spaces
        self._stack: np.ndarray | None = None
        self._has_begun = self._is_closed = False
        modes = list(env.metadata.get("render_modes") or ())
        if "rgb_array" in modes:
            modes = list(dict.fromkeys([*modes, "human"]))
        self.metadata = env.metadata | {"render_modes": modes}
        space = env.observation_space
        if num_stack > 1 and isinstance(space, gym.spaces.Box) and space.shape:
            if isinstance(spaces.observation_space, ResampledBox):
                space = ResampledBox(space, spaces.observation_space.side)
            self._preprocessor = ObsPreprocessor(space, spaces.frame_size)
            low, high = space.low.astype(np.float32), space.high.astype(np.float32)
            frame = self._preprocessor.format
            shape = frame.stacked_shape(num_stack)
            if frame.is_image:
                low, high = np.full(frame.shape, low.min()), np.full(frame.shape, high.max())
            # Zeros come before an episode's first observation.
            low, high = (np.tile(x.reshape(frame.shape), num_stack) for x in (low, high))
            low, high = low.clip(max=0).astype(frame.dtype), high.clip(min=0).astype(frame.dtype)
            self._stack = np.zeros(shape, frame.dtype)
            self.observation_space = gym.spaces.Box(low, high, shape, self._stack.dtype.type)

    @property
    def spec(self) -> Registration:  # type: ignore[override]
        """What `gymnasium.make` needs to make another like this one."""
        return self._registration

    @property
    def render_mode(self) -> str | None:  # type: ignore[override]
        """The mode that was asked for. An emulator can draw whatever that is."""
        mode: str | None = self._registration.kwargs["render_mode"]
        return mode

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Starts a game. Where levels come in turn, a seed also chooses the first."""
        further = {"options": options} if options else {}
        observation, info = self._games.new_game(seed, seed, **further)
        self._has_begun = True
        return self._stacked(observation, is_first=True), self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Plays one step, and goes on to the next life if it has ended one."""
        self._check_has_begun("step")
        observation, _, terminated, truncated, info, reward, has_next_life = self._games.step(
            action
        )
        life_lost = terminated and has_next_life
        terminated = terminated and not life_lost
        info = {key: value for key, value in info.items() if not self._is_unplayed(key, value)}
        if self._games.emulator:
            info["life_lost"] = life_lost
        goes_on = life_lost and not truncated
        if goes_on:
            observation, of_next_life = self._games.next_life()
            info |= of_next_life
        if not (terminated or truncated):
            info = self._with_mask(info)
        return self._stacked(observation, is_first=goes_on), reward, terminated, truncated, info

    def render(self) -> Any:
        """Draws in the mode that was asked for, and returns None if there is none."""
        self._check_has_begun("render")
        return self.env.render() if self.render_mode else None

    def close(self) -> None:
        """Closes the environment. Gymnasium allows a second call, and nes-py does not."""
        if not self._is_closed:
            self._is_closed = True
            self.env.close()

    def _check_has_begun(self, method: str) -> None:
        if not self._has_begun:
            raise gym.error.ResetNeeded(f"call reset before {method}.")

    def _stacked(self, observation: Any, *, is_first: bool) -> Any:
        if self._stack is None:
            return observation
        observation = self._preprocessor.preprocess(to_arrays(observation))
        rescale = self._preprocessor.rescale
        if rescale != 1:  # `predict` takes the environment's units.
            observation = (observation / rescale).clip(max=255)
        older = self._stack[..., observation.shape[-1] :]
        self._stack = np.concatenate([np.zeros_like(older) if is_first else older, observation], -1)
        return self._stack.copy()  # The caller may write to it.

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        is_missing = self._spaces.has_action_masks and "action_mask" not in info
        if is_missing and self.has_wrapper_attr("action_masks"):
            return info | {"action_mask": deepcopy(self.get_wrapper_attr("action_masks")())}
        return info

    def _is_unplayed(self, key: str, value: Any) -> bool:
        """The statistics of other levels are NaN, which makes equal infos compare as unequal."""
        return isinstance(value, float) and isnan(value) and key in self._spaces.game_stats


def _without_last_normalizer(env: gym.Env) -> gym.Env:
    """Takes out the normalizer that `predict` applies by itself, and any clipping after it."""
    members = StatefulWrappers(env).members
    normalizer = [each.wrapper for each in members if each.kind == OBSERVATIONS][-1]
    top = outer = gym.Wrapper(env)
    for layer, inner in list(layers_of(env)):
        if layer is normalizer or isinstance(layer, wrappers.TransformObservation):
            outer.env = inner
        else:
            outer = layer
            layer.observation_space = normalizer.env.observation_space
        if layer is normalizer:
            break
    return top.env


def _rendering(env: gym.Env, name: str, mode: str | None) -> gym.Env:
    if mode == "human" and env.render_mode == "rgb_array":
        env.metadata = {"render_fps": 30} | env.metadata
        env.metadata["render_modes"] = list(env.metadata.get("render_modes") or ["rgb_array"])
        return wrappers.HumanRendering(env)
    modes = [*(env.metadata.get("render_modes") or ())]
    offer = f" Its modes are {', '.join(modes)}." if modes and mode not in modes else ""
    if mode and (env.render_mode != mode or offer):
        raise EnvSetupError(f"{name} cannot be made with render_mode={mode!r}.{offer}")
    return env
