"""On the real emulators. Nothing here needs torch."""

from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from a2c.envs.config import EnvConfig
from a2c.envs.make import make_env
from a2c.envs.mario.game import WORLD, GroundCovered, Status, frame_reward, read_status
from a2c.envs.mario.ids import STAGES, MarioId
from a2c.envs.vector.interface import ResumePoint
from tests.platforms import NEEDS_RETRO
from tests.vec_envs import opened

EMULATORS = ["nes-py", pytest.param("retro", marks=NEEDS_RETRO)]
RUN_RIGHT = 3
# Stage 1-1, running right all the way: the steps for which jump is held, then released, and so on.
HELD = """3 3 3 9 6 18 3 15 3 6 12 18 21 3 3 18 12 3 6 3 9 6
          3 6 9 9 6 3 12 9 6 3 6 9 6 12 6 6 9 9 3 18 3"""
TO_THE_FLAG = [4 - i % 2 for i, steps in enumerate(HELD.split()) for _ in range(int(steps))]


def mario(name="SuperMarioBros-1-1-v0", emulator="nes-py", **kwargs):
    return closing(make_env(EnvConfig(name, {"mario_emulator": emulator, **kwargs})))


def play(env, actions):
    env.reset()
    return [env.step(action) for action in actions]


@pytest.mark.parametrize("emulator", EMULATORS)
def test_every_stage_starts_and_steps(emulator):
    for stage in STAGES:
        with mario(str(MarioId(stage)), emulator) as env:
            image, start = env.reset()
            *_, terminated, _, info = play(env, [RUN_RIGHT] * 4)[-1]
            assert env._status.stage == stage and image.std() > 5
            assert info["x_pos"] > start["x_pos"] and not terminated


@pytest.mark.parametrize("emulator", EMULATORS)
def test_a_recorded_game_reaches_the_flag_and_gets_the_bonus_once(emulator):
    with mario(emulator=emulator) as env:
        _, rewards, endings, _, infos = zip(*play(env, TO_THE_FLAG), strict=True)
    only_the_last = [False] * (len(TO_THE_FLAG) - 1) + [True]
    assert list(endings) == [info["flag"] for info in infos] == only_the_last
    assert [reward >= 5 for reward in rewards] == only_the_last
    positions = [info["x_pos"] for info in infos]
    assert positions[-1] > 3150 and abs(np.diff(positions)).max() <= 16  # No wrap at 256.


@NEEDS_RETRO
def test_both_emulators_play_the_same_game():
    def outcomes(emulator):
        with mario(emulator=emulator) as env:
            return [step[1:] for step in play(env, TO_THE_FLAG)]

    assert outcomes("nes-py") == outcomes("retro")


@pytest.mark.parametrize(
    ("change", "reward"),
    [
        ({"x": 257}, 3),
        ({"x": 252, "clock": 299}, -3),
        ({"x": 40, "clock": 400}, 0),  # A pipe, or a new stage.
        ({"is_dead": True}, -15),
    ],
)
def test_a_frames_reward(change, reward):
    before = Status((1, 1), 254, 300, 0, 2, is_dead=False, at_goal=False, in_control=True)
    assert frame_reward(before, before._replace(**change), GroundCovered()) == reward


@pytest.mark.parametrize("emulator", EMULATORS)
def test_rewards_sum_over_the_skipped_frames(emulator):
    with mario(emulator=emulator) as env:
        start, clock = env.reset()[1]["x_pos"], env._status.clock
        steps = [env.step(RUN_RIGHT) for _ in range(15)]
        gained = steps[-1][-1]["x_pos"] - start + env._status.clock - clock
    assert sum(step[1] for step in steps) == pytest.approx(gained / 10) and gained > 80


@pytest.mark.parametrize("emulator", EMULATORS)
def test_stored_images_survive_later_steps_and_resets(emulator):
    with mario(emulator=emulator, colour=True) as env:
        kept = [play(env, [RUN_RIGHT] * 15)[-1][0], env.render()]
        copies = [picture.copy() for picture in kept]
        later = [play(env, [RUN_RIGHT] * 3)[-1][0], env.render()]
    for picture, copy, other in zip(kept, copies, later, strict=True):
        assert (picture == copy).all() and (picture != other).any()


@pytest.mark.parametrize(("name", "count"), [("right", 5), ("simple", 7), ("complex", 12)])
def test_the_action_sets(name, count):
    with mario(action_type=name) as env:
        assert env.action_space.n == count
        assert not any(step[2] for step in play(env, range(count)))


