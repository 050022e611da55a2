"""Steps 16 games of Pong or Mario at random with no learner, and prints the steps a second."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import PONG

NUM_ENVS = 16
Stepper = Callable[[np.ndarray], Any]


def ours(**settings: object) -> Stepper:
    from a2c.envs.vector.interface import ResumePoint, VecEnvConfig
    from a2c.envs.vector.pool import SubprocPool
    from a2c.runtime.process import usable_cores
    from a2c.settings.resolve import resolve

    _, env, spaces, _ = resolve(settings or {"env_name": PONG})
    envs = SubprocPool(VecEnvConfig(env, spaces, NUM_ENVS, seed=1), usable_cores())
    envs.start([ResumePoint()] * NUM_ENVS)
    return lambda actions: envs.step(actions[:, None])


def sb3() -> Stepper:
    from benchmarks.peers import atari_envs

    envs = atari_envs(PONG, "subproc")
    envs.reset()
    return envs.step


def ale() -> Stepper:
    from ale_py.vector_env import AtariVectorEnv

    envs = AtariVectorEnv("pong", NUM_ENVS, repeat_action_probability=0.0)
    envs.reset(seed=1)
    return envs.step


def main(contestant: str, seconds: str) -> None:
    mario = {name: partial(ours, world=1, mario_emulator=name) for name in ("retro", "nes-py")}
    step = {"ours": ours, "sb3": sb3, "ale": ale, **mario}[contestant]()
    random, steps, began = np.random.default_rng(0), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < float(seconds):
        step(random.integers(6, size=NUM_ENVS))
        steps += NUM_ENVS
    print(steps / elapsed, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
