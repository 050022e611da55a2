"""Trajectories as a tree of steps, in which those that branch share what came before."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch

BYTES_PER_STEP = 500  # Python's own objects.
PLAIN_FIELDS = ("score", "stages_cleared", "cell", "error", "checksum", "conflicts")
CONFLICT_MEMORY = 150  # Steps.


@dataclass(eq=False, slots=True, repr=False)
class Step:
    """One step, which stands for the whole trajectory from the true start that ends with it."""

    previous: "Step | None"
    observation: np.ndarray | None = None  # It and the mask came before the action.
    mask: np.ndarray | None = None
    action: tuple[int, ...] = ()
    state: bytes | None = None  # After the action, where that led into a cell.
    score: float = 0.0  # Of the trajectory.
    stages_cleared: int = 0
    cell: str | None = None  # That the action led into, if the episode was new to it.
    error: float = 1.0  # The chance that the policy takes another action, when last imitated.
    checksum: int = 0  # Of the frame stack.
    conflicts: int = 0  # The trajectory's steps that act otherwise than before on an equal stack.
    length: int = field(init=False)

    def __post_init__(self) -> None:
        self.length = 1 + (self.previous.length if self.previous else 0)

    @property
    def nbytes(self) -> int:
        """The memory of this step alone."""
        arrays = (each.nbytes for each in (self.observation, self.mask) if each is not None)
        return BYTES_PER_STEP + sum(arrays) + len(self.state or b"") + len(self.cell or "")

    @property
    def stage(self) -> int:
        """The number of stages that had been cleared before this step."""
        return self.previous.stages_cleared if self.previous else 0

    @property
    def merit(self) -> tuple[int, float]:
        """Ranks trajectories. One with conflicts cannot be learnt by heart, whatever its score."""
        return -self.conflicts, self.score

    def count_conflicts(self, num_stack: int, by_checksum: dict[int, "Step"]) -> None:
        """Fills in `checksum` and `conflicts`, given the steps that cleared any earlier stages."""
        for step in islice(self.back(), num_stack):
            self.checksum = zlib.crc32(np.asarray(step.observation).data, self.checksum)
        if self.previous:
            twin = by_checksum.get(self.checksum, self)
            if twin.stage >= self.stage:
                earlier = islice(self.previous.back(), CONFLICT_MEMORY)
                twin = next((step for step in earlier if step.checksum == self.checksum), self)
            self.conflicts = self.previous.conflicts + (twin.action != self.action)

    def back(self) -> Iterator["Step"]:
        """Yields this step and those before it, latest first."""
        step: Step | None = self
        while step:
            yield step
            step = step.previous


class Route:
    """Looks up the steps of one trajectory."""

    def __init__(self, last: Step | None) -> None:
        self.last = last
        steps = list(last.back()) if last else []
        self.after = {step.previous: step for step in steps}
        self.by_checksum = {step.checksum: step for step in steps}  # The earliest of equal ones.


def unseen(last: Step, seen: dict[Step, Any]) -> list[Step]:
    """Returns the steps up to `last` that `seen` lacks, in the order in which they were played."""
    steps = []
    for step in last.back():
        if step in seen:
            break
        steps.append(step)
    return steps[::-1]


def numbered(lasts: Iterable[Step]) -> dict[Step, int]:
    """Numbers the steps of these trajectories, each once and after those before it."""
    numbers: dict[Step, int] = {}
    for last in lasts:
        for step in unseen(last, numbers):
            numbers[step] = len(numbers)
    return numbers


def to_columns(numbers: dict[Step, int]) -> dict[str, Any]:
    """Returns numbered steps as a checkpoint holds them."""
    steps = list(numbers)
    columns: dict[str, Any] = {name: [getattr(x, name) for x in steps] for name in PLAIN_FIELDS}
    columns["previous"] = [numbers[step.previous] if step.previous else -1 for step in steps]
    columns["state_sizes"] = [len(step.state or b"") for step in steps]
    states = bytearray().join(step.state or b"" for step in steps)
    columns["states"] = torch.from_numpy(np.frombuffer(states, np.uint8))
    if steps and steps[0].observation is not None:
        names = ["observation", "action"]
        if steps[0].mask is not None:
            names.append("mask")
        for name in names:
            columns[name] = torch.from_numpy(np.array([getattr(step, name) for step in steps]))
    return columns


def from_columns(columns: dict[str, Any]) -> list[Step]:
    """Returns the steps that `to_columns` saved, by their numbers."""
    steps: list[Step] = []
    states, end = columns["states"].numpy(), 0
    arrays = {name: columns[name].numpy() for name in ("observation", "mask") if name in columns}
    actions = columns["action"].tolist() if arrays else None
    for row, (previous, size) in enumerate(
        zip(columns["previous"], columns["state_sizes"], strict=True)
    ):
        steps.append(
            Step(
                steps[previous] if previous >= 0 else None,
                action=tuple(actions[row]) if actions else (),
                state=states[end : (end := end + size)].tobytes() or None,
                # Copied, so that dropping a step frees its memory.
                **{name: array[row].copy() for name, array in arrays.items()},
                **{name: columns[name][row] for name in PLAIN_FIELDS},
            )
        )
    return steps
