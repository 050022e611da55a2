"""What a user of Python sees, above all in a notebook's real kernel."""

import inspect
import os
import pydoc
import re

import nbformat
import pytest
from jupyter_client.manager import run_kernel
from nbclient import NotebookClient

import a2c
from a2c.settings.config import SETTINGS
from a2c.settings.values import as_python
from tests.running import ROOT, rows

POLE = {"env_name": "CartPole-v1", "num_frames": 1600, "eval_episodes": 0}


@pytest.fixture(autouse=True)
def kernels_find_this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def executed(notebook, folder, **options):
    """Returns the outputs of each cell of code."""
    NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def shown(outputs, kind):
    return [each.data[kind] for each in outputs if kind in each.get("data", {})]


def printed(outputs):
    return "".join(each.get("text", "") for each in outputs)


@pytest.mark.slow
def test_the_quickstart_trains_plots_and_films(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "quickstart.ipynb", 4)
    _, training, score, curve, health, film = executed(notebook, tmp_path)
    assert "Updates" not in printed(training) and "Reached num_frames" in printed(training)
    (display,) = shown(training, "text/plain")[:1]
    assert "100%" in display and "200,000 steps" in display
    assert float(shown(score, "text/plain")[-1]) > 200
    assert [len(shown(each, "image/png")) for each in (training, curve, health)] == [1, 1, 1]
    (video,) = shown(film, "text/html")
    assert "data:video/mp4;base64," in video and "score" in printed(film)


TYPO = """\
import gymnasium as gym

class Pole(gym.Wrapper):
    def step(self, action):
        return self.env.step(acton)

a2c.train(a2c.Config(), lambda: Pole(gym.make("CartPole-v1")))
"""


@pytest.mark.slow
def test_a_kernel_shows_figures_once_and_errors_briefly(tmp_path):
    cells = [
        f"import a2c\nagent = a2c.train(a2c.Config(**{POLE}), quiet=True)",
        "figure = a2c.plot(agent)",
        "import matplotlib.pyplot\n%matplotlib inline\na2c.plot([agent])",
        "a2c.play(agent, 'pole.gif');",
        TYPO,
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    quiet, assigned, returned, gif, (*_, error) = executed(notebook, tmp_path, allow_errors=True)
    assert len(quiet) == 1 and printed(quiet).count("\n") == 1
    assert len(shown(assigned, "image/png")) == len(shown(returned, "image/png")) == 1
    assert shown(gif, "image/gif") and (tmp_path / "pole.gif").exists()
    assert "line 5" in error.evalue.splitlines()[0] and "self.env.step(acton)" in error.evalue
    assert "resume" not in error.evalue and "\n".join(error.traceback).count("\n") < 40


@pytest.mark.slow
def test_a_kernel_completes_names_and_settings():
    with run_kernel() as client:
        client.execute("import a2c", reply=True, timeout=100)

        def offers(text):
            return client.complete(text, reply=True, timeout=100)["content"]["matches"]

        assert {"train", "Config", "plot"} <= {name.split(".")[-1] for name in offers("a2c.")}
        assert {"num_frames=", "num_processes="} <= set(offers("a2c.Config(num_"))


def test_help_has_every_public_name_and_every_setting():
    assert set(a2c.__all__) <= set(dir(a2c))
    assert list(inspect.signature(a2c.Config).parameters) == list(SETTINGS)
    text = pydoc.render_doc(a2c.Config, renderer=pydoc.plaintext)
    assert "gamma: the discount factor" in text
    assert all(f" {name}: " in a2c.Config.__doc__ for name in SETTINGS)


@pytest.mark.parametrize(
    ("flags", "python"),
    [
        ("--num-frames must be 5.", "num_frames must be 5."),
        ("Use --preset turbo, or --lr 1e-3.", "Use preset='turbo', or lr=1e-3."),
        (
            "with --normalize-obs and --no-clip-rewards",
            "with normalize_obs=True and clip_rewards=False",
        ),
        ("--device contradicts --no-cuda", "device contradicts no_cuda=True"),
        ("Give --compile auto, or add --video FILE.", "Give compile=None, or add video FILE."),
        ("Raise --lr --gamma.", "Raise lr gamma."),
        ("Run `eval --env-kwargs` on runs/--lr, or pip --user", None),
    ],
)
def test_flags_are_spelt_as_in_python(flags, python):
    assert as_python(flags, SETTINGS) == (python or flags)


def test_errors_and_advice_name_no_flags(tmp_path, capsys):
    with pytest.raises(a2c.UsageError, match=r"^gamma must be"):
        a2c.Config(gamma=2)
    with pytest.raises(a2c.UsageError, match=r"clip_param .*algo='ppo'"):
        a2c.train(a2c.Config(**POLE, clip_param=0.3))
    with pytest.raises(a2c.UsageError, match="preset='turbo'"):
        a2c.Config(algo="sac")
    a2c.train(a2c.Config(**POLE, log_dir=tmp_path), callback=lambda row: False)
    said = capsys.readouterr().err
    assert "a2c.train(a2c.Config(resume=" in said and not re.search(r"\s--\w", said)


def test_an_agent_stands_for_its_run(tmp_path):
    agent = a2c.train(a2c.Config(**POLE, log_dir=tmp_path / "run"))
    latest = tmp_path / "run" / "checkpoints" / "latest.pt"
    assert agent.run_dir == a2c.load(agent).run_dir == a2c.load(latest).run_dir == tmp_path / "run"
    agent.save(tmp_path / "alone.pt")
    assert a2c.load(tmp_path / "alone.pt").run_dir is None

    a2c.train(a2c.Config(resume=agent, num_frames=2400))
    assert rows(agent.run_dir)[-1]["frames"] == 2400
    child = a2c.train(a2c.Config(**POLE, init_from=agent, log_dir=tmp_path / "child"))
    assert child.config.init_from == str(agent.run_dir)

    (axes,) = a2c.plot(agent, tmp_path / "curve.svg").axes
    assert axes.lines[0].get_ydata()[-1] == rows(agent.run_dir)[-1]["mean_score"]
    assert (tmp_path / "curve.svg").exists()
    titles = {axes.get_title() for axes in a2c.plot([agent, child], metric="all").axes}
    assert {"mean_score", "entropy", "explained_variance"} < titles and "approx_kl" not in titles
    health = a2c.plot(agent, tmp_path / "health.png", metric="all")
    assert not any("$" in x.get_text() for axes in health.axes for x in axes.get_yticklabels())
    with pytest.raises(a2c.UsageError, match="steps, time"):
        a2c.plot(agent, x="hours")
