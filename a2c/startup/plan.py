"""Decides what a launch is to do, and finds its mistakes, before anything is made."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from a2c.distributed.communicator import Communicator
from a2c.environments import best_back_end, env_config_of, probe_env, spaces_for
from a2c.envs.actions import ActionMapper
from a2c.envs.classes import find_function
from a2c.envs.env_spaces import EnvSpaces, check_are_separate
from a2c.envs.expert import Expert
from a2c.envs.minari_games import Game, read_games
from a2c.envs.vector.interface import VecEnvConfig
from a2c.envs.wrapper_state import OBSERVATIONS, RETURNS, check_has_wrappers
from a2c.envs.wrappers import is_vector_env
from a2c.errors import UsageError
from a2c.runs.folder import RunFolder
from a2c.runs.trust import check_names
from a2c.runtime.process import usable_cores, usable_memory
from a2c.settings.config import (
    HARDWARE,
    SETTINGS,
    Config,
    chosen_settings,
    saved_settings,
)
from a2c.settings.recipes import Settings
from a2c.settings.resolve import Resolved, evaluation_config, resolve
from a2c.startup.memory import check_run_fits
from a2c.startup.sources import (
    Sources,
    check_encoder,
    check_init_checkpoint,
    inherited_from_encoder,
    inherited_from_init,
    read_sources,
    spaces_for_init,
)

if TYPE_CHECKING:
    from a2c.runs.checkpoint import Checkpoint


class Imitated(NamedTuple):
    """What --expert and --demonstrations name."""

    expert: Expert | None
    games: list[Game]


@dataclass(frozen=True)
class Plan:
    """A launch that has passed its checks: the resolved settings, and what it starts from."""

    config: Config
    comm: Communicator
    vec_config: VecEnvConfig  # This rank's environments.
    # Where evaluations play, if the user has chosen other environments than training's.
    held_out: VecEnvConfig | None
    eval_env: Any  # What makes those, if they came from Python.
    num_workers: int
    sources: Sources
    imitated: Imitated | None
    recipe: tuple[str, ...]
    working_dir: Path  # As it was before any environment could change it.


def make_plan(
    requested: Config,
    comm: Communicator,
    exit_stack: ExitStack | None,
    env: Any = None,
    eval_env: Any = None,
) -> Plan:
    """Resolves and checks the settings, and raises `UsageError` if the run cannot start.

    If a run folder is continued, `exit_stack` holds its lock. Without one, nothing is locked or
    written. `env` and `eval_env` are environments from Python.
    """
    working_dir, chosen = Path.cwd(), chosen_settings(requested)
    sources = comm.broadcast(lambda: read_sources(requested, exit_stack))
    config, env_config, spaces, recipe = resolve_with(sources, chosen, env, comm.rank_info.size)
    _check_can_be_shared(config, comm)
    rows = comm.rank_info.rows(config.num_processes)
    vec_config = VecEnvConfig(
        env_config, spaces, len(rows), config.seed, config.env_timeout, rows.start
    )
    if config.num_processes > 1:
        check_are_separate(env_config, env_config, config.env_timeout)
    held_out = _held_out(config, vec_config, eval_env, sources, chosen)
    config = _with_back_end(config, vec_config, chosen)
    workers = _count_workers(config, vec_config, comm.cores())

    if sources.resumed:
        is_changed = config.env_wrapper != sources.resumed.setting("env_wrapper")
        layers = sources.resumed.wrapper_state.layers
        check_has_wrappers(layers, spaces.wrapper_roles, is_changed=is_changed)
    if sources.init_checkpoint:
        check_init_checkpoint(sources.init_checkpoint, config, spaces, sources.encoder)
    if sources.encoder:
        check_encoder(sources.encoder, config)
    config = _with_device_present(config, comm, is_inherited="device" not in chosen)
    config = _with_trackers_installed(config, comm, sources, is_inherited="logger" not in chosen)
    check_run_fits(config, vec_config, workers, comm.rank_info.local_size)
    imitated = load_imitated(config, spaces, sources.resumed, comm)
    return Plan(
        config,
        comm,
        vec_config,
        held_out,
        eval_env,
        workers,
        sources,
        imitated,
        recipe,
        working_dir,
    )


def load_imitated(
    config: Config, spaces: EnvSpaces, resumed: "Checkpoint | None", comm: Communicator
) -> Imitated | None:
    """Finds the expert and reads the data set. A run that is past imitating them needs neither."""
    if not (config.expert or config.demonstrations):
        return None
    saved = (resumed.training or {})["collector"] if resumed else {}
    if saved.get("demonstrations", {}).get("steps_played", 0) >= config.imitation_steps:
        return Imitated(None, [])
    if OBSERVATIONS in spaces.wrapper_roles:
        raise UsageError(
            "--expert and --demonstrations use the environment's own units, which a wrapper here "
            "normalises. Leave that wrapper out, since the trainer normalises by itself."
        )
    expert, games = None, []
    if config.expert:
        mapper = ActionMapper(spaces.action_space, config.action_scale)
        expert = Expert(find_function(config.expert, "expert"), mapper)
    if config.demonstrations:
        # Each rank gets a copy, and needs room for it to grow.
        room = usable_memory() // (4 * comm.rank_info.local_size)
        name, scale = str(config.demonstrations), config.action_scale
        games = comm.broadcast(lambda: read_games(name, spaces, scale, config.num_stack, room))
    return Imitated(expert, games)


def resolve_with(sources: Sources, chosen: Settings, env: Any, ranks: int) -> Resolved:
    """Resolves the settings, with those that the saved weights of `sources` bring along."""
    resumed, init, encoder = sources.resumed, sources.init_checkpoint, sources.encoder
    inherited = {}
    if init:
        inherited = inherited_from_init(init, (sources.earlier_settings or {}) | chosen)
    if encoder:
        network = (inherited | (sources.earlier_settings or {}) | chosen).get("network", "")
        from_file = {"encoder_from": str(encoder.path)} if encoder is init else {}
        inherited |= inherited_from_encoder(encoder, network) | from_file
    trust, earlier = chosen.get("trust", False), sources.earlier_settings or {}
    check_names(chosen, earlier, resumed.path if resumed else "the run's config.json", trust=trust)
    if init:
        check_names(chosen, inherited, init.path, trust=trust)

    def fit(config: Config, spaces: EnvSpaces) -> EnvSpaces:
        if resumed:
            spaces = spaces_for(resumed.path, resumed.spaces, spaces, config.env_name)
        if init:
            spaces = spaces_for_init(init, config, spaces)
        if encoder:
            spaces = spaces_for(
                encoder.path, encoder.spaces, spaces, config.env_name, with_actions=False
            )
        return spaces

    try:
        resolved = resolve(chosen, sources.earlier_settings, env, ranks, inherited, fit)
    except UsageError as error:
        source = init or encoder
        if source:
            error.args = (f"{error} (The network and preprocessing are from {source.path}.)",)
        raise
    if init:
        return resolved._replace(config=replace(resolved.config, init_from=sources.init_from))
    return resolved


def _held_out(
    config: Config, vec_config: VecEnvConfig, eval_env: Any, sources: Sources, chosen: Settings
) -> VecEnvConfig | None:
    """Tries the environment of `eval_env` or --eval-env-kwargs, if the run has one."""
    training = sources.resumed.training if sources.resumed else None
    is_forgotten = eval_env is None and "eval_env_kwargs" not in chosen
    if training and training["has_eval_env"] and is_forgotten and config.eval_episodes:
        raise UsageError(
            "this run is evaluated in an environment from Python. Pass it again as eval_env, or "
            "give --eval-env-kwargs '{}' to evaluate in training's environment."
        )
    is_vector = vec_config.env.is_vector if eval_env is None else is_vector_env(eval_env)
    if is_vector and (config.eval_env_kwargs or (config.eval_interval and eval_env is None)):
        name = "eval_env_kwargs" if config.eval_env_kwargs else "eval_interval"
        raise UsageError(
            f"{name} cannot apply to the env that was given, since a vector environment cannot be "
            "made again. Give eval_env, a function that makes one to evaluate in."
        )
    if eval_env is None and not config.eval_env_kwargs:
        if config.eval_interval and config.num_processes == 1:  # More have been checked already.
            check_are_separate(vec_config.env, vec_config.env, config.env_timeout)
        return None
    if not (eval_env is None or is_vector or callable(eval_env)):
        raise UsageError(
            "eval_env must be a function that makes an environment, or a vector environment, not a "
            f"{type(eval_env).__name__}."
        )
    if not config.eval_episodes:
        if eval_env is not None:
            raise UsageError("eval_env does nothing without --eval-episodes above 0.")
        return None
    given = vec_config.env.given if eval_env is None else eval_env
    env_config = replace(env_config_of(evaluation_config(config, eval_env), given), runner=None)
    check_are_separate(vec_config.env, env_config, config.env_timeout)
    spaces = probe_env(env_config, config.env_timeout)
    spaces = spaces_for("the agent", vec_config.spaces, spaces, "the environment of evaluations")
    missing = Counter(vec_config.spaces.wrapper_roles) - Counter([*spaces.wrapper_roles, RETURNS])
    if missing:
        raise UsageError(
            f"the environment of evaluations lacks training's wrapper for {next(iter(missing))}. "
            "Wrap it as in training."
        )
    return replace(vec_config, env=env_config, spaces=spaces, size=1, first=0)


def _check_can_be_shared(config: Config, comm: Communicator) -> None:
    first, *others = comm.all_gather_object(saved_settings(config))
    for rank, theirs in enumerate(others, 1):
        for name, value in first.items():
            if theirs[name] != value and SETTINGS[name].group != HARDWARE:
                raise UsageError(
                    f"rank 0 has {SETTINGS[name].flag} {value} and rank {rank} has {theirs[name]}. "
                    "Give all ranks the same, or set WORLD_SIZE=1 to make each a run of its own."
                )
    ranks = comm.rank_info.size
    if config.num_processes < ranks:
        raise UsageError(
            f"--num-processes {config.num_processes} is the total over {ranks} ranks, "
            "and each needs an environment. Raise it, or start fewer ranks."
        )


def _with_device_present(config: Config, comm: Communicator, *, is_inherited: bool) -> Config:
    """Falls back to --device auto if a resumed run names a device that this machine lacks."""
    if config.device in ("auto", "cpu"):
        return config
    from a2c.runtime.devices import choose_device, is_present  # Imports torch.

    if is_inherited and not is_present(config.device):
        hint = " On a CPU, --no-amp may be faster." if config.amp else ""
        comm.log_info(
            f"This machine has no {config.device}, so --device auto takes its place.{hint}"
        )
        return replace(config, device="auto")
    choose_device(config.device, config.no_cuda, comm.rank_info.local_rank)
    return config


def _with_trackers_installed(
    config: Config, comm: Communicator, sources: Sources, *, is_inherited: bool
) -> Config:
    """Keeps a resumed run's tracker only if it is installed and the run is the user's own.

    A file may be a stranger's, so it never turns a tracker on.
    """
    if not config.logger:
        return config
    from a2c.metrics.trackers import check_installed, saved_link

    origin = RunFolder.holding(sources.resumed.path) if sources.resumed else sources.own_folder
    kept = []
    for name in config.logger:
        if is_inherited and not (origin and saved_link(name, origin)):
            comm.log_info(
                f"The run that is resumed had --logger {name}. Give that to log there too."
            )
            continue
        try:
            check_installed(name)
            kept.append(name)
        except UsageError as error:
            if not is_inherited:
                raise
            comm.log_info(f"Warning: the run goes on without its tracker. {error}")
    return replace(config, logger=tuple(kept))


def _with_back_end(config: Config, vec_config: VecEnvConfig, chosen: Settings) -> Config:
    if chosen.get("num_workers") and not chosen.get("vec_env"):  # Asking for workers gets them.
        return replace(config, vec_env="subproc")
    if chosen.get("env_timeout") and not config.vec_env:  # Only a worker can always be stopped.
        return replace(config, vec_env="subproc")
    return replace(config, vec_env=config.vec_env or best_back_end(vec_config, usable_cores()))


def _count_workers(config: Config, vec_config: VecEnvConfig, cores: int) -> int:
    reason = vec_config.env.why_own_process
    if reason is None:
        return min(config.num_workers or cores, vec_config.size)
    processes = {"serial": 1, "subproc": config.num_workers}.get(config.vec_env or "")
    if (processes or vec_config.size) < vec_config.size:
        raise UsageError(
            f"{config.env_name} {reason}, so each environment needs a process of its own. Drop "
            "--num-workers and --vec-env."
        )
    return vec_config.size
