"""Episodes that start from the places that a failed game reached."""

import json
from contextlib import closing
from itertools import chain, repeat

import gymnasium as gym
import numpy as np
import pytest

import a2c
from a2c.envs.frontier import (
    LONGEST_HOLD,
    LONGEST_SEARCH,
    MOST_STEPS_WITHOUT_A_NEW_CELL,
    Place,
    start_probabilities,
)
from a2c.envs.make import make_env
from a2c.envs.spec import EnvSpec
from a2c.errors import UsageError
from a2c.settings.resolve import resolve
from tests.running import TOY, assert_same_run, call, games, rows, same_weights, train
from tests.test_envs.test_mario import NEEDS_RETRO, RUN_RIGHT, TO_THE_FLAG, mario
from tests.test_envs.test_wrappers import DropsEverything

ROPE = TOY + "Tightrope-v0"
WALK, SLIP, BACK = 0, 1, 2
CONTINUE = {"continue_game": True}


def rope(steps=1000, **kwargs):
    return make_env(EnvSpec(ROPE, kwargs, frontier_steps=steps))


def mario_with_frontier(name):
    return closing(make_env(EnvSpec(name, {"mario_emulator": "retro"}, frontier_steps=1000)))


def fly(env, height):
    """Lets Mario run for a step unhurt, through walls and over lava. The floor is at 176."""
    for address, value in {0x0716: 1, 0x079E: 10, 0x001D: 0, 0x00CE: height}.items():
        env.unwrapped._console.write(address, value)


def play_game(env, seed, policy):
    """Returns the info of each step of one game, with all of its episodes."""
    env.reset(seed=seed)
    infos = []
    while True:
        *_, terminated, truncated, info = env.step(policy())
        infos.append(info)
        if truncated or (terminated and not info["game_continues"]):
            return infos
        if terminated:
            env.reset(options=CONTINUE)


def test_high_scores_and_rarely_visited_places_are_favoured():
    places = [Place(score=score, visits=visits) for score, visits in [(1, 1), (9, 3), (5, 2)]]
    for after_dead_end, divisors in [(False, [16, 4 * 3, 9 * 2]), (True, [16, 4 * 9, 9 * 4])]:
        weights = 1 / np.array(divisors)
        found = start_probabilities(places, after_dead_end=after_dead_end)
        assert found == pytest.approx(weights / weights.sum())


def test_turning_back_costs_nothing_and_pacing_earns_nothing():
    env = rope()
    env.reset(seed=0)
    assert [env.step(action)[1] for action in [WALK, BACK] * 3 + [WALK] * 2] == [1] + [0] * 6 + [1]


def test_only_a_dead_end_makes_some_starts_hold_an_action():
    infos = play_game(rope(steps=100, length=10**6), 0, lambda: SLIP)
    assert not any("held_action" in info for info in infos)
    env, held = rope(slip="dead_end", length=10**6), []
    env.reset(seed=0)
    env.step(SLIP)
    for _ in range(200):
        start = env.reset(options=CONTINUE)[0][0]
        while not (info := env.step(SLIP)[-1])["dead_end"]:
            assert info["held_action"] == WALK
        held.append(info["x"] - start)
    assert max(held) == LONGEST_HOLD and 0.2 < np.mean(np.array(held) > 0) < 0.4


class Masks(gym.Wrapper):
    def action_masks(self):
        return [False, True]


class Narrows(gym.Wrapper):
    action_space = gym.spaces.Discrete(1)


@pytest.mark.parametrize(("wrapper", "holds"), [(gym.Wrapper, 1), (Masks, 0), (Narrows, 0)])
def test_no_action_is_held_that_a_wrapper_may_rule_out(wrapper, holds):
    env = make_env(EnvSpec(ROPE, {"slip": "dead_end"}, (wrapper,), frontier_steps=10))
    assert any("held_action" in info for info in play_game(env, 0, lambda: SLIP)) == holds


def test_a_search_goes_on_while_it_finds_new_cells_but_not_for_ever():
    actions = chain([SLIP], repeat(WALK))
    assert len(play_game(rope(steps=7, length=1000), 0, actions.__next__)) == 1 + 7 * LONGEST_SEARCH


def test_a_dead_end_makes_a_fruitless_search_go_on_to_the_limit():
    env = rope(steps=7, slip="dead_end", length=10**6)
    assert len(play_game(env, 0, lambda: SLIP)) == 1 + 7 * LONGEST_SEARCH


