"""Writes and reads checkpoints, and rebuilds their models. docs/runs.md describes the format."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvFailure, EnvSetupError, one_line
from a2c.envs.wrapper_state.saved import (
    OBSERVATIONS,
    OWN,
    RETURNS,
    Layer,
    Layers,
    WrapperState,
    filled_in,
)
from a2c.errors import RunError, UsageError, is_out_of_memory
from a2c.migrations import FORMAT_VERSION, VERSION_KEY, migrate_checkpoint
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.factory import build_model
from a2c.runs import torch_file
from a2c.runs.atomic import open_atomically
from a2c.runs.folder import RunFolder
from a2c.runs.result import read_result
from a2c.runs.torch_file import DamagedFile
from a2c.runtime.terminal import log_info
from a2c.settings.config import SETTINGS, Config, is_own_class, saved_settings
from a2c.settings.files import read_settings

FROZEN_ENCODER = "coder."  # The names of a frozen encoder's weights begin with this.
# This leaves room for tensors that a network makes and does not save, such as a replaced head.
SPARE_BYTES = 2**27


@dataclass(frozen=True)
class Contents:
    """What is to be written to a checkpoint. An exported agent has no `training`."""

    config: Config
    spaces: EnvSpaces
    model: dict[str, Tensor]
    wrapper_state: WrapperState
    training: dict[str, Any] | None = None

    def to_plain(self) -> dict[str, Any]:
        """Returns the dict that the file holds."""
        return {
            VERSION_KEY: FORMAT_VERSION,
            "config": saved_settings(self.config),
            "interface": self.spaces.to_plain(),
            "model": self.model,
            "wrappers": layers_to_entry(self.wrapper_state.layers),
            "training": self.training,
        }


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that has been read, with its tensors on the CPU."""

    path: Path
    size: int  # The file's size in bytes, which limits what may be built from it.
    settings: dict[str, Any]
    spaces: EnvSpaces
    model: dict[str, Tensor]
    wrapper_state: WrapperState
    # This is None for an exported agent. It has the replay buffer only if that was asked for.
    training: dict[str, Any] | None

    @property
    def contents(self) -> Contents:
        """What `write` takes to write this checkpoint again."""
        config = Config(**self.settings)
        return Contents(config, self.spaces, self.model, self.wrapper_state, self.training)

    @property
    def frozen_encoder(self) -> dict[str, Tensor]:
        """The frozen encoder's weights. A file from pretrain-encoder holds no other weights."""
        return self.weights_of(FROZEN_ENCODER)

    @property
    def update(self) -> int:
        """The number of updates that the run had made, or 0 for an exported agent."""
        return self._progress("update")

    @property
    def frames(self) -> int:
        """The number of steps that the run had made, or 0 for an exported agent."""
        return self._progress("frames")

    def setting(self, name: str) -> Any:
        """Returns the value that the run had for a setting."""
        return self.settings[name]

    def weights_of(self, prefix: str) -> dict[str, Tensor]:
        """Returns the state of the part of the model whose names begin with `prefix`."""
        return {
            name.removeprefix(prefix): tensor
            for name, tensor in self.model.items()
            if name.startswith(prefix)
        }

    def _progress(self, name: str) -> int:
        with reading(self.path):
            return int(self.training["progress"][name]) if self.training else 0


# Writing


def write(path: Path, contents: Contents) -> None:
    """Writes a checkpoint file atomically, without holding its bytes in memory."""
    with open_atomically(path) as file:
        torch_file.save(contents.to_plain(), file)


def encode(contents: Contents) -> memoryview:
    """Returns the bytes of a checkpoint file."""
    return torch_file.to_bytes(contents.to_plain())


