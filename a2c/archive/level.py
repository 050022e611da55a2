"""The trajectories that the archive keeps of one level, and the choice of where episodes start.

Until the level is won, episodes search from its frontier, as in Go-Explore (Ecoffet et al. 2019,
arXiv:1901.10995). After that they practise. Some start on a success, ever further from its goal
(Salimans and Chen 2018, arXiv:1812.03381), and the others start shortly before a recent failure.

The package's docstring defines the terms.
"""

import zlib
from array import array
from bisect import bisect_left, insort
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np

BYTES_PER_STEP = 500  # The memory of a step's Python objects.
CONFLICT_WINDOW = 150  # Within a stage, a step is compared with this many steps before it.

MAX_SUCCESSES = 16
MAX_FAILURES = 16
MAX_DEAD_ENDS = 500
# Each new best success must be learnt from scratch. So for this many updates, the best success is
# replaced only by a success with fewer conflicts, or with under `MUCH_SHORTER` of its length.
UPDATES_TO_LEARN = 300
MUCH_SHORTER = 0.9
# A conflict may be unavoidable, so the search for a way around it has a budget: this many times
# the steps that the level has had so far. The steps of the last stage alone would be too small a
# measure, since luck may have cleared that stage at once.
RETRY_RATIO = 4
MAX_RETRY_STEPS = 200_000

# The share of the starts that search, where a level has both a frontier and a success to practise.
SEARCH_SHARE = 0.75
# The share of the starts in a much-visited cell that explore with random actions. A cell reaches
# half of this share at `VISITS_TO_EXPLORE` visits.
EXPLORING_SHARE = 0.6
VISITS_TO_EXPLORE = 4
# A policy that has memorised a success tries little that is new, so more of its starts explore.
EXPLORING_SHARE_WHEN_MEMORIZED = 0.9
# The share of the practice that starts on a success. The rest starts before a failure.
BACKWARD_SHARE = 0.25
MEAN_CELLS_BEFORE_FAILURE = 6
# How many steps the start on a success moves after each episode. The two moves balance where a
# fifth of the episodes win.
BACK_AFTER_WIN = 16
FORWARD_AFTER_FAILURE = 4


@dataclass(eq=False, slots=True, repr=False)
class Step:
    """One step of a game. It also stands for the trajectory from the true start up to this step.

    Each step links to the step before it, so trajectories that branch share their beginning.
    """

    previous: "Step | None"
    observation: np.ndarray | None = None  # Before the action. It is kept only for imitation.
    mask: np.ndarray | None = None  # Of the actions that were allowed.
    action: tuple[int, ...] = ()
    state: bytes | None = None  # The environment's state after the action, if `cell` is set.
    score: float = 0.0  # Of the whole trajectory.
    stages_cleared: int = 0  # After the action.
    cell: str | None = None  # The cell that the action led into, if it was new to the episode.
    error: float = 1.0  # The policy's probability of any other action, when last imitated.
    checksum: int = 0  # Of the frame stack.
    conflicts: int = 0  # In the whole trajectory.
    length: int = field(init=False)  # Of the whole trajectory.

    def __post_init__(self) -> None:
        self.length = 1 + (self.previous.length if self.previous else 0)

    @property
    def nbytes(self) -> int:
        arrays = (each.nbytes for each in (self.observation, self.mask) if each is not None)
        return BYTES_PER_STEP + sum(arrays) + len(self.state or b"") + len(self.cell or "")

    @property
    def stage(self) -> int:
        """The number of stages that had been cleared before this step."""
        return self.previous.stages_cleared if self.previous else 0

    def back(self) -> Iterator["Step"]:
        """Yields this step and then the steps before it, back to the true start."""
        step: Step | None = self
        while step:
            yield step
            step = step.previous

    def count_conflicts(self, num_stack: int, success_by_checksum: dict[int, "Step"]) -> None:
        """Fills in `checksum` and `conflicts`.

        `success_by_checksum` has the steps of the level's best success, which serve for the
        comparison with earlier stages.
        """
        for step in islice(self.back(), num_stack):
            self.checksum = zlib.crc32(np.asarray(step.observation).data, self.checksum)
        if self.previous is None:
            return
        match = success_by_checksum.get(self.checksum)
        if match is None or match.stage >= self.stage:
            recent = islice(self.previous.back(), CONFLICT_WINDOW)
            match = next((step for step in recent if step.checksum == self.checksum), None)
        is_conflict = match is not None and match.action != self.action
        self.conflicts = self.previous.conflicts + is_conflict


