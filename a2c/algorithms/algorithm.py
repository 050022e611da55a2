"""The train step that all algorithms share. An algorithm supplies its batches and its loss."""

import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from a2c.algorithms.returns import generalized_advantages, standardize
from a2c.archive.archive import Archive
from a2c.distributed.shard import Shard
from a2c.envs.env_spaces import EnvSpaces
from a2c.metrics.timing import Timer
from a2c.networks.actor_critic import ActorCritic, PolicyOutput
from a2c.networks.encoders import CustomEncoder
from a2c.objectives import CustomObjective, Objectives
from a2c.optim.optimizers import Optimizer
from a2c.rollouts.buffer import RawSteps, Rollout
from a2c.rollouts.demonstrations import Demonstrations
from a2c.runs.torch_file import to_cpu
from a2c.runtime.seeding import RandomStreams
from a2c.settings.config import Config


@dataclass(frozen=True)
class BatchMetrics:
    """What a loss reports of one batch. Only a batch that holds the whole rollout has `values`."""

    scalars: dict[str, Tensor]
    values: Tensor | None = None  # [T, N]
    returns: Tensor | None = None  # [T, N]
    details: Callable[[], dict[str, Any]] = dict  # The objectives' costlier metrics.


class UpdateMetrics:
    """One rank's metrics of one update, gathered from its batches."""

    values: Tensor
    returns: Tensor

    def __init__(self, lr: float) -> None:
        self._lr = lr
        self._names: list[str] = []
        self._numbers: list[Tensor] = []

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @torch.no_grad()
    def add(self, batch: BatchMetrics) -> None:
        """Copies the scalars, since a replay overwrites them with the next batch's."""
        if batch.scalars:
            self._names += batch.scalars
            self._numbers.append(torch.stack(list(batch.scalars.values())))
        if batch.values is not None and batch.returns is not None:
            self.values, self.returns, self._details = batch.values, batch.returns, batch.details

    def means(self) -> dict[str, float]:
        """Returns each scalar's mean over the batches that have it. This waits for the device."""
        by_name = defaultdict(list)
        for name, number in zip(self._names, torch.cat(self._numbers).tolist(), strict=True):
            by_name[name].append(number)
        return {name: sum(numbers) / len(numbers) for name, numbers in by_name.items()}

    def to_row(self, shard: Shard) -> dict[str, Any]:
        """Returns the metrics as plain numbers, averaged over all ranks."""
        ours = {name: shard.share * mean for name, mean in self.means().items()}
        ranks = shard.comm.all_gather_object(ours)
        values, returns = shard.all_gather(torch.stack([self.values, self.returns]), axis=2)
        return {
            **{name: sum(rank[name] for rank in ranks) for name in ours},
            "mean_value": values.mean().item(),
            "explained_variance": explained_variance(values, returns).item(),
            "lr": self._lr,
            **self._details(),
        }


def explained_variance(values: Tensor, returns: Tensor) -> Tensor:
    """Returns 1 - Var(R - V) / Var(R): 1 for a perfect critic, and 0 if the returns do not vary."""
    variance = returns.var(correction=0)
    return torch.where(variance > 0, 1 - (returns - values).var(correction=0) / variance, 0.0)


