"""The evidence in results/ is whole, and its agents still play as they did."""

import json
import sys

import pytest
from PIL import Image

import a2c
from benchmarks import atari_5, control, figures, mario, record
from tests.platforms import NEEDS_RETRO
from tests.running import ROOT, call

RESULTS = ROOT / "results"
ENDING = "mario-game/ending.gif"
KEPT = [
    path
    for path in RESULTS.rglob("*")
    if path.is_file() and "runs" not in path.parts[len(RESULTS.parts) :]
]


def last_picture(gif):
    with Image.open(gif) as film:
        film.seek(film.n_frames - 1)
        return film.convert("RGB").tobytes()


def evaluation(capsys, agent, **flags):
    assert call("eval", RESULTS / agent, json=True, **flags) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("agent", ["pong/agent.pt", "pong-fast/agent.pt"])
def test_a_pong_agent_leads_after_700_steps(agent, capsys):
    """Chance is about 15 points behind by then."""
    assert evaluation(capsys, agent, episodes=2, max_episode_length=700)["mean"] >= 3


@pytest.mark.slow
def test_the_turbo_agent_wins_with_sticky_actions(capsys):
    result = evaluation(capsys, "pong-turbo/agent.pt", episodes=2)
    assert result["env_name"] == "ALE/Pong-v5" and result["mean"] > 0


@pytest.mark.slow
@NEEDS_RETRO
def test_the_mario_agents_get_far(capsys):
    assert evaluation(capsys, "mario-fast/agent.pt", episodes=2)["mean_distance"] > 2000
    assert evaluation(capsys, "mario-turbo/4-4/agent.pt", episodes=2)["flag_rate"] >= 0.5
    assert a2c.load(RESULTS / "mario-noise/1-1/agent.pt").config.sticky_actions == 0.25
    assert evaluation(capsys, "mario-noise/1-1/agent.pt", episodes=6)["flag_rate"] >= 0.5


@pytest.mark.slow
@NEEDS_RETRO
def test_one_agent_finishes_the_whole_game(capsys):
    assert evaluation(capsys, "mario-game/agent.pt", episodes=1)["mean_stages_cleared"] == 32


@pytest.mark.slow
def test_a_run_is_recorded_with_its_command_its_curve_and_its_evaluations(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "RESULTS", tmp_path)
    monkeypatch.setattr(record, "RECORDS", tmp_path / "records.jsonl")
    monkeypatch.setattr(record, "current_commit", lambda: "abc1234")
    record.RECORDS.write_text('{"name": "z"}\n{"name": "pole", "steps": 1}\n')
    flags = "--env-name CartPole-v1 --num-frames 4000 --eval-episodes 0"
    monkeypatch.setattr(sys, "argv", ["record", "--also=--deterministic", "pole", *flags.split()])
    record.main()
    pole, other = record.records().values()
    assert pole["command"] == f"python run_a2c.py {flags}" and pole["commits"] == ["abc1234"]
    assert pole["curve"]["steps"][-1] == pole["steps"] == 4000 and other == {"name": "z"}
    for played in (pole["evaluation"], pole["also"]):
        assert played["mean"] == pytest.approx(sum(played["scores"]) / 30, abs=0.01)


def test_each_record_says_how_it_came_about():
    for each in record.records().values():
        assert each["command"] and each["commits"] and each["hardware"]
        assert len(each["evaluation"]["scores"]) >= 30


def test_the_atari_5_table_is_that_of_the_records():
    for page in (ROOT / "README.md", RESULTS / "README.md"):
        assert atari_5.table(atari_5.final_scores()) in page.read_text("utf-8")


def test_the_control_table_is_that_of_the_records():
    for page in (ROOT / "README.md", RESULTS / "README.md"):
        assert control.table() in page.read_text("utf-8")


@pytest.mark.parametrize("table", [mario.table, mario.noise_table])
def test_the_mario_tables_are_those_of_the_records(table):
    assert table() in (RESULTS / "README.md").read_text("utf-8")


def test_the_results_stay_under_25_mb():
    assert sum(path.stat().st_size for path in KEPT) < 25e6


@pytest.mark.slow
def test_one_command_redraws_every_figure(tmp_path):
    figures.redraw(tmp_path)
    drawn = {path.relative_to(tmp_path) for path in tmp_path.rglob("*.*")}
    pictures = {path.relative_to(RESULTS) for path in KEPT if path.suffix in (".png", ".gif")}
    assert drawn == pictures
    # The kept film ends with the princess, after the game itself is over.
    assert last_picture(tmp_path / ENDING) == last_picture(RESULTS / ENDING)
