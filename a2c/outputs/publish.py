"""Writes an agent as a folder for the Hugging Face Hub. docs/agents.md lists its files.

The files are written in a hidden draft folder, and are moved into place together at the end.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import count
from os.path import lexists
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from a2c import __version__
from a2c.envs.config import FROM_PYTHON
from a2c.envs.errors import EnvInterrupted
from a2c.envs.frames import FRAME_SKIP
from a2c.envs.make import prepare_to_draw
from a2c.envs.vector.interface import VecEnvConfig
from a2c.envs.wrapper_state import WrapperState
from a2c.errors import UsageError
from a2c.evaluation.games import capped
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.saved_env import score_policy, vec_config_for
from a2c.experiments.run_logs import read_rows
from a2c.metrics.episodes import format_score
from a2c.outputs.video import Camera, CannotDraw, Video, offscreen
from a2c.runs import checkpoint
from a2c.runs.checkpoint import Contents
from a2c.runs.folder import (
    RunFolder,
    open_atomically,
    write_atomically,
    write_json,
    write_versioned,
    writing,
)
from a2c.runs.history import file_digest
from a2c.runs.output_files import make_folder
from a2c.runs.result import (
    last_row_of,
    read_result,
    read_target_record,
    write_result,
    write_target_record,
)
from a2c.runtime.terminal import counted, log_info
from a2c.settings.allow_list import AllowList, holds_text
from a2c.settings.config import SETTINGS, Config, chosen_settings, saved_settings
from a2c.settings.resolve import evaluation_config

LIBRARY = "vectorised-a2c"
TASK = "reinforcement-learning"
CARD, VIDEO = "README.md", "replay.mp4"  # The Hub shows the files that have these names.
MIN_GAMES = 10
MAX_VIDEO_SECONDS = 300


def publish(
    policy: InferencePolicy,
    path: Path,
    allowed: AllowList,
    should_stop: Callable[[], bool],
    options: dict[str, Any],
) -> bool:
    """Scores and films the agent, and writes its folder. Returns False if it was stopped first.

    It changes `policy`, so that the card's score is of the agent as others will get it.
    """
    config, changes = policy.config, dict(options)
    episodes = changes.pop("episodes", None) or max(config.eval_episodes, MIN_GAMES)
    seed, deterministic = changes.pop("seed", 0), changes.pop("deterministic", None)
    deterministic = bool(config.eval_deterministic if deterministic is None else deterministic)
    changes = chosen_settings(Config(**changes))
    run, frames = _source_run(policy)

    with _draft_folder(path) as draft:
        _write_agent(policy, draft, allowed)
        keywords = {"episodes": episodes, "seed": seed, "deterministic": deterministic}
        keywords |= allowed.settings(changes)
        allowed.check_names()
        if run:
            _copy_logs(run, draft)

        games = None
        if options or config.env_name != FROM_PYTHON or policy.env is not None:
            prepare_to_draw()
            envs, score = vec_config_for(policy, seed, changes), None
            with suppress(EnvInterrupted):
                _film(policy, envs, draft.path / VIDEO, should_stop, deterministic)
                score = score_policy(
                    policy,
                    episodes,
                    seed,
                    changes,
                    should_stop,
                    deterministic=deterministic,
                    vec_config=envs,
                )
            if score is None:
                return False
            log_info(str(score))
            games = _Games(allowed.settings(score.to_plain()), envs, keywords)
            # `compare` takes result.json as a score under the settings of config.json.
            if _has_same_rules(config, changes | {"eval_deterministic": deterministic}):
                origin = {"deterministic": deterministic, "checkpoint": draft.exported.name}
                logged = last_row_of(draft.progress).get("frames", 0)
                steps = {"frames": frames, "run_frames": max(frames, logged)}
                write_result(draft, games.result | origin | steps)
        else:
            log_info(
                "Warning: the environment came from Python, so the folder has no score and no "
                "video. Give --env-name, or give a2c.export an env."
            )

        card = _model_card(policy, frames, games, allowed.left_out, (draft.path / VIDEO).exists())
        write_atomically(draft.path / CARD, card.encode())
        digests = {file.name: file_digest(file) for file in sorted(draft.path.iterdir())}
        write_json(draft.manifest, {"sha256": digests})
        check_is_replaceable(path)  # The user may have edited it during the games.
        _move_into_place(draft.path, path)
    return True


def _has_same_rules(config: Config, changes: dict[str, Any]) -> bool:
    own = evaluation_config(config)
    return all(changes[name] == getattr(own, name) for name in changes.keys() - {"num_processes"})


def _source_run(policy: InferencePolicy) -> tuple[RunFolder | None, int]:
    """Returns the policy's run and its steps of training, unless either has other weights now."""
    try:
        saved = checkpoint.read(policy.source) if policy.source else None
    except UsageError:
        return None, 0
    weights = policy.model.state_dict()
    if saved is None or saved.model.keys() != weights.keys():
        return None, 0
    for name, value in weights.items():
        if isinstance(value, Tensor) and not value.to_dense().equal(saved.model[name].to_dense()):
            return None, 0
    parent = RunFolder(saved.path.parent)
    if parent.is_export() and saved.path == parent.exported:  # Only result.json has its steps.
        result = read_result(parent)
        return parent, result["frames"] if result else 0
    return RunFolder.holding(saved.path), saved.frames


