"""The trainer's half of the archive, which follows the games of all environments on all ranks.

Before a rollout, `Archive.offers` gives each environment the saved states that it may start from.
After it, `Archive.add` takes each environment's report of its steps. Every rank gets the same
reports and draws the same numbers, so all ranks hold the same archive.

The package's docstring defines the terms.
"""

from dataclasses import dataclass
from itertools import chain, zip_longest
from math import inf
from typing import Any

import numpy as np
import torch

from a2c.archive import states
from a2c.archive.level import Choice, Frontier, Level, Place, Step, missing_steps, number_steps
from a2c.archive.runner import MAX_BYTES, Move, NewGame, Offer, Report, Start
from a2c.envs.config import EnvConfig
from a2c.envs.env_spaces import EnvSpaces
from a2c.runtime.seeding import Stream, seed_of
from a2c.runtime.terminal import counted
from a2c.settings.config import Config

MAX_LEVELS = 256
MAX_STARTS_PER_ENV = 8  # In one rollout.
# A failed game from the true start is followed by this many times its length in steps from saved
# states, if that is more than --frontier-steps.
STEPS_PER_FAILED_STEP = 4
KEPT_SHARE = 0.75  # An archive that outgrows its memory limit is cut to this share of the limit.
# The fields of a `Step` that a checkpoint holds as lists.
PLAIN_FIELDS = ("score", "stages_cleared", "cell", "error", "checksum", "conflicts")


@dataclass
class _Game:
    """The game that one environment is playing. Checkpoints hold the fields under these names."""

    start: Choice | None = None  # None for the true start.
    level: str = ""
    last: Step | None = None  # Its trajectory so far.
    is_followed: bool = True  # The archive has its whole trajectory, and adds each new step.
    has_gap: bool = False  # A wrapper played steps after the start, which the policy never saw.
    length: int = 0  # The steps since its start.

    def stop_following(self) -> None:
        self.last = None
        self.is_followed = False


class _SuccessIndex:
    """Looks up the steps of a level's best success."""

    def __init__(self, success: Step | None) -> None:
        self.success = success
        steps = list(success.back()) if success else []
        self.step_after = {step.previous: step for step in steps}
        self.by_checksum = {step.checksum: step for step in steps}  # The earliest of equal stacks.


