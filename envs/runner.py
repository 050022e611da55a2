"""Plays one environment for ever, game after game, into its row of the shared arrays."""

from collections.abc import Callable
from math import inf, isnan
from typing import Any

import numpy as np

from .actions import ActionMapper
from .env_spaces import check_observation
from .game_stats import GameStatsReader
from .games import Games, Outcome, ResetResult
from .global_generators import GlobalGenerators
from .make import make_env
from .masks import MaskFlattener
from .observations import ObsPreprocessor
from .vector.interface import FIRST_EVALUATION_GAME, ResumePoint, VecEnvConfig, VecStep, game_seed
from .wrapper_state import Layers, Snapshot, StatefulWrappers


class EnvRunner:
    """Steps one environment, and resets it in the step that ends an episode.

    The caller installs any `generators` around each call, and each game seeds them.
    """

    def __init__(
        self,
        config: VecEnvConfig,
        out: VecStep,
        row: int,
        warn: Callable[[str], None],
        generators: GlobalGenerators | None,
    ) -> None:
        self._out, self._row, self._warn, self._generators = out, row, warn, generators
        # A memoryview's items are far cheaper than NumPy's.
        self._rewards: Any = out.rewards.data
        self._game_over = out.game_over.data
        self._terminated, self._truncated = out.terminated.data, out.truncated.data
        self._seed, self._number = config.seed, config.first + row
        self._spaces = spaces = config.spaces
        self.env = make_env(config.env)
        self._games = Games(self.env, config.env.max_episode_length)
        self._wrappers = StatefulWrappers(self.env)
        self._wrappers_at_start: Layers = ()
        self._preprocessor = ObsPreprocessor(spaces.observation_space, spaces.frame_size)
        self._observation, self._observations_seen = out.observations[row], 0
        self._to_env = ActionMapper(spaces.action_space, config.env.action_scale).to_env
        self._masks = MaskFlattener(spaces.action_space) if spaces.has_action_masks else None
        self._stats = GameStatsReader(spaces.game_stats, warn)
        self._is_evaluation = self._is_rebuilding = False
        self._own_observation: Any = None
        self._game = 0

    def start(self, point: ResumePoint) -> None:
        """Starts the game of this resume point, and plays its actions again."""
        self._is_evaluation = point.evaluation is not None
        if point.evaluation:
            self._number = point.evaluation.number
            self._games.max_length = point.evaluation.max_length or inf
        self._wrappers.load(point.wrappers, freeze=self._is_evaluation)
        own_row = self._out.rows(slice(self._row, self._row + 1))
        own_row.forget_games()
        self._new_game(point.game)
        if point.actions is not None:
            self._rebuild(point.actions, own_row)

    def step(self, action: Any) -> None:
        """Plays the row's action, as `to_env` has mapped it, and writes the outcome there."""
        out, row = self._out, self._row
        observation, reward, terminated, truncated, info, _, has_next_life = self._play(action)
        game_over = truncated or (terminated and not has_next_life)
        self._rewards[row] = reward
        self._terminated[row] = terminated
        self._truncated[row] = truncated
        self._game_over[row] = game_over
        if self._games.records_score:
            score = self._games.recorded_score(is_over=game_over)
            if not isnan(score):  # `_play` may have recorded one.
                out.recorded_scores[row] = score
        if not (terminated or truncated):
            self._write_observation(observation, info)
            return

        out.final_observations[row] = self._preprocessor.preprocess(observation)
        if not game_over:
            self._start_episode(self._games.next_life())
            return
        out.game_stats[row] = self._stats.read(info)
        if not self._is_evaluation:
            self._new_game(self._game + 1)

    def own_observation(self) -> Any:
        """Returns the latest observation as the environment gave it."""
        return self._own_observation

    def snapshot(self) -> Snapshot:
        """Returns the state of the wrappers."""
        return Snapshot(self._wrappers_at_start, self._wrappers.read())

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a method of the environment or of a wrapper, or returns an attribute's value."""
        has_wrappers = hasattr(self.env, "get_wrapper_attr")
        found = self.env.get_wrapper_attr(name) if has_wrappers else getattr(self.env, name)
        return found(*args, **kwargs) if callable(found) else found

    def _play(self, action: Any) -> Outcome:
        return self._games.step(action)

    def _rebuild(self, actions: np.ndarray, own_row: VecStep) -> None:
        # A limit that was lowered since these actions were played applies from the next real step.
        max_length, self._games.max_length = self._games.max_length, inf
        self._is_rebuilding = True
        try:
            for action in actions.tolist():
                own_row.calls[0] += 2  # It is still busy, but has not hung.
                own_row.actions[0] = action
                self.step(self._to_env(action))
                own_row.keep_scores(own_row.rewards)
        except MemoryError:
            raise
        except Exception:
            # The game went another way, where the move is illegal. No saved game matches -1.
            own_row.game_over[0], own_row.lengths[0] = False, -1
        self._games.max_length, self._is_rebuilding = max_length, False

    def _new_game(self, game: int) -> None:
        self._game = game
        self._wrappers_at_start = self._wrappers.read()
        seed = game_seed(self._seed, self._number, game)
        if self._generators:
            self._generators.seed(seed)
        turn = self._number + game % FIRST_EVALUATION_GAME
        self._start_episode(self._games.new_game(seed, turn))

    def _start_episode(self, first: ResetResult) -> None:
        self._write_observation(*first)

    def _write_observation(self, observation: Any, info: dict[str, Any]) -> None:
        self._own_observation = observation
        self._observations_seen += 1
        if self._observations_seen.bit_count() == 1:  # The first ones are often blank.
            for warning in check_observation(self._preprocessor, observation, self._wrappers.roles):
                self._warn(warning)
        self._observation[...] = self._preprocessor.preprocess(observation)
        if self._masks:
            mask = self._masks.given_by(self.env, info)
            allowed = self._out.action_masks[self._row]
            allowed[:] = True if mask is None else mask
            in_observation = self._spaces.observation_mask
            if in_observation:
                in_observation.check(observation)
                allowed &= in_observation.read(self._observation)
