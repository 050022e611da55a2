"""Runs one launch of a run: plans it, builds it, trains, and chooses its agent."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from a2c.callbacks import CallbackList
from a2c.distributed.communicator import Communicator, RankInfo
from a2c.environments import open_envs
from a2c.envs.actions import ActionMapper
from a2c.envs.classes import ClassName
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.errors import EnvFailure
from a2c.envs.observations import ObsPreprocessor
from a2c.envs.vector.interface import VecEnv
from a2c.envs.wrapper_state import hand_back
from a2c.errors import RunError, UsageError, as_our_errors
from a2c.metrics.console import Console
from a2c.metrics.episodes import format_score, metric_name, stat_labels
from a2c.metrics.logger import CollapseWarning, RunawayWarning
from a2c.runs.folder import DEFAULT_PARENT, RunFolder, as_path, replace_links
from a2c.runs.history import record_resume, record_start
from a2c.runs.result import write_target_record
from a2c.runtime.process import StopRequest
from a2c.runtime.terminal import counted, log_info, shell_words
from a2c.settings.config import Config, has_user_parts, is_own_class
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
    program: str | None,
    env: Any = None,
    callbacks: CallbackList | None = None,
    eval_env: Any = None,
) -> "Agent":
    """Starts or resumes the run that `config` describes, and returns its agent when it stops.

    `program` is the command that started this process, or None for a call from Python.
    """
    callbacks = callbacks or CallbackList()
    plan: Plan | None = None

    def memory_advice() -> str:
        return what_is_large(plan.config, plan.vec_config, plan.num_workers) if plan else ""

    with as_our_errors(memory_advice), _communicator(stop) as comm, ExitStack() as exit_stack:
        plan = checked_plan(config, comm, exit_stack, env, eval_env)
        stop.take_handlers_back()
        folder = comm.broadcast(lambda: _prepare_folder(plan, exit_stack))
        envs = open_envs(plan.config.vec_env, plan.vec_config, plan.num_workers)
        exit_stack.enter_context(closing(envs))
        # A new run imports torch only now, while the workers are loading their games.
        from a2c.agent import Agent

        policy, trainer = _build(plan, envs, folder, exit_stack)
        agent = Agent(policy, folder.path)
        run = _Run(plan, folder, policy, trainer, stop, callbacks, program)
        if plan.vec_config.env.is_vector:
            exit_stack.callback(hand_back, env, policy.wrapper_state, log_info)
        if plan.sources.own_folder and plan.sources.resumed and trainer.goal_met():
            run.revisit(plan.sources.resumed)
            return agent
        run.start()
        with callbacks.running(agent, envs, comm):
            run.train()
    if callbacks.error is not None:
        raise callbacks.error
    return agent


def checked_plan(
    config: Config,
    comm: Communicator,
    exit_stack: ExitStack | None,
    env: Any = None,
    eval_env: Any = None,
) -> Plan:
    """Returns the result of `make_plan`, once any classes of the user's have been tried."""
    plan = make_plan(config, comm, exit_stack, env, eval_env)
    if has_user_parts(plan.config):
        from a2c.startup.dry_run import try_user_parts  # Imports torch.

        try_user_parts(plan.config, plan.vec_config, plan.sources, comm)
    comm.barrier()
    return plan