@dataclass(eq=False)
class Algorithm(ABC):
    """Turns a rollout into new weights. A subclass makes any parts of its own in `setup`."""

    config: Config
    spaces: EnvSpaces
    model: ActorCritic
    objectives: Objectives
    optimizer: Optimizer
    shard: Shard
    streams: RandomStreams
    timer: Timer
    archive: Archive | None = None  # Of --frontier-steps and --self-imitation-coef.
    demonstrations: Demonstrations | None = None  # Of --expert and --demonstrations.

    # Set this to have `Rollout.values` and `Rollout.log_probs` filled in while acting.
    needs_policy_outputs: ClassVar[bool] = False
    # Set this to have `Rollout.final_observations` filled in.
    needs_final_observations: ClassVar[bool] = False
    # A user's subclass sets this if its loss keeps to the rule of `learn`, so it may be replayed.
    can_be_captured: ClassVar[bool] = False
    # The scalars that the loss logs. A user's objective may not take these names.
    log_keys: ClassVar[tuple[str, ...]] = ("entropy", "value_loss", "policy_loss")

    def __post_init__(self) -> None:
        self.has_own_encoder = isinstance(self.model.encoder, CustomEncoder)
        self.user_modules = [
            part
            for part in (self.model.encoder, *self.objectives.values())
            if isinstance(part, CustomEncoder | CustomObjective)
        ]
        self.rollout = Rollout.allocate(
            self.config.num_steps,
            self.shard.size,
            self.spaces,
            self.model,
            with_finals=self.needs_final_observations
            or any(each.needs_final_observations for each in self.objectives.values()),
            with_outputs=self.needs_policy_outputs or self.has_own_encoder,
        )
        self.raw: RawSteps | None = None  # If `setup` makes these, acting fills them in.
        self.setup()

    def setup(self) -> None:  # noqa: B027
        """Makes the algorithm's own parts, from `self.config`."""

    def batches(self, rollout: Rollout) -> Iterator[tuple[Any, ...]]:
        """Yields the further arguments of `loss` for each gradient step, such as drawn indices.

        By default there is one step, on the whole rollout.
        """
        yield ()

    def calls_objectives(self, *batch: Any) -> bool:
        """Returns whether the loss of this batch has the objectives' terms."""
        return True

    @abstractmethod
    def loss(self, rollout: Rollout, *batch: Any, **kwargs: Any) -> tuple[Tensor, BatchMetrics]:
        """Returns the loss of one batch, and its metrics. It must keep to the rule of `learn`.

        Between them, an update's batches must give each of `log_keys` above, and the rollout's
        values and returns.
        """

    def update(self, rollout: Rollout, lr: float) -> UpdateMetrics:
        """Takes a gradient step on each of the rollout's batches, at the learning rate `lr`."""
        metrics = UpdateMetrics(lr)
        self.optimizer.lr.fill_(lr)
        for batch in self.batches(rollout):
            if self.calls_objectives(*batch):
                self.objectives.before_step()
            batch_metrics, unused = self.learn(rollout, *batch)
            self.timer.lap("learn")  # A recording's parts cannot be timed apart.
            self.optimizer.after_step(unused)
            self._after_step_of_user_modules()
            metrics.add(batch_metrics)
            self.timer.lap("optimise")
        self.objectives.after_update()
        encoder = self.model.encoder
        if isinstance(encoder, CustomEncoder):
            encoder.update_batch_norms(rollout.observations[:-1].flatten(0, 1))
            self.shard.broadcast_buffers([encoder])
        return metrics

    def learn(self, rollout: Rollout, *batch: Any) -> tuple[BatchMetrics, set[str]]:
        """Takes one gradient step. Returns its metrics, and the parameters that it did not use.

        The recorder may replay this without running its Python. So all that changes from call to
        call must be in a tensor, and nothing may branch on a tensor's contents.
        """
        parameters = self.optimizer.parameters
        with self.train_mode():
            loss, metrics = self.loss(rollout, *batch)
            parameters.backward(loss)
        self.timer.lap("learn")
        parameters.average_over_ranks(self.shard)
        self.timer.lap("ranks")
        grad_norm = parameters.clip_grad_norm(self.config.max_grad_norm)
        if self.config.weight_decay:
            parameters.shrink(1 - self.config.weight_decay * self.optimizer.lr)
        self.optimizer.step()
        self.timer.lap("optimise")
        scalars = {name: value.detach() for name, value in metrics.scalars.items()}
        return replace(metrics, scalars=scalars | {"grad_norm": grad_norm}), parameters.unused

    def variant(self) -> Hashable:
        """Returns all that decides the operations of `learn`, apart from its arguments."""
        return self.optimizer.variant(), self.objectives.variant()

    def evaluate_actions(self, rollout: Rollout) -> tuple[PolicyOutput, Tensor, Tensor]:
        """Runs the model on a rollout's T steps.

        Returns its output, the log-probabilities [T, N] of the actions that were taken, and the
        policy's entropies [T, N].
        """
        steps = slice(len(rollout.actions))  # One more observation only serves to bootstrap.
        output = self.model(
            rollout.observations[steps],
            rollout.first_state,
            rollout.starts[steps],
            rollout.masks_at(steps),
        )
        distribution = output.distribution.mixed_with_uniform(self.config.epsilon)
        log_probs, entropies = distribution.log_prob_and_entropy(rollout.actions)
        return output, log_probs, rollout.mask_autoresets(entropies)

    def entropy_coef(self) -> Tensor | float:
        """Returns the entropy bonus's weight, which --anneal-entropy lowers with the rate."""
        config = self.config
        if config.anneal_entropy and config.lr:
            return (self.optimizer.lr * (config.entropy_coef / config.lr)).float()
        return config.entropy_coef

    def rewards(self, rollout: Rollout, bonus: Tensor | float) -> Tensor:
        """Returns the rewards [T, N] to learn from, with the objectives' `bonus`."""
        rewards = self.config.extrinsic_coef * rollout.rewards + bonus
        # A time limit is no terminal state, so the return goes on with the critic's estimate.
        return torch.add(rewards, rollout.truncation_values, alpha=self.config.gamma)

    def advantages(self, rollout: Rollout, values: Tensor, bonus: Tensor | float) -> Tensor:
        """Returns the advantages [T, N], given the values [T, N] and a bonus to the rewards."""
        rewards, gae_lambda = self.rewards(rollout, bonus), self.config.gae_lambda
        discounts = self.config.gamma * ~rollout.starts[1:]
        advantages = generalized_advantages(
            rewards, discounts, values, rollout.last_value, gae_lambda
        )
        return rollout.mask_autoresets(advantages)

    def normalize_if_asked(
        self, advantages: Tensor, rollout: Rollout, weights: Tensor | None = None
    ) -> Tensor:
        """Returns the advantages as they are, or standardized under --normalize-advantages.

        If they have been multiplied by importance `weights`, they are standardized without those
        and then weighted again. Or else a step of weight 0 would get an advantage from the mean.
        """
        if not self.config.normalize_advantages:
            return advantages
        counts = rollout.mask_autoresets(torch.ones_like(advantages))
        if weights is not None:
            counts, advantages = weights, advantages / weights.clamp(min=1e-30)
        return standardize(advantages, counts, self.shard.comm.all_reduce)

    @contextmanager
    def train_mode(self, mode: bool = True) -> Iterator[None]:
        """Sets the train mode of a user's encoder for the block. It acts in eval mode."""
        if not self.has_own_encoder:
            yield
            return
        encoder = self.model.encoder
        before = encoder.training
        encoder.train(mode)
        try:
            yield
        finally:
            encoder.train(before)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state that all ranks share, apart from the model's weights."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "objectives": self.objectives.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.objectives.load_state_dict(state["objectives"])

    def replay_state(self) -> dict[str, Any] | None:
        """Returns any steps that are kept from earlier rollouts. Every rank must call it."""
        return None

    def load_replay_state(self, state: dict[str, Any] | None) -> None:  # noqa: B027
        """Restores those steps, for a resume whose games go on. best.pt has none."""

    def sync_with_main_rank(self) -> None:
        """Gives every rank the weights and the optimizer's state of rank 0, if any weights differ.

        Machines of one kind compute equal weights. Different processors round differently, and
        would drift apart.
        """
        if self.shard.is_whole:
            return
        comm, weights = self.shard.comm, self.optimizer.parameters.values
        if len(set(comm.all_gather_object(zlib.crc32(weights.numpy(force=True).data)))) > 1:
            state = comm.broadcast(
                lambda: to_cpu({"model": self.model.state_dict(), **self.state_dict()})
            )
            self.model.load_state_dict(state["model"])
            self.load_state_dict(state)

    def _after_step_of_user_modules(self) -> None:
        if self.user_modules:
            with torch.no_grad():
                self.objectives.after_step()
                self.shard.broadcast_buffers(self.user_modules)
