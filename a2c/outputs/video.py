"""Shows an agent's games in a window or a video, for `play` and for a published folder."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import gymnasium as gym
import numpy as np

from a2c.envs.emulator import Emulator
from a2c.envs.errors import missing_extra, one_line
from a2c.envs.make import make_env, prepare_to_draw, with_render_mode
from a2c.envs.vector.interface import VecEnvConfig, VecStep
from a2c.envs.vector.pool import SerialPool
from a2c.envs.vector.workers import environ_default
from a2c.errors import RunError, UsageError
from a2c.evaluation.games import capped, play_games
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.saved_env import vec_config_for
from a2c.experiments.run_logs import runs_in
from a2c.metrics.episodes import stat_labels
from a2c.rollouts.stats import GameResult
from a2c.runs.folder import writing
from a2c.runs.output_files import output_path, require
from a2c.runtime.devices import using_threads
from a2c.runtime.terminal import log_info, log_progress, notebook, quietly
from a2c.settings.config import PathLike

# Small screens are enlarged by a whole factor, which keeps their pixels and colours sharp.
MIN_SIDE = {".gif": 200, ".mp4": 400, "window": 600}
ENCODINGS = {
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -crf 18 "
    "-pix_fmt yuv420p -movflags +faststart -f mp4",
    # Each picture gets its own palette, since a shared one needs the whole video in memory.
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none "
    "-f gif",
}
MAX_GIF_FPS = 50  # Viewers slow down a GIF that is faster than this.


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
    """Lets each policy play in turn, and prints and returns the score of each game that ends."""
    if notebook() and not video:  # The kernel may run far from the user's screen.
        with tempfile.TemporaryDirectory() as folder, quietly(True):
            playing: Any = {"episodes": episodes, "deterministic": deterministic, "seed": seed}
            return play(policies, Path(folder, "games.mp4"), should_stop, changes, **playing)
    path = output_path(video, ".mp4", ".gif") if video else None
    require("play", "video", "imageio_ffmpeg" if path else "pygame")
    prepare_to_draw()
    scores = []
    display: Video | Window | None = None

    def show(stat_names: tuple[str, ...], picture: np.ndarray, games: list[GameResult]) -> bool:
        assert display is not None
        if not display.show(picture) or should_stop():
            return False
        for game in games:
            named = zip(stat_labels(stat_names), game.stats, strict=True)
            stats = "".join(f", {name} {value:g}" for name, value in named if math.isfinite(value))
            ending = ", cut off at the cap" if game.truncated else ""
            print(f"score {game.score:g}, {game.length} steps{stats}{ending}", flush=True)
            scores.append(game.score)
        return True

    with ExitStack() as stack:
        if path:
            stack.enter_context(offscreen())
        for title, policy in policies:
            config = vec_config_for(policy, seed, changes)
            with closing(Camera(policy, config)) as camera:
                if display is None:
                    fps = camera.fps
                    display = Video(path, fps) if path else Window(config.env.name, fps)
                    stack.callback(display.close)
                if title:
                    log_info(f"{title} plays {config.env.name}")
                count = max(episodes, config.env.num_levels)
                if not camera.film(count, partial(show, config.spaces.game_stats), deterministic):
                    break
    if path:
        log_progress(f"Wrote {path}")
        if notebook():
            _show_in_cell(path)
    return scores


@contextmanager
def offscreen() -> Iterator[None]:
    """Keeps pygame from complaining, on Linux, that it finds no screen and no speakers."""
    with ExitStack() as stack:
        if sys.platform == "linux":
            stack.enter_context(environ_default("SDL_VIDEODRIVER", "offscreen"))
            stack.enter_context(environ_default("SDL_AUDIODRIVER", "dummy"))
        yield


def _show_in_cell(video: Path) -> None:
    from IPython import display

    if video.suffix.lower() == ".gif":
        display.display(display.Image(filename=video))
    else:
        attributes = "controls autoplay muted loop"
        display.display(display.Video(video, embed=True, html_attributes=attributes))


def policies_in(run: str, **loading: Any) -> Iterator[tuple[str | None, InferencePolicy]]:
    """Loads the agent of a run, or one by one and with their names, those of a folder of runs."""
    for each in runs_in(run):
        yield None if each == run else each, InferencePolicy.load(each, **loading)


class CannotDraw(UsageError):
    """The environment gives no pictures, whatever is installed."""


class Camera(gym.Wrapper):
    """An environment that draws after each step, in which a policy plays an evaluation's games."""

    def __init__(self, policy: InferencePolicy, config: VecEnvConfig) -> None:
        if config.env.is_vector:
            raise CannotDraw("env must be a function that makes one environment, not a vector.")
        env_config = with_render_mode(capped(config.env), "rgb_array")
        with ExitStack() as stack:
            try:
                super().__init__(stack.enter_context(closing(make_env(env_config))))
                self.env.reset(seed=0)
                self._draw()
            except gym.error.DependencyNotInstalled as error:
                raise UsageError(missing_extra("drawing", "pygame", "video")) from error
            except Exception as error:
                raise CannotDraw(
                    f"{env_config.name} gives no pictures with render_mode='rgb_array' "
                    f"({one_line(error)})."
                ) from error
            self._closer = stack.pop_all()  # It closes the environment once, whoever asks.
        self.fps: float = self.metadata.get("render_fps") or 30
        self._policy = policy
        bare = replace(capped(config.env), kwargs={}, wrappers=(), restore=None, given=lambda: self)
        self._config = replace(config, env=bare)

    def film(
        self,
        episodes: int,
        show: Callable[[np.ndarray, list[GameResult]], bool],
        deterministic: bool,
    ) -> bool:
        """Plays games, and returns whether they all ended.

        `show` gets each picture and any game that ends with it, and returns False to stop.
        """

        def stop(step: VecStep, games: list[GameResult]) -> bool:
            *earlier, last = self._pictures
            return not (all(show(picture, []) for picture in earlier) and show(last, games))

        with closing(SerialPool(self._config)) as envs, using_threads(1):
            played = play_games(self._policy, envs, episodes, stop, deterministic=deterministic)
        return played is not None

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self._draw()  # A game's last pictures must be taken before the autoreset.
        _, _, terminated, _, _ = outcome
        if terminated and isinstance(game := self.unwrapped, Emulator):
            self._pictures += map(to_rgb, game.ending_pictures())
        return outcome

    def close(self) -> None:
        self._closer.close()

    def _draw(self) -> None:
        self._pictures = [to_rgb(self.env.render())]


