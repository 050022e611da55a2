"""The mean actor-critic, with its Q critic, its priorities and its target network."""

from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
import scipy.ndimage
import scipy.stats
import torch
from gymnasium.spaces import Box
from torch import nn

import a2c
from a2c.algorithms.mean_actor_critic import priority_sample
from a2c.networks.heads import SquashedGaussian
from a2c.networks.q_critics import QCritic
from tests.parts import parts
from tests.policies import IMAGES, MAC, MIXED, REALS, SMALL, UNSCALED, VECTORS
from tests.running import TOY, assert_same_run, same_weights, saved, train
from tests.test_algorithms.test_replay import Chain
from tests.toy_envs import Toy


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


def test_an_untrained_critic_hardly_ranks_the_actions():
    def spread(critic):
        return critic.means(critic(features)).std(-1).mean().item()

    torch.manual_seed(0)
    critic, features = QCritic(64, (3,), max_value=100), torch.randn(500, 64)
    at_first = spread(critic)
    nn.init.zeros_(critic.value.bias)  # This makes the histograms flat.
    assert at_first < spread(critic) / 10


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
        _, _, places, _, weights, _ = run.algorithm.draw(500)
        is_wrong = buffer.at("errors", places[run.model.num_stack]) > 0
    ratio = (0.11 / 0.01) ** 0.7
    assert (is_wrong.sum() / (~is_wrong).sum()).item() == pytest.approx(ratio, rel=0.1)
    assert (weights[~is_wrong].mean() / weights[is_wrong].mean()).item() == pytest.approx(
        ratio**0.5, rel=0.01
    )


def test_the_dueling_heads_advantages_average_zero():
    critic, features = QCritic(4, (3, 3), max_value=100), torch.eye(4)
    nn.init.normal_(critic.advantage.weight)
    logits = critic(features)[:, 0]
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


def q_of(model, stack, reals=None):
    """Returns the histograms' logits and their values [critics, choices, values] in one state."""
    inputs = [model.q_inputs(stack[None], model(stack[None]).features)]
    if reals is not None:
        inputs += reals[None], model.actor.learnt_log_scale().exp().detach()
    logits = model.q_critic(*inputs)[0]
    return logits, model.q_critic.means(logits)


def value_of(model, stack, mask, noise, critic_from=None):
    """Returns V [critics, choices] and the entropy. No gradient reaches the Q critic."""
    output = model(stack[None], action_masks=None if mask is None else mask[None])
    policy, reals = output.distribution, None
    if noise is not None:
        reals = torch.tanh(policy.mean + policy.log_std.exp() * noise)[0]
    _, q = q_of(critic_from or deepcopy(model).requires_grad_(False), stack, reals)
    probs = policy.probs[0] if hasattr(policy, "probs") else 1
    return (probs * q).sum(-1), policy.entropy()[0]


def target_value(target, stack, mask, noise, is_final=False):
    if is_final and mask is not None:
        return target(stack[None]).values.item()
    return value_of(target, stack, mask, noise)[0].mean(1).min().item()


