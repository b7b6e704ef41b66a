"""What a pipeline adapter implements."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from mlconform.checking import Adapter, Arrays, Part, needed_for
from mlconform.contracts.pipeline.recipe import Recipe

Shuffling = Literal["buffer", "whole"]
UnevenShards = Literal["kept", "padded", "dropped"]
NewIterator = Literal["either", "next-epoch"]


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """Where sound pipelines differ. The target is checked against what it declares here."""

    shuffle: Shuffling = "buffer"
    """With "whole", it ignores the buffer's size and shuffles the whole table."""
    uneven_shards: UnevenShards = "kept"
    """Shards stay uneven, or are made equal by repeating rows, or by leaving rows out."""
    read_ahead: int = 10_000
    """The most rows that it reads from a stream beyond those delivered."""
    new_iterator: NewIterator = "either"
    """Without `epochs`, a new iterator is the next epoch, or may instead replay the first."""


class Reader(Part):
    """One of the framework's iterators. Translate each call, and repair nothing."""

    @abstractmethod
    def read(self) -> Arrays | None:
        """The next row or batch by column, uncopied, or None at the end of an epoch."""

    @abstractmethod
    def close(self) -> None:
        """End the iterator in the framework's way. If it has none, drop the reference to it."""

    @needed_for("state")
    def save(self, folder: Path) -> None:
        """Write the position into an empty folder, in the framework's own way."""
        raise NotImplementedError

    @needed_for("state")
    def load(self, folder: Path) -> None:
        """Go on from what `save` wrote. This reader is new, and has the same recipe."""
        raise NotImplementedError


class Pipeline(Part):
    """A recipe, built in the framework."""

    @abstractmethod
    def iterate(self, epochs: int) -> Reader:
        """Make a new iterator. Without the capability `epochs`, that argument is always 1."""

    @needed_for("sync")
    def update(self, name: str, num_batch: int | None, data: object) -> None:
        """Hand `data` to the gate's callback, and release `num_batch` batches or its window."""
        raise NotImplementedError


class PipelineAdapter(Adapter):
    component = "pipeline"
    conventions: Conventions = Conventions()

    @abstractmethod
    def build(self, recipe: Recipe) -> Pipeline:
        """The recipe holds only what the declared capabilities cover."""

    def lanes(self, rows: int, recipe: Recipe) -> Sequence[Sequence[int]]:
        """Which of the source's rows each worker reads, if workers read and batch on their own.

        The lanes deliver in turn, and each has its own remainder. The default is one lane.
        """
        return [range(rows)]
