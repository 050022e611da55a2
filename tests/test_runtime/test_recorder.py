"""The recorder and its CUDA back end, with a second trace in place of CUDA's capture.

Like a graph, a trace reruns no Python, bakes Python's numbers in, and reuses the same tensors.
"""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import a2c
from a2c.runtime import cpu, tracing
from a2c.runtime.cuda_graphs import CudaGraphs
from a2c.runtime.recorder import Recorder
from benchmarks import gpu_checks
from tests.own_parts import OWN
from tests.parts import parts
from tests.policies import IMAGES, LATE_SUCCESS, POLICIES, VECTORS
from tests.running import assert_same_run, train

# By the first of these, each shape of batch has come.
UPDATES_TO_TRACE, UPDATES_TO_REPLAY = 14, 30
CASES = POLICIES | {"amp": IMAGES | {"amp": True}}
SLOW = ("impala", "kfac", "curiosity", "ppo", "ppo, masks, curiosity")
SLOW += ("replay, curiosity, two steps",)


class Graphs(CudaGraphs):
    """Keeps all of the back end but its calls of CUDA."""

    def __init__(self):
        self.captures, self.waits = 0, False

    def _waits(self, call):
        call()
        return self.waits

    def _capture(self, call):
        self.captures += 1
        trace = tracing.trace(call, [])
        return torch.no_grad()(partial(trace.program.run, *trace.state)), trace.result


@pytest.fixture
def graphs(monkeypatch):
    """Gives --compile this back end. Eager code keeps to a trace's operations, to round alike."""
    monkeypatch.setattr("a2c.startup.build.Inductor", Mock(return_value=(graphs := Graphs())))
    with cpu.without_shortcuts():
        yield graphs


def history(run, numbers):
    rows = [run.update(n, run.config.lr * (1 - n / 70)).to_row(run.shard) for n in numbers]
    return rows, run.parameters.values.tolist()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in CASES]
)
def test_replays_give_the_eager_run(name, graphs, monkeypatch, capsys):
    monkeypatch.setattr(tracing, "SOLVERS", ())  # A trace can hold them, though CUDA cannot.
    settings = CASES[name]
    if name.startswith("replay"):  # The ring goes round 13 times, and rollouts cross its seam.
        settings = settings | {"replay_size": 65}
    updates = range(UPDATES_TO_TRACE + UPDATES_TO_REPLAY)
    with parts(**settings, compile=True) as run:
        first_rows, _ = history(run, updates[:UPDATES_TO_TRACE])
        run.algorithm.loss = None  # Its Python must not run again.
        last_rows, weights = history(run, updates[UPDATES_TO_TRACE:])
    assert "eager" not in capsys.readouterr().err
    assert graphs.captures >= 4  # Of acting's first, middle and last step, and of learning.
    with parts(**settings) as run:
        assert (first_rows + last_rows, weights) == history(run, updates)


def test_a_rate_that_is_baked_in_would_be_found(graphs, monkeypatch):
    def step(self):
        self.parameters.values.sub_(self.parameters.grads, alpha=rates[-1])

    monkeypatch.setattr("a2c.optim.optimizers.RmsProp.step", step)
    weights = []
    for compile in (True, False):
        with parts(**VECTORS, compile=compile) as run:
            for number in range(8):
                rates = [0.1 if number < 6 else 0.05]
                run.update(number)
            weights.append(run.parameters.values)
    assert graphs.captures == 4 and not weights[0].equal(weights[1])


def test_the_number_of_recordings_does_not_grow_with_the_rollout(graphs):
    with parts(**POLICIES["ppo"] | {"num_steps": 30}, compile=True) as run:
        history(run, range(2))
    assert graphs.captures == 4


def test_the_switch_comes_at_its_update_and_only_in_a_run_that_is_longer(graphs):
    for settings, captures in [({"num_frames": 60}, 0), ({"compile": False}, 0), ({}, 4)]:
        with parts(
            **VECTORS, **{"compile_after": 3} if "compile" not in settings else {}, **settings
        ) as run:
            history(run, range(3))
            assert not graphs.captures
            history(run, [3])
        assert graphs.captures == captures


def test_a_run_that_is_stopped_and_resumed_equals_an_eager_one(graphs, tmp_path):
    task = POLICIES["replay, turbo"] | {"optimizer": "soap", "lr_schedule": "inverse"}
    replayed = train(tmp_path / "replayed", **task, num_frames=200, compile=True, profile=True)
    a2c.train(a2c.Config(resume=replayed, num_frames=400))
    assert graphs.captures >= 8
    assert_same_run(replayed, train(tmp_path / "eager", **task, num_frames=400))


def test_a_success_that_comes_after_the_switch_gets_a_new_recording(graphs):
    with parts(**LATE_SUCCESS, compile=True) as run, parts(**LATE_SUCCESS) as eager:
        rows, weights = history(run, range(24))
        assert (rows, weights) == history(eager, range(24))
    assert "imitation_loss" not in rows[0] and "imitation_loss" in rows[-1]
    assert graphs.captures == 5


