import csv
import json
import re
import tracemalloc

import pytest

from a2c.experiments.run_logs import find_runs
from a2c.experiments.suites import ATARI_5, RANDOM_AND_HUMAN
from tests.run_logs import write_run
from tests.running import ROOT, call


@pytest.fixture
def compare(capsys, tmp_path):
    """Returns the command's JSON and its notes, for `tmp_path` unless folders are named."""

    def run(*words, **flags):
        assert call("compare", *(words or [tmp_path]), json=True, **flags) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err

    return run


def test_runs_that_differ_only_in_their_seed_form_a_group(tmp_path, compare):
    write_run(tmp_path / "x" / "deep", [0, 3], seed=3, num_workers=2, log_interval=7)
    write_run(tmp_path / "a", [0, 1], seed=1, algo="a2c", gamma=0.99)  # The others lack these.
    write_run(tmp_path / "b", [0, 2], seed=2, device="cpu", eval_interval=5)
    write_run(tmp_path / "c", [0, 9], seed=1, lr=0.1)
    (tmp_path / "x" / "loop").symlink_to(tmp_path)
    (three, one), notes = compare(tmp_path, tmp_path / "a")
    assert three["env_name"] == "Toy-v0" and three["settings"] == {"lr": 7e-4}
    assert (three["seeds"], three["scores"], three["mean"]) == ([1, 2, 3], [1, 2, 3], 2)
    assert three["interval"] == pytest.approx([2 - 2.48414, 2 + 2.48414], abs=1e-5)
    assert (one["settings"], one["interval"]) == ({"lr": 0.1}, None) and "too few" in notes


def test_a_repeated_seed_is_never_counted_as_two(tmp_path, compare):
    for seed in 1, 2:
        for workers, code in (1, "old"), (2, "old"), (2, "new"):
            write_run(tmp_path / code / f"{workers}-{seed}", [1], seed=seed, num_workers=workers)
    groups, _ = compare(tmp_path / "old")
    assert [g["settings"] for g in groups] == [{"num_workers": 1}, {"num_workers": 2}]
    groups, _ = compare()
    assert [group["seeds"] for group in groups] == [[1, 2]] * 3


def test_the_score_at_a_step_comes_only_from_runs_that_got_there(tmp_path, compare):
    write_run(tmp_path / "long", [0, 1, 2, 3], seed=1)
    write_run(tmp_path / "to the last whole update", [0, 1, 4], seed=2)
    write_run(tmp_path / "solved", [0, 9], seed=3, target_score=9)
    write_run(tmp_path / "killed", [0, 1], seed=4, num_frames=300)
    (group,), notes = compare(at=209)
    assert (group["seeds"], group["scores"]) == ([1, 2, 3], [2, 4, 9])
    assert "killed is left out" in notes and "solved stopped at its target" in notes
    groups, notes = compare()  # Final scores after different budgets are not alike.
    assert [g["seeds"] for g in groups] == [[3], [2], [1], [4]] and "killed is unfinished" in notes


def test_a_seed_that_never_reaches_the_target_counts_in_the_median(tmp_path, compare):
    for seed, scores in enumerate([[9, 9, 5, 0], [0, 0, 4, 6], [0, 0, 0, 1]]):
        write_run(tmp_path / str(seed), scores, seed=seed, score_window=2)
    (group,), _ = compare(target=5)
    assert group["steps_to_target"] == [200, 300, None]  # The first two rows' windows are not full.
    assert (group["median_steps_to_target"], group["median_seconds_to_target"]) == (300, 90)
    assert compare(target="Toy-v0=6")[0][0]["median_steps_to_target"] is None


def test_evaluations_can_be_the_score(tmp_path, compare):
    write_run(tmp_path / "a", [0, 1, 2], [5, 7])
    assert compare(metric="eval/mean")[0][0]["scores"] == [7]


def test_each_method_gets_an_interquartile_mean_across_games(tmp_path, compare):
    games = {"ALE/Pong-v5": (-20.7, 14.6), "Toy-v0": (0, 10)}
    for lr, normalised in {0.1: [[0, 0.2], [0.4, 9]], 0.2: [[1, 1], [1, 1]]}.items():
        for game, (name, (low, high)) in enumerate(games.items()):
            for seed, share in enumerate(normalised[game]):
                settings = {"env_name": name, "lr": lr, "seed": seed, "hidden_size": 64 + game}
                write_run(
                    tmp_path / f"{lr}-{game}-{seed}", [low + share * (high - low)], **settings
                )
    groups, notes = compare(score_range="Toy-v0=0,10")
    assert [g["across_games"]["iqm"] for g in groups] == pytest.approx([0.3, 1, 0.3, 1])
    assert groups[1]["across_games"]["interval"] == pytest.approx([1, 1])
    assert "human is 1 on ALE/Pong-v5" in notes and "fewer than 5 seeds" in notes
    assert "worst of these runs is 0 and the best is 1 on Toy-v0" in compare()[1]


