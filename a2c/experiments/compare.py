"""The commands that read runs' logs: `compare` makes a table, and `plot` draws the curves.

A group's result is the object that `compare --json` prints. The other forms are made from that.
"""

import csv
import io
import math
import re
import sys
from json import dumps
from statistics import fmean, median
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from a2c.envs.config import FROM_PYTHON
from a2c.errors import UsageError
from a2c.experiments import suites
from a2c.experiments.run_logs import (
    EVAL,
    MAX_SETTINGS_IN_LABEL,
    TARGET_SETTINGS,
    Group,
    Row,
    RunLog,
    check_logged,
    differing_names,
    evaluation_of,
    find_runs,
    group_runs,
    split_by,
    t_margin,
)
from a2c.runs.folder import write_atomically
from a2c.runs.history import as_text, learning_settings
from a2c.runs.output_files import output_path, require
from a2c.runtime.process import StopRequest
from a2c.runtime.terminal import is_terminal, log_info, rich_console

Results = list[tuple[Group, Row]]
ByGame = dict[str, list[float]]
Columns = list[list[str]]  # Each begins with its title.

# With fewer seeds, a bootstrap has too little to resample, and its interval is too narrow.
MIN_SEEDS_TO_BOOTSTRAP = 5
MARKDOWN_SYNTAX = re.compile(r"[\\|*`<>\[\]$&~]|(?<![^\W_])_|_(?![^\W_])")
# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def plot_command(stop: StopRequest, runs: list[str], **options: Any) -> None:
    require("plot", "plot", "matplotlib")
    from a2c.experiments.plot import plot_runs  # Imports matplotlib, which is optional.

    plot_runs(runs, **options)


def compare_command(
    stop: StopRequest,
    runs: list[str],
    metric: str,
    at: int | None,
    target: tuple[str, ...],
    score_range: tuple[str, ...],
    json: bool,
    csv: str | None,
    out: str | None,
    **style: Any,
) -> None:
    logs = find_runs(runs, [metric, evaluation_of(metric)] if out else [metric])
    check_logged(logs, metric)
    games = sorted({run.settings["env_name"] for run in logs})
    targets = _by_game("--target", "SCORE", target, games)
    ranges = _by_game("--score-range", "LOW,HIGH", score_range, games)
    if any(low == high for low, high in ranges.values()):
        raise UsageError("--score-range needs two different scores.")
    csv_file = output_path(csv, ".csv") if csv else None
    if out:
        require("plot", "plot", "matplotlib")
        from a2c.experiments.plot import draw

        draw(logs, out, metric, **style)

    notes: list[str] = []
    groups = group_runs(logs, final_metric=None if at else metric)
    results = [(group, _result(group, metric, at, targets, notes)) for group in groups]
    notes += _general_notes(results, at)
    scored = [(group, result) for group, result in results if result["scores"]]
    methods = _across_games(scored, metric, at, ranges, notes)
    notes = list(dict.fromkeys(notes))
    if csv_file:
        write_atomically(csv_file, _to_csv(results).encode(errors="backslashreplace"))
        log_info(f"Wrote {csv_file}")
    if json:
        for note in notes:
            log_info(note)
        print(dumps([result for _, result in results]), flush=True)
    else:
        heading = f"{metric} at {at:,} steps" if at else f"{metric} at the end"
        if all(result["scores_are_of_agents"] for _, result in results):
            heading = f"{metric} of the agent"
        show = _print_for_terminal if is_terminal(sys.stdout) else _print_markdown
        show(*_tables(results, methods, heading, notes))


def _by_game(flag: str, form: str, given: tuple[str, ...], games: list[str]) -> ByGame:
    """Reads values such as `Pong-v4=18`. A bare number is for all other environments."""
    values: ByGame = {}
    for text in sorted(given, key=lambda text: "=" in text):
        name, _, listed = text.rpartition("=")
        try:
            numbers = [float(word) for word in listed.split(",")]
        except ValueError:
            numbers = []
        if len(numbers) != len(form.split(",")) or not all(map(math.isfinite, numbers)):
            raise UsageError(f"{flag} must be {form} or ENV={form}, not {text!r}.")
        if name and name not in games:
            raise UsageError(f"{flag} names {name}, and these runs are on {', '.join(games)}.")
        values |= dict.fromkeys([name] if name else games, numbers)
    return values


