"""Combines the sources of settings, and refuses combinations that cannot work."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from a2c.archive.runner import Archiving
from a2c.envs.class_names import ClassName
from a2c.envs.class_spec import split_arguments
from a2c.envs.contract import check_not_pettingzoos
from a2c.envs.env_spaces import EnvSpaces, probe
from a2c.envs.families import emulator_family
from a2c.envs.mario.ids import MarioId
from a2c.envs.registry import locate
from a2c.envs.spec import FROM_PYTHON, EnvSpec, inner_attribute, is_vector_env
from a2c.errors import UnusedSetting, UsageError
from a2c.settings.algorithms import ALGORITHMS, Overrides, algorithm_defaults, rules_of
from a2c.settings.allow_list import SETTINGS_WITH_ARGUMENTS, check_arguments_given
from a2c.settings.combinations import (
    SMALLEST_SIDES,
    check_combination,
    check_family_settings,
    check_nothing_is_ignored,
)
from a2c.settings.config import SETTINGS, Config, is_own_class
from a2c.settings.presets import (
    FAMILY_DEFAULTS,
    PRESET_GAMES,
    PRESETS,
    companion_defaults,
    overrides_for,
)
from a2c.settings.protocols import argument_name, protocol_settings
from a2c.simulators.choose import probe_vector

NEED_OUR_OWN_ENVIRONMENTS = (
    "env_kwargs",
    "env_wrapper",
    "max_episode_length",
    "num_workers",
    "frontier_steps",
    "self_imitation_coef",
)


def resolve(
    chosen: Overrides,
    resumed: Overrides | None = None,
    given: Any = None,
    ranks: int = 1,
    inherited: Overrides | None = None,
    fit: Callable[[Config, EnvSpaces], EnvSpaces] = lambda config, spaces: spaces,
) -> tuple[Config, EnvSpec, EnvSpaces]:
    """Returns the settings that a run will use, its environment, and that environment's spaces.

    A later source wins: the defaults, the environment family's, the algorithm's, the preset,
    those `inherited` with --init-from, the protocol, the `resumed` run's, and the `chosen` ones.
    `given` is an environment from Python, in place of --env-name. `fit` matches its spaces to any
    saved weights.
    """
    if given is not None:
        chosen = _with_given(chosen, given, ranks)
    chosen = with_game_named(_with_acktr_as_preset(chosen), resumed or {})
    if resumed is not None:
        chosen = _with_saved_arguments(chosen, resumed)
        _check_can_change(chosen, resumed)
        chosen = _without_stale_device(resumed, chosen) | chosen
    chosen = protocol_settings(chosen) | chosen
    if inherited:
        chosen = _for_family(inherited, env_spec(Config(**chosen), given)) | chosen
    config = Config(**chosen)
    check_arguments_given(config, *SETTINGS_WITH_ARGUMENTS)
    chosen = {name: value for name, value in chosen.items() if name != "unpublished_args"}
    # Defaults depend on the observations and can resize them, so this may take two looks.
    draft = replace(env_spec(config, given), observation_mask=chosen.get("observation_mask", True))
    family = emulator_family(draft)
    look = probe_vector if draft.is_vector else partial(probe, timeout=config.env_timeout)
    check_family_settings(config, family)
    shows_screen = family and draft.kwargs.get("obs_type") != "ram"
    spaces = None if shows_screen else look(draft)
    traits = {family or "no-emulator", *(_traits(spaces) if spaces else {"image"})}
    spec = env_spec(_with_defaults(traits, chosen), given)
    if spaces is None or spec.frame_size != draft.frame_size:
        spaces = look(replace(spec, observation_mask=draft.observation_mask))
    spaces = fit(config, spaces)
    traits = {family or "no-emulator", *_traits(spaces)}
    if not family and "image" in traits and not _nature_reads_all(spaces.observations.shape[:2]):
        traits.add("image-that-nature-crops")
    if family == "mario" and _has_noise(chosen):
        traits.add("mario-with-noise")
    elif family == "mario" and _learns_by_heart(_with_defaults(traits, chosen)):
        traits.add("mario-by-heart")
    traits |= _replay_traits(traits, chosen)
    config = _with_defaults(traits, chosen)
    spec = replace(spec, observation_mask=config.observation_mask)
    suited = rules_of(config).defaults_for_spaces(config, spaces)
    if device := spaces.simulator_device:
        suited |= rules_of(config).defaults_for_simulator(config)
        if spaces.has_loose_bounds:
            suited["action_scale"] = "loose"
        if device.startswith("cuda") and not config.no_cuda and ranks == 1:
            suited["device"] = device
    config = replace(config, **{name: v for name, v in suited.items() if name not in chosen})
    spec = replace(spec, action_scale=config.action_scale)
    check_combination(config, spaces)
    rules_of(config).check(config, ranks)
    for algo, rules in ALGORITHMS.items():
        if "algo" not in chosen and (names := [n for n in rules.own_settings if n in chosen]):
            message = f"{SETTINGS[names[0]].flag} does nothing without --algo {algo}."
            raise UnusedSetting.of(names[0], message)
    unasked = resumed or {"preset": config.preset, "algo": config.algo} | (inherited or {})
    check_nothing_is_ignored(config, _with_defaults(traits, unasked))
    return config, spec, spaces


def env_spec(config: Config, given: Any = None) -> EnvSpec:
    """Describes the environment that `config` asks for."""
    options = {
        argument_name(name): getattr(config, name)
        for name, setting in SETTINGS.items()
        if setting.families and getattr(config, name) != setting.default
    }
    if MarioId.parse(config.env_name):  # Its own default is not the setting's.
        options["noop_max"] = config.noop_max
    restores, imitates = config.frontier_steps > 0, config.self_imitation_coef > 0
    return locate(
        EnvSpec(
            config.env_name,
            options | dict(config.env_kwargs),
            config.env_wrapper,
            config.max_episode_length,
            config.frame_size,
            given=given,
            info_keys=config.info_keys,
            action_scale=config.action_scale,
            observation_mask=config.observation_mask,
            runner=Archiving(restores, config.frontier_penalties, imitates)
            if restores or imitates
            else None,
        )
    )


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


def _with_given(chosen: Overrides, given: Any, ranks: int) -> Overrides:
    implied: Overrides = {"env_name": FROM_PYTHON}
    if is_vector_env(given):
        implied |= {name: SETTINGS[name].default for name in NEED_OUR_OWN_ENVIRONMENTS}
        implied |= {
            "num_processes": int(inner_attribute(given, "num_envs")) * ranks,
            "vec_env": "serial",
        }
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


def _with_acktr_as_preset(chosen: Overrides) -> Overrides:
    if chosen.get("algo") != "acktr":
        return chosen
    if (preset := chosen.get("preset")) not in (None, "acktr"):
        raise UsageError(
            f"--algo acktr stands for --preset acktr, so it cannot go with --preset {preset}. "
            "Drop one of the two."
        )
    return chosen | {"algo": "a2c", "preset": "acktr"}


def _for_family(settings: Overrides, spec: EnvSpec) -> Overrides:
    """Drops the settings that are for other families than the one of `spec`."""
    if family := emulator_family(spec):  # The preset decides how an emulator's rewards are scaled.
        settings = {name: value for name, value in settings.items() if name != "normalize_rewards"}
    return {
        name: value
        for name, value in settings.items()
        if not SETTINGS[name].families or family in SETTINGS[name].families
    }


def with_game_named(chosen: Overrides, resumed: Overrides) -> Overrides:
    """Turns --world, --stage, --stages and a preset's own game into --env-name."""
    preset_game = PRESET_GAMES.get(chosen.get("preset") or "")
    name = chosen.get("env_name") or resumed.get("env_name") or preset_game
    mario = MarioId.parse(name) if name else MarioId()
    if chosen.get("stages") and mario:
        if chosen.get("world") or chosen.get("stage"):
            raise UsageError("--stages cannot go with --world or --stage. Drop one of the two.")
        name = str(replace(mario, target=None))
    elif chosen.get("world") or chosen.get("stage"):
        if mario is None:
            raise UsageError(f"--world and --stage are for Super Mario Bros., not for {name}.")
        world, stage = mario.target or (1, 1)
        target = chosen.get("world") or world, chosen.get("stage") or stage
        name = str(replace(mario, target=target, random_stages=False))
    return chosen | {"env_name": name} if name else chosen


