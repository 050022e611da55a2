"""Shows rendered pictures one at a time, in a video file or in a window."""

import math
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from a2c.errors import RunError, UsageError
from a2c.runs.atomic import writing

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


def is_picture(rendered: object) -> bool:
    """Returns whether this is an array of shape [height, width] or [height, width, 1, 3 or 4]."""
    array = np.asarray(rendered)
    has_shape = array.ndim >= 2 and array.shape[2:] in ((), (1,), (3,), (4,))
    return has_shape and array.size > 0 and array.dtype.kind in "biuf"


class _Canvas:
    """Turns pictures into RGB bytes of one size, since some consoles change size in mid-game."""

    def __init__(self, min_side: int) -> None:
        self._min_side = min_side
        self._white = 1  # Floats are taken to run from 0 to 1, until a larger value appears.
        self.size = (0, 0)

    def fit(self, picture: np.ndarray) -> bytes:
        """Returns the picture's RGB bytes, at the size that the first picture decided."""
        if self.size == (0, 0):
            height, width = picture.shape[:2]
            side = max(height, width // 2)  # A wide, flat picture is enlarged less.
            factor = math.ceil(self._min_side / side)
            self.size = (width * factor, height * factor)
        rgb = np.atleast_3d(picture)[..., :3]
        if rgb.dtype != np.uint8:
            rgb = np.nan_to_num(rgb.astype(np.float32))
            if rgb.max() >= 2:
                self._white = 255
            rgb = (rgb * (255 / self._white)).round().clip(0, 255).astype(np.uint8)
        if rgb.shape[2] == 1:
            rgb = rgb.repeat(3, axis=2)
        return cv2.resize(rgb, self.size, interpolation=cv2.INTER_NEAREST).tobytes()


class Video:
    """Streams pictures through ffmpeg into an .mp4 or a .gif, which appears once it is whole.

    `imageio_ffmpeg.write_frames` would not do. It ignores ffmpeg's exit status, so a video that a
    full disk had cut short would pass for a whole one.
    """

    def __init__(self, path: Path, fps: float) -> None:
        self._path = path
        self._fps = fps
        self._suffix = path.suffix.lower()
        self._draft = path.with_name(f".{path.name}.partial").absolute()
        self._canvas = _Canvas(MIN_SIDE[self._suffix])
        self._ffmpeg: subprocess.Popen[bytes] | None = None
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115

    def show(self, picture: np.ndarray) -> bool:
        """Appends a picture, and returns False if ffmpeg has failed."""
        pixels = self._canvas.fit(picture)
        if self._ffmpeg is None:
            self._ffmpeg = self._start_ffmpeg()
        assert self._ffmpeg.stdin is not None
        try:
            self._ffmpeg.stdin.write(pixels)
        except OSError:  # `close` raises an error with the reason.
            return False
        return True

    def close(self) -> None:
        """Finishes the file, or raises a `RunError` with ffmpeg's message."""
        with self._stderr, writing(self._path):
            if self._ffmpeg is None:
                return
            self._ffmpeg.communicate()
            if self._ffmpeg.returncode == 0:
                self._draft.replace(self._path)
                return
            with suppress(OSError):
                self._draft.unlink()
            self._stderr.seek(0)
            reason = " ".join(self._stderr.read().decode(errors="replace").split())
            raise RunError(f"cannot write {self._path}: {reason}")

    def _start_ffmpeg(self) -> "subprocess.Popen[bytes]":
        from imageio_ffmpeg import get_ffmpeg_exe

        width, height = self._canvas.size
        source = f"-v error -y -f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {self._fps} -i -"
        rate = f"-r {MAX_GIF_FPS}" if self._suffix == ".gif" and self._fps > MAX_GIF_FPS else ""
        options = f"{source} {rate} {ENCODINGS[self._suffix]}".split()
        return subprocess.Popen(
            [get_ffmpeg_exe(), *options, f"file:{self._draft}"],
            stdin=subprocess.PIPE,
            stderr=self._stderr,
            start_new_session=True,  # Ctrl-C must not reach ffmpeg, which has a file to finish.
        )


class Window:
    """Shows pictures in a pygame window, at no more than `fps` a second.

    Unlike Gymnasium's `HumanRendering`, it enlarges small screens, and the user can close it.
    """

    def __init__(self, title: str, fps: float) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        import pygame

        self._pygame = pygame
        self._fps = fps
        self._clock = pygame.time.Clock()
        self._canvas = _Canvas(MIN_SIDE["window"])
        with suppress(pygame.error):
            pygame.display.init()
        # Without a display, SDL falls back on drivers that show nothing.
        driver = pygame.display.get_driver() if pygame.display.get_init() else None
        was_chosen = driver == os.getenv("SDL_VIDEODRIVER", "")
        if driver in (None, "offscreen", "dummy") and not was_chosen:
            raise UsageError("there is no display for a window. Add --video FILE.mp4 or FILE.gif.")
        pygame.display.set_caption(title)

    def show(self, picture: np.ndarray) -> bool:
        """Draws a picture, and returns False once the user closes the window or presses Esc."""
        pygame = self._pygame
        pixels = self._canvas.fit(picture)
        image = pygame.image.frombuffer(pixels, self._canvas.size, "RGB")
        screen = pygame.display.get_surface() or pygame.display.set_mode(self._canvas.size)
        screen.blit(image, (0, 0))
        pygame.display.flip()
        self._clock.tick(self._fps)
        return not any(
            event.type == pygame.QUIT or getattr(event, "key", None) == pygame.K_ESCAPE
            for event in pygame.event.get()
        )

    def close(self) -> None:
        """Closes the window."""
        self._pygame.display.quit()