def _result(group: Group, metric: str, at: int | None, targets: ByGame, notes: list[str]) -> Row:
    runs, scores = [], []
    for run in group.runs:
        score = _score(run, metric, at, notes)
        if score is not None:
            runs.append(run)
            scores.append(score)
    own_targets = {run.settings.get(TARGET_SETTINGS.get(metric, "")) for run in group.runs}
    target = own_targets.pop() if len(own_targets) == 1 else None
    (target,) = targets.get(group.env_name, [target])
    costs = [] if target is None else [_cost(run, metric, target) for run in runs]
    steps, seconds = [cost[0] for cost in costs], [cost[1] for cost in costs]
    settings = group.runs[0].settings
    return {
        "env_name": group.env_name,
        "settings": group.settings,
        "seeds": [run.settings["seed"] for run in runs],
        "scores": scores,
        "scores_are_of_agents": not at and any(r.agent_score(metric) is not None for r in runs),
        "mean": fmean(scores) if scores else None,
        "interval": mean_interval(scores),
        "runs": [str(run.folder) for run in runs],
        "target": target,
        "steps_to_target": steps,
        "seconds_to_target": seconds,
        "median_steps_to_target": _median_cost(steps),
        "median_seconds_to_target": _median_cost(seconds),
        "protocol": suites.describe_protocol(settings, at or settings["num_frames"]),
        "across_games": None,
    }


def _score(run: RunLog, metric: str, at: int | None, notes: list[str]) -> float | None:
    """Returns the run's score at step `at` or at its end, or None if the run is left out."""
    curve = run.curves[metric]
    values = curve["value"][curve["frames"] <= (at or math.inf)]
    is_short = at and not run.has_trained_for(at)
    if is_short and not run.stopped_at_target():
        notes.append(f"{run.folder} is left out, because it has only {run.steps:,} steps.")
        return None
    if not len(values):
        when = f"by {at:,} steps" if at else "yet"
        notes.append(f"{run.folder} is left out, because it has no {metric} {when}.")
        return None
    if is_short:
        notes.append(f"{run.folder} stopped at its target, so its last score stands in.")
    elif not at and not run.is_finished():
        planned = run.settings["num_frames"]
        notes.append(f"{run.folder} is unfinished, at {run.steps:,} of {planned:,} steps.")
    agent_score = None if at else run.agent_score(metric)
    return float(values[-1]) if agent_score is None else agent_score


def _cost(run: RunLog, metric: str, target: float) -> tuple[int | None, float | None]:
    """Returns the steps and the seconds that the run took to reach `target`, if it did.

    As in training, the score window must be full. If the run checked its own target in separate
    games, only a passed check counts.
    """
    setting = TARGET_SETTINGS.get(metric)
    if run.target_record and setting and run.settings[setting] == target:
        met = run.target_record.met
        if met and met.setting == setting and met.covers(target):
            return met.frames, met.seconds
        return None, None
    curve = run.curves[metric]
    window = 0 if metric.startswith(EVAL) else run.settings["score_window"]
    reached = curve[(curve["value"] >= target) & (curve["episodes"] >= window)]
    if not len(reached):
        return None, None
    return int(reached[0]["frames"]), float(reached[0]["seconds"])


def _median_cost(costs: list[Any]) -> float | None:
    """A seed that failed counts as the slowest. Leaving it out would flatter the method."""
    middle = median([math.inf if cost is None else cost for cost in costs] or [math.inf])
    return None if middle == math.inf else middle


def mean_interval(scores: list[float]) -> list[float] | None:
    """Returns the 95% t interval of the mean, or None for fewer than two scores."""
    if len(scores) < 2:
        return None
    mean, margin = float(np.mean(scores)), t_margin(scores).item()
    return [mean - margin, mean + margin]


def _general_notes(results: Results, at: int | None) -> list[str]:
    runs = [run for group, _ in results for run in group.runs]
    notes = []
    if any(result["scores_are_of_agents"] for _, result in results):
        notes.append("Finished runs have the score of their agent, from its closing evaluation.")
    if any(group.settings.get("scored_by") for group, _ in results):
        notes.append("Rows with scored_by=training had none, and show their last training games.")
    if any(len(result["scores"]) == 1 for _, result in results):
        notes.append("One seed is too few for an interval. Train at least 2, and 5 if you can.")
    if not at and any(run.stopped_at_target() for run in runs):
        notes.append("A run that stops at its target ends near it. Compare those by steps or time.")
    if any(group.settings.get("unfinished_at") for group, _ in results):
        notes.append("Unfinished runs have rows of their own. --at compares all at one step.")
    if any(run.settings["env_name"] == FROM_PYTHON and not run.history.python_env for run in runs):
        notes.append("Environments from Python count as one where their runs have no history.json.")
    return notes


