"""The archive on the real emulator."""

from dataclasses import replace

import numpy as np
import pytest

import a2c
from a2c.envs.mario.game import MarioEnv
from a2c.migrations import migrate_config
from a2c.settings.resolve import resolve
from tests.platforms import NEEDS_RETRO
from tests.running import assert_same_run, games, rows, train
from tests.test_archive.playing import playing, steps_of
from tests.test_envs.test_mario import RUN_RIGHT, TO_THE_FLAG, mario

pytestmark = NEEDS_RETRO
SEARCH = {"mario_emulator": "retro", "frontier_steps": 1000, "self_imitation_coef": 1.0}
SEARCH |= {"num_processes": 1, "frame_size": 42}


def fly(game, height):
    """Lets Mario run for a step unhurt, through walls and over lava. The floor is at 176."""
    for address, value in {0x0716: 1, 0x079E: 10, 0x001D: 0, 0x00CE: height}.items():
        game._console.write(address, value)


def test_turbo_uses_the_frontier_and_says_what_to_give_if_the_emulator_cannot():
    assert a2c.resolve(a2c.Config(world=1, preset="turbo")).frontier_steps
    on_nes_py = a2c.Config(world=1, preset="turbo", mario_emulator="nes-py")
    with pytest.raises(a2c.UsageError, match="give frontier_steps=0"):
        a2c.resolve(on_nes_py)
    assert a2c.resolve(replace(on_nes_py, frontier_steps=0)).mario_emulator == "nes-py"


def test_turbo_imitates_many_successes_under_noise_or_none_if_asked():
    noisy = {"world": 1, "preset": "turbo", "noop_max": 30}
    assert (
        resolve(noisy)[0].imitated_successes
        > resolve(noisy | {"noop_max": 0})[0].imitated_successes
    )
    assert not resolve(noisy | {"self_imitation_coef": 0.0})[0].self_imitation_coef


@pytest.mark.parametrize("noise", [{"noop_max": 30}, {"sticky_actions": 0.25}])
def test_turbo_learns_noisy_mario_by_the_mean_actor_critic_unless_told_otherwise(noise):
    def recipe(**settings):
        config = resolve({"world": 1, "preset": "turbo"} | settings)[0]
        return config.replay_method, config.network, config.num_processes, config.num_steps

    assert recipe(**noise) == ("mac", "small-impala", 16, 5)
    assert recipe(**noise, replay_method="v-trace") == ("v-trace", "small", 4, 20)


def test_turbo_lets_imitation_set_the_rate_and_says_what_to_give_without_it():
    plain = {"world": 1, "preset": "turbo"}
    assert resolve(plain)[0].lr_schedule == "imitation"
    with pytest.raises(a2c.UsageError, match="Give another, such as inverse"):
        resolve(plain | {"self_imitation_coef": 0.0})


def test_with_noise_turbo_lowers_its_rate_over_a_million_steps():
    config = resolve({"world": 1, "preset": "turbo", "noop_max": 30})[0]
    assert (config.lr_schedule, config.num_frames) == ("linear", 1_000_000)


def test_a_run_from_before_self_imitation_resumes_without_it():
    settings = {"preset": "turbo", "env_name": "SuperMarioBros-1-1-v0"}
    assert resolve(settings)[0].self_imitation_coef
    assert not resolve({}, resumed=migrate_config(settings | {"lr_schedule": "inverse"}))[
        0
    ].self_imitation_coef


@pytest.mark.parametrize("stages", [None, ["1-1", "2-1"]])
def test_another_mario_plays_on_from_a_state_as_the_first_did(stages):
    name = "SuperMarioBros-v0" if stages else "SuperMarioBros-1-1-v0"
    other = mario(name, "retro", stages=stages and stages[::-1])
    with mario(name, "retro", stages=stages) as env, other as other:
        env.reset()
        for action in TO_THE_FLAG[:40]:
            env.step(action)
        state, cell = env.clone_state(), env.cell()
        first = [env.step(action) for action in TO_THE_FLAG[40:80]]
        other.reset()
        other.restore_state(state)
        assert other.cell() == cell
        for action, (image, reward, *_, info) in zip(TO_THE_FLAG[40:], first, strict=False):
            again = other.step(action)
            assert (again[0] == image).all() and again[1] == reward
            assert again[-1]["distance"] == info["distance"]


def test_a_block_that_gives_a_coin_changes_the_cell():
    with mario("SuperMarioBros-1-1-v0", "retro") as env:
        env.reset()
        generator, seen = np.random.default_rng(0), set()
        for _ in range(600):
            *_, terminated, _, info = env.step(generator.choice([0, 2, 5]))
            if cell := env.cell():
                seen.add((info["coins"], cell[-1]))
            if terminated or info["x_pos"] > 310:  # Only the first block is within reach.
                env.reset()
        assert seen - {(1, 0)} == {(0, 0), (1, 1)}  # The block first bounces for a while.


