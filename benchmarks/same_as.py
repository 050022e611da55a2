"""Checks that this tree trains exactly as an earlier commit does.

    python -m benchmarks.same_as b67b843

Both make a short run of every preset, optimiser and add-on that commit b67b843 has. Each tensor and
number in the earlier commit's checkpoints and logs must then be in ours, bit for bit. Times are
left out. An evaluation's interval need agree to six digits only, since commit b67b843 approximated
Student's t.
"""

import argparse
import json
import math
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import ROOT, checked_out

COMMON = "--no-cuda --num-threads 1 --log-interval 2 --max-episode-length 23"
ATARI = "--env-name BreakoutNoFrameskip-v4 --num-processes 3 --num-frames 360"
MARIO = "--world 1 --stage 1 --num-processes 2 --num-frames 80"
# Commits differ in how they scale these by default. The presets above cover the normalisers.
UNSCALED = "--no-normalize-obs --no-normalize-rewards --num-frames 2400"
CARTPOLE = f"--env-name CartPole-v1 {UNSCALED}"
PENDULUM = f"--env-name Pendulum-v1 {UNSCALED}"
ENCODER = "pretrain-encoder --env-name BreakoutNoFrameskip-v4 --preset fast --num-frames 100"
RUNS = {
    "headline": "--env-name PongNoFrameskip-v4 --num-processes 16 --num-frames 800 --num-threads 2",
    "sticky-colour": f"{ATARI} --env-name ALE/Qbert-v5 --colour --frame-size 42",
    "fast": f"{ATARI} --preset fast",
    "a3c-atari": f"{ATARI} --preset a3c-atari",
    # With more environments, commit b67b843 took the first layer's patches from only one.
    "acktr": f"{ATARI} --preset acktr --network small --frame-size 42 --num-processes 1",
    "curiosity": f"{ATARI} --preset curiosity",
    "frozen-encoder": f"{ATARI} --preset fast --encoder-from encoder.pt",
    "amp": f"{ATARI} --preset fast --amp",
    "a3c-mario": f"{MARIO} --preset a3c-mario --hidden-size 32",
    "fast-mario": f"{MARIO} --preset fast --mario-emulator retro",
    "retro": "--env-name Airstriker-Genesis --preset fast --num-processes 2 --num-frames 80",
    "rmsprop-tf": f"{CARTPOLE} --optimizer rmsprop-tf --lr-schedule linear --num-stack 2",
    "adam-lstm": f"{CARTPOLE} --optimizer adam --recurrent-policy --gae-lambda 0.9",
    "soap": f"{PENDULUM} --optimizer soap",
    "kfac-lstm": f"{PENDULUM} --preset acktr --recurrent-policy",
    "curiosity-continuous": f"{PENDULUM} --curiosity --extrinsic-coef 0.5",
    "maxminusmin": f"{CARTPOLE} --rank-reg-type maxminusmin --save-sigmas",
    "maxdividemin": f"{CARTPOLE} --rank-reg-type maxdividemin",
    "masks-epsilon": f"--env-name Taxi-v4 {UNSCALED} --epsilon 0.2",
    "nested": f"--env-name Blackjack-v1 {UNSCALED} --vec-env serial",
    "evaluation": f"{CARTPOLE} --eval-interval 10 --eval-episodes 3 --save-interval 7",
}
# All commands share one process, so that torch is imported once.
RUNNER = """
import sys
sys.path.insert(0, sys.argv[1])
from a2c.cli.main import main
sys.exit(any(main(command.split()) for command in sys.argv[2:]))
"""
TIMES = {"seconds", "fps", "last"}  # `last` is a log's last line, with its times.


def train_all(tree: Path, out: Path, names: list[str]) -> None:
    """Makes the runs that `out` does not hold yet, with the code in `tree`."""
    out.mkdir(parents=True, exist_ok=True)
    names = [name for name in names if not (out / name).exists()]
    commands = [f"{COMMON} {RUNS[name]} --log-dir {name}" for name in names]
    if "frozen-encoder" in names:
        commands.insert(0, f"{ENCODER} --epochs 1 --num-threads 1 --out encoder.pt")
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, tree, *commands], cwd=out, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{tree} failed:\n{done.stderr[-3000:]}")


def outcome(run: Path) -> dict[str, Any]:
    """Returns the run's checkpoints and logs as nested dicts and lists."""
    found: dict[str, Any] = {}
    for name in ("latest.pt", "best.pt"):
        found[name] = torch.load(run / "checkpoints" / name, weights_only=True)
    for log in run.glob("*.jsonl"):
        found[log.name] = [json.loads(line) for line in log.read_text().splitlines()]
    rows = [line.split(",") for line in (run / "monitor.csv").read_text().splitlines()[1:]]
    return found | {"monitor.csv": [row[:2] + row[3:] for row in rows]}


def differences(theirs: Any, ours: Any, path: str = "") -> Iterator[str]:
    """Yields the path of each value of `theirs` that `ours` lacks or holds differently."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for key in theirs.keys() - TIMES:
            yield from differences(theirs[key], ours.get(key, "missing"), f"{path}/{key}")
    elif isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        for index, pair in enumerate(zip(theirs, ours, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif isinstance(theirs, torch.Tensor) and isinstance(ours, torch.Tensor):
        if theirs.numpy().tobytes() != ours.numpy().tobytes():
            yield path
    elif "/interval/" in path:
        if not math.isclose(theirs, ours, rel_tol=1e-6):
            yield path
    elif type(theirs) is not type(ours) or theirs != ours:
        yield path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--cache", type=Path, help="a folder that keeps the commit's runs")
    options = parser.parse_args()
    with checked_out(options.commit) as scratch:
        theirs, ours = (options.cache or scratch) / options.commit, scratch / "ours"
        train_all(scratch, theirs, options.only)
        train_all(ROOT, ours, options.only)
        found = {
            run: sorted(differences(outcome(theirs / run), outcome(ours / run)))
            for run in options.only
        }
    for run, paths in found.items():
        print(f"{run:<22}" + (f"{len(paths)} differences: {paths[:4]}" if paths else "identical"))
    return int(any(found.values()))


if __name__ == "__main__":
    sys.exit(main())
