"""Turns a run's settings into the trainer. build_learner.py makes the parts that learn."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import cast

import torch

from a2c.algorithms.algorithm import Algorithm
from a2c.archive.imitation import SelfImitation
from a2c.distributed.shard import Shard
from a2c.envs.vector.choose import open_for_games
from a2c.envs.vector.protocol import VecEnvSpec, VectorEnv
from a2c.envs.vector.serial import SerialVecEnv
from a2c.envs.vector.subproc import SubprocVecEnv
from a2c.envs.wrapper_state.saved import WrapperState
from a2c.evaluation.evaluator import Evaluator
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.scoring import evaluation_spec
from a2c.evaluation.targets import TargetChecks
from a2c.metrics.episodes import EpisodeTracker
from a2c.metrics.logger import FolderLogger, Logger
from a2c.metrics.progress import Progress
from a2c.metrics.timer import Profiler, Timer
from a2c.networks.actor_critic import ActorCritic
from a2c.optim.optimizers import SCHEDULES
from a2c.rollouts.actor import Actor
from a2c.rollouts.collector import Collector
from a2c.rollouts.tensor_collector import TensorCollector
from a2c.runs.checkpointer import Checkpointer
from a2c.runs.folder import RunFolder
from a2c.runtime.devices import wait_for
from a2c.runtime.graphs import Graphed, Recorder, can_capture, left_eager
from a2c.runtime.seeding import RandomStreams
from a2c.settings.combinations import has_user_parts
from a2c.settings.config import Config, saved_settings
from a2c.startup.build_learner import build_algorithm, build_archive
from a2c.startup.compatibility import why_no_separate_games
from a2c.startup.plan import Plan
from a2c.startup.saved_env import check_makes_new_envs, games_to_play
from a2c.trainer import Trainer


def build_trainer(
    plan: Plan, policy: InferencePolicy, envs: VectorEnv, folder: RunFolder, exit_stack: ExitStack
) -> Trainer:
    """Returns a trainer that has not yet started a game or touched a file."""
    config, spaces, model = plan.config, plan.vec_spec.spaces, policy.model
    shard, timer = Shard(plan.comm, config.num_processes), Timer()
    if config.profile:
        timer = Profiler(partial(wait_for, model.device), has_ranks=not shard.is_whole)
    collector, algorithm = build_collector_and_algorithm(
        config, plan.vec_spec, envs, model, shard, timer, policy.wrapper_state
    )
    exit_stack.callback(collector.close)
    logger, checkpointer = Logger(), None
    if plan.comm.is_main:
        logger = FolderLogger(folder, saved_settings(config), spaces.game_stats)
        checkpointer = Checkpointer(folder, config, spaces, model, policy.wrapper_state)
    exit_stack.callback(logger.close)
    progress = Progress(config.num_frames, config.max_time, config.num_steps * config.num_processes)
    tracker = EpisodeTracker(spaces, config.num_processes, config.score_window)
    evaluator = _build_evaluator(plan, policy, exit_stack)
    return Trainer(
        collector=collector,
        algorithm=algorithm,
        learning_rate=_learning_rate(config, algorithm),
        progress=progress,
        episode_tracker=tracker,
        evaluator=evaluator,
        targets=TargetChecks(config, evaluator, tracker, progress),
        logger=logger,
        log_interval=config.log_interval,
        checkpointer=checkpointer,
        save_interval=config.save_interval,
        shard=shard,
        timer=timer,
    )


def _learning_rate(config: Config, algorithm: Algorithm) -> Callable[[int], float]:
    if config.lr_schedule == "imitation":
        imitation = cast(SelfImitation, algorithm.objectives["self_imitation"])
        return lambda steps: config.lr * imitation.lr_factor(1 - steps / config.num_frames)
    schedule = SCHEDULES[config.lr_schedule]
    return lambda steps: config.lr * schedule(steps, config.num_frames)


def build_collector_and_algorithm(
    config: Config,
    vec_spec: VecEnvSpec,
    envs: VectorEnv,
    model: ActorCritic,
    shard: Shard,
    timer: Timer,
    wrapper_state: WrapperState,
) -> tuple[Collector, Algorithm]:
    """Returns the two halves of the loop: what collects rollouts, and what learns from them."""
    spaces, global_device = vec_spec.spaces, model.device if has_user_parts(config) else None
    streams = RandomStreams(config.seed, shard.comm.rank_info.rank, global_device)
    archive = build_archive(config, vec_spec)
    algorithm = build_algorithm(config, spaces, model, shard, streams, timer, archive)
    rollout, raw_observations = algorithm.rollout, algorithm.raw_observations
    actor = Actor(config, spaces, model, rollout, raw_observations, shard, streams)
    if config.cuda_graphs:
        if can_capture(model.device):
            _wrap_in_graphs(actor, algorithm)
        else:
            shard.comm.log_info(
                f"Warning: --cuda-graphs is off, because it needs CUDA and the device is "
                f"{model.device}. Training goes on without it."
            )
    free_cores = shard.comm.cores() - torch.get_num_threads()
    has_own_cores = isinstance(envs, SubprocVecEnv) and envs.offer_cores(free_cores)
    has_workers = not isinstance(envs, SerialVecEnv)
    shares_cores = model.device.type == "cpu" and has_workers and not has_own_cores
    collector = (TensorCollector if spaces.simulator_device else Collector)(
        vec_spec,
        envs,
        actor,
        shard,
        timer,
        wrapper_state,
        archive,
        clip_rewards=config.clip_rewards,
        shares_cores=shares_cores,
    )
    return collector, algorithm


def _wrap_in_graphs(actor: Actor, algorithm: Algorithm) -> None:
    """Replaces `act` and `learn` by their graphs, where that is safe.

    No warm-up can show what a user's Python will do later, so the user's class must allow it.
    """
    log_info, device = algorithm.shard.comm.log_info, algorithm.model.device
    eager = [part for part in algorithm.user_modules if not part.can_be_captured]
    why = "a class of your own does not set can_be_captured = True"
    if algorithm.model.encoder in eager:
        log_info(left_eager("acting", why))
    else:
        actor.act = Graphed("acting", actor.act, Recorder(device))  # type: ignore[assignment]
    if eager:
        log_info(left_eager("learning", why))
    elif not algorithm.shard.is_whole:
        log_info(left_eager("learning", "the ranks exchange their gradients inside it"))
    else:
        algorithm.learn = Graphed("learning", algorithm.learn, Recorder(device), algorithm.variant)  # type: ignore[assignment]
        algorithm.timer = Timer()  # Measuring its parts would wait for the GPU.


def _build_evaluator(
    plan: Plan, policy: InferencePolicy, exit_stack: ExitStack
) -> Evaluator | None:
    config = plan.config
    if not config.eval_episodes:
        return None
    episodes = games_to_play(plan.vec_spec, config.eval_episodes)
    # As many environments as training has are known to fit, and take no longer to step.
    at_once = episodes if config.eval_interval else config.num_processes
    vec_spec = evaluation_spec(plan.vec_spec, at_once)

    def open_envs() -> VectorEnv:
        if config.vec_env == "serial" and not config.eval_interval:
            check_makes_new_envs(vec_spec.spec)
        return open_for_games(vec_spec, config.vec_env, plan.num_workers)

    evaluator = Evaluator(
        policy=policy.twin(),
        vec_spec=vec_spec,
        open_envs=open_envs,
        comm=plan.comm,
        interval=config.eval_interval,
        episodes=episodes,
        levels=games_to_play(plan.vec_spec, 1),
        deterministic=config.eval_deterministic,
        obstacle=None
        if config.eval_interval
        else why_no_separate_games(vec_spec.spec, vec_spec.spaces),
        envs=open_envs() if config.eval_interval and plan.comm.is_main else None,
    )
    exit_stack.callback(evaluator.close)
    return evaluator
