"""Gives each environment its own state of the global generators, `random` and `numpy.random`.

Many environments draw from these and ignore their seed. Several of them share a process, so the
states are swapped around each call. A run is then the same for any number of workers.
"""

import ctypes
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from .config import EnvConfig
from .make import WrapperSpec

MT19937_BYTES = 625 * 4  # Its 624 words, and its position among them.


def may_use_global_generators(config: EnvConfig) -> bool:
    """Returns False if all the code is ours or Gymnasium's, which saves the cost of swapping."""
    if config.registration is None or config.registration.additional_wrappers:
        return True
    is_gymnasiums = str(config.registration.entry_point).startswith("gymnasium.envs.")
    modules = [WrapperSpec.parse(wrapper).cls.__module__ for wrapper in config.wrappers]
    has_other_wrappers = not all(module.startswith("gymnasium.") for module in modules)
    return has_other_wrappers or not (is_gymnasiums or config.family)


class GlobalGenerators:
    """One environment's states. A `with` block installs them, and stores them when it ends.

    Use it inside a block of `CallersGenerators`.
    """

    def __init__(self, seed: int) -> None:
        self._python = _PythonState(random.Random(seed).getstate())
        self._numpy = _NumpyState(np.random.MT19937(seed))

    def seed(self, seed: int) -> None:
        """Seeds both generators. Call it only inside the `with` block."""
        random.seed(seed)
        np.random.seed(seed)
        self._numpy.note_seeded()

    def __enter__(self) -> None:
        self._python.install()
        self._numpy.install()

    def __exit__(self, *exception: object) -> None:
        self._python.store()
        self._numpy.store()


class CallersGenerators:
    """A `with` block puts both generators back as they were when it began."""

    def __init__(self) -> None:
        self._python = _PythonState(random.getstate())
        self._numpy = _NumpyState(get_bit_generator())

    def __enter__(self) -> None:
        self._python.store()
        if get_bit_generator() is not self._numpy.bit_generator:
            self._numpy = _NumpyState(get_bit_generator())
        self._numpy.store()

    def __exit__(self, *exception: object) -> None:
        self._python.install()
        self._numpy.install()


# Copying out either state takes longer than a cheap environment's step. So the two classes below
# first find out whether anything was drawn. For NumPy that means reading the generator's memory
# through ctypes, which takes 3 us a step against 56 us for `get_state`. Both libraries make normal
# numbers in pairs, and handing out the spare one does not show in the Mersenne Twister.


class _PythonState:
    def __init__(self, state: tuple[Any, ...]) -> None:
        self._state = state
        self._next_word: int | None = None

    def install(self) -> None:
        random.setstate(self._state)

    def store(self) -> None:
        word, had_spare = random.getrandbits(32), self._state[2] is not None
        if had_spare or word != self._next_word:
            version, words, spare = random.getstate()
            position = words[-1] - 1  # Takes back the word that we drew.
            self._state, self._next_word = (version, (*words[:-1], position), spare), word


class _NumpyState:
    def __init__(self, bit_generator: np.random.BitGenerator) -> None:
        self.bit_generator = bit_generator
        is_twister = isinstance(bit_generator, np.random.MT19937)
        self._address = bit_generator.ctypes.state_address if is_twister else None
        self._bytes_before: bytes | None = None
        self._state_with_spare: Any = None

    def install(self) -> None:
        set_bit_generator(self.bit_generator)  # This drops the spare normal number.
        if self._state_with_spare:
            np.random.set_state(self._state_with_spare)

    def store(self) -> None:
        bytes_now = self._bytes()
        if self._state_with_spare or bytes_now is None or bytes_now != self._bytes_before:
            state = np.random.get_state(legacy=False)
            self._state_with_spare = state if state["has_gauss"] else None
            self._bytes_before = bytes_now

    def note_seeded(self) -> None:
        self._bytes_before, self._state_with_spare = self._bytes(), None

    def _bytes(self) -> bytes | None:
        return ctypes.string_at(self._address, MT19937_BYTES) if self._address else None


@contextmanager
def global_random_kept() -> Iterator[None]:
    """Puts both generators back, at the end of the block, as they were at its start."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
