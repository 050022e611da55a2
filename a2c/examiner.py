"""Evaluation during training, for --eval-interval."""

from collections.abc import Callable
from dataclasses import dataclass

from a2c.actor import Actor
from a2c.distributed.team import Team
from a2c.evaluation import Evaluation, evaluate
from a2c.global_random import global_random_kept
from envs.vector.protocol import Fleet, VectorEnv


@dataclass
class Examiner:
    """Every evaluation starts from the same seeds, so that their scores compare."""

    actor: Actor
    envs: VectorEnv | None  # Rank 0 alone plays.
    fleet: Fleet
    team: Team
    last_update: int  # Saved, so that a resumed run makes up for one that a stop cut short.

    def is_due(self, update: int) -> bool:
        interval = self.actor.config.eval_interval
        return interval is not None and update % interval == 0 and update > self.last_update

    def examine(self, update: int, asked_to_stop: Callable[[], bool]) -> Evaluation | None:
        """Rank 0 plays, and calls the others at each step, so that none seems to be lost."""
        team, episodes, result = self.team, self.actor.config.eval_episodes, None

        def call_the_roll(*, playing: bool) -> tuple[bool, bool]:
            """Whether any rank is still playing, and whether any wants to stop."""
            players, wishes = zip(*team.gather((playing, asked_to_stop())), strict=True)
            return any(players), any(wishes)

        def must_stop() -> bool:
            return call_the_roll(playing=True)[1]

        if self.envs is not None:
            with global_random_kept(), team.sharing_faults():
                result = evaluate(self.actor, self.envs, self.fleet, episodes, must_stop)
        while call_the_roll(playing=False)[0]:
            pass
        if (result := team.gather(result)[0]) is not None:
            self.last_update = update
        return result
