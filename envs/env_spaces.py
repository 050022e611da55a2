"""Finds what the trainer must know about an environment, by trying one."""

import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from . import contract, space_json
from .actions import ActionFormat, ActionMapper, part_name
from .config import EnvConfig
from .description import describe
from .errors import EnvSetupError, headline, one_line
from .global_generators import CallersGenerators, GlobalGenerators
from .make import WrapperSpec, locate, make_env
from .masks import MASK, NO_FREE_BITS, MaskFlattener, MaskPart, ObservationMask, stackings
from .observations import ObsFormat, ObsPreprocessor
from .tensors import Step, in_arrays
from .vector.watchdog import Alarm, Watchdog
from .wrapper_state.saved import OBSERVATIONS
from .wrapper_state.wrappers import StatefulWrappers
from .wrappers import core_of


@dataclass(frozen=True)
class EnvSpaces:
    """An environment's own spaces, and what else decides the shapes of the trainer's arrays.

    Making one raises `EnvSetupError` if a space is of an unsupported kind or size.
    """

    observation_space: gym.Space
    action_space: gym.Space
    frame_size: int | None = None
    has_action_masks: bool = False
    # The numbers that the environment reports about each game, beside its score.
    game_stats: tuple[str, ...] = ()
    has_autoreset_steps: bool = False  # It spends a step on each reset. See `VecStep.autoreset`.
    # What looked wrong when the environment was tried, for the trainer to print once.
    warnings: tuple[str, ...] = field(default=(), compare=False)
    description: str | None = field(default=None, compare=False)  # Of one that came from Python.
    # The `Layer.role` of each wrapper that has state.
    wrapper_roles: tuple[str, ...] = field(default=(), compare=False)
    mask_part: MaskPart | None = None  # If the observation holds an action mask.
    # The torch device of a simulator, which is a vector environment that speaks tensors.
    simulator_device: str | None = field(default=None, compare=False)
    # A simulator's conventions. After which endings does the return go on with the critic's value?
    bootstraps: Literal["truncated", "all", "none"] = field(default="truncated", compare=False)
    has_loose_bounds: bool = field(default=False, compare=False)
    module: str | None = field(default=None, compare=False)  # That of the environment's class.

    def __post_init__(self) -> None:
        _ = self.observations, self.actions, self.observation_mask
        # Whatever is accepted here must load again from a checkpoint.
        space_json.check_size(space_json.to_plain(self.observation_space))
        if paths := self.actions.paths:
            loaded = space_json.from_plain(space_json.to_plain(self.action_space))
            for path, saved in zip(paths, ActionMapper(loaded).format.paths, strict=True):
                if path != saved:
                    raise EnvSetupError(
                        f"a key of {part_name(path)} cannot be saved. Use text or numbers as keys."
                    )

    @cached_property
    def observations(self) -> ObsFormat:
        """The shape and the type of an observation after preprocessing."""
        return ObsPreprocessor(self.observation_space, self.frame_size).format

    @cached_property
    def actions(self) -> ActionFormat:
        """The form in which the policy gives an action."""
        return ActionMapper(self.action_space).format

    @cached_property
    def observation_mask(self) -> ObservationMask | None:
        """What reads the action mask out of preprocessed observations, if they hold one."""
        if self.mask_part is None:
            return None
        observations = ObsPreprocessor(self.observation_space, self.frame_size)
        is_normalized = OBSERVATIONS in self.wrapper_roles
        return ObservationMask(
            observations, self.action_space, self.mask_part, is_normalized=is_normalized
        )

    def to_plain(self) -> dict[str, Any]:
        """Returns a checkpoint's `interface` entry."""
        return {
            "observation_space": space_json.to_plain(self.observation_space),
            "action_space": space_json.to_plain(self.action_space),
            "frame_size": self.frame_size,
            "has_action_masks": self.has_action_masks,
            "game_stats": list(self.game_stats),
        } | ({"mask_part": asdict(self.mask_part)} if self.mask_part else {})

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "EnvSpaces":
        """Reads a checkpoint's `interface` entry, and refuses huge spaces before allocating."""
        return cls(
            space_json.from_plain(plain["observation_space"]),
            space_json.from_plain(plain["action_space"]),
            plain["frame_size"],
            plain["has_action_masks"],
            tuple(plain["game_stats"]),
            mask_part=MaskPart(**plain["mask_part"]) if "mask_part" in plain else None,
        )


def with_masks(
    spaces: EnvSpaces, config: EnvConfig, env: Any, observation: Any, mask: np.ndarray | None
) -> EnvSpaces:
    """Adds what is known of masks, from one first observation and any flat mask given with it."""
    spaces = replace(spaces, has_action_masks=mask is not None)
    actions = ActionMapper(spaces.action_space)
    has_bits = any(isinstance(part.space, gym.spaces.MultiBinary) for part in actions.parts)
    if has_bits and mask is not None and np.count_nonzero(mask) == len(actions.format.nvec):
        spaces = _warned(spaces, f"The first action mask leaves no choice: {NO_FREE_BITS}")
    preprocessor = ObsPreprocessor(spaces.observation_space, spaces.frame_size)
    parts = [part for part in preprocessor.parts if MASK in part.path]
    if not (parts and config.observation_mask):
        return spaces
    name = parts[0].name
    if not actions.format.nvec:
        return _warned(spaces, f"{name} is only an input: continuous actions have no mask.")
    for how in stackings(env, parts[0]):
        try:
            how = replace(how, is_alone=mask is None)
            masked = replace(spaces, has_action_masks=True, mask_part=how)
            assert masked.observation_mask is not None
            masked.observation_mask.check(observation)
            return masked
        except ValueError as error:
            obstacle = str(error)
    if mask is not None:  # A wrapper that changes the actions may give their mask in this way.
        return _warned(spaces, f"{name} is only an input, beside the other mask: {obstacle}")
    raise EnvSetupError(
        f"{name} cannot be the action mask: {obstacle} If it is only an input, give "
        "--no-observation-mask."
    )


