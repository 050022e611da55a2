"""Runs one launch of a run: from its settings, through training, to the agent."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from a2c.distributed.communicator import Communicator, RankInfo
from a2c.envs.actions import ActionMapper
from a2c.envs.class_names import ClassName
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvFailure
from a2c.envs.observations import ObsPreprocessor
from a2c.envs.wrapper_state.callers import CallersWrappers
from a2c.errors import RunError, UsageError, as_our_errors
from a2c.metrics.episodes import format_score, metric_name, stat_labels
from a2c.metrics.writers import MOST_STATS_IN_A_LINE, CollapseWarning, Console, RunawayWarning
from a2c.runs.folder import DEFAULT_PARENT, RunFolder, as_path, replace_links
from a2c.runs.history import record_resume, record_start
from a2c.runs.result import write_target_record
from a2c.runtime.signals import StopRequest
from a2c.runtime.terminal import counted, log_info, shell_words
from a2c.settings.config import Config, is_own_class
from a2c.simulators.choose import open_envs
from a2c.startup.callbacks import CallbackList
from a2c.startup.memory import what_is_large
from a2c.startup.plan import Plan, make_plan
from a2c.startup.sources import refuse_if_taken

if TYPE_CHECKING:
    from a2c.agent import Agent
    from a2c.evaluation.policy import InferencePolicy
    from a2c.runs.checkpoint import Checkpoint
    from a2c.trainer import Trainer

# A rank's own watchdog needs time to find a hung environment, and to say so.
SECONDS_OF_GRACE = 10


def launch(
    config: Config,
    stop: StopRequest,
    program: str,
    env: Any = None,
    callbacks: CallbackList | None = None,
    eval_env: Any = None,
) -> "Agent":
    """Starts or resumes the run that `config` describes, and returns its agent when it stops.

    `program` is the command that started this process, for the hint on how to resume.
    """
    callbacks = callbacks or CallbackList()
    plan: Plan | None = None

    def memory_advice() -> str:
        return what_is_large(plan.config, plan.vec_spec, plan.num_workers) if plan else ""

    with as_our_errors(memory_advice), _communicator(stop) as comm, ExitStack() as exit_stack:
        plan = make_plan(config, comm, exit_stack, env, eval_env)
        stop.take_handlers_back()
        resumed = plan.sources.resumed
        folder = _prepare_folder(plan, exit_stack)
        envs = open_envs(plan.config.vec_env or "", plan.vec_spec, plan.num_workers)
        exit_stack.enter_context(closing(envs))
        # A new run imports torch only now, while the workers are loading their games.
        from a2c.agent import Agent
        from a2c.runs.checkpoint import reading
        from a2c.startup.build import build_trainer
        from a2c.startup.build_learner import build_policy

        with _emptying_a_new_folder_if_refused(plan, folder):
            policy = build_policy(plan.config, plan.vec_spec, plan.sources, comm, exit_stack)
            if eval_env is not None:
                policy.env = policy.eval_env = eval_env
            trainer = build_trainer(plan, policy, envs, folder, exit_stack)
            if resumed:
                with reading(resumed.path):
                    trainer.load_state_dict(resumed.training or {})
        agent, policy.source = Agent(policy), folder.path
        if plan.vec_spec.spec.is_vector:
            exit_stack.callback(_hand_back, env, policy)
        if plan.sources.own_folder and resumed and trainer.goal_met():
            _revisit(trainer, plan, folder, stop, resumed, policy)
            return agent
        _start(trainer, plan, folder, stop)
        if comm.is_main:
            callbacks.start(agent)
        try:
            _train(trainer, plan, folder, stop, callbacks, program)
            if not trainer.progress.launch_updates:
                _take_chosen_agent(policy, folder, comm)
        finally:
            if comm.is_main:
                callbacks.end()
    if callbacks.error is not None:
        raise callbacks.error
    return agent


def _hand_back(env: Any, policy: "InferencePolicy") -> None:
    """Leaves the caller's vector environment giving the observations that `predict` takes."""
    CallersWrappers(env).hand_over(policy.wrapper_state, freeze=False)
    if layer := policy.wrapper_state.normalizer:
        log_info(
            f"The agent applies the statistics of {layer.name} by itself, so your environment now "
            "gives raw observations. Wrap it anew before another trainer uses it."
        )


