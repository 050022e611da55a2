"""Acting and the update on a device that is not the CPU, where a stray tensor or a wait shows."""

from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import torch
import torch._dynamo  # It cannot be imported once `torch.Generator` is replaced.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from a2c.runtime import devices
from tests.parts import parts
from tests.policies import POLICIES, VECTORS

# On a GPU, each of these makes the host wait. The meta device refuses the other such operations.
READS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"}
SOLVERS = {"_linalg_svd", "linalg_svdvals", "_linalg_eigh", "linalg_eigh", "linalg_qr"}


class StrictDevice(TorchDispatchMode):
    """Holds the meta device to CUDA's rules, and counts what crosses between it and the host."""

    def __init__(self):
        super().__init__()
        self.waits, self.uploads = Counter(), []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        if name in ("copy_", "to", "_to_copy"):
            return self._copy(func, args, kwargs)
        if any(tensor.is_meta for tensor in tensors):
            assert not name.startswith(("_fused", "_foreach")), f"{name} is private"
            assert all(x.is_meta or not x.ndim for x in tensors), f"{name} was given a CPU tensor"
            if name in READS | SOLVERS:
                self.waits[name] += 1
                if name in READS:
                    return False
        return func(*args, **kwargs)

    def _copy(self, func, args, kwargs):
        in_place = func.overloadpacket.__name__ == "copy_"
        source = args[1] if in_place else args[0]
        targets = [args[0].device] if in_place else tree_leaves((args[1:], kwargs))
        target = next((each for each in targets if isinstance(each, torch.device)), source.device)
        if source.is_meta and target.type == "cpu":
            self.waits["download"] += 1
            return args[0] if in_place else torch.zeros(source.shape, dtype=source.dtype)
        if not source.is_meta and target.type == "meta":
            self.uploads.append((source.dtype, tuple(source.shape)))
            if not (in_place and args[2:] == (True,)):
                self.waits["blocking upload"] += 1
        return func(*args, **kwargs)


@pytest.fixture
def on_meta(monkeypatch):
    generator = torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device=None: generator())
    monkeypatch.delattr("a2c.rollouts.collector.rest_threads")  # OpenMP is paused only on a CPU.
    monkeypatch.setattr(torch.Tensor, "pin_memory", None)  # No step may pin a new block.

    @contextmanager
    def started(**settings):
        with StrictDevice() as device, parts(on="meta", **settings) as run:
            device.waits.clear()
            device.uploads.clear()
            yield run, device

    return started


@pytest.mark.parametrize("name", POLICIES)
def test_a_step_waits_once_and_an_update_only_for_a_solver(name, on_meta):
    with on_meta(**POLICIES[name]) as (run, device):
        endings = 0
        for update in range(2):
            rollout, stats = run.collector.collect(update)
            steps = run.config.num_steps * (1 + run.config.overlap)
            # An expert's answers need the rollout's starts, once it is whole.
            assert device.waits == {"download": steps + bool(run.config.expert)}
            device.waits.clear()
            metrics = run.learn(rollout)
            # Self-imitation reads its errors after the last step, when acting would wait anyway.
            is_imitating = (
                any(run.algorithm.objectives.variant()) and run.config.self_imitation_coef
            )
            assert device.waits.pop("download", 0) == bool(is_imitating)
            has_solver = run.config.rank_reg_type or (
                run.config.optimizer in ("kfac", "soap") and update == 0
            )
            assert device.waits.keys() <= SOLVERS and bool(device.waits) == bool(has_solver)
            assert metrics.values.is_meta
            device.waits.clear()
            endings += stats.ended.sum()
    assert endings


def test_autoreset_steps_add_no_wait(on_meta):
    with on_meta(env=gym.make_vec("CartPole-v1", 3, "sync"), num_steps=12) as (run, device):
        run.update(0)
    assert run.spaces.has_autoreset_steps and device.waits == {"download": 12}


class SimulatorsDevice(StrictDevice):
    """Makes up what the host asks for: all is finite, and in each step row 0 ends."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name == "nonzero" and args[0].is_meta:
            self.waits[name] += 1
            return args[0].new_zeros(1, 1, dtype=torch.int64)
        if name == "copy_" and args[1].is_meta and not args[0].is_meta:
            args[0].zero_()
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return True if result is False else result


class OnMeta(gym.vector.VectorEnv):
    single_observation_space = gym.spaces.Dict(
        state=gym.spaces.Box(-1, 1, (3,)), action_mask=gym.spaces.MultiBinary(2)
    )
    single_action_space = gym.spaces.Tuple((gym.spaces.Discrete(2), gym.spaces.Box(0, 9, (2,))))
    num_envs = 6

    def __init__(self, mode):
        self.metadata = {"autoreset_mode": mode}

    def reset(self, *, seed=None, options=None):
        assert all(each.is_meta for each in tree_leaves(options or {}))
        state = torch.zeros(6, 3, device="meta")
        return {"state": state, "action_mask": state[:, :2] > 0}, {}

    def step(self, actions):
        assert all(each.is_meta for each in actions)
        rewards = actions[1].sum(1)
        info = {"coins": rewards, "episode": {"r": rewards, "l": actions[0]}}
        return self.reset()[0], rewards, rewards > 0, rewards < 0, info


@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_a_simulators_rollout_stays_on_its_device(mode, on_meta):
    def crossings(num_steps):
        settings = {"num_steps": num_steps, "info_keys": ("coins",), "curiosity": True}
        with SimulatorsDevice() as device, parts(on="meta", env=OnMeta(mode), **settings) as run:
            for update in range(2):  # The first uploads constants, and checks some observations.
                device.waits.clear()
                device.uploads.clear()
                rollout, _ = run.collector.collect(update)
            assert rollout.observations.is_meta
            return device

    # No observation or mask crosses, but only the noise, rewards, flags and the numbers of rows.
    allowed = {(8, 6, 4), (8, 6), *((n,) for n in range(1, 7))}
    assert {shape for _, shape in crossings(8).uploads} <= allowed


def test_only_the_newest_image_is_uploaded_and_as_bytes(on_meta):
    with on_meta(env_name="PongNoFrameskip-v4", num_processes=2, vec_env="subproc") as (
        run,
        device,
    ):
        run.update(0)
    noise, rewards = (torch.float32, (5, 2, 1, 6)), (torch.float32, (5, 2))
    assert device.uploads == [noise, *[(torch.uint8, (2, 84, 84, 1))] * 5, rewards]


@pytest.mark.parametrize("error", [0, 1])
def test_the_block_of_all_steps_is_pinned_once_where_cuda_allows_it(error, monkeypatch):
    cuda = SimpleNamespace(cudaHostRegister=Mock(return_value=error), cudaHostUnregister=Mock())
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cuda)
    monkeypatch.setattr(devices, "wait_for", Mock())
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("invalid argument")))
    monkeypatch.setattr(
        "a2c.rollouts.collector.pinned", lambda x, _: devices.pinned(x, torch.device("cuda"))
    )
    with parts(**VECTORS) as run:
        run.update(0)
        step = run.envs.step(np.zeros((5, 1), int))
    ((address, size, _),) = [call.args for call in cuda.cudaHostRegister.call_args_list]
    assert address <= step.observations.ctypes.data < step.calls.ctypes.data < address + size
    assert [call.args for call in cuda.cudaHostUnregister.call_args_list] == [(address,)] * (
        not error
    )
