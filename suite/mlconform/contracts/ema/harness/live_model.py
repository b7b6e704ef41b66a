"""The suite's handle on an adapter's model. It sets the weights, and checks the adapter's work."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from mlconform.checking import (
    Array,
    Arrays,
    Device,
    NotApplicable,
    ProtocolError,
    Violation,
    arrange,
    assert_identical,
    call,
    device_names,
    received,
    require_methods,
)
from mlconform.contracts.ema.harness.model_tensors import draw
from mlconform.contracts.ema.protocol import EmaAdapter, Model, Network, Tensor, Wrapper
from mlconform_fixtures.trajectories import Trajectory


class LiveModel:
    def __init__(
        self,
        adapter: EmaAdapter[Any],
        tensors: Sequence[Tensor],
        device: Device,
        trajectory: Trajectory,
        still: Collection[str],
    ) -> None:
        self.tensors = tensors
        self.device = device
        self._trajectory = trajectory
        self._still = still
        self.native: Model = arrange(adapter.model, _fresh(tensors), device)
        if not isinstance(self.native, Model):
            raise ProtocolError(f"model() returned {self.native!r}. Return a Model.")
        require_methods(self.native, adapter.capabilities)
        if (found := device_names(arrange(self.native.devices))) != {device}:
            raise ProtocolError(f"model() was asked for the {device}, and built on {found}.")
        self.require_values({tensor.name: tensor.values for tensor in tensors}, "after model()")

    def values_at(self, step: int) -> dict[str, Array]:
        return {
            tensor.name: tensor.values
            if tensor.name in self._still
            else draw(self._trajectory, step, tensor.name, tensor.values.shape, tensor.dtype)
            for tensor in self.tensors
            if not tensor.tied_to
        }

    def read(self) -> dict[str, Array]:
        return received(arrange(self.native.read), "the result of Model.read()")

    def training_state(self) -> dict[str, Array]:
        return received(arrange(self.native.training_state), "the result of training_state()")

    def write(self, values: Arrays) -> None:
        arrange(self.native.write, _copied(values))

    def rebind(self, values: Arrays) -> None:
        arrange(self.native.rebind, _copied(values))
        self.require_values(values, "after rebind()")

    def wrap(self, wrapper: Wrapper) -> None:
        arrange(self.native.wrap, wrapper)

    def lost_to_the_optimizer(self) -> set[str]:
        return set(arrange(self.native.lost_to_the_optimizer))

    def add_network(self, network: Network) -> None:
        if (added := arrange(self.native.add_network, network)) is None:
            raise NotApplicable("The adapter's Model has no add_network().")
        self.tensors = [*self.tensors, *added]

    def predict(self, inputs: Array, *, training: bool = False) -> dict[str, Array]:
        """The framework may have left the model unable to run, so it answers for an exception."""
        outputs = call(self.native.predict, inputs.copy(), training=training)
        return received({"output": outputs}, "the result of Model.predict()")

    def in_graph(self) -> bool:
        return bool(arrange(self.native.in_graph))

    def restructure(self, tensors: Sequence[Tensor]) -> None:
        arrange(self.native.restructure, _fresh(tensors))
        self.tensors = tensors
        shapes = {name: values.shape for name, values in self.read().items()}
        if shapes != {tensor.name: tensor.values.shape for tensor in tensors}:
            raise ProtocolError(f"restructure() left other tensors than it was given: {shapes}.")

    def require_values(self, values: Arrays, when: str) -> None:
        held = self.read()
        if all(name in held and np.array_equal(held[name], values[name]) for name in values):
            return
        try:
            assert_identical(got=held, expected=values, when=when)
        except Violation as error:
            raise ProtocolError(f"The model does not hold what it was given: {error}") from None


def _copied(values: Arrays) -> Arrays:
    """An adapter may keep what it is given, and the oracle must not see its later writes."""
    return {name: array.copy() for name, array in values.items()}


def _fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [dataclasses.replace(tensor, values=tensor.values.copy()) for tensor in tensors]