@pytest.mark.parametrize(
    "settings",
    [
        IMAGES | {"network": "small", "num_stack": 2, "random_shift": 2},
        SMALL | {"env_name": TOY + "Masked-v0", "num_stack": 3},
        SMALL | {"env_name": TOY + "Nested-v0"},
        REALS | {"n_step": 1, "clip_rewards": False, "normalize_rewards": True},
        REALS | {"n_step": 3, "num_stack": 2},
        MIXED | {"n_step": 2, "max_episode_length": 5},
        VECTORS | {"loo_coef": 0.6},
    ],
    ids=[
        "shifted images",
        "masks",
        "ragged choices",
        "one step",
        "real numbers",
        "mixed",
        "beta-LOO",
    ],
)
def test_the_loss_of_old_steps_is_that_of_a_loop_over_what_was_played(settings):
    task = MAC | settings | {"replay_size": 500, "entropy_coef": 0.1, "gamma": 0.8}
    with parts(**task, value_loss_coef=0.7) as run:
        algorithm, model, played = run.algorithm, run.model, []
        target = set_target_apart(run)
        for update in range(7):
            rollout, stats = run.collector.collect(update)
            played.append({name: x[:4].clone() for name, x in rollout.arrays().items()})
            played[-1]["rewards"] = torch.tensor(stats.rewards).float()
            played[-1]["truncated"] = algorithm.raw.truncated.clone()
            if update < 6:  # The seventh supplies only the last observation.
                algorithm.buffer.add(rollout)
        scale = rollout.rewards.sum() / stats.rewards.sum() if task["normalize_rewards"] else 1
        batch = algorithm.draw(2)
        loss, _ = algorithm.loss_of_old_steps(batch)
        firsts = batch.places[model.num_stack]
        errors = algorithm.buffer.at("errors", firsts)
    history = {name: torch.cat([each[name] for each in played]) for name in played[0]}
    choices, steps = len(run.spaces.actions.nvec), run.config.n_step or 4
    constant = deepcopy(model).requires_grad_(False)

    def mask_at(t, env):
        return history["action_masks"][t, env] if "action_masks" in history else None

    expected, largest_errors, finals, misses = [], {}, 0, []
    for column, (place, weight) in enumerate(zip(firsts.tolist(), batch.weights, strict=True)):
        t, env = divmod(place, 5)
        noise, target_noise = (None, None) if batch.noise is None else batch.noise[:, column]
        stack = history["observations"][t, env]
        if batch.shifts is not None:
            offset = (2 - batch.shifts[:, column]).tolist()
            stack = torch.from_numpy(scipy.ndimage.shift(stack, (*offset, 0), order=0))
        total = torch.zeros(())
        for k in range(steps):
            total += 0.8**k * scale * history["rewards"][t + k, env]
            if history["truncated"][t + k, env]:
                final, finals = history["final_observations"][t + k, env], finals + 1
                ahead = target_value(target, final, mask_at(t, env), target_noise, is_final=True)
                total += 0.8 ** (k + 1) * ahead
            if history["starts"][t + k + 1, env]:
                break
        else:
            last = history["observations"][t + steps, env], mask_at(t + steps, env)
            total += 0.8**steps * target_value(target, *last, target_noise)
        action = history["actions"][t, env]
        logits, q = q_of(model, stack, None if noise is None else action[choices:])
        chosen = action[:choices].long() if choices else torch.tensor([0])
        taken = slice(None), torch.arange(len(chosen)), chosen
        rows = logits[taken].flatten(0, 1)
        wanted = model.q_critic.histograms(total).expand(len(rows), -1)
        value_loss = torch.nn.functional.cross_entropy(rows, wanted)
        values, entropy = value_of(model, stack, mask_at(t, env), noise, constant)
        features = model(stack[None]).features.detach()
        lag = model.critic(model.critic_features(features)).squeeze() - values.mean().detach()
        policy_loss = -values.sum(1).mean()
        bonus = 0.1 * entropy
        if noise is not None:
            log_share = -model.q_critic.log_temperature.abs()
            policy = model(stack[None]).distribution
            excess = getattr(policy, "reals", policy).entropy().item() / len(noise) + 0.75
            bonus = (0.1 + 0.3) * log_share.exp().item() * entropy - 0.01 * log_share * excess
        expected.append(0.7 * weight * value_loss + policy_loss - bonus + lag**2 / 2)
        error = (total - q[taken].mean()).item()
        largest_errors[place] = max(abs(error), largest_errors.get(place, 0))
        if "loo_coef" in task:
            log_prob = model(stack[None]).distribution.log_prob(action[None])[0]
            ratio = (log_prob - history["log_probs"][t, env]).exp().item()
            misses.append((weight * min(ratio, 1), error, log_prob))
    for column, (weight, error, log_prob) in enumerate(misses):
        mean = sum(each[0] * each[1] for each in misses) / sum(each[0] for each in misses)
        expected[column] = expected[column] - 0.6 * weight * (error - mean) * log_prob
    assert finals or not history["truncated"].any()
    assert errors.tolist() == pytest.approx([largest_errors[x] for x in firsts.tolist()], abs=1e-3)
    gradients = []
    for each in (loss, torch.stack(expected).mean()):
        run.parameters.backward(each)
        gradients.append(run.parameters.grads.clone())
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4 * gradients[1].abs().max().item())


