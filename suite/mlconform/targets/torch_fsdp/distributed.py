"""`fully_shard` and `parallelize_module`, alone and on a mesh."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from mlconform.contracts.distributed import Job, pytorch
from mlconform.targets._shared.torch_recipe import CAPABILITIES, TorchRecipe


class TorchFsdp(TorchRecipe):
    capabilities = (
        *("fully_sharded", "tensor_parallel", "hybrid_sharded", "sharded_tensor_parallel"),
        *CAPABILITIES,
    )

    def prepare(self, job: Job, probe: pytorch.Probe) -> tuple[nn.Module, Optimizer]:
        model = pytorch.shard(probe, job)
        if job.has_unused_parameters and isinstance(model, FSDPModule):
            model.set_reduce_scatter_unused_params(True)
        return model, pytorch.optimizer(job, model.parameters())

    def syncing(self, model: Any, is_due: bool) -> AbstractContextManager[object]:
        if isinstance(model, FSDPModule):
            model.set_requires_gradient_sync(is_due)
        return nullcontext()
