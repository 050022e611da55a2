"""Scores a policy on whole games, with seeds that training never uses."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

import numpy as np

from a2c.envs.mario.ids import MarioId
from a2c.envs.runner import FIRST_EVALUATION_GAME, ResumePoint
from a2c.envs.spec import EnvSpec
from a2c.envs.vector.protocol import VecEnvSpec, VectorEnv
from a2c.envs.vector.step import VecStep
from a2c.evaluation.policy import InferencePolicy
from a2c.metrics.episodes import format_score, mean_of_known, metric_name, stat_labels
from a2c.rollouts.stats import GameResult, finished_game
from a2c.runtime.seeding import Stream, seed_of
from a2c.runtime.terminal import progress_bar
from a2c.settings.config import SETTINGS, Config
from a2c.settings.presets import FAMILY_DEFAULTS
from a2c.settings.values import flag_of

MOST_AT_ONCE = 32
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


def evaluation_spec(vec_spec: VecEnvSpec, episodes: int) -> VecEnvSpec:
    """Describes the environments in which `episodes` games are to be played, from the start."""
    spec = replace(capped(vec_spec.spec), runner=None)
    return replace(vec_spec, spec=spec, size=min(episodes, MOST_AT_ONCE))


def evaluate(
    policy: InferencePolicy,
    envs: VectorEnv,
    vec_spec: VecEnvSpec,
    episodes: int,
    should_stop: Callable[[], bool],
    *,
    deterministic: bool = False,
    first_game: int = 0,
) -> Evaluation | None:
    """Plays `episodes` games. If stopped it returns None: the first to end are no fair sample."""
    games = []
    with progress_bar(episodes, "games") as bar:
        for _, finished in play_games(
            policy, envs, vec_spec, episodes, deterministic=deterministic, first_game=first_game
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
) -> Iterator[tuple[VecStep, list[GameResult]]]:
    """Yields each step, with the games that it finished.

    Games go in waves of one for each environment, and every game that starts is played to its
    end. Counting the first to finish would favour short games. Calls whose ranges of game
    numbers from `first_game` on do not overlap share no seed.
    """
    key = (first_game,) if first_game else ()
    policy.generator.manual_seed(seed_of(vec_spec.seed, Stream.EVALUATION, *key))
    for played in range(0, episodes, vec_spec.size):
        game, wrappers = FIRST_EVALUATION_GAME + first_game + played, policy.wrapper_state.layers
        step = envs.start([ResumePoint(game, wrappers=wrappers, frozen=True)] * vec_spec.size)
        step.idle[:] = np.arange(vec_spec.size) >= episodes - played
        stacks, core_state = None, policy.model.initial_state(vec_spec.size)
        starts = policy.tensor(np.ones(vec_spec.size, bool))
        while not step.idle.all():
            stacks = policy.stack(stacks, step.observations, starts)
            actions, core_state = policy.act(
                stacks, core_state, starts, step.action_masks, deterministic=deterministic
            )
            step = envs.step(actions)
            starts = policy.tensor(step.terminated | step.truncated)
            rows = np.flatnonzero(step.game_over & ~step.idle).tolist()
            step.idle[rows] = True
            yield step, [finished_game(step, row) for row in rows]
