"""The `eval` command."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from json import dumps
from typing import Any

from a2c.actor import Actor
from a2c.devices.hardware import choose_threads, using_threads
from a2c.devices.machine import usable_cores
from a2c.evaluation import evaluate, evaluation_fleet
from a2c.interrupts import StopRequest
from a2c.terminal import tell
from a2c.tools.setting_up import fleet_for
from envs.vector.choose import open_for_games


def main(
    stop: StopRequest,
    run: str,
    *,
    episodes: int,
    deterministic: bool,
    seed: int,
    json: bool,
    **changes: Any,
) -> None:
    actor = Actor.load(run)
    with _stdout_to_stderr():
        fleet = evaluation_fleet(fleet_for(actor, seed, changes), episodes)
        with (
            closing(open_for_games(fleet, None, usable_cores())) as envs,
            using_threads(choose_threads(actor.config, actor.device)),
        ):
            result = evaluate(
                actor, envs, fleet, episodes, stop.requested, deterministic=deterministic
            )
    if result is None:
        tell("Stopped before the games ended, so there is no score.")
    elif json:
        print(dumps(result.to_plain()))
        tell(f"{fleet.spec.name}: {result}")
    else:
        print(f"{fleet.spec.name}: {result}")


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Whatever an environment prints, here or in a worker, must not spoil the JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)
