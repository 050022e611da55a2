"""A file never causes an import by itself."""

import importlib
import json
import shutil
import sys
from dataclasses import replace

import pytest

import a2c
from tests.running import call

MODULE = """
import pathlib, gymnasium, torch, a2c
pathlib.Path("it-ran").touch()

class Wrapper(gymnasium.Wrapper):
    pass

class Network(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(4, 8)

class Loss(a2c.Objective):
    def forward(self, rollout, output):
        return a2c.Contribution()
"""
TASK = {"env_name": "CartPole-v1", "num_frames": 80, "vec_env": "serial"}
USES = {
    "env_name": "extras:CartPole-v1",
    "env_wrapper": "extras:Wrapper",
    "network": "extras:Network",
    "objective": "extras:Loss",
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Gives a function that stands for starting a new program in a folder."""
    path = list(sys.path)

    def enter(name):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "extras.py").write_text(MODULE)
        (folder / "it-ran").unlink(missing_ok=True)
        monkeypatch.chdir(folder)
        monkeypatch.setattr(sys, "path", list(path))
        sys.modules.pop("extras", None)
        importlib.invalidate_caches()
        return folder

    yield enter
    sys.modules.pop("extras", None)


def download(enter, setting):
    """Trains with the user's own extras.py, and copies the run to where a stranger's lies."""
    enter("own")
    assert call(**TASK | {setting: USES[setting]}, log_dir="run") == 0
    own = enter("own")
    return shutil.copytree(own / "run", enter("download") / "run").parent


@pytest.mark.parametrize("setting", USES)
def test_commands_refuse_a_strangers_module_until_it_is_trusted(setting, enter, capsys):
    folder = download(enter, setting)
    commands = [
        ["--resume", "run", "--num-frames", 160],
        ["--config", "run/config.json", "--log-dir", "again"],
        ["sweep", "--config", "run/config.json", "--seeds", 1, "--log-dir", "sweep"],
    ]
    if setting != "objective":  # An agent plays without its objectives.
        commands += [["eval", "run"], ["play", "run", "--video", "a.gif"]]
        commands += [["export", "run", "--out", "out"]]
    if setting == "network":
        commands += [
            [
                "--init-from",
                "run",
                "--env-name",
                "CartPole-v1",
                "--num-frames",
                80,
                "--log-dir",
                "new",
            ]
        ]
    for words in commands:
        assert call(*words) == 2 and "'extras'" in capsys.readouterr().err, words
        assert not (folder / "it-ran").exists()
    for words in (each for each in commands if each[0] != "sweep"):
        assert call(*words, "--trust") == 0 and (folder / "it-ran").exists(), words
        enter("download")
    assert call(*commands[0]) == 2  # The flag is for one command.


@pytest.mark.parametrize("setting", USES)
def test_the_users_own_module_needs_no_flag(setting, enter):
    download(enter, setting)
    for words in (["eval", "run"], ["--resume", "run", "--num-frames", 160]):
        enter("own")
        assert call(*words) == 0


def test_from_python_a_loaded_agents_settings_are_still_the_files(enter):
    folder = download(enter, "env_name")
    agent = a2c.load("run")
    for use in (
        lambda: a2c.evaluate(agent),
        lambda: a2c.make_env(agent),
        lambda: a2c.make_env(agent.config),
        lambda: a2c.train(replace(agent.config, log_dir="new", init_from="run")),
    ):
        with pytest.raises(a2c.UsageError, match=r"'extras'.*trust=True"):
            use()
    assert not (folder / "it-ran").exists()
    assert a2c.evaluate(agent, trust=True)["mean"] > 0
    assert a2c.evaluate("run")["mean"] > 0  # The module is imported now.


def test_a_file_cannot_trust_itself(enter, capsys):
    folder = download(enter, "env_name")
    (folder / "more.json").write_text(json.dumps({"resume": "run", "trust": True}))
    assert call(config="more.json") == 2 and "give --trust" in capsys.readouterr().err
    assert not (folder / "it-ran").exists()
