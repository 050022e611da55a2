"""Turns a run's settings into the parts that learn: the policy, objectives and algorithm."""

import pkgutil
from contextlib import ExitStack
from dataclasses import replace

import torch

from a2c.algorithms.algorithm import Algorithm
from a2c.archive.archive import Archive
from a2c.archive.imitation import SelfImitation
from a2c.distributed.communicator import Communicator
from a2c.distributed.shard import Shard
from a2c.envs.actions import ActionMapper
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.vector.protocol import VecEnvSpec
from a2c.envs.wrapper_state.saved import WrapperState
from a2c.evaluation.policy import InferencePolicy
from a2c.metrics.timer import Timer
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.factory import build_model
from a2c.objectives.curiosity import Curiosity
from a2c.objectives.custom import CustomObjective
from a2c.objectives.objective import ObjectiveContext, Objectives
from a2c.objectives.rank import RankRegularizer, SpectrumLog
from a2c.optim.flat import FlatParameters
from a2c.optim.kfac import Kfac
from a2c.optim.optimizers import Adam, Optimizer, RmsProp
from a2c.optim.soap import Soap
from a2c.runs.checkpoint import reading
from a2c.runs.saved_model import load_state, rebuild_model
from a2c.runtime.devices import choose_device, choose_threads, using_device, using_threads
from a2c.runtime.seeding import RandomStreams, Stream, all_generators_kept, seeded_init
from a2c.settings.algorithms import rules_of
from a2c.settings.combinations import has_user_parts
from a2c.settings.config import Config
from a2c.startup.sources import Sources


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
    source = sources.resumed or (None if config.init_encoder_only else sources.init_checkpoint)
    wrapper_state = WrapperState(source.wrapper_state.layers if source else ())
    policy = InferencePolicy(config, vec_spec.spaces, model, wrapper_state, factory)
    exit_stack.enter_context(using_threads(policy.threads(cores)))
    if config.amp:
        exit_stack.enter_context(model.mixed_precision())
    return policy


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
        with reading(init.path):
            load_state(model.encoder, init.weights_of("encoder."), config)
    if sources.encoder and model.frozen_encoder:
        with reading(sources.encoder.path):
            model.frozen_encoder.load_state_dict(sources.encoder.frozen_encoder)
    return model


def build_archive(config: Config, vec_spec: VecEnvSpec) -> Archive | None:
    """Returns an empty archive, if the run starts episodes from one or imitates its successes."""
    spec = vec_spec.spec
    return Archive(config, spec, vec_spec.spaces) if spec.runner else None


def build_algorithm(
    config: Config,
    spaces: EnvSpaces,
    model: ActorCritic,
    shard: Shard,
    streams: RandomStreams,
    timer: Timer,
    archive: Archive | None,
) -> Algorithm:
    """Returns the algorithm that the settings ask for, with its objectives and its optimizer."""
    objectives = build_objectives(config, spaces, model, shard, streams, archive)
    named = [*model.named_parameters(), *objectives.named_parameters("objectives")]
    # Objectives may be left out of some batches.
    may_be_unused = has_user_parts(config) or bool(list(objectives.parameters()))
    flat = FlatParameters(named, may_be_unused=may_be_unused)
    optimizer = build_optimizer(config, flat, model, shard)
    kind: type[Algorithm] = pkgutil.resolve_name(rules_of(config).path)
    return kind(config, spaces, model, objectives, optimizer, shard, streams, timer)


def build_objectives(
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
        if archive and (coef := config.self_imitation_coef):
            generator = streams.generator(Stream.SELF_IMITATION, torch.device("cpu"))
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
