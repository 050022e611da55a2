"""Turns an emulator's screen into the small square image that an agent sees."""

from collections.abc import Sequence
from functools import cache
from math import gcd

import cv2
import gymnasium as gym
import numpy as np

from .observations import resample

FRAME_SKIP = 4
# What every emulated environment tells Gymnasium about its pictures.
RENDER_METADATA = {"render_modes": ["rgb_array"], "render_fps": 60 // FRAME_SKIP}
MOST_PRODUCTS = 2**18  # Above this many multiplications, OpenBLAS uses threads.


class WarpFrame:
    """Shrinks screens to a square, in grey unless `colour` is set (Mnih et al. 2015)."""

    def __init__(self, side: int, colour: bool) -> None:
        self._size, self._colour = (side, side), colour
        self.space = gym.spaces.Box(0, 255, (side, side, 3 if colour else 1), np.uint8)

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        """Turns an RGB screen [H, W, 3], or a grey one [H, W], into a member of `space`."""
        if self._colour:
            return resample(screen, self._size)
        if screen.ndim == 3:
            screen = cv2.cvtColor(screen, cv2.COLOR_RGB2GRAY)
        return _shrinker(screen.shape, self._size)(screen)


def part_of(picture: np.ndarray, seen_part: Sequence[float]) -> np.ndarray:
    """Returns the rows of a whole screen, of any size, between two fractions of its height."""
    top, bottom = (round(share * len(picture)) for share in seen_part)
    return picture[top : max(top + 1, bottom)]


class _Shrinker:
    """Makes each output pixel the mean of the part of a grey screen that it covers, rounded.

    Along each axis the pattern of overlaps repeats, so the work is two small matrix products.
    The overlaps are whole numbers, so the sums are exact, and ties round to the even level.

    OpenCV's area filter is slower, and rounds some ties the other way. A resume compares frames
    bit for bit, so changing to it would cost saved runs their games.
    """

    def __init__(self, screen_shape: tuple[int, ...], size: tuple[int, ...]) -> None:
        height, width = screen_shape
        self._down, self._across = _overlaps(height, size[0]), _overlaps(width, size[1]).T.copy()
        self._area = np.float32(self._down[0].sum() * self._across[:, 0].sum())
        self._shape, self._width = (*size, 1), width
        # As few products as there can be, each too small for BLAS to start threads.
        rows = size[0] * width // len(self._across)
        fits = (n for n in range(1, rows + 1) if rows // n * self._across.size < MOST_PRODUCTS)
        self._parts = next((n for n in fits if rows % n == 0), rows)

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        bands = screen.astype(np.float32).reshape(-1, self._down.shape[1], self._width)
        sums = (self._down @ bands).reshape(self._parts, -1, len(self._across)) @ self._across
        sums /= self._area
        image: np.ndarray = np.rint(sums, out=sums).astype(np.uint8)
        return image.reshape(self._shape)


_shrinker = cache(_Shrinker)  # Some consoles change their resolution in mid-game.


def _overlaps(inputs: int, outputs: int) -> np.ndarray:
    """Returns [outputs, inputs] for one repeat: the length that each pair of pixels shares."""
    repeats = gcd(inputs, outputs)
    inputs, outputs = inputs // repeats, outputs // repeats
    out, into = np.ogrid[:outputs, :inputs]
    shared = np.minimum((out + 1) * inputs, (into + 1) * outputs)
    shared -= np.maximum(out * inputs, into * outputs)
    overlaps: np.ndarray = shared.clip(0).astype(np.float32)
    return overlaps
