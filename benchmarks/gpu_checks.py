"""Checks of training on a real device. Each returns what it measured, or fails an assertion."""

import io
import subprocess
import sys
import tempfile
import warnings
from contextlib import AbstractContextManager, redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from a2c.distributed.communicator import RankInfo
from a2c.distributed.shard import join_process_group
from a2c.optim.optimizers import FlatParameters
from a2c.optim.soap import Soap
from a2c.runs.torch_file import to_cpu
from a2c.runtime.devices import using_device, using_threads
from benchmarks.measure import LEFT_EAGER, NO_GRAPHS, TORCHRUN, TRAINER
from tests.parts import parts, step_at
from tests.policies import IMAGES, LATE_SUCCESS, POLICIES, REALS, VECTORS
from tests.running import flags, rows, saved, train

TOLERANCE, AMP_TOLERANCE = 0.005, 0.2
STEP_TOLERANCE = 0.05  # RMSprop's and Adam's first steps magnify the smallest gradients.
COMPARED_UPDATES = 3  # The first has nothing to replay, and no bases for SOAP.
GRAPHED_UPDATES = 20


def exactly() -> AbstractContextManager:
    """Left alone, cuDNN rounds its inputs to 10 bits, and sums in any order."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    return ((found.cpu() - expected.cpu()).norm() / expected.norm().item()).item()


def unpadded(flat: FlatParameters, vector: torch.Tensor) -> torch.Tensor:
    """Returns a flat vector on the CPU, without the gaps that align it on other devices."""
    return torch.cat([vector[part] for part in flat.slices.values()]).cpu()


def equals_the_cpu(device: str, settings: dict, *, amp: bool = False) -> float:
    """The largest relative error of an update's gradient, from the same state and rollout."""
    errors = []
    with exactly(), parts(**settings) as cpu, parts(device, **settings, amp=amp) as other:
        ours, theirs = other.parameters, cpu.parameters
        for number in range(1 if amp else COMPARED_UPDATES):
            rollout, _ = cpu.collector.collect(number)
            other.collector.collect(number)  # This seeds the draws of its batches.
            if cpu.algorithm.archive:  # Rounding may have chosen another action.
                other.algorithm.archive.load_state_dict(cpu.algorithm.archive.state_dict())
            other.model.load_state_dict(cpu.model.state_dict())
            other.algorithm.load_state_dict(to_cpu(cpu.algorithm.state_dict()))
            for name, array in vars(cpu.algorithm.raw).items() if cpu.algorithm.raw else ():
                if array is not None:
                    getattr(other.algorithm.raw, name).copy_(array)
            arrays = {name: array.to(device) for name, array in rollout.arrays().items()}
            before = unpadded(theirs, theirs.values)
            cpu.learn(rollout)
            other.learn(replace(rollout, **arrays))
            errors.append(distance(unpadded(ours, ours.grads), unpadded(theirs, theirs.grads)))
            limit = AMP_TOLERANCE if amp else TOLERANCE
            assert errors[-1] < limit, f"the gradient is off by {errors[-1]:.1e}"
            if not amp:
                off = distance(*(unpadded(each, each.values) - before for each in (ours, theirs)))
                assert off < STEP_TOLERANCE, f"the step is off by {off:.1e}"
            assert ours.values.isfinite().all()
    return max(errors)


def soaps_bases_equal_the_cpus(device: str) -> float:
    """The relative error of 45 steps on gradients of full rank, whose eigenvectors are unique."""
    gradients = torch.randn(45, 6, 6, generator=torch.Generator().manual_seed(0))
    weights = []
    for where in (device, "cpu"):
        weight = torch.nn.Parameter(torch.zeros(6, 6, device=where))
        soap = Soap(FlatParameters([("weight", weight)]), eps=1e-8)
        for gradient in gradients.to(where):
            soap.parameters.backward((weight * gradient).sum())
            step_at(soap, 0.1)
        weights.append(weight.detach())
    error = distance(*weights)
    assert error < TOLERANCE, f"the weights are off by {error:.1e}"
    return error


def amp_is_near_the_cpu(device: str, settings: dict) -> float:
    return equals_the_cpu(device, settings, amp=True)


