"""What one level's archive keeps, and where it starts episodes."""

import numpy as np
import pytest

from a2c.archive.level import (
    BACK_AFTER_WIN,
    MAX_SUCCESSES,
    MEAN_CELLS_BEFORE_FAILURE,
    RETRY_RATIO,
    UPDATES_TO_LEARN,
    Frontier,
    Level,
    Place,
    Step,
)


def trajectory(length, **last):
    step = None
    for _ in range(length - 1):
        step = Step(step, state=b"s")
    return Step(step, **last)


def choices(level, kind):
    drawn = level.choose(2000, np.random.default_rng(0))
    return [choice.step.length for choice in drawn if choice.kind == kind]


def test_high_scores_and_rarely_visited_places_are_favoured():
    cells = [("a", 1, 1), ("b", 9, 3), ("c", 5, 2)]
    places = {cell: Place(Step(None, score=score), visits) for cell, score, visits in cells}
    assert Frontier(places).weights() == pytest.approx(1 / np.array([16, 4 * 9, 9 * 4]))


def draw_by_sorting(frontier, count, generator):
    """The slow way to draw cells, which ranks them all anew."""
    cells, places = list(frontier), list(frontier.values())
    keys = [(place.step.conflicts, -place.step.score) for place in places]
    ranks = np.argsort(sorted(range(len(keys)), key=keys.__getitem__))
    weights = 1 / ((2 + ranks) * np.array([place.visits for place in places], float)) ** 2
    return [cells[i] for i in generator.choice(len(cells), count, p=weights / weights.sum())]


@pytest.mark.parametrize("keep_shortest", [False, True])
def test_a_frontier_draws_as_if_it_sorted_its_cells_and_so_does_a_reloaded_one(keep_shortest):
    frontier, random = Frontier(), np.random.default_rng(0)
    for seed in range(40):
        for cell, length, score, conflicts in random.integers([200, 9, 5, 3], size=(20, 4)):
            step = trajectory(length + 1, score=score, conflicts=conflicts)
            frontier.add(str(cell), step, keep_shortest=keep_shortest)
            frontier.count_start(str(score))
        expected = draw_by_sorting(frontier, 50, np.random.default_rng(seed))
        assert frontier.draw(50, np.random.default_rng(seed)) == expected
        assert Frontier(dict(frontier)).draw(50, np.random.default_rng(seed)) == expected


def test_choosing_starts_reads_none_of_a_large_frontiers_scores():
    steps = [Step(None, score=score) for score in range(1000)]
    level = Level(Frontier({str(step.score): Place(step, 1) for step in steps}))
    for step in steps:
        del step.score  # Ranking the cells again would raise an AttributeError.
    assert len(level.choose(8, np.random.default_rng(0))) == 8


def test_a_success_shows_that_its_cells_are_no_dead_ends():
    level = Level()
    level.succeed(Step(None, cell="c"), wins=True)
    for cell in "abc":
        level.fail(Step(Step(None, cell=cell)), is_dead_end=True)
    level.succeed(Step(Step(None, cell="a")), wins=True)
    assert level.dead_ends == {"b"}


def test_a_cell_keeps_its_best_arrival_and_counts_them_all():
    level = Level()
    for score in (2, 5, 3):
        level.visit("a", Step(None, score=score))
    assert (level.frontier["a"].step.score, level.frontier["a"].visits) == (5, 3)


def test_a_cell_keeps_its_shortest_arrival_if_the_environment_asks_for_that():
    level = Level()
    for length, score, conflicts in [(5, 2, 0), (3, 1, 0), (9, 7, 0), (2, 9, 1)]:
        level.visit("a", trajectory(length, score=score, conflicts=conflicts), keep_shortest=True)
    assert level.frontier["a"].step.length == 3


def test_stages_that_are_memorised_get_no_practice_and_the_next_mostly_held_actions():
    frontier = Frontier({"a": Place(Step(None), visits=1)})
    level = Level(frontier, successes=[trajectory(9)], can_be_won=True)
    kinds = [choice.kind for choice in level.choose(2000, np.random.default_rng(0), memorizes=True)]
    assert set(kinds) == {"exploring", "cell"} and choices(level, "backward")
    assert kinds.count("exploring") / 2000 == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("can_be_won", [False, True])
def test_actions_are_held_only_where_there_is_a_goal_to_look_for(can_be_won):
    level = Level(Frontier({"a": Place(Step(None), visits=4)}), can_be_won=can_be_won)
    assert len(choices(level, "exploring")) / 2000 == pytest.approx(0.3 * can_be_won, abs=0.04)


def test_a_new_success_stays_first_unless_another_is_much_shorter():
    level = Level()

    def first_after(length):
        level.succeed(trajectory(length), wins=True)
        return level.successes[0].length

    assert [first_after(length) for length in (100, 90, 89, 88)] == [100, 100, 89, 89]
    level.age = UPDATES_TO_LEARN
    assert [first_after(length) for length in (88, 87)] == [88, 88]


def test_the_latest_successes_follow_the_first():
    level = Level()
    for length in range(1, 41):
        level.succeed(trajectory(length), wins=True)
    assert [step.length for step in level.successes] == [1, *range(40, 41 - MAX_SUCCESSES, -1)]


