"""What wrappers learn during training, which an agent needs and so takes along.

A *layer* is the saved state of one wrapper. An environment's layers are listed innermost first.

One rule decides what `predict` takes. If nothing but clipping follows a normalizer of
observations, the agent applies that normalizer by itself, and takes raw observations. Every other
layer must be loaded into a wrapper of the environment.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.vector import AsyncVectorEnv, VectorObservationWrapper

from .errors import EnvSetupError, one_line
from .observations import ObsPreprocessor
from .wrappers import core_of, is_sb3s, is_vector_env, layers_of

# The kinds of state: a library's running moments of either, or a wrapper's own `state_dict`.
OBSERVATIONS, RETURNS, OWN = "observations", "returns", "own"
UNPUBLISHED = "(not published)"  # A published agent holds this in place of text in any state.
WHOLE = ""  # The key of the moments of an observation that is no Dict.
RUNNING_RETURN = "discounted_reward"  # Gymnasium's `NormalizeReward` has this beside its moments.
LEARNING_SWITCHES = ("update_running_mean", "training")
# The methods by which the libraries' wrappers change observations.
METHODS = ("observation", "observations", "normalize_obs", "_normalize_obs")
TRANSFORMS = wrappers.TransformObservation | wrappers.vector.TransformObservation

# The callers' wrappers that have been given an agent's state, with their roles.
handed_over: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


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


Layers = tuple[Layer, ...]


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
        """The normalizer that the agent applies by itself."""
        last = (each for each in self.layers if each.kind == OBSERVATIONS and each.state["is_last"])
        return next(last, None)

    def needed_in_env(self) -> list[Layer]:
        """Returns the layers that the agent depends on, and that only their wrappers can apply."""
        return [x for x in self.layers if x.kind != RETURNS and x is not self.normalizer]


def _by_role(items: Iterable[Any]) -> dict[tuple[str, int], Any]:
    """Keys layers or wrappers by their role, and by their order among those of that role."""
    counts: Counter[str] = Counter()
    table = {}
    for item in items:
        counts[item.role] += 1
        table[item.role, counts[item.role]] = item
    return table


def merged(of_each_env: Sequence[Layers]) -> Layers:
    """Returns one state for all environments: the pooled moments, and otherwise the first's."""
    tables = [_by_role(layers) for layers in of_each_env]
    result = []
    for key, layer in tables[0].items():
        if layer.kind != OWN:
            copies = [table[key].state["moments"] for table in tables if key in table]
            moments = {part: _pooled([each[part] for each in copies]) for part in copies[0]}
            layer = layer._replace(state=layer.state | {"moments": moments})
        result.append(layer)
    return tuple(result)


def _pooled(copies: list[dict[str, Any]]) -> dict[str, Any]:
    """The count is the mean one, so that a wrapper that loads it adapts as fast as these did."""
    if len(copies) == 1:
        return copies[0]
    counts = np.array([each["count"] for each in copies], np.float64)
    means, variances = (np.array([each[k] for each in copies], np.float64) for k in ("mean", "var"))
    weights = (counts / counts.sum()).reshape(-1, *[1] * (means.ndim - 1))
    mean = (weights * means).sum(0)
    variance = (weights * (variances + np.square(means - mean))).sum(0)
    dtype, count = copies[0]["mean"].dtype, counts.mean().item()
    return {"mean": np.asarray(mean, dtype), "var": np.asarray(variance, dtype), "count": count}


def normalized(observation: Any, state: dict[str, Any]) -> Any:
    """Returns one observation or a batch as the normalizer with this state would give it."""

    def scaled(value: Any, moments: dict[str, Any]) -> np.ndarray:
        scores = (value - moments["mean"]) / np.sqrt(moments["var"] + state["epsilon"])
        return np.asarray(np.clip(scores, -state["clip"], state["clip"]), np.float32)

    parts = state["moments"]
    if WHOLE in parts:
        return scaled(observation, parts[WHOLE])
    return {**observation, **{key: scaled(observation[key], each) for key, each in parts.items()}}


