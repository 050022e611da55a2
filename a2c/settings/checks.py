"""Refuses settings that are each valid, but cannot work together."""

from a2c.envs.actions import ActionMapper
from a2c.envs.env_spaces import EnvSpaces
from a2c.errors import UnusedSetting, UsageError
from a2c.settings.config import SETTINGS, WITH_PPO, Config, is_own_class, parent_algorithm
from a2c.settings.recipes import MIN_NATURE_SIDE, Settings

MIN_SIDES = {"nature": MIN_NATURE_SIDE, "small-impala": 18}


def check_combination(config: Config, spaces: EnvSpaces, chosen: Settings) -> None:
    """Refuses settings that contradict each other or the environment's spaces."""
    batch = config.num_steps * config.num_processes
    if config.num_frames < batch:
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
    if config.observation_mask and not spaces.mask_part:
        raise UsageError(
            f"--observation-mask needs a part of the observation called action_mask that fits the "
            f"discrete actions, and {config.env_name} has none."
        )
    has_images = spaces.observations.is_image or spaces.observations.inner_images
    if chosen.get("frame_size") and not has_images:
        raise UsageError(f"--frame-size needs images, and {config.env_name} gives vectors.")
    sticky, name = config.sticky_actions, SETTINGS["sticky_actions"].argument or ""
    if sticky is not None and config.env_kwargs.get(name, sticky) != sticky:
        raise UsageError(f"--sticky-actions contradicts {name} in --env-kwargs. Drop one of them.")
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
    min_side = MIN_SIDES.get(config.network, 0)
    if any(min(shape[:2]) < min_side for shape in images):
        raise UsageError(
            f"--network {config.network} needs images of {min_side} pixels a side or more. "
            "Use --network small."
        )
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
    if obstacle and (config.expert or config.demonstrations):
        raise UsageError(f"--expert and --demonstrations cannot go with {obstacle}.")
    if config.expert and config.overlap:
        raise UsageError("--expert cannot go with --overlap, since it is asked between two steps.")
    if spaces.actions.reals and not obstacle:
        obstacle = "continuous actions, whose noise it would shrink to 0"
    if config.self_imitation_coef and obstacle:
        raise UsageError(
            f"self-imitation, which --preset turbo also uses for Mario, cannot go with {obstacle}. "
            "Give --self-imitation-coef 0."
        )


def check_nothing_is_ignored(config: Config, chosen: Settings, unasked: Settings) -> None:
    """Refuses a chosen setting that would have no effect, such as --alpha with Adam.

    A value is let through if it is the default, or the one in `unasked`, which holds those of the
    recipe and of a resumed run. So a run's config.json can always be given again.
    """
    for name, value in chosen.items():
        setting = SETTINGS[name]
        if setting.needs is None or setting.needs.is_met(config):
            continue
        # The command of a PPO script, without --algo ppo, must not train A2C in silence.
        lacks_algo = setting.needs is WITH_PPO and "algo" not in chosen
        if lacks_algo or value not in (setting.default, unasked[name]):
            raise UnusedSetting.of(
                name, f"{setting.flag} does nothing without {setting.needs.flag}."
            )


def check_algorithm(config: Config, spaces: EnvSpaces, unasked: Settings, ranks: int) -> None:
    """Raises `UsageError` if the algorithm cannot work. `unasked` holds the recipe's values."""
    if config.replay_ratio:
        _check_replay(config, spaces)
    elif parent_algorithm(config.algo) == "ppo":
        _check_ppo(config, unasked, ranks)


def minibatch_unit(config: Config) -> tuple[str, int]:
    """Returns what PPO's minibatches are made of, and how many of those a rollout has."""
    if config.recurrent_policy:
        return "environments", config.num_processes
    # These objectives look ahead in the rollout, so they need spans of time.
    if config.curiosity or config.rank_reg_type or config.objective:
        return "sequences", config.num_steps
    return "steps", config.num_steps * config.num_processes


def _check_ppo(config: Config, unasked: Settings, ranks: int) -> None:
    if config.optimizer == "kfac":
        raise UsageError(
            "--algo ppo cannot use K-FAC, whose trust region is for one step on each rollout. "
            "Use --algo acktr, or another --optimizer."
        )
    unit, count = minibatch_unit(config)
    if count < config.num_mini_batch != unasked["num_mini_batch"]:
        units = {
            "environments": "environments, which an LSTM's minibatches take whole",
            "sequences": "--num-steps, which minibatches split when there are objectives",
            "steps": "steps in a rollout",
        }
        raise UsageError(
            f"--num-mini-batch {config.num_mini_batch} is more than the {count} {units[unit]}. "
            "Lower it."
        )
    if ranks > 1 and config.recurrent_policy and config.rank_reg_type:
        raise UsageError(
            "--rank-reg-type cannot go with PPO's LSTM on several ranks, because its penalty "
            "needs every environment, and a minibatch has only some. Drop one of them."
        )


def _check_replay(config: Config, spaces: EnvSpaces) -> None:
    is_mac, obstacle = config.replay_method == "mac", None
    if parent_algorithm(config.algo) == "ppo":
        obstacle = f"--algo {config.algo}, since it is a part of A2C"
    elif config.recurrent_policy:
        obstacle = "--recurrent-policy, whose old states are not stored"
    elif config.optimizer == "kfac":
        obstacle = "K-FAC, whose Fisher matrix is of the fresh rollout"
    if obstacle:
        raise UsageError(
            f"replay, which --preset turbo also uses, cannot go with {obstacle}. To learn "
            "without replay, give --replay-ratio 0."
        )
    if is_mac and config.algo != "a2c":
        raise UsageError(
            f"--replay-method mac has a loss of its own, so it would ignore --algo {config.algo}. "
            "Give --replay-method v-trace."
        )
    if is_mac and not (config.clip_rewards or config.normalize_rewards):
        raise UsageError(
            "--replay-method mac needs --clip-rewards or --normalize-rewards, so that the returns "
            "fit its critic's bins."
        )
    steps = max(config.num_steps, config.n_step or 0)
    min_size = (steps + config.num_stack) * config.num_processes
    if config.replay_size < min_size:
        raise UsageError(
            f"--replay-size {config.replay_size} is too small. It must hold --num-steps + "
            f"--num-stack steps of each environment, which is {min_size}."
        )
    if config.random_shift and (config.encoder_from or not spaces.observations.is_image):
        raise UsageError(
            "--random-shift needs observations that are one image, and no --encoder-from. "
            "Give --random-shift 0."
        )
    if config.random_shift and 2 * config.random_shift >= min(spaces.observations.shape[:2]):
        raise UsageError("--random-shift must be less than half of the image's side.")
