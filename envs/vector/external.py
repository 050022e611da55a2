"""Makes a `VecEnv` of any vector environment that the caller has made, by way of its adapter."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from ..config import EnvConfig
from ..env_spaces import EnvSpaces, check_observation, with_masks
from ..errors import EnvFailure, EnvSetupError
from ..game_stats import MISSING, GameStatsReader
from ..global_generators import CallersGenerators, GlobalGenerators
from ..masks import MaskFlattener
from ..nesting import map_leaves, to_arrays
from ..observations import ObsPreprocessor
from ..tracebacks import with_traceback
from ..wrapper_state import CallersWrappers, Snapshot, unscaled_rewards
from ..wrappers import core_of, describe, inner_attribute
from .adapters import Adapter, check_shows_scores, is_monitored, member_of, monitored_scores_so_far
from .interface import ResumePoint, VecEnv, VecEnvConfig, VecStep, game_seed
from .watchdog import Alarm, Watchdog

_in_use: set[int] = set()  # The ids of the callers' environments, without their wrappers.


def check_can_be_used(env: Any) -> None:
    """Refuses a vector environment that is in training, hides its scores, or repeats a row."""
    core = core_of(env)
    if id(core) in _in_use:
        raise EnvSetupError(
            "this vector environment is in training, and a reset would end its games. Give "
            "another, or wait until the run has ended."
        )
    check_shows_scores(env)
    rows = getattr(core, "__dict__", {}).get("envs")
    if isinstance(rows, list) and len({id(core_of(row)) for row in rows}) < len(rows):
        raise EnvSetupError("this vector holds one environment in several rows. Make one for each.")


def trial_reset(adapter: Adapter) -> tuple[Any, Any]:
    """Resets the environment, and leaves the caller's random generators as they were."""
    with CallersGenerators(), GlobalGenerators(seed=0), adapter.running():
        return adapter.reset(0)


def probe_external(config: EnvConfig, adapter: Adapter, first: tuple[Any, Any]) -> EnvSpaces:
    """Checks the result of `trial_reset`, and returns the environment's spaces."""
    (observations, info), env = first, adapter.env
    spaces = EnvSpaces(
        adapter.observation_space,
        adapter.action_space,
        config.frame_size,
        game_stats=tuple(dict.fromkeys(config.info_keys)),
        has_autoreset_steps=adapter.mode == AutoresetMode.NEXT_STEP,
        description=describe(env),
        wrapper_roles=tuple(layer.role for layer in CallersWrappers(env).read(1)[0]),
        **adapter.traits(first),
    )
    preprocessor = ObsPreprocessor(spaces.observation_space, config.frame_size)
    observation, count = _first_member(observations), inner_attribute(env, "num_envs")
    warnings = check_observation(preprocessor, observation, spaces.wrapper_roles)
    for part in preprocessor.parts:
        shape = tuple(np.shape(part.pick(observations)))
        if shape[:1] != (count,):
            raise EnvSetupError(
                f"{part.name} has the shape {shape}, and needs a row for each of the {count:,} "
                "environments that num_envs declares."
            )
    with adapter.running():
        masks = adapter.masks(info) if spaces.actions.nvec else None
    mask = None if masks is None else MaskFlattener(spaces.action_space).batch(masks, count)[0]
    spaces = replace(spaces, warnings=(*spaces.warnings, *warnings))
    return with_masks(spaces, config, env, observation, mask)


