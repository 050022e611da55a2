import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from torch import nn

from a2c.optim.optimizers import Adam, FlatParameters, RmsProp
from a2c.optim.soap import Soap
from tests.parts import parts, step_at
from tests.policies import VECTORS


@pytest.mark.parametrize("like_tf", [False, True])
@given(st.lists(st.floats(-3, 3), min_size=1, max_size=12), st.floats(0, 0.999))
def test_rmsprop_equals_its_definition(like_tf, gradients, alpha):
    lr, eps = 0.1, 1e-3
    weight = nn.Parameter(torch.ones(1, dtype=torch.float64))
    flat = FlatParameters([("weight", weight)])
    optimizer = RmsProp(flat, alpha, eps, like_tf=like_tf)
    w, v = 1.0, 1.0 if like_tf else 0.0
    for g in gradients:
        v = alpha * v + (1 - alpha) * g * g
        w -= lr * g / (math.sqrt(v + eps) if like_tf else math.sqrt(v) + eps)
        flat.backward((weight * g).sum())
        step_at(optimizer, lr)
        assert weight.item() == pytest.approx(w, abs=1e-12)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda flat: RmsProp(flat, 0.99, 1e-5, like_tf=False), torch.optim.RMSprop),
        (lambda flat: RmsProp(flat, 0.99, 1e-5, like_tf=True), RMSpropTFLike),
        (lambda flat: Adam(flat, 1e-5), torch.optim.Adam),
    ],
)
@pytest.mark.parametrize("max_norm", [0.05, 1000])
def test_clipping_and_stepping_equal_the_libraries(ours, theirs, max_norm):
    def network():
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 1))
        return layers.double().to(memory_format=torch.channels_last)

    first, second = network(), network()
    flat = FlatParameters(first.named_parameters())
    optimizer, reference = ours(flat), theirs(second.parameters(), lr=0.01, eps=1e-5)
    for x in torch.randn(10, 4, 2, 3, 3, dtype=torch.float64):
        flat.backward(first(x).square().mean())
        norm = flat.clip_grad_norm(max_norm)
        step_at(optimizer, 0.01)
        reference.zero_grad()
        second(x).square().mean().backward()
        torch.testing.assert_close(norm, nn.utils.clip_grad_norm_(second.parameters(), max_norm))
        reference.step()
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def slow_soap(gradients, lr, eps):
    """The paper's algorithm, with eigenvectors in columns and the momentum kept unrotated."""
    w = m = v = np.zeros_like(gradients[0])
    covariances, q = [0, 0], [np.eye(size) for size in w.shape]
    for t, g in enumerate(gradients):
        m = 0.9 * m + 0.1 * g
        v = 0.99 * v + 0.01 * (q[0].T @ g @ q[1]) ** 2
        m_hat, v_hat = q[0].T @ m @ q[1] / (1 - 0.9 ** (t + 1)), v / (1 - 0.99 ** (t + 1))
        w = w - lr * min(1, (t + 1) / 50) * q[0] @ (m_hat / (np.sqrt(v_hat) + eps)) @ q[1].T
        if t % 2 == 0:
            covariances = [0.98 * covariances[0] + g @ g.T, 0.98 * covariances[1] + g.T @ g]
        if t == 0:
            q = [np.linalg.eigh(covariance).eigenvectors[:, ::-1] for covariance in covariances]
            v = 0.01 * (q[0].T @ g @ q[1]) ** 2
        elif t % 20 == 0:
            for side, covariance in enumerate(covariances):
                order = np.argsort(-np.diag(q[side].T @ covariance @ q[side]))
                q[side], v = np.linalg.qr(covariance @ q[side][:, order]).Q, v.take(order, side)
    return w


def test_soap_equals_its_definition():
    gradients = np.random.default_rng(0).normal(size=(70, 4, 5)) * [1, 2, 0.5, 3, 1]
    weight = nn.Parameter(torch.zeros(4, 5, dtype=torch.float64))
    flat = FlatParameters([("weight", weight)])
    optimizer = Soap(flat, eps=1e-6)
    for gradient in gradients:
        flat.backward((weight * torch.tensor(gradient)).sum())
        step_at(optimizer, 0.1)
    np.testing.assert_allclose(weight.detach(), slow_soap(gradients, 0.1, 1e-6), atol=1e-8)


@pytest.mark.parametrize(
    "make", [lambda flat: RmsProp(flat, 0.9, 1e-5, like_tf=False), lambda flat: Adam(flat, 1e-5)]
)
def test_a_dead_weight_leaves_no_denormal_in_the_state(make):
    flat = FlatParameters(torch.nn.Linear(2, 2).named_parameters())
    optimizer = make(flat)
    for step in range(1000):
        flat.grads.fill_(step == 0)
        step_at(optimizer, 1e-3)
        state = [part["weight"] for key, part in optimizer.state_dict().items() if "mean" in key]
        assert not any(((part > 0) & (part < torch.finfo().tiny)).any() for part in state)


@pytest.mark.parametrize("frozen", [None, "critic.weight"])
def test_weight_decay_is_adamws_and_spares_a_frozen_parameter(frozen):
    with parts(**VECTORS, optimizer="adam", weight_decay=2.0, lr=0.01, normalizer="classic") as run:
        ours, flat = dict(run.model.named_parameters()), run.parameters
        theirs = {name: nn.Parameter(x.detach().clone()) for name, x in ours.items()}
        reference = torch.optim.AdamW(theirs.values(), lr=0.01, eps=1e-5, weight_decay=2.0)
        if frozen:
            ours[frozen].requires_grad_(False)
        for update in range(3):
            run.update(update)
            for name, grad in flat.views(flat.grads).items():
                theirs[name].grad = None if name == frozen else grad.clone()
            reference.step()
    torch.testing.assert_close(ours, theirs)
