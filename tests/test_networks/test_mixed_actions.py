import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete, Tuple
from torch.distributions import Categorical, Normal

from a2c.envs.actions import ActionMapper
from a2c.networks import heads


@pytest.fixture(params=["padded", "grouped"])
def head(request, monkeypatch):
    if request.param == "grouped":
        monkeypatch.setattr(heads, "MAX_PADDING", 0)
    torch.manual_seed(0)
    head = heads.MixedHead(
        4, ActionMapper(Tuple([MultiDiscrete([3, 2, 4]), Box(-1e9, 1e9, (2,))]), "auto")
    )
    for parameter in head.parameters():
        parameter.data.normal_(0, 0.5)
    return head


MASK = torch.tensor([1, 0, 1, 1, 1, 0, 1, 1, 1]).bool()


def torchs_own(head, features):
    logits = head.choices.linear(features).masked_fill(~MASK, -torch.inf)
    choices = [Categorical(logits=each) for each in logits.split([3, 2, 4], -1)]
    return choices, Normal(head.linear(features), head.log_std.exp())


def test_log_probability_entropy_and_their_gradients_are_sums_of_torchs_own(head):
    features = torch.randn(6, 7, 4)
    distribution, (choices, normal) = head(features, MASK), torchs_own(head, features)
    actions = distribution.sample(head.noise((6, 7), torch.Generator().manual_seed(0))).detach()
    log_prob = sum(each.log_prob(actions[..., i]) for i, each in enumerate(choices))
    log_prob = log_prob + normal.log_prob(actions[..., 3:]).sum(-1)
    entropy = sum(each.entropy() for each in choices) + normal.entropy().sum(-1)
    pairs = zip(distribution.log_prob_and_entropy(actions), (log_prob, entropy), strict=True)
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs)
        options = {"inputs": [*head.parameters()], "retain_graph": True, "materialize_grads": True}
        torch.testing.assert_close(
            *(torch.autograd.grad(x.mean(), **options) for x in (ours, theirs))
        )
    modes = torch.stack([each.mode for each in choices], -1)
    torch.testing.assert_close(distribution.mode(), torch.cat([modes, normal.mean], -1))


@pytest.mark.parametrize("epsilon", [0, 0.5])
@torch.no_grad()
def test_samples_follow_torchs_own_distributions(head, epsilon):
    features, count = torch.randn(4), 20_000
    choices, normal = torchs_own(head, features)
    distribution = head(features.expand(count, 4), MASK).mixed_with_uniform(epsilon)
    actions = distribution.sample(head.noise((count,), torch.Generator().manual_seed(0)))
    for column, each, allowed in zip(actions.T, choices, MASK.split([3, 2, 4]), strict=False):
        shares = column.long().bincount(minlength=len(allowed)) / count
        expected = (1 - epsilon) * each.probs + epsilon * allowed / allowed.sum()
        torch.testing.assert_close(shares, expected, atol=0.015, rtol=0)
        assert not shares[~allowed].any()
    scores = (actions[:, 3:] - normal.mean) / normal.stddev
    assert scores.mean(0).abs().max() < 0.03 and (scores.std(0) - 1).abs().max() < 0.03
    assert (actions.T.corrcoef() - torch.eye(5)).abs().max() < 0.03
