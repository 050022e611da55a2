"""Writes an agent as a folder for the Hugging Face Hub. docs/agents.md lists its files.

The files are written in a hidden draft folder, and are moved into place together at the end.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from os.path import lexists
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from a2c.envs.config import FROM_PYTHON, EnvConfig
from a2c.envs.errors import EnvInterrupted
from a2c.envs.vector.interface import VecEnvConfig
from a2c.envs.wrapper_state.saved import UNPUBLISHED, WrapperState
from a2c.envs.wrappers import is_vector_env
from a2c.errors import UsageError
from a2c.evaluation.games import capped
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.saved_env import score_policy, vec_config_for
from a2c.experiments.run_logs import read_rows
from a2c.outputs.displays import Video
from a2c.outputs.model_card import ModelCardInfo, write_card
from a2c.outputs.playing import Camera, CannotDraw
from a2c.runs import checkpoint
from a2c.runs.atomic import write_atomically, write_json, writing
from a2c.runs.checkpoint import Contents
from a2c.runs.folder import RunFolder, write_versioned
from a2c.runs.history import History, file_digest, read_history
from a2c.runs.output_files import make_folder
from a2c.runs.result import (
    last_row_of,
    read_result,
    read_target_record,
    write_result,
    write_target_record,
)
from a2c.runtime.devices import using_threads
from a2c.runtime.terminal import log_info
from a2c.settings.allow_list import AllowList, holds_text
from a2c.settings.config import Config, chosen_settings, saved_settings
from a2c.settings.resolve import evaluation_config

# The Hub shows the files that have these names.
CARD = "README.md"
VIDEO = "replay.mp4"
MIN_GAMES = 10
MAX_VIDEO_SECONDS = 300


@dataclass(frozen=True)
class GameOptions:
    """The user's choices for the card's games. The defaults leave each choice to the run."""

    episodes: int | None = None
    deterministic: bool | None = None
    seed: int = 0
    changes: dict[str, Any] = field(default_factory=dict)  # These replace the run's settings.

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> "GameOptions":
        """Reads the flags of `export`, or the keywords of `a2c.export`."""
        changes = dict(keywords)
        episodes = changes.pop("episodes", None)
        deterministic = changes.pop("deterministic", None)
        seed = changes.pop("seed", 0)
        return cls(episodes, deterministic, seed, chosen_settings(Config(**changes)))

    def follows_rules_of(self, config: Config) -> bool:
        """Returns whether these games have the same rules as the run's own evaluations."""
        rules = {name: value for name, value in self.changes.items() if name != "num_processes"}
        if self.deterministic is not None:
            rules["eval_deterministic"] = self.deterministic
        run_rules = evaluation_config(config)
        return all(value == getattr(run_rules, name) for name, value in rules.items())


class _Scored(NamedTuple):
    """The card's score. It is either from the export's own games or from the run's result.json."""

    result: dict[str, Any] | None
    seed: int | None = None  # This and `env_config` are known only for the export's own games.
    env_config: EnvConfig | None = None


@dataclass(frozen=True)
class _SourceRun:
    """What is known of the run that the weights came from."""

    folder: RunFolder | None = None
    frames: int = 0  # The steps that the weights had trained for, or 0 if that is unknown.
    result: dict[str, Any] | None = None  # The closing evaluation, if it is of these weights.
    history: History = field(default_factory=History)


def publish(
    policy: InferencePolicy,
    path: Path,
    options: GameOptions,
    allowed: AllowList,
    should_stop: Callable[[], bool],
) -> bool:
    """Scores and films the agent, and writes its folder. Returns False if it was stopped first.

    It changes `policy`, so that the card's score is of the agent as others will get it.
    """
    source = _find_source_run(policy)
    policy.wrapper_state = WrapperState(tuple(map(allowed.layer, policy.wrapper_state.layers)))
    with _draft_folder(path) as draft:
        public_config = _write_agent(policy, draft, allowed)
        public_changes = allowed.settings(options.changes)
        if source.history != History() and allowed.allows(draft.history.name):
            write_versioned(draft.history, asdict(_public_history(source.history, allowed)))
        allowed.check_names()

        scored = _score(policy, source, options, draft.path / VIDEO, should_stop)
        if scored is None:
            return False
        result = allowed.settings(scored.result) if scored.result else None
        if source.folder:
            _copy_records(source.folder, draft)
        # `compare` takes result.json as a score under the settings of config.json.
        if result and options.follows_rules_of(policy.config):
            _write_result(draft, result, source.frames)

        info = ModelCardInfo(
            config=public_config,
            spaces=policy.spaces,
            frames=source.frames,
            env_class=_class_in(policy.spaces.description or source.history.python_env),
            env_config=scored.env_config,
            result=result,
            seed=scored.seed,
            changes=public_changes,
            left_out=allowed.left_out,
            video=VIDEO if (draft.path / VIDEO).exists() else None,
        )
        with writing(path / CARD):
            write_card(info, draft.path / CARD)
        digests = {file.name: file_digest(file) for file in sorted(draft.path.iterdir())}
        write_json(draft.manifest, {"sha256": digests})
        check_folder_is_replaceable(path)  # The user may have edited it during the games.
        _move_into_place(draft.path, path)
    return True


