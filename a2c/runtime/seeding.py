"""Derives independent random streams from a run's one seed."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch

from a2c.envs.global_generators import global_random_kept


class Stream(IntEnum):
    """The uses of randomness. Each stream has its own seeds, so a new stream changes no other."""

    ACTIONS = 1
    OBJECTIVES = 2
    FISHER = 3
    EVALUATION = 4
    MINIBATCHES = 5
    USERS_CODE = 6
    REPLAY = 7
    SELF_IMITATION = 8
    ARCHIVE = 9
    DEMONSTRATIONS = 10


def seed_of(run_seed: int, *key: int) -> int:
    """Returns the seed for `key`, such as a stream and an update's number.

    A generator that is reseeded at each update has no state that a checkpoint must save.
    """
    return int(np.random.SeedSequence(run_seed, spawn_key=key).generate_state(1, np.uint64)[0])


@dataclass
class RandomStreams:
    """Hands out a run's generators, and reseeds them all at the start of each update.

    With `global_device`, it also reseeds the global generators, which users' modules draw from, as
    in Dropout. `rank` makes those differ between ranks.
    """

    run_seed: int
    rank: int = 0
    global_device: torch.device | None = None

    def __post_init__(self) -> None:
        self._generators: list[tuple[torch.Generator, Stream, tuple[int, ...]]] = []

    def generator(
        self, stream: Stream, *key: int, device: torch.device | str = "cpu"
    ) -> torch.Generator:
        """Returns a new generator. Ranks that give the same `key` draw the same numbers."""
        generator = torch.Generator(device).manual_seed(seed_of(self.run_seed, stream, 0, *key, 0))
        self._generators.append((generator, stream, key))
        return generator

    def reseed(self, update: int) -> None:
        for generator, stream, key in self._generators:
            generator.manual_seed(seed_of(self.run_seed, stream, update, *key))
        if self.global_device is not None:
            seed = seed_of(self.run_seed, Stream.USERS_CODE, update, self.rank)
            _seed_globals(seed, self.global_device)


@contextmanager
def all_generators_kept(device: torch.device) -> Iterator[None]:
    """Puts the global generators of torch, NumPy and Python back at the end of the block."""
    if device.type in ("cuda", "mps"):
        torch_kept = torch.random.fork_rng([device], device_type=device.type)
    else:
        torch_kept = torch.random.fork_rng([], device_type="cuda")
    with torch_kept, global_random_kept():
        yield


@contextmanager
def seeded_init(run_seed: int, *key: int) -> Iterator[None]:
    """Seeds the layers that are made in here, and leaves the caller's generators as they were."""
    cpu = torch.device("cpu")
    with all_generators_kept(cpu):
        _seed_globals(seed_of(run_seed, *key), cpu)
        yield


def _seed_globals(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type in ("cuda", "mps"):
        getattr(torch, device.type).manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
