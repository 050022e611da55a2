"""Turns a run's settings into objects: a policy, an algorithm, a collector and a trainer."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import cast

import torch

from a2c.algorithms.algorithm import Algorithm
from a2c.archive.archive import Archive
from a2c.archive.imitation import SelfImitation
from a2c.archive.schedule import ImitationSchedule
from a2c.distributed.communicator import Communicator
from a2c.distributed.shard import Shard
from a2c.environments import open_envs
from a2c.envs.actions import ActionMapper
from a2c.envs.env_spaces import EnvSpaces, check_are_separate
from a2c.envs.errors import EnvSetupError
from a2c.envs.vector.interface import VecEnv, VecEnvConfig
from a2c.envs.wrapper_state import WrapperState
from a2c.evaluation.evaluator import Evaluator
from a2c.evaluation.games import for_evaluation, rows_to_use
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.targets import TargetChecks
from a2c.imitation import ExpertImitation
from a2c.metrics.episodes import EpisodeTracker
from a2c.metrics.logger import FolderLogger, Logger
from a2c.metrics.timing import Profiler, Progress, Timer
from a2c.networks.actor_critic import ActorCritic, build_model
from a2c.networks.encoders import MlpEncoder
from a2c.objectives import (
    Curiosity,
    CustomObjective,
    ObjectiveContext,
    Objectives,
    RankRegularizer,
    SpectrumLog,
)
from a2c.optim.kfac import Kfac
from a2c.optim.optimizers import SCHEDULES, Adam, FlatParameters, Optimizer, RmsProp
from a2c.optim.soap import Soap
from a2c.rollouts.actor import Actor
from a2c.rollouts.collector import Collector
from a2c.rollouts.demonstrations import Demonstrations
from a2c.runs.checkpoint import Checkpointer, load_state, measure_of, reading, rebuild_model
from a2c.runs.folder import RunFolder
from a2c.runtime.cuda_graphs import CudaGraphs
from a2c.runtime.devices import (
    check_bfloat16,
    choose_device,
    choose_threads,
    using_device,
    using_threads,
    wait_for,
)
from a2c.runtime.inductor import Inductor
from a2c.runtime.recorder import Recorder
from a2c.runtime.seeding import RandomStreams, Stream, all_generators_kept, seeded_init
from a2c.settings.config import (
    Config,
    algorithm_class,
    has_user_parts,
    is_own_class,
    parent_algorithm,
    saved_settings,
)
from a2c.startup.plan import Imitated, Plan
from a2c.startup.sources import Sources
from a2c.trainer import Trainer


def build_trainer(
    plan: Plan, policy: InferencePolicy, envs: VecEnv, folder: RunFolder, exit_stack: ExitStack
) -> Trainer:
    """Returns a trainer that has not yet started a game or touched a file."""
    config, spaces, model = plan.config, envs.config.spaces, policy.model
    shard, timer = Shard(plan.comm, config.num_processes), Timer()
    if config.profile:
        timer = Profiler(partial(wait_for, model.device), has_ranks=not shard.is_whole)
    algorithm = build_algorithm(config, envs.config, model, shard, timer, plan.imitated)
    recorder = build_recorder(config, model.device, shard, envs.num_workers)
    exit_stack.callback(recorder.back_end.close)
    collector = build_collector(algorithm, envs, policy.wrapper_state, recorder, timer)
    exit_stack.callback(collector.close)
    # A recorded `learn` refers back to the algorithm, which would keep the replay buffer alive.
    exit_stack.callback(vars(algorithm).pop, "learn", None)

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
        recorder=recorder,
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


def build_policy(
    config: Config,
    vec_config: VecEnvConfig,
    sources: Sources,
    comm: Communicator,
    exit_stack: ExitStack,
) -> InferencePolicy:
    """Returns the policy with its first weights, on its device.

    The device, the threads and the precision stay set for training until `exit_stack` closes.
    """
    local_rank = comm.rank_info.local_rank if comm.rank_info.size > 1 else None
    device = choose_device(config.device, config.no_cuda, local_rank)
    exit_stack.enter_context(using_device(device))
    if config.amp:
        check_bfloat16(device)
    if has_user_parts(config) or config.expert:
        exit_stack.enter_context(all_generators_kept(device))
    # Ranks with the same number of threads round alike. That includes their first weights.
    cores = min(comm.all_gather_object(comm.cores()))
    batch_size = config.num_steps * config.num_processes
    threads = choose_threads(device, config.network, config.hidden_size, batch_size, cores)
    with using_threads(config.num_threads or threads):
        model = _first_model(config, vec_config.spaces, sources).to(device)
    factory = None if vec_config.env.is_vector else vec_config.env.given
    source = sources.resumed or (None if config.init_encoder_only else sources.init_checkpoint)
    wrapper_state = WrapperState(source.wrapper_state.layers if source else ())
    policy = InferencePolicy(config, vec_config.spaces, model, wrapper_state, factory)
    minibatches = config.num_mini_batch if parent_algorithm(config.algo) == "ppo" else 1
    exit_stack.enter_context(using_threads(policy.threads(cores, minibatches)))
    if config.amp:
        exit_stack.enter_context(model.mixed_precision())
    return policy


def build_algorithm(
    config: Config,
    vec_config: VecEnvConfig,
    model: ActorCritic,
    shard: Shard,
    timer: Timer,
    imitated: Imitated | None = None,
) -> Algorithm:
    """Returns the algorithm that the settings ask for, with its objectives and its optimizer."""
    spaces = vec_config.spaces
    # A user's code may draw from torch's global generators, so those are seeded too.
    global_device = model.device if has_user_parts(config) or config.expert else None
    streams = RandomStreams(config.seed, shard.comm.rank_info.rank, global_device)
    archive = Archive(config, vec_config.env, spaces) if vec_config.env.runner else None
    objectives = _build_objectives(config, spaces, model, shard, streams, archive)
    demonstrations = None
    if imitated:
        demonstrations = Demonstrations(config.imitation_steps, *imitated)
        actions = ActionMapper(spaces.action_space, config.action_scale)
        generator = streams.generator(Stream.DEMONSTRATIONS)
        objectives["expert"] = ExpertImitation(config, model, demonstrations, actions, generator)
    named = [*model.named_parameters(), *objectives.named_parameters("objectives")]
    # Objectives may be left out of some batches.
    may_be_unused = has_user_parts(config) or bool(list(objectives.parameters()))
    flat = FlatParameters(named, may_be_unused=may_be_unused)
    optimizer = build_optimizer(config, flat, model, shard)
    cls: type[Algorithm] = algorithm_class(config)
    return cls(
        config, spaces, model, objectives, optimizer, shard, streams, timer, archive, demonstrations
    )


def build_recorder(config: Config, device: torch.device, shard: Shard, workers: int) -> Recorder:
    """Returns the recorder that --cuda-graphs, --compile and --compile-after ask for."""
    say = shard.comm.log_info
    wishes = ("--cuda-graphs", config.cuda_graphs, "cuda"), ("--compile", config.compile, "cpu")
    for flag, is_wanted, needed in wishes:
        if is_wanted and device.type != needed:
            say(
                f"Warning: {flag} is off, because it needs {needed.upper()} and the device is "
                f"{device}. Training goes on without it."
            )
    if config.cuda_graphs and device.type == "cuda":
        return Recorder(CudaGraphs(device), device, 0, "--cuda-graphs", say)

    first_update = None
    if device.type == "cpu" and config.compile:
        first_update = 0
    elif device.type == "cpu" and config.compile is None and shard.is_whole:
        updates = config.num_frames // (config.num_steps * config.num_processes)
        if config.compile_after is not None and config.compile_after < updates:
            first_update = config.compile_after
    has_free_core = shard.comm.cores() > max(torch.get_num_threads(), workers)
    return Recorder(
        Inductor(shard.comm.log_progress), device, first_update, "Compiling", say, has_free_core
    )


def build_collector(
    algorithm: Algorithm,
    envs: VecEnv,
    wrapper_state: WrapperState,
    recorder: Recorder,
    timer: Timer,
) -> Collector:
    """Returns the collector that fills the algorithm's rollout from `envs`."""
    config, model, shard = algorithm.config, algorithm.model, algorithm.shard
    rollout, raw = algorithm.rollout, algorithm.raw
    actor = Actor(config, algorithm.spaces, model, rollout, raw, shard, algorithm.streams)
    _record(actor, algorithm, recorder)
    kept = algorithm.archive, algorithm.demonstrations
    return Collector(
        envs, actor, shard, timer, wrapper_state, *kept, clip_rewards=config.clip_rewards
    )


