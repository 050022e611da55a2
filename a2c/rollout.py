"""What one update learns from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from envs.interface import Interface


@dataclass(frozen=True)
class Rollout:
    """T steps of N environments, on the device. Allocated once, and refilled for each update."""

    observations: Tensor  # [T + 1, N, ...] Pixels stay uint8 unless they are normalised.
    starts: Tensor  # [T + 1, N] Observation t opens an episode, so step t - 1 ended one.
    action_masks: Tensor | None  # [T + 1, N, choices]
    first_state: Tensor  # [N, S] The core's, before observation 0.
    actions: Tensor  # [T, N, width]
    rewards: Tensor  # [T, N] Clipped or normalised, as the settings ask.
    cut_off_values: Tensor  # [T, N] V of the final observation where a time limit struck, or 0.
    last_value: Tensor  # [N] V of observation T.

    @classmethod
    def allocate(
        cls, interface: Interface, steps: int, num_stack: int, state: Tensor, dtype: torch.dtype
    ) -> "Rollout":
        n, actions = len(state), interface.actions

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=state.device)

        masks = zeros(steps + 1, n, sum(actions.choices), dtype=torch.bool)
        return cls(
            zeros(steps + 1, n, *interface.frames.stacked_shape(num_stack), dtype=dtype),
            zeros(steps + 1, n, dtype=torch.bool),
            masks if interface.has_action_masks else None,
            state.clone(),
            zeros(steps, n, actions.width, dtype=getattr(torch, actions.dtype)),
            zeros(steps, n),
            zeros(steps, n),
            zeros(n),
        )

    def masks_at(self, steps: slice) -> Tensor | None:
        return None if self.action_masks is None else self.action_masks[steps]

    def carried(self) -> dict[str, Tensor]:
        """The arrays whose last row opens the next rollout."""
        arrays = {"observations": self.observations, "starts": self.starts}
        return arrays if self.action_masks is None else arrays | {"masks": self.action_masks}
