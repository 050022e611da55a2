"""Runs the trainer, in this process or as a user would, and reads what it leaves."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

import a2c
from a2c.cli.main import main
from tests.platforms import WINDOWS

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, str(ROOT / "run_a2c.py")]
TOY = "tests.toy_envs:"
# Only a process that shares a console can press Ctrl-C in it.
PRESS_CTRL_C = """
import ctypes, sys
windows = ctypes.windll.kernel32
windows.FreeConsole()
assert windows.AttachConsole(int(sys.argv[1])) and windows.SetConsoleCtrlHandler(None, True)
assert windows.GenerateConsoleCtrlEvent(0, 0)
"""


def train(folder, **settings):
    """Plays no separate games, unless the test gives `eval_episodes` or `eval_interval`."""
    quick = {} if settings.get("eval_interval") or "resume" in settings else {"eval_episodes": 0}
    a2c.train(a2c.Config(log_dir=folder, **{"no_cuda": True} | quick | settings))
    return folder


def flags(**settings):
    words = []
    for name, value in settings.items():
        text = json.dumps(value) if isinstance(value, dict) else str(value)
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}", text]
    return words


def call(*words, **settings):
    """The command in this process, which has imported torch already. Returns its exit status."""
    return main([*map(str, words), *flags(**settings)])


def command(*words, cwd=None, **settings):
    arguments = [*COMMAND, *map(str, words), *flags(**settings)]
    return subprocess.run(arguments, capture_output=True, text=True, timeout=200, cwd=cwd)


@contextmanager
def background(program=COMMAND, env=None, **settings):
    """The command in a process group or a console of its own, which never outlives the test."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": env}
    apart = (
        {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
    )
    with subprocess.Popen([*program, *flags(**settings)], **apart, **pipes) as run:
        try:
            yield run
        finally:
            with suppress(ProcessLookupError):
                run.kill() if WINDOWS else os.killpg(run.pid, signal.SIGKILL)


def signal_group(pid, number):
    """Signals all processes of a `background` command, as a terminal does for Ctrl-C."""
    if WINDOWS:
        assert number == signal.SIGINT
        subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(pid)], check=True)
    else:
        os.killpg(pid, number)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def saved(folder, name="latest"):
    return torch.load(folder / "checkpoints" / f"{name}.pt", weights_only=True)


def rows(folder, name="progress.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text("utf-8").splitlines()]


def games(folder):
    """The rows of monitor.csv, without their times."""
    cells = [
        line.split(",") for line in (folder / "monitor.csv").read_text("utf-8").splitlines()[2:]
    ]
    return [tuple(map(float, row[:2] + row[3:])) for row in cells]


def same_weights(first, second):
    one, other = saved(first)["model"], saved(second)["model"]
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)


def assert_same_run(first, second):
    def timeless(log):
        return [row | {"seconds": None, "fps": None} for row in rows(log.parent, log.name)]

    for log in first.glob("*.jsonl"):
        assert timeless(log) == timeless(second / log.name)
    assert str(games(first)) == str(games(second))  # As text, in which NaN equals NaN.
    assert same_weights(first, second)


def source_files():
    """The trainer's files, once each, although `make lint` links envs/ into a2c/."""
    return {file.resolve() for name in ("a2c", "envs") for file in (ROOT / name).rglob("*.py")}


def module_name(path):
    """The name under which a file or a folder, given from the checkout's top, is imported."""
    name = ".".join(path.with_suffix("").parts)
    return f"a2c.{name}" if path.parts[0] == "envs" else name
