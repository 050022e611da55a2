"""Plays a run's evaluations: those of --eval-interval, a target's checks, and the closing one."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from a2c.distributed.communicator import Communicator
from a2c.envs.errors import EnvFailure, EnvSetupError
from a2c.envs.vector.interface import VecEnv, VecEnvConfig
from a2c.evaluation.games import Evaluation, play_games, showing_progress
from a2c.evaluation.policy import InferencePolicy
from a2c.runs.checkpoint import Checkpoint, reading
from a2c.runs.torch_file import to_cpu
from a2c.runtime.seeding import all_generators_kept

T = TypeVar("T")
# Takes a count of games, and the number of the first, which fixes their seeds.
Play = Callable[[int, int], Evaluation]
# Each use has game numbers of its own, so that no game both chooses weights and scores them.
INTERVAL_GAMES, CHOOSING_GAMES, REPORTED_GAMES, TARGET_GAMES = (n * 2**32 for n in range(4))


class _Stopped(Exception):
    """A rank asked to stop before the games had ended."""


@dataclass(kw_only=True)
class Evaluator:
    """Lends its environments to jobs on rank 0, and leaves training as it would be without them.

    Evaluations at an `interval` all start from the same seeds, so their scores can be compared.
    """

    policy: InferencePolicy
    vec_config: VecEnvConfig
    open_envs: Callable[[], VecEnv]  # Only rank 0 calls it.
    at_once: int  # The rows of `envs` that play.
    comm: Communicator
    interval: int | None
    episodes: int
    deterministic: bool
    envs: VecEnv | None = None
    last_update: int = 0  # It is saved, so that a resume repeats an evaluation that was cut short.

    def open(self) -> str | None:
        """Makes the environments now. If that fails, every rank gets the reason."""

        def try_to_open() -> str | None:
            try:
                self.envs = self.envs or self.open_envs()
            except (EnvFailure, EnvSetupError) as error:
                return f"no second environment could be made: {first_line(error)}"
            return None

        return self.run(lambda play: try_to_open(), lambda: False)

    def is_due(self, update: int) -> bool:
        """Returns whether --eval-interval asks for an evaluation now."""
        return bool(self.interval and update % self.interval == 0 and update > self.last_update)

    def evaluate(self, update: int, should_stop: Callable[[], bool]) -> Evaluation | None:
        """Makes the evaluation that is due at `update`, as `play` does."""
        result = self.play(should_stop)
        if result is not None:
            self.last_update = update
        return result

    def play(self, should_stop: Callable[[], bool]) -> Evaluation | None:
        """Returns the scores in the games of --eval-interval, as `run` does."""
        return self.run(lambda play: play(self.episodes, INTERVAL_GAMES), should_stop)

    def play_saved(
        self, saved: Checkpoint | None, should_stop: Callable[[], bool]
    ) -> Evaluation | None:
        """Does what `play` does with the weights of `saved`, which only rank 0 has."""
        model, wrapper_state = self.policy.model, self.policy.wrapper_state
        latest_weights, latest_layers = to_cpu(model.state_dict()), wrapper_state.layers
        if saved:
            with reading(saved.path):
                self.policy.take_weights(saved)
        result = self.play(should_stop)
        model.load_state_dict(latest_weights)
        wrapper_state.layers = latest_layers
        return result

    def run(self, job: Callable[[Play], T], should_stop: Callable[[], bool]) -> T | None:
        """Runs `job` on rank 0. Every rank gets its result, or None if any rank asked to stop.

        Rank 0 exchanges a message with the others at each step, so that they do not time out.
        """
        comm, result = self.comm, None

        def poll_ranks(*, playing: bool) -> tuple[bool, bool]:
            """Returns whether any rank is still playing, and whether any wants to stop."""
            players, stops = zip(*comm.all_gather_object((playing, should_stop())), strict=True)
            return any(players), any(stops)

        def play(episodes: int, first_game: int) -> Evaluation:
            self.envs = self.envs or self.open_envs()
            with showing_progress(episodes, lambda: poll_ranks(playing=True)[1]) as after_step:
                games = play_games(
                    self.policy,
                    self.envs,
                    episodes,
                    after_step,
                    deterministic=self.deterministic,
                    first_game=first_game,
                    at_once=self.at_once,
                )
            if games is None:
                raise _Stopped
            return games

        if comm.is_main:
            with all_generators_kept(self.policy.device), comm.sharing_errors(), suppress(_Stopped):
                result = job(play)
        while poll_ranks(playing=False)[0]:
            pass
        return comm.all_gather_object(result)[0]


def first_line(error: Exception) -> str:
    """Returns an error's message without its traceback or its full stop."""
    return str(error).partition("\n")[0].rstrip(".")