def _communicator(stop: StopRequest) -> AbstractContextManager[Communicator]:
    if (rank_info := RankInfo.from_environment()).size == 1:
        return nullcontext(Communicator())
    from a2c.distributed.process_group import join_process_group  # Imports torch.

    return join_process_group(rank_info, stop.requested)


def _prepare_folder(plan: Plan, exit_stack: ExitStack) -> RunFolder:
    """Returns the run's folder, from which --resume continues whenever the run is killed."""
    config, resumed, folder = plan.config, plan.sources.resumed, plan.sources.own_folder

    def prepare() -> RunFolder:
        ready = folder or _claim_new_folder(plan, exit_stack)
        replace_links(ready)
        if resumed:
            from a2c.startup.resuming import adopt_checkpoint

            if not resumed.path.is_relative_to(ready.path):  # Its own stays as it is until _start.
                record_resume(ready, config, resumed, plan.vec_spec.spaces.description)
            adopt_checkpoint(resumed, ready, config)
        else:
            init = plan.sources.init_checkpoint
            record_start(ready, config, init, plan.vec_spec.spaces.description)
            ready.write_config(config)
        return ready

    return plan.comm.broadcast(prepare)


def _claim_new_folder(plan: Plan, exit_stack: ExitStack) -> RunFolder:
    config = plan.config
    if config.log_dir:
        folder = RunFolder(plan.working_dir / as_path(config.log_dir))
    else:
        folder = RunFolder.make_new(plan.working_dir / DEFAULT_PARENT, config.env_name)
    exit_stack.enter_context(folder.claimed())
    refuse_if_taken(folder)  # Again: another run may have come and gone since the plan.
    return folder


