"""Shows that a killed run loses nothing, and measures what saving costs as a run grows."""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from os import getpid
from pathlib import Path
from unittest import mock

import torch

import a2c
from a2c.trainer import Trainer
from benchmarks.measure import TRAINER, hardware, memory_of, running

GAME = "ALE/Breakout-v5"  # Lives, and sticky actions.


def outcome(folder: Path) -> dict[str, object]:
    """All that a run produces, times aside."""
    rows = map(json.loads, (folder / "progress.jsonl").read_text().splitlines())
    games = (folder / "monitor.csv").read_text().splitlines()[2:]
    weights = torch.load(folder / "checkpoints" / "latest.pt", weights_only=True)["model"]
    return {
        "log rows": [row | {"seconds": None, "fps": None} for row in rows],
        "games": [game.split(",")[:2] for game in games],
        "weight tensors": [tensor.numpy().tobytes() for tensor in weights.values()],
    }


def kills(scratch: Path, count: int) -> None:
    def command(name: str, frames: int) -> list[str]:
        flags = f"--env-name {GAME} --no-cuda --save-interval 3 --log-interval 2 --auto-resume"
        return [*TRAINER, *flags.split(), f"--num-frames={frames}", f"--log-dir={scratch / name}"]

    moments, drafts = random.Random(0), 0
    for _ in range(count):
        with running(command("killed", 10**9)) as process:
            # A fifth of the kills fall in the start-up, and the others in training.
            if moments.random() > 0.2:
                process.stdout.readline()
                time.sleep(moments.uniform(0, 1))
            else:
                time.sleep(moments.uniform(0, 3))
            if process.poll() is not None:
                raise SystemExit("the run ended by itself")
            process.kill()
            process.wait()
        drafts += any(scratch.glob("killed/checkpoints/*.partial"))
    frames = outcome(scratch / "killed")["log rows"][-1]["frames"] + 800
    for name in ("killed", "unbroken"):
        subprocess.run(command(name, frames), check=True, capture_output=True)
    killed, unbroken = outcome(scratch / "killed"), outcome(scratch / "unbroken")
    print(f"{count} kills over {frames:,} steps of {GAME}; {drafts} left a half-written save.")
    for name, items in unbroken.items():
        print(f"  {len(items)} {name}: {'equal' if killed[name] == items else 'DIFFERENT'}")
    if killed != unbroken:
        raise SystemExit(1)


def saving(scratch: Path, updates: int) -> None:
    """Saves far more often than the default, for many timings, and scales the share to it."""
    interval, default = updates // 100, a2c.Config().save_interval
    saves: list[tuple[float, float, float]] = []
    real_save = Trainer._save

    def timed_save(trainer: Trainer, score: float | None = None) -> None:
        began = time.perf_counter()
        real_save(trainer, score)
        saves.append((began, time.perf_counter(), memory_of(getpid())))

    settings = {"env_name": GAME, "num_frames": updates * 80, "save_interval": interval}
    with mock.patch.object(Trainer, "_save", timed_save), redirect_stdout(StringIO()):
        a2c.train(a2c.Config(log_dir=scratch / "saving", no_cuda=True, **settings))
    for name, part in (("first", saves[1:11]), ("last", saves[91:101])):
        seconds = statistics.median(ended - began for began, ended, _ in part)
        memory = statistics.median(memory for *_, memory in part)
        print(f"  {name} tenth: a save takes {1000 * seconds:.0f} ms; memory {memory:.0f} MB")
    durations = [ended - began for began, ended, _ in saves]
    per_update = (saves[-1][1] - saves[0][0] - sum(durations)) / updates
    share = statistics.mean(durations) / (default * per_update)
    print(f"  one save in {default} updates of {1000 * per_update:.0f} ms: {share:.2%} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="0 skips this part")
    parser.add_argument("--updates", type=int, default=2000, help="of the timed run; 0 skips it")
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        if options.kills:
            kills(Path(scratch), options.kills)
        if options.updates:
            print(f"Saving over {options.updates:,} updates of {GAME}:")
            saving(Path(scratch), options.updates)


if __name__ == "__main__":
    main()
