"""A linear multi-label model on arrays in .npz files: the smallest task that uses the loop."""

from collections.abc import Collection
from typing import Any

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
    num_features: PositiveInt = 1
    num_classes: PositiveInt = 1


class ProbeConfig(TaskConfig):
    model: ProbeModel = ProbeModel()
    dropout: float = Field(default=0.0, ge=0, lt=1)
    initial_weights: str = ""
    """An .npz file with `kernel` and `bias`. Without it they are zero."""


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
        targets = (-1, model.num_classes)
        shapes = {"inputs": (-1, model.num_features), "labels": targets, "mask": targets}
        files = [_load(path, dict(shapes), optional=["mask"]) for path in paths]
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
    penalised = ("kernel",)

    def __init__(self, config: ProbeExperiment) -> None:
        self._config = config.task
        self._dtype = config.runtime.mixed_precision_dtype
        model = config.task.model
        shapes = {"kernel": (model.num_features, model.num_classes), "bias": (model.num_classes,)}
        initial = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        if config.task.initial_weights:
            initial = _load(config.task.initial_weights, shapes)
        self.variables = {name: tf.Variable(value) for name, value in initial.items()}

    def source(self, split: Split) -> Source:
        paths = match_files(getattr(self._config, split).input_path, f"task.{split}.input_path")
        return _Rows(paths, self._config.model)

    def forward(self, batch: Batch, training: bool, seed: tf.Tensor) -> Outputs:
        inputs = batch["inputs"]
        if training and self._config.dropout:
            inputs = tf.nn.experimental.stateless_dropout(inputs, self._config.dropout, seed)
        kernel = tf.cast(self.variables["kernel"], self._dtype)
        logits = tf.cast(tf.cast(inputs, self._dtype) @ kernel, tf.float32) + self.variables["bias"]
        losses = tf.nn.sigmoid_cross_entropy_with_logits(batch["labels"], logits)
        return Outputs(
            losses=tf.reduce_sum(losses * batch["mask"], axis=1),
            targets=tf.reduce_sum(batch["mask"], axis=1),
            ranking=(logits, batch["labels"]),
        )
