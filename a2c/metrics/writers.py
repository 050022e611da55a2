"""Defines the writers, which receive each log row, and has those that print to the terminal."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from a2c.envs.actions import ActionFormat
from a2c.metrics.episodes import format_score
from a2c.runtime.terminal import log_info, progress_bar

Row = dict[str, Any]

MAX_STATS_IN_A_LINE = 10  # The log files hold all of a game's stats.
MAX_ACTION_CURVES = 128  # More curves than this would drown the rest of a dashboard.

# A policy that has solved its task can have a low entropy too. So the limit is very low, unless
# the policy also takes the same action in nearly every state.
MIN_ENTROPY = 1e-6
MIN_ENTROPY_WITH_ONE_ACTION = 1e-2
ONE_ACTION_SHARE = 0.99
MIN_STD = 1e-3
MIN_GAUSSIAN_ENTROPY = math.log(MIN_STD) + (1 + math.log(2 * math.pi)) / 2
LARGE_REWARD = 5.0
MAX_KL = 1.0  # PPO's KL divergence is usually about 0.01.


class Writer:
    """A destination for log rows."""

    def write(self, step: int, metrics: Row) -> None:
        """Receives the row that was logged after `step` agent steps."""
        raise NotImplementedError

    def close(self) -> None:
        """Releases whatever the writer holds open."""


class Listener(Protocol):
    """Receives log rows, finished games and evaluations, on behalf of the user's callbacks."""

    wants_games: bool

    def write(self, step: int, metrics: Row) -> None: ...
    def write_game(self, game: Row) -> None: ...
    def write_evaluation(self, row: Row) -> None: ...


def scalars(row: Row) -> dict[str, float]:
    """Returns the numbers of a row, under the names of their curves on a dashboard."""
    shares = row.get("action_shares", [])[:MAX_ACTION_CURVES]
    named = row | {f"actions/{action}": share for action, share in enumerate(shares)}
    return {name: float(value) for name, value in named.items() if isinstance(value, int | float)}


def evaluation_row(row: Row) -> Row:
    """Returns a row of evaluations.jsonl under the names that it has on a dashboard."""
    return {f"eval/{name}": value for name, value in row.items()}


class Console(Writer):
    """Prints the log line on stdout, and draws a progress bar on stderr.

    `extras` are further keys to show at the end of the line.
    """

    def __init__(
        self, first_step: int, last_step: int, extras: tuple[str, ...], *, with_bar: bool
    ) -> None:
        self.reader_left = False  # This becomes true if stdout is closed, as `| head` does.
        self._extras = extras
        self._bar = progress_bar(last_step, "steps", first_step, wanted=with_bar)

    def write(self, step: int, metrics: Row) -> None:
        try:
            self._bar.clear()
            print(self._line(metrics), flush=True)
            self._bar.update(step - self._bar.n)
            self._bar.refresh()
        except OSError:
            self.reader_left = True

    def close(self) -> None:
        with suppress(OSError):
            self._bar.close()

    def _line(self, row: Row) -> str:
        line = (
            f"Updates {row['update']}, num frames {row['frames']}, "
            f"mean clipped reward {row['mean_clipped_reward']:.5f}, "
            f"max clipped reward {row['max_clipped_reward']:.1f}, entropy {row['entropy']:.5f}, "
            f"value loss {row['value_loss']:.5f}, policy loss {row['policy_loss']:.5f}, "
            f"episodes {row['episodes']}, mean score {format_score(row['mean_score'], 1)}, "
            f"fps {row['fps']:.0f}"
        )
        for name in self._extras:
            line += f", {name.replace('_', ' ')} {format_score(row[name], 2)}"
        return line


class RunawayWarning(Writer):
    """Warns once if an update of PPO moves the policy far more than clipping should allow."""

    _has_warned = False

    def write(self, step: int, metrics: Row) -> None:
        if not self._has_warned and metrics.get("approx_kl", 0) > MAX_KL:
            self._has_warned = True
            log_info(
                f"Warning: PPO's KL divergence has run away, to {metrics['approx_kl']:.2g} at "
                f"update {metrics['update']}. Unless the score rises, lower --lr or --ppo-epoch."
            )


class CollapseWarning(Writer):
    """Warns once if the policy has stopped exploring, since it can then no longer learn.

    `largest_reward` returns the magnitude of the largest reward that the agent has learnt from.
    """

    _has_warned = False

    def __init__(self, actions: ActionFormat, largest_reward: Callable[[], float]) -> None:
        self._actions = actions
        self._largest_reward = largest_reward

    def write(self, step: int, metrics: Row) -> None:
        if self._has_warned or not self._has_collapsed(metrics):
            return
        self._has_warned = True
        cure = "a lower --lr or a higher --entropy-coef"
        reward = self._largest_reward()
        if reward >= LARGE_REWARD:
            cure = f"--normalize-rewards, since rewards reach {reward:.3g}, or else with {cure}"
        log_info(
            f"Warning: the policy has collapsed. Its entropy is {metrics['entropy']:.2g} at update "
            f"{metrics['update']}, so it has stopped exploring. Unless its score is already good, "
            f"start again with {cure}."
        )

    def _has_collapsed(self, row: Row) -> bool:
        actions = self._actions
        entropy: float = row["entropy"]
        if actions.reals:
            return entropy / actions.reals < MIN_GAUSSIAN_ENTROPY
        if max(actions.nvec) == 1:  # There is nothing to choose.
            return False
        dominant_actions = sum(share >= ONE_ACTION_SHARE for share in row["action_shares"])
        if dominant_actions == actions.width:
            return entropy < MIN_ENTROPY_WITH_ONE_ACTION
        return entropy < MIN_ENTROPY
