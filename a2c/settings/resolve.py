"""Turns the settings that a user chose into all the settings of a run.

    defaults | recipe | --init-from | protocol | resumed run | file | flags  ->  checked  ->  Config

A later source wins. The recipe depends only on the preset, the algorithm and the kind of
environment, so any other setting changes nothing but itself.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from a2c.environments import applies_to, env_config_of, probe_env
from a2c.envs.classes import ClassName, split_arguments
from a2c.envs.config import FROM_PYTHON, EnvConfig
from a2c.envs.env_spaces import EnvSpaces, check_not_pettingzoos
from a2c.envs.mario.ids import with_stage_in_id
from a2c.envs.wrappers import inner_attribute, is_vector_env
from a2c.errors import UsageError
from a2c.settings.allow_list import SETTINGS_WITH_ARGUMENTS, check_arguments_given
from a2c.settings.checks import check_algorithm, check_combination, check_nothing_is_ignored
from a2c.settings.config import DEFAULTS, SETTINGS, Config, is_own_class, parent_algorithm
from a2c.settings.protocols import protocol_settings
from a2c.settings.recipes import Settings, kind_of, recipe_for, sized_for, with_replay_method

# A vector environment from Python is played as it is, so these cannot apply to it.
NEED_OUR_OWN_ENVIRONMENTS = (
    *("env_kwargs", "env_wrapper", "max_episode_length"),
    *("num_workers", "frontier_steps", "self_imitation_coef"),
)


class Resolved(NamedTuple):
    """A run's settings, with the environment that they describe."""

    config: Config
    env: EnvConfig
    spaces: EnvSpaces
    recipe: tuple[str, ...]  # The words that chose the tables of recipes.toml.


def resolve(
    chosen: Settings,
    resumed: Settings | None = None,
    given: Any = None,
    ranks: int = 1,
    inherited: Settings | None = None,
    fit: Callable[[Config, EnvSpaces], EnvSpaces] = lambda config, spaces: spaces,
) -> Resolved:
    """Tries the environment, applies its recipe, and raises `UsageError` if the run cannot work.

    `resumed` are the settings of a run that goes on, and `inherited` those of --init-from. `given`
    is an environment from Python. `fit` matches the environment's spaces to any saved weights.
    """
    settings = _merge_sources(chosen, resumed, given, ranks, inherited or {})
    config = Config(**settings)
    check_arguments_given(config, *SETTINGS_WITH_ARGUMENTS)
    settings.pop("unpublished_args", None)

    # An emulator is made with settings of its recipe, so it says what kind it is beforehand.
    family = env_config_of(config, given).family
    words = [*_method_words(config, settings), family.name if family else "gymnasium"]
    env = env_config_of(Config(**recipe_for(words) | settings), given)
    of_family = list(family.recipe_words(env.emulator_arguments)) if family else []
    made_with: Settings = recipe_for([*words, *of_family]) | {"observation_mask": True} | settings
    env = env_config_of(Config(**made_with), given)
    spaces = probe_env(env, config.env_timeout)
    if not family:  # Its recipe may resize its images, which changes their kind.
        frame_size = (DEFAULTS | recipe_for([*words, *kind_of(spaces)]) | settings)["frame_size"]
        spaces = replace(spaces, frame_size=frame_size)
    spaces = fit(config, spaces)

    words += [word for word in of_family if word not in ("image", "vector")] + kind_of(spaces)
    words = with_replay_method(words, settings)
    recipe = DEFAULTS | recipe_for(words)
    recipe |= sized_for(recipe, words, spaces, config.num_processes)
    recipe |= {"frame_size": spaces.frame_size, "crop": made_with.get("crop", False)}
    if str(spaces.simulator_device).startswith("cuda") and not config.no_cuda and ranks == 1:
        recipe["device"] = spaces.simulator_device
    from_recipe = {name: value for name, value in recipe.items() if value != DEFAULTS[name]}
    config = Config(**from_recipe | settings)

    unasked = recipe | (inherited or {}) | (resumed or {})
    check_combination(config, spaces, chosen)
    check_algorithm(config, spaces, unasked, ranks)
    check_nothing_is_ignored(config, chosen, unasked)
    return Resolved(config, env_config_of(config, given), spaces, tuple(words))


def with_game_named(chosen: Settings, saved_name: str | None = None) -> Settings:
    """Sets `env_name` from --world, --stage and --stages, or from a preset that has a game."""
    of_preset = recipe_for([chosen.get("preset") or ""]).get("env_name")
    return with_stage_in_id(chosen, chosen.get("env_name") or saved_name or of_preset)