def test_a_users_text_stays_text_in_markdown_and_csv(tmp_path, capsys):
    for lr in 0.1, 0.2:
        write_run(tmp_path / str(lr), [-0.02], env_name="=a|b\n*c*", lr=lr, env_kwargs={"k": lr})
    assert call("compare", tmp_path, csv=tmp_path / "t.csv", out=tmp_path / "t.svg") == 0
    table = capsys.readouterr().out.split("\n\n")[0].splitlines()
    cells = [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table]
    assert len(cells) == 4 and cells[2][0] == r"=a\|b\\n\*c\*"
    assert cells[2][1:] == ['env_kwargs={"k": 0.1}, lr=0.1', "1", "-0.02", "too few seeds"]
    with (tmp_path / "t.csv").open(newline="") as file:
        row, _ = csv.DictReader(file)
    assert (row["env_name"], row["mean"], row["lr"]) == ("'=a|b\n*c*", "-0.02", "0.1")
    assert json.loads(row["env_kwargs"]) == {"k": 0.1} and (tmp_path / "t.svg").exists()


def test_the_kept_results_and_released_runs_can_be_compared(compare):
    groups, _ = compare(ROOT / "results" / "pong-fast", ROOT / "tests" / "fixtures")
    (pong,) = [group for group in groups if group["env_name"] == "PongNoFrameskip-v4"]
    assert pong["steps_to_target"] == [704_880, 850_080, 475_520] and len(groups) == 21


def test_score_windows_are_not_pooled(tmp_path, compare):
    for seed, window in enumerate([1, 1, 2]):
        write_run(tmp_path / str(seed), [0, 1], seed=seed, score_window=window)
    assert [(g["settings"], g["seeds"]) for g in compare()[0]] == [
        ({"score_window": 1}, [0, 1]),
        ({"score_window": 2}, [2]),
    ]


def test_only_runs_that_came_equally_far_share_a_final_mean(tmp_path, compare, capsys):
    for seed, scores in enumerate([[0, 1, 8], [0, 1, 6], [0, 1], [0, 3]]):
        write_run(tmp_path / str(seed), scores, seed=seed, num_frames=200)
    assert [(g["settings"], g["mean"]) for g in compare()[0]] == [
        ({"unfinished_at": None}, 7),
        ({"unfinished_at": 100}, 2),
    ]
    assert [g["mean"] for g in compare(at=100)[0]] == [1.5]
    assert call("compare", tmp_path) == 0 and "unfinished_at=100 " in capsys.readouterr().out


def test_an_unfinished_game_is_not_in_the_mean_across_games(tmp_path, compare):
    for game, scores in {"A": [0, 1, 2], "B": [0, 1, 4], "C": [0, 1]}.items():
        write_run(tmp_path / game, scores, env_name=game, num_frames=200)
    finished, _, unfinished = compare(score_range="0,4")[0]
    assert finished["across_games"]["games"] == ["A", "B"] and not unfinished["across_games"]


def test_runs_without_a_history_are_grouped_by_the_paths_that_they_name(tmp_path, compare):
    for seed, source in enumerate(["gone", "gone", "lost", None]):
        write_run(tmp_path / str(seed), [1], seed=seed, init_from=source)
    found = {group["settings"]["init_from"]: group["seeds"] for group in compare()[0]}
    assert found == {"gone": [0, 1], "lost": [2], None: [3]}


def test_a_method_may_start_from_another_agent_in_each_game(tmp_path, compare):
    for game in "AB":
        write_run(tmp_path / f"{game}0", [1], env_name=game)
        write_run(tmp_path / f"{game}1", [3], env_name=game, init_from=f"{game}.pt")
    groups, _ = compare(score_range="0,4")
    assert [g["across_games"]["iqm"] for g in groups] == [0.25, 0.75, 0.25, 0.75]


def row_with(score):
    return f'{{"frames": 50, "seconds": 1, "mean_score": {score}}}'


