"""Refuses settings that are each valid, but cannot work together."""

from a2c.errors import UsageError
from a2c.settings.config import SETTINGS, Config, is_own_class
from envs.env_spaces import EnvSpaces

SMALLEST_SIDE_FOR_NATURE = 36
PPO_SETTINGS = ("ppo_epoch", "num_mini_batch", "clip_param")
REPLAY_SETTINGS = ("replay_size", "gradient_steps", "kl_coef")


def check_family_settings(config: Config, family: str | None) -> None:
    """Refuses a setting that is for another emulator than `family`, such as --crop for Mario."""
    mario_only = dict.fromkeys(("load_from_previous_stage", "target_flag_rate"), ("mario",))
    for name, setting in SETTINGS.items():
        families = mario_only.get(name, setting.families)
        if families and getattr(config, name) != setting.default and family not in families:
            raise UsageError(
                f"{setting.flag} is for {' and '.join(families)} games only, not for "
                f"{config.env_name}."
            )


def check_combination(config: Config, spaces: EnvSpaces) -> None:
    """Refuses settings that contradict each other or the environment's spaces."""
    obs_format, batch = spaces.observations, config.num_steps * config.num_processes
    images = [obs_format.shape] if obs_format.is_image else obs_format.inner_images
    smallest_side = min((min(shape[:2]) for shape in images), default=0)
    is_own, (most, unit) = is_own_class(config.network), most_minibatches(config)
    least_replay = (config.num_steps + config.num_stack) * config.num_processes
    without_imitation = (
        "--recurrent-policy" * config.recurrent_policy
        or "K-FAC" * (config.optimizer == "kfac")
        or "continuous actions, whose noise it would shrink to 0" * (not spaces.actions.nvec)
    )
    without_replay = (
        ("--algo ppo, which reuses its own rollouts" if config.algo == "ppo" else "")
        or (
            "--recurrent-policy, whose old states are not stored" if config.recurrent_policy else ""
        )
        or (
            "K-FAC, whose Fisher matrix is of the fresh rollout"
            if config.optimizer == "kfac"
            else ""
        )
    )
    problems = {
        f"--num-frames {config.num_frames} is less than one update of --num-steps x "
        f"--num-processes = {batch} steps.": config.num_frames < batch,
        f"--no-cuda contradicts --device {config.device}.": (
            config.no_cuda and config.device not in ("auto", "cpu")
        ),
        f"--network {config.network} needs images, and {config.env_name} gives vectors. "
        "Use --network mlp.": not images and config.network != "mlp" and not is_own,
        f"--frame-size needs images, and {config.env_name} gives vectors.": (
            not images and config.frame_size is not None
        ),
        f"--network nature needs images of {SMALLEST_SIDE_FOR_NATURE} pixels a side or more. "
        "Use --network small.": (
            config.network == "nature" and 0 < smallest_side < SMALLEST_SIDE_FOR_NATURE
        ),
        f"--epsilon needs discrete actions, and those of {config.env_name} are continuous.": (
            config.epsilon and not spaces.actions.nvec
        ),
        "--encoder-from needs observations that are one image, and a convolutional --network.": (
            config.encoder_from and (not obs_format.is_image or config.network == "mlp")
        ),
        "--optimizer kfac cannot train curiosity's networks, which the policy's Fisher matrix "
        "says nothing about. Use another --optimizer.": (
            config.curiosity and config.optimizer == "kfac"
        ),
        "--extrinsic-coef 0 leaves no reward to learn from. Add --curiosity.": (
            not config.extrinsic_coef and not (config.curiosity or config.objective)
        ),
        "--algo ppo cannot use K-FAC, whose trust region is for one step on each rollout. Use "
        "--algo acktr, or another --optimizer.": (
            config.algo == "ppo" and config.optimizer == "kfac"
        ),
        f"--num-mini-batch {config.num_mini_batch} is more than the {most} {unit}. Lower it.": (
            config.algo == "ppo" and config.num_mini_batch > most
        ),
        f"replay, which --preset turbo also uses, cannot go with {without_replay}. To learn "
        "without replay, give --replay-ratio 0.": config.replay_ratio and without_replay,
        f"self-imitation, which --preset turbo also uses for Mario, cannot go with "
        f"{without_imitation}. Give --self-imitation-coef 0.": (
            config.self_imitation_coef and without_imitation
        ),
        f"--replay-size {config.replay_size} is too small. It must hold --num-steps + --num-stack "
        f"steps of each environment, which is {least_replay}.": (
            config.replay_ratio and config.replay_size < least_replay
        ),
        f"--network-kwargs is for a class of your own, and not for --network {config.network}. "
        "Its size is set by --hidden-size and, for an MLP, --hidden-layers.": (
            config.network_kwargs and not is_own
        ),
    }
    for message, applies in problems.items():
        if applies:
            raise UsageError(message)


def most_minibatches(config: Config) -> tuple[int, str]:
    """Returns how many minibatches PPO can split a rollout into, and in words what it splits."""
    if config.recurrent_policy:
        return config.num_processes, "environments, which an LSTM's minibatches take whole"
    if has_objectives(config):
        return config.num_steps, "--num-steps, which minibatches split when there are objectives"
    return config.num_steps * config.num_processes, "steps in a rollout"


def has_objectives(config: Config) -> bool:
    """Returns whether the run has an objective that reads the rollout. Self-imitation does not."""
    return bool(config.curiosity or config.rank_reg_type or config.objective)


def has_user_parts(config: Config) -> bool:
    """Returns whether the run has an encoder or an objective of the user's own."""
    return is_own_class(config.network) or bool(config.objective)


def check_nothing_is_ignored(config: Config, inherited: Config) -> None:
    """Refuses a setting that would have no effect, such as --alpha with Adam.

    `inherited` has the values of the preset or the resumed run, which nobody asked for now.
    """
    has_mlp = config.network == "mlp" or (config.encoder_from and not is_own_class(config.network))
    needs = {
        **dict.fromkeys(PPO_SETTINGS, ("--algo ppo", config.algo == "ppo")),
        **dict.fromkeys(REPLAY_SETTINGS, ("--replay-ratio", config.replay_ratio)),
        "layer_norm": ("a built-in --network", not is_own_class(config.network)),
        "hidden_layers": ("--network mlp", has_mlp),
        "frozen_network": ("--encoder-from", config.encoder_from),
        "init_encoder_only": ("--init-from", config.init_from or config.load_from_previous_stage),
        "alpha": ("an RMSprop --optimizer", config.optimizer.startswith("rmsprop")),
        "eps": ("an --optimizer other than kfac", config.optimizer != "kfac"),
        "curiosity_eta": ("--curiosity", config.curiosity),
        "curiosity_beta": ("--curiosity", config.curiosity),
        "curiosity_lambda": ("--curiosity", config.curiosity),
        "rank_reg_coef": ("--rank-reg-type", config.rank_reg_type),
        "eval_episodes": ("--eval-interval", config.eval_interval),
    }
    for name, (companion, is_there) in needs.items():
        unasked = SETTINGS[name].default, getattr(inherited, name)
        if not is_there and getattr(config, name) not in unasked:
            raise UsageError(f"{SETTINGS[name].flag} does nothing without {companion}.")
