"""The numbers that an update reports. They stay on the device until a log row needs them."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from a2c.distributed.shard import Shard


@dataclass(frozen=True)
class BatchMetrics:
    """What a loss reports of one batch. Only a batch that holds the whole rollout has `values`."""

    scalars: dict[str, Tensor]
    values: Tensor | None = None  # [T, N]
    returns: Tensor | None = None  # [T, N]
    details: Callable[[], dict[str, Any]] = dict  # The objectives' costlier metrics.


class UpdateMetrics:
    """One rank's metrics of one update, gathered from its batches."""

    values: Tensor
    returns: Tensor

    def __init__(self, lr: float) -> None:
        self._lr = lr
        self._names: list[str] = []
        self._numbers: list[Tensor] = []

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @torch.no_grad()
    def add(self, batch: BatchMetrics) -> None:
        """Copies the scalars, since a graph overwrites them with the next batch's."""
        if batch.scalars:
            self._names += batch.scalars
            self._numbers.append(torch.stack(list(batch.scalars.values())))
        if batch.values is not None and batch.returns is not None:
            self.values, self.returns, self._details = batch.values, batch.returns, batch.details

    def means(self) -> dict[str, float]:
        """Returns each scalar's mean over the batches that have it. This waits for the device."""
        by_name = defaultdict(list)
        for name, number in zip(self._names, torch.cat(self._numbers).tolist(), strict=True):
            by_name[name].append(number)
        return {name: sum(numbers) / len(numbers) for name, numbers in by_name.items()}

    def to_row(self, shard: Shard) -> dict[str, Any]:
        """Returns the metrics as plain numbers, averaged over all ranks."""
        ours = {name: shard.share * mean for name, mean in self.means().items()}
        ranks = shard.comm.all_gather_object(ours)
        values, returns = shard.all_gather(torch.stack([self.values, self.returns]), axis=2)
        return {
            **{name: sum(rank[name] for rank in ranks) for name in ours},
            "mean_value": values.mean().item(),
            "explained_variance": explained_variance(values, returns).item(),
            "lr": self._lr,
            **self._details(),
        }


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """Returns 1 - Var(R - V) / Var(R): 1 for a perfect critic, and 0 if the returns do not vary."""
    variance = returns.var(correction=0)
    return torch.where(variance > 0, 1 - (returns - values).var(correction=0) / variance, 0.0)
