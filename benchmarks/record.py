"""Trains with the flags that follow NAME, and keeps a record of the run in results/records.jsonl.

The run itself goes to results/runs/NAME. If it is stopped, the same command continues it.
"""

import argparse
import json
import re
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
from filelock import FileLock

from a2c.runtime.process import SIGNALLED, StopRequest
from benchmarks.measure import ROOT, TRAINER, counts_in, hardware, memory_of

RESULTS = ROOT / "results"
RECORDS = RESULTS / "records.jsonl"
CURVE_POINTS = 100
KEPT_STATISTICS = ("mean", "cut_off", "mean_distance", "flag_rate", "mean_stages_cleared")


def rows_of(log: Path) -> list[dict]:
    return [json.loads(line) for line in log.read_text("utf-8").splitlines()]


def records(prefix: str = "") -> dict[str, dict]:
    """Returns the records whose names start with `prefix`, by name."""
    return {row["name"]: row for row in rows_of(RECORDS) if row["name"].startswith(prefix)}


def keep(record: dict) -> None:
    """Adds a record, in place of any with the same name."""
    with FileLock(RESULTS / "runs" / "records.lock"):  # Several runs may end at once.
        rows = records() | {record["name"]: record}
        lines = [json.dumps(rows[name], separators=(",", ":")) + "\n" for name in sorted(rows)]
        RECORDS.write_text("".join(lines), "utf-8")


def train(flags: list[str], run: Path, launch: dict) -> bool:
    """Returns whether the run reached its goal. `launch` is logged if it makes any progress."""
    command = [*TRAINER, *flags, "--auto-resume", "--log-dir", run]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    is_finished, peak = False, 0.0
    with (
        subprocess.Popen(command, cwd=ROOT, **pipes) as trainer,
        StopRequest(),  # Ctrl-C reaches the trainer too, and we wait while it saves.
    ):
        for line in trainer.stdout:
            print(line, end="", flush=True)
            is_finished |= bool(re.match("Reached --|The run in .* has reached its --", line))
            if counts_in(line)[0]:
                with suppress(psutil.Error):
                    peak = max(peak, memory_of(trainer.pid))
    if peak:
        with (run / "launches.jsonl").open("a") as file:
            print(json.dumps(launch | {"memory_mb": round(peak)}), file=file)
    if 0 < trainer.returncode < SIGNALLED:
        raise SystemExit(trainer.returncode)
    return is_finished


def curve_of(rows: list[dict]) -> dict[str, list]:
    """Returns the mean score of the last training games, at the end of equal spans of steps."""
    by_span = {(row["frames"] - 1) * CURVE_POINTS // rows[-1]["frames"]: row for row in rows}
    scored = [row for row in by_span.values() if row["mean_score"] is not None]
    return {
        "steps": [row["frames"] for row in scored],
        "scores": [round(row["mean_score"], 2) for row in scored],
    }


def summary_of(evaluation: dict) -> dict:
    """Returns what a record keeps of the output of `eval --json`."""
    summary = {name: round(evaluation[name], 3) for name in KEPT_STATISTICS if name in evaluation}
    return summary | {key: [round(x, 2) for x in evaluation[key]] for key in ("interval", "scores")}


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), cwd=ROOT, text=True).strip()


def current_commit() -> str:
    """Returns the commit, marked as dirty if a tracked file outside results/ has changed."""
    changes = output_of("git", "diff", "HEAD", "--name-only", "--", ":!results")
    return output_of("git", "describe", "--always") + ("-dirty" if changes else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", action="store_true", help="other work runs, so times mislead")
    parser.add_argument("--agent", type=Path, metavar="FILE", help="export the agent too")
    parser.add_argument("--also", metavar="FLAGS", help="evaluate again, with these flags of eval")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    run = RESULTS / "runs" / options.name
    machine = hardware() + (", shared with other work" if options.shared else "")
    if not train(options.flags, run, {"commit": current_commit(), "hardware": machine}):
        return

    launches, rows = rows_of(run / "launches.jsonl"), rows_of(run / "progress.jsonl")
    scoring = [*TRAINER, "eval", run, "--json", "--episodes", 30]
    evaluation = json.loads(output_of(*scoring))
    record = {
        "name": options.name,
        "command": shlex.join(["python", "run_a2c.py", *options.flags]),
        "commits": list(dict.fromkeys(launch["commit"] for launch in launches)),
        "hardware": launches[-1]["hardware"],
        "env_name": evaluation["env_name"],
        "steps": rows[-1]["frames"],
        "seconds": round(rows[-1]["seconds"]),
        "memory_mb": max(launch["memory_mb"] for launch in launches),
        "evaluation": summary_of(evaluation),
    }
    if options.also:
        again = json.loads(output_of(*scoring, *shlex.split(options.also)))
        record["also"] = {"flags": options.also} | summary_of(again)
    keep(record | {"curve": curve_of(rows)})
    if options.agent:
        output_of(*TRAINER, "export", run, "--out", options.agent.resolve())


if __name__ == "__main__":
    main()
