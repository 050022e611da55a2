"""The checkpoint format, which docs/runs.md describes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvFailure, EnvSetupError, one_line
from a2c.envs.wrapper_state.saved import WrapperState
from a2c.errors import RunError, UsageError, is_out_of_memory
from a2c.migrations import FORMAT_VERSION, VERSION_KEY, migrate_checkpoint
from a2c.runs import torch_file
from a2c.runs.atomic import open_atomically
from a2c.runs.folder import RunFolder
from a2c.runs.result import read_result
from a2c.runs.torch_file import DamagedFile
from a2c.runs.wrapper_entries import layers_from_entry, layers_to_entry
from a2c.runtime.terminal import log_info
from a2c.settings.config import SETTINGS, Config, saved_settings
from a2c.settings.files import read_settings

FROZEN_ENCODER = "coder."


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file, on the CPU."""

    path: Path
    size: int  # Of the file, in bytes. Nothing that is built from it needs to be much larger.
    settings: dict[str, Any]
    spaces: EnvSpaces
    model: dict[str, Tensor]
    wrapper_state: WrapperState  # What its environments' wrappers had learnt by then.
    # An exported agent has none. It has the replay buffer only if that was asked for.
    training: dict[str, Any] | None

    def weights_of(self, prefix: str) -> dict[str, Tensor]:
        """Returns the state of the part of the model whose names begin with `prefix`."""
        return {k.removeprefix(prefix): v for k, v in self.model.items() if k.startswith(prefix)}

    @property
    def frozen_encoder(self) -> dict[str, Tensor]:
        """The frozen encoder's weights. A file from pretrain-encoder holds no others."""
        return self.weights_of(FROZEN_ENCODER)

    @property
    def update(self) -> int:
        """The number of updates that the run had made, or 0 for an exported agent."""
        with reading(self.path):
            return int(self.training["progress"]["update"]) if self.training else 0

    @property
    def frames(self) -> int:
        """The number of steps that the run had made, or 0 for an exported agent."""
        with reading(self.path):
            return int(self.training["progress"]["frames"]) if self.training else 0

    def setting(self, name: str) -> Any:
        """Returns the value that the run had for a setting."""
        return self.settings[name]


def encode(
    config: Config,
    spaces: EnvSpaces,
    model: dict[str, Tensor],
    wrapper_state: WrapperState,
    training: dict[str, Any] | None,
) -> memoryview:
    """Returns the bytes of a checkpoint file."""
    return torch_file.to_bytes(_contents(config, spaces, model, wrapper_state, training))


def write(
    path: Path,
    config: Config,
    spaces: EnvSpaces,
    model: dict[str, Tensor],
    wrapper_state: WrapperState,
    training: dict[str, Any] | None,
) -> None:
    """Writes a checkpoint file, whole or not at all, without holding its bytes in memory."""
    with open_atomically(path) as file:
        torch_file.save(_contents(config, spaces, model, wrapper_state, training), file)


