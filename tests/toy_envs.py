"""Small environments with known answers and known faults. Name them as tests.toy_envs:Id."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Toy(gym.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return np.array([1, 0], np.float32)

    def step(self, action):
        self.t += 1
        reward, terminated = self.play(action)
        return self.observe(), reward, terminated, False, {}

    def play(self, action):
        return 1.0, False


class Counter(Toy):
    """Shows the step's number and a random one, pays 3 a step, and ends after `length` steps."""

    def __init__(self, length=4):
        self.length = length

    def observe(self):
        return np.array([self.t + 1, self.np_random.random()], np.float32)

    def play(self, action):
        return 3.0, self.t == self.length


class Reporter(Counter):
    """Lasts two steps, and fills its info with numbers and with other things."""

    games = 0

    def __init__(self):
        super().__init__(length=2)

    def step(self, action):
        *outcome, info = super().step(action)
        self.games += self.t == 1
        info |= {"won": self.t == 2, "coins": np.int32(10 * self.t), "mood": "glad"}
        return *outcome, info | ({"first_only": np.array([5.0])} if self.games == 1 else {})


class BrightSide(Toy):
    """Pays for naming the half of the picture that holds a bright spot."""

    def __init__(self, side=36):
        self.side = side
        self.observation_space = spaces.Box(0, 255, (side, side, 1), np.uint8)

    def observe(self):
        self.half = int(self.np_random.integers(2))
        image = np.zeros(self.observation_space.shape, np.uint8)
        size = self.side // 4
        top, left = self.np_random.integers(size + 1, size=2)
        left += self.half * 2 * size
        image[top : top + size, left : left + size] = 255
        return image

    def play(self, action):
        return float(action == self.half), self.t == 10


class Recall(Toy):
    """Shows a cue at the first step only, and pays for naming it at the fourth."""

    def observe(self):
        if self.t == 0:
            self.cue = int(self.np_random.integers(2))
        return np.array([(2 * self.cue - 1) * (self.t == 0), self.t == 3], np.float32)

    def play(self, action):
        return float(self.t == 4 and action == self.cue), self.t == 4


class Corridor(Toy):
    """Pays only at the far end. One action of four leads on, and the others lead back."""

    LENGTH = 12
    observation_space = spaces.Discrete(LENGTH + 1)
    action_space = spaces.Discrete(4)

    def observe(self):
        self.place = self.place if self.t else 0
        return self.place

    def play(self, action):
        self.place = max(0, self.place + (1 if action == self.place % 4 else -1))
        return float(self.place == self.LENGTH), self.place == self.LENGTH or self.t == 30


class Lottery(Toy):
    """Lasts 1 step or 49, and pays 1 a step."""

    def play(self, action):
        return 1.0, self.t == 49 or (self.t == 1 and self.np_random.random() < 0.5)


class Strict(Toy):
    """Has any spaces, and raises at an action outside its own."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = deepcopy((observation_space, action_space))

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def play(self, action):
        assert self.action_space.contains(action), action
        return self.np_random.random(), self.t == 6


class Nested(Strict):
    def __init__(self):
        seen = {"image": spaces.Box(0, 255, (36, 36, 1), np.uint8), "place": spaces.Discrete(3)}
        super().__init__(spaces.Dict(seen), spaces.MultiDiscrete([2, 3]))


class Masked(Toy):
    """Allows two actions of five at each step, and raises at the others."""

    action_space = spaces.Discrete(5)

    def observe(self):
        self.allowed = self.np_random.permutation(5) < 2
        return super().observe()

    def action_masks(self):
        return self.allowed

    def play(self, action):
        assert self.allowed[action]
        return float(action), self.t == 6


class MaskedInInfo(gym.Env):
    """Offers its masks in the other way."""

    observation_space, action_space = Masked.observation_space, Masked.action_space

    def __init__(self):
        self.game = Masked()

    def reset(self, *, seed=None, options=None):
        return self.game.reset(seed=seed)[0], {"action_mask": self.game.allowed}

    def step(self, action):
        return *self.game.step(action)[:4], {"action_mask": self.game.allowed}


class Unseeded(Toy):
    def observe(self):
        return np.random.default_rng().random(2, np.float32)


class UnseededMasked(Masked):
    def reset(self, *, seed=None, options=None):
        return super().reset()

    def play(self, action):
        return super().play(action)[0], False


class GloballyRandom(Counter):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def observe(self):
        return np.random.rand(2).astype(np.float32)


class Gambler(Toy):
    """Ignores its seed, and draws from both global generators, even while it is being built."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self):
        self.luck = random.random() + np.random.rand()

    def observe(self):
        return np.array([self.luck, random.gauss(), np.random.randn()])

    def play(self, action):
        return np.random.rand(), self.t == 4