def after_preprocessing(state: dict[str, Any], preprocessor: ObsPreprocessor) -> np.ndarray | None:
    """Returns a normalizer's mean, deviation and clip [3, ...] for preprocessed raw observations.

    It returns None if preprocessing resizes what is normalized, since the order then matters.
    """
    columns = []
    for part in preprocessor.parts:
        convert, moments = part.convert, state["moments"].get(part.path[0] if part.path else WHOLE)
        if moments is None:
            columns.append(np.repeat([[0], [1], [np.inf]], part.size, axis=1))
            continue
        if moments["mean"].size != part.size or convert.format.dtype != "float32":
            return None
        deviation = convert(np.sqrt(moments["var"] + state["epsilon"])) / convert.rescale
        clip = np.full(part.size, state["clip"] * convert.rescale)
        columns.append(np.stack([convert(moments["mean"]).ravel(), deviation.ravel(), clip]))
    return np.concatenate(columns, 1, dtype=np.float32).reshape(3, *preprocessor.format.shape)


def filled_in(state: Any, read_own: Callable[[], Any]) -> Any:
    """Returns `state`, with what its owner holds now in place of each entry that is unpublished."""
    if isinstance(state, dict):
        return {key: filled_in(state[key], lambda key=key: read_own()[key]) for key in state}  # type: ignore[misc]
    return read_own() if isinstance(state, str) and state == UNPUBLISHED else state


def unpublished_in(state: dict[Any, Any]) -> list[str]:
    """Returns the names of the entries that `filled_in` would replace."""
    names = [str(key) for key, x in state.items() if isinstance(x, str) and x == UNPUBLISHED]
    inner = [each for each in state.values() if isinstance(each, dict)]
    return names + [name for each in inner for name in unpublished_in(each)]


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
    raise TypeError(
        f"it holds {type(value).__name__}, and a checkpoint takes arrays of numbers, tensors, "
        "numbers, text, and lists, tuples, sets and dicts of them"
    )


class _Member:
    """A wrapper with `state_dict`, or else a library's with running moments in `attribute`."""

    def __init__(self, wrapper: Any, kind: str, attribute: str = "", **constants: Any) -> None:
        self.wrapper, self.kind, self.name = wrapper, kind, type(wrapper).__name__
        self.role = self.name if kind == OWN else kind
        self._attribute, self.constants = attribute, constants

    def read(self) -> Any:
        if self.kind == OWN:
            return plain_copy(self.wrapper.state_dict())
        moments = {
            key: {"mean": np.array(x.mean), "var": np.array(x.var), "count": float(x.count)}
            for key, x in self._moments().items()
        }
        state = {"moments": moments, **self.constants}
        if RUNNING_RETURN in vars(self.wrapper):
            state[RUNNING_RETURN] = np.array(getattr(self.wrapper, RUNNING_RETURN))
        return state

    def load(self, state: Any) -> None:
        state = plain_copy(state)
        if self.kind == OWN:
            self.wrapper.load_state_dict(filled_in(state, self.wrapper.state_dict))
            return
        shapes = {key: np.shape(each.mean) for key, each in self._moments().items()}
        if shapes != {key: each["mean"].shape for key, each in state["moments"].items()}:
            raise ValueError(f"its statistics have other shapes, which are {shapes}")
        for key, each in self._moments().items():
            vars(each).update(state["moments"][key])
        if RUNNING_RETURN in state and RUNNING_RETURN in vars(self.wrapper):
            setattr(self.wrapper, RUNNING_RETURN, state[RUNNING_RETURN])

    def switches_on(self) -> list[str]:
        # `dir` is asked, since Stable-Baselines3's wrappers pass unknown names inwards.
        own = set(LEARNING_SWITCHES).intersection(dir(self.wrapper))
        return [switch for switch in own if getattr(self.wrapper, switch) is True]

    def _moments(self) -> Mapping[str, Any]:
        found = getattr(self.wrapper, self._attribute)
        return found if isinstance(found, Mapping) else {WHOLE: found}


