"""The trainer's parts, built without a run folder."""

from contextlib import closing, contextmanager
from types import SimpleNamespace

from a2c.build import build_learner
from a2c.collector import Collector
from a2c.networks.factory import build_model
from a2c.settings.resolve import resolve
from a2c.stopwatch import Stopwatch
from envs.vector.protocol import Fleet
from envs.vector.serial import SerialVecEnv


@contextmanager
def parts(**settings):
    config, spec, interface = resolve(settings)
    model = build_model(config, interface)
    learner = build_learner(config, interface, model, Stopwatch())
    with closing(SerialVecEnv(Fleet(spec, interface, config.num_processes, config.seed))) as envs:
        collector = Collector(config, interface, envs, model, Stopwatch(), with_finals=True)
        collector.start()
        yield SimpleNamespace(
            config=config, interface=interface, model=model, learner=learner, collector=collector
        )
