"""The one place where settings become the trainer's parts."""

import shutil
from contextlib import ExitStack, closing
from functools import partial

import torch
from torch import nn

from a2c.actor import Actor
from a2c.collector import Collector
from a2c.evaluation import evaluation_fleet
from a2c.examiner import Examiner
from a2c.hardware import choose_device, choose_threads, using_threads, wait_for
from a2c.learner import Learner
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.factory import build_model
from a2c.objectives.curiosity import Curiosity
from a2c.objectives.rank import RankRegulariser, SpectrumLog
from a2c.optim.flat import FlatParameters
from a2c.optim.kfac import Kfac
from a2c.optim.rules import Adam, RmsProp, UpdateRule
from a2c.optim.soap import Soap
from a2c.plan import Plan
from a2c.progress import Progress
from a2c.runs.atomic import writing
from a2c.runs.checkpoint import Checkpoint, load_weights, reading
from a2c.runs.folder import RunFolder
from a2c.runs.logbook import Logbook
from a2c.runs.reporters import tell
from a2c.runs.saver import Saver
from a2c.scoreboard import Scoreboard
from a2c.seeds import Stream, initialising
from a2c.settings.config import Config
from a2c.stopwatch import Profiler, Stopwatch
from a2c.trainer import Trainer
from envs.interface import Interface
from envs.vector.choose import open_for_games
from envs.vector.protocol import VectorEnv


def build_actor(plan: Plan, held: ExitStack) -> Actor:
    """With its first weights, on its device. `held` keeps torch's thread count."""
    config, interface = plan.config, plan.fleet.interface
    device = choose_device(config)
    held.enter_context(using_threads(choose_threads(config, device)))
    model = build_model(config, interface)
    if source := plan.resumed or plan.donor:
        load_weights(model, source)
    if plan.encoder and model.coder:
        with reading(plan.encoder.path):
            model.coder.load_state_dict(plan.encoder.coder)
    return Actor(config, interface, model.to(device))


def build_objectives(config: Config, interface: Interface, model: ActorCritic) -> nn.ModuleDict:
    objectives = nn.ModuleDict()
    with initialising(config.seed, Stream.OBJECTIVES):
        if config.curiosity:
            objectives["curiosity"] = Curiosity(config, model.prepared, interface.actions)
        if config.rank_reg_type:
            objectives["rank"] = RankRegulariser(config.rank_reg_type, config.rank_reg_coef)
        if config.save_sigmas:
            objectives["sigmas"] = SpectrumLog()
    return objectives.to(model.critic.weight.device)


def build_learner(
    config: Config, interface: Interface, model: ActorCritic, stopwatch: Stopwatch
) -> Learner:
    objectives = build_objectives(config, interface, model)
    flat = FlatParameters([*model.named_parameters(), *objectives.named_parameters("objectives")])
    rule: UpdateRule
    if config.optimizer == "adam":
        rule = Adam(flat, config.eps)
    elif config.optimizer == "soap":
        rule = Soap(flat, config.eps)
    elif config.optimizer == "kfac":
        rule = Kfac(flat, model, config.seed)
    else:
        rule = RmsProp(flat, config.alpha, config.eps, like_tf=config.optimizer == "rmsprop-tf")
    return Learner(config, model, objectives, flat, rule, stopwatch)


def build_trainer(
    plan: Plan, model: ActorCritic, envs: VectorEnv, folder: RunFolder, held: ExitStack
) -> Trainer:
    config, interface = plan.config, plan.fleet.interface
    device = model.critic.weight.device
    stopwatch = Profiler(partial(wait_for, device)) if config.profile else Stopwatch()
    learner = build_learner(config, interface, model, stopwatch)
    with_finals = any(each.needs_final_observations for each in learner.objectives.values())
    collector = Collector(config, interface, envs, model, stopwatch, with_finals=with_finals)
    scoreboard = Scoreboard(interface, config.num_processes, config.score_window)
    progress, logs, best_score = Progress(config), None, None

    if plan.resumed is None:
        collector.start()
    else:
        saved = plan.resumed.training or {}
        with reading(plan.resumed.path):
            progress, logs = Progress(config, **saved["progress"]), saved["logs"]
            learner.load_state_dict(saved)
            obstacle = collector.resume(saved["collector"])
            scoreboard.load_state_dict(saved["scoreboard"], same_games=obstacle is None)
            if plan.own_folder:
                # An evaluation's score and training's mean do not compare.
                was_examined = bool(plan.resumed.settings["eval_interval"])
                same_measure = was_examined == bool(config.eval_interval)
                best_score = saved["best_score"] if same_measure else float("-inf")
            else:
                _copy_logs(plan.resumed, folder)
            _announce_resume(progress, obstacle, saved["threads"])

    folder.write_config(config)
    logbook = held.enter_context(closing(Logbook(folder, config, interface.game_stats, logs)))
    saver = Saver(folder, config, interface, model, best_score)
    examiner = _build_examiner(plan, model, held) if config.eval_interval else None
    return Trainer(
        config, collector, learner, progress, scoreboard, logbook, saver, stopwatch, examiner
    )


def _build_examiner(plan: Plan, model: ActorCritic, held: ExitStack) -> Examiner:
    config = plan.config
    fleet = evaluation_fleet(plan.fleet, config.eval_episodes)
    envs = held.enter_context(closing(open_for_games(fleet, config.vec_env, plan.num_workers)))
    saved = (plan.resumed and plan.resumed.training) or {}
    actor = Actor(config, fleet.interface, model)
    return Examiner(actor, envs, fleet, saved.get("evaluated_at", 0))


def finished_goal(plan: Plan) -> str | None:
    """The goal, if any, that a run has met already. Its folder is then left untouched."""
    if plan.resumed is None or plan.own_folder is None:
        return None
    config, saved = plan.config, plan.resumed.training or {}
    scoreboard = Scoreboard(plan.fleet.interface, config.num_processes, config.score_window)
    with reading(plan.resumed.path):
        scoreboard.load_state_dict(saved["scoreboard"], same_games=False)
        return Progress(config, **saved["progress"]).goal_met(scoreboard)


def _copy_logs(resumed: Checkpoint, folder: RunFolder) -> None:
    """A run that goes on in a new folder takes its history along."""
    if source := RunFolder.holding(resumed.path):
        for old in (source.progress, source.monitor, source.evaluations):
            if old.exists():
                with writing(new := folder.path / old.name):
                    shutil.copyfile(old, new)


def _announce_resume(progress: Progress, obstacle: str | None, threads: int) -> None:
    tell(f"Resuming at update {progress.update}, after {progress.frames:,} steps.")
    if obstacle:
        tell(f"Starting fresh episodes, because {obstacle}.")
    if threads != torch.get_num_threads():
        tell(f"Rounding will differ from an unbroken run's, which had --num-threads {threads}.")
