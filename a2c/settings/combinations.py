"""Refuses settings that are each valid, but cannot work together."""

from a2c.envs.actions import ActionMapper
from a2c.envs.env_spaces import EnvSpaces
from a2c.errors import UnusedSetting, UsageError
from a2c.settings.algorithms import ALGORITHMS, REPLAY_SETTINGS
from a2c.settings.config import SETTINGS, Config, is_own_class
from a2c.settings.protocols import argument_name

SMALLEST_SIDES = {"nature": 36, "small-impala": 18}


def check_family_settings(config: Config, family: str | None) -> None:
    """Refuses a setting that is for another emulator than `family`, such as --crop for Mario."""
    others = dict.fromkeys(("load_from_previous_stage", "target_flag_rate"), ("mario",))
    others["protocol"] = ("atari",)
    for name, setting in SETTINGS.items():
        families = others.get(name, setting.families)
        if families and getattr(config, name) != setting.default and family not in families:
            raise UsageError(
                f"{setting.flag} is for {' and '.join(families)} games only, not for "
                f"{config.env_name}."
            )
    sticky, name = config.sticky_actions, argument_name("sticky_actions")
    if sticky is not None and config.env_kwargs.get(name, sticky) != sticky:
        raise UsageError(f"--sticky-actions contradicts {name} in --env-kwargs. Drop one of them.")


def check_combination(config: Config, spaces: EnvSpaces) -> None:
    """Refuses settings that contradict each other or the environment's spaces."""
    if config.num_frames < (batch := config.num_steps * config.num_processes):
        raise UsageError(
            f"--num-frames {config.num_frames} is less than one update of --num-steps x "
            f"--num-processes = {batch} steps."
        )
    if config.no_cuda and config.device not in ("auto", "cpu"):
        raise UsageError(f"--no-cuda contradicts --device {config.device}.")
    if config.eval_interval and not config.eval_episodes:
        raise UsageError("--eval-interval needs --eval-episodes above 0.")
    if config.lr_schedule == "imitation" and not config.self_imitation_coef:
        raise UsageError(
            "--lr-schedule imitation needs --self-imitation-coef. Give another, such as inverse."
        )
    ActionMapper(spaces.action_space, config.action_scale)  # Refuses a list of the wrong length.
    if config.epsilon and not spaces.actions.nvec:
        raise UsageError(
            f"--epsilon needs discrete actions, and those of {config.env_name} are continuous."
        )
    if config.replay_method == "mac" and spaces.actions.reals:
        raise UsageError(
            f"--replay-method mac needs discrete actions, and {config.env_name} has continuous "
            "ones. Use --replay-method v-trace."
        )
    if config.replay_method == "mac" and config.normalize_advantages:
        raise UsageError("--replay-method mac has no advantages for --normalize-advantages.")
    is_scaled = config.clip_rewards or config.normalize_rewards
    if config.replay_method == "mac" and config.replay_ratio and not is_scaled:
        raise UsageError(
            "--replay-method mac needs --clip-rewards or --normalize-rewards, so that the returns "
            "fit its critic's bins."
        )
    if config.observation_mask and not spaces.mask_part:
        raise UsageError(
            f"--observation-mask needs a part of the observation called action_mask that fits the "
            f"discrete actions, and {config.env_name} has none."
        )
    _check_network(config, spaces)
    _check_add_ons(config, spaces)