@pytest.mark.parametrize("task", [VECTORS, REALS], ids=["choices", "real numbers"])
def test_the_fresh_rollout_learns_from_the_target_networks_lambda_returns(task):
    with parts(**task | MAC, gamma=0.8, gae_lambda=0.6) as run:
        algorithm = run.algorithm
        target = set_target_apart(run)
        run.collector.collect(0)
        rollout, _ = run.collector.collect(1)  # The time limit falls in this one.
        next(algorithm.batches(rollout))
        _, metrics, _ = algorithm.rollout_loss(rollout)
        errors = algorithm.buffer.at("errors", torch.arange(20).view(4, 5))
    assert algorithm.raw.truncated.any() and algorithm.raw.truncated.equal(rollout.starts[1:])

    for env in range(5):
        total = None
        for t in reversed(range(4)):
            action, is_real = rollout.actions[t, env], task is REALS
            noise = algorithm._rollout_noise[1, 5 * t + env] if is_real else None
            ahead = target_value(target, rollout.observations[t + 1, env], None, noise)
            if rollout.starts[t + 1, env]:
                ahead = target_value(target, rollout.final_observations[t, env], None, noise)
            elif total is not None:
                ahead = 0.4 * ahead + 0.6 * total
            total = rollout.rewards[t, env].item() + 0.8 * ahead
            _, q = q_of(run.model, rollout.observations[t, env], action if is_real else None)
            error = abs(total - q[:, 0, 0 if is_real else action[0]].mean().item())
            assert metrics.returns[t, env].item() == pytest.approx(total, abs=1e-3)
            assert errors[t, env].item() == pytest.approx(error, abs=1e-3)


@pytest.mark.parametrize(("mean", "deviation"), [(0.0, 0.1), (0.5, 0.6), (-2.0, 1.0)])
def test_a_squashed_gaussian_has_the_density_and_entropy_of_tanh_of_a_normal(mean, deviation):
    both, has_range = torch.ones(2), torch.tensor([True, False])
    policy = SquashedGaussian(mean * both, (deviation * both).log(), has_range, both)
    normal = scipy.stats.norm(mean, deviation)
    action = policy.sample(torch.tensor([0.3, 0.3]))
    unsquashed = mean + 0.3 * deviation
    assert action.tolist() == pytest.approx([np.tanh(unsquashed), unsquashed])
    log_prob, entropy = policy.log_prob_and_entropy(action)
    expected = 2 * normal.logpdf(unsquashed) + 2 * np.log(np.cosh(unsquashed))
    assert log_prob.item() == pytest.approx(expected, abs=1e-4)
    lost = scipy.integrate.quad(lambda x: 2 * np.log(np.cosh(x)) * normal.pdf(x), -20, 20)[0]
    assert entropy.item() == pytest.approx(2 * normal.entropy() - lost, abs=0.05)
    assert policy.log_prob(torch.tensor([1.0, 0.0])).isfinite()


class Regulator(Toy):
    """Moves a point by the action, at a cost of the two squares. Only a time limit ends it."""

    observation_space, action_space = Box(-3, 3, (1,)), Box(-1, 1, (1,))

    def observe(self):
        if not self.t:
            self.x = self.np_random.uniform(-1, 1)
        return np.float32([self.x])

    def play(self, action):
        cost, self.x = self.x**2 + action[0] ** 2, np.clip(self.x + action[0], -3, 3)
        return -float(cost), False


@pytest.mark.slow
def test_it_learns_the_linear_quadratic_regulator_from_games_that_are_cut_off_at_once(tmp_path):
    """Without the final observation's value, the best action would be 0."""
    settings = {"preset": "turbo", "gamma": 0.9, "max_episode_length": 1, "eval_episodes": 0}
    agent = a2c.train(a2c.Config(**settings, num_frames=24_000, log_dir=tmp_path), Regulator)
    root = np.sqrt([[0.9]])
    (cost,) = 0.9 * scipy.linalg.solve_discrete_are(root, root, [[1]], [[1]])[0]
    places = np.float32([[-0.8], [-0.4], [0.4], [0.8]])
    actions, _ = agent.predict(places, deterministic=True)
    assert actions == pytest.approx(-cost / (1 + cost) * places, abs=0.07)


