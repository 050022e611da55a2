"""The state of an environment's wrappers as plain data, and the one state that an agent keeps."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..observations import ObsPreprocessor

# The kinds of state: a library's running moments of either, or a wrapper's own `state_dict`.
OBSERVATIONS, RETURNS, OWN = "observations", "returns", "own"
# What a published agent holds in place of text in the state of a wrapper or a network.
UNPUBLISHED = "(not published)"
WHOLE = ""  # The key of the moments of an observation that is no Dict.


class Layer(NamedTuple):
    """One wrapper's state. Nothing changes it in place, so it can be shared.

    A normalizer's has `moments`, with a `mean`, a `var` and a `count` for each key. For
    observations it also has `epsilon`, `clip`, and `is_last`, which is true if no wrapper further
    out changes them.
    """

    kind: str
    name: str  # Of the wrapper's class.
    state: Any

    @property
    def role(self) -> str:
        """Wrappers with the same role can take each other's state."""
        return self.name if self.kind == OWN else self.kind


Layers = tuple[Layer, ...]  # Innermost first.


class Snapshot(NamedTuple):
    """One environment's layers just before its game's reset, to rebuild that game, and now."""

    at_start: Layers
    now: Layers


@dataclass
class WrapperState:
    """The layers that go with an agent's weights. Training replaces them after each rollout."""

    layers: Layers = ()

    @property
    def normalizer(self) -> Layer | None:
        """The normalizer that the agent can apply by itself, since nothing comes after it."""
        last = (each for each in self.layers if each.kind == OBSERVATIONS and each.state["is_last"])
        return next(last, None)

    def needed_in_env(self) -> list[Layer]:
        """Returns the layers that the agent depends on, and that only their wrappers can apply."""
        normalizer = self.normalizer
        return [each for each in self.layers if each.kind != RETURNS and each is not normalizer]


def numbered(roles: Iterable[str]) -> list[tuple[str, int]]:
    """Tells wrappers of one role apart by their order, so that each finds its own state."""
    seen: Counter[str] = Counter()
    keys = []
    for role in roles:
        keys.append((role, seen[role]))
        seen[role] += 1
    return keys


def by_role(layers: Layers) -> dict[tuple[str, int], Layer]:
    """Returns the layers under the keys of `numbered`."""
    return dict(zip(numbered(layer.role for layer in layers), layers, strict=True))


def without_wrapper(layers: Layers, roles: Iterable[str]) -> list[Layer]:
    """Returns the layers that no wrapper takes, in an environment whose wrappers have `roles`."""
    present = numbered(roles)
    return [layer for key, layer in by_role(layers).items() if key not in present]


def merged(of_each_env: Sequence[Layers]) -> Layers:
    """Returns one state for all environments: the pooled moments, and otherwise the first's."""
    tables = [by_role(layers) for layers in of_each_env]
    result = []
    for key, layer in tables[0].items():
        copies = [table[key].state for table in tables if key in table]
        if layer.kind != OWN and len(copies) > 1:
            moments = {
                part: _pooled([state["moments"][part] for state in copies])
                for part in layer.state["moments"]
            }
            result.append(layer._replace(state=layer.state | {"moments": moments}))
        else:
            result.append(layer)
    return tuple(result)


def _pooled(copies: list[dict[str, Any]]) -> dict[str, Any]:
    """The count is the mean one, so that a wrapper that loads it adapts as fast as these did."""
    counts = np.array([each["count"] for each in copies], np.float64)
    means, variances = (np.array([each[k] for each in copies], np.float64) for k in ("mean", "var"))
    weights = (counts / counts.sum()).reshape(-1, *[1] * (means.ndim - 1))
    mean = (weights * means).sum(0)
    variance = (weights * (variances + np.square(means - mean))).sum(0)
    dtype = copies[0]["mean"].dtype
    return {
        "mean": np.asarray(mean, dtype),
        "var": np.asarray(variance, dtype),
        "count": counts.mean().item(),
    }


def normalized(observation: Any, state: dict[str, Any]) -> Any:
    """Returns one observation or a batch as the normalizer with this state would give it."""

    def scaled(value: Any, moments: dict[str, Any]) -> np.ndarray:
        scores = (value - moments["mean"]) / np.sqrt(moments["var"] + state["epsilon"])
        return np.asarray(np.clip(scores, -state["clip"], state["clip"]), np.float32)

    if WHOLE in (parts := state["moments"]):
        return scaled(observation, parts[WHOLE])
    return {**observation, **{key: scaled(observation[key], each) for key, each in parts.items()}}


def after_preprocessing(state: dict[str, Any], preprocessor: ObsPreprocessor) -> np.ndarray | None:
    """Returns a normalizer's mean, deviation and clip [3, ...] for preprocessed raw observations.

    It returns None if preprocessing resizes what is normalized, since the order then matters.
    """
    columns = []
    for part in preprocessor.parts:
        convert, size = part.convert, prod(part.convert.format.shape)
        if (moments := state["moments"].get(part.path[0] if part.path else WHOLE)) is None:
            columns.append(np.repeat([[0], [1], [np.inf]], size, axis=1))
            continue
        if moments["mean"].size != size or convert.format.dtype != "float32":
            return None
        deviation = convert(np.sqrt(moments["var"] + state["epsilon"])) / convert.rescale
        clip = np.full(size, state["clip"] * convert.rescale)
        columns.append(np.stack([convert(moments["mean"]).ravel(), deviation.ravel(), clip]))
    return np.concatenate(columns, 1, dtype=np.float32).reshape(3, *preprocessor.format.shape)


def part_of(observation: Any, key: str) -> Any:
    """Returns the part of an observation, or of its space, that the moments under `key` are for."""
    return observation if key == WHOLE else observation[key]


def filled_in(state: Any, read_own: Callable[[], Any]) -> Any:
    """Returns `state`, with what its owner holds now in place of each entry that is unpublished."""
    if isinstance(state, str) and state == UNPUBLISHED:
        return read_own()
    if not isinstance(state, dict):
        return state
    return {key: filled_in(state[key], lambda key=key: read_own()[key]) for key in state}  # type: ignore[misc]


def unpublished_in(state: dict[Any, Any]) -> list[str]:
    """Returns the names of the entries that `filled_in` would replace."""
    names = [str(key) for key, x in state.items() if isinstance(x, str) and x == UNPUBLISHED]
    return names + [
        name for x in state.values() if isinstance(x, dict) for name in unpublished_in(x)
    ]


def plain_copy(value: Any) -> Any:
    """Copies arrays, tensors and plain data. It raises `TypeError` for what needs a pickle."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return np.array(value) if isinstance(value, np.ndarray) else value
    if isinstance(value, Mapping):
        return {plain_copy(key): plain_copy(item) for key, item in value.items()}
    for container in (list, tuple, set):
        if isinstance(value, container):
            return container(map(plain_copy, value))
    if isinstance(value, str | bytes):
        return "".join(value) if isinstance(value, str) else bytes(value)
    if type(value).__module__.startswith("torch") and hasattr(value, "detach"):
        return value.detach().to("cpu", copy=True)
    kind = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    raise TypeError(
        f"it holds {kind}, and a checkpoint takes arrays of numbers, tensors, numbers, text, and "
        "lists, tuples, sets and dicts of them"
    )
