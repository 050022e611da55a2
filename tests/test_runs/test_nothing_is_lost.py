"""Whatever befalls a run folder, training goes on from its newest intact weights."""

import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import a2c
from a2c.runtime.terminal import shell_words
from tests.platforms import MOVES_OPEN_FILES, NEEDS_SYMLINKS
from tests.running import assert_same_run, call, rows, saved, train
from tests.toy_envs import Counter, Toy

TASK = {"env_name": "CartPole-v1", "num_processes": 2, "hidden_size": 4, "no_cuda": True}
TASK |= {"save_interval": 3, "log_interval": 1, "score_window": 2, "vec_env": "serial"}
STEPS, NAMES, LAST_UPDATE = 10, ("latest", "previous", "best"), 100


class Killed(BaseException):
    """Ends a run as SIGKILL would, with no save."""


@cache
def unbroken():
    """Returns the weights after each update of a run that nothing befalls, and its log."""
    weights = {}

    class Noting(a2c.Callback):
        def on_log(self, row=None):
            state = self.agent.policy.state_dict()
            weights[row["update"] if row else 0] = {k: v.clone() for k, v in state.items()}

        on_start = on_log

    with tempfile.TemporaryDirectory() as folder:
        config = a2c.Config(log_dir=folder, num_frames=STEPS * LAST_UPDATE, **TASK)
        a2c.train(config, callback=Noting())
        return weights, [row["entropy"] for row in rows(Path(folder))]


def file_of(folder, name):
    return folder / "checkpoints" / f"{name}.pt"


class RunFolderMachine(RuleBasedStateMachine):
    """Starts, stops, kills, damages, branches and resumes a run, in any order."""

    @initialize(updates=strategies.integers(1, 8))
    def start(self, updates):
        self.root = Path(tempfile.mkdtemp())
        self.folder, self.damaged, self.best_score = self.root / "first", set(), None
        train(self.folder, **TASK, num_frames=STEPS * updates)

    def teardown(self):
        shutil.rmtree(getattr(self, "root", ""), ignore_errors=True)

    def intact(self):
        files = {name: file_of(self.folder, name) for name in NAMES}
        present = (name for name, file in files.items() if file.exists())
        return {
            n: saved(self.folder, n) for n in present if files[n].read_bytes() not in self.damaged
        }

    def next_start(self):
        updates = {n: each["training"]["progress"]["update"] for n, each in self.intact().items()}
        return updates.get("latest", max(updates.values(), default=None))

    def launch(self, start, more, writes_left, **how):
        """Trains `more` updates from `start`, unless it is killed before one of its writes."""
        replace, seen = os.replace, []

        def dying(*paths):
            nonlocal writes_left
            if (writes_left := writes_left - 1) < 0:
                raise Killed
            replace(*paths)

        config = a2c.Config(**TASK, num_frames=STEPS * (start + more), **how)
        with patch("os.replace", dying), suppress(Killed):
            a2c.train(config, callback=seen.append)
            assert seen[-1]["update"] == start + more
        assert not seen or seen[0]["update"] == start + 1

    @rule(
        more=strategies.integers(1, 7),
        writes=strategies.sampled_from([99, 99, *range(9)]),
        way=strategies.sampled_from(["folder", "latest.pt", "auto"]),
    )
    def resume(self, more, writes, way):
        how = {"resume": self.folder if way == "folder" else file_of(self.folder, "latest")}
        how = {"auto_resume": True, "log_dir": self.folder} if way == "auto" else how
        if (start := self.next_start()) is None:
            with pytest.raises(a2c.UsageError):
                a2c.train(a2c.Config(**TASK, **how, num_frames=STEPS))
        else:
            self.launch(start, more, writes, **how)
            assert self.next_start() >= start

    @rule(
        name=strategies.sampled_from(NAMES), harm=strategies.sampled_from(["cut", "zero", "remove"])
    )
    def damage(self, name, harm):
        if not (file := file_of(self.folder, name)).exists():
            return
        self.best_score = None if name == "best" else self.best_score
        content = file.read_bytes()
        file.unlink()
        if harm != "remove":
            self.damaged.add(spoilt := content[:-99] if harm == "cut" else bytes(len(content)))
            file.write_bytes(spoilt)

    @precondition(lambda self: self.intact())
    # A branch begins with its second write, the checkpoint. Its history comes before that.
    @rule(data=strategies.data(), writes=strategies.sampled_from([99, *range(2, 8)]))
    def branch(self, data, writes):
        name = data.draw(strategies.sampled_from(sorted(self.intact())))
        start = self.intact()[name]["training"]["progress"]["update"]
        old, self.folder = self.folder, Path(tempfile.mkdtemp(dir=self.root))
        before, self.best_score = {f: f.read_bytes() for f in old.rglob("*.*")}, None
        self.launch(start, 2, writes, resume=file_of(old, name), log_dir=self.folder)
        assert self.next_start() >= start
        assert before == {file: file.read_bytes() for file in old.rglob("*.*")}

    @invariant()
    def every_checkpoint_is_on_the_unbroken_runs_path(self):
        weights, entropies = unbroken()
        for each in self.intact().values():
            expected = weights[each["training"]["progress"]["update"]]
            torch.testing.assert_close(each["model"], expected, rtol=0, atol=0)
        log = rows(self.folder) if (self.folder / "progress.jsonl").exists() else []
        assert all(row["entropy"] == entropies[row["update"] - 1] for row in log)
        assert [row["update"] for row in log] == sorted({row["update"] for row in log})

    @invariant()
    def the_best_score_never_falls(self):
        if best := self.intact().get("best"):
            assert (best["training"]["best_score"] or 0) >= (self.best_score or 0)
            self.best_score = best["training"]["best_score"]


