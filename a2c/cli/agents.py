"""The commands that take a saved agent: `eval`, `export` and `play`."""

from contextlib import suppress
from functools import partial
from json import dumps
from typing import Any

from a2c.envs.errors import EnvInterrupted
from a2c.errors import RunError, UsageError, as_our_errors
from a2c.evaluation.policy import InferencePolicy
from a2c.evaluation.saved_env import score_policy
from a2c.experiments.run_logs import runs_in
from a2c.outputs.export import export
from a2c.outputs.video import play, policies_in
from a2c.runs.output_files import stdout_to_stderr
from a2c.runtime.process import StopRequest
from a2c.runtime.terminal import log_info

LOADING = ("network", "network_kwargs", "trust")
PLAYING = ("episodes", "deterministic", "seed")


def eval_command(stop: StopRequest, run: str, *, json: bool, **flags: Any) -> None:
    """Prints the score of a run, or of each run in a folder such as a sweep's."""
    loading, playing = _take(flags, LOADING), _take(flags, PLAYING)
    runs, results, problems = runs_in(run), [], []
    is_one_run = runs == [run]
    for each in runs:
        result = None
        try:
            with stdout_to_stderr(), suppress(EnvInterrupted), as_our_errors():
                policy = InferencePolicy.load(each, **loading)
                result = score_policy(policy, changes=flags, should_stop=stop.requested, **playing)
        except (UsageError, RunError) as error:
            if is_one_run:
                raise
            problems.append(f"{each}: {error}")
            continue
        if result is None:
            log_info("Stopped before the games ended, so there is no score.")
            return
        line = str(result) if is_one_run else f"{each}: {result}"
        if json:
            log_info(line)
        else:
            print(line, flush=True)
        results.append(result.to_plain() if is_one_run else {"run": each} | result.to_plain())
    if json:
        print(dumps(results[0] if is_one_run else results))
    if problems:
        title = f"{len(problems)} of {len(runs)} runs could not be scored:"
        raise RunError("\n  ".join([title, *problems]))


def export_command(
    stop: StopRequest, run: str, *, out: str, publish_args: tuple[str, ...], **flags: Any
) -> None:
    load = partial(InferencePolicy.load, run, **_take(flags, LOADING))
    export(load, out, stop.requested, flags, publish_args)


def play_command(stop: StopRequest, run: str, *, video: str | None, **flags: Any) -> None:
    loading, playing = _take(flags, LOADING), _take(flags, PLAYING)
    play(policies_in(run, **loading), video, stop.requested, flags, **playing)


def _take(flags: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Removes and returns these flags. Those that are left replace the run's settings."""
    return {name: flags.pop(name) for name in names if name in flags}
