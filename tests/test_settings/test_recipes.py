"""A recipe is chosen by the preset, the algorithm and the kind of environment, and by no other."""

import re

import pytest

import a2c
from a2c.cli.manual import KINDS
from a2c.envs.make import FAMILIES
from a2c.settings.config import SETTINGS, saved_settings
from a2c.settings.recipes import PRESETS, TABLES, recipe_for
from a2c.settings.resolve import resolve
from tests.platforms import NEEDS_RETRO
from tests.running import TOY, call, train

# These choose the recipe, or the environment and so its kind.
CHOOSERS = {"preset", "algo", "replay_method", "env_name", "frame_size", "obs_type"}
CHOOSERS |= {"observation_mask", "protocol", "sticky_actions", "noop_max"}
RUNS = {
    "turbo at Atari": {"preset": "turbo"},
    "turbo at Mario": {"preset": "turbo", "world": 1},
    "vectors": {"env_name": "Pendulum-v1"},
    "PPO for images": {"env_name": TOY + "BrightSide-v0", "algo": "ppo"},
}


def other_values(setting, value):
    if setting.kind is bool:
        return [not value]
    if setting.choices and setting.kind is str:
        return [choice for choice in setting.choices if choice != value]
    if setting.kind in (int, float):
        return [x for x in (0, 1, 2) if x != value]
    return ["tests.own_parts:Plain"] if setting.name == "network" else []


@pytest.mark.parametrize(
    "run", [pytest.param(run, marks=[NEEDS_RETRO] * ("Mario" in run)) for run in RUNS]
)
def test_a_setting_changes_only_itself_or_is_refused(run, monkeypatch):
    base, _, spaces, _ = resolve(RUNS[run])
    monkeypatch.setattr("a2c.settings.resolve.probe_env", lambda *_: spaces)  # It takes long.
    before, accepted = saved_settings(base), 0
    for name in before.keys() - CHOOSERS:
        for value in other_values(SETTINGS[name], before[name]):
            try:
                after = saved_settings(resolve(RUNS[run] | {name: value}).config)
            except a2c.UsageError:
                continue
            changed = {key for key in before if after[key] != before[key]}
            is_recurrent_ppo = name == "recurrent_policy" and base.algo == "ppo"
            assert changed == {name} or is_recurrent_ppo, (name, value)
            accepted += 1
    assert accepted > 60


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"normalize_advantages": True}, "mac has no advantages"),
        ({"clip_rewards": False}, "needs clip_rewards=True or normalize_rewards=True"),
    ],
)
def test_what_the_mean_actor_critic_cannot_take_is_refused_with_the_reason(setting, reason):
    with pytest.raises(a2c.UsageError, match=reason):
        a2c.resolve(a2c.Config(preset="turbo", **setting))


def test_turbo_trains_without_replay(tmp_path):
    train(tmp_path, preset="turbo", replay_ratio=0, num_processes=2, num_frames=20)
    config = a2c.load(tmp_path).config
    assert (config.replay_ratio, config.network, config.weight_decay) == (0, "small-impala", 0.1)


def test_every_table_holds_valid_settings_under_known_words():
    others = "no-preset a2c ppo mac recurrent masked tiny uneven stacked loose"
    known = {
        *PRESETS,
        *(family.name for family in FAMILIES),
        *others.split(),
        *" ".join(KINDS.values()).split(),
    }
    for name, table in TABLES.items():
        assert known.issuperset(name.split()), name
        assert {key: SETTINGS[key].read(value) for key, value in table.items()} == table


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Atari", {}),
        ("Atari RAM", {"obs_type": "ram"}),
        ("Mario", {"world": 1}),
        ("Noisy Mario", {"world": 1, "noop_max": 3}),
        ("Vector", {"env_name": "CartPole-v1"}),
        ("Vector, continuous", {"env_name": "Pendulum-v1"}),
        ("Image", {"env_name": TOY + "BrightSide-v0"}),
        ("Dict with images", {"env_name": TOY + "Nested-v0"}),
    ],
)
def test_the_manuals_columns_are_what_those_environments_get(kind, settings):
    config = a2c.resolve(a2c.Config(**settings))
    recipe = recipe_for(f"no-preset a2c {KINDS[kind]}".split()) | settings
    expected = {name: recipe.get(name, setting.default) for name, setting in SETTINGS.items()}
    differing = {name for name, value in expected.items() if getattr(config, name) != value}
    assert differing <= {"env_name", "vec_env"}


def test_help_shows_the_defaults_of_each_kind(capsys):
    with pytest.raises(SystemExit):
        call("--help")
    text = re.sub(r"\s+", " ", capsys.readouterr().out)
    assert "LSTM (default: 512; vector: 64; dict: 256;" in text
    assert "running statistics (default: off; gymnasium: on;" in text


def test_a_run_names_its_recipe(tmp_path, capsys):
    train(tmp_path, env_name="Pendulum-v1", preset="turbo", num_frames=128)
    assert "\nRecipe: turbo, a2c, mac, gymnasium, vector, continuous.\n" in capsys.readouterr().err
