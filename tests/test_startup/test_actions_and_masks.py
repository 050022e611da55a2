"""Nested actions and masks in the observation, from training to `predict` and ONNX."""

import json
import shutil
from contextlib import closing
from functools import partial

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import a2c
from a2c.envs.observations import ObsPreprocessor
from a2c.networks.heads import MIXED_LOG_STD
from tests.action_envs import ACTING, Aim, Crane, Seats
from tests.running import ROOT, call, games, rows, same_weights, saved, train
from tests.test_startup.test_own_environments import VECTOR_ENVS
from tests.toy_envs import Strict, Toy
from tests.vec_envs import SB3

QUICK = {"num_processes": 2, "num_frames": 60, "vec_env": "serial"}
CRANE, SEATS = (QUICK | {"env_name": ACTING + name} for name in ("Crane-v0", "Seats-v0"))
RELEASED = ROOT / "tests" / "fixtures" / "unmasked-0572a1d"


def train_on(folder, env, **settings):
    return a2c.train(a2c.Config(log_dir=folder, eval_episodes=0, **QUICK | settings), env)


def play(agent, env, seed=0):
    """Returns a game's score. The environments raise at an action that is not allowed."""
    (obs, info), state, score, is_over = env.reset(seed=seed), None, 0, False
    while not is_over:
        action, state = agent.predict(obs, state, action_masks=info.get("action_mask"))
        obs, reward, is_over, _, info = env.step(action)
        score += reward
    return score


@pytest.fixture(scope="module")
def crane(tmp_path_factory):
    return train(tmp_path_factory.mktemp("crane"), **CRANE, num_stack=2, recurrent_policy=True)


@pytest.mark.parametrize("back_end", [pytest.param("subproc", marks=pytest.mark.slow), SB3])
def test_every_back_end_gives_the_same_run(crane, back_end, tmp_path):
    run = train(tmp_path, **CRANE | {"vec_env": back_end}, num_stack=2, recurrent_policy=True)
    assert same_weights(crane, run)


@pytest.mark.parametrize(
    "settings", [{"algo": "ppo", "ppo_epoch": 1, "num_mini_batch": 2}, {"preset": "acktr"}], ids=str
)
def test_ppo_and_kfac_train_both_parts_of_the_policy(tmp_path, settings):
    weights = saved(train(tmp_path, **CRANE, **settings, num_steps=10))["model"]
    assert weights["actor.choices.linear.bias"].all() and weights["actor.linear.bias"].all()
    assert (weights["actor.log_std"] != MIXED_LOG_STD).all()


@pytest.mark.parametrize("kind", VECTOR_ENVS)
@pytest.mark.parametrize("mask_in", ["observation", "info", "method"])
def test_a_vector_environment_gets_nested_actions_that_are_allowed(tmp_path, kind, mask_in):
    if (kind, mask_in) == ("sb3", "observation"):
        pytest.skip("Stable-Baselines3 takes no Dict inside a Dict")
    with closing(VECTOR_ENVS[kind]([partial(Crane, mask_in, n) for n in (4, 6)])) as env:
        train_on(tmp_path, env)
    assert {length for _, length in games(tmp_path)} == {4, 6}


def test_predict_and_eval_give_the_environments_own_actions(crane):
    agent, envs = a2c.load(crane), SyncVectorEnv([Crane] * 16)
    assert np.isfinite([play(agent, Crane(), seed) for seed in range(5)]).all()
    assert a2c.evaluate(crane, 3)["lengths"] == [6] * 3
    obs, _ = envs.reset(seed=0)
    probabilities = agent.action_probabilities(obs)
    assert np.array_equal(probabilities[:, 5:8] > 0, obs["action_mask"]["hook"])
    assert probabilities.sum(1) == pytest.approx(5)
    actions, _ = agent.predict(obs, deterministic=True)
    assert actions in envs.action_space
    first, _ = agent.predict(next(iterate(envs.observation_space, obs)), deterministic=True)
    assert first["hook"] == actions["hook"][0]
    assert first["arm"][0] == pytest.approx(actions["arm"][0][0], abs=1e-5)
    envs.step(actions)


