"""An adapter for the exporter contract. Fill in each method, then: mlconform run FILE:MyAdapter

It translates the suite's calls, and repairs nothing that the framework lacks. Each capability that
you declare turns on more checks, and the run then names the methods that it needs.
"""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlconform import Device
from mlconform.contracts.exporter import Arrays, ExporterAdapter, Format, Predictor, Request, Sample


# Move this into a module of its own: one check imports it where the model's source is absent.
def load(name: str, path: Path, device: Device) -> Predictor:
    raise NotImplementedError("Load the artifact. Return a function from inputs to outputs.")


# On PyTorch, subclass TorchAdapter from mlconform.contracts.exporter.pytorch.
class MyAdapter(ExporterAdapter[Any]):
    packages: Sequence[str] = ()  # Your distribution first: its version goes into the report.
    capabilities: Collection[str] = ()  # Such as "batch", "manifest" and "multi_format".
    formats = (Format("my-format", runtime=(), dynamic={"length": range(2, 100)}),)
    example_sizes: Mapping[str, int] = {"length": 20}
    model_modules: Collection[str] = ()  # What defines the model, its framework included.
    load = staticmethod(load)

    def make_model(self, seed: int, device: Device) -> Any:
        raise NotImplementedError("Return a small model in eval mode, with weights from the seed.")

    def make_inputs(self, sample: Sample) -> Arrays:
        raise NotImplementedError("Return arrays by name, from sample.seed and sample.sizes.")

    def run_eager(self, model: Any, inputs: Arrays) -> Arrays:
        raise NotImplementedError("Run the model, and return NumPy arrays by name.")

    def export(self, model: Any, request: Request) -> Mapping[str, Path]:
        raise NotImplementedError("Export into request.folder, and return the paths by format.")
