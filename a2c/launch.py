"""One launch of a run, from settings to a trained agent."""

import shlex
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from a2c.errors import RunError, UsageError
from a2c.interrupts import StopRequest
from a2c.plan import Plan, make_plan, refuse_if_taken
from a2c.runs.folder import RunFolder, as_path
from a2c.runs.reporters import Console, tell
from a2c.scoreboard import metric_name
from a2c.settings.config import Config
from envs.errors import EnvFailure, EnvSetupError
from envs.vector.choose import open_back_end
from envs.vector.protocol import VectorEnv

if TYPE_CHECKING:
    from a2c.agent import Agent


def launch(config: Config, stop: StopRequest, program: str) -> "Agent":
    """`program` is how the user would start us again."""
    try:
        with ExitStack() as held:
            plan = make_plan(config, held)
            folder = plan.own_folder or _claim_new_folder(plan, held)
            envs = open_back_end(plan.config.vec_env or "", plan.fleet, plan.num_workers)
            held.enter_context(closing(envs))
            return _train(plan, envs, folder, stop, program, held)
    except EnvSetupError as error:
        raise UsageError(str(error)) from error
    except EnvFailure as error:
        raise RunError(str(error)) from error
    except MemoryError as error:
        raise RunError("out of memory. Lower --num-processes or --num-steps.") from error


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
    plan: Plan, envs: VectorEnv, folder: RunFolder, stop: StopRequest, program: str, held: ExitStack
) -> "Agent":
    # torch is imported only now, while the workers are loading their games.
    from a2c.agent import Agent
    from a2c.build import build_trainer, finished_goal
    from a2c.hardware import choose_device, choose_threads, using_threads
    from a2c.networks.factory import build_model
    from a2c.runs.checkpoint import load_weights

    config, interface = plan.config, plan.fleet.interface
    device = choose_device(config)
    held.enter_context(using_threads(choose_threads(config, device)))
    model = build_model(config, interface)
    if source := plan.resumed or plan.donor:
        load_weights(model, source)
    agent = Agent(config, interface, model.to(device))
    if flag := finished_goal(plan):
        tell(f"The run in {folder.path} has reached its {flag}. Raise that to train it further.")
        return agent

    _announce(plan, str(device), folder)
    trainer = build_trainer(plan, model, envs, folder, held)
    progress = trainer.progress
    extras = tuple(map(metric_name, interface.game_stats))
    console = Console(progress.frames, progress.last_frame, extras)
    trainer.logbook.reporters.append(console)
    resume = f"Continue with: {program} --resume {shlex.quote(str(folder.path.absolute()))}"
    try:
        trainer.run(lambda: stop.signal is not None or console.reader_left)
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
        tell(f"Stopped by {stop.signal.name if stop.signal else '--max-time'} after {summary}")
        tell(resume)
    return agent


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
