"""An operator is one step of a pipeline. It holds no position, so iterators can share it."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from mlconform_reference.pipeline.background import Background
from mlconform_reference.pipeline.errors import BadRow, PipelineError, no_such
from mlconform_reference.pipeline.processes import ProcessPool
from mlconform_reference.pipeline.randomness import Key
from mlconform_reference.pipeline.rows import Cursor, Rows
from mlconform_reference.pipeline.window import Window


@dataclass(frozen=True)
class Pass:
    """What the operators need for one pass over the source."""

    key: Key
    background: Background
    windows: Mapping["Operator", Window]
    """A gate without one stands open."""
    pools: Mapping["Operator", ProcessPool]
    rows_ahead: int
    """How many of the source's rows one buffer may hold."""
    counting: bool = False
    """An endless repeat then makes one pass."""


class Operator(ABC):
    name: ClassVar[str]

    number: int
    """Its place in the pipeline. The source is 0."""
    rows_per_item: int
    """The product of the batch sizes so far."""
    cursor_length: int

    @abstractmethod
    def lineage(self) -> Iterator["Operator"]:
        """From the source to this operator."""

    @abstractmethod
    def columns(self) -> tuple[str, ...]: ...

    @abstractmethod
    def rows(self, run: Pass, after: Cursor | None) -> Rows:
        """The rows of one pass, from the start or after the row that had this cursor."""

    @abstractmethod
    def size(self) -> int: ...

    def signature(self) -> str | None:
        """The settings on which a saved cursor depends, if there are any."""
        return None

    def outline(self) -> str:
        """The settings on which the order and the grouping of the rows depend."""
        return self.signature() or self.name

    def __str__(self) -> str:
        return f"{self.name} (operator {self.number})"

    def failure(self, row: int, error: BaseException) -> PipelineError:
        what = str(error) if isinstance(error, BadRow) else f"{type(error).__name__}: {error}"
        return PipelineError(f"{self} failed on {self._item(row)}. {what}")

    def replayed(self, rows: Rows, after: Cursor | None) -> Rows:
        """Resume by reading again from the start, for an operator whose cursor counts its rows."""

        def rest(read: int) -> Rows:
            if (found := sum(1 for _ in itertools.islice(rows, read))) < read:
                raise PipelineError(
                    f"{self} has {found} rows, but the restored state had read {read}. "
                    "Restore it with the data that it was saved with."
                )
            yield from rows

        return rest(after[0]) if after else rows

    def _item(self, row: int) -> str:
        return f"row {row}" if self.rows_per_item == 1 else f"the batch that starts with row {row}"


class Step(Operator):
    """An operator that reads from another."""

    def __init__(self, upstream: Operator) -> None:
        self.upstream = upstream
        self.number = upstream.number + 1
        self.rows_per_item = upstream.rows_per_item
        self.cursor_length = upstream.cursor_length

    def lineage(self) -> Iterator[Operator]:
        yield from self.upstream.lineage()
        yield self

    def columns(self) -> tuple[str, ...]:
        return self.upstream.columns()

    def size(self) -> int:
        return self.upstream.size()

    def positions_of(self, names: Sequence[str]) -> list[int]:
        columns = self.upstream.columns()
        for name in names:
            if name not in columns:
                raise self.failure(0, BadRow(no_such("column", name, columns)))
        return [columns.index(name) for name in names]

    def refund(self, run: Pass, items: int) -> None:
        """Tell the gates upstream that `items` of this step's input fill no place in a batch."""
        for gate, window in run.windows.items():
            if gate.number < self.number:
                window.add_rows(items * self.upstream.rows_per_item // gate.rows_per_item)
