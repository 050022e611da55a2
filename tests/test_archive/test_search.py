"""Episodes that start from the archive, and the trajectories that they add to it."""

import json
import pickle
import threading
import zlib
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import a2c
from a2c.archive import states
from a2c.archive.level import number_steps
from a2c.archive.runner import MAX_STEPS_WITHOUT_A_NEW_CELL, Offer, cell_name
from a2c.envs.emulator import Emulator
from a2c.envs.vector.interface import ResumePoint
from a2c.errors import UsageError
from tests.running import assert_same_run, call, games, rows, same_weights, saved, train
from tests.test_archive.playing import BACK, ROPE, SEARCH, SLIP, WALK, coin_flips, playing, steps_of
from tests.test_envs.test_wrappers import DropsEverything
from tests.toy_envs import Tightrope


class Skips(gym.Wrapper):
    def step(self, action):
        total = 0.0
        for _ in range(3):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += reward
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class Swaps(gym.ActionWrapper):
    def action(self, action):
        return 1 - action


class WalksAtReset(gym.Wrapper):
    def reset(self, **arguments):
        self.env.reset(**arguments)
        observation, *_, info = self.env.step(WALK)
        return observation, info


@pytest.mark.parametrize("slip", ["fall", "dead_end", "stay"])
@pytest.mark.parametrize("wrappers", [(), (Skips,), (Swaps,), (Skips, Swaps)])
@pytest.mark.parametrize("inside", [False, True])
def test_each_success_wins_when_it_is_played_from_the_true_start(slip, wrappers, inside):
    def make(wrappers=wrappers):
        env = Tightrope(30, slip)
        for wrapper in wrappers:
            env = wrapper(env)
        return env

    settings = {k: v for k, v in SEARCH.items() if k != "env_name"} | {"num_processes": 2}
    given = {"env": make} if inside else {"env": partial(make, ()), "env_wrapper": wrappers}
    with playing(**settings, **given) as run:
        run.play(np.random.default_rng(0).integers(2, size=(400, 2)))
    successes = run.archive.levels[""].successes
    assert len(successes) > 2
    for success in successes:
        observation, _ = (env := make()).reset()
        for step in steps_of(success):
            assert (step.observation == observation).all()
            observation, _, terminated, _, info = env.step(*step.action)
            assert not info["dead_end"] and terminated == (step is success)
        assert info["is_success"]


def test_a_wrapper_that_plays_at_a_reset_leaves_gaps_which_a_whole_success_outranks():
    with playing(**SEARCH, env_kwargs={"length": 6}, env_wrapper=WalksAtReset) as run:
        run.play([WALK, SLIP, SLIP] + [WALK] * 30)
    first, *others = run.archive.levels[""].successes
    assert (first.length, first.conflicts) == (5, 0)
    assert any(step.length < 5 and step.conflicts for step in others)


def test_failures_before_the_first_cell_are_followed_by_nothing():
    with playing(**SEARCH) as run:
        run.play([SLIP] * 50 + [WALK, SLIP])
    assert run.archive.levels[""].steps_due == 1000


def test_no_success_is_longer_than_a_game_may_be():
    for limit, can_win in [(19, False), (20, True)]:
        with playing(**SEARCH, max_episode_length=limit) as run:
            run.play([WALK] * 10 + [SLIP] + [WALK] * 100)
        assert any(move.ending == "won" for move in run.moves)
        assert run.archive.levels[""].is_won == can_win


def test_a_success_has_the_observations_that_the_wrappers_give():
    wrapper = 'gymnasium.wrappers:FrameStackObservation {"stack_size": 2}'
    with playing(
        **ROPE, self_imitation_coef=1.0, env_kwargs={"length": 3}, env_wrapper=wrapper
    ) as run:
        run.play([0, 1, 0, 0, 0])
    (success,) = run.archive.levels[""].successes
    assert [step.observation[::2].tolist() for step in steps_of(success)] == [
        [0, 0],
        [0, 1],
        [1, 2],
    ]