@dataclass(frozen=True)
class _Run:
    """The stages of a launch whose objects have been built."""

    plan: Plan
    folder: RunFolder
    policy: "InferencePolicy"
    trainer: "Trainer"
    stop: StopRequest
    callbacks: CallbackList
    program: str | None

    def start(self) -> None:
        """Connects the ranks, and starts or continues the games and the logs."""
        plan, folder, trainer, comm = self.plan, self.folder, self.trainer, self.plan.comm
        timeout, resumed = plan.config.env_timeout, plan.sources.resumed
        patience = 2 * timeout + SECONDS_OF_GRACE if timeout else None
        comm.connect(self.policy.device, patience)
        for line in _opening_lines(plan, str(self.policy.device), folder):
            comm.log_progress(line)
        for warning in plan.vec_config.spaces.warnings:
            comm.log_info(f"Warning: {warning}")
        if comm.is_main:
            write_target_record(folder, trainer.targets.record())
        if resumed:
            if comm.is_main and resumed.path.is_relative_to(folder.path):
                record_resume(folder, plan.config, resumed, plan.vec_config.spaces.description)
            trainer.resume(resumed, self.stop.requested)
            if comm.is_main:
                folder.write_config(plan.config)
        else:
            trainer.start()
        comm.barrier()  # Rebuilding games takes any time, so the timeout applies only from here on.
        comm.set_timeout(patience)

    def train(self) -> None:
        """Trains until the run reaches its goal or is stopped, and says how it ended."""
        trainer, stop, comm = self.trainer, self.stop, self.plan.comm
        progress, console = trainer.progress, self._add_writers()

        def should_stop() -> bool:
            stop.take_handlers_back()
            return stop.requested() or console.reader_left or self.callbacks.wants_stop

        def hint() -> str:
            return _resume_hint(self.plan, self.folder, self.program)

        try:
            with comm.sharing_errors(), closing(console):
                trainer.run(should_stop, self.callbacks.repeat_calls_on_other_ranks)
        except (EnvFailure, RunError) as error:
            # The trainer has saved the last whole update. A signal may end a simulator too.
            if not (isinstance(error, EnvFailure) and comm.any(stop.requested())):
                raise RunError(f"{error}\n{hint()}" if progress.steps else str(error)) from error
            comm.log_info(str(error).partition("\n")[0])

        goal, ending = trainer.goal_met(), ""
        profile = trainer.timer.table(progress.launch_updates)
        if profile:
            comm.log_info(profile)
        if goal:
            ending = self._close(lambda: progress.out_of_time() or should_stop(), None)
        stop.signal = next(filter(None, comm.all_gather_object(stop.signal)), None)
        reader_left = comm.any(console.reader_left)
        spent = f"{progress.steps:,} steps and {progress.seconds:,.0f} s"
        summary = f"{spent}. Saved {self.folder.latest}"
        if goal:
            comm.log_info(f"Reached {goal} after {spent}. {ending}")
        elif reader_left and stop.signal is None:
            raise RunError(f"stdout was closed, so training stopped after {summary}\n{hint()}")
        else:
            cause = "the callback" if self.callbacks.wants_stop else "--max-time"
            comm.log_info(
                f"Stopped by {stop.signal.name if stop.signal else cause} after {summary}"
            )
            comm.log_info(hint())
        if not progress.launch_updates:
            self._take_chosen_agent()

    def revisit(self, last: "Checkpoint") -> None:
        """Gives the policy the agent of a finished run, and first chooses it if none was chosen."""
        from a2c.evaluation.closing import describe

        result = self._take_chosen_agent()
        if result is None:
            ending = self._close(self.stop.requested, last)
        else:
            ending = (
                f"{describe(self.folder, result)}: mean score {format_score(result['mean'], 2)}"
            )
            if self.plan.config.eval_env_kwargs != last.setting("eval_env_kwargs"):
                ending += ", as it was scored then. For other arguments, use `eval --env-kwargs`."
        self.plan.comm.log_info(
            f"The run in {self.folder.path} has reached its {self.trainer.goal_met()}. Raise that "
            f"to train further. {ending}"
        )

    def _add_writers(self) -> Console:
        trainer, config, spaces = self.trainer, self.plan.config, self.plan.vec_config.spaces
        archive = trainer.collector.archive
        console = Console(
            trainer.progress,
            tuple(map(metric_name, stat_labels(spaces.game_stats))),
            ("clipped_action_share",) if spaces.actions.reals else (),
            trainer.targets.nearest,
            archive.take_news if archive else list,
            is_main=self.plan.comm.is_main,
        )
        trainer.logger.add_writer(console)
        tracker = trainer.episode_tracker  # A closure over the trainer would keep its buffer alive.

        def largest_reward() -> float:
            return 0 if config.normalize_rewards else tracker.largest_reward

        trainer.logger.add_writer(CollapseWarning(spaces.actions, largest_reward))
        trainer.logger.add_writer(RunawayWarning())
        if self.callbacks.callbacks:
            trainer.logger.add_listener(self.callbacks)
        return console

    def _close(self, should_stop: Callable[[], bool], last: "Checkpoint | None") -> str:
        """Chooses the agent of a finished run, and returns a sentence on its score.

        `last` is the run's last checkpoint, unless this launch saved that.
        """
        from a2c.evaluation.closing import Closing

        trainer, checkpointer = self.trainer, self.trainer.checkpointer
        if checkpointer:
            write_target_record(self.folder, trainer.targets.record())
            last = last or checkpointer.last_saved()
        ending = Closing(
            evaluator=trainer.closing_evaluator,
            folder=self.folder,
            tracker=trainer.episode_tracker,
            last=last,
            met_target=trainer.targets.met() is not None,
        ).run(should_stop)
        if checkpointer and last and not ending.was_stopped:
            checkpointer.offer_as_best(last, trainer.score_for_best())
        return ending.summary

    def _take_chosen_agent(self) -> dict[str, Any] | None:
        """Gives the policy the agent of a closing evaluation, if there is one, and its result."""
        from a2c.runs.checkpoint import read_chosen

        chosen = self.plan.comm.broadcast(lambda: read_chosen(self.folder))
        if chosen is None:
            return None
        agent, result = chosen
        self.policy.take_weights(agent)
        return result


def _communicator(stop: StopRequest) -> AbstractContextManager[Communicator]:
    rank_info = RankInfo.from_environment()
    if rank_info.size == 1:
        return nullcontext(Communicator())
    from a2c.distributed.shard import join_process_group  # Imports torch.

    return join_process_group(rank_info, stop.requested)


