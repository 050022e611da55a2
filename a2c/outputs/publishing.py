"""Writes the folder that is ready for the Hugging Face Hub. docs/agents.md lists its files."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from os.path import lexists
from pathlib import Path
from typing import Any

from a2c.envs.errors import EnvInterrupted
from a2c.envs.spec import FROM_PYTHON, is_vector_env
from a2c.envs.vector.protocol import VecEnvSpec
from a2c.envs.wrapper_state.saved import UNPUBLISHED, WrapperState
from a2c.errors import UsageError
from a2c.evaluation.displays import Video
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.scoring import capped
from a2c.experiments.run_logs import read_rows
from a2c.outputs.model_card import Facts, write_card
from a2c.outputs.playing import Camera, CannotDraw
from a2c.runs import checkpoint
from a2c.runs.atomic import write_atomically, write_json, writing
from a2c.runs.folder import RunFolder, write_versioned
from a2c.runs.history import History, file_digest, read_history
from a2c.runs.output_files import make_folder, require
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
from a2c.startup.saved_env import score_policy, vec_spec_for

CARD, VIDEO = "README.md", "replay.mp4"  # The Hub shows the files that have these names.
LEAST_GAMES = 10
LONGEST_VIDEO_SECONDS = 300


@dataclass(frozen=True)
class _Origin:
    """What is known of the run that the weights came from."""

    folder: RunFolder | None = None
    frames: int = 0  # Of the weights, or 0 if that is not known.
    result: dict[str, Any] | None = None  # A closing evaluation of these very weights.
    history: History = field(default_factory=History)


def publish(
    get_policy: Callable[[], InferencePolicy],
    path: Path,
    should_stop: Callable[[], bool],
    allowed: AllowList,
    /,
    *,
    episodes: int | None = None,
    deterministic: bool | None = None,
    seed: int = 0,
    **changes: Any,
) -> None:
    """Scores and films the agent, and then puts all of the files into `path`, or none of them."""
    require("a folder to publish", "hub", "huggingface_hub", "imageio_ffmpeg")
    _check_nothing_would_be_lost(path)
    policy, changes = get_policy(), chosen_settings(Config(**changes))
    origin, policy = _origin_of(policy), policy.twin()
    # The card's score is that of the agent as others get it.
    policy.wrapper_state = WrapperState(tuple(map(allowed.layer, policy.wrapper_state.layers)))
    has_env = policy.env is not None or policy.config.env_name != FROM_PYTHON
    plays = has_env or episodes or deterministic is not None or seed or changes
    # A vector environment of the caller's is played as it is, and gives no pictures of one game.
    vec_spec = (
        vec_spec_for(policy, seed, changes) if plays and not is_vector_env(policy.env) else None
    )
    with ExitStack() as stack:
        draft, result = _make_draft(path, stack), origin.result
        video, public = draft.path / VIDEO, _write_agent(policy, draft, allowed)
        public_changes = allowed.settings(changes)
        if origin.history != History() and allowed.allows(draft.history.name):
            write_versioned(draft.history, asdict(_public_history(origin.history, allowed)))
        allowed.check_names()
        if plays:
            count = episodes or max(policy.config.eval_episodes, LEAST_GAMES)
            likeliest = bool(
                policy.config.eval_deterministic if deterministic is None else deterministic
            )
            score = None
            with suppress(EnvInterrupted):
                if vec_spec:
                    _film(policy, vec_spec, video, should_stop, deterministic=likeliest)
                score = score_policy(
                    policy,
                    count,
                    seed,
                    changes,
                    should_stop,
                    deterministic=likeliest,
                    vec_spec=vec_spec,
                )
            if score is None:
                log_info("Stopped before the games ended, so nothing was written.")
                return
            log_info(str(score))
            result = score.to_plain() | {"deterministic": likeliest}
        else:
            log_info(
                "Warning: the environment came from Python, so the folder has no video"
                f"{'' if result else ' and no score'}. Give --env-name, or give a2c.export an env."
            )
        description = policy.spaces.description or origin.history.python_env
        facts = Facts(
            config=public,
            spaces=policy.spaces,
            frames=origin.frames,
            # The rest of a description is the environment's arguments.
            env_class=re.split(r"[^\w./<-]", description)[0].lstrip("<") if description else None,
            spec=capped(vec_spec.spec) if vec_spec else None,
            result=result and allowed.settings(result),
            seed=seed if plays else None,
            changes=public_changes,
            left_out=allowed.left_out,
            video=VIDEO if video.exists() else None,
        )
        # `compare` takes result.json for a score under the settings of config.json.
        rules = changes | ({} if deterministic is None else {"eval_deterministic": deterministic})
        rules.pop("num_processes", None)
        as_trained = evaluation_config(policy.config)
        is_as_trained = all(value == getattr(as_trained, name) for name, value in rules.items())
        _write_records(draft, origin, facts.result if is_as_trained else None)
        with writing(path / CARD):
            write_card(facts, draft.path / CARD)
        digests = {file.name: file_digest(file) for file in sorted(draft.path.iterdir())}
        write_json(draft.manifest, {"sha256": digests})
        _move_in(draft.path, path)
    report(path, allowed)


def report(path: Path, allowed: AllowList) -> None:
    """Says what an export has written, and what it has left out."""
    if allowed.left_out:
        log_info(
            f"Left out, since they may hold secrets or paths: {', '.join(allowed.left_out)}. To "
            "publish any of them, name it in --publish-args."
        )
    log_info(f"Wrote {path}")


def _film(
    policy: InferencePolicy,
    vec_spec: VecEnvSpec,
    path: Path,
    should_stop: Callable[[], bool],
    *,
    deterministic: bool,
) -> None:
    try:
        camera = Camera(policy, vec_spec)
    except CannotDraw as error:
        log_info(f"The folder gets no video, because {error}")
        return
    with closing(camera), closing(Video(path, camera.fps)) as video, using_threads(1):
        most = max(1, int(LONGEST_VIDEO_SECONDS * camera.fps))
        for picture, _ in islice(camera.film(1, deterministic=deterministic), most):
            if not video.show(picture) or should_stop():
                break


def _origin_of(policy: InferencePolicy) -> _Origin:
    """The run counts only if it still holds these weights: either may have changed since."""
    try:
        saved = checkpoint.read(policy.source) if policy.source else None
    except UsageError:
        return _Origin()
    weights = policy.model.state_dict()
    if saved is None or saved.model.keys() != weights.keys():
        return _Origin()
    if not all(_equal(saved.model[name], value) for name, value in weights.items()):
        return _Origin()
    if (folder := RunFolder.holding(saved.path)) is None:
        folder = RunFolder(saved.path.parent)
        if not (folder.is_export() and saved.path == folder.exported):
            return _Origin(frames=saved.frames)
    result, history = read_result(folder), History()
    frames = result["frames"] if result and saved.path == folder.exported else saved.frames
    with suppress(UsageError):
        history = read_history(folder)
    is_scored = result and result["frames"] == frames and saved.path.name == folder.agent.name
    return _Origin(folder, frames, result if is_scored else None, history)


def _equal(one: Any, other: Any) -> bool:
    """A user's encoder may keep more than tensors in its state, and those alone are compared."""
    return not hasattr(one, "equal") or bool(one.to_dense().equal(other.to_dense()))


