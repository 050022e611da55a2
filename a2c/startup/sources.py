"""Finds and reads the earlier runs and the files that a launch starts from."""

import json
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from a2c.environments import spaces_for
from a2c.envs.env_spaces import EnvSpaces, match_spaces
from a2c.envs.errors import EnvSetupError
from a2c.envs.mario.ids import MarioId
from a2c.envs.wrapper_state import UNPUBLISHED, check_has_wrappers
from a2c.errors import UsageError
from a2c.runs.folder import DEFAULT_PARENT, RunFolder, as_path
from a2c.settings.allow_list import SOURCES
from a2c.settings.config import SETTINGS, Config, chosen_settings, is_own_class
from a2c.settings.files import read_settings_file
from a2c.settings.recipes import Settings
from a2c.settings.resolve import with_game_named
from a2c.settings.values import flag_of

if TYPE_CHECKING:
    from a2c.runs.checkpoint import Checkpoint


@dataclass(frozen=True)
class Sources:
    """What --resume, --auto-resume, --init-from and --encoder-from lead to."""

    own_folder: RunFolder | None  # If the run continues in a folder that it has already.
    resumed: "Checkpoint | None"
    earlier_settings: Settings | None  # Also of a run that was killed before its first checkpoint.
    init_from: str | None = None  # As it was given, or as --load-from-previous-stage found it.
    init_checkpoint: "Checkpoint | None" = None
    encoder: "Checkpoint | None" = None


def read_sources(requested: Config, exit_stack: ExitStack | None) -> Sources:
    """Reads what the settings name. If a folder is continued, `exit_stack` holds its lock.

    Without `exit_stack`, no folder is locked, and none is refused for holding a run.
    """
    source, folder = _run_to_resume(requested)
    if exit_stack is not None and folder:
        exit_stack.enter_context(folder.claimed())
    elif exit_stack is not None and requested.log_dir:
        refuse_if_taken(RunFolder(as_path(requested.log_dir)))
    resumed, earlier = _read_earlier(source)
    if resumed:
        return Sources(folder, resumed, earlier)

    config = Config(**with_game_named((earlier or {}) | chosen_settings(requested)))
    if not (config.init_from or config.load_from_previous_stage or config.encoder_from):
        return Sources(folder, None, earlier)
    for name in SOURCES:
        if getattr(config, name) == UNPUBLISHED:
            raise UsageError(f"the path of {flag_of(name)} was not published. Give it.")
    from a2c.runs import checkpoint  # Imports torch, which a new run leaves until its workers run.

    init_from = _previous_stage_run(config) if config.load_from_previous_stage else config.init_from
    init = checkpoint.read(as_path(init_from)) if init_from else None
    encoder = init if init and init.frozen_encoder else None
    if config.encoder_from:
        encoder = checkpoint.read_encoder(as_path(config.encoder_from))
    return Sources(folder, None, earlier, str(init_from) if init else None, init, encoder)


def refuse_if_taken(folder: RunFolder) -> None:
    """Raises `UsageError` if `folder` already holds a run."""
    if folder.is_export():
        raise UsageError(f"{folder.path} holds an exported agent. Choose another --log-dir.")
    if folder.holds_run():
        raise UsageError(
            f"{folder.path} already holds a run. Continue it with --resume, or choose another "
            "--log-dir."
        )


def _run_to_resume(config: Config) -> tuple[Path | None, RunFolder | None]:
    """Returns the folder or file to resume from, and the folder if the run continues in one."""
    named = as_path(config.resume) if config.resume else None
    target = RunFolder(as_path(config.log_dir)) if config.log_dir else None
    for path in (named, target.path if target and config.auto_resume else None):
        if path and RunFolder(path).is_export():
            raise UsageError(
                f"{path} holds an exported agent, which has no training state to resume. Start a "
                "new run from its weights with --init-from."
            )
    if config.auto_resume:
        if target is None:
            raise UsageError("--auto-resume needs --log-dir, the folder to start or continue in.")
        if target.holds_run():
            return (named if named and not target.has_checkpoint() else target.path), target
    folder = RunFolder.holding(named) if named else None
    if named is None or folder is None or not folder.holds_run():
        return named, None
    is_latest = named.is_dir() or named.name == folder.latest.name
    is_target = target is not None and target.path.resolve() == folder.path.resolve()
    if is_latest:
        return folder.path, folder if is_target or target is None else None
    # An earlier checkpoint takes over its own folder only in place of a lost latest.pt.
    return named, folder if is_target and not _is_intact(folder.latest) else None


