"""Scores an actor on whole games that training never plays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

import numpy as np

from a2c.actor import Actor
from a2c.record import Game, finished_game
from a2c.scoreboard import metric_name
from a2c.seeds import Stream, seed_of
from a2c.terminal import progress_bar
from envs.player import Position
from envs.spec import EnvSpec
from envs.vector.protocol import Fleet, VectorEnv
from envs.vector.step import Step

MOST_AT_ONCE = 32
# Training numbers its games from 0, so these get other seeds even from the run's own.
FIRST_GAME = 2**40
# Half an hour of an emulated game.
DEFAULT_CAP = 27_000


@dataclass(frozen=True)
class Evaluation:
    games: list[Game]

    def to_plain(self) -> dict[str, Any]:
        scores = np.array([game.score for game in self.games])
        mean, count = scores.mean().item(), len(scores)
        interval = None
        if count > 1:
            margin = students_t(count - 1) * scores.std(ddof=1).item() / sqrt(count)
            interval = [mean - margin, mean + margin]
        stats = {
            metric_name(name): np.mean([game.stats[name] for game in self.games]).item()
            for name in self.games[0].stats
        }
        return {
            "scores": scores.tolist(),
            "mean": mean,
            "std": scores.std().item(),
            "interval": interval,
            "lengths": [game.length for game in self.games],
            "cut_off": sum(game.cut_off for game in self.games),
            **stats,
        }

    def __str__(self) -> str:
        plain, count = self.to_plain(), len(self.games)
        text = f"mean score {plain['mean']:.2f}, std {plain['std']:.2f}"
        if interval := plain["interval"]:
            text += f", 95% interval of the mean {interval[0]:.2f} to {interval[1]:.2f}"
        for name in map(metric_name, self.games[0].stats):
            text += f", {name.replace('_', ' ')} {plain[name]:.2f}"
        text += f", over {count} game{'s' * (count > 1)}"
        if lengths := [game.length for game in self.games if game.cut_off]:
            text += f", {len(lengths)} of them cut off at the cap of {max(lengths):,} steps"
        return text


def students_t(degrees: int, confidence: float = 0.95) -> float:
    """The two-sided critical value. At t = sqrt(degrees) tan(a), a's density is cos^(degrees-1)."""
    edges = np.linspace(0, np.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return float(sqrt(degrees) * np.tan(np.interp(confidence * mass[-1], mass, edges[1:])))


def capped(spec: EnvSpec) -> EnvSpec:
    """With a step limit of some kind, so that a stuck policy's game ends."""
    if spec.max_episode_length or (spec.registration and spec.registration.max_episode_steps):
        return spec
    return replace(spec, max_episode_length=DEFAULT_CAP)


def evaluation_fleet(fleet: Fleet, episodes: int) -> Fleet:
    return replace(fleet, spec=capped(fleet.spec), size=min(episodes, MOST_AT_ONCE))


def evaluate(
    actor: Actor,
    envs: VectorEnv,
    fleet: Fleet,
    episodes: int,
    asked_to_stop: Callable[[], bool],
    *,
    deterministic: bool = False,
) -> Evaluation | None:
    """None if stopped: the games that end first are no fair sample."""
    games = []
    with progress_bar(episodes, "games") as bar:
        for _, finished in play_games(actor, envs, fleet, episodes, deterministic=deterministic):
            if asked_to_stop():
                return None
            games += finished
            bar.update(len(finished))
    return Evaluation(games)


def play_games(
    actor: Actor, envs: VectorEnv, fleet: Fleet, episodes: int, *, deterministic: bool
) -> Iterator[tuple[Step, list[Game]]]:
    """Yields each step, with the games that it finished.

    Games go in waves of one for each environment, and every game that starts is played to its
    end. Counting the first to finish would favour short games.
    """
    actor.generator.manual_seed(seed_of(fleet.seed, Stream.EVALUATION))
    for played in range(0, episodes, fleet.size):
        step = envs.start([Position(FIRST_GAME + played)] * fleet.size)
        step.idle[:] = np.arange(fleet.size) >= episodes - played
        stacks, core_state = None, actor.model.initial_state(fleet.size)
        starts = actor.tensor(np.ones(fleet.size, bool))
        while not step.idle.all():
            stacks = actor.stack(stacks, step.frames, starts)
            actions, core_state = actor.choose(
                stacks, core_state, starts, step.action_masks, deterministic=deterministic
            )
            step = envs.step(actions)
            starts = actor.tensor(step.terminated | step.truncated)
            rows = np.flatnonzero(step.game_over & ~step.idle).tolist()
            step.idle[rows] = True
            yield step, [finished_game(step, row, fleet.interface.game_stats) for row in rows]
