"""The first operator: rows from a random-access object, or from a stream."""

import inspect
import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

from mlconform_reference.pipeline.background import Stopped
from mlconform_reference.pipeline.errors import BadRow
from mlconform_reference.pipeline.operator import Operator, Pass
from mlconform_reference.pipeline.randomness import generator_for, per_thread
from mlconform_reference.pipeline.rows import Cursor, Rows, Values, as_columns


def is_random_access(source: object) -> bool:
    return hasattr(source, "__getitem__") and isinstance(source, Sized)


class Source(Operator):
    """Shard `i` of `n` has the rows `i`, `i + n`... A short shard wraps round to the first rows."""

    name = "GeneratorDataset"
    number = 0
    rows_per_item = 1
    cursor_length = 1

    def __init__(self, source: Any, columns: tuple[str, ...], shards: int, shard_id: int) -> None:
        self._source = source
        self._columns = columns
        self._shards = shards
        self.shard_id = shard_id

    def lineage(self) -> Iterator[Operator]:
        yield self

    def columns(self) -> tuple[str, ...]:
        return self._columns

    def signature(self) -> str:
        return f"shard {self.shard_id} of {self._shards}"

    def _values(self, row: object) -> Values:
        return as_columns(row if isinstance(row, (tuple, list)) else (row,), self._columns)


class Table(Source):
    def __init__(
        self, source: Any, columns: tuple[str, ...], shards: int, shard_id: int, shuffle: bool
    ) -> None:
        super().__init__(source, columns, shards, shard_id)
        self._shuffle = shuffle
        # An abandoned iterator may still prefetch, and a source with one open file cannot share.
        self._lock = threading.Lock()

    def size(self) -> int:
        return -(-len(self._source) // self._shards)

    def signature(self) -> str:
        order = "shuffled" if self._shuffle else "in order"
        return f"{super().signature()} of {len(self._source)} rows, {order}"

    def rows(self, run: Pass, after: Cursor | None) -> Rows:
        try:
            length, places = len(self._source), self._places(run)
        except Exception as error:
            raise self.failure(0, error) from error
        start = after[0] if after else 0
        current = per_thread.row
        for taken, place in enumerate(places[start:], start + 1):
            if run.background.stopped:
                raise Stopped
            number = (self.shard_id + place * self._shards) % length
            current.key = (run.key, self.number, taken)
            try:
                with self._lock:
                    values = self._values(self._source[number])
            except BaseException as error:
                raise self.failure(number, error) from error
            yield (taken,), number, values

    def _places(self, run: Pass) -> Sequence[int]:
        # Shuffled within the shard, so that shards are disjoint whatever seed each rank has.
        if not self._shuffle:
            return range(self.size())
        return generator_for((run.key, self.number)).permutation(self.size()).data


class Stream(Source):
    def __init__(self, source: Any, columns: tuple[str, ...], shards: int, shard_id: int) -> None:
        super().__init__(source, columns, shards, shard_id)
        self._shared = _SharedIterator(source) if isinstance(source, Iterator) else None

    def size(self) -> int:
        if isinstance(self._source, Sized):
            return -(-len(self._source) // self._shards)
        length = 0
        try:
            for _ in self._open():
                length += 1
        except Exception as error:
            raise self.failure(length, error) from error
        return -(-length // self._shards)

    def rows(self, run: Pass, after: Cursor | None) -> Rows:
        return self.replayed(self._shard(run), after)

    def _shard(self, run: Pass) -> Rows:
        shards, shard_id, current = self._shards, self.shard_id, per_thread.row
        first_rows: list[Values] = []
        stream = None
        for number in itertools.count():
            if run.background.stopped:
                raise Stopped
            current.key = (run.key, self.number, number)
            try:
                stream = self._open() if stream is None else stream
                row = next(stream, _END)
                if row is _END:
                    break
                if number < shard_id:
                    first_rows.append(self._values(row))
                if number % shards != shard_id:
                    continue
                values = self._values(row)
            except BaseException as error:
                raise self.failure(number, error) from error
            yield (number // shards + 1,), number, values
        if 0 < number % shards <= shard_id:
            again = (shard_id - number % shards) % number
            yield (number // shards + 1,), again, first_rows[again]

    def _open(self) -> Iterator[object]:
        if self._shared:
            return self._shared.open()
        return iter(self._source if isinstance(self._source, Iterable) else self._source())


_END = object()


class _SharedIterator:
    """A source that is its own iterator has one position, which the newest pass takes over."""

    def __init__(self, source: Iterator[object]) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._passes = 0
        self._gave_rows = False

    def open(self) -> Iterator[object]:
        with self._lock:
            # Only an `__iter__` written in Python can rewind.
            if self._passes and not inspect.isfunction(type(self._source).__iter__):
                raise self._used_up()
            self._passes += 1
            mine, stream = self._passes, iter(self._source)
        for position in itertools.count():
            with self._lock:
                if mine != self._passes:
                    raise BadRow("A newer iterator has restarted the source, which both share.")
                row = next(stream, _END)
            if row is _END:
                if self._gave_rows and not position:
                    raise self._used_up()
                return
            self._gave_rows = True
            yield row

    def _used_up(self) -> BadRow:
        return BadRow(
            f"The source is a {type(self._source).__name__} that can be read only once, and it "
            "has been. Give the function that makes it."
        )