def _write_agent(policy: InferencePolicy, draft: RunFolder, allowed: AllowList) -> None:
    policy.wrapper_state = WrapperState(tuple(map(allowed.layer, policy.wrapper_state.layers)))
    config = replace(Config(**allowed.settings(saved_settings(policy.config))), logger=())
    state = policy.model.state_dict()
    weights = {name: allowed.state(value, name) for name, value in state.items()}
    checkpoint.write(draft.exported, Contents(config, policy.spaces, weights, policy.wrapper_state))
    write_versioned(draft.config, saved_settings(config))


def _copy_logs(run: RunFolder, draft: RunFolder) -> None:
    """Copies what `compare` and `plot` read, without any text that an objective has logged."""
    for log in filter(Path.exists, (run.progress, run.evaluations)):
        with open_atomically(draft.path / log.name) as copy:
            for row in read_rows(log):
                numbers = {name: value for name, value in row.items() if not holds_text(value)}
                copy.write(json.dumps(numbers).encode() + b"\n")
    write_target_record(draft, read_target_record(run))


def _film(
    policy: InferencePolicy,
    envs: VecEnvConfig,
    path: Path,
    should_stop: Callable[[], bool],
    deterministic: bool,
) -> None:
    def show(picture: np.ndarray, games: object) -> bool:
        seconds = next(pictures) / camera.fps
        return video.show(picture) and seconds < MAX_VIDEO_SECONDS and not should_stop()

    pictures = count(1)
    try:
        with (
            offscreen(),
            closing(Camera(policy, envs)) as camera,
            closing(Video(path, camera.fps)) as video,
        ):
            camera.film(1, show, deterministic)
    except CannotDraw as error:
        log_info(f"The folder gets no video, because {error}")


# Replacing an earlier export


def _exported_files(path: Path) -> list[Path]:
    folder = RunFolder(path)
    records = [folder.result, folder.target, folder.history, folder.progress, folder.evaluations]
    return [folder.exported, folder.config, path / CARD, path / VIDEO, *records]


def check_is_replaceable(path: Path) -> None:
    """Raises `UsageError` unless an export would replace only unedited files of an earlier one."""
    folder, digests = RunFolder(path), {}
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        digests = dict(json.loads(folder.manifest.read_bytes())["sha256"])
    files = _exported_files(path)
    if not digests:  # Then any file with the manifest's name is not ours either.
        files.append(folder.manifest)
    try:
        if lexists(path) and not path.is_dir():
            raise UsageError(f"{path} is not a folder. Choose another name.")
        if folder.has_checkpoint() or RunFolder.holding(path.resolve() / CARD):
            raise UsageError(f"{path} holds a run's own files. Choose another folder.")
        for file in files:
            is_unedited = file.is_file() and file_digest(file) == digests.get(file.name)
            if lexists(file) and not is_unedited:
                raise UsageError(
                    f"{path} holds your own or an edited {file.name}, which the export would "
                    "replace. Move that away, or choose another folder."
                )
    except OSError as error:
        raise UsageError(f"cannot use {path}: {error.strerror}. Choose another folder.") from None


@contextmanager
def _draft_folder(path: Path) -> Iterator[RunFolder]:
    """Gives an empty folder on the same disk as `path`, inside a hidden temporary folder."""
    home = path if path.exists() else path.parent
    make_folder(home)
    with writing(path):
        scratch = TemporaryDirectory(".partial", ".export-", home, ignore_cleanup_errors=True)
    with scratch:
        draft = Path(scratch.name, "new")  # Unlike `scratch`, it has the usual permissions.
        make_folder(draft)
        yield RunFolder(draft)


def _move_into_place(draft: Path, path: Path) -> None:
    """Replaces an earlier export's files with the draft's. A failure puts the old files back."""
    with writing(path), ExitStack() as undo:
        if not path.exists():
            draft.rename(path)
            return
        for file in (*_exported_files(path), RunFolder(path).manifest):
            if lexists(file):
                backup = file.rename(draft.parent / file.name)
                undo.callback(backup.rename, file)
            if (draft / file.name).exists():
                (draft / file.name).rename(file)
                undo.callback(file.unlink)
        undo.pop_all()


# The model card


class _Games(NamedTuple):
    result: dict[str, Any]  # What `eval --json` prints, as it may be published.
    envs: VecEnvConfig  # This may still hold text that must not be.
    keywords: dict[str, Any]  # With these, `a2c.evaluate` plays the games again.


