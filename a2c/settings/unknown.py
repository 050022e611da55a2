"""Explains names that are not settings: typing errors, and the names that other trainers use.

The other trainers are pytorch-a3c, the Mario A3C and PPO scripts, pytorch-a2c-ppo-acktr-gail,
Stable-Baselines3 with its RL Zoo, and CleanRL.
"""

import re
from collections.abc import Collection, Iterable
from difflib import SequenceMatcher

from a2c.errors import UsageError
from a2c.settings.values import flag_of

# Each of our settings, and the other names under which it takes the same value.
SYNONYMS = {
    "env_name": "env env_id gym_id game",
    "num_processes": "num_envs n_envs nenvs",
    "num_frames": "num_env_steps total_timesteps n_timesteps num_timesteps timesteps n",
    "num_steps": "n_steps nsteps num_local_steps",
    "num_stack": "frame_stack n_stack",
    "frame_size": "screen_size",
    "env_wrapper": "wrapper_class",
    "max_episode_length": "max_episode_steps",
    "sticky_actions": "repeat_action_probability action_repeat_probability",
    "lr": "learning_rate",
    "gamma": "discount",
    "gae_lambda": "lam",
    "entropy_coef": "ent_coef",
    "eps": "rms_prop_eps",
    "ppo_epoch": "n_epochs num_epochs update_epochs",
    "num_mini_batch": "num_minibatches",
    "clip_param": "clip_range clip_coef",
    "normalize_advantages": "normalize_advantage norm_adv",
    "normalize_obs": "norm_obs",
    "normalize_rewards": "norm_reward",
    "score_window": "stats_window_size",
    "eval_episodes": "n_eval_episodes",
    "eval_processes": "n_eval_envs",
    "network": "features_extractor_class",
    "network_kwargs": "features_extractor_kwargs",
    "log_dir": "log_path saved_path save_path save_dir log_folder f tensorboard_log tb exp_name",
}

# Names that need more than a new spelling, and what to do about them.
_ADVICE = {
    "beta": "It means different things in different scripts. Use --entropy-coef for the entropy "
    "bonus, or --curiosity-beta for the weight of curiosity's forward model.",
    "lambda lmbda": "It means different things in different scripts. Use --gae-lambda for GAE, or "
    "--curiosity-lambda for the weight of the A2C loss beside curiosity's.",
    "vf_coef": "Use --value-loss-coef: the same value for Stable-Baselines3's, and half the value "
    "for CleanRL's, whose value loss is halved.",
    "clip_vloss clip_range_vf": "Drop it: the value loss is never clipped here.",
    "eta": "Use --curiosity-eta, with --curiosity.",
    "workers": "Use --num-processes for the number of environments.",
    "reward_type": "Use --extrinsic-coef 0 with --curiosity to ignore the game's reward, or "
    "--env-wrapper to reshape it.",
    "pos_stuck": "Use --env-wrapper to add a penalty to the reward.",
    "non_sample": "Drop it: every environment samples its actions.",
    "num_global_steps": "Use --num-frames, which is the total over all environments.",
    "num_iterations num_updates": "Use --num-frames, which counts steps over all environments.",
    "batch_size minibatch_size": "Use --num-mini-batch, the number of minibatches that PPO splits "
    "each rollout into. It is a count, and not a size.",
    "use_gae gae": "Use --gae-lambda 0.95. Its default, 1, gives plain n-step returns.",
    "use_linear_lr_decay anneal_lr": "Use --lr-schedule linear, or --lr-schedule constant.",
    "use_rms_prop": "Use --optimizer rmsprop, or --optimizer adam.",
    "eval_freq": "Use --eval-interval, which counts updates and not steps.",
    "save_freq": "Use --save-interval, which counts updates and not steps.",
    "trained_agent i": "Use --resume to continue one of our runs, or --init-from for its weights.",
    "use_gpu gpu gpu_ids": "Use --device. By default, CUDA is used when it is present.",
    "normalize": "Use --normalize-obs and --normalize-rewards.",
    "policy policy_type": "The network follows from the observations. --network chooses another.",
    "policy_kwargs net_arch": "Use --network, --network-kwargs, --hidden-size and --hidden-layers.",
    "max_actions": "Use --max-episode-length to cut off a game that is stuck.",
    "gym_packages custom_gym": "Name the package in the id: --env-name package:Id.",
    "state": "A stable-retro state is a key of --env-kwargs.",
    "track": "Use --logger wandb.",
    "wandb_project_name wandb_entity wandb_group wandb_tags tags": "Use --logger wandb, with "
    "wandb's own environment variables, such as WANDB_PROJECT and WANDB_ENTITY.",
    "capture_video render": "The `play` command shows a saved agent, or records a video.",
    "hyperparams params": "Give each setting under its own name, such as --lr and --num-steps.",
    "conf_file conf": "Use --config, with a TOML or JSON file.",
    "seeds vary jobs": "The `sweep` command trains several runs. One run takes --seed.",
    "optimize_hyperparameters optimize n_trials max_total_trials n_jobs sampler pruner storage "
    "n_startup_trials n_evaluations study_name trial_id no_optim_plots "
    "optimization_log_path": "The `sweep` command searches a grid of settings.",
    "use_proper_time_limits": "Drop it: a time limit is never treated as a terminal state.",
    "no_shared shared_optimizer": "Drop it: all environments share one optimiser.",
    "save_model": "Drop it: every run saves checkpoints.",
    "progress P verbose": "Drop it: a terminal always shows progress. --log-interval sets how "
    "often a line is logged.",
    "uuid": "Drop it: without --log-dir, every run gets a new folder.",
    "cuda_deterministic torch_deterministic": "Drop it: on a CPU, a seed always repeats its run.",
    "gail gail_experts_dir gail_batch_size gail_epoch use_sde sde_sample_freq target_kl "
    "upload_model hf_entity save_replay_buffer truncate_last_trajectory "
    "rollout_buffer_class rollout_buffer_kwargs activation_fn ortho_init log_std_init": "Drop it: "
    "this trainer has no such option.",
}
ADVICE = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
OUR_NAMES = {name: ours for ours, names in SYNONYMS.items() for name in names.split()}


