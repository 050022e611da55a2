"""Self-imitation of the archive's successes, so that a rare win is not forgotten.

This is behavioural cloning of the agent's own trajectories. It is the self-imitation learning of
Oh et al. (2018, arXiv:1806.05635), but with the same weight on every step:

    loss = -c * mean(log pi(a_t|s_t)),   over the steps of the successes

c is --self-imitation-coef. The policy soon gets all but a few steps right, so the steps that it
gets wrong are drawn more often. Importance weights keep the mean unbiased.
"""

from itertools import islice

import numpy as np
import torch

from a2c.archive.archive import Archive
from a2c.archive.level import Step, number_steps
from a2c.distributed.shard import Shard
from a2c.imitation import Imitation
from a2c.networks.actor_critic import ActorCritic
from a2c.runtime.devices import on_device

BATCH_SIZE = 64
# This share of the draws is uniform, so that a step that the policy has forgotten is noticed.
UNIFORM_SHARE = 0.5
MEASURED_AT_ONCE = 256  # Steps.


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
        self.max_stages: int | None = None  # A success is imitated only to the end of so many.
        self.successes: list[Step] = []  # Those that are imitated.
        self._steps: list[Step] = []  # Their steps. A step that several share is here once.
        self._drawn: list[Step] = []  # The steps of the current batch.

    def before_step(self) -> None:
        """Draws a batch of steps, and copies it to the device."""
        errors = self.latest_errors() + 1e-12  # So that their sum is never 0.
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
        if self.has_batch:
            self._store_errors(self._drawn, self.log_probs)

    @torch.no_grad()
    def measure_errors(self) -> None:
        """Brings the error of every imitated step up to date."""
        self.latest_errors()
        (model,) = self._model
        for first in range(0, len(self._steps), MEASURED_AT_ONCE):
            steps = self._steps[first : first + MEASURED_AT_ONCE]
            arrays = _as_arrays(steps, model.num_stack)
            batch = {name: on_device(array, model.device) for name, array in arrays.items()}
            self._store_errors(steps, self.log_probs_of(batch))

    def latest_errors(self) -> np.ndarray:
        """Takes in any new successes, and returns the last known error of each of their steps."""
        levels = self._archive.levels.values()
        successes = [self._cut(step) for each in levels for step in each.successes[: self._count]]
        if successes != self.successes:
            self.successes = successes
            self._steps = list(number_steps(successes))
        return np.array([step.error for step in self._steps])

    def first_successes(self) -> list[Step]:
        """Returns the imitated success that leads each level's list."""
        levels = self._archive.levels.values()
        return [self._cut(level.successes[0]) for level in levels if level.successes]

    def _cut(self, success: Step) -> Step:
        """Returns the success as far as the end of `max_stages` stages."""
        if self.max_stages is None or success.stages_cleared <= self.max_stages:
            return success
        return next((step for step in success.back() if step.stage < self.max_stages), success)

    def _store_errors(self, steps: list[Step], log_probs: torch.Tensor) -> None:
        # Ranks must agree, and Dropout differs between them. The trainer reports any NaN later.
        errors = self._shard.average(-log_probs.expm1()).nan_to_num().tolist()
        for step, error in zip(steps, errors, strict=True):
            step.error = error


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
