"""Trains with the flags that follow NAME, and keeps the evidence in results/NAME.

The run itself goes to results/runs/NAME, and continues from there if it was stopped.
"""

import argparse
import json
import shlex
import shutil
import subprocess
from math import ceil
from pathlib import Path

from benchmarks.measure import ROOT, TRAINER, hardware

KEPT_ROWS = 150
KEPT_METRICS = {
    *("update", "frames", "seconds", "episodes", "mean_score", "entropy"),
    *("mean_distance", "flag_rate", "sigmas"),
}


def thinned(progress: Path) -> list[dict]:
    rows = [json.loads(line) for line in progress.read_text().splitlines()]
    return [
        {k: round(v, 3) if isinstance(v, float) else v for k, v in row.items() if k in KEPT_METRICS}
        for row in rows[:: -ceil(len(rows) / KEPT_ROWS)][::-1]
    ]


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), cwd=ROOT, text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, default=30, help="to evaluate on; 0 skips that")
    parser.add_argument("--shared", action="store_true", help="other work runs, so times mislead")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    run, kept = ROOT / "results" / "runs" / options.name, ROOT / "results" / options.name
    facts: dict[str, object] = {
        "command": shlex.join(["python", "run_a2c.py", *options.flags]),
        "commit": output_of("git", "describe", "--always", "--dirty"),
        "hardware": hardware() + ", shared with other work" * options.shared,
    }
    training = [*TRAINER, *options.flags, "--auto-resume", "--log-dir", run]
    subprocess.run(training, cwd=ROOT, check=True)
    rows = thinned(run / "progress.jsonl")
    facts["last_row"] = {name: value for name, value in rows[-1].items() if name != "sigmas"}
    if options.games:
        scoring = output_of(*TRAINER, "eval", run, "--json", "--episodes", options.games)
        facts["evaluation"] = json.loads(scoring)

    kept.mkdir(parents=True, exist_ok=True)
    shutil.copy(run / "config.json", kept)
    (kept / "progress.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in facts.items()]
    (kept / "result.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
