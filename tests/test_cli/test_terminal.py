"""What a real terminal of 80 columns shows, read through an emulator of its screen."""

import os
import re
import subprocess
import sys
from contextlib import suppress

import pyte
import pytest

from a2c.settings.recipes import PRESETS
from tests.running import COMMAND, ROOT, TOY, call, command, flags, rows, train

POLE = {"env_name": "CartPole-v1", "num_frames": 16_000, "log_interval": 1, "eval_episodes": 0}


def in_terminal(*words, piped=False, **settings):
    """Returns each screen that was shown, as its lines, and anything that was piped from stdout."""
    termios = pytest.importorskip("termios", reason="Windows has no pseudo-terminals for Python")
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (100, 80))
    screen, screens = pyte.Screen(80, 100), []
    stream = pyte.ByteStream(screen)
    environ = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
    with subprocess.Popen(
        [*COMMAND, *map(str, words), *flags(**settings)],
        stdin=theirs,
        stdout=subprocess.PIPE if piped else theirs,
        stderr=theirs,
        env=environ | {"TERM": "xterm", "PYTHONUTF8": "1"},
    ) as process:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                for part in re.split(rb"(?=\r\x1b\[2K)", chunk):  # Each drawing erases the last.
                    stream.feed(part)
                    screens.append([line.rstrip() for line in screen.display if line.strip()])
        out = process.stdout.read().decode() if piped else None
    os.close(ours)
    assert process.returncode == 0, screens[-1]
    return screens, out


def displays(screens):
    return [each[-3:] for each in screens if each[2:] and each[-1].endswith("a second")]


def test_a_terminal_gets_few_log_lines_and_a_display_below_them(tmp_path):
    screens, _ = in_terminal(**POLE, log_dir=tmp_path)
    log = rows(tmp_path)
    lines = [line for line in screens[-1] if line.startswith("Updates")]
    assert 1 <= len(lines) <= 1 + log[-1]["seconds"] / 4 < len(log)
    score, goal, speed = displays(screens)[-1]
    assert re.fullmatch(rf"Score {log[-1]['mean_score']:.1f} [▁-█]{{20}}", score)
    assert "100%" in goal and speed.startswith("16,000 steps")
    assert not any("━" in line for line in screens[-1])  # The display leaves nothing behind.


def test_a_pipe_gets_every_line_and_the_display_shows_the_way_to_a_target(tmp_path):
    settings = POLE | {"log_interval": 10, "target_score": 450}
    screens, out = in_terminal(**settings, log_dir=tmp_path, piped=True)
    log = rows(tmp_path)
    assert len(out.splitlines()) == len(log) and "\x1b" not in out
    last = [line for screen in screens for line in screen if line.startswith("Score")][-1]
    share = re.search(r"(\d+)% of the way to a score of 450, ", last)
    assert int(share[1]) == pytest.approx(100 * (log[-1]["mean_score"] - 15) / 435, abs=2)


def test_the_first_win_of_a_search_is_announced_once(tmp_path):
    rope = POLE | {"env_name": TOY + "Tightrope-v0", "frontier_steps": 40, "num_frames": 8000}
    screens, _ = in_terminal(**rope, log_dir=tmp_path)
    assert "".join(screens[-1]).count("the search has found a way to win") == 1


def test_quiet_leaves_the_last_line(tmp_path):
    screens, _ = in_terminal(**POLE | {"eval_episodes": 2}, quiet=True, log_dir=tmp_path)
    assert screens[-1][0].startswith("Reached --num-frames") and not displays(screens)


def test_quiet_keeps_warnings(tmp_path, capsys):
    assert call(**POLE, lr=1, quiet=True, log_dir=tmp_path) == 0
    out, err = capsys.readouterr()
    assert not out and [line.split()[0] for line in err.splitlines()] == ["Warning:", "Reached"]


def test_a_table_fits_the_screen(tmp_path):
    for rate in (1e-3, 1e-4):
        train(tmp_path / str(rate), **POLE | {"num_frames": 800}, lr=rate, target_score=400)
    screens, _ = in_terminal("compare", tmp_path)
    table = screens[-1][: next(i for i, x in enumerate(screens[-1]) if x.startswith("- "))]
    assert all(line.startswith(" ") for line in table) and "…" not in "".join(table)
    assert sum("0 of 1" in line for line in table) == 2


def test_a_piped_run_does_not_import_the_display(tmp_path):
    words = [sys.executable, "-X", "importtime", "-m", "a2c"]
    words += flags(**POLE | {"num_frames": 800}, log_dir=tmp_path, max_time=1e-6)
    done = subprocess.run(words, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "a2c.metrics.console" in done.stderr and "-m a2c --resume" in done.stderr
    assert not re.search(r"\| +(rich\.live|IPython|matplotlib)$", done.stderr, re.MULTILINE)


def test_the_first_screen_of_help_is_small_and_its_flags_exist():
    first, whole = command("-h").stdout, command("--help").stdout
    overview = first.rpartition("\n\n")[0]
    assert whole.index(overview) < 80 and len(first.splitlines()) < 35
    assert all(preset in overview for preset in PRESETS)
    assert max(map(len, first.splitlines())) <= 80
    listed = re.findall(r"^  (--[\w-]+)", overview, re.MULTILINE)
    assert len(listed) == 10 and all(f"\n  {x}" in whole.partition(overview)[2] for x in listed)
