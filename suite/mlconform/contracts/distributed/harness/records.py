"""What each rank did, put together from the notes that it sent."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mlconform.checking import Arrays, Ranks, Violation
from mlconform.contracts.distributed.job import Job


class Batch(NamedTuple):
    rows: tuple[int, ...]
    draw: float


class Average(NamedTuple):
    loss: float
    weights: Arrays


class FileChange(NamedTuple):
    event: str
    path: str


@dataclass
class Update:
    batches: list[Batch] = field(default_factory=list)
    loss_gradients: list[float] = field(default_factory=list)
    overflowed: bool = False
    weights: Arrays | None = None
    held_bytes: int = 0
    loss: float | None = None
    average: Average | None = None


class Amendment(NamedTuple):
    """A field of the last update, which is known only later."""

    name: str
    value: object


def updates_in(notes: Iterable[Any]) -> list[Update]:
    updates: list[Update] = []
    for note in notes:
        if isinstance(note, Update):
            updates.append(note)
        elif isinstance(note, Amendment) and updates:
            setattr(updates[-1], *note)
    return updates


class Run:
    """One start of all ranks."""

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job = job
        self.ranks = ranks
        by_rank = [updates_in(rank.notes) for rank in ranks.each]
        self.counts = list(map(len, by_rank))
        self.updates: list[Sequence[Update]] = list(zip(*by_rank, strict=False))
        """Those that all ranks made, each with an entry per rank."""

    def batches(self, rank: int) -> list[Batch]:
        return [note for note in self.ranks.each[rank].notes if isinstance(note, Batch)]

    def file_changes(self, rank: int) -> list[FileChange]:
        return [note for note in self.ranks.each[rank].notes if isinstance(note, FileChange)]

    def rows_of(self, update: Sequence[Update]) -> list[int]:
        """Of all ranks, without the copies that tensor parallelism makes."""
        shares = Counter(tuple(row for b in own.batches for row in b.rows) for own in update)
        copies = self.job.tensor_ranks
        if any(count % copies for count in shares.values()):
            raise Violation(
                f"the rows of one update, by rank: got {list(shares.elements())}, expected the "
                f"same on the {copies} ranks that split a tensor"
            )
        return [row for share, count in shares.items() for row in share * (count // copies)]
