"""Rebuilds the environment that a saved agent was trained in, and scores the agent there."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from a2c.environments import best_back_end, env_config_of, open_envs, probe_env, spaces_for
from a2c.envs.config import FROM_PYTHON
from a2c.envs.env_spaces import check_are_separate
from a2c.envs.expert import Expert
from a2c.envs.make import family_name
from a2c.envs.vector.interface import VecEnvConfig
from a2c.envs.wrapper_state import OBSERVATIONS, CallersWrappers, check_has_wrappers, restored
from a2c.envs.wrappers import inner_attribute, is_vector_env
from a2c.errors import UsageError
from a2c.evaluation.games import BLOCK, Score, for_evaluation, play_games, showing_progress
from a2c.evaluation.policy import InferencePolicy
from a2c.runs.trust import check_names
from a2c.runtime.devices import using_threads
from a2c.runtime.process import usable_cores
from a2c.runtime.terminal import log_info
from a2c.settings.allow_list import check_arguments_given, without_arguments_of
from a2c.settings.config import Config, chosen_settings
from a2c.settings.protocols import argument_name
from a2c.settings.recipes import recipe_for
from a2c.settings.resolve import evaluation_config, with_game_named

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
    vec_config: VecEnvConfig | None = None,
) -> Score | None:
    """Plays `episodes` games in new environments, or in the caller's vector. None if stopped.

    `vec_config` is what `vec_config_for` returns, if the caller has that already.
    """
    config = changed_config(policy, changes)
    vec_config = vec_config or vec_config_for(policy, seed, changes)
    with using_threads(policy.threads()):
        return score_in(
            policy, config, vec_config, episodes, should_stop, deterministic=deterministic
        )


def score_in(
    policy: InferencePolicy | Expert,
    config: Config,
    vec_config: VecEnvConfig,
    episodes: int,
    should_stop: Callable[[], bool],
    *,
    deterministic: bool = False,
) -> Score | None:
    """Opens environments like those of `vec_config`, and plays `episodes` games in them."""
    episodes = max(episodes, vec_config.env.num_levels)
    vec_config = for_evaluation(vec_config, episodes, config.eval_processes)
    if vec_config.size > 1:
        check_are_separate(vec_config.env, vec_config.env, config.env_timeout)
    back_end = best_back_end(vec_config, usable_cores()) if vec_config.size > 1 else "serial"
    with (
        closing(open_envs(back_end, vec_config, usable_cores())) as envs,
        showing_progress(episodes, should_stop) as after_step,
    ):
        result = play_games(policy, envs, episodes, after_step, deterministic=deterministic)
    return None if result is None else Score(result, config)


def vec_config_for(policy: InferencePolicy, seed: int, changes: dict[str, Any]) -> VecEnvConfig:
    """Describes one environment like those that `policy` is evaluated in, or the caller's vector.

    `changes` replace the run's settings, except that `env_kwargs` for the same environment are
    merged over its own, unless they are empty.
    `UsageError` is raised if the policy cannot play the result.
    """
    config = changed_config(policy, changes)
    given = policy.env if config.env_name == FROM_PYTHON else None
    if is_vector_env(given):
        return _callers_vec_config(policy, config, seed, changes)
    if policy.had_eval_env and not changes.keys() & {"env_name", "env_kwargs"}:
        log_info(
            "Warning: the run was evaluated in its eval_env, and these games are in training's "
            "environment. To score it as the run did, give that as env to a2c.evaluate."
        )
    dropped = [each for each in policy.config.env_wrapper if each not in config.env_wrapper]
    if dropped:
        log_info(f"--env-wrapper replaces the run's own, so {', '.join(dropped)} is left out.")
    check_arguments_given(config, "env_kwargs", "env_wrapper")
    names = {name: getattr(config, name) for name in ("env_name", "env_wrapper")}
    own_names = {name: value for name, value in names.items() if name in changes}
    check_names(own_names, names, policy.source, trust=policy.is_trusted)

    env, state = env_config_of(config, given), policy.wrapper_state
    if state.layers:
        trained_on = policy.spaces.observation_space
        restore = partial(restored, state=state, trained_on=trained_on, is_changed=bool(dropped))
        env = replace(env, restore=restore)
    spaces = probe_env(env, config.env_timeout)
    for warning in spaces.warnings:
        log_info(f"Warning: {warning}")
    if OBSERVATIONS in spaces.wrapper_roles and all(
        each.kind != OBSERVATIONS for each in state.layers
    ):
        log_info("Warning: the agent has no saved statistics, so the normalizer starts afresh.")
    source = f"the agent ({policy.config.env_name})"
    spaces = spaces_for(source, policy.spaces, spaces, config.env_name)
    return VecEnvConfig(env, spaces, 1, seed, config.env_timeout)


def _callers_vec_config(
    policy: InferencePolicy, config: Config, seed: int, changes: dict[str, Any]
) -> VecEnvConfig:
    """Describes the vector environment that the caller has given to play in."""
    for name, value in changes.items():
        if value and name not in ("env_name", "max_episode_length", "info_keys"):
            raise UsageError(f"{name} cannot apply to the vector environment that was given.")
    env = env_config_of(config, policy.env)
    with CallersWrappers(policy.env).borrowed():  # The probe's reset would change statistics.
        spaces = probe_env(env)
    spaces = spaces_for("the agent", policy.spaces, spaces, "the vector environment")
    check_has_wrappers(policy.wrapper_state.layers, spaces.wrapper_roles, is_changed=False)
    return VecEnvConfig(env, spaces, inner_attribute(policy.env, "num_envs"), seed)


def changed_config(policy: InferencePolicy, changes: dict[str, Any]) -> Config:
    """Returns the settings that `policy` plays under, with `changes` as in `vec_config_for`."""
    changes = chosen_settings(Config(**changes))
    # An environment from Python outranks the run's own, unless the user names one now.
    config = evaluation_config(policy.config, None if "env_name" in changes else policy.eval_env)
    fixed = [name for name in changes if name not in CHANGEABLE]
    if fixed:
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
    changes = with_game_named(changes, config.env_name)
    if names_game or changes["env_name"] != config.env_name:
        changes.setdefault("stages", ())
    family = family_name(changes["env_name"])
    if family != family_name(config.env_name):  # The emulator gets its own defaults.
        changes = {k: v for k, v in recipe_for([family]).items() if k in CHANGEABLE} | changes
    # Every game is from its true start, and nothing is learnt from it.
    return replace(config, frontier_steps=0, self_imitation_coef=0.0, **changes)
