"""Turns a run's settings into the trainer. build_learner.py makes the parts that learn."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from a2c.algorithms.algorithm import Algorithm
from a2c.archive.imitation import SelfImitation
from a2c.distributed.shard import Shard
from a2c.envs.env_spaces import check_are_separate
from a2c.envs.errors import EnvSetupError
from a2c.envs.vector.protocol import VecEnvSpec, VectorEnv
from a2c.envs.vector.serial import SerialVecEnv
from a2c.envs.vector.subproc import SubprocVecEnv
from a2c.envs.wrapper_state.callers import CallersWrappers
from a2c.envs.wrapper_state.saved import WrapperState
from a2c.evaluation.evaluator import Evaluator
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.scoring import evaluation_spec, rows_to_use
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
from a2c.runs.checkpointer import Checkpointer, measure_of
from a2c.runs.folder import RunFolder
from a2c.runtime.devices import wait_for
from a2c.runtime.graphs import Graphed, Recorder, can_capture, left_eager
from a2c.runtime.seeding import RandomStreams
from a2c.settings.combinations import has_user_parts
from a2c.settings.config import Config, saved_settings
from a2c.simulators.choose import open_envs
from a2c.startup.build_learner import build_algorithm, build_archive
from a2c.startup.plan import Plan
from a2c.startup.saved_env import games_to_play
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
        measure = measure_of(config, has_eval_env=plan.eval_env is not None)
        checkpointer = Checkpointer(folder, config, spaces, model, policy.wrapper_state, measure)
    exit_stack.callback(logger.close)
    progress = Progress(config.num_frames, config.max_time, config.num_steps * config.num_processes)
    tracker = EpisodeTracker(spaces, config.num_processes, config.score_window, config.action_scale)
    evaluator, closing_evaluator = _build_evaluators(plan, policy, envs, exit_stack)
    return Trainer(
        collector=collector,
        algorithm=algorithm,
        learning_rate=_learning_rate(config, algorithm),
        progress=progress,
        episode_tracker=tracker,
        evaluator=evaluator,
        closing_evaluator=closing_evaluator,
        has_eval_env=plan.eval_env is not None,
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


def _build_evaluators(
    plan: Plan, policy: InferencePolicy, envs: VectorEnv, exit_stack: ExitStack
) -> tuple[Evaluator | None, Evaluator | None]:
    """Returns what plays during training, if anything does, and what plays at its end.

    The closing evaluation uses training's own environments, unless the user has chosen others.
    """
    config, comm = plan.config, plan.comm
    if not config.eval_episodes:
        return None, None
    played_in = plan.held_out or plan.vec_spec
    episodes = games_to_play(played_in, config.eval_episodes)
    in_training = Evaluator(
        policy=policy.twin(),
        vec_spec=plan.vec_spec,
        open_envs=lambda: envs,
        at_once=rows_to_use(plan.vec_spec, config.eval_processes),
        comm=comm,
        interval=config.eval_interval,
        episodes=episodes,
        levels=games_to_play(played_in, 1),
        deterministic=config.eval_deterministic,
    )
    if not (plan.held_out or config.eval_interval):
        if config.target_score is None and config.target_flag_rate is None:
            return None, in_training
        if obstacle := comm.broadcast(lambda: _why_no_second_env(plan.vec_spec)):
            comm.log_info(f"Training's games alone judge the target, because {obstacle}.")
            return None, in_training
    # As many environments as training has are known to fit, and take no longer to step.
    most = episodes if config.eval_interval else config.num_processes
    vec_spec = evaluation_spec(played_in, most, config.eval_processes)

    def open_apart() -> VectorEnv:
        back_end = "serial" if config.vec_env == "serial" else "subproc"
        opened = exit_stack.enter_context(closing(open_envs(back_end, vec_spec, plan.num_workers)))
        if vec_spec.spec.is_vector:
            exit_stack.enter_context(CallersWrappers(vec_spec.spec.given).borrowed())
        else:
            opened.start([None] * vec_spec.size)  # This makes them, and begins no game.
        return opened

    apart = replace(in_training, vec_spec=vec_spec, open_envs=open_apart, at_once=vec_spec.size)
    return apart, apart if plan.held_out else in_training


def _why_no_second_env(vec_spec: VecEnvSpec) -> str | None:
    if vec_spec.spec.is_vector:
        return "a vector environment from Python cannot be made again"
    if vec_spec.size > 1:  # The plan has checked that they are separate.
        return None
    try:
        check_are_separate(vec_spec.spec, vec_spec.spec, vec_spec.timeout)
    except EnvSetupError:
        return "the environment's function returns the same one each time"
    return None
