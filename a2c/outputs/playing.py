"""Shows an agent's games in a window or a video, for `play` and for a published folder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from math import isfinite
from typing import Any

import gymnasium as gym
import numpy as np

from a2c.envs.errors import missing_extra, one_line
from a2c.envs.make import make_env, with_render_mode
from a2c.envs.vector.protocol import VecEnvSpec
from a2c.envs.vector.serial import SerialVecEnv
from a2c.errors import UsageError
from a2c.evaluation.displays import Video, Window, is_picture
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.scoring import capped, play_games
from a2c.experiments.run_logs import runs_in
from a2c.metrics.episodes import stat_labels
from a2c.rollouts.stats import GameResult
from a2c.runs.output_files import output_path, require
from a2c.runtime.devices import using_threads
from a2c.runtime.terminal import log_info
from a2c.settings.config import PathLike
from a2c.startup.saved_env import games_to_play, vec_spec_for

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
    with ExitStack() as stack, using_threads(1):
        for title, policy in policies:
            vec_spec = vec_spec_for(policy, seed, changes)
            name, count = vec_spec.spec.name, games_to_play(vec_spec, episodes)
            with closing(Camera(policy, vec_spec)) as camera:
                display = display or stack.enter_context(
                    closing(Video(path, camera.fps) if path else Window(name, camera.fps))
                )
                if title:
                    log_info(f"{title} plays {name}")
                for picture, games in camera.film(count, deterministic=deterministic):
                    if has_had_enough := not display.show(picture) or should_stop():
                        break
                    for game in games:
                        print(_describe(game, vec_spec.spaces.game_stats), flush=True)
                        scores.append(game.score)
            if has_had_enough:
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

    def __init__(self, policy: InferencePolicy, vec_spec: VecEnvSpec) -> None:
        if vec_spec.spec.is_vector:
            raise CannotDraw("env must be a function that makes one environment.")
        spec = capped(vec_spec.spec)
        self._policy, self._env = policy, _RenderEachStep(_make_drawing_env(vec_spec))
        self.fps: float = self._env.metadata.get("render_fps") or DEFAULT_FPS
        spec = replace(spec, kwargs={}, wrappers=(), restore=None, given=lambda: self._env)
        self._vec_spec = replace(vec_spec, spec=spec)
        self._envs: SerialVecEnv | None = None

    def film(
        self, episodes: int, *, deterministic: bool
    ) -> Iterator[tuple[np.ndarray, list[GameResult]]]:
        """Yields the picture after each step, with the game that the step has finished, if any."""
        policy, vec_spec = self._policy, self._vec_spec
        self._envs = envs = SerialVecEnv(vec_spec)
        for _, games in play_games(policy, envs, vec_spec, episodes, deterministic=deterministic):
            yield self._env.picture, games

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


def _make_drawing_env(vec_spec: VecEnvSpec) -> gym.Env:
    spec = with_render_mode(capped(vec_spec.spec), "rgb_array")
    cannot = f"{spec.name} gives no pictures with render_mode='rgb_array'"
    with ExitStack() as unless_it_draws:
        try:
            env = unless_it_draws.enter_context(closing(make_env(spec)))
            env.reset(seed=0)
            picture: Any = env.render()
        except gym.error.DependencyNotInstalled as error:
            raise UsageError(missing_extra(f"drawing {spec.name}", "pygame", "video")) from error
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
