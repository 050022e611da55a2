"""Reads and writes a run's checkpoints, and rebuilds their models. docs/runs.md has the format."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_hooks

from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvFailure, EnvSetupError, one_line
from a2c.envs.wrapper_state import (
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
from a2c.networks.actor_critic import ActorCritic, build_model
from a2c.runs import torch_file
from a2c.runs.folder import RunFolder, copy_log, duplicate, open_atomically
from a2c.runs.result import read_result, remove_result
from a2c.runtime.terminal import log_info
from a2c.settings.config import SETTINGS, Config, is_own_class, saved_settings
from a2c.settings.files import read_settings

FROZEN_ENCODER = "coder."  # The names of a frozen encoder's weights begin with this.
# This leaves room for tensors that a network makes and does not save, such as a replaced head.
SPARE_BYTES = 2**27
MAX_WEIGHT = 1e9  # A larger weight is still finite, but the next update's loss is not.


@dataclass(frozen=True)
class Contents:
    """What is to be written to a checkpoint. An exported agent has no `training`."""

    config: Config
    spaces: EnvSpaces
    model: dict[str, Tensor]
    wrapper_state: WrapperState
    training: dict[str, Any] | None = None

    def to_plain(self) -> dict[str, Any]:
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
    training: dict[str, Any] | None  # It has the replay buffer only if that was asked for.
    update: int  # This and the count of steps are 0 for an exported agent.
    frames: int

    @classmethod
    def from_plain(cls, plain: Any, path: Path, size: int) -> "Checkpoint":
        if not (isinstance(plain, dict) and VERSION_KEY in plain):
            raise UsageError(f"{path} is not a checkpoint of this trainer.")
        with reading(path):
            plain = migrate_checkpoint(plain)
            settings, training = read_settings(plain["config"].items()), plain["training"]
            for name in settings:
                if not SETTINGS[name].saved:  # A stranger's file could choose where we write.
                    raise UsageError(f"a checkpoint may not set {name}.")
            return cls(
                path=path,
                size=size,
                settings=saved_settings(Config(**settings)),
                spaces=EnvSpaces.from_plain(plain["interface"]),
                model={str(name): tensor for name, tensor in plain["model"].items()},
                wrapper_state=WrapperState(layers_from_entry(plain["wrappers"])),
                training=training,
                update=int(training["progress"]["update"]) if training else 0,
                frames=int(training["progress"]["frames"]) if training else 0,
            )

    @property
    def contents(self) -> Contents:
        config = Config(**self.settings)
        return Contents(config, self.spaces, self.model, self.wrapper_state, self.training)

    @property
    def frozen_encoder(self) -> dict[str, Tensor]:
        return self.weights_of(FROZEN_ENCODER)

    def setting(self, name: str) -> Any:
        return self.settings[name]

    def weights_of(self, prefix: str) -> dict[str, Tensor]:
        names = [name for name in self.model if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.model[name] for name in names}


def write(path: Path, contents: Contents) -> None:
    with open_atomically(path) as file:
        torch_file.save(contents.to_plain(), file)


def encode(contents: Contents) -> memoryview:
    return torch_file.to_bytes(contents.to_plain())


def decode(content: memoryview, path: Path) -> Checkpoint:
    return Checkpoint.from_plain(torch_file.from_bytes(content, path), path, len(content))


def without_replay(training: dict[str, Any]) -> dict[str, Any]:
    collector = {name: value for name, value in training["collector"].items() if name != "replay"}
    return training | {"collector": collector}


def layers_to_entry(layers: Layers) -> list[dict[str, Any]]:
    return [layer._asdict() | {"state": torch_file.tagged(layer.state)} for layer in layers]


def layers_from_entry(entry: list[dict[str, Any]]) -> Layers:
    layers = []
    for plain in entry:
        layer = Layer(plain["kind"], str(plain["name"]), torch_file.untagged(plain["state"]))
        if layer.kind != OWN and not _is_valid_normalizer(layer.kind, layer.state):
            raise ValueError(f"the statistics of {layer.name} are malformed")
        layers.append(layer)
    return tuple(layers)


def _is_valid_normalizer(kind: str, state: dict[str, Any]) -> bool:
    for each in state["moments"].values():
        if each.keys() != {"mean", "var", "count"} or each["mean"].shape != each["var"].shape:
            return False
    if kind != OBSERVATIONS:
        return kind == RETURNS
    has_constants = state["epsilon"] >= 0 and state["clip"] > 0 and "is_last" in state
    return bool(has_constants and state["moments"])


# Reading


def read(run: Path) -> Checkpoint:
    """Reads a file, or a folder's agent: the closing evaluation's choice, or else the newest."""
    folder = RunFolder(run)
    chosen = read_chosen(folder) if run.is_dir() and not folder.is_export() else None
    return chosen[0] if chosen else read_newest(run)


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
    """Reads a file, or the newest intact save of a folder."""
    saved = _read_folder(RunFolder(run), with_replay) if run.is_dir() else _read(run, with_replay)
    if saved.model and len(saved.frozen_encoder) == len(saved.model):
        raise UsageError(f"{saved.path} holds an encoder and no agent. Give it to --encoder-from.")
    return saved


def read_encoder(run: Path) -> Checkpoint:
    saved = _read_folder(RunFolder(run)) if run.is_dir() else _read(run)
    if not saved.frozen_encoder:
        raise UsageError(f"{saved.path} holds no frozen encoder. Make one with pretrain-encoder.")
    return saved


def read_if_intact(file: Path, *, with_replay: bool = False) -> Checkpoint | None:
    try:
        return _read(file, with_replay) if file.is_file() else None
    except torch_file.DamagedFile:
        return None


def _read_folder(folder: RunFolder, with_replay: bool = False) -> Checkpoint:
    if folder.is_export():
        return _read(folder.exported)
    latest = read_if_intact(folder.latest, with_replay=with_replay)
    if latest:
        return latest
    saves = filter(None, map(read_if_intact, (folder.previous, folder.best)))
    newest = max(saves, key=lambda save: save.update, default=None) or read_if_intact(folder.agent)
    loose = sorted(folder.path.glob("*.pt"))
    if newest is None and loose and not folder.latest.exists():
        raise UsageError(f"there is no checkpoint at {folder.latest}. To use {loose[0]}, name it.")
    if newest is None:
        return _read(folder.latest)  # This raises, and says what is wrong with the file.
    fault = "damaged" if folder.latest.exists() else "missing"
    substitute = f"{newest.path.name}, from update {newest.update}"
    log_info(f"{folder.latest} is {fault}, so {substitute}, takes its place.")
    return _read(newest.path, with_replay)


def _read(path: Path, with_replay: bool = False) -> Checkpoint:
    def all_but_replay(plain: Any) -> Any:
        match plain:
            case {"training": {"collector": dict()} as training}:
                return plain | {"training": without_replay(training)}
        return plain

    if not path.is_file():
        raise UsageError(f"there is no checkpoint at {path}. Name a run folder or a .pt file.")
    plain, size = torch_file.load(path, keep=None if with_replay else all_but_replay)
    return Checkpoint.from_plain(plain, path.absolute(), size)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an error inside the block into a `UsageError` that names the file."""
    try:
        yield
    except (UsageError, EnvSetupError) as error:
        message = str(error).removeprefix(f"{path}: ")  # These blocks may be nested.
        raise UsageError(f"{path}: {message}") from None
    except Exception as error:
        if isinstance(error, EnvFailure | RunError) or is_out_of_memory(error):
            raise
        raise UsageError(f"{path} is incomplete or damaged ({one_line(error)}).") from error


