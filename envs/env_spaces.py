"""Finds what the trainer must know about an environment, by trying one, and checks what it gives.

What cannot be right raises `EnvSetupError`, and what is only suspicious becomes a warning.
Gymnasium's own checker does not serve here. It only warns about the old Gym's interface and about
a reward that is no number, and it also warns about harmless things, such as float64 for float32.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, Tuple

from . import space_json
from .actions import ActionFormat, ActionMapper
from .config import EnvConfig
from .errors import EnvSetupError, headline, one_line
from .game_stats import as_number
from .global_generators import CallersGenerators, GlobalGenerators
from .make import make_env
from .masks import MASK, NO_FREE_BITS, MaskFlattener, MaskPart, ObservationMask
from .nesting import children, choice_sizes, in_arrays, is_empty, leaves, path_name
from .observations import ObsFormat, ObsPreprocessor, Part, ResampledBox
from .tracebacks import with_line
from .vector.watchdog import Alarm, Watchdog
from .wrapper_state import OBSERVATIONS, StatefulWrappers
from .wrappers import core_of, describe, inner_attribute, is_sb3s, layers_of

INTERFACE = (
    "In Gymnasium, unlike in the old Gym, reset(self, *, seed=None, options=None) returns "
    "(observation, info), and step returns (observation, reward, terminated, truncated, info)."
)
# What Python says when we, or a wrapper, call a method that was written for the old Gym.
SIGN_OF_OLD_GYM = r"keyword argument '(seed|options)'|values to unpack \(expected [45]"
SLACK = 0.01  # A value may pass its bound by this share of the range, as overshoot makes it do.


@dataclass(frozen=True)
class EnvSpaces:
    """An environment's own spaces, and what else decides the shapes of the trainer's arrays.

    Making one refuses spaces that are unsupported, or that a checkpoint could not give back.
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
        for space in (self.observation_space, self.action_space):
            space_json.check_size(space_json.to_plain(space))
        for path in self.actions.paths:
            if space_json.plain_key(path) != path:
                name = path_name("action", path)
                raise EnvSetupError(f"a key of {name} cannot be saved. Use text or numbers.")

    @cached_property
    def observations(self) -> ObsFormat:
        return ObsPreprocessor(self.observation_space, self.frame_size).format

    @cached_property
    def actions(self) -> ActionFormat:
        return ActionMapper(self.action_space).format

    @cached_property
    def observation_mask(self) -> ObservationMask | None:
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
        return cls(
            space_json.from_plain(plain["observation_space"]),
            space_json.from_plain(plain["action_space"]),
            plain["frame_size"],
            plain["has_action_masks"],
            tuple(plain["game_stats"]),
            mask_part=MaskPart(**plain["mask_part"]) if "mask_part" in plain else None,
        )


def match_spaces(now: EnvSpaces, then: EnvSpaces, *, with_actions: bool = True) -> EnvSpaces:
    """Returns `now`, with its parts in the order in which an agent of `then` reads them.

    The parts must have the same keys, shapes and bounds, or `EnvSetupError` says which does not.
    Images are compared by the shape that they have after any resizing.
    """

    def is_same_observation(new: Any, old: Any) -> bool:
        if is_empty(new) or is_empty(old):
            return is_empty(new) and is_empty(old)
        ours, theirs = Part((), new, now.frame_size).convert, Part((), old, then.frame_size).convert
        if (ours.format, ours.rescale) != (theirs.format, theirs.rescale):
            return False
        if OBSERVATIONS in now.wrapper_roles and isinstance(new, Box):  # Any bounds will do.
            return ours.format.is_image or new.shape == old.shape
        if ours.format.is_image and new.shape != old.shape:
            return np.allclose([new.low.min(), new.high.max()], [old.low.min(), old.high.max()])
        return _is_same(new, old)

    seen = _match("observation", now.observation_space, then.observation_space, is_same_observation)
    played = now.action_space
    if with_actions:
        played = _match("action", played, then.action_space, _is_same)
    matched = replace(now, observation_space=seen, action_space=played)
    if now.has_action_masks and matched.actions.paths != now.actions.paths:
        raise EnvSetupError(
            f"its action has the parts of {then.action_space!s:.300} in another order, which "
            "would change the meaning of a flat action mask."
        )
    return matched


def _match(name: str, new: Any, old: Any, is_same: Callable[[Any, Any], bool]) -> gym.Space:
    """Returns the space `new`, with the keys of each Dict in the order of `old`."""
    new_parts = {space_json.plain_key(key): (key, part) for key, part in children(new).items()}
    old_parts = {space_json.plain_key(key): part for key, part in children(old).items()}
    if new_parts and new_parts.keys() == old_parts.keys():
        parts = {}
        for saved_key, old_part in old_parts.items():
            key, part = new_parts[saved_key]
            parts[key] = _match(f"{name}[{key!r}]", part, old_part, is_same)
        # Given a dict, Gymnasium would sort the keys.
        return Tuple(parts.values()) if isinstance(new, Tuple) else Dict(list(parts.items()))
    leaf: gym.Space = new
    if isinstance(old, ResampledBox) and isinstance(new, Box):
        leaf = ResampledBox(new, old.side)
    if new_parts or old_parts or not is_same(leaf, old):
        message = f"its {name} is {new!s:.300}, and the agent's was {old!s:.300}."
        raise EnvSetupError(" ".join(message.split()))
    return leaf


