"""Pays for each stretch of a maze castle once, although a wrong turn sends Mario back."""

from envs.mario.ram import Status

MAZES = {(4, 4), (7, 4), (8, 4)}
PIPE_MAZE = (8, 4)  # Its corridors loop on the right way too, which goes on through a pipe.
LONGEST_STRIDE = 5  # Pixels a frame. More is a pipe, or a castle's loop.


class GroundCovered:
    """Remembers, for one life, how far Mario had come whenever a maze sent him back.

    Until he passes that point again, moving neither pays nor costs.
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