class Fading(gym.RewardWrapper):
    """Adds a bonus that fades over all games."""

    bonus = 1.0

    def reward(self, reward):
        self.bonus *= 0.99
        return reward + self.bonus


class Thermostat(Toy):
    """Pays for telling whether a room is over 293 kelvin, for 8 steps."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observe(self):
        self.is_hot = bool(self.np_random.integers(2))
        kelvin = 293 + (2 * self.is_hot - 1) * self.np_random.uniform(10, 20)
        return np.array([kelvin, self.np_random.normal(-50, 3)], np.float32)

    def play(self, action):
        return float(action == self.is_hot), self.t == 8

    def render(self):
        return np.full((8, 8, 3), 255 * self.is_hot, np.uint8)


class Drifting(gym.Wrapper):
    """Adds a share of all rewards so far to the observation, and offers that as its state."""

    def __init__(self, env):
        super().__init__(env)
        self.training, self.steps, self.total = True, 0, np.zeros(1, np.float32)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        if self.training:
            self.steps += 1
            self.total += reward
        return observation + self.total / 100, reward, *rest

    def state_dict(self):
        return {"steps": self.steps, "total": self.total}

    def load_state_dict(self, state):
        self.steps, self.total = state["steps"], state["total"]


class Inspector(Toy):
    """Shows its process's id, and whether that has imported torch."""

    def observe(self):
        return np.array([os.getpid(), "torch" in sys.modules], np.float32)


class Faulty(Counter):
    """Goes wrong at step `at` of a game, unless the file `cure` exists."""

    def __init__(self, fault, at=23, cure=""):
        super().__init__(length=40)
        self.fault, self.at, self.cure = fault, at, Path(cure)
        if fault == "exit at once":
            sys.exit(0)
        while fault == "hang at once":
            time.sleep(600)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if self.fault == "slow":
            time.sleep(0.02)
        if self.t == self.at and not self.cure.is_file():
            match self.fault:
                case "raise":
                    raise ZeroDivisionError("the toy broke")
                case "die":
                    os.kill(os.getpid(), 9)  # SIGKILL, which has no name on Windows.
                case "os-exit":
                    os._exit(0)
                case "hang":
                    print("hanging", flush=True)
                    time.sleep(600)
                case "nan-reward":
                    reward = float("nan")
                case "inf-observation":
                    observation[1] = np.inf
                case "huge-reward":
                    reward = 1e30
        return observation, reward, *rest


class Simulated(Faulty):
    """Starts two child processes, shows their ids, and waits for them to end when it closes."""

    def __init__(self, fault=""):
        super().__init__(fault, at=2)
        self.program = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
        method = "spawn" if sys.platform == "win32" else "fork"
        self.fork = multiprocessing.get_context(method).Process(target=time.sleep, args=(100,))
        self.fork.start()

    def observe(self):
        return np.array([self.program.pid, self.fork.pid], np.float32)

    def play(self, action):
        if action:
            self.close()
        return float(self.program.poll() == self.fork.exitcode == -signal.SIGTERM), False

    def close(self):
        time.sleep(0.1)  # The fork must have begun to run.
        self.program.terminate()
        self.fork.terminate()
        self.program.wait(5)
        self.fork.join(5)


class Tightrope(Toy):
    """Action 0 walks on and pays 1. Action 1 does what `slip` says. Its state can be restored.

    Action 2, which no policy has, walks back and costs 1.
    """

    def __init__(self, length=20, slip="fall"):
        self.length, self.slip = length, slip

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return super().reset(seed=seed)

    def observe(self):
        return np.array([self.position, 0], np.float32)

    def step(self, action):
        stride = (1, 0, -1)[action]
        self.position += stride
        won, slipped = self.position == self.length, action == 1
        info = {"is_success": won, "dead_end": slipped and self.slip == "dead_end"}
        terminated = won or (slipped and self.slip == "fall")
        return self.observe(), float(stride), terminated, False, info | {"x": self.position}

    def cell(self):
        return self.position

    def clone_state(self):
        return self.position

    def restore_state(self, state):
        self.position = state


gym.register("PaysForEver-v0", Toy, max_episode_steps=7)
gym.register("Endless-v0", Toy)
for toy in (
    Counter,
    BrightSide,
    Recall,
    Corridor,
    Lottery,
    Nested,
    Masked,
    Unseeded,
    UnseededMasked,
    GloballyRandom,
    Gambler,
    Thermostat,
    Inspector,
    Faulty,
    Simulated,
    Tightrope,
):
    gym.register(f"{toy.__name__}-v0", toy)
