"""What a pipeline must deliver, worked out with lists of row numbers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from mlconform.contracts.pipeline.protocol import UnevenShards
from mlconform.contracts.pipeline.recipe import Batch

Groups = list[list[int]]
"""The row numbers of each item. A row that is not batched is a group of one."""


def grouped(rows: Sequence[int], batch: Batch | None) -> Groups:
    size = batch.size if batch else 1
    groups = [list(rows[start : start + size]) for start in range(0, len(rows), size)]
    return [group for group in groups if len(group) == size or not (batch and batch.drop_remainder)]


def in_turn(lanes: Sequence[Sequence[int]], batch: Batch | None) -> Groups:
    turns = itertools.zip_longest(*(grouped(lane, batch) for lane in lanes))
    return [group for turn in turns for group in turn if group]


def flat(groups: Groups) -> list[int]:
    return [row for group in groups for row in group]


def is_batched(groups: Groups, batch: Batch | None, lanes: int) -> bool:
    """Whether the sizes are right, whichever rows they hold."""
    size = batch.size if batch else 1
    short = [at for at, group in enumerate(groups) if len(group) != size]
    most = lanes if batch and not batch.drop_remainder else 0
    is_last = lanes > 1 or short in ([], [len(groups) - 1])
    return len(short) <= most and is_last and all(0 < len(group) <= size for group in groups)


def leeway(
    rows: int, shards: int, policy: UnevenShards, batch: Batch | None, lanes: int
) -> tuple[int, int]:
    """How many rows may be missing from all shards together, and how many may be repeated."""
    size = batch.size if batch else 1
    # Shards may be evened out row by row, or batch by batch.
    step = shards * size if shards > 1 else 1
    remainders = shards * lanes * (size - 1) if batch and batch.drop_remainder else 0
    missing = remainders + (rows % step if policy == "dropped" else 0)
    return missing, -rows % step if policy == "padded" else 0


@dataclass
class GateModel:
    """A gate is a list: for each batch that may pass, the update that released it."""

    window: int
    start: int = 0
    """The number of updates made before this iterator."""
    _releases: list[int] = field(init=False)
    _leeway: int = 0

    def __post_init__(self) -> None:
        self._releases = [self.start] * self.window

    def update(self, number: int, batches: int | None) -> None:
        self._releases += [number] * (batches or self.window)

    def next_epoch(self) -> None:
        """One iterator's next epoch may go on counting, or may get a window on top of that."""
        self._leeway += self.window

    def has_released(self, batch: int) -> bool:
        return batch < len(self._releases)

    def released_by(self, batch: int) -> int:
        return self._releases[batch]

    def earliest(self, batch: int) -> int:
        """No row of this batch passes before that update. It may well pass after a later one."""
        return self._releases[max(batch - self._leeway, 0)]
