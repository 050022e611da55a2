"""Picks and opens a back end."""

import multiprocessing
from contextlib import closing
from dataclasses import replace

import numpy as np

from envs.errors import EnvFailure
from envs.families import emulator_family, needs_own_process
from envs.player import Position
from envs.vector.foreign import ForeignVecEnv
from envs.vector.protocol import Fleet, VectorEnv
from envs.vector.serial import SerialVecEnv
from envs.vector.subproc import SubprocVecEnv

# What it costs to send a step to the workers and hear back, with the caches that they cool.
ROUND_TRIP_SECONDS = 200e-6
TRIAL_STEPS = 9
TRIAL_SECONDS = 0.1


def best_back_end(fleet: Fleet) -> str:
    """`subproc` for emulators, and wherever a step costs more than the round trip."""
    if fleet.spec.is_vector:
        return "serial"
    if multiprocessing.current_process().daemon:  # As in a Pool, which forbids children.
        return "serial"
    if emulator_family(fleet.spec):
        return "subproc"
    try:
        is_slow = _seconds_per_step(replace(fleet, size=1)) > ROUND_TRIP_SECONDS
    except EnvFailure:
        return "subproc"  # The run will meet this fault too, and survives it best in a worker.
    return "subproc" if is_slow else "serial"


def open_back_end(name: str, fleet: Fleet, num_workers: int) -> VectorEnv:
    if fleet.spec.is_vector:
        return ForeignVecEnv(fleet)
    if name == "sb3":
        from envs.vector.sb3 import Sb3VecEnv  # Imports torch.

        return Sb3VecEnv(fleet)
    return SubprocVecEnv(fleet, num_workers) if name == "subproc" else SerialVecEnv(fleet)


def open_for_games(fleet: Fleet, back_end: str | None, num_workers: int) -> VectorEnv:
    """One of our own back ends, which can leave environments idle. For playing outside training."""
    if needs_own_process(fleet.spec):
        return SubprocVecEnv(fleet, fleet.size)
    if (back_end or best_back_end(fleet)) == "serial":
        return SerialVecEnv(fleet)
    return SubprocVecEnv(fleet, num_workers)


def _seconds_per_step(fleet: Fleet) -> float:
    durations: list[float] = []
    with closing(SerialVecEnv(fleet)) as env:
        step = env.start([Position()])
        while len(durations) < TRIAL_STEPS and sum(durations) < TRIAL_SECONDS:
            env.step(_first_allowed_action(fleet, step.action_masks))
            durations.append(step.busy_seconds.item())
    return min(durations)  # Noise only ever adds.


def _first_allowed_action(fleet: Fleet, masks: np.ndarray) -> np.ndarray:
    actions = fleet.interface.actions
    if not masks.size:
        return np.zeros((1, actions.width), actions.dtype)
    parts = np.split(masks[0], np.cumsum(actions.choices)[:-1])
    return np.array([[part.argmax() for part in parts]])