def _is_same(new: gym.Space, old: gym.Space) -> bool:
    """Unlike Gymnasium's `==`, this ignores the types of two leaves, and float32's rounding."""
    if new.shape != old.shape or choice_sizes(new) != choice_sizes(old):
        return False
    return np.allclose(_bounds(new), _bounds(old), rtol=1e-6, atol=0)


def _bounds(leaf: Any) -> np.ndarray:
    """Returns the lowest and the highest value [2, size] of each element of a leaf."""
    if isinstance(leaf, Box):
        return np.array([leaf.low.ravel(), leaf.high.ravel()], np.float64)
    highest = np.array(choice_sizes(leaf), np.float64) - 1
    return np.stack([np.zeros_like(highest), highest]) + np.ravel(getattr(leaf, "start", 0))


def probe(config: EnvConfig, timeout: float | None = None) -> EnvSpaces:
    """Makes, resets and steps one environment, so that a mistake shows before any worker starts."""
    with _trying(config, timeout) as env:
        check_not_pettingzoos(env)
        is_vector = hasattr(env, "step_wait") or inner_attribute(env, "single_action_space")
        count = inner_attribute(env, "num_envs") or 1
        if is_vector and count > 1:
            raise EnvSetupError(
                f"{config.name} makes a vector of {count:,} environments. Make it yourself, and "
                "give the vector itself: a2c.train(config, env)."
            )
        preprocessor = ObsPreprocessor(env.observation_space, config.frame_size)
        mapper = ActionMapper(env.action_space, config.action_scale)
        description = None if config.given is None else describe(env)
        first = env.reset(seed=0)
        check_reset(config.name, first)
        step_env, (observation, info) = in_arrays(env.step, first)
        roles = tuple(layer.role for layer in StatefulWrappers(env).read())
        warnings = check_observation(preprocessor, observation, roles)
        stats = *env.metadata.get("game_stats", ()), *config.info_keys
        spaces = EnvSpaces(
            env.observation_space,
            env.action_space,
            config.frame_size,
            game_stats=tuple(dict.fromkeys(map(str, stats))),
            description=description,
            wrapper_roles=roles,
            module=type(core_of(env)).__module__,
        )
        mask = MaskFlattener(env.action_space).given_by(env, info)
        spaces = with_masks(spaces, config, env, observation, mask)
        if spaces.observation_mask:
            in_observation = spaces.observation_mask.read(preprocessor.preprocess(observation))
            mask = in_observation if mask is None else mask & in_observation
        try:
            result = step_env(mapper.to_env(mapper.format.first_allowed(mask)))
        except (Exception, SystemExit) as error:
            if re.search(SIGN_OF_OLD_GYM, str(error)):
                raise
            # If the run meets any other fault too, it reports it with its traceback.
            return _warned(spaces, *warnings)
        _check_step(config.name, result)
        return _warned(spaces, *warnings, *check_observation(preprocessor, result[0], roles))


def check_are_separate(one: EnvConfig, other: EnvConfig, timeout: float | None = None) -> None:
    """Refuses environments that are to play at once, and are one object, as with `lambda: env`."""

    def made_by(config: EnvConfig) -> Any:
        if config.is_vector:
            return core_of(config.given)
        with _trying(config, timeout) as env:
            return core_of(env)

    if one.family or (one.is_vector and one is other):
        return
    if made_by(one) is made_by(other):
        raise EnvSetupError(
            "the same environment object is given each time, and one cannot play several games at "
            "once. Give a function that makes a new one, such as `lambda: MyEnv()`."
        )


@contextmanager
def _trying(config: EnvConfig, timeout: float | None) -> Iterator[gym.Env]:
    """Makes an environment for the block, and turns what it raises into an `EnvSetupError`."""
    one_long_call = Watchdog(config.name, timeout, np.ones(1, int))
    with closing(Alarm(one_long_call)) as alarm, alarm:
        try:
            with CallersGenerators(), GlobalGenerators(seed=0), closing(make_env(config)) as env:
                yield env
        except EnvSetupError:
            raise
        except (Exception, SystemExit) as error:
            cause = with_line(error)
            advice = f". {INTERFACE}" if re.search(SIGN_OF_OLD_GYM, cause) else ""
            raise EnvSetupError(f"cannot make {config.name}: {cause}{advice}") from error


