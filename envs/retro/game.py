"""A stable-retro game, with the preprocessing that Atari gets."""

import gzip
from collections.abc import Sequence
from itertools import product
from typing import Any

import gymnasium as gym
import numpy as np

from ..emulator import Emulator
from ..errors import EnvSetupError
from ..frames import FRAME_SKIP, RENDER_METADATA, Noise, WarpFrame
from .catalogue import RetroGame
from .slot import EmulatorSlot

MAX_GAME_STEPS = 108_000 // FRAME_SKIP


class RetroEnv(Emulator):
    """A stable-retro game, whose `scenario` file defines its reward and its ending.

    `state` and `scenario` are each the name of one of the game's files, or a path. As in
    stable-retro's own environment, a step's `info` holds the variables of the game's data.json.
    """

    metadata = RENDER_METADATA
    render_mode = "rgb_array"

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
        retro_game = RetroGame(game)
        self._slot = slot = EmulatorSlot(retro_game.rom())
        try:
            data_file = retro_game.file("data", ".json")
            scenario_file = retro_game.file(scenario, ".json")
            if not slot.data.load(str(data_file), str(scenario_file)):
                raise EnvSetupError(f"stable-retro cannot read {data_file} or {scenario_file}.")
            self._start = slot.state()
            state = state or retro_game.default_state()
            if state:
                self._start = gzip.decompress(retro_game.file(state, ".state").read_bytes())
            buttons = retro_game.buttons()
            if button_combos:
                self._actions = _parse_combos(button_combos, buttons)
            else:
                self._actions = _all_combos(slot.data.valid_actions(), len(buttons))
        except BaseException:
            slot.close()
            raise
        self._warp = WarpFrame(frame_size, colour)
        self.action_space = gym.spaces.Discrete(len(self._actions))
        self.observation_space = self._warp.space

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._slot.restore(self._start)
        self._held = np.zeros_like(self._actions[0])
        self._slot.advance(self._held)
        self._slot.data.reset()
        self._slot.data.update_ram()
        self._steps = 0
        self._screen = self._visible()
        return self._warp(self._screen), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        data = self._slot.data
        reward = 0.0
        screens = []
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

    def _visible(self) -> np.ndarray:
        x, y, width, height = self._slot.data.crop_info()
        return self._slot.screen()[y:, x:][: height or None, : width or None]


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


def _all_combos(groups: list[list[int]], num_buttons: int) -> np.ndarray:
    """Returns every way to pick one mask from each group, in stable-retro's order."""
    masks = [np.bitwise_or.reduce(choice) for choice in product(*reversed(groups))]
    combos: np.ndarray = np.array(masks)[:, None] >> np.arange(num_buttons) & 1
    return combos
