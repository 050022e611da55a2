"""Vector environments for tests."""

from contextlib import closing

import pytest

from a2c.environments import open_envs, probe_env
from a2c.envs.config import EnvConfig
from a2c.envs.make import locate
from a2c.envs.vector.interface import VecEnvConfig

# Each of SB3's workers imports torch, which takes seconds.
SB3 = pytest.param("sb3", marks=pytest.mark.slow)
every_back_end = pytest.mark.parametrize("back_end", ["serial", "subproc", SB3])


def vec_config_of(name, size=1, seed=0, timeout=None, **fields):
    env = locate(EnvConfig(name, **fields))
    return VecEnvConfig(env, probe_env(env), size, seed, timeout)


def opened(name, back_end="serial", size=1, workers=2, **options):
    return closing(open_envs(back_end, vec_config_of(name, size, **options), workers))
