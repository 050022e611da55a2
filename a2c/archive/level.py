"""One level's archive: what it keeps of the episodes, and where it starts new ones.

Until the level is won, episodes explore from its frontier, as in Go-Explore (Ecoffet et al. 2019,
arXiv:1901.10995). From then on they practise. Some start on a success, ever further from its goal
(Salimans and Chen 2018, arXiv:1812.03381), and the others shortly before a recent failure.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

from a2c.archive.steps import Step, numbered

MOST_SUCCESSES, MOST_FAILURES, MOST_DEAD_ENDS = 16, 16, 500
# Each new success must be learnt anew. So for this many updates, the first gives way only to one
# that has fewer conflicts, or less than this share of its steps. Then any shorter one will do.
UPDATES_TO_LEARN, MUCH_SHORTER = 300, 0.9
# A conflict may be unavoidable, so the search around it gets this many times the steps played so
# far, up to a limit. Those of its stage alone are too few where luck cleared that at once.
RETRY_RATIO, MOST_RETRY_STEPS = 4, 200_000
EXPLORING_SHARE = 0.6  # Of the starts in a cell, once it has had many visits.
EXPLORING_SHARE_BY_HEART = 0.9  # A policy that knows a success by heart tries little that is new.
VISITS_TO_EXPLORE = 4  # Half of that share is reached at this many.
SEARCH_SHARE = 0.75  # Of the starts, where a level has both a frontier and a success to practise.
BACKWARD_SHARE = 0.25  # Of the starts for practice.
CELLS_BEFORE_FAILURE = 6  # On average.
# Steps that the start moves after a win and a failure. They balance where a fifth are won.
BACK_AFTER_WIN, FORWARD_AFTER_FAILURE = 16, 4


class Choice(NamedTuple):
    """Where an episode is to start, and why."""

    step: Step
    kind: Literal["cell", "exploring", "backward", "failure"]
    cell: str | None = None


@dataclass
class Place:
    """The best arrival in one cell, and how many episodes have been there."""

    step: Step
    visits: int = 0


def start_probabilities(places: list[Place]) -> np.ndarray:
    """Favours the best trajectories, and few visits."""
    order = sorted(range(len(places)), key=lambda index: places[index].step.merit, reverse=True)
    ranks = np.argsort(order)
    weights = 1 / ((2 + ranks) * np.array([place.visits for place in places], float)) ** 2
    probabilities: np.ndarray = weights / weights.sum()
    return probabilities


@dataclass
class Level:
    """A success is a trajectory that wins the level, or clears as many of its stages as any has."""

    frontier: dict[str, Place] = field(default_factory=dict)
    successes: list[Step] = field(default_factory=list)  # A short one, and then the latest first.
    failures: list[Step] = field(default_factory=list)  # The latest first.
    dead_ends: set[str] = field(default_factory=set)  # Cells that led to one, and to no success.
    is_won: bool = False
    can_be_won: bool = False
    has_states: bool = False  # An episode has reached a cell, so there is somewhere to start.
    age: int = 0  # Of the first success, in updates.
    steps_played: int = 0
    retry_steps: int = MOST_RETRY_STEPS  # That are left.
    backward_steps: int = BACK_AFTER_WIN
    steps_due: int = 0  # Episodes start from the archive while this is positive.

    @property
    def stages_cleared(self) -> int:
        """The most stages that a trajectory has cleared."""
        return self.successes[0].stages_cleared if self.successes else 0

    @property
    def has_several_stages(self) -> bool:
        """Whether a trajectory has cleared a stage that did not win the level."""
        return bool(self.successes) and (not self.is_won or self.successes[0].stage > 0)

    @property
    def is_retrying(self) -> bool:
        """Whether the last stage is searched again, for a success with fewer conflicts."""
        if not self.successes or not self.successes[0].conflicts or not self.retry_steps:
            return False
        first = self.successes[0]
        before = (step.conflicts for step in first.back() if step.stage < first.stage)
        return first.conflicts > next(before, 0)

    def count_step(self) -> None:
        """Takes note of one step of any episode."""
        self.steps_played += 1
        if self.retry_steps == 1 and self.is_retrying:
            self.frontier.clear()
        self.retry_steps = max(self.retry_steps - 1, 0)

    def visit(self, cell: str, step: Step, *, keep_shortest: bool = False) -> None:
        """Takes an episode's first arrival in a cell."""
        self.has_states = True
        if self.is_retrying:
            is_wanted = self._is_before_conflict(step)
        else:
            is_wanted = not self.is_won and step.stages_cleared >= self.stages_cleared
        if is_wanted:
            place = self.frontier.setdefault(cell, Place(step))
            place.visits += 1
            if keep_shortest:
                place.step = min(place.step, step, key=lambda x: (x.conflicts, x.length))
            elif step.merit > place.step.merit:
                place.step = step

    def succeed(self, step: Step, *, wins: bool) -> None:
        """Takes a trajectory that has just won the level, or cleared one more of its stages."""
        progress, record = (wins, step.stages_cleared), (self.is_won, self.stages_cleared)
        if progress > record:
            self.successes, self.is_won, self.age = [step], wins, 0
            self.frontier.clear()
            self.retry_steps = min(RETRY_RATIO * self.steps_played, MOST_RETRY_STEPS)
            self.backward_steps = BACK_AFTER_WIN
            self.steps_due = 0 if wins else self.steps_due
        elif progress == record:
            first = self.successes[0]
            share = MUCH_SHORTER if self.age < UPDATES_TO_LEARN else 1
            is_better = (step.conflicts, step.length) < (first.conflicts, share * first.length)
            has_fewer_conflicts = step.conflicts < first.conflicts
            # Until the win, the frontier goes on from the first, so a shorter one is too late.
            if is_better and (wins or (has_fewer_conflicts and self.is_retrying)):
                self.successes, self.age = [step, *self.successes], 0
                if has_fewer_conflicts:
                    self.frontier.clear()
            else:
                self.successes.insert(1, step)
            del self.successes[MOST_SUCCESSES:]
        if self.dead_ends:
            self.dead_ends -= {x.cell for x in step.back()}

    def fail(self, step: Step, *, is_dead_end: bool = False) -> None:
        """Takes a trajectory that has ended in failure.

        A dead end may show long after the wrong turn, too late for a discounted return. So each
        one makes a dead end of the cell before it, until that is a cell of a success.
        """
        if not self.is_won and step.stages_cleared >= self.stages_cleared:
            return
        self.failures = [step, *self.failures][:MOST_FAILURES]
        if is_dead_end and len(self.dead_ends) < MOST_DEAD_ENDS:
            cells = (x.cell for x in step.back() if x.cell and x.cell not in self.dead_ends)
            cell = next(cells, None)
            leads_on = {x.cell for x in numbered(self.successes) if x.cell}
            if cell and leads_on and cell not in leads_on:  # An old run's success has no cells.
                self.dead_ends.add(cell)

    def move_backward_start(self, *, has_succeeded: bool) -> None:
        """Takes the outcome of an episode that began on a success."""
        steps = self.backward_steps + (BACK_AFTER_WIN if has_succeeded else -FORWARD_AFTER_FAILURE)
        longest = max((success.length for success in self.successes), default=1)
        self.backward_steps = min(max(steps, 1), longest)

    def choose(
        self, count: int, generator: np.random.Generator, *, by_heart: bool = False
    ) -> list[Choice]:
        """Returns up to `count` starts. There are fewer where a trajectory has no saved state."""
        if (is_retrying := self.is_retrying) and not self.frontier:
            clean = filter(self._is_before_conflict, self.successes[0].back())
            self.frontier = {f"step {x.length}": Place(x, visits=1) for x in clean if x.state}
        knows_by_heart = by_heart and bool(self.successes)
        # Stages that are learnt by heart need no practice.
        share = SEARCH_SHARE if is_retrying or (self.successes and not by_heart) else 1
        searches = generator.binomial(count, share) if self.frontier else 0
        choices = list(self._search(searches, generator, knows_by_heart))
        if self.successes:
            choices += filter(None, (self._practice(generator) for _ in range(count - searches)))
        return choices

    def by_worth(self) -> list[Step]:
        """Returns the trajectories that it keeps, with those that it could best spare last."""
        places = list(self.frontier.values())
        order = np.argsort(-start_probabilities(places), kind="stable") if places else ()
        first, others = self.successes[:1], self.successes[1:]
        return [*first, *(places[index].step for index in order), *self.failures, *others]

    def keep_only(self, kept: dict[Step, None]) -> None:
        """Forgets all other trajectories."""
        self.frontier = {cell: each for cell, each in self.frontier.items() if each.step in kept}
        self.successes = [step for step in self.successes if step in kept]
        self.failures = [step for step in self.failures if step in kept]
        self.is_won &= bool(self.successes)

    def _is_before_conflict(self, step: Step) -> bool:
        first = self.successes[0]
        return step.conflicts < first.conflicts and step.stage == first.stage

    def _search(
        self, count: int, generator: np.random.Generator, knows_by_heart: bool
    ) -> Iterator[Choice]:
        if not count:
            return
        cells, places = list(self.frontier), list(self.frontier.values())
        for index in generator.choice(len(places), count, p=start_probabilities(places)):
            visits = places[index].visits
            share = EXPLORING_SHARE * visits / (visits + VISITS_TO_EXPLORE)
            share = EXPLORING_SHARE_BY_HEART if knows_by_heart else share
            explores = self.can_be_won and generator.random() < share
            yield Choice(places[index].step, "exploring" if explores else "cell", cells[index])

    def _practice(self, generator: np.random.Generator) -> Choice | None:
        if not self.failures or generator.random() < BACKWARD_SHARE:
            success = self.successes[generator.integers(len(self.successes))]
            saved = [step for step in success.back() if step.state]
            latest = success.length - self.backward_steps
            steps = [step for step in saved if step.length <= latest] or saved[-1:]
            return Choice(steps[0], "backward") if steps else None
        failure = self.failures[generator.integers(len(self.failures))]
        earlier = (step for step in failure.back() if step.state)
        steps = list(islice(earlier, generator.geometric(1 / CELLS_BEFORE_FAILURE)))
        return Choice(steps[-1], "failure") if steps else None
