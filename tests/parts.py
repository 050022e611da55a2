"""The trainer's parts, built without a run folder."""

from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace

import torch

import a2c
from a2c.algorithms.a2c import Steps
from a2c.distributed.communicator import Communicator
from a2c.distributed.shard import Shard
from a2c.environments import open_envs
from a2c.envs.vector.interface import VecEnvConfig
from a2c.envs.wrapper_state import WrapperState
from a2c.metrics.timing import Timer
from a2c.networks.actor_critic import build_model
from a2c.settings.resolve import resolve
from a2c.startup.build import build_algorithm, build_collector, build_recorder
from a2c.startup.plan import load_imitated


def alone(num_envs):
    return Shard(Communicator(), num_envs)


def step_at(optimizer, lr):
    optimizer.lr.fill_(lr)
    optimizer.step()
    optimizer.after_step(optimizer.parameters.unused)


@contextmanager
def parts(on="cpu", comm=None, env=None, **settings):
    config, spec, spaces, _ = resolve(settings, given=env)
    model = build_model(config, spaces).to(on)
    shard = Shard(comm or Communicator(), config.num_processes)
    vec_config = VecEnvConfig(spec, spaces, shard.size, config.seed, first=shard.rows.start)
    imitated = load_imitated(config, spaces, None, shard.comm)
    precision = model.mixed_precision() if config.amp else nullcontext()
    with closing(open_envs(config.vec_env or "serial", vec_config, 1)) as envs, precision:
        algorithm = build_algorithm(config, vec_config, model, shard, Timer(), imitated)
        recorder = build_recorder(config, model.device, shard, envs.num_workers)
        collector = build_collector(algorithm, envs, WrapperState(), recorder, Timer())
        collector.start()

        def update(number, lr=config.lr):
            recorder.before_update(number, lambda: False)
            return algorithm.update(collector.collect(number)[0], lr)

        run = SimpleNamespace(
            config=config,
            spaces=spaces,
            model=model,
            shard=shard,
            envs=envs,
            algorithm=algorithm,
            parameters=algorithm.optimizer.parameters,
            learn=lambda rollout: algorithm.update(rollout, config.lr),
            collector=collector,
            update=update,
        )
        with closing(collector), closing(recorder.back_end):
            yield run


def loss_terms(cls, steps, **settings):
    """The loss of an algorithm's class and its terms, without a network."""
    algorithm = object.__new__(cls)
    algorithm.config = a2c.Config(**settings)
    return algorithm.total_loss(Steps(**dict.fromkeys(Steps._fields, torch.zeros(1)) | steps))
