"""The training loop: collect a rollout, update the weights, log, and save."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from a2c.algorithms.algorithm import Algorithm, UpdateMetrics
from a2c.archive.schedule import ImitationSchedule
from a2c.distributed.shard import Shard
from a2c.envs.errors import EnvFailure
from a2c.errors import RunError
from a2c.evaluation.evaluator import Evaluator
from a2c.evaluation.targets import TargetChecks
from a2c.metrics.episodes import EpisodeTracker, saved_mean_score
from a2c.metrics.logger import Logger
from a2c.metrics.timing import Progress, Timer
from a2c.rollouts.collector import Collector
from a2c.runs.checkpoint import Checkpoint, Checkpointer, reading
from a2c.runtime.recorder import Recorder
from a2c.runtime.terminal import counted

# An objective's own metrics may be NaN. If its loss is, so is the gradient's norm.
MUST_BE_FINITE = ("entropy", "value_loss", "policy_loss", "grad_norm")


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """One rank's part of a run. Call `start` or `resume`, and then `run`."""

    collector: Collector
    algorithm: Algorithm
    recorder: Recorder
    learning_rate: Callable[[int], float]  # As a function of the steps so far.
    progress: Progress
    episode_tracker: EpisodeTracker
    evaluator: Evaluator | None  # For --eval-interval and targets.
    closing_evaluator: Evaluator | None
    has_eval_env: bool  # Those play in an environment from Python, which a resume needs again.
    targets: TargetChecks
    logger: Logger
    log_interval: int
    checkpointer: Checkpointer | None  # Only rank 0 saves.
    save_interval: int
    shard: Shard
    timer: Timer

    def run(self, asked_to_stop: Callable[[], bool], before_rollout: Callable[[], None]) -> None:
        """Trains until a goal is met, the time is up, or `asked_to_stop` is true on any rank.

        It leaves the model with the weights that it saved last.
        """
        progress, unlogged = self.progress, None

        def should_stop() -> bool:
            return progress.out_of_time() or asked_to_stop()

        self._save()
        self._open_evaluator()
        progress.start_clock()
        self._check_target_if_due(should_stop)
        self._evaluate_if_due(should_stop)
        self.timer.restart()
        while not self.goal_met():
            self.recorder.before_update(progress.update, should_stop)
            self.timer.lap("other")
            with self._saving_if_an_environment_fails():
                before_rollout()
                collected = self.collector.collect(progress.update, stop=should_stop())
            if collected is None:
                break
            rollout, stats = collected
            metrics = unlogged = self.algorithm.update(rollout, self.learning_rate(progress.steps))
            self.timer.lap("learn")
            progress.count_update()
            self._check_finite(metrics)
            self.episode_tracker.add(stats)
            self.targets.note_scores()
            if progress.launch_updates == 1:
                self._undo_last_ending()
            self.logger.log_games(stats.games, progress.seconds)
            if progress.update == 1 or progress.update % self.log_interval == 0:
                self._log(metrics)
                unlogged = None
            self._check_target_if_due(should_stop)
            if progress.update % self.save_interval == 0 and not self.goal_met():
                self._save(self.score_for_best())
            self.timer.lap("other")
            self._evaluate_if_due(should_stop)
        # The save comes first. An unbroken run has no such closing row, so a resume must drop it.
        self._save()
        if unlogged is not None:
            self._log(unlogged)
        self._leave_model_as_agent()

    def goal_met(self) -> str | None:
        """Returns the flag of the goal that the run has reached, or None."""
        flag = self.targets.met()
        if flag:
            return flag
        is_over = self.progress.out_of_steps() and not self.targets.is_due()
        return "--num-frames" if is_over else None

    @property
    def evaluates_at_intervals(self) -> bool:
        """Whether evaluations choose best.pt, and not training's mean score."""
        return bool(self.evaluator and self.evaluator.interval)

    def start(self) -> None:
        """Starts the games and the logs of a new run."""
        self.collector.start()
        self.logger.open(None)

    def state_dict(self) -> dict[str, Any]:
        """Returns a checkpoint's `training` entry. Every rank must call it."""
        experience = self.collector.state_dict()
        replay = self.algorithm.replay_state()
        if replay is not None:
            experience["replay"] = replay
        state = {
            "progress": self.progress.state_dict(),
            "collector": experience,
            **self.algorithm.state_dict(),
            "scoreboard": self.episode_tracker.state_dict(),
            "logs": self.logger.state_dict(),
            "threads": torch.get_num_threads(),
            "ranks": self.shard.comm.rank_info.size,
            "evaluated_at": self.evaluator.last_update if self.evaluator else 0,
            "targets": self.targets.state_dict(),
            "has_eval_env": self.has_eval_env,
        }
        if isinstance(self.learning_rate, ImitationSchedule):
            state["schedule"] = self.learning_rate.state_dict()
        if self._snapshot:
            state["newest_weights"] = self.algorithm.model.copy_weights()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what is in memory, which is enough for `goal_met`. `resume` does the rest."""
        self.progress.load_state_dict(state["progress"])
        self.algorithm.load_state_dict(state)
        self.episode_tracker.load_state_dict(state["scoreboard"])
        self.targets.load_state_dict(state["targets"])
        if self.evaluator:
            self.evaluator.last_update = state["evaluated_at"]

    def resume(self, source: Checkpoint, should_stop: Callable[[], bool]) -> None:
        """Continues the games, the logs and best.pt of `source`, whose state has been loaded."""
        state = source.training or {}
        with reading(source.path):
            if "schedule" in state and isinstance(self.learning_rate, ImitationSchedule):
                self.learning_rate.load_state_dict(state["schedule"])
            if "newest_weights" in state:
                self.algorithm.model.load_state_dict(state["newest_weights"])
            self._continue_games_and_logs(state)
        with self.shard.comm.sharing_errors():
            if self.checkpointer and "newest_weights" in state and not self._snapshot:
                folder = self.checkpointer.folder  # Another schedule would save over the snapshot.
                folder.keep_copy(folder.latest, source.update)
            best = self.checkpointer.take_over_best() if self.checkpointer else None
        if self.shard.comm.any(best is not None):
            self._rescore(best, should_stop)

    def _continue_games_and_logs(self, state: dict[str, Any]) -> None:
        """Rebuilds the games in progress, winds the logs back, and tells the user what changes."""
        progress, comm = self.progress, self.shard.comm
        obstacle = self.collector.resume(state["collector"])
        replay = state["collector"].pop("replay", None)  # So that its memory is freed.
        self.logger.open(state["logs"], progress.steps)
        comm.log_progress(f"Resuming at update {progress.update}, after {progress.steps:,} steps.")
        if obstacle:
            self.episode_tracker.forget_running_episodes()
            comm.log_info(f"Starting fresh episodes, because {obstacle}.")
        else:
            self.algorithm.load_replay_state(replay)
        drift = "Rounding will differ from an unbroken run's, which had"
        if state["ranks"] != comm.rank_info.size:
            comm.log_info(f"{drift} {counted(state['ranks'], 'rank')}.")
        elif state["threads"] != torch.get_num_threads():
            comm.log_info(f"{drift} --num-threads {state['threads']}.")

    def _rescore(self, best: Checkpoint | None, should_stop: Callable[[], bool]) -> None:
        """Scores the old best.pt by this launch's measure. Only rank 0 has that file."""
        if self.evaluator and self.evaluates_at_intervals:
            result = self.evaluator.play_saved(best, should_stop)
            if result is None:
                return
            score: float | None = result.mean
        else:
            score = saved_mean_score((best.training or {})["scoreboard"]) if best else None
        if best and self.checkpointer:
            self.checkpointer.rescore_best(best, score)
            if score is not None:
                measure = "evaluation" if self.evaluates_at_intervals else "training's mean score"
                self.shard.comm.log_progress(f"By {measure}, best.pt has {score:.4g} to beat.")

    def _open_evaluator(self) -> None:
        """This comes before the first step, since making an environment may empty its own log."""
        obstacle = self.evaluator.open() if self.evaluator else None
        if self.evaluator is None or obstacle is None:
            return
        if self.evaluator.interval or self.evaluator is self.closing_evaluator:
            raise RunError(f"evaluations need environments of their own, and {obstacle}.")
        self.shard.comm.log_info(f"Training's games alone judge the target, because {obstacle}.")
        self.targets.do_without_checks()

    def _undo_last_ending(self) -> None:
        """The last launch's closing row and result hold until a resume has changed the weights."""
        self.logger.drop_closing_row()
        if self.checkpointer:
            self.checkpointer.remove_result()

    def _check_finite(self, metrics: UpdateMetrics) -> None:
        # Looking at a GPU's numbers would make it wait. NaN persists, so a later look finds it.
        if metrics.values.is_cpu or self.progress.update % self.log_interval == 0:
            means = metrics.means()
            for name in MUST_BE_FINITE:
                if not math.isfinite(means[name]):
                    config = self.algorithm.config
                    is_scaled = config.normalize_obs and config.normalize_rewards
                    cure = "" if is_scaled else ", with --normalize-obs and --normalize-rewards"
                    raise RunError(
                        f"the {name.replace('_', ' ')} is non-finite ({means[name]}) at update "
                        f"{self.progress.update}, so these weights were not saved. Try a lower "
                        f"--lr{cure}."
                    )

    def _log(self, metrics: UpdateMetrics) -> None:
        row = self.progress.metrics() | self.episode_tracker.metrics() | metrics.to_row(self.shard)
        row |= self.episode_tracker.take_action_shares()
        self.logger.log_row(self.progress.steps, row)

    def _check_target_if_due(self, should_stop: Callable[[], bool]) -> None:
        if self.targets.is_due():
            with self.progress.paused(), self._saving_if_an_environment_fails(), self._as_agent():
                self.targets.check(should_stop)
            self.timer.restart()

    def _evaluate_if_due(self, should_stop: Callable[[], bool]) -> None:
        if self.evaluator is None or not self.evaluator.is_due(self.progress.update):
            return
        with self.progress.paused(), self._saving_if_an_environment_fails(), self._as_agent():
            result = self.evaluator.evaluate(self.progress.update, should_stop)
        if result is not None:
            row = self.progress.state_dict() | result.to_plain()
            with self._as_agent():  # A callback may save the agent that got this score.
                self.logger.log_evaluation(self.progress.steps, row, str(result))
            self._save(row["mean"])
        self.timer.restart()

    @contextmanager
    def _saving_if_an_environment_fails(self) -> Iterator[None]:
        try:
            yield
        except EnvFailure:
            self._save()
            self._leave_model_as_agent()
            raise

    @property
    def _snapshot(self) -> dict[str, torch.Tensor] | None:
        schedule = self.learning_rate
        return schedule.snapshot if isinstance(schedule, ImitationSchedule) else None

    def _as_agent(self) -> AbstractContextManager[None]:
        """Puts any snapshot in place of the newest weights, for an evaluation or a save."""
        model = self.algorithm.model
        return model.with_weights(self._snapshot) if self._snapshot else nullcontext()

    def _leave_model_as_agent(self) -> None:
        if self._snapshot:
            self.algorithm.model.load_state_dict(self._snapshot)

    def score_for_best(self) -> float | None:
        """Returns the score by which the present weights compete for best.pt, if one is known."""
        return None if self.evaluates_at_intervals else self.episode_tracker.mean()

    def _save(self, score: float | None = None) -> None:
        """Only a save on the schedule has a `score`, so no stop changes which is the best."""
        self.algorithm.sync_with_main_rank()
        state = self.state_dict()
        if self.checkpointer:
            with self._as_agent():
                self.checkpointer.save(state, score)
