"""Presents the vector environments of Gymnasium, Stable-Baselines3 and SuperSuit in one form.

That form is Gymnasium's: a step gives five values, and `info` holds a column for each key, in
which `info["_key"]` says which rows have it. `ExternalVecEnv` does the rest.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from ..actions import ActionMapper
from ..env_spaces import EnvSpaces
from ..errors import EnvSetupError
from ..masks import MASK, MaskFlattener
from ..nesting import map_leaves
from ..observations import ObsPreprocessor
from ..wrappers import core_of, inner_attribute, is_sb3s, layers_of

SB3_FINAL = "terminal_observation"
# The arguments of ale-py's vector environment that hide the score, with their defaults.
HIDE_THE_SCORE = {"reward_clipping": True, "episodic_life": False, "life_loss_info": False}


class Conversions:
    """Converts between a NumPy vector environment's batches and the trainer's arrays."""

    def __init__(self, spaces: EnvSpaces, action_scale: str) -> None:
        self.preprocessor = ObsPreprocessor(spaces.observation_space, spaces.frame_size)
        self.mapper = ActionMapper(spaces.action_space, action_scale)
        self.flattener = MaskFlattener(spaces.action_space)

    def as_array(self, array: np.ndarray) -> Any:
        """Returns a NumPy array as the kind of array that the environment speaks."""
        return array

    def constant(self, array: Any) -> Any:
        """Does the same for an array that never changes."""
        return array

    def actions(self, rows: Any) -> Any:
        """Returns the environment's actions for the policy's rows [N, width]."""
        return self.mapper.to_env_batch(rows)

    def write_observations(self, batch: Any, out: Any, rows: np.ndarray | None = None) -> None:
        """Preprocesses these `rows` of a batch, or all, into the same rows of `out`."""
        is_stacked = isinstance(batch, dict) or getattr(batch, "dtype", object) != np.dtype(object)
        if rows is None and is_stacked and not self.preprocessor.format.is_image:
            members, is_batch = self.preprocessor.preprocess_batch(batch) or ((), False)
            if is_batch and len(members) == len(out):
                out[:] = members
                return
        for row in range(len(out)) if rows is None else rows.tolist():
            out[row] = self.preprocessor.preprocess(member_of(batch, row))

    def masks(self, masks: Any, count: int) -> Any:
        """Returns the bools [count, sum(nvec)] of masks in any form."""
        return self.flattener.batch(masks, count)


def member_of(batch: Any, row: int) -> Any:
    """Returns one environment's observation, from a list of them or from nested arrays."""
    return batch[row] if type(batch) is np.ndarray else map_leaves(lambda x: x[row], batch)