class StatefulWrappers:
    """The wrappers with state in one environment, or around a vector and in one of its rows."""

    def __init__(self, *chain: Any) -> None:
        self.members: list[_Member] = []
        # The normalizer that an agent would apply by itself, and any wrappers that clip after it.
        self.last_normalizer: list[Any] = []
        pairs = [pair for env in chain for pair in layers_of(env)]
        self._wrappers = [wrapper for wrapper, _ in pairs]
        for depth, (wrapper, _) in enumerate(pairs):
            self.members[:0] = found = list(_members_of(wrapper, pairs[:depth]))
            if found and found[0].constants.get("is_last"):
                clips = [outer for outer, _ in pairs[:depth] if isinstance(outer, TRANSFORMS)]
                self.last_normalizer = [wrapper, *clips]
        self.roles = tuple(member.role for member in self.members)

    def read(self) -> Layers:
        """Returns a copy of their state."""
        layers = []
        for member in self.members:
            try:
                layers.append(Layer(member.kind, member.name, member.read()))
            except Exception as error:
                raise EnvSetupError(
                    f"the state of the wrapper {member.name} cannot be saved ({one_line(error)})."
                ) from error
        return tuple(layers)

    def load(self, layers: Layers, *, freeze: bool = False) -> None:
        """Gives each wrapper its layer, if there is one. `freeze` also stops its learning."""
        self.switch_normalizer(is_on=True)
        saved = _by_role(layers)
        for key, member in _by_role(self.members).items():
            if key not in saved:
                continue
            try:
                member.load(saved[key].state)
            except Exception as error:
                raise EnvSetupError(
                    f"the wrapper {member.name} cannot take the saved state ({one_line(error)})."
                ) from error
            for switch in member.switches_on() if freeze else ():
                setattr(member.wrapper, switch, False)

    def switch_normalizer(self, *, is_on: bool) -> None:
        """Switches `last_normalizer` off, by hiding its wrappers' methods, or on again."""
        # Since it was switched off, it may have been wrapped so that it is no longer the last.
        for wrapper in self._wrappers if is_on else self.last_normalizer:
            for method in METHODS:
                if is_on and vars(wrapper).get(method) is copy:
                    del vars(wrapper)[method]
                elif not is_on and hasattr(type(wrapper), method):
                    setattr(wrapper, method, copy)  # Unlike a lambda, this can be pickled.

    @property
    def is_switched_off(self) -> bool:
        return any(vars(each).keys() & METHODS for each in self.last_normalizer)


def _normalizes_observations(wrapper: Any) -> bool:
    classes = wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation, SavedNormalizer
    return isinstance(wrapper, classes) or (is_sb3s(wrapper, "VecNormalize") and wrapper.norm_obs)


def _members_of(wrapper: Any, further_out: list[tuple[Any, Any]]) -> Iterator[_Member]:
    cls = type(wrapper)
    if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
        yield _Member(wrapper, OWN)
        return
    if _normalizes_observations(wrapper):
        limits = [_limit_set_by(*pair) for pair in further_out]
        clip = min([vars(wrapper).get("clip_obs", math.inf), *filter(None, limits)])
        # A subclass with a formula of its own is restored, but an agent cannot stand in for it.
        homes = [getattr(cls, method).__module__ for method in METHODS if hasattr(cls, method)]
        is_known = all(x.startswith(("gymnasium.", "stable_baselines3.", __name__)) for x in homes)
        epsilon, clip, is_last = float(wrapper.epsilon), float(clip), is_known and all(limits)
        yield _Member(wrapper, OBSERVATIONS, "obs_rms", epsilon=epsilon, clip=clip, is_last=is_last)
    if is_sb3s(wrapper, "VecNormalize"):
        yield _Member(wrapper, RETURNS, "ret_rms")
    elif isinstance(wrapper, wrappers.NormalizeReward | wrappers.vector.NormalizeReward):
        yield _Member(wrapper, RETURNS, "return_rms")


