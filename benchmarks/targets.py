"""Checks that a run which stops at its target hands over an agent that meets it.

    python -m benchmarks.targets
    python -m benchmarks.targets --no-normalize-obs --no-normalize-rewards

CartPole's policy often collapses at this learning rate. Each seed's agent is scored on 100 fresh
games, and none may fall under 75% of the target. Any arguments are further training flags.
"""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import a2c
from a2c.cli.main import main as command

TARGET, SEEDS, GAMES = 300, range(1, 11), 100
FLAGS = f"--env-name CartPole-v1 --lr 3e-3 --target-score {TARGET} --score-window 20"


def main() -> int:
    print("| Seed | Steps | Checks | Reported | On fresh games |\n|---|---|---|---|---|")
    scores = []
    for seed in SEEDS:
        with TemporaryDirectory() as run:
            words = [*FLAGS.split(), "--num-threads=1", f"--seed={seed}", f"--log-dir={run}"]
            with redirect_stdout(io.StringIO()), redirect_stderr(said := io.StringIO()):
                status = command([*words, *sys.argv[1:]])
            if status:
                raise SystemExit(said.getvalue())
            result = json.loads(Path(run, "result.json").read_text())
            scores.append(a2c.evaluate(run, GAMES, seed=1000 + seed)["mean"])
        checks, steps = said.getvalue().count("Check at update"), result["run_frames"]
        row = f"| {seed} | {steps:,} | {checks} | {result['mean']:.0f} | {scores[-1]:.0f} |"
        print(row, flush=True)
    print(f"The lowest score is {min(scores) / TARGET:.0%} of the target.")
    return int(min(scores) < 0.75 * TARGET)


if __name__ == "__main__":
    sys.exit(main())
