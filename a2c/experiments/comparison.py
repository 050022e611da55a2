"""Reduces each group of runs to the numbers of a results table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, median

from a2c.envs.config import FROM_PYTHON
from a2c.experiments.groups import MAX_SETTINGS_IN_LABEL, Group, differing_names, split_by
from a2c.experiments.run_logs import TARGET_SETTINGS, RunLog
from a2c.experiments.statistics import (
    interquartile_mean,
    interquartile_mean_interval,
    mean_interval,
)
from a2c.experiments.suites import (
    PROTOCOL_SETTINGS,
    atari_5,
    atari_game,
    describe_protocol,
    random_and_human,
)
from a2c.runs.history import learning_settings

SCORE_METRICS = ("mean_score", "eval/mean")
# With fewer seeds, a bootstrap has too little to resample, and its interval is too narrow.
MIN_SEEDS_TO_BOOTSTRAP = 5


@dataclass(frozen=True)
class Result:
    """One group's scores. Each list has an entry for each run that has a score."""

    group: Group
    protocol: str | None  # Only the games of a suite have one.
    runs: list[RunLog]
    scores: list[float]
    is_of_agents: bool  # The scores come from closing evaluations, and not from a log.
    target: float | None
    steps_to_target: list[float | None]  # None for a run that has not reached it.
    seconds_to_target: list[float | None]

    @property
    def mean(self) -> float | None:
        """The mean over seeds."""
        return fmean(self.scores) if self.scores else None

    @property
    def interval(self) -> list[float] | None:
        """The 95% t interval of the mean, or None if there are too few seeds."""
        return mean_interval(self.scores)


@dataclass(frozen=True)
class Aggregate:
    """One method's normalised scores under one protocol, summed up over several games."""

    results: list[Result]
    protocol: str | None
    games: list[str]
    runs: int
    iqm: float  # The interquartile mean.
    interval: list[float] | None
    atari_5: float | None


@dataclass(frozen=True)
class Comparison:
    """A whole table. `notes` are sentences that its reader needs, such as which runs it omits."""

    metric: str
    step: int | None  # None stands for the end of each run.
    results: list[Result]
    aggregates: list[Aggregate]
    notes: list[str]


def compare(
    groups: list[Group],
    metric: str,
    step: int | None,
    targets: Mapping[str, float],
    score_ranges: Mapping[str, tuple[float, float]],
) -> Comparison:
    """Scores the groups by `metric`, at `step` or at their end.

    `targets` replace the runs' own, and `score_ranges` are the scores that normalise to 0 and to 1.
    Both are by environment.
    """
    notes: list[str] = []
    results = [_result(g, metric, step, targets.get(g.env_name), notes) for g in groups]
    notes += _general_notes(results, step)
    scored = [result for result in results if result.scores]
    aggregates = _aggregates(scored, metric, step, score_ranges, notes)
    return Comparison(metric, step, results, aggregates, list(dict.fromkeys(notes)))


def median_to_target(values: list[float | None]) -> float | None:
    """Returns the median over all seeds, or None unless more than half reached the target.

    A median of the successful seeds alone would flatter a method that often fails.
    """
    if not values:
        return None
    middle = median(math.inf if value is None else value for value in values)
    return None if middle == math.inf else middle


def _result(
    group: Group, metric: str, step: int | None, target: float | None, notes: list[str]
) -> Result:
    runs, scores = [], []
    is_of_agents = False  # `split_by_ending` has made this the same for all runs of the group.
    for run in group.runs:
        score = _logged_score(run, metric, step, notes)
        if score is None:
            continue
        agent_score = run.agent_score(metric) if step is None and run.is_finished() else None
        is_of_agents = agent_score is not None
        runs.append(run)
        scores.append(score if agent_score is None else agent_score)

    if target is None and metric in TARGET_SETTINGS:
        own_targets = {run.settings[TARGET_SETTINGS[metric]] for run in group.runs}
        target = own_targets.pop() if len(own_targets) == 1 else None
    costs = [] if target is None else [run.first_to_reach(metric, target) for run in runs]
    settings = group.runs[0].settings
    return Result(
        group=group,
        protocol=describe_protocol(settings, step or settings["num_frames"]),
        runs=runs,
        scores=scores,
        is_of_agents=is_of_agents,
        target=target,
        steps_to_target=[cost.steps if cost else None for cost in costs],
        seconds_to_target=[cost.seconds if cost else None for cost in costs],
    )


def _logged_score(run: RunLog, metric: str, step: int | None, notes: list[str]) -> float | None:
    """Returns the run's last value of `metric` up to `step`, or None if the run is left out."""
    curve = run.curves[metric]
    values = curve.values if step is None else curve.values[curve.frames <= step]
    is_short = step is not None and not run.has_trained_for(step)
    if is_short and not run.stopped_at_target():
        notes.append(f"{run.folder} is left out, because it has only {run.steps:,} steps.")
        return None
    if not len(values):
        when = "yet" if step is None else f"by {step:,} steps"
        notes.append(f"{run.folder} is left out, because it has no {metric} {when}.")
        return None
    if is_short:
        notes.append(f"{run.folder} stopped at its target, so its last score stands in.")
    elif step is None and not run.is_finished():
        planned = run.settings["num_frames"]
        notes.append(f"{run.folder} is unfinished, at {run.steps:,} of {planned:,} steps.")
    return float(values[-1])


