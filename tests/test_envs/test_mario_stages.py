"""One agent on several stages of Super Mario Bros., on the real emulators."""

import json
from math import isnan

import imageio_ffmpeg
import pytest

import a2c
from a2c.envs.errors import EnvSetupError
from a2c.envs.mario.ids import STAGES, MarioId, read_stages
from a2c.errors import UsageError
from tests.platforms import NEEDS_RETRO
from tests.running import assert_same_run, call, games, rows, train
from tests.test_envs.test_mario import EMULATORS, RUN_RIGHT, mario, play

SMALL = {"preset": "fast", "mario_emulator": "retro", "vec_env": "serial", "hidden_size": 16}
SMALL |= {"num_processes": 2, "num_steps": 5, "max_episode_length": 4, "log_interval": 1}


def stage_of(info):
    return info["world"], info["stage"]


@pytest.mark.parametrize("emulator", EMULATORS)
def test_stages_come_in_turn_and_each_plays_as_it_does_alone(emulator):
    with mario("SuperMarioBros-v0", emulator, stages=["4-1", "1-2"]) as env:
        played = [play(env, [RUN_RIGHT] * 12)[-1] for _ in range(3)]
    for (image, reward, *_, info), name in zip(played, ["4-1", "1-2", "4-1"], strict=True):
        with mario(f"SuperMarioBros-{name}-v0", emulator) as alone:
            its_image, its_reward, *_, its_info = play(alone, [RUN_RIGHT] * 12)[-1]
        assert (image == its_image).all() and reward == its_reward
        assert info.items() >= its_info.items()
        assert info[f"distance/{name}"] == its_info["distance"]
        assert isnan(info["flag/1-2" if name == "4-1" else "flag/4-1"])


@NEEDS_RETRO
def test_the_random_stages_id_draws_from_the_seed():
    name = "SuperMarioBrosRandomStages-v0"
    assert str(MarioId.parse(name)) == name
    with mario(name, "retro") as env:
        drawn = [stage_of(env.reset(seed=seed)[1]) for seed in (1, 2, 3, 4, 1)]
    assert drawn[0] == drawn[-1] and len(set(drawn)) > 2
    with mario(name, "retro", stages=["1-4", "2-4"]) as env:
        assert {stage_of(env.reset(seed=seed)[1]) for seed in range(12)} == {(1, 4), (2, 4)}


def test_lists_of_stages():
    assert read_stages("2-1, 1-1,2-1") == [(2, 1), (1, 1)]
    assert read_stages(["all"]) == STAGES
    with pytest.raises(EnvSetupError, match="no stage '9-1'"):
        read_stages(["9-1"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": "1-1,1-5"}, "stages must be stages from 1-1 to 8-4"),
        ({"stages": "1-1", "world": 2}, "stages cannot go with world"),
        ({"stages": "1-1", "env_name": "CartPole-v1"}, "stages is for mario games only"),
    ],
)
def test_wrong_stages_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        a2c.resolve(a2c.Config(**settings))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("stages"), stages="1-1,2-1,3-1", num_frames=40, **SMALL)


@NEEDS_RETRO
def test_each_stage_is_logged_and_a_resume_is_exact(run, tmp_path):
    distances = [game[4::2] for game in games(run)]
    order = [[not isnan(x) for x in each].index(True) for each in distances]
    assert order[:6] == [0, 1, 1, 2, 2, 0]  # Two environments, one stage apart.
    second = [each[1] for each in distances if not isnan(each[1])]
    assert rows(run)[-1]["mean_distance/2-1"] == pytest.approx(sum(second) / len(second))
    assert rows(run)[-1]["flag_rate/3-1"] == 0

    train(tmp_path, stages="1-1,2-1,3-1", num_frames=10, **SMALL)
    train(tmp_path, resume=tmp_path, num_frames=40)
    assert_same_run(run, tmp_path)


@NEEDS_RETRO
def test_an_evaluation_in_training_plays_every_stage(tmp_path):
    evaluations = {"eval_interval": 1, "eval_episodes": 1}
    train(tmp_path, stages="1-1,2-1,3-1", num_frames=10, **SMALL | evaluations)
    evaluation = json.loads((tmp_path / "evaluations.jsonl").read_text("utf-8").splitlines()[-1])
    assert all(evaluation[f"mean_distance/{stage}"] > 0 for stage in ("1-1", "2-1", "3-1"))


@NEEDS_RETRO
def test_eval_plays_other_stages_and_each_at_least_once(run, capsys):
    def evaluated(**settings):
        assert call("eval", run, "--json", episodes=1, **settings) == 0
        return json.loads(capsys.readouterr().out)

    result = evaluated(stages="5-1,6-1")
    assert len(result["scores"]) == 2 and "flag_rate/1-1" not in result
    assert result["mean_distance/5-1"] > 0 and result["mean_distance/6-1"] > 0
    result = evaluated(world=4)
    assert result["env_name"] == "SuperMarioBros-4-1-v0" and len(result["scores"]) == 1
    result = evaluated(env_name="SuperMarioBros-v0")
    assert "stages" not in result and len(result["scores"]) == 1


@NEEDS_RETRO
def test_play_joins_a_folder_of_runs_into_one_video_in_the_order_of_their_stages(tmp_path, capsys):
    train(tmp_path / "a", world=2, num_frames=10, **SMALL)
    train(tmp_path / "b", world=1, num_frames=10, **SMALL)
    capsys.readouterr()
    assert call("play", tmp_path, video=tmp_path / "all.mp4") == 0
    said = capsys.readouterr().err
    assert said.index("SuperMarioBros-1-1-v0") < said.index("SuperMarioBros-2-1-v0")
    assert imageio_ffmpeg.count_frames_and_secs(str(tmp_path / "all.mp4"))[0] == 2 * 4
