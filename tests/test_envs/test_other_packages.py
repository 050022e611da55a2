"""The manual's table of commands for other packages. A row runs if its package is installed."""

import re
import shlex
from importlib.util import find_spec

import imageio_ffmpeg
import numpy as np
import pytest

from a2c.cli.commands import parse_training_flags
from tests.running import ROOT, command

MODULES = {
    "MuJoCo": "mujoco",
    "dm_control": "shimmy",
    "Box2D": "Box2D",
    "MiniGrid": "minigrid",
    "MinAtar": "minatar",
    "highway-env": "highway_env",
    "ViZDoom": "vizdoom",
}
PAGE = (ROOT / "docs" / "environments.md").read_text("utf-8")
ROWS = dict(re.findall(r"(?m)^\| (\S+) \| `\S+` \| `(--env-name .*)` \|$", PAGE))


def test_the_table_has_flags_that_parse_for_each_package():
    assert ROWS.keys() == MODULES.keys()
    for flags in ROWS.values():
        parse_training_flags(shlex.split(flags), "a2c")


@pytest.mark.slow
@pytest.mark.parametrize("package", MODULES)
def test_a_row_trains_and_records_a_video_without_a_display(package, tmp_path, monkeypatch):
    if not find_spec(MODULES[package]):
        pytest.skip(f"{package} is not installed")
    for variable in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(variable, raising=False)
    flags = shlex.split(ROWS[package])
    trained = command(*flags, cwd=tmp_path, log_dir="run", num_processes=2, num_frames=30)
    assert trained.returncode == 0 and "Warning:" not in trained.stderr, trained.stderr
    played = command("play", "run", cwd=tmp_path, video="game.gif", max_episode_length=5)
    assert played.returncode == 0, played.stderr
    _, *pictures = imageio_ffmpeg.read_frames(str(tmp_path / "game.gif"))
    assert np.frombuffer(pictures[0], np.uint8).std() > 10
