"""Shows whether a change to the code changes any run.

It trains a short run of every preset and kind of environment, and records its settings, with
checksums of its weights and its logs. Record before the change, and check after it:

    python -m benchmarks.same_runs record before.json
    python -m benchmarks.same_runs check before.json

Rounding differs between processors, so do both on one machine. It takes about a minute.
"""

import argparse
import contextlib
import hashlib
import io
import json
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import a2c
from tests import simulators
from tests.running import games, rows, saved

TOY, OWN = "tests.toy_envs:", "tests.own_parts:"
PONG = {"env_name": "ALE/Pong-v5", "max_episode_length": 30, "eval_episodes": 2}
MARIO = {"world": 1, "stage": 1, "max_episode_length": 30, "eval_episodes": 2}
CARTPOLE = {"env_name": "CartPole-v1", "num_frames": 4096}
PENDULUM = {"env_name": "Pendulum-v1", "num_frames": 4096, "max_episode_length": 50}
IMAGES = {"env_name": TOY + "BrightSide-v0"}
FEW = {"num_processes": 2}

RUNS = {
    "atari": PONG,
    "atari, ram": PONG | {"obs_type": "ram", "preset": "fast"},
    "atari, lives": {"env_name": "BreakoutNoFrameskip-v4", "preset": "fast", "num_frames": 4000},
    "atari, protocol": PONG | FEW | {"protocol": "machado"},
    "atari, ppo": PONG | {"algo": "ppo", "num_frames": 1024},
    **{f"atari, {name}": PONG | {"preset": name} for name in ("fast", "turbo", "a3c-atari")},
    "atari, acktr": PONG | {"algo": "acktr", "network": "small", "frame_size": 42},
    "atari, curiosity": PONG | {"preset": "curiosity"},
    "atari, v-trace": PONG | {"preset": "turbo", "replay_method": "v-trace"},
    "mario": MARIO | FEW | {"num_frames": 100},
    "mario, a3c": MARIO | FEW | {"preset": "a3c-mario", "num_frames": 100},
    "mario, fast": MARIO | {"preset": "fast", "mario_emulator": "retro"},
    "mario, turbo": {"world": 1, "stage": 1, "preset": "turbo", "num_frames": 2000},
    "mario, noise": MARIO | {"preset": "turbo", "sticky_actions": 0.25, "noop_max": 30},
    "mario, stages": {"stages": "1-1,2-1", "preset": "turbo", "max_episode_length": 30},
    "mario, whole game": {"env_name": "SuperMarioBros-v0", "preset": "turbo", "num_frames": 1500},
    "retro": FEW | {"env_name": "Airstriker-Genesis", "preset": "fast", "num_frames": 200},
    "vector": CARTPOLE | {"eval_interval": 20, "eval_episodes": 3},
    "vector, workers": CARTPOLE | {"num_workers": 2, "overlap": True},
    "vector, target": CARTPOLE | {"target_score": 25, "score_window": 10},
    "vector, ppo": CARTPOLE | {"algo": "ppo"},
    "vector, ppo, lstm": CARTPOLE | {"algo": "ppo", "recurrent_policy": True, "num_frames": 1024},
    "vector, turbo": CARTPOLE | {"preset": "turbo", "num_frames": 1024},
    "vector, rank": CARTPOLE | {"rank_reg_type": "maxdividemin"},
    "vector, own parts": CARTPOLE | {"network": OWN + "Plain", "objective": OWN + "Predictor"},
    "continuous": PENDULUM,
    "continuous, ppo": PENDULUM | {"algo": "ppo"},
    "continuous, turbo": PENDULUM | {"preset": "turbo", "num_frames": 1024},
    "continuous, wrappers": PENDULUM
    | {"env_wrapper": [f"gymnasium.wrappers:Normalize{x}" for x in ("Observation", "Reward")]},
    "image": IMAGES,
    "image, turbo": IMAGES | {"preset": "turbo"},
    "dict": {"env_name": TOY + "Nested-v0"},
    "masks": {"env_name": "Taxi-v4", "max_episode_length": 20},
    "mixed actions": {"env_name": "tests.action_envs:Crane-v0"},
    "global generators": {"env_name": TOY + "GloballyRandom-v0"},
    "archive": {"env_name": TOY + "Tightrope-v0", "frontier_steps": 10, "self_imitation_coef": 1},
}


def gymnasium_vector(mode):
    return gym.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": mode})


ENVS = {
    "function": lambda: lambda: gym.make("CartPole-v1"),
    **{f"gymnasium, {m.name}": lambda m=m: gymnasium_vector(m) for m in gym.vector.AutoresetMode},
    "sb3": lambda: VecNormalize(make_vec_env("CartPole-v1", 4)),
    "isaac lab": lambda: simulators.IsaacLike(),
    "maniskill": lambda: simulators.ManiSkillLike(),
}


def checksum(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def outcome(settings, env=None):
    """Trains one run, and returns what must not change."""
    quick = {"num_frames": 640, "num_threads": 1, "no_cuda": True, "log_interval": 2}
    with tempfile.TemporaryDirectory() as name, contextlib.redirect_stdout(io.StringIO()):
        folder = Path(name)
        with contextlib.redirect_stderr(io.StringIO()):
            a2c.train(a2c.Config(log_dir=folder, **quick | settings), env)
        weights = [tensor.numpy().tobytes() for tensor in saved(folder)["model"].values()]
        logs = [row for log in sorted(folder.glob("*.jsonl")) for row in rows(folder, log.name)]
        result = folder / "result.json"
        return json.loads((folder / "config.json").read_text()) | {
            "(weights)": checksum(*sorted(weights)),
            "(logs)": checksum(*(sorted((row | {"seconds": 0, "fps": 0}).items()) for row in logs)),
            "(games)": checksum(games(folder)),
            "(result)": json.loads(result.read_text())["scores"] if result.exists() else None,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("record", "check"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", default="", help="only the runs with this text in their names")
    arguments = parser.parse_args()
    before = json.loads(arguments.file.read_text()) if arguments.action == "check" else {}
    now, has_changed = {}, False
    for name in (name for name in [*RUNS, *ENVS] if arguments.only in name):
        now[name] = outcome(RUNS[name]) if name in RUNS else outcome({}, ENVS[name]())
        then = before.get(name, now[name])
        keys = sorted(key for key in then | now[name] if then.get(key) != now[name].get(key))
        changes = [f"{key}: {then.get(key)} -> {now[name].get(key)}" for key in keys]
        print(name, *changes, sep="\n    ", flush=True)
        has_changed |= bool(changes)
    if arguments.action == "record":
        arguments.file.write_text(json.dumps(now, indent=1))
    sys.exit(has_changed)


if __name__ == "__main__":
    main()
