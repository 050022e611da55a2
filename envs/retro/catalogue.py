"""Finds stable-retro's games by their ids, and finds each game's files."""

import json
import re
from pathlib import Path
from typing import Any

from ..errors import EnvSetupError, suggestion
from .slot import import_retro

CONSOLES = (
    "32x|Arcade|Atari2600|Dreamcast|GameBoy|GameGear|GbAdvance|GbColor|Genesis|N64|Nes|NintendoDs|"
    "PCEngine|Saturn|SCD|Sms|Snes"
)


def is_retro_id(env_id: str) -> bool:
    """Returns whether an id has stable-retro's form, `Game-Console`."""
    return re.fullmatch(rf"\w+-({CONSOLES})(-v\d+)?", env_id) is not None


class RetroGame:
    """A game's folder. Its id may have or lack the `-v0` that stable-retro has added to ids."""

    def __init__(self, env_id: str) -> None:
        self._retro = import_retro()
        self._everywhere = self._retro.data.Integrations.ALL
        known = self._retro.data.list_games(self._everywhere)
        stem = env_id.removesuffix("-v0")
        found = [name for name in (env_id, stem, f"{stem}-v0") if name in known]
        if not found:
            raise EnvSetupError(f"stable-retro has no game {env_id!r}.{suggestion(env_id, known)}")
        self.name = found[0]

    def rom(self) -> Path:
        """Returns the ROM. Arcade cores recognise a game only under its original file name."""
        original = self._find(self._metadata().get("original_rom_name"))
        if original:
            return original
        try:
            return Path(self._retro.data.get_romfile_path(self.name, self._everywhere))
        except FileNotFoundError:
            raise EnvSetupError(
                f"stable-retro has no ROM for {self.name}. Import your own copy with: "
                f"python -m {self._retro.__name__}.import FOLDER_WITH_THE_ROM"
            ) from None

    def file(self, name: str, suffix: str) -> Path:
        """Returns one of the game's own files or, failing that, the file at the path `name`.

        `name` may leave out `suffix`. If it ends in .json, the path is tried first.
        """
        whole_name = str(name).removesuffix(suffix) + suffix
        is_bare_name = Path(whole_name).name == whole_name
        own_file = self._find(whole_name) if is_bare_name else None
        path = Path(whole_name).expanduser()
        prefers_path = suffix == ".json" and whole_name == str(name)
        if path.is_file() and (prefers_path or own_file is None):
            return path
        if own_file:
            return own_file
        states = ", ".join(self._retro.data.list_states(self.name, self._everywhere))
        hint = f" Its states are {states}." if suffix == ".state" else ""
        raise EnvSetupError(f"{self.name} has no file {whole_name}.{hint}")

    def default_state(self) -> str | None:
        """Returns the name of the state in which a one-player game starts."""
        metadata = self._metadata()
        by_number_of_players = metadata.get("default_player_state")
        state: str | None = (by_number_of_players or [metadata.get("default_state")])[0]
        return state

    def buttons(self) -> list[str | None]:
        """Returns the names of the console's buttons, in the order of the emulator's mask."""
        system = self._retro.get_romfile_system(str(self.rom()))
        return list(self._retro.get_system_info(system)["buttons"])

    def why_own_process(self, scenario: str = "scenario") -> str | None:
        """Returns why two of these games cannot take turns on one emulator, or None if they can."""
        if "-Atari2600" in self.name:
            return "runs on a core that reloads its ROM whenever a state is restored"
        # A script's variables belong to the whole process.
        is_scripted = _read_json(self.file(scenario, ".json")).get("scripts")
        return "is scored by a Lua script" if is_scripted else None

    def _find(self, name: str | None) -> Path | None:
        path = name and self._retro.data.get_file_path(self.name, name, self._everywhere)
        return Path(path) if path else None

    def _metadata(self) -> dict[str, Any]:
        path = self._find("metadata.json")
        return _read_json(path) if path else {}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise EnvSetupError(f"{path} is not a JSON object: {error}") from None
