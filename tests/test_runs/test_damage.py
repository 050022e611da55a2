"""Only wrong bytes are damage, and no command overwrites training state by the way."""

import errno
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

import a2c
from a2c.startup import build
from tests.running import ROOT, call, train

TASK = {"env_name": "CartPole-v1", "num_frames": 800, "save_interval": 2}
FAILURES = {
    "MemoryError": (MemoryError(), "out of memory"),
    "torch's": (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out of memory"),
    "no permission": (OSError(errno.EACCES, "Permission denied"), "Permission denied"),
    "a failing disk": (OSError(errno.EIO, "Input/output error"), "Input/output error"),
}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("reader", [(torch, "load"), (zipfile.ZipFile, "testzip")], ids=str)
@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_to_read_changes_nothing(name, reader, tmp_path, monkeypatch, capsys):
    error, words = FAILURES[name]
    before = contents(train(tmp_path, **TASK))
    monkeypatch.setattr(*reader, raising(error))
    assert call(resume=tmp_path, num_frames=1600) != 0
    assert call(**TASK, log_dir=tmp_path, auto_resume=True) != 0
    said = capsys.readouterr().err
    assert words in said and "damaged" not in said and contents(tmp_path) == before


def test_a_lack_of_memory_for_the_buffer_names_it_and_changes_nothing(
    tmp_path, monkeypatch, capsys
):
    before = contents(train(tmp_path, **TASK, replay_ratio=1, replay_size=10_000_000))
    monkeypatch.setattr(build, "build_algorithm", raising(MemoryError()))
    assert call(resume=tmp_path, num_frames=1600) == 1
    assert "--replay-size" in capsys.readouterr().err and contents(tmp_path) == before


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak memory as Linux gives it.")
def test_using_an_agent_does_not_load_its_replay_buffer(tmp_path):
    saved = torch.load(latest := train(tmp_path, **TASK, replay_ratio=1) / "checkpoints/latest.pt")
    saved["training"]["collector"]["replay"]["ballast"] = torch.ones(50_000_000)
    torch.save(saved, latest)
    program = (
        "import a2c, re, sys\n"
        "for run in sys.argv[1:]:\n"
        "    a2c.evaluate(run, 1)\n"
        "    print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    words = [sys.executable, "-c", program, latest.with_name("best.pt"), tmp_path]
    without, with_buffer = map(int, subprocess.check_output(words, cwd=ROOT).split())
    assert with_buffer - without < 50_000  # In kB, of the buffer's 200,000.


@pytest.mark.parametrize("is_cut_short", [False, True])
def test_an_export_replaces_an_export_and_no_checkpoint(is_cut_short, tmp_path):
    run, out = train(tmp_path / "run", **TASK), tmp_path / "copy.pt"
    shutil.copy(run / "checkpoints" / "latest.pt", out)
    out.write_bytes(before := out.read_bytes()[: -100 if is_cut_short else None])
    with pytest.raises(a2c.UsageError, match=r"copy\.pt"):
        a2c.export(run, out)
    assert out.read_bytes() == before
    out.unlink()
    assert call("export", run, out=out) == call("export", run, out=out) == 0