def missing_steps(trajectory: Step, known: Container[Step]) -> list[Step]:
    """Returns the trajectory's steps that are not in `known`, in the order of play."""
    steps = []
    for step in trajectory.back():
        if step in known:
            break
        steps.append(step)
    return steps[::-1]


def number_steps(trajectories: Iterable[Step]) -> dict[Step, int]:
    """Gives each step of the trajectories one number, which is above that of the step before it."""
    numbers: dict[Step, int] = {}
    for trajectory in trajectories:
        for step in missing_steps(trajectory, numbers):
            numbers[step] = len(numbers)
    return numbers


class Place(NamedTuple):
    """The best trajectory to one cell, and the number of episodes that have been in the cell."""

    step: Step
    visits: int


class Frontier(Mapping[str, Place]):
    """The cells that a search can start from, by name.

    Cells are ranked by their trajectories: the fewest conflicts first, then the highest score, then
    the oldest cell. A cell's weight in a draw is 1 / ((2 + rank) * visits)^2.

    There can be a hundred thousand cells, and a draw at every update. So the ranking is kept sorted
    as cells arrive, and a draw reads only two flat arrays.
    """

    def __init__(self, places: Mapping[str, Place] | None = None) -> None:
        places = places or {}
        # A cell's index in these is the order in which it was found.
        self._cells = list(places)
        self._steps = [place.step for place in places.values()]
        self._visits = array("d", (place.visits for place in places.values()))
        self._index_of = {cell: index for index, cell in enumerate(self._cells)}
        self._ranking = array("q", sorted(range(len(places)), key=self._rank_key))

    def __len__(self) -> int:
        return len(self._cells)

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __getitem__(self, cell: str) -> Place:
        index = self._index_of[cell]
        return Place(self._steps[index], int(self._visits[index]))

    def add(self, cell: str, step: Step, *, keep_shortest: bool = False) -> None:
        """Counts an arrival in `cell`, and keeps its trajectory if that is the cell's best."""
        index = self._index_of.setdefault(cell, len(self._cells))
        if index == len(self._cells):
            self._cells.append(cell)
            self._steps.append(step)
            self._visits.append(0)
            insort(self._ranking, index, key=self._rank_key)
        self._visits[index] += 1

        best = self._steps[index]
        if keep_shortest:
            is_better = (step.conflicts, step.length) < (best.conflicts, best.length)
        else:
            is_better = (step.conflicts, -step.score) < (best.conflicts, -best.score)
        if is_better:
            old_rank = bisect_left(self._ranking, self._rank_key(index), key=self._rank_key)
            del self._ranking[old_rank]
            self._steps[index] = step
            insort(self._ranking, index, key=self._rank_key)

    def count_start(self, cell: str) -> None:
        """Counts an episode that starts in `cell` as a visit, if the cell is still here."""
        if cell in self._index_of:
            self._visits[self._index_of[cell]] += 1

    def weights(self) -> np.ndarray:
        """Returns each cell's weight in a draw, in the order of iteration."""
        weights = np.empty(len(self))
        weights[np.asarray(self._ranking)] = np.arange(2.0, 2 + len(self))
        # In place, because allocating arrays of this size costs more than the arithmetic.
        weights *= np.asarray(self._visits)
        weights *= weights
        return np.reciprocal(weights, out=weights)

    def draw(self, count: int, generator: np.random.Generator) -> list[str]:
        """Returns `count` cells, drawn by their weights and with replacement."""
        weights = self.weights()
        totals = np.cumsum(weights, out=weights)
        indices = totals.searchsorted(generator.random(count) * totals[-1], side="right")
        return [self._cells[index] for index in indices]

    def trajectories(self) -> list[Step]:
        """Returns each cell's trajectory, with the likeliest to be drawn first."""
        return [self._steps[index] for index in np.argsort(-self.weights(), kind="stable")]

    def _rank_key(self, index: int) -> tuple[int, float, int]:
        step = self._steps[index]
        return step.conflicts, -step.score, index


