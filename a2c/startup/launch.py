"""One launch of a run, from settings to a trained agent."""

import shlex
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from typing import TYPE_CHECKING, Any

from a2c.distributed.place import Place
from a2c.distributed.team import Team
from a2c.errors import RunError
from a2c.failures import as_our_errors
from a2c.interrupts import StopRequest
from a2c.runs.folder import RunFolder, as_path
from a2c.runs.reporters import Callback, CallbackReporter, Console
from a2c.scoreboard import metric_name
from a2c.settings.config import Config
from a2c.startup.plan import Plan, make_plan
from a2c.startup.sources import refuse_if_taken
from envs.errors import EnvFailure
from envs.vector.choose import open_back_end

if TYPE_CHECKING:
    from a2c.agent import Agent
    from a2c.trainer import Trainer

# A rank's own watchdog needs time to find a hung environment, and to say so.
SECONDS_OF_GRACE = 10


def launch(
    config: Config,
    stop: StopRequest,
    program: str,
    env: Any = None,
    callback: Callback | None = None,
) -> "Agent":
    """`program` is how the user would start us again."""
    listener = CallbackReporter(callback)
    with as_our_errors(), _assembled(stop) as team, ExitStack() as held:
        plan = make_plan(config, team, held, env)
        folder = plan.own_folder or team.from_leader(lambda: _claim_new_folder(plan, held))
        envs = open_back_end(plan.config.vec_env or "", plan.fleet, plan.num_workers)
        held.enter_context(closing(envs))
        # A new run imports torch only now, while the workers are loading their games.
        from a2c.agent import Agent
        from a2c.startup.build import build_actor, build_trainer
        from a2c.startup.resuming import finished_goal

        actor = build_actor(plan, held)
        if flag := finished_goal(plan):
            team.tell(
                f"The run in {folder.path} has reached its {flag}. Raise that to train further."
            )
        else:
            timeout = plan.config.env_timeout
            patience = 2 * timeout + SECONDS_OF_GRACE if timeout else None
            team.connect(actor.device, patience)
            _announce(plan, str(actor.device), folder)
            trainer = build_trainer(plan, actor.model, envs, folder, held)
            team.meet()  # A replay can take any time.
            team.wait_at_most(patience)
            _train(trainer, plan, folder, stop, listener, program)
    if listener.error is not None:
        raise listener.error
    return Agent(actor)


def _assembled(stop: StopRequest) -> AbstractContextManager[Team]:
    if (place := Place.from_environment()).size == 1:
        return nullcontext(Team())
    from a2c.distributed.ranks import joined  # Imports torch.

    return joined(place, stop.requested)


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
    progress, team, tell = trainer.progress, plan.team, plan.team.tell
    extras = tuple(map(metric_name, plan.fleet.interface.game_stats))
    console = Console(progress.frames, progress.last_frame, extras, with_bar=team.leads)
    if trainer.logbook:
        trainer.logbook.reporters += [console, listener]
    where = team.from_leader(lambda: str(folder.path.absolute()))
    resume = f"Continue with: {program} --resume {shlex.quote(where)}"
    if team.place.size > 1:
        resume = f"Continue by giving the ranks: --resume {shlex.quote(where)}"
    if plan.fleet.spec.given is not None:
        resume = f"Continue with: a2c.train(a2c.Config(resume={where!r}), env)"
    try:
        with team.sharing_faults():
            trainer.run(lambda: stop.requested() or console.reader_left or listener.wants_stop)
    except (EnvFailure, RunError) as error:
        raise RunError(f"{error}\n{resume}") from error

    stop.signal = next(filter(None, team.gather(stop.signal)), None)
    reader_left = team.any(console.reader_left)
    if table := trainer.stopwatch.table(progress.launch_updates):
        tell(table)
    summary = f"{progress.frames:,} steps and {progress.seconds:,.0f} s. Saved {folder.latest}"
    if flag := progress.goal_met(trainer.scoreboard):
        tell(f"Reached {flag} after {summary}")
    elif reader_left and stop.signal is None:
        raise RunError(f"stdout was closed, so training stopped after {summary}\n{resume}")
    else:
        cause = "the callback" if listener.wants_stop else "--max-time"
        tell(f"Stopped by {stop.signal.name if stop.signal else cause} after {summary}")
        tell(resume)


def _announce(plan: Plan, device: str, folder: RunFolder) -> None:
    config, ranks, tell = plan.config, plan.team.place.size, plan.team.tell
    count, workers = plan.num_workers, ""
    if config.vec_env == "subproc":
        workers = f" with {count} worker{'s' * (count > 1)}{' a rank' * (ranks > 1)}"
    tell(
        f"Training {config.env_name} on {device}: {config.num_processes} environments, "
        f"{config.vec_env} back end{workers}. Run folder: {folder.path}"
    )
    if ranks > 1:
        tell(f"{ranks} ranks share them, over {plan.team.transport}. This is rank 0.")
    if config.num_workers and not workers:
        tell(f"--num-workers applies to the subproc back end only, not to {config.vec_env}.")
    if plan.donor:
        tell(f"Starting from the weights of {plan.donor.path}.")
    if config.mario_emulator == "nes-py" and plan.resumed is None:
        tell("nes-py will slow this run. --mario-emulator retro is several times as fast.")
