"""Refuses a run that cannot fit in memory, before it starts."""

from math import ceil, prod

import numpy as np

from a2c.errors import UsageError
from a2c.runtime.machine import usable_memory
from a2c.settings.combinations import has_objectives
from a2c.settings.config import Config
from envs.families import emulator_family
from envs.successes import LONGEST_SUCCESS
from envs.vector.protocol import VecEnvSpec

MB, GB = 2**20, 2**30
# Rounded from the PSS of real runs.
TRAINER_BYTES = 300 * MB
WORKER_BYTES = {"serial": 0, "subproc": 35 * MB, "sb3": 170 * MB}
EMULATOR_BYTES = 1 * MB
BYTES_PER_SHARED_NUMBER = 8  # The back end holds each observation, and a final one.
# Floats that an update holds for each pixel of the input, each hidden unit and each logit.
FLOATS_PER_INPUT, FLOATS_PER_IMPALA_INPUT = 3, 25
FLOATS_PER_HIDDEN_UNIT = 8
FLOATS_PER_OUTPUT = 8
# Of the whole replay buffer, on each rank: a plain copy, its bytes, a reading, and the resumed one.
COPIES_WHILE_SAVING = 4
MANY_ACTIONS = 100_000
# A weight, two copies of its gradient, and the optimiser's state.
FLOATS_PER_WEIGHT = 5


def check_run_fits(config: Config, vec_spec: VecEnvSpec, workers: int, local_ranks: int) -> None:
    """Raises `UsageError` if this machine's ranks would need more memory than it has."""
    processes = vec_spec.size if config.vec_env == "sb3" else workers
    needed = local_ranks * host_bytes(config, vec_spec, processes)
    on_device = local_ranks * learner_bytes(config, vec_spec)
    if needed + on_device > usable_memory() and not _learns_on_cuda(config):
        needed += on_device
    replay = "--replay-size, " * (config.replay_ratio > 0)
    fix = f"Lower {replay}--num-processes, --num-steps, --num-workers or --hidden-size."
    if (values := sum(vec_spec.spaces.actions.nvec)) > MANY_ACTIONS:
        fix = f"Much of it is for the {values:,} actions of {config.env_name}. {fix}"
    check_fits(needed, fix)


def host_bytes(config: Config, vec_spec: VecEnvSpec, workers: int) -> int:
    """Returns a rough figure for the memory of one rank's processes, environments and saves."""
    per_env = prod(vec_spec.spaces.observations.shape) * BYTES_PER_SHARED_NUMBER
    per_env += EMULATOR_BYTES * (emulator_family(vec_spec.spec) is not None)
    if config.self_imitation_coef:
        obs_format = vec_spec.spaces.observations
        per_env += LONGEST_SUCCESS * prod(obs_format.shape) * np.dtype(obs_format.dtype).itemsize
    per_worker = WORKER_BYTES[config.vec_env or "serial"]
    saving = COPIES_WHILE_SAVING * _replay_bytes(config, vec_spec)
    return TRAINER_BYTES + workers * per_worker + vec_spec.size * per_env + saving


def learner_bytes(config: Config, vec_spec: VecEnvSpec) -> int:
    """Returns a rough figure for one rank's rollout, network and optimizer, on its device."""
    obs_format, actions = vec_spec.spaces.observations, vec_spec.spaces.actions
    inputs = prod(obs_format.stacked_shape(config.num_stack))
    hidden, outputs = config.hidden_size, sum(actions.nvec) or actions.width
    is_mlp = config.network == "mlp"
    stored_bytes = 1 if obs_format.dtype == "uint8" and not config.normalize_obs else 4
    stored = (config.num_steps + 1) * vec_spec.size
    is_split = config.algo == "ppo" and not has_objectives(config)
    in_one_pass = stored // config.num_mini_batch if is_split else stored
    floats = inputs * (FLOATS_PER_IMPALA_INPUT if config.network == "impala" else FLOATS_PER_INPUT)
    floats += hidden * FLOATS_PER_HIDDEN_UNIT * (config.hidden_layers if is_mlp else 2) // 2
    floats += outputs * FLOATS_PER_OUTPUT
    rollout = stored * (inputs * stored_bytes + outputs * 4) + in_one_pass * floats * 4
    replay = _replay_bytes(config, vec_spec) * vec_spec.size // config.num_processes
    replay += 2 * ceil(config.replay_ratio) * rollout

    features = inputs if is_mlp else prod(obs_format.shape) // 2
    square_layers = 8 * config.recurrent_policy + 2 * (config.hidden_layers - 1) * is_mlp
    weights = hidden * (features + square_layers * hidden + outputs)
    # K-FAC holds the widest layer's factor, its eigenvectors and the solver's workspace.
    factor_floats = 5 * max(features, 4 * hidden, outputs) ** 2 * (config.optimizer == "kfac")
    return (
        replay
        + rollout * (1 + config.curiosity)
        + (weights * FLOATS_PER_WEIGHT + factor_floats) * 4
    )


def _replay_bytes(config: Config, vec_spec: VecEnvSpec) -> int:
    """Returns the size of all ranks' replay buffers together."""
    obs_format, actions = vec_spec.spaces.observations, vec_spec.spaces.actions
    step_bytes = prod(obs_format.shape) * np.dtype(obs_format.dtype).itemsize
    step_bytes += 8 * actions.width + 16  # The action and four numbers.
    step_bytes += sum(actions.nvec) * vec_spec.spaces.has_action_masks
    return config.replay_size * step_bytes if config.replay_ratio else 0


def _learns_on_cuda(config: Config) -> bool:
    from a2c.runtime.devices import choose_device  # Imports torch, so only a large run asks.

    return choose_device(config.device, config.no_cuda).type == "cuda"


def check_fits(needed: int, fix: str) -> None:
    """Raises `UsageError`, ending in the sentence `fix`, unless `needed` bytes can be had."""
    if needed > (usable := usable_memory()):
        raise UsageError(
            f"this run needs about {needed / GB:,.1f} GB of memory, and {usable / GB:,.1f} GB can "
            f"be used. {fix}"
        )
