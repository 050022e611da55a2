"""A game whose rewards a test decides, apart for training's environments and for later ones."""

import json

import a2c
from tests.toy_envs import Toy


class Staged(a2c.Callback):
    """`separate(env, action)` gives the reward in environments that are made after the start."""

    def __init__(self, separate, training=lambda env, action: 1.0, length=4):
        self.separate, self.training, self.length = separate, training, length
        self.has_started, self.separate_steps, self.separate_seeds = False, 0, []

    def on_start(self):
        self.has_started = True

    def make(self):
        return _Game(self)

    def train(self, folder, **settings):
        self.has_started = False
        small = {"num_processes": 4, "hidden_size": 8, "vec_env": "serial", "no_cuda": True}
        config = a2c.Config(log_dir=folder, auto_resume=True, **small | settings)
        return a2c.train(config, self.make, callback=self)


class _Game(Toy):
    def __init__(self, stage):
        self.stage, self.is_separate = stage, stage.has_started

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return super().reset(seed=seed)

    def play(self, action):
        stage = self.stage
        if self.is_separate:
            stage.separate_steps += 1
            if self.t == 1:
                stage.separate_seeds.append(self.seed)
        reward = (stage.separate if self.is_separate else stage.training)(self, action)
        return float(reward), self.t == stage.length


def result_of(folder):
    return json.loads((folder / "result.json").read_text())
