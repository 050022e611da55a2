"""Environments with the habits of real ones. Name them as tests.ordinary_envs:Id."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

ORDINARY = "tests.ordinary_envs:"


class Quiz(gym.Env):
    """Asks 10 times whether a cue from -1 to 1 is positive. Chance scores 5."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Discrete(2)
    length = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.ask(), self.report()

    def step(self, action):
        reward = self.mark(action)
        self.t += 1
        return self.ask(), reward, self.t == self.length, False, self.report()

    def ask(self):
        self.cue = self.np_random.uniform(-1, 1)
        return np.asarray(self.show(), self.observation_space.dtype)

    def show(self):
        return [self.cue]

    def mark(self, action):
        return float(action == (self.cue > 0))

    def report(self):
        return {}


class Dial(Quiz):
    """Each number of the action should be `middle` + `swing` x the cue. The best score is 10."""

    def __init__(self, low=(-1,), high=(1,), middle=0.0, swing=0.5):
        self.action_space = Box(np.float32(low), np.float32(high))
        self.middle, self.swing = np.array(middle), np.array(swing)

    def mark(self, action):
        return 1 - float(np.abs((action - self.middle) / self.swing - self.cue).mean())


class Sensor(Quiz):
    """Gives `marker` for a `share` of its readings, and also reports a `constant`."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, marker=0.0, share=0.0, constant=2.5):
        self.marker, self.share, self.constant = marker, share, constant

    def show(self):
        return [self.marker if self.np_random.random() < self.share else self.cue, self.constant]


class Chart(Quiz):
    """Shows a wide array, of which only the last column holds the cue."""

    def __init__(self, dtype="float32", shape=(4, 200, 1)):
        self.observation_space = Box(0, 255 if dtype == "uint8" else 2, tuple(shape), dtype)

    def show(self):
        chart = self.np_random.random(self.observation_space.shape) / 10
        chart[:, -1] = (1 + self.cue) / 2
        return chart * self.observation_space.high


class Scales(Quiz):
    """Asks whether the left weight is the heavier, in a Dict whose keys come in `order`."""

    def __init__(self, order=("right", "left")):
        self.observation_space = Dict([(key, Box(0, 1, (1,))) for key in order])

    def ask(self):
        left, right = self.np_random.random((2, 1), np.float32)
        self.cue = float(left[0] - right[0])
        return {"left": left, "right": right}


class Belt(Quiz):
    """A spot moves up or down, so one frame does not show the answer."""

    observation_space = Box(0, 255, (6, 6, 1), np.uint8)

    def ask(self):
        if self.t == 0:
            self.cue, self.row = self.np_random.choice([-1, 1]), self.np_random.integers(6)
        frame = np.zeros((6, 6, 1), np.uint8)
        frame[(self.row + self.cue * self.t) % 6] = 255
        return frame


class Diary(Quiz):
    """Empties its file when it is made, and adds a line for each game."""

    def __init__(self, path):
        self.path = path
        open(path, "w").close()

    def step(self, action):
        outcome = super().step(action)
        if outcome[2]:
            with open(self.path, "a") as file:
                file.write("a game\n")
        return outcome


class Calendar(Quiz):
    """Each reset turns to the next of five pages, and a game scores `first` + its page."""

    length, page = 1, -1

    def __init__(self, first=0):
        self.first = first

    def reset(self, **arguments):
        self.page = (self.page + 1) % 5
        return super().reset(**arguments)

    def mark(self, action):
        return float(self.first + self.page)


class Rig(Quiz):
    """Stands for hardware, which only one environment can hold at a time."""

    is_taken = False

    def __init__(self):
        if Rig.is_taken:
            raise OSError("the rig is busy")
        Rig.is_taken = True

    def close(self):
        Rig.is_taken = False


class Chatty(Quiz):
    """Puts `info` in every step's info, and `on_win` too where the last cue is over 0.5."""

    def __init__(self, info=None, on_win=None):
        self.info, self.on_win = info or {}, on_win or {}

    def report(self):
        return self.info | (self.on_win if self.cue > 0.5 else {})


class Client(Quiz):
    """Takes any arguments."""

    def __init__(self, **arguments):
        self.arguments = arguments


for each in (Quiz, Dial, Sensor, Chart, Scales, Belt, Diary, Calendar, Rig, Chatty, Client):
    gym.register(f"{each.__name__}-v0", each)
