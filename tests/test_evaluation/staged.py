"""A game whose rewards a test decides, apart for training's games and for evaluation's."""

import json
from unittest.mock import patch

import a2c
from a2c.evaluation import games
from tests.toy_envs import Toy


class Staged:
    """`separate(env, action)` gives the reward in the games of evaluations."""

    def __init__(self, separate, training=lambda env, action: 1.0, length=4):
        self.separate, self.training, self.length = separate, training, length
        self.evaluations, self.separate_steps, self.separate_seeds = [], 0, []

    def make(self):
        return _Game(self)

    def train(self, folder, **settings):
        small = {"num_processes": 4, "hidden_size": 8, "vec_env": "serial", "no_cuda": True}
        config = a2c.Config(log_dir=folder, auto_resume=True, **small | settings)

        def evaluate(*arguments, **options):
            self.evaluations.append(arguments)
            try:
                return games.play_games(*arguments, **options)
            finally:
                self.evaluations.pop()

        with patch("a2c.evaluation.evaluator.play_games", evaluate):
            return a2c.train(config, self.make)


class _Game(Toy):
    def __init__(self, stage):
        self.stage = stage

    def reset(self, *, seed=None, options=None):
        self.seed, self.is_separate = seed, bool(self.stage.evaluations)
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
    return json.loads((folder / "result.json").read_text("utf-8"))
