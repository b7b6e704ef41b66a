"""MMEngine's `EMAHook` with its defaults. Its momentum is 1 - decay."""

import os
import tempfile
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# Its runner would take a GPU by itself, and this target declares the CPU.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
from mmengine.hooks import EMAHook
from mmengine.model import BaseModel
from mmengine.runner import Runner, load_state_dict
from torch.utils.data import DataLoader

from mlconform.contracts.ema import Arrays, Conventions, Job, Schedule, Trained
from mlconform.contracts.ema.pytorch import (
    MODEL_CAPABILITIES,
    TorchAdapter,
    TorchAverage,
    TorchModel,
    probe_loader,
    probe_model,
    to_numpy,
)


def _hook(schedule: Schedule) -> Any:
    begin = schedule.delay + 1 if schedule.delay else 0
    return EMAHook(momentum=1 - schedule.decay, interval=schedule.interval, begin_iter=begin)


def _runner(model: Any, folder: Path | str, **options: Any) -> Any:
    # Its loggers are singletons by experiment name.
    return Runner(
        model, str(folder), experiment_name=uuid.uuid4().hex, log_level="ERROR", **options
    )


def _validation() -> dict[str, Any]:
    loader: DataLoader[Any] = DataLoader([[0]])  # type: ignore[arg-type]
    return {"val_dataloader": loader, "val_evaluator": [], "val_cfg": {}}


class _Evaluation(BaseModel):
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any, mode: str = "") -> Any:
        self.function()
        return [{}]


class _Probe(BaseModel):
    def __init__(self, job: Job) -> None:
        super().__init__()
        linear = probe_model(job)
        self.weight, self.bias = linear.weight, linear.bias
        self.validated: Arrays | None = None

    def forward(self, batch: torch.Tensor, mode: str = "") -> Any:
        if mode == "predict":
            self.validated = to_numpy(self.state_dict())
            return [{}]
        return {"loss": torch.nn.functional.linear(batch, self.weight, self.bias).flatten()[0]}


class MmengineAverage(TorchAverage):
    """Calls the hook as the runner does. A real runner takes too long to build for every model."""

    def __init__(self, model: TorchModel, schedule: Schedule) -> None:
        self.model = model
        self.runner = SimpleNamespace(model=model.module, iter=0, _resume=True)
        self.hook = _hook(schedule)
        self.hook.before_run(self.runner)

    def update(self) -> None:
        self.hook.after_train_iter(self.runner, batch_idx=self.runner.iter)
        self.runner.iter += 1

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return dict(self.hook.ema_model.module.state_dict())

    def save(self, folder: Path) -> None:
        checkpoint = {"iter": self.runner.iter, "state_dict": self.model.module.state_dict()}
        self.hook.before_save_checkpoint(self.runner, checkpoint)
        torch.save(checkpoint, folder / "last.pth")

    def load(self, folder: Path) -> None:
        checkpoint = torch.load(folder / "last.pth", weights_only=True)
        self.hook.after_load_checkpoint(self.runner, checkpoint)
        load_state_dict(self.model.module, checkpoint["state_dict"])
        self.runner.iter = checkpoint["iter"]

    def evaluate(self, function: Callable[[], None]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            runner = _runner(
                _Evaluation(function), folder, custom_hooks=[self.hook], **_validation()
            )
            runner.val_loop.run()


class MmengineEma(TorchAdapter):
    packages = ("mmengine", "torch")
    devices = ("cpu",)
    capabilities = MODEL_CAPABILITIES | {
        *("buffers", "interval", "delay", "state", "swap", "managed_swap"),
        *("loop", "accumulate", "validation"),
    }
    conventions = Conventions(float_buffers="copied", other_buffers="copied", clock="batch")

    def decay_at(self, call: int, schedule: Schedule) -> float | None:
        since_first_copy = call - schedule.delay - 1
        if since_first_copy <= 0:
            return 0
        return None if since_first_copy % schedule.interval else schedule.decay

    def average(self, model: TorchModel, schedule: Schedule) -> MmengineAverage:
        return MmengineAverage(model, schedule)

    def train(self, job: Job) -> Trained:
        model, hook = _Probe(job), _hook(job.schedule)
        optimizer = {"type": "SGD", "lr": job.learning_rate, "momentum": job.momentum}
        _runner(
            model,
            job.folder,
            train_dataloader=DataLoader(list(probe_loader(job)), collate_fn=list),  # type: ignore[arg-type]
            optim_wrapper={"optimizer": optimizer, "accumulative_counts": job.accumulate},
            train_cfg={"by_epoch": True, "max_epochs": job.epochs},
            custom_hooks=[hook],
            resume=job.resume,
            **(_validation() if job.validate else {}),
        ).train()
        average = hook.ema_model.module.state_dict()
        return Trained(
            live=to_numpy(model.state_dict()), average=to_numpy(average), validated=model.validated
        )
