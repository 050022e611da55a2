"""Users' own objectives."""

import pytest
import torch

import a2c
from a2c.objectives import Contribution, Objective, Objectives
from tests.own_parts import OWN, Predictor
from tests.parts import parts
from tests.policies import POLICIES, VECTORS
from tests.running import TOY, call, rows, saved, train

SHORT = {"env_name": "CartPole-v1", "num_frames": 160}


def giving(function):
    class Mine(Objective):
        def forward(self, rollout, output):
            return function(rollout, output)

    return Mine


def gradient(**settings):
    with parts(**VECTORS, max_grad_norm=0, **settings) as run:
        run.update(0)
        return run.parameters.views(run.parameters.grads)


def test_its_loss_is_added_and_logged(tmp_path):
    small = giving(
        lambda _, output: Contribution(s := output.features.square().mean(), scalars={"size": s})
    )
    plain, both = gradient(), gradient(objective=small)
    with parts(**VECTORS) as run:
        output = run.algorithm.evaluate_actions(run.collector.collect(0)[0])[0]
        output.features.square().mean().backward()
    for name, parameter in run.model.encoder.named_parameters("encoder"):
        torch.testing.assert_close(both[name], plain[name] + parameter.grad)
    a2c.train(a2c.Config(log_dir=tmp_path, **SHORT), objectives=[small])
    assert rows(tmp_path)[-1]["size"] > 0


@pytest.mark.parametrize("algorithm", [{}, {"algo": "ppo", "normalize_rewards": False}], ids=str)
def test_its_bonus_counts_as_reward_and_not_as_score(algorithm):
    task = VECTORS | {"env_name": TOY + "Counter-v0"} | algorithm
    bonus = giving(lambda rollout, output: Contribution(bonus=3 + 0 * output.values))
    with parts(**task) as plain, parts(**task, objective=bonus, extrinsic_coef=0) as paid:
        torch.testing.assert_close(paid.update(0).returns, plain.update(0).returns)


def test_a_shared_encoder_is_trained_once_and_a_target_follows_it():
    with parts(**VECTORS, objective=Predictor) as run:
        objective = run.algorithm.objectives["custom_0"].module
        own = [*run.model.parameters(), *objective.head.parameters()]
        assert run.parameters.values.numel() == sum(each.numel() for each in own)
        before = [each.clone() for each in objective.target.parameters()]
        run.update(0)
    pairs = zip(before, run.model.encoder.parameters(), objective.target.parameters(), strict=True)
    for old, online, target in pairs:
        assert not target.equal(old)
        torch.testing.assert_close(target, 0.9 * old + 0.1 * online)


def test_a_weight_on_the_a2c_loss_is_on_the_other_objectives_too():
    penalty = giving(lambda *_: Contribution(loss=3.0))
    curiosity = giving(lambda *_: Contribution(loss=5.0, a2c_weight=0.1))
    total = Objectives({"a": penalty(), "b": curiosity()})(None, None).added_to(torch.tensor(7.0))
    assert total.item() == pytest.approx(0.1 * (7 + 3) + 5)


def test_the_flag_takes_arguments_and_repeats(tmp_path):
    words = "--objective", OWN + 'Predictor {"weight": 0}', "--objective", OWN + "Predictor"
    assert call(*words, log_dir=tmp_path / "both", **SHORT) == 2  # They log under one name.
    assert call(*words[:2], log_dir=tmp_path / "idle", **SHORT) == 0
    plain = train(tmp_path / "plain", **SHORT)
    torch.testing.assert_close(saved(tmp_path / "idle")["model"], saved(plain)["model"])


def test_an_agent_loads_without_its_objective_and_resumes_only_with_it(tmp_path):
    idle = giving(lambda *_: Contribution(scalars={"undefined": float("nan")}))
    a2c.train(a2c.Config(log_dir=tmp_path, **SHORT), objectives=[idle])
    assert a2c.evaluate(tmp_path, episodes=1)["mean"] > 0
    longer = a2c.Config(resume=tmp_path, num_frames=240)
    with pytest.raises(a2c.UsageError, match="Mine was defined inside a function"):
        a2c.train(longer)
    with pytest.raises(a2c.UsageError, match="does not fit their classes"):
        a2c.train(longer, objectives=[Predictor])
    a2c.train(longer, objectives=[idle])
    assert (rows(tmp_path)[-1]["frames"], rows(tmp_path)[-1]["undefined"]) == (240, None)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (OWN + "Plain", "not a subclass of a2c.Objective"),
        (OWN + 'Predictor {"wait": 1}', "Predictor takes weight"),
        (Objective, "must define forward"),
        (giving(lambda _, output: output.values.mean()), "Mine must return an a2c.Contribution"),
        (giving(lambda _, output: Contribution(output.values)), r"loss of shape \[5, 16\]"),
        (giving(lambda _, output: Contribution(bonus=output.values[0])), r"must be \[T, N\]"),
        (giving(lambda *_: Contribution(scalars={"entropy": 0})), "logs 'entropy'"),
        (giving(lambda rollout, _: rollout.reward), "Mine fails on a rollout: AttributeError"),
    ],
)
def test_a_bad_objective_is_named_before_any_worker_starts(objective, message, tmp_path):
    with pytest.raises(a2c.UsageError, match=message):
        a2c.train(a2c.Config(log_dir=tmp_path / "run", **SHORT), objectives=[objective])
    assert not (tmp_path / "run").exists()


def test_a_resume_gives_a_class_the_arguments_that_it_had(tmp_path):
    class Constant(Objective):
        def __init__(self, number=0):
            super().__init__()
            self.number = number

        def forward(self, rollout, output):
            return Contribution(scalars={"number": self.number})

    a2c.train(a2c.Config(log_dir=tmp_path, **SHORT), objectives=[(Constant, {"number": 2})])
    longer = a2c.Config(resume=tmp_path, num_frames=240)
    with pytest.raises(a2c.UsageError, match="cannot continue"):
        a2c.train(longer, objectives=[(Constant, {"number": 3})])
    with pytest.raises(a2c.UsageError, match="takes a class, and not a Constant object"):
        a2c.train(longer, objectives=[Constant()])
    a2c.train(longer, objectives=[Constant])
    assert [(row["frames"], row["number"]) for row in rows(tmp_path)] == [(80, 2), (240, 2)]


@pytest.mark.parametrize("name", ["masks, epsilon", "ppo, lstm, continuous"])
def test_it_can_differentiate_the_distribution_as_it_would_torchs(name):
    def penalty(rollout, output):
        ours = output.distribution
        if hasattr(ours, "logits"):
            theirs = torch.distributions.Categorical(logits=ours.logits)
        else:
            theirs = torch.distributions.Normal(ours.mean, ours.log_std.exp())
        log_probs = ours.log_prob(rollout.actions)
        torch.testing.assert_close(log_probs, theirs.log_prob(rollout.actions).sum(-1))
        torch.testing.assert_close(ours.entropy(), theirs.entropy().sum(-1))
        (grad,) = torch.autograd.grad(log_probs.sum(), output.features, create_graph=True)
        return Contribution(size := grad.square().mean(), scalars={"size": size})

    with parts(**POLICIES[name], objective=giving(penalty)) as run:
        assert run.update(0).to_row(run.shard)["size"] > 0