TestRunFolder = pytest.mark.slow(RunFolderMachine.TestCase)
TestRunFolder.settings = settings(max_examples=40, stateful_step_count=8)

LONG = TASK | {"num_frames": 200}


@pytest.fixture
def half(tmp_path):
    return train(tmp_path / "run", **TASK, num_frames=100)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), **LONG)


@pytest.mark.parametrize("named", [".", "checkpoints/best.pt"])
def test_a_damaged_latest_is_set_aside_with_a_notice(half, whole, named, capsys):
    file_of(half, "latest").write_bytes(b"PK")
    assert call("eval", half, episodes=1) == 0
    assert "latest.pt is damaged, so " in capsys.readouterr().err
    assert call(resume=half / named, log_dir=half, num_frames=200) == 0
    assert [file.read_bytes() for file in half.glob("checkpoints/*.damaged")] == [b"PK"]
    assert_same_run(half, whole)


def test_an_earlier_checkpoint_never_replaces_an_intact_latest(half):
    with pytest.raises(a2c.UsageError, match="already holds a run"):
        train(half, resume=file_of(half, "previous"))


def test_a_newer_format_is_no_damage(half):
    torch.save(saved(half) | {"format_version": 99}, file_of(half, "latest"))
    with pytest.raises(a2c.UsageError, match="newer checkpoint format"):
        train(half, resume=half)


def test_config_and_best_alone_continue_from_best(half, capsys):
    best = saved(half, "best")["training"]["progress"]["update"]
    for file in half.rglob("*.*"):
        if file.name not in ("config.json", "best.pt"):
            file.unlink()
    assert call(resume=half, num_frames=200) == 0
    assert f"best.pt, from update {best}, takes its place" in capsys.readouterr().err
    assert rows(half)[0]["update"] == best + 1 > 1


def test_auto_resume_takes_the_named_file_where_the_folder_has_no_checkpoint(half, whole, tmp_path):
    (branch := tmp_path / "branch").mkdir()
    shutil.copy(half / "config.json", branch)
    seen, how = [], {"resume": file_of(half, "latest"), "auto_resume": True, "log_dir": branch}
    a2c.train(a2c.Config(**how, num_frames=200), callback=seen.append)
    assert seen[0]["update"] == 11
    assert_same_run(branch, whole)


