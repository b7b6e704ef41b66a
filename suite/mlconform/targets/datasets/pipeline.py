"""Hugging Face's `IterableDataset`, in the `StatefulDataLoader` that its manual recommends."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset
from datasets.distributed import split_dataset_by_node
from torch.utils.data import default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from mlconform.contracts.pipeline import (
    Arrays,
    Batch,
    Conventions,
    Filter,
    Map,
    Pipeline,
    PipelineAdapter,
    Recipe,
    Shard,
    Shuffle,
    Skip,
    Stream,
    Table,
)
from mlconform.targets._shared.stateful_loader import StatefulLoader


def _files(rows: int, recipe: Recipe) -> int:
    """What the library calls shards. Each worker of each rank needs one."""
    shard = recipe.find(Shard)
    return max(1, min(rows, recipe.workers * (shard.count if shard else 1)))


def _generated(parts: list[int], recipe: Recipe) -> Iterator[Arrays]:
    assert isinstance(recipe.source, Stream)
    for part in parts:
        for row in itertools.islice(recipe.source.rows(), part, None, recipe.workers):
            yield dict(zip(recipe.names, row, strict=True))


def _source(recipe: Recipe) -> Any:
    if not isinstance(recipe.source, Table):
        arguments = {"parts": list(range(recipe.workers)), "recipe": recipe}
        return IterableDataset.from_generator(_generated, gen_kwargs=arguments)
    # In Arrow, as a dataset that is loaded from files.
    rows = list(recipe.source.rows)
    columns = {name: [row[at].tolist() for row in rows] for at, name in enumerate(recipe.names)}
    return Dataset.from_dict(columns).to_iterable_dataset(_files(len(rows), recipe))


def _arrays(recipe: Recipe, example: dict[str, Any]) -> dict[str, Any]:
    """An example holds Python's own numbers and lists."""
    return {each.name: np.array(example[each.name], each.dtype) for each in recipe.source.columns}


def _mapped(recipe: Recipe, stage: Map, example: dict[str, Any]) -> Arrays:
    return stage.apply(_arrays(recipe, example))


def _is_kept(recipe: Recipe, stage: Filter, example: dict[str, Any]) -> bool:
    row = _arrays(recipe, example)
    return stage.predicate(*(row[name] for name in stage.columns))


def _collated(recipe: Recipe, examples: list[dict[str, Any]]) -> Any:
    return default_collate([_arrays(recipe, each) for each in examples])


class Datasets(PipelineAdapter):
    packages = ("datasets", "torchdata", "torch")
    capabilities = (
        *("map", "filter", "batch", "shuffle", "shard", "skip", "stream"),
        *("parallel", "processes", "state", "stream_state"),
    )
    conventions = Conventions(new_iterator="next-epoch")

    def build(self, recipe: Recipe) -> Pipeline:
        dataset = _source(recipe)
        for stage in recipe.stages:
            if isinstance(stage, Shard):
                dataset = split_dataset_by_node(dataset, stage.index, stage.count)
            elif isinstance(stage, Skip):
                dataset = dataset.skip(stage.count)
            elif isinstance(stage, Shuffle):
                assert isinstance(recipe.source, Table)
                size = stage.buffer or max(1, len(recipe.source.rows))
                dataset = dataset.shuffle(recipe.seed, buffer_size=size)
            elif isinstance(stage, Map):
                dataset = dataset.map(functools.partial(_mapped, recipe, stage))
            elif isinstance(stage, Filter):
                dataset = dataset.filter(functools.partial(_is_kept, recipe, stage))
        batch, workers = recipe.find(Batch), recipe.workers if recipe.workers > 1 else 0
        loader = StatefulDataLoader(
            dataset,
            batch_size=batch.size if batch else None,
            drop_last=bool(batch and batch.drop_remainder),
            collate_fn=functools.partial(_collated if batch else _arrays, recipe),
            num_workers=workers,
            persistent_workers=workers > 0,
        )
        return StatefulLoader(loader, dataset)

    def lanes(self, rows: int, recipe: Recipe) -> Sequence[Sequence[int]]:
        if isinstance(recipe.source, Stream):
            return [range(first, rows, recipe.workers) for first in range(recipe.workers)]
        return [part.tolist() for part in np.array_split(range(rows), recipe.workers)]
