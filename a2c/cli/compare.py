"""The commands that read runs' logs: `compare` makes a table, and `plot` draws the curves."""

import math
from collections.abc import Collection
from json import dumps

from a2c.errors import UsageError
from a2c.experiments.comparison import compare
from a2c.experiments.groups import group_runs, split_by_ending
from a2c.experiments.run_logs import check_logged, evaluation_of, find_runs
from a2c.experiments.tables import to_csv, to_markdown, to_objects
from a2c.runs.atomic import write_atomically
from a2c.runs.output_files import figure_path, output_path
from a2c.runtime.process import StopRequest
from a2c.runtime.terminal import log_info


def compare_command(
    stop: StopRequest,
    runs: list[str],
    *,
    metric: str,
    at: int | None,
    target: tuple[str, ...],
    score_range: tuple[str, ...],
    json: bool,
    csv: str | None,
    out: str | None,
    x: str,
    band: str,
    title: str | None,
) -> None:
    """Prints the table for the runs in or below the folders `runs`, and writes any files."""
    logs = find_runs(runs, [metric, evaluation_of(metric)] if out else [metric])
    check_logged(logs, metric)
    groups = group_runs(logs, by_goal=at is None)
    if at is None:
        groups = split_by_ending(groups, metric)
    env_names = sorted({group.env_name for group in groups})
    targets = _by_environment("--target", "SCORE", target, env_names)
    ranges = _by_environment("--score-range", "LOW,HIGH", score_range, env_names)
    if any(low == high for low, high in ranges.values()):
        raise UsageError("--score-range needs two different scores.")
    csv_file = output_path(csv, ".csv") if csv else None
    figure_file = figure_path(out) if out else None
    comparison = compare(
        groups,
        metric,
        at,
        {name: score for name, (score,) in targets.items()},
        {name: (low, high) for name, (low, high) in ranges.items()},
    )
    if csv_file:
        write_atomically(csv_file, to_csv(comparison).encode(errors="backslashreplace"))
        log_info(f"Wrote {csv_file}")
    if figure_file:
        from a2c.experiments import figures  # Imports matplotlib, which is optional.

        figure = figures.draw_curves(group_runs(logs, by_goal=False), x, metric, band)
        figures.save_figure(figure, figure_file, title)
    if json:
        for note in comparison.notes:
            log_info(note)
        print(dumps(to_objects(comparison)), flush=True)
    else:
        print(to_markdown(comparison), flush=True)


def _by_environment(
    flag: str, form: str, given: tuple[str, ...], env_names: Collection[str]
) -> dict[str, list[float]]:
    """Reads values such as `Pong-v4=18`. A bare number is for all other environments."""
    values: dict[str, list[float]] = {}
    for text in sorted(given, key=lambda text: "=" in text):
        name, _, listed = text.rpartition("=")
        try:
            numbers = [float(word) for word in listed.split(",")]
        except ValueError:
            numbers = []
        if len(numbers) != len(form.split(",")) or not all(map(math.isfinite, numbers)):
            raise UsageError(f"{flag} must be {form} or ENV={form}, not {text!r}.")
        if name and name not in env_names:
            raise UsageError(f"{flag} names {name}, and these runs are on {', '.join(env_names)}.")
        values |= dict.fromkeys([name] if name else env_names, numbers)
    return values


def plot_command(
    stop: StopRequest,
    runs: list[str],
    *,
    out: str,
    x: str,
    metric: str,
    band: str,
    title: str | None,
) -> None:
    """Draws `metric` for the runs in or below the folders `runs`, and writes the file `out`."""
    logs = find_runs(runs, [metric, evaluation_of(metric)])
    check_logged(logs, metric, as_number=metric != "sigmas")
    path = figure_path(out)
    from a2c.experiments import figures  # Imports matplotlib, which is optional.

    if metric == "sigmas":
        figure = figures.draw_spectra(logs, x)
    else:
        figure = figures.draw_curves(group_runs(logs, by_goal=False), x, metric, band)
    figures.save_figure(figure, path, title)
