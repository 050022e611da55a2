"""Imitating the shortest success, and recording the way to it."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import a2c
from a2c.envs import successes
from a2c.envs.make import make_env
from a2c.envs.runner import ResumePoint
from a2c.envs.spec import EnvSpec
from a2c.envs.successes import Success
from a2c.envs.vector.choose import open_back_end
from a2c.envs.vector.protocol import VecEnvSpec
from a2c.errors import UsageError
from a2c.objectives.self_imitation import UPDATES_TO_LEARN
from a2c.settings.resolve import resolve
from tests.own_parts import OWN
from tests.parts import parts
from tests.policies import UNSCALED
from tests.running import TOY, assert_same_run, rows, same_weights, train
from tests.test_envs.test_mario import NEEDS_RETRO, TO_THE_FLAG

ROPE = {"env_name": TOY + "Tightrope-v0", "self_imitation_coef": 1.0, "num_processes": 2}


def recorded(actions, **settings):
    """Returns the successes of one environment that is given these actions."""
    _, spec, spaces = resolve(settings)
    with closing(open_back_end("serial", VecEnvSpec(spec, spaces, 1, seed=0), 1)) as envs:
        envs.start([ResumePoint()])
        for action in actions:
            envs.step(np.array([[action]]))
        return envs.take_successes()


def success(actions, level="", env=0):
    observations = np.arange(2.0 * len(actions), dtype=np.float32).reshape(-1, 2)
    return Success(level, env, observations, np.array(actions)[:, None])


@pytest.mark.parametrize("slip", ["fall", "dead_end", "stay"])
def test_a_success_from_the_frontier_is_one_unbroken_way_from_the_true_start(slip):
    actions = np.random.default_rng(0).integers(2, size=1500)
    found = recorded(actions, **ROPE, env_kwargs={"slip": slip}, frontier_steps=1000)
    assert len(found) > 2
    for each in found:
        env = make_env(EnvSpec(ROPE["env_name"], {"slip": slip}))
        observation, _ = env.reset(seed=0)
        for seen, (action,) in zip(each.observations, each.actions, strict=True):
            assert (seen == observation).all()
            observation, *_, info = env.step(action)
            assert not info["dead_end"]
        assert info["is_success"]


def test_a_success_has_the_observations_that_the_wrappers_give():
    wrapper = 'gymnasium.wrappers:FrameStackObservation {"stack_size": 2}'
    settings = ROPE | {"env_kwargs": {"length": 3}, "env_wrapper": wrapper}
    (found,) = recorded([0, 1, 0, 0, 0], **settings)
    assert found.observations.reshape(3, 4)[:, ::2].tolist() == [[0, 0], [0, 1], [1, 2]]


def test_a_success_past_the_longest_is_not_kept(monkeypatch):
    monkeypatch.setattr(successes, "LONGEST_SUCCESS", 21)
    actions = [1] + [0] * 20 + [1, 1] + [0] * 20
    found = recorded(actions, **ROPE, env_kwargs={"slip": "stay"})
    assert [len(each.actions) for each in found] == [21]


@pytest.mark.parametrize("reset_info", [{}, {"restored_from": "unknown"}])
def test_the_last_part_of_a_game_is_no_success(reset_info):
    recorder = successes.SuccessRecorder(0)
    for is_new_game, count in [(True, 1), (False, 0)]:
        recorder.start_episode(reset_info, is_new_game=is_new_game)
        recorder.add(np.zeros(2), [0], {})
        recorder.end_episode({"is_success": True})
        assert len(recorder.take()) == count


def hand_over(imitation, new):
    imitation.after_rollout(SimpleNamespace(successes=new))


def test_only_the_first_levels_are_kept():
    with parts(**ROPE) as run:
        imitation = run.algorithm.objectives["self_imitation"]
        hand_over(imitation, [success([0, 0], str(n)) for n in range(100)])
        hand_over(imitation, [success([1], "3")])
        kept = imitation.get_extra_state()
    assert list(kept) == [str(n) for n in range(64)] and len(kept["3"][1]) == 1


@NEEDS_RETRO
def test_a_run_from_before_the_setting_resumes_without_it():
    settings = {"preset": "turbo", "env_name": "SuperMarioBros-1-1-v0"}
    assert resolve(settings)[0].self_imitation_coef
    assert not resolve({}, resumed=settings)[0].self_imitation_coef


@NEEDS_RETRO
def test_a_success_of_mario_names_its_stage():
    settings = {"stages": ["1-1", "2-1"], "mario_emulator": "retro", "self_imitation_coef": 1.0}
    (found,) = recorded(TO_THE_FLAG, **settings)
    assert found.level == "1-1" and found.actions[:, 0].tolist() == list(TO_THE_FLAG)


def test_the_shortest_success_of_each_level_is_kept_whatever_the_order():
    new = [success([0, 0, 0]), success([0, 1], env=1), success([1, 0]), success([1] * 4, "b")]
    for order in (new, new[::-1]):
        with parts(**ROPE) as run:
            imitation = run.algorithm.objectives["self_imitation"]
            hand_over(imitation, order)
            hand_over(imitation, [success([1, 1])])
            kept = {k: v[1].flatten().tolist() for k, v in imitation.get_extra_state().items()}
        assert kept == {"": [1, 0], "b": [1] * 4}


def test_a_new_success_gives_way_only_to_a_much_shorter_one_even_across_a_resume():
    with parts(**ROPE) as run, parts(**ROPE) as resumed:
        imitation, later = (each.algorithm.objectives["self_imitation"] for each in (run, resumed))

        def kept_after(imitation, length):
            hand_over(imitation, [success([0] * length)])
            return len(imitation.get_extra_state()[""][1])

        assert [kept_after(imitation, n) for n in (100, 90, 89)] == [100, 100, 89]
        assert {kept_after(imitation, 88) for _ in range(UPDATES_TO_LEARN - 1)} == {89}
        later.load_state_dict(imitation.state_dict())
        assert [kept_after(later, n) for n in (88, 87)] == [88, 88]


def test_the_loss_is_the_cross_entropy_on_the_stacks_that_acting_makes(monkeypatch):
    settings = ROPE | {"self_imitation_coef": 0.5, "num_stack": 3, "normalize_obs": True}
    way = success([0, 1, 1, 0])
    with parts(**settings) as run:
        run.update(0)
        model, imitation = run.model, run.algorithm.objectives["self_imitation"]
        with torch.no_grad():
            run.parameters.values.normal_(generator=torch.Generator().manual_seed(0)).mul_(0.3)
        hand_over(imitation, [way])
        monkeypatch.setattr(torch, "randint", lambda n, size, **_: torch.arange(*size) % n)
        imitation.before_step()
        part = imitation(run.collector.collect(1)[0], None)
        stack, losses = [torch.zeros(1, 2)] * 3, []
        for observation, action in zip(way.observations, way.actions, strict=True):
            stack = [*stack[1:], model.prepare(torch.tensor(observation)[None])]
            distribution = model(torch.cat(stack, -1)).distribution
            losses.append(-distribution.log_prob(torch.tensor(action)[None]).item())
    assert np.ptp(losses) > 0.1
    assert part.scalars["imitation_loss"].item() == pytest.approx(np.mean(losses), rel=1e-5)
    assert part.loss.item() == pytest.approx(0.5 * np.mean(losses), rel=1e-5)


def test_a_success_is_learnt_even_against_the_rewards():
    losses = {}
    for coef in (1e-6, 10.0):
        settings = ROPE | {"self_imitation_coef": coef, "env_kwargs": {"length": 10**6}}
        with parts(**settings | UNSCALED, optimizer="adam", lr=3e-3) as run:
            hand_over(run.algorithm.objectives["self_imitation"], [success([1, 1, 1, 1])])
            losses[coef] = [run.update(n) for n in range(60)][-1].means()["imitation_loss"]
    assert losses[10.0] < 0.1 and losses[1e-6] > 1


class LogsImitationLoss(a2c.Objective):
    def forward(self, rollout, output):
        return a2c.Contribution(scalars={"imitation_loss": torch.zeros(())})


def test_the_log_key_is_taken_only_in_a_run_that_imitates(tmp_path):
    settings = ROPE | {"objective": LogsImitationLoss, "num_frames": 20}
    with pytest.raises(UsageError, match="'imitation_loss', and that key is taken"):
        train(tmp_path / "with", **settings)
    without = train(tmp_path / "without", **settings | {"self_imitation_coef": 0.0})
    assert rows(without)[-1]["imitation_loss"] == 0


def test_a_run_with_a_success_and_a_users_objective_resumes(tmp_path):
    settings = ROPE | {"objective": OWN + "Predictor", "env_kwargs": {"length": 2}}
    run = train(tmp_path, **settings, num_frames=100)
    assert "imitation_loss" in rows(run)[-1]
    a2c.train(a2c.Config(resume=run, num_frames=200))
    assert rows(run)[-1]["frames"] == 200


def test_nothing_changes_until_there_is_a_success(tmp_path):
    settings = {"env_name": "CartPole-v1", "num_processes": 2, "num_frames": 200}
    plain = train(tmp_path / "plain", **settings)
    assert same_weights(plain, train(tmp_path / "with", **settings, self_imitation_coef=1.0))


@pytest.mark.parametrize("vec_env", ["subproc", "sb3"])
def test_every_back_end_learns_the_same(vec_env, tmp_path):
    settings = ROPE | {"frontier_steps": 200, "env_kwargs": {"length": 6}, "num_frames": 300}
    serial = train(tmp_path / "serial", **settings, vec_env="serial")
    assert "imitation_loss" in rows(serial)[-1]
    assert_same_run(serial, train(tmp_path / vec_env, **settings, vec_env=vec_env))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"recurrent_policy": True}, "--recurrent-policy"),
        ({"preset": "acktr"}, "K-FAC"),
        ({"env_name": "Pendulum-v1"}, "continuous actions"),
    ],
)
def test_what_cannot_imitate_is_refused_by_name(settings, cause):
    with pytest.raises(UsageError, match=f"self-imitation.* cannot go with {cause}"):
        a2c.resolve(a2c.Config(**ROPE | settings))