def _check_network(config: Config, spaces: EnvSpaces) -> None:
    obs_format, is_own = spaces.observations, is_own_class(config.network)
    images = [obs_format.shape] if obs_format.is_image else obs_format.inner_images
    if not images and config.network != "mlp" and not is_own:
        raise UsageError(
            f"--network {config.network} needs images, and {config.env_name} gives vectors. "
            "Use --network mlp."
        )
    if not images and config.frame_size is not None:
        raise UsageError(f"--frame-size needs images, and {config.env_name} gives vectors.")
    least = SMALLEST_SIDES.get(config.network, 0)
    if any(min(shape[:2]) < least for shape in images):
        raise UsageError(
            f"--network {config.network} needs images of {least} pixels a side or more. "
            "Use --network small."
        )
    if config.random_shift and config.replay_ratio:
        if not obs_format.is_image or config.encoder_from:
            raise UsageError(
                "--random-shift needs observations that are one image, and no --encoder-from. "
                "Give --random-shift 0."
            )
        if 2 * config.random_shift >= min(obs_format.shape[:2]):
            raise UsageError("--random-shift must be less than half of the image's side.")
    if config.encoder_from and (not obs_format.is_image or config.network == "mlp"):
        raise UsageError(
            "--encoder-from needs observations that are one image, and a convolutional --network."
        )
    if config.network_kwargs and not is_own:
        raise UsageError(
            f"--network-kwargs is for a class of your own, and not for --network {config.network}. "
            "Its size is set by --hidden-size and, for an MLP, --hidden-layers."
        )


def _check_add_ons(config: Config, spaces: EnvSpaces) -> None:
    if config.curiosity and config.optimizer == "kfac":
        raise UsageError(
            "--optimizer kfac cannot train curiosity's networks, which the policy's Fisher matrix "
            "says nothing about. Use another --optimizer."
        )
    if not config.extrinsic_coef and not (config.curiosity or config.objective):
        raise UsageError("--extrinsic-coef 0 leaves no reward to learn from. Add --curiosity.")
    obstacle = None
    if config.recurrent_policy:
        obstacle = "--recurrent-policy"
    elif config.optimizer == "kfac":
        obstacle = "K-FAC"
    elif spaces.actions.reals:
        obstacle = "continuous actions, whose noise it would shrink to 0"
    if config.self_imitation_coef and obstacle:
        raise UsageError(
            f"self-imitation, which --preset turbo also uses for Mario, cannot go with {obstacle}. "
            "Give --self-imitation-coef 0."
        )


def has_user_parts(config: Config) -> bool:
    """Returns whether the run has an encoder or an objective of the user's own."""
    return is_own_class(config.network) or bool(config.objective)


def check_nothing_is_ignored(config: Config, inherited: Config) -> None:
    """Refuses a setting that would have no effect, such as --alpha with Adam.

    `inherited` has the values of the preset or the resumed run, which nobody asked for now.
    """
    has_mlp = config.network == "mlp" or (config.encoder_from and not is_own_class(config.network))
    is_mac = config.replay_ratio and config.replay_method == "mac"
    needs = {
        **{
            name: (f"--algo {algo}", config.algo == algo)
            for algo, rules in ALGORITHMS.items()
            for name in rules.own_settings
        },
        **dict.fromkeys(REPLAY_SETTINGS, ("--replay-ratio", config.replay_ratio)),
        "target_tau": ("--replay-method mac", is_mac),
        "layer_norm": ("a built-in --network", not is_own_class(config.network)),
        "hidden_layers": ("--network mlp", has_mlp),
        "frozen_network": ("--encoder-from", config.encoder_from),
        "init_encoder_only": ("--init-from", config.init_from or config.load_from_previous_stage),
        "alpha": ("an RMSprop --optimizer", config.optimizer.startswith("rmsprop")),
        "eps": ("an --optimizer other than kfac", config.optimizer != "kfac"),
        "curiosity_eta": ("--curiosity", config.curiosity),
        "curiosity_beta": ("--curiosity", config.curiosity),
        "curiosity_lambda": ("--curiosity", config.curiosity),
        "imitated_successes": ("--self-imitation-coef", config.self_imitation_coef),
        "rank_reg_coef": ("--rank-reg-type", config.rank_reg_type),
        **dict.fromkeys(
            ("eval_deterministic", "eval_env_kwargs", "eval_processes"),
            ("--eval-episodes above 0", config.eval_episodes),
        ),
    }
    for name, (companion, is_there) in needs.items():
        unasked = SETTINGS[name].default, getattr(inherited, name)
        if not is_there and getattr(config, name) not in unasked:
            raise UnusedSetting.of(name, f"{SETTINGS[name].flag} does nothing without {companion}.")
