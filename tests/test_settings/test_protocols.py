"""The published protocols, and sticky actions and no-ops on the real emulators."""

import json
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

import a2c
from a2c import UsageError
from a2c.cli.commands import parse_training_flags
from a2c.envs.config import EnvConfig
from a2c.envs.make import make_env
from a2c.migrations import migrate_config
from a2c.settings.config import chosen_settings, saved_settings
from a2c.settings.protocols import describe_atari
from a2c.settings.resolve import resolve
from tests.platforms import NEEDS_RETRO
from tests.running import call, train

BY_HAND = "--env-name ALE/Pong-v5 --no-terminal-on-life-loss --noop-max 0 --no-fire-reset"


def resolved(line, resumed=None):
    return resolve(chosen_settings(parse_training_flags(line.split(), "a2c")), resumed)


def protocol_of(line):
    config = resolved(line)[0]
    return describe_atari(saved_settings(config), config.num_frames)


def test_machado_without_its_stickiness_plays_as_ale_pys_bare_game():
    config, spec, *_ = resolved(
        "--env-name ALE/Breakout-v5 --protocol machado --sticky-actions 0 --obs-type ram"
    )
    bare = {"obs_type": "ram", "full_action_space": True, "repeat_action_probability": 0}
    ours, theirs = make_env(spec), gym.make("ALE/Breakout-v5", **bare)
    assert ours.action_space == theirs.action_space and config.max_episode_length == 4500
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    generator, is_over = np.random.default_rng(0), False
    while not is_over:
        action = generator.integers(18)
        (ram, reward, is_over, *_), expected = ours.step(action), theirs.step(action)
        assert (ram.tolist(), reward, is_over) == (expected[0].tolist(), *expected[1:3])


@pytest.mark.parametrize(
    ("line", "share"),
    [
        ("--env-name ALE/Pong-v5", 0.25),
        ("--env-name ALE/Pong-v5 --protocol atari-100k", 0),
        ("--protocol machado", 0.25),
        ("--protocol machado --sticky-actions 0.6", 0.6),
        ('--protocol machado --env-kwargs {"repeat_action_probability":0.6}', 0.6),
    ],
)
def test_each_atari_frame_keeps_the_last_ones_buttons_by_chance(line, share):
    env, pressed = make_env(resolved(line)[1]), []
    env.reset(seed=0)

    class Spy:
        act = staticmethod(lambda action: pressed.append(action) or 0)
        __getattr__ = staticmethod(lambda name, ale=env.ale: getattr(ale, name))

    env.ale, repeats = Spy(), []
    for step in range(1000):
        env.step(2 + step % 2)
        repeats.append([each.name != env.get_action_meanings()[2 + step % 2] for each in pressed])
        pressed.clear()
    # A step whose frames all stuck leaves the next step's action in place.
    expected = share ** np.arange(1, 5) / (1 + share**4)
    np.testing.assert_allclose(np.mean(repeats, 0), expected, atol=0.04)


@pytest.mark.parametrize("name", ["Pong-v0", "PongNoFrameskip-v0", "Pong-v4", "ALE/Pong-v5"])
def test_an_ids_stickiness_is_described_as_ale_py_registers_it(name):
    is_sticky = gym.spec(name).kwargs["repeat_action_probability"] == 0.25
    assert protocol_of(f"--env-name {name}").startswith("sticky actions 0.25") == is_sticky


def test_a_protocol_is_known_by_its_rules_and_not_by_its_flag():
    assert protocol_of("--protocol machado --preset fast") == "machado"
    kwargs = '{"full_action_space":true,"max_num_frames_per_episode":18000}'
    assert protocol_of(f"{BY_HAND} --env-kwargs {kwargs}") == "machado"
    assert protocol_of("--protocol atari-100k") == "atari-100k"
    assert protocol_of("--protocol atari-100k --num-frames 1e6").startswith("no sticky actions")
    assert protocol_of("--protocol machado --noop-max 30") == (
        "sticky actions 0.25, up to 30 no-ops, all 18 actions, an episode a game, "
        "no FIRE at resets, games of at most 4,500 steps"
    )


