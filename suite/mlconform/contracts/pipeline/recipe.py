"""A pipeline as plain data. Every callable in it is the suite's own, and can be pickled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from mlconform.checking import Array, Arrays

Row = tuple[Array, ...]
"""One array per column."""


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str
    shape: tuple[int | None, ...] = ()
    """None for an axis whose size differs between rows."""


@dataclass(frozen=True)
class Table:
    """A source with a length and an index. It is read in order, unless there is a `Shuffle`."""

    columns: tuple[Column, ...]
    rows: Sequence[Row]


@dataclass(frozen=True)
class Stream:
    """A source that can only be read from its start, and may never end."""

    columns: tuple[Column, ...]
    rows: Callable[[], Iterator[Row]]


@dataclass(frozen=True)
class Skip:
    """Leave out the source's first rows. It is the only stage of its recipe."""

    count: int


@dataclass(frozen=True)
class Shard:
    count: int
    index: int


@dataclass(frozen=True)
class Shuffle:
    buffer: int | None = None
    """None shuffles the whole table."""


@dataclass(frozen=True)
class Map:
    """Each operation takes one array per column, and returns a tuple of the same dtypes."""

    operations: tuple[Callable[..., Row], ...]
    columns: tuple[str, ...]
    workers: int = 1

    def apply(self, row: Arrays) -> dict[str, Array]:
        """For a framework that leaves this to its user, as a DataLoader does."""
        values = tuple(row[name] for name in self.columns)
        for operation in self.operations:
            values = operation(*values)
        return {**row, **dict(zip(self.columns, values, strict=True))}


@dataclass(frozen=True)
class RandomMap:
    """Replace a float64 scalar with a random number, drawn as the framework tells users to.

    Any distribution will do that has some 50,000 likely values or more.
    """

    column: str
    workers: int = 1


@dataclass(frozen=True)
class Filter:
    predicate: Callable[..., bool]
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Gate:
    """Lets the rows of `num_batch` batches pass, and more after each update."""

    name: str
    num_batch: int = 1
    callback: Callable[[Any], None] | None = None


@dataclass(frozen=True)
class Batch:
    size: int
    drop_remainder: bool = False


Stage = Skip | Shard | Shuffle | Map | RandomMap | Filter | Gate | Batch
_Stage = TypeVar("_Stage", bound=Stage)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    source: Table | Stream
    stages: tuple[Stage, ...]
    """A `Shard`, a `Shuffle`, the others, then a `Batch`; the first two only on a `Table`.

    The exception is a `Shuffle` after a `Gate`, which is there to be refused.
    """
    seed: int
    """The seed of every shuffle and random map."""
    timeout: int
    """The seconds for which a gate waits for an update, with the capability `timeout`."""

    @property
    def names(self) -> list[str]:
        """The columns. No stage adds or removes one."""
        return [column.name for column in self.source.columns]

    @property
    def workers(self) -> int:
        """The largest number of workers that any stage asks for."""
        maps = (stage for stage in self.stages if isinstance(stage, Map | RandomMap))
        return max((stage.workers for stage in maps), default=1)

    def find(self, kind: type[_Stage]) -> _Stage | None:
        return next((stage for stage in self.stages if isinstance(stage, kind)), None)
