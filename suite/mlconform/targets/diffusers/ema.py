"""diffusers' `EMAModel` with its defaults."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from diffusers.training_utils import EMAModel

from mlconform.contracts.ema import Conventions, Schedule
from mlconform.contracts.ema.pytorch import (
    MODEL_CAPABILITIES,
    TorchAdapter,
    TorchAverage,
    TorchModel,
)


class DiffusersAverage(TorchAverage):
    def __init__(self, model: TorchModel, schedule: Schedule, **options: Any) -> None:
        self.model = model
        self.names = [name for name, _ in model.module.named_parameters()]
        self.ema = EMAModel(
            model.module.parameters(),
            decay=schedule.decay,
            update_after_step=schedule.delay,
            **options,
        )

    def update(self) -> None:
        self.ema.step(self.model.module.parameters())

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return dict(zip(self.names, self.ema.shadow_params, strict=False))

    def jump(self, calls: int) -> None:
        self.ema.optimization_step = calls

    def save(self, folder: Path) -> None:
        torch.save(self.ema.state_dict(), folder / "ema.pt")

    def load(self, folder: Path) -> None:
        self.ema.load_state_dict(torch.load(folder / "ema.pt", weights_only=True))

    def evaluate(self, function: Callable[[], None]) -> None:
        self.ema.store(self.model.module.parameters())
        self.ema.copy_to(self.model.module.parameters())
        function()
        self.ema.restore(self.model.module.parameters())


class DiffusersEma(TorchAdapter):
    packages = ("diffusers", "torch")
    # No `managed_swap`: calling restore() after an exception is the user's job.
    capabilities = MODEL_CAPABILITIES | {"delay", "jump", "state", "swap"}
    conventions = Conventions(frozen="copied")

    def decay_at(self, call: int, schedule: Schedule) -> float:
        step = call - schedule.delay
        return 0 if step <= 1 else min(schedule.decay, step / (9 + step))

    def average(self, model: TorchModel, schedule: Schedule) -> DiffusersAverage:
        return DiffusersAverage(model, schedule)