def _is_intact(file: Path) -> bool:
    from a2c.runs.checkpoint import read_if_intact

    return read_if_intact(file) is not None


def _read_earlier(source: Path | None) -> tuple["Checkpoint | None", Settings | None]:
    if source is None:
        return None, None
    folder = RunFolder(source)
    if source.is_dir() and folder.config.exists() and folder.never_trained():
        in_file = read_settings_file(folder.config).settings
        settings = {name: value for name, value in in_file.items() if SETTINGS[name].saved}
        inputs = {as_path(settings.get(n) or "").resolve() for n in ("init_from", "encoder_from")}
        if all(file.resolve() in inputs for file in folder.loose_checkpoints()):
            return None, settings
    from a2c.runs import checkpoint

    resumed = checkpoint.read_newest(source, with_replay=True)
    if resumed.training is None:
        raise UsageError(f"{resumed.path} holds weights but no training state. Use --init-from.")
    return resumed, resumed.settings


def _previous_stage_run(config: Config) -> Path:
    """Returns the latest run of Mario's previous stage, in results/runs or beside --log-dir."""
    current = MarioId.parse(config.env_name)
    previous = current.previous() if current else None
    if previous is None:
        raise UsageError(
            f"no stage comes before {config.env_name}. Drop --load-from-previous-stage."
        )
    if config.init_from and _stage_of(as_path(config.init_from)) == previous:
        return as_path(config.init_from)  # A run's own config.json repeats that run.
    parents = {DEFAULT_PARENT.absolute()}
    if config.log_dir:
        parents.add(as_path(config.log_dir).absolute().parent)
    saved_at = {
        path: max(file.stat().st_mtime for file in RunFolder(path).checkpoints if file.exists())
        for parent in parents
        for path in parent.glob("*")
        if _stage_of(path) == previous
    }
    if not saved_at:
        raise UsageError(
            f"there is no run of the previous stage, {previous}, in "
            f"{' or '.join(map(str, sorted(parents)))}. Train one, or name it with --init-from."
        )
    return max(saved_at, key=saved_at.__getitem__)


def _stage_of(run: Path) -> MarioId | None:
    folder = RunFolder(run)
    with suppress(OSError, ValueError, LookupError, TypeError):  # Not a run.
        if folder.has_checkpoint():
            return MarioId.parse(json.loads(folder.config.read_bytes())["env_name"])
    return None


NETWORK_SETTINGS = (
    "network",
    "hidden_size",
    "hidden_layers",
    "width_scale",
    "layer_norm",
    "recurrent_policy",
    "num_stack",
    "normalize_obs",
    "normalizer",
)
WITH_DENSE_LAYER = ("nature", "small", "impala", "small-impala")
IMAGE_SETTINGS = ("frame_size", "colour", "crop")
# These give the outputs of the actor and the critic their meaning.
HEAD_SETTINGS = (
    "action_type",
    "button_combos",
    "full_action_space",
    "action_scale",
    "normalize_rewards",
)


def inherited_from_init(source: "Checkpoint", chosen: Settings) -> Settings:
    """Returns the network and the preprocessing that a run takes from --init-from."""
    names = [*NETWORK_SETTINGS, *IMAGE_SETTINGS, "obs_type"]
    names += () if chosen.get("init_encoder_only") else HEAD_SETTINGS
    if is_own_class(chosen.get("network", source.setting("network"))):
        names.append("network_kwargs")
    if not chosen.get("init_encoder_only") and not _fits_both_methods(source):
        names.append("replay_method")
    inherited = {name: source.setting(name) for name in names}
    lacking = source.setting("unpublished_args")
    inherited["unpublished_args"] = tuple(x for x in lacking if x.startswith("network_kwargs."))
    if chosen.get("preset") or chosen.get("algo", "a2c") != "a2c":
        # Such a recipe may rely on scaled rewards.
        inherited = {k: v for k, v in inherited.items() if k != "normalize_rewards" or v}
    # Without one, the source was of another family, and this run's own default applies.
    return {k: v for k, v in inherited.items() if k != "action_type" or v is not None}


