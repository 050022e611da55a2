import pytest
import torch

from a2c.networks.heads import FORBIDDEN_LOGIT, Categorical
from tests.parts import parts
from tests.policies import UNSCALED


@pytest.mark.parametrize("epsilon", [0.3, 1.0])
def test_sampled_frequencies_match_the_probabilities_in_the_loss(epsilon):
    policy = torch.tensor([0.9, 0.1, 1e-9])
    mixture = (1 - epsilon) * policy + epsilon / 3
    with parts(env_name="Acrobot-v1", epsilon=epsilon, num_steps=500, **UNSCALED) as run:
        run.model.actor.linear.weight.data.zero_()
        run.model.actor.linear.bias.data.copy_(policy.log())
        rollout, _ = run.collector.collect(0)
        metrics = run.learn(rollout)
    frequencies = rollout.actions.flatten().bincount() / rollout.actions.numel()
    torch.testing.assert_close(frequencies, mixture, atol=0.02, rtol=0)
    log_probs = mixture.log()[rollout.actions[..., 0]]
    expected = -(log_probs * (metrics.returns - metrics.values)).mean()
    assert metrics.means()["policy_loss"] == pytest.approx(expected.item(), abs=1e-4, rel=1e-4)


def test_the_uniform_part_leaves_out_forbidden_actions():
    logits = torch.tensor([[0.0, FORBIDDEN_LOGIT, -30.0]])
    found = Categorical(logits).mixed_with_uniform(0.5).logits.softmax(-1)
    torch.testing.assert_close(found, torch.tensor([[0.75, 0, 0.25]]))
