"""Lightning's `EMAWeightAveraging` callback with its defaults."""

from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from mlconform.contracts.ema import Conventions, Job, Schedule, Trained
from mlconform.contracts.ema.pytorch import (
    MODEL_CAPABILITIES,
    TorchAdapter,
    TorchAverage,
    TorchModel,
    probe_loader,
    probe_model,
    to_numpy,
)


def _callback(schedule: Schedule) -> Any:
    return EMAWeightAveraging(
        decay=schedule.decay,
        update_every_n_steps=schedule.interval,
        update_starting_at_step=schedule.delay or None,
    )


def _trainer(**options: Any) -> Trainer:
    quiet: dict[str, Any] = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary"), False
    )
    return Trainer(accelerator="cpu", devices=1, **quiet, **options)


def _average(callback: Any) -> Mapping[str, torch.Tensor]:
    """From a checkpoint, which is the public way to the average while training goes on."""
    checkpoint: dict[str, Any] = {"state_dict": {}}
    callback.on_save_checkpoint(None, None, checkpoint)
    return {name.removeprefix("net."): value for name, value in checkpoint["state_dict"].items()}


class _Shell(LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def validation_step(self, function: Callable[[], None]) -> None:
        function()


class _Probe(_Shell):
    def __init__(self, job: Job) -> None:
        super().__init__(probe_model(job))
        self.job = job

    def training_step(self, batch: torch.Tensor) -> torch.Tensor | None:
        loss: torch.Tensor = self.net(batch).flatten()[0]
        # None is Lightning's documented way to skip a batch.
        return None if self.job.skip_nonfinite and not loss.isfinite() else loss

    def configure_optimizers(self) -> torch.optim.SGD:
        return torch.optim.SGD(self.parameters(), self.job.learning_rate, self.job.momentum)


class LightningAverage(TorchAverage):
    """Calls the callback as `fit` does, since the suite and not an optimiser moves the weights."""

    def __init__(self, model: TorchModel, schedule: Schedule) -> None:
        self.shell = _Shell(model.module)
        self.trainer = SimpleNamespace(global_step=0)
        self.callback = _callback(schedule)
        self.callback.setup(self.trainer, self.shell, "fit")

    def update(self) -> None:
        self.trainer.global_step += 1
        self.callback.on_train_batch_end(self.trainer, self.shell, None, None, 0)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return _average(self.callback)

    def save(self, folder: Path) -> None:
        checkpoint = {
            "global_step": self.trainer.global_step,
            "state_dict": self.shell.state_dict(),
            "callback": self.callback.state_dict(),
        }
        self.callback.on_save_checkpoint(self.trainer, self.shell, checkpoint)
        torch.save(checkpoint, folder / "last.ckpt")

    def load(self, folder: Path) -> None:
        checkpoint = torch.load(folder / "last.ckpt", weights_only=True)
        # The trainer restores the model first, so a mismatch never reaches the callback.
        self.shell.load_state_dict(checkpoint["state_dict"])
        self.callback.on_load_checkpoint(self.trainer, self.shell, checkpoint)
        self.callback.load_state_dict(checkpoint["callback"])
        self.trainer.global_step = checkpoint["global_step"]

    def evaluate(self, function: Callable[[], None]) -> None:
        trainer = _trainer(callbacks=[self.callback], enable_checkpointing=False)
        trainer.validate(self.shell, iter([function]), verbose=False)


class LightningEma(TorchAdapter):
    packages = ("lightning", "torch")
    devices = ("cpu",)
    # No `wrappers`: a callback is always handed the bare module.
    capabilities = (MODEL_CAPABILITIES - {"wrappers"}) | {
        *("buffers", "interval", "delay", "state", "swap", "managed_swap"),
        *("loop", "accumulate", "skip_nonfinite", "validation"),
    }
    conventions = Conventions(
        float_buffers="averaged", other_buffers="averaged", write_back_at_end=True
    )

    def decay_at(self, call: int, schedule: Schedule) -> float | None:
        step = call - 1
        if step < schedule.delay or step % schedule.interval:
            return None
        return 0 if step - schedule.interval < schedule.delay else schedule.decay

    def average(self, model: TorchModel, schedule: Schedule) -> LightningAverage:
        return LightningAverage(model, schedule)

    def train(self, job: Job) -> Trained:
        probe, callback = _Probe(job), _callback(job.schedule)
        live: dict[str, Any] = {}
        validated: dict[str, Any] = {}
        watcher = LambdaCallback(
            on_train_epoch_end=lambda *_: live.update(to_numpy(probe.net.state_dict()))
        )
        saver = ModelCheckpoint(job.folder, "last", enable_version_counter=False)
        validation = [lambda: validated.update(to_numpy(probe.net.state_dict()))]
        _trainer(
            callbacks=[callback, watcher, saver],
            max_epochs=job.epochs,
            accumulate_grad_batches=job.accumulate,
            limit_val_batches=1.0 if job.validate else 0,
        ).fit(
            probe,
            probe_loader(job),
            DataLoader(validation, batch_size=None),  # type: ignore[arg-type]
            ckpt_path=job.folder / "last.ckpt" if job.resume else None,
        )
        final = to_numpy(probe.net.state_dict())
        return Trained(
            live=live, average=to_numpy(_average(callback)), final=final, validated=validated
        )