def _fits_both_methods(source: "Checkpoint") -> bool:
    """The mean actor-critic needs a Q critic, and has a policy of its own for real numbers."""
    return source.setting("replay_method") == "mac" and not source.spaces.actions.reals


def inherited_from_encoder(encoder: "Checkpoint", network: str) -> Settings:
    """Returns the settings that a frozen encoder was trained under, for a run with `network`."""
    name = "frozen_network" if is_own_class(network) else "network"
    return {name: _frozen_network(encoder)} | {k: encoder.setting(k) for k in IMAGE_SETTINGS}


def spaces_for_init(source: "Checkpoint", config: Config, now: EnvSpaces) -> EnvSpaces:
    """Does what `spaces_for` does, for the agent of --init-from."""
    title = f"{source.path} ({source.setting('env_name')})"
    with_actions = not config.init_encoder_only
    try:
        return spaces_for(title, source.spaces, now, config.env_name, with_actions=with_actions)
    except UsageError as error:
        hint, wrappers = "", source.setting("env_wrapper")
        if wrappers and wrappers != config.env_wrapper:
            hint = f" It had --env-wrapper {', '.join(wrappers)}."
        with suppress(EnvSetupError):
            match_spaces(now, source.spaces, with_actions=False)
            hint = " To take its encoder alone, add --init-encoder-only."
        raise UsageError(f"{error}{hint}") from None


def check_init_checkpoint(
    source: "Checkpoint", config: Config, spaces: EnvSpaces, encoder: "Checkpoint | None"
) -> None:
    """Raises `UsageError` unless the weights of --init-from fit this run's network."""
    if not config.init_encoder_only:
        check_has_wrappers(source.wrapper_state.layers, spaces.wrapper_roles, is_changed=True)
        if config.replay_method == "mac" != source.setting("replay_method"):
            raise UsageError(
                f"{source.path} has no Q critic, and its policy would be lost in following a new "
                "one. Drop --replay-method mac, or add --init-encoder-only."
            )
    names = list(NETWORK_SETTINGS)
    if is_own_class(source.setting("network")) and is_own_class(config.network):
        # Loading the weights shows whether the rest fits.
        names = ["num_stack", "normalize_obs", "normalizer"]
    elif config.init_encoder_only and config.network in WITH_DENSE_LAYER:
        names.remove("recurrent_policy")  # The other encoders change with it.
    if not (config.init_encoder_only or _fits_both_methods(source)):
        names.append("replay_method")
    _check_same(source, {name: source.setting(name) for name in names}, config)
    if encoder and not source.frozen_encoder:
        raise UsageError(
            f"only one of {source.path} and this run has a frozen encoder. Drop --encoder-from."
        )
    ours = encoder.frozen_encoder.values() if encoder else ()
    if not all(a.equal(b) for a, b in zip(source.frozen_encoder.values(), ours, strict=False)):
        raise UsageError(f"{source.path} learnt from another encoder. Drop --encoder-from.")


def check_encoder(encoder: "Checkpoint", config: Config) -> None:
    """Raises `UsageError` unless the encoder of --encoder-from fits this run's network."""
    _check_same(encoder, inherited_from_encoder(encoder, config.network), config)


def _frozen_network(encoder: "Checkpoint") -> str:
    network: str = encoder.setting("frozen_network") or encoder.setting("network")
    return network


def _check_same(saved: "Checkpoint", theirs: Settings, config: Config) -> None:
    for name, value in theirs.items():
        if value != getattr(config, name):
            raise UsageError(
                f"{saved.path} is of a different network: it has {SETTINGS[name].flag} {value}, "
                f"and this run has {getattr(config, name)}. Give the same, or leave it out."
            )
