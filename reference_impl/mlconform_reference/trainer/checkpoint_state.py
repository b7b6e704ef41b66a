"""Between live variables and a checkpoint."""

import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from mlconform_reference.trainer.checkpoint_file import Arrays, Checkpoint
from mlconform_reference.trainer.config import TaskConfig
from mlconform_reference.trainer.errors import CheckpointError
from mlconform_reference.trainer.stream import Position
from mlconform_reference.trainer.task import Experiment, Task
from mlconform_reference.trainer.training import Training


def to_arrays(variables: Mapping[str, tf.Variable]) -> Arrays:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def capture(step: int, config: Experiment, task: Task, training: Training) -> Checkpoint:
    return Checkpoint(
        step=step,
        weights=to_arrays(task.variables),
        slots=to_arrays(training.slots),
        model=config.task.model.model_dump(mode="json"),
        position=training.position,
        order=training.stream.order,
        metrics={},
    )


def restore(
    checkpoint: Checkpoint, folder: Path, config: Experiment, task: Task, training: Training | None
) -> None:
    """Without `training`, only the weights."""
    pairs = [(checkpoint.weights, task.variables)]
    # A setting that the task gained after the checkpoint was written had its default then.
    usual = _default_model(config)
    asked = config.task.model.model_dump(mode="json")
    problems = [
        *_other_settings(checkpoint.model, asked, usual, "task.model"),
        *_other_variables(checkpoint.weights, task.variables),
    ]
    if training:
        pairs.append((checkpoint.slots, training.slots))
        problems += (f"the optimiser's {each}" for each in _other_variables(*pairs[1]))
    if problems:
        raise CheckpointError(
            f"The checkpoint of step {checkpoint.step} in {folder} does not fit this config: "
            f"{problems[0]}. Pass the config that it was trained with, which is in that folder's "
            "params.yaml, or use another folder."
        )
    for arrays, variables in pairs:
        for name, variable in variables.items():
            variable.assign(arrays[name])
    if training and checkpoint.order == training.stream.order:
        training.seek(Position(*checkpoint.position))
    elif training:
        warnings.warn(
            "The training files, their shuffle or the seed differ from the checkpoint's, so the "
            "data starts from its beginning.",
            stacklevel=2,
        )


def _default_model(config: Experiment) -> dict[str, Any]:
    task = type(config).model_fields["task"].get_default(call_default_factory=True)
    return task.model.model_dump(mode="json") if isinstance(task, TaskConfig) else {}


def _other_settings(saved: Any, asked: Any, usual: Any, key: str) -> Iterator[str]:
    if isinstance(saved, dict) and isinstance(asked, dict):
        for name, value in asked.items():
            default = usual.get(name) if isinstance(usual, dict) else None
            yield from _other_settings(saved.get(name, default), value, default, f"{key}.{name}")
    elif saved != asked:
        yield f"{key} was {saved!r} and is now {asked!r}"


def _other_variables(saved: Arrays, variables: Mapping[str, tf.Variable]) -> Iterator[str]:
    for name in sorted(saved.keys() | variables.keys()):
        if name not in saved:
            yield f"{name} is not in the checkpoint"
        elif name not in variables:
            yield f"{name} is in the checkpoint, but this run has no such variable"
        elif saved[name].shape != (shape := tuple(variables[name].shape)):
            yield f"{name} had the shape {saved[name].shape} and now has {shape}"
