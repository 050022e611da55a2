"""Self-imitation of the archive's successes, so that a rare one is not forgotten.

This is behavioural cloning of the agent's own trajectories, as in the self-imitation of Oh et al.
(2018, arXiv:1806.05635), but with every step weighted alike:

    loss = -c_i * mean(log pi(a_t|s_t)),   over the steps of those trajectories

c_i is --self-imitation-coef. Soon only a few steps are still wrong, so those are drawn more often.
Importance weights keep the mean unbiased.
"""

from itertools import islice
from math import sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c.archive.archive import Archive
from a2c.archive.steps import Step, numbered
from a2c.distributed.shard import Shard
from a2c.networks.actor_critic import ActorCritic, PolicyOutput
from a2c.objectives.objective import AddOn, Contribution
from a2c.rollouts.buffer import Rollout
from a2c.runtime.devices import on_device, upload

BATCH_SIZE = 64
UNIFORM_SHARE = 0.5  # Of the draws, so that a step that has been forgotten is noticed.
# --lr-schedule imitation keeps the whole rate while this many actions are wrong.
ERRORS_FOR_WHOLE_LR, LEAST_LR_FACTOR = 30, 0.05


class SelfImitation(AddOn):
    """Makes the actions of each level's first `count` successes likelier."""

    log_keys = ("imitation_loss",)

    def __init__(
        self,
        model: ActorCritic,
        archive: Archive,
        coef: float,
        count: int,
        shard: Shard,
        generator: torch.Generator,
    ) -> None:
        """`generator` is on the CPU, and equal on all ranks."""
        super().__init__()
        self._model = (model,)  # In a tuple, or torch would save the policy as a part of this.
        self._archive, self._coef, self._count, self._generator = archive, coef, count, generator
        self._shard = shard
        self._successes: list[Step] = []
        self._steps: list[Step] = []  # Theirs, each once.
        self._drawn: list[Step] = []
        self._batch: dict[str, Tensor] = {}  # On the device.
        self._errors = torch.zeros(BATCH_SIZE, device=model.device)

    def lr_factor(self, progress_remaining: float) -> float:
        """Returns the share of the learning rate that --lr-schedule imitation allows.

        Adam's steps do not shrink with the loss. At the whole rate, they keep undoing about one
        action in a thousand, which loses nearly every long game. Near the end of a run with stages,
        this call also stops the archive's search.
        """
        errors, factor = self._known_errors(), self._archive.anneal(progress_remaining)
        if len(errors) and all(level.successes for level in self._archive.levels.values()):
            # A conflict leaves up to two actions wrong at any rate.
            avoidable = errors.sum() - 2 * sum(success.conflicts for success in self._successes)
            factor = min(factor, sqrt(max(avoidable, 0) / min(len(errors), ERRORS_FOR_WHOLE_LR)))
        return max(factor, LEAST_LR_FACTOR)

    def before_step(self) -> None:
        errors, self._drawn = self._known_errors(), []
        if not len(errors):
            return
        for name, array in self._draw(errors + 1e-12).items():
            if name in self._batch:
                upload(array, self._batch[name])
            else:
                self._batch[name] = on_device(array, self._errors.device)

    def variant(self) -> bool:
        return bool(self._drawn)

    def forward(self, rollout: Rollout, output: PolicyOutput) -> Contribution:
        if not self._drawn:
            return Contribution()
        batch = self._batch
        (model,), is_real = self._model, batch["is_real"]
        prepared = model.prepare(batch["singles"].flatten(0, 1)).unflatten(0, is_real.shape)
        prepared = prepared * is_real.view(*is_real.shape, *[1] * (prepared.ndim - 2))
        output = model(torch.cat(prepared.unbind(), -1), action_masks=batch.get("masks"))
        log_probs = output.distribution.log_prob(batch["actions"])
        self._errors.copy_(-log_probs.detach().expm1())
        loss = -(batch["weights"] * log_probs).mean()
        return Contribution(self._coef * loss, scalars={"imitation_loss": loss})

    def after_update(self) -> None:
        if self._drawn:
            # Dropout differs between ranks. The trainer reports any NaN more clearly than a draw.
            errors = self._shard.average(self._errors).nan_to_num().tolist()
            for step, error in zip(self._drawn, errors, strict=True):
                step.error = error

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        self._archive.load_successes(state.pop(f"{prefix}_extra_state", {}))
        super()._load_from_state_dict(state, prefix, *others)

    def _known_errors(self) -> np.ndarray:
        """Takes in any new successes, and returns the error that each of their steps last had."""
        levels = self._archive.levels.values()
        successes = [step for level in levels for step in level.successes[: self._count]]
        if successes != self._successes:
            self._successes, self._steps = successes, list(numbered(successes))
        return np.array([step.error for step in self._steps])

    def _draw(self, errors: np.ndarray) -> dict[str, np.ndarray]:
        """Returns B steps, with the single observations [K, B, ...] of their frame stacks."""
        count, (model,) = len(self._steps), self._model
        chances = UNIFORM_SHARE / count + (1 - UNIFORM_SHARE) * errors / errors.sum()
        rows = torch.multinomial(
            torch.from_numpy(chances), BATCH_SIZE, replacement=True, generator=self._generator
        ).numpy()
        self._drawn = drawn = [self._steps[row] for row in rows]
        first: Any = drawn[0].observation
        singles = np.zeros((model.num_stack, BATCH_SIZE, *first.shape), first.dtype)
        is_real = np.zeros(singles.shape[:2], bool)  # Or else it pads the episode's start.
        for column, step in enumerate(drawn):
            for age, earlier in enumerate(islice(step.back(), model.num_stack)):
                singles[-1 - age, column], is_real[-1 - age, column] = earlier.observation, True
        batch = {
            "singles": singles,
            "is_real": is_real,
            "actions": np.array([step.action for step in drawn]),
            "weights": (1 / (count * chances[rows])).astype(np.float32),
        }
        if drawn[0].mask is not None:
            batch["masks"] = np.array([step.mask for step in drawn])
        return batch
