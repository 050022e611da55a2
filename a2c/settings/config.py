"""Defines every setting, once. Flags, files, checkpoints and the manual's table come from here."""

import inspect
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import takewhile
from types import UnionType
from typing import Any, Self, get_args, get_origin

from a2c.envs.classes import ClassName, find_class, split_arguments
from a2c.errors import RunError, UsageError
from a2c.runtime.terminal import current_style, styled
from a2c.settings.protocols import PROTOCOLS
from a2c.settings.recipes import PRESETS, Settings, tables_without
from a2c.settings.values import Needs, Setting, as_python, unknown_settings

ENV, LEARN, NET, RUN, HARDWARE = "environments", "learning", "network", "runs", "hardware"
MARIO, ADD_ONS = "Super Mario Bros.", "add-ons"
PathLike = str | os.PathLike[str]


# A ratio of singular values is far steeper than their difference.
USUAL_RANK_COEFS = {"maxminusmin": 1e-4, "maxdividemin": 1e-6}
# The values of --algo, apart from a user's own module:Class.
ALGORITHMS = {"a2c": "a2c.algorithms.a2c:A2C", "ppo": "a2c.algorithms.ppo:PPO"}
# --replay-ratio turns A2C into one of these, by --replay-method.
REPLAY_METHODS = {
    "v-trace": "a2c.algorithms.replay:ReplayA2C",
    "mac": "a2c.algorithms.mean_actor_critic:MeanActorCritic",
}


def parent_algorithm(algo: str) -> str:
    """Returns "ppo" for PPO and its subclasses, which share its settings, and otherwise "a2c"."""
    if algo in ("a2c", "ppo"):
        return algo
    return "ppo" if issubclass(_class_of(algo), _class_of("ppo")) else "a2c"


def algorithm_class(config: "Config") -> type:
    """Returns the subclass of `Algorithm` that a run with these resolved settings trains with."""
    cls = _class_of(config.algo)
    if not config.replay_ratio:
        return cls
    replay: type = pkgutil.resolve_name(REPLAY_METHODS[config.replay_method])
    if issubclass(replay, cls):
        return replay
    return type(cls.__name__, (cls, replay), {})  # A user's changes to A2C come first.


def _class_of(algo: str) -> type:
    base = pkgutil.resolve_name(ALGORITHMS["a2c"])  # Imports torch. PPO is a subclass too.
    return find_class(ALGORITHMS.get(algo, algo), base, "algorithm")


def is_own_class(name: str) -> bool:
    """Returns whether a value of --network or --algo names a user's class, as module:Class."""
    return ":" in name


def _uses_mac(config: "Config") -> bool:
    return config.replay_ratio > 0 and config.replay_method == "mac"


def _has_advantages(config: "Config") -> bool:
    return not _uses_mac(config)


def _has_mlp(config: "Config") -> bool:
    return config.network == "mlp" or bool(config.encoder_from and not is_own_class(config.network))


def _has_convolutions(config: "Config") -> bool:
    return not _has_mlp(config) and not is_own_class(config.network)


WITH_PPO = Needs("--algo ppo", lambda c: parent_algorithm(c.algo) == "ppo")
WITH_REPLAY = Needs("--replay-ratio", lambda c: c.replay_ratio)
WITH_MAC = Needs("--replay-method mac", _uses_mac)
WITH_EXPERT = Needs("--expert or --demonstrations", lambda c: c.expert or c.demonstrations)
WITH_CURIOSITY = Needs("--curiosity", lambda c: c.curiosity)
WITH_EVALUATIONS = Needs("--eval-episodes above 0", lambda c: c.eval_episodes)