@pytest.mark.parametrize("emulator", EMULATORS)
def test_the_whole_game_has_three_lives(emulator):
    with opened("SuperMarioBros-v0", kwargs={"mario_emulator": emulator}) as envs:
        step, deaths = envs.start([ResumePoint()]), []
        while not step.game_over[0]:
            if envs.step(np.array([[RUN_RIGHT]])).terminated[0]:
                deaths.append(step.rewards[0])
    assert len(deaths) == 3 and max(deaths) < -5


@pytest.mark.parametrize("emulator", EMULATORS)
def test_the_whole_game_goes_on_after_the_flag(emulator):
    with mario("SuperMarioBros-v0", emulator) as env:
        *_, terminated, _, info = play(env, TO_THE_FLAG)[-1]
        assert not terminated and info["flag"] and env._status.stage == (1, 2)
        assert env.step(RUN_RIGHT)[1] < 5 and info["distance"] > 3150


def test_gym_super_mario_bros_own_id_gets_our_rules():
    with mario("gym_super_mario_bros:SuperMarioBros-2-1-v0") as env:
        assert env.reset()[1].items() >= {"x_pos": 40, "distance": 40, "flag": False}.items()


def test_a_stage_ends_without_its_flag_where_a_warp_leaves_it():
    with mario("SuperMarioBros-1-2-v0") as env:
        env.reset()
        env._console.write(WORLD, 3)
        *_, terminated, _, info = env.step(RUN_RIGHT)
    assert terminated and not info["flag"] and info["distance"] == info["x_pos"]


@pytest.mark.slow
def test_info_equals_gym_super_mario_bros_own():
    from gym_super_mario_bros.smb_env import SuperMarioBrosEnv

    theirs = object.__new__(SuperMarioBrosEnv)  # Only its readers of memory are wanted.
    names = {"coins": "_coins", "life": "_life", "score": "_score", "stage": "_stage"}
    names |= {"status": "_player_status", "time": "_time", "world": "_world"}
    names |= {"x_pos": "_x_position", "y_pos": "_y_position", "flag_get": "_flag_get"}
    with mario() as env:
        env.reset()
        for action in TO_THE_FLAG:
            info = env.step(action)[4]
            theirs.ram = np.array(list(env._ram))
            assert {key: info[key] for key in names} == {
                key: getattr(theirs, name) for key, name in names.items()
            }
    assert info["flag_get"] and info["score"]


def test_a_position_left_of_the_first_page_is_negative():
    memory = bytearray(0x800)
    memory[0x6D], memory[0x86] = 255, 249
    assert read_status(bytes(memory)).x == -7


def paid_for(stage, *walks):
    """Returns the pixels paid for each walk, a range of x with the kind of area that it is in."""
    ground, paid = GroundCovered(), []
    at = Status(stage, 0, 300, 0, 2, is_dead=False, at_goal=False, in_control=True)
    for positions, area_type in walks:
        frames = [at._replace(x=x, area_type=area_type) for x in positions]
        paid.append(sum(ground.paid_stride(*pair) for pair in pairwise(frames)))
    return paid


def test_a_maze_pays_for_no_ground_twice_and_other_stages_are_as_they_were():
    lap, further = (range(-8, 1001, 2), 3), (range(-8, 1201, 2), 3)
    assert paid_for((4, 4), lap, lap, further) == [1008, 0, 200]
    assert paid_for((4, 3), lap, lap, further) == [1008, 1008, 1208]
    there_and_back = ([*range(100), *range(100, 59, -1)], 3)
    assert paid_for((7, 4), there_and_back) == [60]
    water = (range(0, 501, 2), 0)
    assert paid_for((8, 4), lap, water, lap, water) == [1008, 500, 0, 0]


@pytest.mark.parametrize("emulator", EMULATORS)
@pytest.mark.slow
def test_laps_of_a_real_maze_add_neither_distance_nor_reward(emulator):
    with mario("SuperMarioBros-4-4-v0", emulator) as env:
        env.reset()
        rewards, positions = [], []
        while np.count_nonzero(np.diff(positions) < -900) < 2:
            # Mario runs unhurt through walls and over lava, at the height of the wrong corridor.
            for address, value in {0x0716: 1, 0x079E: 10, 0x001D: 0, 0x00CE: 176}.items():
                env._console.write(address, value)
            _, reward, terminated, _, info = env.step(RUN_RIGHT)
            assert not terminated and len(rewards) < 600
            rewards.append(reward), positions.append(info["x_pos"])
    assert 1000 < info["distance"] < 1100
    clock_spent = 400 - info["time"]
    assert sum(rewards) == pytest.approx((info["distance"] - 40 - clock_spent) / 10, abs=1.5)