def test_a_parameter_that_is_frozen_later_gets_a_new_recording(graphs):
    with parts(**VECTORS, compile=True) as run:
        history(run, range(5))
        before = run.model.critic.requires_grad_(False).weight.clone()
        history(run, range(5, 12))
    assert graphs.captures > 4 and run.model.critic.weight.equal(before)


@pytest.mark.parametrize(
    ("settings", "captures", "note"),
    [
        (POLICIES["maxminusmin"], 3, "learning eager, because it calls _linalg_svd"),
        (VECTORS | {"network": OWN + "Noisy"}, 0, "learning eager, because a class of your own"),
        (VECTORS | {"objective": OWN + "NoisyPredictor"}, 3, "because it calls rand, which"),
    ],
    ids=["solver", "own class", "own class that claims too much"],
)
def test_what_cannot_be_replayed_is_named_and_stays_eager(
    settings, captures, note, graphs, tmp_path, capsys
):
    replayed = train(tmp_path / "replayed", **settings, num_frames=200, compile=True)
    assert capsys.readouterr().err.count(note) == 1 and graphs.captures == captures
    assert_same_run(replayed, train(tmp_path / "eager", **settings, num_frames=200))


OBSTACLES = {
    "a number": (lambda x, state: x.sum().item(), "cannot be replayed"),
    "a branch": (lambda x, state: bool(x[0] > 0), "cannot be replayed"),
    "a mask": (lambda x, state: x[x > 0], "cannot be replayed"),
    "nonzero": (lambda x, state: x.nonzero(), "cannot be replayed"),
    "a solver": (lambda x, state: torch.linalg.eigh(x.diag()), "cannot be replayed"),
    "a new tensor": (lambda x, state: x + torch.tensor([1.0, 2.0]), "cannot be replayed"),
    "another device": (lambda x, state: x.to("meta"), "cannot be replayed"),
    "NumPy's numbers": (lambda x, state: x * np.random.rand(), "other operations"),
    "a replaced tensor": (lambda x, state: state.append(state[-1] + x), "other operations"),
}


def wrapped(function, graphs, notes):
    recorder = Recorder(graphs, torch.device("cpu"), 0, "--cuda-graphs", notes.append)
    recorder.before_update(0, lambda: False)
    return recorder.wrap("it", function, tuple)


@pytest.mark.parametrize("is_inferring", [False, True])
@pytest.mark.parametrize("name", OBSTACLES)
def test_no_capture_is_tried_that_would_fail_or_be_wrong(name, is_inferring, graphs):
    (work, why), state, notes = OBSTACLES[name], [torch.zeros(2)], []
    function = wrapped(lambda x: work(x, state), graphs, notes)
    with torch.inference_mode(is_inferring):
        for _ in range(3):
            function(torch.ones(2))
    assert not graphs.captures and len(notes) == 1 and why in notes[0]


def test_a_wait_that_only_cuda_sees_keeps_it_eager(graphs):
    graphs.waits, notes = True, []
    function = wrapped(torch.neg, graphs, notes)
    assert [function(torch.tensor(n)) for n in range(3)] == [0, -1, -2]
    assert notes == ["--cuda-graphs leaves it eager, because it waits for the GPU."]


def test_a_capture_that_fails_all_the_same_ends_the_run_with_the_way_on(graphs, tmp_path):
    graphs._capture = Mock(side_effect=RuntimeError("operation not permitted when capturing"))
    with pytest.raises(a2c.RunError, match=r"not permitted.*cuda_graphs=False"):
        train(tmp_path, **VECTORS, num_frames=200, compile=True)
    a2c.train(a2c.Config(resume=tmp_path, compile=False))


def test_the_benchmark_finds_a_graph_that_is_absent_or_does_nothing(graphs, monkeypatch):
    def recorder(config, device, *_):
        return Recorder(graphs, device, 0 if config.cuda_graphs else None, "--cuda-graphs", print)

    with pytest.raises(AssertionError, match="it needs CUDA"):
        gpu_checks.graphs_equal_eager("cpu", VECTORS)
    monkeypatch.setattr("tests.parts.build_recorder", recorder)
    assert gpu_checks.graphs_equal_eager("cpu", VECTORS) == 0
    graphs._capture = lambda call: (lambda: None, call())
    with pytest.raises(AssertionError, match="the weights are off"):
        gpu_checks.graphs_equal_eager("cpu", VECTORS)


@pytest.mark.parametrize("name", ["classic", "curiosity", "lstm, adam, gae"])
def test_the_cpus_fast_paths_change_nothing(name):
    with parts(**POLICIES[name]) as run:
        short, _ = history(run, range(5))
    with cpu.without_shortcuts(), parts(**POLICIES[name]) as run:
        full, _ = history(run, range(5))
    assert full == [pytest.approx(row, rel=1e-3, abs=1e-6) for row in short]


def test_without_cuda_it_warns_and_trains(tmp_path, capsys):
    graphed = train(tmp_path / "graphed", **VECTORS, num_frames=100, cuda_graphs=True)
    assert "cuda_graphs=True is off, because it needs CUDA" in capsys.readouterr().err
    assert_same_run(graphed, train(tmp_path / "eager", **VECTORS, num_frames=100))
