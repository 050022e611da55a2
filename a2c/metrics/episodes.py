"""Tracks the scores and stats of whole games, the rewards of episodes, and each action's share."""

from collections import deque
from collections.abc import Iterable
from math import fsum, isfinite, nan
from typing import Any

import numpy as np

from a2c.envs.actions import ActionMapper
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.game_stats import MISSING
from a2c.rollouts.stats import RolloutStats

# A stat is a number that a game reports at its end. A stat with one of these names would replace
# one of the trainer's own columns or log keys.
RESERVED_NAMES = {"score", "value", "clipped_reward", "r", "l", "t", "index"}


def stat_labels(names: Iterable[str]) -> tuple[str, ...]:
    """Returns a label for each stat: its name, made printable and distinct from all others."""
    labels: list[str] = []
    for name in names:
        label = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(name))
        while label in RESERVED_NAMES or label in labels:
            label = f"info_{label}"
        labels.append(label)
    return tuple(labels)


def metric_name(label: str) -> str:
    """Returns the log key for the mean of a stat."""
    name, slash, suffix = label.partition("/")
    return f"flag_rate{slash}{suffix}" if name == "flag" else f"mean_{label}"


def mean_of_known(values: Iterable[float]) -> float | None:
    """Returns the mean over the games that reported a number, or None if none did.

    A stat whose values are all 0 or 1 is a flag, and a game that lacks a flag counts as 0.
    """
    values = list(values)
    known = [value for value in values if isfinite(value)]
    if not known:
        return None
    is_flag = set(known) <= {0, 1}
    unset_flags = values.count(MISSING) if is_flag else 0
    return fsum(known) / (len(known) + unset_flags)


def format_score(value: float | None, decimals: int) -> str:
    """Returns a score as text. A score that is too small for `decimals` keeps three digits."""
    if value is None:
        return "n/a"
    if 0 < abs(value) < 10 ** (1 - decimals):
        return np.format_float_positional(value, precision=3, fractional=False, trim="0")
    return f"{value:.{decimals}f}"


def saved_mean_score(state: dict[str, Any]) -> float | None:
    """Returns the mean score that an `EpisodeTracker` had when it gave this `state_dict`."""
    return mean_of_known(game["score"] for game in state["window"])


class EpisodeTracker:
    """Follows all ranks' environments, and keeps the last `window` games for the mean score."""

    def __init__(
        self, spaces: EnvSpaces, num_envs: int, window: int, action_scale: str = "bounds"
    ) -> None:
        self.games_played = 0
        self.largest_reward = 0.0  # The largest magnitude since the program started.
        self._stat_names = stat_labels(spaces.game_stats)
        self._window_size = window
        self._window: deque[dict[str, float]] = deque(maxlen=window)
        self._running_rewards = np.zeros(num_envs)
        # The reward of each environment's last whole episode, which is valid where `_has_ended`.
        self._latest_rewards = np.zeros(num_envs)
        self._has_ended = np.zeros(num_envs, bool)
        nvec = spaces.actions.nvec
        self._action_offsets = np.cumsum([0, *nvec[:-1]])
        self._action_counts = np.zeros(sum(nvec), np.int64)
        self._limits = ActionMapper(spaces.action_space, action_scale).limits
        self._clipped_count = 0  # The numbers of continuous actions that were out of bounds.
        self._continuous_count = 0

    def add(self, stats: RolloutStats) -> None:
        start = 0
        for t in np.flatnonzero(stats.ended.any(1)).tolist():
            self._running_rewards += stats.rewards[start : t + 1].sum(0)
            rows, start = stats.ended[t].nonzero()[0], t + 1
            self._latest_rewards[rows] = self._running_rewards[rows]
            self._running_rewards[rows] = 0
            self._has_ended[rows] = True
        self._running_rewards += stats.rewards[start:].sum(0)
        self.largest_reward = max(self.largest_reward, np.abs(stats.rewards).max())

        games, newest = stats.games, slice(-self._window_size, None)
        self.games_played += len(games)
        for score, values in zip(games.scores[newest], games.stats[newest], strict=True):
            named = dict(zip(self._stat_names, values, strict=True))
            self._window.append({"score": score, **named})

        # In the actions [T, N, A], the discrete choices precede the continuous part.
        if len(self._action_counts):
            choices = stats.actions[..., : len(self._action_offsets)].astype(np.int64, copy=False)
            indices = (choices + self._action_offsets).ravel()
            self._action_counts += np.bincount(indices, minlength=len(self._action_counts))
        if self._limits.size:
            low, high = self._limits
            continuous = stats.actions[..., -len(low) :]
            self._clipped_count += int(np.count_nonzero((continuous < low) | (continuous > high)))
            self._continuous_count += continuous.size

    def mean(self, name: str = "score") -> float | None:
        """Returns the mean of `name` over the window of games, or None before the first game."""
        return mean_of_known(game.get(name, nan) for game in self._window)

    def scores(self) -> list[float]:
        return [game["score"] for game in self._window if isfinite(game["score"])]

    def reaches(self, target: float | None, name: str = "score") -> bool:
        """Returns whether the window is full, and its mean is at least `target`."""
        if target is None or len(self._window) != self._window_size:
            return False
        return (self.mean(name) or 0.0) >= target

    def metrics(self) -> dict[str, Any]:
        latest = self._latest_rewards[self._has_ended].tolist() or [0.0]
        return {
            "episodes": self.games_played,
            "mean_score": self.mean(),
            "mean_clipped_reward": fsum(latest) / len(latest),
            "max_clipped_reward": max(latest),
            **{metric_name(name): self.mean(name) for name in self._stat_names},
        }

    def take_action_shares(self) -> dict[str, Any]:
        """Returns how often each action was taken, or was clipped, since the last call."""
        steps = self._action_counts.sum() / len(self._action_offsets)
        shares = {"action_shares": (self._action_counts / max(steps, 1)).tolist()}
        if self._limits.size:
            shares["clipped_action_share"] = self._clipped_count / max(self._continuous_count, 1)
        self._action_counts[:] = 0
        self._clipped_count = self._continuous_count = 0
        return shares

    def state_dict(self) -> dict[str, Any]:
        from torch import tensor  # The command imports this module before it starts its workers.

        return {
            "games_played": self.games_played,
            "window": list(self._window),
            "running_rewards": tensor(self._running_rewards),
            "latest_rewards": tensor(self._latest_rewards),
            "has_ended": tensor(self._has_ended),
            "action_counts": self._action_counts.tolist(),
            "clipped_actions": [self._clipped_count, self._continuous_count],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.games_played = state["games_played"]
        self._window.extend(state["window"])
        self._action_counts[:] = state["action_counts"]
        self._clipped_count, self._continuous_count = map(int, state["clipped_actions"])
        # A resume with another --num-processes starts fresh episodes.
        if len(state["running_rewards"]) == len(self._running_rewards):
            self._running_rewards[:] = state["running_rewards"]
            self._latest_rewards[:] = state["latest_rewards"]
            self._has_ended[:] = state["has_ended"]

    def forget_running_episodes(self) -> None:
        """Drops each environment's reward so far, for a resume that starts fresh episodes."""
        self._running_rewards[:] = 0
        self._has_ended[:] = False
