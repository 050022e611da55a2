"""Trains on a vector environment that the caller made with Gymnasium, SB3 or SuperSuit."""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from ..actions import ActionMapper
from ..contract import ObservationChecker, check_observation
from ..description import describe
from ..env_spaces import EnvSpaces, with_masks
from ..errors import EnvFailure, EnvSetupError, one_line
from ..game_stats import MISSING, GameStatsReader, monitored_score
from ..global_generators import CallersGenerators, GlobalGenerators
from ..observations import ObsPreprocessor
from ..own_rewards import scores_so_far
from ..runner import game_seed
from ..spec import EnvSpec, core_of
from ..wrapper_state.callers import CallersWrappers, unscaled_rewards
from ..wrapper_state.saved import Snapshot
from ..wrapper_state.wrappers import is_sb3s
from .adapters import GymnasiumAdapter, Sb3Adapter, is_monitored, without_conversions
from .ale_scores import check_shows_scores
from .protocol import ResumePoints, VecEnvSpec
from .step import VecStep
from .supersuit import SuperSuitAdapter, is_supersuits
from .watchdog import Alarm, Watchdog

Adapter = GymnasiumAdapter | Sb3Adapter | SuperSuitAdapter

_in_use: set[int] = set()  # The ids of the callers' environments, without their wrappers.


def check_not_in_use(env: Any) -> None:
    """Refuses the environment of a run that is under way, as a callback might pass it."""
    if id(core_of(env)) in _in_use:
        raise EnvSetupError(
            "this vector environment is in training, and a reset would end its games. Give "
            "another, or wait until the run has ended."
        )


def adapter_for(env: Any) -> Adapter:
    """Returns the adapter for a vector environment that speaks NumPy."""
    if is_supersuits(env):
        return SuperSuitAdapter(env)
    if is_sb3s(env, "VecEnv"):
        return Sb3Adapter(env)
    if isinstance(env, VectorEnv):
        return GymnasiumAdapter(without_conversions(env))
    raise EnvSetupError(
        f"{type(env).__name__} has num_envs, but is no vector environment of Gymnasium or "
        "Stable-Baselines3. As a simulator it needs single_observation_space, single_action_space "
        "and a reset that gives torch tensors. Leave out any other trainer's wrapper."
    )


def probe_external(spec: EnvSpec) -> EnvSpaces:
    """Resets the caller's vector environment, checks it, and returns its spaces."""
    check_shows_scores(spec.given)
    rows = vars(core_of(spec.given)).get("envs")
    if isinstance(rows, list) and len({id(core_of(row)) for row in rows}) < len(rows):
        raise EnvSetupError("this vector holds one environment in several rows. Make one for each.")
    adapter = adapter_for(spec.given)
    preprocessor = ObsPreprocessor(adapter.observation_space, spec.frame_size)
    ActionMapper(adapter.action_space)  # Refuses a space before any mask is read for it.
    with CallersGenerators(), GlobalGenerators(seed=0):
        observations, masks = adapter.reset(0), adapter.action_masks()
    roles = tuple(layer.role for layer in CallersWrappers(spec.given).read(1)[0])
    spaces = EnvSpaces(
        adapter.observation_space,
        adapter.action_space,
        spec.frame_size,
        game_stats=tuple(dict.fromkeys(spec.info_keys)),
        has_autoreset_steps=adapter.has_autoreset_steps,
        warnings=tuple(check_observation(preprocessor, observations[0], roles)),
        description=describe(spec.given),
        wrapper_roles=roles,
    )
    mask = None if masks is None else masks[0]
    return with_masks(spaces, spec, spec.given, observations[0], mask)


