"""Picks and opens a back end."""

import multiprocessing
from contextlib import closing
from dataclasses import replace

import numpy as np

from ..errors import EnvFailure
from ..families import emulator_family, needs_own_process
from ..runner import ResumePoint
from .external import ExternalVecEnv
from .protocol import VecEnvSpec, VectorEnv
from .serial import SerialVecEnv
from .subproc import SubprocVecEnv

# What it costs to send a step to the workers and hear back, with the caches that they cool.
ROUND_TRIP_SECONDS = 200e-6
TRIAL_STEPS = 9
TRIAL_SECONDS = 0.1


def best_back_end(vec_spec: VecEnvSpec) -> str:
    """Returns `subproc` for emulators and wherever a step is slow, and otherwise `serial`."""
    if vec_spec.spec.is_vector:
        return "serial"
    if multiprocessing.current_process().daemon:  # As in a Pool, which forbids children.
        return "serial"
    if emulator_family(vec_spec.spec):
        return "subproc"
    try:
        is_slow = _seconds_per_step(replace(vec_spec, size=1)) > ROUND_TRIP_SECONDS
    except EnvFailure:
        return "subproc"  # The run will meet this fault too, and survives it best in a worker.
    return "subproc" if is_slow else "serial"


def open_back_end(name: str, vec_spec: VecEnvSpec, num_workers: int) -> VectorEnv:
    """Opens the back end `name`, unless the caller has given a vector environment."""
    if vec_spec.spec.is_vector:
        return ExternalVecEnv(vec_spec)
    if name == "sb3":
        from .sb3 import Sb3VecEnv  # Imports torch.

        return Sb3VecEnv(vec_spec)
    if name != "subproc":
        return SerialVecEnv(vec_spec)
    one_each = needs_own_process(vec_spec.spec)
    return SubprocVecEnv(vec_spec, vec_spec.size if one_each else num_workers)


def _seconds_per_step(vec_spec: VecEnvSpec) -> float:
    durations: list[float] = []
    with closing(SerialVecEnv(vec_spec)) as env:
        step = env.start([ResumePoint()])
        while len(durations) < TRIAL_STEPS and sum(durations) < TRIAL_SECONDS:
            mask = step.action_masks[0] if step.action_masks.size else None
            env.step(np.array([vec_spec.spaces.actions.first_allowed(mask)]))
            durations.append(step.busy_seconds.item())
    return min(durations)  # Noise only ever adds.
