"""The environments that one process steps in turn."""

import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from envs.errors import one_line
from envs.player import Player, Position
from envs.vector.protocol import Fleet
from envs.vector.step import Step


class Group:
    def __init__(self, fleet: Fleet, rows: range, out: Step) -> None:
        self._fleet, self._rows, self._out = fleet, rows, out
        self._calls = out.calls.data  # A memoryview's items are far cheaper than NumPy's.
        self._players: dict[int, Player] = {}

    def prepare(self) -> None:
        """Makes the environments, unless that is done."""
        if not self._players:
            self._for_each_row(self._make)

    def start(self, positions: Sequence[Position] | Mapping[int, Position]) -> None:
        """Replays the group's own rows of the whole fleet's `positions`."""
        self.prepare()
        self._for_each_row(lambda row: self._replay(row, positions[row]))

    def step(self) -> None:
        began, actions = time.perf_counter(), self._out.actions.tolist()
        idle = self._out.idle.tolist()
        self._for_each_row(lambda row: None if idle[row] else self._players[row].step(actions[row]))
        self._out.busy_seconds[self._rows.start : self._rows.stop] = time.perf_counter() - began

    def close(self) -> None:
        for player in self._players.values():
            with suppress(Exception):  # A broken environment must not hide why it broke.
                player.env.close()

    def _make(self, row: int) -> None:
        fleet = self._fleet
        self._players[row] = Player(fleet.spec, fleet.seed, fleet.first + row, self._out, row)

    def _replay(self, row: int, position: Position) -> None:
        self._players[row].start(position.game)
        for action in () if position.actions is None else position.actions.tolist():
            self._calls[row] += 2  # Still busy, but not hung.
            try:
                self._players[row].step(action, replaying=True)
            except Exception:
                # The game went another way, where the move is illegal. No saved game matches -1.
                self._out.game_over[row], self._out.lengths[row] = False, -1
                return

    def _for_each_row(self, call: Callable[[int], None]) -> None:
        for row in self._rows:
            self._calls[row] += 1
            try:
                call(row)
            except (Exception, SystemExit) as error:
                cause = f"raised {one_line(error)}\n{traceback.format_exc().rstrip()}"
                raise self._fleet.failure([row], cause) from error
            self._calls[row] += 1
