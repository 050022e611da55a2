import copy
import pickle
import subprocess
import sys

import cloudpickle
import gymnasium as gym
import pytest

from a2c.envs.classes import find_class, name_of
from a2c.envs.errors import EnvSetupError
from tests.toy_envs import Fading


def find(name):
    return find_class(name, gym.Wrapper, "wrapper")


def test_a_name_finds_its_class_with_or_without_the_live_class():
    assert name_of(Fading) == "tests.toy_envs:Fading"
    assert find(name_of(Fading)) is find(str(name_of(Fading))) is Fading
    assert pickle.loads(pickle.dumps(name_of(Fading))).cls is Fading


def test_a_local_class_travels_with_its_name():
    class Local(gym.Wrapper):
        pass

    name = name_of(Local)
    for other in (copy.deepcopy(name), cloudpickle.loads(cloudpickle.dumps(name))):
        assert other == name and find(other) is Local


def test_a_class_of_the_running_script_is_found(monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "Mine", Fading, raising=False)
    assert find("__main__:Mine") is Fading


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Fading", "as module:Class"),
        ("tests.toy_envs:Fadin", "Did you mean Fading"),
        ("tests.toy_envs:Counter", "not a subclass of gymnasium.Wrapper"),
        ("tests.toy_envs:os.system", "not a subclass"),
        (name_of(int), "not a subclass"),
        ("this:Anything", "cannot hold"),
        ("pytest.__main__:Anything", "cannot hold"),
        ("__main__:Absent", "script or a notebook.*Pass the wrapper's class"),
        ("tests.toy_envs:f.<locals>.Local", "inside a function"),
        ("no_such_module:Class", "Install it, or run from the folder"),
    ],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises(EnvSetupError, match=message):
        find(name)


def test_the_module_imports_nothing_slow():
    code = "import sys, a2c.envs.classes; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
