"""Rows that carry their own number, so that any delivery can be traced."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlconform.checking import Array
from mlconform.contracts.pipeline.recipe import Column, Row, Stream, Table

NUMBER = Column("row", "int64")
MARK = Column("mark", "int64")
RANDOM = Column("random", "float64")
BLANK = -1
LONG = 2100
"""More than two chunks or buffers of 1000 or 1024 rows, which are common sizes."""
WIDE = 20_000
"""The width at which one row is larger than a pipe's buffer."""
WIDER = 100_000
"""And larger than a socket's."""


def payload(numbers: Array, width: int) -> Array:
    return (numbers[..., None] + np.arange(width) % 7 / 8).astype(np.float32)


@dataclass(frozen=True)
class Numbered(Sequence[Row]):
    """The columns `row` and `data`, then blank `marks` for a map to fill in."""

    length: int
    marks: tuple[Column, ...] = ()
    width: int = 3
    first: int = 0
    on_read: Callable[[Array, Array], Row] | None = None
    """Gets `row` and `data`, as an operation would, and gives their values."""

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        number = np.array(range(self.first, self.first + self.length)[index], np.int64)
        values = number, payload(number, self.width)
        blanks = (np.array(BLANK, mark.dtype) for mark in self.marks)
        return *(self.on_read(*values) if self.on_read else values), *blanks

    def __iter__(self) -> Iterator[Row]:
        # Not Sequence's, which would take a planted IndexError for the end.
        for index in range(self.length):
            yield self[index]

    def generate(self) -> Iterator[Row]:
        yield from self

    @property
    def columns(self) -> tuple[Column, ...]:
        return NUMBER, Column("data", "float32", (self.width,)), *self.marks

    def table(self) -> Table:
        return Table(self.columns, self)

    def stream(self) -> Stream:
        return Stream(self.columns, self.generate)

    def source(self, streamed: bool) -> Table | Stream:
        return self.stream() if streamed else self.table()


def table(rows: int, *marks: str) -> Table:
    return Numbered(rows, tuple(Column(name, "int64") for name in marks)).table()


@dataclass(frozen=True)
class Watched:
    """A stream that leaves its furthest row as a file's size, in whatever process it is read."""

    rows: Numbered
    trace: Path

    def generate(self) -> Iterator[Row]:
        with self.trace.open("r+b", buffering=0) as file:
            for index, row in enumerate(self.rows):
                os.pwrite(file.fileno(), b"r", index)
                yield row

    def rows_read(self) -> int:
        return self.trace.stat().st_size
