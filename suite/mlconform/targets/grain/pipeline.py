"""Grain's `MapDataset` and `IterDataset`, read by threads."""

import functools
import json
from pathlib import Path
from typing import Any

import grain
import numpy as np

from mlconform.contracts.pipeline import (
    Arrays,
    Batch,
    Filter,
    Map,
    Pipeline,
    PipelineAdapter,
    RandomMap,
    Reader,
    Recipe,
    Row,
    Shard,
    Shuffle,
    Skip,
    Stage,
    Table,
)


def named(recipe: Recipe, values: Row) -> Arrays:
    return dict(zip(recipe.names, values, strict=True))


def with_draw(stage: RandomMap, row: Arrays, generator: np.random.Generator) -> Arrays:
    return {**row, stage.column: np.asarray(generator.random())}


def is_kept(stage: Filter, row: Arrays) -> bool:
    return stage.predicate(*(row[name] for name in stage.columns))


def _iterable(dataset: Any, recipe: Recipe) -> Any:
    if isinstance(dataset, grain.IterDataset):
        return dataset
    return dataset.to_iter_dataset(grain.ReadOptions(num_threads=recipe.workers))


def _with_stage(dataset: Any, stage: Stage, recipe: Recipe) -> Any:
    match stage:
        case Skip():
            return dataset[stage.count :]
        case Shard():
            return dataset[stage.index :: stage.count]
        case Shuffle(buffer=None):
            return dataset.shuffle()
        case Shuffle():
            return grain.experimental.WindowShuffleIterDataset(
                _iterable(dataset, recipe), window_size=stage.buffer, seed=recipe.seed
            )
        case Map():
            return dataset.map(stage.apply)
        case RandomMap():
            return dataset.random_map(functools.partial(with_draw, stage))
        case Filter():
            return dataset.filter(functools.partial(is_kept, stage))
    assert isinstance(stage, Batch)
    return _iterable(dataset, recipe).batch(stage.size, drop_remainder=stage.drop_remainder)


class _Reader(Reader):
    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    def read(self) -> Arrays | None:
        return next(self._iterator, None)

    def close(self) -> None:
        self._iterator.close()

    def save(self, folder: Path) -> None:
        (folder / "state.json").write_text(json.dumps(self._iterator.get_state()))

    def load(self, folder: Path) -> None:
        self._iterator.set_state(json.loads((folder / "state.json").read_text()))


class _Pipeline(Pipeline):
    def __init__(self, recipe: Recipe) -> None:
        assert isinstance(recipe.source, Table)
        dataset = grain.MapDataset.source(recipe.source.rows).seed(recipe.seed)
        dataset = dataset.map(functools.partial(named, recipe))
        for stage in recipe.stages:
            dataset = _with_stage(dataset, stage, recipe)
        self._dataset = _iterable(dataset, recipe)

    def iterate(self, epochs: int) -> Reader:
        return _Reader(iter(self._dataset))


class Grain(PipelineAdapter):
    packages = ("grain",)
    # No `stream`: its user would write the iterator, and the position in it.
    capabilities = (
        *("map", "random_map", "filter", "batch", "shuffle", "shard", "skip", "parallel", "state"),
    )

    def build(self, recipe: Recipe) -> Pipeline:
        return _Pipeline(recipe)
