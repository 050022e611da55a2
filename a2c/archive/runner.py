"""The environments' half of the archive: they start where it says, and report where they go."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np

from a2c.archive import states
from a2c.envs.errors import EnvSetupError, one_line
from a2c.envs.games import Outcome
from a2c.envs.runner import EnvRunner
from a2c.envs.vector.interface import ResumePoint, VecEnv, game_seed
from a2c.envs.vector.pool import Pool
from a2c.envs.wrappers import layers_of

MAX_BYTES = 2**28  # Of the archive.
MAX_STEPS_WITHOUT_A_NEW_CELL = 150  # Long enough to wait for one of Mario's lifts.
# An exploring episode has this many steps, in stretches. In some, one random action is held.
EXPLORING_STEPS, MAX_STRETCH, HELD_SHARE = 40, 16, 0.6


class Start(NamedTuple):
    """A saved state for an episode to begin in."""

    state: bytes
    explores: bool  # It holds random actions, whatever the agent chooses (Dabney et al. 2021).


class Offer(NamedTuple):
    """What the archive tells one environment before a rollout."""

    starts: list[Start]  # The coming games use them in turn. Without any, they use the true one.
    dead_ends: dict[str, set[str]]  # Each level's cells that end a game from a saved state.
    repeats_success: bool = False  # Such a game may go long without a new cell.


class NewGame(NamedTuple):
    """Reports that a game has begun, at the start with this number or else at the true one."""

    offer: int | None
    has_moved: bool = False  # A wrapper played on from the saved state while it reset.


class Move(NamedTuple):
    """Reports one step. The first three fields are as the policy had them, if it imitates."""

    observation: np.ndarray | None
    mask: np.ndarray | None
    action: tuple[int, ...]
    reward: float
    level: str | None
    stages_cleared: int
    can_win: bool
    keep_shortest: bool
    is_dead_end: bool
    place: tuple[str, bytes] | None  # The cell and the state, if this episode is new to that cell.
    ending: Literal["won", "failed", "cut off"] | None


Report = list[NewGame | Move]


class SavedStates(gym.Wrapper):
    """Lies inside the user's wrappers, so that they see a restored state as an ordinary reset."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.game: Any = env.unwrapped
        if not all(hasattr(self.game, name) for name in ("cell", "clone_state", "restore_state")):
            raise EnvSetupError(
                "--frontier-steps needs an environment with the methods cell, clone_state and "
                "restore_state, such as Super Mario Bros. See docs/add-ons.md."
            )
        self.start: bytes | None = None  # A reset goes to this state.
        self.has_moved = self._is_checked = False
        self.stops_at_dead_ends = True

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        if self.start is not None:
            state, observation, info = states.from_bytes(self.start)
            self.game.restore_state(state)
        self._shown, self.has_moved = (observation, info), False
        if not self._is_checked:  # So that the trial before a run finds any fault.
            self._is_checked = bool(self.save())
        return deepcopy(observation), dict(info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._shown, self.has_moved = (observation, info), True
        # Ending here makes a wrapper that skips frames stop at a dead end.
        terminated = terminated or (self.stops_at_dead_ends and bool(info.get("dead_end")))
        return deepcopy(observation), reward, terminated, truncated, dict(info)

    def save(self) -> bytes:
        """Returns the present state, with the observation and the info that came with it."""
        state = self.game.clone_state()
        try:
            return states.to_bytes((state, *self._shown))
        except Exception as error:
            raise EnvSetupError(
                "--frontier-steps shares states between environments, so what clone_state returns "
                f"and the info must be picklable: {one_line(error)}"
            ) from error


def cell_name(cell: Any) -> str:
    """Returns text that is the same for equal cells, in any process."""
    if isinstance(cell, frozenset):
        return "{" + ",".join(sorted(map(cell_name, cell))) + "}"
    if isinstance(cell, tuple):
        return "(" + ",".join(map(cell_name, cell)) + ")"
    if repr(cell) == object.__repr__(cell) and hasattr(cell, "__dict__"):  # It is only an address.
        return cell_name(tuple(sorted(vars(cell).items())))
    return repr(cell.item() if isinstance(cell, np.generic) else cell)


@dataclass(frozen=True)
class Archiving:
    """What a run asks of its environments. It is their `EnvConfig.runner`."""

    restores: bool
    pays_penalties: bool
    imitates: bool

    def wrap(self, env: gym.Env) -> gym.Env:
        return SavedStates(env) if self.restores else env

    def __call__(self, *arguments: Any) -> EnvRunner:
        return ArchiveRunner(self, *arguments)


class ArchiveRunner(EnvRunner):
    """Reports each step as the policy saw it, outside all wrappers, and starts games from offers.

    A game from a saved state is one episode, and has a number and a seed of its own. So its start
    and its actions rebuild it, for an exact resume. It is not scored.
    """

    def __init__(self, archiving: Archiving, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._archiving = archiving
        layers = (self.env, *(inner for _, inner in layers_of(self.env)))
        self._saved = next((each for each in layers if isinstance(each, SavedStates)), None)
        self._actions = self._spaces.actions
        self._offer = Offer([], {})
        self._report: Report = []

    def offer(self, offer: Offer) -> None:
        self._offer, self._starts_taken = offer, 0

    def take_report(self) -> Report:
        report, self._report = self._report, []
        return report

    def start(self, point: ResumePoint) -> None:
        self.offer(Offer([point.start] if point.start else [], {}))
        if self._saved:
            self._saved.stops_at_dead_ends = point.evaluation is None
        super().start(point)
        self._offer, self._report = Offer([], {}), []

    def _new_game(self, game: int) -> None:
        starts = self._offer.starts
        offer = self._starts_taken % len(starts) if starts else None
        self._start = None if offer is None else starts[offer]
        self._starts_taken += 1
        self._offer = self._offer._replace(repeats_success=False)  # That was said of the last game.
        self._held: list[np.ndarray | None] = []
        if self._saved:
            self._saved.start = self._start and self._start.state
        self._score = 0.0
        super()._new_game(game)
        has_moved = False
        if self._saved and self._start:
            self._saved.start, has_moved = None, self._saved.has_moved
            # A stream of its own, since the environment's begins with the same seed.
            seed = game_seed(self._seed, self._number, game)
            self._generator = np.random.default_rng(seed).spawn(1)[0]
        self._report.append(NewGame(offer, has_moved))

    def _start_episode(self, first: Any) -> None:
        super()._start_episode(first)
        self._seen = {self._saved.game.cell()} if self._saved else set()
        self._stalled_steps, self._unpaid = 0, 0.0

    def _play(self, action: Any) -> Outcome:
        out, row = self._out, self._row
        out.is_unscored[row] = self._start is not None
        if self._is_evaluation:
            return super()._play(action)
        mask = out.action_masks[row].copy() if out.action_masks.size else None
        explores = bool(self._start and self._start.explores and not self._actions.reals)
        chosen = out.actions[row].tolist()
        if explores:
            chosen = self._exploring(chosen, mask)
            action = self._to_env(chosen)
        imitates = self._archiving.imitates
        observation = out.observations[row].copy() if imitates else None
        outcome = super()._play(action)
        place, earned = None, outcome.own_reward
        if self._saved:
            self._score += outcome.reward  # What it goes on to pay is no score.
            out.recorded_scores[row] = self._score
            outcome, place = self._follow_cells(outcome, self._saved)
        info = outcome.info
        if explores and self._games.length >= EXPLORING_STEPS:
            outcome = outcome._replace(truncated=True)
        ending: Any = None
        if outcome.terminated or outcome.truncated:
            failure = "failed" if outcome.terminated else "cut off"
            ending = "won" if info.get("is_success") else failure
        move = Move(
            observation=observation,
            mask=mask if imitates else None,
            action=tuple(chosen) if imitates else (),
            reward=earned,
            level=str(info["level"]) if "level" in info else None,
            stages_cleared=int(info.get("stages_cleared", 0)),
            can_win="is_success" in info,
            keep_shortest=bool(info.get("keep_shortest")),
            is_dead_end=bool(info.get("dead_end")),
            place=place,
            ending=ending,
        )
        self._report.append(move)
        return outcome

    def _follow_cells(
        self, outcome: Outcome, saved: SavedStates
    ) -> tuple[Outcome, tuple[str, bytes] | None]:
        """Ends an episode that gets nowhere, and pays only on arrival in a cell or at the goal.

        Otherwise a leap into a pit would pay for its distance. Where penalties are only set
        against later rewards, the agent still tries turning back.
        """
        info, place = outcome.info, None
        is_dead_end = bool(info.get("dead_end"))
        cell = None if outcome.terminated or is_dead_end else saved.game.cell()
        self._stalled_steps += 1
        if cell is not None and cell not in self._seen:
            self._seen.add(cell)
            name = cell_name(cell)
            if self._start and name in self._offer.dead_ends.get(str(info.get("level", "")), ()):
                cell, is_dead_end = None, True
            else:
                self._stalled_steps, place = 0, (name, saved.save())
        penalty = min(0.0, outcome.reward) if self._archiving.pays_penalties else 0.0
        self._unpaid += outcome.reward - penalty
        paid = max(0.0, self._unpaid) if cell is not None or info.get("is_success") else 0.0
        self._unpaid -= paid
        has_stalled = self._stalled_steps >= MAX_STEPS_WITHOUT_A_NEW_CELL
        may_stall = self._offer.repeats_success or self._is_rebuilding
        if self._start or is_dead_end or not outcome.terminated:
            outcome = outcome._replace(info={**info, "dead_end": is_dead_end}, has_next_life=False)
        terminated = outcome.terminated or is_dead_end or (has_stalled and not may_stall)
        return outcome._replace(reward=paid + penalty, terminated=terminated), place

    def _exploring(self, chosen: list[Any], mask: np.ndarray | None) -> list[Any]:
        """Returns the action to play: the held one, or the best of its ranking that is allowed."""
        generator = self._generator
        if not self._held:
            is_held = generator.random() < HELD_SHARE
            ranking = 1 - generator.random(sum(self._actions.nvec)) if is_held else None
            self._held = [ranking] * int(generator.integers(1, MAX_STRETCH + 1))
        ranking = self._held.pop()
        if ranking is None:
            return chosen
        return self._actions.first_allowed(ranking if mask is None else ranking * mask)


def make_offers(envs: VecEnv, offers: list[Offer]) -> None:
    """Gives each environment the archive's offer for the coming rollout."""
    assert isinstance(envs, Pool)
    envs.ask_runners("offer", [(offer,) for offer in offers])


def take_reports(envs: VecEnv) -> list[Report]:
    """Returns what has happened in each environment since the last call."""
    assert isinstance(envs, Pool)
    return envs.ask_runners("take_report")
