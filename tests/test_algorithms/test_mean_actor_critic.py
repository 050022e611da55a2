"""The mean actor-critic, with its Q critic, its priorities and its target network."""

from copy import deepcopy

import numpy as np
import pytest
import scipy.ndimage
import scipy.stats
import torch
from torch import nn

import a2c
from a2c.algorithms.mean_actor_critic import priority_sample
from a2c.networks.heads import QCritic
from tests.parts import parts
from tests.policies import IMAGES, MAC, REALS, SMALL, UNSCALED, VECTORS
from tests.running import TOY, saved, train
from tests.test_algorithms.test_replay import Chain


def test_a_histogram_is_a_gaussian_cut_into_bins():
    critic = QCritic(1, (2,), max_value=100)
    edges = critic.edges.numpy()
    for value in (-7.0, 0.0, 0.3, 40.0):
        normal = scipy.stats.norm(np.arcsinh(value), 0.75 * (edges[1] - edges[0]))
        found = critic.histograms(torch.tensor(value))
        assert found.tolist() == pytest.approx(np.diff(normal.cdf(edges)), abs=1e-5)


@pytest.mark.parametrize("largest", [100, 1e6])
def test_a_histograms_mean_is_its_return_up_to_the_largest(largest):
    """Bootstrapping would compound a bias of even 1%."""
    critic = QCritic(1, (2,), largest)
    returns = torch.tensor([-largest / 3, -2.5, -0.01, 0, 0.4, 1, 17, largest / 3])
    found = critic.means(critic.histograms(returns).log())
    assert found.tolist() == pytest.approx(returns.tolist(), rel=1e-3, abs=1e-4)
    beyond = critic.means(critic.histograms(torch.tensor(1e9)).log())
    assert beyond.item() == pytest.approx(largest, rel=0.03)


def test_priority_sampling_favours_large_priorities_and_its_weights_undo_that():
    trials, generator = 40_000, torch.Generator().manual_seed(0)
    priorities = torch.tensor([1.0, 1, 1, 2, 2, 4, 8, 100])[:, None].expand(-1, trials)
    rows, weights = priority_sample(priorities, 1 - torch.rand(8, trials, generator=generator), 3)
    counts = rows.flatten().bincount()
    assert counts[0] < counts[3] < counts[5] < counts[6] < counts[7] <= trials
    shares = rows.flatten().bincount(weights.flatten()) / (3 * trials)
    assert shares.tolist() == pytest.approx([1 / 8] * 8, abs=0.005)


