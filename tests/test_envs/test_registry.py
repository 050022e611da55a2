"""What users are told about an id that is not registered."""

import sys

import pytest

from a2c.envs.config import EnvConfig
from a2c.envs.errors import EnvSetupError
from a2c.envs.make import locate

REGISTERS = "import gymnasium\n{}gymnasium.register('{}', 'tests.toy_envs:Counter')\n"


def install(folder, name, source, entry_points=""):
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(source)
    (info := folder / f"{name}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\nRequires-Dist: gymnasium>=1\n")
    (info / "RECORD").write_text(f"{name}/__init__.py,,\n")
    (info / "entry_points.txt").write_text(entry_points)


def test_an_id_without_its_module_gets_that_advice_even_if_another_id_is_near():
    with pytest.raises(EnvSetupError, match=r"Did you mean CartPole-v\d\? .* module:Id\.$"):
        locate(EnvConfig("CartPool-v1"))


def test_a_package_that_registers_through_a_plugin_works(tmp_path, monkeypatch):
    source = REGISTERS.format("def register_all(): ", "Brook-v0")
    install(tmp_path, "gym_brooks", source, "[gymnasium.envs]\nbrooks = gym_brooks:register_all\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert locate(EnvConfig("gym_brooks:Brook-v0")).registration.id == "Brook-v0"


def test_a_well_known_id_names_its_module(monkeypatch):
    monkeypatch.delitem(sys.modules, "minatar.gym", raising=False)
    with pytest.raises(EnvSetupError, match=r"Install minatar.* minatar.gym:MinAtar/Pond-v1$"):
        locate(EnvConfig("MinAtar/Pond-v1"))
