"""The folder that `export` writes for the Hub, and its model card."""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import chdir
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from huggingface_hub import ModelCard
from imageio_ffmpeg import count_frames_and_secs
from stable_baselines3.common.env_util import make_vec_env

import a2c
from a2c.settings.allow_list import AllowList
from tests.running import ROOT, TOY, call, same_weights, saved, train
from tests.toy_envs import Thermostat

SMALL = {"num_frames": 400, "num_processes": 4, "hidden_size": 8, "log_interval": 5}
ROOM = SMALL | {"env_name": TOY + "Thermostat-v0"}


class Noted(gym.Wrapper):
    """Takes any arguments, and keeps them as its state."""

    def __init__(self, env, **notes):
        super().__init__(env)
        self.notes = notes

    def state_dict(self):
        return self.notes

    def load_state_dict(self, state):
        self.notes = state


class Activated(torch.nn.Sequential):
    def __init__(self, space, activation="Tanh"):
        super().__init__(torch.nn.Linear(space.shape[0], 4), getattr(torch.nn, activation)())


gym.register("Notebook-v0", lambda render_mode=None, **notes: Thermostat(render_mode))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), **ROOM, eval_episodes=3, save_interval=5)


@pytest.fixture(scope="module")
def published(run, tmp_path_factory):
    out = tmp_path_factory.mktemp("hub") / "new" / "room-v1.0"
    assert call("export", run, out=f"{out}/") == 0
    return out


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def card_of(folder):
    return ModelCard.load(folder / "README.md")


def run_the_cards_code(folder, capsys):
    """Returns the number that each block of Python prints."""
    capsys.readouterr()
    with chdir(folder):
        for code in re.findall(r"(?s)```python\n(.*?)```", card_of(folder).text):
            exec(code, {})
    return [float(line) for line in capsys.readouterr().out.split()]


def test_the_card_has_the_hubs_metadata_and_lines_that_repeat_its_score(published, capsys):
    card, result = card_of(published), a2c.evaluate(published)
    assert card.data.pipeline_tag == "reinforcement-learning"
    assert card.data.library_name == "vectorised-a2c"
    assert {"Thermostat-v0", "deep-reinforcement-learning"} < set(card.data.tags)
    (entry,) = card.data.eval_results
    assert (entry.task_type, entry.dataset_type) == ("reinforcement-learning", "Thermostat-v0")
    assert entry.metric_type == "mean_reward" and result["std"] > 0
    assert entry.metric_value == f"{result['mean']:.2f} +/- {result['std']:.2f}"
    for words in ("{:.2f} to {:.2f}".format(*result["interval"]), "10 whole games", "sampled"):
        assert words in card.text
    assert run_the_cards_code(published, capsys) == [result["mean"]]
    assert count_frames_and_secs(published / "replay.mp4")[0] == 8


def test_python_writes_the_same_files_as_the_command(run, published, tmp_path):
    a2c.export(run, tmp_path / "from-run")
    a2c.load(run).save(tmp_path / "from-agent")
    a2c.export(published, tmp_path / "from-export")
    for folder in tmp_path.iterdir():
        assert contents(folder) == contents(published), folder.name


def test_the_score_is_of_the_weights_that_are_exported(run, tmp_path):
    agent = a2c.load(run)
    with torch.no_grad():
        for weights in agent.policy.actor.parameters():
            weights.mul_(-100)
    a2c.export(agent, tmp_path, episodes=4, deterministic=True, seed=5)
    mean = a2c.evaluate(agent, 4, deterministic=True, seed=5)["mean"]
    assert mean != a2c.evaluate(run, 4, deterministic=True, seed=5)["mean"]
    assert a2c.evaluate(tmp_path, 4, deterministic=True, seed=5)["mean"] == mean
    text = card_of(tmp_path).text
    assert f"**{mean:.2f}**" in text and "4 whole games" in text and "the likeliest" in text
    assert "trained for" not in text and not (tmp_path / "progress.jsonl").exists()
    assert not (tmp_path / "result.json").exists()  # The run's own evaluations sample.


def test_saving_from_a_callback_leaves_the_run_as_it_would_be(run, tmp_path):
    class Saver(a2c.Callback):
        def on_log(self, row):
            if row["update"] == 5:
                self.agent.save(tmp_path / "out")

    config = a2c.Config(log_dir=tmp_path / "run", **ROOM, eval_episodes=0, no_cuda=True)
    a2c.train(config, callback=Saver())
    assert same_weights(run, tmp_path / "run") and card_of(tmp_path / "out").data.eval_results