@pytest.mark.parametrize(
    "measures", [({}, {"eval_interval": 10}), ({"eval_interval": 50}, {"eval_interval": None})]
)
def test_a_collapse_does_not_replace_best_when_the_measure_changes(tmp_path, measures):
    task = {"env_name": "CartPole-v1", "normalize_obs": True, "score_window": 20}
    task = task | {"normalize_rewards": False, "eval_episodes": 10}
    run = train(tmp_path, **task, **measures[0], target_score=60, num_frames=100_000)
    frames = rows(run)[-1]["frames"]
    ruin = {"resume": run, "lr": 1.0, "entropy_coef": 0, "target_score": None}
    a2c.train(a2c.Config(**ruin, num_frames=frames + 4000, log_dir=run))
    best = saved(run, "best")
    a2c.train(a2c.Config(resume=run, **measures[1], num_frames=frames + 6000))
    assert rows(run)[-1]["mean_score"] < 15 < saved(run, "best")["training"]["best_score"]
    torch.testing.assert_close(saved(run, "best")["model"], best["model"], rtol=0, atol=0)


def during_a_run(folder, deed):
    config = a2c.Config(log_dir=folder, **LONG)
    a2c.train(config, callback=lambda row: deed() if row["update"] == 7 else None)


@MOVES_OPEN_FILES
def test_a_renamed_folder_is_followed(tmp_path, whole):
    during_a_run(tmp_path / "old", lambda: (tmp_path / "old").rename(tmp_path / "new"))
    assert [path.name for path in tmp_path.iterdir()] == ["new"]
    assert_same_run(whole, tmp_path / "new")


@MOVES_OPEN_FILES
def test_a_deleted_folder_still_gets_the_agent(tmp_path, whole):
    during_a_run(run := tmp_path / "run", lambda: shutil.rmtree(run))
    assert saved(run, "best") and call("eval", run, episodes=1) == 0
    torch.testing.assert_close(saved(run)["model"], saved(whole)["model"], rtol=0, atol=0)


@MOVES_OPEN_FILES
def test_a_deleted_lock_changes_nothing(tmp_path, whole):
    during_a_run(run := tmp_path / "run", (run / ".lock").unlink)
    assert_same_run(whole, run)


@MOVES_OPEN_FILES
def test_a_run_never_saves_into_another_that_has_taken_its_path(tmp_path, whole):
    run, before = tmp_path / "run", {}

    def replace_it():
        shutil.rmtree(run)
        train(run, **TASK, num_frames=10)
        before.update({file: file.read_bytes() for file in run.rglob("*.pt")})

    during_a_run(run, replace_it)
    assert before == {file: file.read_bytes() for file in run.rglob("*.pt")}
    (new,) = tmp_path.glob("run-*")
    torch.testing.assert_close(saved(new)["model"], saved(whole)["model"], rtol=0, atol=0)


@pytest.mark.parametrize("log_dir", ["run", None])
def test_an_environment_that_changes_directory_moves_nothing(tmp_path, monkeypatch, log_dir):
    (assets := tmp_path / "assets").mkdir()
    monkeypatch.chdir(tmp_path)
    a2c.train(a2c.Config(log_dir=log_dir, num_frames=80), lambda: os.chdir(assets) or Counter())
    assert Path.cwd() == tmp_path and not list(assets.iterdir())
    assert len(list(tmp_path.rglob("latest.pt"))) == 1


@pytest.mark.parametrize(
    "link", [pytest.param(Path.symlink_to, marks=NEEDS_SYMLINKS), Path.hardlink_to]
)
@pytest.mark.parametrize(
    "name",
    ["progress.jsonl", "monitor.csv", "config.json", ".lock", "checkpoints/.latest.pt.partial"],
)
def test_nothing_is_written_through_a_link(half, tmp_path, name, link):
    (outside := tmp_path / "outside").write_text("private\n" * 50)
    (half / name).unlink(missing_ok=True)
    link(half / name, outside)
    assert call(resume=half, num_frames=200) == 0
    assert outside.read_text("utf-8") == "private\n" * 50
    assert not any(b"private" in f.read_bytes() for f in half.rglob("*") if f.is_file())


@NEEDS_SYMLINKS
def test_a_folder_of_links_can_be_branched_and_leaves_their_targets(half, whole, tmp_path):
    before = {file: file.read_bytes() for file in half.rglob("*") if file.is_file()}
    (linked := tmp_path / "linked").mkdir()
    for path in half.iterdir():
        (linked / path.name).symlink_to(path)
    assert call(resume=linked, num_frames=200) == 2
    assert call(resume=linked, log_dir=tmp_path / "branch", num_frames=200) == 0
    assert before == {file: file.read_bytes() for file in half.rglob("*") if file.is_file()}
    assert_same_run(whole, tmp_path / "branch")