def _prepare_folder(plan: Plan, exit_stack: ExitStack) -> RunFolder:
    """Returns the run's folder, from which --resume continues whenever the run is killed."""
    config, resumed, folder = plan.config, plan.sources.resumed, plan.sources.own_folder
    if folder is None:
        if config.log_dir:
            folder = RunFolder(plan.working_dir / as_path(config.log_dir))
        else:
            folder = RunFolder.make_new(plan.working_dir / DEFAULT_PARENT, config.env_name)
        exit_stack.enter_context(folder.claimed())
        refuse_if_taken(folder)  # Again: another run may have come and gone since the plan.
    replace_links(folder)
    description = plan.vec_config.spaces.description
    if resumed is None:
        record_start(folder, config, plan.sources.init_checkpoint, description)
        folder.write_config(config)
        return folder

    from a2c.runs.checkpoint import adopt_checkpoint

    if not resumed.path.is_relative_to(folder.path):  # Its own stays as it is until the run starts.
        record_resume(folder, config, resumed, description)
    adopt_checkpoint(resumed, folder, config)
    return folder


def _build(
    plan: Plan, envs: VecEnv, folder: RunFolder, exit_stack: ExitStack
) -> tuple["InferencePolicy", "Trainer"]:
    """Builds the run with any saved state. If that is refused, a new folder is left empty."""
    from a2c.runs.checkpoint import reading
    from a2c.startup.build import build_policy, build_trainer

    try:
        policy = build_policy(plan.config, plan.vec_config, plan.sources, plan.comm, exit_stack)
        if plan.eval_env is not None:
            policy.env = policy.eval_env = plan.eval_env
        trainer = build_trainer(plan, policy, envs, folder, exit_stack)
        resumed = plan.sources.resumed
        if resumed:
            with reading(resumed.path):
                trainer.load_state_dict(resumed.training or {})
    except UsageError:
        if plan.comm.is_main and not plan.sources.own_folder:
            for file in (folder.config, folder.history, *folder.logs, *folder.checkpoints):
                file.unlink(missing_ok=True)
        raise
    policy.source = folder.path
    return policy, trainer


def _opening_lines(plan: Plan, device: str, folder: RunFolder) -> Iterator[str]:
    """Says what is being trained, and where."""
    config, env, spaces, sources = (
        plan.config,
        plan.vec_config.env,
        plan.vec_config.spaces,
        plan.sources,
    )
    ranks, workers = plan.comm.rank_info.size, ""
    if config.vec_env == "subproc":
        workers = f" with {counted(plan.num_workers, 'worker')}{' a rank' if ranks > 1 else ''}"
    yield (
        f"Training {config.env_name} on {device}: {counted(config.num_processes, 'environment')}, "
        f"{config.vec_env} back end{workers}. Run folder: {folder.path}"
    )
    yield _describe_spaces(config, spaces)
    if not sources.earlier_settings:
        yield f"Recipe: {', '.join(plan.recipe)}."
    elif not sources.resumed:
        yield "The run has no checkpoint yet, so it starts from update 0."

    if spaces.bootstraps == "all":
        yield "As in ManiSkill's own trainers, the return is bootstrapped at every ending."
    if ranks > 1:
        yield f"{ranks} ranks share them, over {plan.comm.transport}. This is rank 0."
    if config.num_workers and not workers:
        yield f"--num-workers applies to the subproc back end only, not to {config.vec_env}."
    if is_own_class(config.network) and not config.recurrent_policy:
        yield f"The encoder is {config.network}. --network-kwargs sizes it, not --hidden-size."
    if sources.init_checkpoint:
        part, path = (
            "encoder" if config.init_encoder_only else "weights",
            sources.init_checkpoint.path,
        )
        yield f"Starting from the {part} of {path}, with its network and preprocessing."
    advice = env.family.advice(env.emulator_arguments) if env.family else None
    if advice and not sources.resumed:
        yield advice


def _resume_hint(plan: Plan, folder: RunFolder, program: str | None) -> str:
    """Returns the command, or the line of Python, that continues the run."""
    config, where = plan.config, str(folder.path)
    arguments = [] if plan.vec_config.env.given is None else ["env"]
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
    algo = f", algo={config.algo.cls.__name__}" if isinstance(config.algo, ClassName) else ""
    if arguments or algo or program is None:
        arguments = [f"a2c.Config(resume={where!r}{algo})", *arguments]
        arguments += ["trust=True"] * config.trust
        return f"Continue with: a2c.train({', '.join(arguments)})"
    flags = shell_words(["--resume", where, *["--trust"] * config.trust])
    if plan.comm.rank_info.size > 1:
        return f"Continue by giving the ranks: {flags}"
    return f"Continue with: {program} {flags}"


def _describe_spaces(config: Config, spaces: EnvSpaces) -> str:
    """Says in one line how the run reads the observations and the actions."""
    observations = ObsPreprocessor(spaces.observation_space, spaces.frame_size).describe()
    is_own_image = is_own_class(config.network) and spaces.observations.is_image
    if config.normalize_obs and not (is_own_image and config.normalizer == "robust"):
        observations += ", normalised"
    if config.num_stack > 1:
        observations += f", in stacks of {config.num_stack}"
    actions = ActionMapper(spaces.action_space, config.action_scale).describe()
    masks = ", with a mask" if spaces.has_action_masks else ""
    return f"Observations: {observations}. Actions: {actions}{masks}."
