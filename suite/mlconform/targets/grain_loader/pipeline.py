"""Grain's `DataLoader` with an `IndexSampler`, in the training process."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import grain
import numpy as np

from mlconform.contracts.pipeline import (
    Arrays,
    Batch,
    Conventions,
    Filter,
    Map,
    Pipeline,
    PipelineAdapter,
    RandomMap,
    Reader,
    Recipe,
    Shard,
    Shuffle,
    Table,
)
from mlconform.targets.grain.pipeline import is_kept, named, with_draw


@dataclass
class _Map(grain.transforms.Map):
    function: Callable[[Any], Arrays]

    def map(self, element: Any) -> Arrays:
        return self.function(element)


@dataclass
class _RandomMap(grain.transforms.RandomMap):
    stage: RandomMap

    def random_map(self, element: Arrays, rng: np.random.Generator) -> Arrays:
        return with_draw(self.stage, element, rng)


@dataclass
class _Filter(grain.transforms.Filter):
    stage: Filter

    def filter(self, element: Arrays) -> bool:
        return is_kept(self.stage, element)


def _operations(recipe: Recipe) -> list[Any]:
    operations: list[Any] = [_Map(partial(named, recipe))]
    for stage in recipe.stages:
        match stage:
            case Map():
                operations.append(_Map(stage.apply))
            case RandomMap():
                operations.append(_RandomMap(stage))
            case Filter():
                operations.append(_Filter(stage))
            case Batch():
                operations.append(grain.transforms.Batch(stage.size, stage.drop_remainder))
    return operations


class _Reader(Reader):
    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def read(self) -> Arrays | None:
        return next(self._iterator, None)

    def close(self) -> None:
        del self._iterator

    def save(self, folder: Path) -> None:
        (folder / "state.json").write_bytes(self._iterator.get_state())

    def load(self, folder: Path) -> None:
        self._iterator.set_state((folder / "state.json").read_bytes())


class _Pipeline(Pipeline):
    def __init__(self, recipe: Recipe) -> None:
        assert isinstance(recipe.source, Table)
        rows, shard = recipe.source.rows, recipe.find(Shard) or Shard(1, 0)
        sampler = grain.samplers.IndexSampler(
            len(rows),
            grain.sharding.ShardOptions(shard.index, shard.count),
            shuffle=recipe.find(Shuffle) is not None,
            num_epochs=1,
            seed=recipe.seed,
        )
        operations = _operations(recipe)
        self._loader = grain.DataLoader(data_source=rows, sampler=sampler, operations=operations)

    def iterate(self, epochs: int) -> Reader:
        return _Reader(iter(self._loader))


class GrainLoader(PipelineAdapter):
    packages = ("grain",)
    capabilities = ("map", "random_map", "filter", "batch", "shuffle", "shard", "state")
    conventions = Conventions(shuffle="whole")

    def build(self, recipe: Recipe) -> Pipeline:
        return _Pipeline(recipe)
