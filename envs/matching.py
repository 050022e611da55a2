"""Compares an environment's spaces with the spaces that an agent was trained on."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from .env_spaces import EnvSpaces
from .errors import EnvSetupError
from .nesting import children, choice_sizes, is_empty
from .observations import ObsPreprocessor, ResampledBox
from .wrapper_state.saved import OBSERVATIONS

# Takes the environment's Box and the agent's. Returns the Box to use, or None if they differ.
BoxMatcher = Callable[[spaces.Box, spaces.Box], spaces.Box | None]


def match_spaces(now: EnvSpaces, then: EnvSpaces, *, with_actions: bool = True) -> EnvSpaces:
    """Returns `now`, with its parts in the order in which an agent of `then` reads them.

    The parts must have the same keys, shapes and bounds, or `EnvSetupError` says which does not.
    Images are compared by the shape that they have after any resizing.
    """
    match_box = partial(_match_observation_box, now, then)
    observations = _match("observation", now.observation_space, then.observation_space, match_box)
    matched = replace(now, observation_space=observations)
    if not with_actions:
        return matched
    actions = _match("action", now.action_space, then.action_space, _match_action_box)
    matched = replace(matched, action_space=actions)
    if now.has_action_masks and matched.actions.paths != now.actions.paths:
        raise EnvSetupError(
            f"its action has the parts of {then.action_space!s:.300} in another order, which "
            "would change the meaning of a flat action mask."
        )
    return matched


def _match(name: str, new: spaces.Space, old: spaces.Space, match_box: BoxMatcher) -> spaces.Space:
    """Returns the space `new`, with the keys of each Dict in the order of `old`."""
    new_parts = children(new)
    old_parts = {_live_key(key, new_parts): part for key, part in children(old).items()}
    kind = _kind(new)
    if kind is _kind(old) and new_parts.keys() == old_parts.keys():
        parts = {
            key: _match(f"{name}[{key!r}]", new_parts[key], old_part, match_box)
            for key, old_part in old_parts.items()
        }
        if kind is spaces.Dict:
            return spaces.Dict(list(parts.items()))  # Given a dict, Gymnasium would sort the keys.
        if kind is spaces.Tuple:
            return spaces.Tuple(parts.values())
        if isinstance(new, spaces.Box) and isinstance(old, spaces.Box):
            box = match_box(new, old)
            if box is not None:
                return box
        elif _have_same_choices(new, old):
            return new
    raise EnvSetupError(f"its {name} is {_shown(new)}, and the agent's was {_shown(old)}.")


def _kind(space: spaces.Space) -> type | None:
    """Returns Gymnasium's class for a space, which may be of a subclass."""
    classes = type(space).__mro__
    return next((cls for cls in classes if cls.__module__.startswith("gymnasium.spaces.")), None)


def _live_key(saved_key: Any, parts: dict[Any, spaces.Space]) -> Any:
    """A checkpoint holds an unusual key, such as a member of an enum, as its text."""
    if saved_key in parts:
        return saved_key
    return next((key for key in parts if str(key) == saved_key), saved_key)


def _match_action_box(new: spaces.Box, old: spaces.Box) -> spaces.Box | None:
    return new if new.shape == old.shape and _have_same_bounds(new, old) else None


def _match_observation_box(
    now: EnvSpaces, then: EnvSpaces, new: spaces.Box, old: spaces.Box
) -> spaces.Box | None:
    if is_empty(new) or is_empty(old):
        return new if new.shape == old.shape else None
    if isinstance(old, ResampledBox):
        new = ResampledBox(new, old.side)
    new_reader = ObsPreprocessor(new, now.frame_size)
    old_reader = ObsPreprocessor(old, then.frame_size)
    if new_reader.format != old_reader.format or new_reader.rescale != old_reader.rescale:
        return None
    if not new_reader.format.is_image and new.shape != old.shape:
        return None
    # A normalizer gives observations in the same units, whichever bounds it declares.
    is_normalized = OBSERVATIONS in now.wrapper_roles
    return new if is_normalized or _have_same_bounds(new, old) else None


def _have_same_bounds(new: spaces.Box, old: spaces.Box) -> bool:
    """Compares bounds up to float32's rounding. Images of two shapes compare their extremes."""

    def bounds(box: spaces.Box) -> np.ndarray:
        if new.shape == old.shape:
            return np.array([box.low, box.high], np.float64)
        return np.array([box.low.min(), box.high.max()], np.float64)

    return bool(np.allclose(bounds(new), bounds(old), rtol=1e-6, atol=0))


def _have_same_choices(new: spaces.Space, old: spaces.Space) -> bool:
    """Compares two discrete spaces. Unlike Gymnasium's `==`, it ignores their types of integer."""
    have_same_start = np.array_equal(getattr(new, "start", 0), getattr(old, "start", 0))
    return new.shape == old.shape and have_same_start and choice_sizes(new) == choice_sizes(old)


def _shown(space: spaces.Space) -> str:
    return " ".join(f"{space!s:.300}".split())
