import cv2
import numpy as np
import pytest
from matplotlib.figure import Figure

from tests.run_logs import write_run
from tests.running import ROOT, call


@pytest.fixture
def plot(monkeypatch, tmp_path):
    """Runs the command, and returns the figure's panels."""
    kept, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **k: kept.append(f) or save(f, *a, **k))

    def run(*runs, **flags):
        assert call("plot", *runs, out=tmp_path / "p.png", **flags) == 0
        return kept[-1].axes

    return run


def band_at(axes, x):
    return sorted({y for at, y in axes.collections[0].get_paths()[0].vertices if at == x})


@pytest.mark.parametrize(("x", "end"), [("steps", 300), ("time", 1.5)])
def test_a_run_that_stops_at_its_target_stays_in_the_mean(tmp_path, plot, x, end):
    goals = {"target_score": 8, "num_frames": 300}
    write_run(tmp_path / "a", [None, 1, 2, 4], seed=1, **goals)
    write_run(tmp_path / "deeper" / "b", [None, 3, 8], seed=2, **goals)
    write_run(tmp_path / "c", [0, 0], lr=0.1)
    write_run(tmp_path / "just begun", [None], lr=0.2)
    (axes,) = plot(tmp_path, x=x, title=r"$\cost$")
    assert cv2.imdecode(np.fromfile(tmp_path / "p.png", np.uint8), cv2.IMREAD_COLOR).std() > 0
    legend = [text.get_text() for text in axes.get_legend().texts]
    assert legend == ["lr=0.0007 (2 seeds)", "lr=0.1 (seed 1)", "95% interval"]
    assert axes.lines[0].get_xydata()[-1].tolist() == [end, 6]
    assert band_at(axes, end) == pytest.approx([6 - 2 * 12.7062, 6 + 2 * 12.7062], abs=1e-3)


def test_an_unfinished_run_leaves_the_mean_where_it_ends(tmp_path, plot):
    for seed, scores in enumerate([[0, 3], [0, 6, 10], [0, 9, 20]]):
        write_run(tmp_path / str(seed), scores, seed=seed, num_frames=200)
    (axes,) = plot(tmp_path, band="range")
    assert axes.lines[0].get_ydata().tolist() == [0, 6, 15]
    assert (band_at(axes, 100), band_at(axes, 200)) == ([3, 9], [10, 20])


def test_each_environment_has_a_panel_with_its_evaluations(tmp_path, plot):
    for seed in 1, 2:
        write_run(tmp_path / f"a{seed}", [1, 2], [seed, 10 * seed], seed=seed, env_name="$A^$")
    write_run(tmp_path / "b", [1, 2], env_name="B")
    first, second = plot(tmp_path)
    assert (first.get_title(), second.get_title()) == ("$A^$", "B")
    (dashed,) = [line for line in first.lines if line.get_linestyle() == "--"]
    assert dashed.get_ydata().tolist() == [1.5, 15] and len(second.lines) == 1


def test_the_mean_of_the_fast_pong_runs_ends_at_their_target(plot):
    (axes,) = plot(ROOT / "results" / "pong-fast", x="time")
    assert axes.lines[0].get_ydata()[-1] >= 18


@pytest.mark.parametrize(
    ("metric", "hint"),
    [("meanscore", "Did you mean mean_score?"), ("eval/mean", "--eval-interval")],
)
def test_a_metric_that_was_not_logged_gets_a_hint(tmp_path, capsys, metric, hint):
    assert call("plot", write_run(tmp_path / "a", [1]), out=tmp_path / "p.png", metric=metric) == 2
    assert hint in capsys.readouterr().err