@pytest.mark.slow
def test_it_learns_the_best_policy_and_its_known_values_from_random_play():
    task = UNSCALED | MAC | {"num_steps": 1, "num_processes": 32, "epsilon": 1.0, "gamma": 0.9}
    task |= {"optimizer": "adam", "target_tau": 0.2, "entropy_coef": 0, "replay_size": 10_000}
    with parts(env=Chain, **task) as run:
        for update in range(250):
            run.update(update, lr=0.01 * (1 - update / 250))
        q = [q_of(run.model, x)[1][0] for x in torch.eye(4)]
        probs = run.model(torch.eye(4)).distribution.probs.unbind()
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


@pytest.mark.parametrize(("share", "emphasis"), [(1, [1, 1, 1, 1, 1]), (0.5, [1, 2, 3, 4, 5])])
def test_the_model_is_an_average_of_weights_that_go_on_learning_by_themselves(share, emphasis):
    with parts(**VECTORS | MAC | {"gradient_steps": 1, "weight_averaging": share}) as run:
        weights, learn = run.parameters.values, run.algorithm.learn
        history = [weights.clone()]

        def watched(*batch):
            torch.testing.assert_close(weights, history[-1])
            result = learn(*batch)
            history.append(weights.clone())
            return result

        run.algorithm.learn = watched
        for update in range(4):
            run.update(update)
    assert weights.numpy() == pytest.approx(np.average(history, 0, emphasis), abs=1e-6)
    assert (weights - history[-1]).abs().max() > 1e-3


def test_a_resume_keeps_both_the_average_and_the_newest_weights(tmp_path):
    task = VECTORS | MAC | {"weight_averaging": 0.5}
    whole = train(tmp_path / "whole", **task, num_frames=160)
    broken = train(tmp_path / "broken", **task, num_frames=80)
    a2c.train(a2c.Config(resume=broken, num_frames=160))
    assert_same_run(whole, broken)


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


def test_an_agent_of_real_numbers_goes_on_by_any_algorithm_with_its_own_policy(tmp_path):
    task = REALS | {"num_frames": 40}
    mac = train(tmp_path / "mac", **task | MAC)
    for algo in ("a2c", "ppo"):
        run = train(tmp_path / algo, **task, algo=algo, lr=0.0, init_from=mac)
        assert same_weights(run, mac) and a2c.load(run)
    with pytest.raises(a2c.UsageError, match="replay_method"):
        a2c.resolve(a2c.Config(**task, init_from=mac, replay_method="v-trace"))
    run = train(tmp_path / "encoder", **task, lr=0.0, init_from=mac, init_encoder_only=True)
    name = "encoder.first.0.weight"
    assert saved(run)["model"][name].equal(saved(mac)["model"][name])


def test_with_real_numbers_only_the_rewards_statistics_favour_new_steps():
    with parts(**REALS | MAC | {"normalize_obs": True, "normalize_rewards": True}) as run:
        both = run.model.normalizer, run.collector._actor._reward_normalizer.moments
        counts = [moments.count.fill_(100_000) for moments in both]
        for update in range(8):
            run.collector.collect(update)
    assert [count.item() - 100_000 for count in counts] == pytest.approx([160, 160 / 8], abs=8)


