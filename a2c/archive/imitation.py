"""Self-imitation of the archive's successes, so that a rare win is not forgotten.

This is behavioural cloning of the agent's own trajectories. It is the self-imitation learning of
Oh et al. (2018, arXiv:1806.05635), but with the same weight on every step:

    loss = -c * mean(log pi(a_t|s_t)),   over the steps of the successes

c is --self-imitation-coef. The policy soon gets all but a few steps right, so the steps that it
gets wrong are drawn more often. Importance weights keep the mean unbiased.
"""

from itertools import islice
from math import sqrt

import numpy as np
import torch

from a2c.archive.archive import Archive
from a2c.archive.level import Step, number_steps
from a2c.distributed.shard import Shard
from a2c.imitation import Imitation
from a2c.networks.actor_critic import ActorCritic

BATCH_SIZE = 64
# This share of the draws is uniform, so that a step that the policy has forgotten is noticed.
UNIFORM_SHARE = 0.5
# --lr-schedule imitation keeps the full learning rate while at least this many actions are wrong.
ERRORS_FOR_FULL_LR = 30
MIN_LR_FACTOR = 0.05


class SelfImitation(Imitation):
    """Makes the actions of each level's first `count` successes likelier.

    `generator` must be on the CPU, and must draw the same numbers on all ranks.
    """

    loss_key = "imitation_loss"

    def __init__(
        self,
        model: ActorCritic,
        archive: Archive,
        coef: float,
        count: int,
        shard: Shard,
        generator: torch.Generator,
    ) -> None:
        super().__init__(model, coef, BATCH_SIZE)
        self._archive, self._shard, self._generator = archive, shard, generator
        self._count = count
        self._successes: list[Step] = []  # The successes that are imitated.
        self._steps: list[Step] = []  # Their steps. A step that several share is here once.
        self._drawn: list[Step] = []  # The steps of the current batch.

    def lr_factor(self, progress_remaining: float) -> float:
        """Returns the share of the learning rate that --lr-schedule imitation allows.

        Adam's steps do not shrink with the loss. At the full rate they keep undoing about one
        action in a thousand, which loses nearly every long game. So the rate falls with the number
        of wrong actions. This call also ends the archive's search: see `Archive.anneal`.
        """
        errors = self._latest_errors()
        factor = self._archive.anneal(progress_remaining)
        if len(errors) and all(level.successes for level in self._archive.levels.values()):
            # Each conflict leaves up to two actions wrong, however long the policy learns.
            unavoidable = 2 * sum(success.conflicts for success in self._successes)
            avoidable = max(errors.sum() - unavoidable, 0)
            factor = min(factor, sqrt(avoidable / min(len(errors), ERRORS_FOR_FULL_LR)))
        return max(factor, MIN_LR_FACTOR)

    def before_step(self) -> None:
        """Draws a batch of steps, and copies it to the device."""
        errors = self._latest_errors() + 1e-12  # So that their sum is never 0.
        if not len(errors):
            self.has_batch = False
            return
        probabilities = UNIFORM_SHARE / len(errors) + (1 - UNIFORM_SHARE) * errors / errors.sum()
        rows = torch.multinomial(
            torch.from_numpy(probabilities), BATCH_SIZE, replacement=True, generator=self._generator
        ).numpy()
        self._drawn = [self._steps[row] for row in rows]
        (model,) = self._model
        batch = _as_arrays(self._drawn, model.num_stack)
        batch["weights"] = (1 / (len(errors) * probabilities[rows])).astype(np.float32)
        self.load_batch(batch)

    def after_update(self) -> None:
        """Stores in each step of the last batch how likely the policy was to get it wrong."""
        if not self.has_batch:
            return
        # Ranks must agree, and Dropout differs between them. The trainer reports any NaN later.
        errors = self._shard.average(-self.log_probs.expm1()).nan_to_num().tolist()
        for step, error in zip(self._drawn, errors, strict=True):
            step.error = error

    def _latest_errors(self) -> np.ndarray:
        """Takes in any new successes, and returns the last known error of each of their steps."""
        levels = self._archive.levels.values()
        successes = [step for level in levels for step in level.successes[: self._count]]
        if successes != self._successes:
            self._successes = successes
            self._steps = list(number_steps(successes))
        return np.array([step.error for step in self._steps])


def _as_arrays(steps: list[Step], num_stack: int) -> dict[str, np.ndarray]:
    """Returns the actions and masks of B steps, and the `frames` [num_stack, B, ...] of each stack.

    `is_real` [num_stack, B] is false for the zeros that pad a stack at the start of an episode.
    """
    example = np.asarray(steps[0].observation)
    frames = np.zeros((num_stack, len(steps), *example.shape), example.dtype)
    is_real = np.zeros(frames.shape[:2], bool)
    for column, step in enumerate(steps):
        for age, earlier in enumerate(islice(step.back(), num_stack)):
            frames[-1 - age, column] = earlier.observation
            is_real[-1 - age, column] = True
    actions = np.array([step.action for step in steps])
    arrays = {"frames": frames, "is_real": is_real, "actions": actions}
    if steps[0].mask is not None:
        arrays["masks"] = np.array([step.mask for step in steps])
    return arrays
