"""Area averaging of a grey screen, several times as fast as OpenCV's at uneven ratios."""

from math import gcd

import numpy as np


class Shrinker:
    """Each output pixel is the mean of the part of the screen that it covers, rounded.

    Along each axis the pattern of overlaps repeats, so the work is two small matrix products.
    The overlaps are whole numbers, so the sums are exact, and the same on every processor.
    """

    def __init__(self, screen_shape: tuple[int, ...], side: int) -> None:
        height, width = screen_shape
        self._down, self._across = _overlaps(height, side), _overlaps(width, side).T.copy()
        self._area = np.float32(self._down[0].sum() * self._across[:, 0].sum())
        self._side, self._width = side, width

    def __call__(self, screen: np.ndarray) -> np.ndarray:
        bands = screen.astype(np.float32).reshape(-1, self._down.shape[1], self._width)
        # Band by band, so that no product is large enough for BLAS to start threads.
        sums = (self._down @ bands).reshape(len(bands), -1, len(self._across)) @ self._across
        sums /= self._area
        frame: np.ndarray = np.rint(sums, out=sums).astype(np.uint8)
        return frame.reshape(self._side, self._side)


def _overlaps(inputs: int, outputs: int) -> np.ndarray:
    """[outputs, inputs] of one repeat: the length that each pair of pixels shares."""
    repeats = gcd(inputs, outputs)
    inputs, outputs = inputs // repeats, outputs // repeats
    out, into = np.ogrid[:outputs, :inputs]
    shared = np.minimum((out + 1) * inputs, (into + 1) * outputs)
    shared -= np.maximum(out * inputs, into * outputs)
    overlaps: np.ndarray = shared.clip(0).astype(np.float32)
    return overlaps
