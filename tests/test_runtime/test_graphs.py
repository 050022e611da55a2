"""--cuda-graphs, with a tape of operations in place of CUDA's capture."""

import pytest
import torch

from a2c.runtime.graphs import Graphs, recorder_for
from tests.parts import parts
from tests.policies import IMAGES, POLICIES, VECTORS
from tests.running import assert_same_run, train
from tests.test_runtime.fake_gpu import TapeRecorder

UPDATES = 5


@pytest.fixture
def recorder(monkeypatch):
    recorder = TapeRecorder()
    monkeypatch.setattr("a2c.startup.build.recorder_for", lambda device: recorder)
    # The CPU's fast paths look at the data, which a capture forbids.
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    return recorder


def history(**settings):
    with parts(**settings) as run:
        metrics = [run.update(number).to_row(run.shard) for number in range(UPDATES)]
        return metrics, run.parameters.values.tolist()


@pytest.mark.parametrize("name", [*POLICIES, "amp"])
def test_replaying_gives_the_eager_run(name, recorder, capsys):
    settings = POLICIES.get(name, IMAGES | {"amp": True})
    assert history(**settings, cuda_graphs=True) == history(**settings)
    said = capsys.readouterr().err
    is_eager = name.startswith(("kfac", "max", "ppo", "replay", "self-imitation", "own"))
    assert "Warning" not in said and ("leaves the update eager" in said) == is_eager
    replays = {kind: [tape.replays for tape in tapes] for kind, tapes in recorder.tapes.items()}
    acting_graphs = 0 if name.startswith("own") else settings["num_steps"] + 1
    acting_graphs *= 1 + settings.get("overlap", False)
    assert replays.pop("acting", []) == [UPDATES] * acting_graphs
    assert replays == ({} if is_eager else {"update": [UPDATES]})


@pytest.mark.parametrize("name", ["classic", "curiosity"])
def test_the_cpus_fast_paths_change_nothing(name, monkeypatch):
    short, _ = history(**POLICIES[name])
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    full, _ = history(**POLICIES[name])
    assert full == [pytest.approx(row, rel=1e-3, abs=1e-6) for row in short]


@pytest.mark.parametrize("kind", ["acting", "update"])
@pytest.mark.parametrize("fault", ["could not be captured", "disagrees"])
def test_a_bad_graph_warns_once_and_leaves_no_trace(
    kind, fault, recorder, monkeypatch, tmp_path, capsys
):
    def record_badly(work, its_kind):
        replay, result = recorder(work, its_kind)
        if its_kind == kind and fault != "disagrees":
            raise RuntimeError("operation not permitted when stream is capturing")
        return (lambda: None) if its_kind == kind else replay, result

    monkeypatch.setattr("a2c.startup.build.recorder_for", lambda device: record_badly)
    settings = VECTORS | {"curiosity": True, "recurrent_policy": True, "num_frames": 200}
    graphed = train(tmp_path / "graphed", **settings, cuda_graphs=True)
    said = capsys.readouterr().err
    assert said.count("Warning: --cuda-graphs is off") == 1 and fault in said and kind in said
    assert_same_run(graphed, train(tmp_path / "eager", **settings))


def test_an_input_that_was_captured_as_a_constant_is_found(capsys):
    graphs, total = Graphs(TapeRecorder()), torch.zeros(())
    for number in (1, 2, 3, 4):
        graphs.run(("sum", 0), lambda number=number: total.add_(number), [total])
    assert total == 10 and "disagrees" in capsys.readouterr().err


def test_a_torch_that_cannot_survive_a_failed_capture_makes_none(monkeypatch, capsys):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.12.1+cu130"))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    assert Graphs(recorder_for(torch.device("cuda"))).run(("sum", 0), lambda: 3, []) == 3
    assert "Upgrade to 2.13" in capsys.readouterr().err


def test_without_cuda_it_warns_and_trains(tmp_path, capsys):
    graphed = train(tmp_path / "graphed", **VECTORS, num_frames=100, cuda_graphs=True)
    assert "--cuda-graphs is off, because it needs CUDA" in capsys.readouterr().err
    assert_same_run(graphed, train(tmp_path / "eager", **VECTORS, num_frames=100))