class Archive:
    """Holds a `Level` for each value of `info["level"]`, within one limit on memory."""

    def __init__(self, config: Config, spec: EnvConfig, spaces: EnvSpaces) -> None:
        self._env_module = spaces.module
        registered_limit = spec.registration and spec.registration.max_episode_steps
        # The time limit starts anew at each saved state, but no real game could be any longer.
        self._max_length = spec.max_episode_length or registered_limit or inf
        self._seed = config.seed
        self._frontier_steps = config.frontier_steps
        self._num_stack = config.num_stack
        self._starts_per_env = min(config.num_steps, MAX_STARTS_PER_ENV)
        self._imitates = config.self_imitation_coef > 0
        self._memorizes = self._imitates and config.imitated_successes == 1
        self._marks_dead_ends = self._imitates and not self._memorizes

        self.levels: dict[str, Level] = {}
        self._success_indexes: dict[str, _SuccessIndex] = {}
        self._games = [_Game() for _ in range(config.num_processes)]
        self._offered: list[list[tuple[str, Choice]]] = []  # To each environment, for this rollout.
        self._told: dict[str, tuple[bool, int]] = {}  # What `take_news` has said of each level.
        self._bytes = 0  # An upper bound on the steps' memory, which `_make_room` makes exact.

    def offers(self, update: int) -> list[Offer]:
        """Draws the starts for each environment's games in the coming rollout."""
        drawn = self._draw_starts(update)
        num_envs = len(self._games)
        self._offered = [drawn[env::num_envs] for env in range(num_envs)]
        dead_ends = {name: each.dead_ends for name, each in self.levels.items() if each.dead_ends}
        offers = []
        for offered, game in zip(self._offered, self._games, strict=True):
            starts = [_start_of(choice) for _, choice in offered]
            success = self._success_index(game.level) if self._memorizes and game.last else None
            repeats_success = success is not None and game.last in success.step_after
            offers.append(Offer(starts, dead_ends, repeats_success))
        return offers

    def add(self, reports: list[Report]) -> None:
        """Records each environment's report of one rollout."""
        for level in self.levels.values():
            level.age += 1
        for env, report in enumerate(reports):
            for event in report:
                if isinstance(event, NewGame):
                    self._games[env] = self._new_game(env, event)
                else:
                    self._add_move(self._games[env], event)
        if self._bytes > MAX_BYTES:
            self._make_room()

    def cancel_starts(self) -> None:
        """Makes games begin at the true start, until one from there has failed."""
        for level in self.levels.values():
            level.steps_due = 0

    def take_news(self) -> list[str]:
        """Returns words for each level's first win or new stage, since the last call."""
        news = []
        for name, level in self.levels.items():
            reached = level.is_won, level.stages_cleared
            if reached > self._told.get(name, (False, 0)):
                self._told[name] = reached
                feat = "win" if level.is_won else f"clear {counted(level.stages_cleared, 'stage')}"
                news.append(f"the search has found a way to {feat}{f' at {name}' if name else ''}.")
        return news

    def starts(self) -> list[Start | None]:
        """Returns where each environment's game began, which is None for the true start."""
        return [_start_of(game.start) if game.start else None for game in self._games]

    def forget_games(self) -> None:
        """Records that every environment has begun a new game at the true start."""
        self._games = [_Game() for _ in self._games]

    def _draw_starts(self, update: int) -> list[tuple[str, Choice]]:
        """Returns starts in random order, shared evenly among the levels that are due some."""
        due = {name: level for name, level in self.levels.items() if level.steps_due > 0}
        if not due:
            return []
        generator = np.random.default_rng(seed_of(self._seed, Stream.ARCHIVE, update))
        total = len(self._games) * self._starts_per_env
        counts = generator.multinomial(total, [1 / len(due)] * len(due))
        drawn = []
        for (name, level), count in zip(due.items(), counts, strict=True):
            for choice in level.choose(count, generator, memorizes=self._memorizes):
                drawn.append((name, choice))
        return [drawn[index] for index in generator.permutation(len(drawn))]

    def _new_game(self, env: int, event: NewGame) -> _Game:
        if event.offer is None:
            return _Game()
        name, choice = self._offered[env][event.offer]
        if choice.cell is not None:
            self.levels[name].frontier.count_start(choice.cell)
        return _Game(start=choice, level=name, last=choice.step, has_gap=event.has_moved)

    def _add_move(self, game: _Game, move: Move) -> None:
        game.length += 1
        # Where only a game's last step names a level, the name counts only if the game is won.
        if move.level is not None and (game.length == 1 or move.ending in (None, "won")):
            game.level = move.level
        if game.level not in self.levels:
            if len(self.levels) >= MAX_LEVELS:
                game.stop_following()
                return
            self.levels[game.level] = Level()
        level = self.levels[game.level]
        level.can_be_won |= move.can_win
        level.count_step()
        if game.start:
            level.steps_due -= 1
        elif move.ending == "failed" and game.is_followed and level.has_states:
            level.steps_due += max(self._frontier_steps, STEPS_PER_FAILED_STEP * game.length)
        if not game.is_followed:
            return

        step = self._repeated_step(game, move) or self._new_step(game, level, move)
        game.last = step
        if move.ending == "failed" and self._frontier_steps:
            level.fail(step, is_dead_end=move.is_dead_end and self._marks_dead_ends)
        if move.ending and game.start and game.start.kind == "backward":
            has_caught_up = not level.is_won and step.stages_cleared >= level.stages_cleared
            level.move_backward_start(has_succeeded=move.ending == "won" or has_caught_up)
        # A game can go on after a lost life, but a success that is imitated must not lose one.
        if (move.ending and self._imitates) or step.length >= self._max_length:
            game.stop_following()

    def _repeated_step(self, game: _Game, move: Move) -> Step | None:
        """Returns the step of the memorised success that this move repeats, if there is one.

        The game then shares that step. Copies of a long success would fill the archive's memory.
        """
        if not self._memorizes:
            return None
        known = self._success_index(game.level).step_after.get(game.last)
        if known is None or not np.all(known.observation == move.observation):
            return None
        if not np.all(known.mask == move.mask):
            return None
        if known.action != move.action:
            if game.start is None:
                known.error = 1.0  # The policy has forgotten this step, so imitate it more.
            return None
        return None if move.ending or known.stages_cleared != move.stages_cleared else known

    def _new_step(self, game: _Game, level: Level, move: Move) -> Step:
        cell, state = move.place or (None, None)
        step = Step(
            previous=game.last,
            observation=move.observation,
            mask=move.mask,
            action=move.action,
            state=state,
            score=(game.last.score if game.last else 0.0) + move.reward,
            stages_cleared=move.stages_cleared,
            cell=cell,
        )
        self._bytes += step.nbytes
        if self._memorizes:
            step.count_conflicts(self._num_stack, self._success_index(game.level).by_checksum)
            if game.has_gap and game.length == 1:  # The missing steps cannot be memorised either.
                step.conflicts += 1
        if move.ending == "won" or step.stages_cleared > step.stage:
            level.succeed(step, wins=move.ending == "won")
        if cell is not None:
            level.visit(cell, step, keep_shortest=move.keep_shortest)
        return step

    def _success_index(self, name: str) -> _SuccessIndex:
        successes = self.levels[name].successes
        best = successes[0] if successes else None
        index = self._success_indexes.get(name)
        if index is None or index.success is not best:
            index = self._success_indexes[name] = _SuccessIndex(best)
        return index

    def _make_room(self) -> None:
        """Keeps the most useful trajectories that fit, and forgets the rest.

        Each level's best trajectory comes first, and then the games in progress. After that the
        levels take turns.
        """
        turns = zip_longest(*(level.trajectories() for level in self.levels.values()))
        best = next(turns, ())
        in_progress = [game.last for game in self._games]
        # A resume needs the games' starts, so they are kept whatever they cost.
        kept = set(number_steps(game.start.step for game in self._games if game.start))
        self._bytes = sum(step.nbytes for step in kept)
        for trajectory in chain(best, in_progress, *turns):
            if trajectory is None:
                continue
            steps = missing_steps(trajectory, kept)
            size = sum(step.nbytes for step in steps)
            if self._bytes + size <= KEPT_SHARE * MAX_BYTES:
                kept.update(steps)
                self._bytes += size

        self._success_indexes.clear()
        for level in self.levels.values():
            level.keep_only(kept)
        for game in self._games:
            if game.last and game.last not in kept:
                game.stop_following()

    def state_dict(self) -> dict[str, Any]:
        """Returns the archive as plain data, in which each step is referred to by a number."""
        trajectories = [step for level in self.levels.values() for step in level.trajectories()]
        trajectories += [game.start.step for game in self._games if game.start]
        trajectories += [game.last for game in self._games if game.last]
        numbers = number_steps(trajectories)
        levels, games = {}, []
        for name, level in self.levels.items():
            places = level.frontier.items()
            levels[name] = vars(level) | {
                "frontier": {cell: (numbers[step], visits) for cell, (step, visits) in places},
                "successes": [numbers[step] for step in level.successes],
                "failures": [numbers[step] for step in level.failures],
                "dead_ends": sorted(level.dead_ends),
            }
        for game in self._games:
            start = game.start and (numbers[game.start.step], game.start.kind, game.start.cell)
            games.append(vars(game) | {"start": start, "last": game.last and numbers[game.last]})
        steps = _save_steps(numbers)
        return {"steps": steps, "levels": levels, "games": games, "size": self._bytes}

    def load_state_dict(self, state: dict[str, Any] | None) -> str | None:
        """Restores the archive. If the games in progress cannot go on, this returns the reason.

        `state` is None where the run has had no archive until now.
        """
        self._games = [_Game(is_followed=False) for _ in self._games]
        problem = self._load(state) if state else None
        if self._frontier_steps and not (state and state["games"]):
            return "the games in progress are from before the archive was saved"
        return problem

    def _load(self, state: dict[str, Any]) -> str | None:
        steps = _load_steps(state["steps"])
        self._bytes = state["size"]
        for name, saved in state["levels"].items():
            level = self.levels[name] = Level(**saved)
            places = saved["frontier"].items()
            level.frontier = Frontier({cell: Place(steps[n], count) for cell, (n, count) in places})
            level.successes = [steps[number] for number in saved["successes"]]
            level.failures = [steps[number] for number in saved["failures"]]
            level.dead_ends = set(saved["dead_ends"] if self._marks_dead_ends else ())
        if len(state["games"]) == len(self._games):
            for env, saved in enumerate(state["games"]):
                game = self._games[env] = _Game(**saved)
                if saved["start"] is not None:
                    number, kind, cell = saved["start"]
                    game.start = Choice(steps[number], kind, cell)
                if saved["last"] is not None:
                    game.last = steps[saved["last"]]
        try:
            for step in steps:
                if step.state:
                    states.check_is_data(step.state, self._env_module)
        except MemoryError:
            raise
        except Exception as error:  # Any error can come from a user's class that has changed.
            for step in steps:  # The successes can still be imitated without their states.
                step.state = None
            for level in self.levels.values():
                level.frontier, level.failures = Frontier(), []
                level.has_states, level.steps_due = False, 0
            return f"the archive's states cannot be loaded: {error}"
        return None


