"""Trains on eight tasks in awkward units with no flag, and compares each agent with random play.

    python -m benchmarks.defaults [--num-frames N] [--preset NAME] [TASK ...]

It prints a table, and fails unless every agent clearly beats random play.
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

import gymnasium as gym
import numpy as np

import a2c
from benchmarks.awkward_envs import TASKS

SEEDS, GAMES = (1, 2, 3), 200
# An agent's mean gain over random play, game by game, must be this many standard errors.
CLEARLY = 5


def scores_of(name: str, agent: a2c.Agent | None) -> np.ndarray:
    """Plays the same games with every agent, so that their luck cancels. None plays at random."""
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(name), buffer_length=GAMES)
    env.action_space.seed(0)
    for game in range(GAMES):
        observation, state, ends = env.reset(seed=game)[0], None, ()
        while not any(ends):
            if agent:
                action, state = agent.predict(observation, state)
            else:
                action = env.action_space.sample()
            observation, _, *ends, _ = env.step(action)
    return np.array(env.return_queue)


def trained(name: str, seed: int, **settings: Any) -> a2c.Agent:
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
    ):
        return a2c.train(a2c.Config(env_name=name, seed=seed, log_dir=folder, **settings))


def standard_errors(gains: np.ndarray) -> float:
    """Returns how many of its standard errors the mean gain is above 0."""
    return gains.mean() / (gains.std(ddof=1) / np.sqrt(len(gains)))


def main(tasks: list[str], **settings: Any) -> int:
    print("| Task | Random play |", *(f"Seed {seed} |" for seed in SEEDS), "Least lead |")
    print("|---" * (3 + len(SEEDS)) + "|")
    failed = []
    for task in tasks:
        name = f"benchmarks.awkward_envs:{task}-v0"
        chance = scores_of(name, None)
        agents = [scores_of(name, trained(name, seed, **settings)) for seed in SEEDS]
        lead = min(standard_errors(scores - chance) for scores in agents)
        means = (f"{each.mean():,.6g} |" for each in (chance, *agents))
        print(f"| {task} |", *means, f"{lead:.0f} |", flush=True)
        if not lead > CLEARLY:
            failed.append(task)
    if failed:
        print(f"Not clearly above random play on every seed: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[task.__name__ for task in TASKS])
    parser.add_argument("--num-frames", type=int, default=200_000)
    parser.add_argument("--preset")
    sys.exit(main(**vars(parser.parse_args())))