def _limit_set_by(wrapper: Any, inner: Any) -> float | None:
    """Returns the size at which a wrapper clips observations, or None if it does more to them."""
    space = inner.observation_space
    if not isinstance(wrapper, TRANSFORMS):
        is_for_observations = isinstance(wrapper, gym.ObservationWrapper | VectorObservationWrapper)
        changes_them = is_for_observations or _normalizes_observations(wrapper)
        return None if changes_them or wrapper.observation_space != space else math.inf
    # CleanRL clips with a lambda, and only trying a function can show that it does nothing else.
    with suppress(Exception), np.errstate(all="ignore"):
        limit = float(np.max(wrapper.func(np.full(space.shape, np.inf, np.float32))))
        ramp = np.linspace(0.5, 1, math.prod(space.shape), dtype=np.float32).reshape(space.shape)
        trials = [size * ramp for size in (-1e6, -3, -0.1, 0.1, 3, 1e6)]
        if all(np.array_equal(wrapper.func(x.copy()), x.clip(-limit, limit)) for x in trials):
            return limit
    return None


class SavedNormalizer(gym.ObservationWrapper):
    """Stands in for a normalizer that an agent was trained under, such as `VecNormalize`."""

    def __init__(self, env: gym.Env, layer: Layer, trained_on: Any) -> None:
        super().__init__(env)
        self._state, moments = layer.state, layer.state["moments"]
        self.obs_rms = {key: SimpleNamespace(**each) for key, each in moments.items()}
        self.epsilon, self.clip_obs = layer.state["epsilon"], layer.state["clip"]
        space = env.observation_space
        parts = space.spaces if isinstance(space, spaces.Dict) else {WHOLE: space}
        shapes = {key: part.shape for key, part in parts.items()}
        if any(shapes.get(key) != each["mean"].shape for key, each in moments.items()):
            raise EnvSetupError(
                f"the agent's {layer.name} is for observations of {trained_on}, and this "
                f"environment gives {space}."
            )
        self.observation_space = trained_on
        if WHOLE not in moments:
            changed = {key: trained_on[key] for key in moments}
            self.observation_space = spaces.Dict(list((parts | changed).items()))

    def observation(self, observation: Any) -> Any:
        moments = {key: vars(each) for key, each in self.obs_rms.items()}
        return normalized(observation, self._state | {"moments": moments})


def restored(
    env: gym.Env, state: WrapperState, trained_on: spaces.Space, *, is_changed: bool
) -> gym.Env:
    """Returns `env` with an agent's state, frozen, and with its normalizer if `env` lacks that.

    `trained_on` is the agent's observation space. `is_changed` is as in `check_has_wrappers`.
    """
    needed = sum(layer.kind == OBSERVATIONS for layer in state.layers)
    present = StatefulWrappers(env).roles.count(OBSERVATIONS)
    if 0 < needed < present:
        raise EnvSetupError(
            "this environment has more normalizers of observations than the agent was trained "
            "under. The run's own --env-wrapper is added to it, so leave yours out."
        )
    if state.normalizer and present < needed:
        env = SavedNormalizer(env, state.normalizer, trained_on)
    found = StatefulWrappers(env)
    check_has_wrappers(state.layers, found.roles, is_changed=is_changed)
    found.load(state.layers, freeze=True)
    return env


def check_has_wrappers(layers: Layers, roles: tuple[str, ...], *, is_changed: bool) -> None:
    """Refuses an environment, whose wrappers have `roles`, that cannot take an agent's layers.

    If the user has chosen other wrappers, as `is_changed` says, only normalizers are required.
    """
    for (role, number), layer in _by_role(layers).items():
        is_required = layer.kind == OBSERVATIONS or (layer.kind == OWN and not is_changed)
        if is_required and roles.count(role) < number:
            raise EnvSetupError(
                f"the agent was trained under the wrapper {layer.name} and needs its saved state, "
                "but this environment has no such wrapper. Wrap it as in training."
            )