def _traits(spaces: EnvSpaces) -> set[str]:
    obs_format = spaces.observations
    traits = {"continuous"} if spaces.actions.reals else set()
    if spaces.mask_part:
        traits.add("mask-in-observation")
    if not obs_format.is_image:
        return traits | {"nested-image" if obs_format.inner_images else "vector"}
    if min(obs_format.shape[:2]) < SMALLEST_SIDES["nature"]:
        traits.add("tiny-image")
    if obs_format.shape[2] > 3 and obs_format.dtype == "uint8":
        traits.add("stacked-image")
    return traits | {"image"}


def _nature_reads_all(sides: tuple[int, ...]) -> bool:
    """Its last convolution sees 36 pixels at every eighth, and so misses any that are left over."""
    return all((side - SMALLEST_SIDES["nature"]) % 8 == 0 for side in sides)


def _has_noise(chosen: Overrides) -> bool:
    options = chosen | chosen.get("env_kwargs", {})
    return any(map(options.get, ("noop_max", "sticky_actions", argument_name("sticky_actions"))))


def _learns_by_heart(config: Config) -> bool:
    is_searched = config.frontier_steps > 0 and config.algo == "a2c"
    return is_searched and config.self_imitation_coef > 0 and config.imitated_successes == 1


def _replay_traits(traits: set[str], chosen: Overrides) -> set[str]:
    """Atari and noisy Mario get the mean actor-critic, unless a chosen setting rules that out."""
    if chosen.get("replay_ratio") == 0 or chosen.get("replay_method") == "v-trace":
        return set()
    is_clipped = chosen.get("clip_rewards", "atari" in traits)
    is_unscaled = not (is_clipped or chosen.get("normalize_rewards", True))
    needs_v_trace = is_unscaled or chosen.get("normalize_advantages") or chosen.get("encoder_from")
    is_suited = {"atari", "image"} <= traits or {"mario-with-noise", "image"} <= traits
    if is_suited and "continuous" not in traits and not needs_v_trace:
        return {"mac", "mac-on-screens"}
    return {"mac"} if chosen.get("replay_method") == "mac" else set()


