"""The package works when it is installed away from this folder."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from setuptools.config.setupcfg import read_configuration

from tests.platforms import WINDOWS
from tests.running import ROOT, module_name, rows, source_files

PONG = ["--env-name", "PongNoFrameskip-v4", "--num-frames", "160", "--eval-episodes", "0"]
BIN = "Scripts" if WINDOWS else "bin"
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
# `atari` and `make` are also the names of two of our modules.
USERS_GAME = """
import gymnasium as gym

gym.register("Mine-v0", entry_point="envs.make:Mine", max_episode_steps=3)
"""
USERS_CLASS = """
from gymnasium.envs.classic_control import CartPoleEnv

class Mine(CartPoleEnv):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 7.0, *rest
"""


@pytest.fixture
def source(tmp_path):
    """A fresh checkout, which lacks the link that `make lint` adds."""
    source = tmp_path / "source"
    shutil.copytree(ROOT / "a2c", source / "a2c", ignore=shutil.ignore_patterns("envs"))
    shutil.copytree(ROOT / "envs", source / "envs")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "run_a2c.py"):
        shutil.copy(ROOT / name, source)
    return source


def install(source, venv, *options):
    """Installs the trainer in a new venv, which finds our dependencies but not our checkout."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.rglob("site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"), "utf-8")
    pip = [venv / BIN / "python", "-m", "pip", "--quiet"]
    subprocess.run([*pip, "install", "--ignore-installed", *OFFLINE, *options, source], check=True)
    return site


def score_at_users_game(program, project):
    """Trains in worker processes, from a project that has its own package `envs`."""
    (project / "envs").mkdir(parents=True)
    (project / "envs" / "__init__.py").touch()
    (project / "envs" / "atari.py").write_text(USERS_GAME)
    (project / "envs" / "make.py").write_text(USERS_CLASS)
    flags = "--env-name envs.atari:Mine-v0 --vec-env subproc --num-workers 1 --num-frames 80"
    command = [*program, *flags.split(), "--eval-episodes", "0", "--log-dir", "run"]
    subprocess.run(command, cwd=project, check=True)
    return rows(project / "run")[-1]["mean_score"]


def test_setup_cfg_names_every_folder_of_source_files():
    named = read_configuration(ROOT / "setup.cfg")["options"]["packages"]
    folders = {file.parent.relative_to(ROOT) for file in source_files()}
    assert set(named) == {module_name(folder) for folder in folders}


def test_a_users_envs_package_works_beside_a_checkout(source, tmp_path):
    assert score_at_users_game([sys.executable, source / "run_a2c.py"], tmp_path / "own") == 21


@pytest.mark.slow
def test_a_users_envs_package_works_beside_an_editable_install(source, tmp_path):
    install(source, tmp_path / "venv", "--editable")
    assert score_at_users_game([tmp_path / "venv" / BIN / "a2c"], tmp_path / "own") == 21


@pytest.mark.slow
@pytest.mark.windows
def test_the_wheel_holds_every_source_file_and_trains_beside_a_users_envs(source, tmp_path):
    site, program = install(source, tmp_path / "venv"), tmp_path / "venv" / BIN / "a2c"
    shutil.rmtree(source)
    installed = {module_name(file.relative_to(site)) for file in site.rglob("*.py")}
    assert installed == {module_name(file.relative_to(ROOT)) for file in source_files()}
    assert (site / "a2c" / "py.typed").exists() and not (site / "envs").exists()
    assert score_at_users_game([program], tmp_path / "own") == 21
    subprocess.run([program, *PONG], cwd=tmp_path / "own", check=True)
    (run,) = (tmp_path / "own" / "results" / "runs").iterdir()
    assert rows(run)[-1]["frames"] == 160
