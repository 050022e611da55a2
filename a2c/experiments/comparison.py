"""Reduces each group of runs to the numbers of a results table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, median

from a2c.envs.spec import FROM_PYTHON
from a2c.experiments.groups import Group, split_by, unlike_settings
from a2c.experiments.run_logs import TARGET_SETTINGS, RunLog
from a2c.experiments.statistics import (
    interquartile_mean,
    interquartile_mean_interval,
    mean_interval,
)
from a2c.experiments.suites import atari_5, atari_game, random_and_human
from a2c.settings.protocols import describe_atari, describe_mario

SCORE_METRICS = ("mean_score", "eval/mean")
# With fewer seeds, a bootstrap has too little to resample, and its interval is too narrow.
ENOUGH_SEEDS_TO_BOOTSTRAP = 5


@dataclass(frozen=True)
class Result:
    """One group's scores. Each list has an entry for each run that has a score."""

    group: Group
    protocol: str | None  # Of Atari and Mario only.
    runs: list[RunLog]
    scores: list[float]
    is_of_agents: bool  # The scores are those of closing evaluations, and not of a log.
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
    results = [_score(g, metric, step, targets.get(g.env_name), notes) for g in groups]
    if any(result.is_of_agents for result in results):
        note = "Finished runs have the score of their agent, from its closing evaluation."
        if any(result.group.settings.get("scored_by") for result in results):
            note += " Those marked scored_by=training had none, and show their last training games."
        notes.append(note)
    if any(len(result.scores) == 1 for result in results):
        notes.append("One seed is too few for an interval. Train at least 2, and 5 if you can.")
    if step is None and any(run.stopped_at_target() for r in results for run in r.runs):
        notes.append("A run that stops at its target ends near it. Compare those by steps or time.")
    if any(result.group.settings.get("unfinished_at") for result in results):
        notes.append("Unfinished runs have rows of their own. --at compares all at one step.")
    if any(_has_unknown_env(run) for result in results for run in result.runs):
        notes.append(
            "Older runs on an environment from Python do not say which, so they count as one."
        )
    scored = [result for result in results if result.scores]
    aggregates = _aggregate(scored, metric, step, score_ranges, notes)
    return Comparison(metric, step, results, aggregates, list(dict.fromkeys(notes)))


def median_to_target(values: list[float | None]) -> float | None:
    """Returns the median over all seeds, or None unless more than half reached the target.

    A median of the successful seeds alone would flatter a method that often fails.
    """
    middle = median(math.inf if value is None else value for value in values or [None])
    return None if middle == math.inf else middle


def _has_unknown_env(run: RunLog) -> bool:
    return run.settings["env_name"] == FROM_PYTHON and run.history.python_env is None


def _score(
    group: Group, metric: str, step: int | None, target: float | None, notes: list[str]
) -> Result:
    runs, scores = [], []
    is_of_agents = False  # The runs of a group that have any score agree in this.
    for run in group.runs:
        curve = run.curves[metric]
        values = curve.values if step is None else curve.values[curve.frames <= step]
        is_short = step is not None and not run.has_trained_for(step)
        if is_short and not run.stopped_at_target():
            notes.append(f"{run.folder} is left out, because it has only {run.steps:,} steps.")
            continue
        if not len(values):
            when = "yet" if step is None else f"by {step:,} steps"
            notes.append(f"{run.folder} is left out, because it has no {metric} {when}.")
            continue
        if is_short:
            notes.append(f"{run.folder} stopped at its target, so its last score stands in.")
        elif step is None and not run.is_finished():
            planned = run.settings["num_frames"]
            notes.append(f"{run.folder} is unfinished, at {run.steps:,} of {planned:,} steps.")
        runs.append(run)
        of_agent = run.agent_score(metric) if step is None and run.is_finished() else None
        is_of_agents = of_agent is not None
        scores.append(float(values[-1]) if of_agent is None else of_agent)
    if target is None and metric in TARGET_SETTINGS:
        own_targets = {run.settings[TARGET_SETTINGS[metric]] for run in group.runs}
        target = own_targets.pop() if len(own_targets) == 1 else None
    firsts = [] if target is None else [run.first_to_reach(metric, target) for run in runs]
    steps: list[float | None] = [first[0] if first else None for first in firsts]
    seconds = [first[1] if first else None for first in firsts]
    settings = group.runs[0].settings
    protocol = describe_mario(settings)
    if atari_game(group.env_name):
        protocol = describe_atari(settings, step or settings["num_frames"])
    return Result(group, protocol, runs, scores, is_of_agents, target, steps, seconds)


def _aggregate(
    results: list[Result],
    metric: str,
    step: int | None,
    score_ranges: Mapping[str, tuple[float, float]],
    notes: list[str],
) -> list[Aggregate]:
    methods = []
    for same in split_by(results, lambda result: result.group.method):
        if len({result.protocol for result in same} - {None}) > 1:
            methods += split_by(same, lambda result: result.protocol)
            notes.append("Games of different protocols are not pooled.")
        else:
            methods.append(same)
    methods = [same for same in methods if len(same) > 1]
    if not methods or not (metric in SCORE_METRICS or score_ranges):
        return []
    games = sorted({result.group.env_name for same in methods for result in same})
    ranges = _ranges(games, results, score_ranges, notes, is_score=metric in SCORE_METRICS)
    aggregates = []
    for same in methods:
        normalised = {}
        for result in same:
            if (game := result.group.env_name) in ranges:
                low, high = ranges[game]
                normalised[game] = [(score - low) / (high - low) for score in result.scores]
        if len(scores := list(normalised.values())) > 1:
            iqm, interval = interquartile_mean(*scores).item(), interquartile_mean_interval(scores)
            protocol = next(filter(None, (result.protocol for result in same)), None)
            atari = [result.group for result in same if atari_game(result.group.env_name)]
            if unlike := ", ".join(unlike_settings(atari, step)):
                notes.append(f"An IQM pools Atari games that were trained with different {unlike}.")
            estimate = _atari_5(same) if metric in SCORE_METRICS and not unlike else None
            runs = sum(map(len, scores))
            aggregates.append(
                Aggregate(same, protocol, [*normalised], runs, iqm, interval, estimate)
            )
    seed_counts = [{len(result.scores) for result in same} for same in methods]
    if any(1 < min(counts) < ENOUGH_SEEDS_TO_BOOTSTRAP for counts in seed_counts):
        notes.append(
            f"With fewer than {ENOUGH_SEEDS_TO_BOOTSTRAP} seeds a game, the interval of the "
            "interquartile mean (IQM) tends to be too narrow."
        )
    if any(len(counts) > 1 for counts in seed_counts):
        notes.append("The games have unequal numbers of seeds, and the IQM weighs each run alike.")
    if len({tuple(aggregate.games) for aggregate in aggregates}) > 1:
        notes.append("These IQMs are over different games, so do not compare them.")
    return aggregates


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
    ranges, sources = {}, dict[str, list[str]]()
    for game in games:
        scores = [score for r in results if r.group.env_name == game for score in r.scores]
        if game in given:
            ranges[game], source = given[game], "Scores are normalised by --score-range"
        elif is_score and (human := random_and_human(game)):
            ranges[game], source = human, "Random play is 0 and a human is 1"
        elif min(scores) < max(scores):
            ranges[game] = min(scores), max(scores)
            source = "Without --score-range, the worst of these runs is 0 and the best is 1"
        else:
            source = "The IQM needs --score-range, and leaves out the runs"
        sources.setdefault(source, []).append(game)
    notes += [f"{source} on {', '.join(names)}." for source, names in sources.items()]
    return ranges
