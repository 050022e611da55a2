"""Checks of training on a real device. Each returns what it measured, or fails an assertion."""

import io
import tempfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import fields, replace
from pathlib import Path

import torch

from tests.parts import parts
from tests.policies import IMAGES, POLICIES
from tests.running import rows, saved, train

# Convolutions on a GPU round their inputs to 10 bits, and bfloat16 keeps 7.
TOLERANCE, AMP_TOLERANCE = 0.03, 0.2
UPDATES = 6


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found.cpu() - expected.cpu()).norm() / expected.norm().item()).item()


def equals_the_cpu(device: str, settings: dict, *, amp: bool = False) -> float:
    """The relative error of one update's gradient, from the same weights and rollout."""
    with parts(**settings) as cpu, parts(device, **settings, amp=amp) as other:
        rollout, _ = cpu.collector.collect(0)
        arrays = {field.name: getattr(rollout, field.name) for field in fields(rollout)}
        moved = replace(rollout, **{k: v.to(device) for k, v in arrays.items() if v is not None})
        before = cpu.learner.parameters.values.clone()
        cpu.learner.update(rollout, 0)
        other.learner.update(moved, 0)
    ours, theirs = other.learner.parameters, cpu.learner.parameters
    error = distance(ours.grads, theirs.grads)
    assert error < (AMP_TOLERANCE if amp else TOLERANCE), f"the gradient is off by {error:.1e}"
    # K-FAC draws noise on its device, and SOAP's first bases are not unique.
    if not amp and cpu.config.optimizer not in ("kfac", "soap"):
        off = distance(ours.values.cpu() - before, theirs.values - before)
        assert off < 3 * TOLERANCE, f"the step is off by {off:.1e}"
    assert ours.values.isfinite().all()
    return error


def amp_is_near_the_cpu(device: str, settings: dict) -> float:
    return equals_the_cpu(device, settings, amp=True)


def graphs_equal_eager(device: str, settings: dict) -> float:
    """The relative error of the weights' whole movement, over updates that go past the checks."""
    movements, notes = [], io.StringIO()
    for graphed in (False, True):
        with (
            redirect_stderr(notes),
            torch.backends.cudnn.flags(enabled=True, deterministic=True),
            parts(device, **settings, cuda_graphs=graphed) as run,
        ):
            before = run.learner.parameters.values.clone()
            for number in range(UPDATES):
                run.update(number)
            movements.append(run.learner.parameters.values - before)
    assert "Warning" not in notes.getvalue(), notes.getvalue().strip()
    error = distance(*movements)
    assert error < TOLERANCE, f"the weights are off by {error:.1e}"
    return error


def waits_once_a_step(device: str, settings: dict) -> float:
    """The synchronisations a step that CUDA reports, over a rollout and its update."""
    with parts(device, **settings) as run, warnings.catch_warnings(record=True) as seen:
        run.update(0)
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            rollout, _ = run.collector.collect(1)
            if not run.config.rank_reg_type:  # Its SVD waits.
                run.learner.update(rollout, 0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in seen if "called a synchroniz" in str(w.message)]
    assert len(waits) == run.config.num_steps, waits
    return len(waits) / run.config.num_steps


def checkpoints_travel(device: str) -> None:
    """One run goes from the device to the CPU and back, and keeps its games."""
    settings = IMAGES | {"recurrent_policy": True, "normalize_obs": True, "optimizer": "adam"}
    notes = io.StringIO()
    with tempfile.TemporaryDirectory() as name, redirect_stderr(notes), redirect_stdout(notes):
        folder = Path(name)
        for leg, where in enumerate((device, "cpu", device), 1):
            options = {"device": where, "no_cuda": False, "auto_resume": True, "eval_interval": 5}
            train(folder, **settings, **options, num_frames=100 * leg)
            assert rows(folder)[-1]["frames"] == 100 * leg
            assert all(tensor.is_cpu for tensor in saved(folder)["model"].values())
    assert "fresh episodes" not in notes.getvalue()


ON_ANY_DEVICE = (equals_the_cpu, amp_is_near_the_cpu)
ON_CUDA = (*ON_ANY_DEVICE, graphs_equal_eager, waits_once_a_step)
CASES = POLICIES | {"pong": {"env_name": "PongNoFrameskip-v4", "num_processes": 4}}
