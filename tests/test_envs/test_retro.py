import json
import shutil
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from ale_py import roms

from a2c.envs.config import EnvConfig
from a2c.envs.errors import EnvSetupError
from a2c.envs.make import make_env
from a2c.envs.retro import RetroGame, import_retro
from a2c.envs.vector.interface import ResumePoint
from tests.platforms import NEEDS_RETRO
from tests.vec_envs import opened

pytestmark = NEEDS_RETRO
GAME = "Airstriker-Genesis"
COMBOS = {"button_combos": ["NOOP,left", "RIGHT+B,B"]}
ACTIONS = np.random.default_rng(0).integers(4, size=250).tolist()


def game(name=GAME, **kwargs):
    return closing(make_env(EnvConfig(name, kwargs)))


def test_a_game_equals_stable_retros_own_environment():
    with game(**COMBOS, colour=True) as env:
        assert env.reset()[0].shape == (84, 84, 3)
        rewards, picture = [env.step(action)[1] for action in ACTIONS], env.render()
    retro = import_retro()
    name = next(name for name in retro.data.list_games() if name.startswith(GAME))
    with closing(retro.make(name, render_mode=None)) as own:
        own.reset()
        combos = [(), ("LEFT",), ("RIGHT", "B"), ("B",)]
        pads = [[button in combos[action] for button in own.buttons] for action in ACTIONS]
        expected = [sum(own.step(pad)[1] for _ in range(4)) for pad in pads]
        np.testing.assert_array_equal(picture, own.get_screen())
    assert rewards == expected and sum(rewards) > 0


def test_games_in_one_process_do_not_disturb_each_other():
    with game(**COMBOS) as env:
        env.reset()
        alone = [env.step(action)[0] for action in ACTIONS[:80]]
    with game(**COMBOS) as env, game() as other:
        env.reset(), other.reset()
        shared = [(other.step(5), env.step(action))[1][0] for action in ACTIONS[:80]]
    assert alone[0].shape == (84, 84, 1)
    np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("StreetFighterIISpecialChampionEdition-Genesis", {}, r"no ROM.*python -m \w+\.import"),
        ("Airstrikr-Genesis", {}, "Did you mean Airstriker-Genesis"),
        (GAME, {"button_combos": ["JUMP"]}, "'JUMP', and this console has NOOP, B, A"),
        (GAME, {"state": "nowhere/Level1.state"}, "no file nowhere/Level1.state"),
        (GAME, {"state": "Level9"}, "Its states are Level1"),
    ],
)
def test_a_mistake_is_explained(name, kwargs, message):
    with pytest.raises(EnvSetupError, match=message):
        game(name, **kwargs)


@pytest.fixture
def integration(tmp_path, monkeypatch):
    """Returns a function that copies one of stable-retro's games to a folder of the user's."""
    data = import_retro().data
    # stable-retro creates the attribute only when it first looks for a game.
    monkeypatch.setattr(data.Integrations, "CUSTOM_PATHS", [str(tmp_path)], raising=False)

    def copy(name, new_name):
        folder = RetroGame(name).file("data", ".json").parent
        return Path(shutil.copytree(folder, tmp_path / new_name))

    return copy


@pytest.mark.parametrize("given", ["mine.json", "./mine.json", "./mine", "{}/mine.json"])
def test_a_scenario_may_be_a_path(given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.json").write_text(json.dumps({"reward": {"time": {"reward": 2}}}))
    with game(scenario=given.format(tmp_path), **COMBOS) as env:
        env.reset()
        _, reward, *_, info = env.step(0)
    assert (reward, info["lives"]) == (8, 3)


def test_a_games_metadata_names_its_rom_and_its_first_state(integration):
    folder = integration(GAME, "Mine-Genesis")
    (folder / "rom.md").rename(folder / "original.md")
    metadata = {"original_rom_name": "original.md", "default_player_state": ["Level1", "Two"]}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    with game() as env:
        expected = env.reset()[0]
    with game("Mine-Genesis") as env:
        np.testing.assert_array_equal(env.reset()[0], expected)


@pytest.mark.slow
def test_atari_2600_games_get_a_process_each_and_their_true_rewards(integration, tmp_path):
    folder = integration("Pong-Atari2600", "Mine-Atari2600")
    shutil.copy(roms.get_rom_path("pong"), folder / "rom.a26")
    everywhere = import_retro().data.Integrations.ALL
    with closing(import_retro().make(folder.name, inttype=everywhere, render_mode=None)) as own:
        own.reset()
        expected = [sum(own.step([0] * 8)[1] for _ in range(4)) for _ in range(150)]

    class Integrated(gym.Wrapper):
        """Unpickling this class shows a worker where the user's games are."""

        location = AddsPath(str(tmp_path))

    options = {"kwargs": {"button_combos": ["NOOP"]}, "wrappers": (Integrated,)}
    with opened(folder.name, "subproc", size=2, workers=1, **options) as envs:
        envs.start([ResumePoint()] * 2)
        rewards = [envs.step(np.zeros((2, 1), int)).rewards.tolist() for _ in expected]
    assert rewards == [[reward] * 2 for reward in expected] and sum(expected) < 0


class AddsPath(str):
    def __reduce__(self):
        return add_path, (str(self),)


def add_path(path):
    import_retro().data.Integrations.add_custom_path(path)
