"""A problem of your own, from its environment and a heuristic to an agent that beats it."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict

import a2c


class Boiler(gym.Env):
    """Keeps a tank of water hot for two days, while the price of electricity changes."""

    observation_space = Dict(celsius=Box(10, 95), price=Box(0, 1), clock=Box(-1, 1, (2,)))
    action_space = Box(0, 6)  # The heater's kilowatts for the next hour.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.celsius = 0, self.np_random.uniform(50, 70)
        return self.observe(), {}

    def observe(self):
        angle = 2 * np.pi * self.hour / 24
        self.price = 0.3 + 0.2 * np.sin(angle) + self.np_random.uniform(-0.05, 0.05)
        return {
            "celsius": np.float32([self.celsius]),
            "price": np.float32([self.price]),
            "clock": np.float32([np.sin(angle), np.cos(angle)]),
        }

    def step(self, action):
        kilowatts, cooling = float(action[0]), self.np_random.uniform(1, 5)
        self.celsius = np.clip(self.celsius + 2 * kilowatts - cooling, 10, 95)
        cost = self.price * kilowatts + 0.2 * max(50 - self.celsius, 0)
        self.hour += 1
        return self.observe(), -cost, False, self.hour == 48, {}


def thermostat(observation):
    return np.clip((60 - observation["celsius"]) / 2, 0, 6)


gym.register("Boiler-v0", Boiler)

if __name__ == "__main__":
    baseline = a2c.evaluate(thermostat, 30, env=Boiler)["mean"]
    agent = a2c.train(a2c.Config(preset="turbo", num_frames=40_000), Boiler)
    score = a2c.evaluate(agent, 30, deterministic=True)["mean"]
    print(f"The thermostat scores {baseline:.1f}, and the agent {score:.1f}")
    a2c.export(agent, "boiler.onnx")