def _across_games(
    results: Results, metric: str, at: int | None, given: ByGame, notes: list[str]
) -> list[tuple[str, Row]]:
    """Sums up each method that has several games, and adds that summary to its results."""
    is_score = metric in ("mean_score", "eval/mean")
    if not (is_score or given):
        return []
    methods = []
    for method in split_by(results, lambda pair: pair[0].method):
        if len({result["protocol"] for _, result in method} - {None}) > 1:
            notes.append("Games of different protocols are not pooled.")
            methods += split_by(method, lambda pair: pair[1]["protocol"])
        else:
            methods.append(method)
    methods = [method for method in methods if len(method) > 1]
    games = sorted({group.env_name for method in methods for group, _ in method})
    ranges = _score_ranges(games, results, given, is_score, notes)

    summaries = []
    for method in methods:
        by_game = {g.env_name: result["scores"] for g, result in method if g.env_name in ranges}
        if len(by_game) < 2:
            continue
        normalised = []
        for game, scores in by_game.items():
            low, high = ranges[game]
            normalised.append([(score - low) / (high - low) for score in scores])
        seed_counts = set(map(len, normalised))
        if 1 < min(seed_counts) < MIN_SEEDS_TO_BOOTSTRAP:
            notes.append(
                f"With fewer than {MIN_SEEDS_TO_BOOTSTRAP} seeds a game, the interval of the "
                "interquartile mean (IQM) tends to be too narrow."
            )
        if len(seed_counts) > 1:
            notes.append("The games have unequal numbers of seeds. The IQM weighs each run alike.")
        unlike = _atari_differences(method, at)
        if unlike:
            notes.append(f"An IQM pools Atari games that were trained with different {unlike}.")
        summary = {
            "games": list(by_game),
            "runs": sum(map(len, normalised)),
            "iqm": interquartile_mean(*normalised).item(),
            "interval": interquartile_mean_interval(normalised),
            "protocol": max(result["protocol"] or "" for _, result in method) or None,
            "atari_5": _atari_5(by_game) if is_score and not unlike else None,
        }
        summaries.append((method[0][0].method, summary))
        for _, result in method:
            result["across_games"] = summary
    if len(split_by(summaries, lambda pair: pair[1]["games"])) > 1:
        notes.append("These IQMs are over different games, so do not compare them.")
    return summaries


def _score_ranges(
    games: list[str], results: Results, given: ByGame, is_score: bool, notes: list[str]
) -> ByGame:
    """Returns the scores that normalise to 0 and to 1 in each game, and notes their source."""
    ranges = {}
    sources: dict[str, list[str]] = {}
    for game in games:
        scores = [s for g, result in results if g.env_name == game for s in result["scores"]]
        published = suites.random_and_human(game)
        if game in given:
            ranges[game] = given[game]
            source = "Scores are normalised by --score-range"
        elif published and is_score:
            ranges[game] = list(published)
            source = "Random play is 0 and a human is 1"
        elif min(scores) < max(scores):
            ranges[game] = [min(scores), max(scores)]
            source = "Without --score-range, the worst of these runs is 0 and the best is 1"
        else:
            source = "The IQM needs --score-range, and leaves out the runs"
        sources.setdefault(source, []).append(game)
    notes += [f"{source} on {', '.join(names)}." for source, names in sources.items()]
    return ranges


def _atari_differences(method: Results, at: int | None) -> str:
    """Names a few settings in which the Atari games differ, apart from their protocol."""
    rows = []
    for settings in (g.runs[0].settings for g, _ in method if suites.atari_game(g.env_name)):
        row = {"num_frames": at or settings["num_frames"]} | learning_settings(settings)
        kwargs = settings["env_kwargs"]
        row["env_kwargs"] = {key: kwargs[key] for key in kwargs.keys() - suites.PROTOCOL_SETTINGS}
        rows.append(row | dict.fromkeys(["env_name", *suites.PROTOCOL_SETTINGS]))
    return ", ".join(differing_names(rows)[:MAX_SETTINGS_IN_LABEL])


def _atari_5(by_id: ByGame) -> float | None:
    """Each game counts with its mean over all seeds, whichever of its ids they had."""
    by_game: ByGame = {}
    for env_name, scores in by_id.items():
        by_game.setdefault(suites.atari_game(env_name) or "", []).extend(scores)
    return suites.atari_5({game: fmean(scores) for game, scores in by_game.items()})


def interquartile_mean(*games: ArrayLike, axis: int = -1) -> np.ndarray:
    """Returns the mean of the middle half of all runs' scores. Each game has shape [seeds].

    See Agarwal et al. 2021, "Deep Reinforcement Learning at the Edge of the Statistical Precipice".
    """
    pooled = np.concatenate([np.asarray(scores, float) for scores in games], axis=axis)
    return np.asarray(stats.trim_mean(pooled, 0.25, axis=axis))


def interquartile_mean_interval(games: list[list[float]]) -> list[float] | None:
    """Returns the 95% percentile interval of the interquartile mean, by a stratified bootstrap.

    Each game's seeds are resampled on their own, so the interval is about the seeds and not about
    the choice of games. It is None unless every game has two scores or more.
    """
    if min(map(len, games)) < 2:
        return None
    rng = np.random.default_rng(0)  # The same runs always give the same table.
    result = stats.bootstrap(
        games, interquartile_mean, n_resamples=10_000, batch=1000, method="percentile", rng=rng
    )
    return [float(end) for end in result.confidence_interval]


