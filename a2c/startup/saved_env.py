"""Rebuilds the environment that a saved agent was trained in, and scores the agent there."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from a2c.envs.env_spaces import check_are_separate, probe
from a2c.envs.families import emulator_family
from a2c.envs.mario.ids import MarioId, read_stages
from a2c.envs.spec import FROM_PYTHON, inner_attribute, is_vector_env
from a2c.envs.vector.choose import best_back_end
from a2c.envs.vector.protocol import VecEnvSpec
from a2c.envs.wrapper_state.callers import CallersWrappers
from a2c.envs.wrapper_state.saved import OBSERVATIONS
from a2c.envs.wrapper_state.wrappers import check_has_wrappers, restored
from a2c.errors import UsageError
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.scoring import BLOCK, Score, evaluate, evaluation_spec
from a2c.runs.trust import check_imports, remember_modules
from a2c.runtime.devices import using_threads
from a2c.runtime.machine import usable_cores
from a2c.runtime.terminal import log_info
from a2c.settings.allow_list import check_arguments_given, without_arguments_of
from a2c.settings.combinations import check_family_settings
from a2c.settings.config import Config, chosen_settings
from a2c.settings.protocols import argument_name
from a2c.settings.resolve import env_spec, evaluation_config, with_game_named
from a2c.simulators.choose import open_envs, probe_vector
from a2c.startup.compatibility import check_wrappers_write_nothing, spaces_for

# The settings that say where an agent plays. It depends on all the others.
CHANGEABLE = (
    *("env_name", "env_kwargs", "env_wrapper", "max_episode_length", "info_keys"),
    *("world", "stage", "stages", "mario_emulator", "noop_max", "sticky_actions", "fire_reset"),
    "num_processes",
)


def score_policy(
    policy: InferencePolicy,
    episodes: int,
    seed: int,
    changes: dict[str, Any],
    should_stop: Callable[[], bool],
    *,
    deterministic: bool,
    vec_spec: VecEnvSpec | None = None,
) -> Score | None:
    """Plays `episodes` games in new environments, or in the caller's vector. None if stopped.

    `vec_spec` is what `vec_spec_for` returns, if the caller has that already.
    """
    config = changed_config(policy, changes)
    vec_spec = vec_spec or vec_spec_for(policy, seed, changes)
    with ExitStack() as stack:
        if vec_spec.spec.is_vector:
            stack.enter_context(CallersWrappers(vec_spec.spec.given).borrowed())
        episodes = games_to_play(vec_spec, episodes)
        vec_spec = evaluation_spec(vec_spec, episodes, config.eval_processes)
        if vec_spec.size > 1:
            check_are_separate(vec_spec.spec, vec_spec.spec, config.env_timeout)
        back_end = best_back_end(vec_spec) if vec_spec.size > 1 else "serial"
        envs = stack.enter_context(closing(open_envs(back_end, vec_spec, usable_cores())))
        stack.enter_context(using_threads(policy.threads()))
        result = evaluate(
            policy, envs, vec_spec, episodes, should_stop, deterministic=deterministic
        )
    return None if result is None else Score(result, config)


def vec_spec_for(policy: InferencePolicy, seed: int, changes: dict[str, Any]) -> VecEnvSpec:
    """Describes one environment like those that `policy` is evaluated in, or the caller's vector.

    `changes` replace the run's settings, except that `env_kwargs` for the same environment are
    merged over its own, unless they are empty.
    `UsageError` is raised if the policy cannot play the result.
    """
    config = changed_config(policy, changes)
    given = policy.env if config.env_name == FROM_PYTHON else None
    if is_vector_env(given):
        return _callers_vec_spec(policy, config, seed, changes)
    if policy.had_eval_env and not changes.keys() & {"env_name", "env_kwargs"}:
        log_info(
            "Warning: the run was evaluated in its eval_env, and these games are in training's "
            "environment. To score it as the run did, give that as env to a2c.evaluate."
        )
    if dropped := [each for each in policy.config.env_wrapper if each not in config.env_wrapper]:
        log_info(f"--env-wrapper replaces the run's own, so {', '.join(dropped)} is left out.")
    names = {name: getattr(config, name) for name in ("env_name", "env_wrapper")}
    remember_modules({name: value for name, value in names.items() if name in changes})
    if not policy.is_trusted:
        check_imports({n: value for n, value in names.items() if n not in changes}, policy.source)
    check_arguments_given(config, "env_kwargs", "env_wrapper")
    if "env_wrapper" not in changes:
        check_wrappers_write_nothing(config.env_wrapper)
    spec, state = env_spec(config, given), policy.wrapper_state
    if state.layers:
        trained_on = policy.spaces.observation_space
        restore = partial(restored, state=state, trained_on=trained_on, is_changed=bool(dropped))
        spec = replace(spec, restore=restore)
    check_family_settings(config, emulator_family(spec))
    spaces = probe(spec, config.env_timeout)
    for warning in spaces.warnings:
        log_info(f"Warning: {warning}")
    if OBSERVATIONS in spaces.wrapper_roles and all(
        each.kind != OBSERVATIONS for each in state.layers
    ):
        log_info("Warning: the agent has no saved statistics, so the normalizer starts afresh.")
    source = f"the agent ({policy.config.env_name})"
    spaces = spaces_for(source, policy.spaces, spaces, config.env_name)
    return VecEnvSpec(spec, spaces, 1, seed, config.env_timeout)


def _callers_vec_spec(
    policy: InferencePolicy, config: Config, seed: int, changes: dict[str, Any]
) -> VecEnvSpec:
    """Describes the vector environment that the caller has given to play in."""
    for name, value in changes.items():
        if value and name not in ("env_name", "max_episode_length", "info_keys"):
            raise UsageError(f"{name} cannot apply to the vector environment that was given.")
    with CallersWrappers(policy.env).borrowed():  # The probe's reset would change statistics.
        spaces = probe_vector(spec := env_spec(config, policy.env))
    spaces = spaces_for("the agent", policy.spaces, spaces, "the vector environment")
    check_has_wrappers(policy.wrapper_state.layers, spaces.wrapper_roles, is_changed=False)
    return VecEnvSpec(spec, spaces, inner_attribute(policy.env, "num_envs"), seed)


def games_to_play(vec_spec: VecEnvSpec, episodes: int) -> int:
    """Returns `episodes`, or more if that would leave one of Mario's --stages unplayed."""
    is_mario = emulator_family(vec_spec.spec) == "mario"
    stages = vec_spec.spec.kwargs.get("stages") if is_mario else None
    return max(episodes, len(read_stages(stages or ())))


