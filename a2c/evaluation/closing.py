"""The closing evaluation, which chooses a finished run's agent by playing, and scores it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isfinite, sqrt
from statistics import fmean, pvariance
from typing import Any

from a2c.envs.errors import EnvInterrupted
from a2c.errors import RunError
from a2c.evaluation.evaluator import CHOOSING_GAMES, REPORTED_GAMES, Evaluator, Play, first_line
from a2c.evaluation.games import DEFAULT_CAP, Evaluation, Score
from a2c.metrics.episodes import EpisodeTracker, format_score
from a2c.runs import checkpoint
from a2c.runs.checkpoint import Checkpoint, reading, without_replay
from a2c.runs.folder import RunFolder
from a2c.runs.result import remove_result, write_result
from a2c.runtime.terminal import counted, log_info, log_progress
from a2c.settings.resolve import evaluation_config
from a2c.settings.values import flag_of

# An agent is far below its training games if it is behind by this share of their mean, and by
# this many standard errors.
FAR_SHARE, FAR_ERRORS = 0.25, 3


@dataclass(frozen=True)
class Ending:
    """What came of a closing evaluation."""

    agent: Checkpoint | None  # None if there was none, which leaves the last weights as the agent.
    summary: str  # A sentence for the run's last line.
    was_stopped: bool = False


@dataclass(frozen=True, kw_only=True)
class Closing:
    """The end of a run that has reached its goal, and has saved its last weights."""

    evaluator: Evaluator | None
    folder: RunFolder
    tracker: EpisodeTracker
    last: Checkpoint | None  # Only rank 0 has it.
    met_target: bool  # Then the last weights are the agent, since no others were checked.

    def run(self, should_stop: Callable[[], bool]) -> Ending:
        """Writes agent.pt and result.json, and gives every rank's model the agent's weights.

        If the games are skipped, stopped or fail, the model keeps the last weights.
        """
        evaluator = self.evaluator
        if evaluator is None:
            return self._skipped("--eval-episodes is 0")
        if evaluator.comm.any(should_stop()):
            ending = None
        else:
            ending = evaluator.run(self._play_safely, should_stop)
        if ending is None:
            why = "the closing evaluation was stopped. A resume makes it"
            return replace(self._skipped(why), was_stopped=True)
        if ending.agent:
            evaluator.policy.take_weights(ending.agent)
        return ending

    def _play_safely(self, play: Play) -> Ending | None:
        """The run is whole and saved, so no fault in these games may fail it."""
        evaluator, last = self.evaluator, self.last
        assert evaluator is not None and last is not None
        if self.tracker.games_played < evaluator.episodes:
            return self._too_short(evaluator.episodes)
        if evaluator.vec_config.spaces.wrapper_roles and not last.wrapper_state.layers:
            return self._skipped("the last save holds no state for this environment's wrappers")
        config = evaluator.policy.config
        for name in ("env_kwargs", "env_wrapper", "max_episode_length"):
            if getattr(config, name) != last.setting(name):
                return self._skipped(f"the run was trained with another {flag_of(name)}")
        try:
            return self._play(evaluator, play, last)
        except EnvInterrupted:
            return None
        except Exception as error:  # The user's own network runs here too.
            log_info(f"Warning: the closing evaluation failed: {error}")
            return self._skipped(f"the closing evaluation failed: {first_line(error)}")
        finally:
            evaluator.policy.take_weights(last)

    def _play(self, evaluator: Evaluator, play: Play, last: Checkpoint) -> Ending:
        episodes, candidates = evaluator.episodes, self._candidates(evaluator, last)
        games = episodes * (len(candidates) + 1) if candidates[1:] else episodes
        if self.tracker.games_played < games:
            return self._too_short(games)

        def score(saved: Checkpoint, first_game: int) -> Evaluation:
            with reading(saved.path):
                evaluator.policy.take_weights(saved)
            played = play(episodes, first_game)
            if not isfinite(played.mean):
                raise RunError("a game's score is not finite.")
            return played

        agent = last
        if candidates[1:]:
            means = [score(each, CHOOSING_GAMES).mean for each in candidates]
            agent = candidates[means.index(max(means))]  # The last weights win a tie.
            scored = (
                f"{each.path.name} (update {each.update}) {format_score(mean, 2)}"
                for each, mean in zip(candidates, means, strict=True)
            )
            log_progress(f"Mean scores in {counted(episodes, 'game')} each: {', '.join(scored)}.")
        evaluation = score(agent, REPORTED_GAMES)
        result = self._save(evaluator, agent, last, evaluation)
        if self._is_far_below_training(evaluation):
            log_info(
                f"Warning: the agent scores {format_score(evaluation.mean, 2)}, far below the "
                f"{format_score(self.tracker.mean(), 2)} of the last training games. "
                + _likely_cause(evaluator, evaluation)
            )
        return Ending(agent, f"{describe(self.folder, result)}: {evaluation}")

    def _candidates(self, evaluator: Evaluator, last: Checkpoint) -> list[Checkpoint]:
        """Returns the last weights, the best, and the agent from before any resume."""
        # Where a success ends a game that pays at every step, a better agent can score less.
        if self.met_target or evaluator.vec_config.spaces.bootstraps == "all":
            return [last]
        best, agent = map(checkpoint.read_if_intact, (self.folder.best, self.folder.agent))
        if best and (best.training or {}).get("best_score") is None:
            best = None  # It is only the newest save, which may be that of a stop.
        found = {last.update: last}
        for saved in (best, agent):
            if saved and saved.training and saved.update:  # Update 0 has learnt nothing.
                if not saved.wrapper_state.layers:  # The wrappers may have come with a resume.
                    saved = replace(saved, wrapper_state=last.wrapper_state)
                found.setdefault(saved.update, saved)
        return list(found.values())

    def _save(
        self, evaluator: Evaluator, agent: Checkpoint, last: Checkpoint, evaluation: Evaluation
    ) -> dict[str, Any]:
        folder, config = self.folder, evaluator.policy.config
        earlier = checkpoint.read_if_intact(folder.agent) if self.met_target else None
        if earlier and earlier.update != agent.update:
            folder.keep_copy(folder.agent, earlier.update)  # It was not played, and may be better.
        remove_result(folder)
        training = without_replay(agent.training or {})
        checkpoint.write(folder.agent, replace(agent.contents, config=config, training=training))
        played_in = evaluation_config(config, evaluator.policy.eval_env)
        result = Score(evaluation, played_in).to_plain() | {
            "deterministic": evaluator.deterministic,
            "checkpoint": folder.agent.relative_to(folder.path).as_posix(),
            "frames": agent.frames,
            "run_frames": last.frames,
        }
        write_result(folder, result)
        return result

    def _is_far_below_training(self, evaluation: Evaluation) -> bool:
        trained, played = self.tracker.scores(), [game.score for game in evaluation.games]
        # A few games that all score the same do not show that scores never vary.
        variance = max(pvariance(trained), pvariance(played))
        error = sqrt(variance / len(trained) + variance / len(played))
        gap = fmean(trained) - evaluation.mean
        return gap > max(FAR_SHARE * abs(fmean(trained)), FAR_ERRORS * error)

    def _too_short(self, games: int) -> Ending:
        return self._skipped(f"a closing evaluation would play more games ({games}) than the run")

    def _skipped(self, why: str) -> Ending:
        if not (scores := self.tracker.scores()):
            return Ending(None, f"Saved {self.folder.latest}")
        return Ending(
            None,
            f"The mean score of {format_score(fmean(scores), 2)} rests on the last "
            f"{counted(len(scores), 'training game')}, because {why}. Saved {self.folder.latest}",
        )


def describe(folder: RunFolder, result: dict[str, Any]) -> str:
    """Returns words that say where a run's agent is."""
    return f"The agent is {folder.agent}, from step {result['frames']:,}"


def _likely_cause(evaluator: Evaluator, evaluation: Evaluation) -> str:
    if not evaluator.policy.config.max_episode_length and any(
        game.truncated and game.length == DEFAULT_CAP for game in evaluation.games
    ):
        return (
            f"Its games were cut off at {DEFAULT_CAP:,} steps, and training's were not. "
            "--max-episode-length sets one limit for both."
        )
    if evaluator.policy.eval_env or evaluator.policy.config.eval_env_kwargs:
        return "It was evaluated in another environment, to which its skill may not carry over."
    if evaluator.deterministic:
        return (
            "It took only its likeliest actions, and it was trained to sample them. Score it with "
            "`eval`, which samples."
        )
    return "Most likely the policy got worse in its last updates, which a lower --lr makes rarer."
