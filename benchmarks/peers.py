"""Trains with Stable-Baselines3 or sbx, at our default settings and with our log line.

The LSTM and masks need `pip install sb3-contrib`, and sbx needs `pip install sbx-rl`.
"""

import argparse
import statistics
import sys
from functools import partial
from importlib import import_module
from typing import Any

# SB3 would import the old `gym` that the Mario extra brings, which is no cost of its own.
sys.modules["gym"] = None

import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecFrameStack

NUM_ENVS, SCORE_WINDOW = 16, 10
LOG_INTERVALS = {"a2c": 10, "sac": 100, "sbx-sac": 100}  # In updates. PPO logs each.
PPO_FOR_ATARI = {"n_steps": 128, "n_epochs": 4, "batch_size": 256, "clip_range": 0.1}
PPO_FOR_ATARI |= {"learning_rate": 2.5e-4, "ent_coef": 0.01}
ONE_LSTM = {"lstm_hidden_size": 64, "shared_lstm": True, "enable_critic_lstm": False}
# The module and the class of each algorithm, with the settings in which its defaults are not ours.
ALGORITHMS = {
    "a2c": ("stable_baselines3", "A2C", {"ent_coef": 0.01}),
    "ppo": ("stable_baselines3", "PPO", {}),
    "sbx": ("sbx", "PPO", {}),
    "sac": ("stable_baselines3", "SAC", {}),
    "sbx-sac": ("sbx", "SAC", {}),
    "masks": ("sb3_contrib", "MaskablePPO", {}),
    "lstm": ("sb3_contrib", "RecurrentPPO", {"batch_size": 256}),
}
BACK_ENDS = {"subproc": SubprocVecEnv, "dummy": DummyVecEnv}
BACK_ENDS["fork"] = partial(SubprocVecEnv, start_method="fork")


class LogLine(BaseCallback):
    def __init__(self, interval: int) -> None:
        super().__init__()
        self._interval = interval

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        updates = self.model.num_timesteps // (self.model.n_envs * self.model.n_steps)
        if updates == 1 or (updates and updates % self._interval == 0):
            scores = [game["r"] for game in self.model.ep_info_buffer][-SCORE_WINDOW:]
            score = f" mean score {statistics.fmean(scores):.1f}" if scores else ""
            print(f"Updates {updates}, num frames {self.model.num_timesteps},{score}", flush=True)


class TaxiMasks(gym.Wrapper):
    def action_masks(self) -> Any:
        return self.unwrapped.action_mask(self.unwrapped.s)


def atari_envs(name: str, back_end: str, count: int = NUM_ENVS) -> VecEnv:
    return make_atari_env(f"ale_py:{name}", count, seed=1, vec_env_cls=BACK_ENDS[back_end])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("env")
    parser.add_argument("algo", choices=ALGORITHMS)
    parser.add_argument("back_end", choices=BACK_ENDS)
    parser.add_argument("count", type=int)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--width", type=int, default=64, help="of the two hidden layers")
    options = parser.parse_args()
    module, name, settings = ALGORITHMS[options.algo]
    if "NoFrameskip" in options.env:
        envs = VecFrameStack(atari_envs(options.env, options.back_end, options.count), 4)
        policy, settings = "CnnPolicy", PPO_FOR_ATARI if options.algo == "ppo" else settings
    elif name == "SAC":  # It keeps its own defaults, and its one environment.
        envs, policy = make_vec_env(options.env), "MlpPolicy"
    else:
        if options.width <= 64:
            torch.set_num_threads(1)  # It is faster so, though that is not its default.
        wrapper = TaxiMasks if options.algo == "masks" else None
        back_end = BACK_ENDS[options.back_end]
        envs = make_vec_env(options.env, options.count, vec_env_cls=back_end, wrapper_class=wrapper)
        is_nested = isinstance(envs.observation_space, gym.spaces.Dict)
        policy = "MultiInputPolicy" if is_nested else "MlpPolicy"
        network = {"net_arch": [options.width] * 2}
        if options.algo == "lstm":
            policy, network = "MlpLstmPolicy", network | ONE_LSTM
        elif options.algo != "a2c":  # We keep the number of minibatches, and not their size.
            settings = {"batch_size": 64 * options.count}
        settings = settings | {"policy_kwargs": network}
    algorithm = getattr(import_module(module), name)
    model = algorithm(policy, envs, seed=1, device=options.device, **settings)
    model.learn(10**9, callback=LogLine(LOG_INTERVALS.get(options.algo, 1)))


if __name__ == "__main__":
    main()
