"""--amp, which runs on a CPU as it does on a GPU."""

import pytest
import torch

from tests.parts import parts
from tests.policies import IMAGES, POLICIES
from tests.running import TOY, rows, saved, train

# The last has a dense layer that is large enough for the CPU's own matrix products.
CASES = POLICIES | {"wide": IMAGES | {"env_kwargs": {"side": 84}, "hidden_size": 512}}


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_is_near_float32s(name):
    with parts(**CASES[name]) as exact, parts(**CASES[name], amp=True) as mixed:
        rollout, _ = exact.collector.collect(0)
        mixed.collector.collect(0)
        exact.learn(rollout)
        metrics = mixed.learn(rollout)
    expected, found = exact.parameters.grads, mixed.parameters.grads
    assert 0 < (found - expected).norm() < 0.2 * expected.norm()
    assert {metrics.values.dtype, metrics.returns.dtype} == {torch.float32}


def test_a_short_run_saves_float32(tmp_path):
    run = train(tmp_path, **IMAGES, amp=True, num_frames=40)
    assert {tensor.dtype for tensor in saved(run)["model"].values()} == {torch.float32}


@pytest.mark.slow
def test_it_learns_from_pixels(tmp_path):
    task = {"env_name": TOY + "BrightSide-v0", "vec_env": "serial", "network": "small"}
    run = train(tmp_path, **task, hidden_size=32, amp=True, num_frames=60_000, target_score=9)
    assert rows(run)[-1]["mean_score"] >= 9