class CallersWrappers:
    """The wrappers with state in a caller's environment, which may be a vector of them."""

    def __init__(self, env: Any) -> None:
        core = core_of(env)
        if _any_process_has(core, "obs_rms") or _any_process_has(core, "load_state_dict"):
            raise EnvSetupError(
                f"the environments in this {type(core).__name__} have NormalizeObservation, whose "
                "state cannot be reached in their processes, or a wrapper with state_dict. Give "
                "the function that makes one environment instead, with vec_env='subproc'."
            )
        rows = vars(core).get("envs") if is_vector_env(env) else None
        around = StatefulWrappers(env)
        self._rows = [StatefulWrappers(env, row) for row in rows] if isinstance(rows, list) else []
        if all(row.roles == around.roles for row in self._rows):
            self._rows = [around]  # They are all around the whole vector, so one copy will do.
        self.roles = self._rows[0].roles

    def read(self, count: int) -> list[Layers]:
        """Returns the layers of `count` rows. A row with nothing of its own has none."""
        return [row.read() for row in self._rows] + [()] * (count - len(self._rows))

    def load(self, of_each_row: list[Layers], *, freeze: bool = False) -> None:
        for row, layers in zip(self._rows, of_each_row, strict=False):
            row.load(layers, freeze=freeze)

    def hand_over(self, state: WrapperState, *, freeze: bool) -> None:
        """Gives the wrappers an agent's state, so that their observations suit `predict`."""
        for row in self._rows:
            row.load(state.layers, freeze=freeze)
            row.switch_normalizer(is_on=state.normalizer is None)
            handed_over.update({x.wrapper: x.role for x in row.members if x.kind != RETURNS})

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Puts the wrappers' state back after the block, and lets any that it froze learn again."""
        before = [(row, row.read(), row.is_switched_off) for row in self._rows]
        members = [member for row in self._rows for member in row.members]
        learning = [(each.wrapper, switch) for each in members for switch in each.switches_on()]
        try:
            yield
        finally:
            for row, layers, was_off in before:
                row.load(layers)
                row.switch_normalizer(is_on=not was_off)
            for wrapper, switch in learning:
                setattr(wrapper, switch, True)


def _any_process_has(core: Any, attribute: str) -> bool:
    if isinstance(core, AsyncVectorEnv):
        return any(core.call("has_wrapper_attr", attribute))
    return is_sb3s(core, "SubprocVecEnv") and core.has_attr(attribute)


def restore_callers(env: Any, state: WrapperState) -> None:
    """Gives an agent's state to the caller's environment, and freezes it."""
    found = CallersWrappers(env)
    check_has_wrappers(tuple(state.needed_in_env()), found.roles, is_changed=False)
    found.hand_over(state, freeze=True)


def hand_back(env: Any, state: WrapperState, tell: Callable[[str], None]) -> None:
    """Leaves a vector environment, after training, giving the observations that `predict` takes."""
    CallersWrappers(env).hand_over(state, freeze=False)
    if state.normalizer:
        tell(
            f"The agent applies the statistics of {state.normalizer.name} by itself, so your "
            "environment now gives raw observations. Wrap it anew before another trainer uses it."
        )


def unscaled_rewards(env: Any, rewards: np.ndarray) -> np.ndarray:
    """Returns a vector environment's latest rewards as they were before its normalizers."""
    for wrapper, _ in layers_of(env):
        if "old_reward" in vars(wrapper):  # `VecNormalize`.
            rewards = np.array(wrapper.get_original_reward())
        elif isinstance(wrapper, wrappers.vector.NormalizeReward):
            rewards = rewards * np.sqrt(wrapper.return_rms.var + wrapper.epsilon)
    return rewards