def test_a_save_waits_for_a_reader_where_the_system_needs_that(tmp_path, monkeypatch):
    monkeypatch.setattr("a2c.runs.folder.SECONDS_FOR_A_READER", 10)
    refusals, replace = [PermissionError] * 3, os.replace

    def refusing(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", refusing)
    assert saved(train(tmp_path, **TASK, num_frames=10)) and not refusals


def test_the_resume_hint_has_windows_quotes_there(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    assert shell_words([r"C:\my runs\a", r"C:\b"]) == r'"C:\my runs\a" C:\b'


def test_a_long_game_of_wide_actions_keeps_checkpoints_small(tmp_path, monkeypatch):
    class Wide(Toy):
        action_space = Box(-1, 1, (100,))

    monkeypatch.setattr("a2c.rollouts.action_log.MAX_BYTES_PER_ENV", 40_000)
    config = a2c.Config(
        log_dir=tmp_path, num_processes=1, num_steps=50, save_interval=2, num_frames=150
    )
    a2c.train(config, Wide)
    played = [
        saved(tmp_path, name)["training"]["collector"]["journal"]["played"][0] for name in NAMES[:2]
    ]
    assert played[0] is None and len(played[1]) == 40_000


def test_very_many_actions_are_in_the_memory_estimate(monkeypatch):
    class Vast(Toy):
        action_space = Discrete(10**6)

    monkeypatch.setattr("a2c.startup.memory.usable_memory", lambda: 2**30)
    with pytest.raises(a2c.UsageError, match="for the 1,000,000 actions"):
        a2c.resolve(a2c.Config(no_cuda=True), Vast)
    monkeypatch.setattr("a2c.startup.memory._learns_on_cuda", lambda config: True)
    assert a2c.resolve(a2c.Config(no_cuda=True), Vast).num_processes == 16


def test_a_downloaded_file_beside_config_json_must_be_named(half, tmp_path, capsys):
    (flat := tmp_path / "flat").mkdir()
    shutil.copy(half / "config.json", flat)
    file = shutil.copy(file_of(half, "latest"), flat / "best (1).pt")
    assert call(resume=flat) == 2 and "name it" in capsys.readouterr().err
    assert call(resume=file, log_dir=tmp_path / "new", num_frames=200) == 0
    assert rows(tmp_path / "new")[0]["update"] == 11


def test_going_back_to_an_earlier_checkpoint_keeps_a_later_one(half):
    train(half, resume=half, num_frames=120)
    earlier = shutil.copy(file_of(half, "previous"), half / "checkpoints" / "mine.pt")
    train(half, resume=half, num_frames=200)
    file_of(half, "latest").write_bytes(b"")
    train(half, resume=earlier, num_frames=130)
    assert saved(half, "previous-update-18")


def test_best_is_kept_when_its_score_cannot_be_compared(tmp_path):
    task = {"env_name": "Pendulum-v1", "num_processes": 2, "score_window": 2}
    best = saved(run := train(tmp_path, **task, num_frames=400), "best")
    train(run, resume=run, num_frames=500, max_episode_length=5)
    assert saved(run, "best")["training"]["best_score"] > best["training"]["best_score"]
    torch.testing.assert_close(saved(run, "best-update-40")["model"], best["model"], rtol=0, atol=0)


def test_an_environments_own_handler_does_not_skip_the_save(tmp_path, request):
    before = signal.signal(signal.SIGTERM, lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGTERM, before))

    def simulator_client():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        return Counter()

    config = a2c.Config(log_dir=tmp_path, num_frames=800, vec_env="serial")
    a2c.train(config, simulator_client, callback=lambda row: signal.raise_signal(signal.SIGTERM))
    assert saved(tmp_path)["training"]["progress"]["update"] == 1


@NEEDS_SYMLINKS
def test_a_link_in_place_of_wandbs_folder_is_refused(half, tmp_path, capsys):
    (half / "wandb").symlink_to(tmp_path)
    assert call(resume=half, num_frames=110) == 2 and "wandb is a link" in capsys.readouterr().err
