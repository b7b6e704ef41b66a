"""`tf.data`, with Python code in `tf.numpy_function`, and a prefetch at the end."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from mlconform.contracts.pipeline import (
    Arrays,
    Batch,
    Column,
    Conventions,
    Filter,
    Map,
    Pipeline,
    PipelineAdapter,
    RandomMap,
    Reader,
    Recipe,
    Shard,
    Shuffle,
    Stage,
    Stream,
    Table,
)

Tensors = dict[str, Any]


def in_python(
    function: Callable[..., Any], inputs: Sequence[Any], columns: Sequence[Column]
) -> Tensors:
    dtypes = [column.dtype for column in columns]
    # A partial, because TensorFlow sets an attribute on the function.
    outputs = tf.numpy_function(functools.partial(function), inputs, dtypes, stateful=False)
    return {
        column.name: tf.ensure_shape(output, column.shape)
        for column, output in zip(columns, tf.nest.flatten(outputs), strict=True)
    }


def source_dataset(source: Table | Stream) -> Any:
    if isinstance(source, Table):
        indices = tf.data.Dataset.range(len(source.rows))
        return indices.map(lambda at: in_python(source.rows.__getitem__, [at], source.columns))
    signature = tuple(tf.TensorSpec(column.shape, column.dtype) for column in source.columns)
    names = [column.name for column in source.columns]
    rows = tf.data.Dataset.from_generator(source.rows, output_signature=signature)
    return rows.map(lambda *values: dict(zip(names, values, strict=True)))


def extended(dataset: Any, stage: Stage, recipe: Recipe) -> Any:
    match stage:
        case Map(operations, names, workers):
            columns = [recipe.source.columns[recipe.names.index(name)] for name in names]

            def apply(row: Tensors) -> Tensors:
                for operation in operations:
                    row = row | in_python(operation, [row[name] for name in names], columns)
                return row

            return dataset.map(apply, num_parallel_calls=workers if workers > 1 else None)
        case RandomMap(name, workers):
            # The way of TensorFlow's guide to augmentation: a seed per row, and a stateless op.
            seeds = tf.data.Dataset.random(recipe.seed, rerandomize_each_iteration=True).batch(2)
            return tf.data.Dataset.zip(dataset, seeds).map(
                lambda row, seed: (
                    row | {name: tf.random.stateless_uniform([], seed, dtype="float64")}
                ),
                num_parallel_calls=workers if workers > 1 else None,
            )
        case Filter(predicate, names):
            keep = [Column("keep", "bool")]
            return dataset.filter(
                lambda row: in_python(predicate, [row[name] for name in names], keep)["keep"]
            )
        case Shuffle(buffer):
            return dataset.shuffle(buffer or dataset.cardinality(), seed=recipe.seed)
        case Shard(count, index):
            return dataset.shard(count, index)
        case Batch(size, drop_remainder):
            return dataset.batch(size, drop_remainder)


class TfReader(Reader):
    def __init__(self, dataset: Any) -> None:
        self.iterator = iter(dataset)

    def read(self) -> Arrays | None:
        item = next(self.iterator, None)
        return item and {name: tensor.numpy() for name, tensor in item.items()}

    def close(self) -> None:
        del self.iterator

    def save(self, folder: Path) -> None:
        tf.train.Checkpoint(iterator=self.iterator).write(str(folder / "state"))

    def load(self, folder: Path) -> None:
        tf.train.Checkpoint(iterator=self.iterator).read(str(folder / "state"))


class TfPipeline(Pipeline):
    def __init__(self, recipe: Recipe) -> None:
        dataset = source_dataset(recipe.source)
        for stage in recipe.stages:
            dataset = extended(dataset, stage, recipe)
        options = tf.data.Options()
        # The shared pool has one thread per core, which may be fewer than the workers asked for.
        options.threading.private_threadpool_size = recipe.workers + 1
        self.dataset = dataset.prefetch(2).with_options(options)

    def iterate(self, epochs: int) -> Reader:
        return TfReader(self.dataset)


class TfData(PipelineAdapter):
    packages = ("tensorflow",)
    capabilities = frozenset(
        {"map", "batch", "shuffle", "filter", "shard", "stream", "random_map", "parallel", "state"}
    )
    conventions = Conventions(new_iterator="next-epoch")

    def build(self, recipe: Recipe) -> Pipeline:
        return TfPipeline(recipe)