def without_replay(training: dict[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's `training` entry without the replay buffer."""
    collector = {name: value for name, value in training["collector"].items() if name != "replay"}
    return training | {"collector": collector}


def _contents(
    config: Config,
    spaces: EnvSpaces,
    model: dict[str, Tensor],
    wrapper_state: WrapperState,
    training: dict[str, Any] | None,
) -> dict[str, Any]:
    return {
        VERSION_KEY: FORMAT_VERSION,
        "config": saved_settings(config),
        "interface": spaces.to_plain(),
        "model": model,
        "wrappers": layers_to_entry(wrapper_state.layers),
        "training": training,
    }


def decode(content: memoryview, path: Path) -> Checkpoint:
    """Reads the bytes that are meant for `path`, and raises `UsageError` if they do not load."""
    return _decode(torch_file.from_bytes(content, path), path, len(content))


def read(run: Path) -> Checkpoint:
    """Reads one checkpoint file, or the agent of a run folder.

    That is the one which its closing evaluation chose, or else its newest weights.
    """
    if not run.is_dir():
        return read_newest(run)
    if (folder := RunFolder(run)).is_export():
        return read_newest(run)
    if chosen := read_chosen(folder):
        return chosen[0]
    _warn_if_collapsed(saved := read_newest(run), folder)
    return saved


def read_chosen(folder: RunFolder) -> tuple[Checkpoint, dict[str, Any]] | None:
    """Returns the agent that a closing evaluation chose, with its result.json, if both hold."""
    if result := read_result(folder):
        if (agent := read_if_intact(folder.agent)) and agent.frames == result["frames"]:
            return agent, result
        log_info(f"{folder.agent} is missing or damaged, so result.json no longer counts.")
    return None


def read_newest(run: Path, *, with_replay: bool = False) -> Checkpoint:
    """Reads one checkpoint file, or the newest state of a run folder."""
    saved = _read_run(run, with_replay)
    if saved.model and len(saved.frozen_encoder) == len(saved.model):
        raise UsageError(f"{saved.path} holds an encoder and no agent. Give it to --encoder-from.")
    return saved


def read_encoder(file: Path) -> Checkpoint:
    """Reads a checkpoint that holds a frozen encoder."""
    saved = _read_run(file)
    if not saved.frozen_encoder:
        raise UsageError(f"{saved.path} holds no frozen encoder. Make one with pretrain-encoder.")
    return saved


def read_if_intact(file: Path) -> Checkpoint | None:
    """Reads one checkpoint file, or returns None if it is missing or damaged."""
    with suppress(DamagedFile):
        return _read_file(file) if file.is_file() else None
    return None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns an error inside the block into a `UsageError` that names the file."""
    try:
        yield
    except (UsageError, EnvSetupError) as error:
        raise UsageError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None
    except (EnvFailure, RunError):
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise UsageError(f"{path} is incomplete or damaged ({one_line(error)}).") from error


def _warn_if_collapsed(saved: Checkpoint, folder: RunFolder) -> None:
    """Logged scores cannot choose an agent, since they lag behind the weights. They can hint."""
    with suppress(LookupError, TypeError, ValueError):
        training = saved.training or {}
        best = training["best_score"]
        last = fmean(game["score"] for game in training["scoreboard"]["window"])
        if best - last > abs(best) / 2 and folder.best.exists():
            log_info(
                f"No closing evaluation has chosen this run's agent, so it is {saved.path.name}, "
                f"which logged {last:.4g} where best.pt has {best:.4g}. Name {folder.best} to use "
                "that, or let --resume finish the run, which plays both."
            )


def _read_run(run: Path, with_replay: bool = False) -> Checkpoint:
    """For a folder whose latest.pt is missing or damaged, this reads the newest intact one."""
    if not run.is_dir():
        return _read_file(run, with_replay)
    if (folder := RunFolder(run)).is_export():
        return _read_file(folder.exported)
    with suppress(DamagedFile):
        if folder.latest.is_file():
            return _read_file(folder.latest, with_replay)
    beside_config = [folder.path / file.name for file in folder.checkpoints]
    files = folder.previous, folder.best, *beside_config
    others = list(filter(None, map(read_if_intact, files)))
    if not others and (agent := read_if_intact(folder.agent)):
        others = [agent]
    if not others:
        if not folder.latest.exists() and (loose := folder.loose_checkpoints()):
            raise UsageError(
                f"there is no checkpoint at {folder.latest}. To use {loose[0]}, name that file."
            )
        return _read_file(folder.latest)  # This raises, and says what is wrong with it.
    newest = max(others, key=lambda each: each.update)
    log_info(
        f"{folder.latest} is {'damaged' if folder.latest.exists() else 'missing'}, so "
        f"{newest.path.name}, from update {newest.update}, takes its place."
    )
    return _read_file(newest.path, with_replay) if with_replay else newest


def _read_file(path: Path, with_replay: bool = False) -> Checkpoint:
    if not path.is_file():
        raise UsageError(f"there is no checkpoint at {path}. Name a run folder or a .pt file.")
    content, size = torch_file.load(path, None if with_replay else _all_but_replay)
    return _decode(content, path.absolute(), size)


def _all_but_replay(content: Any) -> Any:
    match content:
        case {"training": {"collector": dict()} as training}:
            return content | {"training": without_replay(training)}
    return content


def _decode(content: Any, path: Path, size: int) -> Checkpoint:
    if not (isinstance(content, dict) and VERSION_KEY in content):
        raise UsageError(f"{path} is not a checkpoint of this trainer: it has no {VERSION_KEY}.")
    with reading(path):
        content = migrate_checkpoint(content)
        settings = read_settings(content["config"].items())
        for name in settings:
            if not SETTINGS[name].saved:  # Or a stranger's file could choose where we write.
                raise UsageError(f"a checkpoint may not set {name}.")
        settings = saved_settings(Config(**settings))
        spaces = EnvSpaces.from_plain(content["interface"])
        weights = {str(name): tensor for name, tensor in content["model"].items()}
        wrappers = WrapperState(layers_from_entry(content.get("wrappers", [])))
        return Checkpoint(path, size, settings, spaces, weights, wrappers, content["training"])
