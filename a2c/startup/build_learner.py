"""Turns a run's settings into the parts that learn: the policy, objectives and algorithm."""

from contextlib import ExitStack
from dataclasses import fields
from typing import TypeVar

import torch

from a2c.algorithms.a2c import A2C
from a2c.algorithms.algorithm import Algorithm, Hyperparameters
from a2c.algorithms.backward import Backward
from a2c.algorithms.ppo import PPO
from a2c.algorithms.replay import ReplayA2C
from a2c.algorithms.user_modules import UserModules
from a2c.distributed.communicator import Communicator
from a2c.distributed.shard import Shard
from a2c.evaluation.policy import InferencePolicy
from a2c.metrics.progress import Goals
from a2c.metrics.timer import Timer
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.custom_encoder import CustomEncoder
from a2c.networks.factory import build_model
from a2c.objectives.curiosity import Curiosity
from a2c.objectives.custom import CustomObjective
from a2c.objectives.objective import ObjectiveContext, Objectives
from a2c.objectives.rank import RankRegularizer, SpectrumLog
from a2c.objectives.self_imitation import SelfImitation
from a2c.optim.flat import FlatParameters
from a2c.optim.kfac import Kfac
from a2c.optim.optimizers import Adam, Optimizer, RmsProp
from a2c.optim.soap import Soap
from a2c.rollouts.buffer import Rollout
from a2c.rollouts.minibatches import Minibatches, Unit
from a2c.rollouts.replay_buffer import ReplayBuffer
from a2c.runs.checkpoint import reading
from a2c.runs.saved_model import load_state, rebuild_model
from a2c.runtime.devices import choose_device, choose_threads, using_device, using_threads
from a2c.runtime.graphs import Graphs
from a2c.runtime.seeding import RandomStreams, Stream, all_generators_kept, seeded_init
from a2c.settings.combinations import has_objectives, has_user_parts
from a2c.settings.config import Config, is_own_class
from a2c.startup.sources import Sources
from envs.env_spaces import EnvSpaces
from envs.vector.protocol import VecEnvSpec

Group = TypeVar("Group", Goals, Hyperparameters)


