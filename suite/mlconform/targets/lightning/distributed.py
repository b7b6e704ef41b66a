"""Lightning's `Trainer` with DDP on CPU ranks."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer, callbacks, seed_everything
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor
from torch.utils.data import DataLoader

from mlconform.contracts.distributed import Conventions, Job, Observer, Trained, pytorch
from mlconform.targets._shared.options import with_known_options

from .trainer import chosen_plugins


class _Module(LightningModule):
    def __init__(self, job: Job, observer: Observer) -> None:
        super().__init__()
        self.job, self.observer, self.probe = job, observer, pytorch.Probe(job, observer)

    def _loss(self, name: str, batch: pytorch.Batch) -> Tensor:
        # Lightning scales the loss only under float16 autocast, and the job asks for float32.
        with torch.autocast("cpu", enabled=False) if self.job.loss_scale else nullcontext():
            loss = pytorch.mean_loss(self.probe, batch)
        self.log(name, loss, batch_size=len(batch["row"]), sync_dist=True)
        return loss

    def training_step(self, batch: pytorch.Batch, batch_idx: int) -> Tensor:
        return self._loss("loss", batch)

    def validation_step(self, batch: pytorch.Batch, batch_idx: int) -> Tensor:
        return self._loss("val_loss", batch)

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        super().optimizer_step(*arguments, **options)
        self.observer.updated(lambda: pytorch.weights(self))

    def on_validation_epoch_start(self) -> None:
        if self.job.average:
            loss = pytorch.validation_loss(self.probe, self.job)
            self.observer.averaged(loss, lambda: pytorch.weights(self))

    def configure_optimizers(self) -> Any:
        optimizer = pytorch.optimizer(self.job, self.parameters())
        scheduler = pytorch.scheduler(self.job, optimizer)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class _Recorder(DummyLogger):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def log_metrics(self, metrics: Mapping[str, float], step: Any = None) -> None:
        if "loss" in metrics:
            self._observer.reported(metrics["loss"])


def _trainer(job: Job, folder: Path, observer: Observer) -> Trainer:
    chosen: list[Any] = [callbacks.EMAWeightAveraging(decay=job.average)] if job.average else []
    if job.save_every:
        # Every such save is at the end of an epoch.
        epochs = -(-job.save_every * job.accumulate // job.batches_per_epoch)
        options = {"save_last": True, "save_on_exception": job.save_on_signal}
        saver = callbacks.ModelCheckpoint
        chosen.append(with_known_options(saver, folder, every_n_epochs=epochs, **options))
    return Trainer(
        accelerator="cpu",
        devices=job.ranks,
        strategy=DDPStrategy(find_unused_parameters=job.has_unused_parameters),
        plugins=chosen_plugins(job.async_save, job.loss_scale),
        max_epochs=job.epochs,
        accumulate_grad_batches=job.accumulate,
        gradient_clip_val=job.clip,
        num_sanity_val_steps=0,
        log_every_n_steps=1,
        logger=_Recorder(observer),
        callbacks=chosen,
        enable_checkpointing=bool(job.save_every),
        enable_progress_bar=False,
        enable_model_summary=False,
    )


class LightningDistributed(pytorch.TorchAdapter):
    packages = ("lightning", "torch")
    capabilities = (
        *("replicated", "accumulate", "clip", "schedule", "loss_scaling", "average"),
        *("loss_report", "evaluate", "shuffle", "stream", "loader_workers"),
        *("checkpoint", "async_save", "save_on_signal", "consolidate"),
    )
    conventions = Conventions(average_copies_first=True)

    def train(self, job: Job, folder: Path, observer: Observer) -> Trained:
        if job.is_seeded:
            seed_everything(job.seed)
        module, trainer = _Module(job, observer), _trainer(job, folder, observer)
        # As documented, the sampler that Lightning adds always shuffles, and it splits no stream.
        loader = pytorch.loader(job)
        if job.shuffle_seed is not None:
            loader = DataLoader(pytorch.dataset(job), job.batch_size, shuffle=True)
        validation = DataLoader(pytorch.dataset(job, validation=True), job.batch_size)
        resume = "last" if job.save_every else None
        trainer.fit(module, loader, validation if job.average else None, ckpt_path=resume)
        results: dict[str, Any] = {}
        if job.validation and not job.average:
            (metrics,) = trainer.validate(module, validation, verbose=False)
            results["evaluation"] = metrics["val_loss"]
        if job.consolidate:
            trainer.save_checkpoint(folder / "final.ckpt", weights_only=True)
            saved = torch.load(folder / "final.ckpt")["state_dict"]
            results["consolidated"] = {
                n.removeprefix("probe."): t.numpy() for n, t in saved.items()
            }
        return pytorch.trained(module, **results)