def rebuild_model(config: Config, spaces: EnvSpaces, source: Checkpoint) -> ActorCritic:
    """Returns the model that `config` describes, with the weights of `source`.

    The settings may be a stranger's, so the model may not be much larger than the file. A layer
    registers its weights before it fills them, and so they are counted before they take up memory.
    """
    thread, bytes_left = threading.get_ident(), 2 * source.size + SPARE_BYTES

    def count(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        nonlocal bytes_left
        if tensor is None or nn.parameter.is_lazy(tensor) or threading.get_ident() != thread:
            return
        bytes_left -= tensor.numel() * tensor.element_size()
        if bytes_left < 0:
            raise UsageError("its settings describe a network far larger than the file holds.")

    with reading(source.path):
        try:
            with (
                torch_hooks.register_module_parameter_registration_hook(count),
                torch_hooks.register_module_buffer_registration_hook(count),
            ):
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


# Saving as a run trains


def measure_of(config: Config, *, has_eval_env: bool = False) -> dict[str, Any]:
    """Describes the score that chooses best.pt. Scores compare only if their measures are equal."""
    measure: dict[str, Any] = {"max_episode_length": config.max_episode_length}
    if config.eval_interval is None:
        return measure | {"score_window": config.score_window}
    options = {
        "eval_deterministic": config.eval_deterministic,
        "eval_env_kwargs": dict(config.eval_env_kwargs),
        "eval_env": has_eval_env,
    }
    in_use = {name: value for name, value in options.items() if value}
    return measure | {"eval_episodes": config.eval_episodes} | in_use


@dataclass
class Checkpointer:
    """Writes latest.pt, keeps the one before it, and writes best.pt when the score has improved."""

    folder: RunFolder
    config: Config
    spaces: EnvSpaces
    model: nn.Module
    wrapper_state: WrapperState
    measure: dict[str, Any]

    def __post_init__(self) -> None:
        self._best_score: float | None = None
        self._last_training: dict[str, Any] = {}  # The last save's, without the replay buffer.
        # The tensors that were non-finite by design, such as an attention mask, at the first save.
        self._non_finite: set[str] | None = None

    def save(self, training: dict[str, Any], score: float | None) -> None:
        """Saves the trainer's state `training`. Until a save has a `score`, the newest is best."""
        if self.folder.follow():
            log_info(
                f"The run folder was deleted, with its logs. Saving in {self.folder.path} now."
            )
            self.folder.write_config(self.config)
            self._best_score = None
        folder, is_first, is_best = self.folder, not self._last_training, self._beats_best(score)
        if is_best:
            self._best_score = score
        training = training | {"best_score": self._best_score, "best_measure": self.measure}
        self._last_training = without_replay(training)
        contents = self._contents(training)
        self._check_not_diverged(contents)
        try:
            if is_first:
                self.last_saved()  # This proves that the file will load.
            if is_best:
                write(folder.best, replace(contents, training=self._last_training))
            if folder.latest.exists():
                duplicate(folder.latest, folder.previous)
            write(folder.latest, contents)
        except UsageError as error:
            raise RunError(f"the checkpoint would not load, so it was not saved: {error}") from None

    def last_saved(self) -> Checkpoint:
        """Returns latest.pt without its replay buffer. Call it before the run trains further."""
        return decode(encode(self._contents(self._last_training)), self.folder.latest)

    def remove_result(self) -> None:
        remove_result(self.folder)

    def take_over_best(self) -> Checkpoint | None:
        """Makes the folder's best.pt the save to beat, for a run that continues there.

        If its score has another measure than this launch's, it is returned, and nothing replaces
        it until `rescore_best` has been called.
        """
        best = read_if_intact(self.folder.best)
        if best is None:
            self.folder.set_aside(self.folder.best)
            return None
        with reading(best.path):
            training = best.training or {}
            is_comparable = training["best_measure"] == self.measure
            self._best_score = training["best_score"] if is_comparable else math.inf
        return None if is_comparable else best

    def rescore_best(self, best: Checkpoint, score: float | None) -> None:
        """Records the score that best.pt has by this launch's measure."""
        # Without evaluations the score is of its training games, which may have had other rules.
        old_measure = measure_of(replace(best.contents.config, eval_interval=None))
        if self.config.eval_interval is None and old_measure != self.measure:
            self.folder.keep_copy(best.path, best.update)
        self._write_best(best, score)

    def offer_as_best(self, last: Checkpoint, score: float | None) -> None:
        """Call it after the closing evaluation, in which the earlier best.pt is to play too."""
        if score is not None and self.take_over_best() is None and self._beats_best(score):
            self._write_best(last, score)

    def _beats_best(self, score: float | None) -> bool:
        return self._best_score is None or (score is not None and score > self._best_score)

    def _write_best(self, best: Checkpoint, score: float | None) -> None:
        self._best_score = score
        training = without_replay(best.training or {})
        training |= {"best_score": score, "best_measure": self.measure}
        write(self.folder.best, replace(best.contents, training=training))

    def _contents(self, training: dict[str, Any]) -> Contents:
        weights = self.model.state_dict()
        return Contents(self.config, self.spaces, weights, self.wrapper_state, training)

    def _check_not_diverged(self, contents: Contents) -> None:
        state = {"model": contents.model, "training": contents.training}
        non_finite = set(torch_file.non_finite_tensors(state))
        if self._non_finite is None:
            self._non_finite = non_finite
        new = non_finite - self._non_finite
        if new:
            raise RunError(f"{min(new)} is non-finite, so it was not saved. Try a lower --lr.")
        trained = (weights for weights in self.model.parameters() if weights.requires_grad)
        if any(weights.numel() and weights.abs().max() > MAX_WEIGHT for weights in trained):
            raise RunError("the weights have diverged, so they were not saved. Try a lower --lr.")


def adopt_checkpoint(source: Checkpoint, folder: RunFolder, config: Config) -> None:
    """Makes `source` the folder's latest.pt, so that a kill from here on loses nothing.

    A run that goes on in a new folder takes along its logs, and the candidates for its agent.
    """
    if source.path.resolve() == folder.latest.resolve():
        return
    folder.set_aside(folder.latest)
    previous = read_if_intact(folder.previous)
    if previous and previous.update > source.update:
        folder.keep_copy(folder.previous, previous.update)
    origin = RunFolder.holding(source.path)
    if origin and origin.path.resolve() == folder.path.resolve():
        write(folder.latest, source.contents)  # This launch's settings may turn out not to work.
        return
    if origin:
        for old, new in ((origin.best, folder.best), (origin.agent, folder.agent)):
            saved = read_if_intact(old)
            if saved and saved.update <= source.update and not new.exists():
                duplicate(old.resolve(), new)
    write(folder.latest, replace(source.contents, config=config))
    if origin:
        for log in filter(Path.exists, origin.logs):
            copy_log(log, folder.path / log.name)
    folder.write_config(config)
