"""Refuse a model of which this process holds only a part."""

from torch import nn

# By name: importing FSDP takes a second, and some builds of torch lack it.
_SHARDED_TYPES = {"DTensor", "FSDPModule", "FullyShardedDataParallel", "ShardedTensor"}
_SHARD_MARKS = {"_fsdp_flattened": "FSDP", "ds_id": "DeepSpeed's ZeRO 3"}


def refuse_sharded(model: nn.Module) -> None:
    for name, part in (*model.named_modules(), *model.named_parameters(), *model.named_buffers()):
        signs = [kind.__name__ for kind in type(part).__mro__ if kind.__name__ in _SHARDED_TYPES]
        signs += [sign for mark, sign in _SHARD_MARKS.items() if mark in vars(part)]
        if signs:
            raise ValueError(
                f"{name or 'The model'} is sharded ({signs[0]}), and sharded models are not "
                "supported: the average and the checkpoints would hold one rank's part. "
                "Use DistributedDataParallel."
            )
