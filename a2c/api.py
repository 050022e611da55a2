"""What the commands do, from Python."""

import os
import re
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from a2c.callbacks import Callback, CallbackList
from a2c.distributed.communicator import Communicator
from a2c.envs.config import FROM_PYTHON
from a2c.envs.global_generators import global_random_kept
from a2c.envs.vector.interface import VecEnvConfig
from a2c.envs.wrapper_state import WrapperState
from a2c.errors import RunError, UsageError, as_our_errors
from a2c.experiments import BANDS, X_AXES
from a2c.runs.folder import as_path
from a2c.runs.output_files import require
from a2c.runtime.process import StopRequest
from a2c.runtime.terminal import quietly
from a2c.settings.config import (
    PUBLISH_ARGS,
    SETTINGS,
    Config,
    PathLike,
    chosen_settings,
    saved_settings,
    spelt_for_python,
    with_classes,
)
from a2c.settings.values import Setting
from a2c.startup.launch import checked_plan, launch
from a2c.startup.plan import resolve_with
from a2c.startup.sources import Sources, read_sources

if TYPE_CHECKING:
    from gymnasium import Env
    from gymnasium.vector import VectorEnv
    from matplotlib.figure import Figure
    from stable_baselines3.common.vec_env import VecEnv

    from a2c.agent import Agent
    from a2c.evaluation.policy import InferencePolicy

    AnyEnv = Callable[..., Env] | VectorEnv | VecEnv

P = ParamSpec("P")
T = TypeVar("T")
EPISODES = Setting("episodes", int, 10, "", "", minimum=1, maximum=1_000_000)
ObjectiveSpec = type | str | tuple[type, dict[str, Any]]
AnyCallback = Callback | Callable[[dict[str, Any]], object]


def _for_python(function: Callable[P, T]) -> Callable[P, T]:
    """Words the function's messages and errors for a user of Python."""

    @wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            with spelt_for_python(), as_our_errors():
                return function(*args, **kwargs)
        except (UsageError, RunError) as error:
            # The message has the user's own line, which our frames would bury.
            raise error.with_traceback(None) from None

    return wrapped


@contextmanager
def _callers_state_kept() -> Iterator[None]:
    """An environment may draw global random numbers, or change the working directory."""
    with global_random_kept(), chdir(Path.cwd()):
        yield


@_for_python
@_callers_state_kept()
def train(
    config: Config,
    env: "AnyEnv | None" = None,
    *,
    callback: AnyCallback | Sequence[AnyCallback] | None = None,
    network: type | str | None = None,
    objectives: Sequence[ObjectiveSpec] = (),
    eval_env: "AnyEnv | None" = None,
    trust: bool = False,
    quiet: bool = False,
) -> "Agent":
    """Trains as the command does, and returns the agent.

    `env` takes the place of `config.env_name`: a function that makes one environment, or a vector
    environment, which stays yours to close. `callback` is a `Callback`, or a function that gets
    each row of progress.jsonl and stops the run by returning False, or a list of those. `network`
    is an encoder class of your own, and `objectives` are subclasses of `Objective`, each alone or
    paired with its keyword arguments. `eval_env` is like `env`, and is where evaluations play,
    as on held-out data. With `trust`, a run that this one starts from may import any module.
    With `quiet`, only warnings and the last line are printed.

    Ctrl-C or SIGTERM saves the run, and is then passed on to your own handler. Raises
    `UsageError` for bad settings and `RunError` if the run fails.
    """
    config = with_classes(_checked(config, trust), network, objectives)
    callbacks = CallbackList(callback)
    with StopRequest() as stop, quietly(quiet or config.quiet):
        agent = launch(config, stop, None, env, callbacks, eval_env)
    if stop.signal is not None:
        signal.raise_signal(stop.signal)
    return agent


@_for_python
@_callers_state_kept()
def resolve(
    config: Config,
    env: "AnyEnv | None" = None,
    *,
    network: type | str | None = None,
    objectives: Sequence[ObjectiveSpec] = (),
    eval_env: "AnyEnv | None" = None,
    trust: bool = False,
) -> Config:
    """Returns the settings that `train` would really use, with every default and preset applied.

    It tries one environment, and raises the `UsageError` that `train` would. It writes nothing.
    """
    config = with_classes(_checked(config, trust), network, objectives)
    return checked_plan(config, Communicator(), None, env, eval_env).config


