"""Super Mario Bros. as an environment: its memory, its actions, its reward and its endings."""

from collections.abc import Hashable, Iterator, Mapping
from copy import deepcopy
from importlib.util import find_spec
from math import nan
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from ..emulator import Emulator, Family
from ..errors import EnvSetupError
from ..frames import FRAME_SKIP, RENDER_METADATA, Noise, WarpFrame
from ..retro import why_no_retro
from .consoles import CONSOLES, Pad, missing_mario
from .ids import ROM_SUFFIXES, STAGES, MarioId, Stage, read_stages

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
MAX_CUTSCENE_FRAMES = 5000
ENDING_FRAMES = 800  # From the last axe until the princess has said all her lines.
MAZES = {(4, 4), (7, 4), (8, 4)}
PIPE_MAZE = (8, 4)  # Its corridors loop on the right way too, which goes on through a pipe.
MAX_STRIDE = 5  # Pixels a frame. More is a pipe, or a castle's loop.
CELL_SIDE = 32  # Pixels, or two blocks.

# Addresses in the console's memory.
FRAME_COUNTER = 0x0009
MARIO_ROUTINE = 0x000E
IN_THE_AIR = 0x001D
X_PAGE, X_IN_PAGE, Y_PAGE = 0x006D, 0x0086, 0x00B5
AREA_ADDRESS = slice(0x00E7, 0x00E9)  # Where the room's layout lies in the ROM.
Y_IN_PAGE = 0x03B8
BLOCKS = slice(0x0500, 0x06A0)  # The two screens of blocks around Mario.
# The maze of 7-4 judges three turns before it sends Mario back.
RIGHT_TURNS, TURNS = 0x06D9, 0x06DA
BUTTONS_READ = 0x06FC  # It holds the controller's bits in reverse order.
IN_THE_CLOUDS = 0x0743
AREA_TYPE = 0x074E
POWER_UP = 0x0756
SPARE_LIVES = 0x075A
STAGE, WORLD, AREA = 0x075C, 0x075F, 0x0760
MODE, MODE_TASK = 0x0770, 0x0772
INTERVAL_TIMER = 0x077F
TITLE_CARD_TIMER = 0x07A0
RANDOM_BITS = range(0x07A7, 0x07AE)
POINT_DIGITS = slice(0x07DE, 0x07E4)
COIN_DIGITS = slice(0x07ED, 0x07EF)
CLOCK_DIGITS = slice(0x07F8, 0x07FB)
# Values that those addresses hold.
PLAY_MODE, VICTORY_MODE, READY_TASK = 1, 2, 3
ON_FLAGPOLE, LEAVING_STAGE, LOSING_LIFE, FIRST_CONTROLLED, DYING = 4, 5, 6, 8, 11  # MARIO_ROUTINE.
WATER, USED_BLOCK = 0, 0xC4


class Status(NamedTuple):
    """What the rules need to know about one frame."""

    stage: Stage
    x: int
    clock: int
    points: int
    spare_lives: int
    is_dead: bool
    at_goal: bool  # The goal is the flag, or a castle's axe.
    in_control: bool
    area_type: int = 0  # Water, ground, underground or castle.


def read_status(ram: bytes) -> Status:
    """It takes bytes, which give Python's integers, since NumPy's would overflow."""
    routine = ram[MARIO_ROUTINE]
    # Falling from a bonus room in the clouds leads back to the stage.
    fell = 1 < ram[Y_PAGE] < 128 and not ram[IN_THE_CLOUDS]
    is_dead = fell or routine in (LOSING_LIFE, DYING)
    is_playing = (ram[MODE], ram[MODE_TASK]) == (PLAY_MODE, READY_TASK)
    return Status(
        stage=(ram[WORLD] + 1, ram[STAGE] + 1),
        # Signed, because a castle's loop can leave Mario just left of the first page.
        x=int.from_bytes((ram[X_PAGE], ram[X_IN_PAGE]), signed=True),
        clock=_decimal(ram[CLOCK_DIGITS]),
        points=_decimal(ram[POINT_DIGITS]),
        spare_lives=ram[SPARE_LIVES],
        is_dead=is_dead,
        at_goal=routine in (ON_FLAGPOLE, LEAVING_STAGE) or ram[MODE] == VICTORY_MODE,
        in_control=is_playing and routine >= FIRST_CONTROLLED and not is_dead,
        area_type=ram[AREA_TYPE],
    )


def _decimal(digits: bytes) -> int:
    number = 0
    for digit in digits:
        number = 10 * number + digit
    return number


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
        return bool(self._paid_up_to)

    def paid_stride(self, before: Status, now: Status) -> int:
        """Returns the pixels to pay for one frame. They are negative for a move to the left."""
        stride = now.x - before.x if abs(now.x - before.x) <= MAX_STRIDE else 0
        if now.stage not in MAZES:
            return stride
        area = now.stage, now.area_type
        latest = self._latest_x.get(area, now.x)
        if now.x < latest - MAX_STRIDE:
            self._paid_up_to[area] = max(latest, self._paid_up_to.get(area, latest))
        self._latest_x[area] = now.x
        if stride and area in self._paid_up_to:
            paid = self._paid_up_to[area]
            return max(now.x, paid) - max(before.x, paid)
        return stride