def build_policy(
    config: Config,
    vec_spec: VecEnvSpec,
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
    if has_user_parts(config):
        exit_stack.enter_context(all_generators_kept(device))
    # Ranks with the same number of threads round alike. That includes their first weights.
    cores = min(comm.all_gather_object(comm.cores()))
    batch_size = config.num_steps * config.num_processes
    threads = choose_threads(device, config.network, config.hidden_size, batch_size, cores)
    with using_threads(config.num_threads or threads):
        model = _first_model(config, vec_spec.spaces, sources).to(device)
    factory = None if vec_spec.spec.is_vector else vec_spec.spec.given
    policy = InferencePolicy(config, vec_spec.spaces, model, factory)
    exit_stack.enter_context(using_threads(policy.threads(cores)))
    if config.amp:
        exit_stack.enter_context(model.mixed_precision())
    return policy


def _first_model(config: Config, spaces: EnvSpaces, sources: Sources) -> ActorCritic:
    init = sources.init_checkpoint
    if source := sources.resumed or (None if config.init_encoder_only else init):
        return rebuild_model(config, spaces, source)
    model = build_model(config, spaces)
    if init:  # The normalizer starts afresh, since another game looks different.
        with reading(init.path):
            load_state(model.encoder, init.weights_of("encoder."), config)
    if sources.encoder and model.frozen_encoder:
        with reading(sources.encoder.path):
            model.frozen_encoder.load_state_dict(sources.encoder.frozen_encoder)
    return model


def build_algorithm(
    config: Config,
    spaces: EnvSpaces,
    model: ActorCritic,
    shard: Shard,
    streams: RandomStreams,
    timer: Timer,
    graphs: Graphs | None = None,
) -> tuple[Algorithm, Rollout]:
    """Returns the algorithm that the settings ask for, and an empty rollout of the kind it needs.

    `graphs` capture its update, if they are given and can.
    """
    objectives = build_objectives(config, spaces, model, shard, streams)
    named = [*model.named_parameters(), *objectives.named_parameters("objectives")]
    # Replay's later batches leave the objectives' weights unused.
    may_be_unused = has_user_parts(config) or (config.curiosity and config.gradient_steps > 1)
    flat = FlatParameters(named, may_be_unused=may_be_unused)
    optimizer = build_optimizer(config, flat, model, shard)
    user_modules = UserModules(
        model.encoder if isinstance(model.encoder, CustomEncoder) else None,
        [each for each in objectives.values() if isinstance(each, CustomObjective)],
        shard.comm,
    )
    if graphs is None or not _can_capture_update(config, objectives, optimizer, shard):
        if graphs:
            shard.comm.log_info("--cuda-graphs leaves the update eager with these settings.")
        graphs = Graphs()
    backward = Backward(flat, objectives.buffers(), user_modules, shard, graphs, timer)
    settings = from_settings(Hyperparameters, config)
    parts = model, objectives, optimizer, backward, backward.after_step, settings, shard.comm
    rollout, cpu = _allocate_rollout(config, spaces, model, objectives, shard), torch.device("cpu")
    if config.algo == "ppo":
        unit: Unit = "sequences" if has_objectives(config) else "steps"
        unit = "environments" if config.recurrent_policy else unit
        generator = streams.generator(Stream.MINIBATCHES, cpu)
        minibatches = Minibatches(config.num_mini_batch, unit, shard, generator)
        return PPO(*parts, minibatches, config.ppo_epoch, config.clip_param), rollout
    if config.replay_ratio:
        capacity = config.replay_size // shard.total
        generator = streams.generator(Stream.REPLAY, cpu)
        buffer = ReplayBuffer(capacity, rollout, model, shard, generator)
        replay = config.replay_ratio, config.gradient_steps, config.kl_coef
        return ReplayA2C(*parts, buffer, *replay, user_modules), rollout
    return A2C(*parts), rollout


def _allocate_rollout(
    config: Config, spaces: EnvSpaces, model: ActorCritic, objectives: Objectives, shard: Shard
) -> Rollout:
    return Rollout.allocate(
        config.num_steps,
        shard.size,
        spaces,
        model,
        with_finals=any(each.needs_final_observations for each in objectives.values()),
        with_outputs=config.algo == "ppo"
        or config.replay_ratio > 0
        or is_own_class(config.network),
    )


def build_objectives(
    config: Config, spaces: EnvSpaces, model: ActorCritic, shard: Shard, streams: RandomStreams
) -> Objectives:
    """Returns the add-ons that the settings turn on, on the model's device."""
    objectives = Objectives()
    with seeded_init(config.seed, Stream.OBJECTIVES):
        if config.curiosity:
            objectives["curiosity"] = Curiosity(
                model.input_format,
                model.num_stack,
                spaces.actions,
                shard,
                eta=config.curiosity_eta,
                beta=config.curiosity_beta,
                a2c_weight=config.curiosity_lambda,
                gamma=config.gamma,
            )
        if coef := config.self_imitation_coef:
            generator = streams.generator(Stream.SELF_IMITATION, torch.device("cpu"))
            objectives["self_imitation"] = SelfImitation(model, coef, generator)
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
                    Stream.OBJECTIVES, model.device, index, shard.rows.start
                ),
            )
            objectives[f"custom_{index}"] = CustomObjective(text, context)
    return objectives.to(model.device)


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


def from_settings(group: type[Group], config: Config) -> Group:
    """Fills a dataclass with the settings that have the names of its fields."""
    return group(**{field.name: getattr(config, field.name) for field in fields(group)})


def _can_capture_update(
    config: Config, objectives: Objectives, optimizer: Optimizer, shard: Shard
) -> bool:
    return (
        optimizer.fisher_can_be_captured
        and all(objective.can_be_captured for objective in objectives.values())
        and config.algo != "ppo"
        and not config.replay_ratio
        and not is_own_class(config.network)
        and (shard.is_whole or not config.normalize_advantages)
    )
