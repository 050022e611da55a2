"""Tries a user's encoder, algorithm and objectives in one update, before any worker starts."""

import json
from contextlib import ExitStack
from dataclasses import replace

import torch

from a2c.algorithms.algorithm import Algorithm
from a2c.distributed.communicator import Communicator
from a2c.distributed.shard import Shard
from a2c.envs.observations import ObsPreprocessor
from a2c.envs.vector.interface import VecEnvConfig
from a2c.errors import UsageError, blaming
from a2c.metrics.episodes import EpisodeTracker
from a2c.metrics.timing import Timer
from a2c.objectives import CustomObjective
from a2c.rollouts.buffer import Rollout
from a2c.runs.torch_file import to_cpu
from a2c.settings.config import Config, user_parts
from a2c.startup.build import build_algorithm, build_policy
from a2c.startup.sources import Sources

EXAMPLES = 8
# The keys of a log row that the episode tracker, the algorithm's loss and objectives do not give.
OUR_KEYS = {
    *("update", "frames", "seconds", "fps", "action_shares", "clipped_action_share"),
    *("mean_value", "explained_variance", "grad_norm", "lr"),
}


def try_user_parts(
    config: Config, vec_config: VecEnvConfig, sources: Sources, comm: Communicator
) -> None:
    """Raises a `UsageError` that names the part at fault. All that it builds is thrown away."""
    spaces, size = vec_config.spaces, vec_config.size
    # This rank alone makes the trial, with a replay buffer that holds only the rollout.
    minibatches = max(1, config.num_mini_batch // comm.rank_info.size)
    config = replace(config, num_mini_batch=minibatches, num_processes=size)
    config = replace(config, ppo_epoch=1, replay_size=size * config.num_steps)
    shard = Shard(Communicator(), size)
    with ExitStack() as exit_stack:
        model = build_policy(config, vec_config, sources, comm, exit_stack).model
        with blaming(f"{' and '.join(user_parts(config))} cannot be set up"):
            algorithm = build_algorithm(config, vec_config, model, shard, Timer())
        resumed = sources.resumed
        if resumed:
            with blaming(f"the objectives' state in {resumed.path} does not fit their classes"):
                algorithm.objectives.load_state_dict((resumed.training or {})["objectives"])
        rollout = _with_observations(algorithm)

        if config.objective:
            ours = OUR_KEYS | EpisodeTracker(spaces, size, 1).metrics().keys()
            ours.update(algorithm.log_keys, *(x.log_keys for x in algorithm.objectives.add_ons()))
            _try_objectives(algorithm, rollout, ours)
        with blaming(f"an update with {' and '.join(user_parts(config))} fails"):
            algorithm.update(rollout, lr=0.0)
        to_cpu({"model": model.state_dict(), **algorithm.state_dict()})


def _try_objectives(algorithm: Algorithm, rollout: Rollout, taken: set[str]) -> None:
    """Calls each by itself, so that an error can name it. `taken` are the log keys in use."""
    with blaming("the network fails on a rollout"):
        output = algorithm.evaluate_actions(rollout)[0]
    for objective in algorithm.objectives.values():
        title = objective.title if isinstance(objective, CustomObjective) else "an add-on"
        with blaming(f"{title} fails on a rollout"):
            part = objective(rollout, output)
            details = part.details()
            json.dumps(details)
        for name in [*part.scalars, *details]:
            if name in taken and isinstance(objective, CustomObjective):
                raise UsageError(f"{title} logs {name!r}, and that key is taken. Rename it.")
            taken.add(name)


@torch.no_grad()
def _with_observations(algorithm: Algorithm) -> Rollout:
    """Fills the rollout with members of the space, since an encoder may look its input up."""
    rollout, model, spaces = algorithm.rollout, algorithm.model, algorithm.spaces
    examples = ObsPreprocessor(spaces.observation_space, spaces.frame_size).examples(EXAMPLES)
    singles = model.prepare(torch.from_numpy(examples).to(model.device))
    for stacks in (rollout.observations, rollout.final_observations):
        if stacks is not None:
            drawn = torch.randint(EXAMPLES, (model.num_stack, *stacks.shape[:2]))
            torch.cat([singles[rows] for rows in drawn], -1, out=stacks)
    if algorithm.raw:  # What replay keeps.
        algorithm.raw.observations[:] = model.encode_frozen(
            torch.tensor(examples[:1]).to(model.device)
        )
    if rollout.action_masks is not None:
        rollout.action_masks.fill_(True)
    return rollout
