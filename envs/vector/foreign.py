"""A vector environment that the caller made: Stable-Baselines3's or Gymnasium's."""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from envs.actions import Actions
from envs.errors import EnvFailure, one_line
from envs.interface import Interface
from envs.observations import Observations
from envs.player import Position, game_seed
from envs.spec import EnvSpec
from envs.vector.dialects import Dialect, dialect_of
from envs.vector.protocol import Fleet
from envs.vector.step import Step


def probe_foreign(spec: EnvSpec) -> Interface:
    dialect = dialect_of(spec.given)
    Observations(dialect.observation_space, spec.frame_size)
    actions = Actions(dialect.action_space).format
    dialect.reset(0)
    return Interface(
        dialect.observation_space,
        dialect.action_space,
        spec.frame_size,
        has_action_masks=bool(actions.choices) and actions.takes(dialect.action_masks()),
        has_void_steps=dialect.resets_a_step_late,
    )


class ForeignVecEnv:
    """It cannot replay one environment alone, so a resumed run starts fresh episodes."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._step = fleet, Step.over(fleet.layout())
        self._dialect: Dialect = dialect_of(fleet.spec.given)
        interface = fleet.interface
        self._to_frame = Observations(interface.observation_space, interface.frame_size).to_frame
        self._to_env = Actions(interface.action_space).to_env

    def start(self, positions: Sequence[Position]) -> Step:
        out, fleet = self._step, self._fleet
        with self._blamed():
            self._show(self._dialect.reset(game_seed(fleet.seed, fleet.first, positions[0].game)))
        for array in (out.scores, out.lengths, out.terminated, out.truncated, out.game_over):
            array[:] = 0
        return out

    def step(self, actions: np.ndarray) -> Step:
        out, began = self._step, time.perf_counter()
        out.scores[out.game_over] = out.lengths[out.game_over] = 0
        out.void[:] = (out.terminated | out.truncated) & self._dialect.resets_a_step_late
        with self._blamed():
            reply = self._dialect.step(np.array([self._to_env(row) for row in actions.tolist()]))
            self._show(reply.observations)
            for row, observation in reply.finals.items():
                out.final_frames[row] = self._to_frame(observation)
        out.rewards[:] = np.where(out.void, 0, reply.rewards)
        out.terminated[:], out.truncated[:] = reply.terminated, reply.truncated
        out.scores[:] += out.rewards
        out.lengths[:] += ~out.void
        out.game_over[:] = out.terminated | out.truncated if reply.scores is None else False
        for row, score in (reply.scores or {}).items():
            out.game_over[row], out.scores[row] = True, score
        out.busy_seconds[:] = time.perf_counter() - began
        return out

    def close(self) -> None:
        """The environment is the caller's to close."""

    def _show(self, observations: Sequence[Any]) -> None:
        for row, observation in enumerate(observations):
            self._step.frames[row] = self._to_frame(observation)
        if self._step.action_masks.size:
            masks = self._dialect.action_masks()
            self._step.action_masks[:] = True if masks is None else masks

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = f"{one_line(error)}\n{traceback.format_exc().rstrip()}"
            raise EnvFailure(f"the vector environment raised {cause}") from error
