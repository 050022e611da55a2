"""Decides whether a run has met --target-score or --target-flag-rate.

Training's games were played by many earlier weights, so they only say when a check is worthwhile.
A check plays the present weights in fresh games.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from math import ceil, isfinite, sqrt
from statistics import fmean, stdev
from typing import Any

from a2c.evaluation.evaluator import TARGET_GAMES, Evaluator, Play
from a2c.evaluation.games import DEFAULT_CAP, Evaluation
from a2c.metrics.console import TargetProgress
from a2c.metrics.episodes import EpisodeTracker, format_score
from a2c.metrics.timing import Progress
from a2c.runs.result import MetTarget, TargetRecord
from a2c.settings.config import Config
from a2c.settings.values import flag_of

# What each setting is a target for, by its name in the score window.
MEASURES = {"target_score": "score", "target_flag_rate": "flag"}
# Training makes this many steps for each that the checks cost.
STEPS_PER_CHECK_STEP = 10
# Training makes about this many steps in the time that one environment, played alone, makes one.
STEPS_PER_LONE_STEP = 4
MIN_GAMES = 10
# A check may double its games this often whatever it costs, so that most checks reach a verdict.
FREE_DOUBLINGS = 1
# The chance, over a whole run, of passing weights that fall short by more than the tolerance.
RISK = 0.05
# A share of the target's size, or of the way to it from training's lowest mean if that is shorter.
TOLERANCE = 0.1


@dataclass
class _Account:
    """All that earlier checks leave to later ones. It holds no time, so a resume repeats them."""

    games: int = 0
    looks: int = 0  # The looks of this sequential test. Each spends a smaller part of `RISK`.
    cost: int = 0  # In steps of training.
    next_step: int = 0
    lowest: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Verdict:
    account: _Account
    met: str | None  # The setting.
    message: str


class TargetChecks:
    """A run's targets. Without an `evaluator`, training's games alone judge them."""

    def __init__(
        self,
        config: Config,
        evaluator: Evaluator | None,
        tracker: EpisodeTracker,
        progress: Progress,
    ) -> None:
        given = {name: getattr(config, name) for name in MEASURES}
        self._targets: dict[str, float] = {n: t for n, t in given.items() if t is not None}
        self._evaluator = evaluator
        self._tracker, self._progress, self._num_envs = tracker, progress, config.num_processes
        self._account = _Account()
        self._met: MetTarget | None = None

    def met(self) -> str | None:
        """Returns the flag of a target that the present weights have met, or None."""
        if self._evaluator is None:
            return next(map(flag_of, self._met_in_training()), None)
        met = self._met
        if met and met.frames == self._progress.steps:
            return flag_of(met.setting) if met.covers(self._targets.get(met.setting)) else None
        return None

    def is_due(self) -> bool:
        """Returns whether the present weights have yet to be checked before the run goes on."""
        is_affordable = self._progress.steps >= self._account.next_step
        return bool(self._evaluator and is_affordable and self._met_in_training()) and (
            self.met() is None
        )

    def do_without_checks(self) -> None:
        """Leaves the targets to training's games, for a run that cannot play others."""
        self._evaluator = None

    def note_scores(self) -> None:
        """Takes in the score window after an update."""
        lowest = self._account.lowest
        for name in self._targets:
            mean = self._tracker.mean(MEASURES[name])
            if mean is not None:
                lowest[name] = min(mean, lowest.get(name, mean))

    def nearest(self) -> TargetProgress | None:
        """Returns the target that training's games are nearest to, or None if there is none."""
        return max(map(self._progress_to, self._targets), key=lambda each: each.share, default=None)

    def _progress_to(self, name: str) -> TargetProgress:
        """A flag rate starts from 0, and a score from the lowest mean that training has had."""
        target, mean = self._targets[name], self._tracker.mean(MEASURES[name])
        words = f"a {name.removeprefix('target_').replace('_', ' ')} of {target:g}"
        if mean is None or mean >= target:
            return TargetProgress(words, float(mean is not None))
        start = min(mean, self._account.lowest.get(name, mean)) if name == "target_score" else 0
        return TargetProgress(words, (mean - start) / (target - start))

    def check(self, should_stop: Callable[[], bool]) -> None:
        """Makes the check that is due. One that is stopped leaves no trace, and stays due."""
        assert self._evaluator is not None
        verdict = self._evaluator.run(self._judge, should_stop)
        if verdict:
            self._account, progress = verdict.account, self._progress
            name = verdict.met
            if name:
                self._met = MetTarget(name, self._targets[name], progress.steps, progress.seconds)
            self._evaluator.comm.log_progress(
                f"Check at update {progress.update}: {verdict.message}"
            )

    def record(self) -> TargetRecord | None:
        """Returns what target.json is to hold."""
        if self._evaluator is None or not self._targets:
            return None
        return TargetRecord(self._met if self.met() else None)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._account) | {"met": asdict(self._met) if self._met else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        met = state.pop("met", None)
        self._account, self._met = _Account(**state), MetTarget(**met) if met else None

    def _met_in_training(self) -> list[str]:
        return [n for n, t in self._targets.items() if self._tracker.reaches(t, MEASURES[n])]

    def _judge(self, play: Play) -> _Verdict:
        """Doubles the games until their mean is under the target, or is surely not far under."""
        evaluator, steps, names = self._evaluator, self._progress.steps, self._met_in_training()
        assert evaluator is not None
        account = _Account(**asdict(self._account))
        # A game in every environment takes no longer, and each level must weigh the same.
        min_games, levels = max(evaluator.episodes, MIN_GAMES), evaluator.vec_config.env.num_levels
        first_round = max(ceil(min_games / levels), evaluator.at_once // levels) * levels
        played, cost = Evaluation([], evaluator.vec_config.spaces.game_stats), 0
        while True:
            new = play(len(played.games) or first_round, TARGET_GAMES + account.games)
            played = Evaluation(played.games + new.games, played.stat_names)
            cost += self._cost_of(new)
            account.games += len(new.games)
            account.looks += 1
            values = {name: _values(played, MEASURES[name]) for name in names}
            names = [n for n in names if values[n] and fmean(values[n]) >= self._targets[n]]
            met = next((n for n in names if self._is_sure(n, values[n], account)), None)
            is_free = len(played.games) < first_round * 2**FREE_DOUBLINGS
            is_affordable = (account.cost + 2 * cost) * STEPS_PER_CHECK_STEP <= steps
            if met or not names or not (is_free or is_affordable):
                break
        account.cost += cost
        means = ", ".join(
            f"{MEASURES[name]} {format_score(fmean(each) if each else None, 2)}"
            for name, each in values.items()
        )
        summary = f"these weights average {means} in {len(played.games)} separate games"
        if met:
            return _Verdict(account, met, f"{summary}, and meet {flag_of(met)}.")
        # After an open verdict, the next check should be able to afford more games than this one.
        reserve = 2 * cost if names else 0
        paid_off = (account.cost + reserve) * STEPS_PER_CHECK_STEP
        # But early in a run, the weights improve long before that.
        account.next_step = max(min(paid_off, 2 * steps), steps + cost)
        why = "which vary too much to be sure" if names else "short of the target"
        cut_off = sum(game.truncated and game.length == DEFAULT_CAP for game in played.games)
        if cut_off:
            why += f", with {cut_off} cut off at the default --max-episode-length"
        then = f"Training goes on, with no check before step {account.next_step:,}."
        return _Verdict(account, None, f"{summary}, {why}. {then}")

    def _is_sure(self, name: str, values: list[float], account: _Account) -> bool:
        """Student's one-sided test that the true mean is within the tolerance of the target."""
        from scipy.special import stdtrit  # Slow to import, and most runs never need it.

        count = len(values)
        if count < 2:
            return False
        target = self._targets[name]
        way = max(0.0, target - account.lowest.get(name, target))
        risk = RISK / (account.looks * (account.looks + 1))  # These add up to `RISK`.
        margin = -float(stdtrit(count - 1, risk)) * stdev(values) / sqrt(count)
        return fmean(values) - margin >= target - TOLERANCE * min(abs(target), way)

    def _cost_of(self, evaluation: Evaluation) -> int:
        """Returns an estimate of the steps that training makes in the time of these games.

        A wave of games lasts as long as its longest, and rank 0 plays it while the others wait.
        """
        assert self._evaluator is not None
        size, ranks = self._evaluator.at_once, self._evaluator.comm.rank_info.size
        lengths = [game.length for game in evaluation.games]
        waves = sum(max(lengths[first : first + size]) for first in range(0, len(lengths), size))
        return waves * max(min(self._num_envs, STEPS_PER_LONE_STEP * size), size * ranks)


def _values(evaluation: Evaluation, measure: str) -> list[float]:
    if measure == "score":
        values = [game.score for game in evaluation.games]
    else:
        values = [game.stats[evaluation.stat_names.index(measure)] for game in evaluation.games]
    return list(filter(isfinite, values))
