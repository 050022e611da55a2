"""Splits a rollout into random minibatches, in the same way for any number of ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from a2c.distributed.shard import Shard
from a2c.rollouts.buffer import PER_ENV, Rollout
from a2c.runtime.devices import on_device

Unit = Literal["steps", "sequences", "environments"]
Take = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Minibatch:
    """This rank's part of a minibatch. All tensors are [T', N'], like the `rollout`'s actions."""

    rollout: Rollout
    advantages: Tensor
    returns: Tensor
    weight: float  # Multiplies this rank's mean loss, since ranks get parts of different sizes.


@dataclass(frozen=True)
class Minibatches:
    """Makes `count` minibatches of a rollout, which together hold each of its steps once.

    They are made of single `steps`; or of `sequences`, each a span of time in all environments, for
    objectives that look ahead; or of whole `environments`, for an LSTM.
    """

    count: int
    unit: Unit
    shard: Shard
    generator: torch.Generator  # On the CPU, and equal on all ranks.

    def split(self, rollout: Rollout, advantages: Tensor, returns: Tensor) -> Iterator[Minibatch]:
        """Yields one pass over the rollout, in a new random order."""
        parts = self._spans(rollout) if self.unit == "sequences" else self._samples(rollout)
        for take, per_env, weight in parts:
            arrays = rollout.arrays().items()
            taken: Any = {name: take(array) for name, array in arrays if name not in PER_ENV}
            if not weight:  # The steps only fill this rank's empty part, so none may be counted.
                taken["autoreset"] = torch.ones_like(taken["rewards"], dtype=torch.bool)
            part = replace(rollout, **taken, **per_env, is_minibatch=True)
            yield Minibatch(part, take(advantages), take(returns), weight)

    def _permutation(self, size: int) -> np.ndarray:
        return torch.randperm(size, generator=self.generator).numpy()

    def _spans(self, rollout: Rollout) -> Iterator[tuple[Take, dict[str, Tensor], float]]:
        steps = len(rollout.actions)
        spans = list(pairwise(steps * i // self.count for i in range(self.count + 1)))
        for i in self._permutation(self.count).tolist():
            start, stop = spans[i]

            def take(array: Tensor, start: int = start, stop: int = stop) -> Tensor:
                return array[start : stop + len(array) - steps]  # Some arrays have T + 1 rows.

            assert rollout.values is not None
            last_value = rollout.values[stop] if stop < steps else rollout.last_value
            yield take, {"last_value": last_value}, 1.0

    def _samples(self, rollout: Rollout) -> Iterator[tuple[Take, dict[str, Tensor], float]]:
        shard, by_step = self.shard, self.unit == "steps"
        size = shard.total * (len(rollout.actions) if by_step else 1)
        for chosen in np.array_split(self._permutation(size), self.count):
            steps, envs = chosen // shard.total, chosen % shard.total - shard.rows.start
            ours = (steps * shard.size + envs)[(envs >= 0) & (envs < shard.size)]
            weight = len(ours) / len(chosen) / shard.share
            # Every rank must make a backward pass, even if it has no part in this minibatch.
            index = on_device(ours if len(ours) else np.zeros(2, np.int64), rollout.actions.device)

            def take(array: Tensor, index: Tensor = index) -> Tensor:
                if by_step:
                    return array.flatten(0, 1).index_select(0, index)[None]
                return array.index_select(1, index)

            rows = index % shard.size
            yield take, {name: getattr(rollout, name)[rows] for name in PER_ENV}, weight