def _score(
    policy: InferencePolicy,
    source: _SourceRun,
    options: GameOptions,
    video: Path,
    should_stop: Callable[[], bool],
) -> _Scored | None:
    """Films one game and scores the agent, if there is an environment. Returns None if stopped."""
    config = policy.config
    lacks_env = config.env_name == FROM_PYTHON and policy.env is None
    if lacks_env and options == GameOptions():
        missing = "no video" if source.result else "no video and no score"
        log_info(
            f"Warning: the environment came from Python, so the folder has {missing}. Give "
            "--env-name, or give a2c.export an env."
        )
        return _Scored(source.result)

    episodes = options.episodes or max(config.eval_episodes, MIN_GAMES)
    deterministic = bool(
        config.eval_deterministic if options.deterministic is None else options.deterministic
    )
    vec_config = None
    try:
        if not is_vector_env(policy.env):  # A vector environment gives no pictures of one game.
            vec_config = vec_config_for(policy, options.seed, options.changes)
            _film(policy, vec_config, video, should_stop, deterministic=deterministic)
        score = score_policy(
            policy,
            episodes,
            options.seed,
            options.changes,
            should_stop,
            deterministic=deterministic,
            vec_config=vec_config,
        )
    except EnvInterrupted:
        return None
    if score is None:
        return None
    log_info(str(score))
    result = score.to_plain() | {"deterministic": deterministic}
    return _Scored(result, options.seed, capped(vec_config.env) if vec_config else None)


def _film(
    policy: InferencePolicy,
    vec_config: VecEnvConfig,
    path: Path,
    should_stop: Callable[[], bool],
    *,
    deterministic: bool,
) -> None:
    try:
        camera = Camera(policy, vec_config)
    except CannotDraw as error:
        log_info(f"The folder gets no video, because {error}")
        return
    with closing(camera), closing(Video(path, camera.fps)) as video, using_threads(1):
        pictures_left = max(1, int(MAX_VIDEO_SECONDS * camera.fps))

        def show(picture: np.ndarray, games: object) -> bool:
            nonlocal pictures_left
            pictures_left -= 1
            return video.show(picture) and pictures_left > 0 and not should_stop()

        camera.film(1, show, deterministic)


def _find_source_run(policy: InferencePolicy) -> _SourceRun:
    """Returns the policy's run only if the run holds the same weights, since either can change."""
    try:
        saved = checkpoint.read(policy.source) if policy.source else None
    except UsageError:
        return _SourceRun()
    if saved is None or not _same_weights(saved.model, policy.model.state_dict()):
        return _SourceRun()

    parent = RunFolder(saved.path.parent)
    is_published = parent.is_export() and saved.path == parent.exported
    folder = parent if is_published else RunFolder.holding(saved.path)
    if folder is None:
        return _SourceRun(frames=saved.frames)
    result = read_result(folder)
    # A published agent has no training state, so only its result.json has its steps.
    frames = result["frames"] if result and is_published else saved.frames
    if result and (result["frames"] != frames or saved.path.name != folder.agent.name):
        result = None
    try:
        return _SourceRun(folder, frames, result, read_history(folder))
    except UsageError:
        return _SourceRun(folder, frames, result)


