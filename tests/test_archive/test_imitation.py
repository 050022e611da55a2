"""Imitating the archive's successes."""

import numpy as np
import pytest
import torch

import a2c
from a2c.archive.level import Level, Step
from a2c.errors import UsageError
from a2c.migrations import migrate_checkpoint
from tests.own_parts import OWN
from tests.parts import parts
from tests.policies import UNSCALED
from tests.running import ROOT, TOY, rows, same_weights, saved, train
from tests.test_archive.playing import steps_of
from tests.test_archive.test_search import Masked

ROPE = {"env_name": TOY + "Tightrope-v0", "self_imitation_coef": 1.0, "num_processes": 2}
ENDLESS = ROPE | {"env_kwargs": {"length": 10**6}}


def success(actions, masks=None):
    step = None
    for t, action in enumerate(actions):
        observation = np.array([2 * t, 2 * t + 1], np.float32)
        step = Step(step, observation, masks and np.array(masks[t]), (action,))
    return step


def hand_over(run, *successes):
    run.collector.archive.levels[""] = Level(successes=list(successes), is_won=True)
    return run.algorithm.objectives["self_imitation"]


def one_by_one(model, last):
    """Returns -log pi of each step, from stacks that are made as acting makes them."""
    stack, losses = [torch.zeros(1, 2)] * model.num_stack, []
    for step in steps_of(last):
        stack = [*stack[1:], model.prepare(torch.tensor(step.observation)[None])]
        distribution = model(torch.cat(stack, -1)).distribution
        losses.append(-distribution.log_prob(torch.tensor([step.action])).item())
    return losses


def loss_of(imitation):
    imitation.before_step()
    part = imitation(None, None)
    imitation.after_update()
    return part


@pytest.mark.parametrize("count", [1, 2])
def test_the_loss_is_the_mean_cross_entropy_although_wrong_steps_are_drawn_more(count):
    settings = ENDLESS | {"self_imitation_coef": 0.5, "num_stack": 3, "normalize_obs": True}
    successes = success([0, 1, 1, 0]), success([1, 1])
    with parts(**settings, imitated_successes=count) as run, torch.no_grad():
        run.collector.collect(0)
        run.parameters.values.normal_(generator=torch.Generator().manual_seed(0)).mul_(0.4)
        imitation, found, drawn = hand_over(run, *successes), [], []
        for _ in range(200):
            found.append(loss_of(imitation))
            drawn += imitation._drawn
        losses = np.array([x for each in successes[:count] for x in one_by_one(run.model, each)])
    steps, errors = [x for each in successes[:count] for x in steps_of(each)], 1 - np.exp(-losses)
    chances = (1 / len(steps) + errors / errors.sum()) / 2
    assert [drawn.count(step) / len(drawn) for step in steps] == pytest.approx(chances, abs=0.015)
    assert chances @ losses > 1.1 * losses.mean()
    mean = np.mean([part.scalars["imitation_loss"] for part in found])
    assert mean == pytest.approx(losses.mean(), rel=0.02)
    assert found[0].loss == pytest.approx(0.5 * found[0].scalars["imitation_loss"])


def test_an_action_that_its_mask_forced_has_nothing_to_teach():
    with parts(**ENDLESS, env_wrapper=Masked) as run:
        forced = loss_of(hand_over(run, success([0, 1], [[True, False], [False, True]])))
        free = loss_of(hand_over(run, success([0, 1], [[True, True]] * 2)))
    assert forced.loss.item() == pytest.approx(0, abs=1e-6) and free.loss > 0.5


def test_a_success_is_learnt_even_against_the_rewards():
    losses = {}
    for coef in (1e-6, 10.0):
        settings = ENDLESS | UNSCALED | {"self_imitation_coef": coef}
        with parts(**settings, optimizer="adam", lr=3e-3) as run:
            hand_over(run, success([1, 1, 1, 1]))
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


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"recurrent_policy": True}, "recurrent_policy=True"),
        ({"preset": "acktr"}, "K-FAC"),
        ({"env_name": "Pendulum-v1"}, "continuous actions"),
    ],
)
def test_what_cannot_imitate_is_refused_by_name(settings, cause):
    with pytest.raises(UsageError, match=f"self-imitation.* cannot go with {cause}"):
        a2c.resolve(a2c.Config(**ROPE | settings))


def test_successes_of_format_1_keep_their_levels_and_allow_every_action():
    content = saved(ROOT / "tests" / "fixtures" / "0572a1d" / "successes")
    content["interface"]["has_action_masks"] = True
    kept = {
        name: (torch.zeros(len(actions), 2), torch.tensor(actions)[:, None], 7)
        for name, actions in [("a", [0, 1, 0]), ("b", [1, 1])]
    }
    content["training"]["objectives"]["self_imitation._extra_state"] = kept
    training = migrate_checkpoint(content)["training"]
    with parts(**ENDLESS, env_wrapper=Masked) as run:
        archive = run.collector.archive
        assert archive.load_state_dict(training["collector"]["archive"]) is None
        run.algorithm.objectives.load_state_dict(training["objectives"])
    for name, (_, actions, age) in kept.items():
        level = archive.levels[name]
        steps = steps_of(level.successes[0])
        assert [list(step.action) for step in steps] == actions.tolist() and level.age == age
        assert all(step.mask.tolist() == [True, True] for step in steps)
