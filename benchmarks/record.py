"""Trains with the flags that follow NAME, and keeps the evidence in results/NAME.

The run itself goes to results/runs/NAME, and continues from there if it was stopped.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from math import ceil
from pathlib import Path

import psutil

from benchmarks.measure import ROOT, TRAINER, hardware, memory_of

KEPT_ROWS = 150
KEPT_METRICS = {
    *("update", "frames", "seconds", "episodes", "mean_score", "entropy"),
    *("mean_distance", "flag_rate", "sigmas", "pss_mb", "rss_mb"),
}
UPDATES_BETWEEN_MEMORY_SAMPLES = 500


def thinned(progress: Path) -> list[dict]:
    rows = [json.loads(line) for line in progress.read_text().splitlines()]
    return [
        {k: round(v, 3) if isinstance(v, float) else v for k, v in row.items() if k in KEPT_METRICS}
        for row in rows[:: -ceil(len(rows) / KEPT_ROWS)][::-1]
    ]


def train(flags: list[str], run: Path) -> None:
    """Passes the log lines on, and notes the memory in use at some of them."""
    command = [*TRAINER, *flags, "--auto-resume", "--log-dir", run]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as trainer:
        for line in trainer.stdout:
            print(line, end="", flush=True)
            updates, frames = map(int, re.findall(r"\d+", line)[:2])
            if updates % UPDATES_BETWEEN_MEMORY_SAMPLES == 0:
                with suppress(psutil.Error), (run / "memory.jsonl").open("a") as file:
                    used = {f"{k}_mb": round(memory_of(trainer.pid, k)) for k in ("pss", "rss")}
                    print(json.dumps({"frames": frames} | used), file=file)
    if trainer.returncode:
        raise SystemExit(trainer.returncode)


def write_rows(path: Path, rows: list[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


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
    train(options.flags, run)
    rows = thinned(run / "progress.jsonl")
    facts["last_row"] = {name: value for name, value in rows[-1].items() if name != "sigmas"}
    if options.games:
        scoring = output_of(*TRAINER, "eval", run, "--json", "--episodes", options.games)
        facts["evaluation"] = json.loads(scoring)

    kept.mkdir(parents=True, exist_ok=True)
    shutil.copy(run / "config.json", kept)
    write_rows(kept / "progress.jsonl", rows)
    if (run / "memory.jsonl").exists():
        write_rows(kept / "memory.jsonl", thinned(run / "memory.jsonl"))
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in facts.items()]
    (kept / "result.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