def _write_agent(policy: InferencePolicy, draft: RunFolder, allowed: AllowList) -> Config:
    """Returns the settings that it has written."""
    config = replace(Config(**allowed.settings(saved_settings(policy.config))), logger=())
    weights = {name: allowed.state(x, name) for name, x in policy.model.state_dict().items()}
    checkpoint.write(draft.exported, config, policy.spaces, weights, policy.wrapper_state, None)
    write_versioned(draft.config, saved_settings(config))
    return config


def _public_history(history: History, allowed: AllowList) -> History:
    if source := history.init_from:
        source = replace(
            source,
            path=source.path if allowed.allows("init_from") else UNPUBLISHED,
            settings=source.settings and allowed.settings(source.settings),
            history=_public_history(source.history, allowed),
        )
    earlier = (replace(leg, settings=allowed.settings(leg.settings)) for leg in history.earlier)
    return replace(history, init_from=source, earlier=tuple(earlier))


def _write_records(draft: RunFolder, origin: _Origin, result: dict[str, Any] | None) -> None:
    """Writes what `compare` and `plot` read."""
    if run := origin.folder:
        for log, copy in ((run.progress, draft.progress), (run.evaluations, draft.evaluations)):
            if log.exists():
                _copy_numbers(log, copy)
        write_target_record(draft, read_target_record(run))
    if result:
        run_frames = max(origin.frames, last_row_of(draft.progress).get("frames", 0))
        where = {"checkpoint": draft.exported.name, "frames": origin.frames}
        write_result(draft, result | where | {"run_frames": run_frames})


