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
        def play() -> Evaluation | None:
            assert self.envs is not None
            episodes = self.actor.config.eval_episodes
            return evaluate(self.actor, self.envs, self.fleet, episodes, asked_to_stop)

        with global_random_kept(), self.team.waiting_at_most(None):
            result = self.team.from_leader(play)
        if result is not None:
            self.last_update = update
        return result
