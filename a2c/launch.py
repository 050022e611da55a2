"""One launch of a run, from settings to a trained agent."""

import shlex
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from a2c.errors import RunError
from a2c.failures import as_our_errors
from a2c.interrupts import StopRequest
from a2c.plan import Plan, make_plan, refuse_if_taken
from a2c.runs.folder import RunFolder, as_path
from a2c.runs.reporters import Callback, CallbackReporter, Console, tell
from a2c.scoreboard import metric_name
from a2c.settings.config import Config
from envs.errors import EnvFailure
from envs.vector.choose import open_back_end

if TYPE_CHECKING:
    from a2c.agent import Agent
    from a2c.trainer import Trainer


def launch(
    config: Config,
    stop: StopRequest,
    program: str,
    env: Any = None,
    callback: Callback | None = None,
) -> "Agent":
    """`program` is how the user would start us again."""
    listener = CallbackReporter(callback)
    with as_our_errors(), ExitStack() as held:
        plan = make_plan(config, held, env)
        folder = plan.own_folder or _claim_new_folder(plan, held)
        envs = open_back_end(plan.config.vec_env or "", plan.fleet, plan.num_workers)
        held.enter_context(closing(envs))
        # torch is imported only now, while the workers are loading their games.
        from a2c.agent import Agent
        from a2c.build import build_actor, build_trainer, finished_goal

        actor = build_actor(plan, held)
        if flag := finished_goal(plan):
            tell(f"The run in {folder.path} has reached its {flag}. Raise that to train further.")
        else:
            _announce(plan, str(actor.device), folder)
            trainer = build_trainer(plan, actor.model, envs, folder, held)
            _train(trainer, plan, folder, stop, listener, program)
    if listener.error is not None:
        raise listener.error
    return Agent(actor)


def _claim_new_folder(plan: Plan, held: ExitStack) -> RunFolder:
    config = plan.config
    if config.log_dir:
        folder = RunFolder(as_path(config.log_dir))
    else:
        folder = RunFolder.make_new(config.env_name)
    held.enter_context(folder.claimed())
    refuse_if_taken(folder)  # Again: another run may have come and gone since the plan.
    if plan.resumed is None:
        folder.write_config(config)  # From here on, --resume works whenever we are killed.
    return folder


def _train(
    trainer: "Trainer",
    plan: Plan,
    folder: RunFolder,
    stop: StopRequest,
    listener: CallbackReporter,
    program: str,
) -> None:
    progress = trainer.progress
    extras = tuple(map(metric_name, plan.fleet.interface.game_stats))
    console = Console(progress.frames, progress.last_frame, extras)
    trainer.logbook.reporters += [console, listener]
    where = str(folder.path.absolute())
    resume = f"Continue with: {program} --resume {shlex.quote(where)}"
    if plan.fleet.spec.given is not None:
        resume = f"Continue with: a2c.train(a2c.Config(resume={where!r}), env)"
    try:
        trainer.run(lambda: stop.requested() or console.reader_left or listener.wants_stop)
    except (EnvFailure, RunError) as error:
        raise RunError(f"{error}\n{resume}") from error

    if table := trainer.stopwatch.table(progress.launch_updates):
        tell(table)
    summary = f"{progress.frames:,} steps and {progress.seconds:,.0f} s. Saved {folder.latest}"
    if flag := progress.goal_met(trainer.scoreboard):
        tell(f"Reached {flag} after {summary}")
    elif console.reader_left and stop.signal is None:
        raise RunError(f"stdout was closed, so training stopped after {summary}\n{resume}")
    else:
        cause = "the callback" if listener.wants_stop else "--max-time"
        tell(f"Stopped by {stop.signal.name if stop.signal else cause} after {summary}")
        tell(resume)


def _announce(plan: Plan, device: str, folder: RunFolder) -> None:
    config = plan.config
    workers = f" with {plan.num_workers} workers" if config.vec_env == "subproc" else ""
    tell(
        f"Training {config.env_name} on {device}: {config.num_processes} environments, "
        f"{config.vec_env} back end{workers}. Run folder: {folder.path}"
    )
    if config.num_workers and not workers:
        tell(f"--num-workers applies to the subproc back end only, not to {config.vec_env}.")
    if plan.donor:
        tell(f"Starting from the weights of {plan.donor.path}.")
    if config.mario_emulator == "nes-py" and plan.resumed is None:
        tell("nes-py will slow this run. --mario-emulator retro is several times as fast.")