def test_a_game_that_has_lost_a_life_is_no_success():
    class Lives(Tightrope, Emulator):
        def step(self, action):
            *outcome, info = super().step(action)
            self.has_next_life = not info["is_success"]
            return *outcome, info

    with playing(partial(Lives, 3), num_processes=1, self_imitation_coef=1.0) as run:
        run.play([SLIP, WALK, WALK, WALK])
        assert run.moves[-1].ending == "won" and not run.archive.levels[""].successes
        run.play([WALK] * 3)
        assert run.archive.levels[""].successes


def test_one_environment_starts_where_another_has_been():
    with playing(**SEARCH | {"num_processes": 2}) as run:
        run.play([[WALK, SLIP]] * 10)
        starts = {run.step([SLIP, SLIP]).observations[1, 0] for _ in range(60)}
    assert 10 in starts


def test_the_frontier_outlasts_a_game_and_each_failure_is_followed_by_its_steps():
    with playing(**ROPE, frontier_steps=7, env_kwargs={"length": 10**6}) as run:
        run.archive.offers = partial(_without_exploring, run.archive.offers)
        run.play([WALK] * 10 + [SLIP] * (1 + 1 + 4 * 11 + 7 + 1))
        assert run.scores == [10, 0]
        starts = [run.step(SLIP).observations[0, 0] for _ in range(160)]
    assert starts.count(0) == pytest.approx(160 / 8, abs=1) and 10 in starts


def _without_exploring(offers, update):
    return [
        offer._replace(starts=[start._replace(explores=False) for start in offer.starts])
        for offer in offers(update)
    ]


