"""Lightning's `Trainer` on default DataLoaders, resuming from `ckpt_path="last"`."""

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer, plugins, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers.logger import DummyLogger
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from mlconform import on_ranks
from mlconform.contracts.trainer import (
    Arrays,
    Conventions,
    Evaluated,
    Job,
    Metrics,
    Trained,
    TrainerAdapter,
    pytorch,
)

_Value = TypeVar("_Value")


class _Probe(LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.model = pytorch.Probe(job)
        self.evaluations: dict[int, Metrics] = {}

    def _loss(self, name: str, inputs: Tensor, labels: Tensor) -> Tensor:
        # Lightning scales the loss only under float16 autocast, and the job asks for float32.
        with torch.autocast("cpu", enabled=False) if self.job.loss_scale else nullcontext():
            loss = self.model.loss(self.model(inputs), labels)
        self.log(name, loss, batch_size=len(inputs), sync_dist=True)
        return loss

    def on_validation_end(self) -> None:
        loss = self.trainer.callback_metrics.get("val_loss")
        if loss is not None and not self.trainer.sanity_checking:
            self.evaluations[self.global_step] = {"loss": float(loss)}

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self._loss("loss", *batch)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return self._loss("val_loss", *batch)

    def configure_optimizers(self) -> Any:
        optimizer = pytorch.optimizer(self.job, self.model)
        scheduler = pytorch.scheduler(self.job, optimizer)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class _Recorder(DummyLogger):
    def __init__(self) -> None:
        super().__init__()
        self.losses: dict[int, float] = {}

    def log_metrics(self, metrics: Mapping[str, float], step: Any = None) -> None:
        if "loss" in metrics:
            # Lightning numbers an update from 0.
            self.losses[step + 1] = metrics["loss"]


def _train_loader(job: Job) -> DataLoader[Any]:
    rows = pytorch.dataset(job, job.train)
    size, shuffle = job.batch_size // job.replicas, job.shuffle_buffer > 0
    if job.replicas > 1 and not shuffle:
        # As documented, the sampler that Lightning adds always shuffles the training data.
        rank = int(os.environ["RANK"])
        return DataLoader(rows, size, sampler=DistributedSampler(rows, job.replicas, rank, False))
    return DataLoader(rows, size, shuffle)


def _validation_loader(job: Job) -> DataLoader[Any]:
    # Without a generator of its own, a loader draws from the one that dropout uses.
    size, generator = job.validation_batch_size // job.replicas, torch.Generator()
    return DataLoader(pytorch.dataset(job, job.validation), size, generator=generator)


def _savers(job: Job, folder: Path | None) -> list[Any]:
    if not (folder and job.save_every):
        return []
    newest = ModelCheckpoint(
        folder,
        monitor="step" if job.keep else None,
        mode="max",
        save_top_k=job.keep or -1,
        every_n_train_steps=job.save_every,
        save_last=True,
    )
    if not job.keep_best:
        return [newest]
    return [newest, ModelCheckpoint(folder / "best", monitor="val_loss")]


def chosen_plugins(async_save: bool, loss_scale: float | None) -> list[Any]:
    chosen: list[Any] = [plugins.AsyncCheckpointIO()] if async_save else []
    if loss_scale:
        scaler = torch.amp.GradScaler("cpu", loss_scale)
        chosen.append(plugins.MixedPrecision("16-mixed", "cpu", scaler))
    return chosen


def _trainer(job: Job, folder: Path | None, logger: Any = False) -> Trainer:
    seed_everything(job.seed)
    precision: dict[str, Any] = {"precision": "bf16-mixed"} if job.precision == "bfloat16" else {}
    interval = job.evaluate_every_batches or (job.evaluate_every or 0) * job.accumulate
    return Trainer(
        accelerator="cpu",
        devices=job.replicas,
        strategy="ddp" if job.replicas > 1 else "auto",
        plugins=chosen_plugins(job.async_save, job.loss_scale),
        max_steps=-1 if job.epochs else job.steps,
        max_epochs=job.epochs,
        accumulate_grad_batches=job.accumulate,
        gradient_clip_val=job.clip,
        log_every_n_steps=job.log_every or 50,
        val_check_interval=interval or None,
        check_val_every_n_epoch=None if interval else 1,
        logger=logger,
        callbacks=(savers := _savers(job, folder)),
        enable_checkpointing=bool(savers),
        enable_progress_bar=False,
        enable_model_summary=False,
        **precision,
    )


def _on_replicas(job: Job, function: Callable[[], _Value]) -> _Value:
    return on_ranks(job.replicas, function)[0] if job.replicas > 1 else function()


def _fit(job: Job, folder: Path) -> Trained:
    probe, recorder = _Probe(job), _Recorder()
    trainer = _trainer(job, folder, recorder)
    trainer.fit(
        probe,
        _train_loader(job),
        _validation_loader(job) if job.evaluate_every or job.evaluate_every_batches else None,
        ckpt_path="last" if job.save_every else None,
    )
    return Trained(
        step=trainer.global_step,
        weights=pytorch.weights(probe.state_dict()),
        losses=recorder.losses,
        evaluations=probe.evaluations,
        devices={parameter.device.type for parameter in probe.parameters()},
        replicas=trainer.world_size,
    )


def _validate(job: Job, times: int, folder: Path | None = None) -> Evaluated:
    probe, trainer = _Probe(job), _trainer(job, folder)
    loader = _validation_loader(job)
    last = "last" if folder else None
    runs = [trainer.validate(probe, loader, last, verbose=False) for _ in range(times)]
    return Evaluated(
        results=[{"loss": run[0]["val_loss"]} if run else {} for run in runs],
        weights=pytorch.weights(probe.state_dict()),
        replicas=trainer.world_size,
    )


class LightningTrainer(TrainerAdapter):
    packages = ("lightning", "torch")
    # No `masked_loss`: in Lightning the user's own code averages the loss.
    capabilities = (
        *("schedule", "l2", "clip", "accumulate", "shuffle", "dropout", "replicas"),
        *("checkpoint", "rotation", "best", "evaluate", "eval_from_checkpoint", "mixed_precision"),
        *("adamw", "warmup", "token_model", "loss_scaling", "epochs", "iterable", "async_save"),
        *("evaluate_mid_window", "group_rates"),
    )
    conventions = Conventions(short_window="scaled")

    def train(self, job: Job, folder: Path) -> Trained:
        return _on_replicas(job, functools.partial(_fit, job, folder))

    def checkpoints(self, job: Job, folder: Path) -> Mapping[int, Arrays]:
        states = (torch.load(path, weights_only=True) for path in folder.glob("*.ckpt"))
        return {state["global_step"]: pytorch.weights(state["state_dict"]) for state in states}

    def best(self, job: Job, folder: Path) -> Arrays:
        # After a restart it may keep two. The later is the one that `best_model_path` names.
        saved = self.checkpoints(job, folder / "best")
        return saved[max(saved)]

    def evaluate(self, job: Job, times: int) -> Evaluated:
        return _on_replicas(job, functools.partial(_validate, job, times))

    def evaluate_checkpoint(self, job: Job, folder: Path) -> Metrics:
        return _validate(job, 1, folder).results[0]
