"""Encoders and objectives as users write them. Name them as tests.own_parts:Class."""

import random
from copy import deepcopy

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

import a2c
from tests.toy_envs import Toy

OWN = "tests.own_parts:"


class Plain(nn.Module):
    """Has a scalar parameter, a lazy layer and an unused one, and no randomness."""

    can_be_captured = True

    def __init__(self, space, width=8):
        super().__init__()
        self.layer, self.unused = nn.LazyLinear(width), nn.Linear(2, 2)
        self.gain = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return self.gain * self.layer(x.view(x.shape[0], -1)).tanh()


class Noisy(nn.Module):
    """Has Dropout, BatchNorm and an infinite buffer."""

    def __init__(self, space, dropout=0.3):
        super().__init__()
        inputs = spaces.flatdim(space)
        layers = nn.Flatten(), nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.Dropout(dropout)
        self.layers = nn.Sequential(*layers)
        self.register_buffer("ceiling", torch.full((8,), torch.inf))

    def forward(self, x):
        return torch.minimum(self.layers(x), self.ceiling).tanh()


class Spy(nn.Module):
    """Keeps its space and its latest input."""

    def __init__(self, space):
        super().__init__()
        self.space, self.bias = space, nn.Parameter(torch.zeros(2))

    def forward(self, x):
        self.seen = x
        while not torch.is_tensor(x):
            x = next(iter(x.values() if isinstance(x, dict) else x))
        return self.bias.expand(x.shape[0], 2)


class Predictor(a2c.Objective):
    """Shares the encoder, and follows it with a target network."""

    can_be_captured = True

    def __init__(self, weight=0.1):
        super().__init__()
        self.weight = weight

    def setup(self, context):
        self.encoder, self.generator = context.encoder, context.generator
        self.target = deepcopy(context.encoder).requires_grad_(False)
        self.head = nn.Linear(context.encoder_size, context.encoder_size)

    def forward(self, rollout, output):
        now, then = rollout.observations[:-1].flatten(0, 1), rollout.observations[1:].flatten(0, 1)
        error = (self.head(self.encoder(now)) - self.target(then) + self.noise()).square().mean()
        return a2c.Contribution(self.weight * error, scalars={"prediction_error": error})

    def noise(self):
        return 0

    def after_step(self):
        for slow, fast in zip(self.target.parameters(), self.encoder.parameters(), strict=True):
            slow.lerp_(fast, 0.1)


class NoisyPredictor(Predictor):
    """Draws from its own generator, and from all three global ones."""

    def noise(self):
        own = torch.rand((), generator=self.generator)
        return own + torch.rand(()) + np.random.rand() + random.random()


class Levelled(Toy):
    """Pays its level, in a game of one step."""

    level = 0

    def set_level(self, level, *, more=0):
        self.level = level + more
        return self.level

    def play(self, action):
        return float(self.level), True


class Curriculum(a2c.Callback):
    def on_start(self):
        self.answers = self.envs.call("set_level", 1)

    def on_log(self, row):
        self.envs.call("set_level", row["update"], more=1)
