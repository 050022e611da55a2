"""The recorder's back end on a CPU, with the real compiler. Each new trace takes it seconds."""

import shutil
import signal

import pytest
import torch

import a2c
from a2c.runs.torch_file import to_cpu
from a2c.runtime import inductor
from a2c.runtime.devices import using_threads
from benchmarks.gpu_checks import STEP_TOLERANCE, TOLERANCE, distance
from tests.parts import parts
from tests.policies import AS_IT_COMES, POLICIES
from tests.running import assert_same_run, same_weights, train

needs_compiler = pytest.mark.skipif(not shutil.which(inductor._compiler()), reason="No compiler.")
IN_CI = ("classic", "the defaults of ppo", "mac, masks, weight decay")
# These calls have a solver or a branch, which the run names.
PARTLY_EAGER = ("maxminusmin", "maxdividemin")
UPDATES = 5
RUN = AS_IT_COMES | {"env_name": "Pendulum-v1", "num_frames": 400}
SWITCHING = RUN | {"compile_after": 8}
WAITING = "Waiting for the compiler"


def tier(name):
    return pytest.param(name, marks=pytest.mark.slow if name in IN_CI else pytest.mark.compiled)


@needs_compiler
@pytest.mark.parametrize("name", [tier(name) for name in POLICIES])
def test_compiled_updates_equal_eager_ones(name, capsys):
    settings = POLICIES[name]
    with using_threads(1), parts(**settings) as eager, parts(**settings, compile=True) as compiled:
        ours, theirs = compiled.parameters, eager.parameters
        for number in range(UPDATES):
            # Both start each update alike, since SOAP's bases would magnify any rounding.
            compiled.model.load_state_dict(eager.model.state_dict())
            compiled.algorithm.load_state_dict(to_cpu(eager.algorithm.state_dict()))
            before, lr = theirs.values.clone(), eager.config.lr / (1 + number)
            found, expected = (run.update(number, lr).means() for run in (compiled, eager))
            rollouts = (run.algorithm.rollout.arrays() for run in (compiled, eager))
            torch.testing.assert_close(*rollouts, rtol=1e-3, atol=1e-3)
            assert found == pytest.approx(expected, rel=TOLERANCE, abs=1e-4)
            assert distance(ours.grads, theirs.grads) < TOLERANCE
            assert distance(ours.values - before, theirs.values - before) < STEP_TOLERANCE
    notes = capsys.readouterr().err
    assert ("leaves learning eager" in notes) == (name in PARTLY_EAGER), notes
    assert "leaves acting" not in notes and "leaves normalising" not in notes, notes


@needs_compiler
@pytest.mark.slow
def test_the_cache_is_reused_and_changes_no_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CI", "true")  # Inductor then turns some warnings into errors.
    cold = train(tmp_path / "cold", **SWITCHING)
    assert capsys.readouterr().err.count(WAITING) == 1
    assert not same_weights(cold, train(tmp_path / "eager", **RUN, compile=False))

    monkeypatch.setattr(inductor.Inductor, "_start", None)
    assert_same_run(cold, train(tmp_path / "warm", **SWITCHING))
    for frames in (100, 160, 240):  # Before the switch, at it and after it.
        folder = train(tmp_path / str(frames), **SWITCHING | {"num_frames": frames})
        a2c.train(a2c.Config(resume=folder, num_frames=400))
        assert_same_run(cold, folder)
    assert "Compiling leaves" not in capsys.readouterr().err

    libraries = list(inductor.cache_folder().glob(f"*/{inductor.LIBRARY}"))
    for library in libraries:
        library.unlink()  # Loaded code may still use the old file.
        library.write_bytes(b"damaged")
    shutil.copytree(tmp_path / "cache", tmp_path / "moved")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "moved"))
    monkeypatch.setattr(inductor.Inductor, "_start", lambda *_: None)
    assert_same_run(tmp_path / "eager", train(tmp_path / "damaged", **SWITCHING))
    assert "its library does not run" in capsys.readouterr().err
    assert libraries and not list(inductor.cache_folder().glob(f"*/{inductor.LIBRARY}"))


def test_without_a_compiler_the_run_is_eager_and_says_so_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = train(tmp_path / "run", **SWITCHING)
    assert capsys.readouterr().err.count("no C++ compiler that runs as no-such-compiler") == 1
    assert_same_run(run, train(tmp_path / "eager", **RUN, compile=False))


@needs_compiler
@pytest.mark.slow
def test_a_cache_that_cannot_be_written_leaves_the_run_eager(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    run = train(tmp_path / "run", **SWITCHING)
    assert capsys.readouterr().err.count("the compiler failed") == 1
    assert_same_run(run, train(tmp_path / "eager", **RUN, compile=False))


def test_a_short_run_never_looks_for_a_compiler(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    train(tmp_path, **RUN)
    assert "compiler" not in capsys.readouterr().err


@needs_compiler
def test_a_run_that_is_stopped_does_not_wait_for_the_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    class Interrupting(a2c.Callback):
        def on_start(self):
            signal.raise_signal(signal.SIGINT)

    config = a2c.Config(**RUN, compile=True, log_dir=tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        a2c.train(config, callback=Interrupting())
    assert not list(inductor.cache_folder().glob(f"*/{inductor.LIBRARY}"))