@_for_python
@_callers_state_kept()
def evaluate(
    agent_or_run: "Agent | PathLike | Callable[[Any], Any]",
    episodes: int = 10,
    *,
    deterministic: bool = False,
    seed: int = 0,
    env: "AnyEnv | str | None" = None,
    network: type | str | None = None,
    network_kwargs: Mapping[str, Any] | None = None,
    trust: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """Scores an agent, a run folder or a checkpoint on whole games, as `eval --json` does.

    It also scores a plain function from an observation to an action, on the same games. `env` is
    the environment to play in: an id, a function that makes one, or a vector environment. `changes`
    are the settings that `eval` takes, such as `env_kwargs` and `quiet`. With
    `num_processes`, that many environments play at once. `network`, `network_kwargs` and `trust`
    are as in `load`.
    """
    from a2c.evaluation.saved_env import score_policy

    episodes, seed = EPISODES.read(episodes), Config(seed=seed).seed
    if isinstance(env, str):
        env, changes = None, changes | {"env_name": env}
    with quietly(changes.pop("quiet", False)):
        if callable(agent_or_run):
            return _score_function(agent_or_run, episodes, seed, env, changes)
        policy = _policy_of(agent_or_run, env, network, network_kwargs, trust)
        changes = _for_env(changes, env)
        result = score_policy(
            policy, episodes, seed, changes, lambda: False, deterministic=deterministic
        )
    assert result is not None
    return result.to_plain()


@_for_python
def make_env(
    config_or_agent_or_run: "Config | Agent | PathLike",
    render_mode: str | None = None,
    *,
    trust: bool = False,
    **changes: Any,
) -> "Env":
    """Returns one Gymnasium environment, as evaluation plays it. It is yours to close.

    A game is one episode, its rewards are the game's own, and its observations suit `predict`.
    Frames come shrunk and stacked, if the agent's are. `changes` and `trust` are as in `evaluate`.
    """
    from a2c.envs.make import prepare_to_draw
    from a2c.envs.whole_games import make_whole_games
    from a2c.evaluation.games import for_evaluation
    from a2c.evaluation.saved_env import vec_config_for

    if render_mode:
        prepare_to_draw()
    with _callers_state_kept():
        config = config_or_agent_or_run
        if isinstance(config, Config):
            config, vec_config = _env_of(
                _checked(Config(**chosen_settings(config) | changes), trust)
            )
            state = WrapperState()
        elif isinstance(config, str) and _is_env_id(config):
            raise UsageError(
                f"there is no run at {config}. For an environment's id, give "
                f"a2c.Config(env_name={config!r})."
            )
        else:
            policy = _policy_of(config, trust=trust, kinds="a Config, an Agent or a path")
            config, state = policy.config, WrapperState(policy.wrapper_state.layers)
            vec_config = vec_config_for(policy, config.seed, changes)
            if vec_config.env.is_vector:
                raise UsageError(
                    "this agent plays in a vector environment, which is yours to make."
                )
    env_config = for_evaluation(vec_config, 1).env
    return make_whole_games(env_config, vec_config.spaces, config.num_stack, state, render_mode)


@_for_python
@_callers_state_kept()
def play(
    agent_or_run: "Agent | PathLike",
    video: PathLike | None = None,
    episodes: int = 1,
    *,
    deterministic: bool = False,
    seed: int = 0,
    env: "Callable[..., Env] | None" = None,
    network: type | str | None = None,
    network_kwargs: Mapping[str, Any] | None = None,
    trust: bool = False,
    **changes: Any,
) -> list[float]:
    """Shows games in a window, or writes them to an .mp4 or a .gif, as the `play` command does.

    A notebook shows them in the cell. It prints and returns their scores. The other arguments are
    as in `evaluate`.
    """
    from a2c.agent import Agent
    from a2c.outputs.video import play as play_policies
    from a2c.outputs.video import policies_in

    episodes, seed = EPISODES.read(episodes), Config(seed=seed).seed
    if not isinstance(video, str | os.PathLike | None):
        raise UsageError(f"video must be the path of an .mp4 or a .gif, not {video!r}.")
    policies: Iterable[tuple[str | None, InferencePolicy]]
    with quietly(changes.pop("quiet", False)):
        is_path = isinstance(agent_or_run, str | os.PathLike) and not isinstance(
            agent_or_run, Agent
        )
        if is_path and env is None:
            policies = policies_in(
                os.fspath(agent_or_run), network=network, network_kwargs=network_kwargs, trust=trust
            )
        else:
            policies = [(None, _policy_of(agent_or_run, env, network, network_kwargs, trust))]
        return play_policies(
            policies,
            video,
            lambda: False,
            _for_env(changes, env),
            episodes=episodes,
            deterministic=deterministic,
            seed=seed,
        )


@_for_python
def plot(
    agent_or_runs: "Agent | PathLike | Iterable[Agent | PathLike]",
    out: PathLike | None = None,
    *,
    metric: str = "mean_score",
    x: str = "steps",
    band: str = "interval",
    title: str | None = None,
) -> "Figure":
    """Draws learning curves as the `plot` command does, and returns matplotlib's `Figure`.

    It takes an agent, a run folder, a folder of runs, or a list of those. `out` is a .png, .svg or
    .pdf to write, and a notebook shows the figure in any case. `metric` is a key of
    progress.jsonl, or "all" for one page of a run's health. `x` is "steps" or "time". `band` shades
    the 95% "interval" of the mean over seeds, or their "range".
    """
    is_several = isinstance(agent_or_runs, Iterable) and not isinstance(agent_or_runs, str)
    runs: list[Any] = list(agent_or_runs) if is_several else [agent_or_runs]  # type: ignore[arg-type]
    if not runs or not all(isinstance(run, str | os.PathLike) for run in runs):
        raise UsageError("give an Agent or a path, or a list of those.")
    for name, value, choices in (("x", x, X_AXES), ("band", band, BANDS)):
        if value not in choices:
            raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    require("plot", "plot", "matplotlib")
    from a2c.experiments.plot import plot_runs

    return plot_runs(list(map(os.fspath, runs)), out, metric, x, band, title)


@_for_python
@_callers_state_kept()
def export(
    agent_or_run: "Agent | PathLike",
    out: PathLike,
    *,
    env: "Callable[..., Env] | None" = None,
    network: type | str | None = None,
    network_kwargs: Mapping[str, Any] | None = None,
    trust: bool = False,
    publish_args: str | Sequence[str] = (),
    **options: Any,
) -> None:
    """Writes an agent as a .pt, an .onnx or a folder to publish, as the `export` command does.

    A folder's games take `episodes`, `deterministic`, `seed` and the changes of `evaluate`. A
    folder and ONNX hold only those text arguments that `publish_args` names.
    """
    from a2c.outputs.export import export as export_policy

    with quietly(options.pop("quiet", False)):
        for setting in (EPISODES, SETTINGS["seed"]):
            if setting.name in options:
                options[setting.name] = setting.read(options[setting.name])
        export_policy(
            lambda: _policy_of(agent_or_run, env, network, network_kwargs, trust),
            out,
            lambda: False,
            _for_env(options, env),
            PUBLISH_ARGS.read(publish_args),
        )


def _policy_of(
    agent_or_run: object,
    env: Any = None,
    network: type | str | None = None,
    network_kwargs: Mapping[str, Any] | None = None,
    trust: bool = False,
    kinds: str = "an Agent or a path",
) -> "InferencePolicy":
    """Returns a policy whose use leaves an agent undisturbed. It plays in `env`, if given."""
    from a2c.agent import Agent
    from a2c.evaluation.policy import InferencePolicy

    if isinstance(agent_or_run, Agent):
        policy = agent_or_run._policy.fork()
        policy.is_trusted |= trust
    elif isinstance(agent_or_run, str | os.PathLike):
        policy = InferencePolicy.load(agent_or_run, network, network_kwargs, trust)
    else:
        raise UsageError(f"give {kinds}, not a {type(agent_or_run).__name__}.")
    if env is not None:
        policy.env = env
    return policy


def _score_function(
    function: Callable[[Any], Any], episodes: int, seed: int, env: Any, changes: dict[str, Any]
) -> dict[str, Any]:
    from a2c.envs.actions import ActionMapper
    from a2c.envs.expert import Expert
    from a2c.evaluation.games import BLOCK
    from a2c.evaluation.saved_env import score_in

    if env is None and not changes.keys() & {"env_name", "world", "stages"}:
        raise UsageError("a function has no environment of its own, so give one as env.")
    changes = dict(changes)
    if "num_processes" in changes:
        changes["eval_processes"] = min(Config(**changes).num_processes, BLOCK)
    config, vec_config = _env_of(Config(**changes, seed=seed), env)
    expert = Expert(function, ActionMapper(vec_config.spaces.action_space, config.action_scale))
    result = score_in(expert, config, vec_config, episodes, lambda: False)
    assert result is not None
    return result.to_plain()


def _env_of(config: Config, env: Any = None) -> tuple[Config, VecEnvConfig]:
    """Resolves the settings as `train` would, without its checks of this machine."""
    chosen = chosen_settings(config)
    # A loaded agent's settings are whole, and may name the files of another machine.
    is_whole = saved_settings(config).keys() <= chosen.keys()
    sources = Sources(None, None, None) if is_whole else read_sources(config, None)
    config, env_config, spaces, _ = resolve_with(sources, chosen, env, 1)
    return config, VecEnvConfig(env_config, spaces, 1, config.seed, config.env_timeout)


def _is_env_id(text: str) -> bool:
    return bool(re.search(r"-v\d+$", text)) and not as_path(text).exists()


def _for_env(changes: dict[str, Any], env: Any) -> dict[str, Any]:
    return changes if env is None else changes | {"env_name": FROM_PYTHON}


def _checked(config: Config, trust: bool) -> Config:
    if not isinstance(config, Config):
        raise UsageError(f"config must be an a2c.Config, not a {type(config).__name__}.")
    return replace(config, trust=True) if trust else config
