"""Each file in examples/ runs as a user would run it, and the manual quotes it truly."""

import re
import runpy
import subprocess
import sys

import pytest

from tests.running import ROOT

EXPECTED = {
    "encoder.py": (r"Mean score: (.*)", lambda score: float(score) > 40),  # Chance is 22.
    "auxiliary_loss.py": (r"from (.*) to (.*)", lambda first, last: float(last) < float(first) / 2),
    "callback.py": (r"Best evaluation: (.*) on CartPole", lambda best: float(best) > 40),
    "clipped_value_loss.py": (r"(.*)\n$", lambda score: float(score) > 100),
    "saliency.py": (r"Probabilities: \[([^]]*)", lambda text: len(text.split()) == 6),
    "optuna_search.py": (r"Pruned: (\d+) of 6", lambda count: 0 < int(count) < 6),
}
# These need other packages, so `make test-packages` runs them.
OTHERS = ("many_agents.py", "learn_from_keyboard.py")
BOILER = ROOT / "examples" / "boiler.py"
FILES = sorted(x for x in ROOT.glob("examples/*.py") if x.name not in (*OTHERS, BOILER.name))


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_it_runs(file, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, file, ROOT / "results" / "pong" / "agent.pt"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=300)
    pattern, is_right = EXPECTED[file.name]
    assert is_right(*re.search(pattern, output).groups()), output[-300:]
    assert (tmp_path / "saliency.png").exists() == (file.name == "saliency.py")


def test_the_manual_quotes_each_as_it_is():
    page = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
    quotes = dict(re.findall(r"examples/(\w+\.py)\)[^`]*?```python\n(.*?)```", page, re.DOTALL))
    assert quotes.keys() == EXPECTED.keys()
    for name, quote in quotes.items():
        assert quote in (ROOT / "examples" / name).read_text("utf-8"), name


@pytest.mark.slow
def test_the_page_on_your_own_problem_beats_its_baseline_and_runs_its_export(tmp_path, monkeypatch):
    page = (ROOT / "docs" / "your-own-problem.md").read_text(encoding="utf-8")
    *quotes, last_step = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    source = {line.strip() for line in BOILER.read_text(encoding="utf-8").splitlines()}
    assert {line.strip() for quote in quotes for line in quote.splitlines()} <= source
    monkeypatch.chdir(tmp_path)
    example, deployed = runpy.run_path(str(BOILER), run_name="__main__"), {}
    assert example["score"] > 0.85 * example["baseline"]  # Both are costs, below 0.
    exec(last_step, deployed)
    observation = {"celsius": [55.0], "price": [0.12], "clock": [-1.0, 0.0]}
    expected, _ = example["agent"].predict(observation, deterministic=True)
    assert deployed["kilowatts"][0] == pytest.approx(expected, abs=1e-3)
