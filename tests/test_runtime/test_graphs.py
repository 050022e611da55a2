"""--cuda-graphs, with torch's own tracer in place of CUDA's capture.

Like a graph, a trace reruns no Python, bakes Python's numbers in, and reuses the same tensors.
"""

from dataclasses import is_dataclass
from types import FunctionType, SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import a2c
from a2c.runtime import graphs
from a2c.runtime.graphs import WARM_UP_CALLS, Graphed
from a2c.startup import build
from tests.own_parts import OWN
from tests.parts import parts
from tests.policies import IMAGES, LATE_SUCCESS, POLICIES, VECTORS
from tests.running import assert_same_run, train

# By the first of these, each shape of batch has come often enough to be traced.
UPDATES_TO_TRACE, UPDATES_TO_REPLAY = 14, 50
CASES = POLICIES | {"amp": IMAGES | {"amp": True}}
SLOW = (
    "impala",
    "kfac",
    "curiosity",
    "ppo",
    "ppo, masks, curiosity",
    "replay, curiosity, two steps",
)


def tensors_in(value):
    if isinstance(value, FunctionType):  # Such as an objective's `details`.
        value = [cell.cell_contents for cell in value.__closure__ or ()]
    elif is_dataclass(value) or isinstance(value, dict):
        value = list((value if isinstance(value, dict) else vars(value)).values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if torch.is_tensor(value) else []


class Tracer:
    """Takes the place of `Recorder`."""

    def __init__(self):
        self.python_calls = self.traces = 0

    def warm_up(self, work):
        self.python_calls += 1
        return work(), False

    def record(self, work):
        self.python_calls, self.traces, results = self.python_calls + 1, self.traces + 1, []
        trace = make_fx(lambda: results.append(work()) or tensors_in(results))()

        @torch.no_grad()
        def replay():
            for old, new in zip(tensors_in(results), trace(), strict=True):
                old.copy_(new)

        return replay, results[0]


@pytest.fixture
def tracer(monkeypatch):
    monkeypatch.setattr("a2c.startup.build.Recorder", Mock(return_value=(tracer := Tracer())))
    monkeypatch.setattr("a2c.startup.build.can_capture", lambda device: True)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # So the code takes a GPU's branches.
    return tracer


def history(run, numbers):
    rows = [run.update(n, run.config.lr * (1 - n / 70)).to_row(run.shard) for n in numbers]
    return rows, run.parameters.values.tolist()


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in CASES]
)
def test_a_trace_replayed_for_50_updates_gives_the_eager_run(name, tracer, monkeypatch, capsys):
    monkeypatch.setattr(graphs, "SOLVERS", ())  # A trace can hold them, though CUDA cannot.
    settings = CASES[name]
    if name.startswith("replay"):  # The ring goes round 19 times, and rollouts cross its seam.
        settings = settings | {"replay_size": 65}
    updates = range(UPDATES_TO_TRACE + UPDATES_TO_REPLAY)
    with parts(**settings, cuda_graphs=True) as run:
        first_rows, _ = history(run, updates[:UPDATES_TO_TRACE])
        python_calls = tracer.python_calls
        last_rows, weights = history(run, updates[UPDATES_TO_TRACE:])
    assert tracer.python_calls == python_calls and "eager" not in capsys.readouterr().err
    assert tracer.traces >= 4  # Of acting's first, middle and last step, and of learning.
    with parts(**settings) as run:
        assert (first_rows + last_rows, weights) == history(run, updates)


def test_a_rate_that_is_baked_in_would_be_found(tracer, monkeypatch):
    def step(self):
        self.parameters.values.sub_(self.parameters.grads, alpha=rates[-1])

    monkeypatch.setattr("a2c.optim.optimizers.RmsProp.step", step)
    weights = []
    for cuda_graphs in (True, False):
        with parts(**VECTORS, cuda_graphs=cuda_graphs) as run:
            for number in range(8):
                rates = [0.1 if number < 6 else 0.05]
                run.update(number)
            weights.append(run.parameters.values)
    assert tracer.traces == 4 and not weights[0].equal(weights[1])


def test_the_number_of_graphs_does_not_grow_with_the_rollout(tracer):
    with parts(**POLICIES["ppo"] | {"num_steps": 30}, cuda_graphs=True) as run:
        history(run, range(WARM_UP_CALLS + 1))
    assert tracer.traces == 4


def test_a_graphed_run_that_is_stopped_and_resumed_equals_an_eager_one(tracer, tmp_path):
    task = POLICIES["replay, turbo"] | {"optimizer": "soap", "lr_schedule": "inverse"}
    graphed = train(tmp_path / "graphed", **task, num_frames=200, cuda_graphs=True, profile=True)
    a2c.train(a2c.Config(resume=graphed, num_frames=400))
    assert tracer.traces >= 8
    assert_same_run(graphed, train(tmp_path / "eager", **task, num_frames=400))


