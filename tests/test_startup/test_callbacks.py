import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv

import a2c
from tests.own_parts import Curriculum, Levelled
from tests.running import assert_same_run, games, rows, saved, train

CARTPOLE = {"env_name": "CartPole-v1", "num_frames": 2400, "eval_interval": 10, "eval_episodes": 2}
HOOKS = ("on_start", "on_log", "on_episode", "on_evaluation", "on_end")


class Recorder(a2c.Callback):
    def __init__(self, **actions):
        self.calls = []
        for hook in HOOKS:
            setattr(self, hook, self.noting(hook, actions.get(hook, lambda self: None)))

    def noting(self, hook, action):
        return lambda *row: self.calls.append((hook, *row)) or action(self)

    def seen(self, hook):
        return [call[1] for call in self.calls if call[0] == hook]


def run(folder, callback):
    return a2c.train(a2c.Config(log_dir=folder, no_cuda=True, **CARTPOLE), callback=callback)


def test_the_hooks_see_all_that_is_logged_and_change_nothing(tmp_path):
    def use_the_agent(self):
        self.agent.predict(np.zeros(4))
        self.agent.policy(self.agent.obs_to_tensor(np.ones(4))).values.sum().backward()
        a2c.evaluate(self.agent, episodes=1)

    recorder, plain_rows = Recorder(on_log=use_the_agent), []
    assert run(tmp_path / "watched", [recorder, plain_rows.append]) is recorder.agent
    assert (recorder.calls[0], recorder.calls[-1]) == (("on_start",), ("on_end",))
    assert recorder.seen("on_log") == plain_rows == rows(tmp_path / "watched")
    assert recorder.seen("on_evaluation") == rows(tmp_path / "watched", "evaluations.jsonl")
    episodes = [(each["score"], each["length"]) for each in recorder.seen("on_episode")]
    assert episodes == games(tmp_path / "watched") and episodes
    assert_same_run(tmp_path / "watched", train(tmp_path / "plain", **CARTPOLE))


@pytest.mark.parametrize("how", [a2c.Callback.stop, lambda self: False], ids=["stop", "False"])
@pytest.mark.parametrize(
    ("hook", "update"), [("on_start", 0), ("on_log", 1), ("on_evaluation", 10)]
)
def test_a_hook_can_stop_the_run(tmp_path, how, hook, update):
    run(tmp_path, recorder := Recorder(**{hook: how}))
    assert saved(tmp_path)["training"]["progress"]["update"] == update
    assert recorder.calls[-1] == ("on_end",)


def test_a_hook_that_raises_costs_no_training(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, recorder := Recorder(on_episode=lambda self: 1 / 0))
    assert saved(tmp_path)["training"]["progress"]["update"] == rows(tmp_path)[-1]["update"] > 1
    assert len(recorder.seen("on_episode")) == 1 and recorder.calls[-1] == ("on_end",)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Recorder, r"Recorder\(\)"),
        (3, "not a int"),
        (CheckpointCallback(1, "."), "never called here"),
    ],
)
def test_what_is_no_callback_is_refused(tmp_path, given, message):
    with pytest.raises(a2c.UsageError, match=message):
        run(tmp_path, given)


def test_a_callable_is_called_even_if_it_also_has_on_step(tmp_path):
    class Watcher(list):
        __call__ = list.append

        def on_step(self):
            pytest.fail("on_step is no hook")

    run(tmp_path, [watcher := Watcher()])
    assert [row["update"] for row in watcher] == [row["update"] for row in rows(tmp_path)]


LEVELLED = {
    "serial": lambda: (lambda: gym.wrappers.TimeLimit(Levelled(), 9), {"num_processes": 2}),
    "subproc": lambda: (Levelled, {"num_processes": 2, "vec_env": "subproc"}),
    "gymnasium": lambda: (SyncVectorEnv([Levelled] * 2, autoreset_mode="SameStep"), {}),
    "sb3": lambda: (DummyVecEnv([Levelled] * 2), {}),
}


@pytest.mark.parametrize("kind", LEVELLED)
def test_a_callback_calls_a_method_of_every_environment(tmp_path, kind):
    env, settings = LEVELLED[kind]()
    settings |= {"num_steps": 1, "num_frames": 6, "log_interval": 1, "eval_episodes": 0}
    a2c.train(a2c.Config(log_dir=tmp_path, **settings), env, callback=(callback := Curriculum()))
    assert callback.answers == [1, 1]
    assert [game[0] for game in games(tmp_path)] == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("kind", LEVELLED)
def test_a_call_that_fails_raises_in_the_callback_and_training_can_go_on(tmp_path, kind):
    class Misspelt(a2c.Callback):
        def on_start(self):
            with pytest.raises(a2c.RunError, match="set_levl"):
                self.envs.call("set_levl", 1)
            self.envs.call("set_level", 4)

    env, settings = LEVELLED[kind]()
    config = a2c.Config(log_dir=tmp_path, num_frames=10, eval_episodes=0, **settings)
    a2c.train(config, env, callback=Misspelt())
    assert {game[0] for game in games(tmp_path)} == {4}