def _model_card(
    policy: InferencePolicy, frames: int, games: _Games | None, left_out: list[str], has_video: bool
) -> str:
    config = policy.config
    env_name = games.result["env_name"] if games else config.env_name
    code = 'import a2c\n\nagent = a2c.load(".")  # Its `predict` is as in Stable-Baselines3.'
    if games and env_name != FROM_PYTHON:
        keywords = ", ".join(f"{name}={value!a}" for name, value in games.keywords.items())
        code += f'\nprint(a2c.evaluate(agent, {_escape(keywords)})["mean"])'
    if env_name == FROM_PYTHON and policy.spaces.description:  # It begins with a class or an id.
        env_name = re.split(r"[^\w./<-]", policy.spaces.description)[0].lstrip("<")

    steps = f" for {frames:,} steps" if frames else ""
    start = ", starting from another agent's weights" if config.init_from else ""
    if config.expert or config.demonstrations:
        start += ", and began by imitating an expert"
    video = f" [Watch it play]({VIDEO})." if has_video else ""
    paragraphs = [
        f"---\n{_front_matter(config.algo, env_name, games)}\n---",
        f"# {_escape(config.algo.upper())} agent for {_code(env_name)}",
        f"It was trained on {_code(config.env_name)}{steps}{start}. Its settings are in "
        f"`config.json`.{video}",
        "## Score",
        _score_section(games, left_out) if games else "It has not been scored.",
        "## Use it",
        f"Install {LIBRARY} {__version__} or newer. Download these files, as "
        "`hf download USER/NAME --local-dir agent` does, and run this in their folder. If it needs "
        "another package, an argument or `trust=True`, it says so.",
        f"```python\n{code}\n```",
    ]
    if left_out:
        paragraphs.append(f"These were not published: {', '.join(map(_code, left_out))}.")
    return "\n\n".join(paragraphs) + "\n"


def _front_matter(algo: str, env_name: str, games: _Games | None) -> str:
    """Returns the YAML in the form of Stable-Baselines3's cards, which the leaderboards read."""
    from huggingface_hub import EvalResult, ModelCardData

    # The Hub needs an id of the form `name` or `owner/name`.
    owner, slash, name = env_name.rpartition(":")[2].rpartition("/")
    env_id = re.sub(r"(?a)[^\w-]", "_", owner) + slash + re.sub(r"(?a)[^\w.-]", "_", name)
    tags = [env_id, "deep-reinforcement-learning", TASK, algo, LIBRARY]
    data = ModelCardData(library_name=LIBRARY, pipeline_tag=TASK, tags=tags)
    if games:
        metric, score = "mean_reward", f"{games.result['mean']:.2f} +/- {games.result['std']:.2f}"
        data.model_name = algo.upper()
        data.eval_results = [
            EvalResult(
                TASK,
                env_id,
                env_id,
                metric,
                score,
                task_name=TASK,
                metric_name=metric,
                verified=False,
            )
        ]
    return data.to_yaml()


def _score_section(games: _Games, left_out: list[str]) -> str:
    result, env = games.result, capped(games.envs.env)
    mean, std = format_score(result["mean"], 2), format_score(result["std"], 2)
    interval = " to ".join(format_score(bound, 2) for bound in result["interval"] or ())
    registered = env.registration.max_episode_steps if env.registration else None
    limit = env.max_episode_length or env.kwargs.get("max_episode_steps", registered)
    facts = {
        "Mean score": f"**{mean}**, with a standard deviation of {std}",
        "Student's 95% interval of the mean": interval or "none for one game",
        "Games": f"{counted(len(result['scores']), 'whole game')}, on seeds unused in training",
        "Actions": "the likeliest" if games.keywords["deterministic"] else "sampled",
        "Episode limit": f"{limit:,} steps" if limit and limit > 0 else "none",
        "Games cut off at a limit": result["cut_off"],
        "The environment's arguments": _code(json.dumps(result["env_kwargs"])),
        "Wrappers, innermost first": ", ".join(map(_code, result["env_wrapper"])) or "none",
    }
    if env.family:
        public = {
            name: value
            for name, value in env.emulator_arguments.items()
            if isinstance(value, int | float) or (name in SETTINGS and name not in left_out)
        }
        facts["Frame skip"] = FRAME_SKIP
        facts["The emulator's arguments"] = _code(json.dumps(public))
    for key, value in result.items():
        if key.startswith(("mean_", "flag_rate")):
            facts[_code(key)] = format_score(value, 2)
    return "\n".join(f"- {name}: {value}" for name, value in facts.items())


def _code(text: str) -> str:
    return f"`{_escape(text)}`"


def _escape(text: str) -> str:
    """Escapes backticks, `<` and all but printable ASCII, so that text cannot leave its code."""
    return re.sub(r"[^ -~]|[`<]", lambda found: f"\\u{ord(found[0]):04x}", text)
