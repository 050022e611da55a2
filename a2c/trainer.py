"""The loop: collect, update, report, save."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from a2c.collector import Collector
from a2c.distributed.shard import Shard
from a2c.errors import RunError
from a2c.examiner import Examiner
from a2c.learner import Learner
from a2c.lesson import Lesson
from a2c.progress import Progress
from a2c.runs.logbook import Logbook
from a2c.runs.saver import Saver
from a2c.scoreboard import Scoreboard
from a2c.settings.config import Config
from a2c.stopwatch import Stopwatch
from envs.errors import EnvFailure


@dataclass(frozen=True)
class Trainer:
    config: Config
    collector: Collector
    learner: Learner
    progress: Progress
    scoreboard: Scoreboard
    shard: Shard
    stopwatch: Stopwatch
    examiner: Examiner | None
    logbook: Logbook | None  # Rank 0 alone has these two.
    saver: Saver | None

    def run(self, asked_to_stop: Callable[[], bool]) -> None:
        config, progress, team = self.config, self.progress, self.shard.team
        unreported = None

        def must_stop() -> bool:
            return progress.out_of_time() or asked_to_stop()

        self._save()
        progress.start_clock()
        self._evaluate_if_due(must_stop)
        self.stopwatch.restart()
        while not (progress.goal_met(self.scoreboard) or team.any(must_stop())):
            with self._saving_if_an_environment_fails():
                rollout, record = self.collector.collect(progress.update)
            lesson = unreported = self.learner.update(rollout, progress.frames)
            progress.advance()
            self._check_finite(lesson)
            self.scoreboard.add(record)
            if self.logbook:
                self.logbook.add_games(record.games, progress.seconds)
            if progress.update == 1 or progress.update % config.log_interval == 0:
                self._report(lesson)
                unreported = None
            if progress.update % config.save_interval == 0:
                self._save()
            self.stopwatch.lap("other")
            self._evaluate_if_due(must_stop)
        # Saved first: an unbroken run has no such closing row, so a resume must drop it.
        self._save()
        if unreported is not None:
            self._report(unreported)

    def _check_finite(self, lesson: Lesson) -> None:
        # Looking at a GPU's numbers would make it wait. NaN persists, so a later look finds it.
        if lesson.values.is_cpu or self.progress.update % self.config.log_interval == 0:
            for name, value in lesson.scalars.items():
                if not math.isfinite(number := value.item()):
                    raise RunError(
                        f"the {name.replace('_', ' ')} is non-finite ({number}) at update "
                        f"{self.progress.update}, so these weights were not saved. Try a lower "
                        "--lr, --normalize-obs or --normalize-rewards."
                    )

    def _report(self, lesson: Lesson) -> None:
        row = self.progress.metrics() | self.scoreboard.metrics() | lesson.metrics(self.shard)
        row["action_shares"] = self.scoreboard.take_action_shares()
        if self.logbook:
            self.logbook.write(self.progress.frames, row)

    def _evaluate_if_due(self, asked_to_stop: Callable[[], bool]) -> None:
        if self.examiner is None or not self.examiner.is_due(self.progress.update):
            return
        with self.progress.paused(), self._saving_if_an_environment_fails():
            result = self.examiner.examine(self.progress.update, asked_to_stop)
        if result is not None:
            row = self.progress.state_dict() | result.to_plain()
            if self.logbook:
                self.logbook.add_evaluation(self.progress.frames, row, str(result))
            self._save(evaluated=row["mean"])
        self.stopwatch.restart()

    @contextmanager
    def _saving_if_an_environment_fails(self) -> Iterator[None]:
        try:
            yield
        except EnvFailure:
            self._save()
            raise

    def _save(self, evaluated: float | None = None) -> None:
        self.learner.agree_with_leader()
        games = self.collector.state_dict()  # Every rank has a part in this.
        if self.saver and self.logbook:
            training: dict[str, Any] = {
                "progress": self.progress.state_dict(),
                "collector": games,
                **self.learner.state_dict(),
                "scoreboard": self.scoreboard.state_dict(),
                "logs": self.logbook.state_dict(),
                "threads": torch.get_num_threads(),
                "ranks": self.shard.team.place.size,
                "evaluated_at": self.examiner.last_update if self.examiner else 0,
            }
            self.saver.save(training, evaluated if self.examiner else self.scoreboard.mean())