def _with_defaults(traits: set[str], chosen: Overrides) -> Config:
    preset = PRESETS.get(chosen.get("preset") or "", {})
    from_preset = overrides_for(traits, preset)
    if "vector" in traits:  # A console's RAM has no picture to resize.
        from_preset = {k: v for k, v in from_preset.items() if k not in ("frame_size", "crop")}
    asked = from_preset | chosen
    emulator = asked.get("env_kwargs", {}).get("mario_emulator", asked.get("mario_emulator"))
    if emulator == "nes-py" and "frontier_steps" not in chosen:  # It can save only one state.
        asked.pop("frontier_steps", None)
    if asked.get("recurrent_policy"):
        traits = traits | {"recurrent"}
    network = Config(**asked).network
    if "no-emulator" in traits and not preset:
        traits = traits | {"no-emulator-or-preset"}
        if "vector" not in traits and network != "mlp" and not is_own_class(network):
            traits = traits | {"convolutions-without-emulator-or-preset"}
    if "image" in traits and is_own_class(network):
        traits = traits | {"image-for-own-encoder"}
    defaults = overrides_for(traits, FAMILY_DEFAULTS)
    for companions in companion_defaults(asked):
        defaults |= companions
    defaults |= overrides_for(traits, algorithm_defaults(chosen.get("algo", "")))
    config = Config(**defaults | asked)
    fitted = ALGORITHMS[config.algo].fitted(config)
    return replace(config, **{name: value for name, value in fitted.items() if name not in asked})


def _check_can_change(chosen: Overrides, resumed: Overrides) -> None:
    for name, value in chosen.items():
        setting = SETTINGS[name]
        before: Any = resumed.get(name, setting.default)
        if setting.fixed and value != before and not _is_same_part(name, before, value):
            raise UsageError(
                f"this run has {setting.flag} {before}, and its saved state depends on that, so "
                f"it cannot continue with {value}. Drop the flag, or start a new run from its "
                "weights with --init-from."
            )


def _is_same_part(name: str, before: Any, now: Any) -> bool:
    """A user's class may have moved, or been renamed. Loading its state shows whether it fits."""
    if name == "network":
        return is_own_class(before) and is_own_class(now)
    if name != "objective":
        return False
    saved, given = (["".join(split_arguments(t)[1].split()) for t in ts] for ts in (before, now))
    return saved == given


def _with_saved_arguments(chosen: Overrides, resumed: Overrides) -> Overrides:
    """Gives the classes that are named again for a resume the JSON arguments that they had."""
    for name in ("objective", "env_wrapper"):
        if len(chosen.get(name, ())) == len(saved := resumed.get(name, ())) > 0:
            pairs = zip(chosen[name], saved, strict=True)
            chosen = chosen | {name: tuple(_with_arguments_of(then, now) for now, then in pairs)}
    return chosen


def _with_arguments_of(then: str, now: str) -> str:
    if split_arguments(now)[1] or not (arguments := split_arguments(then)[1]):
        return now
    return (
        ClassName(f"{now} {arguments}", now.cls)
        if isinstance(now, ClassName)
        else f"{now} {arguments}"
    )


def _without_stale_device(resumed: Overrides, chosen: Overrides) -> Overrides:
    """Drops the resumed run's device if one is chosen now, by --device or by --no-cuda."""
    device_settings = {"device", "no_cuda"}
    stale = device_settings if device_settings & chosen.keys() else set()
    return {name: value for name, value in resumed.items() if name not in stale}