def test_old_steps_are_drawn_by_their_errors_and_weighted_against_that():
    with parts(**VECTORS | MAC | {"replay_size": 1000}) as run:
        buffer = run.algorithm.buffer
        for update in range(40):
            buffer.add(run.collector.collect(update)[0])
        stored = torch.arange(800)
        buffer.set_at("errors", stored, (stored // 5 % 2).float() / 10)  # Every other step.
        _, _, places, _, weights = run.algorithm.draw(500)
        is_wrong = buffer.at("errors", places[run.model.num_stack]) > 0
    ratio = (0.11 / 0.01) ** 0.7
    assert (is_wrong.sum() / (~is_wrong).sum()).item() == pytest.approx(ratio, rel=0.1)
    assert (weights[~is_wrong].mean() / weights[is_wrong].mean()).item() == pytest.approx(
        ratio**0.5, rel=0.01
    )


def test_the_dueling_heads_advantages_average_zero():
    critic, features = QCritic(4, (3, 3), max_value=100), torch.eye(4)
    nn.init.normal_(critic.advantage.weight)
    logits = critic(features)
    assert logits.std(-2).mean() > 0.1
    expected = critic.value(features)[:, None].expand(-1, 2, -1)
    torch.testing.assert_close(logits.mean(-2), expected)


def set_target_apart(run):
    """Gives the model and its target network different random weights, and returns the latter."""
    generator, weights = torch.Generator().manual_seed(0), run.parameters.values
    weights += 0.2 * torch.randn(len(weights), generator=generator)
    run.algorithm.load_state_dict(run.algorithm.state_dict() | {"target": None})
    target = deepcopy(run.model)
    weights += 0.1 * torch.randn(len(weights), generator=generator)
    return target


def q_and_policy(model, stack, mask):
    """Returns each choice's histogram logits, action values and probabilities in one state."""
    output = model(stack[None], action_masks=None if mask is None else mask[None])
    logits = model.q_critic(model.critic_features(output.features))[0]
    return logits, model.q_critic.means(logits), output.distribution.probs[0]


@pytest.mark.parametrize(
    "settings",
    [
        IMAGES | {"network": "small", "num_stack": 2, "random_shift": 2},
        SMALL | {"env_name": TOY + "Masked-v0", "num_stack": 3},
        SMALL | {"env_name": TOY + "Nested-v0"},
    ],
    ids=["shifted images", "masks", "ragged choices"],
)
def test_the_loss_of_old_steps_is_that_of_a_loop_over_what_was_played(settings):
    task = settings | MAC | {"replay_size": 500, "entropy_coef": 0.1, "gamma": 0.8}
    with parts(**task, value_loss_coef=0.7) as run:
        algorithm, model, played = run.algorithm, run.model, []
        target = set_target_apart(run)
        for update in range(7):
            rollout, _ = run.collector.collect(update)
            played.append({name: x[:4].clone() for name, x in rollout.arrays().items()})
            if update < 6:  # The seventh supplies only the last observation.
                algorithm.buffer.add(rollout)
        batch = algorithm.draw(2)
        places, importance = batch.places, batch.weights
        shifts = [] if batch.shifts is None else [batch.shifts]
        loss, _ = algorithm.loss_of_old_steps(batch)
        firsts = places[model.num_stack]
        errors = algorithm.buffer.at("errors", firsts)
    history = {name: torch.cat([each[name] for each in played]) for name in played[0]}

    def mask_at(t, env):
        return history["action_masks"][t, env] if "action_masks" in history else None

    expected, largest_errors = [], {}
    for column, (place, weight) in enumerate(zip(firsts.tolist(), importance, strict=True)):
        t, env = divmod(place, 5)
        stack = history["observations"][t, env]
        if shifts:
            offset = (2 - shifts[0][:, column]).tolist()
            stack = torch.from_numpy(scipy.ndimage.shift(stack, (*offset, 0), order=0))
        total = 0
        for k in range(4):
            cut_off = 0.8 * history["truncation_values"][t + k, env]
            total += 0.8**k * (history["rewards"][t + k, env] + cut_off)
            if history["starts"][t + k + 1, env]:
                break
        else:
            _, q, probs = q_and_policy(
                target, history["observations"][t + 4, env], mask_at(t + 4, env)
            )
            total += 0.8**4 * (probs * q).sum(-1).mean().detach()
        logits, q, probs = q_and_policy(model, stack, mask_at(t, env))
        taken = torch.arange(len(q)), history["actions"][t, env]
        wanted = model.q_critic.histograms(total).expand(len(q), -1)
        value_loss = torch.nn.functional.cross_entropy(logits[taken], wanted)
        values = (probs * q.detach()).sum(-1)
        entropy = torch.distributions.Categorical(probs).entropy().sum()
        features = model(stack[None]).features.detach()
        lag = model.critic(model.critic_features(features)).squeeze() - values.mean().detach()
        expected.append(0.7 * weight * value_loss - values.sum() - 0.1 * entropy + lag**2 / 2)
        error = (total - q[taken].mean()).abs().item()
        largest_errors[place] = max(error, largest_errors.get(place, 0))
    assert errors.tolist() == pytest.approx([largest_errors[x] for x in firsts.tolist()], abs=1e-3)
    gradients = []
    for each in (loss, torch.stack(expected).mean()):
        run.parameters.backward(each)
        gradients.append(run.parameters.grads.clone())
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4 * gradients[1].abs().max().item())


def test_the_fresh_rollout_learns_from_the_target_networks_lambda_returns():
    with parts(**VECTORS | MAC, gamma=0.8, gae_lambda=0.6) as run:
        algorithm, model = run.algorithm, run.model
        target = set_target_apart(run)
        run.collector.collect(0)
        rollout, _ = run.collector.collect(1)  # The time limit falls in this one.
        algorithm.buffer.add(rollout)
        _, metrics, _ = algorithm.rollout_loss(rollout)
        errors = algorithm.buffer.at("errors", torch.arange(20).view(4, 5))
    assert rollout.starts[1:].any()

    def value(t, env):
        _, q, probs = q_and_policy(target, rollout.observations[t, env], None)
        return (probs * q).sum().item()

    for env in range(5):
        total = value(4, env)
        for t in reversed(range(4)):
            ahead = 0.4 * value(t + 1, env) + 0.6 * total
            if rollout.starts[t + 1, env]:
                ahead = rollout.truncation_values[t, env].item()
            total = rollout.rewards[t, env].item() + 0.8 * ahead
            _, q, _ = q_and_policy(model, rollout.observations[t, env], None)
            error = abs(total - q[0, rollout.actions[t, env, 0]].item())
            assert metrics.returns[t, env].item() == pytest.approx(total, abs=1e-3)
            assert errors[t, env].item() == pytest.approx(error, abs=1e-3)


@pytest.mark.slow
def test_it_learns_the_best_policy_and_its_known_values_from_random_play():
    task = UNSCALED | MAC | {"num_steps": 1, "num_processes": 32, "epsilon": 1.0, "gamma": 0.9}
    task |= {"optimizer": "adam", "target_tau": 0.2, "entropy_coef": 0, "replay_size": 10_000}
    with parts(env=Chain, **task) as run:
        for update in range(250):
            run.update(update, lr=0.01 * (1 - update / 250))
        _, q, probs = zip(*(q_and_policy(run.model, x, None) for x in torch.eye(4)), strict=True)
        plain_values = run.model(torch.eye(4)).values
    best = [0.9 ** (3 - cell) for cell in range(4)]
    assert torch.cat(probs)[:, 1].min() > 0.99
    assert torch.cat(q).T.tolist() == [pytest.approx(x, abs=0.03) for x in ([0] * 4, best)]
    assert plain_values.tolist() == pytest.approx(best, abs=0.05)


def test_the_target_network_moves_a_share_of_the_way_at_each_step():
    with parts(**VECTORS | MAC | {"gradient_steps": 1, "target_tau": 0.25}) as run:
        expected = deepcopy(dict(run.model.named_parameters()))
        for update in range(3):
            run.update(update)
            now = dict(run.model.named_parameters())
            expected = {name: 0.75 * x + 0.25 * now[name] for name, x in expected.items()}
    torch.testing.assert_close(run.algorithm.target, expected)


def test_init_from_keeps_or_drops_a_q_critic_and_never_starts_a_new_one(tmp_path):
    task = VECTORS | {"num_frames": 40}
    plain, mac = train(tmp_path / "plain", **task), train(tmp_path / "mac", **task | MAC)
    for number, settings in enumerate([{}, MAC]):
        run = train(tmp_path / str(number), **task | settings | {"lr": 0.0}, init_from=mac)
        before, after = saved(mac)["model"], saved(run)["model"]
        assert ("q_critic.edges" in after) == bool(settings)
        assert all(before[name].equal(after[name]) for name in after)
    with pytest.raises(a2c.UsageError, match="has no Q critic"):
        a2c.resolve(a2c.Config(**task | MAC, init_from=plain))


class Shared(nn.Module):
    """One layer has two names, and another has that layer's weight."""

    def __init__(self, observation_space):
        super().__init__()
        self.first, self.twin = nn.Linear(4, 4), nn.Linear(4, 4)
        self.twin.weight = self.first.weight
        self.body = nn.Sequential(self.first, nn.Tanh(), self.twin)

    def forward(self, observations):
        return self.body(observations)


def test_the_target_network_stands_in_for_shared_layers_and_leaves_them_training():
    with parts(**VECTORS | MAC, network=Shared) as run:
        run.update(0)
        assert not run.parameters.unused
        run.update(1)
        assert not run.parameters.unused
        stacks = torch.ones(1, 4)
        before = run.algorithm.target_values(stacks, None)
        run.parameters.values.add_(1)
        assert run.algorithm.target_values(stacks, None).equal(before)


def test_a_resume_can_turn_its_replay_off_and_on(tmp_path):
    run = train(tmp_path, **VECTORS | MAC, num_frames=60)
    for steps, ratio in [(120, 0), (180, 2)]:
        a2c.train(a2c.Config(resume=run, num_frames=steps, replay_ratio=ratio))
        assert ("target" in saved(run)["training"]) == bool(ratio)


def test_a_resume_cannot_let_the_returns_outgrow_the_bins(tmp_path):
    run = train(tmp_path, **VECTORS | MAC, num_frames=20)
    with pytest.raises(a2c.UsageError, match="needs --clip-rewards or --normalize-rewards"):
        a2c.resolve(a2c.Config(resume=run, clip_rewards=False))


def turbo(**settings):
    return a2c.resolve(a2c.Config(preset="turbo", **settings))


def recipe(config):
    return config.replay_method, config.network, config.random_shift, config.normalize_advantages


def test_turbo_uses_it_for_atari_and_fits_the_buffer_to_the_images():
    assert recipe(turbo(env_name="ALE/Krull-v5")) == ("mac", "small-impala", 2, False)
    assert (turbo().replay_size, turbo(frame_size=84).replay_size) == (300_000, 75_000)


@pytest.mark.parametrize(
    ("settings", "network"),
    [
        ({"replay_method": "v-trace"}, "small"),
        ({"obs_type": "ram"}, "mlp"),
    ],
    ids=str,
)
def test_turbo_has_its_recipe_for_v_trace_if_asked_and_for_ram(settings, network):
    assert recipe(turbo(**settings)) == ("v-trace", network, 0, True)


@pytest.mark.slow
def test_turbo_goes_on_from_an_atari_agent_of_either_method(tmp_path):
    task = {"env_name": "ALE/Pong-v5", "num_processes": 2, "num_frames": 20, "hidden_size": 16}
    fast, mac = (train(tmp_path / name, preset=name, **task) for name in ("fast", "turbo"))
    assert recipe(turbo(init_from=fast)) == ("v-trace", "small", 0, True)
    assert recipe(turbo(init_from=fast, init_encoder_only=True)) == ("mac", "small", 2, False)
    assert recipe(turbo(init_from=mac)) == ("mac", "small-impala", 2, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (REALS | MAC, "mac needs discrete actions"),
        (VECTORS | MAC | {"replay_size": 10**10}, "GB of memory"),
        (VECTORS | {"replay_method": "mac"}, "does nothing without --replay-ratio"),
        (VECTORS | {"replay_ratio": 1, "target_tau": 1}, "without --replay-method mac"),
        (VECTORS | MAC | {"normalize_advantages": True}, "has no advantages"),
    ],
)
def test_a_setting_that_it_cannot_use_is_refused(settings, message):
    with pytest.raises(a2c.UsageError, match=message):
        a2c.resolve(a2c.Config(**settings))
