"""EasyCV's `EMAHook` on its `EVRunner`, set up in the order of its `train_model`."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from easycv.runner import EVRunner
from torch import nn

from mlconform.contracts.ema import Conventions, Job, Schedule, Trained
from mlconform.contracts.ema.pytorch import (
    MODEL_CAPABILITIES,
    TorchAdapter,
    TorchAverage,
    TorchModel,
    data_parallel,
    probe_loader,
    probe_model,
    to_numpy,
)

from .hook_import import import_hook_module

EMAHook = import_hook_module("ema_hook").EMAHook
OptimizerHook = import_hook_module("optimizer_hook").OptimizerHook


def _runner(module: nn.Module, **options: Any) -> Any:
    def process(model: nn.Module, batch: torch.Tensor, train_mode: bool) -> dict[str, Any]:
        return {"loss": model(batch).flatten()[0]}

    return EVRunner(module, process, logger=logging.getLogger(__name__), **options)


class EasyCvAverage(TorchAverage):
    """The average has no state of its own: the runner's checkpoint carries it."""

    def __init__(self, model: TorchModel, schedule: Schedule) -> None:
        self.model = model
        self.decay = schedule.decay
        self.runner = _runner(model.module)
        self._start()

    def _start(self) -> None:
        self.hook = EMAHook(decay=self.decay)
        self.hook.before_run(self.runner)
        self.hook.before_train_epoch(self.runner)

    def update(self) -> None:
        self.runner.model = self.model.module
        self.hook.after_train_iter(self.runner)
        self.runner._iter += 1

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return dict(self.runner.ema.model.state_dict())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.runner.ema.model(inputs)
        return outputs

    def jump(self, calls: int) -> None:
        self.runner._iter = self.runner.ema.updates = calls

    def save(self, folder: Path) -> None:
        self.runner.save_checkpoint(str(folder), "ema.pth")

    def load(self, folder: Path) -> None:
        self.runner.resume(str(folder / "ema.pth"))
        self._start()


class EasyCvEma(TorchAdapter):
    packages = ("pai-easycv", "mmcv", "torch")
    devices = ("cpu",)
    capabilities = MODEL_CAPABILITIES | {
        *("averaged_model", "buffers", "jump", "state", "loop", "accumulate", "skip_nonfinite")
    }
    conventions = Conventions(float_buffers="averaged", other_buffers="kept", clock="batch")

    def decay_at(self, call: int, schedule: Schedule) -> float:
        return schedule.decay * (1 - math.exp(-call / 2000))

    def average(self, model: TorchModel, schedule: Schedule) -> EasyCvAverage:
        return EasyCvAverage(model, schedule)

    def train(self, job: Job) -> Trained:
        model = probe_model(job)
        optimizer = torch.optim.SGD(model.parameters(), job.learning_rate, job.momentum)
        runner = _runner(data_parallel(model), optimizer=optimizer, work_dir=str(job.folder))
        runner.register_training_hooks(
            lr_config=None,
            optimizer_config=OptimizerHook(update_interval=job.accumulate),
            checkpoint_config={"interval": job.epochs, "filename_tmpl": "last.pth"},
        )
        runner.register_hook(EMAHook(decay=job.schedule.decay))
        if job.resume:
            runner.resume(str(job.folder / "last.pth"))
        runner.run([probe_loader(job)], [("train", 1)], job.epochs)
        average = runner.ema.model.state_dict()
        return Trained(live=to_numpy(model.state_dict()), average=to_numpy(average))
