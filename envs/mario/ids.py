"""The ids of gym-super-mario-bros, which name the whole game, one stage or random stages."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ..errors import EnvSetupError

Stage = tuple[int, int]  # A world, and a stage in it.
STAGES: list[Stage] = list(product(range(1, 9), range(1, 5)))
# The versions differ in their graphics.
ROM_SUFFIXES = ("", "-downsample", "-pixel", "-rectangle")


@dataclass(frozen=True)
class MarioId:
    """An id such as `SuperMarioBros-1-2-v0`, taken apart."""

    target: Stage | None = None  # None stands for the whole game.
    version: int = 0
    random_stages: bool = False

    @classmethod
    def parse(cls, name: str) -> "MarioId | None":
        """Returns the parts of `name`, or None if it is not a Mario id."""
        pattern = r"(?:.*:)?SuperMarioBros(?:-([1-8])-([1-4])|(RandomStages))?-v([0-3])"
        found = re.fullmatch(pattern, name)
        if not found:
            return None
        target = (int(found[1]), int(found[2])) if found[1] else None
        return cls(target, int(found[4]), bool(found[3]))

    def __str__(self) -> str:
        numbers = "".join(f"-{number}" for number in self.target or ())
        name = "SuperMarioBrosRandomStages" if self.random_stages else "SuperMarioBros"
        return f"{name}{numbers}-v{self.version}"

    def previous(self) -> "MarioId | None":
        """Returns the id of the stage before this one, or None if there is none."""
        index = STAGES.index(self.target) if self.target else 0
        return replace(self, target=STAGES[index - 1]) if index else None


KNOWN_IDS = [str(each) for each in [*map(MarioId, [None, *STAGES]), MarioId(random_stages=True)]]


def read_stages(names: str | Iterable[str]) -> list[Stage]:
    """Returns the stages that names such as `1-2` stand for, once each. `all` is all 32."""
    known = {f"{world}-{stage}": [(world, stage)] for world, stage in STAGES} | {"all": STAGES}
    stages: list[Stage] = []
    for name in names.split(",") if isinstance(names, str) else names:
        key = str(name).strip().lower()
        if key not in known:
            raise EnvSetupError(f"there is no stage {name!r}. They run from 1-1 to 8-4.")
        stages += known[key]
    return list(dict.fromkeys(stages))


def with_stage_in_id(settings: dict[str, Any], env_name: str | None) -> dict[str, Any]:
    """Turns --world, --stage and --stages into --env-name. `env_name` is the id without them."""
    world, stage, stages = (settings.get(name) for name in ("world", "stage", "stages"))
    parts = MarioId.parse(env_name) if env_name else MarioId()
    if parts and stages:
        if world or stage:
            raise EnvSetupError("--stages cannot go with --world or --stage. Drop one of the two.")
        env_name = str(replace(parts, target=None))
    elif world or stage:
        if parts is None:
            raise EnvSetupError(
                f"--world and --stage are for Super Mario Bros., not for {env_name}."
            )
        named_world, named_stage = parts.target or STAGES[0]
        target = world or named_world, stage or named_stage
        env_name = str(replace(parts, target=target, random_stages=False))
    return settings | {"env_name": env_name} if env_name else settings