def test_predict_takes_nested_masks_for_one_observation_or_a_batch(tmp_path):
    agent, envs = (
        train_on(tmp_path, partial(Crane, "info")),
        SyncVectorEnv([lambda: Crane("info")] * 16),
    )
    play(agent, Crane("info"))
    obs, info = envs.reset(seed=0)
    envs.step(agent.predict(obs, action_masks=info["action_mask"])[0])
    with pytest.raises(a2c.UsageError, match=r"action\['hook'\] has 2 entries"):
        agent.predict(obs[0], action_masks={"hook": [1, 1]})


@pytest.mark.slow
def test_the_onnx_graph_has_an_output_for_each_part_and_reads_the_mask(crane, tmp_path):
    assert call("export", crane, out=tmp_path / "agent.onnx") == 0
    session, env = onnxruntime.InferenceSession(tmp_path / "agent.onnx"), Crane()
    seen = [env.reset(seed=seed)[0] for seed in range(20)]
    singles = np.stack([*map(ObsPreprocessor(env.observation_space).preprocess, seen)])
    stacks = np.concatenate([np.roll(singles, 1, 0), singles], 1)
    inputs = {"observations": stacks, "state": np.zeros((20, 128), np.float32)}
    names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, inputs), strict=True))
    assert names[4:] == ["value", "logits", "mean", "log_std", "next_state"]
    actions, _ = a2c.load(crane).predict(stacks, deterministic=True)
    assert all(
        obs["action_mask"]["hook"][n - 5] for obs, n in zip(seen, actions["hook"], strict=True)
    )
    expected = {"arm.0": actions["arm"][0], "arm.1": actions["arm"][1]}
    for name, part in (expected | {key: actions[key] for key in ("hook", "lamps")}).items():
        np.testing.assert_allclose(outputs[f"actions.{name}"], part, atol=1e-4)
        assert outputs[f"actions.{name}"].dtype.kind == part.dtype.kind


@pytest.mark.slow
def test_choices_and_real_numbers_are_learnt_together(tmp_path):
    # Random play scores about -0.3, and learning only one of the parts 0.5 at most.
    run = train(tmp_path, env_name=ACTING + "Aim-v0", num_frames=20_000)
    assert a2c.evaluate(run, 100, deterministic=True)["mean"] > 0.8


def test_self_imitation_takes_nested_choices_and_refuses_real_numbers(tmp_path):
    class Lucky(Strict):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": True}

    make = partial(Lucky, Discrete(3), Dict(a=Discrete(2), b=Tuple([MultiBinary(2)])))
    train_on(tmp_path / "choices", make, self_imitation_coef=1.0)
    assert rows(tmp_path / "choices")[-1]["imitation_loss"] > 0
    with pytest.raises(a2c.UsageError, match=r"self-imitation.*continuous actions"):
        train_on(tmp_path / "mixed", Aim, self_imitation_coef=1.0)


def test_weights_go_only_to_an_environment_with_the_same_parts(tmp_path):
    def make(*keys):
        sizes = {"a": 2, "b": 3, "c": 3}
        return partial(Strict, Discrete(3), Dict([(key, Discrete(sizes[key])) for key in keys]))

    train_on(first := tmp_path / "first", make("a", "b"))
    train_on(tmp_path / "swapped", make("b", "a"), init_from=first)
    with pytest.raises(a2c.UsageError, match="is of a different game"):
        train_on(tmp_path / "renamed", make("a", "c"), init_from=first)


@pytest.mark.parametrize("space", [MultiBinary(4), Box(0, 1, (2, 2), bool)], ids=str)
def test_the_mask_in_the_observation_holds_everywhere(tmp_path, space):
    agent = train_on(tmp_path, partial(Seats, space), num_stack=3, epsilon=0.5)
    assert {score for score, _ in games(tmp_path)} == {3}
    assert a2c.evaluate(tmp_path, 5, env=partial(Seats, space))["mean"] == 3
    assert play(a2c.load(tmp_path), Seats(space)) == 3
    obs, _ = Seats(space).reset()
    assert agent.action_probabilities(obs, action_masks=[0, 0, 1, 1]).tolist() == [0, 0, 1, 0]
    obs["action_mask"][:] = 0
    assert agent.predict(obs)[0] == 0 and np.isfinite(agent.value(obs))


