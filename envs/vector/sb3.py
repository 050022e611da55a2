"""Runs our environments in Stable-Baselines3's SubprocVecEnv, with one process for each."""

import pickle
from dataclasses import fields
from functools import partial
from typing import Any

import cloudpickle
import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv

from .interface import VecEnvConfig, VecStep
from .pool import EnvGroup, Pool, Request, reply_to
from .workers import SPAWN, Worker, Workers, become_worker, starting_workers


class Sb3Pool(Pool):
    """SB3's workers share no memory, so each call sends a whole row there and back."""

    def __init__(self, config: VecEnvConfig) -> None:
        super().__init__(config, config.allocate())
        self.num_workers = config.size
        makers: list[Any] = [partial(_OneRow, config, row) for row in range(config.size)]
        with starting_workers():
            self._sb3 = SubprocVecEnv(makers, start_method=SPAWN.get_start_method())
        pipes: Any = self._sb3.remotes
        workers = [
            Worker(process, pipes[row], range(row, row + 1))
            for row, process in enumerate(self._sb3.processes)
        ]
        self._workers = Workers(config, workers, self.out.calls)
        # Importing torch in every worker is slow, and is no environment's fault.
        self._exchange(Request("snapshot", {}), patient=True)

    def close(self) -> None:
        self._workers.close(("close", None))  # SB3's own close waits for ever on a hung worker.

    def _step_all(self) -> None:
        self._exchange(None, patient=False)

    def _ask(self, request: Request) -> dict[int, Any]:
        # The progress of rebuilding a game cannot be seen through SB3's pipes.
        is_rebuilding = request.method == "start" and any(
            point.actions is not None for (point,) in request.arguments.values()
        )
        return self._exchange(request, patient=is_rebuilding)

    def _exchange(self, request: Request | None, *, patient: bool) -> dict[int, Any]:
        """Has the workers answer `request`, or without one, play a step."""
        out = self.out
        commands: Any = [
            (
                cloudpickle.dumps(request.only(range(row, row + 1))) if request else None,
                _row_of(out, row, INPUTS),
            )
            for row in range(self.num_envs)
        ]
        out.calls[:] += 1
        with self._workers.talking():
            self._sb3.step_async(commands)
            for worker in self._workers.replying(patient=patient):
                out.calls[worker.rows[0]] += 1
            *_, infos = self._sb3.step_wait()
        for row, info in enumerate(infos):
            _write_row(out, row, info["row"])
        return self._read(info["reply"] for info in infos)


# The arrays that the trainer writes to, and those that a worker does.
INPUTS = {"actions", "idle", "game_over", "recorded_scores", "scores", "lengths"}
OUTPUTS = {entry.name for entry in fields(VecStep)} - {"actions", "idle", "calls"}


def _row_of(step: VecStep, row: int, names: set[str]) -> dict[str, Any]:
    return {name: getattr(step, name)[row] for name in names}


def _write_row(step: VecStep, row: int, values: dict[str, Any]) -> None:
    for name, value in values.items():
        getattr(step, name)[row] = value


class _OneRow(gym.Env):
    """Runs one of our environments inside an SB3 worker.

    It reports through `info` and never ends, since SB3's autoreset knows nothing of lives or seeds.
    """

    observation_space = action_space = gym.spaces.Discrete(1)

    def __init__(self, config: VecEnvConfig, row: int) -> None:
        become_worker()
        self._row, self._rows, self._out = row, range(row, row + 1), config.allocate()
        self._group = EnvGroup(config, self._rows, self._out)

    def step(self, command: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        pickled, inputs = command
        request = pickle.loads(pickled) if pickled else None
        _write_row(self._out, self._row, inputs)
        group = self._group
        reply = reply_to(
            group, lambda: group.answer(request) if request else group.step(self._rows)
        )
        return 0, 0.0, False, False, {"reply": reply, "row": _row_of(self._out, self._row, OUTPUTS)}

    def close(self) -> None:
        self._group.close()