def evaluation_config(config: Config, eval_env: Any = None) -> Config:
    """Returns `config` with the environment that its evaluations play in as its own."""
    kwargs = dict(config.eval_env_kwargs)
    if eval_env is not None:
        wrappers = () if is_vector_env(eval_env) else config.env_wrapper
        return replace(config, env_name=FROM_PYTHON, env_kwargs=kwargs, env_wrapper=wrappers)
    # An argument of evaluations that was not published must not fall back on training's.
    lacking = [each.removeprefix("eval_") for each in config.unpublished_args]
    kept = {
        name: value
        for name, value in config.env_kwargs.items()
        if f"eval_env_kwargs.{name}" not in config.unpublished_args
    }
    return replace(config, env_kwargs=kept | kwargs, unpublished_args=tuple(dict.fromkeys(lacking)))


def _method_words(config: Config, settings: Settings) -> list[str]:
    words = [config.preset or "no-preset", parent_algorithm(config.algo)]
    # As in SB3-Contrib, PPO with an LSTM counts as an algorithm of its own.
    is_recurrent = (recipe_for(words) | settings).get("recurrent_policy")
    return [*words, "recurrent"] if "ppo" in words and is_recurrent else words


def _merge_sources(
    chosen: Settings, resumed: Settings | None, given: Any, ranks: int, inherited: Settings
) -> Settings:
    """Returns all the settings that outrank the recipe."""
    if given is not None:
        chosen = _with_given(chosen, given, ranks)
    chosen = with_game_named(_with_acktr_as_preset(chosen), (resumed or {}).get("env_name"))
    if resumed is not None:
        chosen = _with_saved_arguments(chosen, resumed)
        _check_can_change(chosen, resumed)
        if chosen.keys() & {"device", "no_cuda"}:  # Either flag replaces both.
            resumed = {k: v for k, v in resumed.items() if k not in ("device", "no_cuda")}
        chosen = resumed | chosen
    chosen = protocol_settings(chosen) | chosen
    if inherited:
        family = env_config_of(Config(**chosen), given).family
        chosen = _for_family(inherited, family.name if family else "gymnasium") | chosen
    return chosen


def _with_given(chosen: Settings, given: Any, ranks: int) -> Settings:
    implied: Settings = {"env_name": FROM_PYTHON}
    if is_vector_env(given):
        implied |= {name: DEFAULTS[name] for name in NEED_OUR_OWN_ENVIRONMENTS}
        implied["num_processes"] = int(inner_attribute(given, "num_envs")) * ranks
        implied["vec_env"] = "serial"
    elif not callable(given):
        check_not_pettingzoos(given)
        raise UsageError(
            "env must be a function that makes an environment, or a vector environment such as "
            f"Gymnasium's or Stable-Baselines3's, not a {type(given).__name__}."
        )
    for name, value in implied.items():
        if chosen.get(name, value) != value:
            raise UsageError(f"{name}={chosen[name]!r} cannot apply to the env that was given.")
    return chosen | implied


def _with_acktr_as_preset(chosen: Settings) -> Settings:
    if chosen.get("algo") != "acktr":
        return chosen
    if chosen.get("preset") not in (None, "acktr"):
        raise UsageError(
            "--algo acktr stands for --preset acktr, so it cannot go with --preset "
            f"{chosen['preset']}. Drop one of the two."
        )
    return chosen | {"algo": "a2c", "preset": "acktr"}


def _for_family(inherited: Settings, family: str) -> Settings:
    """Drops the settings that are for other families. An emulator's recipe scales its rewards."""
    kept = {name: value for name, value in inherited.items() if applies_to(family, name)}
    if family != "gymnasium":
        kept.pop("normalize_rewards", None)
    return kept


def _check_can_change(chosen: Settings, resumed: Settings) -> None:
    for name, value in chosen.items():
        setting = SETTINGS[name]
        before: Any = resumed.get(name, setting.default)
        if setting.fixed and value != before and not _is_same_part(name, before, value):
            raise UsageError(
                f"this run has {setting.flag} {before}, and its saved state depends on that, so "
                f"it cannot continue with {value}. Leave it out, or start a new run from its "
                "weights with --init-from."
            )


def _is_same_part(name: str, before: Any, now: Any) -> bool:
    """A user's class may have moved, or been renamed. Loading its state shows whether it fits."""
    if name in ("network", "algo"):
        return is_own_class(before) and is_own_class(now)
    return name == "objective" and list(map(_arguments, before)) == list(map(_arguments, now))


def _arguments(text: str) -> str:
    return "".join(split_arguments(text)[1].split())


def _with_saved_arguments(chosen: Settings, resumed: Settings) -> Settings:
    """Gives the classes that are named again for a resume the JSON arguments that they had."""
    for name in ("objective", "env_wrapper"):
        saved = resumed.get(name, ())
        if saved and len(chosen.get(name, ())) == len(saved):
            chosen = chosen | {name: tuple(map(_with_arguments_of, saved, chosen[name]))}
    return chosen


def _with_arguments_of(saved: str, named: str) -> str:
    arguments = split_arguments(saved)[1]
    if split_arguments(named)[1] or not arguments:
        return named
    text = f"{named} {arguments}"
    return ClassName(text, named.cls) if isinstance(named, ClassName) else text