@contextmanager
def _emptying_a_new_folder_if_refused(plan: Plan, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except UsageError:
        if plan.comm.is_main and not plan.sources.own_folder:
            for file in (folder.config, folder.history, *folder.logs, *folder.checkpoints):
                file.unlink(missing_ok=True)
        raise


def _start(trainer: "Trainer", plan: Plan, folder: RunFolder, stop: StopRequest) -> None:
    from a2c.startup.resuming import resume

    comm, device, timeout = plan.comm, trainer.algorithm.model.device, plan.config.env_timeout
    patience = 2 * timeout + SECONDS_OF_GRACE if timeout else None
    comm.connect(device, patience)
    _announce_start(plan, str(device), folder)
    if comm.is_main:
        write_target_record(folder, trainer.targets.record())
    if resumed := plan.sources.resumed:
        if comm.is_main and resumed.path.is_relative_to(folder.path):
            record_resume(folder, plan.config, resumed, plan.vec_spec.spaces.description)
        resume(resumed, trainer, stop.requested)
        if comm.is_main:
            folder.write_config(plan.config)
    else:
        trainer.start()
    comm.barrier()  # Rebuilding games takes any time, so the timeout applies only from here on.
    comm.set_timeout(patience)


def _train(
    trainer: "Trainer",
    plan: Plan,
    folder: RunFolder,
    stop: StopRequest,
    callbacks: CallbackList,
    program: str,
) -> None:
    progress, comm, log_info = trainer.progress, plan.comm, plan.comm.log_info
    config, spaces = plan.config, plan.vec_spec.spaces
    extras = tuple(map(metric_name, stat_labels(spaces.game_stats)))[:MOST_STATS_IN_A_LINE]
    if spaces.actions.reals:
        extras += ("clipped_action_share",)
    console = Console(progress.steps, progress.last_step, extras, with_bar=comm.is_main)
    trainer.logger.add_writer(console)

    def largest_reward() -> float:
        return 0 if config.normalize_rewards else trainer.episode_tracker.largest_reward

    def should_stop() -> bool:
        stop.take_handlers_back()
        return stop.requested() or console.reader_left or callbacks.wants_stop

    trainer.logger.add_writer(CollapseWarning(spaces.actions, largest_reward))
    trainer.logger.add_writer(RunawayWarning())
    if callbacks.callbacks:
        trainer.logger.add_listener(callbacks)
    try:
        with comm.sharing_errors():
            trainer.run(should_stop)
    except (EnvFailure, RunError) as error:
        # The trainer has saved the last whole update. The signal may have ended a simulator too.
        if not (isinstance(error, EnvFailure) and comm.any(stop.requested())):
            raise RunError(f"{error}\n{_resume_hint(plan, folder, program)}") from error
        log_info(str(error).partition("\n")[0])

    flag, ending = trainer.goal_met(), ""
    if table := trainer.timer.table(progress.launch_updates):
        log_info(table)
    if flag:
        ending = _close(trainer, folder, lambda: progress.out_of_time() or should_stop(), None)
    stop.signal = next(filter(None, comm.all_gather_object(stop.signal)), None)
    reader_left, hint = comm.any(console.reader_left), _resume_hint(plan, folder, program)
    spent = f"{progress.steps:,} steps and {progress.seconds:,.0f} s"
    summary = f"{spent}. Saved {folder.latest}"
    if flag:
        log_info(f"Reached {flag} after {spent}. {ending}")
    elif reader_left and stop.signal is None:
        raise RunError(f"stdout was closed, so training stopped after {summary}\n{hint}")
    else:
        cause = "the callback" if callbacks.wants_stop else "--max-time"
        log_info(f"Stopped by {stop.signal.name if stop.signal else cause} after {summary}")
        log_info(hint)


def _close(
    trainer: "Trainer",
    folder: RunFolder,
    should_stop: Callable[[], bool],
    last: "Checkpoint | None",
) -> str:
    """Chooses the agent of a finished run, and returns a sentence on its score.

    `last` is the run's last checkpoint, unless this launch saved that.
    """
    from a2c.evaluation.closing import Closing

    checkpointer, evaluator = trainer.checkpointer, trainer.closing_evaluator
    if checkpointer:
        write_target_record(folder, trainer.targets.record())
        last = last or checkpointer.last_saved()
    met_target = trainer.targets.met() is not None
    with ExitStack() as stack:
        if evaluator and evaluator.vec_spec.spec.is_vector:  # Its wrappers are to stay unfrozen.
            stack.enter_context(CallersWrappers(evaluator.vec_spec.spec.given).borrowed())
        ending = Closing(
            evaluator=evaluator,
            folder=folder,
            tracker=trainer.episode_tracker,
            last=last,
            met_target=met_target,
        ).run(should_stop)
    if checkpointer and last and not ending.was_stopped:
        checkpointer.offer_as_best(last, trainer.score_for_best())
    return ending.summary


def _take_chosen_agent(
    policy: "InferencePolicy", folder: RunFolder, comm: Communicator
) -> dict[str, Any] | None:
    """Gives `policy` the agent of a closing evaluation, if one holds, and returns its result."""
    from a2c.runs.checkpoint import read_chosen

    if chosen := comm.broadcast(lambda: read_chosen(folder)):
        policy.take_weights(chosen[0])
    return chosen[1] if chosen else None


def _revisit(
    trainer: "Trainer",
    plan: Plan,
    folder: RunFolder,
    stop: StopRequest,
    last: "Checkpoint",
    policy: "InferencePolicy",
) -> None:
    """Gives `policy` the agent of a finished run, and first chooses it if that was cut short."""
    from a2c.evaluation.closing import describe

    comm = plan.comm
    if result := _take_chosen_agent(policy, folder, comm):
        ending = f"{describe(folder, result)}: mean score {format_score(result['mean'], 2)}"
        if plan.config.eval_env_kwargs != last.setting("eval_env_kwargs"):
            ending += ", as it was scored then. For other arguments, use `eval --env-kwargs`."
    else:
        ending = _close(trainer, folder, stop.requested, last)
    comm.log_info(
        f"The run in {folder.path} has reached its {trainer.goal_met()}. Raise that to train "
        f"further. {ending}"
    )


def _announce_start(plan: Plan, device: str, folder: RunFolder) -> None:
    """Says what is being trained and where, and warns of anything that looks unintended."""
    config, ranks, log_info = plan.config, plan.comm.rank_info.size, plan.comm.log_info
    workers = ""
    if config.vec_env == "subproc":
        workers = f" with {counted(plan.num_workers, 'worker')}{' a rank' if ranks > 1 else ''}"
    log_info(
        f"Training {config.env_name} on {device}: {counted(config.num_processes, 'environment')}, "
        f"{config.vec_env} back end{workers}. Run folder: {folder.path}"
    )
    log_info(_describe_spaces(config, plan.vec_spec.spaces))
    if plan.vec_spec.spaces.bootstraps == "all":
        log_info("As in ManiSkill's own trainers, the return is bootstrapped at every ending.")
    if ranks > 1:
        log_info(f"{ranks} ranks share them, over {plan.comm.transport}. This is rank 0.")
    if config.num_workers and not workers:
        log_info(f"--num-workers applies to the subproc back end only, not to {config.vec_env}.")
    if is_own_class(config.network) and not config.recurrent_policy:
        log_info(f"The encoder is {config.network}. --network-kwargs sizes it, not --hidden-size.")
    if plan.sources.earlier_settings and not plan.sources.resumed:
        log_info("The run has no checkpoint yet, so it starts from update 0.")
    if source := plan.sources.init_checkpoint:
        part = "encoder" if config.init_encoder_only else "weights"
        log_info(f"Starting from the {part} of {source.path}, with its network and preprocessing.")
    if config.mario_emulator == "nes-py" and plan.sources.resumed is None:
        log_info("nes-py will slow this run. --mario-emulator retro is several times as fast.")
    for warning in plan.vec_spec.spaces.warnings:
        log_info(f"Warning: {warning}")


def _describe_spaces(config: Config, spaces: EnvSpaces) -> str:
    """Says in one line how the run reads the observations and the actions."""
    observations = ObsPreprocessor(spaces.observation_space, spaces.frame_size).describe()
    if config.normalize_obs:
        observations += ", normalised"
    if config.num_stack > 1:
        observations += f", in stacks of {config.num_stack}"
    actions = ActionMapper(spaces.action_space, config.action_scale).describe()
    masks = ", with a mask" if spaces.has_action_masks else ""
    return f"Observations: {observations}. Actions: {actions}{masks}."


def _resume_hint(plan: Plan, folder: RunFolder, program: str) -> str:
    """Returns the command, or the line of Python, that continues the run."""
    config, where = plan.config, str(folder.path)
    arguments = [] if plan.vec_spec.spec.given is None else ["env"]
    if plan.eval_env is not None:
        arguments.append("eval_env=eval_env")
    if isinstance(config.network, ClassName):
        arguments.append(f"network={config.network.cls.__name__}")
    if any(isinstance(each, ClassName) for each in config.objective):
        names = [
            each.cls.__name__ if isinstance(each, ClassName) else repr(each)
            for each in config.objective
        ]
        arguments.append(f"objectives=[{', '.join(names)}]")
    if arguments:
        arguments += ["trust=True"] * config.trust
        return f"Continue with: a2c.train(a2c.Config(resume={where!r}), {', '.join(arguments)})"
    flags = shell_words(["--resume", where, *["--trust"] * config.trust])
    if plan.comm.rank_info.size > 1:
        return f"Continue by giving the ranks: {flags}"
    return f"Continue with: {program} {flags}"