class Adapter:
    """Steps a Gymnasium `VectorEnv`. The subclasses translate other conventions into its own."""

    conversions: ClassVar[type[Conversions]] = Conversions
    has_rows_with_monitors = False

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = inner_attribute(env, "single_observation_space")
        self.action_space = inner_attribute(env, "single_action_space")
        self.mode = autoreset_mode(env) or AutoresetMode.NEXT_STEP
        self._rows_have_masks = each_has(env, "action_masks")
        self.has_rows_with_monitors = rows_monitor(env) is not None

    def traits(self, first: tuple[Any, Any]) -> dict[str, Any]:
        """Returns any further fields of `EnvSpaces`, given the result of a reset."""
        return {}

    def seed(self, seed: int) -> None:
        """Seeds any generators that `running` installs."""

    def running(self) -> AbstractContextManager[None]:
        """Returns the block inside which the environment is called."""
        return nullcontext()

    def reset(self, seed: int) -> tuple[Any, Any]:
        """Resets all rows, and returns their observations and their info."""
        result: tuple[Any, Any] = self.env.reset(seed=seed)
        return result

    def reset_rows(self, ended: np.ndarray) -> tuple[Any, Any]:
        """Resets some rows, for the autoreset mode DISABLED."""
        result: tuple[Any, Any] = self.env.reset(options={"reset_mask": ended})
        return result

    def step(self, rows: Any, convert: Conversions) -> tuple[Any, Any, Any, Any, Any]:
        """Plays the policy's rows, and returns Gymnasium's five values."""
        result: tuple[Any, Any, Any, Any, Any] = self.env.step(convert.actions(rows))
        return result

    def final_observations(self, info: Any) -> Any:
        """Returns a batch that holds the ended episodes' last observations, if `info` has one."""
        return info.get("final_obs") if self.mode == AutoresetMode.SAME_STEP else None

    def final_info(self, info: Any, rows: np.ndarray) -> Mapping[str, Any]:
        """Returns the columns that describe the episodes which have ended in `rows`."""
        if self.mode != AutoresetMode.SAME_STEP or "final_info" not in info:
            return dict(info)
        # The other keys come from the reset, except the record of a monitor around the vector.
        record = {"episode": info["episode"]} if "episode" in info else {}
        return record | dict(info["final_info"])

    def waiting_rows(self, waited: np.ndarray, ended: np.ndarray, info: Any) -> np.ndarray:
        """Returns the rows whose next step will only reset them."""
        return ended if self.mode == AutoresetMode.NEXT_STEP else waited

    def masks(self, info: Any) -> Any:
        """Returns the action masks that go with the latest observations, or None."""
        masks = info.get(MASK)
        if masks is None and self._rows_have_masks:
            return list(core_of(self.env).call("action_masks"))
        return masks

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method of each row's environment, or once if the vector is one object."""
        core = core_of(self.env)
        if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
            if not each_has(core, name):  # Asking would close an AsyncVectorEnv.
                raise AttributeError(f"the environments have no method {name!r}")
            return list(core.call(name, *args, **kwargs))
        found = getattr(self.env if hasattr(self.env, name) else core, name)
        return [found(*args, **kwargs) if callable(found) else found]


class Sb3Adapter(Adapter):
    """SB3 gives a list of infos, and does not tell a time limit apart in its `dones`."""

    def __init__(self, env: Any) -> None:
        self.env, self.mode = env, AutoresetMode.SAME_STEP
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._rows_have_masks = env.has_attr("action_masks")
        self.has_rows_with_monitors = each_has(env, "get_episode_rewards")  # SB3's own Monitor.

    def reset(self, seed: int) -> tuple[Any, Any]:
        self.env.seed(seed)
        return self.env.reset(), [{}] * self.env.num_envs

    def step(self, rows: Any, convert: Conversions) -> tuple[Any, Any, Any, Any, Any]:
        if convert.mapper.format.paths:  # SB3 indexes nested actions by environment.
            actions = convert.mapper.to_envs(rows)
        else:
            actions = convert.actions(rows)
        observations, rewards, ended, infos = self.env.step(actions)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos])
        return observations, rewards, ended & ~truncated, truncated, infos

    def final_observations(self, info: Any) -> Any:
        return [each.get(SB3_FINAL) for each in info]

    def final_info(self, info: Any, rows: np.ndarray) -> Mapping[str, Any]:
        # For SB3, a monitored game goes on until its monitor gives a record.
        return {"lives": np.ones(len(info))} | as_columns(info, rows)

    def masks(self, info: Any) -> Any:
        pairs = zip(info, self.env.unwrapped.reset_infos, strict=True)
        latest = [step if step and SB3_FINAL not in step else reset for step, reset in pairs]
        if all(MASK in each for each in latest):
            return [each[MASK] for each in latest]
        return self.env.env_method("action_masks") if self._rows_have_masks else None

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        if not self.env.has_attr(name):  # Asking would kill the workers of a SubprocVecEnv.
            raise AttributeError(f"the environments have no method {name!r}")
        return list(self.env.env_method(name, *args, **kwargs))