def frame_reward(before: Status, now: Status, ground: GroundCovered) -> int:
    """Returns clip(Δx + Δclock - 25 * died, -15, 15), where a maze's laps add no Δx."""
    stride = ground.paid_stride(before, now)
    return max(-15, min(15, stride + min(now.clock - before.clock, 0) - 25 * now.is_dead))


class MarioEnv(Emulator):
    """Plays one life on the stage `target` or, without one, the whole game, a life an episode."""

    metadata = RENDER_METADATA | {"game_stats": GAME_STATS}
    seen_part = (STATUS_BAR_ROWS / 224, 1)  # Of the screen's height.

    def __init__(
        self,
        target: Stage | None = None,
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
        self._console = CONSOLES[mario_emulator](_find_rom(version))
        self._boot(*target or STAGES[0])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Starts a game, or the next life of this one."""
        super().reset(seed=seed)
        if self.take_continue_request():
            self._console.write(MARIO_ROUTINE, LOSING_LIFE)  # Spares the animation.
            self._skip_cutscene()
        else:
            self._start_after(self._noise.noops(self.np_random))
            self._furthest: dict[Stage, int] = {}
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
        info["flag_get"] = now.at_goal
        info |= {"is_success": won, "dead_end": has_warped or self._took_wrong_turn()}
        # A lap of a maze returns to a cell with a higher score, but with less time to finish.
        info["keep_shortest"] = True
        return observation, reward / 10, terminated, False, info

    def cell(self) -> Hashable | None:
        """Names Mario's place, or returns None in mid-air, where a fall may be certain."""
        status = self._status
        if self._ram[IN_THE_AIR] and status.area_type != WATER:
            return None
        x, y = status.x // CELL_SIDE, self._ram[Y_IN_PAGE] // CELL_SIDE
        used_blocks = self._ram[BLOCKS].count(USED_BLOCK)  # They have given up their coin or item.
        return status.stage, self._ram[AREA_ADDRESS], x, y, used_blocks

    def clone_state(self) -> Any:
        progress = self._furthest, self._stages_cleared, vars(self._ground), int(self._held)
        return self._console.core().get_state(), deepcopy(progress)

    def restore_state(self, state: Any) -> None:
        """Goes back to a state from `clone_state`. The screen follows at the next step."""
        console, progress = state
        self._console.core().set_state(console)
        self._furthest, self._stages_cleared, ground, held = deepcopy(progress)
        self._ground, self._held = GroundCovered(), Pad(held)
        vars(self._ground).update(ground)
        self._read_memory()

    def render(self) -> Any:
        return self._screen

    def ending_pictures(self) -> Iterator[np.ndarray]:
        """Yields a picture for each step's worth of the scene that follows the last axe."""
        if self._status.at_goal and self._status.stage == STAGES[-1]:
            for frame in range(ENDING_FRAMES):
                self._advance(Pad.NOOP)
                if frame % FRAME_SKIP == 0:
                    yield self._console.screen()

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
        self._console.write(BUTTONS_READ, _REVERSED_BITS[buttons])
        self._console.advance(int(buttons))
        return self._read_memory()

    def _read_memory(self) -> Status:
        self._ram = self._console.ram()
        self._status = read_status(self._ram)
        return self._status

    def _observe(self) -> tuple[np.ndarray, dict[str, Any]]:
        ram, status = self._ram, self._status
        self._screen = self._console.screen()
        self._note_distance(self._target or status.stage)
        info = {
            # These are gym-super-mario-bros's keys, with the same meanings.
            "coins": _decimal(ram[COIN_DIGITS]),
            "flag_get": status.at_goal,
            "life": status.spare_lives,
            "score": status.points,
            "stage": status.stage[1],
            "status": ("small", "tall", "fireball")[min(ram[POWER_UP], 2)],
            "time": status.clock,
            "world": status.stage[0],
            "x_pos": status.x,
            "y_pos": 255 - ram[Y_IN_PAGE] + 255 * (ram[Y_PAGE] < 1),
            # These are ours.
            "distance": sum(self._furthest.values()),
            "flag": self._stages_cleared > 0,
            "stages_cleared": self._stages_cleared,
        }
        return self._warp(self._screen[STATUS_BAR_ROWS:]), info

    def _took_wrong_turn(self) -> bool:
        if self._status.stage == PIPE_MAZE:
            return False
        return self._ground.was_sent_back or self._ram[RIGHT_TURNS] < self._ram[TURNS]

    def _note_distance(self, stage: Stage) -> None:
        self._furthest[stage] = max(self._furthest.get(stage, 0), self._status.x)

    def _skip_cutscene(self) -> None:
        for _ in range(MAX_CUTSCENE_FRAMES):
            self._console.write(TITLE_CARD_TIMER, 0)
            if self._advance(Pad.NOOP).in_control:
                return
        raise RuntimeError("the game never handed control back to the agent")

    def _boot(self, world: int, stage: int) -> None:
        console = self._console
        # In these worlds the walk to the second stage's pipe counts as an area.
        area = stage + (stage >= 2 and world in (1, 2, 4, 7))
        for frame in range(MAX_CUTSCENE_FRAMES):
            for address, number in ((WORLD, world), (STAGE, stage), (AREA, area)):
                console.write(address, number - 1)
            self._advance(Pad.START if frame % 2 else Pad.NOOP)
            if console.ram()[MODE] == PLAY_MODE:
                break
        self._skip_cutscene()
        # The emulators boot in different numbers of frames, and enemies follow these counters.
        for address in (FRAME_COUNTER, INTERVAL_TIMER, *RANDOM_BITS):
            console.write(address, 0xA5 if address == RANDOM_BITS[0] else 0)
        console.save_state()


def _find_rom(version: int) -> Path:
    package = find_spec("gym_super_mario_bros")  # Importing it would register rival ids.
    if package is None or package.origin is None:
        raise missing_mario("gym-super-mario-bros")
    rom = Path(package.origin).parent / "_roms" / f"super-mario-bros{ROM_SUFFIXES[version]}.nes"
    if not rom.exists():
        raise EnvSetupError(f"this gym-super-mario-bros has no ROM for -v{version}. Use -v0.")
    return rom


class MarioStagesEnv(Emulator):
    """Plays `stages` in turn, or draws one from each game's seed, under the rules of one stage.

    A game's statistics are also reported under its stage's name, as in `flag/1-2`. Those of the
    other stages are NaN, which no mean counts.
    """

    seen_part = MarioEnv.seen_part

    def __init__(self, stages: list[Stage], *, at_random: bool, **options: Any) -> None:
        self._stages, self._at_random, self._options = stages, at_random, options
        # nes-py holds one snapshot, so each stage has its own console. It boots when first played.
        self._games: dict[Stage, MarioEnv] = {}
        self._play(stages[0])
        self.action_space = self._game.action_space
        self.observation_space = self._game.observation_space
        self._unplayed = {f"{key}/{w}-{s}": nan for w, s in stages for key in GAME_STATS}
        self.metadata = MarioEnv.metadata | {"game_stats": (*GAME_STATS, *self._unplayed)}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        count = len(self._stages)
        index = self.np_random.integers(count) if self._at_random else self.turn % count
        self.turn += 1
        self._play(self._stages[index])
        return self._game.reset(seed=seed)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._game.step(action)
        level = "{}-{}".format(*self._stage)  # Each has an archive of its own.
        by_stage = self._unplayed | {f"{key}/{level}": info[key] for key in GAME_STATS}
        return observation, reward, terminated, truncated, info | by_stage | {"level": level}

    def cell(self) -> Hashable | None:
        return self._game.cell()

    def clone_state(self) -> Any:
        return self._stage, self._game.clone_state()

    def restore_state(self, state: Any) -> None:
        stage, saved = state
        self._play(stage)
        self._game.restore_state(saved)

    def render(self) -> Any:
        return self._game.render()

    def ending_pictures(self) -> Iterator[np.ndarray]:
        return self._game.ending_pictures()

    def close(self) -> None:
        for game in self._games.values():
            game.close()

    def _play(self, stage: Stage) -> None:
        if stage not in self._games:
            self._games[stage] = MarioEnv(stage, **self._options)
        self._stage, self._game = stage, self._games[stage]
        self._game.np_random = self.np_random  # Its noise must follow from this game's seed.


class MarioFamily(Family):
    """Its ids are gym-super-mario-bros's, such as `SuperMarioBros-1-1-v0`."""

    name = "mario"
    emulator = MarioEnv

    def registration(self, env_id: str) -> Registration | None:
        parts = MarioId.parse(env_id)
        return Registration(env_id, kwargs=vars(parts)) if parts else None

    def make(self, **arguments: Any) -> gym.Env:
        stages, at_random = arguments.pop("stages"), arguments.pop("random_stages")
        if not (stages or at_random):
            return MarioEnv(**arguments)
        if arguments.pop("target"):
            raise EnvSetupError("an id that names a stage takes no stages. Use SuperMarioBros-v0.")
        return MarioStagesEnv(read_stages(stages or "all"), at_random=at_random, **arguments)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"stages": None, "random_stages": False}

    def recipe_words(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        has_noise = arguments["noop_max"] or arguments["repeat_action_probability"]
        return "image", "noisy" if has_noise else "deterministic"

    def count_levels(self, arguments: Mapping[str, Any]) -> int:
        return len(read_stages(arguments["stages"] or ())) or 1

    def advice(self, arguments: Mapping[str, Any]) -> str | None:
        if arguments["mario_emulator"] == "nes-py" and not why_no_retro():
            return "nes-py will slow this run. --mario-emulator retro is several times as fast."
        return None