def test_a_wrapper_that_passes_nothing_on_to_reset_changes_nothing(tmp_path):
    settings = {"env_name": ROPE, "frontier_steps": 40, "num_processes": 2, "num_frames": 400}
    plain = train(tmp_path / "plain", **settings)
    wrapped = train(tmp_path / "wrapped", **settings, env_wrapper=DropsEverything)
    assert games(plain) == games(wrapped) != [] and same_weights(plain, wrapped)


@pytest.mark.parametrize("slip", ["fall", "dead_end"])
def test_random_play_crosses_a_rope_that_it_would_cross_once_in_a_million_games(slip):
    generator = np.random.default_rng(0)
    for seed in range(5):
        infos = play_game(rope(slip=slip), seed, lambda: generator.integers(2))
        assert infos[-1]["is_success"] and infos[-1]["from_frontier"]


def test_a_success_from_the_true_start_is_followed_by_nothing():
    infos = play_game(rope(), 0, lambda: WALK)
    assert len(infos) == 20 and not any(info["from_frontier"] for info in infos)


def test_a_game_ends_when_its_steps_find_nothing_and_the_next_has_an_empty_archive():
    env = rope(steps=7)
    actions = iter([WALK] * 10 + [SLIP] * 8)
    assert len(play_game(env, 0, actions.__next__)) == 18
    assert {info["x"] for info in play_game(env, 1, lambda: SLIP)} == {0}


def test_an_episode_that_finds_no_new_cell_is_ended():
    infos = play_game(rope(steps=1, slip="stay"), 0, lambda: SLIP)
    assert len(infos) == MOST_STEPS_WITHOUT_A_NEW_CELL + 1


def test_a_start_shows_the_place_that_it_is_from():
    env, starts = rope(), set()
    env.reset(seed=0)
    for action in [WALK] * 5 + [SLIP]:
        env.step(action)
    for _ in range(60):
        observation, _ = env.reset(options=CONTINUE)
        starts.add(observation[0])
        assert env.step(SLIP)[-1]["x"] == observation[0]
    assert starts == {0, 1, 2, 3, 4, 5}


@pytest.mark.parametrize("vec_env", ["serial", "subproc"])
def test_every_step_counts_and_only_true_starts_are_scored(vec_env, tmp_path, capsys):
    # After a dead end, each search lasts to its limit of 40 steps.
    settings = {"env_name": ROPE, "frontier_steps": 2, "info_keys": "x", "lr": 0.0}
    settings |= {"env_kwargs": {"length": 100, "slip": "dead_end"}}
    settings |= {"num_processes": 1, "vec_env": vec_env}
    run = train(tmp_path, **settings, num_frames=900, eval_interval=180, eval_episodes=4)
    played = games(run)
    assert all(length == score + 1 == x + 1 for score, length, x in played)
    assert 900 - 50 < sum(length + 40 for _, length, _ in played) <= rows(run)[-1]["frames"] == 900
    capsys.readouterr()
    assert call("eval", run, "--json", episodes=4, env_kwargs={"slip": "fall"}) == 0
    scored = json.loads(capsys.readouterr().out)
    assert scored["lengths"] == [score + 1 for score in scored["scores"]]


def test_evaluation_does_not_end_a_game_at_a_dead_end(tmp_path):
    settings = {"env_name": ROPE, "env_kwargs": {"slip": "dead_end"}, "frontier_steps": 10}
    run = train(tmp_path, **settings, num_frames=80, eval_interval=1, eval_episodes=2)
    assert rows(run, "evaluations.jsonl")[-1]["mean"] == a2c.evaluate(run, 2)["mean"] == 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env_name": "CartPole-v1"}, "needs an environment with the methods cell"),
        ({"world": 1}, "needs --mario-emulator retro"),
    ],
)
def test_an_environment_that_cannot_be_restored_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        a2c.resolve(a2c.Config(**settings, frontier_steps=10))


@NEEDS_RETRO
def test_turbo_uses_the_frontier_unless_the_emulator_cannot():
    assert a2c.resolve(a2c.Config(world=1, preset="turbo")).frontier_steps
    on_nes_py = a2c.Config(world=1, preset="turbo", mario_emulator="nes-py")
    assert not a2c.resolve(on_nes_py).frontier_steps


