"""Several stages of Super Mario Bros. as one environment, which plays one of them in each game."""

from collections.abc import Hashable, Iterable
from math import nan
from typing import Any

import gymnasium as gym
import numpy as np

from ..errors import EnvSetupError
from ..spec import Emulator
from .game import GAME_STATS, MarioEnv
from .ids import Stage, read_stages


def make_mario(
    target: Stage | None = None,
    *,
    random_stages: bool = False,
    stages: str | Iterable[str] | None = None,
    **options: Any,
) -> gym.Env:
    """Makes one stage, several stages or the whole game. `options` are those of `MarioEnv`."""
    if not (stages or random_stages):
        return MarioEnv(target, **options)
    if target:
        raise EnvSetupError("an id that names one stage takes no stages. Use SuperMarioBros-v0.")
    return MarioStagesEnv(read_stages(stages or "all"), at_random=random_stages, **options)


class MarioStagesEnv(Emulator):
    """Plays `stages` in turn, or draws one from each game's seed, under the rules of one stage.

    A game's statistics are also reported under its stage's name, as in `flag/1-2`. Those of the
    other stages are NaN, which no mean counts.
    """

    render_mode = "rgb_array"
    seen_part = MarioEnv.seen_part

    def __init__(self, stages: list[Stage], *, at_random: bool, **options: Any) -> None:
        self._stages, self._at_random, self._options = stages, at_random, options
        self._stage, self._turn = stages[0], 0
        # nes-py holds one snapshot, so each stage has its own console. It boots when first played.
        self._games = {self._stage: MarioEnv(self._stage, **options)}
        self.action_space = self._games[self._stage].action_space
        self.observation_space = self._games[self._stage].observation_space
        self._unplayed = {_key(name, stage): nan for stage in stages for name in GAME_STATS}
        self.metadata = MarioEnv.metadata | {"game_stats": (*GAME_STATS, *self._unplayed)}

    def set_game_turn(self, turn: int) -> None:
        """Makes the next game the one that comes after `turn` others, for exact resumes."""
        self._turn = turn

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        count = len(self._stages)
        index = self.np_random.integers(count) if self._at_random else self._turn % count
        self._turn += 1
        return self._play(self._stages[index]).reset(seed=seed)

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._games[self._stage].step(action)
        by_stage = self._unplayed | {_key(name, self._stage): info[name] for name in GAME_STATS}
        level = {"level": "{}-{}".format(*self._stage)}  # Each has an archive of its own.
        return observation, reward, terminated, truncated, info | by_stage | level

    def cell(self) -> Hashable | None:
        """Names Mario's place, for the archive."""
        return self._games[self._stage].cell()

    def clone_state(self) -> Any:
        """Returns a copy of the game in progress."""
        return self._stage, self._games[self._stage].clone_state()

    def restore_state(self, state: Any) -> None:
        """Goes back to a state from `clone_state`."""
        stage, saved = state
        game = self._play(stage)
        game.np_random = self.np_random  # The noise must follow from this game's seed.
        game.restore_state(saved)

    def render(self) -> Any:
        return self._games[self._stage].render()

    def close(self) -> None:
        for game in self._games.values():
            game.close()

    def _play(self, stage: Stage) -> MarioEnv:
        self._stage = stage
        if stage not in self._games:
            self._games[stage] = MarioEnv(stage, **self._options)
        return self._games[stage]


def _key(stat: str, stage: Stage) -> str:
    return f"{stat}/{stage[0]}-{stage[1]}"