def build_optimizer(
    config: Config, flat: FlatParameters, model: ActorCritic, shard: Shard
) -> Optimizer:
    """Returns the optimizer that --optimizer names."""
    match config.optimizer:
        case "adam":
            return Adam(flat, config.eps)
        case "soap":
            return Soap(flat, config.eps)
        case "kfac":
            return Kfac(flat, model, config.seed, shard)
        case "rmsprop" | "rmsprop-tf":
            return RmsProp(flat, config.alpha, config.eps, like_tf=config.optimizer == "rmsprop-tf")
    raise NotImplementedError(config.optimizer)


def _first_model(config: Config, spaces: EnvSpaces, sources: Sources) -> ActorCritic:
    init = sources.init_checkpoint
    if sources.resumed:
        return rebuild_model(config, spaces, sources.resumed)
    if init and not config.init_encoder_only:
        as_saved = replace(config, replay_method=init.setting("replay_method"))
        model = rebuild_model(as_saved, spaces, init)
        if config.replay_method != "mac":
            model.q_critic = None
        return model
    model = build_model(config, spaces)
    if init:  # The normalizer starts afresh, since another game looks different.
        weights = init.weights_of("encoder.")
        if isinstance(model.encoder, MlpEncoder):  # Only one of the two may have a critic's tower.
            weights = {name: weights.get(name, x) for name, x in model.encoder.state_dict().items()}
        with reading(init.path):
            load_state(model.encoder, weights, config)
    if sources.encoder and model.frozen_encoder:
        with reading(sources.encoder.path):
            model.frozen_encoder.load_state_dict(sources.encoder.frozen_encoder)
    return model