@pytest.mark.parametrize(("stage", "before_x"), [("4-4", 1100), ("7-4", 1300)])
def test_a_wrong_turn_in_a_maze_ends_the_episode(stage, before_x):
    with playing(env_name=f"SuperMarioBros-{stage}-v0", **SEARCH) as run:
        while not run.scores:
            fly(run.bare(), height=176)
            out = run.step(RUN_RIGHT)
        assert out.terminated[0] and 800 < out.game_stats[0, 0] < before_x


def test_the_loop_before_the_last_castles_first_pipe_is_no_dead_end():
    with playing(env_name="SuperMarioBros-8-4-v0", **SEARCH) as run:
        places = [0]
        while places[-1] > max(places) - 500:
            fly(run.bare(), height=64)
            assert not run.step(RUN_RIGHT).terminated[0]
            places.append(run.bare()._status.x)


def test_a_leap_into_a_pit_earns_nothing_and_the_score_is_the_games_own():
    name = "SuperMarioBros-1-3-v0"
    with mario(name, "retro") as plain, playing(env_name=name, **SEARCH) as run:
        plain.reset()
        true_rewards, rewards, on_ground = [], [], 0
        while not run.scores:
            true_rewards.append(plain.step(RUN_RIGHT)[1])
            out = run.step(RUN_RIGHT)
            rewards.append(out.rewards[0])
            # A resume checks its rebuilt games against the score so far.
            assert out.scores[0] == pytest.approx(sum(true_rewards))
            on_ground = len(rewards) if plain.cell() and not run.scores else on_ground
    assert sum(true_rewards[on_ground:-1]) > 3 and true_rewards[-1] < -5
    assert sum(rewards) == pytest.approx(sum(true_rewards[:on_ground]))
    assert run.scores == [pytest.approx(sum(true_rewards))]


def test_a_success_names_its_stage():
    with playing(stages=["1-1", "2-1"], **SEARCH) as run:
        run.play(TO_THE_FLAG)
    (success,) = run.archive.levels["1-1"].successes
    assert [step.action[0] for step in steps_of(success)] == TO_THE_FLAG


def test_the_whole_game_keeps_its_first_flag_and_spends_its_own_lives_first():
    with playing(env_name="SuperMarioBros-v0", **SEARCH) as run:
        run.play(TO_THE_FLAG)
        while not run.scores:
            out = run.step(RUN_RIGHT)
        level = run.archive.levels[""]
        assert [move.ending for move in run.moves].count("failed") == 3
        assert out.game_stats[0, 1:].tolist() == [1, 1]  # The flag, and the stages cleared.
    assert [step.length for step in level.successes] == [len(TO_THE_FLAG)] and not level.is_won
    assert {place.step.stages_cleared for place in level.frontier.values()} == {1}


@pytest.mark.slow
@pytest.mark.parametrize("noise", [{}, {"sticky_actions": 0.25, "noop_max": 30}])
def test_mario_resumes_exactly_among_frontier_episodes(noise, tmp_path, capsys):
    settings = {"stages": "1-3,2-1", "preset": "turbo", "frontier_steps": 60, "hidden_size": 16}
    settings |= {"num_processes": 2, "num_steps": 10, "vec_env": "serial", "optimizer": "adam"}
    settings |= {"replay_ratio": 0, "log_interval": 1} | noise
    settings |= {"lr_schedule": "inverse"} if noise else {}  # A linear one follows --num-frames.
    unbroken = train(tmp_path / "unbroken", **settings, num_frames=800)
    broken = train(tmp_path / "broken", **settings, num_frames=400)
    for steps in (600, 800):
        a2c.train(a2c.Config(resume=broken, num_frames=steps))
    assert games(unbroken) and "fresh episodes" not in capsys.readouterr().err
    assert_same_run(unbroken, broken)


def test_a_whole_game_from_before_the_count_of_stages_keeps_its_columns(tmp_path, monkeypatch):
    settings = {"env_name": "SuperMarioBros-v0", "mario_emulator": "retro", "num_processes": 1}
    settings |= {"preset": "fast", "hidden_size": 16, "max_episode_length": 5, "vec_env": "serial"}
    with monkeypatch.context() as patch:
        as_before = property(lambda _, stats=MarioEnv.metadata: stats, lambda *_: None)
        patch.setattr(MarioEnv, "metadata", as_before)
        run = train(tmp_path, **settings, num_frames=10)
    a2c.train(a2c.Config(resume=run, num_frames=20))
    assert (run / "monitor.csv").read_text("utf-8").splitlines()[1].endswith("distance,flag")
    assert [len(game) for game in games(run)] == [4] * 4
    assert rows(run)[-1]["mean_stages_cleared"] == 0
