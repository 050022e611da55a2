"""Confidence intervals across seeds, and the interquartile mean across games.

The interquartile mean follows Agarwal et al. 2021, "Deep Reinforcement Learning at the Edge of the
Statistical Precipice".
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

CONFIDENCE = 0.95
RESAMPLES = 10_000


def t_margin(scores: ArrayLike) -> np.ndarray:
    """Returns the half-width of the 95% Student's t interval of the mean over seeds.

    `scores` has shape [seeds, ...], with NaN for a missing score. The result has shape [...], and
    is NaN where there are fewer than two scores.
    """
    present = np.ma.masked_invalid(np.asarray(scores, float))
    count = present.count(axis=0)
    squares = np.ma.filled((present.anom(axis=0) ** 2).sum(axis=0), np.nan)
    degrees = np.where(count > 1, count - 1, np.nan)
    quantile = stats.t.ppf((1 + CONFIDENCE) / 2, degrees)
    return np.asarray(quantile * np.sqrt(squares / degrees / count))


def mean_interval(scores: Sequence[float]) -> list[float] | None:
    """Returns the 95% t interval of the mean, or None for fewer than two scores."""
    if len(scores) < 2:
        return None
    mean, margin = float(np.mean(scores)), t_margin(scores).item()
    return [mean - margin, mean + margin]


def interquartile_mean(*games: ArrayLike, axis: int = -1) -> np.ndarray:
    """Returns the mean of the middle half of all runs' scores. Each game has shape [seeds]."""
    pooled = np.concatenate([np.asarray(scores, float) for scores in games], axis=axis)
    return np.asarray(stats.trim_mean(pooled, 0.25, axis=axis))


def interquartile_mean_interval(games: Sequence[Sequence[float]]) -> list[float] | None:
    """Returns the 95% percentile interval of the interquartile mean, by a stratified bootstrap.

    Each game's seeds are resampled on their own, so the interval is about the seeds and not about
    the choice of games. It is None unless every game has two scores or more.
    """
    if min(map(len, games)) < 2:
        return None
    result = stats.bootstrap(
        games,
        interquartile_mean,
        n_resamples=RESAMPLES,
        batch=1000,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),  # The same runs always give the same table.
    )
    return [float(end) for end in result.confidence_interval]
