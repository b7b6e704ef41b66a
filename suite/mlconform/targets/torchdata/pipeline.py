"""torchdata's `StatefulDataLoader`, in the place of torch's own."""

import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from mlconform.contracts.pipeline import Batch, Pipeline, Recipe, Shard, Shuffle, Table
from mlconform.targets._shared.stateful_loader import StatefulLoader
from mlconform.targets.torch_dataloader.pipeline import Indexed, Streamed, TorchDataLoader


class TorchData(TorchDataLoader):
    packages = ("torchdata", "torch")
    capabilities = TorchDataLoader.capabilities | {"state", "stream_state"}

    def build(self, recipe: Recipe) -> Pipeline:
        torch.manual_seed(recipe.seed)
        source, batch, shard = recipe.source, recipe.find(Batch), recipe.find(Shard)
        dataset = Indexed(source, recipe) if isinstance(source, Table) else Streamed(source, recipe)
        shuffle, sampler = recipe.find(Shuffle) is not None, None
        if shard:
            sampler = StatefulDistributedSampler(
                dataset, shard.count, shard.index, shuffle, recipe.seed
            )
        loader = StatefulDataLoader(
            dataset,
            batch_size=batch.size if batch else None,
            drop_last=bool(batch and batch.drop_remainder),
            shuffle=shuffle and not shard,
            sampler=sampler,
            num_workers=recipe.workers if recipe.workers > 1 else 0,
        )
        return StatefulLoader(loader, sampler)
