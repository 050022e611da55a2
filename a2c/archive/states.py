"""Turns an environment's state into bytes, which other environments and checkpoints can hold."""

import io
import pickle
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from random import Random
from typing import Any

import cloudpickle
import numpy as np

BIT_GENERATORS = {each.__name__: each for each in (np.random.PCG64, np.random.MT19937)}


def to_bytes(state: Any) -> bytes:
    """Returns the state, pickled and compressed."""
    file = io.BytesIO()
    _Pickler(file).dump(state)
    return zlib.compress(file.getbuffer(), 1)


def from_bytes(packed: bytes) -> Any:
    """Returns a new copy of a state that this run made, or that `check_is_data` has passed."""
    return pickle.loads(zlib.decompress(packed))


def check_is_data(packed: bytes, env_module: str | None) -> None:
    """Raises `pickle.UnpicklingError` if loading a checkpoint's state could run foreign code.

    A state may hold containers, arrays, random generators, and classes of the environment's module.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if (module, name) in _HARMLESS:
                return _HARMLESS[module, name]
            if module == env_module or (module, name) == ("ale_py._ale_py", "ALEState"):
                found = super().find_class(module, name)
                if isinstance(found, type) and found.__module__ == module:
                    return found
            # cloudpickle stores the code of a class that cannot be imported.
            what = "a class of the script" if module.startswith("cloudpickle") else name
            raise pickle.UnpicklingError(f"they hold {what}, which could run code")

    Unpickler(io.BytesIO(zlib.decompress(packed))).load()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Stores arrays and generators without NumPy's loaders, which can build any object."""

    def reducer_override(self, value: Any) -> Any:
        is_array = type(value) is np.ndarray
        if (is_array or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
            return _array, (value.tobytes(), value.dtype.str, value.shape if is_array else None)
        if isinstance(value, np.random.Generator):
            state = value.bit_generator.state
            if state["bit_generator"] in BIT_GENERATORS:
                return _generator, (state,)
        return super().reducer_override(value)


def _array(data: bytes, dtype: str, shape: tuple[int, ...] | None) -> Any:
    numbers = np.frombuffer(data, dtype)
    return numbers[0] if shape is None else numbers.reshape(shape).copy()


def _generator(state: dict[str, Any]) -> np.random.Generator:
    bits: Any = BIT_GENERATORS[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


_CONTAINERS = dict, list, set, range, Counter, OrderedDict, defaultdict, deque
_HARMLESS = {
    (each.__module__, each.__name__): each
    for each in (*_CONTAINERS, complex, float, int, Random, _array, _generator)
}
