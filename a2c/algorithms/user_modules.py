"""What ordinary torch modules expect of a training loop, and the built-in ones do not need."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from a2c.distributed.communicator import Communicator
from a2c.objectives.objective import Objective


@dataclass(frozen=True)
class UserModules:
    """The user's own encoder and objectives, if there are any."""

    encoder: nn.Module | None
    objectives: list[Objective]
    comm: Communicator

    @contextmanager
    def training(self, mode: bool = True) -> Iterator[None]:
        """Sets the encoder's train mode for the block. It acts and is evaluated in eval mode."""
        if self.encoder is None:
            yield
            return
        before = self.encoder.training
        self.encoder.train(mode)
        try:
            yield
        finally:
            self.encoder.train(before)

    def after_step(self) -> None:
        """Runs the objectives' hooks, and gives all ranks rank 0's buffers, as torch's DDP does."""
        if self.encoder is None and not self.objectives:
            return
        with torch.no_grad():
            for objective in self.objectives:
                objective.after_step()
            if self.comm.rank_info.size > 1:
                self._broadcast_buffers()

    def _broadcast_buffers(self) -> None:
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for module in self.objectives if self.encoder is None else [self.encoder, *self.objectives]:
            saved = module.state_dict().keys()
            for name, buffer in module.named_buffers():
                if name in saved and not buffer.is_sparse:
                    by_dtype.setdefault(buffer.dtype, []).append(buffer)
        for buffers in by_dtype.values():
            flat = torch.cat([buffer.flatten() for buffer in buffers])
            self.comm.all_reduce(flat if self.comm.is_main else flat.zero_())
            for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(part.view(buffer.shape))
