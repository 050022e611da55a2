"""Choices of very different sizes cost what their values do, and behave as padded ones."""

import pytest
import torch

from a2c.networks.heads import CategoricalHead

NVEC = (2, 5, 3, 2, 5)


@pytest.mark.parametrize("epsilon", [0, 0.3])
def test_grouping_changes_no_probability(epsilon, monkeypatch):
    torch.manual_seed(0)
    padded = CategoricalHead(4, NVEC)
    monkeypatch.setattr("a2c.networks.heads.MAX_PADDING", 0)
    grouped = CategoricalHead(4, NVEC)
    grouped.load_state_dict(padded.state_dict())
    features, masks = 100 * torch.randn(1, 4), torch.arange(sum(NVEC)) % 4 > 0
    expected, found = (
        head(features, masks).mixed_with_uniform(epsilon) for head in (padded, grouped)
    )
    torch.testing.assert_close(found.probs, expected.probs)
    assert found.mode().equal(expected.mode())
    torch.testing.assert_close(*(d.log_prob_and_entropy(found.mode()) for d in (found, expected)))

    many = grouped(features.expand(20_000, 4), masks).mixed_with_uniform(epsilon)
    actions = many.sample(grouped.noise((20_000,), torch.Generator().manual_seed(0)))
    shares = torch.nn.functional.one_hot(actions, max(NVEC)).float().mean(0)
    torch.testing.assert_close(shares, expected.probs[0], atol=0.015, rtol=0)


def test_one_large_choice_does_not_widen_the_others():
    head = CategoricalHead(4, (2000, *[2] * 200))
    assert head.noise((1,), torch.Generator()).numel() == 2400
