"""A Keras optimiser with `use_ema=True`, and the `SwapEMAWeights` callback, on any back end."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from mlconform import Device
from mlconform.contracts.ema import (
    Arrays,
    Average,
    Conventions,
    EmaAdapter,
    Job,
    Schedule,
    Tensor,
    Trained,
)
from mlconform.targets._shared.keras_model import KerasModel, devices_of, to_numpy

_CHECKPOINT = "last.weights.h5"


def _averages(optimizer: Any, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Keras has no accessor: these are what its own callback reads."""
    names = {id(variable): name for name, variable in variables.items()}
    pairs = zip(
        optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True
    )
    return {names[id(variable)]: average for variable, average in pairs}


def _compiled(layer: Any, optimizer: Any, loss: Any) -> Any:
    model = keras.Sequential([keras.Input((5, 2)), layer])
    model.compile(optimizer, loss, run_eagerly=True)
    # As BackupAndRestore does before it loads.
    model.optimizer.build(model.trainable_variables)
    return model


class KerasAverage(Average):
    """The average moves only in an optimiser step, so an update is a step of length 0."""

    def __init__(self, model: KerasModel, schedule: Schedule) -> None:
        self.variables = model.variables
        optimizer = keras.optimizers.SGD(0.0, use_ema=True, ema_momentum=schedule.decay)
        self.shell = _compiled(model.layer, optimizer, "mse")

    @functools.cached_property
    def swap(self) -> Any:
        return keras.callbacks.SwapEMAWeights()

    def update(self) -> None:
        variables = self.shell.trainable_variables
        self.shell.optimizer.apply([keras.ops.zeros_like(v) for v in variables], variables)

    def read(self) -> Arrays:
        return to_numpy(_averages(self.shell.optimizer, self.variables))

    def devices(self) -> Collection[str]:
        return devices_of(_averages(self.shell.optimizer, self.variables).values())

    def save(self, folder: Path) -> None:
        self.shell.save_weights(folder / _CHECKPOINT)

    def load(self, folder: Path) -> None:
        self.shell.load_weights(folder / _CHECKPOINT)

    def evaluate(self, function: Callable[[], None]) -> None:
        caller = keras.callbacks.LambdaCallback(on_test_batch_begin=lambda batch, logs: function())
        batch = np.zeros((1, 5, 2), np.float32)
        self.shell.evaluate(batch, batch, callbacks=[self.swap, caller], verbose=0)


class KerasEmaAdapter(EmaAdapter[KerasModel]):
    capabilities = (
        *("tied", "half", "float64", "complex", "state", "swap", "managed_swap"),
        *("loop", "accumulate", "skip_nonfinite", "validation"),
    )
    conventions = Conventions(
        start="zeros", frozen="untracked", clock="batch", write_back_at_end=True
    )

    def decay_at(self, call: int, schedule: Schedule) -> float:
        return 0 if call == 1 else schedule.decay

    def model(self, tensors: Sequence[Tensor], device: Device) -> KerasModel:
        return KerasModel(tensors, device)

    def average(self, model: KerasModel, schedule: Schedule) -> KerasAverage:
        return KerasAverage(model, schedule)

    def train(self, job: Job) -> Trained:
        constant = keras.initializers.Constant
        dense = keras.layers.Dense(
            1, kernel_initializer=constant(job.weight), bias_initializer=constant(job.bias)
        )
        sgd = keras.optimizers.SGD(
            job.learning_rate,
            job.momentum,
            use_ema=True,
            ema_momentum=job.schedule.decay,
            **({"gradient_accumulation_steps": job.accumulate} if job.accumulate > 1 else {}),
        )
        optimizer = keras.optimizers.LossScaleOptimizer(sgd) if job.skip_nonfinite else sgd
        model = _compiled(dense, optimizer, lambda _, output: output[:, 0, 0])
        variables = {"weight": dense.kernel, "bias": dense.bias}
        live: dict[str, Any] = {}
        validated: dict[str, Any] = {}
        callbacks = [
            *([keras.callbacks.SwapEMAWeights()] if job.validate else []),
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda epoch, logs: live.update(_read(variables)),
                on_test_batch_end=lambda batch, logs: validated.update(_read(variables)),
            ),
            keras.callbacks.ModelCheckpoint(
                job.folder / "{epoch}.weights.h5", save_weights_only=True
            ),
        ]
        saved = (int(path.name.partition(".")[0]) for path in job.folder.glob("*.weights.h5"))
        if done := max(saved) if job.resume else 0:
            model.load_weights(job.folder / f"{done}.weights.h5")
        model.fit(
            job.samples,
            job.samples,
            batch_size=1,
            shuffle=False,
            validation_data=(np.zeros_like(job.samples[:1]),) * 2 if job.validate else None,
            initial_epoch=done,
            epochs=job.epochs,
            callbacks=callbacks,
            verbose=0,
        )
        return Trained(
            live=live,
            average=_read(_averages(sgd, variables)),
            final=_read(variables),
            validated=validated,
        )


def _read(variables: Mapping[str, Any]) -> Arrays:
    """A Keras kernel is the transpose of the job's weight."""
    return {name: array.T for name, array in to_numpy(variables).items()}