def _general_notes(results: list[Result], step: int | None) -> list[str]:
    runs = [run for result in results for run in result.runs]
    notes = []
    if any(result.is_of_agents for result in results):
        note = "Finished runs have the score of their agent, from its closing evaluation."
        if any(result.group.settings.get("scored_by") for result in results):
            note += " Those marked scored_by=training had none, and show their last training games."
        notes.append(note)
    if any(len(result.scores) == 1 for result in results):
        notes.append("One seed is too few for an interval. Train at least 2, and 5 if you can.")
    if step is None and any(run.stopped_at_target() for run in runs):
        notes.append("A run that stops at its target ends near it. Compare those by steps or time.")
    if any(result.group.settings.get("unfinished_at") for result in results):
        notes.append("Unfinished runs have rows of their own. --at compares all at one step.")
    if any(run.settings["env_name"] == FROM_PYTHON and not run.history.python_env for run in runs):
        notes.append("Environments from Python count as one where their runs have no history.json.")
    return notes


def _aggregates(
    results: list[Result],
    metric: str,
    step: int | None,
    score_ranges: Mapping[str, tuple[float, float]],
    notes: list[str],
) -> list[Aggregate]:
    """Returns an aggregate for each method that was trained on several games."""
    methods = _split_by_method(results, notes)
    is_score = metric in SCORE_METRICS
    if not (is_score or score_ranges):
        return []
    games = sorted({result.group.env_name for method in methods for result in method})
    ranges = _ranges(games, results, score_ranges, notes, is_score=is_score)

    aggregates = []
    for method in methods:
        normalised = {}
        for result in method:
            game = result.group.env_name
            if game in ranges:
                low, high = ranges[game]
                normalised[game] = [(score - low) / (high - low) for score in result.scores]
        if len(normalised) < 2:
            continue
        differences = ", ".join(_atari_differences(method, step))
        if differences:
            notes.append(
                f"An IQM pools Atari games that were trained with different {differences}."
            )
        scores = list(normalised.values())
        aggregate = Aggregate(
            results=method,
            protocol=next((result.protocol for result in method if result.protocol), None),
            games=list(normalised),
            runs=sum(map(len, scores)),
            iqm=interquartile_mean(*scores).item(),
            interval=interquartile_mean_interval(scores),
            atari_5=_atari_5(method) if is_score and not differences else None,
        )
        aggregates.append(aggregate)

    seed_counts = [{len(result.scores) for result in method} for method in methods]
    if any(1 < min(counts) < MIN_SEEDS_TO_BOOTSTRAP for counts in seed_counts):
        notes.append(
            f"With fewer than {MIN_SEEDS_TO_BOOTSTRAP} seeds a game, the interval of the "
            "interquartile mean (IQM) tends to be too narrow."
        )
    if any(len(counts) > 1 for counts in seed_counts):
        notes.append("The games have unequal numbers of seeds, and the IQM weighs each run alike.")
    if len({tuple(aggregate.games) for aggregate in aggregates}) > 1:
        notes.append("These IQMs are over different games, so do not compare them.")
    return aggregates


def _split_by_method(results: list[Result], notes: list[str]) -> list[list[Result]]:
    """Returns the results of each method that has several games under one protocol."""
    methods = []
    for method in split_by(results, lambda result: result.group.method):
        protocols = {result.protocol for result in method if result.protocol}
        if len(protocols) > 1:
            methods += split_by(method, lambda result: result.protocol)
            notes.append("Games of different protocols are not pooled.")
        else:
            methods.append(method)
    return [method for method in methods if len(method) > 1]


def _atari_differences(results: list[Result], step: int | None) -> list[str]:
    """Returns a few settings in which the Atari games differ, apart from their protocol."""
    rows = []
    for result in results:
        if not atari_game(result.group.env_name):
            continue
        settings = result.group.runs[0].settings
        row = {"num_frames": step or settings["num_frames"]} | learning_settings(settings)
        kwargs = settings["env_kwargs"]
        row["env_kwargs"] = {key: kwargs[key] for key in kwargs if key not in PROTOCOL_SETTINGS}
        rows.append(row)
    ignored = {"env_name", *PROTOCOL_SETTINGS}
    names = [name for name in differing_names(rows) if name not in ignored]
    return names[:MAX_SETTINGS_IN_LABEL]


def _atari_5(results: list[Result]) -> float | None:
    """Each game counts with its mean over all seeds, whichever of its ids they had."""
    by_game: dict[str, list[float]] = {}
    for result in results:
        by_game.setdefault(atari_game(result.group.env_name) or "", []).extend(result.scores)
    return atari_5({game: fmean(scores) for game, scores in by_game.items()})


def _ranges(
    games: list[str],
    results: list[Result],
    given: Mapping[str, tuple[float, float]],
    notes: list[str],
    *,
    is_score: bool,
) -> dict[str, tuple[float, float]]:
    """Returns the scores that normalise to 0 and to 1 in each game, and notes their source."""
    ranges = {}
    sources: dict[str, list[str]] = {}
    for game in games:
        scores = [score for r in results if r.group.env_name == game for score in r.scores]
        published = random_and_human(game) if is_score else None
        if game in given:
            ranges[game] = given[game]
            source = "Scores are normalised by --score-range"
        elif published:
            ranges[game] = published
            source = "Random play is 0 and a human is 1"
        elif min(scores) < max(scores):
            ranges[game] = min(scores), max(scores)
            source = "Without --score-range, the worst of these runs is 0 and the best is 1"
        else:
            source = "The IQM needs --score-range, and leaves out the runs"
        sources.setdefault(source, []).append(game)
    notes += [f"{source} on {', '.join(names)}." for source, names in sources.items()]
    return ranges
