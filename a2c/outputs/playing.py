"""Shows an agent's games in a window or a video, for `play` and for a published folder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from math import isfinite
from typing import Any

import gymnasium as gym
import numpy as np

from a2c.envs.errors import missing_extra, one_line
from a2c.envs.make import make_env, with_render_mode
from a2c.envs.vector.interface import VecEnvConfig, VecStep
from a2c.envs.vector.pool import SerialPool
from a2c.errors import UsageError
from a2c.evaluation.games import capped, play_games
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.saved_env import vec_config_for
from a2c.experiments.run_logs import runs_in
from a2c.metrics.episodes import stat_labels
from a2c.outputs.displays import Video, Window, is_picture
from a2c.rollouts.stats import GameResult
from a2c.runs.output_files import output_path, require
from a2c.runtime.devices import using_threads
from a2c.runtime.terminal import log_info
from a2c.settings.config import PathLike

DEFAULT_FPS = 30


class CannotDraw(UsageError):
    """The environment gives no pictures, whatever is installed."""


def play(
    policies: Iterable[tuple[str | None, InferencePolicy]],
    video: PathLike | None,
    should_stop: Callable[[], bool],
    changes: dict[str, Any],
    *,
    episodes: int,
    deterministic: bool,
    seed: int,
) -> list[float]:
    """Lets each policy play in turn, under any name that it has, and prints each game's score.

    Returns the scores of the games that ended.
    """
    path = output_path(video, ".mp4", ".gif") if video else None
    require("play", "video", "imageio_ffmpeg" if path else "pygame")
    scores: list[float] = []
    display: Video | Window | None = None

    def show(
        display: Video | Window,
        stat_names: tuple[str, ...],
        picture: np.ndarray,
        games: list[GameResult],
    ) -> bool:
        if not display.show(picture) or should_stop():
            return False
        for game in games:
            print(_describe(game, stat_names), flush=True)
            scores.append(game.score)
        return True

    with ExitStack() as stack, using_threads(1):
        for title, policy in policies:
            vec_config = vec_config_for(policy, seed, changes)
            name, stat_names = vec_config.env.name, vec_config.spaces.game_stats
            with closing(Camera(policy, vec_config)) as camera:
                display = display or stack.enter_context(
                    closing(Video(path, camera.fps) if path else Window(name, camera.fps))
                )
                if title:
                    log_info(f"{title} plays {name}")
                count = max(episodes, vec_config.env.num_levels)
                if not camera.film(count, partial(show, display, stat_names), deterministic):
                    break
    if path:
        log_info(f"Wrote {path}")
    return scores


def policies_in(run: str, **loading: Any) -> Iterator[tuple[str | None, InferencePolicy]]:
    """Loads the agent of a run, or one by one and with their names, those of a folder of runs.

    `loading` are the arguments of `InferencePolicy.load`.
    """
    for each in runs_in(run):
        yield None if each == run else each, InferencePolicy.load(each, **loading)


class Camera:
    """One environment that draws, in which a policy plays the games of an evaluation.

    Making one raises `CannotDraw`, or a `UsageError` that names a missing package.
    """

    def __init__(self, policy: InferencePolicy, vec_config: VecEnvConfig) -> None:
        if vec_config.env.is_vector:
            raise CannotDraw("env must be a function that makes one environment.")
        self._policy, self._env = policy, _RenderEachStep(_make_drawing_env(vec_config))
        self.fps: float = self._env.metadata.get("render_fps") or DEFAULT_FPS
        bare = replace(capped(vec_config.env), kwargs={}, wrappers=(), restore=None)
        self._config = replace(vec_config, env=replace(bare, given=lambda: self._env))
        self._envs: SerialPool | None = None

    def film(
        self,
        episodes: int,
        show: Callable[[np.ndarray, list[GameResult]], bool],
        deterministic: bool,
    ) -> bool:
        """Plays games, and returns whether they all ended.

        `show` gets the picture after each step, with any game that the step has finished. It
        returns False to stop.
        """
        self._envs = SerialPool(self._config)

        def after_step(step: VecStep, games: list[GameResult]) -> bool:
            return not show(self._env.picture, games)

        played = play_games(
            self._policy, self._envs, episodes, after_step, deterministic=deterministic
        )
        return played is not None

    def close(self) -> None:
        """Closes the environment."""
        (self._envs or self._env).close()


class _RenderEachStep(gym.Wrapper):
    """Renders after each step, so that a game's last picture is taken before the autoreset."""

    picture: np.ndarray

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.picture = np.array(self.env.render())
        return outcome


def _make_drawing_env(vec_config: VecEnvConfig) -> gym.Env:
    env_config = with_render_mode(capped(vec_config.env), "rgb_array")
    cannot = f"{env_config.name} gives no pictures with render_mode='rgb_array'"
    with ExitStack() as unless_it_draws:
        try:
            env = unless_it_draws.enter_context(closing(make_env(env_config)))
            env.reset(seed=0)
            picture: Any = env.render()
        except gym.error.DependencyNotInstalled as error:
            raise UsageError(
                missing_extra(f"drawing {env_config.name}", "pygame", "video")
            ) from error
        except Exception as error:
            raise CannotDraw(f"{cannot} ({one_line(error)}).") from error
        if not is_picture(picture):
            raise CannotDraw(f"{cannot}.")
        unless_it_draws.pop_all()
    return env


def _describe(game: GameResult, stat_names: tuple[str, ...]) -> str:
    ending = ", cut off at the cap" if game.truncated else ""
    named = zip(stat_labels(stat_names), game.stats, strict=True)
    stats = "".join(f", {name} {value:g}" for name, value in named if isfinite(value))
    return f"score {game.score:g}, {game.length} steps{stats}{ending}"