def test_every_command_takes_the_folder(run, published, tmp_path, capsys):
    before = contents(published)
    assert call("eval", published, episodes=1) == call("eval", published.parent, episodes=1) == 0
    assert call("play", published, video=tmp_path / "a.gif") == 0
    assert call("export", published, out=tmp_path / "a.pt") == 0
    assert call("plot", published, out=tmp_path / "a.png") == 0
    output = capsys.readouterr()
    assert "missing" not in output.err and output.out.count("mean score") == 2
    started = train(tmp_path / "next", **ROOM | {"num_frames": 20}, init_from=published, lr=0)
    key = next(name for name in saved(started)["model"] if name.startswith("actor"))
    assert saved(started)["model"][key].equal(saved(run, "agent")["model"][key])
    capsys.readouterr()
    for folders, source in (([published], published), ([published, run], run)):
        assert call("compare", *folders, json=True) == 0
        (group,) = json.loads(capsys.readouterr().out)
        assert group["mean"] == json.loads((source / "result.json").read_text("utf-8"))["mean"]
    assert call(resume=published) == call(log_dir=published, auto_resume=True) == 2
    assert capsys.readouterr().err.count("--init-from") == 2
    assert call(log_dir=published) == call("export", run, out=published / "agent.pt") == 2
    assert contents(published) == before


PRIVATE = {
    "pwd": "hunter2",
    "command": ["--password", "hunter3", "-I/home/ada/include"],
    "login": {"name": "hunter4", "attempts": 3},
    "weights": {"/home/ada/maze.txt": 1},
}
NUMBERS = {"size": 5, "is_wet": True, "shape": [2, 3.5], "limits": {"speed": 1}, "seed": None}


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    """A run with text in its arguments, its wrapper's state, its parent and its history."""
    folder = tmp_path_factory.mktemp("private")
    settings = SMALL | {"env_name": "Notebook-v0", "env_kwargs": PRIVATE | NUMBERS}
    parent = train(folder / "parent", **settings | {"env_kwargs": {"old": "hunter5"}})
    own = train(folder / "own", **settings, init_from=parent, env_wrapper=[(Noted, PRIVATE)])
    return train(own, resume=own, lr=0.1, num_frames=500)


def test_nothing_but_numbers_and_flags_is_published(private, tmp_path, capsys):
    a2c.export(private, tmp_path / "out", env_kwargs={"more": "hunter6"})
    said = capsys.readouterr().err.splitlines()[-2]
    assert all(name in said for name in (*PRIVATE, "more", "init_from"))
    a2c.export(private, tmp_path / "agent.onnx")
    for name, content in contents(tmp_path).items():
        for text in (private.parent, ROOT, sys.prefix, "hunter", "/home/ada"):
            assert str(text).encode() not in content, name
    config = a2c.load(tmp_path / "out").config
    assert config.env_kwargs == NUMBERS and config.env_wrapper == (f"{__name__}:Noted",)


def test_a_command_names_the_arguments_that_it_lacks(private, tmp_path, capsys):
    a2c.export(private, out := tmp_path / "out", publish_args="login,weights")
    again = {"config": out / "config.json", "log_dir": tmp_path / "again"}
    assert call(**again) == 2 and "--init-from was not published" in capsys.readouterr().err
    assert call("eval", out) == call(**again, init_from=out) == 2
    assert capsys.readouterr().err.count("without its argument pwd, command.") == 2
    given = {"pwd": "mine", "command": []}
    with pytest.raises(
        a2c.UsageError, match=r"Give: env_wrapper .*:Noted {\W+pwd\W+\.\.\..*attempts\W+3"
    ):
        a2c.make_env(out, env_kwargs=given)
    env = a2c.make_env(out, env_kwargs=given, env_wrapper=[(Noted, given)])
    assert env.get_wrapper_attr("notes") == PRIVATE | given


def test_state_that_was_left_out_is_named_and_other_wrappers_need_no_arguments(
    private, tmp_path, capsys
):
    a2c.export(private, out := tmp_path / "out")
    agent = a2c.load(out)
    assert "published without the state" in capsys.readouterr().err
    wrappers = ["gymnasium.wrappers:RecordEpisodeStatistics", (Noted, PRIVATE)]
    assert a2c.evaluate(agent, env_kwargs=PRIVATE, env_wrapper=wrappers)["lengths"]


