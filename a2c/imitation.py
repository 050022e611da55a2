"""Imitation of an expert or of demonstrations, and the loss that it shares with the archive's.

    loss = -mean(w * log pi(a|s)),   over a batch of the steps that are imitated

For an expert, w starts at --imitation-coef, and fades until reinforcement alone is left. The expert
is asked about the states that the agent itself reaches, so the agent learns to recover from its
own mistakes (DAgger, Ross et al. 2011, arXiv:1011.0686).
"""

import numpy as np
import torch
from torch import Tensor

from a2c.envs.actions import ActionMapper
from a2c.networks.actor_critic import ActorCritic, PolicyOutput
from a2c.objectives import AddOn, Contribution
from a2c.rollouts.buffer import Rollout
from a2c.rollouts.demonstrations import Demonstrations
from a2c.runtime.devices import on_device, upload
from a2c.settings.config import Config

BATCH_SIZE = 256
FINAL_WEIGHT = 1e-3  # The share of its first weight that imitation has at its end.
# Real numbers get noise of this share of their deviation. An expert that is easy to copy would
# otherwise shrink the policy's own noise to 0, and leave it no way to improve.
ACTION_NOISE = 0.02
MIN_DEVIATION = 0.1  # For a number that the expert holds constant.
# Real numbers with a range of ±1 are clipped to this. A policy that ends in tanh can never reach a
# bound, and its deviation would keep growing as it tried.
MAX_IMITATED = 0.98


class Imitation(AddOn):
    """Makes the actions of a batch of steps likelier. A subclass chooses the steps."""

    loss_key: str  # The name under which the loss is logged.

    def __init__(self, model: ActorCritic, coef: float, batch_size: int) -> None:
        super().__init__()
        self._model = (model,)  # In a tuple, or torch would save the policy as a submodule.
        self._coef, self.log_keys = coef, (self.loss_key,)
        self._batch: dict[str, Tensor] = {}
        self.has_batch = False
        self.log_probs = torch.zeros(batch_size, device=model.device)  # Of the last batch.
        self.fading = torch.ones((), device=model.device)

    def load_batch(self, batch: dict[str, np.ndarray]) -> None:
        """Copies B steps to the device: `actions`, and perhaps `masks` and importance `weights`.

        `frames` [num_stack, B, ...] holds the observations of their stacks. `is_real`
        [num_stack, B] is false for those that only pad a stack at the start of an episode.
        """
        self.has_batch = True
        for name, array in batch.items():
            if name in self._batch:
                upload(array, self._batch[name])
            else:
                self._batch[name] = on_device(array, self.fading.device)

    def variant(self) -> bool:
        return self.has_batch

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        if not self.has_batch:
            return Contribution()
        log_probs = self.log_probs_of(self._batch)
        self.log_probs.copy_(log_probs.detach())
        loss = -(self._batch.get("weights", 1.0) * log_probs).mean()
        return Contribution(self._coef * self.fading * loss, scalars={self.loss_key: loss})

    def log_probs_of(self, batch: dict[str, Tensor]) -> Tensor:
        """Returns log pi(a|s) [B] of a batch that has the keys of `load_batch`."""
        (model,) = self._model
        is_real = batch["is_real"]
        frames = model.prepare(batch["frames"].flatten(0, 1)).unflatten(0, is_real.shape)
        frames = frames * is_real.view(*is_real.shape, *[1] * (frames.ndim - 2))
        stacks = torch.cat(frames.unbind(), -1)
        output: PolicyOutput = model(stacks, action_masks=batch.get("masks"))
        return output.distribution.log_prob(batch["actions"])


class ExpertImitation(Imitation):
    """Imitates `demonstrations`. `generator` is on the CPU, and draws alike on all ranks."""

    loss_key = "expert_loss"

    def __init__(
        self,
        config: Config,
        model: ActorCritic,
        demonstrations: Demonstrations,
        actions: ActionMapper,
        generator: torch.Generator,
    ) -> None:
        super().__init__(model, config.imitation_coef, BATCH_SIZE)
        self.demonstrations, self._generator = demonstrations, generator
        self._choices, self._num_stack = len(actions.format.nvec), config.num_stack
        self._limits = np.where(actions.has_range, MAX_IMITATED, np.inf)

    def before_step(self) -> None:
        if not self.demonstrations:
            self.has_batch = False
            return
        self.fading.fill_(FINAL_WEIGHT**self.demonstrations.progress)
        indices = torch.randint(len(self.demonstrations), [BATCH_SIZE], generator=self._generator)
        batch = self.demonstrations.batch(indices.numpy(), self._num_stack)
        reals = batch["actions"][:, self._choices :]
        if reals.size:
            noise = torch.randn(reals.shape, generator=self._generator).numpy()
            reals += ACTION_NOISE * reals.std(0).clip(min=MIN_DEVIATION) * noise
            reals.clip(-self._limits, self._limits, out=reals)
        self.load_batch(batch)