def _start_of(choice: Choice) -> Start:
    assert choice.step.state is not None
    return Start(choice.step.state, explores=choice.kind == "exploring")


def _save_steps(numbers: dict[Step, int]) -> dict[str, Any]:
    """Returns the numbered steps as a table, with a list or a tensor for each field."""
    steps = list(numbers)
    table: dict[str, Any] = {name: [getattr(step, name) for step in steps] for name in PLAIN_FIELDS}
    table["previous"] = [numbers[step.previous] if step.previous else -1 for step in steps]
    table["state_sizes"] = [len(step.state or b"") for step in steps]
    joined_states = bytearray().join(step.state or b"" for step in steps)
    table["states"] = torch.from_numpy(np.frombuffer(joined_states, np.uint8))
    for name in ("observation", "action", "mask"):
        if steps and steps[0].observation is not None and getattr(steps[0], name) is not None:
            table[name] = torch.from_numpy(np.array([getattr(step, name) for step in steps]))
    return table


def _load_steps(table: dict[str, Any]) -> list[Step]:
    """Returns the steps that `_save_steps` saved, in the order of their numbers."""
    joined_states = table["states"].numpy()
    arrays = {name: table[name].numpy() for name in ("observation", "mask") if name in table}
    actions = table["action"].tolist() if arrays else None
    steps: list[Step] = []
    offset = 0
    for row, previous in enumerate(table["previous"]):
        size = table["state_sizes"][row]
        step = Step(
            previous=steps[previous] if previous >= 0 else None,
            action=tuple(actions[row]) if actions else (),
            state=joined_states[offset : offset + size].tobytes() or None,
            # These are copied, so that dropping a step frees its memory.
            **{name: array[row].copy() for name, array in arrays.items()},
            **{name: table[name][row] for name in PLAIN_FIELDS},
        )
        steps.append(step)
        offset += size
    return steps
