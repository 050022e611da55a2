import multiprocessing.process
import re
import subprocess
import sys

import pytest

from a2c.cli.main import main
from a2c.settings.config import SETTINGS
from tests.running import COMMAND, command, saved

LOG_LINE = (
    r"Updates (\d+), num frames (\d+), mean clipped reward -?\d+\.\d{5}, "
    r"max clipped reward -?\d+\.\d, entropy \d\.\d{5}, value loss \d+\.\d{5}, "
    r"policy loss -?\d+\.\d{5}, episodes \d+, mean score (?:n/a|-?\d+\.\d), fps \d+"
)


def test_the_headline_command_trains_pong(tmp_path):
    headline = ["--env-name", "PongNoFrameskip-v4", "--num-processes", "16"]
    done = command(*headline, num_frames=1000, profile=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    counts = [re.fullmatch(LOG_LINE, line).groups() for line in done.stdout.splitlines()]
    assert counts == [("1", "80"), ("10", "800"), ("12", "960")]
    (folder,) = (tmp_path / "results" / "runs").iterdir()
    assert saved(folder)["format_version"] == saved(folder, "best")["format_version"] == 2
    shares = dict(re.findall(r"^(\w+) +[\d.]+ +([\d.]+)%", done.stderr, re.MULTILINE))
    assert shares.keys() >= {"emulate", "act", "learn", "optimise", "wait"}
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=0.5)


def test_help_is_grouped_and_needs_no_torch():
    arguments = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "argparse" in done.stderr and not re.search(r"\| +torch$", done.stderr, re.MULTILINE)
    for setting in SETTINGS.values():
        assert setting.flag in done.stdout and f"\n{setting.group}:" in done.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-proceses 4", "Did you mean --num-processes?"),
        ("--optimizer rmsporp", "Did you mean rmsprop?"),
        ("--env-name PongNoFrameSkip-v4", "Did you mean PongNoFrameskip-v4?"),
        ("--env-name CartPole", "Did you mean CartPole-v1?"),
        ("--env-name ALE/Brekout-v5", "Did you mean ALE/Breakout-v5?"),
        ("--env-name no_such_module:Id-v0", "cannot import 'no_such_module'"),
        ("--env-name this:Id-v0", "cannot hold an environment"),
        ("--env-wrapper torch:save", "not a subclass of gymnasium.Wrapper"),
        ('--env-kwargs {"shade":1}', "remove shade from --env-kwargs"),
        ("--env-kwargs [1]", "JSON object"),
        ("CartPole-v1", "--env-name"),
        ("--lr", "expected one argument"),
        ("--beta 0.01", "--entropy-coef"),
        ("--gamma 1.5", "at most 1"),
        ("--num-frames 50", "less than one update"),
        ("--device cuda --no-cuda", "contradicts"),
        ("--device cuda:99", "finds no cuda:99"),
        ("--env-name CartPole-v1 --network nature", "needs images"),
        ("--frame-size 20 --network nature", "--network small"),
        ("--optimizer adam --alpha 0.5", "does nothing without an RMSprop"),
        ("--num-processes 60000 --num-steps 1000 --num-frames 1e9", "GB of memory"),
        ('--env-kwargs {"repeat_action_probability":25}', "from 0 to 1"),
        ("--world 1 --env-name CartPole-v1", "are for Super Mario Bros."),
        ("--curiosity --optimizer kfac", "cannot train curiosity's networks"),
        ("--env-name Pendulum-v1 --epsilon 0.1", "needs discrete actions"),
        ("--auto-resume", "needs --log-dir"),
        ("--resume nowhere", "no checkpoint at nowhere"),
        ("--config missing.toml", "cannot read missing.toml"),
    ],
)
def test_a_mistake_gets_one_line_before_anything_starts(
    line, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", pytest.fail)
    assert main(line.split()) == 2
    out, error = capsys.readouterr()
    assert message in error and error.count("\n") == 1 and not out
    assert not list(tmp_path.iterdir())