def to_rgb(rendered: object) -> np.ndarray:
    """Returns a grey, RGB or RGBA picture as RGB bytes. Floats below 2 run from 0 to 1."""
    picture = np.asarray(rendered)
    if picture.ndim < 2 or picture.shape[2:] not in ((), (1,), (3,), (4,)) or not picture.size:
        raise ValueError("render() returned no picture")
    rgb = np.atleast_3d(picture)[..., :3]
    if rgb.dtype != np.uint8:
        rgb = np.nan_to_num(rgb.astype(np.float32))
        scale = 255 if rgb.max() < 2 else 1
        rgb = (rgb * scale).round().clip(0, 255).astype(np.uint8)
    return rgb.repeat(3, axis=2) if rgb.shape[2] == 1 else rgb.copy()


def _enlarged_size(picture: np.ndarray, min_side: int) -> tuple[int, int]:
    height, width = picture.shape[:2]
    factor = math.ceil(min_side / max(height, width // 2))  # A wide picture is enlarged less.
    return width * factor, height * factor


def _pixels(picture: np.ndarray, size: tuple[int, int]) -> bytes:
    """Every picture is shown at the first one's size, since some consoles change theirs."""
    return cv2.resize(picture, size, interpolation=cv2.INTER_NEAREST).tobytes()


class Video:
    """Streams RGB pictures through ffmpeg into an .mp4 or a .gif, which appears once it is whole.

    `imageio_ffmpeg.write_frames` would not do: it ignores ffmpeg's failure on a full disk.
    """

    def __init__(self, path: Path, fps: float) -> None:
        self._path = path
        self._fps = fps
        self._draft = path.with_name(f".{path.name}.partial").absolute()
        self._ffmpeg: Any = None
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115

    def show(self, picture: np.ndarray) -> bool:
        """Appends a picture. Returns False if ffmpeg has failed, and `close` then says why."""
        if self._ffmpeg is None:
            self._start_ffmpeg(picture)
        try:
            self._ffmpeg.stdin.write(_pixels(picture, self._size))
        except OSError:
            return False
        return True

    def close(self) -> None:
        with self._stderr, writing(self._path):
            if self._ffmpeg is None:
                return
            self._ffmpeg.communicate()
            if self._ffmpeg.returncode:
                self._draft.unlink(missing_ok=True)
                self._stderr.seek(0)
                reason = " ".join(self._stderr.read().decode(errors="replace").split())
                raise RunError(f"cannot write {self._path}: {reason}")
            self._draft.replace(self._path)

    def _start_ffmpeg(self, picture: np.ndarray) -> None:
        from imageio_ffmpeg import get_ffmpeg_exe

        suffix = self._path.suffix.lower()
        self._size = width, height = _enlarged_size(picture, MIN_SIDE[suffix])
        source = f"-v error -y -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -"
        rate = f"-r {MAX_GIF_FPS}" if suffix == ".gif" and self._fps > MAX_GIF_FPS else ""
        options = f"{source} {rate} {ENCODINGS[suffix]}".split()
        self._ffmpeg = subprocess.Popen(
            [get_ffmpeg_exe(), *options, f"file:{self._draft}"],
            stdin=subprocess.PIPE,
            stderr=self._stderr,
            # Ctrl-C must not reach ffmpeg, which has a file to finish. The flag is for Windows.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )


class Window:
    """Shows RGB pictures. Unlike `HumanRendering`, it enlarges them and the user can close it."""

    def __init__(self, title: str, fps: float) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        import pygame

        self._pygame = pygame
        self._fps = fps
        self._clock = pygame.time.Clock()
        with suppress(pygame.error):
            pygame.display.init()
        # Without a display, SDL falls back on drivers that show nothing.
        driver = pygame.display.get_driver() if pygame.display.get_init() else None
        if driver in (None, "offscreen", "dummy") and driver != os.getenv("SDL_VIDEODRIVER", ""):
            raise UsageError("there is no display for a window. Add --video FILE.mp4 or FILE.gif.")
        pygame.display.set_caption(title)

    def show(self, picture: np.ndarray) -> bool:
        """Draws a picture, and returns False once the user closes the window or presses Esc."""
        pygame = self._pygame
        screen = pygame.display.get_surface()
        if screen is None:
            screen = pygame.display.set_mode(_enlarged_size(picture, MIN_SIDE["window"]))
        size = screen.get_size()
        screen.blit(pygame.image.frombuffer(_pixels(picture, size), size, "RGB"), (0, 0))
        pygame.display.flip()
        self._clock.tick(self._fps)
        return not any(
            event.type == pygame.QUIT or getattr(event, "key", None) == pygame.K_ESCAPE
            for event in pygame.event.get()
        )

    def close(self) -> None:
        self._pygame.display.quit()