def _setting(default: Any, group: str, help: str, **rules: Any) -> Any:
    metadata = {"default": default, "group": group, "help": help, **rules}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata, hash=False)
    return field(default=default, metadata=metadata)


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of a run, named as the flags are. docs/settings.md describes them.

    A setting that you leave out comes from the resumed run, or else from the recipe for your
    preset, algorithm and kind of environment. It reads as the default here until `a2c.resolve`
    fills it in. Two configs are equal only if they train alike.
    """

    # The names that the caller chose. It is a field so that `dataclasses.replace` carries it along,
    # and the first so that `replace` passes it straight after the changes that it was asked for.
    _chosen: frozenset[str] = field(default=frozenset(), repr=False, compare=False)

    env_name: str = _setting(
        "PongNoFrameskip-v4", ENV, "a Gymnasium id, or module:Id", metavar="ID", fixed=True)
    env_kwargs: Mapping[str, Any] = _setting(
        {}, ENV, "keyword arguments for the environment", metavar="JSON", fixed=True)
    env_wrapper: tuple[str, ...] = _setting(
        (), ENV, "a Gymnasium wrapper class, then any JSON arguments; repeat it, innermost first",
        metavar="module:Class", fixed=True, takes_classes=True)
    info_keys: tuple[str, ...] = _setting(
        (), ENV, "keys of `info` whose means at the ends of games are logged, as mean_KEY",
        metavar="LIST", fixed=True, is_list=True)
    num_processes: int = _setting(
        16, ENV, "environments played at once, over all ranks", minimum=1, maximum=65_536)
    num_stack: int = _setting(
        4, ENV, "observations in one frame stack", minimum=1, maximum=64, fixed=True)
    frame_size: int | None = _setting(
        None, ENV, "resize images to this side; 84 for emulators and large images of bytes",
        minimum=8, maximum=512, fixed=True)
    colour: bool = _setting(
        False, ENV, "keep an emulator's frames in colour", aliases=("color",), fixed=True,
        argument="colour")
    crop: bool = _setting(
        False, ENV, "keep only the middle 160 rows of an Atari screen", fixed=True,
        argument="crop")
    obs_type: str | None = _setting(
        None, ENV, "ram observes an Atari console's 128 bytes in place of its screen",
        choices=("ram",), fixed=True, argument="obs_type")
    protocol: str | None = _setting(
        None, ENV, "the settings of a published protocol for Atari", choices=tuple(PROTOCOLS),
        fixed=True, families=("atari",))
    sticky_actions: float | None = _setting(
        None, ENV, "the chance that an emulator's frame keeps the last one's buttons; as the id "
        "says if left out", minimum=0, maximum=1, metavar="P", fixed=True,
        argument="repeat_action_probability")
    full_action_space: bool = _setting(
        False, ENV, "give an Atari game all 18 actions, and not only those that it uses",
        fixed=True, argument="full_action_space")
    terminal_on_life_loss: bool = _setting(
        True, ENV, "end a learning episode at each life lost in an Atari game", fixed=True,
        argument="terminal_on_life_loss")
    noop_max: int = _setting(
        30, ENV, "the most no-op frames at the start of a game of Atari or Mario", minimum=0,
        maximum=10_000, fixed=True, argument="noop_max")
    fire_reset: bool = _setting(
        True, ENV, "press FIRE at the start of an episode, in Atari games that wait for it",
        fixed=True, argument="fire_reset")
    button_combos: tuple[str, ...] = _setting(
        (), ENV, "a stable-retro game's actions, such as NOOP,LEFT,DOWN+B", metavar="LIST",
        fixed=True, argument="button_combos")
    max_episode_length: int | None = _setting(
        None, ENV, "steps at which a game is cut off, in place of its registered limit", minimum=1)
    clip_rewards: bool = _setting(
        False, ENV, "learn from the sign of each reward")
    normalize_obs: bool = _setting(
        False, ENV, "standardise observations by their running statistics", fixed=True)
    normalize_rewards: bool = _setting(
        False, ENV, "divide rewards by the running standard deviation of the return", fixed=True)
    normalizer: str = _setting(
        "classic", ENV, "robust leaves flags and ids alone, and suits any units; classic treats "
        "all inputs alike", choices=("classic", "robust"), fixed=True)
    action_scale: str = _setting(
        "bounds", ENV, "which bounds of continuous actions only mean any size: none (bounds), "
        "infinite and huge ones (auto), or all wide ones (loose)", metavar="SCALE", fixed=True,
        pattern=(r"auto|(bounds|loose)(,(bounds|loose))*",
                 "bounds, auto, loose, or a list such as bounds,loose"))
    observation_mask: bool = _setting(
        False, ENV, "take the part of the observation called action_mask as the action mask",
        fixed=True)

    world: int | None = _setting(
        None, MARIO, "play a stage of this world, in place of --env-name", minimum=1, maximum=8,
        saved=False)
    stage: int | None = _setting(
        None, MARIO, "play this stage of the world", minimum=1, maximum=4, saved=False)
    stages: tuple[str, ...] = _setting(
        (), MARIO, "play these stages in turn with one agent, such as 1-1,1-2 or all",
        metavar="LIST", is_list=True, fixed=True,
        pattern=(r"[1-8]-[1-4]|all", "stages from 1-1 to 8-4, or all"), argument="stages")
    action_type: str | None = _setting(
        None, MARIO, "Mario's set of actions, with 5, 7, 8 or 12 of them",
        choices=("right", "simple", "simple-down", "complex"), fixed=True, argument="action_type")
    mario_emulator: str | None = _setting(
        None, MARIO, "the emulator; retro is several times as fast as nes-py",
        choices=("nes-py", "retro"), fixed=True, argument="mario_emulator")
    load_from_previous_stage: bool = _setting(
        False, MARIO, "start from the weights of the previous stage's latest run", fixed=True,
        families=("mario",))
    target_flag_rate: float | None = _setting(
        None, MARIO, "stop when the score window, and then separate games, have this share of "
        "flags", above=0, maximum=1, families=("mario",))

    algo: str = _setting(
        "a2c", LEARN, "the algorithm: a2c, ppo, acktr, which stands for --preset acktr, or your "
        "own module:Class", choices=(*ALGORITHMS, "acktr"), fixed=True, metavar="NAME",
        takes_classes=True, advice="For off-policy learning, as in SAC or DQN, use --preset turbo.")
    preset: str | None = _setting(
        None, LEARN, "a recipe for another purpose than the default's, such as learning sooner",
        choices=PRESETS, fixed=True)
    num_frames: int = _setting(
        10_000_000, LEARN, "agent steps to train for, over all environments", minimum=1,
        maximum=10**15)
    num_steps: int = _setting(
        5, LEARN, "steps of each environment in one update", minimum=1, maximum=1_000_000)
    gamma: float = _setting(
        0.99, LEARN, "the discount factor", minimum=0, maximum=1)
    gae_lambda: float = _setting(
        1.0, LEARN, "GAE's lambda; 1 gives the n-step return", minimum=0, maximum=1,
        aliases=("tau",))
    entropy_coef: float = _setting(
        0.01, LEARN, "weight of the entropy bonus", minimum=0)
    anneal_entropy: bool = _setting(
        False, LEARN, "let the entropy bonus fall by --lr-schedule, as the learning rate does",
        needs=Needs("an --lr-schedule other than constant", lambda c: c.lr_schedule != "constant"))
    value_loss_coef: float = _setting(
        0.5, LEARN, "weight of the value loss", minimum=0)
    normalize_advantages: bool = _setting(
        False, LEARN, "standardise the advantages of each batch",
        needs=Needs("--replay-method v-trace, since mac has no advantages", _has_advantages))
    ppo_epoch: int = _setting(
        4, LEARN, "PPO's passes over each rollout", minimum=1, maximum=10_000, needs=WITH_PPO)
    num_mini_batch: int = _setting(
        4, LEARN, "minibatches in each of PPO's passes, or as many as the rollout can be split "
        "into", minimum=1, maximum=1_000_000, needs=WITH_PPO)
    clip_param: float = _setting(
        0.1, LEARN, "how far PPO lets a probability ratio go from 1", above=0, needs=WITH_PPO)
    replay_ratio: float = _setting(
        0.0, LEARN, "replayed steps that A2C learns from for each new step", minimum=0,
        maximum=1000)
    replay_size: int = _setting(
        50_000, LEARN, "recent steps to replay from, over all environments", minimum=1,
        maximum=10**10, metavar="STEPS", needs=WITH_REPLAY)
    gradient_steps: int = _setting(
        1, LEARN, "batches that replay splits each update's steps into", minimum=1, maximum=1001,
        needs=WITH_REPLAY)
    kl_coef: float = _setting(
        0.0, LEARN, "weight of replay's penalty for leaving the policies that played", minimum=0,
        needs=WITH_REPLAY)
    random_shift: int = _setting(
        0, LEARN, "move each replayed image by up to this many pixels each way", minimum=0,
        maximum=64, metavar="PIXELS", needs=WITH_REPLAY)
    replay_method: str = _setting(
        "v-trace", LEARN, "how replay learns from old steps; mac is the mean actor-critic",
        choices=("v-trace", "mac"), fixed=True, needs=WITH_REPLAY)
    n_step: int | None = _setting(
        None, LEARN, "rewards in the return of a replayed step; --num-steps if left out", minimum=1,
        maximum=1000, needs=WITH_MAC)
    target_tau: float = _setting(
        0.03, LEARN, "how far mac's target network moves to the weights at each gradient step",
        above=0, maximum=1, needs=WITH_MAC)
    target_entropy: float = _setting(
        -0.75, LEARN, "mac lowers the entropy bonus of continuous actions while their entropy is "
        "above this, for each number", minimum=-100, maximum=100, needs=WITH_MAC)
    loo_coef: float = _setting(
        0.0, LEARN, "how much mac's policy also learns from the part of a return that Q missed",
        minimum=0, needs=WITH_MAC)
    weight_averaging: float = _setting(
        0.0, LEARN, "mac plays and saves a running average of the weights, over about this last "
        "share of the run so far", minimum=0, maximum=1, metavar="SHARE", needs=WITH_MAC)
    optimizer: str = _setting(
        "rmsprop", LEARN, "the optimiser", fixed=True,
        choices=("rmsprop", "rmsprop-tf", "adam", "soap", "kfac"))
    lr: float = _setting(
        7e-4, LEARN, "learning rate", minimum=0, maximum=1e30)
    lr_schedule: str = _setting(
        "constant", LEARN, "how the learning rate falls: linear to 0 at --num-frames, inverse to "
        "half at 500,000 steps, or imitation as the winning trajectories are learnt",
        choices=("constant", "linear", "inverse", "imitation"))
    eps: float = _setting(
        1e-5, LEARN, "the optimiser's epsilon", minimum=1e-30, maximum=1e30,
        needs=Needs("an --optimizer other than kfac", lambda c: c.optimizer != "kfac"))
    alpha: float = _setting(
        0.99, LEARN, "RMSprop's smoothing constant", minimum=0, below=1,
        needs=Needs("an RMSprop --optimizer", lambda c: c.optimizer.startswith("rmsprop")))
    weight_decay: float = _setting(
        0.0, LEARN, "each gradient step shrinks the weights by this times the rate, as in AdamW",
        minimum=0)
    max_grad_norm: float = _setting(
        0.5, LEARN, "clip the gradient to this norm; 0 turns clipping off", minimum=0)
    epsilon: float = _setting(
        0.0, LEARN, "share of training's actions that are drawn uniformly", minimum=0, maximum=1)
    seed: int = _setting(
        1, LEARN, "seeds the weights, the actions and every game", minimum=0, maximum=2**63 - 1,
        fixed=True)

    network: str = _setting(
        "nature", NET, "the encoder: nature, small, a3c-elu, a3c-relu, impala, small-impala, mlp "
        "or your own module:Class",
        choices=("nature", "small", "a3c-elu", "a3c-relu", "impala", "small-impala", "mlp"),
        metavar="NAME", fixed=True, takes_classes=True)
    network_kwargs: Mapping[str, Any] = _setting(
        {}, NET, "keyword arguments for an encoder class of your own", metavar="JSON", fixed=True)
    hidden_size: int = _setting(
        512, NET, "width of the dense layers and the LSTM", minimum=1, maximum=65_536, fixed=True)
    hidden_layers: int = _setting(
        2, NET, "depth of the MLP", minimum=1, maximum=1000, fixed=True,
        needs=Needs("--network mlp", _has_mlp))
    width_scale: float = _setting(
        1.0, NET, "multiplies the number of filters in each convolution", minimum=0.125, maximum=16,
        fixed=True, needs=Needs("a built-in --network with convolutions", _has_convolutions))
    layer_norm: bool = _setting(
        False, NET, "put a LayerNorm and a ReLU after each of the encoder's dense layers",
        fixed=True, needs=Needs("a built-in --network", lambda c: not is_own_class(c.network)))
    recurrent_policy: bool = _setting(
        False, NET, "put an LSTM between the encoder and the heads", fixed=True)
    amp: bool = _setting(
        False, NET, "run the encoder in bfloat16 while training")

    objective: tuple[str, ...] = _setting(
        (), ADD_ONS, "an a2c.Objective of your own, then any JSON arguments; repeat it for more",
        metavar="module:Class", fixed=True, takes_classes=True)
    expert: str | Callable[[Any], Any] | None = _setting(
        None, ADD_ONS, "start by imitating this function, which gives an action for an observation",
        metavar="module:function", takes_functions=True)
    demonstrations: PathLike | None = _setting(
        None, ADD_ONS, "start by imitating this Minari data set, given by its id or its folder",
        metavar="DATASET")
    imitation_coef: float = _setting(
        1.0, ADD_ONS, "the first weight of the loss for imitating those two", minimum=0,
        needs=WITH_EXPERT)
    imitation_steps: int = _setting(
        200_000, ADD_ONS, "steps in which that weight fades to a thousandth, and then ends",
        minimum=0, metavar="STEPS", needs=WITH_EXPERT)
    frontier_steps: int = _setting(
        0, ADD_ONS, "after each failed game, play this many steps from saved states of the places "
        "that the run has reached", minimum=0, maximum=50_000, fixed=True)
    frontier_penalties: bool = _setting(
        False, ADD_ONS, "in those steps, pay penalties at once, and not out of later rewards",
        fixed=True)
    self_imitation_coef: float = _setting(
        0.0, ADD_ONS, "weight of the loss for imitating the run's own winning trajectories",
        minimum=0, fixed=True)
    imitated_successes: int = _setting(
        1, ADD_ONS, "how many winning trajectories of each level to imitate", minimum=1, maximum=16,
        needs=Needs("--self-imitation-coef", lambda c: c.self_imitation_coef))
    curiosity: bool = _setting(
        False, ADD_ONS, "add a bonus for surprising transitions (ICM)", fixed=True)
    curiosity_eta: float = _setting(
        0.2, ADD_ONS, "size of the curiosity bonus", minimum=0, needs=WITH_CURIOSITY)
    curiosity_beta: float = _setting(
        0.2, ADD_ONS, "the forward model's share of curiosity's loss", minimum=0, maximum=1,
        needs=WITH_CURIOSITY)
    curiosity_lambda: float = _setting(
        0.1, ADD_ONS, "weight of the A2C loss beside curiosity's", above=0, needs=WITH_CURIOSITY)
    extrinsic_coef: float = _setting(
        1.0, ADD_ONS, "weight of the game's reward; 0 leaves curiosity alone", minimum=0)
    rank_reg_type: str | None = _setting(
        None, ADD_ONS, "penalise the spread of the features' singular values",
        choices=("maxminusmin", "maxdividemin"))
    rank_reg_coef: float | None = _setting(
        None, ADD_ONS, "weight of that penalty; if left out, 1e-4 for maxminusmin and 1e-6 for "
        "maxdividemin", minimum=0, needs=Needs("--rank-reg-type", lambda c: c.rank_reg_type))
    save_sigmas: bool = _setting(
        False, ADD_ONS, "log the features' singular values")
    encoder_from: PathLike | None = _setting(
        None, ADD_ONS, "see through this frozen encoder, from pretrain-encoder", metavar="FILE",
        fixed=True)
    frozen_network: str | None = _setting(
        None, ADD_ONS, "the network of the frozen encoder; the file of --encoder-from gives it",
        choices=("nature", "small", "a3c-elu", "a3c-relu", "impala", "small-impala"), fixed=True,
        needs=Needs("--encoder-from", lambda c: c.encoder_from))

    log_dir: PathLike | None = _setting(
        None, RUN, "the run folder; a new one under results/runs/ if left out", metavar="DIR",
        saved=False)
    log_interval: int = _setting(
        10, RUN, "updates between log lines", minimum=1)
    quiet: bool = _setting(
        False, RUN, "print no log lines and no progress, but only warnings and the last line",
        saved=False)
    logger: tuple[str, ...] = _setting(
        (), RUN, "also log to this tracker; repeat it for both, or give none",
        choices=("wandb", "mlflow"), is_list=True)
    save_interval: int = _setting(
        1000, RUN, "updates between checkpoints", minimum=1)
    resume: PathLike | None = _setting(
        None, RUN, "continue this run folder or checkpoint", metavar="RUN", saved=False)
    auto_resume: bool = _setting(
        False, RUN, "continue the run in --log-dir, or start it if there is none", saved=False)
    init_from: PathLike | None = _setting(
        None, RUN, "start a new run from this one's weights, network and preprocessing",
        metavar="RUN", fixed=True)
    init_encoder_only: bool = _setting(
        False, RUN, "take only the encoder from --init-from, for a game with other actions",
        fixed=True, needs=Needs("--init-from", lambda c: c.init_from or c.load_from_previous_stage))
    trust: bool = _setting(
        False, RUN, "import the modules that a checkpoint or a run's config.json names",
        saved=False)
    unpublished_args: tuple[str, ...] = _setting(
        (), RUN, "set by export: the arguments that it left out, which must be given again",
        metavar="NAME")
    eval_interval: int | None = _setting(
        None, RUN, "updates between evaluations, which then choose best.pt", minimum=1)
    eval_episodes: int = _setting(
        10, RUN, "games in each evaluation; 0 turns off the closing evaluation and the checks of "
        "a target", minimum=0, maximum=100_000)
    eval_env_kwargs: Mapping[str, Any] = _setting(
        {}, RUN, "arguments that replace those of --env-kwargs in evaluations, as for held-out "
        "data", metavar="JSON", needs=WITH_EVALUATIONS)
    eval_processes: int | None = _setting(
        None, RUN, "environments that an evaluation plays in at once; one outside the emulators",
        minimum=1, maximum=32, needs=WITH_EVALUATIONS)
    eval_deterministic: bool = _setting(
        False, RUN, "take the likeliest action in evaluations during and after training",
        needs=WITH_EVALUATIONS)
    target_score: float | None = _setting(
        None, RUN, "stop when the score window, and then separate games, average this")
    score_window: int = _setting(
        100, RUN, "games in the mean score", minimum=1, maximum=100_000)
    max_time: float | None = _setting(
        None, RUN, "save and stop after this many seconds of training in one launch", above=0,
        metavar="SECONDS")
    profile: bool = _setting(
        False, RUN, "at the end, print where the time went", saved=False)

    vec_env: str | None = _setting(
        None, HARDWARE, "the back end; subproc for emulators and slow steps, else serial",
        choices=("subproc", "sb3", "serial"))
    num_workers: int | None = _setting(
        None, HARDWARE, "processes that share a rank's environments; one a core if left out",
        minimum=1, maximum=1024)
    num_threads: int | None = _setting(
        None, HARDWARE, "torch's threads; by the cores and the network's size if left out",
        minimum=1, maximum=1024)
    overlap: bool = _setting(
        False, HARDWARE, "act for half of the environments while the other half steps")
    env_timeout: float = _setting(
        300.0, HARDWARE, "fail when one call to an environment takes this long; 0 never does",
        minimum=0, metavar="SECONDS")
    device: str = _setting(
        "auto", HARDWARE, "auto is CUDA when present, else the CPU", metavar="DEVICE",
        pattern=(r"auto|cpu|cuda(:\d{1,2})?|mps", "auto, cpu, cuda, cuda:N or mps"))
    no_cuda: bool = _setting(
        False, HARDWARE, "the same as --device cpu")
    compile: bool | None = _setting(
        None, HARDWARE, "on a CPU, compile acting and learning from the start; --no-compile never "
        "does, and --compile-after decides if both are left out")
    compile_after: int | None = _setting(
        None, HARDWARE, "updates after which a run on a CPU switches to compiled code", minimum=0,
        needs=Needs("--compile auto", lambda c: c.compile is None))
    cuda_graphs: bool = _setting(
        False, HARDWARE, "replay acting and the update as CUDA graphs")
    # fmt: on

    # The chosen names whose value is the default, and would be another had they been left out.
    _pinned: frozenset[str] = field(default=frozenset(), repr=False)

    def __new__(cls, **settings: Any) -> Self:
        config = super().__new__(cls)
        unknown = [name for name in settings if name not in cls.__dataclass_fields__]
        if unknown:
            with spelt_for_python():
                raise unknown_settings(unknown, SETTINGS)
        # Only here can a value that equals its default be told from one that was left out.
        given = takewhile(lambda name: name != "_chosen", settings)
        vars(config)["_named"] = frozenset(given).union(settings.get("_chosen", ()))
        return config

    def __post_init__(self) -> None:
        with spelt_for_python():
            values = {name: each.read(getattr(self, name)) for name, each in SETTINGS.items()}
        changed = {name for name, value in values.items() if value != SETTINGS[name].default}
        named = vars(self).pop("_named")
        pinned = (named - changed) & _names_with_other_defaults(values)
        vars(self).update(values, _chosen=named | changed, _pinned=pinned)


def _names_with_other_defaults(values: Settings) -> set[str]:
    """Returns the settings that, if left out beside these values, may not get their default."""
    earlier_runs = "resume", "auto_resume", "init_from", "load_from_previous_stage", "encoder_from"
    if any(values[name] for name in earlier_runs):
        return set(values)
    unused = set(PRESETS) - {values["preset"], values["algo"]}
    if values["algo"] in ("a2c", "acktr"):
        unused.add("ppo")
    names = set(PROTOCOLS.get(values["protocol"], {})).union(*tables_without(unused).values())
    if values["vec_env"] is None:  # Giving a timeout chooses the back end.
        names.add("env_timeout")
    if values["world"] or values["stage"] or values["stages"]:
        names.add("env_name")
    return names


def _kind(annotation: Any) -> type:
    first = get_args(annotation)[0] if isinstance(annotation, UnionType) else annotation
    kind: type = get_origin(first) or first
    return dict if kind is Mapping else kind


SETTINGS = {
    entry.name: Setting(entry.name, _kind(entry.type), **entry.metadata)
    for entry in fields(Config)
    if entry.metadata
}


DEFAULTS = {name: setting.default for name, setting in SETTINGS.items()}
NAMING_MODULES = ["env_name"]
NAMING_MODULES += [name for name, x in SETTINGS.items() if x.takes_classes or x.takes_functions]
PUBLISH_ARGS = Setting(
    "publish_args", tuple, (), "also publish the text arguments of these names",
    group="", metavar="LIST", is_list=True
)


def _document_config() -> None:
    """Shows every setting to `help` and to completion, and hides the private fields."""
    parameters = inspect.signature(Config.__init__).parameters
    Config.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [parameters[name].replace(default=default) for name, default in DEFAULTS.items()]
    )
    meanings = (f"\n        {name}: {as_python(x.help, SETTINGS)}" for name, x in SETTINGS.items())
    Config.__doc__ = f"{Config.__doc__}\n    Args:{''.join(meanings)}"


_document_config()


@contextmanager
def spelt_for_python() -> Iterator[None]:
    """Has the block's messages and errors name settings as Python does, unless a command runs."""
    if current_style().is_command:
        yield
        return
    spell = partial(as_python, settings=SETTINGS)
    try:
        with styled(spell=spell):
            yield
    except (UsageError, RunError) as error:
        error.args = (spell(str(error)),)
        raise


