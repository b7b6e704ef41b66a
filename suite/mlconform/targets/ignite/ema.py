"""Ignite's `EMAHandler` with its defaults, saved with the model and the engine."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import Checkpoint, DiskSaver, EMAHandler
from torch import nn

from mlconform import Device
from mlconform.contracts.ema import Conventions, Job, Schedule, Tensor, Trained
from mlconform.contracts.ema.pytorch import (
    MODEL_CAPABILITIES,
    TorchAdapter,
    TorchAverage,
    TorchModel,
    devices_of,
    probe_loader,
    probe_model,
    to_numpy,
)

from .checkpoints import resumed_saver


def _attached(model: nn.Module, engine: Any, schedule: Schedule) -> Any:
    handler = EMAHandler(model, momentum=1 - schedule.decay)
    delay = {"after": schedule.delay} if schedule.delay else {}
    handler.attach(engine, event=Events.ITERATION_COMPLETED(every=schedule.interval, **delay))
    return handler


class _Model(TorchModel):
    def close(self) -> None:
        super().close()
        # Ignite asks to be told when a process group ends, as that of a model in DDP does here.
        idist.sync()


class IgniteAverage(TorchAverage):
    """The engine's step does nothing, since the suite and not an optimiser moves the weights."""

    def __init__(self, model: TorchModel, schedule: Schedule) -> None:
        self.engine = Engine(lambda engine, batch: None)
        self.ema_model = _attached(model.module, self.engine, schedule).ema_model
        self.objects = {"model": model.module, "ema_model": self.ema_model, "trainer": self.engine}

    def update(self) -> None:
        self.engine.run([None], max_epochs=self.engine.state.epoch + 1)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return dict(self.ema_model.state_dict())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.ema_model(inputs)
        return outputs

    def save(self, folder: Path) -> None:
        Checkpoint(self.objects, DiskSaver(folder), filename_pattern="last.pt")(self.engine)

    def load(self, folder: Path) -> None:
        Checkpoint.load_objects(self.objects, str(folder / "last.pt"))


class IgniteEma(TorchAdapter):
    packages = ("pytorch-ignite", "torch")
    capabilities = MODEL_CAPABILITIES | {
        *("averaged_model", "buffers", "interval", "delay", "state", "loop", "accumulate")
    }
    conventions = Conventions(float_buffers="copied", other_buffers="copied", clock="batch")

    def decay_at(self, call: int, schedule: Schedule) -> float | None:
        # With `after`, the filter counts `every` from the first iteration that it lets through.
        since = call - schedule.delay - 1 if schedule.delay else call
        return None if since < 0 or since % schedule.interval else schedule.decay

    def model(self, tensors: Sequence[Tensor], device: Device) -> TorchModel:
        return _Model(tensors, device)

    def average(self, model: TorchModel, schedule: Schedule) -> IgniteAverage:
        return IgniteAverage(model, schedule)

    def train(self, job: Job) -> Trained:
        model = probe_model(job)
        optimizer = torch.optim.SGD(model.parameters(), job.learning_rate, job.momentum)
        trainer = create_supervised_trainer(
            model,
            optimizer,
            lambda outputs, _: outputs.flatten()[0],
            prepare_batch=lambda batch, **_: (batch, None),
            gradient_accumulation_steps=job.accumulate,
        )
        average = _attached(model, trainer, job.schedule).ema_model
        objects = {"model": model, "ema_model": average, "optimizer": optimizer, "trainer": trainer}
        trainer.add_event_handler(Events.EPOCH_COMPLETED, resumed_saver(objects, job.folder))
        trainer.run(probe_loader(job), max_epochs=job.epochs)
        return Trained(
            live=to_numpy(model.state_dict()),
            average=to_numpy(average.state_dict()),
            devices=devices_of(model.parameters()),
        )
