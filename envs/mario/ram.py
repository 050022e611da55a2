"""What the game's memory says, in plain ints: NumPy's bytes would overflow."""

from typing import NamedTuple

FRAME_COUNTER = 0x0009
PLAYER_ROUTINE = 0x000E
X_PAGE, X_IN_PAGE, Y_PAGE = 0x006D, 0x0086, 0x00B5
BUTTONS_READ = 0x06FC  # With the controller's bits in reverse order.
IN_THE_CLOUDS = 0x0743
SPARE_LIVES = 0x075A
STAGE, WORLD, AREA = 0x075C, 0x075F, 0x0760
MODE, MODE_TASK = 0x0770, 0x0772
INTERVAL_TIMER = 0x077F
TITLE_CARD_TIMER = 0x07A0
RANDOM_BITS = range(0x07A7, 0x07AE)
POINT_DIGITS = slice(0x07DE, 0x07E4)
CLOCK_DIGITS = slice(0x07F8, 0x07FB)

PLAY_MODE, VICTORY_MODE = 1, 2
READY_TASK = 3
ON_FLAGPOLE, LEAVING_STAGE, LOSING_LIFE, FIRST_CONTROLLED, DYING = 4, 5, 6, 8, 11


class Status(NamedTuple):
    stage: tuple[int, int]
    x: int
    clock: int
    points: int
    spare_lives: int
    is_dead: bool
    at_goal: bool  # The flag, or a castle's axe.
    in_control: bool


def read_status(ram: bytes) -> Status:
    routine = ram[PLAYER_ROUTINE]
    # Falling from a bonus room in the clouds leads back to the stage.
    fell = 1 < ram[Y_PAGE] < 128 and not ram[IN_THE_CLOUDS]
    is_dead = fell or routine in (LOSING_LIFE, DYING)
    is_playing = (ram[MODE], ram[MODE_TASK]) == (PLAY_MODE, READY_TASK)
    return Status(
        stage=(ram[WORLD] + 1, ram[STAGE] + 1),
        x=ram[X_PAGE] * 256 + ram[X_IN_PAGE],
        clock=_decimal(ram[CLOCK_DIGITS]),
        points=_decimal(ram[POINT_DIGITS]),
        spare_lives=ram[SPARE_LIVES],
        is_dead=is_dead,
        at_goal=routine in (ON_FLAGPOLE, LEAVING_STAGE) or ram[MODE] == VICTORY_MODE,
        in_control=is_playing and routine >= FIRST_CONTROLLED and not is_dead,
    )


def stage_bytes(world: int, stage: int) -> dict[int, int]:
    """What to write for the game to load a stage."""
    # In these worlds the walk to the second stage's pipe counts as an area.
    area = stage + (stage >= 2 and world in (1, 2, 4, 7))
    return {WORLD: world - 1, STAGE: stage - 1, AREA: area - 1}


def _decimal(digits: bytes) -> int:
    number = 0
    for digit in digits:
        number = 10 * number + digit
    return number
