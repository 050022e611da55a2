"""Records you playing MountainCar, and then trains an agent that starts from your games.

    pip install ".[minari,video]" "minari[create]"
    python examples/learn_from_keyboard.py

Rock the car up to the flag with the left and right arrows, a few times. Then press Escape.
"""

import gymnasium as gym
import minari
import pygame
from gymnasium.utils.play import play

import a2c

ENV_NAME, DATASET = "MountainCar-v0", "mountain-car/keyboard-v0"
ACTIONS, NO_PUSH = {(pygame.K_LEFT,): 0, (pygame.K_RIGHT,): 2}, 1


def record(**options):
    """Adds the games that you play to the data set. `options` are for Gymnasium's `play`."""
    env = minari.DataCollector(gym.make(ENV_NAME, render_mode="rgb_array"))
    play(env, keys_to_action=ACTIONS, noop=NO_PUSH, **options)
    if DATASET in minari.list_local_datasets():
        env.add_to_dataset(minari.load_dataset(DATASET))
    else:
        env.create_dataset(DATASET, algorithm_name="keyboard")
    env.close()


def train(**settings):
    return a2c.train(a2c.Config(env_name=ENV_NAME, demonstrations=DATASET, **settings))


if __name__ == "__main__":
    record()
    a2c.play(train(preset="turbo", num_frames=100_000))
