"""Reads the game's memory into Python's integers, since NumPy's bytes would overflow."""

from typing import Any, NamedTuple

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

PLAY_MODE, VICTORY_MODE = 1, 2
READY_TASK = 3
WATER = 0
USED_BLOCK = 0xC4
# These are values of MARIO_ROUTINE.
ON_FLAGPOLE = 4
LEAVING_STAGE = 5
LOSING_LIFE = 6
FIRST_CONTROLLED = 8
DYING = 11


class Status(NamedTuple):
    """What the rules need to know about one frame."""

    stage: tuple[int, int]
    x: int
    clock: int
    points: int
    spare_lives: int
    is_dead: bool
    at_goal: bool  # The goal is the flag, or a castle's axe.
    in_control: bool
    area_type: int = 0  # Water, ground, underground or castle.


def read_status(ram: bytes) -> Status:
    """Returns the status that the console's 2 KB of memory describe."""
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


def read_info(ram: bytes, status: Status) -> dict[str, Any]:
    """Returns the `info` keys that gym-super-mario-bros documents, with the same meanings."""
    is_above_screen = ram[Y_PAGE] < 1
    return {
        "coins": _decimal(ram[COIN_DIGITS]),
        "flag_get": status.at_goal,
        "life": status.spare_lives,
        "score": status.points,
        "stage": status.stage[1],
        "status": ("small", "tall", "fireball")[min(ram[POWER_UP], 2)],
        "time": status.clock,
        "world": status.stage[0],
        "x_pos": status.x,
        "y_pos": 255 - ram[Y_IN_PAGE] + 255 * is_above_screen,
    }


def used_blocks(ram: bytes) -> int:
    """Returns how many of the blocks around Mario have given up their coin or item."""
    return ram[BLOCKS].count(USED_BLOCK)


def stage_bytes(world: int, stage: int) -> dict[int, int]:
    """Returns the value to write at each address, for the game to load a stage."""
    # In these worlds the walk to the second stage's pipe counts as an area.
    area = stage + (stage >= 2 and world in (1, 2, 4, 7))
    return {WORLD: world - 1, STAGE: stage - 1, AREA: area - 1}


def _decimal(digits: bytes) -> int:
    number = 0
    for digit in digits:
        number = 10 * number + digit
    return number
