"""The numbers that games report, from their names to the logs."""

import csv

import pytest

import a2c
from a2c.metrics.episodes import format_score
from tests.running import rows
from tests.toy_envs import Counter

STATS = {"coins, gold": 3, "=1+1": 4, "score": 777, "value": 5, "r": 6, "two\nlines": 7}


class Boastful(Counter):
    metadata = {"game_stats": list(STATS)}  # noqa: RUF012

    def step(self, action):
        *result, _ = super().step(action)
        return *result, STATS | ({"sometimes": True} if self.np_random.random() < 0.5 else {})


def test_names_stay_text_and_replace_nothing_of_ours(tmp_path, capsys):
    agent = a2c.train(a2c.Config(log_dir=tmp_path, num_frames=80, info_keys="sometimes"), Boastful)
    (row,) = rows(tmp_path)
    assert (row["mean_score"], row["mean_info_score"], row["mean_coins, gold"]) == (12, 777, 3)
    assert row["mean_value"] != row["mean_info_value"] == 5 and 0 < row["mean_sometimes"] < 1
    header, *games = csv.reader((tmp_path / "monitor.csv").read_text("utf-8").splitlines()[1:])
    assert header[:6] == ["r", "l", "t", "coins, gold", "'=1+1", "info_score"]
    assert len(set(header)) == len(header) and {len(game) for game in games} == {len(header)}
    assert len(capsys.readouterr().out.splitlines()) == 1
    assert a2c.evaluate(agent)["mean_info_score"] == 777


@pytest.mark.parametrize("stats", [["score", "r", "value"], ["r"], []])
def test_a_resumed_monitor_file_keeps_its_columns(tmp_path, monkeypatch, stats):
    monkeypatch.setattr(Boastful, "metadata", {"game_stats": ["value", "r"]})
    a2c.train(a2c.Config(log_dir=tmp_path, num_frames=80, eval_episodes=0), Boastful)
    monkeypatch.setattr(Boastful, "metadata", {"game_stats": stats})
    a2c.train(a2c.Config(resume=tmp_path, num_frames=160), Boastful)
    header, *games = csv.reader((tmp_path / "monitor.csv").read_text("utf-8").splitlines()[1:])
    assert header[3:] == ["info_value", "info_r"] and games[0][3:] == ["5.0", "6.0"]
    assert games[-1][3:] == [f"{STATS[x]:.1f}" if x in stats else "nan" for x in ("value", "r")]
    assert all(f"mean_info_{name}" in rows(tmp_path)[-1] for name in stats)


@pytest.mark.parametrize(
    ("score", "text"),
    [(0.02, "0.02"), (-0.000123456, "-0.000123"), (0, "0.0"), (0.5, "0.5"), (-20.25, "-20.2")],
)
def test_small_scores_keep_their_digits(score, text):
    assert format_score(score, 1) == text