class Wages(Toy):
    """Pays for every step. A game ends by chance, or else at its time limit."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(-1, 1, (1,))

    def observe(self):
        return np.float32([0])

    def play(self, action):
        return 10 + float(action[0]), self.np_random.random() < 0.3


def test_replayed_rewards_are_centered_as_the_newest_ones_are():
    task = {"normalize_rewards": True, "clip_rewards": False, "max_episode_length": 3, "gamma": 0.8}
    with parts(env=Wages, **SMALL | MAC | task) as run:
        buffer = run.algorithm.buffer
        for update in range(3):
            rollout, _ = run.collector.collect(update)
            buffer.add(rollout)
        steps, envs = rollout.rewards.shape
        newest = torch.arange((2 * steps - run.model.num_stack) * envs, 3 * steps * envs)
        replayed, _ = buffer.sequences(newest.view(-1, envs))
    truncated = run.algorithm.raw.truncated
    assert truncated.any() and (rollout.starts[1:] & ~truncated).any()
    assert rollout.rewards.min() < 0 < rollout.rewards.max()
    torch.testing.assert_close(replayed.rewards, rollout.rewards)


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
        before = run.algorithm.target_values(stacks, None, None, None)
        run.parameters.values.add_(1)
        assert run.algorithm.target_values(stacks, None, None, None).equal(before)


def test_a_resume_can_turn_its_replay_off_and_on(tmp_path):
    run = train(tmp_path, **VECTORS | MAC, num_frames=60)
    for steps, ratio in [(120, 0), (180, 2)]:
        a2c.train(a2c.Config(resume=run, num_frames=steps, replay_ratio=ratio))
        assert ("target" in saved(run)["training"]) == bool(ratio)


def test_a_resume_cannot_let_the_returns_outgrow_the_bins(tmp_path):
    run = train(tmp_path, **VECTORS | MAC, num_frames=20)
    with pytest.raises(a2c.UsageError, match="needs clip_rewards=True or normalize_rewards=True"):
        a2c.resolve(a2c.Config(resume=run, clip_rewards=False))


def turbo(**settings):
    return a2c.resolve(a2c.Config(preset="turbo", **settings))


class AsFloats(gym.wrappers.DtypeObservation):
    def __init__(self, env):
        super().__init__(env, np.float32)


def recipe(config):
    return config.replay_method, config.network, config.random_shift, config.normalize_advantages


def test_turbo_uses_it_for_atari_and_fits_the_buffer_to_the_images():
    assert recipe(turbo(env_name="ALE/Krull-v5")) == ("mac", "small-impala", 2, False)
    assert (turbo().replay_size, turbo(frame_size=84).replay_size) == (750_000, 187_500)
    assert turbo(env_wrapper=[AsFloats]).replay_size == 187_500


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"replay_method": "v-trace"}, ("v-trace", "small", 0, True)),
        ({"obs_type": "ram"}, ("mac", "mlp", 0, False)),
        ({"env_name": "Pendulum-v1"}, ("mac", "mlp", 0, False)),
        ({"env_name": IMAGES["env_name"]}, ("mac", "small", 0, False)),
    ],
    ids=str,
)
def test_turbo_uses_it_for_vectors_and_other_images_unless_asked_for_v_trace(settings, expected):
    assert recipe(turbo(**settings)) == expected


@pytest.mark.slow
def test_turbo_goes_on_from_an_atari_agent_of_either_method(tmp_path):
    task = {"env_name": "ALE/Pong-v5", "num_processes": 2, "num_frames": 20, "hidden_size": 16}
    fast, mac = (train(tmp_path / name, preset=name, **task) for name in ("fast", "turbo"))
    assert recipe(turbo(init_from=fast)) == ("v-trace", "small", 0, True)
    assert recipe(turbo(init_from=fast, init_encoder_only=True)) == ("mac", "small", 2, False)
    assert recipe(turbo(init_from=mac)) == ("mac", "small-impala", 2, False)
    assert turbo(init_from=fast, init_encoder_only=True).width_scale == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (VECTORS | {"replay_ratio": 1, "n_step": 1}, "without replay_method='mac'"),
        (VECTORS | MAC | {"replay_size": 10**10}, "GB of memory"),
        (VECTORS | {"replay_method": "mac"}, "does nothing without replay_ratio"),
        (VECTORS | {"replay_ratio": 1, "target_tau": 1}, "without replay_method='mac'"),
        (VECTORS | MAC | {"normalize_advantages": True}, "has no advantages"),
    ],
)
def test_a_setting_that_it_cannot_use_is_refused(settings, message):
    with pytest.raises(a2c.UsageError, match=message):
        a2c.resolve(a2c.Config(**settings))
