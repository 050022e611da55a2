"""Vector environments for tests. No torch here, so that the tests of envs/ run without it."""

from contextlib import closing

import pytest

from a2c.envs.env_spaces import probe
from a2c.envs.registry import locate
from a2c.envs.spec import EnvSpec
from a2c.envs.vector.choose import open_back_end
from a2c.envs.vector.external import probe_external
from a2c.envs.vector.protocol import VecEnvSpec
from a2c.envs.vector.spinning import CAN_SPIN

# Each of SB3's workers imports torch, which takes seconds.
SB3 = pytest.param("sb3", marks=pytest.mark.slow)
# The subproc back end, once it has been offered a core for every worker.
SPINNING = pytest.param("spinning", marks=pytest.mark.skipif(not CAN_SPIN, reason="needs Linux"))
every_back_end = pytest.mark.parametrize("back_end", ["serial", "subproc", SPINNING, SB3])


def vec_spec_of(name, size=1, seed=0, timeout=None, **spec_fields):
    spec = locate(EnvSpec(name, **spec_fields))
    return VecEnvSpec(
        spec, (probe_external if spec.is_vector else probe)(spec), size, seed, timeout
    )


def opened(name, back_end="serial", size=1, workers=2, **options):
    vec_spec = vec_spec_of(name, size, **options)
    if back_end != "spinning":
        return closing(open_back_end(back_end, vec_spec, workers))
    envs = open_back_end("subproc", vec_spec, workers)
    assert envs.offer_cores(workers)
    return closing(envs)
