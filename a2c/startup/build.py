"""The one place where settings become the trainer's parts."""

from contextlib import ExitStack, closing
from functools import partial

from torch import nn

from a2c.acting import Acting
from a2c.actor import Actor
from a2c.collector import Collector
from a2c.devices.graphs import Graphs, recorder_for, warn_of_fall_back
from a2c.devices.hardware import (
    choose_device,
    choose_threads,
    using_device,
    using_threads,
    wait_for,
)
from a2c.distributed.shard import Shard
from a2c.evaluation import evaluation_fleet
from a2c.examiner import Examiner
from a2c.learner import Learner
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.factory import build_model
from a2c.objectives.curiosity import Curiosity
from a2c.objectives.rank import RankRegulariser, SpectrumLog
from a2c.optim.flat import FlatParameters
from a2c.optim.kfac import Kfac
from a2c.optim.rules import Adam, RmsProp, UpdateRule
from a2c.optim.soap import Soap
from a2c.progress import Progress
from a2c.rollout import Rollout
from a2c.runs.checkpoint import load_weights, reading
from a2c.runs.folder import RunFolder
from a2c.runs.logbook import Logbook
from a2c.runs.saver import Saver
from a2c.scoreboard import Scoreboard
from a2c.seeds import Stream, initialising
from a2c.settings.config import Config
from a2c.startup.plan import Plan
from a2c.startup.resuming import Outset, resume
from a2c.stopwatch import Profiler, Stopwatch
from a2c.trainer import Trainer
from envs.interface import Interface
from envs.vector.choose import open_for_games
from envs.vector.protocol import Fleet, VectorEnv

# Each step of a rollout has a graph of its own.
MOST_CAPTURED_STEPS = 256


def build_actor(plan: Plan, held: ExitStack) -> Actor:
    """With its first weights, on its device. `held` keeps what is set for training alone."""
    config, interface, team = plan.config, plan.fleet.interface, plan.team
    device = choose_device(config, team.place.local_rank if team.place.size > 1 else None)
    held.enter_context(using_device(device))
    # Ranks with the same number of threads round alike.
    held.enter_context(
        using_threads(choose_threads(config, device, min(team.gather(team.cores()))))
    )
    model = build_model(config, interface)
    if source := plan.resumed or plan.donor:
        load_weights(model, source)
    if plan.encoder and model.coder:
        with reading(plan.encoder.path):
            model.coder.load_state_dict(plan.encoder.coder)
    if config.amp:
        held.enter_context(model.mixed_precision())
    return Actor(config, interface, model.to(device))


def build_trainer(
    plan: Plan, model: ActorCritic, envs: VectorEnv, folder: RunFolder, held: ExitStack
) -> Trainer:
    config, interface, team = plan.config, plan.fleet.interface, plan.team
    shard, stopwatch = Shard(team, config.num_processes), Stopwatch()
    if config.profile:
        stopwatch = Profiler(partial(wait_for, model.device), has_ranks=not shard.is_whole)
    collector, learner = build_collector_and_learner(
        config, plan.fleet, envs, model, shard, stopwatch
    )
    scoreboard = Scoreboard(interface, config.num_processes, config.score_window)
    if plan.resumed is None:
        collector.start()
        outset = Outset(Progress(config))
    else:
        outset = resume(plan, plan.resumed, folder, collector, learner, scoreboard)

    logbook = saver = examiner = None
    if team.leads:
        folder.write_config(config)
        logbook = Logbook(folder, config, interface.game_stats, outset.logs)
        held.callback(logbook.close)
        saver = Saver(folder, config, interface, model, outset.best_score)
    if config.eval_interval:
        examiner = _build_examiner(plan, model, outset.evaluated_at, held)
    return Trainer(
        config, collector, learner, outset.progress, scoreboard, shard, stopwatch, examiner,
        logbook, saver,
    )  # fmt: skip


def build_collector_and_learner(
    config: Config,
    fleet: Fleet,
    envs: VectorEnv,
    model: ActorCritic,
    shard: Shard,
    stopwatch: Stopwatch,
) -> tuple[Collector, Learner]:
    objectives = build_objectives(config, fleet.interface, model, shard)
    flat = FlatParameters([*model.named_parameters(), *objectives.named_parameters("objectives")])
    rule = build_rule(config, flat, model, shard)
    with_finals = any(each.needs_final_observations for each in objectives.values())
    rollout = Rollout.allocate(config, fleet, model, with_finals=with_finals)
    fits_a_graph = rule.study_can_be_captured and all(
        o.can_be_captured for o in objectives.values()
    )
    for_acting, for_update = _build_graphs(config, model, shard, with_update=fits_a_graph)
    acting = Acting(config, fleet.interface.frames, model, rollout, shard, for_acting)
    return (
        Collector(config, fleet, envs, acting, shard, stopwatch),
        Learner(config, model, objectives, flat, rule, shard, for_update, stopwatch),
    )


def build_objectives(
    config: Config, interface: Interface, model: ActorCritic, shard: Shard
) -> nn.ModuleDict:
    objectives = nn.ModuleDict()
    with initialising(config.seed, Stream.OBJECTIVES):
        if config.curiosity:
            objectives["curiosity"] = Curiosity(config, model.prepared, interface.actions, shard)
        if config.rank_reg_type:
            objectives["rank"] = RankRegulariser(config.rank_reg_type, config.rank_reg_coef, shard)
        if config.save_sigmas:
            objectives["sigmas"] = SpectrumLog(shard)
    return objectives.to(model.device)


def build_rule(
    config: Config, flat: FlatParameters, model: ActorCritic, shard: Shard
) -> UpdateRule:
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


def _build_graphs(
    config: Config, model: ActorCritic, shard: Shard, *, with_update: bool
) -> tuple[Graphs, Graphs]:
    """For acting and for the update."""
    recorder = recorder_for(model.device) if config.cuda_graphs else None
    with_acting = config.num_steps <= MOST_CAPTURED_STEPS
    if config.cuda_graphs and recorder is None and shard.team.leads:
        warn_of_fall_back(f"it needs CUDA and the device is {model.device}")
    if recorder and not with_acting:
        shard.team.tell(f"--cuda-graphs leaves acting eager above {MOST_CAPTURED_STEPS} steps.")
    if recorder and not with_update:
        shard.team.tell("--cuda-graphs leaves the update eager with this optimiser or add-on.")
    graphs, eager = Graphs(recorder), Graphs()
    return graphs if with_acting else eager, graphs if with_update else eager


def _build_examiner(plan: Plan, model: ActorCritic, last_update: int, held: ExitStack) -> Examiner:
    config, envs = plan.config, None
    fleet = evaluation_fleet(plan.fleet, config.eval_episodes)
    if plan.team.leads:
        envs = held.enter_context(closing(open_for_games(fleet, config.vec_env, plan.num_workers)))
    return Examiner(Actor(config, fleet.interface, model), envs, fleet, plan.team, last_update)
