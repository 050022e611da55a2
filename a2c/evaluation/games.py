"""Plays whole games with a policy, on seeds that training never uses, and scores them.

`play_games` is how `eval`, `play`, the targets, the closing evaluation and the model card all play.
"""

import json
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import repeat
from math import sqrt
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from a2c.envs.config import EnvConfig
from a2c.envs.expert import Expert
from a2c.envs.make import family_name
from a2c.envs.nesting import to_arrays
from a2c.envs.vector.interface import (
    FIRST_EVALUATION_GAME,
    EvaluationGame,
    ResumePoint,
    VecEnv,
    VecEnvConfig,
    VecStep,
)
from a2c.envs.wrappers import inner_attribute
from a2c.evaluation.policy import InferencePolicy
from a2c.metrics.episodes import format_score, mean_of_known, metric_name, stat_labels
from a2c.rollouts.stats import GameResult, GameResults
from a2c.runtime.seeding import Stream, seed_of
from a2c.runtime.terminal import CountingBar
from a2c.settings.config import DEFAULTS, Config
from a2c.settings.recipes import recipe_for
from a2c.settings.values import flag_of

# Games are seeded in blocks of this many, and one block at most is played at once.
BLOCK = 32
# Half an hour of an emulated game.
DEFAULT_CAP = 27_000


@dataclass(frozen=True)
class Evaluation:
    """The games of one evaluation. `str` gives a one-line summary."""

    games: list[GameResult]
    stat_names: tuple[str, ...]

    @property
    def mean(self) -> float:
        return float(np.mean([game.score for game in self.games]))

    def stat_means(self) -> dict[str, float | None]:
        """Returns the mean of each number that the games reported, under its log key."""
        return {
            metric_name(label): mean_of_known(game.stats[column] for game in self.games)
            for column, label in enumerate(stat_labels(self.stat_names))
        }

    def to_plain(self) -> dict[str, Any]:
        """Returns what `eval --json` prints."""
        scores = np.array([game.score for game in self.games])
        mean, count = self.mean, len(scores)
        interval = None
        if count > 1:
            from scipy.special import stdtrit  # Slow to import, and most runs never need it.

            margin = float(stdtrit(count - 1, 0.975) * scores.std(ddof=1) / sqrt(count))
            interval = [mean - margin, mean + margin]
        return {
            "scores": scores.tolist(),
            "mean": mean,
            # Rounding in the mean would give equal scores a spread.
            "std": scores.std().item() if np.ptp(scores) else 0.0,
            "interval": interval,
            "lengths": [game.length for game in self.games],
            "cut_off": sum(game.truncated for game in self.games),
            **self.stat_means(),
        }

    def __str__(self) -> str:
        plain, count = self.to_plain(), len(self.games)
        text = f"mean score {format_score(self.mean, 2)}, std {format_score(plain['std'], 2)}"
        if plain["interval"]:
            low, high = (format_score(bound, 2) for bound in plain["interval"])
            text += f", 95% interval of the mean {low} to {high}"
        for name, mean in self.stat_means().items():
            text += f", {name.replace('_', ' ')} {format_score(mean, 2)}"
        text += f", over {count} game{'s' * (count > 1)}"
        lengths = [game.length for game in self.games if game.truncated]
        if lengths:
            text += f", {len(lengths)} of them cut off at the cap of {max(lengths):,} steps"
        return text


@dataclass(frozen=True)
class Score:
    """An evaluation, with the settings of the environment that it was played in."""

    evaluation: Evaluation
    config: Config

    def to_plain(self) -> dict[str, Any]:
        """Returns what `eval --json` prints."""
        return self.evaluation.to_plain() | {
            "env_name": self.config.env_name,
            "env_kwargs": dict(self.config.env_kwargs),
            "env_wrapper": list(map(str, self.config.env_wrapper)),
            **({"stages": list(self.config.stages)} if self.config.stages else {}),
            **self._noise(),
        }

    def __str__(self) -> str:
        config = self.config
        kwargs = f" {json.dumps(config.env_kwargs)}" if config.env_kwargs else ""
        wrappers = "".join(f" in {wrapper}" for wrapper in config.env_wrapper)
        stages = f" on {','.join(config.stages)}" if config.stages else ""
        noise = "".join(f" {flag_of(name)} {value:g}" for name, value in self._noise().items())
        return f"{config.env_name}{stages}{kwargs}{noise}{wrappers}: {self.evaluation}"

    def _noise(self) -> dict[str, Any]:
        """Returns the settings for noise that are other than the id alone would give."""
        usual = DEFAULTS | recipe_for([family_name(self.config.env_name)])
        noise = {name: getattr(self.config, name) for name in ("sticky_actions", "noop_max")}
        return {name: value for name, value in noise.items() if value != usual[name]}


def capped(config: EnvConfig) -> EnvConfig:
    """Returns `config` with a step limit if it has none, so that a stuck policy's game ends."""
    registered = config.registration.max_episode_steps if config.registration else None
    if config.max_episode_length or registered:
        return config
    return replace(config, max_episode_length=DEFAULT_CAP)


def for_evaluation(config: VecEnvConfig, episodes: int, at_once: int | None = None) -> VecEnvConfig:
    """Describes new environments in which `episodes` games are to be played, from the start."""
    env, rows = replace(capped(config.env), runner=None), rows_to_use(config, at_once)
    return replace(config, env=env, size=rows if env.is_vector else min(episodes, rows))


