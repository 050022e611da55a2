"""Environments and their archive, played without a network."""

from contextlib import closing, contextmanager
from types import SimpleNamespace

import numpy as np

from a2c.archive.archive import Archive
from a2c.archive.runner import make_offers, take_reports
from a2c.environments import open_envs
from a2c.envs.vector.interface import ResumePoint, VecEnvConfig
from a2c.settings.resolve import resolve
from tests.running import TOY

ROPE = {"env_name": TOY + "Tightrope-v0", "num_processes": 1}
SEARCH = ROPE | {"frontier_steps": 1000, "self_imitation_coef": 1.0}
WALK, SLIP, BACK = 0, 1, 2


@contextmanager
def playing(env=None, **settings):
    """Its `step` is a rollout of one step, in which each environment is given the same action."""
    config, spec, spaces, _ = resolve(settings, given=env)
    size, archive = config.num_processes, Archive(config, spec, spaces)
    with closing(open_envs("serial", VecEnvConfig(spec, spaces, size, seed=0), 1)) as envs:
        envs.start([ResumePoint()] * size)
        run = SimpleNamespace(archive=archive, envs=envs, update=0, moves=[], scores=[])

        def step(action):
            make_offers(envs, archive.offers(run.update))
            out = envs.step(np.broadcast_to(action, size)[:, None])
            archive.add(reports := take_reports(envs))
            run.update += 1
            run.moves.append(reports[0][0])
            run.scores += out.scores[out.game_over & ~out.is_unscored].tolist()
            return out

        run.step = step
        run.play = lambda actions: [step(action).rewards[0] for action in actions]
        run.bare = lambda: envs._group._runners[0].env.unwrapped
        yield run


def coin_flips(count, seed=0):
    return np.random.default_rng(seed).integers(2, size=count)


def steps_of(last):
    return list(last.back())[::-1]
