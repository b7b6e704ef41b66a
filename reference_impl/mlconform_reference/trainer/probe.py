"""The smallest tasks that use the loop: a linear model and a token model, on .npz files."""

from collections.abc import Collection
from typing import Any, Literal

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from mlconform_reference._config.section import Section
from mlconform_reference.trainer.config import TaskConfig
from mlconform_reference.trainer.errors import DataError
from mlconform_reference.trainer.input_files import match_files
from mlconform_reference.trainer.task import Batch, Experiment, Outputs, Source, Split, Task

_Arrays = dict[str, NDArray[np.float32]]


class ProbeModel(Section):
    type: Literal["linear", "tokens"] = "linear"
    num_features: PositiveInt = 1
    num_classes: PositiveInt = 1
    """For tokens, the size of the vocabulary."""
    num_positions: PositiveInt = 1
    """For tokens, the length of an example."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        features, classes = self.num_features, self.num_classes
        if self.type == "linear":
            return {"kernel": (features, classes), "bias": (classes,)}
        positions = (self.num_positions, features)
        return {"embedding": (classes, features), "positions": positions, "bias": (classes,)}


class ProbeConfig(TaskConfig):
    model: ProbeModel = ProbeModel()
    dropout: float = Field(default=0.0, ge=0, lt=1)
    initial_weights: str = ""
    """An .npz file with each of `model.shapes`. Without it they are zero."""


class ProbeExperiment(Experiment):
    task: ProbeConfig = ProbeConfig()

    def build_task(self) -> Task:
        return _ProbeTask(self)


def _load(path: str, shapes: dict[str, tuple[int, ...]], optional: Collection[str] = ()) -> _Arrays:
    """In `shapes`, -1 stands for the number of rows."""
    try:
        with np.load(path) as archive:
            names = [name for name in shapes if name in archive or name not in optional]
            arrays = {name: archive[name].astype(np.float32) for name in names}
    except Exception as error:  # A damaged archive can raise nearly anything.
        raise DataError(f"Cannot read {' and '.join(shapes)} from {path}: {error}") from None
    rows = next(iter(arrays.values())).shape[:1] or (1,)
    for name, array in arrays.items():
        due = tuple(rows[0] if size == -1 else size for size in shapes[name])
        if array.shape != due:
            raise DataError(f"{name} in {path} has the shape {array.shape}, and not {due}.")
    return arrays


class _Rows(Source):
    """A record is a row's number. Each file has `inputs`, `labels` and perhaps a `mask`."""

    def __init__(self, paths: list[str], model: ProbeModel) -> None:
        self.shards = paths
        inputs, targets = (-1, model.num_features), (-1, model.num_classes)
        if model.type == "tokens":
            inputs = targets = (-1, model.num_positions)
        shapes = {"inputs": inputs, "labels": targets, "mask": targets}
        files = [_load(path, dict(shapes), optional=["mask"]) for path in paths]
        for path, file in zip(paths, files, strict=True) if model.type == "tokens" else ():
            if not np.isin([file["inputs"], file["labels"]], range(model.num_classes)).all():
                raise DataError(f"{path} has a token outside 0 to {model.num_classes - 1}.")
        files = [{"mask": np.ones_like(file["labels"])} | file for file in files]
        self._starts = tf.constant(np.cumsum([0, *(len(file["mask"]) for file in files)]))
        self._columns = {
            name: tf.constant(np.concatenate([file[name] for file in files])) for name in shapes
        }

    def read(self, shard: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.range(self._starts[shard], self._starts[shard + 1])

    def decode(self, records: Any, keys: tf.Tensor) -> Batch:
        return {name: tf.gather(column, records) for name, column in self._columns.items()}


class _ProbeTask(Task):
    def __init__(self, config: ProbeExperiment) -> None:
        self._config = config.task
        self._dtype = config.runtime.mixed_precision_dtype
        shapes = config.task.model.shapes
        initial = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        if config.task.initial_weights:
            initial = _load(config.task.initial_weights, shapes)
        self.variables = {
            name: tf.Variable(value, trainable=name != "positions")
            for name, value in initial.items()
        }
        self.penalised = shapes.keys() & {"kernel", "embedding"}

    def source(self, split: Split) -> Source:
        paths = match_files(getattr(self._config, split).input_path, f"task.{split}.input_path")
        return _Rows(paths, self._config.model)

    def forward(self, batch: Batch, training: bool, seed: tf.Tensor) -> Outputs:
        inputs, labels, ranking = batch["inputs"], batch["labels"], None
        if has_tokens := self._config.model.type == "tokens":
            embedding = self.variables["embedding"]
            inputs = tf.gather(embedding, tf.cast(inputs, tf.int32)) + self.variables["positions"]
        if training and self._config.dropout:
            inputs = tf.nn.experimental.stateless_dropout(inputs, self._config.dropout, seed)
        kernel = tf.transpose(embedding) if has_tokens else self.variables["kernel"]
        product = tf.cast(inputs, self._dtype) @ tf.cast(kernel, self._dtype)
        logits = tf.cast(product, tf.float32) + self.variables["bias"]
        if has_tokens:
            ids = tf.cast(labels, tf.int32)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits)
        else:
            losses = tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)
            ranking = logits, labels
        return Outputs(
            losses=tf.reduce_sum(losses * batch["mask"], axis=1),
            targets=tf.reduce_sum(batch["mask"], axis=1),
            ranking=ranking,
        )
