"""The trainer's parts, built without a run folder."""

from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace

from a2c.distributed.shard import Shard
from a2c.distributed.team import Team
from a2c.networks.factory import build_model
from a2c.settings.resolve import resolve
from a2c.startup.build import build_collector_and_learner
from a2c.stopwatch import Stopwatch
from envs.vector.choose import open_back_end
from envs.vector.protocol import Fleet


def alone(num_envs):
    return Shard(Team(), num_envs)


@contextmanager
def parts(on="cpu", team=None, env=None, **settings):
    config, spec, interface = resolve(settings, given=env)
    model = build_model(config, interface).to(on)
    shard = Shard(team or Team(), config.num_processes)
    fleet = Fleet(spec, interface, shard.size, config.seed, first=shard.rows.start)
    precision = model.mixed_precision() if config.amp else nullcontext()
    with closing(open_back_end("serial", fleet, 1)) as envs, precision:
        collector, learner = build_collector_and_learner(
            config, fleet, envs, model, shard, Stopwatch()
        )
        collector.start()

        def update(number):
            rollout, _ = collector.collect(number)
            return learner.update(rollout, number * config.num_steps * config.num_processes)

        yield SimpleNamespace(
            config=config,
            interface=interface,
            model=model,
            shard=shard,
            learner=learner,
            collector=collector,
            update=update,
        )
