"""The trainer's half of the archive, which follows all environments of all ranks.

Every rank gets the same reports and draws the same numbers, so each has the same archive.
"""

from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from math import inf
from typing import Any

import numpy as np
import torch

from a2c.archive import states
from a2c.archive.level import Choice, Level, Place
from a2c.archive.runner import MOST_BYTES, Move, NewGame, Offer, Report, Start
from a2c.archive.steps import Route, Step, from_columns, numbered, to_columns, unseen
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.spec import EnvSpec
from a2c.runtime.seeding import Stream, seed_of
from a2c.settings.config import Config

MOST_LEVELS = 256
MOST_OFFERS = 8  # For one environment in one rollout.
STEPS_PER_FAILED_STEP = 4  # A long game that fails is followed by more than --frontier-steps.
KEPT_SHARE = 0.75  # Of `MOST_BYTES`, after the archive has grown past that.
ANNEALING_SHARE = 0.2  # Of --num-frames.


@dataclass
class _Game:
    """What one environment is playing."""

    start: Choice | None = None  # None for the true start.
    level: str = ""
    last: Step | None = None
    is_followed: bool = True  # All of its trajectory is known.
    has_gap: bool = False  # A wrapper played on from its start, unseen by the policy.
    length: int = 0


class Archive:
    """Holds a `Level` for each value of `info["level"]`, in at most `MOST_BYTES` in all."""

    def __init__(self, config: Config, spec: EnvSpec, spaces: EnvSpaces) -> None:
        self._env_module = spaces.module
        registered = spec.registration and spec.registration.max_episode_steps
        # A limit starts anew at each saved state, but no game could play a longer trajectory.
        self._most_steps = spec.max_episode_length or registered or inf
        self._mask_size = sum(spaces.actions.nvec) if spaces.has_action_masks else 0
        self._seed, self._frontier_steps = config.seed, config.frontier_steps
        self._imitates = config.self_imitation_coef > 0
        self._is_by_heart = self._imitates and config.imitated_successes == 1
        self._marks_dead_ends = self._imitates and not self._is_by_heart
        self._num_stack = config.num_stack
        self._offers_each = min(config.num_steps, MOST_OFFERS)
        self.levels: dict[str, Level] = {}
        self._routes: dict[str, Route] = {}  # Of each level's first success.
        self._games = [_Game() for _ in range(config.num_processes)]
        self._offers: list[list[tuple[str, Choice]]] = []
        self._bytes = 0  # An upper bound, which `_make_room` makes exact.

    def offers(self, update: int) -> list[Offer]:
        """Draws the starts for each environment's games in the coming rollout."""
        generator = np.random.default_rng(seed_of(self._seed, Stream.ARCHIVE, update))
        due = {name: level for name, level in self.levels.items() if level.steps_due > 0}
        drawn: list[tuple[str, Choice]] = []
        if due:
            total = len(self._games) * self._offers_each
            counts = generator.multinomial(total, [1 / len(due)] * len(due))
            for (name, level), count in zip(due.items(), counts, strict=True):
                choices = level.choose(count, generator, by_heart=self._is_by_heart)
                drawn += [(name, choice) for choice in choices]
        drawn = [drawn[index] for index in generator.permutation(len(drawn))]
        self._offers = [drawn[env :: len(self._games)] for env in range(len(self._games))]
        dead_ends = {name: x.dead_ends for name, x in self.levels.items() if x.dead_ends}
        return [
            Offer([_start_of(choice) for _, choice in offers], dead_ends, self._is_retracing(game))
            for offers, game in zip(self._offers, self._games, strict=True)
        ]

    def anneal(self, progress_remaining: float) -> float:
        """Stops the search near the end of a run with stages, and returns a factor for the rate.

        While the search keeps adding stages, the agent seldom clears even the first. So the last
        steps go to learning what has been found, and the factor falls linearly from 1 to 0.
        """
        levels = self.levels.values()
        if progress_remaining >= ANNEALING_SHARE or not any(x.has_several_stages for x in levels):
            return 1.0
        for level in levels:
            level.steps_due = 0
        return progress_remaining / ANNEALING_SHARE

    def starts(self) -> list[Start | None]:
        """Returns where each environment's game began, which is None for the true start."""
        return [game.start and _start_of(game.start) for game in self._games]

    def forget_games(self) -> None:
        """Takes note that every environment has begun a game at the true start."""
        self._games = [_Game() for _ in self._games]

    def add(self, reports: list[Report]) -> None:
        """Takes each environment's report of one rollout."""
        for level in self.levels.values():
            level.age += 1
        for env, report in enumerate(reports):
            for event in report:
                if isinstance(event, NewGame):
                    self._games[env] = self._new_game(env, event)
                else:
                    self._follow(self._games[env], event)
        if self._bytes > MOST_BYTES:
            self._make_room()

    def _new_game(self, env: int, event: NewGame) -> _Game:
        if event.offer is None:
            return _Game()
        name, choice = self._offers[env][event.offer]
        if (level := self.levels.get(name)) and (place := level.frontier.get(choice.cell or "")):
            place.visits += 1
        return _Game(choice, name, choice.step, has_gap=event.has_moved)

    def _follow(self, game: _Game, move: Move) -> None:
        game.length += 1
        # A level that only the last step names is for the success, which has no other level.
        if move.level is not None and (game.length == 1 or move.ending in (None, "won")):
            game.level = move.level
        if game.level not in self.levels and len(self.levels) >= MOST_LEVELS:
            game.last, game.is_followed = None, False
            return
        level = self.levels.setdefault(game.level, Level())
        level.can_be_won |= move.can_win
        level.count_step()
        if game.start:
            level.steps_due -= 1
        elif move.ending == "failed" and game.is_followed and level.has_states:
            level.steps_due += max(self._frontier_steps, STEPS_PER_FAILED_STEP * game.length)
        if game.is_followed:
            self._extend(game, level, move)

    def _extend(self, game: _Game, level: Level, move: Move) -> None:
        step = game.last = self._retraced(game, move) or self._new_step(game, level, move)
        if move.ending == "failed" and self._frontier_steps:
            level.fail(step, is_dead_end=move.is_dead_end and self._marks_dead_ends)
        if move.ending and game.start and game.start.kind == "backward":
            has_caught_up = not level.is_won and step.stages_cleared >= level.stages_cleared
            level.move_backward_start(has_succeeded=move.ending == "won" or has_caught_up)
        # A success that is to be imitated must not lose a life.
        if (move.ending and self._imitates) or step.length >= self._most_steps:
            game.last, game.is_followed = None, False

    def _is_retracing(self, game: _Game) -> bool:
        if not (self._is_by_heart and game.last):
            return False
        return game.last in self._route_of(game.level).after

    def _retraced(self, game: _Game, move: Move) -> Step | None:
        """Returns the step of the first success that this move repeats, if there is one.

        Copies of a long success would crowd the frontier out of the archive.
        """
        known = self._route_of(game.level).after.get(game.last) if self._is_by_heart else None
        if not known:
            return None
        seen: list[Any] = [(known.observation, move.observation), (known.mask, move.mask)]
        if not all(np.array_equal(*pair) for pair in seen):
            return None
        if known.action != move.action:
            if game.start is None:
                known.error = 1.0  # The policy has forgotten it.
            return None
        if move.ending or known.stages_cleared != move.stages_cleared:
            return None
        if move.place and not known.state:  # A resume may have dropped it.
            known.state, self.levels[game.level].has_states = move.place[1], True
            self._bytes += len(known.state)
        return known

    def _new_step(self, game: _Game, level: Level, move: Move) -> Step:
        before, (cell, state) = game.last, move.place or (None, None)
        score = (before.score if before else 0.0) + move.reward
        seen = move.observation, move.mask, move.action
        step = Step(before, *seen, state, score, move.stages_cleared, cell=cell)
        self._bytes += step.nbytes
        if self._is_by_heart:
            step.count_conflicts(self._num_stack, self._route_of(game.level).by_checksum)
            step.conflicts += game.has_gap and game.length == 1
        if move.ending == "won" or step.stages_cleared > step.stage:
            level.succeed(step, wins=move.ending == "won")
        if cell is not None:
            level.visit(cell, step, keep_shortest=move.keep_shortest)
        return step

    def _route_of(self, name: str) -> Route:
        first = next(iter(self.levels[name].successes), None)
        if name not in self._routes or self._routes[name].last is not first:
            self._routes[name] = Route(first)
        return self._routes[name]

    def _make_room(self) -> None:
        """Keeps what is worth most, taking from the levels in turn, and forgets the rest."""
        best, *others = list(zip_longest(*(x.by_worth() for x in self.levels.values()))) or [()]
        games = [game.last for game in self._games]
        self._routes.clear()
        # The games' starts are needed for a resume, whatever they cost.
        kept = dict.fromkeys(numbered(game.start.step for game in self._games if game.start))
        self._bytes = sum(step.nbytes for step in kept)
        for last in filter(None, chain(best, games, *others)):
            steps = unseen(last, kept)
            size = sum(step.nbytes for step in steps)
            if self._bytes + size <= KEPT_SHARE * MOST_BYTES:
                kept |= dict.fromkeys(steps)
                self._bytes += size
        for level in self.levels.values():
            level.keep_only(kept)
        for game in self._games:
            if game.last and game.last not in kept:
                game.last, game.is_followed = None, False

    def state_dict(self) -> dict[str, Any]:
        """Returns the archive as plain data, in which a step is its number."""
        starts = [game.start.step for game in self._games if game.start]
        kept = [step for level in self.levels.values() for step in level.by_worth()]
        numbers = numbered([*kept, *starts, *(game.last for game in self._games if game.last)])
        levels = {
            name: vars(level)
            | {
                "frontier": {k: (numbers[v.step], v.visits) for k, v in level.frontier.items()},
                "successes": [numbers[step] for step in level.successes],
                "failures": [numbers[step] for step in level.failures],
                "dead_ends": sorted(level.dead_ends),
            }
            for name, level in self.levels.items()
        }
        games = [
            vars(game)
            | {
                "start": game.start and (numbers[game.start.step], *game.start[1:]),
                "last": game.last and numbers[game.last],
            }
            for game in self._games
        ]
        return {"steps": to_columns(numbers), "levels": levels, "games": games, "size": self._bytes}

    def load_state_dict(self, state: dict[str, Any] | None) -> str | None:
        """Restores the archive. If the games in progress cannot go on, this returns why."""
        if state is None:
            self._games = [_Game(is_followed=False) for _ in self._games]
            return "the run is from before the archive was saved" if self._frontier_steps else None
        steps, self._bytes = from_columns(state["steps"]), state["size"]
        for name, saved in state["levels"].items():
            self.levels[name] = replace(
                Level(**saved),
                frontier={
                    k: Place(steps[n], visits) for k, (n, visits) in saved["frontier"].items()
                },
                successes=[steps[number] for number in saved["successes"]],
                failures=[steps[number] for number in saved["failures"]],
                dead_ends=set(saved["dead_ends"] if self._marks_dead_ends else ()),
            )
        if len(state["games"]) == len(self._games):
            self._games = [_Game(**saved) for saved in state["games"]]
            for game, saved in zip(self._games, state["games"], strict=True):
                game.start = saved["start"] and Choice(
                    steps[saved["start"][0]], *saved["start"][1:]
                )
                game.last = None if saved["last"] is None else steps[saved["last"]]
        try:
            for step in steps:
                if step.state:
                    states.check_is_data(step.state, self._env_module)
        except MemoryError:
            raise
        except Exception as error:  # A class of the user's may also have changed since.
            for step in steps:
                step.state = None
            for level in self.levels.values():
                level.frontier, level.failures, level.has_states, level.steps_due = {}, [], False, 0
            return f"the archive's states cannot be loaded: {error}"
        return None

    def load_successes(self, saved: dict[str, tuple[torch.Tensor, torch.Tensor, int]]) -> None:
        """Takes the one success of each level that an earlier release kept, without masks."""
        mask = np.ones(self._mask_size, bool) if self._mask_size else None
        for name, (observations, actions, age) in saved.items():
            step = None
            for observation, action in zip(observations.numpy(), actions.tolist(), strict=True):
                step = Step(step, observation, mask, tuple(action))
                self._bytes += step.nbytes
            assert step is not None
            self.levels[name] = Level(successes=[step], is_won=True, can_be_won=True, age=age)


def _start_of(choice: Choice) -> Start:
    assert choice.step.state is not None
    return Start(choice.step.state, explores=choice.kind == "exploring")
