"""The steps that a run imitates: an expert's answers, and the games of a Minari data set."""

from typing import Any

import numpy as np
import torch

from a2c.distributed.shard import Shard
from a2c.envs.expert import Expert, awaits_reset
from a2c.envs.minari_games import Game
from a2c.envs.nesting import to_arrays
from a2c.envs.vector.interface import VecEnv
from a2c.rollouts.buffer import Rollout

# Each checkpoint holds the expert's answers, so it is asked no more once they are this large.
MAX_EXPERT_BYTES = 2**28


class Demonstrations:
    """Steps in the order of their arrival, on the host. Every rank has them all.

    `arrays` has each step's preprocessed observation, its action as a policy gives it, whether it
    `has_action` at all, and the index of the `previous` step of its episode, or -1.
    """

    def __init__(self, imitation_steps: int, expert: Expert | None, games: list[Game]) -> None:
        self._expert = expert
        self.arrays: dict[str, np.ndarray] = {}
        self._imitation_steps, self._steps_played = imitation_steps, 0
        self.progress = 0.0  # How far imitation had come at the newest rollout's start, up to 1.
        self._storage: dict[str, np.ndarray] = {}
        self._recorded = 0  # So many of the first steps are from a data set.
        self._answers: dict[int, tuple[np.ndarray, ...]] = {}  # By step of the rollout.
        while games:  # Emptying the list frees their memory.
            observations, actions = games.pop(0)
            everywhere = np.ones((len(actions), 1), bool)
            self._add(observations[:, None], actions[:, None], everywhere, ~everywhere)
            self._recorded = len(self)

    def __len__(self) -> int:
        return len(self.arrays.get("actions", ()))

    def ask_expert(self, t: int, envs: VecEnv) -> None:
        """Has any expert say what it would do at step t of the rollout."""
        size = sum(array[self._recorded :].nbytes for array in self.arrays.values())
        if self._expert and self._steps_played < self._imitation_steps and size < MAX_EXPERT_BYTES:
            observations = to_arrays(envs.out.observations).copy()
            actions = self._expert.act(envs, range(envs.num_envs))
            self._answers[t] = observations, actions, ~awaits_reset(envs)

    def end_rollout(self, rollout: Rollout, shard: Shard) -> None:
        """Keeps all ranks' answers, once their rollouts are whole."""
        if self._answers:
            answers = map(np.stack, zip(*self._answers.values(), strict=True))
            arrays = *answers, rollout.starts[:-1].numpy(force=True)
            self._add(*(shard.all_gather(array, axis=1) for array in arrays))
            self._answers = {}
        steps = self._imitation_steps
        self.progress = self._steps_played / steps if self._steps_played < steps else 1
        self._steps_played += len(rollout.actions) * shard.total
        if self.progress == 1:
            self.arrays, self._storage = {}, {}

    def batch(self, indices: np.ndarray, num_stack: int) -> dict[str, np.ndarray]:
        """Returns these steps as `Imitation.load_batch` takes them."""
        history = [indices]
        for _ in range(num_stack - 1):
            history.insert(0, np.where(history[0] < 0, -1, self.arrays["previous"][history[0]]))
        return {
            "frames": self.arrays["observations"][np.stack(history)],
            "is_real": np.stack(history) >= 0,
            "actions": self.arrays["actions"][indices],
            "weights": self.arrays["has_action"][indices].astype(np.float32),
        }

    def state_dict(self) -> dict[str, Any]:
        """Returns the expert's answers. A resume reads the data set again."""
        arrays = {name: array[self._recorded :] for name, array in self.arrays.items()}
        if arrays:
            arrays["previous"] = np.maximum(arrays["previous"] - self._recorded, -1)
        answers = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
        return {"steps_played": self._steps_played, "answers": answers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps_played = state["steps_played"]
        arrays = {name: tensor.numpy() for name, tensor in state["answers"].items()}
        if arrays:
            previous = arrays["previous"]
            self._append(arrays | {"previous": previous + self._recorded * (previous >= 0)})

    def _add(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        has_action: np.ndarray,
        starts: np.ndarray,
    ) -> None:
        """Adds T steps of N environments [T, N, ...]. `starts` marks where an episode begins."""
        previous = len(self) + np.arange(starts.size).reshape(starts.shape) - starts.shape[1]
        previous[starts | (previous < self._recorded)] = -1
        arrays = {"observations": observations, "actions": actions, "previous": previous}
        arrays["has_action"] = has_action
        self._append({name: x.reshape(-1, *x.shape[2:]) for name, x in arrays.items()})

    def _append(self, arrays: dict[str, np.ndarray]) -> None:
        start = len(self)
        end = start + len(arrays["actions"])
        for name, array in arrays.items():
            if end > len(self._storage.get(name, ())):  # Doubling makes the copies rare.
                self._storage[name] = np.empty((2 * end, *array.shape[1:]), array.dtype)
                self._storage[name][:start] = self.arrays.get(name, array[:0])
            self._storage[name][start:end] = array
            self.arrays[name] = self._storage[name][:end]