def test_games_that_are_won_or_cut_off_are_followed_by_true_starts():
    for limit, action, score in [(None, WALK, 20), (5, WALK, 5)]:
        with playing(**SEARCH, max_episode_length=limit) as run:
            run.play([action] * 100)
        assert run.scores == [score] * (100 // score)


@pytest.mark.parametrize("slip", ["fall", "dead_end"])
def test_random_play_crosses_a_rope_that_it_would_cross_once_in_a_million_games(slip):
    for seed in range(3):
        with playing(**SEARCH, env_kwargs={"slip": slip}) as run:
            run.play(coin_flips(300, seed))
        assert run.archive.levels[""].is_won and max(run.scores) < 20


def test_an_episode_that_finds_no_new_cell_is_ended():
    with playing(**SEARCH, env_kwargs={"slip": "stay"}) as run:
        run.play([SLIP] * MAX_STEPS_WITHOUT_A_NEW_CELL)
    assert [move.ending for move in run.moves[-2:]] == [None, "failed"]


def test_a_game_that_repeats_a_success_may_go_longer_without_a_new_cell():
    """A success is joined from episodes, to each of which more cells were new."""
    rope = {"env_kwargs": {"slip": "stay", "length": 3}}
    wait = [WALK] + [SLIP] * (MAX_STEPS_WITHOUT_A_NEW_CELL + 5)
    with playing(**SEARCH | rope | {"frontier_steps": 0}) as earlier:
        earlier.play([*wait, WALK, WALK])
    with playing(**SEARCH | rope) as run:
        run.archive.levels = earlier.archive.levels
        run.play([*wait, WALK, WALK, *wait, SLIP, SLIP])
        assert [move.ending for move in run.moves if move.ending] == ["won", "failed"]
        rebuilt = run.envs.start([ResumePoint(0, np.array(wait)[:, None])])  # It has no offer.
        assert rebuilt.lengths[0] == len(wait) and not rebuilt.game_over[0]
        runner = run.envs._group._runners[0]
        runner.offer(Offer([], {}, repeats_success=True))
        for action in [WALK, WALK, *wait]:  # The offer is of the game that these first steps win.
            runner.step(action)
        assert runner._games.length == 5


class Fork(Tightrope):
    """Action 1 at place 2 takes the wrong lane, which shows only at place 10."""

    def reset(self, **arguments):
        self.lane = 0
        return super().reset(**arguments)

    def step(self, action):
        self.lane |= self.position == 2 and action == 1
        *outcome, info = super().step(WALK)
        return *outcome, info | {"dead_end": self.cell() == (10, 1)}

    def cell(self):
        return self.position, int(self.lane)

    clone_state = cell

    def restore_state(self, state):
        self.position, self.lane = state


@pytest.mark.parametrize(("imitated", "marked"), [(16, range(3, 10)), (1, ())])
def test_practice_learns_of_a_dead_end_at_the_wrong_turn(imitated, marked):
    settings = {"frontier_steps": 100, "self_imitation_coef": 1.0, "imitated_successes": imitated}
    with playing(Fork, num_processes=1, **settings) as run:
        run.play([WALK] * 20 + [SLIP] * 15)
        run.archive.load_state_dict(run.archive.state_dict())
        run.play([SLIP] * 600)
        assert run.archive.levels[""].dead_ends == {f"({place},1)" for place in marked}
        assert run.scores[0] == 20 and set(run.scores[1:]) == {10}  # True games go on to the end.
        run.archive.load_state_dict(run.archive.state_dict())
        ends = [run.step(SLIP).final_observations[0, 0] for _ in range(100)]
        assert (3 in ends) == bool(marked)


@pytest.mark.parametrize(
    ("pays", "rewards"), [(False, [1, 0, 0, 0, 0, 1]), (True, [1, -1, 1, -1, 1, 1])]
)
def test_a_penalty_is_paid_at_once_or_out_of_later_rewards(pays, rewards):
    with playing(**SEARCH, frontier_penalties=pays) as run:
        assert run.play([WALK, BACK, WALK, BACK, WALK, WALK]) == rewards


class Masked(gym.Wrapper):
    """Forbids the slip at every even place."""

    def action_masks(self):
        return [True, self.unwrapped.position % 2 == 1]

    def step(self, action):
        assert self.action_masks()[action]
        return self.env.step(action)


def test_held_actions_keep_to_the_masks():
    with playing(**SEARCH, env_kwargs={"length": 10**6}, env_wrapper=Masked) as run:
        run.play([WALK, SLIP])
        for _ in range(500):
            run.step(run.bare().position % 2)
    held = [move for move in run.moves if move.observation[0] % 2 and move.action == (WALK,)]
    assert len(held) > 5


def test_each_level_has_an_archive_of_its_own():
    class Levels(Tightrope):
        def reset(self, **arguments):
            first = super().reset(**arguments)
            self.length = int(self.np_random.choice([5, 9]))
            return first

        def step(self, action):
            *outcome, info = super().step(action)
            return *outcome, info | {"level": self.length}

        def clone_state(self):
            return self.position, self.length

        def restore_state(self, state):
            self.position, self.length = state

    with playing(Levels, num_processes=2, frontier_steps=20, self_imitation_coef=1.0) as run:
        run.play(coin_flips(600))
    lengths = {
        name: {s.length for s in each.successes} for name, each in run.archive.levels.items()
    }
    assert lengths == {"5": {5}, "9": {9}}


def test_memory_is_bounded_and_the_best_is_kept(monkeypatch):
    monkeypatch.setattr("a2c.archive.archive.MAX_BYTES", most := 60_000)
    with playing(**SEARCH | {"num_processes": 4}, env_kwargs={"length": 40, "slip": "stay"}) as run:
        archive, sizes = run.archive, []
        for actions in np.random.default_rng(0).random((1500, 4)) < 0.2:
            run.step(actions.astype(int))
            kept = [step for level in archive.levels.values() for step in level.trajectories()]
            kept += [game.last for game in archive._games if game.last]
            sizes.append(sum(step.nbytes for step in number_steps(kept)))
    assert most / 2 < max(sizes) <= most


def test_a_wrapper_that_passes_nothing_on_to_reset_changes_nothing(tmp_path):
    settings = ROPE | {"frontier_steps": 40, "num_processes": 2, "num_frames": 400}
    plain = train(tmp_path / "plain", **settings)
    wrapped = train(tmp_path / "wrapped", **settings, env_wrapper=DropsEverything)
    assert games(plain) == games(wrapped) != [] and same_weights(plain, wrapped)


def test_every_step_counts_and_only_true_starts_are_scored(tmp_path, capsys):
    settings = ROPE | {"frontier_steps": 40, "info_keys": "x", "lr": 0.0, "vec_env": "serial"}
    settings |= {"env_kwargs": {"length": 1000, "slip": "dead_end"}}
    run = train(tmp_path, **settings, num_frames=900, eval_interval=180, eval_episodes=2)
    played = games(run)
    assert all(length == score + 1 == x + 1 < 12 for score, length, x in played)
    assert 800 < sum(length + 40 for _, length, _ in played) < 1100
    assert rows(run)[-1]["frames"] == 900
    assert rows(run, "evaluations.jsonl")[-1]["mean"] == 1000  # No dead end stops an evaluation.
    capsys.readouterr()
    assert call("eval", run, "--json", episodes=4, env_kwargs={"slip": "fall"}) == 0
    scored = json.loads(capsys.readouterr().out)
    assert scored["lengths"] == [score + 1 for score in scored["scores"]]


@pytest.mark.parametrize("vec_env", ["subproc", "sb3"])
def test_every_back_end_learns_the_same(vec_env, tmp_path):
    settings = SEARCH | {"num_processes": 2, "env_kwargs": {"length": 6}, "num_frames": 300}
    serial = train(tmp_path / "serial", **settings, vec_env="serial")
    assert "imitation_loss" in rows(serial)[-1]
    assert_same_run(serial, train(tmp_path / vec_env, **settings, vec_env=vec_env))


@dataclass
class Position:
    x: np.ndarray
    generator: np.random.Generator


class HoldsObjects(Tightrope):
    def clone_state(self):
        return Position(np.array([self.position]), self.np_random)

    def restore_state(self, state):
        self.position = state.x.item()


class HoldsForeignObject(Tightrope):
    def clone_state(self):
        return partial(int, self.position)

    def restore_state(self, state):
        self.position = state()


class HoldsLock(Tightrope):
    def clone_state(self):
        return threading.Lock()


@pytest.mark.parametrize("env", [HoldsObjects, HoldsForeignObject])
def test_a_resume_brings_back_the_environments_own_classes_and_no_others(env, tmp_path, capsys):
    settings = {"num_processes": 2, "frontier_steps": 50, "self_imitation_coef": 1.0}
    settings |= {"eval_episodes": 0, "vec_env": "serial", "log_interval": 5}
    make = partial(env, 6)
    a2c.train(a2c.Config(**settings, log_dir=tmp_path / "whole", num_frames=600), make)
    a2c.train(a2c.Config(**settings, log_dir=tmp_path / "broken", num_frames=300), make)
    a2c.train(a2c.Config(resume=tmp_path / "broken", num_frames=600), make)
    if env is HoldsObjects:
        assert_same_run(tmp_path / "whole", tmp_path / "broken")
    else:
        assert "cannot be loaded: they hold partial" in capsys.readouterr().err
        assert "imitation_loss" in rows(tmp_path / "broken")[7]


def test_the_archive_outlasts_a_change_in_the_number_of_environments(tmp_path):
    run = train(tmp_path, **SEARCH, env_kwargs={"length": 1000}, num_frames=200)
    before = saved(run)["training"]["collector"]["archive"]["levels"][""]["frontier"]
    a2c.train(a2c.Config(resume=run, num_processes=2, num_frames=210))
    after = saved(run)["training"]["collector"]["archive"]["levels"][""]["frontier"]
    assert len(before) > 10 and before.keys() <= after.keys()


def test_a_saved_state_cannot_name_a_function_or_an_imported_class():
    for value in (print, torch.load, Tightrope, np.array([None]), _without_exploring):
        with pytest.raises(pickle.UnpicklingError):
            states.check_is_data(zlib.compress(pickle.dumps(value)), __name__)


def test_a_state_comes_back_as_it_was():
    generator = np.random.default_rng(0)
    state = {"a": np.arange(6, dtype=np.uint8).reshape(2, 3).T, "b": np.float32(2), "c": generator}
    states.check_is_data(packed := states.to_bytes(state), None)
    back = states.from_bytes(packed)
    assert back["a"].tolist() == state["a"].tolist() and back["a"].flags.writeable
    assert type(back["b"]) is np.float32 and back["c"].random() == generator.random()


def test_equal_cells_have_one_name():
    assert cell_name((np.int64(1), frozenset([8, 0]))) == cell_name((1, frozenset([0, 8])))
    assert cell_name((1, 23)) != cell_name((12, 3))


@pytest.mark.parametrize(
    ("settings", "env", "message"),
    [
        ({"env_name": "CartPole-v1"}, None, "needs an environment with the methods cell"),
        ({"world": 1}, None, "needs mario_emulator='retro'"),
        ({}, HoldsLock, "must be picklable"),
    ],
)
def test_an_environment_that_cannot_be_restored_is_refused(settings, env, message):
    with pytest.raises(UsageError, match=message):
        a2c.resolve(a2c.Config(**settings, frontier_steps=10), env)


@pytest.mark.parametrize(("num_stack", "conflicts"), [(1, 2), (2, 1), (3, 0)])
def test_a_conflict_is_another_action_on_an_equal_stack(num_stack, conflicts):
    with playing(**SEARCH, env_kwargs={"length": 3, "slip": "stay"}, num_stack=num_stack) as run:
        run.play([WALK, SLIP, WALK, SLIP, SLIP, WALK])
    assert run.archive.levels[""].successes[0].conflicts == conflicts


class TwoEqualStages(gym.Wrapper):
    """Shows the second half of a rope of 400 as it showed the first."""

    def step(self, action):
        observation, *ending, info = self.env.step(action)
        return observation % 200, *ending, info | {"stages_cleared": info["x"] // 200}


class AlwaysWalks(gym.ActionWrapper):
    def action(self, action):
        return WALK


@pytest.mark.parametrize("other_actions", [0, 3])
def test_a_stage_that_looks_like_a_much_earlier_one_can_conflict_with_it(other_actions):
    wrappers = TwoEqualStages, AlwaysWalks
    with playing(**SEARCH, env_kwargs={"length": 400}, env_wrapper=wrappers) as run:
        run.play([0] * (400 - other_actions) + [1] * other_actions)
    success = run.archive.levels[""].successes[0]
    assert (success.length, success.conflicts) == (400, other_actions)


def test_a_game_that_repeats_the_success_takes_no_memory_and_marks_the_step_that_it_forgot():
    with playing(**SEARCH, env_kwargs={"length": 6}) as run:
        run.play([WALK] * 6)
        level = run.archive.levels[""]
        for step in (steps := steps_of(level.successes[0])):
            step.error = 0.0
        run.play([WALK] * 3 + [SLIP])
    assert steps_of(level.failures[0])[:-1] == steps[:3]
    assert [step.error for step in steps] == [0, 0, 0, 1, 0, 0]


class PaysForSlips(gym.Wrapper):
    def __init__(self, env, keep_shortest):
        super().__init__(env)
        self.info = {"keep_shortest": keep_shortest}

    def step(self, action):
        observation, reward, *ending, info = self.env.step(action)
        return observation, reward + (action == SLIP), *ending, info | self.info


@pytest.mark.parametrize(("keep_shortest", "length"), [(False, 2), (True, 1)])
def test_the_environment_says_which_arrival_a_cell_keeps(keep_shortest, length):
    def make():
        return PaysForSlips(Tightrope(slip="stay"), keep_shortest)

    with playing(make, num_processes=2, frontier_steps=1000) as run:
        run.play([[WALK, SLIP], [WALK, WALK]])
    assert run.archive.levels[""].frontier["1"].step.length == length
