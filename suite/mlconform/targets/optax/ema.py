"""`optax.ema` with its defaults, applied to the parameters, and saved with Orbax."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

from mlconform import Device
from mlconform.contracts.ema import (
    Arrays,
    Average,
    Conventions,
    EmaAdapter,
    Model,
    Schedule,
    Tensor,
)

from .arrays import devices_of, to_numpy


def _array(values: Any, dtype: Any) -> Any:
    # Cast in NumPy, where nothing is compiled.
    return jax.device_put(np.array(values, jnp.dtype(dtype)))


class JaxModel(Model):
    """A dict of parameters. Buffers stay beside it, in NumPy, since JAX has no int64 by default."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.parameters: dict[str, Any] = {}
        self._buffers: dict[str, Any] = {}
        self.restructure(tensors)

    def restructure(self, tensors: Sequence[Tensor]) -> None:
        earlier, self.parameters, self._buffers = self.read(), {}, {}
        for tensor in tensors:
            kept = earlier.get(tensor.name, tensor.values)
            values = kept if kept.shape == tensor.values.shape else tensor.values
            if tensor.role == "buffer":
                self._buffers[tensor.name] = values.copy()
            else:
                self.parameters[tensor.name] = _array(values, tensor.dtype)

    def read(self) -> Arrays:
        return to_numpy(self.parameters | self._buffers)

    def write(self, values: Arrays) -> None:
        for name, array in values.items():
            if name in self._buffers:
                self._buffers[name] = array.copy()
            else:
                self.parameters[name] = _array(array, self.parameters[name].dtype)

    def devices(self) -> Collection[str]:
        return devices_of(self.parameters)


class OptaxAverage(Average):
    def __init__(self, model: JaxModel, schedule: Schedule) -> None:
        self.model, self.ema = model, optax.ema(schedule.decay)
        self.state = self.ema.init(model.parameters)
        # Only `update` returns the debiased average, so its user keeps that beside the state.
        self.average = self.state.ema

    def update(self) -> None:
        self.average, self.state = self.ema.update(self.model.parameters, self.state)

    def read(self) -> Arrays:
        return to_numpy(self.average)

    def devices(self) -> Collection[str]:
        return devices_of(self.average)

    def _tree(self) -> dict[str, Any]:
        return {"average": self.average, "state": self.state}

    def save(self, folder: Path) -> None:
        with ocp.CheckpointManager(folder) as manager:
            manager.save(int(self.state.count), args=ocp.args.StandardSave(self._tree()))

    def load(self, folder: Path) -> None:
        with ocp.CheckpointManager(folder) as manager:
            like = ocp.args.StandardRestore(self._tree())
            tree = manager.restore(manager.latest_step(), args=like)
        self.average, self.state = tree["average"], tree["state"]


class OptaxEma(EmaAdapter[JaxModel]):
    packages = ("optax", "orbax-checkpoint", "jax")
    capabilities = ("half", "complex", "restructure", "state")
    conventions = Conventions(start=None, debiased=True)

    def decay_at(self, call: int, schedule: Schedule) -> float:
        return 1 - (1 - schedule.decay) / (1 - schedule.decay**call)

    def model(self, tensors: Sequence[Tensor], device: Device) -> JaxModel:
        return JaxModel(tensors)

    def average(self, model: JaxModel, schedule: Schedule) -> OptaxAverage:
        return OptaxAverage(model, schedule)
