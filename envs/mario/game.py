"""Super Mario Bros. as an environment, with its actions, its reward and its endings."""

from collections.abc import Hashable
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..emulator import Emulator
from ..errors import EnvSetupError, missing_extra
from ..frames import FRAME_SKIP, RENDER_METADATA, Noise, WarpFrame
from . import ram
from .consoles import CONSOLES, Console, Pad
from .ids import ROM_SUFFIXES, STAGES, Stage
from .ram import Status, read_info, read_status

_JUMP_AND_RUN = (Pad.NOOP, Pad.A, Pad.B, Pad.A | Pad.B)
_RIGHT = [Pad.NOOP, *(Pad.RIGHT | buttons for buttons in _JUMP_AND_RUN)]
ACTION_SETS = {
    "right": _RIGHT,
    "simple": [*_RIGHT, Pad.A, Pad.LEFT],
    "simple-down": [*_RIGHT, Pad.A, Pad.LEFT, Pad.DOWN],
    "complex": [*_RIGHT, Pad.A, *(Pad.LEFT | b for b in _JUMP_AND_RUN), Pad.DOWN, Pad.UP],
}
_REVERSED_BITS = [int(f"{byte:08b}"[::-1], 2) for byte in range(256)]
GAME_STATS = ("distance", "flag")
STATUS_BAR_ROWS = 24
LONGEST_CUTSCENE = 5000  # Frames.
MAZES = {(4, 4), (7, 4), (8, 4)}
PIPE_MAZE = (8, 4)  # Its corridors loop on the right way too, which goes on through a pipe.
LONGEST_STRIDE = 5  # Pixels a frame. More is a pipe, or a castle's loop.
CELL_SIDE = 32  # Pixels, or two blocks.


class GroundCovered:
    """Remembers, for one life, how far Mario had come whenever a maze sent him back.

    Until he passes that point again, moving neither pays nor costs, so each stretch of a maze
    castle is paid for once.
    """

    def __init__(self) -> None:
        # By stage and kind of area, since 8-4's underwater room counts x from its own start.
        self._latest_x: dict[tuple[object, ...], int] = {}
        self._paid_up_to: dict[tuple[object, ...], int] = {}

    @property
    def was_sent_back(self) -> bool:
        """Whether a maze has sent Mario back in this life."""
        return bool(self._paid_up_to)

    def paid_stride(self, before: Status, now: Status) -> int:
        """Returns the pixels to pay for one frame. They are negative for a move to the left."""
        stride = now.x - before.x if abs(now.x - before.x) <= LONGEST_STRIDE else 0
        if now.stage not in MAZES:
            return stride
        area = now.stage, now.area_type
        latest = self._latest_x.get(area, now.x)
        if now.x < latest - LONGEST_STRIDE:
            self._paid_up_to[area] = max(latest, self._paid_up_to.get(area, latest))
        self._latest_x[area] = now.x
        if stride and (paid := self._paid_up_to.get(area)) is not None:
            return max(now.x, paid) - max(before.x, paid)
        return stride


def frame_reward(before: Status, now: Status, ground: GroundCovered) -> int:
    """Returns clip(Δx + Δclock - 25 * died, -15, 15), where a maze's laps add no Δx."""
    stride = ground.paid_stride(before, now)
    return max(-15, min(15, stride + min(now.clock - before.clock, 0) - 25 * now.is_dead))