def _build_objectives(
    config: Config,
    spaces: EnvSpaces,
    model: ActorCritic,
    shard: Shard,
    streams: RandomStreams,
    archive: Archive | None,
) -> Objectives:
    """Returns the add-ons that the settings turn on, on the model's device."""
    objectives = Objectives()
    with seeded_init(config.seed, Stream.OBJECTIVES):
        if config.curiosity:
            objectives["curiosity"] = Curiosity(
                model.input_format,
                model.num_stack,
                ActionMapper(spaces.action_space, config.action_scale),
                shard,
                eta=config.curiosity_eta,
                beta=config.curiosity_beta,
                a2c_weight=config.curiosity_lambda,
                gamma=config.gamma,
            )
        coef = config.self_imitation_coef
        if archive and coef:
            generator = streams.generator(Stream.SELF_IMITATION)
            objectives["self_imitation"] = SelfImitation(
                model, archive, coef, config.imitated_successes, shard, generator
            )
        if config.rank_reg_type:
            objectives["rank"] = RankRegularizer(config.rank_reg_type, config.rank_reg_coef, shard)
        if config.save_sigmas:
            objectives["sigmas"] = SpectrumLog(shard)
        for index, text in enumerate(config.objective):
            context = ObjectiveContext(
                policy=model,
                encoder=model.encoder,
                encoder_size=model.encoder.features,
                feature_size=model.core.features,
                action_space=spaces.action_space,
                generator=streams.generator(
                    Stream.OBJECTIVES, index, shard.rows.start, device=model.device
                ),
            )
            objectives[f"custom_{index}"] = CustomObjective(text, context)
    return objectives.to(model.device)