def chosen_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that the caller gave, which outrank presets and resumed runs."""
    return {name: getattr(config, name) for name in SETTINGS if name in config._chosen}


def saved_settings(config: Config) -> dict[str, Any]:
    """Returns what config.json and checkpoints hold, which is enough to repeat the run."""
    saved = {name: getattr(config, name) for name, setting in SETTINGS.items() if setting.saved}
    for name, value in saved.items():
        if name in NAMING_MODULES and value is not None:  # Keep only the plain text.
            saved[name] = tuple(map(str, value)) if isinstance(value, tuple) else str(value)
    return saved


def with_defaults(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns checked settings, with the default for each one that `saved` lacks."""
    known = {n: s.read(saved[n]) if n in saved else s.default for n, s in SETTINGS.items()}
    return known | {name: value for name, value in saved.items() if name not in known}


def with_classes(config: Config, network: Any, objectives: Any) -> Config:
    """Returns `config` with an encoder class in place of its own, and with more objectives.

    An objective that `config` already names keeps its place and its JSON arguments.
    """
    changes: dict[str, Any] = {} if network is None else {"network": network}
    given = SETTINGS["objective"].read(objectives or ())
    if given:
        merged = list(config.objective)
        names = [split_arguments(text)[0] for text in merged]
        for text in given:
            if text not in names:
                merged.append(text)
            elif isinstance(text, ClassName):
                merged[names.index(text)] = ClassName(merged[names.index(text)], text.cls)
        changes["objective"] = merged
    return Config(**chosen_settings(config) | changes) if changes else config


def has_user_parts(config: Config) -> bool:
    """Returns whether the run has an encoder, an algorithm or an objective of the user's own."""
    return bool(user_parts(config))


def user_parts(config: Config) -> list[str]:
    """Returns the names of the user's own classes that take part in learning."""
    return [name for name in (config.network, config.algo, *config.objective) if is_own_class(name)]
