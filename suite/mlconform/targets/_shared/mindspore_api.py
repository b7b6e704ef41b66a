"""Recipes in MindSpore's dataset API, which the reference pipeline has too."""

from abc import abstractmethod
from types import ModuleType
from typing import Any

from mlconform.contracts.pipeline import (
    Batch,
    Filter,
    Gate,
    Map,
    Pipeline,
    RandomMap,
    Reader,
    Recipe,
    Shard,
    Shuffle,
    Skip,
    Stage,
    Stream,
)


class DatasetPipeline(Pipeline):
    ds: ModuleType

    def __init__(self, recipe: Recipe, processes: bool) -> None:
        self.recipe = recipe
        self.processes = processes
        self.ds.config.set_seed(recipe.seed)
        self.ds.config.set_callback_timeout(recipe.timeout)
        stages = list(recipe.stages)
        options: dict[str, Any] = {}
        if shard := recipe.find(Shard):
            stages.remove(shard)
            options = {"num_shards": shard.count, "shard_id": shard.index}
        if not isinstance(recipe.source, Stream):
            options["shuffle"] = Shuffle() in stages
            stages = [stage for stage in stages if stage != Shuffle()]
        self.dataset = self.ds.GeneratorDataset(recipe.source.rows, recipe.names, **options)
        for stage in stages:
            self.dataset = self.extended(self.dataset, stage)

    def extended(self, dataset: Any, stage: Stage) -> Any:
        match stage:
            case Map(operations, columns, workers):
                return self.mapped(dataset, list(operations), list(columns), workers)
            case RandomMap(column, workers):
                return self.mapped(dataset, self.random_operations(), [column], workers)
            case Filter(predicate, columns):
                return dataset.filter(predicate, list(columns))
            case Skip(count):
                return dataset.skip(count)
            case Shuffle(buffer):
                return dataset.shuffle(buffer)
            case Gate(name, num_batch, callback):
                return dataset.sync_wait(name, num_batch, callback)
            case Batch(size, drop_remainder):
                return dataset.batch(size, drop_remainder)

    def mapped(self, dataset: Any, operations: list[Any], columns: list[str], workers: int) -> Any:
        return dataset.map(
            operations,
            columns,
            num_parallel_workers=workers,
            python_multiprocessing=self.processes and workers > 1,
        )

    @abstractmethod
    def random_operations(self) -> list[Any]: ...

    @abstractmethod
    def reader(self, iterator: Any) -> Reader: ...

    def iterate(self, epochs: int) -> Reader:
        return self.reader(self.dataset.create_dict_iterator(num_epochs=epochs, output_numpy=True))

    def update(self, name: str, num_batch: int | None, data: object) -> None:
        self.dataset.sync_update(name, num_batch, data)