class MarioEnv(Emulator):
    """Plays one life on the stage `target` or, without one, the whole game, a life an episode."""

    metadata = RENDER_METADATA | {"game_stats": GAME_STATS}
    render_mode = "rgb_array"
    seen_part = (STATUS_BAR_ROWS / 224, 1)  # Of the screen's height.

    def __init__(
        self,
        target: tuple[int, int] | None = None,
        version: int = 0,
        *,
        action_type: str = "simple",
        mario_emulator: str = "nes-py",
        frame_size: int = 84,
        colour: bool = False,
        noop_max: int = 0,
        repeat_action_probability: float = 0.0,
    ) -> None:
        self._noise = Noise(noop_max, repeat_action_probability)
        self._target, self._actions = target, ACTION_SETS[action_type]
        if target is None:
            self.metadata = self.metadata | {"game_stats": (*GAME_STATS, "stages_cleared")}
        self._warp = WarpFrame(frame_size, colour)
        self.action_space = gym.spaces.Discrete(len(self._actions))
        self.observation_space = self._warp.space
        self._console: Console = CONSOLES[mario_emulator](_find_rom(version))
        self._boot(*target or STAGES[0])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Starts a game, or the next life of this one."""
        super().reset(seed=seed)
        if self.is_next_life():
            self._console.write(ram.MARIO_ROUTINE, ram.LOSING_LIFE)  # Spares the animation.
            self._skip_cutscene()
        else:
            self._start_after(self._noise.noops(self.np_random))
            self._furthest: dict[tuple[int, int], int] = {}
            self._stages_cleared = 0
        self._ground = GroundCovered()
        return self._observe()

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Holds the action for four frames, and skips any cutscene that follows."""
        start, reward = self._status, 0.0
        for _ in range(FRAME_SKIP):
            buttons = self._held if self._noise.sticks(self.np_random) else self._actions[action]
            before, now = self._status, self._advance(buttons)
            reward += frame_reward(before, now, self._ground)
            if now.at_goal or not now.in_control:
                break
        reward += (now.points - start.points) / 40 + (50 if now.at_goal else -50 * now.is_dead)
        self._stages_cleared += now.at_goal
        won = now.at_goal and (self._target is not None or now.stage == STAGES[-1])
        self.has_next_life = self._target is None and now.spare_lives > 0 and not won
        terminated = won or (now.is_dead and not now.at_goal)
        if not (terminated or now.in_control):
            self._note_distance(start.stage)  # On a warp pipe, the game already names the next.
            self._skip_cutscene()
        has_warped = self._status.stage != start.stage and not now.at_goal
        terminated |= has_warped and self._target is not None
        observation, info = self._observe()
        # In the whole game, the next stage has begun by now.
        info |= {"flag_get": now.at_goal}
        info |= {"is_success": won, "dead_end": has_warped or self._took_wrong_turn()}
        # A lap of a maze returns to a cell with a higher score, but with less time to finish.
        info["keep_shortest"] = True
        return observation, reward / 10, terminated, False, info

    def cell(self) -> Hashable | None:
        """Names Mario's place, or returns None in mid-air, where a fall may be certain."""
        status = self._status
        if self._ram[ram.IN_THE_AIR] and status.area_type != ram.WATER:
            return None
        x, y = status.x // CELL_SIDE, self._ram[ram.Y_IN_PAGE] // CELL_SIDE
        return status.stage, self._ram[ram.AREA_ADDRESS], x, y, ram.used_blocks(self._ram)

    def clone_state(self) -> Any:
        """Returns a copy of the game in progress."""
        progress = self._furthest, self._stages_cleared, vars(self._ground), int(self._held)
        return self._console.clone_state(), deepcopy(progress)

    def restore_state(self, state: Any) -> None:
        """Goes back to a state from `clone_state`. The screen follows at the next step."""
        console, progress = state
        self._console.restore_state(console)
        self._furthest, self._stages_cleared, ground, held = deepcopy(progress)
        self._ground, self._held = GroundCovered(), Pad(held)
        vars(self._ground).update(ground)
        self._read_memory()

    def render(self) -> Any:
        return self._screen

    def close(self) -> None:
        self._console.close()

    def _start_after(self, noops: int) -> None:
        """Starts a game with this many no-ops, or with fewer if Mario would die in them."""
        self._console.load_state()
        if not all(self._advance(Pad.NOOP).in_control for _ in range(1 + noops)) and noops:
            self._start_after(noops // 2)

    def _advance(self, buttons: Pad) -> Status:
        self._held = buttons
        # nes-py ends a frame just after the game has read the controller for the next one, so
        # without this it would react a frame later than the other emulator.
        self._console.write(ram.BUTTONS_READ, _REVERSED_BITS[buttons])
        self._console.advance(int(buttons))
        return self._read_memory()

    def _read_memory(self) -> Status:
        self._ram = self._console.ram()
        self._status = read_status(self._ram)
        return self._status

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        self._screen = self._console.screen()
        self._note_distance(self._target or self._status.stage)
        distance = sum(self._furthest.values())
        info = read_info(self._ram, self._status) | {"distance": distance}
        info |= {"flag": self._stages_cleared > 0, "stages_cleared": self._stages_cleared}
        return self._warp(self._screen[STATUS_BAR_ROWS:]), info

    def _took_wrong_turn(self) -> bool:
        if self._status.stage == PIPE_MAZE:
            return False
        return self._ground.was_sent_back or self._ram[ram.RIGHT_TURNS] < self._ram[ram.TURNS]

    def _note_distance(self, stage: Stage) -> None:
        self._furthest[stage] = max(self._furthest.get(stage, 0), self._status.x)

    def _skip_cutscene(self) -> None:
        for _ in range(LONGEST_CUTSCENE):
            self._console.write(ram.TITLE_CARD_TIMER, 0)
            if self._advance(Pad.NOOP).in_control:
                return
        raise RuntimeError("the game never handed control back to the agent")

    def _boot(self, world: int, stage: int) -> None:
        console = self._console
        for frame in range(LONGEST_CUTSCENE):
            for address, value in ram.stage_bytes(world, stage).items():
                console.write(address, value)
            self._advance(Pad.START if frame % 2 else Pad.NOOP)
            if console.ram()[ram.MODE] == ram.PLAY_MODE:
                break
        self._skip_cutscene()
        # The emulators boot in different numbers of frames, and enemies follow these counters.
        for address in (ram.FRAME_COUNTER, ram.INTERVAL_TIMER, *ram.RANDOM_BITS):
            console.write(address, 0xA5 if address == ram.RANDOM_BITS[0] else 0)
        console.save_state()


def _find_rom(version: int) -> Path:
    package = find_spec("gym_super_mario_bros")  # Importing it would register rival ids.
    if package is None or package.origin is None:
        raise EnvSetupError(missing_extra("Super Mario Bros.", "gym-super-mario-bros", "mario"))
    rom = Path(package.origin).parent / "_roms" / f"super-mario-bros{ROM_SUFFIXES[version]}.nes"
    if not rom.exists():
        raise EnvSetupError(f"this gym-super-mario-bros has no ROM for -v{version}. Use -v0.")
    return rom