def _same_weights(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Compares two `state_dict`s. It skips the entries of a user's encoder that are not tensors."""
    return first.keys() == second.keys() and all(
        value.to_dense().equal(second[name].to_dense())
        for name, value in first.items()
        if isinstance(value, torch.Tensor)
    )


def _class_in(description: str | None) -> str | None:
    """Returns the class or the id that begins an environment's description, without arguments."""
    return re.split(r"[^\w./<-]", description)[0].lstrip("<") if description else None


def _write_agent(policy: InferencePolicy, draft: RunFolder, allowed: AllowList) -> Config:
    """Writes agent.pt and config.json, and returns the settings that they hold."""
    settings = allowed.settings(saved_settings(policy.config))
    config = replace(Config(**settings), logger=())
    state = policy.model.state_dict()
    weights = {name: allowed.state(value, name) for name, value in state.items()}
    checkpoint.write(draft.exported, Contents(config, policy.spaces, weights, policy.wrapper_state))
    write_versioned(draft.config, saved_settings(config))
    return config


def _public_history(history: History, allowed: AllowList) -> History:
    parent = history.init_from
    if parent:
        parent = replace(
            parent,
            path=parent.path if allowed.allows("init_from") else UNPUBLISHED,
            settings=parent.settings and allowed.settings(parent.settings),
            history=_public_history(parent.history, allowed),
        )
    earlier = [replace(each, settings=allowed.settings(each.settings)) for each in history.earlier]
    return replace(history, init_from=parent, earlier=tuple(earlier))


def _copy_records(run: RunFolder, draft: RunFolder) -> None:
    """Copies the files that `compare` and `plot` read."""
    _copy_without_text(run.progress, draft.progress)
    _copy_without_text(run.evaluations, draft.evaluations)
    write_target_record(draft, read_target_record(run))


def _copy_without_text(log: Path, copy: Path) -> None:
    """Copies a log if it exists, and leaves out any text that a user's objective has logged."""
    if not log.exists():
        return
    lines = []
    for row in read_rows(log):
        numbers = {name: value for name, value in row.items() if not holds_text(value)}
        lines.append(json.dumps(numbers) + "\n")
    write_atomically(copy, "".join(lines).encode())


def _write_result(draft: RunFolder, result: dict[str, Any], frames: int) -> None:
    run_frames = max(frames, last_row_of(draft.progress).get("frames", 0))
    origin = {"checkpoint": draft.exported.name, "frames": frames, "run_frames": run_frames}
    write_result(draft, result | origin)


def check_folder_is_replaceable(path: Path) -> None:
    """Raises `UsageError` unless an export would replace only unedited files of an earlier one."""
    try:
        if lexists(path) and not path.is_dir():
            raise UsageError(f"{path} is not a folder. Choose another name.")
        if RunFolder(path).has_checkpoint() or RunFolder.holding(path.resolve() / CARD):
            raise UsageError(f"{path} holds a run's own files. Choose another folder.")
        edited = _edited_files(path)
    except OSError as error:
        raise UsageError(f"cannot use {path}: {error.strerror}. Choose another folder.") from None
    if edited:
        raise UsageError(
            f"{path} holds your own or an edited {', '.join(edited)}, which the export would "
            "replace. Move that away, or choose another folder."
        )


def _edited_files(path: Path) -> list[str]:
    """Returns the names that an export writes, and whose files the manifest does not vouch for."""
    *files, manifest = _exported_files(path)
    digests = None
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        digests = dict(json.loads(manifest.read_bytes())["sha256"])
    if digests is None:
        return [file.name for file in (manifest, *files) if lexists(file)]
    return [
        file.name
        for file in files
        if lexists(file) and not (file.is_file() and file_digest(file) == digests.get(file.name))
    ]


def _exported_files(path: Path) -> list[Path]:
    """Returns every file that an export may write. The manifest comes last."""
    folder = RunFolder(path)
    return [
        folder.exported,
        path / CARD,
        path / VIDEO,
        folder.config,
        folder.result,
        folder.target,
        folder.history,
        folder.progress,
        folder.evaluations,
        folder.manifest,
    ]


@contextmanager
def _draft_folder(path: Path) -> Iterator[RunFolder]:
    """Gives an empty folder on the same disk as `path`, inside a hidden temporary folder."""
    nearest = next(each for each in (path, *path.parents) if lexists(each))
    make_folder(nearest)
    with writing(path):
        scratch = Path(tempfile.mkdtemp(".partial", ".export-", nearest))
    try:
        with writing(path):
            (scratch / "new").mkdir()  # Unlike `scratch`, it has the usual permissions.
        yield RunFolder(scratch / "new")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _move_into_place(draft: Path, path: Path) -> None:
    """Replaces an earlier export's files with the draft's. A failure puts the old files back."""
    with writing(path), ExitStack() as undo:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(path)
            return
        for file in _exported_files(path):
            if lexists(file):
                backup = file.rename(draft.parent / file.name)
                undo.callback(backup.rename, file)
            new_file = draft / file.name
            if new_file.exists():
                new_file.rename(file)
                undo.callback(file.unlink)
        undo.pop_all()