def changed_config(policy: InferencePolicy, changes: dict[str, Any]) -> Config:
    """Returns the settings that `policy` plays under, with `changes` as in `vec_spec_for`."""
    changes = chosen_settings(Config(**changes))
    # An environment from Python outranks the run's own, unless the user names one now.
    config = evaluation_config(policy.config, None if "env_name" in changes else policy.eval_env)
    if fixed := [name for name in changes if name not in CHANGEABLE]:
        raise UsageError(
            f"{fixed[0]} cannot be changed for a trained agent. These can: {', '.join(CHANGEABLE)}."
        )
    if policy.env is not None and not (is_vector_env(policy.env) or callable(policy.env)):
        raise UsageError("env must be a function that makes one environment.")
    if is_vector_env(policy.env):  # It is played as it is.
        changes = {"env_kwargs": {}, "env_wrapper": ()} | changes
    if "num_processes" in changes:
        changes["eval_processes"] = min(changes.pop("num_processes"), BLOCK)
    # The run's own arguments would outrank the flags that are given now, and the other way round.
    replaced, given = set(map(argument_name, changes)), changes.get("env_kwargs")
    kept = {name: value for name, value in config.env_kwargs.items() if name not in replaced}
    if given is None or (given and changes.get("env_name", config.env_name) == config.env_name):
        changes["env_kwargs"] = kept | dict(given or {})
    else:
        changes["unpublished_args"] = without_arguments_of(config, "env_kwargs")
    if argument_name("sticky_actions") in (given or {}):
        changes.setdefault("sticky_actions", None)
    names_game = "env_name" in changes  # An agent of --stages has the whole game's name too.
    changes = with_game_named(changes, {"env_name": config.env_name})
    if names_game or changes["env_name"] != config.env_name:
        changes.setdefault("stages", ())
    if MarioId.parse(changes["env_name"]) and not MarioId.parse(config.env_name):
        changes.setdefault("noop_max", 0)
    # Every game is from its true start, and nothing is learnt from it.
    return replace(config, frontier_steps=0, self_imitation_coef=0.0, **changes)
