"""What a launch tells the user at its start, and on how to continue it."""

from collections.abc import Iterator

from a2c.envs.actions import ActionMapper
from a2c.envs.classes import ClassName
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.observations import ObsPreprocessor
from a2c.runs.folder import RunFolder
from a2c.runtime.terminal import counted, shell_words
from a2c.settings.config import Config, is_own_class
from a2c.startup.plan import Plan


def opening_lines(plan: Plan, device: str, folder: RunFolder) -> Iterator[str]:
    """Says what is being trained and where, and warns of anything that looks unintended."""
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
    for warning in spaces.warnings:
        yield f"Warning: {warning}"


def resume_hint(plan: Plan, folder: RunFolder, program: str) -> str:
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
    if arguments or algo:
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
    if config.normalize_obs:
        observations += ", normalised"
    if config.num_stack > 1:
        observations += f", in stacks of {config.num_stack}"
    actions = ActionMapper(spaces.action_space, config.action_scale).describe()
    masks = ", with a mask" if spaces.has_action_masks else ""
    return f"Observations: {observations}. Actions: {actions}{masks}."
