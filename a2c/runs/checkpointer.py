"""Writes latest.pt, keeps the one before it, and writes best.pt when the score has improved."""

import math
from dataclasses import replace
from typing import Any

from torch import nn

from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.wrapper_state.saved import WrapperState
from a2c.errors import RunError, UsageError
from a2c.runs import checkpoint
from a2c.runs.atomic import duplicate
from a2c.runs.checkpoint import Checkpoint, reading, without_replay
from a2c.runs.folder import RunFolder
from a2c.runs.result import remove_result
from a2c.runs.torch_file import non_finite_tensors
from a2c.runtime.terminal import log_info
from a2c.settings.config import Config

LARGEST_WEIGHT = 1e9


def measure_of(config: Config, *, has_eval_env: bool = False) -> dict[str, Any]:
    """Describes the score that chooses best.pt. Scores compare only if their measures are equal."""
    games = "score_window" if config.eval_interval is None else "eval_episodes"
    measure = {name: getattr(config, name) for name in (games, "max_episode_length")}
    if config.eval_interval and config.eval_deterministic:
        measure["eval_deterministic"] = True
    if config.eval_interval and config.eval_env_kwargs:
        measure["eval_env_kwargs"] = dict(config.eval_env_kwargs)
    if config.eval_interval and has_eval_env:
        measure["eval_env"] = True
    return measure


class Checkpointer:
    """Saves `model` into `folder`, with the settings and the spaces that rebuild it."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        spaces: EnvSpaces,
        model: nn.Module,
        wrapper_state: WrapperState,
        measure: dict[str, Any],
    ) -> None:
        self._folder, self._config, self._spaces, self._model = folder, config, spaces, model
        self._wrapper_state, self._measure = wrapper_state, measure
        self._best_score: float | None = None
        self._last_training: dict[str, Any] = {}
        # The tensors that were non-finite by design, such as an attention mask, at the first save.
        self._non_finite: set[str] | None = None

    def take_over_best(self) -> Checkpoint | None:
        """Makes the folder's best.pt the one to beat, for a run that continues there.

        If its score is of another measure than this launch's, it is returned for `rescore_best`.
        Until then, nothing replaces it.
        """
        if (best := checkpoint.read_if_intact(self._folder.best)) is None:
            self._folder.set_aside(self._folder.best)
            return None
        with reading(best.path):
            training = best.training or {}
            is_comparable = training["best_measure"] == self._measure
            self._best_score = training["best_score"] if is_comparable else math.inf
        return None if is_comparable else best

    def rescore_best(self, best: Checkpoint, score: float | None) -> None:
        """Records the score that best.pt has by this launch's measure."""
        trained_under = measure_of(replace(Config(**best.settings), eval_interval=None))
        if self._config.eval_interval is None and trained_under != self._measure:
            self._folder.keep_copy(best.path, best.update)  # Its old games say too little.
        self._write_best(best, score)

    def _write_best(self, best: Checkpoint, score: float | None) -> None:
        self._best_score = score
        training = without_replay(best.training or {}) | self._best_entries()
        settings = Config(**best.settings)
        checkpoint.write(
            self._folder.best, settings, best.spaces, best.model, best.wrapper_state, training
        )

    def save(self, training: dict[str, Any], score: float | None) -> None:
        """Writes a checkpoint with the trainer's state `training`. `score` may make it the best.

        Until a save has a score, best.pt is the newest.
        """
        folder, weights, is_first = self._folder, self._model.state_dict(), self._non_finite is None
        self._check_not_diverged({"model": dict(weights), "training": training})
        if folder.follow():
            log_info(f"The run folder was deleted, with its logs. Saving in {folder.path} now.")
            folder.write_config(self._config)
            self._best_score = None
        is_best = self._best_score is None or (score is not None and score > self._best_score)
        if is_best:
            self._best_score = score
        training = training | self._best_entries()
        agent = self._config, self._spaces, weights, self._wrapper_state
        self._last_training = without_replay(training)
        try:
            if is_first:
                content = checkpoint.encode(*agent, without_replay(training))
                checkpoint.decode(content, folder.latest)
            if is_best:
                checkpoint.write(folder.best, *agent, without_replay(training))
            if folder.latest.exists():
                duplicate(folder.latest, folder.previous)
            checkpoint.write(folder.latest, *agent, training)
        except UsageError as error:
            raise RunError(f"the checkpoint would not load, so it was not saved: {error}") from None

    def last_saved(self) -> Checkpoint:
        """Returns latest.pt without its replay buffer. Call it before the run trains further."""
        agent = self._config, self._spaces, self._model.state_dict(), self._wrapper_state
        content = checkpoint.encode(*agent, self._last_training)
        return checkpoint.decode(content, self._folder.latest)

    def remove_result(self) -> None:
        """Removes result.json, whose agent was chosen without the weights that are to come."""
        remove_result(self._folder)

    def offer_as_best(self, last: Checkpoint, score: float | None) -> None:
        """Makes a finished run's last save best.pt, if its `score` beats that file's.

        That waits for the closing evaluation, in which the earlier best is to play too.
        """
        if score is None or self.take_over_best():
            return
        if self._best_score is None or score > self._best_score:
            self._write_best(last, score)

    def _best_entries(self) -> dict[str, Any]:
        return {"best_score": self._best_score, "best_measure": self._measure}

    def _check_not_diverged(self, state: dict[str, Any]) -> None:
        non_finite = set(non_finite_tensors(state))
        if self._non_finite is None:
            self._non_finite = non_finite
        if spoilt := sorted(non_finite - self._non_finite):
            raise RunError(
                f"{spoilt[0]} is non-finite, so it was not saved over the last good one. Try a "
                "lower --lr."
            )
        # Such weights are still finite, and the next update's loss is not.
        trained = (weights for weights in self._model.parameters() if weights.requires_grad)
        if any(weights.numel() and weights.abs().max() > LARGEST_WEIGHT for weights in trained):
            raise RunError("the weights have diverged, so they were not saved. Try a lower --lr.")