class SuperSuitAdapter(Adapter):
    """Each row of SuperSuit's vector is one agent of a PettingZoo game.

    Its spaces are those of one row, and its infos are a list. It resets when the game ends, so an
    agent that leaves earlier waits for the others.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.mode = env, AutoresetMode.NEXT_STEP
        self.observation_space, self.action_space = env.observation_space, env.action_space
        # SuperSuit's own VecEnvWrapper, which takes no seed and does not tell a time limit apart.
        self._bridge, self._inner = None, env
        for wrapper, inner in layers_of(env):
            if is_sb3s(wrapper, "VecEnvWrapper"):
                self._bridge, self._inner = wrapper, inner

    def reset(self, seed: int) -> tuple[Any, Any]:
        observations, infos = self._reset_inner(seed)
        if self._bridge is not None:
            with self._bridged_to(reset=lambda: (observations, infos)):
                observations = self.env.reset()
        return observations, infos

    def step(self, rows: Any, convert: Conversions) -> tuple[Any, Any, Any, Any, Any]:
        if self._bridge is None:
            result = super().step(rows, convert)
            self._observations = result[0]
            return result
        inner_results = []

        def step_wait() -> Any:
            inner_results.append(self._inner.step_wait())
            return inner_results[-1]

        with self._bridged_to(step_async=self._inner.step_async, step_wait=step_wait):
            self._observations, rewards, _, infos = self.env.step(convert.actions(rows))
        _, _, terminated, truncated, _ = inner_results[-1]
        return self._observations, rewards, terminated, truncated, infos

    def final_observations(self, info: Any) -> Any:
        shown = self._observations
        return [each.get(SB3_FINAL, member_of(shown, row)) for row, each in enumerate(info)]

    def final_info(self, info: Any, rows: np.ndarray) -> Mapping[str, Any]:
        return as_columns(info, rows)

    def waiting_rows(self, waited: np.ndarray, ended: np.ndarray, info: Any) -> np.ndarray:
        was_reset = np.array([SB3_FINAL in each for each in info])
        return np.asarray((waited | ended) & ~was_reset)

    def masks(self, info: Any) -> Any:
        """An agent without a mask, such as one that has left its game, may do anything."""
        masks = [each.get(MASK) for each in info]
        return masks if any(mask is not None for mask in masks) else None

    def _reset_inner(self, seed: int) -> tuple[Any, list[dict[str, Any]]]:
        first_rows = getattr(self._inner.unwrapped, "idx_starts", None)  # Of each process.
        if first_rows is None:
            observations, infos = self._inner.reset(seed=seed)
            if not isinstance(infos, list):
                raise EnvSetupError(
                    f"{type(self._inner).__name__} needs single_observation_space and "
                    "single_action_space, which are those of one environment."
                )
            return observations, infos
        observations, of_processes = self._inner.reset(seed=_SpreadSeed(seed))
        # Each process gives (row, info) for those of its own rows whose info is not empty.
        infos = [{} for _ in range(self.env.num_envs)]
        for first, pairs in zip(first_rows, of_processes, strict=False):
            for row, info in pairs:
                infos[first + row] = info
        return observations, infos

    @contextmanager
    def _bridged_to(self, **methods: Callable[..., Any]) -> Iterator[None]:
        """Has the bridge call these in place of the inner environment's methods."""
        assert self._bridge is not None
        self._bridge.venv = SimpleNamespace(**methods)
        try:
            yield
        finally:
            self._bridge.venv = self._inner


class _SpreadSeed(int):
    """SuperSuit gives game j of process i the seed + i + j, so that games would be played twice."""

    def __add__(self, process: int) -> int:
        return int(self) + process * 2**16


def adapter_for(env: Any) -> Adapter:
    """Returns the adapter for a vector environment that speaks NumPy."""
    core = core_of(env)
    if isinstance(core, VectorEnv) and not hasattr(core, "single_observation_space"):
        return SuperSuitAdapter(env)
    if is_sb3s(env, "VecEnv"):
        return Sb3Adapter(env)
    if isinstance(env, VectorEnv):
        return Adapter(without_conversions(env))
    raise EnvSetupError(
        f"{type(env).__name__} has num_envs, but is no vector environment of Gymnasium or "
        "Stable-Baselines3. As a simulator it needs single_observation_space, single_action_space "
        "and a reset that gives torch tensors. Leave out any other trainer's wrapper."
    )


