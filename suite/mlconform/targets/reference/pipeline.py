"""The reference pipeline, with worker processes."""

import json
from pathlib import Path
from typing import Any

import mlconform_reference.pipeline as ds
from mlconform.contracts.pipeline import Arrays, Conventions, PipelineAdapter, Reader, Recipe
from mlconform.targets._shared.mindspore_api import DatasetPipeline


class ReferenceReader(Reader):
    def __init__(self, iterator: ds.DatasetIterator[Arrays]) -> None:
        self.iterator = iterator

    def read(self) -> Arrays | None:
        return next(self.iterator, None)

    def close(self) -> None:
        self.iterator.close()

    def save(self, folder: Path) -> None:
        (folder / "state.json").write_text(json.dumps(self.iterator.state_dict()))

    def load(self, folder: Path) -> None:
        self.iterator.load_state_dict(json.loads((folder / "state.json").read_text()))


class ReferenceDataset(DatasetPipeline):
    ds = ds

    def random_operations(self) -> list[Any]:
        return [lambda _: ds.rng().random()]

    def reader(self, iterator: Any) -> Reader:
        return ReferenceReader(iterator)


class ReferencePipeline(PipelineAdapter):
    packages = ("numpy",)
    capabilities = frozenset(
        {"map", "batch", "shuffle", "filter", "shard", "stream", "random_map", "state"}
        | {"parallel", "processes", "sync", "epochs", "timeout", "stream_state", "skip"}
    )
    conventions = Conventions(uneven_shards="padded", read_ahead=100)

    def build(self, recipe: Recipe) -> ReferenceDataset:
        return ReferenceDataset(recipe, processes="processes" in self.capabilities)
