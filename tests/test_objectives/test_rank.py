import numpy as np
import pytest
import torch

from a2c.objectives import RankRegularizer, rank_penalty, singular_values
from a2c.settings.config import USUAL_RANK_COEFS
from tests.parts import alone
from tests.running import TOY, call, rows, train


def gradient(kind, features):
    features = features.clone().requires_grad_()
    penalty = rank_penalty(kind, singular_values(features))
    return penalty, torch.autograd.grad(penalty, features)[0]


@pytest.mark.parametrize("shape", [(4, 3, 7), (2, 3, 20)])
def test_the_gradients_equal_the_closed_forms(shape):
    features = torch.randn(shape, generator=torch.Generator().manual_seed(0)) + 1
    u, s, vt = np.linalg.svd(features.flatten(0, 1).double().numpy(), full_matrices=False)
    of_largest, of_smallest = np.outer(u[:, 0], vt[0]), np.outer(u[:, -1], vt[-1])
    expected = {
        "maxminusmin": (s[0] - s[-1], of_largest - of_smallest),
        "maxdividemin": (s[0] / s[-1], of_largest / s[-1] - s[0] * of_smallest / s[-1] ** 2),
    }
    for kind, (value, slope) in expected.items():
        penalty, found = gradient(kind, features)
        assert penalty.item() == pytest.approx(value, rel=1e-5)
        np.testing.assert_allclose(found.flatten(0, 1), slope, atol=1e-4)


@pytest.mark.parametrize("kind", USUAL_RANK_COEFS)
@pytest.mark.parametrize("features", [torch.zeros(5, 4, 8), torch.ones(5, 4, 8), torch.eye(6)])
def test_rank_deficient_and_repeated_values_stay_finite(kind, features):
    assert all(each.isfinite().all() for each in gradient(kind, features))


@pytest.mark.slow
def test_training_with_either_narrows_the_spectrum(tmp_path):
    task = {"env_name": TOY + "BrightSide-v0", "env_kwargs": {"side": 12}, "num_processes": 4}
    task |= {"num_frames": 4000, "save_sigmas": True, "vec_env": "serial"}
    plain = rows(train(tmp_path / "plain", **task))[-1]["sigmas"]
    assert len(plain) == 20 and plain == sorted(plain, reverse=True)
    for kind in USUAL_RANK_COEFS:
        run = train(tmp_path / kind, **task, rank_reg_type=kind, rank_reg_coef=0.05)
        spectra = torch.tensor([rows(run)[-1]["sigmas"], plain])
        assert rank_penalty(kind, spectra[0]) < 0.75 * rank_penalty(kind, spectra[1])
    assert call("plot", *tmp_path.iterdir(), metric="sigmas", out=tmp_path / "sigmas.png") == 0


def test_each_penalty_has_its_own_default_weight():
    weights = [RankRegularizer(kind, None, alone(1))._coefficient for kind in USUAL_RANK_COEFS]
    assert weights == [1e-4, 1e-6]
