"""Several ranks compute what one process does."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from a2c.distributed.shard import Shard
from a2c.optim.optimizers import Adam, FlatParameters
from tests.parts import parts, step_at
from tests.policies import IMAGES, POLICIES
from tests.test_distributed.jobs import in_process_group, rank


def after_updates(settings, count, comm=None):
    """It makes no save, which would bring ranks that had drifted together again."""
    with parts(comm=comm, **settings) as run:
        flat = run.parameters
        before = flat.values.clone()
        metrics = [run.update(number).to_row(run.shard) for number in range(count)]
        buffers = [*run.model.named_buffers(), *run.algorithm.objectives.named_buffers()]
        if "encoder_from" in settings:  # Rounding decides which features equal their extremes.
            buffers = [(name, buffer) for name, buffer in buffers if ".inner." not in name]
        return {
            "metrics": metrics,
            "gradient": flat.grads.numpy(),
            "step": (flat.values - before).numpy(),
            "buffers": [buffer.double().numpy() for _, buffer in buffers],
        }


def on_process_group(settings, count):
    with in_process_group() as comm:
        return after_updates(settings, count, comm)


def is_near(found, expected, tolerance):
    return np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("name", POLICIES)
def test_two_ranks_update_as_one_process_does_on_the_joined_batch(name, on_ranks):
    # SOAP's first bases have free directions, which rounding decides.
    settings, count = POLICIES[name], 1 if "soap" in name else 3
    first, second = (each.value for each in on_ranks(lambda: on_process_group(settings, count)))
    np.testing.assert_equal(first, second)
    alone = after_updates(settings, count)
    assert is_near(first["gradient"], alone["gradient"], 2e-3)
    assert is_near(first["step"], alone["step"], 2e-3)
    assert all(map(is_near, first["buffers"], alone["buffers"], [1e-4] * len(alone["buffers"])))
    for found, expected in zip(first["metrics"], alone["metrics"], strict=True):
        assert found.pop("sigmas", []) == pytest.approx(expected.pop("sigmas", []), abs=1e-3)
        assert found == pytest.approx(expected, rel=2e-3, abs=1e-5)


@pytest.mark.parametrize("name", ["soap", "kfac, lstm, continuous"])
@pytest.mark.slow
def test_the_weights_of_three_ranks_stay_identical(name, on_ranks):
    first, *others = (
        each.value for each in on_ranks(lambda: on_process_group(POLICIES[name], 25), 3)
    )
    assert first["step"].any()
    np.testing.assert_equal(others, [first, first])


def test_an_update_makes_one_all_reduce_of_the_whole_gradient(on_ranks):
    def sizes_reduced():
        spy = patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce)
        with spy as all_reduce:
            size = on_process_group(IMAGES, 3)["gradient"].size
        return [call.args[0].numel() / size for call in all_reduce.call_args_list]

    assert [each.value for each in on_ranks(sizes_reduced)] == [[1, 1, 1]] * 2


def test_ranks_that_have_drifted_take_the_main_ranks_state(on_ranks):
    def drift_and_agree():
        with in_process_group() as comm, parts(comm=comm, **IMAGES) as run:
            run.parameters.values += 1e-3 * rank()
            run.algorithm.optimizer._mean_square += rank()
            run.algorithm.sync_with_main_rank()
            run.update(0)
            return run.parameters.values.numpy()

    first, second = (each.value for each in on_ranks(drift_and_agree))
    assert np.array_equal(first, second)


def test_ranks_skip_only_the_parameters_that_none_has_used(on_ranks):
    def two_steps():
        weights = {name: torch.nn.Parameter(torch.zeros(())) for name in ("all", "one", "none")}
        optimizer = Adam(flat := FlatParameters(weights.items(), may_be_unused=True), eps=0)
        with in_process_group() as comm:
            for used in (weights, ["all", "one"] if rank() else ["all"]):
                flat.backward(sum(weights[name] for name in used))
                flat.average_over_ranks(Shard(comm, 2))
                step_at(optimizer, 1)
        return flat.values.tolist()

    first, second = (each.value for each in on_ranks(two_steps))
    assert first == second == pytest.approx([-2, -1.932, -1], abs=1e-3)
