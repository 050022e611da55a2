"""Runs many games in one process, although stable-retro allows a process only one emulator.

The games take turns on that emulator. Swapping a state costs far less than a frame.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import numpy as np

from ..errors import EnvSetupError, missing_extra


def retro_module_name() -> str | None:
    """Returns the name under which stable-retro imports, or None if it is not installed."""
    names = ("stable_retro", "retro")  # Its earlier releases have the second name.
    return next(filter(find_spec, names), None)


def import_retro() -> ModuleType:
    """Imports stable-retro, or says how to install it."""
    name = retro_module_name()
    if name is None:
        raise EnvSetupError(missing_extra("this emulator", "stable-retro", "retro"))
    return import_module(name)


class _Emulator:
    """The process's one emulator, with the slot whose game it is playing."""

    def __init__(self, rom: Path) -> None:
        self.rom = rom
        self.core = import_retro().RetroEmulator(str(rom))
        self.core.step()
        self.power_on: bytes = self.core.get_state()
        self.current: EmulatorSlot | None = None
        self.connected: set[EmulatorSlot] = set()

    def swap_out(self) -> None:
        """Hands the console's state back to the slot that is playing."""
        if self.current is not None:
            self.current.saved_state = self.core.get_state()
            self.current = None


class EmulatorSlot:
    """One game in progress. `data` is stable-retro's view of its memory, rewards and endings."""

    _emulator: ClassVar[_Emulator | None] = None

    def __init__(self, rom: Path) -> None:
        self._rom = rom
        self.data = import_retro().data.GameData()
        self.saved_state: bytes | None = None
        self._core()

    def advance(self, buttons: np.ndarray) -> None:
        """Runs one frame, with the buttons that are true in the mask held down."""
        core = self._core()
        core.set_button_mask(buttons.astype(np.uint8, copy=False), 0)
        core.step()

    def screen(self) -> np.ndarray:
        """Returns the RGB screen, which is valid until another slot advances."""
        screen: np.ndarray = self._core().get_screen()
        return screen

    def memory(self) -> Any:
        """Returns stable-retro's view of this game's memory."""
        self._core()
        return self.data.memory

    def state(self) -> bytes:
        """Returns a snapshot of the console, for `restore`."""
        state: bytes = self._core().get_state()
        return state

    def restore(self, state: bytes) -> None:
        """Puts the console into a saved state."""
        self._core().set_state(state)

    def close(self) -> None:
        """Leaves the emulator, which is freed once no slot uses it."""
        emulator = EmulatorSlot._emulator
        if emulator is not None and self in emulator.connected:
            emulator.connected.remove(self)
            if not emulator.connected:
                EmulatorSlot._emulator = None  # The caller may now use stable-retro directly.

    def _core(self) -> Any:
        """Returns stable-retro's emulator, with this slot's game swapped in."""
        emulator = EmulatorSlot._emulator
        if emulator is not None and emulator.current is self:
            return emulator.core
        if emulator is not None:
            emulator.swap_out()
        if emulator is None or emulator.rom != self._rom:
            # The old emulator must be freed before the next is made.
            emulator = EmulatorSlot._emulator = None
            emulator = EmulatorSlot._emulator = _Emulator(self._rom)
        emulator.core.set_state(self.saved_state or emulator.power_on)
        emulator.current = self
        if self not in emulator.connected:
            emulator.core.configure_data(self.data)
            emulator.connected.add(self)
        return emulator.core