def with_masks(
    spaces: EnvSpaces, config: EnvConfig, env: Any, observation: Any, mask: np.ndarray | None
) -> EnvSpaces:
    """Adds what is known of masks, from one first observation and any flat mask given with it."""
    spaces = replace(spaces, has_action_masks=mask is not None)
    has_bits = any(isinstance(x, MultiBinary) for _, x in leaves(spaces.action_space, "action"))
    if has_bits and mask is not None and mask.sum() == len(spaces.actions.nvec):
        spaces = _warned(spaces, f"The first action mask leaves no choice: {NO_FREE_BITS}")
    parts = ObsPreprocessor(spaces.observation_space, spaces.frame_size).parts
    part = next((part for part in parts if MASK in part.path), None)
    if not (part and config.observation_mask):
        return spaces
    if not spaces.actions.nvec:
        return _warned(spaces, f"{part.name} is only an input: continuous actions have no mask.")
    for frames, axis in _stackings(env, part):
        try:
            how = MaskPart(frames, axis, is_alone=mask is None)
            masked = replace(spaces, has_action_masks=True, mask_part=how)
            assert masked.observation_mask is not None
            masked.observation_mask.check(observation)
            return masked
        except ValueError as error:
            why = str(error)
    if mask is not None:  # A wrapper that changes the actions may give their mask in this way.
        return _warned(spaces, f"{part.name} is only an input, beside the other mask: {why}")
    raise EnvSetupError(
        f"{part.name} cannot be the action mask: {why} If it is only an input, give "
        "--no-observation-mask."
    )


def _stackings(env: Any, part: Part) -> Iterator[tuple[int, int]]:
    """Yields the frames and the axis of each way in which wrappers may have stacked a part."""
    for wrapper, _ in layers_of(env):
        if is_sb3s(wrapper, "VecFrameStack"):
            stack = wrapper.stacked_obs.sub_stacked_observations[part.path[0]]
            yield stack.n_stack, 0 if stack.channels_first else -1
    # This wrapper may be in another process, so only its name can be seen.
    if part.space.shape and "FrameStackObservation" in describe(env):
        yield part.space.shape[0], 0
    yield 1, 0


def _warned(spaces: EnvSpaces, *warnings: str) -> EnvSpaces:
    one_of_each_kind = {headline(warning): warning for warning in (*spaces.warnings, *warnings)}
    return replace(spaces, warnings=tuple(one_of_each_kind.values()))


def check_not_pettingzoos(env: Any) -> None:
    if any(cls.__module__.startswith("pettingzoo.") for cls in type(env).__mro__):
        raise EnvSetupError(
            "a PettingZoo environment trains as a vector of its agents. Give its parallel form "
            "to a2c.train as supersuit.pettingzoo_env_to_vec_env_v1(env)."
        )


def check_reset(name: str, result: Any) -> None:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and isinstance(result[1], Mapping | None)):
        raise EnvSetupError(f"in {name}, reset returns no info dict. {INTERFACE}")


def _check_step(name: str, result: Any) -> None:
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise EnvSetupError(f"in {name}, step does not return 5 values. {INTERFACE}")
    _, reward, terminated, truncated, info = result
    reward_as_float(reward)
    if np.size(terminated) != 1 or np.size(truncated) != 1 or not isinstance(info, Mapping):
        raise EnvSetupError(f"in {name}, step must end with two bools and a dict. {INTERFACE}")


def reward_as_float(reward: Any) -> float:
    """Takes a number, or an array that holds one number."""
    number = as_number(reward)
    if number is None:
        raise EnvSetupError(
            f"a reward must be one number, and step gave {reward!r:.60}. Make it one in the "
            "environment, or with --env-wrapper."
        )
    return number


def check_observation(
    preprocessor: ObsPreprocessor, observation: Any, wrapper_roles: tuple[str, ...] = ()
) -> list[str]:
    """Refuses an observation that cannot be preprocessed, and returns warnings about its values.

    Under a normalizer the values are not checked, since `VecNormalize` declares the raw range.
    """
    warnings = []
    for part in preprocessor.parts:
        try:
            with np.errstate(all="ignore"):
                values = np.asarray(part.pick(observation))
                part.convert(values)
                fits = OBSERVATIONS in wrapper_roles or _fits(part, values)
        except Exception as error:
            message = f"{part.name} is declared as {part.space}, and does not fit that"
            raise EnvSetupError(" ".join(f"{message} ({one_line(error)}).".split())) from None
        if not fits:
            low, high = _bounds(part.space)
            warnings.append(
                f"Values of {part.name} do not fit its space: {low.min():g} to {high.max():g} is "
                f"declared, and {values.min():g} to {values.max():g} was seen. Correct "
                "observation_space. Values that are declared up to 255 are divided by 255."
            )
    return warnings


def _fits(part: Part, values: np.ndarray) -> bool:
    """Values fit if each lies within its bounds, and they will not be divided by 255 twice."""
    numbers = values.astype(np.float64).ravel()
    if not np.isfinite(numbers).all():  # The trainer stops at these, and says where they are.
        return True
    may_be_scaled = part.convert.format.is_image or values.dtype.kind == "f"
    if part.is_divided and may_be_scaled and 0 < np.abs(numbers).max() <= 1:
        return False
    low, high = _bounds(part.space)
    share = SLACK if isinstance(part.space, Box) else 0
    slack = share * np.where(np.isfinite(high - low), high - low, 1)
    return bool(((low - slack <= numbers) & (numbers <= high + slack)).all())
