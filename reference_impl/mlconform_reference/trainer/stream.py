"""The order of the records, and a position in it that takes two integers.

Each epoch shuffles the shards and cuts them into blocks of `cycle_length`. A block's shards are
interleaved and shuffled on their own, from the seed and the block's number. So a resumed run
reads one block again at most, and nothing is held that grows with the data.
"""

import functools
import hashlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import tensorflow as tf

from mlconform_reference.trainer.config import DataConfig
from mlconform_reference.trainer.errors import ConfigError, DataError
from mlconform_reference.trainer.task import Source

# Fixed, because tf.data's own tuning lets the buffers grow to half of the machine's memory.
_THREADS = min(4, os.cpu_count() or 1)
_BATCHES_AHEAD = 2

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Position(NamedTuple):
    block: int = 0
    """Counted through all epochs."""
    taken: int = 0
    """The records of that block that were used."""


def _unconverted(function: _Function) -> _Function:
    """AutoGraph would take seconds to find nothing to convert."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


def hashed(rows: tf.Tensor) -> tf.Tensor:
    """A random int64 for each row of integers, the same in every process."""
    return tf.bitcast(tf.fingerprint(rows), tf.int64)


def _local_size(name: str) -> int | None:
    try:
        return Path(name).stat().st_size
    except (OSError, ValueError):
        return None


def _joined(pieces: Any, is_real: tf.Tensor, positions: tf.Tensor) -> Any:
    def flat(part: tf.Tensor) -> tf.Tensor:
        return tf.reshape(part, [-1, *part.shape[2:]])

    return tf.nest.map_structure(flat, pieces), flat(is_real), positions[-1]


def _require_static(batch: Mapping[str, tf.TensorSpec]) -> None:
    for name, spec in batch.items():
        if not spec.shape.is_fully_defined() or spec.dtype == tf.string:
            raise ConfigError(
                f"The source decodes {name!r} as {spec.dtype.name} {spec.shape}, and a TPU needs "
                "numbers of a fixed shape. Pad it, and give its shape with tf.ensure_shape."
            )


class Stream:
    def __init__(
        self,
        source: Source,
        config: DataConfig,
        seed: int,
        *,
        training: bool,
        is_static: bool = False,
    ) -> None:
        """With `is_static`, all batches must have one shape, as a TPU needs."""
        self.source = source
        self._is_static = is_static
        self._batch_size = config.global_batch_size
        self._cycle = min(config.cycle_length, len(source.shards))
        self._buffer = config.shuffle_buffer_size if training else 0
        self._seed = seed if training else 0
        if not source.shards:
            raise DataError("The source has no shards.")
        self._blocks = math.ceil(len(source.shards) / self._cycle)

    @functools.cached_property
    def order(self) -> str:
        """A position means the same only while this does. Moving the files does not change it."""
        files = [(Path(name).name, _local_size(name)) for name in self.source.shards]
        facts = json.dumps([files, self._cycle, self._buffer, self._seed])
        return hashlib.sha256(facts.encode()).hexdigest()

    @property
    def size(self) -> int:
        """The bytes of those shards that are local files."""
        return sum(_local_size(name) or 0 for name in self.source.shards)

    def shards_from(self, position: Position) -> Iterator[int]:
        """Every shard once, in the order in which they are read from there."""
        blocks = range(position.block, position.block + 2 * self._blocks)
        shards = itertools.chain.from_iterable(self._shards(block).numpy() for block in blocks)
        seen = set()
        for shard in map(int, shards):
            if shard not in seen:
                seen.add(shard)
                yield shard

    @_unconverted
    def endless(self, start: Position, context: tf.distribute.InputContext) -> tf.data.Dataset:
        """Whole batches for this worker's replicas, which run on from one epoch into the next."""

        def block(number: tf.Tensor) -> tf.data.Dataset:
            used = start.taken * tf.cast(number == start.block, tf.int64)
            return self._block(number).skip(used)

        records = tf.data.Dataset.range(start.block, tf.int64.max).flat_map(block)
        batches = self._batches(records, context, are_whole=True)
        return batches.apply(tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY))

    @_unconverted
    def once(self, most_batches: int, context: tf.distribute.InputContext) -> tf.data.Dataset:
        """One pass. The last batch is filled up with copies that are marked as not real."""
        records = tf.data.Dataset.range(self._blocks).flat_map(self._block)
        most = most_batches * self._batch_size if most_batches > 0 else -1
        return self._batches(records.take(most), context, are_whole=False)

    def _shards(self, block: tf.Tensor | int) -> tf.Tensor:
        block = tf.cast(block, tf.int64)
        shards = tf.range(len(self.source.shards), dtype=tf.int64)
        if self._buffer:
            shards = tf.argsort(self._keys(block // self._blocks, -1 - shards))
        first = block % self._blocks * self._cycle
        return tf.cast(shards[first : first + self._cycle], tf.int64)

    def _block(self, number: tf.Tensor) -> tf.data.Dataset:
        if len(self.source.shards) == 1:
            records = self.source.read(tf.constant(0, tf.int64))
        else:
            records = tf.data.Dataset.from_tensor_slices(self._shards(number)).interleave(
                self.source.read, self._cycle, num_parallel_calls=min(self._cycle, _THREADS)
            )
        if self._buffer:
            seed = self._keys(number, tf.zeros([1], tf.int64))[0] % tf.int32.max
            # Of this traced function alone. A global seed would enter the order, and 0 would raise.
            tf.compat.v1.get_default_graph().seed = None
            records = records.shuffle(self._buffer, seed, reshuffle_each_iteration=False)
        blocks = tf.data.Dataset.from_tensors(number).repeat()
        return tf.data.Dataset.zip(records, blocks, tf.data.Dataset.range(1, tf.int64.max))

    def _keys(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        zeros = tf.zeros_like(second)
        return hashed(tf.stack([zeros + self._seed, zeros + first, second], axis=1))

    def _batches(
        self, records: tf.data.Dataset, context: tf.distribute.InputContext, *, are_whole: bool
    ) -> tf.data.Dataset:
        replicas = context.num_replicas_in_sync
        local = replicas // context.num_input_pipelines
        size = self._batch_size
        # The pieces of several local replicas would come mixed, and a last batch may have fewer.
        if (
            self.source.piece_size
            and (are_whole or not self._is_static)
            and local == 1
            and size % (self.source.piece_size * replicas) == 0
        ):
            size = self.source.piece_size * replicas
        batches = self._decoded(records.batch(size, are_whole), size, context)
        if size < self._batch_size:
            batches = batches.batch(self._batch_size // size, are_whole).map(_joined)
        if self._is_static:
            _require_static(batches.element_spec[0])
        options = tf.data.Options()
        options.deterministic = True
        options.autotune.enabled = False
        return batches.prefetch(_BATCHES_AHEAD * local).with_options(options)

    def _decoded(
        self, batches: tf.data.Dataset, batch_size: int, context: tf.distribute.InputContext
    ) -> tf.data.Dataset:
        """Every worker reads all records, and decodes only its replicas' share of each batch."""
        replicas = context.num_replicas_in_sync
        local = replicas // context.num_input_pipelines
        first = local * context.input_pipeline_id
        size = math.ceil(batch_size / replicas)
        is_whole = replicas == 1 and batches.element_spec[1].shape[0] == size

        def share(replica: tf.Tensor, records: Any, blocks: tf.Tensor, taken: tf.Tensor) -> Any:
            position = tf.stack([blocks[-1], taken[-1]])
            wanted = replica * size + tf.range(size, dtype=tf.int64)
            rows = tf.minimum(wanted, tf.size(taken, tf.int64) - 1)
            if not is_whole:
                records = tf.nest.map_structure(lambda part: tf.gather(part, rows), records)
            keys = tf.ensure_shape(tf.gather(self._keys(blocks, taken), rows), [size])
            return self.source.decode(records, keys), tf.cast(rows == wanted, tf.float32), position

        def for_each_replica(*batch: Any) -> tf.data.Dataset:
            return tf.data.Dataset.range(first, first + local).map(lambda one: (one, *batch))

        if replicas == 1:
            return batches.map(functools.partial(share, 0), _THREADS)
        return batches.flat_map(for_each_replica).map(share, _THREADS)