def graphs_equal_eager(device: str, settings: dict) -> float:
    """The relative error of the weights' whole movement, over all of the updates."""
    movements, notes = [], io.StringIO()
    for graphed in (False, True):
        with (
            redirect_stderr(notes),
            exactly(),
            parts(device, **settings, cuda_graphs=graphed) as run,
        ):
            before = run.parameters.values.clone()
            for number in range(GRAPHED_UPDATES):
                run.update(number, run.config.lr / (1 + number))
            movements.append(run.parameters.values - before)
    said = notes.getvalue().strip()
    assert NO_GRAPHS not in said and f"{LEFT_EAGER} acting" not in said, said
    assert (LEFT_EAGER in said) == bool(run.config.rank_reg_type), said  # Its SVD waits.
    error = distance(*movements)
    assert error < TOLERANCE, f"the weights are off by {error:.1e}"
    return error


def graphs_equal_eager_with_amp(device: str, settings: dict) -> float:
    return graphs_equal_eager(device, settings | {"amp": True})


def waits_once_a_step(device: str, settings: dict) -> float:
    """The synchronisations a step that CUDA reports, over a rollout and its update."""
    with parts(device, **settings) as run, warnings.catch_warnings(record=True) as seen:
        run.update(0)
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            rollout, _ = run.collector.collect(1)
            if not run.config.rank_reg_type:  # Its SVD waits.
                run.learn(rollout)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [f"{w.filename}:{w.lineno}" for w in seen if "called a synchroniz" in str(w.message)]
    # Self-imitation reads its errors once, when acting would wait anyway. For an expert, the
    # episodes' starts are read once.
    imitates = bool(run.config.self_imitation_coef) and any(run.algorithm.objectives.variant())
    imitates += bool(run.config.expert)
    assert len(waits) == run.config.num_steps * (1 + run.config.overlap) + imitates, waits
    return len(waits) / run.config.num_steps


def a_seed_plays_alike(device: str) -> None:
    """The noise is the CPU's, so the first rollout differs only by rounding."""
    for settings in (VECTORS, REALS):
        with parts(**settings) as cpu, parts(device, **settings) as other:
            ours, theirs = (run.collector.collect(0)[0].actions.float() for run in (other, cpu))
        assert distance(ours, theirs) < TOLERANCE, "the actions differ"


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


def two_ranks_train(device: str) -> None:
    """Over NCCL where there are two GPUs, and over gloo where they share one."""
    with tempfile.TemporaryDirectory() as folder:
        task = flags(**IMAGES, device=device, normalize_obs=True, num_frames=400, log_dir=folder)
        command = [*TORCHRUN, "2", TRAINER[1], *task, "--cuda-graphs"]
        run = subprocess.run(command, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr[:2000]
        assert "cuda" not in device or f"{LEFT_EAGER} acting" not in run.stderr, run.stderr
        assert rows(Path(folder))[-1]["frames"] == 400


def one_rank_adds_up(device: str) -> None:
    """So that NCCL is set up and ended even where there is one GPU."""
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with join_process_group(RankInfo(), lambda: False) as comm:
            comm.connect(torch.device(device), 60)
            comm.all_reduce(ones := torch.ones(3, device=device))
            assert ones.tolist() == [1, 1, 1]
            assert comm.transport == ("NCCL" if ones.is_cuda else "gloo")
    finally:
        torch.distributed.destroy_process_group()


# The default command comes first, in case the time runs out.
CASES = {"pong": {"env_name": "PongNoFrameskip-v4", "num_processes": 4}} | POLICIES
CASES["late success"] = LATE_SUCCESS
NEED_BFLOAT16 = (amp_is_near_the_cpu, graphs_equal_eager_with_amp)
NEED_CUDA = (graphs_equal_eager, graphs_equal_eager_with_amp, waits_once_a_step)
FOR_EACH_CASE = (equals_the_cpu, amp_is_near_the_cpu, *NEED_CUDA)
ONCE = (soaps_bases_equal_the_cpus, a_seed_plays_alike, checkpoints_travel)
ONCE += (two_ranks_train, one_rank_adds_up)
CHECKS = {check.__name__: check for check in (*FOR_EACH_CASE, *ONCE)}


def main(name: str, device: str) -> int:
    """Runs one kind of check, and prints a line for each case."""
    check, failures = CHECKS[name], 0
    trials = {f"{name} ({case})": partial(check, device, each) for case, each in CASES.items()}
    with using_device(torch.device(device)), using_threads(1):
        for label, trial in ({name: partial(check, device)} if check in ONCE else trials).items():
            try:
                figure = trial()
                print(f"ok     {label}" + ("" if figure is None else f": {figure:.2g}"), flush=True)
            except Exception as error:  # The other cases still have something to say.
                print(f"FAILED {label}: {type(error).__name__}: {error}", flush=True)
                failures += 1
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
