"""What simulators do in place of Gymnasium's vector interface, and how to tell which one does what.

Simulator            Is a        Resets            Final observations
Isaac Lab            gym.Env     in the same step  none, or `final_obs` on request
ManiSkill            gym.Env     when it is told   those that the step returns
ManiSkillVectorEnv   VectorEnv   in the same step  `final_observation`
Gymnasium's          VectorEnv   as it declares    `final_obs`, in SAME_STEP mode
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from a2c.envs.spec import core_of, inner_attribute
from a2c.envs.vector.adapters import autoreset_mode
from a2c.envs.wrapper_state.wrappers import layers_of

FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


def is_isaac_labs(env: Any) -> bool:
    """Returns whether this is an environment of Isaac Lab, or follows its conventions."""
    return hasattr(core_of(env), "episode_length_buf")


def is_maniskills(env: Any) -> bool:
    """Returns whether this is an environment of ManiSkill, or follows its conventions."""
    core = core_of(env)
    return isinstance(core, gym.Env) and hasattr(core, "elapsed_steps") and not is_isaac_labs(env)


def bootstraps(env: Any, info: Mapping[str, Any]) -> Literal["truncated", "all", "none"]:
    """Returns the endings after which the simulator's own trainers bootstrap the return.

    ManiSkill pays at every step and terminates at a success, which it reports in every `info`. So
    succeeding would otherwise forfeit the later rewards. In Isaac Lab, a task with a finite horizon
    ends at its time limit.
    """
    if is_maniskills(env) and "success" in info:
        return "all"
    is_finite = getattr(getattr(core_of(env), "cfg", None), "is_finite_horizon", False)
    return "none" if is_isaac_labs(env) and is_finite else "truncated"


class Resets:
    """Says when a simulator resets an episode that has ended. `is_guess` if nothing declares it."""

    def __init__(self, env: Any) -> None:
        declared = autoreset_mode(env)
        layers = [env, *(inner for _, inner in layers_of(env))]
        is_vector = any(isinstance(layer, VectorEnv) for layer in layers)
        # ManiSkillVectorEnv always declares SAME_STEP, and in a dict that all tasks share.
        is_off = any(getattr(layer, "auto_reset", True) is False for layer in layers)
        self._takes_indices = is_maniskills(env) or is_off
        self.is_guess = declared is None
        if is_off or (is_maniskills(env) and not is_vector):
            self.mode, self.is_guess = AutoresetMode.DISABLED, False
        else:
            self.mode = declared or (
                AutoresetMode.NEXT_STEP if is_vector else AutoresetMode.SAME_STEP
            )

    def options(self, ended: Tensor, rows: Tensor) -> dict[str, Tensor]:
        """Returns the options that make `reset` touch only the `rows` where `ended` is true."""
        return {"env_idx": rows.clone()} if self._takes_indices else {"reset_mask": ended.clone()}


def final_observations(info: Mapping[str, Any]) -> Any:
    """Returns those of a step that has ended and reset some episodes, or None if it has none."""
    return next((info[key] for key in FINAL_KEYS if info.get(key) is not None), None)


def final_info(info: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a step says of the episodes that it ended. Isaac Lab's `log` has their means."""
    log, final = (info.get(key) for key in ("log", "final_info"))
    return {
        **(log if isinstance(log, Mapping) else {}),
        **info,
        **(final if isinstance(final, Mapping) else {}),
    }


def policys_space(env: Any) -> tuple[gym.Space, tuple[str, ...]]:
    """Returns the space of one row's observations as the agent sees them, and any warning.

    Isaac Lab's `critic` holds what a real robot cannot sense, so a policy must not depend on it.
    """
    space = inner_attribute(env, "single_observation_space")
    if not (isinstance(space, gym.spaces.Dict) and {"policy", "critic"} <= space.spaces.keys()):
        return space, ()
    kept = [(key, part) for key, part in space.spaces.items() if key != "critic"]
    return gym.spaces.Dict(kept), (
        "observation['critic'] is left out: it is privileged, and here the actor would see it too.",
    )


class TorchState:
    """Gives a simulator its own state of torch's global generators, and the mode that it needs.

    Tensors that it made under `inference_mode` could not be changed in place after the run. So it
    runs under `no_grad`, unless it has such tensors already.
    """

    def __init__(self, env: Any, seed: int, device: torch.device) -> None:
        held = getattr(core_of(env), "__dict__", {}).values()
        self._is_inference = any(isinstance(x, Tensor) and x.is_inference() for x in held)
        self._device = device if device.type in ("cuda", "mps") else None
        devices = [torch.device("cpu"), *filter(None, [self._device])]
        self._states = [torch.Generator(each).manual_seed(seed).get_state() for each in devices]

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._swap()
        try:
            with torch.inference_mode(self._is_inference), torch.no_grad():
                yield
        finally:
            self._swap()

    def _swap(self) -> None:
        states, self._states = self._states, [torch.get_rng_state()]
        torch.set_rng_state(states[0])
        if self._device:
            module = getattr(torch, self._device.type)
            self._states.append(module.get_rng_state(self._device))
            module.set_rng_state(states[1], self._device)