def _copy_numbers(log: Path, copy: Path) -> None:
    """A user's objective may log text too."""
    rows = ({k: v for k, v in row.items() if not holds_text(v)} for row in read_rows(log))
    write_atomically(copy, "".join(f"{json.dumps(row)}\n" for row in rows).encode())


def _our_files(path: Path) -> list[Path]:
    """Returns all that an export may write. The manifest, which marks the folder, is last."""
    folder = RunFolder(path)
    records = folder.config, folder.result, folder.target, folder.history
    logs = folder.progress, folder.evaluations
    return [folder.exported, path / CARD, path / VIDEO, *records, *logs, folder.manifest]


def _check_nothing_would_be_lost(path: Path) -> None:
    """Only a file that an earlier export wrote, and that is unchanged, may be replaced."""
    folder = RunFolder(path)
    try:
        if lexists(path) and not path.is_dir():
            raise UsageError(f"{path} is not a folder. Choose another name.")
        is_run = folder.has_checkpoint() or RunFolder.holding(path.resolve() / CARD)
        if is_run:
            raise UsageError(f"{path} holds a run's own files. Choose another folder.")
        *files, manifest = _our_files(path)
        digests = None
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            digests = dict(json.loads(manifest.read_bytes())["sha256"])
        theirs = [manifest.name] if digests is None and lexists(manifest) else []
        for file in filter(lexists, files):
            if not file.is_file() or file_digest(file) != (digests or {}).get(file.name):
                theirs.append(file.name)
    except OSError as error:
        raise UsageError(f"cannot use {path}: {error.strerror}. Choose another folder.") from None
    if theirs:
        raise UsageError(
            f"{path} holds your own or an edited {', '.join(theirs)}, which the export would "
            "replace. Move that away, or choose another folder."
        )


def _make_draft(path: Path, stack: ExitStack) -> RunFolder:
    """Makes a hidden folder on the same disk as `path`, which `stack` removes."""
    make_folder(nearest := next(each for each in (path, *path.parents) if lexists(each)))
    with writing(path):
        scratch = Path(tempfile.mkdtemp(".partial", ".export-", nearest))
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        (draft := scratch / "new").mkdir()  # Unlike its parent, it has the usual permissions.
    return RunFolder(draft)


def _move_in(draft: Path, path: Path) -> None:
    _check_nothing_would_be_lost(path)  # Again, since the games have taken a while.
    with writing(path), ExitStack() as undo:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(path)
            return
        for file in _our_files(path):
            if lexists(file):
                undo.callback(file.rename(draft.with_name(file.name)).rename, file)
            if (new := draft / file.name).exists():
                undo.callback(new.rename(file).unlink)
        undo.pop_all()
