"""Ignite's supervised trainer and evaluator, with its handlers."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import ignite.distributed as idist
import torch
from ignite.engine import Events, create_supervised_evaluator
from ignite.handlers import Checkpoint, DiskSaver, LRScheduler, create_lr_scheduler_with_warmup
from ignite.metrics import Loss
from ignite.utils import manual_seed

from mlconform import on_ranks
from mlconform.checking.torch_devices import devices_of
from mlconform.contracts.trainer import (
    Arrays,
    Evaluated,
    Job,
    Metrics,
    Trained,
    TrainerAdapter,
    pytorch,
)

from .checkpoints import by_iteration, resumed_saver
from .engines import supervised_trainer

_Value = TypeVar("_Value")


def _scheduler(job: Job, optimizer: torch.optim.Optimizer) -> Any:
    if not job.warmup:
        return LRScheduler(pytorch.scheduler(job, optimizer))
    constant = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    # The duration includes the first update at the full rate.
    return create_lr_scheduler_with_warmup(constant, 0.0, warmup_duration=job.warmup + 1)


def _evaluation(job: Job, probe: pytorch.Probe) -> tuple[Any, Callable[[], Metrics]]:
    evaluator = create_supervised_evaluator(probe, {"loss": Loss(probe.loss)})
    # Without a generator of its own, a loader draws from the one that dropout uses.
    loader = idist.auto_dataloader(
        pytorch.dataset(job, job.validation),
        batch_size=job.validation_batch_size,
        shuffle=False,
        generator=torch.Generator(),
    )
    return evaluator, lambda: dict(evaluator.run(loader).metrics)


def _best_saver(probe: pytorch.Probe, trainer: Any, folder: Path) -> Any:
    return Checkpoint(
        {"model": probe},
        DiskSaver(folder / "best", require_empty=False),
        score_function=Checkpoint.get_default_score_fn("loss", -1.0),
        global_step_transform=lambda *_: trainer.state.iteration,
    )


def _fit(job: Job, folder: Path) -> Trained:
    manual_seed(job.seed + idist.get_rank())
    probe = pytorch.Probe(job)
    model = idist.auto_model(probe) if job.replicas > 1 else probe
    optimizer = idist.auto_optim(pytorch.optimizer(job, model))
    loader = idist.auto_dataloader(
        pytorch.dataset(job, job.train), batch_size=job.batch_size, shuffle=job.shuffle_buffer > 0
    )
    trainer, objects = supervised_trainer(
        model,
        optimizer,
        probe.loss,
        scheduler=_scheduler(job, optimizer),
        sampler=loader.sampler,
        accumulate=job.accumulate,
        loss_scale=job.loss_scale,
    )
    losses: dict[int, float] = {}
    evaluations: dict[int, Metrics] = {}

    def step() -> int:
        return int(trainer.state.iteration // job.accumulate)

    def every(updates: int) -> Any:
        return Events.ITERATION_COMPLETED(every=updates * job.accumulate)

    trainer.add_event_handler(
        every(job.log_every or 1), lambda: losses.update({step(): trainer.state.metrics["loss"]})
    )
    if batches := job.evaluate_every_batches or (job.evaluate_every or 0) * job.accumulate:
        evaluator, evaluate = _evaluation(job, probe)
        trainer.add_event_handler(
            Events.ITERATION_COMPLETED(every=batches),
            lambda: evaluations.update({step(): evaluate()}),
        )
        if job.keep_best:
            # Its state is the best score so far.
            objects["best"] = _best_saver(probe, trainer, folder)
            evaluator.add_event_handler(Events.COMPLETED, objects["best"])
    if job.save_every:
        saver = resumed_saver(objects, folder, job.keep)
        trainer.add_event_handler(every(job.save_every) | Events.COMPLETED, saver)
    if job.epochs:
        trainer.run(loader, max_epochs=job.epochs)
    else:
        trainer.run(loader, max_iters=job.steps * job.accumulate)
    return Trained(
        step=step(),
        weights=pytorch.weights(probe.state_dict()),
        losses=losses,
        evaluations=evaluations,
        devices=devices_of(probe.parameters()),
        replicas=idist.get_world_size(),
    )


def _validate(job: Job, times: int) -> Evaluated:
    probe = pytorch.Probe(job)
    _, evaluate = _evaluation(job, probe)
    return Evaluated(
        results=[evaluate() for _ in range(times)],
        weights=pytorch.weights(probe.state_dict()),
        replicas=idist.get_world_size(),
    )


def _as_a_rank(function: Callable[[], _Value]) -> _Value:
    with idist.Parallel("gloo"):
        return function()


def _on_replicas(job: Job, function: Callable[[], _Value]) -> _Value:
    if job.replicas == 1:
        return function()
    return on_ranks(job.replicas, functools.partial(_as_a_rank, function))[0]


class IgniteTrainer(TrainerAdapter):
    packages = ("pytorch-ignite", "torch")
    # No `clip` or `masked_loss`: those take a training step that the user writes.
    capabilities = (
        *("schedule", "warmup", "l2", "adamw", "accumulate", "loss_scaling", "token_model"),
        *("shuffle", "dropout", "epochs", "iterable", "replicas", "group_rates"),
        *("checkpoint", "rotation", "best", "evaluate", "evaluate_mid_window"),
    )

    def train(self, job: Job, folder: Path) -> Trained:
        return _on_replicas(job, functools.partial(_fit, job, folder))

    def checkpoints(self, job: Job, folder: Path) -> Mapping[int, Arrays]:
        states = {at: torch.load(p, weights_only=True) for at, p in by_iteration(folder).items()}
        return {at // job.accumulate: pytorch.weights(each["model"]) for at, each in states.items()}

    def best(self, job: Job, folder: Path) -> Arrays:
        (path,) = (folder / "best").glob("*.pt")
        return pytorch.weights(torch.load(path, weights_only=True))

    def evaluate(self, job: Job, times: int) -> Evaluated:
        return _on_replicas(job, functools.partial(_validate, job, times))
