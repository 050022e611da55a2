"""Reads the recorded games of a Minari data set, in the form that a policy has them."""

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .actions import ActionMapper
from .env_spaces import EnvSpaces, match_spaces
from .errors import EnvSetupError, missing_extra, one_line
from .nesting import map_leaves
from .observations import ObsPreprocessor


class Game(NamedTuple):
    observations: np.ndarray  # [T, ...] Preprocessed.
    actions: np.ndarray  # [T, width]


def read_games(
    name: str, spaces: EnvSpaces, action_scale: str, num_stack: int, max_bytes: int
) -> list[Game]:
    """Returns the games of a data set's id or folder. `EnvSetupError` says why they do not fit."""
    try:
        dataset = _open(name)
        if dataset.total_steps * spaces.observations.num_bytes > max_bytes:
            raise ValueError(f"its {dataset.total_steps:,} steps do not fit in memory.")
        mapper = ActionMapper(spaces.action_space, action_scale)
        games = list(_games(dataset, spaces, mapper, num_stack))
        if not games:
            raise ValueError("it has no steps.")
    except ImportError as error:
        # Minari raises its own, without a name, for a format that needs another of its extras.
        lack = missing_extra("--demonstrations", error.name, "minari") if error.name else error
        raise EnvSetupError(str(lack)) from error
    except (EnvSetupError, OSError, ValueError, LookupError, AssertionError) as error:
        cause = error if type(error) in (EnvSetupError, ValueError) else one_line(error)
        raise EnvSetupError(f"--demonstrations {name} cannot be used: {cause}") from error
    return games


def _open(name: str) -> Any:
    import minari
    from minari.dataset.minari_storage import MinariStorage
    from minari.storage import get_dataset_path

    folders = [Path(name).expanduser(), get_dataset_path() / name]
    found = [
        x for each in folders for x in (each / "data", each) if (x / "metadata.json").is_file()
    ]
    if not found:
        raise ValueError(
            f"it is neither the folder of a Minari data set, nor the id of one in "
            f"{get_dataset_path()}. To get a public one, run: minari download ID"
        )
    # Without the spaces, Minari would import and run the environment that the file names.
    if not MinariStorage.read_raw_metadata(found[0]).keys() >= {
        "observation_space",
        "action_space",
    }:
        raise ValueError("its metadata.json does not give its spaces.")
    return minari.MinariDataset(found[0])


def _games(dataset: Any, spaces: EnvSpaces, mapper: ActionMapper, num_stack: int) -> Iterator[Game]:
    frame, seen = spaces.observations, dataset.observation_space
    # `a2c.make_env` gives stacks, of which only the newest observation is kept.
    is_stacked = num_stack > 1 and seen.shape == frame.stacked_shape(num_stack)
    recorded = replace(
        spaces,
        observation_space=spaces.observation_space if is_stacked else seen,
        action_space=dataset.action_space,
        has_action_masks=False,
    )
    seen = match_spaces(recorded, spaces).observation_space
    preprocessor = ObsPreprocessor(seen, spaces.frame_size)
    for game in dataset.iterate_episodes():
        steps = len(game.rewards)
        if not steps:
            continue
        given = map_leaves(itemgetter(slice(steps)), game.observations)
        if is_stacked:
            observations = given[..., -frame.shape[-1] :] * preprocessor.rescale
        else:
            observations, _ = preprocessor.preprocess_batch(given) or (np.empty(0), False)
        if len(observations) != steps or not np.isfinite(observations).all():
            raise ValueError(f"in game {game.id}, an observation is missing or is not finite.")
        try:
            actions = mapper.from_env(game.actions, (steps,))
        except ValueError as error:
            raise ValueError(f"in game {game.id}, {error}") from None
        yield Game(observations.astype(frame.dtype), actions)