def test_an_unpublished_argument_of_the_network_can_be_given(tmp_path):
    run = train(tmp_path / "run", **ROOM, network=Activated, network_kwargs={"activation": "ReLU"})
    a2c.export(run, out := tmp_path / "out")
    with pytest.raises(a2c.UsageError, match=r"activation\. Give: network_kwargs"):
        a2c.load(out)
    assert a2c.evaluate(out, network_kwargs={"activation": "ReLU"}) == a2c.evaluate(run)


def test_a_name_that_the_agent_lacks_is_refused(private, tmp_path):
    for out in ("out", "agent.onnx"):
        with pytest.raises(a2c.UsageError, match=r"no such argument\. Did you mean login"):
            a2c.export(private, tmp_path / out, publish_args=["logn"])
    assert not list(tmp_path.iterdir())


def test_text_that_is_named_is_published_as_it_is_and_stays_text(tmp_path, capsys):
    hostile = "x`\n```\n---\n# Hi {{ 7*7 }} {% raw %} <script>alert(1)</script> | \u2028 é😀"
    notes = {"topic": "/robot/arm", "text": hostile}
    settings = SMALL | {"env_name": "Notebook-v0", "env_kwargs": notes}
    own = train(tmp_path / "own", **settings, env_wrapper=[(Noted, notes)])
    out = tmp_path / "out"
    assert call("export", own, out=out, publish_args="topic,text") == 0
    assert "Left out" not in capsys.readouterr().err
    assert a2c.load(out).config.env_kwargs == notes
    assert a2c.make_env(out).get_wrapper_attr("notes") == notes
    text = card_of(out).text
    assert text.isascii() and "<" not in text and "{{ 7*7 }}" in text
    assert re.findall(r"(?m)^#+ \w+", text) == ["# A2C", "## Score", "## Use"]
    assert text.count("```") == 2 and "\n---" not in text
    assert json.loads(re.search(r"environment's arguments: `(.*)`", text)[1]) == notes
    assert len(run_the_cards_code(out, capsys)) == 1


