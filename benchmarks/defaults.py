"""Trains on eight tasks in awkward units with no flag, and compares each agent with random play.

    python -m benchmarks.defaults [--num-frames N] [TASK ...]

It prints a table, and fails unless every agent clearly beats random play.
"""

import argparse
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import gymnasium as gym
import numpy as np

import a2c
from benchmarks.awkward_envs import TASKS

SEEDS, GAMES = (1, 2, 3), 200
# An agent's mean must be this many standard errors of the difference above random play's.
CLEARLY = 5


def random_scores(name: str) -> list[float]:
    """Plays actions that are drawn uniformly from the action space."""
    env = gym.wrappers.RecordEpisodeStatistics(gym.make(name), buffer_length=GAMES)
    env.action_space.seed(0)
    for game in range(GAMES):
        env.reset(seed=game)
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    return list(env.return_queue)


def agent_scores(name: str, seed: int, steps: int) -> list[float]:
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()),
    ):
        agent = a2c.train(a2c.Config(env_name=name, seed=seed, num_frames=steps, log_dir=folder))
        return a2c.evaluate(agent, GAMES)["scores"]


def clearly_beats(scores: list[float], others: list[float]) -> bool:
    error = np.sqrt((np.var(scores, ddof=1) + np.var(others, ddof=1)) / GAMES)
    return np.mean(scores) - np.mean(others) > CLEARLY * error


def main(tasks: list[str], steps: int) -> int:
    print("| Task | Random play |", *(f"Seed {seed} |" for seed in SEEDS))
    print("|---" * (2 + len(SEEDS)) + "|")
    failed = []
    for task in tasks:
        name = f"benchmarks.awkward_envs:{task}-v0"
        chance, agents = random_scores(name), [agent_scores(name, seed, steps) for seed in SEEDS]
        print(f"| {task} |", *(f"{np.mean(each):,.6g} |" for each in (chance, *agents)), flush=True)
        if not all(clearly_beats(scores, chance) for scores in agents):
            failed.append(task)
    if failed:
        print(f"Not clearly above random play on every seed: {', '.join(failed)}")
    return int(bool(failed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[task.__name__ for task in TASKS])
    parser.add_argument("--num-frames", type=int, default=200_000)
    arguments = parser.parse_args()
    sys.exit(main(arguments.tasks, arguments.num_frames))
