"""`mlconform_reference.ema` with EasyCV's ramp, which the six-step scenario is written for."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from mlconform.contracts.ema import Conventions, Job, Schedule, Trained
from mlconform.contracts.ema.pytorch import (
    MODEL_CAPABILITIES,
    TorchAdapter,
    TorchAverage,
    TorchModel,
    data_parallel,
    devices_of,
    probe_loader,
    probe_model,
    to_numpy,
)
from mlconform_reference import ema as reference


class ReferenceAverage(TorchAverage):
    def __init__(self, ema: reference.ModelEma, schedule: Schedule) -> None:
        self.ema = ema
        self.schedule = schedule

    def update(self) -> None:
        self.ema.update()

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return self.ema.average()

    def jump(self, calls: int) -> None:
        updates = (calls - self.schedule.delay) // self.schedule.interval
        self.ema.load_state_dict(self.ema.state_dict() | {"calls": calls, "updates": updates})

    def save(self, folder: Path) -> None:
        torch.save(self.ema.state_dict(), folder / "ema.pt")

    def load(self, folder: Path) -> None:
        self.ema.load_state_dict(torch.load(folder / "ema.pt", "cpu", weights_only=True))

    def evaluate(self, function: Callable[[], None]) -> None:
        with self.ema.swapped():
            function()


class ReferenceEma(TorchAdapter):
    packages = ("mlconform", "torch")
    capabilities = MODEL_CAPABILITIES | {
        *("buffers", "interval", "delay", "jump", "state", "swap", "managed_swap"),
        *("loop", "accumulate", "skip_nonfinite"),
    }
    conventions = Conventions(float_buffers="averaged", other_buffers="copied")

    averager = reference.ModelEma
    ema_hook = reference.EmaHook

    def decay(self, nominal: float) -> reference.Decay:
        return reference.ExponentialRamp(nominal)

    def declared_decay(self, nominal: float, update: int) -> float:
        return nominal * (1 - math.exp(-update / 2000))

    def decay_at(self, call: int, schedule: Schedule) -> float | None:
        update, remainder = divmod(call - schedule.delay, schedule.interval)
        if update < 1 or remainder:
            return None
        return 0 if schedule.delay and update == 1 else self.declared_decay(schedule.decay, update)

    def average(self, model: TorchModel, schedule: Schedule) -> ReferenceAverage:
        decay = self.decay(schedule.decay)
        ema = self.averager(model.module, decay, interval=schedule.interval, delay=schedule.delay)
        return ReferenceAverage(ema, schedule)

    def train(self, job: Job) -> Trained:
        model = probe_model(job)
        schedule = job.schedule
        hook = self.ema_hook(
            self.decay(schedule.decay), interval=schedule.interval, delay=schedule.delay
        )
        runner = reference.Runner(
            data_parallel(model),
            torch.optim.SGD(model.parameters(), job.learning_rate, job.momentum),
            lambda wrapped, batch: wrapped(batch).flatten()[0],
            [
                reference.CheckpointHook(job.folder),
                hook,
                reference.OptimizerHook(
                    accumulate=job.accumulate, skip_nonfinite=job.skip_nonfinite
                ),
            ],
        )
        resume = reference.latest_checkpoint(job.folder) if job.resume else None
        runner.fit(probe_loader(job), job.epochs, resume=resume)
        return Trained(
            live=to_numpy(model.state_dict()),
            average=to_numpy(hook.ema.average()),
            devices=devices_of(model.parameters()),
        )