def _tables(
    results: Results, methods: list[tuple[str, Row]], heading: str, notes: list[str]
) -> tuple[list[Columns], list[str]]:
    """Returns the tables of groups and of methods, and all the notes to put below them."""
    # A protocol's description is too long for a cell, which has the number of its note instead.
    protocols = list(dict.fromkeys(r["protocol"] for _, r in results if r["protocol"]))
    numbers = {each: str(i) for i, each in enumerate(protocols, 1) if len(protocols) > 1}
    names = {each: f"Protocol {number}" for each, number in numbers.items()}
    notes = [f"{names.get(each, 'Protocol')}: {each}." for each in protocols] + notes
    labels = ", ".join(group.label for group, _ in results)
    omitted = [name for name in results[0][0].settings if f"{name}=" not in labels]
    if omitted:
        notes.append(f"The groups also differ in {', '.join(omitted)}. --csv gives the values.")

    group_rows = []
    for group, result in results:
        row = {
            "Environment": group.env_name,
            "Settings": group.label,
            "Protocol": numbers.get(result["protocol"], ""),
            "Seeds": str(len(result["scores"])),
            heading: _number(result["mean"]),
            "95% interval": _interval(result["interval"]),
        }
        if result["target"] is not None:
            steps = result["steps_to_target"]
            row["Target"] = _number(result["target"])
            row["Reached by"] = f"{len(steps) - steps.count(None)} of {len(steps)}"
            row["Median steps"] = _number(result["median_steps_to_target"])
            row["Median seconds"] = _number(result["median_seconds_to_target"])
        group_rows.append(row)
    method_rows = [
        {
            "Settings": label,
            "Protocol": numbers.get(summary["protocol"], ""),
            "Games": str(len(summary["games"])),
            "Runs": str(summary["runs"]),
            "IQM of normalised scores": _number(summary["iqm"]),
            "95% interval": _interval(summary["interval"]),
            "Atari-5": "" if summary["atari_5"] is None else f"{summary['atari_5']:.1f}%",
        }
        for label, summary in methods
    ]
    return [_columns(rows) for rows in (group_rows, method_rows) if rows], notes


def _number(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _interval(interval: list[float] | None) -> str:
    return " to ".join(map(_number, interval)) if interval else "too few seeds"


def _columns(rows: list[dict[str, str]]) -> Columns:
    """Returns the columns that are not empty."""
    titles = dict.fromkeys(title for row in rows for title in row)
    columns = [[title, *(row.get(title, "") for row in rows)] for title in titles]
    return [column for column in columns if any(column[1:])]


def _print_for_terminal(tables: list[Columns], notes: list[str]) -> None:
    """Wraps the cells, so that each table fits the screen."""
    from rich.box import SIMPLE_HEAD
    from rich.table import Column, Table

    console = rich_console(stderr=False)
    for columns in tables:
        titles, *rows = zip(*columns, strict=True)
        table = Table(*(Column(_printable(x), overflow="fold") for x in titles), box=SIMPLE_HEAD)
        for row in rows:
            table.add_row(*map(_printable, row))
        console.print(table)
    for note in notes:
        console.print(f"- {_printable(note)}")


def _print_markdown(tables: list[Columns], notes: list[str]) -> None:
    bullets = "\n".join(f"- {_escape(note)}" for note in notes)
    print("\n\n".join(filter(None, [*map(_markdown_table, tables), bullets])), flush=True)


def _markdown_table(columns: Columns) -> str:
    padded = []
    for column in columns:
        title, *cells = map(_escape, column)
        width = max(map(len, [title, *cells]))
        padded.append([cell.ljust(width) for cell in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _escape(text: str) -> str:
    return MARKDOWN_SYNTAX.sub(r"\\\g<0>", _printable(text))


def _to_csv(results: Results) -> str:
    rows = []
    for group, result in results:
        rest = {key: result[key] for key in result if key not in ("settings", "across_games")}
        across = result["across_games"] or {}
        row = {"env_name": group.env_name, **group.settings}
        row |= {name: result[name] for name in ("seeds", "scores", "mean")}
        row["interval_low"], row["interval_high"] = rest.pop("interval") or (None, None)
        row |= rest | {"iqm": across.get("iqm")}
        row["iqm_low"], row["iqm_high"] = across.get("interval") or (None, None)
        rows.append(row | {"atari_5": across.get("atari_5")})
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, rows[0]))
    writer.writerows(map(_cell, row.values()) for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if not isinstance(value, str | list | tuple | dict):
        return value
    text = as_text(value)
    return f"'{text}" if text.startswith(FORMULA_STARTS) else text
