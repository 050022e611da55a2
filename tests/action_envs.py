"""Environments with nested actions and with masks. Name them as tests.action_envs:Id."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tests.toy_envs import Toy

ACTING = "tests.action_envs:"


class Crane(Toy):
    """Takes every kind of action, and raises at one that its space or its mask does not allow.

    The mask is nested as Gymnasium's `sample` takes it. `mask_in` says where it is given.
    """

    def __init__(self, mask_in="observation", length=6, is_strict=True):
        self.mask_in, self.length, self.is_strict = mask_in, length, is_strict
        arm = Tuple([Box(-2, 4, (2,)), MultiDiscrete([2, 3], start=[1, -1])])
        self.action_space = Dict(arm=arm, hook=Discrete(3, start=5), lamps=MultiBinary(2))
        if mask_in == "observation":
            mask = Dict(hook=MultiBinary(3), lamps=Box(0, 2, (2,), np.int8))
            self.observation_space = Dict(action_mask=mask, load=Toy.observation_space)
        if mask_in == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()

    def info(self):
        return {"action_mask": self.mask} if self.mask_in == "info" else {}

    def observe(self):
        random = self.np_random
        hook, lamps = np.int8(random.permutation(3) < 2), np.int8([random.integers(3), 2])
        self.mask, load = {"hook": hook, "lamps": lamps}, random.random(2, np.float32)
        if self.mask_in == "observation":
            return {"action_mask": deepcopy(self.mask), "load": load}
        self.mask["arm"] = (None, (np.int8([1, 1]), np.int8(random.permutation(3) < 2)))
        return load

    def play(self, action):
        assert action in self.action_space, action
        if self.is_strict:
            assert self.mask["hook"][action["hook"] - 5]
            assert self.mask["lamps"][0] in (2, action["lamps"][0])
            assert "arm" not in self.mask or self.mask["arm"][1][1][action["arm"][1][1] + 1]
        return float(action["hook"] - 5 + action["arm"][0].sum()), self.t == self.length


def lift(observation):
    """An expert at `Crane`, which keeps to the mask in the observation."""
    load, mask = observation["load"], observation["action_mask"]
    return {
        "arm": (4 * load - 1, [1 + (load[0] > 0.5), 1]),
        "hook": 5 + mask["hook"].argmax(),
        "lamps": [mask["lamps"][0] % 2, 1],
    }


class Aim(Toy):
    """Shows a point. It pays for naming its side, and costs the distance of a guess from it."""

    def __init__(self, bound=1.0):
        self.action_space = Tuple([Box(-bound, bound, (1,)), Discrete(2)])

    def observe(self):
        self.point = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.point

    def play(self, action):
        guess, side = action
        return float((side == (self.point[0] > 0)) - abs(guess[0] - self.point[1])), True


class Seats(Toy):
    """Fills four seats, of which the last is never free. Its final mask is all zeros.

    With `is_strict` it raises at a seat that is taken, and otherwise that costs 1.
    """

    action_space = Discrete(4)

    def __init__(self, mask_space=None, is_strict=True):
        self.mask_space, self.is_strict = mask_space or Box(0, 1, (4,), np.int8), is_strict
        self.observation_space = Dict(action_mask=self.mask_space, clock=Box(0, 9, (1,)))

    def observe(self):
        self.free = self.free if self.t else np.array([True, True, True, False])
        mask = np.resize(self.free, self.mask_space.shape).astype(self.mask_space.dtype)
        return {"action_mask": mask, "clock": np.float32([self.t])}

    def play(self, action):
        was_free, self.free[action] = self.free[action], False
        assert was_free or not self.is_strict, f"seat {action} is taken"
        return 1.0 if was_free else -1.0, self.t == 3


for toy in (Crane, Aim, Seats):
    gym.register(f"{toy.__name__}-v0", toy)
