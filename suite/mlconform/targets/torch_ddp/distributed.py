"""`DistributedDataParallel` and `ZeroRedundancyOptimizer`, with `Join` around a stream."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.distributed.algorithms.join import Join, Joinable
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from mlconform.contracts.distributed import Job, pytorch
from mlconform.targets._shared.torch_recipe import CAPABILITIES, AppState, TorchRecipe


class TorchDdp(TorchRecipe):
    capabilities = ("replicated", "sharded_optimizer", *CAPABILITIES)

    def prepare(self, job: Job, probe: pytorch.Probe) -> tuple[nn.Module, Optimizer]:
        unused = job.has_unused_parameters
        model = nn.parallel.DistributedDataParallel(probe, find_unused_parameters=unused)
        wrapper = ZeroRedundancyOptimizer if job.layout == "sharded_optimizer" else None
        return model, pytorch.optimizer(job, model.parameters(), wrapper)

    def syncing(self, model: Any, is_due: bool) -> AbstractContextManager[object]:
        return nullcontext() if is_due else model.no_sync()

    def around_epoch(self, job: Job, state: AppState) -> AbstractContextManager[object]:
        parts: list[Joinable] = [
            each for each in (state.model, state.optimizer) if isinstance(each, Joinable)
        ]
        return Join(parts, enable=job.stream)