def test_an_earlier_export_is_replaced_and_nothing_of_the_users(run, published, tmp_path, capsys):
    shutil.copytree(published, out := tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    blind = train(tmp_path / "blind", **SMALL, env_name=TOY + "Masked-v0")
    assert call("export", blind, out=out) == 0
    assert "no video" in capsys.readouterr().err and "replay.mp4" not in card_of(out).text
    assert contents(out).keys() ^ contents(published).keys() == {"notes.txt", "replay.mp4"}
    assert len(run_the_cards_code(out, capsys)) == 1

    with (out / "README.md").open("a") as card:
        card.write("My own words.")
    before = contents(tmp_path)
    for folder in (out, blind, blind / "checkpoints", f"{out}/notes.txt/", out / "a.zip"):
        assert call("export", run, out=folder) == 2
    assert "an edited README.md" in capsys.readouterr().err and contents(tmp_path) == before


@pytest.mark.parametrize("fault", ["card", "move", "signal"])
def test_a_failed_export_changes_nothing(run, published, tmp_path, monkeypatch, fault):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    def fsync(descriptor):
        if list(tmp_path.rglob(".README.md.partial")):
            full_disk()

    def rename(source, target, rename=Path.rename):
        is_new = "new" in (source.name, source.parent.name) and source.name != "agent.pt"
        return full_disk() if is_new else rename(source, target)

    def play(env, action, play=Thermostat.play):
        if env.render_mode and env.t == 2:
            signal.raise_signal(signal.SIGTERM)
        return play(env, action)

    faults = {"card": (os, "fsync", fsync), "move": (Path, "rename", rename)}
    monkeypatch.setattr(*faults.get(fault, (Thermostat, "play", play)))
    shutil.copytree(published, tmp_path / "earlier")
    before = contents(tmp_path), sorted(tmp_path.rglob("*"))
    for name in ("earlier", "fresh"):
        status = call("export", run, out=tmp_path / name, seed=3, episodes=2)
        assert status == (128 + signal.SIGTERM if fault == "signal" else 1)
    assert (contents(tmp_path), sorted(tmp_path.rglob("*"))) == before


def test_bad_requests_are_refused_before_the_agent_is_read(tmp_path, monkeypatch, capsys):
    assert call("export", "no-run", out=tmp_path / "a.pt", episodes=3) == 2
    assert "--episodes is for" in capsys.readouterr().err
    with pytest.raises(a2c.UsageError, match="episodes must be"):
        a2c.export("no-run", tmp_path / "out", episodes=0)
    monkeypatch.setattr("a2c.runs.output_files.find_spec", lambda name: name != "huggingface_hub")
    assert call("export", "no-run", out=tmp_path / "out") == 2
    assert 'pip install ".[hub]"' in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_an_environment_from_python_is_played_where_it_is_at_hand(tmp_path, capsys):
    agent = a2c.train(a2c.Config(log_dir=tmp_path / "run", **SMALL, eval_episodes=3), Thermostat)
    agent.save(live := tmp_path / "live")
    assert "10 whole games" in card_of(live).text and (live / "replay.mp4").exists()
    assert "Thermostat" in card_of(live).data.tags and run_the_cards_code(live, capsys) == []

    a2c.export(tmp_path / "run", other := tmp_path / "other")
    assert card_of(other).data.eval_results is None and "no score" in capsys.readouterr().err

    one = Thermostat()
    a2c.export(tmp_path / "run", shared := tmp_path / "shared", env=lambda: one)
    assert json.loads((shared / "result.json").read_text("utf-8"))["lengths"] == [8] * 10


def test_a_vector_environments_agent_is_scored_in_one_that_is_named_or_given(tmp_path, capsys):
    agent = a2c.train(a2c.Config(log_dir=tmp_path / "run", **SMALL), make_vec_env(Thermostat, 4))
    a2c.export(agent, tmp_path / "out", env_name=ROOM["env_name"])
    mean = a2c.evaluate(agent, env=Thermostat)["mean"]
    assert run_the_cards_code(tmp_path / "out", capsys) == [mean]
    a2c.export(agent, tmp_path / "out", env=(vector := make_vec_env(Thermostat, 4)))
    assert f"**{a2c.evaluate(agent, env=vector)['mean']:.2f}**" in card_of(tmp_path / "out").text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "changes", "lines"),
    [
        (
            {"env_name": "ALE/Pong-v5", "noop_max": 7, "env_kwargs": {"full_action_space": True}},
            {},
            [
                '"repeat_action_probability": 0.25',
                '"noop_max": 7',
                '"full_action_space": true',
                '"max_num_frames_per_episode": 108000',
            ],
        ),
        (
            {"world": 1, "action_type": "right"},
            {"sticky_actions": 0.5},
            ['"repeat_action_probability": 0.5', '"action_type": "right"'],
        ),
    ],
)
def test_an_emulators_card_gives_the_protocol_as_played(tmp_path, capsys, settings, changes, lines):
    small = SMALL | {"num_frames": 5, "num_processes": 1, "frame_size": 36, "vec_env": "serial"}
    run = train(tmp_path / "run", **small, **settings, max_episode_length=20)
    assert call("export", run, out=tmp_path / "out", episodes=1, **changes) == 0
    text = card_of(tmp_path / "out").text
    assert [line for line in [*lines, "20 steps", "none for one game"] if line not in text] == []
    assert len(run_the_cards_code(tmp_path / "out", capsys)) == 1


@pytest.mark.slow
def test_an_emulators_text_argument_stays_out_of_the_card(tmp_path):
    small = SMALL | {"num_frames": 5, "num_processes": 1, "frame_size": 36, "vec_env": "serial"}
    game = {"world": 1, "env_kwargs": {"action_type": "right"}, "max_episode_length": 5}
    a2c.export(train(tmp_path / "run", **small, **game), tmp_path / "out", episodes=1)
    text = card_of(tmp_path / "out").text
    assert "emulator's arguments" in text and "right" not in text


def test_a_wrong_keyword_is_a_usage_error(run, tmp_path):
    with pytest.raises(a2c.UsageError, match="unknown setting path"):
        a2c.export(run, tmp_path / "out", path="x")
    with pytest.raises(a2c.UsageError, match="render_mode must be a name"):
        a2c.make_env(run, render_mode=True)


def test_a_number_with_the_name_of_a_secret_is_left_out():
    public = AllowList().settings({"env_kwargs": {"password": 4815, "card_pin": 7, "spin": 2}})
    assert public["env_kwargs"] == {"spin": 2}
