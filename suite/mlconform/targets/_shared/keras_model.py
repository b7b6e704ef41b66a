"""Described tensors as a Keras layer. Choose the back end before importing it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from mlconform import Device
from mlconform.contracts.ema import Arrays, Model, Tensor


def to_numpy(variables: Mapping[str, Any]) -> Arrays:
    def widened(variable: Any) -> Any:
        return keras.ops.cast(variable, "float32") if variable.dtype == "bfloat16" else variable

    return {n: np.array(keras.ops.convert_to_numpy(widened(v))) for n, v in variables.items()}


def devices_of(variables: Iterable[Any]) -> set[str]:
    """TensorFlow says "/job:localhost/replica:0/task:0/device:CPU:0", and torch "cpu"."""
    names = (str(variable.value.device).lower() for variable in variables)
    return {name.rpartition("device:")[2].partition(":")[0] for name in names}


class Holder(keras.layers.Layer):
    def call(self, inputs: Any) -> Any:
        return inputs


class KerasModel(Model):
    def __init__(self, tensors: Sequence[Tensor], device: Device) -> None:
        self.layer = Holder()
        self.variables: dict[str, Any] = {}
        for tensor in tensors:
            if tensor.tied_to:
                second_user = Holder()
                second_user.shared = self.variables[tensor.name] = self.variables[tensor.tied_to]
                setattr(self.layer, f"user_{len(self.variables)}", second_user)
                continue
            self.variables[tensor.name] = self.layer.add_weight(
                name=tensor.name.replace(".", "_"),  # torch takes no dot in a name
                shape=tensor.values.shape,
                dtype=tensor.dtype,
                initializer="zeros",
                trainable=tensor.role == "parameter",
            )
        self.write({tensor.name: tensor.values for tensor in tensors})

    def read(self) -> Arrays:
        return to_numpy(self.variables)

    def write(self, values: Arrays) -> None:
        for name, array in values.items():
            self.variables[name].assign(keras.ops.cast(array, self.variables[name].dtype))

    def devices(self) -> Collection[str]:
        return devices_of(self.variables.values())

    def training_state(self) -> Arrays:
        return {
            f"{name}.trainable": np.array(variable.trainable)
            for name, variable in self.variables.items()
        }
