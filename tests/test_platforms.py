"""What other machines do differently: code pages, shells, graphics, and packages that they lack."""

import os
import re
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
from ale_py import roms
from packaging.requirements import Requirement
from setuptools.config.setupcfg import read_configuration

import a2c
from a2c.envs import retro
from a2c.envs.config import EnvConfig
from a2c.envs.make import make_env
from a2c.envs.mario import game
from a2c.runtime.terminal import shell_words
from tests.platforms import WINDOWS, only_on_linux
from tests.running import COMMAND, ROOT, call, flags, train

# Windows' western code page has the first name, and lacks the second.
NAMES = "Zoë 小明"
POLE = {"env_name": "CartPole-v1", "num_frames": 80}
needs_cmd = pytest.mark.skipif(not WINDOWS, reason="only Windows has cmd.exe")


def test_atari_finds_its_rom_under_any_name(tmp_path, monkeypatch):
    (folder := tmp_path / NAMES).mkdir()
    rom = Path(shutil.copy(roms.get_rom_path("pong"), folder))
    monkeypatch.setattr(roms, "get_rom_path", lambda name: rom)
    with make_env(EnvConfig("PongNoFrameskip-v4")) as env:
        assert env.reset(seed=0)[0].std() > 0


def test_mario_finds_its_rom_under_any_name(tmp_path, monkeypatch):
    (folder := tmp_path / NAMES).mkdir()
    rom, before = Path(shutil.copy(game._find_rom(0), folder)), Path.cwd()
    monkeypatch.setattr(game, "_find_rom", lambda version: rom)
    with make_env(EnvConfig("SuperMarioBros-1-1-v0")) as env:
        assert env.reset(seed=0)[1]["x_pos"] == 40 and Path.cwd() == before


def test_a_pipe_gets_the_score_of_a_folder_that_its_code_page_cannot_name(tmp_path):
    train(tmp_path / NAMES, **POLE), train(tmp_path / "plain", **POLE)
    words = [*COMMAND, "eval", tmp_path, "--episodes", "1"]
    done = subprocess.run(
        words, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(b"mean score") == 2 and rb"\u5c0f\u660e" in done.stdout


@needs_cmd
def test_a_command_that_we_print_keeps_its_words_in_cmd():
    # Wine's cmd.exe expands even an escaped %NAME%, so that case is left out.
    words = ["R&D", "a b|c", '{"a": "^>"}', "plain"]
    line = shell_words([sys.executable, "-c", "import sys; print(sys.argv[1:])", *words])
    assert subprocess.check_output(line, shell=True, text=True).strip() == str(words)


@needs_cmd
def test_json_in_single_quotes_gets_advice_that_works_in_cmd(tmp_path):
    def in_cmd(words):
        start = subprocess.list2cmdline([*COMMAND, *flags(**POLE, log_dir=tmp_path)])
        return subprocess.run(f"{start} {words}", shell=True, capture_output=True, text=True)

    wrong = in_cmd("""--env-kwargs '{"sutton_barto_reward": true}'""")
    assert wrong.returncode == 2
    advised = re.search(r'write JSON as (".*?}")', wrong.stderr)[1]
    right = in_cmd(f"--env-kwargs {advised.replace('key', 'sutton_barto_reward')}")
    assert right.returncode == 0, right.stderr
    assert a2c.load(tmp_path).config.env_kwargs == {"sutton_barto_reward": 1}


def test_no_install_command_has_quotes_that_cmd_would_pass_on():
    files = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.*")]
    commands = [
        command
        for file in files
        for command in re.findall(r"pip install [^`\n]*", file.read_text("utf-8"))
    ]
    assert len(commands) > 5 and [each for each in commands if "'" in each] == []


@pytest.fixture
def without_retro(monkeypatch):
    monkeypatch.setattr(retro, "retro_module_name", lambda: None)

    def pretend(system, machine):
        monkeypatch.setattr(retro, "sys", SimpleNamespace(platform=system))
        monkeypatch.setattr(retro, "platform", SimpleNamespace(machine=lambda: machine))

    return pretend


@pytest.mark.parametrize(
    ("system", "machine", "advice"),
    [
        ("linux", "x86_64", 'pip install ".[retro]"'),
        ("darwin", "arm64", 'pip install ".[retro]"'),
        ("linux", "aarch64", "build it from its source"),
        ("win32", "AMD64", "WSL"),
    ],
)
def test_an_extra_is_advised_only_where_it_gives_retro(without_retro, system, machine, advice):
    without_retro(system, machine)
    with pytest.raises(a2c.UsageError, match=re.escape(advice)):
        a2c.resolve(a2c.Config(env_name="Airstriker-Genesis"))
    extras = read_configuration(ROOT / "setup.cfg")["options"]["extras_require"]
    for extra, version in product(["mario", "retro"], ["3.11", "3.14"]):
        where = {"sys_platform": system, "platform_machine": machine, "python_version": version}
        wanted = [each for each in map(Requirement, extras[extra]) if each.name == "stable-retro"]
        assert any(each.marker.evaluate(where) for each in wanted) == ("pip" in advice)


def test_the_advice_for_mario_on_windows_trains(without_retro, tmp_path, capsys):
    without_retro("win32", "AMD64")
    small = {"num_frames": 20, "num_processes": 1, "vec_env": "serial", "eval_episodes": 0}
    turbo = small | {"preset": "turbo", "world": 4, "stage": 4, "log_dir": tmp_path}
    assert call(**turbo) == 2
    advice = re.search(r"give (--.*?)\. ", capsys.readouterr().err)[1]
    assert call(*advice.split(), **turbo) == 0
    assert "retro" not in capsys.readouterr().err.replace(str(tmp_path), "")


CHOOSES_AT_IMPORT = """
import os, gymnasium

CHOICE = os.environ.get("MUJOCO_GL")
gymnasium.register("Chooser-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=3)
"""


@only_on_linux("other systems always have a display")
@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    "draw",
    [
        lambda run: a2c.play(run, "a.gif"),
        lambda run: a2c.export(run, "published/"),
        lambda run: a2c.make_env(run, "rgb_array").close(),
    ],
    ids=["play", "export", "make_env"],
)
def test_mujocos_graphics_are_chosen_before_the_import(draw, tmp_path, monkeypatch, request):
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if k not in hidden})
    monkeypatch.setattr("a2c.envs.make.find_spec", lambda name: name == "mujoco")
    monkeypatch.setattr("a2c.envs.make.find_library", lambda name: name == "EGL")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("chooser", None))
    (tmp_path / "chooser.py").write_text(CHOOSES_AT_IMPORT)
    run = train(tmp_path / "run", env_name="chooser:Chooser-v0", num_frames=80)
    assert sys.modules.pop("chooser").CHOICE is None
    draw(run)
    assert sys.modules["chooser"].CHOICE == "egl"
