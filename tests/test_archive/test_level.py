"""What one level's archive keeps, and where it starts episodes."""

import numpy as np
import pytest

from a2c.archive.level import (
    BACK_AFTER_WIN,
    CELLS_BEFORE_FAILURE,
    MOST_SUCCESSES,
    RETRY_RATIO,
    UPDATES_TO_LEARN,
    Level,
    Place,
    start_probabilities,
)
from a2c.archive.steps import Step


def trajectory(length, **last):
    step = None
    for _ in range(length - 1):
        step = Step(step, state=b"s")
    return Step(step, **last)


def choices(level, kind):
    drawn = level.choose(2000, np.random.default_rng(0))
    return [choice.step.length for choice in drawn if choice.kind == kind]


def test_high_scores_and_rarely_visited_places_are_favoured():
    places = [Place(Step(None, score=score), visits) for score, visits in [(1, 1), (9, 3), (5, 2)]]
    weights = 1 / np.array([16, 4 * 9, 9 * 4])
    assert start_probabilities(places) == pytest.approx(weights / weights.sum())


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


def test_stages_that_are_known_by_heart_get_no_practice_and_the_next_mostly_held_actions():
    level = Level({"a": Place(Step(None), visits=1)}, successes=[trajectory(9)], can_be_won=True)
    kinds = [choice.kind for choice in level.choose(2000, np.random.default_rng(0), by_heart=True)]
    assert set(kinds) == {"exploring", "cell"} and choices(level, "backward")
    assert kinds.count("exploring") / 2000 == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("can_be_won", [False, True])
def test_actions_are_held_only_where_there_is_a_goal_to_look_for(can_be_won):
    level = Level({"a": Place(Step(None), visits=4)}, can_be_won=can_be_won)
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
    assert [step.length for step in level.successes] == [1, *range(40, 41 - MOST_SUCCESSES, -1)]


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
        100 - CELLS_BEFORE_FAILURE, abs=0.5
    )


def test_fewer_conflicts_outrank_a_higher_score_and_fewer_steps():
    level = Level()
    for cell, score, conflicts in [("a", 9, 1), ("a", 1, 0), ("a", 9, 1), ("b", 20, 1)]:
        level.visit(cell, Step(None, score=score, conflicts=conflicts))
    assert level.frontier["a"].step.score == 1
    level.frontier["a"].visits = 1
    assert start_probabilities(list(level.frontier.values())) == pytest.approx([9 / 13, 4 / 13])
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
