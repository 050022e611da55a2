"""Evaluation during training, for --eval-interval."""

from collections.abc import Callable
from dataclasses import dataclass

from a2c.distributed.communicator import Communicator
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.scoring import Evaluation, evaluate
from envs.global_generators import global_random_kept
from envs.vector.protocol import VecEnvSpec, VectorEnv


@dataclass
class Evaluator:
    """Scores the policy on `episodes` games every `interval` updates, in separate environments.

    Every evaluation starts from the same seeds, so that their scores can be compared.
    """

    policy: InferencePolicy
    envs: VectorEnv | None  # Only rank 0 plays.
    vec_spec: VecEnvSpec
    comm: Communicator
    interval: int
    episodes: int
    last_update: int = 0  # It is saved, so that a resume repeats an evaluation that was cut short.

    def is_due(self, update: int) -> bool:
        return update % self.interval == 0 and update > self.last_update

    def evaluate(self, update: int, should_stop: Callable[[], bool]) -> Evaluation | None:
        """Makes the evaluation that is due at `update`, as `play` does."""
        if (result := self.play(should_stop)) is not None:
            self.last_update = update
        return result

    def play(self, should_stop: Callable[[], bool]) -> Evaluation | None:
        """Returns the scores on every rank, or None if any rank asked to stop.

        Rank 0 exchanges a message with the others at each step, so that they do not time out.
        """
        comm, result = self.comm, None

        def poll_ranks(*, playing: bool) -> tuple[bool, bool]:
            """Returns whether any rank is still playing, and whether any wants to stop."""
            players, stops = zip(*comm.all_gather_object((playing, should_stop())), strict=True)
            return any(players), any(stops)

        def any_rank_stops() -> bool:
            return poll_ranks(playing=True)[1]

        if self.envs is not None:
            with global_random_kept(), comm.sharing_errors():
                result = evaluate(
                    self.policy, self.envs, self.vec_spec, self.episodes, any_rank_stops
                )
        while poll_ranks(playing=False)[0]:
            pass
        return comm.all_gather_object(result)[0]
