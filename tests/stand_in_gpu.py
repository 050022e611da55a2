"""A stand-in for a GPU: torch's meta device, with a block of CPU memory behind each storage.

A run on it takes a GPU's branches and computes real numbers. As CUDA does, it refuses tensors and
generators of another device, has random numbers of its own, and can warn of each wait.
"""

import warnings
import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch._dynamo  # It cannot be imported once `torch.Generator` is replaced.
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from a2c.runtime.devices import choose_device

GPU, CPU = torch.device("meta"), torch.device("cpu")
COPIES = ("copy_", "_to_copy")
READS = ("_local_scalar_dense", "nonzero", "equal")
_memory = weakref.WeakKeyDictionary()
_on_gpu = set()  # The addresses of its generators.


def contents(tensor):
    """Returns the CPU's view of a tensor on the stand-in."""
    storage = tensor.untyped_storage()
    if storage not in _memory or _memory[storage].nbytes() < storage.nbytes():
        _memory[storage] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(_memory[storage], *place)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        (_on_gpu.add if torch.device(device) == GPU else _on_gpu.discard)(self._cdata)

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ (self._cdata in _on_gpu))


class StandIn(TorchDispatchMode):
    """Runs each operation on the contents of its tensors."""

    warns_of_waits = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        leaves = tree_leaves((args, kwargs))
        is_on_gpu = any(
            getattr(x, "device", x) == GPU
            for x in leaves
            if isinstance(x, torch.Tensor | torch.device)
        )
        for generator in (x for x in leaves if isinstance(x, torch._C.Generator)):
            assert (generator._cdata in _on_gpu) == is_on_gpu, f"{name} has another's generator"
        if not is_on_gpu:
            return func(*args, **kwargs)
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # In inference mode, torch has not split it into its parts.
                return func.decompose(*args, **kwargs)
        is_about_layout = func.is_view or torch.Tag.inplace_view in func.tags
        if is_about_layout or name in ("_unsafe_view", "_has_compatible_shallow_copy_type"):
            return func(*args, **kwargs)

        if name not in COPIES:
            checked = [args[0], *args[2:]] if name.startswith("index_put") else leaves
            for x in checked[:1] if name == "index" else checked:
                assert not (torch.is_tensor(x) and x.is_cpu and x.ndim), f"{name} has a CPU tensor"
        is_download = kwargs.get("device") == CPU or (name == "copy_" and args[0].is_cpu)
        if self.warns_of_waits and (is_download or name in READS):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return self._run(func, args, kwargs, is_download)

    def _run(self, func, args, kwargs, is_download):
        given = {}

        def to_cpu(x):
            if not torch.is_tensor(x):
                return CPU if isinstance(x, torch.device) else x
            view = contents(x) if x.is_meta else x
            given[id(view)] = view, x
            return view

        def to_gpu(x):
            if not torch.is_tensor(x) or id(x) in given or is_download:
                return given[id(x)][1] if id(x) in given else x
            result = torch.empty_like(x, device=GPU)
            contents(result).copy_(x)
            return result

        return tree_map(to_gpu, func(*tree_map(to_cpu, args), **tree_map(to_cpu, kwargs)))


@contextmanager
def stand_in_gpu():
    """Inside the block, every device but the CPU is the stand-in."""
    mode, make_tensor = StandIn(), torch.tensor

    def tensor(data, device=CPU, **options):  # On the meta device, it would drop the numbers.
        return make_tensor(data, **options).to(device)

    def choose(name, no_cuda, *rank):
        return choose_device(name, True) if no_cuda or name == "cpu" else GPU

    def set_sync_debug_mode(level):
        mode.warns_of_waits = level == "warn"

    replacements = {
        "torch.Generator": Generator,
        "torch.tensor": tensor,
        "torch.cuda.set_sync_debug_mode": set_sync_debug_mode,
        "a2c.startup.build.choose_device": choose,
        "a2c.runtime.devices.choose_device": choose,
        "a2c.runtime.devices.is_present": lambda device: True,
    }
    with ExitStack() as exit_stack:
        for name, replacement in replacements.items():
            exit_stack.enter_context(patch(name, replacement))
        with mode:
            yield
