"""`mlconform_reference.ema`'s runner and hooks, under DDP, FSDP2 and tensor parallelism."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint  # The runner would import it in each rank that saves shards.
from torch import distributed, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, Subset

from mlconform.contracts.distributed import Job, Observer, Trained, pytorch
from mlconform.core.spec import specs
from mlconform_reference import ema as reference


class _Observing(reference.Hook):
    def __init__(self, job: Job, observer: Observer) -> None:
        self._accumulate, self._observer, self._pending = job.accumulate, observer, 0

    def after_batch(self, runner: reference.Runner) -> None:
        self._pending += 1
        if self._pending == self._accumulate:
            self.after_last_batch(runner)

    def after_last_batch(self, runner: reference.Runner) -> None:
        if self._pending:
            self._pending = 0
            self._observer.updated(lambda: pytorch.weights(runner.model))
            self._observer.reported(runner.step_loss)


def _hooks(job: Job, folder: Path, optimizer: torch.optim.Optimizer) -> list[reference.Hook]:
    scale = job.loss_scale
    hooks: list[reference.Hook] = [
        reference.OptimizerHook(
            accumulate=job.accumulate,
            max_norm=job.clip,
            scheduler=pytorch.scheduler(job, optimizer),
            scaler=torch.amp.GradScaler(pytorch.device(job).type, scale) if scale else None,
            defer_sync=job.defer_sync,
        )
    ]
    if job.average:
        hooks.append(reference.EmaHook(job.average))
    if job.save_every or job.consolidate:
        options = {"every": job.save_every, "in_background": job.async_save}
        hooks.append(reference.CheckpointHook(folder, **options))  # type: ignore[arg-type]
    return hooks


class ReferenceDistributed(pytorch.TorchAdapter):
    packages = ("mlconform", "torch")
    devices = ("cpu", "gpu")
    # torch has no ZeRO-2.
    capabilities = tuple(specs()["distributed"].capabilities.keys() - {"sharded_gradients"})

    def train(self, job: Job, folder: Path, observer: Observer) -> Trained:
        device = pytorch.device(job)
        if job.device == "gpu":
            torch.cuda.set_device(device)
        distributed.init_process_group("nccl" if job.device == "gpu" else "gloo")
        if job.is_seeded:
            torch.manual_seed(job.seed + job.data_rank)
        probe = pytorch.Probe(job, observer).to(device)
        model: nn.Module = (
            nn.parallel.DistributedDataParallel(
                probe, find_unused_parameters=job.has_unused_parameters
            )
            if job.layout in ("replicated", "sharded_optimizer")
            else pytorch.shard(probe, job)
        )
        wrapper = ZeroRedundancyOptimizer if job.layout == "sharded_optimizer" else None
        optimizer = pytorch.optimizer(job, model.parameters(), wrapper)

        def loss(model: nn.Module, batch: pytorch.Batch) -> tuple[torch.Tensor, torch.Tensor]:
            batch = {name: each.to(device) for name, each in batch.items()}
            return model(**batch), pytorch.targets(batch)

        def observe_the_average(model: nn.Module) -> None:
            observer.averaged(pytorch.validation_loss(model, job), lambda: pytorch.weights(model))

        hooks = [*_hooks(job, folder, optimizer), _Observing(job, observer)]
        runner = reference.Runner(model, optimizer, loss, hooks)
        runner.fit(
            pytorch.loader(job),
            job.epochs,
            validate=observe_the_average if job.average else None,
            resume=reference.latest_checkpoint(folder),
        )
        return pytorch.trained(model, **_results(job, folder, runner))


def _results(job: Job, folder: Path, runner: reference.Runner) -> dict[str, Any]:
    results: dict[str, Any] = {}
    if job.validation and not job.average:
        own = range(job.data_rank, len(job.validation), job.data_ranks)
        loader = DataLoader(Subset(pytorch.dataset(job, validation=True), own), job.batch_size)
        results["evaluation"] = runner.validate(lambda _: runner.mean_loss(loader))
    if job.consolidate and (path := reference.latest_checkpoint(folder)):
        weights = reference.load_weights(path, ema=None)
        results["consolidated"] = {name: each.numpy() for name, each in weights.items()}
    return results
