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
from a2c.outputs.exporting import export
from a2c.outputs.playing import play, policies_in
from a2c.runs.output_files import stdout_to_stderr
from a2c.runtime.process import StopRequest
from a2c.runtime.terminal import log_info


def eval_command(
    stop: StopRequest,
    run: str,
    *,
    episodes: int,
    deterministic: bool,
    seed: int,
    json: bool,
    **changes: Any,
) -> None:
    """Plays `episodes` games and prints their scores. `changes` replace the run's settings.

    If `run` is a folder of runs, such as a sweep's, each of them is scored.
    """
    runs, results, problems, loading = runs_in(run), [], [], _take_loading(changes)
    is_one_run = runs == [run]
    for each in runs:
        result = None
        try:
            with stdout_to_stderr(), suppress(EnvInterrupted), as_our_errors():
                policy = InferencePolicy.load(each, **loading)
                result = score_policy(
                    policy, episodes, seed, changes, stop.requested, deterministic=deterministic
                )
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
    stop: StopRequest, run: str, *, out: str, publish_args: tuple[str, ...], **options: Any
) -> None:
    """Writes the agent of `run` to the file or the folder `out`."""
    load = partial(InferencePolicy.load, run, **_take_loading(options))
    export(load, out, stop.requested, options, publish_args)


def play_command(
    stop: StopRequest,
    run: str,
    *,
    video: str | None,
    episodes: int,
    deterministic: bool,
    seed: int,
    **changes: Any,
) -> None:
    """Plays `episodes` games and prints each score. `changes` replace the run's settings.

    If `run` is a folder of runs, such as a sweep's, each of them plays in turn.
    """
    policies = policies_in(run, **_take_loading(changes))
    play(
        policies,
        video,
        stop.requested,
        changes,
        episodes=episodes,
        deterministic=deterministic,
        seed=seed,
    )


def _take_loading(flags: dict[str, Any]) -> dict[str, Any]:
    """Removes and returns the flags that say how to load the agent."""
    return {
        name: flags.pop(name) for name in ("network", "network_kwargs", "trust") if name in flags
    }
