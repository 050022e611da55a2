"""Plays one environment for ever, game after game, into its row of the shared arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from .actions import ActionMapper
from .contract import ObservationChecker, reward_as_float
from .env_spaces import EnvSpaces
from .game_stats import GameStatsReader, monitored_score
from .global_generators import GlobalGenerators
from .make import make_env
from .masks import MaskFlattener
from .observations import ObsPreprocessor
from .own_rewards import insert_tally, monitors_of
from .resets import ResetResult, Resetter
from .spec import Emulator, EnvSpec, core_of
from .tensors import in_arrays
from .vector.step import VecStep
from .wrapper_state.saved import Layers, Snapshot
from .wrapper_state.wrappers import StatefulWrappers

# Training numbers its games from 0, so evaluation's get other seeds even from the run's own.
FIRST_EVALUATION_GAME = 2**40


class EvaluationGame(NamedTuple):
    """Makes a game one of an evaluation: its wrappers learn nothing, and no other game follows."""

    number: int  # It goes into the seed in place of the environment's own, so any row can play it.
    max_length: int | None


@dataclass(frozen=True)
class ResumePoint:
    """Where an environment stands: its game's number, and the actions [n, width] played in it.

    The number fixes the game's seed, so playing the actions again rebuilds any deterministic
    environment, with its wrappers and random generators, and needs no help from it. Only what
    wrappers carry from game to game must be given: `wrappers` is their state before the game's
    reset.
    """

    game: int = 0
    actions: np.ndarray | None = None
    wrappers: Layers = ()
    evaluation: EvaluationGame | None = None
    start: Any = None  # For a spec's own runner, where a game may begin at a saved state.


class Outcome(NamedTuple):
    """What a step returns, and its reward from before any wrapper normalized it."""

    observation: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]
    own_reward: float


def game_seed(run_seed: int, env_index: int, game: int) -> int:
    """Returns the seed of one environment's game number `game`."""
    # Hashed, because with seed + index neighbouring runs would share all environments but one.
    return int(np.random.SeedSequence((run_seed, env_index, game)).generate_state(1)[0] >> 1)


