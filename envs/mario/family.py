"""The family of Super Mario Bros.: one stage, several stages or the whole game."""

from collections.abc import Hashable, Mapping
from math import nan
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec as Registration

from ..emulator import Emulator, Family
from ..errors import EnvSetupError
from .game import GAME_STATS, MarioEnv
from .ids import MarioId, Stage, read_stages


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
            raise EnvSetupError(
                "an id that names one stage takes no stages. Use SuperMarioBros-v0."
            )
        return MarioStagesEnv(read_stages(stages or "all"), at_random=at_random, **arguments)

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"stages": None, "random_stages": False}

    def kind(self, arguments: Mapping[str, Any]) -> tuple[str, ...]:
        has_noise = arguments["noop_max"] or arguments["repeat_action_probability"]
        return "image", "noisy" if has_noise else "deterministic"

    def count_levels(self, arguments: Mapping[str, Any]) -> int:
        return len(read_stages(arguments["stages"] or ())) or 1

    def advice(self, arguments: Mapping[str, Any]) -> str | None:
        if arguments["mario_emulator"] == "nes-py":
            return "nes-py will slow this run. --mario-emulator retro is several times as fast."
        return None


class MarioStagesEnv(Emulator):
    """Plays `stages` in turn, or draws one from each game's seed, under the rules of one stage.

    A game's statistics are also reported under its stage's name, as in `flag/1-2`. Those of the
    other stages are NaN, which no mean counts.
    """

    render_mode = "rgb_array"
    seen_part = MarioEnv.seen_part

    def __init__(self, stages: list[Stage], *, at_random: bool, **options: Any) -> None:
        self._stages, self._at_random, self._options = stages, at_random, options
        self._stage = stages[0]
        # nes-py holds one snapshot, so each stage has its own console. It boots when first played.
        self._games = {self._stage: MarioEnv(self._stage, **options)}
        self.action_space = self._games[self._stage].action_space
        self.observation_space = self._games[self._stage].observation_space
        self._unplayed = {_key(name, stage): nan for stage in stages for name in GAME_STATS}
        self.metadata = MarioEnv.metadata | {"game_stats": (*GAME_STATS, *self._unplayed)}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        count = len(self._stages)
        index = self.np_random.integers(count) if self._at_random else self.turn % count
        self.turn += 1
        game = self._play(self._stages[index])
        game.np_random = self.np_random  # For a reset whose seed a wrapper has not passed on.
        return game.reset(seed=seed)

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
