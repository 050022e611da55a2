"""The device's half of collecting a rollout: stacking observations, and sampling actions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from a2c.distributed.shard import Shard
from a2c.envs.env_spaces import EnvSpaces
from a2c.envs.vector.interface import VecStep, halves
from a2c.networks.actor_critic import ActorCritic
from a2c.networks.heads import GaussianHead, SquashedHead
from a2c.networks.normalizers import RewardCenterer, RewardNormalizer
from a2c.rollouts.buffer import RawSteps, Rollout
from a2c.runtime.devices import on_device, upload, uploader
from a2c.runtime.recorder import Recorder
from a2c.runtime.seeding import RandomStreams, Stream
from a2c.settings.config import Config

# A step's weight in the normalizers falls with this power of the actions' scale since then. Its
# variance can fall with the square, so the power must be higher for old steps to fade.
FORGETTING_POWER = 4
# With the mean actor-critic's real numbers, the rewards' statistics also weigh only about this
# share of all steps, and favour the newest. The wild steps of a run's start would otherwise set
# them for good. If the observations' did too, one fall would rescale every input.
RECENT_SHARE = 1 / 8
# A Q critic starts at 0, and its values may lie this far below that. So where every step has a
# cost, what it has not tried yet looks best, and the agent explores.
Q_OPTIMISM = 5.0
# In a rollout of more steps than this, what happens only once takes too little time to record.
SHORT_ROLLOUT = 32


def push_onto_stacks(stacks: Tensor, newest: Tensor, starts: Tensor, out: Tensor) -> Tensor:
    """Drops the oldest observation of each stack, appends the newest, and returns `out`.

    `stacks` and `out` are [N, ..., num_stack * C], oldest first, and `newest` is [N, ..., C]. Where
    `starts` [N] is true an episode begins, so only zeros come before the newest observation.
    """
    channels = newest.shape[-1]
    if channels == stacks.shape[-1]:
        return out.copy_(newest)
    # Shifting each whole stack by one observation's channels is one contiguous pass. The only
    # elements that it gets wrong are the newest observation's, which are written next.
    keep = (~starts[:, None]).to(stacks.dtype)
    torch.mul(stacks.flatten(1)[:, channels:], keep, out=out.flatten(1)[:, :-channels])
    out[..., -channels:] = newest
    return out


class Outputs(NamedTuple):
    """The rows that one call of `Actor.act` fills in. It leaves out the work for any None."""

    stacks: Tensor | None
    raw_observations: Tensor | None
    actions: Tensor | None
    log_probs: Tensor | None
    values: Tensor | None


class _Rows(NamedTuple):
    """The rows of one step that the host reads and writes."""

    actions: Tensor
    write_newest: Callable[[Any], None]
    write_starts: Callable[[Any], None]
    write_masks: Callable[[Any], None] | None


@dataclass(frozen=True, eq=False)
class Part:
    """The environments that act together: all of them or, with --overlap, one half."""

    rows: slice
    rollout: Rollout
    newest: Tensor  # [n, ...] The latest observations.
    core_state: Tensor  # [n, S] The LSTM's.


class Actor:
    """Fills `rollout` in place, between `begin_rollout` and `end_rollout`.

    Each step of a part is `sample_actions` and then `observe`. Neither waits for the device.
    """

    def __init__(
        self,
        config: Config,
        spaces: EnvSpaces,
        model: ActorCritic,
        rollout: Rollout,
        raw: RawSteps | None,
        shard: Shard,
        streams: RandomStreams,
    ) -> None:
        self.rollout, self.model, self._shard, self._streams = rollout, model, shard, streams
        self._num_steps, self._epsilon = config.num_steps, config.epsilon
        self._bootstraps = spaces.bootstraps
        if raw is None and model.normalizer is not None:
            raw = RawSteps.allocate(rollout, spaces, model)
        self._raw = raw
        self._reward_normalizer = None
        if config.normalize_rewards:
            scaler = RewardNormalizer(shard, config.gamma, is_robust=config.normalizer == "robust")
            self._reward_normalizer = scaler.to(model.device)
        self._centerer = None
        # V-trace is left out, since its buffer would hold values shifted by older constants.
        has_q = bool(config.replay_ratio) and model.q_critic is not None
        is_shared = not model.encoder.has_towers and not config.replay_ratio
        if config.normalize_rewards and config.normalizer == "robust" and (has_q or is_shared):
            optimism = Q_OPTIMISM if has_q else 0.0
            self._centerer = RewardCenterer(shard, config.gamma, optimism).to(model.device)
        self._least_log_scale = torch.zeros((), device=model.device)
        if isinstance(model.actor, GaussianHead):
            self._least_log_scale += model.actor.learnt_log_scale().detach().mean()
        self._terminated = torch.zeros_like(rollout.starts[1:])  # For the centerer.
        self._generator = streams.generator(Stream.ACTIONS)
        self._core_state = model.initial_state(shard.size)
        newest = np.zeros((shard.size, *spaces.observations.shape), spaces.observations.dtype)
        self._newest = on_device(newest, model.device)
        self._noise = on_device(self._draw_noise(), model.device)  # [T, N, ...]
        self._write_noise, self._write_rewards = uploader(self._noise), uploader(rollout.rewards)
        overlaps = config.overlap and shard.size > 1
        self.parts = [
            Part(rows, rollout.of_envs(rows), self._newest[rows], self._core_state[rows])
            for rows in (halves(shard.size) if overlaps else [slice(0, shard.size)])
        ]
        # All is sliced once, because with a small network indexing costs as much as a layer.
        steps = range(self._num_steps + 1)
        self._acts = {part: [self._act_at(part, t) for t in steps] for part in self.parts}
        self._rows = {part: [self._rows_at(part, t) for t in steps] for part in self.parts}
        self._normalizing = [partial(self._normalize)]

    def record_with(self, recorder: Recorder) -> None:
        """Gives `recorder` the calls that are frequent enough to be worth recording."""
        is_short = self._num_steps <= SHORT_ROLLOUT
        for calls in self._acts.values():
            recorder.add_calls("acting", calls, slice(None) if is_short else slice(1, -1))
        has_normalizer = self._reward_normalizer or self.model.normalizer
        if is_short and has_normalizer and self._shard.is_whole:
            recorder.add_calls("normalising", self._normalizing)

    def act(
        self,
        part: Part,
        stacks: Tensor,
        starts: Tensor,
        action_masks: Tensor | None,
        noise: Tensor | None,
        *,
        out: Outputs,
    ) -> None:
        """Adds the part's newest observations to `stacks`, runs the policy, and samples actions.

        The recorder may replay this without running its Python. So all that changes from call to
        call must be in a tensor, and nothing may branch on a tensor's contents.
        """
        model, state = self.model, part.core_state
        if out.stacks is not None:
            newest = model.encode_frozen(part.newest)
            if out.raw_observations is not None:
                out.raw_observations.copy_(newest)
            stacks = push_onto_stacks(stacks, model.normalize(newest), starts, out.stacks)
        if out.values is None:
            actions, state = model.act(stacks, state, starts, action_masks, noise, self._epsilon)
        else:
            output = model.step(stacks, state, starts, action_masks)
            out.values.copy_(output.values)
            if noise is None or out.log_probs is None:
                return
            distribution = output.distribution.mixed_with_uniform(self._epsilon)
            actions, state = distribution.sample(noise), output.state
            out.log_probs.copy_(distribution.log_prob(actions))
        assert out.actions is not None
        out.actions.copy_(actions)
        if state is not part.core_state:
            part.core_state.copy_(state)

    def sample_actions(self, part: Part, t: int) -> Tensor:
        """Returns the part's actions [n, A] of step t."""
        self._acts[part][t]()
        return self._rows[part][t].actions

    def observe(self, part: Part, t: int, step: VecStep, ended: np.ndarray | None) -> None:
        """Takes in the part's result of step t. `ended` [n] marks the endings, if there are any."""
        starts = ended
        if ended is not None:
            self._note_endings(part, t, step, ended.nonzero()[0])
        if part.rollout.autoreset is not None:
            upload(step.autoreset, part.rollout.autoreset[t])
            starts = step.autoreset if ended is None else ended | step.autoreset
        self._receive(part, t + 1, step, starts)
        if t + 1 == self._num_steps:
            self._acts[part][-1]()

    def reset(self, step: VecStep) -> None:
        """Takes the first observations of new games, for the next rollout to begin with."""
        for part in self.parts:
            self._receive(part, -1, step.rows(part.rows), np.ones(len(part.newest), bool))
        model, rollout = self.model, self.rollout
        if model.normalizer is not None and not model.normalizer.count:
            model.normalizer.update(model.encode_frozen(self._newest), self._shard)
        newest, stacks = model.prepare(self._newest), rollout.observations
        push_onto_stacks(stacks[0], newest, rollout.starts[-1], stacks[-1])

    def begin_rollout(self, update: int) -> None:
        """Starts where the last rollout ended, and draws the noise for all of this one's steps."""
        for array in self._carried().values():
            array[0] = array[-1]
        self.rollout.starts[1:] = False
        self.rollout.first_state.copy_(self._core_state)
        self.rollout.truncation_values.zero_()
        if self._centerer is not None:
            self._terminated.zero_()
        if self._raw and self._raw.truncated is not None:
            self._raw.truncated.zero_()
        self._streams.reseed(update)
        self._write_noise(self._draw_noise())

    def end_rollout(self, rewards: np.ndarray) -> None:
        """Completes the rollout with its rewards [T, N], and updates the normalizers."""
        self._write_rewards(rewards)
        self._normalizing[0]()

    def _normalize(self) -> None:
        rollout, normalizer, raw = self.rollout, self.model.normalizer, self._raw
        self._forget_old_steps()
        if raw:
            raw.rewards.copy_(rollout.rewards)
        if self._reward_normalizer is not None:
            rollout.rewards.copy_(self._reward_normalizer(rollout.rewards, rollout.starts[1:]))
            if raw:
                raw.reward_scale.copy_(self._reward_normalizer.scale())
        if self._centerer is not None:
            rollout.rewards.copy_(self._centerer(rollout.rewards, self._terminated))
            if raw:
                raw.reward_center.copy_(self._centerer.constant())
        if normalizer is not None and raw:
            normalizer.update(raw.observations.flatten(0, 1), self._shard)

    def _forget_old_steps(self) -> None:
        """Steps that were played at a far larger scale would drown today's in the statistics."""
        head = self.model.actor
        if not isinstance(head, GaussianHead):
            return
        least = torch.minimum(self._least_log_scale, head.learnt_log_scale().mean())
        kept = (FORGETTING_POWER * (least - self._least_log_scale)).exp()
        self._least_log_scale.copy_(least)
        if self.model.normalizer is not None:
            self.model.normalizer.forget(kept)
        if self._reward_normalizer is not None:
            moments, new = self._reward_normalizer.moments, self._num_steps * self._shard.total
            if isinstance(head, SquashedHead):
                kept = kept * (moments.count + RECENT_SHARE * new) / (moments.count + new)
            moments.forget(kept)

    def discard_rollout(self) -> None:
        """Goes back to the state before `begin_rollout`, so that the run can be saved there."""
        for array in self._carried().values():
            array[-1] = array[0]
        self._core_state.copy_(self.rollout.first_state)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state of all ranks' environments. Every rank must call it."""
        state: dict[str, Any] = self._shard.all_gather(self._per_env_state())
        state["least_log_scale"] = self._least_log_scale
        if self._reward_normalizer is not None:
            state["return_moments"] = self._reward_normalizer.moments.state_dict()
        if self._centerer is not None:
            state["reward_center"] = self._centerer.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any], *, same_games: bool) -> None:
        """Restores the state. The part that belongs to the games is left out unless they go on."""
        self._least_log_scale.fill_(float(state["least_log_scale"]))
        if self._reward_normalizer is not None:
            self._reward_normalizer.moments.load_state_dict(state["return_moments"])
        if "reward_center" not in state:
            self._centerer = None  # The critic has learnt values that are not shifted.
        elif self._centerer is not None:
            self._centerer.load_state_dict(state["reward_center"])
        if same_games:
            ours, rows = self._per_env_state(), self._shard.rows
            for name, tensor in ours.pop("carried").items():
                tensor.copy_(state["carried"][name][rows])
            for name, tensor in ours.items():
                tensor.copy_(state[name][rows])

    def _act_at(self, part: Part, t: int) -> Callable[[], None]:
        """Step 0 has its stacks from the last rollout, and step T needs only its value."""
        rollout = part.rollout

        def row(array: Tensor | None, index: int, rows: slice = slice(None)) -> Tensor | None:
            return array[index, rows] if array is not None and 0 <= index < len(array) else None

        out = Outputs(
            stacks=rollout.observations[t] if t else None,
            raw_observations=row(self._raw.observations if self._raw else None, t - 1, part.rows),
            actions=row(rollout.actions, t),
            log_probs=row(rollout.log_probs, t),
            values=row(rollout.values, t) if t < self._num_steps else rollout.last_value,
        )
        stacks, masks = rollout.observations[max(t - 1, 0)], row(rollout.action_masks, t)
        noise = row(self._noise, t, part.rows)
        return partial(self.act, part, stacks, rollout.starts[t], masks, noise, out=out)

    def _rows_at(self, part: Part, t: int) -> _Rows:
        rollout, masks = part.rollout, part.rollout.masks_at(t)
        return _Rows(
            actions=rollout.actions[min(t, self._num_steps - 1)],
            write_newest=uploader(part.newest),
            write_starts=uploader(rollout.starts[t]),
            write_masks=None if masks is None else uploader(masks),
        )

    def _receive(self, part: Part, t: int, step: VecStep, starts: np.ndarray | None) -> None:
        """Copies to the device what the policy needs to see at step t."""
        rows = self._rows[part][t]
        rows.write_newest(step.observations)
        if starts is not None:
            rows.write_starts(starts)
        if rows.write_masks:
            rows.write_masks(step.action_masks)

    def _note_endings(self, part: Part, t: int, step: VecStep, ended: np.ndarray) -> None:
        """This is no part of `act`, since the number of rows in `ended` varies."""
        rollout = part.rollout
        is_ending = step.terminated | step.truncated
        is_terminal = step.terminated
        if self._bootstraps != "truncated":
            is_terminal = is_ending & (self._bootstraps == "none")
        if self._centerer is not None:
            upload(is_terminal, self._terminated[t, part.rows])
        if rollout.final_observations is not None:
            rows, finals = self._final_stacks(rollout.observations[t], step, ended)
            rollout.final_observations[t, rows] = finals
        truncated = (is_ending & ~is_terminal).nonzero()[0]
        raw = self._raw
        if len(truncated) and raw and raw.final_observations is not None:
            assert raw.truncated is not None
            device = self.model.device
            finals = on_device(step.final_observations[truncated], device)
            rows = on_device(part.rows.start + truncated, device)
            raw.final_observations[t, rows] = self.model.encode_frozen(finals)
            upload(is_ending & ~is_terminal, raw.truncated[t, part.rows])
        elif len(truncated):
            rows, finals = self._final_stacks(rollout.observations[t], step, truncated)
            rollout.truncation_values[t, rows] = self.model(finals, part.core_state[rows]).values

    def _final_stacks(
        self, stacks: Tensor, step: VecStep, wanted: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Returns the rows `wanted` on the device, and the stacks on which their episodes ended."""
        rows = on_device(wanted, stacks.device)
        before, same_episode = stacks[rows], torch.zeros_like(rows, dtype=torch.bool)
        finals = self.model.prepare(on_device(step.final_observations[wanted], stacks.device))
        return rows, push_onto_stacks(before, finals, same_episode, torch.empty_like(before))

    def _carried(self) -> dict[str, Tensor]:
        """Returns the arrays whose last row becomes the first row of the next rollout."""
        rollout = self.rollout
        arrays = {"observations": rollout.observations, "starts": rollout.starts}
        return arrays if rollout.action_masks is None else arrays | {"masks": rollout.action_masks}

    def _per_env_state(self) -> dict[str, Any]:
        carried = {name: array[-1] for name, array in self._carried().items()}
        state = {"carried": carried, "core_state": self._core_state}
        if self._reward_normalizer is not None:
            state["return_sums"] = self._reward_normalizer.sums
        return state

    def _draw_noise(self) -> np.ndarray:
        """Every rank draws for all environments, so the number of ranks changes no action."""
        batch = self._num_steps, self._shard.total
        return self.model.actor.noise(batch, self._generator).numpy()[:, self._shard.rows]