class Choice(NamedTuple):
    """The step after which an episode is to start, and the reason for it.

    A "cell" start is in a cell of the frontier, and so is an "exploring" start, which also takes
    random actions. A "backward" start is on a success, and a "failure" start is before a failure.
    """

    step: Step
    kind: Literal["cell", "exploring", "backward", "failure"]
    cell: str | None = None


@dataclass
class Level:
    """All that the archive knows of one level. Checkpoints hold the fields under these names."""

    frontier: Frontier = field(default_factory=Frontier)
    successes: list[Step] = field(default_factory=list)  # The best, and then the others by recency.
    failures: list[Step] = field(default_factory=list)  # The latest first.
    dead_ends: set[str] = field(default_factory=set)  # Cells that led only to a dead end.
    is_won: bool = False
    can_be_won: bool = False  # The environment reports `is_success`.
    has_states: bool = False  # An episode has reached a cell, so there is somewhere to start.
    age: int = 0  # The updates since the best success was found.
    steps_played: int = 0
    retry_steps: int = MAX_RETRY_STEPS  # What is left of the budget for avoiding a conflict.
    backward_steps: int = BACK_AFTER_WIN  # How far before a success's end its practice starts.
    steps_due: int = 0  # Episodes start from saved states while this is positive.

    @property
    def stages_cleared(self) -> int:
        """The most stages that a trajectory has cleared."""
        return self.successes[0].stages_cleared if self.successes else 0

    @property
    def is_retrying(self) -> bool:
        """Whether the best success has a conflict in its last stage, which is searched again."""
        if not self.successes or not self.successes[0].conflicts or not self.retry_steps:
            return False
        best = self.successes[0]
        before_last_stage = (step.conflicts for step in best.back() if step.stage < best.stage)
        return best.conflicts > next(before_last_stage, 0)

    def count_step(self) -> None:
        self.steps_played += 1
        if self.retry_steps == 1 and self.is_retrying:  # The search around the conflict gives up.
            self.frontier = Frontier()
        self.retry_steps = max(self.retry_steps - 1, 0)

    def visit(self, cell: str, step: Step, *, keep_shortest: bool = False) -> None:
        """Records an episode's first arrival in a cell, if the search has a use for that cell."""
        self.has_states = True
        if self.is_retrying:
            is_wanted = self._avoids_conflict(step)
        else:
            is_wanted = not self.is_won and step.stages_cleared >= self.stages_cleared
        if is_wanted:
            self.frontier.add(cell, step, keep_shortest=keep_shortest)

    def succeed(self, step: Step, *, wins: bool) -> None:
        """Records a trajectory that has just won the level, or cleared one more of its stages."""
        progress = (wins, step.stages_cleared)
        record = (self.is_won, self.stages_cleared)
        if progress > record:  # The level starts over from this success.
            self.successes, self.is_won, self.age = [step], wins, 0
            self.frontier = Frontier()
            self.retry_steps = min(RETRY_RATIO * self.steps_played, MAX_RETRY_STEPS)
            self.backward_steps = BACK_AFTER_WIN
            if wins:
                self.steps_due = 0
        elif progress == record:
            self._add_success(step)
        if self.dead_ends:
            self.dead_ends -= {each.cell for each in step.back()}

    def fail(self, step: Step, *, is_dead_end: bool = False) -> None:
        """Records a trajectory that has ended in failure.

        A dead end may show long after the wrong turn, too late for a discounted return. So each
        arrival at a dead end marks the cell before it as a dead end too. The marks spread back
        until they meet a cell of a success, which is where the wrong turn was taken.
        """
        if not self.is_won and step.stages_cleared >= self.stages_cleared:
            return  # No success goes further, so there is nothing to practise yet.
        self.failures = [step, *self.failures][:MAX_FAILURES]
        if is_dead_end and len(self.dead_ends) < MAX_DEAD_ENDS:
            cells = (each.cell for each in step.back() if each.cell)
            last_unmarked = next((cell for cell in cells if cell not in self.dead_ends), None)
            on_successes = {each.cell for each in number_steps(self.successes) if each.cell}
            # Without any cell of a success, nothing would stop the marks from spreading.
            if last_unmarked and on_successes and last_unmarked not in on_successes:
                self.dead_ends.add(last_unmarked)

    def move_backward_start(self, *, has_succeeded: bool) -> None:
        """Moves the start on the successes, given the outcome of an episode that began there."""
        steps = self.backward_steps + (BACK_AFTER_WIN if has_succeeded else -FORWARD_AFTER_FAILURE)
        longest = max((success.length for success in self.successes), default=1)
        self.backward_steps = min(max(steps, 1), longest)

    def choose(
        self, count: int, generator: np.random.Generator, *, memorizes: bool = False
    ) -> list[Choice]:
        """Returns up to `count` starts. There are fewer where a trajectory has no saved state."""
        is_retrying = self.is_retrying
        if is_retrying and not self.frontier:  # Search again from the best success's own states.
            steps = [x for x in self.successes[0].back() if x.state and self._avoids_conflict(x)]
            self.frontier = Frontier({f"step {step.length}": Place(step, 1) for step in steps})
        # Stages that are memorised need no practice.
        needs_practice = is_retrying or (bool(self.successes) and not memorizes)
        searches = 0
        if self.frontier:
            searches = generator.binomial(count, SEARCH_SHARE if needs_practice else 1)
        choices = []
        for cell in self.frontier.draw(searches, generator) if searches else ():
            step, visits = self.frontier[cell]
            share = EXPLORING_SHARE * visits / (visits + VISITS_TO_EXPLORE)
            if memorizes and self.successes:
                share = EXPLORING_SHARE_WHEN_MEMORIZED
            explores = self.can_be_won and generator.random() < share
            choices.append(Choice(step, "exploring" if explores else "cell", cell))
        if self.successes:
            practice = [self._practice_start(generator) for _ in range(count - searches)]
            choices += [choice for choice in practice if choice]
        return choices

    def trajectories(self) -> list[Step]:
        """Returns all trajectories that the level keeps, with the most useful first."""
        best, others = self.successes[:1], self.successes[1:]
        return [*best, *self.frontier.trajectories(), *self.failures, *others]

    def keep_only(self, kept: Container[Step]) -> None:
        places = self.frontier.items()
        self.frontier = Frontier({cell: place for cell, place in places if place.step in kept})
        self.successes = [step for step in self.successes if step in kept]
        self.failures = [step for step in self.failures if step in kept]
        self.is_won &= bool(self.successes)

    def _add_success(self, success: Step) -> None:
        """Adds a success that goes exactly as far as the best one."""
        best = self.successes[0]
        has_fewer_conflicts = success.conflicts < best.conflicts
        if self.is_won:
            share = MUCH_SHORTER if self.age < UPDATES_TO_LEARN else 1
            is_better = (success.conflicts, success.length) < (best.conflicts, share * best.length)
        else:
            # The frontier already goes on from the best success, so a shorter one comes too late.
            is_better = has_fewer_conflicts and self.is_retrying
        self.successes.insert(0 if is_better else 1, success)
        del self.successes[MAX_SUCCESSES:]
        if is_better:
            self.age = 0
            if has_fewer_conflicts:
                self.frontier = Frontier()

    def _avoids_conflict(self, step: Step) -> bool:
        """Returns whether `step` is in the best success's last stage, with fewer conflicts."""
        best = self.successes[0]
        return step.conflicts < best.conflicts and step.stage == best.stage

    def _practice_start(self, generator: np.random.Generator) -> Choice | None:
        if not self.failures or generator.random() < BACKWARD_SHARE:
            success = self.successes[generator.integers(len(self.successes))]
            with_states = [step for step in success.back() if step.state]
            if not with_states:
                return None
            max_length = success.length - self.backward_steps
            early_enough = (step for step in with_states if step.length <= max_length)
            return Choice(next(early_enough, with_states[-1]), "backward")
        failure = self.failures[generator.integers(len(self.failures))]
        cells_back = generator.geometric(1 / MEAN_CELLS_BEFORE_FAILURE)
        steps = list(islice((step for step in failure.back() if step.state), cells_back))
        return Choice(steps[-1], "failure") if steps else None