def test_the_flag_outranks_a_runs_config_file(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(saved_settings(resolved("")[0])))
    assert protocol_of(f"--config {tmp_path}/config.json --protocol machado") == "machado"


def test_a_config_file_of_ones_own_outranks_the_flag(tmp_path):
    (tmp_path / "mine.toml").write_text("max_episode_length = 27000")
    config = resolved(f"--config {tmp_path}/mine.toml --protocol machado")[0]
    assert (config.max_episode_length, config.full_action_space) == (27_000, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--env-name CartPole-v1 --protocol machado", "--protocol is for atari games only"),
        ("--world 1 --protocol atari-100k", "--protocol is for atari games only"),
        ("--env-name CartPole-v1 --sticky-actions 0", "--sticky-actions is for atari and"),
        ("--sticky-actions 25", "at most 1"),
        ('--sticky-actions 0 --env-kwargs {"repeat_action_probability":0.5}', "contradicts"),
    ],
)
def test_noise_that_cannot_apply_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        resolved(line)


@pytest.mark.parametrize(
    "name", ["SuperMarioBros-1-1-v0", pytest.param("Airstriker-Genesis", marks=NEEDS_RETRO)]
)
def test_sticky_consoles_follow_their_seed(name):
    def screens(probability, seeds, actions):
        with closing(make_env(EnvConfig(name, {"repeat_action_probability": probability}))) as env:
            for seed in seeds:
                env.reset(seed=seed)
                yield b"".join(env.step(action)[0].tobytes() for action in actions)

    moves = np.random.default_rng(0).integers(7, size=40).tolist()
    first, again, other = screens(0.5, [1, 1, 2], moves)
    assert first == again != other
    assert list(screens(1, [1], moves)) == list(screens(0, [1], [0] * 40))


def test_mario_has_no_ops_only_if_they_are_given():
    def starts(flags):
        with closing(make_env(resolved(f"--world 1 {flags}")[1])) as env:
            return {env.reset(seed=seed)[1]["time"] for seed in range(8)}

    assert len(starts("")) == 1 < len(starts("--noop-max 30"))


def test_no_ops_never_start_mario_dead():
    with closing(make_env(EnvConfig("SuperMarioBros-1-2-v0", {"noop_max": 1000}))) as env:
        env.reset(seed=0)  # It draws 851, and a Goomba arrives sooner.
        assert not env.step(0)[2]


def test_an_older_mario_run_keeps_playing_without_no_ops(tmp_path):
    old = saved_settings(resolved("--world 1")[0]) | {"noop_max": 30}
    for name in "sticky_actions", "protocol", "full_action_space":
        del old[name]
    (tmp_path / "config.json").write_text(json.dumps(old))
    assert resolved("", resumed=migrate_config(old))[1].kwargs["noop_max"] == 0
    assert resolved(f"--config {tmp_path}/config.json")[1].kwargs["noop_max"] == 0


@pytest.mark.parametrize(
    "trained", [{"sticky_actions": 1}, {"env_kwargs": {"repeat_action_probability": 1}}]
)
def test_eval_scores_an_agent_under_another_stickiness(trained, tmp_path, capsys):
    small = {"num_processes": 1, "num_frames": 5, "obs_type": "ram", "vec_env": "serial"}
    train(tmp_path, env_name="ALE/Assault-v5", max_episode_length=100, **small | trained)

    def scored(**flags):
        assert call("eval", tmp_path, episodes=1, json=True, **flags) == 0
        return json.loads(capsys.readouterr().out.splitlines()[-1])

    assert scored()["mean"] == 0  # It can never press a button.
    free = scored(sticky_actions=0)
    assert free["mean"] > 0 and free["sticky_actions"] == 0
    assert a2c.evaluate(tmp_path, 1, env_kwargs={"repeat_action_probability": 0})["mean"] > 0
