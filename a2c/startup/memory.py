"""Refuses a run that cannot fit in memory, before it starts."""

from collections import Counter
from math import prod

from a2c.archive.runner import MAX_BYTES
from a2c.envs.vector.interface import VecEnvConfig
from a2c.errors import UsageError
from a2c.runtime.process import usable_memory
from a2c.settings.checks import minibatch_unit
from a2c.settings.config import Config, has_user_parts, parent_algorithm

MB, GB = 2**20, 2**30
# Rounded from the PSS of real runs.
TRAINER_BYTES = 300 * MB
WORKER_BYTES = {"serial": 0, "subproc": 35 * MB, "sb3": 170 * MB}
EMULATOR_BYTES = 1 * MB
BYTES_PER_SHARED_NUMBER = 8  # The back end holds each observation, and a final one.
# Bytes for each number that passes through the network, with its copies and its gradient.
BYTES_PER_ACTIVATION = 12
BYTES_PER_WEIGHT = 20  # With two copies of its gradient, and the optimizer's state.
NUMBERS_PER_Q_VALUE, OUTPUTS_PER_Q_VALUE = 60, 8  # Its bins and its rank; and that rank.

# The parts of a run, as the sentences that name one as the largest.
REPLAY = "the replay buffer. Lower --replay-size"
ENVIRONMENTS = "the environments and their observations. Lower --num-processes"
WORKERS = "the worker processes. Lower --num-workers"
ARCHIVE = "the archive"
ROLLOUT = "a rollout's observations. Lower --num-steps or --num-processes, or shrink them"
NETWORK = "the network. Lower --hidden-size"


def check_run_fits(
    config: Config, vec_config: VecEnvConfig, workers: int, local_ranks: int
) -> None:
    """Raises `UsageError` if this machine's ranks would need more memory than it has."""
    needed = local_ranks * (TRAINER_BYTES + _host_parts(config, vec_config, workers).total())
    on_device = local_ranks * _learner_parts(config, vec_config).total()
    if needed + on_device > usable_memory() and not _learns_on_cuda(config):
        needed += on_device
    check_fits(needed, what_is_large(config, vec_config, workers))


def what_is_large(config: Config, vec_config: VecEnvConfig, workers: int) -> str:
    """Returns sentences that name the part of a run which takes the most memory, and its flag."""
    parts = _host_parts(config, vec_config, workers) + _learner_parts(config, vec_config)
    part, size = parts.most_common(1)[0]
    advice = f"The largest part, at about {size / MB:,.0f} MB, is {part}."
    if size < TRAINER_BYTES:
        advice = f"The trainer itself takes about {TRAINER_BYTES // MB} MB, and no part is larger."
    if has_user_parts(config):
        advice += " That leaves out your own network and objectives."
    return advice


def _host_parts(config: Config, vec_config: VecEnvConfig, workers: int) -> Counter[str]:
    per_env = prod(vec_config.spaces.observations.shape) * BYTES_PER_SHARED_NUMBER
    if vec_config.env.family:
        per_env += EMULATOR_BYTES
    parts = Counter({ENVIRONMENTS: vec_config.size * per_env})
    per_worker = WORKER_BYTES[config.vec_env or "serial"]
    if config.vec_env == "sb3":
        parts[ENVIRONMENTS] += vec_config.size * per_worker
    else:
        parts[WORKERS] = workers * per_worker
    # A save makes copies of these.
    parts[REPLAY] = _replay_bytes(config, vec_config)
    parts[ARCHIVE] = 3 * MAX_BYTES if vec_config.env.runner else 0
    return parts


def _learner_parts(config: Config, vec_config: VecEnvConfig) -> Counter[str]:
    obs_format, actions = vec_config.spaces.observations, vec_config.spaces.actions
    inputs = prod(obs_format.stacked_shape(config.num_stack))
    hidden, outputs = config.hidden_size, sum(actions.nvec) + actions.reals
    q_values = len(actions.nvec) * max(actions.nvec, default=0) * (config.replay_method == "mac")
    stack_bytes = 4 * inputs if config.normalize_obs else config.num_stack * obs_format.num_bytes
    share = vec_config.size / config.num_processes
    rows = (config.num_steps + 1) * vec_config.size
    per_number = share * _steps_in_a_batch(config) * BYTES_PER_ACTIVATION
    features = inputs + hidden * config.hidden_layers if config.network == "mlp" else inputs // 8
    of_actions = 4 * rows * outputs + per_number * (outputs + q_values * NUMBERS_PER_Q_VALUE)
    of_actions += hidden * (outputs + q_values * OUTPUTS_PER_Q_VALUE) * BYTES_PER_WEIGHT
    for_actions = (
        f"for the {outputs:,} actions. Lower --num-steps, --num-processes or --hidden-size"
    )
    return Counter(
        {
            ROLLOUT: int(rows * stack_bytes + per_number * inputs),
            REPLAY: int(share * _replay_bytes(config, vec_config)),
            NETWORK: int(per_number * hidden + hidden * features * BYTES_PER_WEIGHT),
            for_actions: int(of_actions),
        }
    )


def _steps_in_a_batch(config: Config) -> float:
    steps = config.num_steps * config.num_processes
    if config.replay_ratio:
        return steps * max(1, (1 + config.replay_ratio) / config.gradient_steps)
    unit, count = minibatch_unit(config)
    if parent_algorithm(config.algo) == "ppo" and unit != "sequences":  # Objectives see it all.
        return steps / min(config.num_mini_batch, count)
    return steps


def _replay_bytes(config: Config, vec_config: VecEnvConfig) -> int:
    """Returns the size of all ranks' replay buffers together."""
    actions = vec_config.spaces.actions
    step_bytes = (
        vec_config.spaces.observations.num_bytes + 8 * actions.width + 16
    )  # And four numbers.
    if vec_config.spaces.has_action_masks:
        step_bytes += sum(actions.nvec)
    return config.replay_size * step_bytes if config.replay_ratio else 0


def _learns_on_cuda(config: Config) -> bool:
    from a2c.runtime.devices import choose_device  # Imports torch, so only a large run asks.

    return choose_device(config.device, config.no_cuda).type == "cuda"


def check_fits(needed: int, fix: str) -> None:
    """Raises `UsageError`, ending in the sentence `fix`, unless `needed` bytes can be had."""
    usable = usable_memory()
    if needed > usable:
        raise UsageError(
            f"this run needs about {needed / GB:,.1f} GB of memory, and {usable / GB:,.1f} GB can "
            f"be used. {fix}"
        )
