"""Compares an environment's spaces with those that an agent was trained on."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from .env_spaces import EnvSpaces
from .errors import EnvSetupError
from .observations import ObsPreprocessor, ResampledBox, children
from .wrapper_state.saved import OBSERVATIONS


def match_spaces(now: EnvSpaces, then: EnvSpaces, *, with_actions: bool = True) -> EnvSpaces:
    """Returns `now`, with its parts in the order in which an agent of `then` reads them.

    The parts must have the same keys, shapes and bounds, or `EnvSetupError` says which does not.
    An image's shape is the one that it has after any resizing.
    """
    # A normalizer gives observations in the same units, whichever bounds it declares.
    has_bounds = OBSERVATIONS not in now.wrapper_roles

    def match(name: str, ours: spaces.Space, theirs: spaces.Space) -> spaces.Space:
        parts, wanted = dict(children(ours)), dict(children(theirs))
        if isinstance(ours, spaces.Dict) and isinstance(theirs, spaces.Dict):
            keys: dict[Any, Any] = {key: _key_of(key, parts) for key in wanted}
            if set(keys.values()) == parts.keys():
                pairs = [(keys[key], part) for key, part in wanted.items()]
                return spaces.Dict([(k, match(f"{name}[{k!r}]", parts[k], p)) for k, p in pairs])
        elif isinstance(ours, spaces.Tuple) and isinstance(theirs, spaces.Tuple):
            if len(parts) == len(wanted):
                return spaces.Tuple([match(f"{name}[{i}]", parts[i], wanted[i]) for i in parts])
        elif isinstance(ours, spaces.Box) and isinstance(theirs, spaces.Box):
            if name.startswith("action"):
                if ours.shape == theirs.shape and _have_same_bounds(ours, theirs):
                    return ours
            else:
                box = ResampledBox(ours, theirs.side) if isinstance(theirs, ResampledBox) else ours
                if _look_alike(box, now.frame_size, theirs, then.frame_size, has_bounds):
                    return box
        elif _choices(ours) is not None and _choices(ours) == _choices(theirs):
            return ours
        now_text, then_text = (" ".join(f"{space!s:.300}".split()) for space in (ours, theirs))
        raise EnvSetupError(f"its {name} is {now_text}, and the agent's was {then_text}.")

    observations = match("observation", now.observation_space, then.observation_space)
    matched = replace(now, observation_space=observations)
    if with_actions:
        actions = match("action", now.action_space, then.action_space)
        matched = replace(matched, action_space=actions)
        if now.has_action_masks and matched.actions.paths != now.actions.paths:
            raise EnvSetupError(
                f"its action has the parts of {then.action_space!s:.300} in another order, which "
                "would change the meaning of a flat action mask."
            )
    return matched


def _key_of(saved: object, parts: dict[object, spaces.Space]) -> object:
    """A checkpoint holds a key such as a member of an enum by its text."""
    return saved if saved in parts else next((key for key in parts if str(key) == saved), saved)


def _look_alike(
    ours: spaces.Box,
    our_frame_size: int | None,
    theirs: spaces.Box,
    their_frame_size: int | None,
    has_bounds: bool,
) -> bool:
    if 0 in ours.shape or 0 in theirs.shape:
        return ours.shape == theirs.shape
    one, other = ObsPreprocessor(ours, our_frame_size), ObsPreprocessor(theirs, their_frame_size)
    if (one.format, one.rescale) != (other.format, other.rescale):
        return False
    if not one.format.is_image and ours.shape != theirs.shape:
        return False
    return not has_bounds or _have_same_bounds(ours, theirs)


def _have_same_bounds(one: spaces.Box, other: spaces.Box) -> bool:
    """float32's rounding does not count. Of images of two shapes, the outer bounds do."""
    if one.shape != other.shape:
        ours, theirs = (np.array([box.low.min(), box.high.max()]) for box in (one, other))
    else:
        ours, theirs = (np.stack([box.low, box.high]) for box in (one, other))
    return bool(np.allclose(ours.astype(float), theirs.astype(float), rtol=1e-6, atol=0))


def _choices(space: spaces.Space) -> object:
    """Returns all that matters of a discrete space, which its type of integer does not."""
    if isinstance(space, spaces.Discrete):
        return int(space.n), int(space.start)
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.tolist(), space.start.tolist()
    return [space.shape] if isinstance(space, spaces.MultiBinary) else None