def vector_of_seats():
    return DummyVecEnv([partial(Seats, Box(0, 1, (2, 2)))] * 2)


WRAPPED = {
    "FrameStackObservation": lambda: DummyVecEnv([lambda: FrameStackObservation(Seats(), 2)] * 2),
    "VecFrameStack": lambda: VecFrameStack(vector_of_seats(), 2),
    "VecNormalize": lambda: VecNormalize(vector_of_seats()),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_the_mask_holds_under_wrappers_that_change_it(tmp_path, name):
    train_on(tmp_path, WRAPPED[name]())
    agent = a2c.load(tmp_path)
    raw = [vector_of_seats()] if name == "VecNormalize" else []
    for env in (agent.restore_wrappers(WRAPPED[name]()), *raw):
        obs = env.reset()
        for free in (3, 2, 1, 3):
            assert np.count_nonzero(agent.action_probabilities(obs), 1).tolist() == [free] * 2
            obs = env.step(agent.predict(obs)[0])[0]


class Reserved(Seats):
    """Has a second mask, which forbids the first seat until the last step."""

    def action_masks(self):
        return [self.t == 2, True, True, True] if self.is_strict else self.free

    def step(self, action):
        assert self.action_masks()[action]
        return super().step(action)


def test_an_action_must_pass_both_masks(tmp_path):
    train_on(tmp_path, Reserved)
    assert {score for score, _ in games(tmp_path)} == {3}


def test_a_part_that_does_not_fit_is_refused_unless_it_is_only_an_input(tmp_path, capsys):
    misfit = partial(Seats, MultiBinary(8), is_strict=False)
    with pytest.raises(a2c.UsageError, match=r"8 entries\. It needs 4.*observation_mask=False"):
        train_on(tmp_path / "refused", misfit)
    assert not (tmp_path / "refused").exists()
    train_on(tmp_path / "input", misfit, observation_mask=False)
    assert len(a2c.evaluate(tmp_path / "input", 2, env=misfit)["scores"]) == 2
    train_on(tmp_path / "other", partial(Reserved, MultiBinary(8), is_strict=False))
    assert "only an input, beside the other mask" in capsys.readouterr().err
    seen = Dict(action_mask=MultiBinary(2))
    train_on(tmp_path / "continuous", partial(Strict, seen, Box(-1, 1, (2,))))
    assert "continuous actions have no mask" in capsys.readouterr().err
    with pytest.raises(a2c.UsageError, match="entries below 0"):
        train_on(tmp_path, partial(Strict, Dict(action_mask=Box(-9, 0, (2,))), Discrete(2)))
    with pytest.raises(a2c.UsageError, match="observation_mask=True needs a part"):
        train_on(tmp_path, Toy, observation_mask=True)


def test_a_mask_that_fixes_every_bit_gets_a_warning(tmp_path, capsys):
    class Fixed(Strict):
        def action_masks(self):
            return [1, 1]

    train_on(tmp_path, partial(Fixed, Discrete(2), MultiBinary(2)))
    assert "leaves no choice" in capsys.readouterr().err


def test_a_released_run_goes_on_without_the_mask_that_it_never_had(tmp_path, capsys):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text("utf-8"))
    assert a2c.evaluate(run, 8)["scores"] == expected["scores"]
    assert a2c.load(run).action_probabilities(Seats().reset()[0]).all()
    assert call(resume=run, num_frames=rows(run)[-1]["frames"] + 40) == 0
    assert "fresh episodes" not in capsys.readouterr().err
    assert rows(run)[-1]["entropy"] == pytest.approx(expected["entropy_after_40_more_steps"])
    masked = train(tmp_path / "masked", **SEATS, init_from=run)
    assert saved(masked)["config"]["observation_mask"]
