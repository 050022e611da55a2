"""Times `predict` and evaluation beside Stable-Baselines3's, with untrained networks."""

import statistics
import tempfile
import time
from collections.abc import Callable

import numpy as np
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecFrameStack

import a2c
from benchmarks.measure import PONG, hardware
from benchmarks.peers import atari_envs
from benchmarks.simulators import quiet

ROUNDS, SECONDS = 5, 0.2
BATCHES = {"Pendulum-v1": 4096, "CartPole-v1": 4096, "Taxi-v4": 256, PONG: 64}
GAMES = {"Pendulum-v1": (1, 100), PONG: (2,)}


def seconds_of(call: Callable[[], object]) -> float:
    calls, began = 0, time.perf_counter()
    while not calls or time.perf_counter() - began < SECONDS:
        call()
        calls += 1
    return (time.perf_counter() - began) / calls


def compare(title: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    with quiet():
        rounds = [(seconds_of(ours), seconds_of(theirs)) for _ in range(ROUNDS)]
    our_ms, their_ms = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
    ratio = statistics.median(their / our for our, their in rounds)
    print(f"{title:<44} ours {our_ms:9.3f} ms, SB3 {their_ms:9.3f} ms, {ratio:.2f} times as fast")


def time_env(name: str) -> None:
    with tempfile.TemporaryDirectory() as folder, quiet():
        settings = {"num_frames": 80, "eval_episodes": 0, "device": "cpu", "log_dir": folder}
        agent = a2c.train(a2c.Config(env_name=name, **settings))
    if name == PONG:
        policy, envs = "CnnPolicy", VecFrameStack(atari_envs(name, "dummy", 1), 4)
    else:
        policy, envs = "MlpPolicy", make_vec_env(name, 1)
    model = A2C(policy, envs, device="cpu")
    batch = np.array([envs.observation_space.sample() for _ in range(BATCHES[name])])
    masks = np.ones((len(batch), 6), bool) if name == "Taxi-v4" else None
    for title, rows in {"one": 0, f"{len(batch):,}": slice(None)}.items():
        given, allowed = batch[rows], None if masks is None else masks[rows]
        compare(
            f"{name}, predict for {title}",
            lambda given=given, allowed=allowed: agent.predict(given, action_masks=allowed),
            lambda given=given: model.predict(given),
        )
    for games in GAMES.get(name, ()):
        compare(
            f"{name}, evaluate {games}",
            lambda games=games: a2c.evaluate(agent, games),
            lambda games=games: evaluate_policy(model, envs, games, deterministic=False),
        )


if __name__ == "__main__":
    print(f"{hardware()}. Medians of {ROUNDS} rounds.")
    for name in BATCHES:
        time_env(name)
