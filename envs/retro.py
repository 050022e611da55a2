"""Console and arcade games on stable-retro, with the preprocessing that Atari gets."""

import gzip
import json
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from .emulator import Emulator, Family
from .errors import EnvSetupError, missing_extra, suggestion
from .frames import FRAME_SKIP, Noise, WarpFrame

MAX_GAME_STEPS = 108_000 // FRAME_SKIP
ID_PATTERN = (
    r"\w+-(32x|Arcade|Atari2600|Dreamcast|GameBoy|GameGear|GbAdvance|GbColor|Genesis|N64|Nes|"
    r"NintendoDs|PCEngine|Saturn|SCD|Sms|Snes)(-v\d+)?"
)


def retro_module_name() -> str | None:
    """Returns the name of stable-retro, if it is installed. Earlier releases have the second."""
    return next(filter(find_spec, ("stable_retro", "retro")), None)


def why_no_retro() -> str | None:
    """Says what to do if no extra can install stable-retro here. setup.cfg has the same rule."""
    if retro_module_name():
        return None
    if sys.platform == "win32":
        return "stable-retro has no package for Windows. To use it, install the trainer in WSL."
    if platform.machine() == "aarch64":
        return "stable-retro has no package for Linux on Arm. To use it, build it from its source."
    return None


def import_retro() -> ModuleType:
    name = retro_module_name()
    if name is None:
        raise EnvSetupError(
            why_no_retro() or missing_extra("this emulator", "stable-retro", "retro")
        )
    return import_module(name)


class _Shared:
    """The process's one emulator, with the slots that use it and the one that is playing."""

    def __init__(self, rom: Path) -> None:
        self.rom = rom
        self.core = import_retro().RetroEmulator(str(rom))
        self.core.step()
        self.power_on: bytes = self.core.get_state()
        self.current: EmulatorSlot | None = None
        self.connected: set[EmulatorSlot] = set()


class EmulatorSlot:
    """One game in progress. `data` is stable-retro's view of its memory, rewards and endings.

    stable-retro allows a process only one emulator, so the games take turns on it. Swapping a
    state costs far less than a frame.
    """

    _shared: _Shared | None = None

    def __init__(self, rom: Path) -> None:
        self._rom, self._state = rom, b""
        self.data = import_retro().data.GameData()
        self.core()

    def core(self) -> Any:
        """Returns the emulator, which holds this slot's game until another slot asks for it."""
        shared = EmulatorSlot._shared
        if shared and shared.current is self:
            return shared.core
        if shared and shared.current:
            shared.current._state = shared.core.get_state()
        if shared is None or shared.rom != self._rom:
            shared = EmulatorSlot._shared = None  # It must be freed before the next is made.
            shared = EmulatorSlot._shared = _Shared(self._rom)
        shared.core.set_state(self._state or shared.power_on)
        shared.current = self
        if self not in shared.connected:
            shared.core.configure_data(self.data)
            shared.connected.add(self)
        return shared.core

    def advance(self, buttons: np.ndarray) -> None:
        """Runs one frame, with the buttons that are true in the mask held down."""
        core = self.core()
        core.set_button_mask(buttons.astype(np.uint8, copy=False), 0)
        core.step()

    def close(self) -> None:
        shared = EmulatorSlot._shared
        if shared and self in shared.connected:
            shared.connected.remove(self)
            if not shared.connected:
                EmulatorSlot._shared = None  # The caller may now use stable-retro directly.


class RetroGame:
    """A game's folder. Its id may have or lack the `-v0` that stable-retro has added to ids."""

    def __init__(self, env_id: str) -> None:
        self._data = import_retro().data
        self._everywhere = self._data.Integrations.ALL
        known, stem = self._data.list_games(self._everywhere), env_id.removesuffix("-v0")
        found = [name for name in (env_id, stem, f"{stem}-v0") if name in known]
        if not found:
            raise EnvSetupError(f"stable-retro has no game {env_id!r}.{suggestion(env_id, known)}")
        self.name = found[0]
        metadata = self._find("metadata.json")
        self.metadata = _read_json(metadata) if metadata else {}

    def rom(self) -> Path:
        """Arcade cores recognise a game only under its ROM's original name."""
        original = self._find(self.metadata.get("original_rom_name"))
        try:
            return original or Path(self._data.get_romfile_path(self.name, self._everywhere))
        except FileNotFoundError:
            raise EnvSetupError(
                f"stable-retro has no ROM for {self.name}. Import your own copy with: "
                f"python -m {retro_module_name()}.import FOLDER_WITH_THE_ROM"
            ) from None

    def file(self, name: str, suffix: str) -> Path:
        """Returns one of the game's own files or, failing that, the file at the path `name`.

        `name` may leave out `suffix`. If it ends in .json, the path is tried first.
        """
        whole_name = str(name).removesuffix(suffix) + suffix
        path = Path(whole_name).expanduser()
        own_file = self._find(whole_name) if path.name == whole_name else None
        if path.is_file() and (own_file is None or str(name).endswith(".json")):
            return path
        if own_file:
            return own_file
        states = ", ".join(self._data.list_states(self.name, self._everywhere))
        hint = f" Its states are {states}." if suffix == ".state" else ""
        raise EnvSetupError(f"{self.name} has no file {whole_name}.{hint}")

    def _find(self, name: str | None) -> Path | None:
        path = name and self._data.get_file_path(self.name, name, self._everywhere)
        return Path(path) if path else None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise EnvSetupError(f"{path} is not a JSON object: {error}") from None


