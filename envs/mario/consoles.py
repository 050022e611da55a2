"""Two NES emulators behind one small interface. Neither knows anything of the game."""

from enum import IntFlag
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..errors import EnvSetupError, missing_extra
from ..retro.slot import EmulatorSlot

OVERSCAN = 8  # A television hides this many pixels at each edge.
RAM_SIZE = 0x800
ONE_SNAPSHOT = (
    "--frontier-steps needs --mario-emulator retro, since nes-py can save only one state. "
    "To train on nes-py, give --frontier-steps 0."
)


class Pad(IntFlag):
    """The bits of the NES's controller."""

    NOOP = 0
    A = 1
    B = 2
    SELECT = 4
    START = 8
    UP = 16
    DOWN = 32
    LEFT = 64
    RIGHT = 128


class Console(Protocol):
    """A NES with a ROM loaded."""

    def advance(self, buttons: int) -> None:
        """Runs one frame."""

    def screen(self) -> np.ndarray:
        """Returns the RGB screen [224, 240, 3]. Call it straight after `advance`."""

    def ram(self) -> bytes:
        """Returns the console's 2 KB of memory."""

    def write(self, address: int, value: int) -> None:
        """Sets one byte of memory."""

    def save_state(self) -> None:
        """Keeps a snapshot of the console."""

    def load_state(self) -> None:
        """Goes back to the snapshot."""

    def clone_state(self) -> bytes:
        """Returns a further snapshot, if the emulator can hold several."""

    def restore_state(self, state: bytes) -> None:
        """Goes back to a snapshot from `clone_state`."""

    def close(self) -> None:
        """Frees the emulator."""


class NesPy:
    """A `Console` on nes-py."""

    def __init__(self, rom: Path) -> None:
        if not find_spec("nes_py"):
            raise EnvSetupError(missing_extra("Super Mario Bros.", "nes-py", "mario"))
        module = import_module("nes_py.nes_env")
        _widen_rom_header(module.ROM)
        self._nes = module.NESEnv(str(rom))
        self._nes.reset()

    def advance(self, buttons: int) -> None:
        self._nes._frame_advance(buttons)

    def screen(self) -> np.ndarray:
        whole: np.ndarray = self._nes.screen
        return whole[OVERSCAN:-OVERSCAN, OVERSCAN:-OVERSCAN].copy()

    def ram(self) -> bytes:
        return bytes(self._nes.ram)

    def write(self, address: int, value: int) -> None:
        self._nes.ram[address] = value

    def save_state(self) -> None:
        self._nes._backup()

    def load_state(self) -> None:
        self._nes._restore()

    def clone_state(self) -> bytes:
        raise EnvSetupError(ONE_SNAPSHOT)

    def restore_state(self, state: bytes) -> None:
        raise EnvSetupError(ONE_SNAPSHOT)

    def close(self) -> None:
        self._nes.close()


def _widen_rom_header(rom_class: Any) -> None:
    """nes-py 8 multiplies the header's bytes into sizes, which overflows under NumPy 2."""
    rom_class.header = property(lambda rom: rom.raw_data[:16].astype(int))


class Retro:
    """A `Console` on stable-retro."""

    # This is the order of stable-retro's mask, whose second entry is unused.
    _BUTTONS = (Pad.B, 0, Pad.SELECT, Pad.START, Pad.UP, Pad.DOWN, Pad.LEFT, Pad.RIGHT, Pad.A)

    def __init__(self, rom: Path) -> None:
        self._slot = EmulatorSlot(rom)
        bits = np.array(self._BUTTONS, np.uint8)
        self._masks = [(bits & buttons > 0).astype(np.uint8) for buttons in range(256)]
        self._snapshot = b""

    def advance(self, buttons: int) -> None:
        self._slot.advance(self._masks[buttons])

    def screen(self) -> np.ndarray:
        return self._slot.screen()

    def ram(self) -> bytes:
        blocks = self._slot.memory().blocks
        return b"".join(blocks[start] for start in sorted(blocks) if start < RAM_SIZE)

    def write(self, address: int, value: int) -> None:
        self._slot.memory().assign(address, "|u1", value)

    def save_state(self) -> None:
        self._snapshot = self._slot.state()

    def load_state(self) -> None:
        self._slot.restore(self._snapshot)

    def clone_state(self) -> bytes:
        return self._slot.state()

    def restore_state(self, state: bytes) -> None:
        self._slot.restore(state)

    def close(self) -> None:
        self._slot.close()


CONSOLES: dict[str, type[NesPy | Retro]] = {"nes-py": NesPy, "retro": Retro}