class EnvRunner:
    """Steps one environment, resets it in the step that ends an episode, and keeps the score.

    It knows an `Emulator`'s lives and score. `metadata["game_stats"]` names any other numbers to
    log, which the info of a game's last step holds. An environment that plays several levels in
    turn has `set_game_turn`, which is called before each game.

    `number` counts over all ranks' environments, and goes into the seeds. The caller installs any
    `generators` around each call, and each game seeds them.
    """

    def __init__(
        self,
        spec: EnvSpec,
        seed: int,
        number: int,
        out: VecStep,
        row: int,
        warn: Callable[[str], None],
        generators: GlobalGenerators | None,
        spaces: EnvSpaces,
    ) -> None:
        self.env = make_env(spec)
        self._tally = insert_tally(self.env)
        self._resetter = Resetter(self.env)
        self._wrappers = StatefulWrappers(self.env)
        self._wrappers_at_start: Layers = ()
        self._set_turn = getattr(getattr(self.env, "unwrapped", None), "set_game_turn", None)
        self._preprocessor = ObsPreprocessor(spaces.observation_space, spec.frame_size)
        self._to_env = ActionMapper(spaces.action_space, spec.action_scale).to_env
        self._stats = GameStatsReader(spaces.game_stats, warn)
        self._max_length = spec.max_episode_length
        self._seed, self._number, self._out, self._row = seed, number, out, row
        self._masks = MaskFlattener(spaces.action_space) if out.action_masks.size else None
        self._observation_mask = spaces.observation_mask
        self._generators = generators
        self._checker = ObservationChecker(self._preprocessor, warn, self._wrappers.roles)
        # There is a monitor inside, and it has ended its games where we have.
        self._monitor_agrees = bool(monitors_of(self.env))
        self._is_emulator, self._is_evaluation = isinstance(core_of(self.env), Emulator), False
        self._game = self._length = 0
        self._score = self._tallied = 0.0

    def start(self, point: ResumePoint) -> None:
        """Starts the game of this resume point, without playing its actions."""
        self._is_evaluation = point.evaluation is not None
        if point.evaluation:
            self._number, self._max_length = point.evaluation.number, point.evaluation.max_length
        self._wrappers.load(point.wrappers, freeze=self._is_evaluation)
        self._new_game(point.game)
        self._out.scores[self._row] = self._out.lengths[self._row] = 0

    def snapshot(self) -> Snapshot:
        """Returns the state of the wrappers."""
        return Snapshot(self._wrappers_at_start, self._wrappers.read())

    def step(self, action: list[Any], *, rebuilding: bool = False) -> None:
        """Plays one row of the policy's output, and writes the outcome into `out`."""
        out, row = self._out, self._row
        observation, reward, terminated, truncated, info, _ = self._play(action, rebuilding)
        has_next_life = self._is_emulator and info.get("game_continues", False)
        game_over = truncated or (terminated and not has_next_life)
        out.rewards[row] = reward
        out.terminated[row] = terminated
        out.truncated[row] = truncated
        out.game_over[row] = game_over
        out.scores[row] = self._score
        out.lengths[row] = self._length
        if not (terminated or truncated):
            self._write_observation(observation, info)
            return
        out.final_observations[row] = self._preprocessor.preprocess(observation)
        if game_over:
            self._finish_game(info, terminated)
            if not self._is_evaluation:
                self._new_game(self._game + 1)
        else:
            self._start_episode(self._resetter.next_life())

    def _play(self, action: list[Any], rebuilding: bool) -> Outcome:
        observation, reward, terminated, truncated, info = self._step_env(self._to_env(action))
        reward = reward if type(reward) is float else reward_as_float(reward)
        own_reward = self._tally.take() if self._tally else reward
        self._tallied += own_reward
        self._score += reward
        if self._is_emulator:
            self._score = info.get("game_score", self._score)
        self._length += 1
        # A limit lowered since these actions were played takes effect at the next real step.
        is_too_long = self._max_length is not None and self._length >= self._max_length
        truncated = bool(truncated) or (is_too_long and not rebuilding)
        return Outcome(observation, reward, bool(terminated), truncated, info, own_reward)

    def _finish_game(self, info: dict[str, Any], terminated: bool) -> None:
        self._out.game_stats[self._row] = self._stats.read(info)
        score = monitored_score(info, self._length)
        if score is None:
            self._monitor_agrees &= not terminated
        if self._is_emulator and "game_score" in info:
            return
        if score is not None and self._monitor_agrees:
            self._out.scores[self._row] = score
        elif self._tally:  # A monitor gives no record of a game that was cut off further out.
            self._out.scores[self._row] = self._tallied

    def _new_game(self, game: int) -> None:
        self._game, self._length, self._score, self._tallied = game, 0, 0.0, 0.0
        self._wrappers_at_start = self._wrappers.read()
        seed = game_seed(self._seed, self._number, game)
        if self._generators:
            self._generators.seed(seed)
        if self._set_turn:  # It plays several levels in turn.
            self._set_turn(self._number + game % FIRST_EVALUATION_GAME)
        self._start_episode(self._resetter.new_game(seed))

    def _start_episode(self, first: ResetResult) -> None:
        self._step_env, (observation, info) = in_arrays(self.env.step, first)
        self._write_observation(observation, info)

    def _write_observation(self, observation: Any, info: dict[str, Any]) -> None:
        self._checker.see(observation)
        self._out.observations[self._row] = self._preprocessor.preprocess(observation)
        if self._masks:
            mask, allowed = self._masks.given_by(self.env, info), self._out.action_masks[self._row]
            allowed[:] = True if mask is None else mask
            if self._observation_mask:
                self._observation_mask.check(observation)
                allowed &= self._observation_mask.read(self._out.observations[self._row])