@pytest.mark.parametrize(
    "line",
    [
        '{"frames": 50, "sec',
        "\0\0\0",
        "[1]",
        *map(row_with, ["9" * 400, "9" * 5000, "1e308", '"3"']),
    ],
    ids=lambda text: text[:20].strip("\0"),
)
def test_damaged_lines_get_one_note(tmp_path, compare, line):
    log = write_run(tmp_path / "a", [1, 2]) / "progress.jsonl"
    assert "is damaged" not in compare()[1]  # A line that is still being written is no damage.
    first, *others = log.read_text("utf-8").split("\n")
    log.write_text("\n".join([first, line, line, *others]))
    (group,), notes = compare(at=99)
    assert group["scores"] == [1] and notes.count("is damaged") == 1
    assert f"{log} is damaged from line 2. Lines left out: 2." in notes


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", "{}", "sets no env_name"),
        ("config.json", "[]", "sets no env_name"),
        ("config.json", '{"env_name": "A", "lr": "x"}', "--lr must be"),
        ("history.json", "{}", "KeyError"),
    ],
)
def test_damaged_settings_get_one_note(tmp_path, compare, name, content, cause):
    (file := write_run(tmp_path / "a", [1]) / name).write_text(content)
    (group,), notes = compare()
    (note,) = [line for line in notes.splitlines() if "is damaged" in line]
    assert group["env_name"] == str(file.parent) and str(file) in note and cause in note


def test_a_log_takes_memory_only_for_the_columns_in_use(tmp_path):
    row = {"frames": 1, "seconds": 1.5, "mean_score": 0.5} | {f"key{i}": 0.5 for i in range(10)}
    (write_run(tmp_path / "a", [1]) / "progress.jsonl").write_text(f"{json.dumps(row)}\n" * 10_000)
    tracemalloc.start()
    try:
        (run,) = find_runs([str(tmp_path)], ["mean_score"])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(run.curves["mean_score"]) == 10_000 and peak < 60 * 10_000


def test_damaged_runs_are_named_and_spoil_no_other(tmp_path, compare):
    write_run(tmp_path / "good", [1, float("nan"), "text"])
    (write_run(tmp_path / "bad", [5], seed=2) / "config.json").write_text('{"lr": [')
    groups, notes = compare()
    assert sorted(group["scores"] for group in groups) == [[1], [5]] and "is damaged" in notes


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "no progress.jsonl in or below nowhere"),
        (["--target", "Other-v0=1"], "these runs are on Toy-v0"),
        (["--score-range", "1"], "must be LOW,HIGH"),
        (["--score-range", "1,1"], "two different"),
        (["--csv", "a/monitor.csv"], "own log"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    assert call("compare", write_run(tmp_path / "a", [1]), *words) == 2
    assert message in capsys.readouterr().err


def test_the_atari_5_estimate_names_its_protocol_and_pools_no_two(tmp_path, compare, capsys):
    for game in ATARI_5:
        random, human = RANDOM_AND_HUMAN[game]
        for seed, share in (1, 0.5), (2, 1.48):  # The mean is 99% of a human's score.
            score = [0, random + share * (human - random)]
            write_run(tmp_path / f"{game}{seed}", score, env_name=f"ALE/{game}-v5", seed=seed)
        write_run(tmp_path / game, [0, random], env_name=f"{game}NoFrameskip-v4")
    groups, _ = compare()
    across = {(g["protocol"].split(",")[0], g["across_games"]["atari_5"]) for g in groups}
    assert dict(across) == pytest.approx(
        {"sticky actions 0.25": 100**0.9653 - 1, "no sticky actions": 0}
    )
    assert all(g["across_games"]["protocol"] == g["protocol"] for g in groups)
    assert call("compare", tmp_path) == 0
    table = capsys.readouterr().out
    assert "84.2%" in table and "Protocol 2: no sticky actions, up to 30 no-ops" in table

    groups, _ = compare(*tmp_path.glob("[BDNP]*1"), tmp_path / "Qbert")
    assert [(g["across_games"] or {}).get("runs") for g in groups] == [4, 4, 4, 4, None]
    assert groups[0]["across_games"]["atari_5"] is None


@pytest.mark.parametrize(
    "other", [{"preset": "fast"}, {"num_frames": 10}, {"frame_size": 42}], ids=str
)
def test_games_that_were_trained_differently_get_no_atari_5_estimate(tmp_path, compare, other):
    for game in ATARI_5:
        settings = other if game == "Qbert" else {}
        write_run(tmp_path / game, [0, 1], env_name=f"ALE/{game}-v5", **settings)
    groups, notes = compare()
    assert {(g["across_games"]["runs"], g["across_games"]["atari_5"]) for g in groups} == {
        (5, None)
    }
    assert f"with different {next(iter(other))}." in notes