class ExternalVecEnv(VecEnv):
    """The caller's vector environment, which stays open when this is closed.

    It may overwrite any array that it has returned, so each is copied at once.
    """

    can_rebuild_games = False

    def __init__(self, config: VecEnvConfig, adapter: Adapter) -> None:
        self._adapter, self._env, spaces = adapter, adapter.env, config.spaces
        self._convert = adapter.conversions(spaces, config.env.action_scale)
        out = config.allocate()
        large = ("actions", "observations", "final_observations", "action_masks")
        on_device = {name: self._convert.as_array(getattr(out, name)) for name in large}
        super().__init__(config, replace(out, **on_device))
        self.takes_tensors = spaces.simulator_device is not None
        self.num_workers = 0 if self.takes_tensors else config.size  # It may have that many.
        self._wrappers, self._is_monitored = CallersWrappers(self._env), is_monitored(self._env)
        self._stats = GameStatsReader(spaces.game_stats, config.warn)
        self._steps = 0
        self._callers_generators, self._generators = CallersGenerators(), GlobalGenerators(seed=0)
        # The whole vector is one call, which has no time limit.
        self._alarm = Alarm(Watchdog(config.env.name, None, out.calls[:1], config.first))

    def start(self, points: Sequence[ResumePoint | None]) -> VecStep:
        """Resets all rows, with the seed of the first row's game."""
        config, first = self.config, points[0]
        assert first is not None
        self._max_length = (
            first.evaluation.max_length if first.evaluation else config.env.max_episode_length
        )
        seed = game_seed(config.seed, config.first, first.game)
        self._generators = GlobalGenerators(seed)
        self._adapter.seed(seed)
        _in_use.add(id(core_of(self._env)))
        with self._guarded():
            if self._wrappers.roles:
                layers = [(point or first).wrappers for point in points]
                self._wrappers.load(layers, freeze=first.evaluation is not None)
            observations, info = self._adapter.reset(seed)
            self._write_observations(observations, self._masks(info))
        self._waiting = np.zeros(self.num_envs, bool)
        self.out.forget_games()
        self.out.autoreset[:] = False
        return self.out

    def step_async(self, actions: Any, rows: slice) -> None:
        is_numpy = isinstance(actions, np.ndarray)
        super().step_async(self._convert.as_array(actions) if is_numpy else actions, rows)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        with self._guarded():
            return self._adapter.call(name, *args, **kwargs)

    def own_observations(self) -> list[Any]:
        batch = to_arrays(self._own_observations)
        return [member_of(batch, row) for row in range(self.num_envs)]

    def snapshots(self) -> list[Snapshot]:
        with self._guarded():
            return [Snapshot(now, now) for now in self._wrappers.read(self.num_envs)]

    def evaluating(self) -> AbstractContextManager[None]:
        return self._wrappers.borrowed()

    def close(self) -> None:
        self._alarm.close()
        _in_use.discard(id(core_of(self._env)))

    def _step_all(self) -> None:
        out, adapter, began = self.out, self._adapter, time.perf_counter()
        with self._guarded():
            observations, rewards, terminated, truncated, info = adapter.step(
                out.actions, self._convert
            )
            out.autoreset[:] = waited = self._waiting
            out.rewards[:] = _column(rewards)
            out.terminated[:], out.truncated[:] = _column(terminated), _column(truncated)
            self._own_rewards = unscaled_rewards(self._env, out.rewards)
            if np.count_nonzero(waited):
                for array in (out.rewards, self._own_rewards, out.terminated, out.truncated):
                    array[waited] = 0
            out.game_over[:] = ended = out.terminated | out.truncated
            self._waiting = adapter.waiting_rows(waited, ended, info)
            masks = self._masks(info)
            if np.count_nonzero(ended):
                self._finish_games(info, ended.nonzero()[0])
                observations, masks = self._end_episodes(observations, masks, info, ended)
            self._write_observations(observations, masks)
        out.busy_seconds[:] = time.perf_counter() - began

    def _keep_scores(self, step: VecStep, rows: slice) -> None:
        step.keep_scores(self._own_rewards[rows])
        if self._max_length:
            # The vector cannot truncate a game, so one at the limit is scored and plays on.
            too_long = (step.lengths >= self._max_length) & ~step.game_over
            step.game_over[too_long] = step.truncated[too_long] = True
            step.game_stats[too_long] = MISSING
            if self._is_monitored and too_long.any():
                step.scores[too_long] = monitored_scores_so_far(self._env)[rows][too_long]

    def _finish_games(self, info: Any, rows: np.ndarray) -> None:
        """Reads what the ended episodes report: a monitor's record, and the numbers to log."""
        out = self.out
        if not (self._is_monitored or out.game_stats.size):
            return
        columns = self._adapter.final_info(info, rows)
        if self._is_monitored:
            record = columns.get("episode") or {"r": 0, "l": 0}
            lengths = _column(record["l"])
            # In some autoreset modes, Gymnasium's vector monitor loses the first steps of a game.
            is_whole = out.game_over & (lengths > out.lengths)
            np.copyto(out.recorded_scores, _column(record["r"]), where=is_whole)
            if self._adapter.has_rows_with_monitors and "lives" in columns:
                # Under `EpisodicLifeEnv`, an episode without a record is only a lost life.
                has_lives = _column(columns["lives"]) > 0
                out.game_over[(lengths == 0) & has_lives & ~out.truncated] = False
        over = out.game_over.nonzero()[0]
        out.game_stats[over] = self._stats.read_columns(columns, over, self.num_envs)

    def _end_episodes(
        self, observations: Any, masks: Any, info: Any, ended: np.ndarray
    ) -> tuple[Any, Any]:
        """Keeps the final observations, and returns what the policy is to see next."""
        out, adapter, rows = self.out, self._adapter, ended.nonzero()[0]
        finals = adapter.final_observations(info)
        if finals is None and adapter.mode == AutoresetMode.SAME_STEP:
            # They are lost, and those of a step earlier are the nearest.
            out.final_observations[rows] = out.observations[rows]
            return observations, masks
        last = observations if finals is None else finals
        self._convert.write_observations(last, out.final_observations, rows)
        if finals is None and adapter.mode == AutoresetMode.DISABLED:
            observations, info = adapter.reset_rows(ended)
            if masks is not None:  # A partial reset may report on its own rows only.
                fresh = self._masks(info)
                masks[rows] = True if fresh is None else fresh[rows]
        return observations, masks

    def _masks(self, info: Any) -> Any:
        """Returns a copy of any masks that lie outside the observations, as [N, sum(nvec)]."""
        masks = self._adapter.masks(info) if self.config.spaces.has_action_masks else None
        return None if masks is None else self._convert.masks(masks, self.num_envs) & True

    def _write_observations(self, observations: Any, masks: Any) -> None:
        out, spaces = self.out, self.config.spaces
        self._own_observations = observations
        self._steps += 1
        if self._steps.bit_count() == 1:  # Steps 1, 2, 4 and so on, as the first are often blank.
            first, preprocessor = _first_member(observations), self._convert.preprocessor
            self.config.warn(*check_observation(preprocessor, first, spaces.wrapper_roles))
        self._convert.write_observations(observations, out.observations)
        if spaces.has_action_masks:
            out.action_masks[:] = True if masks is None else masks
            in_observation = spaces.observation_mask
            if in_observation:
                in_observation.check(observations)
                out.action_masks[:] &= in_observation.read(out.observations, self._convert.constant)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Runs the environment with its own generators, and turns a fault into `EnvFailure`."""
        calls = self.out.calls
        calls[0] += 1
        try:
            with self._callers_generators, self._generators, self._alarm:
                try:
                    with self._adapter.running():
                        yield
                except (Exception, SystemExit) as error:
                    cause = with_traceback(error)
                    raise EnvFailure(f"the vector environment raised {cause}") from error
        finally:
            calls[0] += 1


def _column(values: Any) -> np.ndarray:
    """Returns [N] for [N] or [N, 1], or [1] for one value that holds for all rows."""
    return np.ravel(to_arrays(values))


def _first_member(batch: Any) -> Any:
    def first(leaf: Any) -> Any:
        return leaf[0] if isinstance(leaf, list) or getattr(leaf, "ndim", 0) > 0 else leaf

    return to_arrays(map_leaves(first, batch))
