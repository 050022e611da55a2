"""Writes latest.pt, keeps the one before it, and writes best.pt when the score has improved."""

import math
from dataclasses import replace
from typing import Any

from torch import nn

from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.wrapper_state.saved import WrapperState
from a2c.errors import RunError, UsageError
from a2c.runs import checkpoint
from a2c.runs.atomic import duplicate, writing
from a2c.runs.checkpoint import Checkpoint, Contents, reading, without_replay
from a2c.runs.folder import RunFolder, copy_log
from a2c.runs.result import remove_result
from a2c.runs.torch_file import non_finite_tensors
from a2c.runtime.terminal import log_info
from a2c.settings.config import Config

MAX_WEIGHT = 1e9  # A larger weight is still finite, but the next update's loss is not.


def measure_of(config: Config, *, has_eval_env: bool = False) -> dict[str, Any]:
    """Describes the score that chooses best.pt. Scores compare only if their measures are equal."""
    measure: dict[str, Any] = {"max_episode_length": config.max_episode_length}
    if config.eval_interval is None:
        return measure | {"score_window": config.score_window}
    measure["eval_episodes"] = config.eval_episodes
    if config.eval_deterministic:
        measure["eval_deterministic"] = True
    if config.eval_env_kwargs:
        measure["eval_env_kwargs"] = dict(config.eval_env_kwargs)
    if has_eval_env:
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
        self._folder = folder
        self._config = config
        self._spaces = spaces
        self._model = model
        self._wrapper_state = wrapper_state
        self._measure = measure
        self._best_score: float | None = None
        self._last_training: dict[str, Any] = {}  # The last save's, without the replay buffer.
        # The tensors that were non-finite by design, such as an attention mask, at the first save.
        self._non_finite: set[str] | None = None

    def save(self, training: dict[str, Any], score: float | None) -> None:
        """Writes a checkpoint with the trainer's state `training`. `score` may make it the best.

        Until a save has a score, best.pt is the newest save.
        """
        folder = self._folder
        is_first = self._non_finite is None
        contents = self._contents(training)
        self._check_not_diverged(contents)
        was_deleted = folder.follow()
        if was_deleted:
            log_info(f"The run folder was deleted, with its logs. Saving in {folder.path} now.")
            folder.write_config(self._config)
            self._best_score = None
        is_best = self._beats_best(score)
        if is_best:
            self._best_score = score
        training = training | self._best_entries()
        self._last_training = without_replay(training)
        try:
            if is_first:
                self.last_saved()  # This proves that the file will load.
            if is_best:
                checkpoint.write(folder.best, replace(contents, training=self._last_training))
            if folder.latest.exists():
                duplicate(folder.latest, folder.previous)
            checkpoint.write(folder.latest, replace(contents, training=training))
        except UsageError as error:
            raise RunError(f"the checkpoint would not load, so it was not saved: {error}") from None

    def last_saved(self) -> Checkpoint:
        """Returns latest.pt without its replay buffer. Call it before the run trains further."""
        content = checkpoint.encode(self._contents(self._last_training))
        return checkpoint.decode(content, self._folder.latest)

    def remove_result(self) -> None:
        """Removes result.json, whose agent was chosen without the weights that are to come."""
        remove_result(self._folder)

    def take_over_best(self) -> Checkpoint | None:
        """Makes the folder's best.pt the save to beat, for a run that continues there.

        If its score has another measure than this launch's, it is returned, and nothing replaces
        it until `rescore_best` has been called.
        """
        best = checkpoint.read_if_intact(self._folder.best)
        if best is None:
            self._folder.set_aside(self._folder.best)
            return None
        with reading(best.path):
            training = best.training or {}
            is_comparable = training["best_measure"] == self._measure
            self._best_score = training["best_score"] if is_comparable else math.inf
        return None if is_comparable else best

    def rescore_best(self, best: Checkpoint, score: float | None) -> None:
        """Records the score that best.pt has by this launch's measure."""
        if self._config.eval_interval is None:
            # The score then comes from its training games, which may have had other rules.
            old_measure = measure_of(replace(best.contents.config, eval_interval=None))
            if old_measure != self._measure:
                self._folder.keep_copy(best.path, best.update)
        self._write_best(best, score)

    def offer_as_best(self, last: Checkpoint, score: float | None) -> None:
        """Makes a finished run's last save best.pt, if its `score` beats that file's.

        Call it after the closing evaluation, in which the earlier best.pt is to play too.
        """
        if score is None:
            return
        has_other_measure = self.take_over_best() is not None
        if not has_other_measure and self._beats_best(score):
            self._write_best(last, score)

    def _beats_best(self, score: float | None) -> bool:
        return self._best_score is None or (score is not None and score > self._best_score)

    def _write_best(self, best: Checkpoint, score: float | None) -> None:
        self._best_score = score
        training = without_replay(best.training or {}) | self._best_entries()
        checkpoint.write(self._folder.best, replace(best.contents, training=training))

    def _best_entries(self) -> dict[str, Any]:
        return {"best_score": self._best_score, "best_measure": self._measure}

    def _contents(self, training: dict[str, Any]) -> Contents:
        weights = self._model.state_dict()
        return Contents(self._config, self._spaces, weights, self._wrapper_state, training)

    def _check_not_diverged(self, contents: Contents) -> None:
        state = {"model": contents.model, "training": contents.training}
        non_finite = set(non_finite_tensors(state))
        if self._non_finite is None:
            self._non_finite = non_finite
        newly_non_finite = non_finite - self._non_finite
        if newly_non_finite:
            raise RunError(
                f"{min(newly_non_finite)} is non-finite, so it was not saved over the last good "
                "one. Try a lower --lr."
            )
        trained = (weights for weights in self._model.parameters() if weights.requires_grad)
        if any(weights.numel() and weights.abs().max() > MAX_WEIGHT for weights in trained):
            raise RunError("the weights have diverged, so they were not saved. Try a lower --lr.")


def adopt_checkpoint(source: Checkpoint, folder: RunFolder, config: Config) -> None:
    """Makes `source` the folder's latest.pt, so that a kill from here on loses nothing.

    A run that goes on in a new folder takes along its logs, and the candidates for its agent.
    """
    if source.path.resolve() == folder.latest.resolve():
        return
    folder.set_aside(folder.latest)
    origin = RunFolder.holding(source.path)
    is_branch = origin is None or origin.path.resolve() != folder.path.resolve()
    previous = checkpoint.read_if_intact(folder.previous)
    if previous and previous.update > source.update:
        folder.keep_copy(folder.previous, previous.update)
    # In its own folder it keeps its settings, in case this launch's turn out not to work.
    settings = config if is_branch else Config(**source.settings)
    with writing(folder.latest):
        folder.latest.parent.mkdir(exist_ok=True)
    if is_branch and origin:
        for old, new in ((origin.best, folder.best), (origin.agent, folder.agent)):
            saved = checkpoint.read_if_intact(old)
            if saved and saved.update <= source.update and not new.exists():
                duplicate(old.resolve(), new)
    checkpoint.write(folder.latest, replace(source.contents, config=settings))
    if is_branch:
        for old, new in zip(origin.logs if origin else (), folder.logs, strict=False):
            if old.exists():
                copy_log(old, new)
        folder.write_config(config)
