"""The family of stable-retro's games."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec as Registration

from ..emulator import Family
from .catalogue import RetroGame, is_retro_id
from .game import RetroEnv


class RetroFamily(Family):
    """Its ids are stable-retro's own, such as `Airstriker-Genesis`."""

    name = "retro"
    emulator = RetroEnv

    def registration(self, env_id: str) -> Registration | None:
        if env_id in gym.registry or not is_retro_id(env_id):
            return None
        return Registration(env_id, kwargs={"game": env_id})

    def why_own_process(self, arguments: Mapping[str, Any]) -> str | None:
        return RetroGame(arguments["game"]).why_own_process(arguments["scenario"])
