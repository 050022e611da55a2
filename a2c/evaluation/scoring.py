"""Scores a policy on whole games, with seeds that training never uses."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import sqrt
from operator import itemgetter
from typing import Any

import numpy as np

from a2c.envs.families import emulator_family
from a2c.envs.mario.ids import MarioId
from a2c.envs.runner import FIRST_EVALUATION_GAME, EvaluationGame, ResumePoint
from a2c.envs.spec import EnvSpec, inner_attribute
from a2c.envs.vector.protocol import ResumePoints, VecEnvSpec, VectorEnv
from a2c.envs.vector.step import VecStep
from a2c.evaluation.policy import InferencePolicy
from a2c.metrics.episodes import format_score, mean_of_known, metric_name, stat_labels
from a2c.rollouts.stats import GameResult, finished_game
from a2c.runtime.seeding import Stream, seed_of
from a2c.runtime.terminal import progress_bar
from a2c.settings.config import SETTINGS, Config
from a2c.settings.presets import FAMILY_DEFAULTS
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
        if interval := plain["interval"]:
            low, high = (format_score(bound, 2) for bound in interval)
            text += f", 95% interval of the mean {low} to {high}"
        for name, mean in self.stat_means().items():
            text += f", {name.replace('_', ' ')} {format_score(mean, 2)}"
        text += f", over {count} game{'s' * (count > 1)}"
        if lengths := [game.length for game in self.games if game.truncated]:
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
        family = FAMILY_DEFAULTS["mario"] if MarioId.parse(self.config.env_name) else {}
        return {
            name: value
            for name in ("sticky_actions", "noop_max")
            if (value := getattr(self.config, name)) != family.get(name, SETTINGS[name].default)
        }


def capped(spec: EnvSpec) -> EnvSpec:
    """Returns `spec` with a step limit if it has none, so that a stuck policy's game ends."""
    if spec.max_episode_length or (spec.registration and spec.registration.max_episode_steps):
        return spec
    return replace(spec, max_episode_length=DEFAULT_CAP)


def evaluation_spec(vec_spec: VecEnvSpec, episodes: int, at_once: int | None = None) -> VecEnvSpec:
    """Describes new environments in which `episodes` games are to be played, from the start."""
    spec = replace(capped(vec_spec.spec), runner=None)
    rows = rows_to_use(vec_spec, at_once)
    return replace(vec_spec, spec=spec, size=rows if spec.is_vector else min(episodes, rows))


def rows_to_use(vec_spec: VecEnvSpec, at_once: int | None) -> int:
    """Returns how many environments an evaluation plays in, where the user has asked for `at_once`.

    Copies of a user's environment may all begin with the same game, or may not be able to coexist.
    So it plays its games one after another, unless it is a vector, which plays in its rows.
    """
    if vec_spec.spec.is_vector:
        return int(inner_attribute(vec_spec.spec.given, "num_envs"))
    return at_once or (BLOCK if emulator_family(vec_spec.spec) else 1)


def evaluate(
    policy: InferencePolicy,
    envs: VectorEnv,
    vec_spec: VecEnvSpec,
    episodes: int,
    should_stop: Callable[[], bool],
    *,
    deterministic: bool = False,
    first_game: int = 0,
    at_once: int | None = None,
) -> Evaluation | None:
    """Plays `episodes` games. If stopped it returns None: the first to end are no fair sample."""
    games = []
    with progress_bar(episodes, "games") as bar:
        for _, finished in play_games(
            policy,
            envs,
            vec_spec,
            episodes,
            deterministic=deterministic,
            first_game=first_game,
            at_once=at_once,
        ):
            if should_stop():
                return None
            games += finished
            bar.update(len(finished))
    return Evaluation(games, vec_spec.spaces.game_stats)


def play_games(
    policy: InferencePolicy,
    envs: VectorEnv,
    vec_spec: VecEnvSpec,
    episodes: int,
    *,
    deterministic: bool,
    first_game: int = 0,
    at_once: int | None = None,
) -> Iterator[tuple[VecStep, list[GameResult]]]:
    """Yields each step, with the games that it finished. `at_once` limits the rows that play.

    Each row has its share of the games from the start, since counting the first to finish would
    favour short games. Calls whose ranges of game numbers from `first_game` on do not overlap share
    no seed.
    """
    size, limit = vec_spec.size, capped(vec_spec.spec).max_episode_length
    played = 0
    while played < episodes:
        left = episodes - played
        if vec_spec.spec.is_vector:  # It goes on to each next game by itself.
            first, block = 0, size
            shares = np.bincount(np.arange(left) % size, minlength=size)
        else:  # A game's seed and noise follow from its place in its block, whichever row plays it.
            first = played % BLOCK
            block = min(BLOCK, first + left)
            shares = np.ones(min(at_once or size, size, block - first), int)
        game, layers = first_game + played - first, policy.wrapper_state.layers
        points: list[ResumePoint | None] = [None] * size
        for row in range(len(shares)):
            evaluation = EvaluationGame(first + row, limit)
            points[row] = ResumePoint(FIRST_EVALUATION_GAME + game, None, layers, evaluation)
        key = (game,) if game else ()
        policy.generator.manual_seed(seed_of(vec_spec.seed, Stream.EVALUATION, *key))
        noise_rows = None if deterministic else slice(first, first + len(shares))
        for step, games in _play_shares(policy, envs, points, shares, limit, block, noise_rows):
            played += len(games)
            yield step, games


def _play_shares(
    policy: InferencePolicy,
    envs: VectorEnv,
    points: ResumePoints,
    shares: np.ndarray,
    limit: int | None,
    block: int,
    noise_rows: slice | None,
) -> Iterator[tuple[VecStep, list[GameResult]]]:
    """Plays `shares[i]` games in row i, with these rows of the noise for `block` games."""
    step, rows = envs.start(points), slice(len(shares))
    actions, turns = np.zeros_like(step.actions), np.zeros_like(shares)
    stacks, core_state = None, policy.model.initial_state(len(shares))
    starts = policy.tensor(np.ones(len(shares), bool))
    later_games: list[tuple[int, GameResult]] = []
    step.idle[:] = True
    step.idle[rows] = shares == 0
    while not step.idle.all():
        stacks = policy.stack(stacks, step.observations[rows], starts)
        noise = None if noise_rows is None else policy.noise(block)[noise_rows]
        masks = step.action_masks[rows]
        actions[rows], core_state = policy.act(stacks, core_state, starts, masks, noise)
        step = envs.step(actions)
        starts = policy.tensor((step.terminated | step.truncated | step.autoreset)[rows])
        games = []
        for row in np.flatnonzero(step.game_over & ~step.idle).tolist():
            game = finished_game(step, row)
            if turns[row]:
                later_games.append((turns[row], game))
            else:
                games.append(game)
            turns[row] += 1
            # A game that was cut off needs a reset before another can follow.
            step.idle[row] = turns[row] == shares[row] or game.length == limit
        if step.idle.all():  # Each row's first game comes first, and then each row's second.
            games += [game for _, game in sorted(later_games, key=itemgetter(0))]
        yield step, games