def test_a_success_that_comes_after_the_capture_gets_a_new_graph(tracer):
    with parts(**LATE_SUCCESS, cuda_graphs=True) as run, parts(**LATE_SUCCESS) as eager:
        rows, weights = history(run, range(24))
        assert (rows, weights) == history(eager, range(24))
    assert "imitation_loss" not in rows[WARM_UP_CALLS] and "imitation_loss" in rows[-6]
    assert tracer.traces == 5 and build.Recorder.call_count == 2  # Acting has its own stream.


def test_a_parameter_that_is_frozen_later_gets_a_new_graph(tracer):
    with parts(**VECTORS, cuda_graphs=True) as run:
        history(run, range(5))
        before = run.model.critic.requires_grad_(False).weight.clone()
        history(run, range(5, 12))
    assert tracer.traces == 5 and run.model.critic.weight.equal(before)


@pytest.mark.parametrize(
    ("settings", "traces", "note"),
    [
        (POLICIES["maxminusmin"], 3, "learning eager, because it calls _linalg_svd"),
        (VECTORS | {"network": OWN + "Noisy"}, 0, "acting eager, because a class of your own"),
        (VECTORS | {"objective": OWN + "NoisyPredictor"}, 3, "because it calls rand, which"),
    ],
    ids=["solver", "own class", "own class that claims too much"],
)
def test_what_cannot_be_captured_is_named_and_stays_eager(
    settings, traces, note, tracer, tmp_path, capsys
):
    graphed = train(tmp_path / "graphed", **settings, num_frames=200, cuda_graphs=True)
    assert capsys.readouterr().err.count(note) == 1 and tracer.traces == traces
    assert_same_run(graphed, train(tmp_path / "eager", **settings, num_frames=200))


OBSTACLES = {
    "a number": (lambda x, state: x.sum().item(), "cannot hold"),
    "a branch": (lambda x, state: bool(x[0] > 0), "cannot hold"),
    "a mask": (lambda x, state: x[x > 0], "cannot hold"),
    "nonzero": (lambda x, state: x.nonzero(), "cannot hold"),
    "a solver": (lambda x, state: torch.linalg.eigh(x.diag()), "cannot hold"),
    "a new tensor": (lambda x, state: x + torch.tensor([1.0, 2.0]), "cannot hold"),
    "another device": (lambda x, state: x.to("meta"), "cannot hold"),
    "NumPy's numbers": (lambda x, state: x * np.random.rand(), "other operations"),
    "a replaced tensor": (lambda x, state: state.append(state[-1] + x), "other operations"),
}


@pytest.mark.parametrize("is_inferring", [False, True])
@pytest.mark.parametrize("name", OBSTACLES)
def test_no_capture_is_tried_that_would_fail_or_be_wrong(name, is_inferring, capsys):
    (work, why), state, tracer = OBSTACLES[name], [torch.zeros(2)], Tracer()
    graphed = Graphed("it", function := Mock(side_effect=lambda x: work(x, state)), tracer)
    with torch.inference_mode(is_inferring):
        for _ in range(6):
            graphed(torch.ones(2))
    assert (function.call_count, tracer.traces) == (6, 0) and why in capsys.readouterr().err


def test_a_wait_that_only_cuda_sees_keeps_it_eager(capsys):
    """Some of torch's derivatives wait only while no one watches."""
    recorder = SimpleNamespace(warm_up=lambda work: (work(), not is_in_torch_dispatch_mode()))
    graphed = Graphed("it", torch.neg, recorder)
    assert [graphed(torch.tensor(n)) for n in range(6)] == [0, -1, -2, -3, -4, -5]
    assert "waits for the GPU" in capsys.readouterr().err


def test_a_capture_that_fails_all_the_same_ends_the_run_with_the_way_on(tracer, tmp_path):
    tracer.record = Mock(side_effect=RuntimeError("operation not permitted when capturing"))
    with pytest.raises(a2c.RunError, match=r"not permitted.*--no-cuda-graphs"):
        train(tmp_path, **VECTORS, num_frames=200, cuda_graphs=True)
    a2c.train(a2c.Config(resume=tmp_path, cuda_graphs=False))


@pytest.mark.parametrize("name", ["classic", "curiosity", "lstm, adam, gae"])
def test_the_cpus_fast_paths_change_nothing(name, monkeypatch):
    with parts(**POLICIES[name]) as run:
        short, _ = history(run, range(5))
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with parts(**POLICIES[name]) as run:
        full, _ = history(run, range(5))
    assert full == [pytest.approx(row, rel=1e-3, abs=1e-6) for row in short]


def test_without_cuda_it_warns_and_trains(tmp_path, capsys):
    graphed = train(tmp_path / "graphed", **VECTORS, num_frames=100, cuda_graphs=True)
    assert "--cuda-graphs is off, because it needs CUDA" in capsys.readouterr().err
    assert_same_run(graphed, train(tmp_path / "eager", **VECTORS, num_frames=100))
