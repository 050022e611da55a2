"""Each fast function beside a slow one, written from the definition."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import a2c
from a2c.algorithms.algorithm import explained_variance
from a2c.algorithms.returns import generalized_advantages
from a2c.networks.heads import Categorical, CategoricalHead, Gaussian
from a2c.networks.normalizers import RewardCenterer, RewardNormalizer, RunningMoments
from a2c.rollouts.actor import push_onto_stacks
from tests.parts import alone, loss_terms, parts

COEFFICIENTS = {"value_loss_coef": 0.3, "entropy_coef": 0.2}
seeds, sizes, shares = st.integers(0, 10**6), st.integers(1, 7), st.floats(0, 1)


def n_step_return(r, mask, v, gamma, t, n):
    """The rewards of n steps from t, then V(s_{t+n}), unless the episode ends first."""
    total = 0.0
    for k in range(n):
        total += gamma**k * r[t + k]
        if not mask[t + k]:
            return total
    return total + gamma**n * v[t + n]


def lambda_return(r, mask, v, gamma, lam, t):
    """The weighted mean of all n-step returns. The longest takes the weight that is left."""
    longest = len(r) - t
    weights = [(1 - lam) * lam ** (n - 1) for n in range(1, longest)] + [lam ** (longest - 1)]
    return sum(w * n_step_return(r, mask, v, gamma, t, n) for n, w in enumerate(weights, 1))


@given(seeds, sizes, sizes, shares, st.just(1.0) | shares, shares)
def test_gae_is_the_lambda_return_less_the_value(seed, steps, envs, gamma, lam, ending_rate):
    random = np.random.default_rng(seed)
    r, v = random.normal(size=(steps, envs)), random.normal(size=(steps + 1, envs))
    mask = random.random((steps, envs)) >= ending_rate
    fast = generalized_advantages(*map(torch.tensor, (r, gamma * mask, v[:-1], v[-1])), lam)
    for t, n in np.ndindex(steps, envs):
        slow = lambda_return(r[:, n], mask[:, n], v[:, n], gamma, lam, t) - v[t, n]
        assert fast[t, n].item() == pytest.approx(slow, abs=1e-12)


def test_n_step_returns_by_hand():
    rewards, discounts = torch.tensor([[1.0], [2], [3]]), torch.tensor([[0.5], [0], [0.5]])
    values = torch.tensor([[7.0], [8], [9]])
    advantages = generalized_advantages(rewards, discounts, values, torch.tensor([10.0]), 1.0)
    assert (advantages + values).flatten().tolist() == [2, 2, 8]


@given(seeds, sizes, st.integers(2, 6))
def test_losses_equal_their_sums(seed, samples, nvec):
    random = np.random.default_rng(seed)
    logits, actions = random.normal(size=(samples, nvec)), random.integers(nvec, size=samples)
    values, returns = random.normal(size=(2, samples))
    policy = value = entropy = 0.0
    for row, action, v, r in zip(logits, actions, values, returns, strict=True):
        p = [math.exp(x) / sum(map(math.exp, row)) for x in row]
        policy -= (r - v) * math.log(p[action]) / samples
        value += (r - v) ** 2 / samples
        entropy -= sum(q * math.log(q) for q in p) / samples

    logits, actions, values, returns = map(torch.tensor, (logits, actions, values, returns))
    log_probs, entropies = Categorical(logits[:, None]).log_prob_and_entropy(actions[:, None])
    steps = {"log_probs": log_probs, "entropies": entropies, "values": values, "returns": returns}
    loss, terms = loss_terms(a2c.A2C, steps | {"advantages": returns - values}, **COEFFICIENTS)
    assert terms == pytest.approx({"policy_loss": policy, "value_loss": value, "entropy": entropy})
    assert loss.item() == pytest.approx(policy + 0.3 * value - 0.2 * entropy)


@pytest.mark.parametrize("settings", [{}, {"algo": "ppo"}, {"replay_ratio": 2}], ids=str)
def test_no_gradient_reaches_the_advantages_or_the_returns(settings):
    seen = []
    with parts(env_name="CartPole-v1", num_processes=2, num_steps=4, **settings) as run:
        total_loss = run.algorithm.total_loss
        run.algorithm.total_loss = lambda steps: seen.append(steps) or total_loss(steps)
        for update in range(3):
            run.update(update)
    assert {tuple(x.requires_grad for x in steps) for steps in seen} == {(True,) * 3 + (False,) * 4}


def test_explained_variance_at_known_points():
    returns = torch.tensor([1.0, 2, 3])
    assert explained_variance(returns + 5, returns) == 1
    assert explained_variance(torch.zeros(3), returns) == 0
    assert explained_variance(torch.zeros(1), torch.ones(1)) == 0


def test_gaussian_equals_torchs_normal():
    mean, actions, log_std = *torch.randn(2, 5, 3), torch.randn(3)
    normal = torch.distributions.Normal(mean, log_std.exp())
    expected = normal.log_prob(actions).sum(-1), normal.entropy().sum(-1)
    torch.testing.assert_close(Gaussian(mean, log_std).log_prob_and_entropy(actions), expected)


def test_samples_follow_the_probabilities_and_the_masks():
    head, draws = CategoricalHead(1, nvec=(4, 2)), 40_000
    head.linear.bias.data = torch.tensor([0.1, 0.2, 0.4, 0.3, 0.75, 0.25]).log()
    allowed = torch.tensor([True, True, False, True, True, True])
    distribution = head(torch.zeros(draws, 1), allowed)
    actions = distribution.sample(head.noise((draws,), torch.Generator().manual_seed(0)))
    shares = torch.cat([column.bincount() / draws for column in actions.T])
    assert shares.tolist() == pytest.approx([1 / 6, 2 / 6, 0, 3 / 6, 0.75, 0.25], abs=0.01)
    assert shares[2] == 0
    assert distribution.log_prob_and_entropy(actions)[1].isfinite().all()


@given(seeds, st.integers(1, 4), st.sampled_from([(3,), (2, 3, 1), (2, 2, 3)]))
def test_stacks_hold_the_episodes_latest_frames(seed, depth, shape):
    random = np.random.default_rng(seed)
    stacks = torch.zeros(3, *shape[:-1], shape[-1] * depth, dtype=torch.uint8)
    padding = [np.zeros(shape, np.uint8)] * depth
    episodes = [[], [], []]
    for _ in range(10):
        frames, starts = random.integers(1, 256, (3, *shape), np.uint8), random.random(3) < 0.3
        out = torch.full_like(stacks, 99)
        stacks = push_onto_stacks(stacks, torch.tensor(frames), torch.tensor(starts), out)
        for env in range(3):
            episodes[env] = [*([] if starts[env] else episodes[env]), frames[env]]
            expected = np.concatenate((padding + episodes[env])[-depth:], axis=-1)
            assert np.array_equal(stacks[env], expected)


@given(seeds, st.lists(sizes, min_size=1, max_size=5))
def test_running_moments_equal_those_of_all_rows(seed, batch_sizes):
    rows = np.random.default_rng(seed).normal(5, 3, (sum(batch_sizes), 2))
    moments = RunningMoments((2,))
    for batch in torch.tensor(rows).split(batch_sizes):
        moments.update(batch, alone(1))
    np.testing.assert_allclose(moments.mean, rows.mean(0), atol=1e-4)
    np.testing.assert_allclose(moments.variance, rows.var(0), atol=1e-4)


def test_rewards_are_scaled_by_the_deviation_of_the_discounted_sums():
    rewards, ended = torch.tensor([[1.0], [2], [4]]), torch.tensor([[False], [True], [False]])
    scaled = RewardNormalizer(alone(1), gamma=0.5)(rewards, ended)
    torch.testing.assert_close(scaled, rewards / np.std([1, 2.5, 4]))


def test_centering_the_rewards_shifts_every_return_by_one_constant():
    generator = torch.Generator().manual_seed(0)
    rewards = torch.rand(30, 4, generator=generator) - 5
    terminated = torch.rand(30, 4, generator=generator) < 0.1
    terminated[-1] = True
    centered = RewardCenterer(alone(4), gamma=0.9)(rewards, terminated)
    plain, shifted = (
        generalized_advantages(each, 0.9 * ~terminated, torch.zeros(30, 4), torch.zeros(4), 1.0)
        for each in (rewards, centered)
    )
    assert abs(centered.mean()) < 1e-5 and (shifted - plain).min() > 10
    assert (shifted - plain).std() < 1e-4


@pytest.mark.parametrize(("reward", "value"), [(2.0, 0), (-0.3, -3), (-4.0, -5)])
def test_optimism_leaves_the_values_of_costs_up_to_so_far_below_0(reward, value):
    rewards = torch.full((3, 4), reward)
    centered = RewardCenterer(alone(4), gamma=0.9, optimism=5)(rewards, rewards == 0)
    torch.testing.assert_close(centered / (1 - 0.9), torch.full_like(rewards, value))
