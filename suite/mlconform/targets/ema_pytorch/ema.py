"""ema-pytorch's `EMA` wrapper, with its default warm-up."""

from collections.abc import Mapping
from pathlib import Path

import torch
from ema_pytorch import EMA

from mlconform.contracts.ema import Conventions, Schedule
from mlconform.contracts.ema.pytorch import (
    MODEL_CAPABILITIES,
    TorchAdapter,
    TorchAverage,
    TorchModel,
)


class EmaPytorchAverage(TorchAverage):
    def __init__(self, model: TorchModel, schedule: Schedule) -> None:
        self.ema = EMA(
            model.module,
            beta=schedule.decay,
            update_every=schedule.interval,
            update_after_step=schedule.delay,
        )

    def update(self) -> None:
        self.ema.update()

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return dict(self.ema.ema_model.state_dict())

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        self.ema.eval()
        outputs: torch.Tensor = self.ema(inputs)
        return outputs

    def jump(self, calls: int) -> None:
        self.ema.step.fill_(calls)
        self.ema.initted.fill_(calls > 0)

    def save(self, folder: Path) -> None:
        # The README advises saving the whole wrapper, since the warm-up needs its step.
        torch.save(self.ema.state_dict(), folder / "ema.pt")

    def load(self, folder: Path) -> None:
        self.ema.load_state_dict(torch.load(folder / "ema.pt", weights_only=True))


class EmaPytorchEma(TorchAdapter):
    packages = ("ema-pytorch", "torch")
    capabilities = MODEL_CAPABILITIES | {
        *("averaged_model", "buffers", "interval", "delay", "jump", "state")
    }
    conventions = Conventions(float_buffers="averaged", other_buffers="kept")

    def decay_at(self, call: int, schedule: Schedule) -> float | None:
        step = call - 1
        if step % schedule.interval:
            return None
        warm_up: float = 1 - (1 + max(0, step - schedule.delay)) ** (-2 / 3)
        return min(warm_up, schedule.decay)

    def average(self, model: TorchModel, schedule: Schedule) -> EmaPytorchAverage:
        return EmaPytorchAverage(model, schedule)