def as_columns(infos: Sequence[Mapping[str, Any]], rows: np.ndarray) -> dict[str, Any]:
    """Turns these rows of a list of infos into Gymnasium's columns."""
    columns: dict[str, Any] = {}
    for key in {key: None for row in rows for key in infos[row]}:
        is_given = np.array([key in info for info in infos])
        columns[key], columns[f"_{key}"] = [info.get(key, 0) for info in infos], is_given
    if "episode" in columns:
        records = [each if isinstance(each, Mapping) else {} for each in columns["episode"]]
        columns["episode"] = {key: [each.get(key, 0) for each in records] for key in "rl"}
    return columns


def autoreset_mode(env: Any) -> AutoresetMode | None:
    """Returns the mode that a vector environment declares, if it declares one."""
    metadata, core = getattr(env, "metadata", {}), core_of(env)
    mode = metadata.get("autoreset_mode")
    if metadata is getattr(core, "metadata", None):  # No wrapper has declared another mode.
        # Gymnasium 1.1 and ale-py write the mode into a dict that all their instances share.
        mode = getattr(core, "autoreset_mode", mode)
    return None if mode is None else AutoresetMode(mode)


def without_conversions(env: Any) -> Any:
    """Takes off the outermost wrappers that change only the form of a step, and are in our way."""
    while isinstance(env, DictInfoToList) or _cannot_convert(env):
        env = env.env
    if any(isinstance(wrapper, DictInfoToList) for wrapper, _ in layers_of(env)):
        raise EnvSetupError("DictInfoToList must be the outermost wrapper, or be left out.")
    return env


def _cannot_convert(env: Any) -> bool:
    """`NumpyToTorch` raises at the array of objects in which these give final observations."""
    return (
        type(env).__module__ == "gymnasium.wrappers.vector.numpy_to_torch"
        and isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        and autoreset_mode(env) == AutoresetMode.SAME_STEP
    )


def each_has(env: Any, attribute: str) -> bool:
    """Returns whether `env` is a vector of single environments that all have `attribute`."""
    core = core_of(env)
    if isinstance(core, SyncVectorEnv | AsyncVectorEnv):
        return all(core.call("has_wrapper_attr", attribute))
    return is_sb3s(core, "VecEnv") and core.has_attr(attribute)


def rows_monitor(env: Any) -> str | None:
    """Returns the attribute in which each row's monitor counts its game, if all rows have one."""
    if each_has(env, "return_queue"):  # Gymnasium's RecordEpisodeStatistics.
        return "episode_returns"
    return "rewards" if each_has(env, "get_episode_rewards") else None  # SB3's Monitor.


def _vectors_monitor(env: Any) -> Any:
    for layer, _ in layers_of(env):
        if isinstance(layer, RecordEpisodeStatistics) or is_sb3s(layer, "VecMonitor"):
            return layer
    return None


def is_monitored(env: Any) -> bool:
    """Returns whether a monitor lies around a vector environment, or in each of its rows."""
    return _vectors_monitor(env) is not None or rows_monitor(env) is not None


def monitored_scores_so_far(env: Any) -> np.ndarray:
    """Returns what the monitors have counted in the games that are under way."""
    attribute, core = rows_monitor(env), core_of(env)
    if attribute is None:
        return np.array(_vectors_monitor(env).episode_returns, float)
    return np.array([np.sum(counted) for counted in core.get_attr(attribute)], float)


def check_shows_scores(env: Any) -> None:
    """Refuses ale-py's own vector environment unless its rewards are known to be the score."""
    ale = core_of(env)
    if not isinstance(ale, AtariVectorEnv):
        return
    if ale.batch_size != ale.num_envs:
        raise EnvSetupError("AtariVectorEnv must step all its games together. Drop batch_size.")
    arguments = ale.spec.kwargs if ale.spec else {}  # Only `make_vec` keeps them.
    hiding = [name for name, default in HIDE_THE_SCORE.items() if arguments.get(name, default)]
    if hiding:
        raise EnvSetupError(
            f"this AtariVectorEnv {'has' if ale.spec else 'may have'} {' and '.join(hiding)} on, "
            "which hides the score. Make it with gymnasium.make_vec(id, num_envs, "
            "reward_clipping=False), without episodic_life or life_loss_info, and set "
            "clip_rewards=True to learn from clipped rewards. Or give env_name in place of env, "
            "which has both and logs the game's score."
        )
