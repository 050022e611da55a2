"""Turns a run's settings into the trainer. build_learner.py makes the parts that learn."""

from contextlib import ExitStack
from functools import partial

from a2c.algorithms.algorithm import Algorithm
from a2c.algorithms.replay import ReplayA2C
from a2c.distributed.shard import Shard
from a2c.evaluation.evaluator import Evaluator
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.scoring import evaluation_spec
from a2c.metrics.episodes import EpisodeTracker
from a2c.metrics.logger import FolderLogger, Logger
from a2c.metrics.progress import Goals, Progress
from a2c.metrics.timer import Profiler, Timer
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.normalizers import RewardNormalizer
from a2c.optim.optimizers import SCHEDULES
from a2c.rollouts.collector import Collector
from a2c.rollouts.sampler import Sampler
from a2c.runs.checkpointer import Checkpointer
from a2c.runs.folder import RunFolder
from a2c.runtime.devices import wait_for
from a2c.runtime.graphs import Graphs, recorder_for, warn_of_fall_back
from a2c.runtime.seeding import RandomStreams
from a2c.settings.combinations import has_user_parts
from a2c.settings.config import Config, is_own_class, saved_settings
from a2c.startup.build_learner import build_algorithm, from_settings
from a2c.startup.plan import Plan
from a2c.startup.saved_env import games_to_play
from a2c.trainer import Trainer
from envs.vector.choose import open_for_games
from envs.vector.protocol import VecEnvSpec, VectorEnv

# Each step of a rollout has a graph of its own.
MOST_CAPTURED_STEPS = 256


def build_trainer(
    plan: Plan, model: ActorCritic, envs: VectorEnv, folder: RunFolder, exit_stack: ExitStack
) -> Trainer:
    """Returns a trainer that has not yet started a game or touched a file."""
    config, spaces = plan.config, plan.vec_spec.spaces
    shard, timer = Shard(plan.comm, config.num_processes), Timer()
    if config.profile:
        timer = Profiler(partial(wait_for, model.device), has_ranks=not shard.is_whole)
    collector, algorithm = build_collector_and_algorithm(
        config, plan.vec_spec, envs, model, shard, timer
    )
    logger, checkpointer = Logger(), None
    if plan.comm.is_main:
        logger = FolderLogger(folder, saved_settings(config), spaces.game_stats)
        checkpointer = Checkpointer(folder, config, spaces, model)
    exit_stack.callback(logger.close)
    schedule = SCHEDULES[config.lr_schedule]
    return Trainer(
        collector=collector,
        algorithm=algorithm,
        learning_rate=lambda steps: config.lr * schedule(steps, config.num_frames),
        progress=Progress(from_settings(Goals, config), config.num_steps * config.num_processes),
        episode_tracker=EpisodeTracker(spaces, config.num_processes, config.score_window),
        evaluator=_build_evaluator(plan, model, exit_stack),
        logger=logger,
        log_interval=config.log_interval,
        checkpointer=checkpointer,
        save_interval=config.save_interval,
        shard=shard,
        timer=timer,
    )


def build_collector_and_algorithm(
    config: Config,
    vec_spec: VecEnvSpec,
    envs: VectorEnv,
    model: ActorCritic,
    shard: Shard,
    timer: Timer,
) -> tuple[Collector, Algorithm]:
    """Returns the two halves of the loop: what collects rollouts, and what learns from them."""
    spaces, global_device = vec_spec.spaces, model.device if has_user_parts(config) else None
    streams = RandomStreams(config.seed, shard.comm.rank_info.rank, global_device)
    graphs = _build_graphs(config, model, shard)
    algorithm, rollout = build_algorithm(config, spaces, model, shard, streams, timer, graphs)
    if graphs and (config.num_steps > MOST_CAPTURED_STEPS or is_own_class(config.network)):
        shard.comm.log_info(
            f"--cuda-graphs leaves acting eager above {MOST_CAPTURED_STEPS} steps, and with a "
            "network of your own."
        )
        graphs = None
    reward_normalizer = None
    if config.normalize_rewards:
        reward_normalizer = RewardNormalizer(shard, config.gamma).to(model.device)
    sampler = Sampler(
        model,
        rollout,
        spaces.observations,
        shard,
        graphs or Graphs(),
        streams,
        epsilon=config.epsilon,
        reward_normalizer=reward_normalizer,
        replay_buffer=algorithm.buffer if isinstance(algorithm, ReplayA2C) else None,
        overlap=config.overlap,
    )
    imitation = getattr(algorithm.objectives, "self_imitation", None)
    collector = Collector(
        vec_spec,
        envs,
        sampler,
        shard,
        timer,
        clip_rewards=config.clip_rewards,
        keep_successes=imitation.add_successes if imitation else None,
    )
    return collector, algorithm


def _build_graphs(config: Config, model: ActorCritic, shard: Shard) -> Graphs | None:
    recorder = recorder_for(model.device) if config.cuda_graphs else None
    if config.cuda_graphs and recorder is None and shard.comm.is_main:
        warn_of_fall_back(f"it needs CUDA and the device is {model.device}")
    return Graphs(recorder) if recorder else None


def _build_evaluator(plan: Plan, model: ActorCritic, exit_stack: ExitStack) -> Evaluator | None:
    config, envs = plan.config, None
    if config.eval_interval is None:
        return None
    episodes = games_to_play(plan.vec_spec, config.eval_episodes)
    vec_spec = evaluation_spec(plan.vec_spec, episodes)
    if plan.comm.is_main:
        envs = open_for_games(vec_spec, config.vec_env, plan.num_workers)
        exit_stack.callback(envs.close)
    policy = InferencePolicy(config, vec_spec.spaces, model)
    return Evaluator(policy, envs, vec_spec, plan.comm, config.eval_interval, episodes)
