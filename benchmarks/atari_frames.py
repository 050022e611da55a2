"""Measures how far our Atari observations are from those of Stable-Baselines3's wrappers.

    python -m benchmarks.atari_frames [--steps 1000] [--games Pong AirRaid]

Both play the same random actions, until the game ends or the steps are up. Rewards and endings
must be equal. For each game it prints the share of pixels that differ by more than one grey level
and the mean difference in levels: first averaged over the steps, then at the worst step.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common import atari_wrappers as sb3

from a2c.envs.config import EnvConfig
from a2c.envs.make import make_env

NOOPS = 7
ROUNDING = 1  # Grey levels.


def sb3_pipeline(game: str) -> gym.Env:
    """Returns the game inside SB3's wrappers, in their usual order, less the reward clipping."""
    bare = gym.make(f"ALE/{game}-v5", frameskip=1, repeat_action_probability=0.0)
    meanings = bare.get_wrapper_attr("get_action_meanings")()
    # NoopResetEnv refuses the games whose action 0 is not a no-op.
    env: Any = sb3.EpisodicLifeEnv(sb3.MaxAndSkipEnv(_FixedNoops(bare)))
    return sb3.WarpFrame(sb3.FireResetEnv(env) if meanings[1] == "FIRE" else env)


class _FixedNoops(gym.Wrapper):
    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(**arguments)
        ale = self.env.get_wrapper_attr("ale")
        for _ in range(NOOPS):
            ale.act(0)
        return ale.getScreenRGB(), info


def differences(game: str, steps: int) -> Iterator[np.ndarray]:
    """Yields the absolute difference [84, 84, 1] between the two observations at each step."""
    ours = make_env(EnvConfig(f"ALE/{game}-v5", {"repeat_action_probability": 0.0}))
    theirs = sb3_pipeline(game)
    ours.reset(seed=0, options={"noops": NOOPS})
    theirs.reset(seed=0)
    ours.action_space.seed(0)
    for step in range(steps):
        action = ours.action_space.sample()
        image, *outcome, _ = ours.step(action)
        their_image, *their_outcome, _ = theirs.step(action)
        if outcome != their_outcome:
            raise ValueError(f"step {step} gave {outcome}, and SB3's gave {their_outcome}")
        if not ours.has_next_life:  # After a game's last frame, SB3 shows stale screens.
            return
        yield np.abs(image.astype(int) - their_image)
        if outcome[1]:
            ours.continues_game = True
            ours.reset()
            theirs.reset()


def main() -> None:
    """Prints a row for each game."""
    every_game = [name[4:-3] for name in gym.registry if name.startswith("ALE/")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--games", nargs="+", choices=every_game, default=every_game, metavar="G")
    options = parser.parse_args()
    print(f"{'game':<20}{'pixels':>8}{'levels':>8}{'worst: pixels':>15}{'levels':>8}")
    for game in options.games:
        try:
            rows = [((d > ROUNDING).mean(), d.mean()) for d in differences(game, options.steps)]
        except ValueError as error:
            print(f"{game:<20}{error}", flush=True)
            continue
        (share, mean), (worst_share, worst_mean) = np.mean(rows, 0), np.max(rows, 0)
        print(f"{game:<20}{share:8.2%}{mean:8.2f}{worst_share:15.2%}{worst_mean:8.2f}", flush=True)


if __name__ == "__main__":
    main()
