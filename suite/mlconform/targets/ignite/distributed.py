"""Ignite's supervised trainer with the helpers of `ignite.distributed`, on CPU ranks."""

from pathlib import Path
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_evaluator
from ignite.handlers import Checkpoint, DiskSaver, EMAHandler, LRScheduler
from ignite.metrics import Loss
from ignite.utils import manual_seed
from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from mlconform.checking import Arrays
from mlconform.contracts.distributed import Conventions, Job, Observer, Trained, pytorch

from .checkpoints import resumed_saver
from .engines import supervised_trainer


class _Model(nn.Module):
    """Ignite passes a model one argument."""

    def __init__(self, job: Job, observer: Observer) -> None:
        super().__init__()
        self.probe = pytorch.Probe(job, observer)

    def forward(self, batch: pytorch.Batch) -> Tensor:
        total: Tensor = self.probe(**batch)
        return total


def _with_targets(batch: pytorch.Batch, **_: object) -> tuple[pytorch.Batch, Tensor]:
    return batch, pytorch.targets(batch)


def _loader(job: Job, *, validation: bool = False) -> Any:
    if job.stream and not validation:
        return pytorch.loader(job)  # `auto_dataloader` asks its user to split a stream.
    # It divides these numbers among the ranks.
    return idist.auto_dataloader(
        pytorch.dataset(job, validation=validation),
        batch_size=job.batch_size * job.ranks,
        num_workers=job.loader_workers * job.ranks,
        shuffle=job.shuffle_seed is not None and not validation,
    )


def _evaluate(job: Job, model: nn.Module) -> float:
    # The loss is a mean over targets, so a batch counts by those and not by its rows.
    metrics = {"loss": Loss(torch.div, batch_size=int)}
    evaluator = create_supervised_evaluator(model, metrics, prepare_batch=_with_targets)
    return float(evaluator.run(_loader(job, validation=True)).metrics["loss"])


def _consolidate(model: nn.Module, trainer: Any, folder: Path) -> Arrays | None:
    disk = DiskSaver(folder, require_empty=False)
    Checkpoint({"model": model}, disk, filename_pattern="final.pt")(trainer)
    if idist.get_rank():
        return None
    saved = torch.load(folder / "final.pt", weights_only=True)
    return {name.removeprefix("probe."): each.numpy() for name, each in saved.items()}


def _attach_average(job: Job, model: nn.Module, trainer: Any, observer: Observer) -> nn.Module:
    assert job.average
    handler = EMAHandler(model, momentum=1 - job.average)
    handler.attach(trainer, event=Events.ITERATION_COMPLETED(every=job.accumulate))
    average: nn.Module = handler.ema_model

    def report() -> None:
        loss = pytorch.validation_loss(handler.ema_model.probe, job)
        observer.averaged(loss, lambda: pytorch.weights(average))

    trainer.add_event_handler(Events.EPOCH_COMPLETED, report)
    return average


def _fit(job: Job, folder: Path, observer: Observer) -> Trained:
    if job.is_seeded:
        manual_seed(job.seed + job.rank)
    unused = job.has_unused_parameters
    model = idist.auto_model(_Model(job, observer), find_unused_parameters=unused)
    wrapper = ZeroRedundancyOptimizer if job.layout == "sharded_optimizer" else None
    optimizer = idist.auto_optim(pytorch.optimizer(job, model.parameters(), wrapper))
    loader = _loader(job)
    trainer, objects = supervised_trainer(
        model,
        optimizer,
        torch.div,
        scheduler=LRScheduler(pytorch.scheduler(job, optimizer)),
        sampler=loader.sampler,
        accumulate=job.accumulate,
        loss_scale=job.loss_scale,
        prepare_batch=_with_targets,
    )

    def report() -> None:
        observer.updated(lambda: pytorch.weights(model))
        observer.reported(trainer.state.metrics["loss"])

    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=job.accumulate), report)
    if job.average:
        objects["ema_model"] = _attach_average(job, model, trainer, observer)
    if job.save_every:
        due = Events.ITERATION_COMPLETED(every=job.save_every * job.accumulate)
        trainer.add_event_handler(due, resumed_saver(objects, folder))
    trainer.run(loader, max_epochs=job.epochs)
    return pytorch.trained(
        model,
        evaluation=_evaluate(job, model) if job.validation and not job.average else None,
        consolidated=_consolidate(model, trainer, folder) if job.consolidate else None,
    )


class IgniteDistributed(pytorch.TorchAdapter):
    packages = ("pytorch-ignite", "torch")
    # No `clip` or `deferred_sync`: those take a training step that the user writes.
    capabilities = (
        *("replicated", "sharded_optimizer", "accumulate", "schedule", "loss_scaling", "average"),
        *("loss_report", "evaluate", "shuffle", "stream", "loader_workers"),
        *("checkpoint", "consolidate"),
    )
    conventions = Conventions(short_window="carried")

    def train(self, job: Job, folder: Path, observer: Observer) -> Trained:
        with idist.Parallel("gloo"):
            return _fit(job, folder, observer)