def _learning_rate(config: Config, algorithm: Algorithm) -> Callable[[int], float]:
    if config.lr_schedule == "imitation":
        assert algorithm.archive is not None
        imitation = cast(SelfImitation, algorithm.objectives["self_imitation"])
        return ImitationSchedule(config.lr, algorithm.model, algorithm.archive, imitation)
    schedule = SCHEDULES[config.lr_schedule]
    return lambda steps: config.lr * schedule(steps, config.num_frames)


def _record(actor: Actor, algorithm: Algorithm, recorder: Recorder) -> None:
    """Gives the recorder acting and learning, where that is safe.

    No trace can show what a user's Python will do later, so the user's class must allow it.
    """
    eager = [part for part in algorithm.user_modules if not part.can_be_captured]
    why = "a class of your own does not set can_be_captured = True"
    if algorithm.model.encoder in eager:
        recorder.leave_eager("acting and learning", why)
        return
    actor.record_with(recorder)
    if eager or (is_own_class(algorithm.config.algo) and not algorithm.can_be_captured):
        recorder.leave_eager("learning", why)
    elif not algorithm.shard.is_whole:
        recorder.leave_eager("learning", "the ranks exchange their gradients inside it")
    elif recorder.first_update is not None:
        algorithm.learn = recorder.wrap("learning", algorithm.learn, algorithm.variant)  # type: ignore[method-assign]
        if algorithm.model.device.type != "cpu":
            algorithm.timer = Timer()  # Measuring its parts would wait for the GPU.


def _build_evaluators(
    plan: Plan, policy: InferencePolicy, envs: VecEnv, exit_stack: ExitStack
) -> tuple[Evaluator | None, Evaluator | None]:
    """Returns what plays during training, if anything does, and what plays at its end.

    The closing evaluation uses training's own environments, unless the user has chosen others.
    """
    config, comm = plan.config, plan.comm
    if not config.eval_episodes:
        return None, None
    played_in = plan.held_out or plan.vec_config
    in_training = Evaluator(
        policy=policy.fork(),
        vec_config=plan.vec_config,
        open_envs=lambda: envs,
        at_once=rows_to_use(plan.vec_config, config.eval_processes),
        comm=comm,
        interval=config.eval_interval,
        episodes=max(config.eval_episodes, played_in.env.num_levels),
        deterministic=config.eval_deterministic,
    )
    if not (plan.held_out or config.eval_interval):
        if config.target_score is None and config.target_flag_rate is None:
            return None, in_training
        obstacle = comm.broadcast(lambda: _why_no_second_env(plan.vec_config))
        if obstacle:
            comm.log_info(f"Training's games alone judge the target, because {obstacle}.")
            return None, in_training

    # As many environments as training has are known to fit, and take no longer to step.
    max_games = in_training.episodes if config.eval_interval else config.num_processes
    vec_config = for_evaluation(played_in, max_games, config.eval_processes)

    def open_apart() -> VecEnv:
        back_end = "serial" if config.vec_env == "serial" else "subproc"
        opened = exit_stack.enter_context(
            closing(open_envs(back_end, vec_config, plan.num_workers))
        )
        if not vec_config.env.is_vector:
            opened.start([None] * vec_config.size)  # This makes them, and begins no game.
        return opened

    apart = replace(
        in_training, vec_config=vec_config, open_envs=open_apart, at_once=vec_config.size
    )
    return apart, apart if plan.held_out else in_training


def _why_no_second_env(vec_config: VecEnvConfig) -> str | None:
    if vec_config.env.is_vector:
        return "a vector environment from Python cannot be made again"
    if vec_config.size > 1:  # The plan has checked that they are separate.
        return None
    try:
        check_are_separate(vec_config.env, vec_config.env, vec_config.timeout)
    except EnvSetupError:
        return "the environment's function returns the same one each time"
    return None