def unknown_settings(names: Iterable[str], known: Collection[str]) -> UsageError:
    """Returns one error that explains each of `names`, given the `known` names of settings."""
    return usage_error([explain(name, known) for name in names])


def usage_error(problems: Iterable[str]) -> UsageError:
    """Returns one error for all the problems, with a line for each if there are several."""
    first, *others = lines = list(dict.fromkeys(problems))
    return UsageError("\n  ".join([f"{len(lines)} problems:", *lines]) if others else first)


def explain(typed: str, known: Collection[str], *, as_flag: bool = False) -> str:
    """Returns a line which says that the name is unknown, and what to write in its place."""
    advice = _advice(typed.lstrip("-").replace("-", "_"), known) or "--help lists them all."
    if as_flag:
        return f"unknown flag {typed}. {advice}"
    as_keys = re.sub(r"--(?!help|config)([\w-]+)", lambda m: m[1].replace("-", "_"), advice)
    return f"unknown setting {typed}. {as_keys}"


def nearest_name(typed: str, known: Iterable[str]) -> str | None:
    """Returns the one known name that differs from `typed` by a slip of the keyboard, if any.

    Names that merely look alike, such as num_envs and num_steps, are not near: following such a
    suggestion would ruin a run.
    """

    def letters(name: str) -> str:
        return re.sub(r"[-_]", "", name.lower())

    by_distance: dict[int, list[str]] = {}
    for name in known:
        matcher = SequenceMatcher(None, letters(typed), letters(name))
        length = len(letters(typed)) + len(letters(name))
        distance = length - 2 * sum(block.size for block in matcher.get_matching_blocks())
        if distance <= 2 and matcher.ratio() >= 0.75:
            by_distance.setdefault(distance, []).append(name)
    nearest = by_distance[min(by_distance)] if by_distance else []
    return nearest[0] if len(nearest) == 1 else None


def _advice(name: str, known: Collection[str]) -> str | None:
    for theirs in (name, name.removeprefix("no_")):  # CleanRL turns a switch off with --no-.
        if OUR_NAMES.get(theirs) in known:
            ours = flag_of(OUR_NAMES[theirs])
            return f"Use {ours}." if theirs == name else f"Use {ours}, turned off."
        if theirs in ADVICE:
            return ADVICE[theirs]
    if nearest := nearest_name(name, known):
        return f"Did you mean {flag_of(nearest)}?"
    return None
