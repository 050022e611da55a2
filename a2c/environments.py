"""Takes a run's settings to its environments: describes them, tries one, and opens them all."""

import multiprocessing
import sys
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from a2c.archive.runner import Archiving
from a2c.envs.config import EnvConfig
from a2c.envs.env_spaces import EnvSpaces, match_spaces, probe
from a2c.envs.errors import EnvFailure, EnvSetupError
from a2c.envs.make import FAMILIES, locate
from a2c.envs.nesting import device_of
from a2c.envs.vector.adapters import adapter_for
from a2c.envs.vector.external import ExternalVecEnv, check_can_be_used, probe_external, trial_reset
from a2c.envs.vector.interface import ResumePoint, VecEnv, VecEnvConfig
from a2c.envs.vector.pool import SerialPool, SubprocPool
from a2c.envs.wrappers import inner_attribute, is_sb3s
from a2c.errors import UsageError
from a2c.settings.config import SETTINGS, Config
from a2c.settings.recipes import recipe_for

# What it costs to send a step to the workers and hear back, with the caches that they cool.
ROUND_TRIP_SECONDS = 200e-6
# Two workers halve the time of all environments' steps, so above this they save two round trips.
WORTH_SHARING_SECONDS = 4 * ROUND_TRIP_SECONDS
TRIAL_STEPS, TRIAL_SECONDS = 9, 0.1


def env_config_of(config: Config, given: Any = None) -> EnvConfig:
    """Describes the environment that `config` asks for, or the one that is `given` from Python."""
    imitates, restores = config.self_imitation_coef > 0, config.frontier_steps > 0
    archiving = Archiving(restores, config.frontier_penalties, imitates)
    located = locate(
        EnvConfig(
            config.env_name,
            dict(config.env_kwargs),
            config.env_wrapper,
            config.max_episode_length,
            config.frame_size,
            given=given,
            info_keys=config.info_keys,
            action_scale=config.action_scale,
            observation_mask=config.observation_mask,
            runner=archiving if restores or imitates else None,
        )
    )
    family = located.family.name if located.family else "gymnasium"
    of_family, arguments = recipe_for([family]), {}
    for name, setting in SETTINGS.items():
        value = getattr(config, name)
        is_changed = value != setting.default
        if is_changed and not applies_to(family, name):
            families = " and ".join(each.name for each in FAMILIES if applies_to(each.name, name))
            raise UsageError(
                f"{setting.flag} is for {families} games only, not for {config.env_name}."
            )
        # Any other is left to the id, which may have a value of its own.
        if setting.argument and (is_changed or (name in of_family and value is not None)):
            arguments[setting.argument] = value
    return replace(located, kwargs=arguments | dict(config.env_kwargs))


def applies_to(family: str, name: str) -> bool:
    """Returns whether a family can have a setting. An emulator must take its argument, if any."""
    setting = SETTINGS[name]
    if setting.argument:
        return any(x.name == family and setting.argument in x.defaults() for x in FAMILIES)
    return family in setting.families or not setting.families


def probe_env(config: EnvConfig, timeout: float | None = None) -> EnvSpaces:
    """Tries one environment, or resets the caller's vector environment, and returns its spaces."""
    if not config.is_vector:
        return probe(config, timeout)
    check_can_be_used(config.given)
    if _may_be_simulator(config.given):
        from a2c.simulators import SimulatorAdapter  # Imports torch.

        simulator = SimulatorAdapter(config.given)
        first = trial_reset(simulator)
        if device_of(first[0]) is not None:
            return probe_external(config, simulator, first)
    adapter = adapter_for(config.given)
    return probe_external(config, adapter, trial_reset(adapter))


def spaces_for(
    source: object, then: EnvSpaces, now: EnvSpaces, env_name: str, *, with_actions: bool = True
) -> EnvSpaces:
    """Returns the spaces `now` as the agent `source` reads them, or raises `UsageError`."""
    try:
        return match_spaces(now, then, with_actions=with_actions)
    except EnvSetupError as error:
        raise UsageError(
            f"{source} is of a different game or preprocessing than {env_name}: {error}"
        ) from None


def open_envs(back_end: str | None, config: VecEnvConfig, num_workers: int) -> VecEnv:
    """Opens the caller's vector environment, or else a pool of the kind that --vec-env names."""
    if config.spaces.simulator_device:
        from a2c.simulators import SimulatorAdapter

        simulator = SimulatorAdapter(config.env.given, config.spaces.simulator_device)
        return ExternalVecEnv(config, simulator)
    if config.env.is_vector:
        return ExternalVecEnv(config, adapter_for(config.env.given))
    if back_end == "sb3":
        from a2c.envs.vector.sb3 import Sb3Pool  # Imports torch.

        return Sb3Pool(config)
    if back_end == "subproc":
        return SubprocPool(config, config.size if config.env.why_own_process else num_workers)
    return SerialPool(config)


def best_back_end(config: VecEnvConfig, cores: int) -> str:
    """Returns `subproc` for emulators and wherever stepping is slow, and otherwise `serial`."""
    if config.env.is_vector or multiprocessing.current_process().daemon:  # That forbids children.
        return "serial"
    if config.env.family:
        return "subproc"
    try:
        seconds = _seconds_per_step(replace(config, size=1))
    except EnvFailure as failure:
        # The run will meet this fault too. It survives a hang or an exit best in a worker, but
        # only this process can quote a notebook's line.
        return "serial" if isinstance(failure.__cause__, Exception) else "subproc"
    is_worth_sharing = cores > 1 and seconds * config.size > WORTH_SHARING_SECONDS
    return "subproc" if seconds > ROUND_TRIP_SECONDS or is_worth_sharing else "serial"


def _may_be_simulator(env: Any) -> bool:
    """Where there are tensors, someone has imported torch."""
    names = "single_observation_space", "single_action_space"
    has_spaces = all(inner_attribute(env, name) is not None for name in names)
    return "torch" in sys.modules and has_spaces and not is_sb3s(env, "VecEnv")


def _seconds_per_step(config: VecEnvConfig) -> float:
    durations: list[float] = []
    with closing(SerialPool(config)) as envs:
        step = envs.start([ResumePoint()])
        while len(durations) < TRIAL_STEPS and sum(durations) < TRIAL_SECONDS:
            mask = step.action_masks[0] if step.action_masks.size else None
            envs.step(np.array([config.spaces.actions.first_allowed(mask)]))
            durations.append(step.busy_seconds.item())
    return min(durations)  # Noise only ever adds.
