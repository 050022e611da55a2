"""The preprocessing that all emulators share: frame skipping, noise, and shrinking the screen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import gcd

import cv2
import gymnasium as gym
import numpy as np

from .errors import EnvSetupError
from .observations import resample

FRAME_SKIP = 4
# What every emulated environment tells Gymnasium about its pictures.
RENDER_METADATA = {"render_modes": ["rgb_array"], "render_fps": 60 // FRAME_SKIP}
MAX_NOOPS = 10_000
MAX_MULTIPLICATIONS = 2**18  # OpenBLAS uses threads for a larger matrix product.


@dataclass(frozen=True)
class Noise:
    """No-op starts (Mnih et al. 2015) and sticky actions (Machado et al. 2018).

    They keep an agent from memorising a deterministic game. Both are drawn from the game's own
    generator, so a resume can rebuild the game from its seed.
    """

    noop_max: int
    repeat_action_probability: float

    def __post_init__(self) -> None:
        if not (isinstance(self.noop_max, int) and 0 <= self.noop_max <= MAX_NOOPS):
            raise EnvSetupError(f"noop_max must be a whole number from 0 to {MAX_NOOPS:,}.")
        probability = self.repeat_action_probability
        if not (isinstance(probability, int | float) and 0 <= probability <= 1):
            raise EnvSetupError("repeat_action_probability must be from 0 to 1.")

    def noops(self, generator: np.random.Generator) -> int:
        """Returns the number of frames without a button that a game is to begin with."""
        return int(generator.integers(1, self.noop_max + 1)) if self.noop_max else 0

    def sticks(self, generator: np.random.Generator) -> bool:
        """Returns whether this frame keeps the last frame's buttons, in place of the agent's."""
        probability = self.repeat_action_probability
        return probability > 0 and generator.random() < probability


class WarpFrame:
    """Shrinks screens to a square, in grey unless `colour` is set (Mnih et al. 2015)."""

    def __init__(self, side: int, colour: bool) -> None:
        self._size = (side, side)
        self._colour = colour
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

    OpenCV's area filter gives the same image but for some ties, and is slower.
    """

    def __init__(self, screen_shape: tuple[int, ...], size: tuple[int, ...]) -> None:
        height, self._width = screen_shape
        self._shape = (*size, 1)
        self._down = _overlaps(height, size[0])
        self._across = _overlaps(self._width, size[1]).T.copy()
        self._area = np.float32(self._down[0].sum() * self._across[:, 0].sum())
        # The second product is split into the fewest equal shares that are too small for threads.
        rows = size[0] * self._width // len(self._across)
        counts = (count for count in range(1, rows) if rows % count == 0)
        small = (n for n in counts if rows // n * self._across.size < MAX_MULTIPLICATIONS)
        self._num_products = next(small, rows)

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        bands = screen.astype(np.float32).reshape(-1, self._down.shape[1], self._width)
        rows = (self._down @ bands).reshape(self._num_products, -1, len(self._across))
        sums = rows @ self._across
        sums /= self._area
        image: np.ndarray = np.rint(sums, out=sums).astype(np.uint8)
        return image.reshape(self._shape)


_shrinker = cache(_Shrinker)  # Some consoles change their resolution in mid-game.


def _overlaps(inputs: int, outputs: int) -> np.ndarray:
    """Returns [outputs, inputs] for one repeat: the length that each pair of pixels shares."""
    repeats = gcd(inputs, outputs)
    inputs, outputs = inputs // repeats, outputs // repeats
    output_pixel, input_pixel = np.ogrid[:outputs, :inputs]
    ends = np.minimum((output_pixel + 1) * inputs, (input_pixel + 1) * outputs)
    starts = np.maximum(output_pixel * inputs, input_pixel * outputs)
    overlaps: np.ndarray = (ends - starts).clip(0).astype(np.float32)
    return overlaps
