"""Plays the policy in the environments, and fills the rollout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from a2c.errors import RunError
from a2c.journal import LONGEST_REPLAY, Journal
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.normalisers import RewardNormaliser
from a2c.record import Record, finished_game
from a2c.rollout import Rollout
from a2c.seeds import Stream, seed_of
from a2c.settings.config import Config
from a2c.stacking import push_frames
from a2c.stopwatch import Stopwatch
from envs.errors import EnvFailure
from envs.interface import Interface
from envs.vector.protocol import VectorEnv
from envs.vector.step import Step


class Collector:
    """Its state changes only when a rollout is complete, so it can be saved after a fault."""

    def __init__(
        self,
        config: Config,
        interface: Interface,
        envs: VectorEnv,
        model: ActorCritic,
        stopwatch: Stopwatch,
        *,
        with_finals: bool = False,
    ) -> None:
        self._config, self._interface = config, interface
        self._envs, self._model, self._stopwatch = envs, model, stopwatch
        self._core_state = model.initial_state(config.num_processes)
        self._device = device = self._core_state.device
        self._generator = torch.Generator(device)
        self._journal = Journal(config.num_processes, interface.actions)
        self._rollout = Rollout.allocate(config, interface, model, with_finals=with_finals)
        # Cut once: with a small network, indexing a tensor costs as much as a layer.
        self._stacks = self._rollout.observations.unbind()
        self._starts = self._rollout.starts.unbind()
        masks = self._rollout.action_masks
        self._masks = [None] * len(self._starts) if masks is None else masks.unbind()
        self._reward_normaliser = None
        if config.normalize_rewards:
            self._reward_normaliser = RewardNormaliser(config.num_processes, config.gamma)
            self._reward_normaliser.to(device)

    @torch.no_grad()
    def start(self, first_game: int = 0) -> None:
        """Opens a new game in every environment."""
        step = self._envs.start(self._journal.start_afresh(first_game))
        self._check_finite(step.frames, "observation")
        frames, normaliser = self._model.encode(self._upload(step.frames)), self._model.normaliser
        if normaliser is not None and not normaliser.count:
            normaliser.update(frames)
        self._observe(self._config.num_steps, frames, np.ones_like(step.terminated), step)
        self._journal.mark(step)

    @torch.inference_mode()
    def collect(self, update: int) -> tuple[Rollout, Record]:
        rollout, model = self._rollout, self._model
        shape = rollout.rewards.shape
        record = Record(
            np.empty(rollout.actions.shape, self._interface.actions.dtype),
            np.empty(shape),
            np.empty(shape, bool),
            np.empty(shape, bool),
            games=[],
        )
        for array in rollout.carried().values():
            array[0] = array[-1]
        state = rollout.first_state.copy_(self._core_state)
        rollout.cut_off_values.zero_()
        self._generator.manual_seed(seed_of(self._config.seed, Stream.ACTIONS, update))
        noise = model.actor.noise(shape, self._generator).unbind()
        raw_frames = []

        for t in range(shape[0]):
            distribution, state = model.act(self._stacks[t], state, self._starts[t], self._masks[t])
            actions = distribution.exploring(self._config.epsilon).sample(noise[t])
            record.actions[t] = actions.cpu().numpy()
            step = self._play(t, record)
            if np.count_nonzero(record.ended[t]):
                self._note_endings(t, step, record, state)
            if rollout.void is not None:
                rollout.void[t] = self._upload(step.void)
            frames = model.encode(self._upload(step.frames))
            self._observe(t + 1, frames, record.ended[t] | step.void, step)
            if model.normaliser is not None:
                raw_frames.append(frames.clone())

        last = model(rollout.observations[-1:], state, rollout.starts[-1:])
        rollout.last_value.copy_(last.values[0])
        rollout.actions.copy_(torch.from_numpy(record.actions))
        rollout.rewards.copy_(torch.from_numpy(record.rewards))
        if self._reward_normaliser is not None:
            rollout.rewards.copy_(self._reward_normaliser(rollout.rewards, rollout.starts[1:]))
        if model.normaliser is not None:
            model.normaliser.update(torch.cat(raw_frames))
        self._core_state = state
        self._journal.add(record)
        self._journal.mark(step)
        self._stopwatch.lap("act")
        return rollout, record

    def state_dict(self) -> dict[str, Any]:
        state = {
            "carried": {name: array[-1].clone() for name, array in self._rollout.carried().items()},
            "core_state": self._core_state,
            "journal": self._journal.state_dict(),
        }
        if self._reward_normaliser is not None:
            state["return_moments"] = self._reward_normaliser.moments.state_dict()
            state["return_sums"] = self._reward_normaliser.sums
        return state

    def resume(self, state: dict[str, Any]) -> str | None:
        """Continues the saved games. If it has to start fresh ones instead, returns why."""
        if self._reward_normaliser is not None:
            self._reward_normaliser.moments.load_state_dict(state["return_moments"])
        if obstacle := self._replay(state["journal"]):
            self.start(first_game=max(state["journal"]["games"]) + 1)
            return obstacle
        for name, array in self._rollout.carried().items():
            array[-1] = state["carried"][name]
        self._core_state = state["core_state"].to(self._device)
        if self._reward_normaliser is not None:
            self._reward_normaliser.sums.copy_(state["return_sums"])
        return None

    def _replay(self, saved: dict[str, Any]) -> str | None:
        if len(saved["games"]) != self._config.num_processes:
            return "--num-processes changed"
        self._journal.load_state_dict(saved)
        if (positions := self._journal.positions()) is None:
            return f"a game is over {LONGEST_REPLAY:,} steps long, too long to replay"
        self._journal.mark(self._envs.start(positions))
        if self._journal.fingerprint() != saved["fingerprint"]:
            name = self._config.env_name + ", with its wrappers," * bool(self._config.env_wrapper)
            return f"{name} does not repeat itself from the same seed and actions"
        return None

    def _play(self, t: int, record: Record) -> Step:
        actions = record.actions[t]
        if actions.dtype.kind == "f" and not np.isfinite(actions).all():
            raise RunError("the policy chose a non-finite action. Try a lower --lr.")
        self._stopwatch.lap("act")
        step = self._envs.step(actions)
        self._stopwatch.lap_environments(step.busy_seconds)
        self._check_finite(step.rewards, "reward", step)
        self._check_finite(step.frames, "observation", step)
        record.rewards[t] = np.sign(step.rewards) if self._config.clip_rewards else step.rewards
        record.ended[t] = step.terminated | step.truncated
        record.game_over[t] = step.game_over
        return step

    def _observe(self, t: int, frames: Tensor, starts: np.ndarray, step: Step) -> None:
        starts_on_device = self._starts[t].copy_(torch.from_numpy(starts))
        frames = self._model.normalise(frames)
        push_frames(self._stacks[t - 1], frames, starts_on_device, out=self._stacks[t])
        if (masks := self._masks[t]) is not None:
            masks.copy_(torch.from_numpy(step.action_masks))

    def _note_endings(self, t: int, step: Step, record: Record, state: Tensor) -> None:
        rollout = self._rollout
        self._check_finite(step.final_frames, "final observation", step)
        for env in step.game_over.nonzero()[0].tolist():
            record.games.append(finished_game(step, env, self._interface.game_stats))
        if rollout.final_observations is not None:
            rows, finals = self._final_observations(t, step, record.ended[t])
            rollout.final_observations[t, rows] = finals
        # A time limit is no terminal state: the return goes on with the critic's estimate.
        if np.count_nonzero(cut_off := step.truncated & ~step.terminated):
            rows, finals = self._final_observations(t, step, cut_off)
            same_episode = torch.zeros_like(rows, dtype=torch.bool)[None]
            output = self._model(finals[None], state[rows], same_episode)
            rollout.cut_off_values[t, rows] = output.values[0]

    def _final_observations(self, t: int, step: Step, wanted: np.ndarray) -> tuple[Tensor, Tensor]:
        """The rows where `wanted`, and the stacks on which their episodes ended."""
        rows = self._upload(np.flatnonzero(wanted))
        before, same_episode = self._rollout.observations[t, rows], torch.zeros_like(rows).bool()
        frames = self._model.prepare(self._upload(step.final_frames[wanted]))
        return rows, push_frames(before, frames, same_episode, out=torch.empty_like(before))

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _check_finite(self, array: np.ndarray, what: str, step: Step | None = None) -> None:
        if array.dtype.kind == "f" and np.count_nonzero(finite := np.isfinite(array)) < array.size:
            env = int(np.argwhere(~finite)[0, 0])
            when = f"at step {step.lengths[env]} of its game" if step else "from its reset"
            cause = f"gave a non-finite {what} ({array[~finite][0]}) {when}."
            raise EnvFailure.of(self._config.env_name, [env], cause)