def without_replay(training: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's `training` entry without the replay buffer."""
    collector = {name: value for name, value in training["collector"].items() if name != "replay"}
    return training | {"collector": collector}


# Reading


def read(run: Path) -> Checkpoint:
    """Reads one checkpoint file, or the agent of a run folder.

    A run's agent is the one that its closing evaluation chose, or else its newest weights.
    """
    folder = RunFolder(run)
    if not run.is_dir() or folder.is_export():
        return read_newest(run)
    chosen = read_chosen(folder)
    if chosen:
        agent, _ = chosen
        return agent
    newest = read_newest(run)
    _warn_if_collapsed(newest, folder)
    return newest


def read_chosen(folder: RunFolder) -> tuple[Checkpoint, dict[str, Any]] | None:
    """Returns the agent that a closing evaluation chose and its result.json, if they agree."""
    result = read_result(folder)
    if not result:
        return None
    agent = read_if_intact(folder.agent)
    if agent and agent.frames == result["frames"]:
        return agent, result
    log_info(f"{folder.agent} is missing or damaged, so result.json no longer counts.")
    return None


def read_newest(run: Path, *, with_replay: bool = False) -> Checkpoint:
    """Reads one checkpoint file, or the newest state of a run folder."""
    saved = _read_file_or_folder(run, with_replay)
    if saved.model and len(saved.frozen_encoder) == len(saved.model):
        raise UsageError(f"{saved.path} holds an encoder and no agent. Give it to --encoder-from.")
    return saved


def read_encoder(file: Path) -> Checkpoint:
    """Reads a checkpoint that holds a frozen encoder."""
    saved = _read_file_or_folder(file)
    if not saved.frozen_encoder:
        raise UsageError(f"{saved.path} holds no frozen encoder. Make one with pretrain-encoder.")
    return saved


def read_if_intact(file: Path, *, with_replay: bool = False) -> Checkpoint | None:
    """Reads one checkpoint file, or returns None if it is missing or damaged."""
    try:
        return _read_file(file, with_replay) if file.is_file() else None
    except DamagedFile:
        return None


def decode(content: memoryview, path: Path) -> Checkpoint:
    """Reads the bytes that are meant for `path`, and raises `UsageError` if they do not load."""
    return _from_plain(torch_file.from_bytes(content, path), path, len(content))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an error inside the block into a `UsageError` that names the file."""
    try:
        yield
    except (UsageError, EnvSetupError) as error:
        message = str(error).removeprefix(f"{path}: ")  # These blocks may be nested.
        raise UsageError(f"{path}: {message}") from None
    except (EnvFailure, RunError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UsageError(f"{path} is incomplete or damaged ({one_line(error)}).") from error


def _read_file_or_folder(run: Path, with_replay: bool = False) -> Checkpoint:
    if not run.is_dir():
        return _read_file(run, with_replay)
    folder = RunFolder(run)
    if folder.is_export():
        return _read_file(folder.exported)
    latest = read_if_intact(folder.latest, with_replay=with_replay)
    return latest or _read_in_place_of_latest(folder, with_replay)


def _read_in_place_of_latest(folder: RunFolder, with_replay: bool) -> Checkpoint:
    """Reads the newest intact checkpoint of a folder whose latest.pt is missing or damaged."""
    downloaded = [folder.path / file.name for file in folder.checkpoints]
    saves = map(read_if_intact, [folder.previous, folder.best, *downloaded])
    newest = max(filter(None, saves), key=lambda save: save.update, default=None)
    newest = newest or read_if_intact(folder.agent)
    if newest is None:
        loose = folder.loose_checkpoints()
        if loose and not folder.latest.exists():
            raise UsageError(
                f"there is no checkpoint at {folder.latest}. To use {loose[0]}, name that file."
            )
        return _read_file(folder.latest)  # This raises, and says what is wrong with the file.
    fault = "damaged" if folder.latest.exists() else "missing"
    log_info(
        f"{folder.latest} is {fault}, so {newest.path.name}, from update {newest.update}, takes "
        "its place."
    )
    return _read_file(newest.path, with_replay) if with_replay else newest


def _read_file(path: Path, with_replay: bool = False) -> Checkpoint:
    if not path.is_file():
        raise UsageError(f"there is no checkpoint at {path}. Name a run folder or a .pt file.")
    plain, size = torch_file.load(path, keep=None if with_replay else _all_but_replay)
    return _from_plain(plain, path.absolute(), size)


def _all_but_replay(plain: Any) -> Any:
    match plain:
        case {"training": {"collector": dict()} as training}:
            return plain | {"training": without_replay(training)}
    return plain


def _from_plain(plain: Any, path: Path, size: int) -> Checkpoint:
    if not (isinstance(plain, dict) and VERSION_KEY in plain):
        raise UsageError(f"{path} is not a checkpoint of this trainer: it has no {VERSION_KEY}.")
    with reading(path):
        plain = migrate_checkpoint(plain)
        settings = read_settings(plain["config"].items())
        for name in settings:
            if not SETTINGS[name].saved:  # Otherwise a stranger's file could choose where we write.
                raise UsageError(f"a checkpoint may not set {name}.")
        return Checkpoint(
            path=path,
            size=size,
            settings=saved_settings(Config(**settings)),
            spaces=EnvSpaces.from_plain(plain["interface"]),
            model={str(name): tensor for name, tensor in plain["model"].items()},
            wrapper_state=WrapperState(layers_from_entry(plain["wrappers"])),
            training=plain["training"],
        )


def _warn_if_collapsed(newest: Checkpoint, folder: RunFolder) -> None:
    """Points to best.pt if it logged a far better score than the newest weights did.

    Logged scores lag behind the weights, so they are only a hint and cannot choose the agent.
    """
    with suppress(LookupError, TypeError, ValueError):
        training = newest.training or {}
        best = training["best_score"]
        last = fmean(game["score"] for game in training["scoreboard"]["window"])
        if best - last > abs(best) / 2 and folder.best.exists():
            log_info(
                f"No closing evaluation has chosen this run's agent, so it is {newest.path.name}, "
                f"which logged {last:.4g} where best.pt has {best:.4g}. Name {folder.best} to use "
                "that, or let --resume finish the run, which plays both."
            )


# Rebuilding the model


def rebuild_model(config: Config, spaces: EnvSpaces, source: Checkpoint) -> ActorCritic:
    """Returns the model that `config` describes, with the weights of `source`.

    The settings may be a stranger's, so the model may not be much larger than the file.
    """
    with reading(source.path):
        try:
            with _limit_on_tensors(2 * source.size + SPARE_BYTES):
                model = build_model(config, spaces)
        except UsageError as error:
            if not isinstance(error.__cause__, EnvSetupError):
                raise
            raise UsageError(
                f"{error} If the class has moved, name it with --network module:Class, or from "
                "Python with network=Class."
            ) from error
        load_state(model, source.model, config)
    return model


def load_state(module: nn.Module, weights: dict[str, Tensor], config: Config) -> None:
    """Loads `weights` into a model or a part of it, and explains a misfit of a user's network."""
    try:
        module.load_state_dict(filled_in(weights, module.state_dict))
    except RuntimeError as error:
        if not is_own_class(config.network):
            raise
        raise UsageError(
            f"its weights do not fit the network {config.network}. Use the class and the "
            f"--network-kwargs that it was trained with. ({one_line(error)[:400]})"
        ) from error


@contextmanager
def _limit_on_tensors(max_bytes: int) -> Iterator[None]:
    """Raises `UsageError` once this thread's new parameters and buffers exceed `max_bytes`.

    A layer registers its weights before it fills them, and so before they take up memory.
    """
    thread = threading.get_ident()
    total = 0

    def count(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        nonlocal total
        if tensor is None or nn.parameter.is_lazy(tensor) or threading.get_ident() != thread:
            return
        total += tensor.numel() * tensor.element_size()
        if total > max_bytes:
            raise UsageError("its settings describe a network far larger than the file holds.")

    with (
        register_module_parameter_registration_hook(count),
        register_module_buffer_registration_hook(count),
    ):
        yield


# The wrappers' state


def layers_to_entry(layers: Layers) -> list[dict[str, Any]]:
    """Returns a dict of tensors and plain data for each wrapper. A checkpoint holds no arrays."""
    return [
        {"kind": layer.kind, "name": layer.name, "state": _tagged(layer.state)} for layer in layers
    ]


def layers_from_entry(entry: list[dict[str, Any]]) -> Layers:
    """Undoes `layers_to_entry`, and raises if the entry is malformed."""
    layers = []
    for plain in entry:
        layer = Layer(plain["kind"], str(plain["name"]), _untagged(plain["state"]))
        if layer.kind != OWN and not _is_valid_normalizer(layer):
            raise ValueError(f"the statistics of {layer.name} are malformed")
        layers.append(layer)
    return tuple(layers)


def _is_valid_normalizer(layer: Layer) -> bool:
    state = layer.state
    for moments in state["moments"].values():
        if moments.keys() != {"mean", "var", "count"}:
            return False
        if moments["mean"].shape != moments["var"].shape:
            return False
    if layer.kind != OBSERVATIONS:
        return layer.kind == RETURNS
    has_constants = state["epsilon"] >= 0 and state["clip"] > 0 and "is_last" in state
    return bool(has_constants and state["moments"])


def _tagged(value: Any) -> Any:
    """Turns each tuple, set, array and NumPy number into a pair, of its type and its contents."""
    if isinstance(value, np.ndarray | np.generic):
        tag = "array" if isinstance(value, np.ndarray) else "number"
        return tag, torch.from_numpy(np.array(value, order="C"))
    if isinstance(value, tuple | set | bytes):
        return type(value).__name__, tuple(map(_tagged, value))
    if isinstance(value, torch.Tensor):
        # The check for non-finite weights skips pairs, so this tensor may hold infinities.
        return "tensor", value
    if isinstance(value, dict):
        return {_tagged(_as_key(key)): _tagged(item) for key, item in value.items()}
    return list(map(_tagged, value)) if isinstance(value, list) else value


def _as_key(key: Any) -> Any:
    """Turns the NumPy numbers in a key into Python's, which find the same entry of a dict."""
    if isinstance(key, tuple):
        return tuple(map(_as_key, key))
    return key.item() if isinstance(key, np.generic) else key


def _untagged(value: Any) -> Any:
    match value:
        case list():
            return list(map(_untagged, value))
        case dict():
            return {_untagged(key): _untagged(item) for key, item in value.items()}
        case ("array", tensor):
            return tensor.numpy()
        case ("number", tensor):
            return tensor.numpy()[()]
        case ("tensor", tensor):
            return tensor
        case (container, items):
            return {"tuple": tuple, "set": set, "bytes": bytes}[container](map(_untagged, items))
    return value