@NEEDS_RETRO
@pytest.mark.parametrize("stages", [None, ["1-1", "2-1"]])
def test_a_restored_mario_plays_on_as_he_did(stages):
    name = "SuperMarioBros-v0" if stages else "SuperMarioBros-1-1-v0"
    with mario(name, "retro", stages=stages) as env:
        env.reset()
        for action in TO_THE_FLAG[:40]:
            env.step(action)
        state, cell = env.clone_state(), env.cell()
        first = [env.step(action) for action in TO_THE_FLAG[40:80]]
        for _ in range(2):
            env.reset()
            env.restore_state(state)
            assert env.cell() == cell
            for action, (image, reward, *_, info) in zip(TO_THE_FLAG[40:], first, strict=False):
                again = env.step(action)
                assert (again[0] == image).all() and again[1] == reward
                assert again[-1]["distance"] == info["distance"]


@NEEDS_RETRO
@pytest.mark.parametrize(("stage", "before_x"), [("4-4", 1100), ("7-4", 1300)])
def test_a_wrong_turn_in_a_maze_ends_the_episode(stage, before_x):
    with mario_with_frontier(f"SuperMarioBros-{stage}-v0") as env:
        env.reset(seed=0)
        terminated = False
        while not terminated:
            fly(env, height=176)
            *_, terminated, _, info = env.step(RUN_RIGHT)
    assert info["dead_end"] and info["game_continues"] and 800 < info["distance"] < before_x


@NEEDS_RETRO
def test_the_loop_before_the_last_castles_first_pipe_is_no_dead_end():
    with mario_with_frontier("SuperMarioBros-8-4-v0") as env:
        places = [env.reset(seed=0)[1]["x_pos"]]
        while places[-1] > max(places) - 500:
            fly(env, height=64)
            *_, terminated, _, info = env.step(RUN_RIGHT)
            places.append(info["x_pos"])
            assert not terminated


@NEEDS_RETRO
def test_a_leap_into_a_pit_earns_nothing_and_the_score_is_the_games_own():
    name, actions = "SuperMarioBros-1-3-v0", [RUN_RIGHT] * 40
    with mario(name, "retro") as plain, mario_with_frontier(name) as env:
        plain.reset(), env.reset(seed=0)
        true_rewards, rewards, on_ground = [], [], 0
        for action in actions:
            true_rewards.append(plain.step(action)[1])
            _, reward, terminated, _, info = env.step(action)
            rewards.append(reward)
            if terminated:
                break
            on_ground = len(rewards) if plain.cell() else on_ground
    assert terminated and sum(true_rewards[on_ground:-1]) > 3 and true_rewards[-1] < -5
    assert sum(rewards) == pytest.approx(sum(true_rewards[:on_ground]))
    assert info["game_score"] == pytest.approx(sum(true_rewards))


@NEEDS_RETRO
def test_the_whole_game_spends_its_own_lives_first():
    with mario_with_frontier("SuperMarioBros-v0") as env:
        env.reset(seed=0)
        deaths = []
        while len(deaths) < 4:
            *_, terminated, _, info = env.step(RUN_RIGHT)
            if terminated:
                deaths.append((info["life"], info["from_frontier"]))
                env.reset(options=CONTINUE)
    assert deaths[:3] == [(2, False), (1, False), (0, False)] and deaths[3][1]


@NEEDS_RETRO
@pytest.mark.slow
def test_mario_resumes_exactly_among_frontier_episodes(tmp_path, capsys):
    settings = {"world": 1, "stage": 3, "preset": "turbo", "frontier_steps": 60, "hidden_size": 16}
    settings |= {"num_processes": 1, "num_steps": 20, "vec_env": "serial", "optimizer": "adam"}
    settings |= {"replay_ratio": 0, "log_interval": 1}
    unbroken = train(tmp_path / "unbroken", **settings, num_frames=400)
    broken = train(tmp_path / "broken", **settings, num_frames=140)
    for steps in (180, 400):
        a2c.train(a2c.Config(resume=broken, num_frames=steps))
    assert games(unbroken) and "fresh episodes" not in capsys.readouterr().err
    assert_same_run(unbroken, broken)


def test_outside_the_emulators_a_penalty_is_paid_at_once():
    _, spec, _ = resolve({"env_name": ROPE, "frontier_steps": 100})
    env = make_env(spec)
    env.reset(seed=0)
    assert [env.step(action)[1] for action in (BACK, BACK, WALK)] == [-1, -1, 1]