def rows_to_use(config: VecEnvConfig, at_once: int | None) -> int:
    """Returns how many environments an evaluation plays in, where the user has asked for `at_once`.

    Copies of a user's environment may all begin with the same game, or may not be able to coexist.
    So it plays its games one after another, unless it is a vector, which plays in its rows.
    """
    if config.env.is_vector:
        return int(inner_attribute(config.env.given, "num_envs"))
    return at_once or (BLOCK if config.env.family else 1)


def play_games(
    policy: InferencePolicy | Expert,
    envs: VecEnv,
    episodes: int,
    after_step: Callable[[VecStep, list[GameResult]], bool],
    *,
    deterministic: bool = False,
    first_game: int = 0,
    at_once: int | None = None,
) -> Evaluation | None:
    """Plays `episodes` games in at most `at_once` rows of `envs`.

    `after_step` gets each step with the games that it finished, and returns True to stop. The
    result is then None, since the first games to end are no fair sample. For the same reason, each
    row has its share of the games from the start. Games are numbered from `first_game`, and a
    game's number fixes its seed.
    """
    games: list[GameResult] = []
    with envs.evaluating():
        while len(games) < episodes:
            wave = _next_wave(envs, len(games), episodes, at_once)
            turns = []
            for step, finished in _play_wave(policy, envs, wave, first_game, deterministic):
                if after_step(step, [game for _, game in finished]):
                    return None
                turns += finished
            # Each row's first game comes first, and then each row's second.
            games += [game for _, game in sorted(turns, key=itemgetter(0))]
    return Evaluation(games, envs.config.spaces.game_stats)


@contextmanager
def showing_progress(
    episodes: int, should_stop: Callable[[], bool]
) -> Iterator[Callable[[VecStep, list[GameResult]], bool]]:
    """Gives an `after_step` for `play_games`, which moves a progress bar and asks `should_stop`."""
    with CountingBar(episodes, "games") as bar:

        def after_step(step: VecStep, finished: list[GameResult]) -> bool:
            bar.advance(len(finished))
            return should_stop()

        yield after_step


class _Wave(NamedTuple):
    """Games that begin together. They are a part of one block, whose games share their noise."""

    block_start: int  # How many games came before the block.
    block_size: int
    first: int  # The place of row 0's game in the block.
    shares: np.ndarray  # How many games each row plays.


def _next_wave(envs: VecEnv, played: int, episodes: int, at_once: int | None) -> _Wave:
    size, left = envs.num_envs, episodes - played
    if envs.config.env.is_vector:  # It goes on to each next game by itself.
        return _Wave(played, size, 0, np.bincount(np.arange(left) % size, minlength=size))
    # A game's seed and noise follow from its place in its block, whichever row plays it.
    first = played % BLOCK
    block_size = min(BLOCK, first + left)
    rows = min(at_once or size, size, block_size - first)
    return _Wave(played - first, block_size, first, np.ones(rows, int))


def _play_wave(
    policy: InferencePolicy | Expert,
    envs: VecEnv,
    wave: _Wave,
    first_game: int,
    deterministic: bool,
) -> Iterator[tuple[VecStep, list[tuple[int, GameResult]]]]:
    """Yields each step, with the games that it finished and their turns in their rows."""
    count, number = len(wave.shares), first_game + wave.block_start
    limit = capped(envs.config.env).max_episode_length
    layers = () if isinstance(policy, Expert) else policy.wrapper_state.layers
    points: list[ResumePoint | None] = [None] * envs.num_envs
    for row in range(count):
        evaluation = EvaluationGame(wave.first + row, limit)
        points[row] = ResumePoint(FIRST_EVALUATION_GAME + number, None, layers, evaluation)

    step, rows, turns = envs.start(points), slice(count), np.zeros(count, int)
    actions = np.zeros(tuple(step.actions.shape), envs.config.spaces.actions.dtype)
    if isinstance(policy, Expert):
        choices = (policy.act(envs, range(count)) for _ in repeat(None))
    else:
        choices = _actions_of(policy, envs, wave, number, deterministic)
    step.idle[:] = True
    step.idle[rows] = wave.shares == 0
    while np.count_nonzero(step.idle) < envs.num_envs:
        actions[rows] = next(choices)
        envs.step(actions)
        finished = []
        over = (step.game_over & ~step.idle).nonzero()[0]
        for row, game in zip(
            over.tolist(), GameResults.of(step, over) if len(over) else (), strict=True
        ):
            finished.append((turns[row], game))
            turns[row] += 1
            # A game that was cut off needs a reset before another can follow.
            step.idle[row] = turns[row] == wave.shares[row] or game.length == limit
        yield step, finished


def _actions_of(
    policy: InferencePolicy, envs: VecEnv, wave: _Wave, number: int, deterministic: bool
) -> Generator[np.ndarray, None, None]:
    """Yields the policy's actions for each step of a wave, whose block has this `number`."""
    key = (number,) if number else ()
    policy.generator.manual_seed(seed_of(envs.config.seed, Stream.EVALUATION, *key))
    count, step = len(wave.shares), envs.out
    rows, places = slice(count), slice(wave.first, wave.first + count)
    stacks, core_state = None, policy.model.initial_state(count)
    starts = policy.tensor(np.ones(count, bool))
    while True:
        stacks = policy.stack(stacks, to_arrays(step.observations[rows]), starts)
        noise = None if deterministic else policy.noise(wave.block_size)[places]
        masks = to_arrays(step.action_masks[rows])
        actions, core_state = policy.act(stacks, core_state, starts, masks, noise)
        yield actions
        starts = policy.tensor((step.terminated | step.truncated | step.autoreset)[rows])