def test_one_more_stage_outranks_any_shorter_trajectory_and_moves_the_frontier():
    level = Level()
    level.visit("in the first", trajectory(3))
    level.succeed(trajectory(10, stages_cleared=1), wins=False)
    level.succeed(trajectory(50, stages_cleared=2), wins=False)
    level.succeed(trajectory(5, stages_cleared=1), wins=False)
    level.succeed(trajectory(20, stages_cleared=2), wins=False)
    level.visit("in the second", trajectory(7, stages_cleared=1))
    level.visit("in the third", trajectory(55, stages_cleared=2))
    assert [step.length for step in level.successes] == [50, 20]
    assert list(level.frontier) == ["in the third"] and not level.is_won


def test_the_start_moves_back_from_the_goal_while_a_fifth_of_the_episodes_win():
    level = Level()
    level.succeed(trajectory(200), wins=True)
    assert set(choices(level, "backward")) == {200 - BACK_AFTER_WIN}
    for has_succeeded in [True, False, False, False, False] * 3 + [True] * 2:
        level.move_backward_start(has_succeeded=has_succeeded)
    assert set(choices(level, "backward")) == {200 - 3 * BACK_AFTER_WIN}
    for _ in range(100):
        level.move_backward_start(has_succeeded=True)
    assert set(choices(level, "backward")) == {1}
    list(level.successes[0].back())[-1].state = None
    assert set(choices(level, "backward")) == {2}


def test_practice_starts_shortly_before_a_failure():
    level = Level()
    level.fail(trajectory(30))
    assert not level.failures
    level.succeed(trajectory(500), wins=True)
    level.fail(trajectory(100))
    starts = choices(level, "failure")
    assert max(starts) == 99 and np.mean(starts) == pytest.approx(
        100 - MEAN_CELLS_BEFORE_FAILURE, abs=0.5
    )


def test_fewer_conflicts_outrank_a_higher_score_and_fewer_steps():
    level = Level()
    for cell, score, conflicts in [("a", 9, 1), ("a", 1, 0), ("a", 9, 1), ("b", 20, 1)]:
        level.visit(cell, Step(None, score=score, conflicts=conflicts))
    assert level.frontier["a"].step.score == 1
    assert level.frontier.weights() == pytest.approx([1 / (2 * 3) ** 2, 1 / (3 * 1) ** 2])
    for length, conflicts in [(10, 1), (50, 0), (5, 1)]:
        level.succeed(trajectory(length, conflicts=conflicts), wins=True)
    assert level.successes[0].length == 50


def with_a_conflict_in_its_success(wins):
    """The search took 10 steps, and the conflict is in the third."""
    level = Level()
    for _ in range(10):
        level.count_step()
    conflict = trajectory(3, conflicts=1, state=b"s")
    level.succeed(Step(conflict, conflicts=1, stages_cleared=1), wins=wins)
    return level


@pytest.mark.parametrize("wins", [False, True])
def test_the_search_stays_in_a_stage_until_its_success_has_no_conflicts(wins):
    level = with_a_conflict_in_its_success(wins)
    level.visit("in the next stage", Step(level.successes[0], conflicts=1, stages_cleared=1))
    assert set(choices(level, "cell")) == {1, 2} and choices(level, "backward")
    level.visit("around it", trajectory(7))
    assert set(choices(level, "cell")) == {1, 2, 7}
    level.succeed(clean := trajectory(20, stages_cleared=1), wins=wins)
    level.visit("in the next stage", Step(clean, stages_cleared=1))
    assert level.successes[0] is clean
    assert list(level.frontier) == ([] if wins else ["in the next stage"])


@pytest.mark.parametrize("wins", [False, True])
def test_the_search_gives_up_for_good_on_a_conflict_that_it_cannot_avoid(wins):
    level = with_a_conflict_in_its_success(wins)
    for _ in range(10 * RETRY_RATIO):
        assert level.choose(1, np.random.default_rng(0)) and level.frontier
        level.count_step()
    level.succeed(trajectory(2, conflicts=1, stages_cleared=1), wins=wins)
    assert not choices(level, "cell")
    level.visit("in the next stage", Step(level.successes[0], conflicts=1, stages_cleared=1))
    assert list(level.frontier) == ([] if wins else ["in the next stage"])


def test_a_stage_that_luck_cleared_at_once_is_searched_again_for_as_long_as_any():
    level = Level()
    for _ in range(10):
        level.count_step()
    level.succeed(first := trajectory(3, stages_cleared=1), wins=False)
    level.count_step()
    level.succeed(Step(first, conflicts=1, stages_cleared=2), wins=False)
    for _ in range(11 * RETRY_RATIO):
        assert level.is_retrying
        level.count_step()
    assert not level.is_retrying


def test_a_conflict_in_an_earlier_stage_holds_up_no_later_one():
    level = with_a_conflict_in_its_success(wins=False)
    assert level.is_retrying
    level.succeed(Step(level.successes[0], conflicts=1, stages_cleared=2), wins=False)
    assert not level.is_retrying and not level.frontier