def _warned(spaces: EnvSpaces, *warnings: str) -> EnvSpaces:
    """Keeps one warning of each kind."""
    kinds = {headline(warning): warning for warning in (*spaces.warnings, *warnings)}
    return replace(spaces, warnings=tuple(kinds.values()))


def probe(config: EnvConfig, timeout: float | None = None) -> EnvSpaces:
    """Makes, resets and steps one environment, so that a mistake shows before any worker starts."""
    with _trying(config, timeout):
        return _try_one(locate(config))


def check_are_separate(one: EnvConfig, other: EnvConfig, timeout: float | None = None) -> None:
    """Refuses environments that are to play at once, and are one object, as with `lambda: env`."""

    def made_by(config: EnvConfig) -> Any:
        if config.is_vector:
            return core_of(config.given)
        with _trying(config, timeout), closing(make_env(config)) as env:
            return core_of(env)

    if one.family or (one.is_vector and one is other):
        return
    if made_by(one) is made_by(other):
        raise EnvSetupError(
            "the same environment object is given each time, and one cannot play several games at "
            "once. Give a function that makes a new one, such as `lambda: MyEnv()`."
        )


@contextmanager
def _trying(config: EnvConfig, timeout: float | None) -> Iterator[None]:
    """Turns what an environment raises in the block into an `EnvSetupError`."""
    one_long_call = Watchdog(config.name, timeout, np.ones(1, int))
    with closing(Alarm(one_long_call)) as alarm, alarm.watching():
        try:
            with CallersGenerators(), GlobalGenerators(seed=0):
                yield
        except EnvSetupError:
            raise
        except (Exception, SystemExit) as error:
            contract.check_not_old_gym(config.name, error)
            last = traceback.extract_tb(error.__traceback__)[-1]
            where = f"{Path(last.filename).name}, line {last.lineno}"
            raise EnvSetupError(
                f"cannot make {config.name}: {one_line(error)} ({where})"
            ) from error


def _try_one(config: EnvConfig) -> EnvSpaces:
    with closing(make_env(config)) as env:
        contract.check_is_single(config.name, env)
        description = None if config.given is None else describe(env)
        preprocessor = ObsPreprocessor(env.observation_space, config.frame_size)
        mapper = ActionMapper(env.action_space, config.action_scale)
        contract.check_reset(config.name, first := env.reset(seed=0))
        step_env, first = in_arrays(env.step, first)
        roles = tuple(layer.role for layer in StatefulWrappers(env).read())
        warnings = contract.check_observation(preprocessor, first[0], roles)
        spaces = EnvSpaces(
            env.observation_space,
            env.action_space,
            config.frame_size,
            warnings=(*_wrapper_warnings(config), *warnings),
            description=description,
            wrapper_roles=roles,
            module=type(core_of(env)).__module__,
        )
        mask = MaskFlattener(env.action_space).given_by(env, first[1])
        spaces = with_masks(spaces, config, env, first[0], mask)
        row = mapper.format.first_allowed(_allowed_actions(spaces, env, *first))
        if step := _try_step(config.name, step_env, mapper.to_env(row)):
            warnings = contract.check_observation(preprocessor, step[0], roles)
        # The keys of `info` to log for each game: the environment's own, then the user's.
        names = *env.metadata.get("game_stats", ()), *config.info_keys
        stats = tuple(dict.fromkeys(map(str, names)))
        return replace(_warned(spaces, *warnings), game_stats=stats)


def _allowed_actions(
    spaces: EnvSpaces, env: gym.Env, observation: Any, info: dict[str, Any] | None
) -> np.ndarray | None:
    """Returns the flat mask for a trial's step, from all places where the environment has one."""
    mask = MaskFlattener(spaces.action_space).given_by(env, info)
    if spaces.observation_mask is None:
        return mask
    preprocessor = ObsPreprocessor(spaces.observation_space, spaces.frame_size)
    own: np.ndarray = spaces.observation_mask.read(preprocessor.preprocess(observation))
    return own if mask is None else own & mask


def _try_step(name: str, step_env: Step, action: Any) -> tuple[Any, ...] | None:
    try:
        result: tuple[Any, ...] = step_env(action)
    except (Exception, SystemExit) as error:
        contract.check_not_old_gym(name, error)
        return None  # If the run meets this fault too, it reports it with its traceback.
    contract.check_step(name, result)
    return result


def _wrapper_warnings(config: EnvConfig) -> list[str]:
    return [
        f"The wrapper {wrapper.name} skips frames a second time: a skip of 4 is built in."
        for wrapper in map(WrapperSpec.parse, config.wrappers)
        if wrapper.skips_frames and config.family
    ]