class CallersVecEnv:
    """What all back ends share whose vector environment is the caller's.

    They cannot rebuild one environment's game, so a resumed run starts fresh episodes.
    """

    def __init__(self, vec_spec: VecEnvSpec) -> None:
        self._vec_spec, self._wrappers = vec_spec, CallersWrappers(vec_spec.spec.given)
        spaces = vec_spec.spaces
        self._preprocessor = ObsPreprocessor(spaces.observation_space, spaces.frame_size)
        self._callers_generators, self._generators = CallersGenerators(), GlobalGenerators(seed=0)
        self._stats = GameStatsReader(spaces.game_stats, vec_spec.warn)
        self._calls = np.zeros(1, int)  # The whole vector is one call, which has no time limit.
        self._alarm = Alarm(Watchdog(vec_spec.spec.name, None, self._calls, vec_spec.first))

    def call(self, method: str, *arguments: Sequence[Any]) -> list[Any]:
        assert method == "snapshot"
        with self._guarded():
            return [Snapshot(now, now) for now in self._wrappers.read(self._vec_spec.size)]

    def close(self) -> None:
        """Leaves the environment open, since it is the caller's."""
        self._alarm.close()
        _in_use.discard(id(core_of(self._vec_spec.spec.given)))

    def _cut_off_at_limit(self, step: VecStep) -> None:
        """Scores the games that have reached evaluation's cap. They go on until the next reset."""
        limit = self._max_length
        if limit and (rows := (step.lengths >= limit) & ~step.game_over).any():
            step.game_over[rows] = step.truncated[rows] = True
            step.game_stats[rows] = MISSING
            if (scores := scores_so_far(self._vec_spec.spec.given)) is not None:
                step.scores[rows] = scores[rows]

    def _prepare(self, resume_points: ResumePoints) -> int:
        """Loads the wrappers' state, and returns the seed for the reset."""
        vec_spec, first = self._vec_spec, resume_points[0]
        assert first is not None
        self._max_length = (
            first.evaluation.max_length if first.evaluation else vec_spec.spec.max_episode_length
        )
        seed = game_seed(vec_spec.seed, vec_spec.first, first.game)
        self._generators = GlobalGenerators(seed)
        _in_use.add(id(core_of(vec_spec.spec.given)))
        with self._guarded():
            if self._wrappers.roles:
                layers = [(each or first).wrappers for each in resume_points]
                self._wrappers.load(layers, freeze=first.evaluation is not None)
        return seed

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Runs the environment with its own generators, and turns a fault into `EnvFailure`."""
        self._calls += 1
        with self._callers_generators, self._generators, self._alarm.watching():
            try:
                yield
            except (Exception, SystemExit) as error:
                cause = f"{one_line(error)}\n{traceback.format_exc().rstrip()}"
                raise EnvFailure(f"the vector environment raised {cause}") from error
        self._calls += 1


class ExternalVecEnv(CallersVecEnv):
    """Makes the caller's vector environment, which speaks NumPy, a `VectorEnv` of ours."""

    def __init__(self, vec_spec: VecEnvSpec) -> None:
        super().__init__(vec_spec)
        roles = vec_spec.spaces.wrapper_roles
        self._checker = ObservationChecker(self._preprocessor, vec_spec.warn, roles)
        self._step, self._adapter = (
            VecStep.over(vec_spec.layout()),
            adapter_for(vec_spec.spec.given),
        )
        self._is_monitored = is_monitored(vec_spec.spec.given)
        self._mapper = ActionMapper(vec_spec.spaces.action_space, vec_spec.spec.action_scale)

    def start(self, resume_points: ResumePoints) -> VecStep:
        out, seed = self._step, self._prepare(resume_points)
        with self._guarded():
            self._write_observations(self._adapter.reset(seed))
        for array in (out.scores, out.lengths, out.terminated, out.truncated, out.game_over):
            array[:] = 0
        return out

    def step(self, actions: np.ndarray) -> VecStep:
        out, began = self._step, time.perf_counter()
        out.scores[out.game_over] = out.lengths[out.game_over] = 0
        with self._guarded():
            result = self._adapter.step(actions, self._mapper)
            self._write_observations(result.observations)
            for row, observation in result.final_observations.items():
                out.final_observations[row] = self._preprocessor.preprocess(observation)
        out.autoreset[:] = result.autoreset
        out.rewards[:] = np.where(out.autoreset, 0, np.ravel(result.rewards))
        out.terminated[:], out.truncated[:] = result.terminated, result.truncated
        rewards = out.rewards
        if self._wrappers.roles:
            rewards = np.where(
                out.autoreset, 0, unscaled_rewards(self._vec_spec.spec.given, rewards)
            )
        out.scores[:] += rewards
        out.lengths[:] += ~out.autoreset
        out.game_over[:] = result.game_over
        for row, info in result.final_infos.items():
            if out.game_over[row]:
                out.game_stats[row] = self._stats.read(info)
                score = monitored_score(info, out.lengths.item(row))
                if self._is_monitored and score is not None:
                    out.scores[row] = score
        self._cut_off_at_limit(out)
        out.busy_seconds[:] = time.perf_counter() - began
        return out

    def _write_observations(self, observations: Sequence[Any]) -> None:
        self._checker.see(observations[0])
        for row, observation in enumerate(observations):
            self._step.observations[row] = self._preprocessor.preprocess(observation)
        if self._step.action_masks.size:
            masks = self._adapter.action_masks()
            self._step.action_masks[:] = True if masks is None else masks
            if reader := self._vec_spec.spaces.observation_mask:
                for observation in observations:
                    reader.check(observation)
                self._step.action_masks[:] &= reader.read(self._step.observations)
