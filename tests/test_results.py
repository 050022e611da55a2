"""The evidence in results/ is whole, and its agents still play as they did."""

import json

import pytest
from PIL import Image

import a2c
from benchmarks import atari_5, control, figures, mario
from tests.platforms import NEEDS_RETRO
from tests.running import ROOT, call

RESULTS = ROOT / "results"
ENDING = "mario-game/ending.gif"
KEPT = [
    path
    for path in RESULTS.rglob("*")
    if path.is_file() and "runs" not in path.parts[len(RESULTS.parts) :]
]


def named(name):
    paths = sorted(path for path in KEPT if path.name == name)
    return pytest.mark.parametrize("path", paths, ids=lambda p: str(p.parent.relative_to(RESULTS)))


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


@named("record.json")
def test_a_result_says_how_it_came_about(path):
    result = json.loads(path.read_text("utf-8"))
    assert result["command"] and result["commit"] and result["hardware"]
    assert len(result["evaluation"]["scores"]) >= 30
    assert "seed" in json.loads((path.parent / "config.json").read_text("utf-8"))
    last_row = json.loads((path.parent / "progress.jsonl").read_text("utf-8").splitlines()[-1])
    assert last_row["frames"] == result["last_row"]["frames"]


def test_the_atari_5_tables_are_those_of_the_records():
    assert atari_5.table(atari_5.final_scores()) in (ROOT / "README.md").read_text("utf-8")
    for scores in (atari_5.final_scores(), atari_5.equal_time_scores()):
        assert atari_5.table(scores) in (RESULTS / "README.md").read_text("utf-8")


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
    # pretrain-encoder's own picture is a result, and no drawing of one.
    assert drawn == {path for path in pictures if path.name != "reconstructions.png"}
    # The kept film ends with the princess, after the game itself is over.
    assert last_picture(tmp_path / ENDING) == last_picture(RESULTS / ENDING)
