"""The published suites of games, their protocols, and the scores that normalise Atari games."""

import math
import re
from collections.abc import Mapping
from itertools import product
from typing import Any

from a2c.settings.protocols import ARGUMENT_NAMES, PROTOCOLS, describe_atari, describe_mario

ATARI_ID = re.compile(
    r"(?:ale_py:)?(?:ALE/(\w+)(?:-ram)?-v5|(\w+?)(?:-ram)?(?:NoFrameskip|Deterministic)?-v[04])"
)
# The scores of random play and of a human tester, as DeepMind publishes them with DQN Zoo. Their
# games start with up to 30 no-ops, and end after 108,000 frames at most.
RANDOM_AND_HUMAN: dict[str, tuple[float, float]] = {
    "Alien": (227.8, 7127.7),
    "Amidar": (5.8, 1719.5),
    "Assault": (222.4, 742),
    "Asterix": (210, 8503.3),
    "Asteroids": (719.1, 47388.7),
    "Atlantis": (12850, 29028.1),
    "BankHeist": (14.2, 753.1),
    "BattleZone": (2360, 37187.5),
    "BeamRider": (363.9, 16926.5),
    "Berzerk": (123.7, 2630.4),
    "Bowling": (23.1, 160.7),
    "Boxing": (0.1, 12.1),
    "Breakout": (1.7, 30.5),
    "Centipede": (2090.9, 12017),
    "ChopperCommand": (811, 7387.8),
    "CrazyClimber": (10780.5, 35829.4),
    "Defender": (2874.5, 18688.9),
    "DemonAttack": (152.1, 1971),
    "DoubleDunk": (-18.6, -16.4),
    "Enduro": (0, 860.5),
    "FishingDerby": (-91.7, -38.7),
    "Freeway": (0, 29.6),
    "Frostbite": (65.2, 4334.7),
    "Gopher": (257.6, 2412.5),
    "Gravitar": (173, 3351.4),
    "Hero": (1027, 30826.4),
    "IceHockey": (-11.2, 0.9),
    "Jamesbond": (29, 302.8),
    "Kangaroo": (52, 3035),
    "Krull": (1598, 2665.5),
    "KungFuMaster": (258.5, 22736.3),
    "MontezumaRevenge": (0, 4753.3),
    "MsPacman": (307.3, 6951.6),
    "NameThisGame": (2292.3, 8049),
    "Phoenix": (761.4, 7242.6),
    "Pitfall": (-229.4, 6463.7),
    "Pong": (-20.7, 14.6),
    "PrivateEye": (24.9, 69571.3),
    "Qbert": (163.9, 13455),
    "Riverraid": (1338.5, 17118),
    "RoadRunner": (11.5, 7845),
    "Robotank": (2.2, 11.9),
    "Seaquest": (68.4, 42054.7),
    "Skiing": (-17098.1, -4336.9),
    "Solaris": (1236.3, 12326.7),
    "SpaceInvaders": (148, 1668.7),
    "StarGunner": (664, 10250),
    "Surround": (-10, 6.5),
    "Tennis": (-23.8, -8.3),
    "TimePilot": (3568, 5229.2),
    "Tutankham": (11.4, 167.6),
    "UpNDown": (533.4, 11693.2),
    "Venture": (0, 1187.5),
    "VideoPinball": (16256.9, 17667.9),
    "WizardOfWor": (563.5, 4756.5),
    "YarsRevenge": (3092.9, 54576.9),
    "Zaxxon": (32.5, 9173.3),
}
# Kaiser et al. 2020, arXiv:1903.00374.
ATARI_26 = (
    *("Alien", "Amidar", "Assault", "Asterix", "BankHeist", "BattleZone", "Boxing", "Breakout"),
    *("ChopperCommand", "CrazyClimber", "DemonAttack", "Freeway", "Frostbite", "Gopher", "Hero"),
    *("Jamesbond", "Kangaroo", "Krull", "KungFuMaster", "MsPacman", "Pong", "PrivateEye"),
    *("Qbert", "RoadRunner", "Seaquest", "UpNDown"),
)
# Aitchison et al. 2023, arXiv:2210.02019, with each game's weight.
ATARI_5 = {
    "BattleZone": 0.3820,
    "DoubleDunk": 0.0679,
    "NameThisGame": 0.3108,
    "Phoenix": 0.1241,
    "Qbert": 0.0805,
}
SUITES = {
    "atari-5": [f"ALE/{game}-v5" for game in ATARI_5],
    "atari-26": [f"ALE/{game}-v5" for game in ATARI_26],
    "atari-57": [f"ALE/{game}-v5" for game in RANDOM_AND_HUMAN],
    "mario": [
        f"SuperMarioBros-{world}-{stage}-v0" for world, stage in product(range(1, 9), range(1, 5))
    ],
}
# The settings, and the keys of --env-kwargs, that `describe_protocol` sums up for Atari.
PROTOCOL_SETTINGS = {
    "protocol",
    "max_num_frames_per_episode",
    *PROTOCOLS["machado"],
    *ARGUMENT_NAMES.values(),
}


def atari_game(env_name: str) -> str | None:
    """Returns the game that an Atari id names, such as Pong, or None for any other environment."""
    match = ATARI_ID.fullmatch(env_name)
    if not match:
        return None
    game = match[1] or match[2]
    # An id such as Maze-v0 has the form of ale-py's ids too.
    is_surely_atari = match[1] or "NoFrameskip" in env_name or "Deterministic" in env_name
    return game if is_surely_atari or game in RANDOM_AND_HUMAN else None


def describe_protocol(settings: Mapping[str, Any], steps: int) -> str | None:
    """Returns the protocol of a run of `steps` steps, or None if its game is in no suite."""
    if atari_game(settings["env_name"]):
        return describe_atari(settings, steps)
    return describe_mario(settings)


def random_and_human(env_name: str) -> tuple[float, float] | None:
    """Returns the two scores for one of the 57 games, or None for any other environment."""
    return RANDOM_AND_HUMAN.get(atari_game(env_name) or "")


def atari_5(scores: Mapping[str, float]) -> float | None:
    """Estimates the median human-normalised score of all 57 games, in percent.

    `scores` are by game, and the result is None unless they have all five. With h a game's
    human-normalised score in percent, and w its weight:

        estimate = 10^(sum of w * log10(1 + max(h, 0))) - 1
    """
    if not ATARI_5.keys() <= scores.keys():
        return None
    exponent = 0.0
    for game, weight in ATARI_5.items():
        random, human = RANDOM_AND_HUMAN[game]
        percent = 100 * (scores[game] - random) / (human - random)
        exponent += weight * math.log10(1 + max(percent, 0))
    return math.pow(10, exponent) - 1