class RetroEnv(Emulator):
    """A stable-retro game, whose `scenario` file defines its reward and its ending.

    `state` and `scenario` are each the name of one of the game's files, or a path. As in
    stable-retro's own environment, a step's `info` holds the variables of the game's data.json.
    """

    def __init__(
        self,
        game: str,
        *,
        state: str | None = None,
        scenario: str = "scenario",
        button_combos: Sequence[str] = (),
        frame_size: int = 84,
        colour: bool = False,
        repeat_action_probability: float = 0.0,
    ) -> None:
        self._noise = Noise(0, repeat_action_probability)
        retro, folder = import_retro(), RetroGame(game)
        rom = folder.rom()
        files = str(folder.file("data", ".json")), str(folder.file(scenario, ".json"))
        for_one_player = folder.metadata.get("default_player_state") or [None]
        state = state or for_one_player[0] or folder.metadata.get("default_state")
        start = gzip.decompress(folder.file(state, ".state").read_bytes()) if state else None
        buttons = retro.get_system_info(retro.get_romfile_system(str(rom)))["buttons"]
        combos = _parse_combos(button_combos, buttons) if button_combos else None

        self._slot = slot = EmulatorSlot(rom)
        if not slot.data.load(*files):
            slot.close()
            raise EnvSetupError(f"stable-retro cannot read {' or '.join(files)}.")
        self._start = start or slot.core().get_state()
        if combos is None:  # Every way to pick one mask from each group, in stable-retro's order.
            choices = product(*reversed(slot.data.valid_actions()))
            masks = np.array([np.bitwise_or.reduce(choice) for choice in choices])
            combos = masks[:, None] >> np.arange(len(buttons)) & 1
        self._actions, self._warp = combos, WarpFrame(frame_size, colour)
        self.action_space = gym.spaces.Discrete(len(combos))
        self.observation_space = self._warp.space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._slot.core().set_state(self._start)
        self._held = np.zeros_like(self._actions[0])
        self._slot.advance(self._held)
        self._slot.data.reset()
        self._slot.data.update_ram()
        self._steps, self._screen = 0, self._visible()
        return self._warp(self._screen), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        data, reward, screens = self._slot.data, 0.0, []
        for frame in range(FRAME_SKIP):
            if not self._noise.sticks(self.np_random):
                self._held = self._actions[action]
            self._slot.advance(self._held)
            data.update_ram()
            reward += data.current_reward()
            terminated = data.is_done()
            if terminated or frame >= FRAME_SKIP - 2:
                screens.append(self._visible())
            if terminated:
                break
        self._steps += 1
        self._screen = screen = screens[-1]
        if len(screens) == 2 and screens[0].shape == screen.shape:
            screen = np.maximum(*screens)  # Sprites flicker, so take the brighter of the two.
        truncated = self._steps >= MAX_GAME_STEPS
        return self._warp(screen), reward, terminated, truncated, dict(data.lookup_all())

    def render(self) -> Any:
        return self._screen

    def close(self) -> None:
        self._slot.close()

    def _visible(self) -> Any:
        x, y, width, height = self._slot.data.crop_info()
        return self._slot.core().get_screen()[y:, x:][: height or None, : width or None]


def _parse_combos(combos: Sequence[str], buttons: list[str | None]) -> np.ndarray:
    """Returns the masks [combinations, buttons] for text such as "NOOP,LEFT,DOWN+RIGHT+B"."""
    rows = []
    for combo in ",".join(combos).split(","):
        pressed = {name.strip().upper() for name in combo.split("+")} - {"NOOP"}
        unknown = pressed - set(buttons)
        if unknown:
            raise EnvSetupError(
                f"--button-combos names {min(unknown)!r}, and this console has NOOP, "
                f"{', '.join(filter(None, buttons))}."
            )
        rows.append([button in pressed for button in buttons])
    return np.array(rows)


class RetroFamily(Family):
    """Its ids are stable-retro's own, such as `Airstriker-Genesis`."""

    name = "retro"
    emulator = RetroEnv

    def registration(self, env_id: str) -> Registration | None:
        is_ours = env_id not in gym.registry and re.fullmatch(ID_PATTERN, env_id)
        return Registration(env_id, kwargs={"game": env_id}) if is_ours else None

    def why_own_process(self, arguments: Mapping[str, Any]) -> str | None:
        folder = RetroGame(arguments["game"])
        if "-Atari2600" in folder.name:
            return "runs on a core that reloads its ROM whenever a state is restored"
        # A script's variables belong to the whole process.
        is_scripted = _read_json(folder.file(arguments["scenario"], ".json")).get("scripts")
        return "is scored by a Lua script" if is_scripted else None
