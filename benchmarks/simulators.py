"""Times our PPO beside rsl_rl's, on a simulator of 4,096 environments.

It needs `pip install rsl-rl-lib`.
"""

import argparse
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, VectorEnv

import a2c
from benchmarks.measure import hardware

NUM_ENVS, EPISODE = 4096, 30
WARM_UP = 1  # Updates.
# The numbers in an observation and in an action, and the width and depth of each tanh tower.
SIZES = {"small": (2, 2, 64, 2), "robot": (48, 12, 128, 3)}
# These are usual with Isaac Lab.
STEPS, EPOCHS, MINIBATCHES = 24, 5, 4
SHARED = {"clip_param": 0.2, "gamma": 0.99, "value_loss_coef": 1.0, "entropy_coef": 0.005}
SHARED |= {"max_grad_norm": 1.0}
LR, LAMBDA = 1e-3, 0.95


class Points(VectorEnv):
    """Points are steered to 0 at almost no cost, so nearly all the time is the trainer's."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, observations: int, actions: int) -> None:
        self.num_envs, self.device, self.num_actions = NUM_ENVS, "cpu", actions
        self.single_observation_space = Box(-np.inf, np.inf, (observations,))
        self.single_action_space = Box(-1, 1, (actions,))
        self.reset()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[torch.Tensor, dict]:
        self.places = torch.empty(NUM_ENVS, *self.single_observation_space.shape).uniform_(-1, 1)
        self.age = 0
        return self.places, {}

    def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
        self.places, self.age = self.places.clone(), self.age + 1
        steered = self.places[:, : self.num_actions].add_(actions.clamp(-1, 1), alpha=0.1)
        over, info = torch.full((NUM_ENVS,), self.age == EPISODE), {}
        if self.age == EPISODE:
            info = {"final_obs": self.places}
            self.reset()
        return self.places, -steered.square().mean(1), torch.zeros_like(over), over, info


def train_ours(size: str, updates: int, on_update: Callable[[], None], **settings: Any) -> float:
    """Returns the last mean score. `on_update` is called at each log row."""
    observations, actions, width, depth = SIZES[size]
    env, scores = Points(observations, actions), []

    def on_log(row: dict[str, Any]) -> None:
        scores.append(row["mean_score"])
        on_update()

    settings |= {"hidden_size": width, "hidden_layers": depth, "device": "cpu"}
    frames = updates * NUM_ENVS * a2c.resolve(a2c.Config(**settings), env).num_steps
    with tempfile.TemporaryDirectory() as folder, quiet():
        a2c.train(a2c.Config(log_dir=folder, num_frames=frames, **settings), env, callback=on_log)
    return scores[-1]


def equal_settings(threads: int) -> dict[str, Any]:
    """rsl_rl normalizes observations and advantages, and has no normalizer of rewards."""
    return SHARED | {
        "algo": "ppo",
        "num_steps": STEPS,
        "ppo_epoch": EPOCHS,
        "num_mini_batch": MINIBATCHES,
        "lr": LR,
        "gae_lambda": LAMBDA,
        "normalizer": "classic",
        "normalize_rewards": False,
        "num_threads": threads,
        "eps": 1e-8,
        "compile": True,
    }


def train_rsl_rl(size: str, updates: int, on_update: Callable[[], None], threads: int) -> float:
    """Does what `train_ours` does at `equal_settings`, with rsl_rl's runner and its log."""
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    observations, actions, width, depth = SIZES[size]

    class ForRslRl(Points):
        cfg: ClassVar[dict[str, Any]] = {}

        def get_observations(self) -> TensorDict:
            return TensorDict({"policy": self.places}, batch_size=[NUM_ENVS])

        def step(self, actions: torch.Tensor) -> tuple[Any, ...]:
            _, rewards, _, over, _ = super().step(actions)
            self.score = rewards + (self.score if self.age != 1 else 0)
            if not self.age:
                self.mean_score = self.score[-100:].mean().item()
            return self.get_observations(), rewards, over, {"time_outs": over}

    tower = {"class_name": "MLPModel", "hidden_dims": [width] * depth, "activation": "tanh"}
    tower |= {"obs_normalization": True}
    gaussian = {"class_name": "GaussianDistribution", "std_type": "log"}
    algorithm = SHARED | {
        "class_name": "PPO",
        "num_learning_epochs": EPOCHS,
        "num_mini_batches": MINIBATCHES,
        "learning_rate": LR,
        "lam": LAMBDA,
        "schedule": "fixed",
        "use_clipped_value_loss": False,
        "normalize_advantage_per_mini_batch": True,
    }
    config = {
        "num_steps_per_env": STEPS,
        "save_interval": 100,
        "algorithm": algorithm,
        "actor": tower | {"distribution_cfg": gaussian},
        "critic": dict(tower),
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
    }
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as folder, quiet():
        runner = OnPolicyRunner(env := ForRslRl(observations, actions), config, folder)
        runner.logger.git_status_repos.clear()
        runner.iteration_callbacks.append(lambda *_: on_update())
        runner.learn(updates)
    return env.mean_score


@contextmanager
def quiet() -> Iterator[None]:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def compare(size: str, options: argparse.Namespace, threads: int) -> str:
    """The two take turns at going first."""
    trainers = {
        "ours": lambda *args: train_ours(*args, **equal_settings(threads)),
        "rsl_rl": lambda *args: train_rsl_rl(*args, threads),
    }
    rates: dict[str, list[float]] = {name: [] for name in trainers}
    scores = {}
    for number in range(options.rounds):
        for name in sorted(trainers, reverse=number % 2 == 1):
            marks: list[float] = []
            updates = WARM_UP + options.updates
            scores[name] = trainers[name](
                size, updates, lambda m=marks: m.append(time.perf_counter())
            )
            rates[name].append(
                options.updates * STEPS * NUM_ENVS / (marks[-1] - marks[WARM_UP - 1])
            )
    ratios = [ours / theirs for ours, theirs in zip(*rates.values(), strict=True)]
    cells = [
        f"{name} {statistics.median(each):,.0f} steps/s (score {scores[name]:.1f})"
        for name, each in rates.items()
    ]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return f"{', '.join(cells)}, ours / it {statistics.median(ratios):.2f} ({spread})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=5, help="of PPO, that each round times")
    options = parser.parse_args()
    if not find_spec("rsl_rl"):
        parser.error("rsl-rl-lib is not installed.")
    print(f"{hardware()}. Medians of {options.rounds} rounds, with {NUM_ENVS:,} environments.")
    for threads in options.threads:
        for size in options.sizes:
            line = compare(size, options, threads)
            print(f"rsl_rl {version('rsl-rl-lib')}, {size}, threads {threads}: {line}", flush=True)


if __name__ == "__main__":
    main()
