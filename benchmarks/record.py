"""Trains with the flags that follow NAME, and keeps the evidence in results/NAME.

The run itself goes to results/runs/NAME, and continues from there if it was stopped. After Ctrl-C
or --max-time, its checkpoint is kept with the evidence, so that the command goes on in any clone.
"""

import argparse
import json
import re
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from a2c.runtime.process import SIGNALLED, StopRequest
from benchmarks.measure import ROOT, TRAINER, counts_in, hardware, memory_of

KEPT_ROWS = 150
KEPT_METRICS = {
    *("update", "frames", "seconds", "episodes", "mean_score", "entropy"),
    *("mean_distance", "flag_rate", "mean_stages_cleared", "sigmas", "pss_mb", "rss_mb"),
}
UPDATES_BETWEEN_MEMORY_SAMPLES = 500


def train(flags: list[str], run: Path, leg: dict) -> bool:
    """Whether the run reached its goal. If it makes any progress, `leg` joins its legs."""
    command = [*TRAINER, *flags, "--auto-resume", "--log-dir", run]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    has_begun = is_finished = False
    with (
        subprocess.Popen(command, cwd=ROOT, **pipes) as trainer,
        StopRequest(),  # Ctrl-C reaches the trainer too, and we wait while it saves.
    ):
        for line in trainer.stdout:
            print(line, end="", flush=True)
            is_finished |= bool(re.match("Reached --|The run in .* has reached its --", line))
            updates, frames = counts_in(line)
            if updates and not has_begun:
                has_begun = True
                append_row(run / "legs.jsonl", leg | {"first_logged_frames": frames})
            if updates and updates % UPDATES_BETWEEN_MEMORY_SAMPLES == 0:
                note_memory(trainer.pid, frames, run / "memory.jsonl")
    if 0 < trainer.returncode < SIGNALLED:
        raise SystemExit(trainer.returncode)
    return is_finished


def append_row(log: Path, row: dict) -> None:
    with log.open("a") as file:
        print(json.dumps(row), file=file)


def rows_of(log: Path) -> list[dict]:
    return [json.loads(line) for line in log.read_text().splitlines()]


def note_memory(pid: int, frames: int, log: Path) -> None:
    with suppress(psutil.Error):
        used = {f"{kind}_mb": round(memory_of(pid, kind)) for kind in ("pss", "rss")}
        append_row(log, {"frames": frames} | used)


def keep_thinned(log: Path, folder: Path) -> dict:
    """Keeps the last row of each equal span of steps, and returns the very last."""
    rows = rows_of(log)
    by_span = {(row["frames"] - 1) * KEPT_ROWS // rows[-1]["frames"]: row for row in rows}
    kept = [
        {k: round(v, 3) if isinstance(v, float) else v for k, v in row.items() if k in KEPT_METRICS}
        for row in by_span.values()
    ]
    (folder / log.name).write_text("".join(json.dumps(row) + "\n" for row in kept))
    return kept[-1]


def output_of(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), cwd=ROOT, text=True).strip()


def current_commit() -> str:
    """Returns the commit, marked as dirty if a tracked file outside results/ has changed."""
    changes = output_of("git", "diff", "HEAD", "--name-only", "--", ":!results")
    return output_of("git", "describe", "--always") + ("-dirty" if changes else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--games", type=int, default=30, help="to evaluate on; 0 skips that")
    parser.add_argument("--shared", action="store_true", help="other work runs, so times mislead")
    parser.add_argument("--agent", action="store_true", help="keep the agent too, as agent.pt")
    parser.add_argument("--also", metavar="FLAGS", help="evaluate again, with these flags of eval")
    parser.add_argument("name", metavar="NAME")
    parser.add_argument("flags", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    run, kept = ROOT / "results" / "runs" / options.name, ROOT / "results" / options.name
    checkpoint = Path("checkpoints", "latest.pt")
    if (kept / checkpoint).exists() and not run.exists():
        shutil.copytree(kept, run)
    this_leg = {
        "commit": current_commit(),
        "hardware": hardware() + (", shared with other work" if options.shared else ""),
    }
    is_finished = train(options.flags, run, this_leg)
    legs = rows_of(run / "legs.jsonl")
    facts: dict[str, object] = {
        "command": shlex.join(["python", "run_a2c.py", *options.flags]),
        **{name: legs[-1][name] for name in this_leg},
        "finished": is_finished,
    }
    if options.games:
        scoring = [*TRAINER, "eval", run, "--json", "--episodes", options.games]
        facts["evaluation"] = json.loads(output_of(*scoring))
        if options.also:
            again = json.loads(output_of(*scoring, *shlex.split(options.also)))
            facts["also"] = {"flags": options.also, "evaluation": again}

    kept.mkdir(parents=True, exist_ok=True)
    for name in ("config.json", "legs.jsonl"):
        shutil.copy(run / name, kept)
    last_row = keep_thinned(run / "progress.jsonl", kept)
    facts["last_row"] = {name: value for name, value in last_row.items() if name != "sigmas"}
    if (run / "memory.jsonl").exists():
        keep_thinned(run / "memory.jsonl", kept)
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in facts.items()]
    (kept / "record.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if not is_finished:
        (kept / checkpoint).parent.mkdir(exist_ok=True)
        shutil.copy(run / checkpoint, kept / checkpoint)
        return
    shutil.rmtree((kept / checkpoint).parent, ignore_errors=True)
    if options.agent:
        output_of(*TRAINER, "export", run, "--out", kept / "agent.pt")


if __name__ == "__main__":
    main()
