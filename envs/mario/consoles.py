"""Two NES emulators with the same methods. Neither knows anything of the game.

`advance` runs one frame, and `screen` [224, 240, 3] must be read straight after it. `save_state`
keeps the one snapshot that `load_state` goes back to.
"""

import sys
from enum import IntFlag
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..emulator import bare_name
from ..errors import EnvSetupError, missing_extra
from ..retro import EmulatorSlot, why_no_retro

OVERSCAN = 8  # A television hides this many pixels at each edge.
RAM_SIZE = 0x800


class Pad(IntFlag):
    """The bits of the NES's controller."""

    NOOP, A, B, SELECT, START = 0, 1, 2, 4, 8
    UP, DOWN, LEFT, RIGHT = 16, 32, 64, 128


def missing_mario(package: str) -> EnvSetupError:
    message = missing_extra("Super Mario Bros.", package, "mario")
    if sys.platform == "win32" and sys.version_info < (3, 13):
        message = f"on Windows, use Python 3.13 or newer, or nes-py needs a C++ compiler. {message}"
    return EnvSetupError(message)


class NesPy:
    def __init__(self, rom: Path) -> None:
        if not find_spec("nes_py"):
            raise missing_mario("nes-py")
        module = import_module("nes_py.nes_env")
        # nes-py 8 multiplies the header's bytes into sizes, which overflows under NumPy 2.
        module.ROM.header = property(lambda rom: rom.raw_data[:16].astype(int))
        with bare_name(rom) as name:
            self._nes = nes = module.NESEnv(name)
        nes.reset()
        self.advance, self.close = nes._frame_advance, nes.close
        self.save_state, self.load_state = nes._backup, nes._restore

    def screen(self) -> Any:
        return self._nes.screen[OVERSCAN:-OVERSCAN, OVERSCAN:-OVERSCAN].copy()

    def ram(self) -> bytes:
        return bytes(self._nes.ram)

    def write(self, address: int, value: int) -> None:
        self._nes.ram[address] = value

    def core(self) -> Any:
        raise EnvSetupError(
            "--frontier-steps needs --mario-emulator retro, since nes-py can save only one state. "
            "To train on nes-py, give --frontier-steps 0."
        )


class Retro:
    """Its `core()` also gets and sets any number of snapshots."""

    # This is the order of stable-retro's mask, whose second entry is unused.
    _BUTTONS = (Pad.B, 0, Pad.SELECT, Pad.START, Pad.UP, Pad.DOWN, Pad.LEFT, Pad.RIGHT, Pad.A)

    def __init__(self, rom: Path) -> None:
        if reason := why_no_retro():
            raise EnvSetupError(
                f"{reason} Mario also trains without it, more slowly: give --mario-emulator nes-py "
                "--frontier-steps 0. An agent that trained on retro may lose there."
            )
        self._slot = EmulatorSlot(rom)
        self.core, self.close = self._slot.core, self._slot.close
        bits = np.array(self._BUTTONS, np.uint8)
        self._masks = [(bits & buttons > 0).astype(np.uint8) for buttons in range(256)]

    def advance(self, buttons: int) -> None:
        self._slot.advance(self._masks[buttons])

    def screen(self) -> Any:
        return self.core().get_screen()

    def ram(self) -> bytes:
        self.core()  # Swaps this game in.
        blocks = self._slot.data.memory.blocks
        return b"".join(blocks[start] for start in sorted(blocks) if start < RAM_SIZE)

    def write(self, address: int, value: int) -> None:
        self.core()
        self._slot.data.memory.assign(address, "|u1", value)

    def save_state(self) -> None:
        self._snapshot = self.core().get_state()

    def load_state(self) -> None:
        self.core().set_state(self._snapshot)


CONSOLES: dict[str, type[NesPy | Retro]] = {"nes-py": NesPy, "retro": Retro}
