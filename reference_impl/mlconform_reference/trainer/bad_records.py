"""Find the record behind an error of tf.data, whose own message names no file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from mlconform_reference.trainer.errors import DataError
from mlconform_reference.trainer.stream import Position, Stream
from mlconform_reference.trainer.task import Source

_RECORDS_AT_ONCE = 64
# The second is what Python makes of an error that quotes a record's bytes.
_REFUSALS = (tf.errors.OpError, UnicodeDecodeError)


@contextmanager
def naming_bad_record(stream: Stream, reached: tf.Variable) -> Iterator[None]:
    """`reached` holds the position of the last good batch, from where the search is short."""
    try:
        yield
    except _REFUSALS as error:
        if isinstance(error, UnicodeDecodeError) or "IteratorGetNext" in error.message:
            for shard in stream.shards_from(Position(*map(int, reached.numpy()))):
                _check(stream.source, shard)
        raise


def require_records(source: Source) -> None:
    """Without this, a search for the next record of an empty source would never end."""
    for shard in range(len(source.shards)):
        if next(_records(source, shard), None) is not None:
            return
    more = f" and {len(source.shards) - 1} more" if source.shards[1:] else ""
    raise DataError(f"There are no records in {source.shards[0]}{more}.")


def count_records(source: Source) -> int:
    """It reads every shard once, and decodes nothing."""
    total = 0
    for shard in range(len(source.shards)):
        try:
            records = source.read(tf.constant(shard, tf.int64))
            total += int(records.reduce(tf.constant(0, tf.int64), lambda count, _: count + 1))
        except tf.errors.OpError:
            _check(source, shard)
            raise
    return total


def _records(source: Source, shard: int) -> Iterator[Any]:
    count = 0
    try:
        for record in source.read(tf.constant(shard, tf.int64)):
            yield record
            count += 1
    except tf.errors.OpError as error:
        raise DataError(
            f"{source.shards[shard]} cannot be read after {count} record(s): {_reason(error)}."
        ) from None


def _check(source: Source, shard: int) -> None:
    waiting = []
    for number, record in enumerate(_records(source, shard), start=1):
        waiting.append((number, record))
        if len(waiting) == _RECORDS_AT_ONCE:
            _decode(source, shard, waiting)
            waiting = []
    if waiting:
        _decode(source, shard, waiting)


def _decode(source: Source, shard: int, numbered: list[tuple[int, Any]]) -> None:
    numbers, records = zip(*numbered, strict=True)
    try:
        batch = tf.nest.map_structure(lambda *parts: tf.stack(parts), *records)
        source.decode(batch, tf.zeros(len(records), tf.int64))
    except (DataError, *_REFUSALS) as error:
        if len(records) == 1:
            where = f"{source.shards[shard]}, record {numbers[0]}"
            raise DataError(f"{where}: {_reason(error)}.") from None
        for one in numbered:
            _decode(source, shard, [one])


def _reason(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it cannot be parsed"
    text = re.sub(r"\{\{.*?\}\}|\[Op:.*", "", getattr(error, "message", str(error)), flags=re.S)
    if failed := re.search(r"assertion failed: \[(.*?)\]", text):
        return failed[1]
    # A record that is no protocol buffer is quoted whole.
    return re.sub(r"' failed with.*|, value: '.*", "", text, flags=re.S).strip().rstrip(".")
