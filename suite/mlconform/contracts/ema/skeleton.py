"""An adapter for the EMA contract. Fill in each method, then: mlconform run FILE:MyAdapter

It translates the suite's calls, and repairs nothing that the framework lacks. Each capability that
you declare turns on more checks, and the run then names the methods that it needs.
"""

from collections.abc import Collection, Sequence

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


# On PyTorch, drop this class, and subclass TorchAdapter from mlconform.contracts.ema.pytorch.
class MyModel(Model):
    def __init__(self, tensors: Sequence[Tensor], device: Device) -> None:
        raise NotImplementedError("Build a model from each tensor's name, values, dtype and role.")

    def read(self) -> Arrays:
        raise NotImplementedError("Return the live values as NumPy arrays, by name.")

    def write(self, values: Arrays) -> None:
        raise NotImplementedError("Change the named tensors in place, as an optimiser does.")

    def devices(self) -> Collection[str]:
        return {"cpu"}  # Beyond the CPU, ask the tensors where they are.


class MyAverage(Average):
    def __init__(self, model: MyModel, schedule: Schedule) -> None:
        raise NotImplementedError("Attach your EMA to the model, with schedule.decay.")

    def update(self) -> None:
        raise NotImplementedError("Make the call that follows an optimiser step.")

    def read(self) -> Arrays:
        raise NotImplementedError("Return the average as NumPy arrays, by the model's names.")

    def devices(self) -> Collection[str]:
        return {"cpu"}


class MyAdapter(EmaAdapter[MyModel]):
    packages: Sequence[str] = ()  # Your distribution first: its version goes into the report.
    capabilities: Collection[str] = ()  # Such as "buffers", "state" and "swap".
    conventions = Conventions(start="weights", frozen="averaged", float_buffers="untracked")

    def model(self, tensors: Sequence[Tensor], device: Device) -> MyModel:
        return MyModel(tensors, device)

    def average(self, model: MyModel, schedule: Schedule) -> MyAverage:
        return MyAverage(model, schedule)

    def decay_at(self, call: int, schedule: Schedule) -> float | None:
        return schedule.decay  # With a warm-up, its documented formula. Calls count from 1.
