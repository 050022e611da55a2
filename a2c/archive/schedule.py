"""--lr-schedule imitation, under which an agent can memorise a long game.

Adam's steps do not shrink with the loss. At the full rate they keep undoing about one action in a
thousand, which loses nearly every long game. So the rate falls with the number of wrong actions.

That is not enough while the search keeps adding stages, since learning each one disturbs the
others. So a game with stages is learnt in cycles, with a snapshot of the best weights (Huang et al.
2017, arXiv:1704.00109). A cycle imitates only the stages that were cleared before it began, and its
rate falls linearly. The snapshot is the run's agent, wherever the run stops. So that it never lags
far behind, the search waits for it.
"""

from math import ceil, sqrt
from typing import Any

from torch import Tensor

from a2c.archive.archive import Archive
from a2c.archive.imitation import SelfImitation
from a2c.archive.level import Step
from a2c.networks.actor_critic import ActorCritic

ERRORS_FOR_FULL_LR = 30
MIN_LR_FACTOR = 0.05
# A cycle has this many updates for each step that it imitates, but no fewer than the minimum.
UPDATES_PER_STEP, MIN_CYCLE_UPDATES = 0.25, 200
CHECKS_PER_CYCLE = 10
# The search waits while the snapshot clears no more than this share of the stages found.
MIN_LEARNT_SHARE = 0.6
# A step is learnt if its action has this probability. Thousands of such steps would still lose the
# game, so a snapshot's logits are divided by the temperature, which makes them all but certain.
LEARNT_PROBABILITY, SNAPSHOT_TEMPERATURE = 0.7, 0.125


class ImitationSchedule:
    """Gives each update's learning rate, and keeps the weights that clear the most stages."""

    def __init__(
        self, lr: float, model: ActorCritic, archive: Archive, imitation: SelfImitation
    ) -> None:
        self._lr, self._model, self._archive, self._imitation = lr, model, archive, imitation
        self.snapshot: dict[str, Tensor] | None = None
        self._snapshot_stages = 0
        self._check_interval = self._updates_left = 0  # Of the present cycle.
        self._tried_stages = 0  # Those of the last whole cycle.

    def __call__(self, steps: int) -> float:
        """Returns the rate of the coming update. Call it once for each."""
        factor = self._advance_cycle() if self._has_stages() else 1.0
        errors = self._imitation.latest_errors()
        if len(errors) and all(level.successes for level in self._archive.levels.values()):
            # Each conflict leaves up to two actions wrong, however long the policy learns.
            unavoidable = 2 * sum(success.conflicts for success in self._imitation.successes)
            avoidable = max(errors.sum() - unavoidable, 0)
            factor = min(factor, sqrt(avoidable / min(len(errors), ERRORS_FOR_FULL_LR)))
        return self._lr * max(factor, MIN_LR_FACTOR)

    def state_dict(self) -> dict[str, Any]:
        """Returns all but the snapshot, which a checkpoint holds as its model."""
        return {
            "snapshot_stages": self._snapshot_stages,
            "check_interval": self._check_interval,
            "updates_left": self._updates_left,
            "tried_stages": self._tried_stages,
            "max_stages": self._imitation.max_stages,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call it while the model has the checkpoint's own weights."""
        self._check_interval, self._updates_left = state["check_interval"], state["updates_left"]
        self._tried_stages, self._imitation.max_stages = state["tried_stages"], state["max_stages"]
        self._snapshot_stages = state["snapshot_stages"]
        if self._snapshot_stages:
            self.snapshot = self._model.copy_weights()

    def _has_stages(self) -> bool:
        levels = (level for level in self._archive.levels.values() if level.successes)
        return any(not level.is_won or level.successes[0].stage for level in levels)

    def _advance_cycle(self) -> float:
        """Returns the share of the cycle that is left. One that has learnt all ends early."""
        is_check_due = self._check_interval and self._updates_left % self._check_interval == 0
        if is_check_due and self._check():
            self._updates_left = 0
        found = [level.stages_cleared for level in self._archive.levels.values()]
        if not self._updates_left:
            self._tried_stages = self._imitation.max_stages or 0
            self._imitation.max_stages = max(found)
            steps = len(self._imitation.latest_errors())
            updates = max(UPDATES_PER_STEP * steps, MIN_CYCLE_UPDATES)
            self._check_interval = ceil(updates / CHECKS_PER_CYCLE)
            self._updates_left = CHECKS_PER_CYCLE * self._check_interval
        # A stage may be impossible to memorise, so the search waits for only one try.
        is_behind = self._snapshot_stages <= MIN_LEARNT_SHARE * sum(found)
        if is_behind and self._tried_stages < max(found):
            self._archive.cancel_starts()
        self._updates_left -= 1
        return (self._updates_left + 1) / (CHECKS_PER_CYCLE * self._check_interval)

    def _check(self) -> bool:
        """Takes a snapshot, unless the last was better. Returns whether all stages are learnt."""
        self._imitation.measure_errors()
        successes = self._imitation.first_successes()
        learnt = [_learnt_stages(success) for success in successes]
        if sum(learnt) >= max(self._snapshot_stages, 1):
            self._snapshot_stages, self.snapshot = sum(learnt), self._model.copy_weights()
            for name, _ in self._model.actor.named_parameters("actor"):
                self.snapshot[name] /= SNAPSHOT_TEMPERATURE
        return learnt == [success.stage + 1 for success in successes]


def _learnt_stages(success: Step) -> int:
    """Returns the number of the success's stages that come before its first wrong action."""
    wrong = (step.stage for step in success.back() if step.error > 1 - LEARNT_PROBABILITY)
    return min(wrong, default=success.stage + 1)
